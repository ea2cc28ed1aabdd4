//! Where a pod's volumes let it go, and what must be done for them once its node is chosen.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::quantity;
use allot_core::machine::Machine;
use allot_core::rules::{Affinity, EVERYWHERE, Labels, Mark, Requirement, Rules, Test, add_marks};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSIStorageCapacity, StorageClass};
use serde_json::{Value, json};

use super::attachments::Limits;
use super::constraints::{alternatives, requirements};
use super::{Amounts, Key};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Older volumes say where they are with these labels, and join several values with `__`.
const PLACE_LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

type Alternatives = Vec<Vec<Requirement>>;

fn storage(amounts: &Amounts) -> u64 {
    amounts.split("").1.get("storage").copied().unwrap_or(0)
}

/// What we keep of a PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    uid: String,
    version: String,
    is_terminating: bool,
    /// The volume that the claim names, and whether the two are bound.
    volume: Option<(String, bool)>,
    selected_node: Option<String>,
    class: String,
    size: u64,
    access: Vec<String>,
    mode: Option<String>,
    selector: Vec<Requirement>,
}

impl Claim {
    pub fn of(claim: PersistentVolumeClaim) -> Claim {
        let metadata = claim.metadata;
        let spec = claim.spec.unwrap_or_default();
        let is_bound = claim.status.is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        Claim {
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            volume: spec.volume_name.filter(|name| !name.is_empty()).map(|name| (name, is_bound)),
            selected_node: metadata.annotations.and_then(|mut all| all.remove(SELECTED_NODE)),
            class: spec.storage_class_name.unwrap_or_default(),
            size: storage(&Amounts::of(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()))),
            access: spec.access_modes.unwrap_or_default(),
            mode: spec.volume_mode,
            selector: spec.selector.as_ref().map(requirements).unwrap_or_default(),
        }
    }
}

/// What we keep of a PersistentVolume.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    version: String,
    nodes: Alternatives,
    /// The claim that the volume is reserved for.
    claim: Option<Key>,
    is_available: bool,
    class: String,
    size: u64,
    access: Vec<String>,
    mode: Option<String>,
    labels: Labels,
    driver: Option<String>,
}

impl Volume {
    pub fn of(volume: PersistentVolume) -> Volume {
        let spec = volume.spec.unwrap_or_default();
        let labels = volume.metadata.labels.unwrap_or_default();
        let required = spec.node_affinity.and_then(|affinity| affinity.required);
        let places = PLACE_LABELS.iter().filter_map(|&key| {
            Some(Requirement {
                key: key.to_owned(),
                test: Test::In(labels.get(key)?.split("__").map(str::to_owned).collect()),
            })
        });
        Volume {
            version: volume.metadata.resource_version.unwrap_or_default(),
            nodes: required.as_ref().map_or_else(|| vec![places.collect()], alternatives),
            claim: spec
                .claim_ref
                .map(|claim| Key::new(&claim.namespace.unwrap_or_default(), &claim.name.unwrap_or_default())),
            is_available: volume.metadata.deletion_timestamp.is_none()
                && volume.status.is_some_and(|status| matches!(status.phase.as_deref(), Some("Available" | "Pending"))),
            class: spec.storage_class_name.unwrap_or_default(),
            size: storage(&Amounts::of(spec.capacity.as_ref())),
            access: spec.access_modes.unwrap_or_default(),
            mode: spec.volume_mode,
            driver: spec.csi.map(|csi| csi.driver),
            labels,
        }
    }

    fn could_serve(&self, claim: &Claim) -> bool {
        (self.is_available && self.claim.is_none() && self.size >= claim.size)
            && (&self.class, &self.mode) == (&claim.class, &claim.mode)
            && claim.access.iter().all(|mode| self.access.contains(mode))
            && claim.selector.iter().all(|requirement| requirement.holds_for(&self.labels))
    }
}

