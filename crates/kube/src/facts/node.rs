//! A Kubernetes node as a machine.

use allot_api::{limits, quantity};
use allot_core::Refusal;
use allot_core::cell::Fault;
use allot_core::gpu_model::{replica_name, short_name};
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
/// The labels that give a MIG profile, and a number of time-sliced replicas, where the model's label does not.
const PROFILE_LABEL: &str = "cloud.google.com/gke-gpu-partition-size";
const REPLICAS_LABELS: [&str; 2] = ["nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu"];
/// The conditions of node-problem-detector under which a job would fail.
const PROBLEMS: [&str; 7] = [
    "KernelDeadlock",
    "ReadonlyFilesystem",
    "XfsShutdown",
    "CperHardwareErrorFatal",
    "DiskBadBlock",
    "KubeletUnhealthy",
    "ContainerRuntimeUnhealthy",
];
const DRIVER_UPGRADE_LABEL: &str = "nvidia.com/gpu-driver-upgrade-state";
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
    /// Whether NVIDIA's GPU Operator waits for the pods with GPUs to leave.
    pub awaits_new_driver: bool,
    /// The faults that its conditions tell of.
    pub faults: Vec<Fault>,
    capacity: Amounts,
}

/// The part of a node that goes into the layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory {
    allocatable: Amounts,
    labels: Vec<(String, String)>,
    taints: Vec<Taint>,
}

/// Each cloud and each health monitor has its own names for conditions of GPUs, so they are known by their words.
fn fault(condition: &core::NodeCondition) -> Option<Fault> {
    let core::NodeCondition { type_: name, status, .. } = condition;
    let lower_case = name.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| lower_case.contains(word));
    let is_of_gpus = has(&["gpu", "xid", "nvlink", "acceleratedhardware"]);
    let bad_status = if PROBLEMS.contains(&name.as_str())
        || is_of_gpus && has(&["error", "problem", "fail", "fault", "missing", "inactive", "unhealthy", "notready"])
    {
        "True"
    } else if is_of_gpus && has(&["ready", "healthy"]) {
        "False"
    } else {
        return None;
    };
    (status == bad_status).then(|| Fault { gpu: None, cause: format!("its condition `{name}` is {status}") })
}

fn model(labels: &Labels) -> Option<String> {
    let profile = labels.get(PROFILE_LABEL).map(|profile| format!(" MIG {profile}")).unwrap_or_default();
    let product = MODEL_LABELS.iter().find_map(|key| labels.get(*key))?;
    let model = short_name(&format!("{product}{profile}"));
    let replicas =
        REPLICAS_LABELS.iter().find_map(|key| labels.get(*key)?.parse().ok().filter(|&replicas| replicas > 1));
    Some(replicas.map_or_else(|| model.clone(), |replicas| replica_name(&model, replicas)))
}

impl Node {
    /// Returns how many GPUs the device plugin has found unhealthy, and no longer hands out.
    pub fn withdrawn_gpus(&self, gpu_resource: &str) -> usize {
        let [all, healthy] = [&self.capacity, &self.inventory.allocatable].map(|it| it.split(gpu_resource).0.gpu);
        (all.saturating_sub(healthy) / WHOLE) as usize
    }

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
        let upgrade = node.metadata.labels.as_ref().and_then(|labels| labels.get(DRIVER_UPGRADE_LABEL));
        let awaits_new_driver =
            upgrade.is_some_and(|state| ["pod-deletion-required", "drain-required"].contains(&&**state));
        let closed = closed.or(awaits_new_driver.then_some("upgrading"));
        Node {
            awaits_new_driver,
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .all(|condition| condition.type_ != "Ready" || condition.status == "True"),
            is_out_of_service: conditions.iter().any(|taint| taint.key == "node.kubernetes.io/out-of-service"),
            closed: closed.or(node.metadata.deletion_timestamp.map(|_| "leaving")).map(str::to_owned),
            faults: status.conditions.iter().flatten().filter_map(fault).collect(),
            capacity: Amounts::of(status.capacity.as_ref()),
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
            model: model(&labels).map(Into::into),
            cpu: size.cpu,
            memory: size.memory,
            region: labels.get(REGION_LABEL).cloned(),
            speed: from_label(SPEED_LABEL, |text| quantity::factor(text, "a speed")).unwrap_or(WHOLE),
            contention: from_label(CONTENTION_LABEL, quantity::contention).unwrap_or(0),
            taints: self.inventory.taints.clone(),
            picks_devices: true,
            devices: Default::default(),
            counters,
            labels,
        }
    }
}
