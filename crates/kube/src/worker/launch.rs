//! Getting a worker's pod onto its node. Each step can be repeated, so a launch that a crash cut short just goes on.
//!
//! Our own pods are made without a node and then bound like anyone else's. So none of a gang starts until the cluster
//! has taken all of it, and a binding, which names the pod's UID, is the one act that can start anything.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::job::{Rejection, WorkerEnd};
use allot_core::machine::Machine;
use allot_core::rules::Rules;
use allot_executor::{Launch, LaunchWorker, MASTER_ADDRESSES};
use k8s_openapi::api::core::v1 as core;
use kube::core::Request;
use serde_json::json;
use tokio::sync::watch;

use super::Worker;
use crate::client::{path, persist};
use crate::facts::{Constraints, Key, Pod, Preparation};
use crate::lock;
use crate::notices::EventReason;

/// As long as kube-scheduler waits for a volume.
const VOLUME_TIMEOUT: Duration = Duration::from_secs(600);
const VOLUME_POLL: Duration = Duration::from_millis(250);

/// What the workers of one attempt tell each other.
#[derive(Clone)]
pub struct Gang(watch::Sender<GangBarrier>);

struct GangBarrier {
    unready: usize,
    /// A pod has gone while some were not ready, so the rest must not wait for it or start without it.
    is_broken: bool,
    master: Option<String>,
}

impl Gang {
    /// Without worker 0, which has then ended, there is no address to wait for.
    pub fn new(workers: usize, has_master: bool) -> Gang {
        Gang(watch::Sender::new(GangBarrier {
            unready: workers,
            is_broken: false,
            master: (!has_master).then(|| "0.0.0.0".to_owned()),
        }))
    }

    pub fn set_master(&self, address: &str) {
        self.0.send_if_modified(|barrier| {
            barrier.master.is_none() && barrier.master.insert(address.to_owned()) == address
        });
    }

    fn count_in(&self) {
        self.0.send_if_modified(|barrier| {
            barrier.unready -= 1;
            barrier.unready == 0
        });
    }

    fn count_out(&self) {
        self.0.send_modify(|barrier| barrier.is_broken |= barrier.unready > 0);
    }

    async fn until<T>(&self, found: impl Fn(&GangBarrier) -> Option<T>) -> Option<T> {
        found(&*self.0.subscribe().wait_for(|barrier| found(barrier).is_some()).await.ok()?)
    }
}

pub struct Plan {
    node: String,
    rules: Option<Arc<Rules>>,
    has_started: bool,
    gang: Gang,
    /// For a pod of ours, as is what goes into its Secret.
    pod: Option<Box<core::Pod>>,
    secret: Option<BTreeMap<String, String>>,
}

impl Plan {
    pub fn new(worker: &LaunchWorker, gang: Gang) -> Plan {
        let (node, rules) = (worker.machine.name.clone(), worker.demand.rules.clone());
        Plan { node, rules, has_started: worker.has_started, gang, pod: None, secret: None }
    }

    /// `pod` is told whether there is a Secret.
    pub fn make(&mut self, launch: &Launch, worker: &LaunchWorker, pod: impl FnOnce(bool) -> core::Pod) {
        if !worker.has_started {
            self.secret = Some(launch.environment.stated.clone()).filter(|all| !all.is_empty() || worker.number > 0);
            self.pod = Some(pod(self.secret.is_some()).into());
        }
    }

    pub fn gang(&self) -> Gang {
        self.gang.clone()
    }
}

