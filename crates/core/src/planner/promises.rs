//! Keeping up the claims and reservations of the jobs that wait.

use super::{Committer, Planner};
use crate::cell::{Action, Bid, Cell, Feasibility, Transaction};
use crate::job::Turn;
use crate::{JobId, QueueId, Time};

impl Planner {
    /// Changes a job's claim or reservation. If that is turned down, the next event brings another try.
    fn amend(&mut self, committer: &mut impl Committer, job: JobId, action: Action, now: Time) {
        _ = self.commit(committer, Transaction::own(job, action), now);
    }

    /// Gives up the claims and reservations that can no longer come true.
    pub(super) fn drop_broken_promises(&mut self, committer: &mut impl Committer, queue: QueueId, now: Time) {
        let (cell, book) = (committer.cell(), committer.cell().queue(queue));
        let settled = self.views.settled_claims(cell, queue);
        let promised = book.line.claimants().union(&book.reservers).filter(|turn| self.remit.covers(&cell[turn.job]));
        let promised: Vec<Turn> =
            promised.filter(|turn| book.reservers.contains(turn) || !settled.contains(&turn.job)).copied().collect();
        // The last in line gives way first, where two claims no longer fit together.
        for Turn { job: id, .. } in promised.into_iter().rev() {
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

    /// Has a job that cannot start reserve nodes, or exchange those that it has for better ones.
    pub(super) fn keep_reservation(
        &mut self,
        committer: &mut impl Committer,
        id: JobId,
        line_is_blocked: bool,
        now: Time,
    ) {
        let (cell, job) = (committer.cell(), committer.cell()[id].own_bid());
        if job.seats().is_empty() && !should_reserve(cell, job, line_is_blocked, now) {
            return;
        }
        if let Some(seats) = self.better_seats(cell, job, now) {
            self.amend(committer, id, Action::Reserve(seats), now);
        }
    }
}

fn should_reserve(cell: &Cell, job: Bid, line_is_blocked: bool, now: Time) -> bool {
    let layout = cell.layout();
    let has_use = if layout.backfills(job.queue) {
        job.comes_of_age().is_none()
    } else {
        // Without backfill the first job reserves only to keep `shared-low` off its room, or to be noticed if outranked.
        let has_borrowers = !job.priority.is_shared() && layout.allocation_of(job.queue).has_queues();
        !line_is_blocked && (has_borrowers || layout.owner_order(job.queue).is_some())
    };
    let is_expiring = job.expiry().is_some_and(|expiry| expiry <= now);
    has_use && !is_expiring && !can_use_reserved_nodes(cell, job)
}

/// Whether a node that is reserved would take one of this job's workers, so that it need not reserve.
fn can_use_reserved_nodes(cell: &Cell, job: Bid) -> bool {
    cell.reservers(job.queue)
        .filter(|&owner| cell.covers(owner, job))
        .flat_map(|owner| owner.seats())
        .any(|seat| cell.takes_a_worker(job, seat.node))
}
