//! Who holds each GPU, and what a node really uses.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::network::LinkStatus;

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct MapQuery {
    /// The label to group nodes by: `rack`, `switch`, `zone` or `region`. The default is the first of these that nodes
    /// have.
    pub by: Option<String>,
    /// Only the nodes on which this allocation has capacity.
    pub allocation: Option<String>,
    /// Only these nodes, separated by commas.
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GpuState {
    #[default]
    Free,
    /// Held by a job under the rules of its own queue.
    Own,
    /// Held by a shared or borrowing job.
    Borrowed,
    /// Idle, and reserved for a waiting job or offered to a framework.
    Reserved,
    /// Idle, on a node that takes no work.
    Closed,
    /// Idle, and quarantined by itself or with its node.
    Quarantined,
    /// Held by work that allot does not manage.
    Outside,
    /// In an allocation that the caller may not see.
    Hidden,
}

/// A run of consecutive GPUs that have the same state, owner, borrower and share.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
pub struct GpuRun {
    pub count: u16,
    pub state: GpuState,
    /// The queue that owns these GPUs, as an index into `queues`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<usize>,
    /// The queue of the job that borrows these GPUs, or has kept them through a resize, as an index into `queues`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub borrower: Option<usize>,
    /// The fraction of each GPU that is held, if it is not held in full.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct MapNode {
    pub name: String,
    pub state: String,
    pub cpus: f64,
    pub cpus_used: f64,
    /// The first queue that has capacity on this node, as an index into `queues`.
    pub queue: Option<usize>,
    pub gpus: Vec<GpuRun>,
    /// Each GPU, in the order of `gpus`. It is left out of a map of over 400 nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<MapDevice>,
}

#[derive(Serialize, ToSchema)]
pub struct MapDevice {
    pub number: u16,
    /// In percent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<MapHolder>,
}

/// A job that holds a GPU, or that it is kept for. Another team's has no name or user.
#[derive(Serialize, ToSchema)]
pub struct MapHolder {
    pub job: String,
    pub name: Option<String>,
    pub user: Option<String>,
    pub waiting: bool,
}

#[derive(Serialize, ToSchema)]
pub struct MapGroup {
    /// The group's label, such as `rack=r1`. Null for the nodes that lack the label.
    pub name: Option<String>,
    pub nodes: Vec<MapNode>,
}

#[derive(Serialize, ToSchema)]
pub struct MapQueue {
    pub allocation: String,
    pub name: Option<String>,
}

/// The cluster's nodes, grouped by a topology label, with the state of each GPU.
#[derive(Serialize, ToSchema)]
pub struct ClusterMap {
    pub by: Option<String>,
    /// The topology labels that at least one node has.
    pub levels: Vec<String>,
    pub queues: Vec<MapQueue>,
    pub groups: Vec<MapGroup>,
    /// The links between the first 16 groups.
    pub links: Vec<LinkStatus>,
}

/// A node's measured load. A figure that is not measured is null. On a pretend node only its workers are counted.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct MachineLoad {
    pub cpus: Option<f32>,
    /// The memory in use, in bytes.
    pub memory: Option<f32>,
    /// The bytes used on the disk that holds the server's state, or on Kubernetes on the root file system.
    pub disk_used: Option<f32>,
    /// The size of that disk, in bytes.
    pub disk_size: Option<f32>,
    /// The network traffic received, in bytes a second.
    pub received: Option<f32>,
    /// The network traffic sent, in bytes a second.
    pub sent: Option<f32>,
    /// The mean load of the node's GPUs, in percent.
    pub gpu_load: Option<f32>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct DeviceLoad {
    /// The GPU's load, in percent.
    pub load: Option<u32>,
    /// The GPU memory in use, in bytes.
    pub memory_used: Option<u64>,
    /// The total GPU memory, in bytes.
    pub memory_size: Option<u64>,
}

#[derive(Serialize, ToSchema)]
pub struct LoadPoint {
    pub at: Timestamp,
    #[serde(flatten)]
    pub load: MachineLoad,
}

/// A node's current load and its recent history.
#[derive(Serialize, ToSchema)]
pub struct NodeLoad {
    pub now: MachineLoad,
    /// The load of each GPU, by the driver's index. GPUs of an allocation that the caller may not see have no figures.
    pub devices: Vec<DeviceLoad>,
    /// The seconds between points. A longer gap means that nothing was measured during it.
    pub step: f64,
    /// The measurements of the last hour.
    pub points: Vec<LoadPoint>,
    /// Why some figures are not measured.
    pub unmeasured: Vec<String>,
}
