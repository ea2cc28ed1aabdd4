//! A node's state apart from its size and its assignments. The store keeps these types as JSON.

use std::sync::Arc;

use super::health::{Fault, Quarantine, Suspicion};
use crate::resources::{Counters, Demand, Devices, Resources};
use crate::rules::{Mark, Marks};
use crate::{JobId, Time, WorkerId};

/// A process that is not ours and holds a GPU.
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
    /// The jobs here whose eviction would break a disruption budget, in order.
    pub protected: Vec<JobId>,
    /// The images of known size that have lately run here, the newest last.
    pub images: Vec<String>,
    /// The faults that the executor reports for as long as they last.
    pub faults: Vec<Fault>,
    /// There is at most one for the node, and one for each GPU.
    pub quarantines: Vec<Quarantine>,
    pub suspicions: Vec<Suspicion>,
    /// These bind only the retries of a program, which have no attempt to spare for finding out.
    pub slight_suspicions: Vec<Suspicion>,
}

impl NodeStatus {
    pub fn takes_work(&self) -> bool {
        self.down_since.is_none() && !self.drained && self.closed.is_none() && !self.is_quarantined()
    }

    /// Returns the quarantines that keep work off, which leaves out probations.
    pub fn closures(&self) -> impl Iterator<Item = &Quarantine> {
        self.quarantines.iter().filter(|quarantine| quarantine.is_closed())
    }

    /// Whether the node is quarantined as a whole.
    pub fn is_quarantined(&self) -> bool {
        self.closures().any(|quarantine| quarantine.gpu.is_none())
    }

    pub fn quarantined_gpus(&self) -> impl Iterator<Item = u16> {
        self.closures().filter_map(|quarantine| quarantine.gpu)
    }

    /// Returns the quarantine or the probation of a GPU, or with `None` that of the node.
    pub fn quarantine_of(&self, gpu: Option<u16>) -> Option<&Quarantine> {
        self.quarantines.iter().find(|quarantine| quarantine.gpu == gpu)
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
