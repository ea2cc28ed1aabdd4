//! The assignments of workers to nodes, and the room that they leave.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Cell, QueuedJob, ReservedSlices};
use crate::job::{Job, WorkerPlacement};
use crate::layout::QueueKind;
use crate::machine::Machine;
use crate::resources::{Demand, Devices, Resources};
use crate::room::Room;
use crate::rules::Marks;
use crate::units::WHOLE;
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

/// Use of a node, as one row of numbers: CPU and memory within each of three bounds, each GPU, then each counter.
#[derive(Clone)]
struct Load(SmallVec<[u64; 16]>);

/// A worker must fit within the node, its allocation's part of the node, and its queue's part.
const BOUNDS: usize = 3;
const GPUS_AT: usize = 2 * BOUNDS;

impl Load {
    fn zero(machine: &Machine) -> Load {
        Load(smallvec![0; GPUS_AT + usize::from(machine.gpus) + machine.counters.len()])
    }

    /// Adds one worker's use. `bounds` is how many of the three bounds it counts against, from the outside in.
    fn add(&mut self, machine: &Machine, demand: &Demand, gpus: &[u16], bounds: usize) {
        for bound in 0..bounds {
            self.0[2 * bound] += demand.size.cpu;
            self.0[2 * bound + 1] += demand.size.memory;
        }
        for &device in gpus.iter().filter(|&&device| device < machine.gpus) {
            self.0[GPUS_AT + usize::from(device)] += u64::from(demand.share());
        }
        for (used, name) in self.0[GPUS_AT + usize::from(machine.gpus)..].iter_mut().zip(machine.counters.keys()) {
            *used += demand.counters.get(name).copied().unwrap_or(0);
        }
    }

    fn merge(mut self, other: &Load, f: impl Fn(u64, u64) -> u64) -> Load {
        for (own, &other) in self.0.iter_mut().zip(&other.0) {
            *own = f(*own, other);
        }
        self
    }
}

/// One node as one queue sees it.
struct NodeView<'a> {
    cell: &'a Cell,
    node: NodeId,
    machine: &'a Machine,
    queue: QueueId,
    allocation: AllocationId,
    is_shared: bool,
    off_limits: &'a [QueueId],
}

