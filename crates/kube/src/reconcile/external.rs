//! External pods: which of them are jobs, which still wait for admission, and which have been withdrawn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_api::job::JobFile;
use allot_api::{limits, quantity};
use allot_core::cell::Cell;
use allot_core::job::{Job, State, WorkerEnd};
use allot_core::units::count;
use allot_core::{JobId, Refusal, RefusalKind, Scheduler, Span, Time, refuse};
use rustc_hash::{FxHashMap, FxHashSet};

use super::admission::Context;
use super::reasons::Reasons;
use crate::cache::Cache;
use crate::executor::KubeState;
use crate::facts::{GangSize, Key, Pod, Progress};
use crate::lock;

/// A refusal may lapse with no change to the pod, as one for too many waiting jobs does.
const RETRY_AFTER: Span = Span::secs(10);

/// The pods that would make one job, and whether they may be admitted yet.
type Batch = (Vec<Arc<Pod>>, Result<(), Refusal>);

/// Why a pod is not a job yet.
pub struct Blocked {
    pub refusal: Option<Refusal>,
    /// The earliest time of the next admission. It keeps a new job from following the pod's last one at once.
    not_before: Time,
}

#[derive(Default)]
pub struct ExternalPods {
    /// Each admitted pod's UID, job and worker number.
    admitted: FxHashMap<Key, (String, JobId, u32)>,
    pub blocked: BTreeMap<Key, Blocked>,
    /// The admitted pods that had an affinity or a spread, and no node when they were last looked at.
    awaiting_others: BTreeSet<Key>,
    retry_at: Option<Time>,
}

impl ExternalPods {
    pub fn due(&self) -> Option<Time> {
        self.retry_at
    }

    pub fn worker_of(&self, pod: &Pod) -> Option<(JobId, u32)> {
        self.admitted.get(&pod.key).filter(|(uid, ..)| *uid == pod.uid).map(|&(_, job, worker)| (job, worker))
    }

    pub fn record(&mut self, shared: &KubeState, job: &Job) {
        for (number, pod) in (0..).zip(job.spec.origin.external_workers()) {
            self.blocked.remove(&pod.into());
            self.admitted.insert(pod.into(), (pod.uid.clone(), job.id, number));
        }
        lock(&shared.origins).insert(job.id, job.spec.origin.clone());
    }

    /// Releases the pods of a job that has ended. If the job was cancelled while all its pods still waited for a node,
    /// they are deleted. Otherwise the pods that never had a node are considered for admission again.
    pub fn release(&mut self, shared: &Arc<KubeState>, cache: &mut Cache, job: &Job, now: Time) {
        lock(&shared.origins).remove(&job.id);
        let members = job.spec.origin.external_workers();
        for key in members.iter().map(Key::from) {
            if self.admitted.get(&key).is_some_and(|&(_, of, _)| of == job.id) {
                self.admitted.remove(&key);
            }
        }
        let pods: Vec<Arc<Pod>> = members.iter().filter_map(|pod| cache.pod(&pod.into(), &pod.uid)).cloned().collect();
        let is_whole = pods.iter().filter(|pod| pod.awaits_a_node()).count() == members.len();
        let is_unwanted = is_whole && job.state() == State::Cancelled;
        for pod in pods {
            cache.changes.nodes.extend(pod.occupied_node().map(str::to_owned));
            if pod.has_finalizer {
                shared.let_go(pod.clone());
            }
            if pod.awaits_a_node() {
                let not_before = if is_unwanted || job.state() == State::Failed { now + RETRY_AFTER } else { now };
                self.blocked.insert(pod.key.clone(), Blocked { refusal: None, not_before });
                cache.changes.external_pods.push(pod.key.clone());
                if is_unwanted {
                    shared.remove(pod);
                }
            }
        }
    }

