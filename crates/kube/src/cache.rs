//! Our copy of the cluster, and what has changed in it since the scheduler was last told.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;

use allot_core::WorkerId;
use allot_core::machine::Machine;
use allot_core::resources::{Counters, Resources};
use allot_core::rules::{Affinity, NODE_NAME, Requirement, Rules, Test};
use allot_core::units::WHOLE;
use k8s_openapi::api::core::v1::LimitRangeItem;
use k8s_openapi::api::resource::v1::ResourceClaim;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;

use crate::PLACEHOLDER;
use crate::facts::budgets::Budget;
use crate::facts::dra::{Dra, GPU_CLASS, Outlook};
use crate::facts::{Key, Node, Peer, Peers, Pod, Storage, Surroundings, attachments};

pub const NO_DEVICES: &str = "no node has the devices that its claims ask for, or has them free";

/// A pod as it was last seen, or `None` if there is no such pod.
pub type ObservedPod = Option<Arc<Pod>>;

/// What has changed in the cache since the last reconciliation.
#[derive(Default)]
pub struct Changes {
    /// Whether a node has been added or removed, or its resources, labels or taints have changed.
    pub inventory: bool,
    /// The nodes whose condition or pods have changed.
    pub nodes: FxHashSet<String>,
    /// The external pods that have changed, in the order in which they were seen.
    pub external_pods: Vec<Key>,
    pub gangs: BTreeSet<Key>,
    pub workers: BTreeSet<WorkerId>,
    /// Whether anti-affinity terms may now match other pods than before.
    pub terms: bool,
    /// Whether storage has changed, or the pods that a pod affinity or a spread counts.
    pub storage: bool,
}

impl Changes {
    pub fn any(&self) -> bool {
        let is_quiet =
            self.nodes.is_empty() && self.external_pods.is_empty() && self.gangs.is_empty() && self.workers.is_empty();
        self.inventory || self.terms || self.storage || !is_quiet
    }
}

/// The cluster's objects as the watches last showed them, with indexes of the pods.
#[derive(Default)]
pub struct Cache {
    pub nodes: BTreeMap<String, Node>,
    pub pods: FxHashMap<Key, Arc<Pod>>,
    pub storage: Storage,
    pub peers: Peers,
    pub dra: Dra,
    /// The resource that counts as GPUs, by the settings that were last reconciled.
    pub gpu_resource: String,
    /// Each PodGroup's `minMember`.
    pub pod_groups: BTreeMap<Key, u32>,
    pub volcano_pod_groups: BTreeMap<Key, u32>,
    pub budgets: BTreeMap<Key, Budget>,
    /// What each LimitRange says of containers.
    pub limit_ranges: BTreeMap<Key, Vec<LimitRangeItem>>,
    pub namespace_uids: BTreeMap<String, String>,
    /// The node of each pod whose place bears on others', from just before its binding until that is seen.
    pub assumed: BTreeMap<Key, String>,
    /// The pods whose places wait to be decided, and depend on where others are.
    pub awaiting_others: BTreeSet<Key>,
    /// Each node's faulty GPUs, one fault for each. It is `None` until Prometheus has answered, or is known to be absent.
    pub gpu_faults: Option<std::collections::BTreeMap<String, Vec<allot_core::cell::Fault>>>,
    pub changes: Changes,
    on_node: FxHashMap<String, Vec<Arc<Pod>>>,
    in_gang: FxHashMap<Key, Vec<Arc<Pod>>>,
    pub of_worker: FxHashMap<WorkerId, Vec<Arc<Pod>>>,
    /// The nodes that limit their volumes, sorted by how many more they can attach.
    headrooms: Vec<(usize, String)>,
    followers: FxHashMap<Key, watch::Sender<ObservedPod>>,
}

/// Adds a pod to an index, or removes it if `present` is false.
fn index<K: Hash + Eq>(index: &mut FxHashMap<K, Vec<Arc<Pod>>>, key: K, pod: &Arc<Pod>, present: bool) {
    let mut pods = index.remove(&key).unwrap_or_default();
    pods.retain(|other| !Arc::ptr_eq(other, pod));
    if present {
        pods.push(pod.clone());
    }
    if !pods.is_empty() {
        index.insert(key, pods);
    }
}

