//! One walk along one queue's line.

use super::walk::{Visit, Walk};
use super::{Committer, Horizon, Planner};
use crate::cell::{Action, Barred, Bid, Cell, Conflict, Feasibility, Outlook, Place, Transaction};
use crate::job::{Spot, Turn};
use crate::{JobId, NodeId, QueueId, Span, Time};

/// How often a job is planned again, away from the nodes that refused it, before it waits for the next event.
const RETRIES: usize = 8;

#[derive(PartialEq)]
enum Step {
    Started,
    Blocked,
    /// A claim was made or given up, which can help any job, even one already passed over.
    Upheaval,
    /// A claim was taken over. If its job was borrowing, that is back in its own line, perhaps ahead.
    Takeover,
    /// It has left the line to wait for a better place, and the next of its lane may be anywhere.
    Lingers,
}

impl Planner {
    /// Returns whether the line must be walked again.
    pub(super) fn pass(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        self.drop_broken_promises(committer, queue, now);
        let backfills = committer.cell().layout().backfills(queue);
        let mut walk = Walk::new(committer.cell(), &mut self.views, queue);
        let (mut line_is_blocked, mut passed_a_guest, mut again) = (false, false, false);
        while let Some(Visit { job: id, leads, bound }) = walk.next(committer.cell(), &mut self.views, line_is_blocked)
        {
            let (cell, bid) = (committer.cell(), committer.cell().bid(id, queue));
            let (is_guest, touches) = (bid.is_guest(), cell.touch_count());
            // A job borrows only once its own queue has had its say.
            if is_guest && self.stirred.contains(&(false, bid.spec.queue)) {
                return true;
            }
            let claims_elsewhere = bid.claim.is_some() && bid.standing().queue != queue;
            if claims_elsewhere || cell.limit_reached(bid).is_some() {
                continue;
            }
            if !self.remit.covers(&bid) {
                line_is_blocked |= !backfills && !is_guest;
                continue;
            }
            // Under `shortest` a reservation binds those ahead of its job too.
            let binds_those_ahead = !bid.seats().is_empty() && cell.layout().puts_shortest_first(queue);
            let step = self.advance(committer, id, queue, line_is_blocked, now);
            if step == Step::Blocked && committer.cell()[id].claim.is_none() && !is_guest {
                self.keep_reservation(committer, id, line_is_blocked, now);
            }
            let (cell, bid) = (committer.cell(), committer.cell().bid(id, queue));
            // Ranks and limits may have moved, or a guest has left its own line.
            if matches!(step, Step::Takeover | Step::Lingers)
                || committer.has_enough()
                || cell.touch_count() != touches && (walk.is_listed() || is_guest)
            {
                return true;
            }
            // A job that counted only on others' stopping may now have a victim, and so a claim to make. A guest's place
            // may no longer lie wholly at home.
            passed_a_guest |= is_guest;
            again |=
                step == Step::Upheaval || step == Step::Started && (cell.queue(queue).is_in_flux() || passed_a_guest);
            again |= binds_those_ahead && cell.touch_count() != touches;
            line_is_blocked |= bid.is_pending() && !backfills && !is_guest;

            let bound = if step == Step::Blocked && leads { Some(bid.limit()) } else { bound };
            let shorter = bound.filter(|_| backfills).and_then(|bound| self.next_shorter(cell, bid, bound, now));
            shorter.into_iter().for_each(|(place, bound)| walk.add_shorter(place, bound));
        }
        again || self.relieve_limits(committer, queue, now)
    }

    /// Has one job that a limit holds back evict its own side's lower jobs. Returns whether any did.
    fn relieve_limits(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) -> bool {
        if !committer.cell().layout().tells_owners_apart(queue) {
            return false;
        }
        committer.cell().held_back_by_own_side(queue).into_iter().any(|id| {
            let (cell, job) = (committer.cell(), committer.cell()[id].own_bid());
            let is_its_turn = cell.layout().backfills(queue) || cell.blocker(job).is_none();
            let is_ours = self.remit.covers(&job) && job.spec.scheduler.is_none();
            let eviction = (is_ours && is_its_turn).then(|| self.relief(cell, job, now)).flatten();
            eviction.is_some_and(|it| self.commit(committer, Transaction::own(id, Action::Claim(it)), now).is_ok())
        })
    }

    fn commit(&mut self, committer: &mut impl Committer, transaction: Transaction, now: Time) -> Result<(), Conflict> {
        let result = committer.commit(now, transaction);
        self.conflicts += u64::from(result.is_err());
        self.follow(committer.cell(), now);
        result
    }

    /// Changes a job's claim or reservation. If that is turned down, the next event brings another try.
    fn amend(&mut self, committer: &mut impl Committer, job: JobId, action: Action, now: Time) {
        _ = self.commit(committer, Transaction::own(job, action), now);
    }

    /// Gives up the claims and reservations that can no longer come true.
    fn drop_broken_promises(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) {
        let (cell, book) = (committer.cell(), committer.cell().queue(queue));
        let settled = self.views.settled_claims(cell, queue);
        let promised = book.line.claimants().union(&book.reservers).filter(|turn| self.remit.covers(&cell[turn.1]));
        let promised: Vec<Turn> =
            promised.filter(|turn| book.reservers.contains(turn) || !settled.contains(&turn.1)).copied().collect();
        // The last in line gives way first, where two claims no longer fit together.
        for Turn(_, id, _) in promised.into_iter().rev() {
            let cell = committer.cell();
            if cell[id].claim.as_ref().is_some_and(|claim| !cell.claim_stands(&cell[id], claim)) {
                self.amend(committer, id, Action::DropClaim, now);
            }
            let (cell, job) = (committer.cell(), committer.cell().bid(id, queue));
            let are_sound = job.seats().iter().all(|seat| cell.seat_is_usable(job, seat))
                && cell.network().is_one_domain(&job.spec.shape, job.seats().iter().map(|seat| seat.node));
            if !are_sound && cell.feasibility(queue, &job.spec.shape) != Feasibility::Possible {
                self.amend(committer, id, Action::DropSeats, now);
            }
        }
    }

