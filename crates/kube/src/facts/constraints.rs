//! A pod's hard constraints. A pod with a constraint that we do not implement waits, with a message that names it.

use std::sync::Arc;

use allot_core::rules::{Affinity, Labels, NODE_NAME, Requirement, Test, Toleration};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::needs::is_sidecar;
use super::peers::{AntiAffinityTerm, Port};
use super::{Key, Topology};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    pub affinities: Vec<Affinity>,
    pub tolerations: Vec<Toleration>,
    pub ports: Vec<Port>,
    pub anti_affinity_terms: Vec<Arc<AntiAffinityTerm>>,
    pub topology: Topology,
    /// The names of the pod's PersistentVolumeClaims.
    pub claims: Vec<String>,
    /// A message that names a constraint which we do not implement.
    pub unsupported: Option<String>,
}

/// Converts a selector's expression. An operator that we do not know matches nothing.
fn requirement(key: &str, operator: &str, values: &Option<Vec<String>>) -> Requirement {
    let values = values.clone().unwrap_or_default();
    let test = match (operator, values.first().and_then(|bound| bound.parse().ok())) {
        ("In", _) => Test::In(values),
        ("NotIn", _) => Test::NotIn(values),
        ("Exists", _) => Test::Exists,
        ("DoesNotExist", _) => Test::Absent,
        ("Gt", Some(bound)) => Test::Above(bound),
        ("Lt", Some(bound)) => Test::Below(bound),
        _ => Test::In(Vec::new()),
    };
    Requirement { key: key.to_owned(), test }
}

fn all_equal(labels: &Option<Labels>) -> impl Iterator<Item = Requirement> {
    labels.iter().flatten().map(|(key, value)| Requirement::equal(key, value))
}

pub fn requirements(selector: &LabelSelector) -> Vec<Requirement> {
    let expressions = selector.match_expressions.iter().flatten();
    all_equal(&selector.match_labels)
        .chain(expressions.map(|expression| requirement(&expression.key, &expression.operator, &expression.values)))
        .collect()
}

/// Converts a node selector's terms. An empty term matches no node, so it is dropped.
pub fn alternatives(selector: &NodeSelector) -> Vec<Vec<Requirement>> {
    let terms = selector.node_selector_terms.iter().map(|term| {
        let on_label = |expression: &NodeSelectorRequirement| {
            requirement(&expression.key, &expression.operator, &expression.values)
        };
        let on_name = |field: &NodeSelectorRequirement| requirement(NODE_NAME, &field.operator, &field.values);
        let labels = term.match_expressions.iter().flatten().map(on_label);
        labels.chain(term.match_fields.iter().flatten().map(on_name)).collect::<Vec<_>>()
    });
    terms.filter(|term| !term.is_empty()).collect()
}

fn unsupported(spec: &PodSpec) -> Option<String> {
    let mut disks = spec.volumes.iter().flatten().filter(|volume| {
        volume.gce_persistent_disk.is_some()
            || volume.aws_elastic_block_store.is_some()
            || volume.rbd.is_some()
            || volume.iscsi.is_some()
    });
    let what = format!("the disk `{}` that is not behind a PersistentVolumeClaim", disks.next()?.name);
    Some(format!("it has {what}, which allot does not implement; remove that, or use another scheduler"))
}

impl Constraints {
    pub fn of(key: &Key, labels: &Labels, spec: &PodSpec) -> Constraints {
        let affinity = spec.affinity.as_ref();
        let selected: Vec<Requirement> = all_equal(&spec.node_selector).collect();
        let required = affinity.and_then(|affinity| {
            affinity.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
        });
        let affinities = [
            (!selected.is_empty())
                .then(|| Affinity { source: "its nodeSelector".to_owned(), alternatives: vec![selected] }),
            required.map(|selector| Affinity {
                source: "its node affinity".to_owned(),
                alternatives: alternatives(selector),
            }),
        ];
        let non_empty = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        // Every pod has these, and a node with such a taint takes no work anyway.
        let tolerations = spec.tolerations.iter().flatten().filter(|toleration| {
            !toleration.key.as_ref().is_some_and(|key| key.starts_with("node.kubernetes.io/"))
                && matches!(toleration.operator.as_deref(), None | Some("" | "Equal" | "Exists"))
        });
        let tolerations = tolerations.map(|toleration| Toleration {
            key: non_empty(&toleration.key),
            value: (toleration.operator.as_deref() != Some("Exists"))
                .then(|| toleration.value.clone().unwrap_or_default()),
            effect: non_empty(&toleration.effect),
        });
        let long_running =
            spec.init_containers.iter().flatten().filter(|container| is_sidecar(container)).chain(&spec.containers);
        let ports = long_running.flat_map(|container| container.ports.iter().flatten());
        let anti_affinity = affinity.and_then(|affinity| {
            affinity.pod_anti_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
        });
        let claims = spec.volumes.iter().flatten().filter_map(|volume| match &volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name.clone()),
            None => volume.ephemeral.as_ref().map(|_| format!("{}-{}", key.name, volume.name)),
        });
        Constraints {
            affinities: affinities.into_iter().flatten().collect(),
            tolerations: tolerations.collect(),
            ports: ports.filter_map(|port| Port::of(port, spec.host_network == Some(true))).collect(),
            anti_affinity_terms: anti_affinity
                .into_iter()
                .flatten()
                .filter_map(|term| AntiAffinityTerm::of(&key.namespace, term))
                .map(Arc::new)
                .collect(),
            topology: Topology::of(&key.namespace, labels, spec),
            claims: claims.collect(),
            unsupported: unsupported(spec),
        }
    }
}