impl Cache {
    pub fn pods_on(&self, node: &str) -> &[Arc<Pod>] {
        self.on_node.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn gang(&self, gang: &Key) -> &[Arc<Pod>] {
        self.in_gang.get(gang).map_or(&[], Vec::as_slice)
    }

    /// Returns a pod only if its UID matches, since its name may have passed to another pod.
    pub fn pod(&self, key: &Key, uid: &str) -> Option<&Arc<Pod>> {
        self.pods.get(key).filter(|pod| pod.uid == uid)
    }

    /// Subscribes to changes of the pod with this name, until [`unfollow`](Self::unfollow) is called.
    pub fn follow(&mut self, key: &Key) -> watch::Receiver<ObservedPod> {
        let observed = self.pods.get(key).cloned();
        self.followers.entry(key.clone()).or_insert_with(|| watch::Sender::new(observed)).subscribe()
    }

    pub fn unfollow(&mut self, key: &Key) {
        if self.followers.get(key).is_some_and(|follower| follower.receiver_count() == 0) {
            self.followers.remove(key);
        }
    }

    pub fn set_node(&mut self, name: String, node: Option<Node>) {
        let old = self.nodes.get(&name);
        if old != node.as_ref() {
            if old.map(|old| &old.inventory) != node.as_ref().map(|new| &new.inventory) {
                self.changes.inventory = true;
                self.dra.invalidate();
                self.changes.storage |= self.dra.has_slices();
                self.changes.storage |= !self.awaiting_others.is_empty();
            }
            self.changes.nodes.insert(name.clone());
            self.nodes.remove(&name);
            if let Some(node) = node {
                self.nodes.insert(name, node);
            }
        }
    }

    pub fn set_pod(&mut self, key: Key, pod: Option<Pod>) {
        // Other people's finished pods can be very many, and mean nothing to us.
        let new = pod.filter(|pod| !pod.has_ended() || pod.is_external || pod.worker.is_some());
        let new = new.filter(|pod| pod.node.is_some() || !pod.labels.contains_key(PLACEHOLDER)).map(Arc::new);
        let old = self.pods.remove(&key);
        if new.as_ref().is_some_and(|pod| pod.awaits_others()) {
            self.awaiting_others.insert(key.clone());
        } else if self.awaiting_others.remove(&key) {
            self.assumed.remove(&key);
            // The next pod of its kind has been waiting for this.
            self.changes.terms |= !self.awaiting_others.is_empty();
        }
        let fit = |pod: &Arc<Pod>| (pod.uid.clone(), pod.occupied_node().map(str::to_owned), pod.needs.clone());
        let is_relabelled = old.iter().zip(&new).any(|(old, new)| old.labels != new.labels);
        let is_loosened =
            old.iter().zip(&new).any(|(old, new)| old.uid == new.uid && old.constraints != new.constraints);
        let has_moved = old.as_ref().map(fit) != new.as_ref().map(fit) || is_relabelled;
        let is_leaving = |pod: &Option<Arc<Pod>>| pod.as_ref().is_some_and(|pod| pod.deletion.is_some());
        let has_node = old.iter().chain(&new).any(|pod| pod.node.is_some());
        if has_node && (has_moved || is_leaving(&old) != is_leaving(&new)) {
            self.changes.storage |= !self.awaiting_others.is_empty();
        }
        if is_loosened && new.as_ref().is_some_and(|pod| pod.is_external) {
            self.changes.terms = true;
        }
        // The new pod is added before the old one is removed, so that a term which both have does not seem new.
        for (pod, present) in [(&new, true), (&old, false)] {
            let Some(pod) = pod else { continue };
            if present {
                let has_new_term = self.peers.add(&pod.constraints);
                if has_new_term {
                    self.changes.terms = true;
                }
            } else {
                self.peers.remove(&pod.constraints);
            }
            if let Some(node) = pod.occupied_node() {
                index(&mut self.on_node, node.to_owned(), pod, present);
                if has_moved {
                    self.changes.nodes.insert(node.to_owned());
                    if !pod.constraints.claims.is_empty() && self.storage.attach_limits.contains_key(node) {
                        self.changes.storage = true;
                    }
                }
            }
            if let Some(gang) = pod.gang() {
                index(&mut self.in_gang, gang.key.clone(), pod, present);
                self.changes.gangs.insert(gang.key);
            }
            if let Some(worker) = pod.worker {
                index(&mut self.of_worker, worker, pod, present);
                self.changes.workers.insert(worker);
            }
        }
        // Once a pod is placed, its worker's task follows it.
        let is_unbound_external = |pod: &Arc<Pod>| pod.is_external && pod.node.is_none();
        let is_kept = new.as_ref().is_some_and(|pod| pod.is_external && pod.has_finalizer && pod.deletion.is_some());
        if is_kept || old.iter().chain(&new).any(is_unbound_external) {
            self.changes.external_pods.push(key.clone());
        }
        if let Some(follower) = self.followers.get(&key) {
            follower.send_replace(new.clone());
        }
        if let Some(pod) = new {
            self.pods.insert(key, pod);
        }
    }

    pub fn set_claim(&mut self, key: Key, claim: Option<ResourceClaim>) {
        let both = self.dra.claims.get(&key).into_iter().chain(&claim);
        let consumers =
            both.flat_map(|claim| claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten()));
        let nodes =
            consumers.filter_map(|consumer| self.pods.get(&Key::new(&key.namespace, &consumer.name))?.node.clone());
        self.changes.nodes.extend(Vec::from_iter(nodes));
        self.changes.storage = true;
        self.dra.set_claim(key, claim);
    }