impl NodeView<'_> {
    /// Returns how many of this view's bounds, from the outside in, a use by `queue` counts against.
    fn bounds(&self, queue: QueueId, allocation: AllocationId) -> usize {
        if allocation != self.allocation {
            1
        } else if (self.is_shared || queue == self.queue) && !self.off_limits.contains(&queue) {
            3
        } else {
            2
        }
    }

    fn load<'a>(&self, assignments: impl Iterator<Item = &'a Assignment>) -> Load {
        let mut load = Load::zero(self.machine);
        for assignment in assignments {
            load.add(
                self.machine,
                &assignment.demand,
                &assignment.gpus,
                self.bounds(assignment.queue, assignment.allocation),
            );
        }
        load
    }

    /// A claim overlaps the jobs that it waits for, so the two must not be counted twice. Yet what each claim needs
    /// beyond those jobs must be free now, and all claims together must fit once those jobs are gone.
    fn load_with_claims(&self, assignments: &[&Assignment]) -> Load {
        let (claims, present): (Vec<&Assignment>, Vec<&Assignment>) =
            assignments.iter().partition(|assignment| assignment.is_claim());
        let awaits = |claim: &Assignment, assignment: &Assignment| match &claim.state {
            AssignmentState::Claim(awaited) => {
                assignment.state == AssignmentState::Stopping && awaited.contains(&assignment.job)
            }
            _ => false,
        };
        let mut meanwhile = self.load(present.iter().copied());
        for claim in claims.chunk_by(|a, b| a.job == b.job) {
            let awaited = self.load(present.iter().copied().filter(|assignment| awaits(claim[0], assignment)));
            let beyond = self.load(claim.iter().copied()).merge(&awaited, u64::saturating_sub);
            meanwhile = meanwhile.merge(&beyond, u64::saturating_add);
        }
        let staying = present.iter().filter(|assignment| !claims.iter().any(|claim| awaits(claim, assignment)));
        meanwhile.merge(&self.load(staying.chain(&claims).copied()), u64::max)
    }

    fn room(&self, load: &Load, marks: Marks) -> Option<Room> {
        let layout = self.cell.layout();
        let mut limits = [self.machine.size(), Resources::default(), Resources::default()];
        let mut gpus = smallvec![0; usize::from(self.machine.gpus)];
        let mut has_slice = false;
        for slice in &layout[self.node].slices {
            let bounds = self.bounds(slice.queue, layout[slice.queue].allocation);
            for limit in &mut limits[1..bounds] {
                *limit = *limit + slice.part.size();
            }
            if bounds == BOUNDS {
                has_slice = true;
                for device in slice.part.gpus.iter().map(|&device| usize::from(device)) {
                    gpus[device] = WHOLE.saturating_sub(load.0[GPUS_AT + device]) as u16;
                }
            }
        }
        let free =
            |bound: usize| limits[bound] - Resources { gpu: 0, cpu: load.0[2 * bound], memory: load.0[2 * bound + 1] };
        let [node, part, own] = [0, 1, 2].map(free);
        let counters = self.machine.counters.iter().zip(&load.0[GPUS_AT + gpus.len()..]);
        has_slice.then(|| Room {
            cpu: node.cpu.min(part.cpu).min(own.cpu),
            memory: node.memory.min(part.memory).min(own.memory),
            counters: counters.map(|((name, has), used)| (name.clone(), has.saturating_sub(*used))).collect(),
            gpus,
            marks,
        })
    }
}

impl Cell {
    fn node_view<'a>(&'a self, node: NodeId, queue: QueueId, off_limits: &'a [QueueId]) -> NodeView<'a> {
        let row = &self.layout[queue];
        let is_shared = row.kind == QueueKind::Shared && !row.retired;
        let machine = &self.layout[node].machine;
        NodeView { cell: self, node, machine, queue, allocation: row.allocation, is_shared, off_limits }
    }

    pub(super) fn empty_room(&self, node: NodeId, queue: QueueId) -> Option<Room> {
        let node_view = self.node_view(node, queue, &[]);
        node_view.room(&Load::zero(node_view.machine), Marks::new())
    }

    /// Returns what a job of `queue` could use on a node once the `gone` assignments had left, keeping off the slices
    /// of the `off_limits` queues. Returns `None` if the queue has no part of the node, or the node takes no work.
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
        let node_view = self.node_view(node, queue, off_limits);
        let assignments = self.assignments(node).iter().filter(|assignment| !gone(assignment));
        let mut load = if self.assignments(node).iter().any(Assignment::is_claim) {
            node_view.load_with_claims(&assignments.collect::<Vec<_>>())
        } else {
            node_view.load(assignments)
        };
        for lost in &status.lost_workers {
            load.add(node_view.machine, &lost.demand, &lost.gpus, 1);
        }
        // An offer locks only its own slices. An owner ignores an offer in `shared`, and other queues are not affected.
        for offer in offers.filter(|offer| node_view.bounds(offer.queue, self.layout[offer.queue].allocation) == BOUNDS)
        {
            load.add(node_view.machine, &Demand { size: offer.size, ..Demand::default() }, &offer.gpus, BOUNDS);
        }
        for process in status.blocking_processes().iter().filter(|process| process.gpu < node_view.machine.gpus) {
            load.0[GPUS_AT + usize::from(process.gpu)] += WHOLE;
        }
        if let Some(outside) = &status.outside {
            let demand = Demand { size: outside.size, counters: outside.counters.clone(), rules: None };
            load.add(node_view.machine, &demand, &outside.gpus, 1);
        }
        node_view.room(&load, self.marks_on(node, &gone))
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
