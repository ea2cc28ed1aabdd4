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
use allot_executor::{LaunchWorker, MASTER_ADDRESSES};
use k8s_openapi::api::core::v1 as core;
use kube::core::Request;
use serde_json::json;
use tokio::sync::watch;

use super::Worker;
use crate::client::{ApiResult, path, retry};
use crate::executor::KubeState;
use crate::facts::{Constraints, Key, Pod, Preparation};
use crate::lock;
use crate::notices::EventReason;
use crate::setup::Setup;

/// How long to wait for a volume. kube-scheduler waits just as long.
const VOLUME_TIMEOUT: Duration = Duration::from_secs(600);
/// A pod reports its address only once its image is there. Past this time the rest of its gang go to fetch theirs.
const ADDRESS_WAIT: Duration = Duration::from_secs(3);
const VOLUME_POLL: Duration = Duration::from_millis(250);

/// A handle to the barrier that the workers of one attempt share.
#[derive(Clone)]
pub struct Gang(watch::Sender<GangBarrier>);

struct GangBarrier {
    unready: usize,
    /// Whether a pod has gone while some were not ready. The rest must then neither wait for it nor start without it.
    is_broken: bool,
    master: Option<String>,
}

impl Gang {
    /// Creates the barrier. Without worker 0, which has then ended, there is no address to wait for.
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

    fn mark_ready(&self) {
        self.0.send_if_modified(|barrier| {
            barrier.unready -= 1;
            barrier.unready == 0
        });
    }

    fn mark_gone(&self) {
        self.0.send_modify(|barrier| {
            if barrier.unready > 0 {
                barrier.is_broken = true;
            }
        });
    }

    async fn until<T>(&self, found: impl Fn(&GangBarrier) -> Option<T>) -> Option<T> {
        found(&*self.0.subscribe().wait_for(|barrier| found(barrier).is_some()).await.ok()?)
    }
}

/// What a worker's task needs in order to launch it.
pub struct Plan {
    node: String,
    rules: Option<Arc<Rules>>,
    has_started: bool,
    gang: Gang,
    /// The pod to create, if it is one of ours.
    pod: Option<Box<core::Pod>>,
    /// The variables that go into that pod's Secret.
    secret: Option<BTreeMap<String, String>>,
    /// The class and the number of that pod's GPUs, if they come by DRA.
    pub claim: Option<(String, u64)>,
}

impl Plan {
    pub fn new(worker: &LaunchWorker, gang: Gang) -> Plan {
        let node = worker.machine.name.clone();
        let rules = worker.demand.rules.clone();
        Plan { node, rules, has_started: worker.has_started, gang, pod: None, secret: None, claim: None }
    }

    /// Adds the pod and the Secret to create, unless the worker has started. `pod` is told whether there is a Secret.
    pub fn make(&mut self, setup: &Setup, worker: &LaunchWorker, pod: impl FnOnce(bool) -> core::Pod) {
        if !worker.has_started {
            self.secret = Some(setup.variables.clone()).filter(|all| !all.is_empty() || worker.number > 0);
            self.pod = Some(pod(self.secret.is_some()).into());
        }
    }

    pub fn gang(&self) -> Gang {
        self.gang.clone()
    }
}

impl KubeState {
    /// Creates the Secret with a pod's variables, unless it exists. Kubernetes deletes it with its pod.
    async fn create_secret(
        &self,
        pod: &Key,
        uid: &str,
        mut variables: BTreeMap<String, String>,
        master: Option<String>,
    ) -> ApiResult<()> {
        if let Some(address) = master {
            for name in MASTER_ADDRESSES {
                variables.entry(name.to_owned()).or_insert(address.clone());
            }
        }
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": uid});
        let secret = json!({"metadata": {"name": pod.name, "ownerReferences": [owner]}, "immutable": true, "stringData": variables});
        match retry(|| self.client.create("secrets", &pod.namespace, &secret, false)).await {
            Err(error) if error.code != 409 => Err(error),
            _ => Ok(()),
        }
    }
}

