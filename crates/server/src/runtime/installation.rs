//! Where a server keeps its state and runs its jobs, whether or not one is running.

use allot_api::admin::Check;
use allot_store::Location;
use anyhow::Result;

use super::home::{Home, was_used};
use crate::services::health::Storage;

pub struct Installation {
    pub(super) home: Home,
    pub(super) database: Location,
    pub(super) cluster: Option<allot_kube::Connection>,
}

impl Installation {
    /// Finds the installation that `allot serve` would use with the same flags.
    pub async fn find(home: Home, database: Option<&str>, on_kubernetes: bool) -> Result<Installation> {
        let database = database.map(Location::parse).transpose().map_err(anyhow::Error::msg)?;
        let cluster = if on_kubernetes { Some(allot_kube::Connection::find().await?) } else { None };
        Ok(Installation { database: database.unwrap_or_else(|| Location::Sqlite(home.database())), home, cluster })
    }

    /// Runs the checks of `allot doctor` without a server, as they would go for a server started from this process.
    pub async fn examine(&self) -> Result<Vec<Check>> {
        let mut checks = match &self.cluster {
            Some(cluster) => cluster.check_rights(&allot_kube::Settings::new(&Default::default())?).await,
            None => tokio::task::spawn_blocking(allot_local::diagnose_alone).await?,
        };
        let storage = Storage::new(self.home.path(), &self.database);
        checks.push(match self.database.sqlite_file().filter(|file| !file.exists()) {
            Some(file) if was_used(file) => {
                let remedy = "`allot server restore` a backup, or start the server to begin afresh";
                Check::warning("database", format!("{} has gone", self.database), remedy)
            }
            Some(_) => Check::ok("database", format!("{} will be made at the first start", self.database)),
            None => storage.check_database().await,
        });
        checks.extend(storage.check_disks());
        Ok(checks)
    }
}
