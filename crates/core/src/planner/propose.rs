//! Finding one job a place: on free room if there is any, and else by eviction.

use super::placing::{Found, PlacementSearch};
use super::{Horizon, Planner};
use crate::cell::{Action, Avoidance, Cell, Eviction, Hardware, QueuedJob, ReservedSlices, Transaction};
use crate::index::WorkerFilter;
use crate::resources::Demand;
use crate::{NodeId, QueueId, Time};

impl Planner {
    /// Returns what would start a waiting job, keeping off the nodes to `avoid`. It does not consider whose turn it is.
    pub fn propose(&mut self, cell: &Cell, job: QueuedJob, avoid: &[NodeId], now: Time) -> Option<Transaction> {
        self.follow(cell, now);
        let shape = &job.spec.shape;
        let suitable =
            |node: NodeId, demand: &Demand| !avoid.contains(&node) && cell.layout().selected_by(shape)(node, demand);
        // Most waiting jobs fit nowhere, and that is known before looking at any reservation.
        let mut fits_at = |horizon| self.views.has_room(cell, job, horizon);
        let may_start = job.claim.is_some() && !cell.victims_hold_claim(&job) || fits_at(Horizon::Now);
        let furthest = Horizon::furthest(cell, job.queue, job.priority);
        let may_claim = job.claim.is_none() && furthest != Horizon::Now;
        if !(may_start || may_claim && fits_at(furthest)) {
            return None;
        }
        let reserved_slices = cell.reserved_against(job, now, now, &mut self.shadow_times);
        let avoidance = cell.avoidance(job);
        let (action, choices) = match may_start
            .then(|| self.start_avoiding(cell, job, &reserved_slices, &avoidance, &suitable, now))
            .flatten()
        {
            Some(Found::Now(placement, choices)) => (Action::Start(placement), choices),
            Some(Found::Later(delay_wait)) => (Action::DelayWait(delay_wait), Vec::new()),
            None if may_claim => {
                let eviction = self.claim_avoiding(cell, job, reserved_slices, &avoidance.strictly, &suitable, now)?;
                (Action::Claim(eviction), Vec::new())
            }
            None => return None,
        };
        Some(Transaction { job: job.id, borrows: job.is_guest(), action, choices })
    }

    /// The cheapest way to make room for a job on one node.
    pub(crate) fn evict_on(&mut self, cell: &Cell, job: QueuedJob, node: NodeId, now: Time) -> Option<Eviction> {
        self.follow(cell, now);
        let reserved_slices = cell.reserved_against(job, now, now, &mut self.shadow_times);
        let suits = cell.layout().selected_by(&job.spec.shape);
        self.evict(cell, job, reserved_slices, &|other, demand| other == node && suits(node, demand), now)
    }