/// What we keep of a StorageClass.
#[derive(Clone, Debug, PartialEq)]
pub struct Class {
    waits_for_first_consumer: bool,
    provisioner: String,
    /// The nodes on which the class can provision volumes.
    provisions_on: Alternatives,
}

impl Class {
    pub fn of(class: StorageClass) -> Class {
        let term = |term: k8s_openapi::api::core::v1::TopologySelectorTerm| {
            let expressions = term.match_label_expressions.into_iter().flatten();
            expressions
                .map(|expression| Requirement { key: expression.key, test: Test::In(expression.values) })
                .collect()
        };
        let allowed: Alternatives = class.allowed_topologies.into_iter().flatten().map(term).collect();
        Class {
            waits_for_first_consumer: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            provisions_on: if class.provisioner == "kubernetes.io/no-provisioner" {
                Vec::new()
            } else if allowed.is_empty() {
                vec![Vec::new()]
            } else {
                allowed
            },
            provisioner: class.provisioner,
        }
    }
}

/// What a CSI driver says it has left for one class, in one part of the cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    class: String,
    nodes: Option<Vec<Requirement>>,
    largest: u64,
}

impl Pool {
    pub fn of(pool: CSIStorageCapacity) -> Pool {
        let largest = pool.maximum_volume_size.or(pool.capacity).and_then(|size| quantity::kubernetes(&size.0, 1));
        Pool {
            class: pool.storage_class_name,
            nodes: pool.node_topology.as_ref().map(requirements),
            largest: largest.unwrap_or(0),
        }
    }
}

/// The next step towards having a claim's volume on a node.
pub enum Preparation {
    Ready,
    /// The cluster has yet to provision or to bind the volume.
    Wait,
    /// The volume is available only on other nodes, or not at all.
    Impossible(String),
    /// The claim needs this patch, which fails if the claim has changed meanwhile.
    PatchClaim(Value),
    /// The named volume needs this patch, which fails if the volume has changed meanwhile.
    PatchVolume(String, Value),
}

/// The cluster's storage objects.
#[derive(Default)]
pub struct Storage {
    pub claims: BTreeMap<Key, Claim>,
    pub volumes: BTreeMap<Key, Volume>,
    pub classes: BTreeMap<Key, Class>,
    pub pools: BTreeMap<Key, Pool>,
    /// The limits on attached volumes, by the node's name.
    pub attach_limits: BTreeMap<String, Limits>,
}

impl Storage {
    pub(super) fn driver(&self, claim: &Key) -> Option<&str> {
        let claim = self.claims.get(claim)?;
        match &claim.volume {
            Some((volume, _)) => self.volumes.get(&Key::new("", volume))?.driver.as_deref(),
            None => Some(&self.classes.get(&Key::new("", &claim.class))?.provisioner),
        }
    }

    /// Returns the nodes where a new volume could be provisioned. A class with no pools does not report its capacity.
    fn provisionable_nodes(&self, claim: &Claim, class: &Class) -> Alternatives {
        let mut pools = self.pools.values().filter(|pool| pool.class == claim.class).peekable();
        if pools.peek().is_none() {
            return class.provisions_on.clone();
        }
        let roomy = pools.filter(|pool| pool.largest >= claim.size).filter_map(|pool| pool.nodes.as_ref());
        roomy.flat_map(|nodes| class.provisions_on.iter().map(move |allowed| [&nodes[..], allowed].concat())).collect()
    }

    fn reserved_for(&self, key: &Key) -> Option<&Volume> {
        self.volumes.values().find(|volume| volume.claim.as_ref() == Some(key) && volume.is_available)
    }

