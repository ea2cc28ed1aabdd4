//! Getting a snapshot into a pod, and its outputs out again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::job::POD_FOLDER;
use allot_core::job::WorkerEnd;
use allot_core::units::{bytes, count};
use allot_core::{Span, WorkerId};
use allot_executor::frames::{CommandFailed, converse};
use allot_executor::{Chunks, archives, blocking_reader, drain, no_chunks, now, one_chunk, produce_blocking};
use anyhow::{Context, Result};

use super::Worker;
use crate::client::RETRY_PAUSE;
use crate::facts::{Pod, Progress};
use crate::outputs::{self, Choice, LIST_FILES, PACK_FILES};
use crate::setup::{CONTROL_FOLDER, FOLDER, KEEPER, SHELL, SNAPSHOT, UMASK, UNPACKER};

const TRIES: usize = 5;
const EXIT_POLL: Duration = Duration::from_millis(300);
const COLLECT_TIMEOUT: Duration = Duration::from_secs(1800);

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
        let mask = pod.setting(UMASK).unwrap_or("022");
        let unpack = async |mut command: Vec<String>, layer: Option<Chunks>| {
            let Some(layer) = layer else { return anyhow::Ok(()) };
            command.splice(..0, [SHELL, "-c", r#"umask "$0" && exec "$@""#, mask].map(str::to_owned));
            Ok(drain(converse(self.shared.exec(&self.key, UNPACKER, command.into()).await?, layer)).await?)
        };
        if has_keeper(pod) {
            let command = || ["tar", "-xzof", "-", "-C", POD_FOLDER].map(str::to_owned).into();
            let [first, own] = [0, self.id.worker].map(|worker| outputs::archive_name(WorkerId { worker, ..self.id }));
            unpack(command(), Some(snapshot)).await?;
            // Every worker of a gang resumes from worker 0's checkpoint. It must not keep that as its own, or a later
            // attempt would get the stale copy.
            if first != own {
                unpack(command(), archives.read(&first).await?).await?;
            }
            let list = format!("cd {POD_FOLDER} && {LIST_FILES} >{CONTROL_FOLDER}/given");
            let once = format!("[ -e {CONTROL_FOLDER}/listed ] || {{ {list} && : >{CONTROL_FOLDER}/listed; }}");
            drain(self.shared.run_script(&self.key, UNPACKER, &once, no_chunks()).await?).await?;
            let delete = [SHELL, "-c", &format!("cd {POD_FOLDER} && xargs -0 rm -f --; exit $?")].map(str::to_owned);
            unpack(delete.into(), archives.read(&outputs::deletions_name(self.id)).await?).await?;
            unpack(command(), archives.read(&own).await?).await?;
        } else {
            unpack(archives::unpack_snapshot(folder), Some(snapshot)).await?;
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
                    let cause = format!("{cause}; use an image that has sh, tar, gzip, find, stat and xargs");
                    return Err(WorkerEnd::Unlaunchable { code: 127, cause });
                }
                _ if tries.next().is_none() => return Err(WorkerEnd::LaunchFault(cause)),
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Stores what has changed in the folder. Only that leaves the pod, however large the rest is.
    async fn store_outputs(&self) -> Result<Choice> {
        let run = async |script: &str, input| {
            self.shared.run_script(&self.key, KEEPER, &format!("cd {POD_FOLDER} || exit; {script}"), input).await
        };
        let limit = self.shared.settings().output_limit;
        let lists = run(&format!("grep . {CONTROL_FOLDER}/given; echo; {LIST_FILES}"), no_chunks()).await?;
        let mut choice = tokio::task::spawn_blocking(move || outputs::choose(blocking_reader(lists), limit)).await??;
        let names = std::mem::take(&mut choice.names);
        let files = names.iter().filter(|&&byte| byte == 0).count();
        let packed = if names.is_empty() { no_chunks() } else { run(PACK_FILES, one_chunk(names)).await? };
        let (archives, name, job) = (&self.shared.archives, outputs::archive_name(self.id), Some(self.id.job));
        let outgrown = std::mem::take(&mut choice.outgrown);
        let earlier = if outgrown.is_empty() { None } else { archives.read(&name).await? };
        let kept = produce_blocking(move |to| {
            let earlier = earlier.map(|earlier| (blocking_reader(earlier), outgrown));
            outputs::rewrite(blocking_reader(packed), files, limit, earlier, to)
        });
        archives.write(&name, job, kept).await?;
        archives.write(&outputs::deletions_name(self.id), job, one_chunk(std::mem::take(&mut choice.deleted))).await?;
        Ok(choice)
    }

    fn is_reachable_later(&self) -> bool {
        let is_there = |pod: &Arc<Pod>| !pod.has_ended() && pod.deletion.is_none_or(|deletion| !deletion.is_final);
        self.observations.borrow().as_ref().is_some_and(is_there)
    }

    /// A kubelet does not update a pod's status while it stops the pod, so the container itself is asked.
    async fn still_runs(&self, pod: &Pod) -> bool {
        pod.progress == Progress::Running(None) && self.shared.has_shell(pod).await
    }

    /// Waits for the job's container to exit, stores its outputs, and lets the keeper go. Returns a line for the log if
    /// something was not kept.
    pub(super) async fn collect(&self, pod: &Pod) -> Option<String> {
        let (mut tries, mut failing_since) = (1..TRIES, None);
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
                break Ok(Choice::default());
            }
            let stored = tokio::time::timeout(COLLECT_TIMEOUT, self.store_outputs()).await.context("it took too long");
            // The node may only have been out of reach for a moment, and the job may yet save.
            if self.still_runs(pod).await {
                failing_since = None;
                continue;
            }
            let error = match stored.flatten() {
                Ok(choice) => break Ok(choice),
                Err(error) => error,
            };
            // An outage of the cluster or the database is waited out, since these files exist nowhere else.
            let has_tries = error.downcast_ref().and_then(CommandFailed::of).is_none() || tries.next().is_some();
            let is_in_time = failing_since.get_or_insert_with(Instant::now).elapsed() < COLLECT_TIMEOUT;
            if !has_tries || !is_in_time || !self.is_reachable_later() {
                break Err(error);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        _ = self.touch(KEEPER, "collected").await;
        match stored {
            Ok(Choice { left_out: 0, .. }) => None,
            Ok(Choice { left_out, largest_left_out: (_, name), .. }) => Some(format!(
                "{} did not fit in the {} that is kept of this folder, such as {}; write large files to a volume or a \
                 shared folder, or have `output_limit` raised",
                count(left_out, "file"),
                bytes(self.shared.settings().output_limit),
                allot_core::refusal::quoted(&name),
            )),
            Err(error) => Some(format!("the files that this attempt made in its folder could not be kept: {error:#}")),
        }
    }
}
