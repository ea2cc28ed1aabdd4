//! One pass along one queue's line. This is the planner's main loop.
//!
//! - A queue's *line* is its waiting jobs, in order. Jobs of one priority that ask for the same workers form a *shape
//!   group*, and a pass tries only the first of each group unless a later one might backfill.
//! - A *claim* holds room for a job while the jobs that it has evicted stop. Such a job is a *claimant*.
//! - A *reservation* keeps nodes for a job that cannot start yet, its *reserver*. Other jobs may *backfill* there if
//!   they end by the *shadow time*, when the reserver is due to have its room.
//! - A *guest* is a job that also waits in the `shared` queue, to borrow idle room. Its own queue is its *home*.
//! - A *limit* caps what a workspace or user may hold.
//! - A *rank* is the standing of a job's owner under an order such as fair share. It moves as jobs start and end.

use std::ops::ControlFlow;

use super::advance::Progress;
use super::walk::{Visit, Walk};
use super::{Committer, Horizon, Planner};
use crate::cell::{Action, Cell, QueuePosition, QueuedJob, ShadowTime, Transaction};
use crate::{JobId, QueueId, Span, Time};

/// What a pass has found out so far.
struct Pass {
    queue: QueueId,
    /// Whether jobs may start ahead of one that cannot.
    backfills: bool,
    walk: Walk,
    /// Whether the queue has no backfill and a job has been left waiting. Only claimants behind it may still start.
    line_is_blocked: bool,
    /// Whether the pass has visited a guest.
    has_visited_guest: bool,
    /// Whether something has happened that may help a job which was already passed over.
    needs_another_pass: bool,
}

/// The line has changed under the walk, which must begin again from its front.
struct Restart;

impl Pass {
    /// Notes that a job stays in line. Without backfill it blocks those behind it, unless it is a guest.
    fn leave_waiting(&mut self, job: QueuedJob) {
        if !self.backfills && !job.is_guest() {
            self.line_is_blocked = true;
        }
    }
}

/// Whether a small job keeps off hardware that is in doubt. A reservation would keep others off that too.
/// A large job needs one, or it would lose the rest of its room meanwhile.
fn waits_for_other_hardware(cell: &Cell, id: JobId) -> bool {
    let job = cell[id].in_own_queue();
    !job.spec.shape.is_large() && !cell.avoidance(job).strictly.is_empty()
}

fn is_on_a_gangs_node(cell: &Cell, job: QueuedJob) -> bool {
    let mut owners = job.live_workers().flat_map(|(_, worker)| cell.reservations_on(worker.placement.node));
    owners.any(|owner| owner.spec.shape.workers() > 1)
}

impl Planner {
    /// Tries to start each job in a queue's line. Returns whether the line needs another pass.
    pub(super) fn pass(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        // 1. Give up the claims and reservations that can no longer come true.
        self.drop_broken_claims_and_reservations(committer, queue, now);

        // 2. Visit the jobs in order.
        let mut pass = Pass {
            queue,
            backfills: committer.cell().layout().backfills(queue),
            walk: Walk::new(committer.cell(), self, queue),
            line_is_blocked: false,
            has_visited_guest: false,
            needs_another_pass: false,
        };
        while let Some(visit) = pass.walk.next(committer.cell(), self, pass.line_is_blocked, now) {
            if self.visit(committer, &mut pass, visit, now).is_break() {
                return true;
            }
        }

        // 3. Once nothing else can move, let a job that is over a limit evict its owner's lower-priority jobs.
        pass.needs_another_pass || self.relieve_limits(committer, queue, now)
    }

