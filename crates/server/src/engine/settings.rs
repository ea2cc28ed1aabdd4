//! The parts of a cluster file that are not the layout. Each executor ignores the other's, so one file serves both.

use allot_api::cluster::{ClusterFile, LocalSettings};
use allot_api::kubernetes::KubernetesSettings;
use allot_api::notebook::NotebookSettings;
use allot_core::layout::Layout;
use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use allot_store::Store;
use serde_json::from_str;

const LOCAL: &str = "local";
const KUBERNETES: &str = "kubernetes";
const NOTEBOOKS: &str = "notebooks";

#[derive(Clone, Default, PartialEq)]
pub struct ExecutorSettings {
    pub local: LocalSettings,
    pub kubernetes: KubernetesSettings,
    pub notebooks: NotebookSettings,
}

impl ExecutorSettings {
    pub fn of(file: ClusterFile) -> ExecutorSettings {
        ExecutorSettings { local: file.local, kubernetes: file.kubernetes, notebooks: file.notebooks }
    }

    pub(super) async fn load(store: &mut Store) -> allot_store::Result<ExecutorSettings> {
        let parts = [store.setting(LOCAL).await?, store.setting(KUBERNETES).await?, store.setting(NOTEBOOKS).await?];
        let [local, kubernetes, notebooks] = parts.map(|text| text.unwrap_or_else(|| "{}".to_owned()));
        Ok(ExecutorSettings {
            local: from_str(&local)?,
            kubernetes: from_str(&kubernetes)?,
            notebooks: from_str(&notebooks)?,
        })
    }

    /// The parts that differ from `before`, by name, as they are stored.
    pub(super) fn changes(&self, before: &ExecutorSettings) -> serde_json::Result<Vec<(&'static str, String)>> {
        let parts = [
            (self.local != before.local, LOCAL, serde_json::to_string(&self.local)?),
            (self.kubernetes != before.kubernetes, KUBERNETES, serde_json::to_string(&self.kubernetes)?),
            (self.notebooks != before.notebooks, NOTEBOOKS, serde_json::to_string(&self.notebooks)?),
        ];
        Ok(parts.into_iter().filter_map(|(differs, name, text)| differs.then_some((name, text))).collect())
    }

    /// With what is stated in place of its own, for the workspaces of a layout.
    pub(super) fn restated(self, stated: ExecutorSettings, layout: &Layout) -> Result<ExecutorSettings, Refusal> {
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
        Ok(ExecutorSettings { local, kubernetes, notebooks: self.notebooks.restated(stated.notebooks)? })
    }
}
