//! Who may use reserved room.

use smallvec::SmallVec;

use super::{Assignment, Cell, QueuedJob};
use crate::job::{Job, ReservedNode, WorkerPlacement};
use crate::{JobId, NodeId, Priority, QueueId, Time};

/// When a job with a reservation will have its room. Other jobs may backfill on that room if they end by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShadowTime {
    /// Every job in the way has a time limit.
    At(Time),
    /// A job with no time limit that ran before the reservation was made is in the way. Keeping the room empty would
    /// waste it for who knows how long, so later jobs may use it.
    Unknown,
    /// Only younger jobs with no time limit are in the way. The room drains.
    Draining,
}

/// A cache of shadow times, valid for as long as the cell stays the same.
#[derive(Clone, Debug, Default)]
pub struct ShadowTimes(Vec<(JobId, ShadowTime)>);

impl ShadowTimes {
    pub fn of(&mut self, cell: &Cell, owner: QueuedJob, now: Time) -> ShadowTime {
        if let Some(&(_, known)) = self.0.iter().find(|(job, _)| *job == owner.id) {
            return known;
        }
        let shadow_time = cell.shadow_time(owner, now);
        self.0.push((owner.id, shadow_time));
        shadow_time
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
        let is_old_and_endless =
            |assignment: &Assignment| assignment.until == Time::NEVER && assignment.stamp < reserved;
        reserved_nodes.iter().any(|reserved_node| {
            !self.reserved_node_has_room(owner, reserved_node, |assignment| !is_old_and_endless(assignment))
        })
    }

    fn shadow_time(&self, owner: QueuedJob, now: Time) -> ShadowTime {
        if owner.reservation.is_none() || self.is_start_unknown(owner, owner.job.reserved_nodes()) {
            return ShadowTime::Unknown;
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

    /// Returns the reserved slices that `job` may not use if it starts at `starts`.
    pub fn reserved_against(
        &self,
        job: QueuedJob,
        now: Time,
        starts: Time,
        shadow_times: &mut ShadowTimes,
    ) -> ReservedSlices {
        let queue = job.queue;
        let mut reserved_slices = Vec::new();
        let mut bar = |owner: QueuedJob| {
            reserved_slices
                .extend(owner.reserved_nodes().iter().map(|reserved_node| (reserved_node.node, owner.queue, owner.id)));
        };
        for owner in self.reservers(queue).filter(|&owner| self.binds(owner, job)) {
            let permitted = self.may_evict((queue, owner.priority), (queue, job.priority))
                || match shadow_times.of(self, owner, now) {
                    ShadowTime::At(start) => starts + job.time_limit() <= start,
                    ShadowTime::Unknown => true,
                    ShadowTime::Draining => false,
                };
            if !permitted {
                bar(owner);
            }
        }
        // Any job of a base queue may evict a shared one, so only `shared-low` must respect those queues' reservations.
        if job.priority == Priority::SharedLow {
            let others = self.layout.queues_of(self.layout[queue].allocation).filter(|&(other, _)| other != queue);
            for owner in others.flat_map(|(other, _)| self.reservers(other)) {
                bar(owner);
            }
        }
        reserved_slices.sort_unstable();
        ReservedSlices(reserved_slices)
    }
}
