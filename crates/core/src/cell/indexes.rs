//! Keeping the derived books: each job is withdrawn from them before it changes, and entered again after.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::accounts::Accounts;
use super::assignment::assignments_of;
use super::line::Line;
use super::{AssignmentState, Cell, Dirty, Feasibility, Indexes, QueuedJob};
use crate::delay::Traffic;
use crate::index::RoomIndex;
use crate::job::{Job, QueueKey};
use crate::layout::Layout;
use crate::network::Network;
use crate::resources::{Resources, Shape};
use crate::{JobId, NodeId, Priority, QueueId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueState {
    pub line: Line,
    pub reservers: BTreeSet<QueueKey>,
    /// The queue's room on each of its nodes, were they all empty and up.
    pub capacity: RoomIndex,
    /// The same for the nodes that take work.
    pub available: RoomIndex,
    /// All of `capacity`.
    pub size: Resources,
    /// The nodes that it has only a part of, beside other queues.
    pub divided: Vec<NodeId>,
    pub accounts: Accounts,
    /// What attempts hold under this queue's rules.
    pub used: Resources,
    /// Running workers that a job of this queue might evict, by priority.
    evictable: [u32; Priority::ALL.len()],
    /// Stopping workers and claims on the queue's nodes.
    in_flux: u32,
}

impl QueueState {
    pub fn has_running(&self, priority: Priority) -> bool {
        self.evictable[priority as usize] > 0
    }

    pub fn is_in_flux(&self) -> bool {
        self.in_flux > 0
    }
}

/// For arrays with a limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ArrayState {
    pub admitted: u32,
    /// Those that wait only for the limit.
    pub parked: BTreeSet<JobId>,
}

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
        let book = self.queue(queue);
        feasibility(&self.layout, &self.network, &book.capacity, &book.available, shape)
    }

    pub(super) fn enter(&mut self, job: &Job) {
        self.record(job, true);
    }

    pub(super) fn withdraw(&mut self, job: &Job) {
        self.record(job, false);
    }

    fn record(&mut self, job: &Job, present: bool) {
        let queue = job.spec.queue;
        if self.is_in_line(job) && !self.awaits_its_scheduler(job) {
            self.record_queued_jobs(job, present);
        }
        self.record_delegated(job, present);
        self.record_accounts(job, present);
        self.record_assignments(job, present);
        let indexes = &mut self.indexes;
        indexes.traffic.record(&self.network, job, present);
        for &node in job.delay_wait.iter().flat_map(|delay_wait| &delay_wait.nodes) {
            include(&mut indexes.lingerers, (node, job.id), present);
        }
        if !job.reserved_nodes().is_empty() {
            include(&mut indexes.queues[queue.index()].reservers, job.queue_key(), present);
        }
        job.alarm().into_iter().for_each(|at| include(&mut indexes.alarms, (at, job.id), present));
        job.expiry().into_iter().for_each(|at| include(&mut indexes.expiries, (at, job.id), present));
        job.waits_for.iter().for_each(|dependency| include(&mut indexes.dependents, (dependency.on, job.id), present));
        job.spec.parent.into_iter().for_each(|parent| include(&mut indexes.children, (parent, job.id), present));
        if job.spec.array_limit.is_some() && !job.held {
            let array = indexes.arrays.entry(job.id.root()).or_default();
            match job.parked {
                true => include(&mut array.parked, job.id, present),
                false => tally(&mut array.admitted, present),
            }
            if *array == ArrayState::default() {
                indexes.arrays.remove(&job.id.root());
            }
        }
    }

    fn record_queued_jobs(&mut self, job: &Job, present: bool) {
        let (spec, layout) = (&job.spec, &self.layout);
        self.indexes.queues[spec.queue.index()].line.enrol(layout, job.in_own_queue(), present);
        for queued in self.queued_jobs(job) {
            let QueueState { line, capacity, available, .. } = &mut self.indexes.queues[queued.queue.index()];
            line.include(layout, queued, present, || {
                feasibility(layout, &self.network, capacity, available, &spec.shape)
            });
        }
        // This reaches `shared` as well.
        self.mark_dirty(Dirty::Line(spec.queue));
    }

    fn record_assignments(&mut self, job: &Job, present: bool) {
        let QueuedJob { queue: own, priority, .. } = job.standing();
        if job.attempt().is_some() {
            let used = &mut self.indexes.queues[own.index()].used;
            *used = if present { *used + job.held() } else { *used - job.held() };
        }
        for (node, hold) in assignments_of(job, self.layout[own].allocation) {
            for queue in self.layout.queues_on(node) {
                let book = &mut self.indexes.queues[queue.index()];
                if hold.state != AssignmentState::Running {
                    tally(&mut book.in_flux, present);
                } else if queue == own || priority.is_shared() {
                    tally(&mut book.evictable[priority as usize], present);
                }
            }
            self.record_marks(node, hold.demand.marks().iter(), present);
            // Kept sorted, so that a restored cell decides just as the original would have.
            let holds = &mut self.indexes.holds[node.index()];
            match holds.binary_search_by_key(&(hold.job, hold.worker), |other| (other.job, other.worker)) {
                Ok(at) => drop(holds.remove(at)),
                Err(at) => holds.insert(at, hold),
            }
            self.mark_dirty(Dirty::Node(node));
        }
    }

    fn index_capacity(&mut self, node: NodeId) {
        let model = &self.layout[node].machine.model;
        for queue in self.layout.queues_on(node) {
            let room = self.empty_room(node, queue);
            let book = &mut self.indexes.queues[queue.index()];
            book.available.set(node, model, room.clone().filter(|_| self.statuses[node.index()].takes_work()));
            book.capacity.set(node, model, room);
        }
    }

    /// After a node has come or gone, which can make a whole shape possible or impossible.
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
        self.jobs.values().for_each(|job| self.indexes.traffic.record(&self.network, job, true));
    }

    pub(super) fn rebuild_indexes(&mut self) {
        self.network = Arc::new(Network::new(&self.layout, &self.survey));
        self.indexes = Indexes {
            holds: vec![Vec::new(); self.layout.nodes.len()],
            queues: vec![QueueState::default(); self.layout.queues.len()],
            allocations: vec![Accounts::default(); self.layout.allocations.len()],
            ..Indexes::default()
        };
        self.layout.node_ids().for_each(|node| self.index_capacity(node));
        for (id, node) in self.layout.nodes() {
            for slice in &node.slices {
                for queue in
                    [Some(slice.queue), self.layout.allocation_of(slice.queue).shared_queue].into_iter().flatten()
                {
                    let size = &mut self.indexes.queues[queue.index()].size;
                    *size = *size + slice.part.size();
                }
                self.indexes.queues[slice.queue.index()].divided.extend((node.slices.len() > 1).then_some(id));
            }
        }
        let statuses = std::mem::take(&mut self.statuses);
        (0..).zip(&statuses).for_each(|(node, status)| self.record_marks(NodeId(node), status.marks(), true));
        self.statuses = statuses;
        let mut jobs = std::mem::take(&mut self.jobs);
        for job in jobs.values_mut() {
            let order = self.order_keys(&job.spec);
            if job.order != order {
                Arc::make_mut(job).order = order;
            }
        }
        self.ids.clone().iter().for_each(|id| self.enter(&jobs[id]));
        self.jobs = jobs;
        self.mark_all_dirty();
    }
}
