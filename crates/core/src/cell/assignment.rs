//! The assignments of workers to nodes, and the room that they leave.

use std::sync::Arc;

use smallvec::SmallVec;

use super::load::NodeView;
use super::{Cell, QueuedJob, ReservedSlices};
use crate::job::{Job, WorkerPlacement};
use crate::resources::{Demand, Devices, Resources};
use crate::room::Room;
use crate::rules::Marks;
use crate::{AllocationId, JobId, NodeId, Priority, QueueId, Span, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AssignmentState {
    Running,
    Stopping,
    /// The room is claimed for a job that has yet to start. It overlaps the room of these jobs, which it waits for.
    Claim(Arc<[JobId]>),
}

/// One worker's share of a node, in use or claimed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub job: JobId,
    pub worker: u32,
    pub queue: QueueId,
    pub allocation: AllocationId,
    pub priority: Priority,
    pub state: AssignmentState,
    pub demand: Demand,
    pub gpus: Devices,
    pub since: Time,
    /// The attempt's stamp, which orders starts and reservations. A claim has the greatest possible stamp.
    pub stamp: u64,
    /// When the job's time limit ends it.
    pub until: Time,
    /// When the job is expected to end, if anything is known of how long it runs.
    pub expected: Time,
}

/// Room on one node that is locked for a framework.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub id: u64,
    pub framework: Arc<str>,
    pub queue: QueueId,
    pub priority: Priority,
    /// The amount on offer, which has only whole GPUs.
    pub size: Resources,
    pub gpus: Devices,
    /// Whether some of the room is in use by jobs that a task would evict.
    pub evicts: bool,
}

impl Assignment {
    pub fn is_claim(&self) -> bool {
        matches!(self.state, AssignmentState::Claim(_))
    }
}

/// Returns the assignments of a job's open attempt and of its claim, each with its node.
pub(super) fn assignments_of(job: &Job, allocation: AllocationId) -> impl Iterator<Item = (NodeId, Assignment)> {
    let QueuedJob { queue, priority, .. } = job.standing();
    let decision = job.attempt().and_then(|attempt| attempt.decision.as_ref());
    let lasts =
        job.spec.expected_work().map_or(Span::FOREVER, |work| decision.map_or(work, |decision| decision.done_in));
    let assign = move |worker, placed: &WorkerPlacement, state, since, starts: Time, stamp| {
        let demand = job.spec.shape.groups[usize::from(placed.group)].demand.clone();
        let gpus = placed.gpus.clone();
        let until = starts + job.time_limit();
        let expected = starts + lasts;
        (
            placed.node,
            Assignment {
                job: job.id,
                worker,
                queue,
                allocation,
                priority,
                state,
                demand,
                gpus,
                since,
                stamp,
                until,
                expected,
            },
        )
    };
    let running = job.attempt().into_iter().flat_map(move |attempt| {
        let state = if attempt.stop.is_some() { AssignmentState::Stopping } else { AssignmentState::Running };
        (0..)
            .zip(&attempt.workers)
            .filter(move |(_, worker)| job.holds_room_for(worker))
            .map(move |(n, w)| assign(n, &w.placement, state.clone(), attempt.started, attempt.started, attempt.stamp))
    });
    let claimed = job.claim.iter().flat_map(move |claim| {
        let state = AssignmentState::Claim(claim.awaited.clone());
        (0..)
            .zip(&claim.placement)
            .map(move |(n, placed)| assign(n, placed, state.clone(), claim.since, claim.due, u64::MAX))
    });
    running.chain(claimed)
}

impl Cell {
    pub(super) fn empty_room(&self, node: NodeId, queue: QueueId) -> Option<Room> {
        let node_view = NodeView::new(self, node, queue, &[]);
        node_view.room(&node_view.sum([]), Marks::new())
    }

    /// Returns one job's assignments on a node.
    pub(super) fn assignments_by(&self, job: JobId, node: NodeId) -> impl Iterator<Item = &Assignment> {
        let all = self.assignments(node);
        all[all.partition_point(|other| other.job < job)..].iter().take_while(move |other| other.job == job)
    }

