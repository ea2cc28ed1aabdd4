//! Signalling a running pod's processes without deleting it.

use std::time::Duration;

use anyhow::Context;
use kube::api::AttachParams;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::Worker;
use crate::client::{RETRY_PAUSE, TIMEOUT, path, retry};
use crate::facts::Pod;
use crate::{WARNED, lock, stop};

const KILL_TRIES: usize = 3;
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

impl Worker {
    /// Warns the pod of its time limit. The pod is marked first, so that no later server warns it again, and so that
    /// its exit is seen to follow a signal.
    pub(super) async fn warn(&mut self, pod: &Pod) {
        self.mark(pod, true).await;
        let sent = tokio::time::timeout(TIMEOUT, self.run_hook(pod, "warn")).await;
        match sent.context("its node does not answer").flatten() {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => tracing::warn!("pod {} could not be warned of its time limit: {error:#}", self.key),
        }
        self.mark(pod, false).await;
    }

    /// Kills the pod's processes through its hook. A deletion always sends the stop signal first, at which the job
    /// would save over a later attempt's checkpoint.
    pub(super) async fn kill(&self, pod: &Pod) {
        // A node that has just returned may take a moment to be reachable.
        for _ in 0..KILL_TRIES {
            let is_ready = |node: &String| lock(&self.shared.cache).nodes.get(node).is_some_and(|node| node.is_ready);
            if self.is_external || !pod.node.iter().any(is_ready) {
                return;
            }
            match tokio::time::timeout(KILL_TIMEOUT, self.run_hook(pod, "kill")).await {
                Ok(Ok(_)) => return,
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn mark(&mut self, pod: &Pod, took_it: bool) {
        self.warned = Some(took_it);
        let mark = json!({"metadata": {"uid": pod.uid, "annotations": {WARNED: took_it.to_string()}}});
        let client = &self.shared.client;
        _ = retry(|| client.patch(path("pods", &self.key.namespace), &self.key.name, mark.clone())).await;
    }

    /// Runs the pod's hook in a mode, and returns whether any process received the signal.
    async fn run_hook(&self, pod: &Pod, mode: &str) -> anyhow::Result<bool> {
        let pods = self.shared.pods(&self.key);
        let command = pods.get(&self.key.name).await?.spec.as_ref().and_then(|spec| stop::hook_in_mode(spec, mode));
        let command = command.context("its template's `preStop` hook has taken the place of ours")?;
        let options = AttachParams::default().container(&pod.container).stderr(false);
        let mut process = pods.exec(&self.key.name, command, &options).await?;
        let status = process.take_status();
        let mut output = String::new();
        process.stdout().context("it has no output")?.take(1024).read_to_string(&mut output).await?;
        // A program that exits at once takes the command with it, which is no failure to start.
        match futures_util::future::OptionFuture::from(status).await.flatten() {
            Some(status) if status.reason.as_deref() == Some("InternalError") => {
                anyhow::bail!("{}", status.message.unwrap_or_default())
            }
            _ => Ok(output.trim() != stop::NOBODY),
        }
    }
}
