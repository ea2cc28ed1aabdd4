//! Maintains the derived indexes. Each job is withdrawn from them before it changes, and entered again after.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::accounts::Accounts;
use super::assignment::assignments_of;
use super::line::Line;
use super::waiting::Waiting;
use super::{AssignmentState, Cell, Dirty, Feasibility, Indexes, QueuedJob};
use crate::delay::Traffic;
use crate::index::RoomIndex;
use crate::job::{Job, QueueKey};
use crate::layout::Layout;
use crate::network::Network;
use crate::resources::{Resources, Shape};
use crate::{JobId, NodeId, Priority, QueueId, gpu_model};

/// The indexes of one queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueState {
    pub line: Line,
    pub waiting: Waiting,
    /// The queue's jobs that have reserved nodes.
    pub reservers: BTreeSet<QueueKey>,
    /// The room that the queue would have on each of its nodes, if they were all empty and up.
    pub capacity: RoomIndex,
    /// The part of `capacity` that is on nodes which take work, less quarantined GPUs.
    pub available: RoomIndex,
    /// The sum of `capacity`.
    pub size: Resources,
    /// The nodes that the queue shares with other queues.
    pub divided: Vec<NodeId>,
    /// Whether any of its nodes has MIG instances or time-sliced replicas.
    pub has_partial_gpus: bool,
    pub accounts: Accounts,
    /// What attempts hold under this queue's rules.
    pub used: Resources,
    /// The number of running workers that a job of this queue might evict, by priority.
    evictable: [u32; Priority::ALL.len()],
    /// The number of stopping workers and claims on the queue's nodes.
    in_flux: u32,
}

impl QueueState {
    /// Whether the queue's nodes run a worker of this priority that one of its jobs might evict.
    pub fn has_running(&self, priority: Priority) -> bool {
        self.evictable[priority as usize] > 0
    }

    /// Whether any of the queue's nodes has a stopping worker or a claim.
    pub fn is_in_flux(&self) -> bool {
        self.in_flux > 0
    }
}

/// The state of an array that limits how many of its members run at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ArrayState {
    pub admitted: u32,
    /// The members that wait only for the limit.
    pub parked: BTreeSet<JobId>,
}

