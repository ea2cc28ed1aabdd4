//! Sending a running pod its stop signal ahead of its time limit.

use anyhow::Context;
use k8s_openapi::api::core::v1 as core;
use kube::api::AttachParams;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::Worker;
use crate::client::{PATIENCE, path, persist};
use crate::facts::Pod;
use crate::{WARNED, stop};

impl Worker {
    /// The pod is marked first, so that no later server warns it again, and so that its exit is seen to follow a signal.
    pub(super) async fn warn(&mut self, pod: &Pod) {
        self.mark(pod, true).await;
        let sent = tokio::time::timeout(PATIENCE, self.run_warning(pod)).await;
        match sent.context("its node does not answer").flatten() {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => tracing::warn!("pod {} could not be warned of its time limit: {error:#}", self.key),
        }
        self.mark(pod, false).await;
    }

    async fn mark(&mut self, pod: &Pod, took_it: bool) {
        self.warned = Some(took_it);
        let mark = json!({"metadata": {"uid": pod.uid, "annotations": {WARNED: took_it.to_string()}}});
        let client = &self.shared.client;
        _ = persist(|| client.patch(path("pods", &self.key.namespace), &self.key.name, mark.clone())).await;
    }

    /// Returns whether any process took it.
    async fn run_warning(&self, pod: &Pod) -> anyhow::Result<bool> {
        let pods = kube::Api::<core::Pod>::namespaced(self.shared.client.inner.clone(), &self.key.namespace);
        let command = pods.get(&self.key.name).await?.spec.as_ref().and_then(stop::warning);
        let command = command.context("its template's `preStop` hook has taken the place of ours")?;
        let options = AttachParams::default().container(&pod.container).stderr(false);
        let mut process = pods.exec(&self.key.name, command, &options).await?;
        let (status, mut said) = (process.take_status(), String::new());
        process.stdout().context("it has no output")?.take(1024).read_to_string(&mut said).await?;
        // A program that exits at once takes the command with it, which is no failure to start.
        match futures_util::future::OptionFuture::from(status).await.flatten() {
            Some(status) if status.reason.as_deref() == Some("InternalError") => {
                anyhow::bail!("{}", status.message.unwrap_or_default())
            }
            _ => Ok(said.trim() != stop::NOBODY),
        }
    }
}
