//! Maintains what has been promised to waiting jobs: their claims and reservations.

use rustc_hash::FxHashMap;

use super::{Committer, Planner};
use crate::cell::{Action, Cell, Feasibility, QueuedJob, Transaction};
use crate::job::QueueKey;
use crate::resources::Shape;
use crate::{JobId, NodeId, QueueId, Time};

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
        let claimants = queue_state.line.claimants().iter().filter(|queue_key| !settled.contains(&queue_key.job));
        let mut promised: Vec<QueueKey> = claimants.copied().collect();
        if !self.views.are_reservations_sound(cell, queue) {
            promised.extend(&queue_state.reservers);
            promised.sort_unstable();
            promised.dedup();
        }
        promised.retain(|queue_key| self.shard.covers(&cell[queue_key.job]));
        let mut all_fit = FxHashMap::default();
        // The last in line gives way first, where two claims no longer fit together.
        for QueueKey { job: id, .. } in promised.into_iter().rev() {
            let cell = committer.cell();
            let job = &cell[id];
            let within = job.standing().queue;
            let all_fit = |node| *all_fit.entry((node, within)).or_insert_with(|| cell.all_claims_fit(node, within));
            if job.claim.as_ref().is_some_and(|claim| !cell.claim_stands_given(job, claim, all_fit)) {
                self.amend(committer, id, Action::DropClaim, now);
            }
            let cell = committer.cell();
            let job = committer.cell().queued(id, queue);
            if !is_sound(cell, job) && cell.feasibility(queue, &job.spec.shape) != Feasibility::Possible {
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
        let mut is_needless = || can_use_reserved_nodes(cell, job, self.resting.nodes_of(cell, job));
        if job.reserved_nodes().is_empty()
            && (!has_use_for_reservation(cell, job, line_is_blocked, now) || is_needless())
        {
            return;
        }
        if let Some(reserved_nodes) = self.better_reservation(cell, job, now) {
            self.amend(committer, id, Action::Reserve(reserved_nodes), now);
        }
    }
}

/// Whether a job could still use all the nodes that it has reserved.
pub(super) fn is_sound(cell: &Cell, job: QueuedJob) -> bool {
    let reserved_nodes = job.reserved_nodes();
    reserved_nodes.iter().all(|reserved_node| cell.reserved_node_is_usable(job, reserved_node))
        && cell.network().is_one_domain(&job.spec.shape, reserved_nodes.iter().map(|reserved_node| reserved_node.node))
}

fn has_use_for_reservation(cell: &Cell, job: QueuedJob, line_is_blocked: bool, now: Time) -> bool {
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
    has_use && !is_expiring
}

/// Whether a node that is reserved would take one of this job's workers, so that it need not reserve.
fn can_use_reserved_nodes(cell: &Cell, job: QueuedJob, nodes: Option<&[NodeId]>) -> bool {
    let shape = &job.spec.shape;
    let position = cell.queue_position(job);
    is_covered(cell, job.queue, shape, nodes, |owner| {
        let size = || cell.relative_size(job.queue, shape.total());
        cell.is_reserving(&owner) && cell.precedence(owner).covers_from(position, size)
    })
}

/// Whether a reservation that passes `covers` has a node that would take one of a shape's workers. `covers` must turn
/// down one that is not in force. `nodes` lists those that the shape selects, if they are few.
pub(super) fn is_covered(
    cell: &Cell,
    queue: QueueId,
    shape: &Shape,
    nodes: Option<&[NodeId]>,
    covers: impl Fn(QueuedJob) -> bool,
) -> bool {
    let takes = |node: NodeId| cell.takes_a_worker_of(queue, shape, node);
    let Some(nodes) = nodes else {
        let reservers = cell.queue(queue).reservers.iter().map(|queue_key| cell[queue_key.job].in_own_queue());
        let mut owners = reservers.filter(|&owner| covers(owner));
        return owners.any(|owner| owner.reserved_nodes().iter().any(|reserved_node| takes(reserved_node.node)));
    };
    let counts = |owner: QueuedJob| owner.queue == queue && covers(owner);
    nodes.iter().any(|&node| cell.reservations_on(node).any(counts) && takes(node))
}
