//! A node's state apart from its size and its assignments. The store keeps these types as JSON.

use std::sync::Arc;

use crate::resources::{Counters, Demand, Devices, Resources};
use crate::rules::{Mark, Marks};
use crate::{Time, WorkerId};

/// A process that is not ours and holds a GPU. With pid 0 it is a fault of the GPU, which `name` describes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignUse {
    pub gpu: u16,
    pub pid: u32,
    pub name: String,
    pub memory: u64,
}

/// A worker given up for lost on a silent node. It may still run, so it keeps its room until it is confirmed gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostWorker {
    pub worker: WorkerId,
    pub demand: Demand,
    pub gpus: Devices,
}

/// What external workers that no job accounts for take of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutsideUse {
    pub size: Resources,
    pub counters: Counters,
    pub marks: Marks,
    pub workers: u32,
    /// The devices that its GPUs are counted against.
    pub gpus: Devices,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeStatus {
    pub down_since: Option<Time>,
    /// Whether the node is down and nothing runs on it any more: it has been deleted, or marked out of service.
    pub is_gone: bool,
    pub drained: bool,
    /// An administrator's override: hand out GPUs that foreign processes hold.
    pub ignore_foreign: bool,
    pub foreign: Vec<ForeignUse>,
    pub lost_workers: Vec<LostWorker>,
    /// Why the cluster wants no new work here, in one word such as `cordoned`.
    pub closed: Option<String>,
    pub outside: Option<Box<OutsideUse>>,
    /// The images of known size that have lately run here, the newest last.
    pub images: Vec<String>,
}

impl NodeStatus {
    pub fn takes_work(&self) -> bool {
        self.down_since.is_none() && !self.drained && self.closed.is_none()
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = &Arc<Mark>> {
        let lost_workers = self.lost_workers.iter().flat_map(|lost_worker| lost_worker.demand.marks());
        lost_workers.chain(self.outside.iter().flat_map(|outside| &outside.marks))
    }

    /// The foreign processes that keep a GPU from being handed out.
    pub fn blocking_processes(&self) -> &[ForeignUse] {
        if self.ignore_foreign { &[] } else { &self.foreign }
    }
}