    /// Returns what a job of `queue` could use on a node once the `gone` assignments had left, keeping off the slices
    /// of the `off_limits` queues. Returns `None` if the queue has no part of the node, or the node takes no work.
    /// `gone` must say the same of all of a job's assignments.
    pub fn room(
        &self,
        node: NodeId,
        queue: QueueId,
        off_limits: &[QueueId],
        gone: impl Fn(&Assignment) -> bool,
    ) -> Option<Room> {
        self.room_beside(self.offers(node).iter(), node, queue, off_limits, gone)
    }

    /// Like [`room`](Self::room), but for one job. Room on offer at a lower priority counts as free, and the offer is
    /// rescinded if the job takes it.
    pub(crate) fn room_for(
        &self,
        job: QueuedJob,
        node: NodeId,
        reserved_slices: &ReservedSlices,
        gone: impl Fn(&Assignment) -> bool,
    ) -> Option<Room> {
        let locks = self.offers(node).iter().filter(|offer| offer.priority >= job.priority);
        self.room_beside(locks, node, job.queue, &reserved_slices.on(node), gone)
    }

    /// Like [`room`](Self::room), but counts these offers in place of the outstanding ones.
    pub(crate) fn room_beside<'a>(
        &self,
        offers: impl Iterator<Item = &'a Offer>,
        node: NodeId,
        queue: QueueId,
        off_limits: &[QueueId],
        gone: impl Fn(&Assignment) -> bool,
    ) -> Option<Room> {
        let status = self.status(node);
        if !status.takes_work() || off_limits.contains(&queue) {
            return None;
        }
        let node_view = NodeView::new(self, node, queue, off_limits);
        let mut load = node_view.load(&gone);
        node_view.add_other_use(&mut load, offers);
        let mut room = node_view.room(&load, self.marks_on(node, &gone))?;
        room.close(status.quarantined_gpus());
        Some(room)
    }

    /// Whether an assignment has any of the GPUs that a queue's jobs may use on a node.
    pub fn is_on_gpus_of(&self, queue: QueueId, node: NodeId, assignment: &Assignment) -> bool {
        let ours = self.queue(queue).capacity.room(node).map_or(&[][..], |room| &room.gpus);
        assignment.gpus.iter().any(|&device| ours.get(usize::from(device)).is_some_and(|&share| share > 0))
    }

    /// Whether work of `priority` in `queue` may evict work of `victim` priority in `from`.
    pub fn may_evict(&self, (queue, priority): (QueueId, Priority), (from, victim): (QueueId, Priority)) -> bool {
        let same_allocation = || self.layout[queue].allocation == self.layout[from].allocation;
        priority > victim && (queue == from || victim.is_shared() && same_allocation())
    }

    /// Whether an assignment need not keep a job waiting for long: it is stopping, or the job may evict it.
    pub fn yields_to(&self, assignment: &Assignment, job: QueuedJob) -> bool {
        assignment.state == AssignmentState::Stopping
            || self.may_evict((job.queue, job.priority), (assignment.queue, assignment.priority))
    }

    /// Checks a placement against the room that each of its nodes would have. The error is a node that lacks it.
    pub fn check_fit<'a>(
        &self,
        job: QueuedJob,
        workers: impl IntoIterator<Item = &'a WorkerPlacement>,
        reserved_slices: &ReservedSlices,
        gone: impl Fn(&Assignment) -> bool,
    ) -> Result<(), NodeId> {
        let shape = &job.spec.shape;
        let mut workers: SmallVec<[&WorkerPlacement; 4]> = workers.into_iter().collect();
        workers.sort_by_key(|placed| placed.node);
        for together in workers.chunk_by(|a, b| a.node == b.node) {
            let node = together[0].node;
            let room =
                self.room_for(job, node, reserved_slices, |assignment| assignment.job == job.id || gone(assignment));
            let mut room = room.ok_or(node)?;
            let takes = |placed: &&WorkerPlacement| {
                let demand = &shape.groups[usize::from(placed.group)].demand;
                self.layout[node].machine.suits(shape, demand) && room.take(demand, &placed.gpus)
            };
            if !together.iter().all(takes) {
                return Err(node);
            }
        }
        Ok(())
    }
}
