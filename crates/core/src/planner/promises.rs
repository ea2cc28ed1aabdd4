//! Maintains what has been promised to waiting jobs: their claims and reservations.

use super::{Committer, Planner};
use crate::cell::{Action, Cell, Feasibility, QueuedJob, Transaction};
use crate::job::QueueKey;
use crate::{JobId, QueueId, Time};

impl Planner {
    /// Changes a job's claim or reservation. If that is turned down, the next event brings another try.
    fn amend(&mut self, committer: &mut impl Committer, job: JobId, action: Action, now: Time) {
        _ = self.commit(committer, Transaction::own(job, action), now);
    }

    /// Gives up the claims and reservations that can no longer come true.
    pub(super) fn drop_broken_claims_and_reservations(
        &mut self,
        committer: &mut impl Committer,
        queue: QueueId,
        now: Time,
    ) {
        let cell = committer.cell();
        let queue_state = committer.cell().queue(queue);
        let settled = self.views.settled_claims(cell, queue);
        let promised = queue_state
            .line
            .claimants()
            .union(&queue_state.reservers)
            .filter(|queue_key| self.shard.covers(&cell[queue_key.job]));
        let promised: Vec<QueueKey> = promised
            .filter(|queue_key| queue_state.reservers.contains(queue_key) || !settled.contains(&queue_key.job))
            .copied()
            .collect();
        // The last in line gives way first, where two claims no longer fit together.
        for QueueKey { job: id, .. } in promised.into_iter().rev() {
            let cell = committer.cell();
            if cell[id].claim.as_ref().is_some_and(|claim| !cell.claim_stands(&cell[id], claim)) {
                self.amend(committer, id, Action::DropClaim, now);
            }
            let cell = committer.cell();
            let job = committer.cell().queued(id, queue);
            let are_sound =
                job.reserved_nodes().iter().all(|reserved_node| cell.reserved_node_is_usable(job, reserved_node))
                    && cell.network().is_one_domain(
                        &job.spec.shape,
                        job.reserved_nodes().iter().map(|reserved_node| reserved_node.node),
                    );
            if !are_sound && cell.feasibility(queue, &job.spec.shape) != Feasibility::Possible {
                self.amend(committer, id, Action::DropReservation, now);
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
        let cell = committer.cell();
        let job = committer.cell()[id].in_own_queue();
        if job.reserved_nodes().is_empty() && !should_reserve(cell, job, line_is_blocked, now) {
            return;
        }
        if let Some(reserved_nodes) = self.better_reservation(cell, job, now) {
            self.amend(committer, id, Action::Reserve(reserved_nodes), now);
        }
    }
}

fn should_reserve(cell: &Cell, job: QueuedJob, line_is_blocked: bool, now: Time) -> bool {
    let layout = cell.layout();
    let has_use = if layout.backfills(job.queue) {
        job.may_reserve_at().is_none()
    } else {
        // Without backfill the first job reserves only to keep `shared-low` off its room, or so that it is recorded
        // when it is outranked.
        let has_borrowers = !job.priority.is_shared() && layout.allocation_of(job.queue).has_queues();
        !line_is_blocked && (has_borrowers || layout.owner_order(job.queue).is_some())
    };
    let is_expiring = job.expiry().is_some_and(|expiry| expiry <= now);
    has_use && !is_expiring && !can_use_reserved_nodes(cell, job)
}

/// Whether a node that is reserved would take one of this job's workers, so that it need not reserve.
fn can_use_reserved_nodes(cell: &Cell, job: QueuedJob) -> bool {
    cell.reservers(job.queue)
        .filter(|&owner| cell.covers(owner, job))
        .flat_map(|owner| owner.reserved_nodes())
        .any(|reserved_node| cell.takes_a_worker(job, reserved_node.node))
}
