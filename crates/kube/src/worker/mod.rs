//! One worker's task: it gets a pod onto its node, follows it to its end, and reports that.

mod agent;
mod claims;
mod files;
mod launch;
mod log;
mod rotated;
mod signals;
mod terminal;
mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use allot_core::directive::Report;
use allot_core::job::WorkerEnd;
use allot_core::{Span, Time, WorkerId};
use allot_executor::{LogKind, now};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ListParams, ObjectList};
use serde_json::json;
use tokio::sync::watch;

pub use self::claims::take_gpus_by_claim;
pub use self::files::has_keeper;
pub use self::launch::{Gang, Plan};
pub use self::log::Copier;
use self::log::Copying;
pub use self::terminal::Keyboard;
use self::terminal::Terminal;
use crate::cache::ObservedPod;
use crate::client::{path, retry};
use crate::executor::KubeState;
use crate::facts::{Key, Pod, Progress};
use crate::setup::{KEEPER_SECONDS, OPTIONAL_SHELL, SHELL};
use crate::{DONE, FINALIZER, lock};

/// How long the kubelet may go on failing to pull an image or to make a container.
const START_ERROR_TIMEOUT: Span = Span::secs(45);
/// How long the kubelet may go on failing to set up a volume or a network, which can take minutes and still succeed.
const WARNING_TIMEOUT: Span = Span::secs(300);
/// How often a pod that has not started is checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// A pod that was force-deleted is killed within this long, if its node is up.
const FORCED_STOP: Span = Span::secs(5);
/// How far a kubelet's clock may be behind the API server's.
const SKEW: Span = Span::secs(5);

/// What is wanted of a worker, after its launch.
#[derive(Clone, Copy)]
pub struct Desired {
    pub kill_at: Option<Time>,
    pub must_not_save: bool,
    pub warning: bool,
    pub log: bool,
}

/// The state of one worker's task.
pub struct Worker {
    shared: Arc<KubeState>,
    id: WorkerId,
    key: Key,
    /// Whether someone else created the worker's pod.
    is_external: bool,
    /// The pod's UID, once the worker has a pod.
    uid: Option<String>,
    desired: watch::Receiver<Desired>,
    observations: watch::Receiver<ObservedPod>,
    /// The end to report once the pod has gone, if we are the ones who give the pod up.
    pending_end: Option<WorkerEnd>,
    delay: Option<String>,
    /// A copy of the pod's `allot/warned` annotation, which the cache may be late to show.
    warned: Option<bool>,
    /// Whether the Secret has been made, if the pod was bound without it.
    late_secret: Option<watch::Receiver<bool>>,
}

impl Worker {
    pub fn new(
        shared: Arc<KubeState>,
        id: WorkerId,
        key: Key,
        uid: Option<String>,
        desired: watch::Receiver<Desired>,
    ) -> Worker {
        let observations = lock(&shared.cache).follow(&key);
        Worker {
            shared,
            id,
            key,
            is_external: uid.is_some(),
            uid,
            desired,
            observations,
            pending_end: None,
            delay: None,
            warned: None,
            late_secret: None,
        }
    }

    pub async fn run(mut self, plan: Option<Plan>) {
        let gang = plan.as_ref().map(Plan::gang).filter(|_| self.id.worker == 0);
        let (at, end) = match Box::pin(self.launch(plan)).await {
            Ok(pod) => self.follow(pod, gang.as_ref()).await,
            Err(end) => (now(), end),
        };
        // If worker 0 succeeded before its address was seen, the others start without that address.
        if let Some(gang) = &gang
            && matches!(end, WorkerEnd::Exited { code: 0, .. })
        {
            gang.set_master("0.0.0.0");
        }
        let Worker { shared, id, key, observations, .. } = self;
        drop(observations);
        lock(&shared.cache).unfollow(&key);
        _ = shared.reports.send(Report::Ended { worker: id, at, end });
    }

    fn is_told_to_stop(&self) -> bool {
        self.desired.borrow().kill_at.is_some()
    }

    fn owns(&self, pod: &Pod) -> bool {
        self.uid.as_ref().map_or(pod.worker == Some(self.id), |uid| *uid == pod.uid)
    }

    fn observed(&mut self) -> ObservedPod {
        let observed = self.observations.borrow_and_update().clone();
        observed.filter(|pod| self.owns(pod))
    }

