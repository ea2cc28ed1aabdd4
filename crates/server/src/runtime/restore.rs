//! Putting a backup in the place of an SQLite database.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use allot_store::{Location, upkeep};
use anyhow::{Context, Result, anyhow, bail};

use super::Installation;
use crate::services::health::scratch_file_beside;

/// The suffixes of the files that make up one SQLite database.
const SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl Installation {
    /// Replaces the database with a backup. Returns the path that the old database was moved to, if there was one.
    pub async fn restore(&self, backup: &Path) -> Result<Option<PathBuf>> {
        let Some(database) = self.database.sqlite_file() else {
            bail!("this database is PostgreSQL; stop its servers, and restore it with `pg_restore`");
        };
        let mut source = File::open(backup).with_context(|| format!("cannot read {}", backup.display()))?;
        if fs::metadata(with_suffix(backup, "-wal")).is_ok_and(|log| log.len() > 0) {
            bail!(
                "{0} has its last commits in {0}-wal; fold them in first, with `sqlite3 {0} 'PRAGMA wal_checkpoint(TRUNCATE)'`",
                backup.display()
            );
        }
        let _home_lock = self.home.occupy(Some(database))?;
        let mut copy = scratch_file_beside(database)?;
        std::io::copy(&mut source, &mut copy).with_context(|| format!("cannot copy {}", backup.display()))?;
        Location::Sqlite(copy.path().into()).examine().await.map_err(|error| {
            anyhow!("{} is no usable backup ({error}); give a file from `allot server backup`", backup.display())
        })?;
        // Jobs newer than the backup have left logs and workers behind, so new jobs must not reuse their ids.
        let last = upkeep::last_serial(database).await.unwrap_or(0).max(allot_local::last_serial(self.home.path()));
        upkeep::skip_serials(copy.path(), last).await?;
        copy.as_file().sync_all()?;

        let had_one = fs::metadata(database)?.len() > 0;
        let aside = with_suffix(database, &format!(".replaced-{}", allot_executor::now().0));
        for suffix in SUFFIXES.into_iter().filter(|suffix| with_suffix(database, suffix).exists()) {
            let file = with_suffix(database, suffix);
            if had_one { fs::rename(file, with_suffix(&aside, suffix))? } else { fs::remove_file(file)? }
        }
        copy.persist(database)?;
        Ok(had_one.then_some(aside))
    }
}
