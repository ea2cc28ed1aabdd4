//! The database: the current state and the events that led to it, written in one synced transaction for each batch.

mod archives;
mod batch;
mod election;
mod events;
mod expiry;
mod filter;
mod layout;
mod ledger;
mod location;
mod logs;
mod pending;
mod reader;
pub mod records;
mod series;
mod sql;
#[cfg(test)]
mod tests;
mod unwritten;
mod upgrade;
pub mod upkeep;
mod writer;

pub use self::archives::Archives;
pub use self::batch::Batch;
pub use self::election::{Candidate, Election};
pub use self::events::{EventFilter, StoredEvent};
pub use self::expiry::{Expiry, RetentionKind};
pub use self::filter::{Filter, Scope};
pub use self::layout::OwnershipChange;
pub use self::ledger::Ledger;
pub use self::location::Location;
pub use self::logs::Logs;
pub use self::pending::{AuditEntry, ENDED_INPUT, PendingRecords, Submitted};
pub use self::reader::{Reader, StoredJob};
pub use self::records::StoredRequest;
pub use self::series::{Means, Series};
pub use self::writer::Store;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another server has taken over this database")]
    Deposed,
    #[error("it does not answer")]
    Timeout,
    #[error("its disk is full")]
    Full,
    #[error("it does not sync its commits, so a loss of power can lose jobs")]
    Unsynced,
    #[error("the database's pooler must keep sessions, as PgBouncer does with `pool_mode = session`")]
    Pooled,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("{0}")]
    Database(sqlx::Error),
    #[error("its schema cannot be brought up to date ({0})")]
    Migration(sqlx::migrate::MigrateError),
    #[error("a stored record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Error {
        // Each list has SQLite's codes first, and then PostgreSQL's.
        match error.as_database_error().and_then(|cause| Some((cause.code()?.into_owned(), cause.message().to_owned())))
        {
            Some((code, _)) if ["13", "53100"].contains(&&*code) => Error::Full,
            Some((code, message)) if ["11", "26", "779", "XX001", "XX002"].contains(&&*code) => Error::Damaged(message),
            // A prepared statement is missing, or is there already.
            Some((code, _)) if ["26000", "42P05"].contains(&&*code) => Error::Pooled,
            _ if matches!(error, sqlx::Error::PoolTimedOut) => Error::Timeout,
            _ => Error::Database(error),
        }
    }
}

impl From<sqlx::migrate::MigrateError> for Error {
    fn from(error: sqlx::migrate::MigrateError) -> Error {
        use sqlx::migrate::MigrateError::{Execute, ExecuteMigration};
        if let Execute(error) | ExecuteMigration(error, _) = error { error.into() } else { Error::Migration(error) }
    }
}

impl Error {
    pub fn remedy(&self) -> &'static str {
        match self {
            Error::Full => "make room there, then try again",
            Error::Damaged(_) | Error::Record(_) => "stop the server, and restore a backup",
            Error::Pooled => "have it do so, or connect to PostgreSQL itself",
            Error::Unsynced => "set `fsync = on`",
            Error::Migration(_) => "if a newer allot wrote it, upgrade this one",
            _ => "check that it is up and has room on its disk, then try again",
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
