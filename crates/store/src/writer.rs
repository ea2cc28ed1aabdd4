//! The leader's one connection, which loads and commits the state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::cell::Saved;
use allot_core::job::{Job, JobSpec};
use allot_core::layout::Layout;
use allot_core::{JobId, NodeId, Time};
use allot_executor::Term;
use sqlx::{AssertSqlSafe, Connection as _, query, query_as};

use crate::layout::{LAYOUT_ROWS, read_layout};
use crate::location::{BUSY_TIMEOUT, Purpose};
use crate::records::decode;
use crate::sql::{Connection, Row, Statement, sql};
use crate::unwritten::Unwritten;
use crate::{Batch, Error, Ledger, Location, Logs, Reader, Result};

/// The database, as the leader holds it for one term.
pub struct Store {
    location: Location,
    /// The connection is dropped at any error, which ends its transaction, and is opened again when next needed.
    connection: Option<Connection>,
    reader: Reader,
    /// The engine's own reader, so that scheduling never waits for a client's read.
    own_reader: Reader,
    logs: Logs,
    epoch: i64,
    instance: String,
    term: Term,
    /// Whether erased secrets may still be in SQLite's write-ahead log.
    needs_scrub: bool,
    unreadable: Vec<String>,
    pub(crate) unwritten: Unwritten,
    /// The layout that the rows hold. A commit writes only what differs from it.
    pub(crate) layout: Arc<Layout>,
}

impl Location {
    pub(crate) async fn reuse(&self, connection: Option<Connection>) -> Result<Connection> {
        match connection {
            Some(connection) => Ok(connection),
            None => self.connect().await,
        }
    }
}

impl Store {
    pub(crate) fn new(
        location: &Location,
        connection: Option<Connection>,
        (epoch, instance): (i64, String),
        term: Term,
    ) -> Box<Store> {
        let [lookups, searches, own] = [2, 2, 1].map(|connections| location.pool(Purpose::Reading(connections)));
        Box::new(Store {
            location: location.clone(),
            connection,
            reader: Reader { lookups, searches },
            own_reader: Reader { lookups: own.clone(), searches: own },
            logs: Logs(location.pool(Purpose::Logging)),
            epoch,
            instance,
            term,
            needs_scrub: true,
            unreadable: Vec::new(),
            unwritten: Unwritten::default(),
            layout: Arc::default(),
        })
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn own_reader(&self) -> &Reader {
        &self.own_reader
    }

    pub fn archives(&self) -> crate::Archives {
        crate::Archives(self.logs.0.clone())
    }

    pub fn logs(&self) -> &Logs {
        &self.logs
    }

    pub fn series(&self) -> crate::Series {
        crate::Series(self.logs.0.clone())
    }

    pub fn ledger(&self) -> Ledger {
        Ledger(self.logs.0.clone())
    }

    pub fn expiry(&self) -> crate::Expiry {
        crate::Expiry(self.logs.0.clone())
    }

    /// Returns the leader's term, which ends when another server takes over or the store is dropped.
    pub fn term(&self) -> &Term {
        &self.term
    }

    /// A short name that no other database has.
    pub fn instance(&self) -> &str {
        &self.instance
    }

    /// Whether other servers may stand by on this database.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    pub(crate) async fn rows<T: Row>(&mut self, statement: Statement) -> Result<Vec<T>> {
        let mut connection = self.location.reuse(self.connection.take()).await?;
        let rows = connection.rows(statement).await?;
        self.connection = Some(connection);
        Ok(rows)
    }

