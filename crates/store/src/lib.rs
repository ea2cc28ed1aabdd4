//! The database: current state plus an append-only history, written in one synced transaction for each batch.

mod batch;
mod election;
mod ledger;
mod location;
mod logs;
mod reader;
mod records;
mod series;
mod sql;
#[cfg(test)]
mod tests;
mod writer;

pub use self::batch::{Batch, Submitted};
pub use self::election::{Candidate, Election};
pub use self::ledger::Ledger;
pub use self::location::Location;
pub use self::logs::{LogEnd, Logs};
pub use self::reader::{Filter, Reader, Scope, StoredJob};
pub use self::records::{Deed, Paperwork};
pub use self::series::{Means, Series};
pub use self::writer::Store;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another server has taken over this database")]
    Deposed,
    #[error("it does not answer")]
    Silent,
    #[error("{0}")]
    Database(sqlx::Error),
    #[error("its schema cannot be brought up to date ({0}); if a newer allot wrote it, upgrade this one")]
    Migration(#[from] sqlx::migrate::MigrateError),
    #[error("a stored record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Error {
        if matches!(error, sqlx::Error::PoolTimedOut) { Error::Silent } else { Error::Database(error) }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
