//! The cluster file's settings for executors.

use allot_api::cluster::LocalSettings;
use allot_api::kubernetes::KubernetesSettings;
use allot_core::layout::Layout;
use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};

/// The executors' sections of the cluster file. Each executor ignores the others', so one file serves all.
#[derive(Clone, Default, PartialEq)]
pub struct ExecutorSettings {
    pub local: LocalSettings,
    pub kubernetes: KubernetesSettings,
}

impl ExecutorSettings {
    /// Returns these settings, with each value that `given` sets in place of their own.
    pub fn overridden(&self, given: &ExecutorSettings) -> ExecutorSettings {
        let ExecutorSettings { mut local, kubernetes } = self.clone();
        let given = given.clone();
        local.storage.extend(given.local.storage);
        local.storage.retain(|_, folder| !folder.is_empty());
        let local = LocalSettings {
            storage: local.storage,
            container_runtime: given.local.container_runtime.or(local.container_runtime),
            hide_gpus: given.local.hide_gpus.or(local.hide_gpus),
            log_limit: given.local.log_limit.or(local.log_limit),
        };
        ExecutorSettings { local, kubernetes: kubernetes.overridden(given.kubernetes) }
    }

    /// Lists the workspaces that have settings of their own.
    pub fn workspaces(&self) -> impl Iterator<Item = &String> {
        self.kubernetes.workspaces.keys().chain(self.local.storage.keys())
    }

    /// Drops the settings of workspaces that are not in the layout.
    pub fn keep_workspaces_of(&mut self, layout: &Layout) {
        self.kubernetes.workspaces.retain(|name, _| layout.workspaces.contains_key(name));
        self.local.storage.retain(|name, _| layout.workspaces.contains_key(name));
    }

    pub fn check_storage(&self) -> Result<(), Refusal> {
        for folder in self.local.storage.values() {
            if !folder.starts_with('/') || folder.contains([':', '\0']) {
                refuse!(Invalid, "{} cannot be a workspace's `storage`; give a full path with no `:`", quoted(folder));
            }
        }
        Ok(())
    }
}
