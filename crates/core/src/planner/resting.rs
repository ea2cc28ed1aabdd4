//! Jobs that can use only a few nodes, and have found those full, *rest* until one of those nodes changes. Otherwise a
//! job pinned to each node would make every event cost as much as the whole cluster.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cell::{Cell, QueuedJob};
use crate::index::RoomIndex;
use crate::resources::Shape;
use crate::{JobId, NodeId, QueueId};

const FEW: usize = 32;

pub(super) type FewNodes = SmallVec<[NodeId; 4]>;

/// Returns the nodes of a queue that a shape selects, if its constraints leave only a few.
pub(super) fn few_nodes(cell: &Cell, queue: QueueId, shape: &Shape) -> Option<FewNodes> {
    if !shape.has_node_constraints() {
        return None;
    }
    let selects = cell.layout().selected_by(shape);
    let nodes = cell.queue(queue).capacity.classes().flat_map(|(_, nodes)| nodes).copied();
    let selected = nodes.filter(|&node| shape.groups.iter().any(|group| selects(node, &group.demand)));
    Some(selected.take(FEW + 1).collect()).filter(|nodes: &FewNodes| nodes.len() <= FEW)
}

#[derive(Clone, Debug)]
struct Rest {
    nodes: Option<FewNodes>,
    since: Option<u64>,
}

/// Times here are the cell's counts of changes.
#[derive(Clone, Debug, Default)]
pub(super) struct Resting {
    /// When each node's room or reservations last changed, by node id.
    changed_at: Vec<u64>,
    jobs: FxHashMap<JobId, Rest>,
}

impl Resting {
    pub fn mark(&mut self, cell: &Cell, node: NodeId) {
        self.changed_at.resize(cell.layout().nodes.len(), 0);
        self.changed_at[node.index()] = cell.dirty_count();
    }

    pub fn has_changed(&self, nodes: &[NodeId], since: u64) -> bool {
        nodes.iter().any(|node| self.changed_at.get(node.index()).is_some_and(|&at| at > since))
    }

    /// Forgets a job that has changed.
    pub fn forget(&mut self, job: JobId) {
        if !self.jobs.is_empty() {
            self.jobs.remove(&job);
        }
    }

    fn entry(&mut self, cell: &Cell, job: QueuedJob) -> Option<&mut Rest> {
        let shape = Some(&*job.spec.shape).filter(|shape| shape.has_node_constraints())?;
        Some(self.jobs.entry(job.id).or_insert_with(|| Rest { nodes: few_nodes(cell, job.queue, shape), since: None }))
    }

    /// Returns the nodes of its own queue that a job selects, if they are few.
    pub fn nodes_of(&mut self, cell: &Cell, job: QueuedJob) -> Option<&[NodeId]> {
        self.entry(cell, job)?.nodes.as_deref()
    }

    /// Lets a reserver that could do nothing rest, if none of its nodes has room for a worker in `rooms`.
    pub fn rest(&mut self, cell: &Cell, job: QueuedJob, rooms: &RoomIndex) {
        let Some(rest) = self.entry(cell, job) else { return };
        let shape = &job.spec.shape;
        let has_room = |&node: &NodeId| {
            rooms.class_of(node).is_some_and(|class| shape.groups.iter().any(|group| class.takes(&group.demand)))
        };
        rest.since = rest.nodes.as_ref().filter(|nodes| !nodes.iter().any(has_room)).map(|_| cell.dirty_count());
    }

    pub fn is_resting(&self, reserver: JobId) -> bool {
        let Some(Rest { nodes: Some(nodes), since: Some(since) }) = self.jobs.get(&reserver) else { return false };
        !self.has_changed(nodes, *since)
    }
}
