//! Opening the executor. Nothing past start-up knows which one it is.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_core::Refusal;
use allot_core::cell::Saved;
use allot_executor::{Connections, Executor, ExecutorSettings, Reports, host};
use allot_kube::{Identity, KubeExecutor, KubeOptions, Prometheus};
use allot_local::{LauncherSource, LocalExecutor, LocalOptions};
use allot_store::Store;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Installation, Options};
use crate::access::secrets::new_secret;

const POD_SECRET: &str = "pod_secret";
const IDENTITY: &str = "workplace";

pub struct Opened {
    pub executor: Arc<dyn Executor>,
    /// Settings that must be stored before the executor starts anything.
    pub settings: Vec<(&'static str, String)>,
}

pub async fn open(
    options: &Options,
    installation: &Installation,
    prometheus: Option<Prometheus>,
    store: &mut Store,
    cell: &Saved,
    (reports, connections): (Reports, Connections),
) -> Result<Opened> {
    let home = options.home.path();
    let stored = store.setting(IDENTITY).await?.map(|text| serde_json::from_str(&text)).transpose()?;
    let stored = stored.or((!cell.layout.nodes.is_empty()).then_some(ExecutorIdentity::Local(None)));
    let own = ExecutorIdentity::new(installation.cluster.is_some(), store.is_shared().then_some(home));
    let identity = own.reconcile(stored, cell.jobs.iter().any(|job| job.attempt().is_some()))?;
    let mut settings = vec![(IDENTITY, serde_json::to_string(&identity)?)];
    let term = store.term().clone();

    if let Some(connection) = installation.cluster.clone() {
        let secret = store.setting(POD_SECRET).await?.map_or_else(new_secret, Ok)?;
        settings.push((POD_SECRET, secret.clone()));
        let executor = KubeExecutor::open(KubeOptions {
            connection,
            identity: Identity { instance: store.instance().to_owned(), secret },
            holder: (!store.is_shared()).then(|| format!("{}:{}", host::name(), home.display())),
            prometheus,
            logs: Arc::new(store.logs().clone()),
            connections,
            archives: Arc::new(store.archives()),
            reports,
            term,
        });
        return Ok(Opened { executor: Arc::new(executor.await?), settings });
    }

    let home = if let ExecutorIdentity::Local(Some(first)) = &identity { &first.path } else { home };
    let executor = LocalExecutor::open(LocalOptions {
        home,
        instance: store.instance(),
        launcher: options.launcher.clone().map(LauncherSource::Service).unwrap_or_default(),
        known: cell.layout.nodes.iter().find(|node| !node.declared).map(|node| &node.machine),
        forget_gpus: options.prune,
        archives: Arc::new(store.archives()),
        reports,
        term,
    });
    Ok(Opened { executor: Arc::new(executor?), settings })
}

/// One cluster file may serve both executors, so a fault in either's section is refused wherever it is applied.
pub fn check_settings(settings: &ExecutorSettings) -> Result<(), Refusal> {
    allot_kube::Settings::new(&settings.kubernetes).map(drop)
}

/// Where a database's workers run. A server that looked for them elsewhere would count them as lost, and run them
/// twice.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ExecutorIdentity {
    /// Workers are local processes. Servers that share a database keep their records and logs in the first server's
    /// home.
    Local(Option<SharedHome>),
    Kubernetes,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SharedHome {
    host: String,
    pub path: PathBuf,
}

impl ExecutorIdentity {
    pub fn new(on_kubernetes: bool, shared_home: Option<&Path>) -> ExecutorIdentity {
        if on_kubernetes {
            ExecutorIdentity::Kubernetes
        } else {
            ExecutorIdentity::Local(shared_home.map(|path| SharedHome { host: host::name(), path: path.to_owned() }))
        }
    }

    /// Returns the identity to use, given the one that is stored in the database.
    pub fn reconcile(self, stored: Option<ExecutorIdentity>, has_workers: bool) -> Result<ExecutorIdentity> {
        match (&self, stored) {
            (ExecutorIdentity::Kubernetes, Some(ExecutorIdentity::Local(_)))
            | (ExecutorIdentity::Local(_), Some(ExecutorIdentity::Kubernetes)) => {
                bail!(
                    "this database belongs to a server with the other --executor; give this one a database of its own, to which \
                 `allot export` can carry the configuration"
                )
            }
            (ExecutorIdentity::Local(Some(own)), Some(ExecutorIdentity::Local(Some(first)))) => {
                let is_same_host = first.host == own.host;
                if is_same_host && first.path.is_dir() {
                    Ok(ExecutorIdentity::Local(Some(first)))
                } else if !is_same_host && has_workers {
                    bail!(
                        "this database's jobs run as processes on `{}`, where this server cannot follow them; run it there, or use \
                     --executor kubernetes for several machines",
                        first.host
                    )
                } else {
                    Ok(self)
                }
            }
            _ => Ok(self),
        }
    }
}
