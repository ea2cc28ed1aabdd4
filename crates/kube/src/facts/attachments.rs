//! The limit that a CSI driver sets on the volumes attached to one node.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::rules::{Affinity, NODE_NAME, Requirement, Test};
use k8s_openapi::api::storage::v1::CSINode;

use super::{Key, Peer, Storage};

/// A node's limit on attached volumes, for each driver that has one.
pub type Limits = BTreeMap<String, usize>;
/// Attached claims, grouped by their driver.
type Attached<'a> = BTreeMap<&'a str, BTreeSet<Key>>;

pub fn limits(node: CSINode) -> Option<Limits> {
    let drivers = node.spec.drivers.into_iter();
    let limits: Limits =
        drivers.filter_map(|driver| Some((driver.name, driver.allocatable?.count?.try_into().ok()?))).collect();
    (!limits.is_empty()).then_some(limits)
}

impl Storage {
    fn attached<'a>(&self, pods: impl Iterator<Item = Peer<'a>>) -> Attached<'_> {
        let mut all = Attached::new();
        for key in pods.flat_map(|pod| pod.constraints.claims.iter().map(move |claim| Key::new(pod.namespace, claim))) {
            if let Some(driver) = self.driver(&key) {
                all.entry(driver).or_default().insert(key);
            }
        }
        all
    }

    /// Whether a node can attach a pod's volumes beside those of the pods that are present.
    pub fn can_attach<'a>(&self, node: &str, present: impl Iterator<Item = Peer<'a>>, pod: Peer) -> bool {
        let Some(limits) = self.attach_limits.get(node) else { return true };
        let present = self.attached(present);
        let wanted = self.attached([pod].into_iter());
        wanted.iter().all(|(driver, wanted)| {
            let (had, total) =
                present.get(driver).map_or((0, wanted.len()), |claims| (claims.len(), claims.union(wanted).count()));
            total == had || limits.get(*driver).is_none_or(|&limit| total <= limit)
        })
    }

    /// Returns how many more volumes a node can attach, for the driver that has the least room.
    pub fn headroom<'a>(&self, node: &str, present: impl Iterator<Item = Peer<'a>>) -> Option<usize> {
        let present = self.attached(present);
        let room =
            |(driver, limit): (&String, &usize)| limit.saturating_sub(present.get(&**driver).map_or(0, BTreeSet::len));
        self.attach_limits.get(node)?.iter().map(room).min()
    }
}

/// Returns an affinity that excludes the named nodes, if there are any.
pub fn away_from(full: Vec<String>) -> Option<Affinity> {
    (!full.is_empty()).then(|| Affinity {
        source: "those that can attach its volumes".to_owned(),
        alternatives: vec![vec![Requirement { key: NODE_NAME.to_owned(), test: Test::NotIn(full) }]],
    })
}
