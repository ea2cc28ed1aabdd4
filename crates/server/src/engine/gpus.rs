//! Tells the scheduler about other people's processes on this machine's GPUs.

use std::time::Duration;

use allot_core::cell::ForeignUse;

use super::{EngineState, Handle};

/// NVML has no event for a process that comes or goes.
const CHECK_EVERY: Duration = Duration::from_secs(3);
/// A driver that hangs must not hold up a submission for longer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

impl EngineState {
    /// Records the processes on this machine's node. A pretend node has no real GPUs, so it is skipped.
    pub(super) fn record_foreign_use(&mut self, foreign: Vec<ForeignUse>) {
        let first = self.scheduler.cell().layout().nodes().next();
        if let Some(node) = first.filter(|(_, node)| !node.declared).map(|(id, _)| id) {
            self.scheduler.update_node(self.now, node, |status| status.foreign = foreign);
        }
    }
}

impl Handle {
    pub(super) async fn refresh_foreign_use(&self) {
        if !self.executor.capabilities().sees_gpus {
            return;
        }
        let engine = self.clone();
        let check = tokio::spawn(async move {
            let _guard = engine.gpu_check.lock().await;
            let executor = engine.executor.clone();
            let foreign = tokio::task::spawn_blocking(move || executor.foreign_use()).await.unwrap_or_default();
            let recorded = engine.write(|state| {
                state.record_foreign_use(foreign);
                Ok(())
            });
            _ = recorded.await;
        });
        _ = tokio::time::timeout(CHECK_TIMEOUT, check).await;
    }

    pub async fn keep_refreshing_foreign_use(self) {
        while self.executor.capabilities().sees_gpus {
            tokio::time::sleep(CHECK_EVERY).await;
            // Behind a driver that hangs, checks must not pile up.
            drop(self.gpu_check.lock().await);
            self.refresh_foreign_use().await;
        }
    }
}
