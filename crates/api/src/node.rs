//! A node as the API shows it, and the changes that an administrator makes to one.

use std::collections::BTreeMap;

use allot_core::NodeId;
use allot_core::cell::{Cell, Quarantine, Source};
use allot_core::machine::Machine;
use allot_core::resources::Resources;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::{Amounts, timestamp};

/// A queue's part of a node.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SliceStatus {
    pub allocation: String,
    pub queue: Option<String>,
    pub devices: Vec<u16>,
    pub size: Amounts,
}

/// A process that holds a GPU and does not belong to a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ForeignProcess {
    pub gpu: u16,
    /// The process id. 0 means that the GPU has a lasting fault, which `name` describes.
    pub pid: u32,
    pub name: String,
    pub memory: u64,
}

/// A GPU or a MIG instance.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeviceStatus {
    pub gpu: u16,
    pub model: String,
    pub uuid: Option<String>,
    /// Whether it is never handed out.
    pub hidden: bool,
}

/// The quarantine of a node or of one GPU, or the probation that follows it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QuarantineStatus {
    /// Null for the node as a whole.
    pub gpu: Option<u16>,
    /// `quarantined` or `probation`.
    pub state: String,
    /// `administrator`, a `fault` that the hardware reported, or the `failures` of jobs.
    pub source: String,
    pub cause: String,
    pub since: Timestamp,
    /// When this state ends. Null if that takes an administrator, or the end of a fault.
    pub until: Option<Timestamp>,
}

impl From<&Quarantine> for QuarantineStatus {
    fn from(quarantine: &Quarantine) -> QuarantineStatus {
        let source = match quarantine.source {
            Source::Administrator => "administrator",
            Source::Fault => "fault",
            Source::Failures(_) => "failures",
        };
        QuarantineStatus {
            gpu: quarantine.gpu,
            state: quarantine.state().to_owned(),
            source: source.to_owned(),
            cause: quarantine.cause.clone(),
            since: timestamp(quarantine.since),
            until: quarantine.until.map(timestamp),
        }
    }
}

/// Returns a machine's GPU model, or its several with commas between them.
pub fn gpu_model(machine: &Machine) -> Option<String> {
    Some(machine.models().join(",")).filter(|models| !models.is_empty())
}

/// A node's state, capacity and current use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    pub name: String,
    /// `ready`, `draining`, `drained`, `quarantined` or `down`. On Kubernetes also `cordoned`, or a condition such as
    /// `disk-pressure`.
    pub state: String,
    /// Whether the node is declared in a cluster file rather than discovered.
    pub pretend: bool,
    #[serde(flatten)]
    pub size: Amounts,
    /// Its GPU model, or its several with commas between them.
    pub gpu_model: Option<String>,
    /// Its devices. The list is empty if only their number and their one model are known.
    #[serde(default)]
    pub devices: Vec<DeviceStatus>,
    #[serde(default)]
    pub quarantines: Vec<QuarantineStatus>,
    pub used: Amounts,
    /// The resources used by pods that do not belong to any job.
    #[serde(default)]
    pub used_by_others: Amounts,
    #[serde(default)]
    pub taints: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub region: Option<String>,
    pub slices: Vec<SliceStatus>,
    pub jobs: Vec<String>,
    /// Processes that hold a GPU and do not belong to a job.
    pub foreign: Vec<ForeignProcess>,
    pub ignore_foreign: bool,
    /// The node's configured speed, relative to 1.
    #[serde(default)]
    pub speed: f64,
    /// The speed of the node's CPUs relative to the median node, if a probe has measured it recently.
    #[serde(default)]
    pub measured_speed: Option<f64>,
    #[serde(default)]
    pub contention: f64,
    #[serde(default)]
    pub measured_contention: Option<f64>,
}

pub fn node_state(cell: &Cell, id: NodeId) -> &str {
    let status = cell.status(id);
    match (status.down_since, status.drained) {
        (Some(_), _) => "down",
        _ if status.is_quarantined() => "quarantined",
        (None, true) if cell.assignments(id).iter().all(|assignment| assignment.is_claim()) => "drained",
        (None, true) => "draining",
        (None, false) => status.closed.as_deref().unwrap_or("ready"),
    }
}

impl NodeStatus {
    pub fn new(cell: &Cell, id: NodeId) -> NodeStatus {
        let layout = cell.layout();
        let status = cell.status(id);
        let row = &layout[id];
        let assignments = cell.assignments(id).iter().filter(|assignment| !assignment.is_claim());
        let slices = row.slices.iter().map(|slice| {
            let allocation = layout.allocation_of(slice.queue);
            let queue = allocation.has_queues().then(|| layout[slice.queue].name.clone());
            SliceStatus {
                allocation: allocation.name.clone(),
                queue,
                devices: slice.part.gpus.to_vec(),
                size: slice.part.size().into(),
            }
        });
        let foreign = status.foreign.iter().map(|process| ForeignProcess {
            gpu: process.gpu,
            pid: process.pid,
            name: process.name.clone(),
            memory: process.memory,
        });
        let faults = status
            .faults
            .iter()
            .filter_map(|fault| Some(ForeignProcess { gpu: fault.gpu?, pid: 0, name: fault.cause.clone(), memory: 0 }));
        let devices = (0..).zip(&*row.machine.devices).map(|(gpu, device)| DeviceStatus {
            gpu,
            model: device.model.clone(),
            uuid: device.uuid.clone(),
            hidden: device.is_hidden,
        });
        let speeds = cell.network().speeds(id);
        NodeStatus {
            name: row.machine.name.clone(),
            state: node_state(cell, id).to_owned(),
            pretend: row.declared,
            size: row.machine.size().into(),
            gpu_model: gpu_model(&row.machine),
            devices: devices.collect(),
            quarantines: status.quarantines.iter().map(Into::into).collect(),
            used: assignments.map(|assignment| assignment.demand.size).sum::<Resources>().into(),
            used_by_others: status.outside.as_ref().map(|outside| outside.size.into()).unwrap_or_default(),
            taints: row.machine.taints.iter().map(ToString::to_string).collect(),
            labels: row.machine.labels.clone(),
            region: row.machine.region.clone(),
            slices: slices.collect(),
            jobs: cell.jobs_on(id).iter().map(ToString::to_string).collect(),
            foreign: faults.chain(foreign).collect(),
            ignore_foreign: status.ignore_foreign,
            speed: speeds.stated,
            measured_speed: speeds.measured,
            contention: speeds.contention,
            measured_contention: speeds.measured_contention,
        }
    }
}

/// Changes to a node. Omitted fields keep their values.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NodePatch {
    pub drained: Option<bool>,
    /// Hand out GPUs even where a foreign process holds them.
    pub ignore_foreign: Option<bool>,
}

/// What to quarantine or to release.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuarantineRequest {
    /// One GPU, by its number. The default is the whole node.
    pub gpu: Option<u16>,
    /// Why it is quarantined. Those who wait for it are shown this.
    pub reason: Option<String>,
}
