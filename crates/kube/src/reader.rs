//! Reading the files of a worker whose pod has gone: from its kept outputs, or through a short-lived pod that mounts
//! the same volumes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_api::job::POD_FOLDER;
use allot_executor::frames::converse;
use allot_executor::{Chunks, EndedWorker, archives, blocking_reader, no_chunks, produce, produce_blocking};
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;

use crate::executor::KubeState;
use crate::facts::{Pod, Progress};
use crate::{lock, outputs, setup};

const START_TIMEOUT: Duration = Duration::from_secs(300);
const START_POLL: Duration = Duration::from_millis(200);

/// Deletes a reader's pod, however its request ends.
struct Reader(Arc<KubeState>, Pod);

impl Drop for Reader {
    fn drop(&mut self) {
        let pod = lock(&self.0.cache).pod(&self.1.key, &self.1.uid).cloned();
        if let Some(pod) = pod {
            self.0.remove(pod);
        }
    }
}

impl KubeState {
    pub async fn read_files(self: &Arc<Self>, worker: EndedWorker<'_>, path: &str) -> Result<Chunks> {
        let settings = self.settings();
        let site = settings.site(worker.workspace)?;
        let path = site.path_in_container(worker.program, path);
        if worker.program.snapshot.is_some() && Path::new(&path).starts_with(POD_FOLDER) {
            let name = outputs::archive_name(worker.id);
            let read = async || self.archives.read(&name).await?.context("none of them were kept");
            let (first, second) = (read().await?, read().await?);
            return Ok(produce_blocking(move |to| {
                outputs::pack_path(blocking_reader(second), &outputs::Links::of(blocking_reader(first))?, &path, to)
            }));
        } else if !setup::outlasts_pod(&settings, site, worker.program, &path) {
            bail!("{path} went with its pod; have the job write to a shared folder or a volume, or give it --snapshot");
        }

        let wanted = setup::reader_pod(&settings, site, worker.program, self.node_for_reader(worker.node)?)?;
        let reader = Reader(
            self.clone(),
            self.client.create_pod(&site.namespace, &wanted, false).await.map_err(anyhow::Error::msg)?,
        );
        tokio::time::timeout(START_TIMEOUT, self.await_start(&reader.1))
            .await
            .context("no pod has started to read them")??;
        let command = self.exec(&reader.1.key, &reader.1.container, archives::pack_path(&path).into()).await?;
        let mut archive = converse(command, no_chunks());
        Ok(produce(async move |output| {
            let _reader = reader;
            while let Some(chunk) = archive.next().await {
                _ = output.send(chunk).await;
            }
            Ok(())
        }))
    }

    /// Prefers the worker's own node, which has its image and can reach its volumes. It also removes the readers that an
    /// earlier server left.
    fn node_for_reader(self: &Arc<Self>, own: &str) -> Result<String> {
        let cache = lock(&self.cache);
        for pod in cache.pods.values().filter(|pod| pod.has_ended() && pod.setting(setup::READER).is_some()) {
            self.remove(pod.clone());
        }
        let ready = cache.nodes.iter().filter(|(_, node)| node.is_ready).map(|(name, _)| name);
        ready.max_by_key(|name| *name == own).cloned().context("no node is ready")
    }

    async fn await_start(&self, reader: &Pod) -> Result<()> {
        loop {
            let progress = lock(&self.cache).pod(&reader.key, &reader.uid).map(|pod| pod.progress.clone());
            match progress {
                Some(Progress::Running(_)) => return Ok(()),
                Some(Progress::Ended { .. }) => {
                    bail!("the pod that was to read them has failed; check that its image has sh")
                }
                Some(Progress::Waiting(Some(error))) => bail!("no pod can start to read them: {}", error.message),
                _ => tokio::time::sleep(START_POLL).await,
            }
        }
    }
}
