//! Who may use reserved room.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Assignment, Cell, QueuedJob};
use crate::job::{Job, ReservedNode, WorkerPlacement};
use crate::{JobId, NodeId, Priority, QueueId, Span, Time};

/// A job that had to wait for its turn to reserve has been passed once already, and a line of such jobs would each add a
/// generation to the waits of all behind them. So its room is lent to any job only for the first of these times since it
/// began to wait, and to brief jobs only for the second.
const LENDS_TO_ANY_FOR: Span = Span::secs(4 * 3600);
const LENDS_TO_BRIEF_FOR: Span = Span::secs(12 * 3600);

/// When a job with a reservation will have its room. Other jobs may backfill on that room if they end by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShadowTime {
    /// Every job in the way has a time limit.
    At(Time),
    /// A job with no time limit that ran before the reservation was made is in the way. Keeping the room empty would
    /// waste it for who knows how long, so later jobs may use it.
    Unknown { only_brief: bool },
    /// Only younger jobs with no time limit are in the way, or the reserver has waited too long. The room drains.
    Draining,
}

/// What decides whether a job may use reserved room.
#[derive(Clone, Copy)]
pub struct Passer {
    pub priority: Priority,
    /// When its time limit would end it.
    pub until: Time,
    pub is_brief: bool,
}

impl Passer {
    fn of(job: QueuedJob, starts: Time) -> Passer {
        Passer { priority: job.priority, until: starts + job.time_limit(), is_brief: job.spec.is_brief }
    }
}

/// A cache of shadow times, valid for as long as the cell stays the same.
#[derive(Clone, Debug, Default)]
pub struct ShadowTimes(FxHashMap<JobId, ShadowTime>);

