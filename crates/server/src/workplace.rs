//! Keeping a server from looking for a database's workers in the wrong place.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// Where a database's workers are. A server that looked for them elsewhere would take them for lost, and run them twice.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workplace {
    /// Processes. Servers that share a database keep their records and logs in the first one's home.
    Local(Option<SharedHome>),
    Kubernetes,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SharedHome {
    host: String,
    pub path: PathBuf,
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Workplace {
    pub fn new(on_kubernetes: bool, shared_home: Option<&Path>) -> Workplace {
        match on_kubernetes {
            true => Workplace::Kubernetes,
            false => Workplace::Local(shared_home.map(|path| SharedHome { host: host_name(), path: path.to_owned() })),
        }
    }

    /// The one to use, given the one that the database has.
    pub fn reconcile(self, stored: Option<Workplace>, has_workers: bool) -> Result<Workplace> {
        match (&self, stored) {
            (Workplace::Kubernetes, Some(Workplace::Local(_))) | (Workplace::Local(_), Some(Workplace::Kubernetes)) => {
                bail!(
                    "this database belongs to a server with the other --executor; give this one a database of its own, to which \
                 `allot export` can carry the configuration"
                )
            }
            (Workplace::Local(Some(own)), Some(Workplace::Local(Some(first)))) => match first.host == own.host {
                true if first.path.is_dir() => Ok(Workplace::Local(Some(first))),
                false if has_workers => bail!(
                    "this database's jobs run as processes on `{}`, where this server cannot follow them; run it there, or use \
                     --executor kubernetes for several machines",
                    first.host
                ),
                _ => Ok(self),
            },
            _ => Ok(self),
        }
    }
}