    /// Starts a job, or has it claim room, if it can.
    fn advance(
        &mut self,
        committer: &mut impl Committer,
        id: JobId,
        queue: QueueId,
        line_is_blocked: bool,
        now: Time,
    ) -> Step {
        let (cell, job) = (committer.cell(), committer.cell().bid(id, queue));
        let is_settled = job.claim.is_some() && self.views.settled_claims(cell, queue).contains(&id);
        if cell.awaits_room_under_limit(&job)
            || is_settled && !self.views.takes_a_worker(cell, queue, Horizon::Now, id, &job.spec.shape)
        {
            return Step::Blocked;
        }
        let mut avoid: Vec<NodeId> = Vec::new();
        for _ in 0..RETRIES {
            let (cell, job) = (committer.cell(), committer.cell().bid(id, queue));
            let claim = job.claim.as_ref().map(|claim| &claim.placement);
            let is_ready =
                |claim: &&_| avoid.is_empty() && cell.check_fit(job, *claim, &Barred::default(), |_| false).is_ok();
            let transaction = match claim.filter(is_ready) {
                Some(placement) => {
                    Transaction { borrows: job.is_guest(), ..Transaction::own(id, Action::Start(placement.clone())) }
                }
                // Its scheduler has chosen its place.
                None if line_is_blocked || job.spec.scheduler.is_some() => break,
                None => match self.propose(cell, job, &avoid, now) {
                    Some(transaction) => transaction,
                    None => {
                        // Only a change on its nodes, or room elsewhere, can help a claimant that no reservation bars.
                        let is_reserved = |spot: &Spot| is_reserved(cell, job, spot.node);
                        if avoid.is_empty() && claim.is_some_and(|spots| !spots.iter().any(is_reserved)) {
                            self.views.settled_claims(cell, queue).insert(id);
                        }
                        break;
                    }
                },
            };
            let step = match &transaction.action {
                Action::Linger(_) => Step::Lingers,
                Action::Start(_) if claim.is_none() => Step::Started,
                Action::Claim(eviction) if eviction.leaving.iter().any(|&other| cell[other].is_pending()) => {
                    Step::Takeover
                }
                _ => Step::Upheaval,
            };
            match self.commit(committer, transaction, now) {
                Ok(()) => return step,
                Err(Conflict::NoRoom(node)) => avoid.push(node),
                Err(_) => break,
            }
        }
        Step::Blocked
    }

    fn keep_reservation(&mut self, committer: &mut impl Committer, id: JobId, line_is_blocked: bool, now: Time) {
        let (cell, job) = (committer.cell(), committer.cell()[id].own_bid());
        // Without backfill the first job reserves only to keep `shared-low` off its room, or to be noticed if outranked.
        let layout = cell.layout();
        let has_borrowers = !job.priority.is_shared() && layout.allocation_of(job.queue).has_queues();
        let has_use =
            layout.backfills(job.queue) || !line_is_blocked && (has_borrowers || layout.order(job.queue).is_some());
        let has_use = has_use && !(layout.backfills(job.queue) && job.comes_of_age().is_some());
        let is_expiring = job.expiry().is_some_and(|expiry| expiry <= now);
        if job.seats().is_empty() && (!has_use || is_expiring || can_use_reserved_nodes(cell, job)) {
            return;
        }
        if let Some(seats) = self.better_seats(cell, job, now) {
            self.amend(committer, id, Action::Reserve(seats), now);
        }
    }

    /// The next job of a lane with a limit below `bound` that is short enough to backfill.
    fn next_shorter(&mut self, cell: &Cell, job: Bid, bound: Span, now: Time) -> Option<(Place, Span)> {
        let (queue, lane) = (job.queue, job.into());
        if cell.queue(queue).reservers.is_empty() || !cell.queue(queue).line.has_limit_below(&lane, bound) {
            return None;
        }
        if !self.views.has_room(cell, job, Horizon::furthest(cell, queue, job.priority)) {
            return None;
        }
        let slacks = cell.reservers(queue).filter_map(|owner| match self.outlooks.of(cell, owner, now) {
            Outlook::At(start) => Some(start - now),
            _ => None,
        });
        let bound = bound.min(slacks.max()? + Span(1));
        Some((cell.heads(queue).of(&lane, Some(bound))?, bound))
    }
}

fn is_reserved(cell: &Cell, job: Bid, node: NodeId) -> bool {
    let queues = cell.layout().queues_on(node).filter(|&queue| queue == job.queue || job.priority.is_shared());
    let mut owners = queues.flat_map(|queue| &cell.queue(queue).reservers).filter(|turn| turn.1 != job.id);
    owners.any(|turn| cell[turn.1].seats().iter().any(|seat| seat.node == node))
}

/// Whether a node that is reserved would take one of this job's workers, so that it need not reserve.
fn can_use_reserved_nodes(cell: &Cell, job: Bid) -> bool {
    cell.reservers(job.queue)
        .filter(|&owner| cell.covers(owner, job))
        .flat_map(|owner| owner.seats())
        .any(|seat| cell.takes_a_worker(job, seat.node))
}