impl Worker {
    /// Returns the pod to follow. One that was stopped or given up before it had a node is followed to its deletion.
    pub(super) async fn launch(&mut self, plan: Option<Plan>) -> Result<Arc<Pod>, WorkerEnd> {
        let pod = match (self.observed(), plan.as_ref().and_then(|plan| plan.pod.as_ref())) {
            (Some(pod), _) => Some(pod),
            (None, Some(wanted)) => Box::pin(self.create(wanted)).await?,
            (None, None) => self.look_up().await,
        };
        let Some(pod) = pod else {
            match &plan {
                Some(plan) if plan.has_started => plan.gang.count_in(),
                Some(plan) if self.is_outside => plan.gang.count_out(),
                _ => {}
            }
            return Err(self.removal(None));
        };
        self.uid = Some(pod.uid.clone());
        let placed = match plan {
            Some(plan) if pod.awaits_a_node() => self.place(&pod, plan).await,
            _ => {
                plan.iter().for_each(|plan| plan.gang.count_in());
                Ok(pod.node.is_some())
            }
        };
        match placed {
            Ok(true) => Ok(pod),
            // Someone else's pod is left as it is, to be tried again.
            Ok(false) if self.is_outside => Err(self.removal(None)),
            Err(end) if self.is_outside => Err(end),
            unplaced => {
                self.pending_end = unplaced.err();
                Ok(pod)
            }
        }
    }

    /// `None` if it was stopped first.
    async fn create(&mut self, wanted: &core::Pod) -> Result<Option<Arc<Pod>>, WorkerEnd> {
        let mut pause = Duration::ZERO;
        // A pod that is made after all, once we have given up, has no node and is removed when it is seen.
        while !self.is_told_to_stop() {
            match self.shared.client.create_pod(&self.key.namespace, wanted, false).await {
                Ok(pod) => return Ok(Some(pod.into())),
                Err(trouble) if trouble.may_pass() => {
                    pause = trouble.pause_after(pause);
                    self.note_delay(format!("its pod cannot be made yet: {trouble}"));
                }
                Err(trouble) => {
                    let made_before = if trouble.code == 409 { self.look_up().await } else { None };
                    return made_before.map(Some).ok_or_else(|| WorkerEnd::Refused(trouble.rejection()));
                }
            }
            tokio::time::sleep(pause).await;
        }
        Ok(None)
    }

    /// Returns whether the pod has its node, which it has not if it was stopped or deleted first.
    async fn place(&mut self, pod: &Pod, mut plan: Plan) -> Result<bool, WorkerEnd> {
        if let Some(wanted) = plan.pod.take() {
            self.check_additions(*wanted, pod, &plan)?;
        }
        let (mut desired, mut observations) = (self.desired.clone(), self.observations.clone());
        let has_left = async {
            while observations.changed().await.is_ok()
                && observations.borrow().as_ref().is_some_and(|it| it.uid == pod.uid && it.deletion.is_none())
            {
            }
        };
        let is_ready = tokio::select! {
            biased;
            _ = desired.wait_for(|desired| desired.kill_at.is_some()) => false,
            () = has_left => false,
            prepared = self.prepare(pod, &plan) => prepared.map(|()| true)?,
        };
        if !is_ready {
            self.is_outside.then(|| plan.gang.count_out());
            return Ok(false);
        }
        // A binding is never abandoned halfway, since then we would not know whether the pod runs.
        let trouble = match persist(|| self.shared.client.bind(pod, &plan.node)).await {
            Ok(()) => {
                let message = format!("Successfully assigned {} to {}, as job {}", self.key, plan.node, self.id.job);
                self.shared.tell(pod, EventReason::Scheduled, &message);
                return Ok(true);
            }
            Err(trouble) => trouble,
        };
        match self.look_up().await {
            Some(found) if found.node.as_ref() == Some(&plan.node) => Ok(true),
            Some(found) if found.awaits_a_node() => {
                Err(WorkerEnd::LaunchFault(format!("its pod could not be bound: {trouble}")))
            }
            Some(found) if found.node.is_some() => {
                let cause = format!("pod {} was bound to another node by someone else", self.key);
                Err(if self.is_outside { WorkerEnd::Withdrawn(cause) } else { WorkerEnd::Lost(cause) })
            }
            _ => Ok(false),
        }
    }

    /// The node as it is now, which may have changed since the job was placed.
    fn machine(&self, plan: &Plan) -> Result<Machine, WorkerEnd> {
        let cache = lock(&self.shared.cache);
        let node = cache.nodes.get(&plan.node).filter(|node| node.is_ready && node.closed.is_none());
        let machine = node.map(|node| node.machine(&plan.node, ""));
        let machine = machine.filter(|machine| plan.rules.as_ref().is_none_or(|rules| rules.admit(machine)));
        machine.ok_or_else(|| WorkerEnd::LaunchFault(format!("node `{}` would no longer take it", plan.node)))
    }

