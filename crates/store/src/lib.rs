//! The database: current state plus an append-only history, written in one synced transaction for each batch.

mod reader;
mod writer;

use std::path::Path;
use std::time::Duration;

use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, SqlSafeStr};

pub use self::reader::{Filter, Reader, StoredJob};
pub use self::writer::{Batch, Store, Submitted};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another server has taken over this database")]
    Deposed,
    #[error("{0}")]
    Database(#[from] sqlx::Error),
    #[error("its schema cannot be brought up to date ({0}); if a newer allot wrote it, upgrade this one")]
    Migration(#[from] sqlx::migrate::MigrateError),
    #[error("a stored record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// In order. A released migration is never edited.
const MIGRATIONS: &[(&str, &str)] = &[
    ("initial", include_str!("../migrations/0001_initial.sql")),
    ("lore", include_str!("../migrations/0002_lore.sql")),
];

fn migrator() -> Migrator {
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &(name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        // WAL's usual NORMAL survives a crash of the process, but can lose acknowledged commits with the power.
        .synchronous(SqliteSynchronous::Full)
        // Erased secrets must not linger in free pages.
        .pragma("secure_delete", "ON")
        .busy_timeout(BUSY_TIMEOUT)
        .disable_statement_logging()
}