    /// Returns the nodes where a claim's volume is or could be. The error says why there are none for now.
    fn nodes_for(&self, key: &Key) -> Result<(&Claim, Affinity), String> {
        let name = &key.name;
        let claim = self.claims.get(key).filter(|claim| !claim.is_terminating);
        let claim = claim.ok_or_else(|| {
            format!("persistentvolumeclaim `{name}` is not in namespace `{}`; create it", key.namespace)
        })?;
        let class = self.classes.get(&Key::new("", &claim.class)).filter(|class| class.waits_for_first_consumer);
        let volume = match &claim.volume {
            Some((volume, is_bound)) => {
                self.volumes.get(&Key::new("", volume)).filter(|_| *is_bound || class.is_some())
            }
            None => class.and_then(|_| self.reserved_for(key)),
        };
        let alternatives = match (volume, class.filter(|_| claim.volume.is_none()), &claim.selected_node) {
            (Some(volume), ..) => volume.nodes.clone(),
            (None, None, _) => return Err(format!("persistentvolumeclaim `{name}` is not bound to a volume yet")),
            (None, Some(_), Some(node)) => vec![vec![Requirement::equal(allot_core::rules::NODE_NAME, node)]],
            (None, Some(class), None) => {
                let spare = self.volumes.values().filter(|volume| volume.could_serve(claim));
                let mut all: Alternatives = spare
                    .flat_map(|volume| &volume.nodes)
                    .cloned()
                    .chain(self.provisionable_nodes(claim, class))
                    .collect();
                all.sort_unstable();
                all.dedup();
                all
            }
        };
        if alternatives.is_empty() {
            return Err(format!(
                "no volume of class `{}` is free for persistentvolumeclaim `{name}`; add one",
                claim.class
            ));
        }
        Ok((claim, Affinity { source: format!("the reach of persistentvolumeclaim `{name}`"), alternatives }))
    }

    pub fn constrain(&self, key: &Key, rules: &mut Rules) {
        match self.nodes_for(key) {
            Ok((_, affinity)) if affinity.alternatives.contains(&Vec::new()) => {}
            Ok((_, affinity)) => rules.affinities.push(affinity),
            Err(cause) => rules.blocked = rules.blocked.take().or(Some(cause)),
        }
        self.mark(key, rules);
    }

    pub fn mark(&self, key: &Key, rules: &mut Rules) {
        if self.claims.get(key).is_some_and(|claim| claim.access.iter().any(|mode| mode == "ReadWriteOncePod")) {
            let name = format!("the ReadWriteOncePod claim `{key}`");
            let mark = Arc::new(Mark::new(name, Some(EVERYWHERE.to_owned())));
            add_marks(&mut rules.bears, [&mark]);
            add_marks(&mut rules.shuns, [&mark]);
        }
    }

    pub fn prepare(&self, key: &Key, machine: &Machine) -> Preparation {
        let (claim, affinity) = match self.nodes_for(key) {
            Ok(found) => found,
            // An ephemeral volume's claim is made after its pod.
            Err(_) => return Preparation::Wait,
        };
        let is_here =
            |nodes: &Alternatives| Affinity { source: String::new(), alternatives: nodes.clone() }.admits(machine);
        match &claim.volume {
            // What is made for another worker's node may well be of use here too.
            None if claim.selected_node.is_some() => return Preparation::Wait,
            _ if !affinity.admits(machine) => {
                return Preparation::Impossible(format!("node `{}` is outside {affinity}", machine.name));
            }
            Some((_, true)) => return Preparation::Ready,
            _ if claim.volume.is_some() || self.reserved_for(key).is_some() => return Preparation::Wait,
            _ => {}
        }
        let spare = self.volumes.iter().filter(|(_, volume)| volume.could_serve(claim) && is_here(&volume.nodes));
        match spare.min_by_key(|(_, volume)| volume.size) {
            Some((Key { name, .. }, volume)) => {
                let annotations = json!({"pv.kubernetes.io/bound-by-controller": "yes"});
                let to = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": key.namespace, "name": key.name, "uid": claim.uid});
                let patch = json!({"metadata": {"resourceVersion": volume.version, "annotations": annotations}, "spec": {"claimRef": to}});
                Preparation::PatchVolume(name.clone(), patch)
            }
            None => Preparation::PatchClaim(
                json!({"metadata": {"resourceVersion": claim.version, "annotations": {SELECTED_NODE: machine.name}}}),
            ),
        }
    }
}