    async fn prepare(&mut self, pod: &Pod, plan: &Plan) -> Result<(), WorkerEnd> {
        for claim in &pod.constraints.claims {
            let prepared = tokio::time::timeout(VOLUME_TIMEOUT, Box::pin(self.prepare_volume(claim, plan))).await;
            prepared.map_err(|_| {
                WorkerEnd::LaunchFault(format!("persistentvolumeclaim `{claim}` was not bound in time"))
            })??;
        }
        plan.gang.count_in();
        if plan.gang.until(|it| (it.is_broken || it.unready == 0).then_some(it.is_broken)).await == Some(true) {
            return Err(WorkerEnd::LaunchFault("another pod of its gang has gone".to_owned()));
        }
        if let Some(mut variables) = plan.secret.clone() {
            if self.id.worker > 0 {
                let address = plan.gang.until(|barrier| barrier.master.clone()).await.unwrap_or_default();
                MASTER_ADDRESSES
                    .into_iter()
                    .for_each(|name| _ = variables.entry(name.to_owned()).or_insert(address.clone()));
            }
            // Kubernetes deletes it with its pod.
            let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": self.key.name, "uid": pod.uid});
            let secret = json!({"metadata": {"name": self.key.name, "ownerReferences": [owner]}, "immutable": true, "stringData": variables});
            match Box::pin(persist(|| self.shared.client.create("secrets", &self.key.namespace, &secret, false))).await
            {
                Err(trouble) if trouble.code != 409 => return Err(WorkerEnd::Refused(trouble.rejection())),
                _ => {}
            }
        }
        self.machine(plan)?;
        match lock(&self.shared.cache).can_attach(&plan.node, pod.peer()) {
            true => Ok(()),
            false => Err(WorkerEnd::LaunchFault(format!("node `{}` can attach no more volumes", plan.node))),
        }
    }

    /// A webhook or a RuntimeClass may have given our pod constraints that it was not placed by.
    fn check_additions(&self, wanted: core::Pod, made: &Pod, plan: &Plan) -> Result<(), WorkerEnd> {
        let (planned, found) = (Constraints::of(&self.key, &wanted.spec.unwrap_or_default()), &made.constraints);
        let machine = self.machine(plan)?;
        let unmet = found.affinities.iter().find(|affinity| !affinity.admits(&machine));
        let has_more = found.repulsions.len() > planned.repulsions.len() || found.ports.len() > planned.ports.len();
        let added = unmet.map(ToString::to_string).or(has_more.then(|| "anti-affinity or a host port".to_owned()));
        let added = added.map(|what| format!("it has {what}; put the same in the workspace's `pod_template`"));
        let refusal =
            |cause| Rejection { cause: format!("its pod was changed on admission, and {cause}"), passing: false };
        found.unsupported.clone().or(added).map_or(Ok(()), |cause| Err(WorkerEnd::Refused(refusal(cause))))
    }

    async fn prepare_volume(&mut self, claim: &str, plan: &Plan) -> Result<(), WorkerEnd> {
        let key = Key::new(&self.key.namespace, claim);
        loop {
            let machine = self.machine(plan)?;
            let step = lock(&self.shared.cache).storage.prepare(&key, &machine);
            let client = &self.shared.client;
            let patched = match step {
                Preparation::Ready => return Ok(()),
                Preparation::Impossible(cause) => return Err(WorkerEnd::LaunchFault(cause)),
                Preparation::Wait => Ok(()),
                Preparation::PatchClaim(patch) => {
                    client.patch(path("persistentvolumeclaims", &key.namespace), claim, patch).await
                }
                Preparation::PatchVolume(name, patch) => {
                    client.patch(Request::new("/api/v1/persistentvolumes"), &name, patch).await
                }
            };
            match patched {
                Err(trouble) if !trouble.may_pass() && !trouble.is_gone() => {
                    return Err(WorkerEnd::LaunchFault(trouble.message));
                }
                _ => self.note_delay(format!("it waits for the volume of persistentvolumeclaim `{claim}`")),
            }
            tokio::time::sleep(VOLUME_POLL).await;
        }
    }
}
