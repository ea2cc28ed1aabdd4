//! The parts of a cluster file that are for the executors. Each ignores the other's, so one file serves both.

use allot_api::cluster::{ClusterFile, LocalSettings};
use allot_api::kubernetes::KubernetesSettings;
use allot_core::Refusal;
use allot_core::layout::Layout;
use allot_store::Store;

const LOCAL: &str = "local";
const KUBERNETES: &str = "kubernetes";

#[derive(Clone, Default, PartialEq)]
pub struct ExecutorSettings {
    pub local: LocalSettings,
    pub kubernetes: KubernetesSettings,
}

impl ExecutorSettings {
    pub fn of(file: ClusterFile) -> ExecutorSettings {
        ExecutorSettings { local: file.local, kubernetes: file.kubernetes }
    }

    pub(super) async fn load(store: &mut Store) -> allot_store::Result<ExecutorSettings> {
        let [local, kubernetes] = [store.setting(LOCAL).await?, store.setting(KUBERNETES).await?];
        let [local, kubernetes] = [local, kubernetes].map(|text| text.unwrap_or_else(|| "{}".to_owned()));
        Ok(ExecutorSettings { local: serde_json::from_str(&local)?, kubernetes: serde_json::from_str(&kubernetes)? })
    }

    /// The parts that differ from `before`, by name, as they are stored.
    pub(super) fn changes(&self, before: &ExecutorSettings) -> serde_json::Result<Vec<(&'static str, String)>> {
        let parts = [
            (self.local != before.local, LOCAL, serde_json::to_string(&self.local)?),
            (self.kubernetes != before.kubernetes, KUBERNETES, serde_json::to_string(&self.kubernetes)?),
        ];
        Ok(parts.into_iter().filter_map(|(differs, name, text)| differs.then_some((name, text))).collect())
    }

    /// With what is stated in place of its own, for the workspaces of a layout.
    pub(super) fn restated(self, stated: ExecutorSettings, layout: &Layout) -> Result<ExecutorSettings, Refusal> {
        stated.kubernetes.workspaces.keys().try_for_each(|name| layout.workspace_named(name).map(drop))?;
        let mut kubernetes = self.kubernetes.restated(stated.kubernetes);
        kubernetes.workspaces.retain(|name, _| layout.workspaces.contains_key(name));
        let local = LocalSettings {
            container_runtime: stated.local.container_runtime.or(self.local.container_runtime),
            log_limit: stated.local.log_limit.or(self.local.log_limit),
        };
        Ok(ExecutorSettings { local, kubernetes })
    }
}