    /// Does what can be done for one job, and decides how the pass goes on.
    fn visit(
        &mut self,
        committer: &mut impl Committer,
        pass: &mut Pass,
        visit: Visit,
        now: Time,
    ) -> ControlFlow<Restart> {
        let id = visit.job;
        let queue = pass.queue;
        let cell = committer.cell();
        let job = cell.queued(id, queue);

        // a. Pass over a job that is not to be planned here and now.
        let home_queue_goes_first = job.is_guest() && self.is_due_a_pass(job.spec.queue);
        if home_queue_goes_first {
            return ControlFlow::Break(Restart);
        }
        let claims_elsewhere = job.claim.is_some() && job.standing().queue != queue;
        if claims_elsewhere || cell.limit_reached(job).is_some() {
            return ControlFlow::Continue(());
        }
        if !self.shard.covers(&job) {
            pass.leave_waiting(job);
            return ControlFlow::Continue(());
        }

        // b. Start it or have it claim room, and failing that have it reserve.
        let is_guest = job.is_guest();
        // Under an order that lets later jobs go first, a reservation also holds against the jobs ahead.
        let reservation_binds_those_ahead =
            !job.reserved_nodes().is_empty() && cell.layout().order(queue).reserves_after().is_some();
        let dirty_before = cell.dirty_count();
        let progress = self.advance(committer, id, queue, pass.line_is_blocked, now);
        if progress == Progress::Blocked
            && committer.cell()[id].claim.is_none()
            && !is_guest
            && !waits_for_other_hardware(committer.cell(), id)
        {
            self.keep_reservation(committer, id, pass.line_is_blocked, now);
            let cell = committer.cell();
            let job = cell[id].in_own_queue();
            if pass.backfills && cell.dirty_count() == dirty_before && !job.reserved_nodes().is_empty() {
                let rooms = self.views.rooms(cell, queue, Horizon::furthest(cell, queue, job.priority));
                self.resting.rest(cell, job, rooms);
            }
        }

        // c. Begin again if the order of the line may have changed, or a job ahead may have room.
        let cell = committer.cell();
        let job = cell.queued(id, queue);
        let has_changed_cell = cell.dirty_count() != dirty_before;
        let has_moved_a_job = matches!(progress, Progress::TookOverClaim | Progress::LeftLine);
        let may_have_moved_ranks = has_changed_cell && pass.walk.is_snapshot();
        let has_left_home_line = has_changed_cell && is_guest;
        let has_freed_reserved_room = has_changed_cell && reservation_binds_those_ahead;
        if has_moved_a_job
            || may_have_moved_ranks
            || has_left_home_line
            || has_freed_reserved_room
            || committer.has_enough()
        {
            return ControlFlow::Break(Restart);
        }

        // d. Note what this means for the jobs ahead of it, and for those behind.
        if is_guest {
            pass.has_visited_guest = true;
        }
        // After a start, a job that counted only on others' stopping may have a victim, and so a claim to make. Also, a
        // guest's placement may no longer lie wholly in its home queue, and so may now count as borrowing. And a
        // gang may now do better to exchange a node that it has reserved.
        let start_may_help = progress == Progress::Started
            && (cell.queue(queue).is_in_flux() || pass.has_visited_guest || is_on_a_gangs_node(cell, job));
        if progress == Progress::ClaimsChanged || start_may_help {
            pass.needs_another_pass = true;
        }
        if job.is_pending() {
            pass.leave_waiting(job);
        }

        // e. A later job of the same shape may backfill where this one could not, if its time limit is shorter.
        let time_limit_to_beat =
            if progress == Progress::Blocked && visit.is_group_head { Some(job.time_limit()) } else { visit.bound };
        if pass.backfills
            && let Some(limit) = time_limit_to_beat
            && let Some((position, bound)) = self.next_shorter(cell, job, limit, now)
        {
            pass.walk.add_shorter(position, bound);
        }
        ControlFlow::Continue(())
    }

    /// Whether a queue other than `shared` has changed since its last pass.
    fn is_due_a_pass(&self, queue: QueueId) -> bool {
        self.dirty_queues.contains(&(false, queue))
    }

    /// Finds the next job of the same shape whose time limit is below `bound`, and is short enough to backfill.
    /// Returns its position and the bound that it met.
    fn next_shorter(&mut self, cell: &Cell, job: QueuedJob, bound: Span, now: Time) -> Option<(QueuePosition, Span)> {
        let queue = job.queue;
        let shape_group = cell.shape_group_of(job);
        if cell.queue(queue).reservers.is_empty() || !cell.queue(queue).line.has_limit_below(&shape_group, bound) {
            return None;
        }
        if !self.views.has_room(cell, job, Horizon::furthest(cell, queue, job.priority)) {
            return None;
        }
        // A reserver's slack is the time left until its shadow time. A job must end within some slack to backfill.
        let slacks = cell.reservers(queue).filter_map(|owner| match self.shadow_times.of(cell, owner, now) {
            ShadowTime::At(start) => Some(start - now),
            _ => None,
        });
        let bound = bound.min(slacks.max()? + Span(1));
        Some((cell.heads(queue).of(&shape_group, Some(bound))?, bound))
    }

    /// Has one job that a limit holds back evict its owner's lower-priority jobs. Returns whether any did.
    fn relieve_limits(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        if !committer.cell().layout().has_limits(queue) {
            return false;
        }
        let could_evict = |id| committer.cell().could_evict_to_meet_limit(committer.cell().queued(id, queue));
        if self.backlogs.get(&queue).is_some_and(|backlog| !backlog.samples().any(could_evict)) {
            return false;
        }
        for id in committer.cell().held_back_by_own_jobs(queue) {
            let cell = committer.cell();
            let job = cell[id].in_own_queue();
            let is_its_turn = cell.layout().backfills(queue) || cell.blocker(job).is_none();
            let is_ours = self.shard.covers(&job) && job.spec.scheduler.is_none();
            if is_ours
                && is_its_turn
                && let Some(eviction) = self.relief(cell, job, now)
                && self.commit(committer, Transaction::own(id, Action::Claim(eviction)), now).is_ok()
            {
                return true;
            }
        }
        false
    }
}
