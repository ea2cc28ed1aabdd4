//! A Kubernetes node as a machine.

use allot_api::{limits, quantity};
use allot_core::Refusal;
use allot_core::gpu_model::short_name;
use allot_core::machine::Machine;
use allot_core::rules::{Labels, Taint};
use allot_core::units::WHOLE;
use k8s_openapi::api::core::v1 as core;

use super::Amounts;

/// The labels that name a GPU model, from GPU Feature Discovery, GKE, Karpenter, EKS and AMD's labeller.
const MODEL_LABELS: [&str; 5] = [
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "amd.com/gpu.product-name",
];
const SPEED_LABEL: &str = "allot/speed";
const CONTENTION_LABEL: &str = "allot/contention";
const REGION_LABEL: &str = "topology.kubernetes.io/region";
/// Taints with these keys describe a node's current condition. Treated as taints, they would refuse jobs that only need
/// to wait.
const CONDITIONS: [&str; 4] = [
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub inventory: Inventory,
    pub is_ready: bool,
    /// Whether an administrator has declared that the node is switched off.
    pub is_out_of_service: bool,
    /// Why the node takes no new pods, such as `cordoned`.
    pub closed: Option<String>,
}

/// The part of a node that goes into the layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory {
    allocatable: Amounts,
    labels: Vec<(String, String)>,
    taints: Vec<Taint>,
}

impl Node {
    pub fn of(node: core::Node) -> Node {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let hard = spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
        let hard =
            hard.map(|taint| Taint { key: taint.key, value: taint.value.unwrap_or_default(), effect: taint.effect });
        let (conditions, taints): (Vec<Taint>, _) =
            hard.partition(|taint| CONDITIONS.iter().any(|prefix| taint.key.starts_with(prefix)));
        let condition = conditions.first().and_then(|taint| taint.key.rsplit('/').next());
        let closed = if spec.unschedulable == Some(true) { Some("cordoned") } else { condition };
        Node {
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .all(|condition| condition.type_ != "Ready" || condition.status == "True"),
            is_out_of_service: conditions.iter().any(|taint| taint.key == "node.kubernetes.io/out-of-service"),
            closed: closed.or(node.metadata.deletion_timestamp.map(|_| "leaving")).map(str::to_owned),
            inventory: Inventory {
                allocatable: Amounts::of(status.allocatable.as_ref().or(status.capacity.as_ref())),
                labels: node.metadata.labels.into_iter().flatten().collect(),
                taints,
            },
        }
    }

    pub fn machine(&self, name: &str, gpu_resource: &str) -> Machine {
        let (size, counters) = self.inventory.allocatable.split(gpu_resource);
        let labels: Labels = self.inventory.labels.iter().cloned().collect();
        let from_label = |key: &str, read: fn(&str) -> Result<u64, Refusal>| {
            read(labels.get(key)?)
                .inspect_err(|cause| tracing::warn!("label `{key}` of node `{name}` is ignored: {cause}"))
                .ok()
        };
        Machine {
            name: name.to_owned(),
            gpus: (size.gpu / WHOLE).min(limits::GPUS_PER_NODE) as u16,
            model: MODEL_LABELS.iter().find_map(|key| labels.get(*key)).map(|product| short_name(product).into()),
            cpu: size.cpu,
            memory: size.memory,
            region: labels.get(REGION_LABEL).cloned(),
            speed: from_label(SPEED_LABEL, |text| quantity::factor(text, "a speed")).unwrap_or(WHOLE),
            contention: from_label(CONTENTION_LABEL, quantity::contention).unwrap_or(0),
            taints: self.inventory.taints.clone(),
            picks_devices: true,
            counters,
            labels,
        }
    }
}
