//! Trying to start one job, or to have it claim room.

use super::{Committer, Horizon, Planner};
use crate::cell::{Action, Cell, Conflict, QueuedJob, ReservedSlices, Transaction};
use crate::{JobId, NodeId, QueueId, Time};

/// How many times a job is planned, avoiding the nodes that refused it, before it waits for the next event.
const RETRIES: usize = 8;

/// What came of trying to start one job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    /// The job has started on free room.
    Started,
    /// The job can neither start nor make a claim now.
    Blocked,
    /// The job has made a claim, or has started and so given one up. That can help any job, even one already passed
    /// over.
    ClaimsChanged,
    /// The job has taken over another's claim. If the other was borrowing, it is back in its own line, perhaps ahead.
    TookOverClaim,
    /// The job has left the line to wait for a better place, and the next job of its shape may be anywhere in line.
    LeftLine,
}

impl Progress {
    fn of(cell: &Cell, job: QueuedJob, action: &Action) -> Progress {
        match action {
            Action::DelayWait(_) => Progress::LeftLine,
            Action::Start(_) if job.claim.is_none() => Progress::Started,
            Action::Claim(eviction) if eviction.leaving.iter().any(|&other| cell[other].is_pending()) => {
                Progress::TookOverClaim
            }
            _ => Progress::ClaimsChanged,
        }
    }
}

impl Planner {
    /// Starts a job, or has it claim room, if it can. Behind a job that blocks the line, only a claimant may start.
    pub(super) fn advance(
        &mut self,
        committer: &mut impl Committer,
        id: JobId,
        queue: QueueId,
        line_is_blocked: bool,
        now: Time,
    ) -> Progress {
        let job = committer.cell().queued(id, queue);
        if job.is_past_expiry(now) || self.must_wait_for_claim(committer.cell(), job) {
            return Progress::Blocked;
        }
        let mut avoid: Vec<NodeId> = Vec::new();
        for _ in 0..RETRIES {
            let cell = committer.cell();
            let job = committer.cell().queued(id, queue);
            let Some(transaction) = self.next_try(cell, job, &avoid, line_is_blocked, now) else { break };
            let progress = Progress::of(cell, job, &transaction.action);
            match self.commit(committer, transaction, now) {
                Ok(()) => return progress,
                Err(Conflict::NoRoom(node)) => avoid.push(node),
                Err(_) => break,
            }
        }
        Progress::Blocked
    }

    /// Whether a claimant is known to have no way of starting yet.
    fn must_wait_for_claim(&mut self, cell: &Cell, job: QueuedJob) -> bool {
        if job.claim.is_none() {
            return false;
        }
        let is_settled = self.views.settled_claims(cell, job.queue).contains(&job.id);
        if cell.awaits_room_under_limit(&job) || is_settled && !self.views.takes_a_worker(cell, job, Horizon::Now) {
            return true;
        }
        let must_wait = cell.victims_hold_claim(&job) && !self.views.has_room(cell, job, Horizon::Now);
        if must_wait {
            self.views.settled_claims(cell, job.queue).insert(job.id);
        }
        must_wait
    }

    /// Returns the transaction to try next: a start on the job's claim if that room is free, or else a new proposal.
    fn next_try(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        avoid: &[NodeId],
        line_is_blocked: bool,
        now: Time,
    ) -> Option<Transaction> {
        let claimed = job.claim.as_ref().map(|claim| &claim.placement).filter(|_| avoid.is_empty());
        if let Some(placement) = claimed
            && cell.check_fit(job, placement, &ReservedSlices::default(), |_| false).is_ok()
        {
            let start = Transaction::own(job.id, Action::Start(placement.clone()));
            return Some(Transaction { borrows: job.is_guest(), ..start });
        }
        let is_placed_by_another = job.spec.scheduler.is_some();
        if line_is_blocked || is_placed_by_another {
            return None;
        }
        let proposal = self.propose(cell, job, avoid, now);
        // Only a change on its nodes, or room elsewhere, can help a claimant that no reservation keeps off its nodes.
        if proposal.is_none()
            && claimed.is_some_and(|placement| !placement.iter().any(|placed| is_reserved(cell, job, placed.node)))
        {
            self.views.settled_claims(cell, job.queue).insert(job.id);
        }
        proposal
    }
}

/// Whether another job has a reservation on a node that could keep this one off it.
fn is_reserved(cell: &Cell, job: QueuedJob, node: NodeId) -> bool {
    cell.reservations_on(node).any(|owner| owner.id != job.id && (owner.queue == job.queue || job.priority.is_shared()))
}
