//! One pass along one queue's line. This is the planner's main loop.

use std::ops::ControlFlow;

use super::advance::Progress;
use super::walk::{Visit, Walk};
use super::{Committer, Horizon, Planner};
use crate::cell::{Action, Cell, QueuePosition, QueuedJob, ShadowTime, Transaction};
use crate::{QueueId, Span, Time};

/// What a pass has found out so far.
struct Pass {
    queue: QueueId,
    backfills: bool,
    walk: Walk,
    /// The queue has no backfill, and a job has been left waiting. Only claimants behind it may still start.
    line_is_blocked: bool,
    /// A job from another queue, which borrows here, has been visited.
    has_visited_guest: bool,
    /// Something has happened that may help a job which was already passed over.
    needs_another: bool,
}

/// The line has changed under the walk, which must begin again from its front.
struct Restart;

impl Pass {
    /// Guests block nobody.
    fn leave_waiting(&mut self, job: QueuedJob) {
        if !self.backfills && !job.is_guest() {
            self.line_is_blocked = true;
        }
    }
}

impl Planner {
    /// Returns whether the line needs another pass.
    pub(super) fn pass(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        // 1. Give up the claims and reservations that can no longer come true.
        self.drop_broken_promises(committer, queue, now);

        // 2. Visit the jobs in order.
        let mut pass = Pass {
            queue,
            backfills: committer.cell().layout().backfills(queue),
            walk: Walk::new(committer.cell(), &mut self.views, queue),
            line_is_blocked: false,
            has_visited_guest: false,
            needs_another: false,
        };
        while let Some(visit) = pass.walk.next(committer.cell(), &mut self.views, pass.line_is_blocked) {
            if self.visit(committer, &mut pass, visit, now).is_break() {
                return true;
            }
        }

        // 3. Once nothing else can move, let a job that is over a limit evict its owner's lower jobs.
        pass.needs_another || self.relieve_limits(committer, queue, now)
    }

    fn visit(
        &mut self,
        committer: &mut impl Committer,
        pass: &mut Pass,
        visit: Visit,
        now: Time,
    ) -> ControlFlow<Restart> {
        let (id, queue) = (visit.job, pass.queue);
        let cell = committer.cell();
        let job = cell.queued(id, queue);

        // a. Pass over a job that is not to be planned here and now.
        let home_queue_goes_first = job.is_guest() && self.dirty_queues.contains(&(false, job.spec.queue));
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
        let reservation_binds_those_ahead =
            !job.reserved_nodes().is_empty() && cell.layout().order(queue).reserves_after().is_some();
        let dirty_before = cell.dirty_count();
        let progress = self.advance(committer, id, queue, pass.line_is_blocked, now);
        if progress == Progress::Blocked && committer.cell()[id].claim.is_none() && !is_guest {
            self.keep_reservation(committer, id, pass.line_is_blocked, now);
        }

        // c. Begin again if the order of the line may have changed.
        let cell = committer.cell();
        let job = cell.queued(id, queue);
        let has_changed_cell = cell.dirty_count() != dirty_before;
        let has_moved_a_job = matches!(progress, Progress::TookOverClaim | Progress::LeftLine);
        let may_have_moved_ranks = has_changed_cell && pass.walk.is_listed();
        let has_left_home_line = has_changed_cell && is_guest;
        if has_moved_a_job || may_have_moved_ranks || has_left_home_line || committer.has_enough() {
            return ControlFlow::Break(Restart);
        }

        // d. Note what this means for the jobs ahead of it, and for those behind.
        if is_guest {
            pass.has_visited_guest = true;
        }
        // After a start, a job that counted only on others' stopping may have a victim, and so a claim to make. A guest's
        // place may no longer lie wholly in its own queue, and so may be borrowed.
        let start_may_help =
            progress == Progress::Started && (cell.queue(queue).is_in_flux() || pass.has_visited_guest);
        let has_freed_reserved_room = reservation_binds_those_ahead && has_changed_cell;
        if progress == Progress::ClaimsChanged || start_may_help || has_freed_reserved_room {
            pass.needs_another = true;
        }
        if job.is_pending() {
            pass.leave_waiting(job);
        }

        // e. A later job of the same shape may backfill where this one could not, if its time limit is shorter.
        let limit_to_beat = if progress == Progress::Blocked && visit.leads { Some(job.limit()) } else { visit.bound };
        if pass.backfills
            && let Some(limit) = limit_to_beat
            && let Some((place, bound)) = self.next_shorter(cell, job, limit, now)
        {
            pass.walk.add_shorter(place, bound);
        }
        ControlFlow::Continue(())
    }

    /// Finds the next job of the same shape whose time limit is below `bound`, and is short enough to backfill.
    fn next_shorter(&mut self, cell: &Cell, job: QueuedJob, bound: Span, now: Time) -> Option<(QueuePosition, Span)> {
        let (queue, shape_group) = (job.queue, job.into());
        if cell.queue(queue).reservers.is_empty() || !cell.queue(queue).line.has_limit_below(&shape_group, bound) {
            return None;
        }
        if !self.views.has_room(cell, job, Horizon::furthest(cell, queue, job.priority)) {
            return None;
        }
        let slacks = cell.reservers(queue).filter_map(|owner| match self.shadow_times.of(cell, owner, now) {
            ShadowTime::At(start) => Some(start - now),
            _ => None,
        });
        let bound = bound.min(slacks.max()? + Span(1));
        Some((cell.heads(queue).of(&shape_group, Some(bound))?, bound))
    }

    /// Has one job that a limit holds back evict its own side's lower jobs. Returns whether any did.
    fn relieve_limits(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        if !committer.cell().layout().tells_owners_apart(queue) {
            return false;
        }
        committer.cell().held_back_by_own_side(queue).into_iter().any(|id| {
            let (cell, job) = (committer.cell(), committer.cell()[id].in_own_queue());
            let is_its_turn = cell.layout().backfills(queue) || cell.blocker(job).is_none();
            let is_ours = self.shard.covers(&job) && job.spec.scheduler.is_none();
            let eviction = (is_ours && is_its_turn).then(|| self.relief(cell, job, now)).flatten();
            eviction.is_some_and(|it| self.commit(committer, Transaction::own(id, Action::Claim(it)), now).is_ok())
        })
    }
}