    pub async fn setting(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.rows(sql("SELECT value FROM settings WHERE name = $1").bind(name)).await?.pop().map(|(value,)| value))
    }

    /// Returns the moment of the last commit, by the clock of the server that made it.
    pub async fn last_commit(&mut self) -> Result<Time> {
        let (at,): (i64,) = self.rows(sql("SELECT last_commit FROM leader")).await?.pop().unwrap_or_default();
        Ok(Time(at as u64))
    }

    /// Returns a decoded row, or notes why it cannot be read, so that one bad row does not keep the rest from loading.
    /// The row is left in the database as it is.
    pub fn readable<T>(
        &mut self,
        row: std::result::Result<T, impl std::fmt::Display>,
        name: impl FnOnce() -> String,
    ) -> Option<T> {
        let describe = |error| format!("{} cannot be read, and is left out ({error})", name());
        row.map_err(|error| self.unreadable.push(describe(error))).ok()
    }

    /// Logs and returns a sentence for each row that has been left out since the last call.
    pub fn take_unreadable(&mut self) -> Vec<String> {
        for message in &self.unreadable {
            tracing::error!("{message}");
        }
        std::mem::take(&mut self.unreadable)
    }

    pub async fn load(&mut self) -> Result<Saved> {
        // The lock waits for a commit that we gave up on, and that may yet go through.
        let mut lead = sql("SELECT last_serial FROM leader WHERE epoch = $1").bind(self.epoch);
        lead.push(if self.is_shared() { " FOR UPDATE" } else { "" });
        let (last_serial,): (i64,) = self.rows(lead).await?.pop().ok_or(Error::Deposed)?;
        self.write_unwritten().await?;
        self.layout = Arc::new(read_layout(self.rows(sql(LAYOUT_ROWS)).await?)?);
        let mut saved = Saved { layout: self.layout.clone(), last_serial: last_serial as u64, ..Saved::default() };
        for (node, status) in self.rows::<(i64, String)>(sql("SELECT id, status FROM nodes")).await? {
            let status = self.readable(decode(&status), || format!("the status of node {node}"));
            saved.statuses.extend(status.map(|status| (NodeId(node as u32), status)));
        }
        for (stat_key, stat) in self.rows::<(String, String)>(sql("SELECT topic, lesson FROM lore")).await? {
            let both = decode(&stat_key).and_then(|stat_key| Ok((stat_key, decode(&stat)?)));
            saved.stats.extend(self.readable(both, || format!("the history of {stat_key}")));
        }
        let live =
            "SELECT serial, spec FROM submissions WHERE serial IN (SELECT serial FROM jobs WHERE ended_at IS NULL)";
        let mut specs: BTreeMap<u64, Arc<JobSpec>> = BTreeMap::new();
        for (serial, spec) in self.rows::<(i64, String)>(sql(live)).await? {
            specs.extend(decode(&spec).ok().map(|spec| (serial as u64, spec)));
        }
        for (id, text) in self.rows::<(i64, String)>(sql("SELECT id, job FROM jobs WHERE ended_at IS NULL")).await? {
            let id = JobId(id as u64);
            let spec = specs.get(&id.serial()).ok_or("its submission is damaged".to_owned());
            let job = spec
                .and_then(|spec| Ok(Job { spec: spec.clone(), ..decode(&text).map_err(|error| error.to_string())? }));
            saved.jobs.extend(self.readable(job, || format!("job {id}")).map(Arc::new));
        }
        // A successor may have changed the tables between these reads.
        let still_leads = sql("SELECT epoch FROM leader WHERE epoch = $1").bind(self.epoch);
        self.rows::<(i64,)>(still_leads).await?.pop().map(|_| saved).ok_or(Error::Deposed)
    }

    /// The batch is on disk when this returns. After an error it may or may not be, so the caller must load the state
    /// again.
    pub async fn commit(&mut self, batch: Batch<'_>) -> Result<()> {
        let mut unwritten = std::mem::take(&mut self.unwritten);
        let mut connection = self.begin().await?;
        let update = sql("UPDATE leader SET last_serial = $1, last_commit = $2");
        self.pass_fence(&mut connection, update.bind(batch.cell.next_id().serial() - 1).bind(batch.at.0)).await?;
        let has_erased_secrets = batch.write(&mut connection, &self.layout, &mut unwritten).await?;
        if has_erased_secrets {
            self.needs_scrub = true;
        }
        self.finish(connection).await?;
        self.unwritten = unwritten;
        self.layout = batch.cell.layout().clone();
        Ok(())
    }

    /// Returns the connection in a transaction, which ends with no effect if the connection is dropped.
    pub(crate) async fn begin(&mut self) -> Result<Connection> {
        if !self.is_shared() {
            self.rows::<()>(sql("BEGIN IMMEDIATE")).await?;
        // The first try may meet a connection that was cut while it was idle.
        } else if let Err(Error::Database(_)) = self.rows::<()>(sql("BEGIN")).await {
            self.rows::<()>(sql("BEGIN")).await?;
        }
        self.connection.take().ok_or(Error::Timeout)
    }

    /// Every transaction first updates `leader` through this. It fails once another server leads, and it holds a lock
    /// that keeps any other from taking over before the transaction ends.
    pub(crate) async fn pass_fence(&mut self, connection: &mut Connection, mut update: Statement) -> Result<()> {
        update.push(" WHERE epoch = ").push_bind(self.epoch);
        if connection.execute(update).await? == 0 { Err(Error::Deposed) } else { Ok(()) }
    }

    pub(crate) async fn finish(&mut self, mut connection: Connection) -> Result<()> {
        connection.execute(sql("COMMIT")).await?;
        self.connection = Some(connection);
        Ok(())
    }

    pub fn needs_scrub(&self) -> bool {
        self.needs_scrub && !self.is_shared()
    }

    /// Empties the write-ahead log, the last place where erased secrets stand. A busy reader can put that off.
    pub async fn scrub(&mut self) -> Result<()> {
        let Some(Connection::Sqlite(connection)) = &mut self.connection else { return Ok(()) };
        // Waiting for that reader would hold up every request.
        query("PRAGMA busy_timeout = 0").execute(&mut *connection).await?;
        let checkpoint =
            query_as::<_, (bool, i64, i64)>("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&mut *connection).await;
        let restore = format!("PRAGMA busy_timeout = {}", BUSY_TIMEOUT.as_millis());
        query(AssertSqlSafe(restore)).execute(connection).await?;
        let (was_blocked, ..) = checkpoint?;
        self.needs_scrub = was_blocked;
        Ok(())
    }

    /// Gives up the lease, so that a standby need not wait for it to run out.
    pub async fn close(&mut self) -> Result<()> {
        self.term.end();
        for pool in [&self.reader.lookups, &self.reader.searches, &self.own_reader.lookups, &self.logs.0] {
            pool.close().await;
        }
        if self.is_shared() {
            let resign = sql("UPDATE lease SET until = '-infinity' WHERE epoch = $1").bind(self.epoch);
            _ = tokio::time::timeout(Duration::from_secs(2), self.rows::<()>(resign)).await;
        } else if let Some(Connection::Sqlite(connection)) = self.connection.take() {
            connection.close().await?;
        }
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.term.end();
    }
}
