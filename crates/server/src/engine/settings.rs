//! The parts of a cluster file that are not the layout. Each executor ignores the other's, so one file serves both.

use allot_api::cluster::{ClusterFile, LocalSettings, Retention};
use allot_api::kubernetes::KubernetesSettings;
use allot_api::notebook::NotebookSettings;
use allot_api::value::Lifetime;
use allot_core::layout::Layout;
use allot_core::refusal::quoted;
use allot_core::{Refusal, Span, refuse};
use allot_store::Store;
use serde::de::DeserializeOwned;

const LOCAL: &str = "local";
const KUBERNETES: &str = "kubernetes";
const NOTEBOOKS: &str = "notebooks";
const RETENTION: &str = "retention";

#[derive(Clone, Default, PartialEq)]
pub struct ServerSettings {
    pub local: LocalSettings,
    pub kubernetes: KubernetesSettings,
    pub notebooks: NotebookSettings,
    pub retention: Retention,
}

impl ServerSettings {
    pub fn of(file: ClusterFile) -> ServerSettings {
        let ClusterFile { local, kubernetes, notebooks, retention, .. } = file;
        ServerSettings { local, kubernetes, notebooks, retention }
    }

    pub(super) async fn load(store: &mut Store) -> allot_store::Result<ServerSettings> {
        async fn part<T: Default + DeserializeOwned>(store: &mut Store, name: &str) -> allot_store::Result<T> {
            Ok(store.setting(name).await?.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
        }
        Ok(ServerSettings {
            local: part(store, LOCAL).await?,
            kubernetes: part(store, KUBERNETES).await?,
            notebooks: part(store, NOTEBOOKS).await?,
            retention: part(store, RETENTION).await?,
        })
    }

    /// The parts that differ from `before`, by name, as they are stored.
    pub(super) fn changes(&self, before: &ServerSettings) -> serde_json::Result<Vec<(&'static str, String)>> {
        let parts = [
            (self.local != before.local, LOCAL, serde_json::to_string(&self.local)?),
            (self.kubernetes != before.kubernetes, KUBERNETES, serde_json::to_string(&self.kubernetes)?),
            (self.notebooks != before.notebooks, NOTEBOOKS, serde_json::to_string(&self.notebooks)?),
            (self.retention != before.retention, RETENTION, serde_json::to_string(&self.retention)?),
        ];
        Ok(parts.into_iter().filter_map(|(differs, name, text)| differs.then_some((name, text))).collect())
    }

    pub(super) fn describe_change(&self, name: &str) -> String {
        let fate = |life: &Option<Lifetime>| match life.as_ref().filter(|life| life.0 != Span::FOREVER) {
            Some(life) => format!("after {life}"),
            None => "never".to_owned(),
        };
        let Retention { jobs, logs } = &self.retention;
        match name {
            RETENTION => {
                format!("retention: ended jobs are removed {}, and logs by themselves {}", fate(jobs), fate(logs))
            }
            _ => format!("{name} settings: changed"),
        }
    }

    /// With what is stated in place of its own, for the workspaces of a layout.
    pub(super) fn restated(self, stated: ServerSettings, layout: &Layout) -> Result<ServerSettings, Refusal> {
        stated
            .kubernetes
            .workspaces
            .keys()
            .chain(stated.local.storage.keys())
            .try_for_each(|name| layout.workspace_named(name).map(drop))?;
        let mut kubernetes = self.kubernetes.restated(stated.kubernetes);
        kubernetes.workspaces.retain(|name, _| layout.workspaces.contains_key(name));
        let mut storage = self.local.storage;
        storage.extend(stated.local.storage);
        storage.retain(|name, folder| layout.workspaces.contains_key(name) && !folder.is_empty());
        if let Some(folder) = storage.values().find(|folder| !folder.starts_with('/') || folder.contains([':', '\0'])) {
            refuse!(Invalid, "{} cannot be a workspace's `storage`; give a full path with no `:`", quoted(folder));
        }
        let local = LocalSettings {
            storage,
            container_runtime: stated.local.container_runtime.or(self.local.container_runtime),
            log_limit: stated.local.log_limit.or(self.local.log_limit),
        };
        let retention = Retention {
            jobs: stated.retention.jobs.or(self.retention.jobs),
            logs: stated.retention.logs.or(self.retention.logs),
        };
        Ok(ServerSettings { local, kubernetes, retention, notebooks: self.notebooks.restated(stated.notebooks)? })
    }
}
