//! Who holds each GPU, and what a node really uses.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::network::LinkStatus;

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct MapQuery {
    /// `rack`, `switch`, `zone` or `region`. The default is the first of them that nodes are labelled with.
    pub by: Option<String>,
    /// Only the nodes that it has a part of.
    pub allocation: Option<String>,
    /// Only this one.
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
    /// Idle, and kept for a waiting job or offered to a framework.
    Reserved,
    /// Idle, on a node that takes no work.
    Closed,
    /// Held by work from outside.
    Outside,
    /// In an allocation that the caller may not see.
    Hidden,
}

/// Neighbouring devices that are alike.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
pub struct GpuRun {
    pub count: u16,
    pub state: GpuState,
    /// The queue that owns them, as an index into `queues`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<usize>,
    /// The same for the queue of the job that borrows them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub borrower: Option<usize>,
    /// The part of each that is held, where that is not all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct MapNode {
    pub name: String,
    pub state: String,
    pub cpus: f64,
    pub cpus_used: f64,
    /// The first queue that has a part of it.
    pub queue: Option<usize>,
    pub gpus: Vec<GpuRun>,
}

#[derive(Serialize, ToSchema)]
pub struct MapGroup {
    /// Such as `rack=r1`. Null for the nodes that lack the label.
    pub name: Option<String>,
    pub nodes: Vec<MapNode>,
}

#[derive(Serialize, ToSchema)]
pub struct MapQueue {
    pub allocation: String,
    pub name: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ClusterMap {
    pub by: Option<String>,
    /// Those that any node is labelled with.
    pub levels: Vec<String>,
    pub queues: Vec<MapQueue>,
    pub groups: Vec<MapGroup>,
    /// Between the first 16 groups.
    pub links: Vec<LinkStatus>,
}

/// What is not measured is null. On a pretend node only its workers are counted.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct MachineLoad {
    pub cpus: Option<f32>,
    /// In bytes, as are the next two.
    pub memory: Option<f32>,
    /// Of the disk with the server's state, or on Kubernetes of the root file system.
    pub disk_used: Option<f32>,
    pub disk_size: Option<f32>,
    /// In bytes a second, as is the next.
    pub received: Option<f32>,
    pub sent: Option<f32>,
    /// The mean of its GPUs, in percent.
    pub gpu_load: Option<f32>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct DeviceLoad {
    /// In percent.
    pub load: Option<u32>,
    /// In bytes, as is the next.
    pub memory_used: Option<u64>,
    pub memory_size: Option<u64>,
}

#[derive(Serialize, ToSchema)]
pub struct LoadPoint {
    pub at: Timestamp,
    #[serde(flatten)]
    pub load: MachineLoad,
}

#[derive(Serialize, ToSchema)]
pub struct NodeLoad {
    pub now: MachineLoad,
    /// By the driver's index. Those of an allocation that the caller may not see have no figures.
    pub devices: Vec<DeviceLoad>,
    /// The seconds between points. Where more lie between two, nothing was measured.
    pub step: f64,
    /// Of the last hour.
    pub points: Vec<LoadPoint>,
    /// Why some figures are not measured.
    pub unmeasured: Vec<String>,
}