impl ShadowTimes {
    pub fn of(&mut self, cell: &Cell, owner: QueuedJob, now: Time) -> ShadowTime {
        *self.0.entry(owner.id).or_insert_with(|| cell.shadow_time(owner, now))
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// The reserved slices that one job must keep off, each with the job that reserved it. Sorted by node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReservedSlices(Vec<(NodeId, QueueId, JobId)>);

impl ReservedSlices {
    /// Returns the slices of a job's own queue on the nodes of a placement.
    pub(super) fn home_of(job: &Job, placement: &[WorkerPlacement]) -> ReservedSlices {
        let mut slices: Vec<_> = placement.iter().map(|placed| (placed.node, job.spec.queue, job.id)).collect();
        slices.sort_unstable();
        ReservedSlices(slices)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn entries(&self, node: NodeId) -> impl Iterator<Item = &(NodeId, QueueId, JobId)> {
        self.0[self.0.partition_point(|entry| entry.0 < node)..].iter().take_while(move |entry| entry.0 == node)
    }

    /// Whether any slice of this node is reserved.
    pub fn has_any_on(&self, node: NodeId) -> bool {
        self.entries(node).next().is_some()
    }

    /// Returns the queues whose slices of this node are reserved.
    pub fn on(&self, node: NodeId) -> SmallVec<[QueueId; 2]> {
        self.entries(node).map(|entry| entry.1).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, QueueId, JobId)> {
        self.0.iter().copied()
    }
}

impl Cell {
    /// Whether a reserved node has room for its workers once the `gone` assignments have left and its offers have
    /// ended.
    pub fn reserved_node_has_room(
        &self,
        job: QueuedJob,
        reserved_node: &ReservedNode,
        gone: impl Fn(&Assignment) -> bool,
    ) -> bool {
        let gone = |assignment: &Assignment| self.yields_to(assignment, job) || gone(assignment);
        let room = self.room_beside(std::iter::empty(), reserved_node.node, job.queue, &[], gone);
        room.is_some_and(|room| room.holds(&job.spec.shape, &reserved_node.workers))
    }

    /// Returns when time limits alone make room on a reserved node.
    pub fn reserved_node_clears(&self, job: QueuedJob, reserved_node: &ReservedNode, now: Time) -> Time {
        let mut moments: SmallVec<[Time; 16]> =
            self.assignments(reserved_node.node).iter().map(|assignment| assignment.until.max(now)).collect();
        moments.push(now);
        moments.retain(|moment| *moment != Time::NEVER);
        moments.sort_unstable();
        moments.dedup();
        let first = moments.partition_point(|&moment| {
            !self.reserved_node_has_room(job, reserved_node, |assignment| assignment.until <= moment)
        });
        moments.get(first).copied().unwrap_or(Time::NEVER)
    }

    /// Whether a job with no time limit, which ran before `owner` first reserved, is in the way on these nodes.
    pub fn is_start_unknown(&self, owner: QueuedJob, reserved_nodes: &[ReservedNode]) -> bool {
        let reserved = owner.reservation.as_ref().map_or(u64::MAX, |reservation| reservation.stamp);
        self.is_kept_out_by_endless(owner, reserved_nodes, |assignment| assignment.stamp < reserved)
    }

    /// Whether the jobs that have no time limit and that pass a test are enough to keep `owner` off one of these nodes.
    fn is_kept_out_by_endless(
        &self,
        owner: QueuedJob,
        reserved_nodes: &[ReservedNode],
        counts: impl Fn(&Assignment) -> bool,
    ) -> bool {
        let stays = |assignment: &Assignment| assignment.until == Time::NEVER && counts(assignment);
        reserved_nodes.iter().any(|reserved_node| !self.reserved_node_has_room(owner, reserved_node, |it| !stays(it)))
    }

    fn shadow_time(&self, owner: QueuedJob, now: Time) -> ShadowTime {
        let Some(reservation) = &owner.reservation else { return ShadowTime::Unknown { only_brief: false } };
        if self.is_start_unknown(owner, &reservation.reserved_nodes) {
            let waited = now - owner.pending_since;
            let came_first = |assignment: &Assignment| {
                assignment.stamp < reservation.stamp && assignment.since <= owner.pending_since
            };
            return if waited < LENDS_TO_ANY_FOR
                || self.is_kept_out_by_endless(owner, &reservation.reserved_nodes, came_first)
            {
                ShadowTime::Unknown { only_brief: false }
            } else if waited < LENDS_TO_BRIEF_FOR {
                ShadowTime::Unknown { only_brief: true }
            } else {
                ShadowTime::Draining
            };
        }
        let mut start = now;
        for reserved_node in owner.job.reserved_nodes() {
            start = start.max(self.reserved_node_clears(owner, reserved_node, now));
            if start == Time::NEVER {
                return ShadowTime::Draining;
            }
        }
        ShadowTime::At(start)
    }

    /// Returns the jobs that have reserved a node, whether or not their reservations are in force.
    pub fn reservations_on(&self, node: NodeId) -> impl Iterator<Item = QueuedJob<'_>> {
        self.indexes.reserved.range((node, JobId(0))..=(node, JobId(u64::MAX))).map(|&(_, id)| self[id].in_own_queue())
    }

    /// Whether a job of `owner`'s queue may use its reserved room, although the reservation [binds](Self::binds) it.
    pub fn lends_to(&self, owner: QueuedJob, passer: Passer, now: Time, shadow_times: &mut ShadowTimes) -> bool {
        self.may_evict((owner.queue, owner.priority), (owner.queue, passer.priority))
            || match shadow_times.of(self, owner, now) {
                ShadowTime::At(start) => passer.until <= start,
                ShadowTime::Unknown { only_brief } => !only_brief || passer.is_brief,
                ShadowTime::Draining => false,
            }
    }

    /// Whether a reservation that is in force, anywhere in its allocation, keeps `job` off if it starts at `starts`.
    fn bars(&self, owner: QueuedJob, job: QueuedJob, [now, starts]: [Time; 2], shadow_times: &mut ShadowTimes) -> bool {
        if owner.queue == job.queue {
            self.binds(owner, job) && !self.lends_to(owner, Passer::of(job, starts), now, shadow_times)
        } else {
            // Any job of a base queue may evict a shared one, so only `shared-low` must respect those reservations.
            job.priority == Priority::SharedLow
                && self.layout[owner.queue].allocation == self.layout[job.queue].allocation
        }
    }

    /// Returns the reserved slices that `job` may not use if it starts at `starts`. It may leave out nodes that the job
    /// does not select.
    pub fn reserved_against(
        &self,
        job: QueuedJob,
        now: Time,
        starts: Time,
        shadow_times: &mut ShadowTimes,
    ) -> ReservedSlices {
        let shape = &job.spec.shape;
        let is_selected = |reserved_node: &ReservedNode| {
            !shape.has_node_constraints()
                || shape.groups.iter().any(|group| self.layout.selected_by(shape)(reserved_node.node, &group.demand))
        };
        let others =
            (job.priority == Priority::SharedLow).then(|| self.layout.queues_of(self.layout[job.queue].allocation));
        let others = others.into_iter().flatten().map(|(queue, _)| queue).filter(|&queue| queue != job.queue);
        let mut reserved_slices = Vec::new();
        for owner in others.chain([job.queue]).flat_map(|queue| self.reservers(queue)) {
            if owner.reserved_nodes().iter().any(is_selected) && self.bars(owner, job, [now, starts], shadow_times) {
                reserved_slices.extend(
                    owner.reserved_nodes().iter().map(|reserved_node| (reserved_node.node, owner.queue, owner.id)),
                );
            }
        }
        reserved_slices.sort_unstable();
        ReservedSlices(reserved_slices)
    }

    /// Like [`reserved_against`](Self::reserved_against), but only for the nodes of a placement.
    pub(super) fn reserved_under(
        &self,
        job: QueuedJob,
        placement: &[WorkerPlacement],
        now: Time,
        starts: Time,
    ) -> ReservedSlices {
        let mut shadow_times = ShadowTimes::default();
        let mut reserved_slices = Vec::new();
        for placed in placement {
            for owner in self.reservations_on(placed.node) {
                if self.is_reserving(&owner) && self.bars(owner, job, [now, starts], &mut shadow_times) {
                    reserved_slices.push((placed.node, owner.queue, owner.id));
                }
            }
        }
        reserved_slices.sort_unstable();
        reserved_slices.dedup();
        ReservedSlices(reserved_slices)
    }
}