    /// Admits the changed pods and gangs that are ready, retries blocked pods when that is due, and returns the new
    /// jobs.
    pub fn admit_changed(
        &mut self,
        context: &Context,
        scheduler: &mut Scheduler,
        mut keys: Vec<Key>,
        gangs: BTreeSet<Key>,
        retries_all: bool,
        reasons: &mut Reasons,
    ) -> Vec<(JobId, JobFile)> {
        let cache = context.cache;
        let now = context.now;
        if self.retry_at.take_if(|at| *at <= now).is_some() || retries_all {
            keys.extend(self.blocked.keys().cloned());
        }
        keys.extend(
            gangs
                .iter()
                .filter_map(|gang| cache.gang(gang).iter().find(|pod| self.is_unadmitted(pod)))
                .map(|pod| pod.key.clone()),
        );
        self.awaiting_others.retain(|key| cache.awaiting_others.contains(key) && self.admitted.contains_key(key));
        let mut waiting = Vec::new();
        for key in keys {
            self.withdraw_if_gone(context, scheduler, &key);
            let kept = cache.pods.get(&key).filter(|pod| pod.is_external && pod.has_finalizer);
            if let Some(pod) = kept.filter(|pod| self.worker_of(pod).is_none()) {
                context.shared.let_go(pod.clone());
            }
            let pod = cache.pods.get(&key).filter(|pod| pod.is_external && pod.awaits_a_node());
            if let Some(pod) = pod {
                reasons.watch(pod, now);
            }
            match pod.filter(|pod| self.is_unadmitted(pod)) {
                Some(pod) => waiting.push(pod),
                None => _ = self.blocked.remove(&key),
            }
        }
        // Creation times are in whole seconds, and within one the order seen is kept.
        waiting.sort_by_key(|pod| pod.created);

        let mut jobs = Vec::new();
        let mut seen = FxHashSet::default();
        for pod in waiting {
            let gang = pod.gang().map(|gang| gang.key);
            if !seen.insert((gang.is_some(), gang.clone().unwrap_or_else(|| pod.key.clone()))) {
                continue;
            }
            let batches = match &gang {
                Some(gang) => self.split_gang(context, scheduler.cell(), gang),
                None => vec![(vec![pod.clone()], Ok(()))],
            };
            for (pods, readiness) in batches {
                if pods.iter().any(|pod| self.blocked.get(&pod.key).is_some_and(|blocked| blocked.not_before > now)) {
                    continue;
                }
                let name = gang.as_ref().filter(|_| pods.len() > 1).map_or(&pods[0].key.name, |gang| &gang.name);
                let readiness = readiness.and_then(|()| self.await_turn(cache, &pods[0]));
                match readiness.and_then(|()| context.admit(scheduler, name, &pods)) {
                    Ok((id, file)) => {
                        self.record(context.shared, &scheduler.cell()[id]);
                        jobs.push((id, file));
                        self.awaiting_others
                            .extend(pods.iter().filter(|it| it.awaits_others()).map(|it| it.key.clone()));
                    }
                    Err(refusal) => {
                        let blocked = || Blocked { refusal: Some(refusal.clone()), not_before: now };
                        self.blocked.extend(pods.iter().map(|pod| (pod.key.clone(), blocked())));
                    }
                }
            }
        }
        self.retry_at = self.retry_at.or(Some(now + RETRY_AFTER)).filter(|_| !self.blocked.is_empty());
        jobs
    }

    /// Has a pod wait for the last one like it, if where that goes decides where this one may.
    fn await_turn(&self, cache: &Cache, pod: &Pod) -> Result<(), Refusal> {
        if !pod.constraints.topology.depends_on(pod, &cache.peers) {
            return Ok(());
        }
        let in_line = self.awaiting_others.iter().filter_map(|key| cache.pods.get(key));
        let is_alike = |other: &&Arc<Pod>| {
            (&other.key.namespace, &other.constraints, &other.needs)
                == (&pod.key.namespace, &pod.constraints, &pod.needs)
        };
        match in_line.filter(|other| other.awaits_a_node()).find(is_alike) {
            Some(_) => refuse!(Conflict, "it follows a pod like it, whose place its affinity or its spread depends on"),
            None => Ok(()),
        }
    }

    fn is_unadmitted(&self, pod: &Pod) -> bool {
        pod.awaits_a_node() && !pod.is_gated && self.worker_of(pod).is_none()
    }