impl Worker {
    /// Launches the worker, and returns the pod to follow. A pod that was stopped or given up before it had a node is
    /// followed to its deletion.
    pub(super) async fn launch(&mut self, plan: Option<Plan>) -> Result<Arc<Pod>, WorkerEnd> {
        let pod = match (self.observed(), plan.as_ref().and_then(|plan| plan.pod.as_ref())) {
            (Some(pod), _) => Some(pod),
            (None, Some(wanted)) => Box::pin(self.create(wanted)).await?,
            (None, None) => self.look_up().await,
        };
        let Some(pod) = pod else {
            match &plan {
                Some(plan) if plan.has_started => plan.gang.mark_ready(),
                Some(plan) if self.is_external => plan.gang.mark_gone(),
                _ => {}
            }
            return Err(self.removal(None));
        };
        self.uid = Some(pod.uid.clone());
        let placed = match plan {
            Some(plan) if pod.awaits_a_node() => self.place(&pod, plan).await,
            _ => {
                if let Some(plan) = &plan {
                    plan.gang.mark_ready();
                    if let Some(variables) = plan.secret.clone().filter(|_| self.id.worker > 0) {
                        self.send_secret_later(&pod, variables, plan.gang());
                    }
                }
                Ok(pod.node.is_some())
            }
        };
        match placed {
            Ok(true) => Ok(pod),
            // An external pod is left as it is, to be tried again.
            Ok(false) if self.is_external => Err(self.removal(None)),
            Err(end) if self.is_external => Err(end),
            unplaced => {
                self.pending_end = unplaced.err();
                Ok(pod)
            }
        }
    }

    /// Creates the pod, or returns `None` if the worker was stopped first.
    async fn create(&mut self, wanted: &core::Pod) -> Result<Option<Arc<Pod>>, WorkerEnd> {
        let mut pause = Duration::ZERO;
        // A pod that is made after all, once we have given up, has no node and is removed when it is seen.
        while !self.is_told_to_stop() {
            match self.shared.create_pod(&self.key.namespace, wanted, false).await {
                Ok(pod) => return Ok(Some(pod.into())),
                Err(error) if error.is_transient() => {
                    pause = error.pause_after(pause);
                    self.note_delay(format!("its pod cannot be made yet: {error}"));
                }
                Err(error) => {
                    let made_before = if error.code == 409 { self.look_up().await } else { None };
                    return made_before.map(Some).ok_or_else(|| WorkerEnd::Refused(error.rejection()));
                }
            }
            tokio::time::sleep(pause).await;
        }
        Ok(None)
    }

    /// Prepares and binds the pod. Returns false if it was stopped or deleted before it was bound.
    async fn place(&mut self, pod: &Pod, mut plan: Plan) -> Result<bool, WorkerEnd> {
        if let Some(wanted) = plan.pod.take() {
            self.check_additions(*wanted, pod, &plan)?;
        }
        let mut desired = self.desired.clone();
        let mut observations = self.observations.clone();
        let has_left = async {
            while observations.changed().await.is_ok()
                && observations.borrow().as_ref().is_some_and(|seen| seen.uid == pod.uid && seen.deletion.is_none())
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
            if self.is_external {
                plan.gang.mark_gone();
            }
            return Ok(false);
        }
        if !pod.claim_names.is_empty() {
            // This is not abandoned halfway either, since devices are set aside for it.
            Box::pin(self.claim_devices(pod, &self.machine(&plan)?)).await?;
        }
        // A binding is never abandoned halfway, since then we would not know whether the pod runs.
        let error = match retry(|| self.shared.client.bind(pod, &plan.node)).await {
            Ok(()) => {
                let message = format!("Successfully assigned {} to {}, as job {}", self.key, plan.node, self.id.job);
                self.shared.post_event(pod, EventReason::Scheduled, &message);
                return Ok(true);
            }
            Err(error) => error,
        };
        lock(&self.shared.cache).assumed.remove(&self.key);
        match self.look_up().await {
            Some(found) if found.node.as_ref() == Some(&plan.node) => Ok(true),
            Some(found) if found.awaits_a_node() => {
                Err(WorkerEnd::LaunchFault(format!("its pod could not be bound: {error}")))
            }
            Some(found) if found.node.is_some() => {
                let cause = format!("pod {} was bound to another node by someone else", self.key);
                Err(if self.is_external { WorkerEnd::Withdrawn(cause) } else { WorkerEnd::Lost(cause) })
            }
            _ => Ok(false),
        }
    }

    /// Returns the node as it is now, or an error if it has changed since placement and no longer takes the pod.
    fn machine(&self, plan: &Plan) -> Result<Machine, WorkerEnd> {
        let cache = lock(&self.shared.cache);
        let node = cache.nodes.get(&plan.node).filter(|node| node.is_ready && node.closed.is_none());
        let machine = node.map(|node| cache.machine(&plan.node, node, &cache.gpu_resource));
        let machine = machine.filter(|machine| plan.rules.as_ref().is_none_or(|rules| rules.admit(machine)));
        machine.ok_or_else(|| WorkerEnd::LaunchFault(format!("node `{}` would no longer take it", plan.node)))
    }

