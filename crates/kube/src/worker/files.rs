//! Getting a snapshot into a pod, and its outputs out again.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allot_api::job::POD_FOLDER;
use allot_core::job::WorkerEnd;
use allot_core::units::{bytes, count};
use allot_core::{Span, WorkerId};
use allot_executor::frames::{CommandFailed, converse};
use allot_executor::{Chunks, archives, blocking_reader, drain, no_chunks, now, one_chunk, produce, produce_blocking};
use anyhow::{Context, Result};
use futures_util::StreamExt;

use super::Worker;
use crate::client::{RETRY_PAUSE, retry};
use crate::facts::{Pod, Progress};
use crate::outputs::{self, Choice, LIST_FILES, LIST_OTHER_FILES, PACK_FILES};
use crate::setup::{CONTROL_FOLDER, FOLDER, KEEPER, KEEPER_SECONDS, SHELL, SNAPSHOT, UMASK, UNPACKER};

const TRIES: usize = 5;
const EXIT_POLL: Duration = Duration::from_millis(300);
/// Outputs may take any time, as long as some keep coming.
const LONGEST_STALL: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long a container that the hook cannot kill may outstay its grace period, at the cost of its outputs.
const OVERSTAY: Span = Span::secs(300);

pub fn has_keeper(pod: &Pod) -> bool {
    pod.worker.is_some() && pod.setting(FOLDER) == Some(POD_FOLDER)
}

fn unless_stalled(mut chunks: Chunks) -> Chunks {
    produce(async move |output| {
        while let Some(chunk) = tokio::time::timeout(LONGEST_STALL, chunks.next()).await? {
            _ = output.send(chunk).await;
        }
        Ok(())
    })
}

impl Worker {
    /// Returns whether the command was seen to succeed. The container may exit before that.
    async fn touch(&self, container: &str, file: &str) -> Result<bool> {
        let output =
            self.shared.run_script(&self.key, container, &format!(": >{CONTROL_FOLDER}/{file}"), no_chunks()).await?;
        Ok(drain(output).await.is_ok())
    }

