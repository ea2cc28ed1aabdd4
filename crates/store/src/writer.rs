//! The one connection that writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use allot_core::cell::{Cell, Change, Outbox, Saved};
use allot_core::executor::Environment;
use allot_core::job::{Job, JobSpec};
use allot_core::{JobId, NodeId};
use serde_json::{from_str, to_string};
use sqlx::{AssertSqlSafe, Connection, QueryBuilder, SqliteConnection, query, query_as, query_scalar};

use crate::{BUSY_TIMEOUT, Error, Reader, Result, migrator, options};

const LAYOUT: &str = "layout";
/// Keeps a statement within the database's limit on parameters.
const ROWS_PER_STATEMENT: usize = 64;

/// What the core does not keep of a submission.
pub struct Submitted {
    /// The job as it was asked for, less its environment's values.
    pub request: String,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
}

pub struct Batch<'a> {
    /// As it is after the outbox's changes.
    pub cell: &'a Cell,
    pub outbox: &'a Outbox,
    pub submitted: &'a BTreeMap<JobId, Submitted>,
    pub settings: &'a BTreeMap<&'static str, String>,
}

pub struct Store {
    connection: SqliteConnection,
    reader: Reader,
    epoch: i64,
    instance: String,
    /// Erased secrets may still stand in the write-ahead log.
    needs_scrub: bool,
}

impl Store {
    /// Opens or creates a database and takes the lead on it: from now on an earlier server's writes fail.
    pub async fn open(path: &Path) -> Result<Store> {
        let mut connection = SqliteConnection::connect_with(&options(path).create_if_missing(true)).await?;
        migrator().run(&mut connection).await?;
        let lead = query_as("UPDATE leader SET epoch = epoch + 1 RETURNING epoch, instance");
        let (epoch, instance) = lead.fetch_all(&mut connection).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
        Ok(Store { connection, reader: Reader::new(path), epoch, instance, needs_scrub: true })
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// A short name that no other database has.
    pub fn instance(&self) -> &str {
        &self.instance
    }

    pub async fn setting(&mut self, name: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT value FROM settings WHERE name = ?")
            .bind(name)
            .fetch_optional(&mut self.connection)
            .await?)
    }

    pub async fn load(&mut self) -> Result<Saved> {
        let layout = self.setting(LAYOUT).await?.map(|text| from_str(&text)).transpose()?.unwrap_or_default();
        let connection = &mut self.connection;
        let last_serial: i64 = query_scalar("SELECT last_serial FROM leader").fetch_one(&mut *connection).await?;
        let mut saved = Saved { layout, last_serial: last_serial as u64, ..Saved::default() };
        for (node, status) in
            query_as::<_, (u32, String)>("SELECT id, status FROM nodes").fetch_all(&mut *connection).await?
        {
            saved.statuses.push((NodeId(node), from_str(&status)?));
        }
        for (topic, lesson) in
            query_as::<_, (String, String)>("SELECT topic, lesson FROM lore").fetch_all(&mut *connection).await?
        {
            saved.lore.push((from_str(&topic)?, from_str(&lesson)?));
        }
        let live =
            "SELECT serial, spec FROM submissions WHERE serial IN (SELECT serial FROM jobs WHERE ended_at IS NULL)";
        let mut specs: BTreeMap<u64, Arc<JobSpec>> = BTreeMap::new();
        for (serial, spec) in query_as::<_, (i64, String)>(live).fetch_all(&mut *connection).await? {
            specs.insert(serial as u64, from_str(&spec)?);
        }
        for text in
            query_scalar::<_, String>("SELECT job FROM jobs WHERE ended_at IS NULL").fetch_all(connection).await?
        {
            let job: Job = from_str(&text)?;
            let spec = specs.get(&job.id.serial()).ok_or(sqlx::Error::RowNotFound)?.clone();
            saved.jobs.push(Job { spec, ..job });
        }
        Ok(saved)
    }

