//! Checking a database and copying it, beside whoever uses it.

use std::path::Path;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection as _};

use crate::location::sqlite;
use crate::sql::{Connection, sql};
use crate::{Error, Location, Result};

async fn read_only(path: &Path) -> Result<Connection> {
    Ok(Connection::Sqlite(
        SqliteConnectOptions::new().filename(path).read_only(true).disable_statement_logging().connect().await?,
    ))
}

impl Location {
    /// Checks the database, and returns the name of its kind. It reads all of an SQLite file, and changes nothing.
    pub async fn examine(&self) -> Result<String> {
        let Location::Sqlite(path) = self else {
            let version = sql("SELECT current_setting('server_version'), current_setting('fsync')");
            let (version, fsync): (String, String) = self.connect().await?.row(version).await?;
            return if fsync == "on" { Ok(format!("PostgreSQL {version}")) } else { Err(Error::Unsynced) };
        };
        if path.metadata().is_ok_and(|file| file.len() == 0) {
            return Err(Error::Damaged("it is empty".to_owned()));
        }
        let mut connection = read_only(path).await?;
        match connection.row::<(String,)>(sql("PRAGMA quick_check(1)")).await? {
            (finding,) if finding != "ok" => Err(Error::Damaged(finding.lines().last().unwrap_or_default().to_owned())),
            _ => connection.row::<(i64,)>(sql("SELECT epoch FROM leader")).await.map(|_| "SQLite".to_owned()),
        }
    }
}

/// Writes an SQLite database as of one moment into an empty file.
pub async fn copy(from: &Path, to: &Path) -> Result<()> {
    read_only(from).await?.execute(sql("VACUUM INTO $1").bind(&*to.to_string_lossy())).await.map(drop)
}

/// Returns the serial of the last job that was submitted to an SQLite database.
pub async fn last_serial(path: &Path) -> Result<u64> {
    let (serial,): (i64,) = read_only(path).await?.row(sql("SELECT last_serial FROM leader")).await?;
    Ok(serial as u64)
}

/// Makes an SQLite database give out only serials after `last`. No server may be using it.
pub async fn skip_serials(path: &Path, last: u64) -> Result<()> {
    let mut connection = sqlite(path).connect().await?;
    sqlx::query("UPDATE leader SET last_serial = max(last_serial, $1)")
        .bind(last as i64)
        .execute(&mut connection)
        .await?;
    Ok(connection.close().await?)
}