    /// Does all that must precede the binding: it waits for the volumes and the gang, and creates the Secret.
    async fn prepare(&mut self, pod: &Pod, plan: &Plan) -> Result<(), WorkerEnd> {
        for claim in &pod.constraints.claims {
            let prepared = tokio::time::timeout(VOLUME_TIMEOUT, Box::pin(self.prepare_volume(claim, plan))).await;
            prepared.map_err(|_| {
                WorkerEnd::LaunchFault(format!("persistentvolumeclaim `{claim}` was not bound in time"))
            })??;
        }
        if let Some(claim) = &plan.claim {
            Box::pin(self.create_claim(pod, claim)).await?;
        }
        Box::pin(self.shared.await_placeholders()).await;
        plan.gang.mark_ready();
        if plan.gang.until(|barrier| (barrier.is_broken || barrier.unready == 0).then_some(barrier.is_broken)).await
            == Some(true)
        {
            return Err(WorkerEnd::LaunchFault("another pod of its gang has gone".to_owned()));
        }
        if let Some(variables) = plan.secret.clone() {
            let address = match self.id.worker {
                0 => Ok(None),
                _ => tokio::time::timeout(ADDRESS_WAIT, plan.gang.until(|barrier| barrier.master.clone())).await,
            };
            match address {
                Ok(address) => Box::pin(self.shared.create_secret(&self.key, &pod.uid, variables, address))
                    .await
                    .map_err(|error| WorkerEnd::Refused(error.rejection()))?,
                Err(_) => self.send_secret_later(pod, variables, plan.gang()),
            }
        }
        let machine = self.machine(plan)?;
        let mut cache = lock(&self.shared.cache);
        if !cache.can_attach(&plan.node, pod.peer()) {
            return Err(WorkerEnd::LaunchFault(format!("node `{}` can attach no more volumes", plan.node)));
        }
        if let Some(unmet) = cache.topology_of(pod).iter().find(|affinity| !affinity.admits(&machine)) {
            return Err(WorkerEnd::LaunchFault(format!(
                "other pods have come or gone, and {} has changed",
                unmet.source
            )));
        }
        cache.assumed.extend(pod.awaits_others().then(|| (self.key.clone(), plan.node.clone())));
        Ok(())
    }

    /// Creates a bound pod's Secret once worker 0 has an address. Until then the kubelet pulls the image, and starts nothing.
    fn send_secret_later(&mut self, pod: &Pod, variables: BTreeMap<String, String>, gang: Gang) {
        let (shared, key, uid) = (self.shared.clone(), self.key.clone(), pod.uid.clone());
        let (is_wanted, is_sent) = watch::channel(false);
        self.late_secret = Some(is_sent);
        self.shared.client.term.spawn(async move {
            let address = tokio::select! {
                address = gang.until(|barrier| barrier.master.clone()) => address,
                () = is_wanted.closed() => return,
            };
            if let Err(error) = shared.create_secret(&key, &uid, variables, address).await {
                tracing::warn!("the Secret of pod {key} could not be made: {error}");
            }
            // Any change has the kubelet try again at once.
            let nudge = json!({"metadata": {"uid": uid, "annotations": {"allot/secret": "made"}}});
            _ = shared.client.patch(path("pods", &key.namespace), &key.name, nudge).await;
            is_wanted.send_replace(true);
        });
    }

    /// Refuses our pod if a webhook or a RuntimeClass has added constraints that its placement did not allow for.
    fn check_additions(&self, wanted: core::Pod, made: &Pod, plan: &Plan) -> Result<(), WorkerEnd> {
        let planned = Constraints::of(&self.key, &made.labels, &wanted.spec.unwrap_or_default());
        let found = &made.constraints;
        let machine = self.machine(plan)?;
        let unmet = found.affinities.iter().find(|affinity| !affinity.admits(&machine));
        let has_more = found.anti_affinity_terms.len() > planned.anti_affinity_terms.len()
            || found.ports.len() > planned.ports.len()
            || !found.topology.is_empty();
        let added = unmet
            .map(ToString::to_string)
            .or(has_more.then(|| "a constraint about other pods, or a host port".to_owned()));
        let added = added.map(|what| format!("it has {what}; put the same in the workspace's `pod_template`"));
        let refusal =
            |cause| Rejection { cause: format!("its pod was changed on admission, and {cause}"), is_temporary: false };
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
                Err(error) if !error.is_transient() && !error.is_gone() => {
                    return Err(WorkerEnd::LaunchFault(error.message));
                }
                _ => self.note_delay(format!("it waits for the volume of persistentvolumeclaim `{claim}`")),
            }
            tokio::time::sleep(VOLUME_POLL).await;
        }
    }
}