/// Inserts the item if `present`, and otherwise removes it.
pub(super) fn include<T: Ord>(set: &mut BTreeSet<T>, item: T, present: bool) {
    if present {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}

pub(super) fn tally(count: &mut u32, up: bool) {
    *count = if up { *count + 1 } else { *count - 1 };
}

fn feasibility(
    layout: &Layout,
    network: &Network,
    capacity: &RoomIndex,
    available: &RoomIndex,
    shape: &Shape,
) -> Feasibility {
    let allowed = layout.selected_by(shape);
    if network.has_room(available, shape, &allowed) {
        Feasibility::Possible
    } else if network.has_room(capacity, shape, &allowed) {
        Feasibility::NodesDown
    } else {
        Feasibility::NeverFits
    }
}

impl Cell {
    /// Whether a shape would fit a queue that had nothing running.
    pub fn feasibility(&self, queue: QueueId, shape: &Shape) -> Feasibility {
        let queue_state = self.queue(queue);
        feasibility(&self.layout, &self.network, &queue_state.capacity, &queue_state.available, shape)
    }

    /// Returns the GPU models that a queue has on the nodes that pass a filter. One that is not stated is empty.
    pub fn models_in(&self, queue: QueueId, passes: impl Fn(NodeId) -> bool) -> BTreeSet<&str> {
        let mut models = BTreeSet::new();
        for (class, nodes) in self.queue(queue).capacity.classes() {
            if let Some(&node) = nodes.iter().find(|&&node| passes(node)) {
                let own = (0..).zip(&class.room.gpus).filter(|(_, free)| **free > 0 && class.room.mixed.is_some());
                models.extend(own.map(|(gpu, _)| self.layout[node].machine.model_of(gpu)));
                models.extend(class.model.as_deref().or((class.gpu > 0 && class.room.mixed.is_none()).then_some("")));
            }
        }
        models
    }

    pub(super) fn enter(&mut self, job: &Job) {
        self.record(job, true);
    }

    pub(super) fn withdraw(&mut self, job: &Job) {
        self.record(job, false);
    }

    fn record(&mut self, job: &Job, present: bool) {
        let queue = job.spec.queue;
        let is_in_line = self.is_in_line(job);
        if is_in_line && !self.awaits_its_scheduler(job) {
            self.record_queued_jobs(job, present);
        }
        if job.attempt().is_some() {
            include(&mut self.indexes.started, job.id, present);
        } else {
            self.record_waiting(job, is_in_line, present);
        }
        self.record_delegated(job, present);
        self.record_accounts(job, present);
        self.record_assignments(job, present);
        for reserved_node in job.reserved_nodes() {
            self.record_reserved(reserved_node.node, job.id, present);
        }
        let indexes = &mut self.indexes;
        indexes.traffic.record(&self.network, job, present);
        for &node in job.delay_wait.iter().flat_map(|delay_wait| &delay_wait.nodes) {
            include(&mut indexes.delayed_jobs, (node, job.id), present);
        }
        if !job.reserved_nodes().is_empty() {
            include(&mut indexes.queues[queue.index()].reservers, job.queue_key(), present);
        }
        if let Some(at) = job.next_deadline() {
            include(&mut indexes.alarms, (at, job.id), present);
        }
        if let Some(at) = job.expiry() {
            include(&mut indexes.expiries, (at, job.id), present);
        }
        indexes.dependents.record(job, present);
        if let Some(parent) = job.spec.parent {
            include(&mut indexes.children, (parent, job.id), present);
        }
        if job.spec.array_limit.is_some() && !job.held {
            let array = indexes.arrays.entry(job.id.root()).or_default();
            if job.parked {
                include(&mut array.parked, job.id, present);
            } else {
                tally(&mut array.admitted, present);
            }
            if *array == ArrayState::default() {
                indexes.arrays.remove(&job.id.root());
            }
        }
    }

    pub(super) fn record_reserved(&mut self, node: NodeId, job: JobId, present: bool) {
        include(&mut self.indexes.reserved, (node, job), present);
        self.mark_dirty(Dirty::Reserved(node));
    }

    fn record_queued_jobs(&mut self, job: &Job, present: bool) {
        let spec = &job.spec;
        let layout = &self.layout;
        self.indexes.queues[spec.queue.index()].line.include_own(layout, job.in_own_queue(), present);
        for queued in self.queued_jobs(job) {
            let key = self.shape_group_of(queued);
            let QueueState { line, capacity, available, .. } = &mut self.indexes.queues[queued.queue.index()];
            line.include(layout, (queued, key), present, || {
                feasibility(layout, &self.network, capacity, available, &spec.shape)
            });
        }
        // The planner takes this to cover the allocation's `shared` queue as well.
        self.mark_dirty(Dirty::Waiting(spec.queue, job.id));
    }

    fn record_assignments(&mut self, job: &Job, present: bool) {
        let QueuedJob { queue: own, priority, .. } = job.standing();
        if job.attempt().is_some() {
            let used = &mut self.indexes.queues[own.index()].used;
            *used = if present { *used + job.held() } else { *used - job.held() };
        }
        for (node, assignment) in assignments_of(job, self.layout[own].allocation) {
            for queue in self.layout.queues_on(node) {
                let queue_state = &mut self.indexes.queues[queue.index()];
                if assignment.state != AssignmentState::Running {
                    tally(&mut queue_state.in_flux, present);
                } else if queue == own || priority.is_shared() {
                    tally(&mut queue_state.evictable[priority as usize], present);
                }
            }
            self.record_marks(node, assignment.demand.marks().iter(), present);
            // Kept sorted, so that a restored cell decides just as the original would have.
            let assignments = &mut self.indexes.assignments[node.index()];
            match assignments
                .binary_search_by_key(&(assignment.job, assignment.worker), |other| (other.job, other.worker))
            {
                Ok(at) => drop(assignments.remove(at)),
                Err(at) => assignments.insert(at, assignment),
            }
            self.mark_dirty(Dirty::Node(node));
        }
    }

    fn index_capacity(&mut self, node: NodeId) {
        let model = &self.layout[node].machine.model;
        for queue in self.layout.queues_on(node) {
            let room = self.empty_room(node, queue);
            let queue_state = &mut self.indexes.queues[queue.index()];
            let status = &self.statuses[node.index()];
            let mut available = room.clone().filter(|_| status.takes_work());
            if let Some(room) = &mut available {
                room.close(status.quarantined_gpus());
            }
            queue_state.available.set(node, model, available);
            queue_state.capacity.set(node, model, room);
        }
    }

    /// Updates the indexes after a node has come or gone, which can make a whole shape possible or impossible.
    pub(super) fn record_availability(&mut self, node: NodeId) {
        self.index_capacity(node);
        for queue in self.layout.queues_on(node) {
            let QueueState { line, capacity, available, .. } = &mut self.indexes.queues[queue.index()];
            line.reassess(|shape| feasibility(&self.layout, &self.network, capacity, available, shape));
        }
    }

    pub(super) fn rebuild_traffic(&mut self) {
        self.network = Arc::new(Network::new(&self.layout, &self.survey));
        self.indexes.traffic = Traffic::default();
        for job in self.jobs.values() {
            self.indexes.traffic.record(&self.network, job, true);
        }
    }

    pub(super) fn rebuild_indexes(&mut self) {
        self.network = Arc::new(Network::new(&self.layout, &self.survey));
        self.indexes = Indexes {
            assignments: vec![Vec::new(); self.layout.nodes.len()],
            queues: vec![QueueState::default(); self.layout.queues.len()],
            allocations: vec![Accounts::default(); self.layout.allocations.len()],
            ..Indexes::default()
        };
        for node in self.layout.node_ids() {
            self.index_capacity(node);
        }
        for (id, node) in self.layout.nodes() {
            let has_partial_gpus = node.machine.models().into_iter().any(gpu_model::is_partial);
            for slice in &node.slices {
                for queue in
                    [Some(slice.queue), self.layout.allocation_of(slice.queue).shared_queue].into_iter().flatten()
                {
                    let queue_state = &mut self.indexes.queues[queue.index()];
                    queue_state.size = queue_state.size + slice.part.size();
                    if has_partial_gpus {
                        queue_state.has_partial_gpus = true;
                    }
                }
                if node.slices.len() > 1 {
                    self.indexes.queues[slice.queue.index()].divided.push(id);
                }
            }
        }
        let statuses = std::mem::take(&mut self.statuses);
        for (node, status) in (0..).zip(&statuses) {
            self.record_marks(NodeId(node), status.marks(), true);
            self.record_health(NodeId(node), status, true);
        }
        self.statuses = statuses;
        let mut jobs = std::mem::take(&mut self.jobs);
        for job in jobs.values_mut() {
            let order = self.order_keys(&job.spec);
            if job.order != order {
                Arc::make_mut(job).order = order;
            }
        }
        for id in &self.ids.clone() {
            self.enter(&jobs[id]);
        }
        self.jobs = jobs;
        self.mark_all_dirty();
    }
}