    /// Fetches the pod from the API server, since the cache may not have caught up with what we have just done.
    async fn look_up(&self) -> ObservedPod {
        let found = Box::pin(retry(|| self.shared.client.pod(&self.key))).await;
        found.ok().filter(|pod| self.owns(pod)).map(Arc::new)
    }

    fn note_delay(&mut self, cause: String) {
        if self.delay.as_ref() != Some(&cause) {
            _ = self.shared.reports.send(Report::Delayed(self.id, self.delay.insert(cause).clone()));
        }
    }

    /// Returns the end of a worker whose pod was deleted.
    fn removal(&mut self, code: Option<i32>) -> WorkerEnd {
        let cause = format!("pod {} was deleted", self.key);
        self.pending_end.take().unwrap_or(match code {
            Some(code) if self.is_told_to_stop() => WorkerEnd::Exited { code, signalled: true, note: None },
            None if self.is_told_to_stop() => WorkerEnd::NeverLaunched,
            _ if self.is_external => WorkerEnd::Withdrawn(cause),
            _ => WorkerEnd::Lost(format!("{cause} by someone else")),
        })
    }

    fn ending(&mut self, pod: &Pod, at: Option<Time>, end: &WorkerEnd) -> WorkerEnd {
        // In doubt, a worker that exited 0 is taken to have been stopped, and not to have finished.
        let may_be_cleaned_up =
            pod.is_of_job && !self.is_told_to_stop() && !matches!(end, WorkerEnd::Exited { code: 137 | 143, .. });
        let is_too_late = |at: Time, asked| if may_be_cleaned_up { at > asked } else { at + SKEW >= asked };
        let was_cut_short = pod.interruption().is_some_and(|asked| at.is_none_or(|at| is_too_late(at, asked)));
        match end {
            WorkerEnd::Exited { code, .. } if was_cut_short => self.removal(Some(*code)),
            _ if was_cut_short => self.removal(None),
            _ if let Some(fault) = self.missing_shell(pod, end) => fault,
            // Its pod cannot be tried again, and its controller makes another.
            WorkerEnd::LaunchFault(cause) if self.is_external => WorkerEnd::Lost(cause.clone()),
            _ => self.pending_end.take().unwrap_or_else(|| self.own_end(end)),
        }
    }

    /// Notes an image that has no shell, so that the job is launched again without one.
    fn missing_shell(&self, pod: &Pod, end: &WorkerEnd) -> Option<WorkerEnd> {
        let WorkerEnd::Unlaunchable { code: 127, cause } = end else { return None };
        pod.setting(OPTIONAL_SHELL).filter(|_| cause.contains(SHELL))?;
        lock(&self.shared.images_without_shell).insert(pod.image.clone()?);
        Some(WorkerEnd::LaunchFault("its image has no sh to keep standard error apart with".to_owned()))
    }

    fn start_log(&self, pod: &Pod) -> Copying {
        match Terminal::of(&self.shared, self.id, pod) {
            Some(terminal) => Copying::start(&self.shared, |over| terminal.keep_attached(over)),
            None => {
                Copying::start(&self.shared, |over| Copier::new(self.shared.clone(), self.id, pod).keep_copying(over))
            }
        }
    }

    fn own_end(&self, end: &WorkerEnd) -> WorkerEnd {
        let mut end = end.clone();
        if let WorkerEnd::Exited { signalled, .. } = &mut end {
            *signalled = self.warned == Some(true);
        }
        end
    }

