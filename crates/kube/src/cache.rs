//! Our copy of the cluster, and what has changed in it since the scheduler was last told.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;

use allot_core::WorkerId;
use allot_core::rules::Rules;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;

use crate::facts::{Key, Node, Peer, Peers, Pod, Storage, attachments};

pub type ObservedPod = Option<Arc<Pod>>;

#[derive(Default)]
pub struct Changes {
    /// A node has come, gone, or been rebuilt.
    pub inventory: bool,
    /// Those whose condition or pods have changed.
    pub nodes: FxHashSet<String>,
    /// Outsiders, in the order seen.
    pub outsiders: Vec<Key>,
    pub gangs: BTreeSet<Key>,
    pub workers: BTreeSet<WorkerId>,
    /// Anti-affinity may now match other pods than before.
    pub terms: bool,
    pub storage: bool,
}

impl Changes {
    pub fn any(&self) -> bool {
        let is_quiet =
            self.nodes.is_empty() && self.outsiders.is_empty() && self.gangs.is_empty() && self.workers.is_empty();
        self.inventory || self.terms || self.storage || !is_quiet
    }
}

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
    /// Nodes that limit their volumes, by how many more they can take.
    headrooms: Vec<(usize, String)>,
    followers: FxHashMap<Key, watch::Sender<ObservedPod>>,
}

fn index<K: Hash + Eq>(index: &mut FxHashMap<K, Vec<Arc<Pod>>>, key: K, pod: &Arc<Pod>, present: bool) {
    let mut pods = index.remove(&key).unwrap_or_default();
    pods.retain(|other| !Arc::ptr_eq(other, pod));
    pods.extend(present.then(|| pod.clone()));
    index.extend((!pods.is_empty()).then_some((key, pods)));
}

impl Cache {
    pub fn pods_on(&self, node: &str) -> &[Arc<Pod>] {
        self.on_node.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn gang(&self, gang: &Key) -> &[Arc<Pod>] {
        self.in_gang.get(gang).map_or(&[], Vec::as_slice)
    }

    /// A pod by its UID, since its name may have passed to another.
    pub fn pod(&self, key: &Key, uid: &str) -> Option<&Arc<Pod>> {
        self.pods.get(key).filter(|pod| pod.uid == uid)
    }

    /// Tells of each change to the pod of this name, until it is [unfollowed](Self::unfollow).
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
            self.changes.inventory |= old.map(|old| &old.build) != node.as_ref().map(|new| &new.build);
            self.changes.nodes.insert(name.clone());
            self.nodes.remove(&name);
            self.nodes.extend(node.map(|node| (name, node)));
        }
    }

    pub fn set_pod(&mut self, key: Key, pod: Option<Pod>) {
        // Other people's finished pods can be very many, and mean nothing to us.
        let new = pod.filter(|pod| !pod.has_ended() || pod.is_outsider || pod.worker.is_some()).map(Arc::new);
        let old = self.pods.remove(&key);
        let fit = |pod: &Arc<Pod>| (pod.uid.clone(), pod.place().map(str::to_owned), pod.needs.clone());
        let is_relabelled = old.iter().zip(&new).any(|(old, new)| old.labels != new.labels);
        let is_loosened =
            old.iter().zip(&new).any(|(old, new)| old.uid == new.uid && old.constraints != new.constraints);
        let has_moved = old.as_ref().map(fit) != new.as_ref().map(fit) || is_relabelled;
        self.changes.terms |= is_loosened && new.as_ref().is_some_and(|pod| pod.is_outsider);
        // The new one first, so that a term which it keeps does not seem new.
        for (pod, present) in [(&new, true), (&old, false)] {
            let Some(pod) = pod else { continue };
            match present {
                true => self.changes.terms |= self.peers.add(&pod.constraints),
                false => self.peers.remove(&pod.constraints),
            }
            if let Some(node) = pod.place() {
                index(&mut self.on_node, node.to_owned(), pod, present);
                self.changes.nodes.extend(has_moved.then(|| node.to_owned()));
                self.changes.storage |=
                    has_moved && !pod.constraints.claims.is_empty() && self.storage.attach_limits.contains_key(node);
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
        let is_news = |pod: &Arc<Pod>| pod.is_outsider && pod.node.is_none();
        self.changes.outsiders.extend(old.iter().chain(&new).any(is_news).then(|| key.clone()));
        self.followers.get(&key).into_iter().for_each(|follower| _ = follower.send_replace(new.clone()));
        self.pods.extend(new.map(|pod| (key, pod)));
    }

    /// All that keeps a pod off nodes, as things stand.
    pub fn rules(&self, peer: Peer) -> Rules {
        let constraints = peer.constraints;
        let mut rules = Rules {
            affinities: constraints.affinities.clone(),
            tolerations: constraints.tolerations.clone(),
            blocked: constraints.unsupported.clone(),
            ..Rules::default()
        };
        self.peers.mark(peer, &mut rules);
        constraints
            .claims
            .iter()
            .for_each(|claim| self.storage.constrain(&Key::new(peer.namespace, claim), &mut rules));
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

    /// Only the marks, for a pod that has its node.
    pub fn marks(&self, peer: Peer, rules: &mut Rules) {
        self.peers.mark(peer, rules);
        peer.constraints.claims.iter().for_each(|claim| self.storage.mark(&Key::new(peer.namespace, claim), rules));
    }
}