    /// Places a job on free room, as far from hardware that is in doubt as it can be.
    fn start_avoiding(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        reserved_slices: &ReservedSlices,
        Avoidance { preferably, strictly }: &Avoidance,
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Found> {
        let on_probation =
            Some(cell.nodes_on_probation()).filter(|nodes| !nodes.is_empty() && job.spec.shape.is_large());
        if !preferably.is_empty() || on_probation.is_some() {
            let is_beyond_doubt = |node: NodeId, demand: &Demand| {
                preferably.iter().all(|hardware| hardware.node != node)
                    && on_probation.is_none_or(|nodes| !nodes.contains(&node))
                    && suitable(node, demand)
            };
            if let Some(found) = self.start(cell, job, (reserved_slices, &[]), &is_beyond_doubt, now) {
                return Some(found);
            }
        }
        let first =
            (preferably != strictly).then(|| self.start(cell, job, (reserved_slices, preferably), suitable, now));
        first.flatten().or_else(|| self.start(cell, job, (reserved_slices, strictly), suitable, now))
    }

    /// Finds an eviction that keeps a job off some hardware. The search for victims knows only how to keep off nodes.
    fn claim_avoiding(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        reserved_slices: ReservedSlices,
        avoided: &[Hardware],
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Eviction> {
        if avoided.is_empty() {
            return self.claim(cell, job, reserved_slices, suitable, now);
        }
        let keeps_off = |eviction: &Eviction| {
            !eviction.placement.iter().any(|placed| avoided.iter().any(|hardware| hardware.is_under(placed)))
        };
        let is_elsewhere =
            |node, demand: &Demand| avoided.iter().all(|hardware| hardware.node != node) && suitable(node, demand);
        let anywhere = self.claim(cell, job, reserved_slices.clone(), suitable, now).filter(keeps_off);
        anywhere.or_else(|| self.claim(cell, job, reserved_slices, &is_elsewhere, now))
    }

    /// Places a job on free room. A guest keeps to other queues' capacity, unless it fits only by adding what is idle
    /// in its home queue and no other job waits there, which would evict it at once.
    fn start(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        barred: (&ReservedSlices, &[Hardware]),
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Found> {
        let home = job.is_guest().then_some(job.spec.queue);
        self.place(cell, job, barred, home, suitable, now).or_else(|| {
            let is_alone = |&home: &QueueId| cell.queue(home).line.length() == 1;
            let mixed = home.filter(is_alone).and_then(|_| self.place(cell, job, barred, None, suitable, now));
            mixed.filter(
                |found| matches!(found, Found::Now(placement, _) if !cell.is_at_home(job, placement, |_| false)),
            )
        })
    }

    /// Finds an eviction for a job. A guest may not claim room that lies wholly in its home queue.
    fn claim(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        reserved_slices: ReservedSlices,
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Eviction> {
        let is_elsewhere = |node: NodeId| !job.is_guest() || !is_all_of(cell, job.spec.queue, node);
        let eviction =
            self.evict(cell, job, reserved_slices, &|node, demand| suitable(node, demand) && is_elsewhere(node), now)?;
        (!cell.is_at_home(job, &eviction.placement, |assignment| eviction.leaving.contains(&assignment.job)))
            .then_some(eviction)
    }

    /// Tries the whole gang on the room index itself, and then marks the nodes that it changed as stale.
    fn place(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        (reserved_slices, avoided): (&ReservedSlices, &[Hardware]),
        keep_off: Option<QueueId>,
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Found> {
        let layout = cell.layout();
        let queue = job.queue;
        let (rooms, placer) = self.views.free_rooms(cell, queue);

        // This job sees more room where it has a claim, and less where only some of a node's slices are reserved.
        let is_sliced = |node: NodeId| job.priority.is_shared() && layout[node].slices.len() > 1;
        let partly_reserved = reserved_slices.iter().map(|(node, ..)| node).filter(|&node| is_sliced(node));
        let partly_kept_off = keep_off.iter().flat_map(|&other| cell.queue(other).divided.iter().copied());
        let claimed = job.claim.iter().flat_map(|claim| &claim.placement).map(|placed| placed.node);
        let mut altered: Vec<NodeId> = partly_reserved.chain(partly_kept_off).chain(claimed).collect();
        altered.extend(avoided.iter().map(|hardware| hardware.node));
        for &node in &altered {
            let mut off_limits = reserved_slices.on(node);
            off_limits.extend(keep_off);
            let room = cell.room(node, queue, &off_limits, |assignment| assignment.job == job.id);
            rooms.set(node, &layout[node].machine.model, room.and_then(|room| room.without(node, avoided)));
        }
        let allowed = |node: NodeId, demand: &Demand| {
            suitable(node, demand)
                && (!reserved_slices.has_any_on(node) || is_sliced(node))
                && !keep_off.is_some_and(|other| is_all_of(cell, other, node))
        };

        let found = PlacementSearch { cell, job, now, rooms, allowed: &allowed, altered: &mut altered }.run(placer);
        for node in altered {
            self.views.mark(queue, node);
        }
        found
    }
}

/// Whether the whole of a node belongs to one queue.
fn is_all_of(cell: &Cell, queue: QueueId, node: NodeId) -> bool {
    cell.layout()[node].slices.iter().all(|slice| slice.queue == queue)
}
