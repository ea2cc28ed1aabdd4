//! Getting a snapshot into a pod, and its outputs out again.

use std::time::Duration;

use allot_api::job::POD_FOLDER;
use allot_core::job::WorkerEnd;
use allot_core::units::{bytes, count};
use allot_core::{Span, WorkerId};
use allot_executor::frames::{CommandFailed, converse};
use allot_executor::{archives, blocking_reader, drain, no_chunks, now, produce_blocking};
use anyhow::{Context, Result};
use tokio::sync::oneshot;

use super::Worker;
use crate::client::RETRY_PAUSE;
use crate::facts::{Pod, Progress};
use crate::outputs;
use crate::setup::{CONTROL_FOLDER, FOLDER, KEEPER, KEEPER_SECONDS, SHELL, SNAPSHOT, UMASK, UNPACKER};

const TRIES: usize = 5;
const EXIT_POLL: Duration = Duration::from_millis(300);
const COLLECT_TIMEOUT: Duration = Duration::from_secs(KEEPER_SECONDS as u64 * 2);

pub fn has_keeper(pod: &Pod) -> bool {
    pod.worker.is_some() && pod.setting(FOLDER) == Some(POD_FOLDER)
}

impl Worker {
    async fn touch(&self, container: &str, file: &str) -> Result<()> {
        let output =
            self.shared.run_script(&self.key, container, &format!(": >{CONTROL_FOLDER}/{file}"), no_chunks()).await?;
        // The container may exit before the command is seen to.
        _ = drain(output).await;
        Ok(())
    }

    async fn try_to_unpack(&self, pod: &Pod) -> Result<()> {
        let (name, folder) = pod.setting(SNAPSHOT).zip(pod.setting(FOLDER)).context("its pod names no snapshot")?;
        let archives = &self.shared.archives;
        let snapshot = archives.read(name).await?.context("it is no longer stored")?;
        let mut layers = vec![snapshot];
        let mut command = archives::unpack_snapshot(folder);
        if has_keeper(pod) {
            command = ["tar", "-xzof", "-", "-C", POD_FOLDER].map(str::to_owned).into();
            // Every worker of a gang resumes from the checkpoint that worker 0 has saved.
            for worker in [0].into_iter().chain(Some(self.id.worker).filter(|&own| own > 0)) {
                layers.extend(archives.read(&outputs::archive_name(WorkerId { worker, ..self.id })).await?);
            }
        }
        let mask = pod.setting(UMASK).unwrap_or("022");
        command.splice(..0, [SHELL, "-c", r#"umask "$0" && exec "$@""#, mask].map(str::to_owned));
        for layer in layers {
            drain(converse(self.shared.exec(&self.key, UNPACKER, command.clone().into()).await?, layer)).await?;
        }
        self.touch(UNPACKER, "unpacked").await
    }

    /// Unpacks the snapshot and any outputs of earlier attempts, and lets the job's container start.
    pub(super) async fn unpack(&self, pod: &Pod) -> Result<(), WorkerEnd> {
        let mut tries = 1..TRIES;
        loop {
            let Err(error) = self.try_to_unpack(pod).await else { return Ok(()) };
            let cause = format!("its snapshot could not be unpacked: {error:#}");
            match error.downcast_ref().and_then(CommandFailed::of) {
                Some(CommandFailed { code: 127, .. }) => {
                    let cause = format!("{cause}; use an image that has sh, tar and gzip");
                    return Err(WorkerEnd::Unlaunchable { code: 127, cause });
                }
                _ if tries.next().is_none() => return Err(WorkerEnd::LaunchFault(cause)),
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Stores what has changed in the folder, and returns the names of the files that were too large.
    async fn store_outputs(&self, pod: &Pod) -> Result<Vec<String>> {
        let archives = &self.shared.archives;
        let snapshot =
            archives.read(pod.setting(SNAPSHOT).unwrap_or_default()).await?.context("its snapshot has gone")?;
        let folder =
            converse(self.shared.exec(&self.key, KEEPER, archives::pack_path(POD_FOLDER).into()).await?, no_chunks());
        let limit = self.shared.settings().output_limit;
        let (tell, left_out) = oneshot::channel();
        let changes = produce_blocking(move |to| {
            _ = tell.send(outputs::keep_changes(blocking_reader(snapshot), blocking_reader(folder), limit, to)?);
            Ok(())
        });
        archives.write(&outputs::archive_name(self.id), Some(self.id.job), changes).await?;
        Ok(left_out.await?)
    }

    /// A kubelet does not update a pod's status while it stops the pod, so the container itself is asked.
    async fn still_runs(&self, pod: &Pod) -> bool {
        pod.progress == Progress::Running(None) && self.shared.has_shell(pod).await
    }

    /// Waits for the job's container to exit, stores its outputs, and lets the keeper go. Returns a line for the log if
    /// something was not kept.
    pub(super) async fn collect(&self, pod: &Pod) -> Option<String> {
        let mut tries = 1..TRIES;
        let stored = loop {
            while self.still_runs(pod).await {
                // The hook keeps to the job's own grace period, and a stop may give less.
                if self.desired.borrow().kill_at.is_some_and(|at| now() > at + Span::secs(1)) {
                    self.kill(pod).await;
                }
                tokio::time::sleep(EXIT_POLL).await;
            }
            // A later attempt may have saved by now.
            if self.desired.borrow().must_not_save {
                break Ok(Vec::new());
            }
            match tokio::time::timeout(COLLECT_TIMEOUT, self.store_outputs(pod)).await.context("it took too long") {
                // The node was only out of reach for a moment, and the job may yet save.
                Ok(Ok(_)) if self.still_runs(pod).await => {}
                Ok(Err(_)) if tries.next().is_some() => tokio::time::sleep(RETRY_PAUSE).await,
                stored => break stored.flatten(),
            }
        };
        _ = self.touch(KEEPER, "collected").await;
        match stored {
            Ok(left_out) if left_out.is_empty() => None,
            Ok(left_out) => Some(format!(
                "{} did not fit in the {} that is kept of this folder, such as {}; write large files to a volume or a \
                 shared folder, or have `output_limit` raised",
                count(left_out.len(), "file"),
                bytes(self.shared.settings().output_limit),
                allot_core::refusal::quoted(&left_out[0]),
            )),
            Err(error) => Some(format!("the files that this attempt made in its folder could not be kept: {error:#}")),
        }
    }
}