    /// Cancels a pending job whose pod no longer waits for a node. A job that has started learns of this from its
    /// worker's task.
    fn withdraw_if_gone(&self, context: &Context, scheduler: &mut Scheduler, key: &Key) {
        let Some((uid, id, _)) = self.admitted.get(key) else { return };
        let cause = match context.cache.pod(key, uid) {
            Some(pod) if pod.awaits_a_node() => return,
            Some(pod) if pod.deletion.is_none() => format!("pod {key} was placed or ended by someone else"),
            _ => format!("pod {key} was deleted"),
        };
        if scheduler.cell().job(*id).is_some_and(Job::is_pending) {
            scheduler.cancel(context.now, *id, &cause);
        }
    }

    /// Divides a gang's waiting pods into jobs. The pods that the gang needs to reach its size make one job. Once it
    /// has that size, each further pod is a job of its own.
    fn split_gang(&self, context: &Context, cell: &Cell, gang: &Key) -> Vec<Batch> {
        let members = context.cache.gang(gang);
        let mut waiting: Vec<Arc<Pod>> = members.iter().filter(|pod| self.is_unadmitted(pod)).cloned().collect();
        waiting.sort_by(|a, b| (a.created, &a.key).cmp(&(b.created, &b.key)));
        let name = &gang.name;
        let must_wait = |message: String| Err(Refusal::new(RefusalKind::Conflict, message));
        let size =
            context.workspace(&gang.namespace).and_then(|_| match waiting.iter().find_map(|pod| pod.gang()?.size) {
                Some(size) => quantity::whole(size, "a gang's size", 1, limits::WORKERS),
                None => {
                    let groups = match waiting.iter().find_map(|pod| Some(pod.gang()?.source)) {
                        Some(GangSize::VolcanoPodGroup) => Some(&context.cache.volcano_pod_groups),
                        Some(GangSize::Nowhere) => None,
                        _ => Some(&context.cache.pod_groups),
                    };
                    let other_way = groups.map(|_| format!("create PodGroup `{name}`, or ")).unwrap_or_default();
                    let message =
                        format!("gang `{name}` has no size; {other_way}label its pods with `allot/gang-size`");
                    groups.and_then(|all| all.get(gang)).map(|&size| size.into()).ok_or(Refusal::invalid(message))
                }
            });
        let size = match size {
            Ok(size) if size > limits::WORKERS => {
                return vec![(
                    waiting,
                    must_wait(format!("a gang has at most {} pods; make PodGroup `{name}` smaller", limits::WORKERS)),
                )];
            }
            Ok(size) => size as usize,
            Err(refusal) => return vec![(waiting, Err(refusal))],
        };
        let job_of = |pod: &Pod| cell.job(self.worker_of(pod)?.0);
        let is_placed = |pod: &&Arc<Pod>| match &pod.progress {
            // Pods of an earlier run may still be there, under the same gang's name.
            Progress::Ended { end, at } => {
                let is_of_this_run = |other: &Arc<Pod>| {
                    pod.owner.is_some() && pod.owner == other.owner || at.is_some_and(|at| at > other.created)
                };
                matches!(end, WorkerEnd::Exited { code: 0, .. }) && waiting.iter().any(is_of_this_run)
            }
            _ => {
                pod.node.is_some()
                    && pod.deletion.is_none()
                    && job_of(pod).is_none_or(|job| job.state() != State::Stopping)
            }
        };
        let missing = size.saturating_sub(members.iter().filter(is_placed).count());
        let queued_job = members.iter().filter(|pod| pod.awaits_a_node()).find_map(|pod| job_of(pod));
        match queued_job {
            _ if missing == 0 => waiting.into_iter().map(|pod| (vec![pod], Ok(()))).collect(),
            Some(job) => vec![(
                waiting,
                must_wait(format!("it follows once the rest of gang `{name}`, which is job {}, has started", job.id)),
            )],
            None if waiting.len() < missing => {
                let message = format!(
                    "gang `{name}` needs {} to start together, and has {}",
                    count(missing, "pod"),
                    waiting.len()
                );
                vec![(waiting, must_wait(message))]
            }
            None => {
                let rest = waiting.split_off(missing);
                let follows = must_wait(format!(
                    "it follows once the first {} of gang `{name}` have started",
                    count(missing, "pod")
                ));
                [(waiting, Ok(())), (rest, follows)].into_iter().filter(|(pods, _)| !pods.is_empty()).collect()
            }
        }
    }
}