    async fn delete(&self, pod: &Pod) {
        let client = &self.shared.client;
        let mut kill_at = self.desired.borrow().kill_at.unwrap_or(Time(0));
        if files::has_keeper(pod) && pod.progress == Progress::Running(None) {
            kill_at = kill_at.max(now()) + Span::secs(KEEPER_SECONDS as u64);
        }
        if self.is_external && pod.deletion.is_none() && !lock(&self.shared.unwanted).contains(&self.id) {
            // The condition lets a Job's `podFailurePolicy` tell this from a failure. Without a time, Kubernetes takes
            // the condition for a stale one and clears it, sometimes before the pod is deleted.
            let condition = json!({
                "type": "DisruptionTarget",
                "status": "True",
                "reason": "PreemptionByScheduler",
                "message": "allot stopped this pod",
                "lastTransitionTime": allot_api::status::timestamp(now()),
            });
            _ = retry(|| client.set_condition(&self.key, json!({"uid": pod.uid}), condition.clone())).await;
        }
        if matches!(pod.progress, Progress::Running(Some(_))) && pod.deletion.is_none() {
            // Without this mark the next server would take the job for interrupted, and run it again.
            let mark = json!({"metadata": {"uid": pod.uid, "annotations": {DONE: "true"}}});
            _ = retry(|| client.patch(path("pods", &self.key.namespace), &self.key.name, mark.clone())).await;
        }
        // The pod's resources are not free until it has gone, so a refused deletion is tried again.
        while let Some(error) = retry(|| client.delete_pod(pod, kill_at)).await.err().filter(|error| !error.is_gone()) {
            tracing::warn!("pod {} could not be deleted: {error}", self.key);
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// Returns the pod's latest warning event, if it is recent. The kubelet reports a volume or a network that it
    /// cannot set up only in events.
    async fn recent_warning(&self, pod: &Pod) -> Option<String> {
        let filter = ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", pod.uid));
        let list = self.shared.client.call::<ObjectList<Event>>(|| path("events", &self.key.namespace).list(&filter));
        let events =
            list.await.ok()?.items.into_iter().filter(|event| event.reason.as_deref() != Some("FailedScheduling"));
        let latest = events.max_by_key(|event| event.last_timestamp.clone())?;
        let age = jiff::Timestamp::now().duration_since(latest.last_timestamp?.0);
        // The kubelet tries a mount again after at most two minutes.
        (age.as_secs() < 150).then_some(format!("{}: {}", latest.reason?, latest.message?))
    }

    async fn check_warnings(&mut self, pod: &Pod, since: &mut Option<Time>) {
        if pod.progress == Progress::Waiting(None)
            && pod.is_accepted
            && let Some(warning) = self.recent_warning(pod).await
        {
            self.track_delay(warning, WARNING_TIMEOUT, since);
        }
    }

    /// Reports what delays a pod, and gives up a pod of ours if the delay outlasts `timeout`.
    fn track_delay(&mut self, cause: String, timeout: Span, since: &mut Option<Time>) {
        if now() - *since.get_or_insert_with(now) > timeout && !self.is_external {
            self.pending_end.get_or_insert_with(|| WorkerEnd::LaunchFault(cause.clone()));
        }
        self.note_delay(cause);
    }

    async fn follow(&mut self, mut pod: Arc<Pod>, gang: Option<&Gang>) -> (Time, WorkerEnd) {
        let mut has_started = false;
        let mut is_killed = false;
        let mut is_deleted = false;
        let mut is_unpacked = false;
        let mut collected = None;
        let mut log = None;
        let mut blocked_since = None;
        let mut warned_since = None;
        let mut final_since = None;
        if self.is_external && pod.is_of_job && !pod.has_finalizer && pod.deletion.is_none() && !pod.has_ended() {
            // A Job may delete its pods as soon as they end, and their results would go with them.
            let keep = json!({"metadata": {"uid": pod.uid, "finalizers": [FINALIZER]}});
            _ = Box::pin(self.shared.client.patch(path("pods", &self.key.namespace), &self.key.name, keep)).await;
        }
        let mut ending = loop {
            if let (Some(address), Some(gang)) = (&pod.address, gang) {
                gang.set_master(address);
            }
            self.warned = self.warned.or(pod.warned());
            let is_waiting = matches!(pod.progress, Progress::Waiting(_));
            // An external pod's log is copied when it is asked for, and before it is lost.
            let wants_log =
                self.desired.borrow().log || self.is_told_to_stop() || pod.deletion.is_some() || pod.has_ended();
            if wants_log && !is_waiting && log.is_none() {
                log = Some(self.start_log(&pod));
            }
            match &pod.progress {
                Progress::Ended { at, end } => {
                    // A kubelet's times are cut to whole seconds.
                    let is_old = |at: &Time| now() - *at > SKEW;
                    break (at.filter(is_old).unwrap_or_else(now), self.ending(&pod, *at, end));
                }
                Progress::Running(own_end) => {
                    if !std::mem::replace(&mut has_started, true) {
                        _ = self.shared.reports.send(Report::Started(self.id));
                        if !self.is_external && pod.setting(crate::setup::AGENT).is_some() {
                            self.shared.client.term.spawn(self.shared.clone().keep_tunnel(self.id, pod.clone()));
                        }
                    }
                    let own_end =
                        own_end.as_ref().filter(|_| pod.interruption().is_none()).map(|end| self.own_end(end));
                    self.pending_end = self.pending_end.take().or(own_end);
                    let is_stopping = self.is_told_to_stop() || self.pending_end.is_some() || pod.deletion.is_some();
                    if self.desired.borrow().warning && self.warned.is_none() && !is_stopping {
                        Box::pin(self.warn(&pod)).await;
                    }
                }
                Progress::Waiting(Some(start_error))
                    if start_error.message.contains(&format!("secret \"{}\" not found", self.key.name))
                        && self.late_secret.as_ref().is_some_and(|is_made| !*is_made.borrow()) =>
                {
                    self.note_delay("it waits for worker 0 to have an address".to_owned());
                }
                Progress::Waiting(Some(start_error)) => {
                    if !self.is_external && self.shared.learn_from_start_error(&pod, &start_error.message) {
                        self.pending_end.get_or_insert(WorkerEnd::LaunchFault(start_error.message.clone()));
                    }
                    self.pending_end =
                        self.pending_end.take().or(start_error.permanent_end().filter(|_| !self.is_external));
                    self.track_delay(start_error.message.clone(), START_ERROR_TIMEOUT, &mut blocked_since);
                }
                Progress::Waiting(None) if pod.awaits_snapshot && !std::mem::replace(&mut is_unpacked, true) => {
                    let mut desired = self.desired.clone();
                    let failure = tokio::select! {
                        biased;
                        _ = desired.wait_for(|desired| desired.kill_at.is_some()) => None,
                        unpacked = Box::pin(self.unpack(&pod)) => unpacked.err(),
                    };
                    self.pending_end = self.pending_end.take().or(failure);
                }
                Progress::Waiting(None) => {}
            }
            let is_final = pod.deletion.is_some_and(|deletion| deletion.is_final);
            if is_final && (is_waiting || now() - *final_since.get_or_insert_with(now) >= FORCED_STOP) {
                break (now(), self.removal(None));
            }
            if self.desired.borrow().must_not_save && !is_waiting && !std::mem::replace(&mut is_killed, true) {
                Box::pin(self.kill(&pod)).await;
            }
            let is_ending = match &pod.progress {
                Progress::Running(own_end) => own_end.is_some() || pod.deletion.is_some(),
                _ => false,
            };
            if is_ending && !is_final && files::has_keeper(&pod) && collected.is_none() {
                collected = Some(Box::pin(self.collect(&pod)).await);
            }
            if (self.is_told_to_stop() || self.pending_end.is_some()) && !std::mem::replace(&mut is_deleted, true) {
                Box::pin(self.delete(&pod)).await;
            }
            let pause = if is_final { Duration::from_secs(1) } else { CHECK_INTERVAL };
            let needs_polling = is_waiting || is_final || self.observations.borrow().is_none();
            let next = tokio::select! {
                _ = self.observations.changed() => self.observed(),
                Ok(()) = self.desired.changed() => continue,
                () = tokio::time::sleep(pause), if needs_polling => match self.observed() {
                    Some(pod) => {
                        Box::pin(self.check_warnings(&pod, &mut warned_since)).await;
                        Some(pod)
                    }
                    None => self.look_up().await,
                },
            };
            match next {
                Some(next) => pod = next,
                None => break (now(), self.removal(None)),
            }
        };
        if let Some(log) = log {
            log.finish().await;
        }
        let has_gpus = pod.needs.split(&self.shared.settings().gpu_resource).0.gpu > 0 || !pod.claim_names.is_empty();
        if let (WorkerEnd::Exited { code: 1.., signalled: false, .. }, Some(node)) = (&ending.1, &pod.node)
            && has_gpus
            && !self.is_external
            && let Some(started) = pod.started
            && let Some(cause) = Box::pin(self.shared.fault_behind_failure(node, now() - started)).await
        {
            ending.1 = WorkerEnd::Lost(cause);
        }
        let copier = Copier::new(self.shared.clone(), self.id, &pod);
        _ = Box::pin(copier.check_whole(pod.lines_printed)).await;
        let was_lost = has_started && files::has_keeper(&pod);
        let lost = || was_lost.then(|| "its pod went before the files in its folder could be kept".to_owned());
        if let Some(notice) = collected.unwrap_or_else(lost) {
            copier.close_with(LogKind::Stderr, &notice).await;
            if let WorkerEnd::Exited { code: 0, note, .. } = &mut ending.1 {
                note.get_or_insert(notice);
            }
        }
        ending
    }
}
