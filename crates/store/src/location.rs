//! Where a database is, and how to connect to it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use include_dir::{Dir, File, include_dir};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::pool::PoolOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, PgConnection, SqlSafeStr};

use crate::Result;
use crate::sql::{Connection, Pool, within};

pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Each file is named `NUMBER_NAME.sql`. A released one is never edited.
static SQLITE_MIGRATIONS: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/sqlite");
static POSTGRES_MIGRATIONS: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/postgres");

#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
}

/// What a pool of connections is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Reads, with this many connections.
    Reading(u32),
    /// Writes that are not worth a sync each.
    Logging,
}

/// The text never includes the password.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Sqlite(path) => path.display().fmt(f),
            Location::Postgres(options) => {
                let name = options.get_database().unwrap_or(options.get_username());
                write!(f, "`{name}` at {}:{}", options.get_host(), options.get_port())
            }
        }
    }
}

fn migrator(folder: &'static Dir) -> Migrator {
    let migration = |file: &'static File| {
        let (number, name) = file.path().file_stem()?.to_str()?.split_once('_')?;
        let sql = file.contents_utf8()?.into_sql_str();
        Some(Migration::new(number.parse().ok()?, name.into(), MigrationType::Simple, sql, false))
    };
    Migrator::with_migrations(folder.files().filter_map(migration).collect())
}

pub(crate) fn sqlite(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        // WAL's usual NORMAL survives a crash of the process, but can lose acknowledged commits with the power.
        .synchronous(SqliteSynchronous::Full)
        // Erased secrets must not linger in free pages.
        .pragma("secure_delete", "ON")
        // A pattern must match the same names here as on PostgreSQL.
        .pragma("case_sensitive_like", "ON")
        // A long read, such as a backup, lets the log grow.
        .pragma("journal_size_limit", "16777216")
        // In KiB, for each connection. The kernel caches the file for them all.
        .pragma("cache_size", "-512")
        .busy_timeout(BUSY_TIMEOUT)
        .disable_statement_logging()
}

/// A pooler refuses any setting that comes with the connection, so ours follow as statements.
fn postgres(options: &PgConnectOptions) -> PgConnectOptions {
    options.clone().application_name("allot").extra_float_digits(None).disable_statement_logging()
}

async fn set_up(connection: &mut PgConnection, syncs: bool) -> sqlx::Result<()> {
    // The last setting frees the locks of a connection that we gave up on.
    let settings = format!(
        "SET synchronous_commit = {syncs}; SET lock_timeout = '1s'; SET client_min_messages = warning; \
         SET idle_in_transaction_session_timeout = '10s'"
    );
    connection.execute(AssertSqlSafe(settings)).await.map(drop)
}

/// Returns the options of a pool with no timers, so that an idle server sleeps.
fn pool<DB: sqlx::Database>(connections: u32) -> PoolOptions<DB> {
    PoolOptions::new().max_connections(connections).idle_timeout(None).max_lifetime(None)
}

fn has_several_hosts(url: &str) -> bool {
    let authority = url.split(['/', '?']).nth(2).unwrap_or_default();
    authority.rsplit('@').next().is_some_and(|hosts| hosts.contains(','))
}

impl Location {
    /// Parses a database URL. The error is a sentence with the remedy, and never includes the password.
    pub fn parse(url: &str) -> std::result::Result<Location, String> {
        let path = url.strip_prefix("sqlite://").or(url.strip_prefix("sqlite:")).unwrap_or(url);
        match path.split_once("://").map(|(scheme, _)| scheme) {
            Some("postgres" | "postgresql") if has_several_hosts(url) => {
                Err("the database URL has several hosts; give one address that always leads to the primary".to_owned())
            }
            Some("postgres" | "postgresql") => url.parse().map(|options| Location::Postgres(Box::new(options))).map_err(|error| {
                format!("the database URL is not usable ({error}); write postgres://USER:PASSWORD@HOST/NAME, with the password percent-encoded")
            }),
            Some(scheme) => Err(format!("`{scheme}` databases are not supported; give sqlite://PATH or postgres://HOST/NAME")),
            None => match path.split_once('?').map_or(path, |(path, _)| path) {
                "" | ":memory:" => Err("a database in memory would lose jobs; give sqlite://PATH".to_owned()),
                path => std::path::absolute(path).map(Location::Sqlite).map_err(|error| format!("{path}: {error}")),
            },
        }
    }

    pub fn sqlite_file(&self) -> Option<&Path> {
        if let Location::Sqlite(path) = self { Some(path) } else { None }
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        Ok(match self {
            Location::Sqlite(path) => Connection::Sqlite(sqlite(path).create_if_missing(true).connect().await?),
            Location::Postgres(options) => {
                let mut connection = within(CONNECT_TIMEOUT, postgres(options).connect()).await?;
                within(CONNECT_TIMEOUT, set_up(&mut connection, true)).await?;
                Connection::Postgres(connection)
            }
        })
    }

    pub(crate) async fn migrate(&self) -> Result<()> {
        match self.connect().await? {
            Connection::Sqlite(mut connection) => migrator(&SQLITE_MIGRATIONS).run(&mut connection).await?,
            Connection::Postgres(mut connection) => {
                // Servers that start together take turns.
                sqlx::raw_sql("SET lock_timeout = '60s'").execute(&mut connection).await?;
                migrator(&POSTGRES_MIGRATIONS).run(&mut connection).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn pool(&self, purpose: Purpose) -> Pool {
        match (self, purpose) {
            (Location::Sqlite(path), Purpose::Reading(connections)) => Pool::Sqlite(
                pool(connections).test_before_acquire(false).connect_lazy_with(sqlite(path).read_only(true)),
            ),
            (Location::Sqlite(path), Purpose::Logging) => {
                Pool::Sqlite(pool(1).connect_lazy_with(sqlite(path).synchronous(SqliteSynchronous::Normal)))
            }
            (Location::Postgres(options), _) => {
                let connections = if let Purpose::Reading(connections) = purpose { connections } else { 4 };
                let pool = pool(connections).after_connect(|connection, _| Box::pin(set_up(connection, false)));
                Pool::Postgres(pool.acquire_timeout(Duration::from_secs(3)).connect_lazy_with(postgres(options)))
            }
        }
    }
}
