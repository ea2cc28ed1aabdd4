//! Our copy of the cluster, and what has changed in it since the scheduler was last told.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;

use allot_core::WorkerId;
use allot_core::rules::Rules;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;

use crate::facts::{Key, Node, Peer, Peers, Pod, Storage, attachments};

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
    /// Each PodGroup's `minMember`.
    pub pod_groups: BTreeMap<Key, u32>,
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
        let new = pod.filter(|pod| !pod.has_ended() || pod.is_external || pod.worker.is_some()).map(Arc::new);
        let old = self.pods.remove(&key);
        let fit = |pod: &Arc<Pod>| (pod.uid.clone(), pod.occupied_node().map(str::to_owned), pod.needs.clone());
        let is_relabelled = old.iter().zip(&new).any(|(old, new)| old.labels != new.labels);
        let is_loosened =
            old.iter().zip(&new).any(|(old, new)| old.uid == new.uid && old.constraints != new.constraints);
        let has_moved = old.as_ref().map(fit) != new.as_ref().map(fit) || is_relabelled;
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
        if old.iter().chain(&new).any(is_unbound_external) {
            self.changes.external_pods.push(key.clone());
        }
        if let Some(follower) = self.followers.get(&key) {
            follower.send_replace(new.clone());
        }
        if let Some(pod) = new {
            self.pods.insert(key, pod);
        }
    }

    /// Returns all the rules that currently restrict where a pod may run.
    pub fn rules(&self, peer: Peer) -> Rules {
        let constraints = peer.constraints;
        let mut rules = Rules {
            affinities: constraints.affinities.clone(),
            tolerations: constraints.tolerations.clone(),
            blocked: constraints.unsupported.clone(),
            ..Rules::default()
        };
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
