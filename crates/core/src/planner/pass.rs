//! One walk along one queue's line.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};

use super::{Committer, Horizon, Planner};
use crate::cell::{Action, Barred, Cell, Conflict, Feasibility, Outlook, Transaction};
use crate::job::{Job, Turn};
use crate::{JobId, NodeId, QueueId, Span, Time};

/// How often a job is planned again, away from the nodes that refused it, before it waits for the next event.
const RETRIES: usize = 8;

#[derive(PartialEq)]
enum Step {
    Started,
    Blocked,
    /// A claim was made or given up, which can help any job, even one already passed over.
    Upheaval,
}

impl Planner {
    /// Returns whether the line must be walked again.
    pub(super) fn pass(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        self.drop_broken_promises(committer, queue, now);
        let backfills = committer.cell().layout().backfills(queue);
        // Jobs behind a blocked one of the same shape that a shorter time limit may let in, each with the limit to beat.
        let mut shorter: BTreeMap<Turn, Span> = BTreeMap::new();
        let mut behind: Bound<Turn> = Unbounded;
        let (mut line_is_blocked, mut again) = (false, false);
        loop {
            let book = committer.cell().queue(queue);
            let open = if line_is_blocked { book.line.claimants() } else { book.line.front() };
            let next = [open, &book.reservers].map(|turns| turns.range((behind, Unbounded)).next());
            let Some(&turn) = next.into_iter().chain([shorter.keys().next()]).flatten().min() else { return again };
            behind = Excluded(turn);
            let bound = shorter.remove(&turn);
            let was_first_of_its_kind = book.line.front().contains(&turn);

            let step = self.advance(committer, turn.1, line_is_blocked, now);
            // A job that counted only on others' stopping may now have a victim, and so a claim to make.
            again |= step == Step::Upheaval || step == Step::Started && committer.cell().queue(queue).is_in_flux();
            let still_waits = committer.cell()[turn.1].is_pending();
            if step == Step::Blocked && committer.cell()[turn.1].claim.is_none() {
                self.keep_reservation(committer, turn.1, line_is_blocked, now);
            }
            line_is_blocked |= still_waits && !backfills;

            let bound = match step {
                Step::Blocked if was_first_of_its_kind || bound.is_some() => Some(committer.cell()[turn.1].limit()),
                _ => bound,
            };
            if let Some(bound) = bound.filter(|_| backfills) {
                shorter.extend(self.next_shorter(committer.cell(), turn, bound, now));
            }
        }
    }

    fn commit(
        &mut self,
        committer: &mut impl Committer,
        job: JobId,
        action: Action,
        now: Time,
    ) -> Result<(), Conflict> {
        let result = committer.commit(now, Transaction { job, action });
        self.conflicts += u64::from(result.is_err());
        self.follow(committer.cell(), now);
        result
    }

    /// Gives up the claims and reservations that can no longer come true.
    fn drop_broken_promises(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) {
        let book = committer.cell().queue(queue);
        let promised: Vec<Turn> = book.line.claimants().union(&book.reservers).copied().collect();
        // The last in line gives way first, where two claims no longer fit together.
        for Turn(_, id) in promised.into_iter().rev() {
            let cell = committer.cell();
            if cell[id].claim.as_ref().is_some_and(|claim| !cell.claim_stands(&cell[id], claim)) {
                _ = self.commit(committer, id, Action::DropClaim, now);
            }
            let (cell, job) = (committer.cell(), &committer.cell()[id]);
            if !job.seats().iter().all(|seat| cell.seat_is_usable(job, seat))
                && cell.feasibility(queue, &job.spec.shape) != Feasibility::Possible
            {
                _ = self.commit(committer, id, Action::DropSeats, now);
            }
        }
    }

    /// Starts a job, or has it claim room, if it can.
    fn advance(&mut self, committer: &mut impl Committer, id: JobId, line_is_blocked: bool, now: Time) -> Step {
        let mut avoid: Vec<NodeId> = Vec::new();
        for _ in 0..RETRIES {
            let (cell, job) = (committer.cell(), &committer.cell()[id]);
            let claim = job.claim.as_ref().map(|claim| &claim.placement);
            let is_ready =
                |claim: &&_| avoid.is_empty() && cell.check_fit(job, *claim, &Barred::default(), |_| false).is_ok();
            let action = match claim.filter(is_ready) {
                Some(placement) => Action::Start(placement.clone()),
                None if line_is_blocked => break,
                None => match self.propose(cell, id, &avoid, now) {
                    Some(transaction) => transaction.action,
                    None => break,
                },
            };
            let step =
                if claim.is_none() && matches!(action, Action::Start(_)) { Step::Started } else { Step::Upheaval };
            match self.commit(committer, id, action, now) {
                Ok(()) => return step,
                Err(Conflict::NoRoom(node)) => avoid.push(node),
                Err(_) => break,
            }
        }
        Step::Blocked
    }

    fn keep_reservation(&mut self, committer: &mut impl Committer, id: JobId, line_is_blocked: bool, now: Time) {
        let (cell, job) = (committer.cell(), &committer.cell()[id]);
        // Without backfill nothing passes anyway; the first job reserves only to keep `shared-low` off its room.
        let layout = cell.layout();
        let has_use = layout.backfills(job.spec.queue)
            || !line_is_blocked && !job.priority.is_shared() && layout.allocation_of(job.spec.queue).has_queues();
        let is_expiring = job.expiry().is_some_and(|expiry| expiry <= now);
        if job.seats().is_empty() && (!has_use || is_expiring || can_use_reserved_nodes(cell, job)) {
            return;
        }
        if let Some(seats) = self.better_seats(cell, job, now) {
            _ = self.commit(committer, id, Action::Reserve(seats), now);
        }
    }

    /// The next job of the same shape as `turn`'s with a limit below `bound` that is short enough to backfill.
    fn next_shorter(&mut self, cell: &Cell, turn: Turn, bound: Span, now: Time) -> Option<(Turn, Span)> {
        let job = &cell[turn.1];
        let (queue, shape) = (job.spec.queue, &job.spec.shape);
        let lane = cell.queue(queue).line.lane(job).filter(|lane| lane.has_limit_below(bound))?;
        let allowed = cell.layout().selected_by(shape);
        if !self.views.rooms(cell, queue, Horizon::furthest(cell, job)).has_room(shape, &allowed) {
            return None;
        }
        let owners = cell.queue(queue).reservers.iter().map(|turn| &cell[turn.1]);
        let slacks = owners.filter_map(|owner| match self.outlooks.of(cell, owner, now) {
            Outlook::At(start) => Some(start - now),
            _ => None,
        });
        let bound = bound.min(slacks.max()? + Span(1));
        Some((lane.next_shorter(turn, bound)?, bound))
    }
}

/// Whether a node that is reserved by a job ahead would take one of this job's workers.
fn can_use_reserved_nodes(cell: &Cell, job: &Job) -> bool {
    cell.reservers_ahead(job).flat_map(Job::seats).any(|seat| cell.takes_a_worker(job, seat.node))
}