    async fn try_to_unpack(&self, pod: &Pod) -> Result<()> {
        if pod.setting(crate::setup::AGENT).is_some() {
            self.install_agent().await?;
        }
        let Some((name, folder)) = pod.setting(SNAPSHOT).zip(pod.setting(FOLDER)) else {
            return self.touch(UNPACKER, "unpacked").await.map(drop);
        };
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
        self.touch(UNPACKER, "unpacked").await.map(drop)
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
        let read = async |script: &str| {
            self.shared.read_script(&self.key, KEEPER, &format!("cd {POD_FOLDER} || exit; {script}")).await
        };
        let limit = self.shared.settings().output_limit;
        // The job may have taken its own rights away.
        let open_up = "find . \\( -type d ! -perm -500 -o -type f ! -perm -400 \\) -exec chmod u+rX {} \\; 2>/dev/null";
        let list =
            format!("{open_up}; grep . {CONTROL_FOLDER}/given; echo; {LIST_FILES} && echo && {LIST_OTHER_FILES}");
        let lists = read(&list).await?;
        // There may be more names than fit in memory, so each is passed on as it comes.
        let chosen = Arc::new(OnceLock::new());
        let [set, get] = [chosen.clone(), chosen.clone()];
        let names = produce_blocking(move |to| {
            outputs::choose(blocking_reader(lists), limit, to).map(|choice| _ = set.set(choice))
        });
        let save_names = format!("cat >{CONTROL_FOLDER}/chosen; exit $?");
        drain(unless_stalled(self.shared.run_script(&self.key, KEEPER, &save_names, names).await?)).await?;
        let packed = unless_stalled(read(&format!("{PACK_FILES} <{CONTROL_FOLDER}/chosen")).await?);
        let (archives, name, job) = (&self.shared.archives, outputs::archive_name(self.id), Some(self.id.job));
        let earlier = if limit.is_some() { archives.read(&name).await? } else { None };
        let kept = produce_blocking(move |to| {
            let choice = || get.get().cloned().ok_or_else(|| io::Error::other("their list was cut short"));
            outputs::rewrite(blocking_reader(packed), choice, limit, earlier.map(blocking_reader), to)
        });
        archives.write(&name, job, kept).await?;
        let mut choice = chosen.get().cloned().unwrap_or_default();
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

    /// Returns whether the job's container has exited, and has not had to be given up.
    async fn await_exit(&self, pod: &Pod) -> bool {
        let own_grace = pod.grace.unwrap_or(Span::ZERO).0.saturating_sub(Span::secs(KEEPER_SECONDS as u64).0);
        let due = pod.deletion.map(|deletion| deletion.asked + Span(own_grace));
        while self.still_runs(pod).await {
            // The hook keeps to the job's own grace period, and a stop may give less.
            let kill_at = self.desired.borrow().kill_at;
            if kill_at.is_some_and(|at| now() > at + Span::secs(1)) {
                self.kill(pod).await;
            }
            if kill_at.or(due).is_some_and(|at| now() > at + OVERSTAY) && self.still_runs(pod).await {
                // The kubelet would wait for as long as it does for the keeper.
                _ = retry(|| self.shared.client.delete_pod(pod, now())).await;
                return false;
            }
            tokio::time::sleep(EXIT_POLL).await;
        }
        true
    }

    /// Lets the keeper exit. One whose pod is being deleted would otherwise hold that for its long grace period.
    async fn release_keeper(&self) {
        let is_deleted = || self.observations.borrow().as_ref().is_some_and(|pod| pod.deletion.is_some());
        while !matches!(self.touch(KEEPER, "collected").await, Ok(true)) && is_deleted() && self.is_reachable_later() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Waits for the job's container to exit, stores its outputs, and lets the keeper go. These files exist nowhere else,
    /// so it tries for as long as the pod lasts. Returns a line for the log if something was not kept.
    pub(super) async fn collect(&mut self, pod: &Pod) -> Option<String> {
        let (mut failures, mut desired) = (0, self.desired.clone());
        let stored = loop {
            if !self.await_exit(pod).await {
                break Err(anyhow::anyhow!("it would not stop"));
            }
            let began = Instant::now();
            let stored = tokio::select! {
                biased;
                // A later attempt may have saved by now.
                Ok(_) = desired.wait_for(|desired| desired.must_not_save) => break Ok(Choice::default()),
                stored = self.store_outputs() => stored,
            };
            let took = began.elapsed();
            // The node may only have been out of reach for a moment, and the job may yet save.
            if self.still_runs(pod).await {
                continue;
            }
            let error = match stored {
                Ok(choice) => break Ok(choice),
                Err(error) if !self.is_reachable_later() => break Err(error),
                Err(error) => error,
            };
            failures += 1;
            if failures > 1 {
                let (id, worker) = (self.id.job, self.id.worker);
                self.note_delay(format!(
                    "the pod of worker {worker} is kept, since its outputs cannot be stored yet: {error:#}; `allot cp \
                     {id}:PATH .` fetches them, and `allot exec {id} -- rm PATH` gives some up"
                ));
            }
            // A job that is stopped must not hold its GPUs for ever.
            if self.desired.borrow().kill_at.is_some_and(|at| now() > at + Span::secs(KEEPER_SECONDS as u64)) {
                break Err(error);
            }
            // A try that has written much before it failed is not soon repeated.
            tokio::time::sleep((RETRY_PAUSE * failures.min(10)).max(took * 4).min(LONGEST_PAUSE.max(took))).await;
        };
        self.release_keeper().await;
        match stored {
            Ok(Choice { left_out: 0, .. }) => None,
            Ok(Choice { left_out, largest_left_out: (_, name), .. }) => Some(format!(
                "{} did not fit in the {} that is kept of this folder, such as {}; write large files to a volume or a \
                 shared folder, or have `output_limit` raised",
                count(left_out, "file"),
                bytes(self.shared.settings().output_limit.unwrap_or(0)),
                allot_core::refusal::quoted(&name),
            )),
            Err(error) => Some(format!("the files that this attempt made in its folder could not be kept: {error:#}")),
        }
    }
}