    /// On disk when it returns. After an error it may or may not be, so the caller must load the state again.
    pub async fn commit(&mut self, batch: Batch<'_>) -> Result<()> {
        let mut transaction = self.connection.begin_with("BEGIN IMMEDIATE").await?;
        let last_serial = batch.cell.next_id().serial() as i64 - 1;
        let fence = query("UPDATE leader SET last_serial = ? WHERE epoch = ?").bind(last_serial).bind(self.epoch);
        if fence.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(Error::Deposed);
        }
        batch.write_changes(&mut transaction).await?;
        batch.write_jobs(&mut transaction).await?;
        batch.write_lore(&mut transaction).await?;
        self.needs_scrub |= batch.erase_inherited(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub fn needs_scrub(&self) -> bool {
        self.needs_scrub
    }

    /// Empties the write-ahead log, the last place where erased secrets stand. A busy reader can put that off.
    pub async fn scrub(&mut self) -> Result<()> {
        // Waiting for that reader would hold up every request.
        query("PRAGMA busy_timeout = 0").execute(&mut self.connection).await?;
        let checkpoint =
            query_as::<_, (bool, i64, i64)>("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&mut self.connection).await;
        let restore = format!("PRAGMA busy_timeout = {}", BUSY_TIMEOUT.as_millis());
        query(AssertSqlSafe(restore)).execute(&mut self.connection).await?;
        (self.needs_scrub, ..) = checkpoint?;
        Ok(())
    }

    pub async fn close(self) -> Result<()> {
        self.reader.close().await;
        Ok(self.connection.close().await?)
    }
}

async fn put_setting(connection: &mut SqliteConnection, name: &str, value: &str) -> Result<()> {
    let put = query("INSERT INTO settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value");
    put.bind(name).bind(value).execute(connection).await?;
    Ok(())
}

impl Batch<'_> {
    async fn write_changes(&self, connection: &mut SqliteConnection) -> Result<()> {
        for (name, value) in self.settings {
            put_setting(connection, name, value).await?;
        }
        for (_, change) in &self.outbox.changes {
            match change {
                Change::Submit(submission) => {
                    self.write_submission(connection, submission.id, &submission.spec).await?
                }
                Change::Layout(layout) => put_setting(connection, LAYOUT, &to_string(layout)?).await?,
                Change::Node(node, status) => {
                    let put = query(
                        "INSERT INTO nodes VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET status = excluded.status",
                    );
                    put.bind(node.0).bind(to_string(status)?).execute(&mut *connection).await?;
                }
                Change::Job(..) => {}
            }
        }
        for changes in self.outbox.changes.chunks(ROWS_PER_STATEMENT) {
            let rows =
                changes.iter().map(|(at, change)| Ok((at.0 as i64, to_string(change)?))).collect::<Result<Vec<_>>>()?;
            let mut insert = QueryBuilder::new("INSERT INTO history (at, change) ");
            insert.push_values(rows, |mut row, (at, change)| _ = row.push_bind(at).push_bind(change));
            insert.build().execute(&mut *connection).await?;
        }
        Ok(())
    }

    async fn write_submission(&self, connection: &mut SqliteConnection, id: JobId, spec: &JobSpec) -> Result<()> {
        let (layout, submitted, serial) = (self.cell.layout(), &self.submitted[&id], id.serial() as i64);
        query("INSERT INTO submissions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")
            .bind(serial)
            .bind(&spec.name)
            .bind(&spec.user)
            .bind(&spec.workspace)
            .bind(&layout.allocation_of(spec.queue).name)
            .bind(&layout[spec.queue].name)
            .bind(to_string(spec)?)
            .bind(&submitted.request)
            .bind(&submitted.idempotency_key)
            .execute(&mut *connection)
            .await?;
        let Environment { stated, inherited } = &submitted.environment;
        let insert = query("INSERT INTO secrets VALUES (?, ?, ?)").bind(serial).bind(to_string(stated)?);
        insert.bind(inherited.as_ref().map(to_string).transpose()?).execute(connection).await?;
        Ok(())
    }

    async fn write_jobs(&self, connection: &mut SqliteConnection) -> Result<()> {
        let touched = self.outbox.changes.iter().filter_map(|(_, change)| change.job()).collect::<BTreeSet<_>>();
        let mut jobs: Vec<&Job> = touched
            .into_iter()
            .flat_map(|id| self.cell.members(id))
            .chain(self.outbox.finished.iter().map(|job| &**job))
            .collect();
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        for jobs in jobs.chunks(ROWS_PER_STATEMENT) {
            let rows = jobs.iter().map(|job| Ok((*job, to_string(job)?))).collect::<Result<Vec<_>>>()?;
            let mut put = QueryBuilder::new("INSERT INTO jobs ");
            put.push_values(rows, |mut row, (job, text)| {
                row.push_bind(job.id.0 as i64).push_bind(job.id.serial() as i64).push_bind(job.state().name());
                row.push_bind(job.ending.as_ref().map(|ending| ending.at.0 as i64)).push_bind(text);
            });
            put.push(" ON CONFLICT (id) DO UPDATE SET state = excluded.state, ended_at = excluded.ended_at, job = excluded.job");
            put.build().execute(&mut *connection).await?;
        }
        Ok(())
    }

    async fn write_lore(&self, connection: &mut SqliteConnection) -> Result<()> {
        for topic in &self.outbox.learned {
            let put =
                query("INSERT INTO lore VALUES (?, ?) ON CONFLICT (topic) DO UPDATE SET lesson = excluded.lesson");
            put.bind(to_string(topic)?).bind(to_string(&self.cell.lesson(topic))?).execute(&mut *connection).await?;
        }
        Ok(())
    }

    /// For each submission whose last job has ended. Returns whether there was anything to erase.
    async fn erase_inherited(&self, connection: &mut SqliteConnection) -> Result<bool> {
        let mut erased = 0;
        for root in self.outbox.finished.iter().map(|job| job.id.root()).collect::<BTreeSet<_>>() {
            if self.cell.members(root).next().is_none() {
                let erase = query("UPDATE secrets SET inherited = NULL WHERE serial = ? AND inherited IS NOT NULL");
                erased += erase.bind(root.serial() as i64).execute(&mut *connection).await?.rows_affected();
            }
        }
        Ok(erased > 0)
    }
}

#[cfg(test)]
mod tests;
