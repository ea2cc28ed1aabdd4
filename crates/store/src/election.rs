//! Which of the servers on a database leads.
//!
//! On PostgreSQL the leader is whoever holds the lease, which runs on the database's clock. On SQLite a file lock keeps
//! a second server out, so whoever opens the database leads.

use std::time::Duration;

use allot_core::{Span, Time};
use allot_executor::{Term, uptime};

use crate::sql::{Connection, Row, Statement, sql};
use crate::{Error, Location, Result, Store};

const LEASE: Span = Span::secs(6);
/// A leader stops acting this long before its lease runs out, so that what it last sent arrives in time.
const MARGIN: Span = Span::secs(1);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// A connection that is silent for longer is replaced, while there is still time to renew.
const TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_NOT_AVAILABLE: &str = "55P03";

/// A server that has opened the database and may stand for election.
pub struct Candidate {
    location: Location,
    connection: Option<Connection>,
}

pub enum Election {
    Won(Box<Store>),
    /// Another server leads, at this address.
    Lost(String),
}

fn safe_until(asked: Time) -> Time {
    asked + Span(LEASE.0 - MARGIN.0)
}

async fn won(mut store: Box<Store>) -> Result<Election> {
    store.upgrade().await?;
    Ok(Election::Won(store))
}

impl Candidate {
    /// Opens or creates a database, and brings its schema up to date.
    pub async fn open(location: &Location) -> Result<Candidate> {
        location.migrate().await?;
        Ok(Candidate { location: location.clone(), connection: None })
    }

    async fn rows<T: Row>(&mut self, statement: Statement) -> Result<Vec<T>> {
        let mut connection = self.location.reuse(self.connection.take()).await?;
        let rows = tokio::time::timeout(TIMEOUT, connection.rows(statement)).await.map_err(|_| Error::Timeout)??;
        self.connection = Some(connection);
        Ok(rows)
    }

    /// Makes every leader accept this server's administrator token, in place of the server's previous one.
    pub async fn share_token(&mut self, server: &str, hash: &str) -> Result<()> {
        if let Location::Postgres(_) = self.location {
            let put = sql("INSERT INTO server_tokens VALUES ($1, $2) ON CONFLICT (server) DO UPDATE SET hash = $2");
            self.rows::<()>(put.bind(server).bind(hash)).await?;
        }
        Ok(())
    }

    /// Stores a setting unless another server already has, and returns the stored value.
    pub async fn first_setting(&mut self, name: &'static str, own: String) -> Result<String> {
        self.rows::<()>(sql("INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO NOTHING").bind(name).bind(own))
            .await?;
        let (value,) = self
            .rows(sql("SELECT value FROM settings WHERE name = $1").bind(name))
            .await?
            .pop()
            .ok_or(Error::Timeout)?;
        Ok(value)
    }

    /// Takes the lead if nobody has it. From then on an earlier leader's commits fail.
    pub async fn try_to_lead(&mut self, address: &str) -> Result<Election> {
        if let Location::Sqlite(_) = self.location {
            let mut connection = self.location.connect().await?;
            let lead = connection.row(sql("UPDATE leader SET epoch = epoch + 1 RETURNING epoch, instance")).await?;
            return won(Store::new(&self.location, Some(connection), lead, Term::until(Time::NEVER))).await;
        }
        let take = || {
            let take = "UPDATE lease SET epoch = epoch + 1, until = now() + $1 * interval '1 ms', address = $2 \
                WHERE until < now() RETURNING epoch";
            sql(take).bind(LEASE.0).bind(address)
        };
        let asked = uptime();
        let Some((epoch,)) = self.rows_breaking_locks::<(i64,)>(take).await?.pop() else {
            let (address,) = self.rows(sql("SELECT address FROM lease")).await?.pop().unwrap_or_default();
            return Ok(Election::Lost(address));
        };
        let fence = || sql("UPDATE leader SET epoch = $1 WHERE epoch < $1 RETURNING epoch, instance").bind(epoch);
        let lead = self.rows_breaking_locks(fence).await?.pop().ok_or(Error::Deposed)?;
        let term = Term::until(safe_until(asked));
        let keeper = Candidate { location: self.location.clone(), connection: self.connection.take() };
        term.spawn(keeper.keep_lease(epoch, term.clone()));
        won(Store::new(&self.location, None, lead, term)).await
    }

    /// Runs a statement, and if it is blocked, ends the connections that hold the locks and tries again. A leader that
    /// was paused in the middle of a commit still has its locks.
    async fn rows_breaking_locks<T: Row>(&mut self, statement: impl Fn() -> Statement) -> Result<Vec<T>> {
        match self.rows(statement()).await {
            Err(Error::Database(sqlx::Error::Database(error)))
                if error.code().as_deref() == Some(LOCK_NOT_AVAILABLE) =>
            {
                let terminate = "SELECT pg_terminate_backend(pid) FROM pg_locks \
                    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
                    AND relation IN ('leader'::regclass, 'lease'::regclass) AND mode = 'RowExclusiveLock'";
                self.rows::<(bool,)>(sql(terminate)).await?;
                self.rows(statement()).await
            }
            done => done,
        }
    }

    async fn keep_lease(mut self, epoch: i64, term: Term) {
        loop {
            let renew = sql("UPDATE lease SET until = now() + $1 * interval '1 ms' WHERE epoch = $2 RETURNING epoch");
            let asked = uptime();
            match self.rows::<(i64,)>(renew.bind(LEASE.0).bind(epoch)).await {
                Ok(rows) if rows.is_empty() => return term.end(),
                Ok(_) => term.extend(safe_until(asked)),
                Err(error) => tracing::debug!("the lease was not renewed: {error}"),
            }
            tokio::time::sleep(RENEW_EVERY).await;
        }
    }
}