    /// Notes that a slice or a class has changed, and with it perhaps a node's GPUs.
    pub fn note_devices(&mut self) {
        self.dra.invalidate();
        (self.changes.inventory, self.changes.storage) = (true, true);
    }

    pub fn machines<'a>(&'a self, gpu_resource: &'a str) -> impl Iterator<Item = Machine> {
        self.nodes.iter().map(move |(name, node)| self.machine(name, node, gpu_resource))
    }

    pub fn machine(&self, name: &str, node: &Node, gpu_resource: &str) -> Machine {
        let mut machine = node.machine(name, gpu_resource);
        self.dra.add_gpus(&mut machine);
        machine
    }

    fn outlook(&self, pod: &Pod) -> Result<Option<Outlook>, String> {
        if pod.claim_names.is_empty() || !pod.awaits_a_node() {
            return Ok(None);
        }
        if !pod.is_external {
            return Err(
                "its template has `resourceClaims`; remove them, since a job's `gpus` get a claim of their own"
                    .to_owned(),
            );
        }
        self.dra.outlook(&pod.device_claims()?, &pod.uid, self.machines(&self.gpu_resource)).map(Some)
    }

    /// Returns what a pod takes of its node, or would take of one if it is given none.
    pub fn needs(&self, pod: &Pod, gpu_resource: &str, node: Option<&Machine>) -> (Resources, Counters) {
        let (mut size, counters) = pod.needs.split(gpu_resource);
        size.gpu += WHOLE
            * match node {
                Some(node) => self.dra.gpus_held(pod.device_claims().into_iter().flatten(), &pod.uid, node),
                None => self.outlook(pod).ok().flatten().map_or(0, |outlook| outlook.gpus),
            };
        (size, counters)
    }

    /// Keeps a pod to the nodes that can give it its devices in the way that it asks for them.
    fn constrain_devices(&self, pod: &Pod, rules: &mut Rules) {
        let only = |source: &str, key: &str, test| Affinity {
            source: source.to_owned(),
            alternatives: vec![vec![Requirement { key: key.to_owned(), test }]],
        };
        match self.outlook(pod) {
            Ok(None) => {}
            Ok(Some(Outlook { nodes, .. })) if nodes.is_empty() => {
                rules.blocked = Some(NO_DEVICES.to_owned());
            }
            Ok(Some(Outlook { nodes, .. })) => rules.affinities.push(only("its claims", NODE_NAME, Test::In(nodes))),
            Err(cause) => rules.blocked = Some(cause),
        }
        if pod.is_external && self.dra.has_slices() && pod.needs.split(&self.gpu_resource).0.gpu > 0 {
            rules.affinities.push(only("the nodes with a device plugin", GPU_CLASS, Test::Absent));
        }
    }

    pub fn set_budget(&mut self, key: Key, budget: Option<Budget>) {
        let old = self.budgets.remove(&key);
        if old != budget {
            let is_covered = |pod: &&Arc<Pod>| old.iter().chain(&budget).any(|budget| budget.covers(&key, pod));
            let ours = self.pods.values().filter(|pod| pod.is_external || pod.worker.is_some());
            self.changes.nodes.extend(ours.filter(is_covered).filter_map(|pod| pod.node.clone()));
        }
        self.budgets.extend(budget.map(|budget| (key, budget)));
    }

    /// Returns where a waiting pod's affinity and spread let it go at the moment.
    pub fn topology_of(&self, pod: &Pod) -> Vec<Affinity> {
        if !pod.awaits_others() {
            return Vec::new();
        }
        let nodes: BTreeMap<_, _> = self.nodes.iter().map(|(name, node)| (&**name, node.machine(name, ""))).collect();
        let others = self.pods.values().filter(|other| other.key != pod.key && !other.has_ended());
        let placed = others.filter_map(|other| {
            let node = other.node.as_ref().or(self.assumed.get(&other.key))?;
            Some((&**other, nodes.get(&**node)?))
        });
        let around = Surroundings { nodes: &nodes, placed: &Vec::from_iter(placed), peers: &self.peers };
        pod.constraints.topology.affinities(pod, &around)
    }

    /// Returns all the rules that currently restrict where a pod, or a worker's outline, may run.
    pub fn rules(&self, pod: &Pod) -> Rules {
        let peer = pod.peer();
        let constraints = peer.constraints;
        let mut rules = Rules {
            affinities: constraints.affinities.clone(),
            tolerations: constraints.tolerations.clone(),
            blocked: constraints.unsupported.clone(),
            ..Rules::default()
        };
        rules.affinities.extend(self.topology_of(pod));
        self.constrain_devices(pod, &mut rules);
        if !pod.is_external && !constraints.topology.is_empty() {
            let cause = "it has a required `podAffinity` or a spread with DoNotSchedule; jobs have `within` and `spread` instead";
            rules.blocked = Some(cause.to_owned());
        }
        self.peers.mark(peer, &mut rules);
        for claim in &constraints.claims {
            self.storage.constrain(&Key::new(peer.namespace, claim), &mut rules);
        }
        let tight = self.headrooms.iter().take_while(|(room, _)| *room < constraints.claims.len());
        let full = tight.filter(|(_, node)| !self.can_attach(node, peer)).map(|(_, node)| node.clone());
        rules.affinities.extend(attachments::away_from(full.collect()));
        rules
    }

    pub fn can_attach(&self, node: &str, peer: Peer) -> bool {
        self.storage.can_attach(node, self.pods_on(node).iter().map(|pod| pod.peer()), peer)
    }

    pub fn count_attachments(&mut self) {
        let headroom = |node| self.storage.headroom(node, self.pods_on(node).iter().map(|pod| pod.peer()));
        let nodes = self.storage.attach_limits.keys();
        self.headrooms = nodes.filter_map(|node| Some((headroom(node)?, node.clone()))).collect();
        self.headrooms.sort_unstable();
    }

    /// Adds only a pod's marks to `rules`, which is enough for a pod that already has a node.
    pub fn marks(&self, peer: Peer, rules: &mut Rules) {
        self.peers.mark(peer, rules);
        for claim in &peer.constraints.claims {
            self.storage.mark(&Key::new(peer.namespace, claim), rules);
        }
    }
}
