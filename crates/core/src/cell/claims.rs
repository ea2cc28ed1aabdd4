//! Whether a claim still stands, and whether its room could be free yet.

use super::load::NodeView;
use super::{Assignment, AssignmentState, Cell, ReservedSlices};
use crate::job::{Claim, Job};
use crate::{NodeId, QueueId};

fn is_stopping(assignment: &Assignment) -> bool {
    assignment.state == AssignmentState::Stopping
}

impl Cell {
    /// Whether a claim will have its room once the jobs that are stopping have gone.
    pub fn claim_stands(&self, job: &Job, claim: &Claim) -> bool {
        self.claim_stands_given(job, claim, |_| false)
    }

    /// Like [`claim_stands`](Self::claim_stands), for a caller that knows on which nodes
    /// [all claims fit](Self::all_claims_fit).
    pub(crate) fn claim_stands_given(&self, job: &Job, claim: &Claim, all_fit: impl FnMut(NodeId) -> bool) -> bool {
        let nodes = || claim.placement.iter().map(|placed| placed.node);
        self.is_in_line(job)
            && self.network.is_one_domain(&job.spec.shape, nodes())
            && (nodes().all(all_fit)
                || self.check_fit(job.standing(), &claim.placement, &ReservedSlices::default(), is_stopping).is_ok())
    }

    /// Whether all of a queue's claims on a node are sure to have their room. It spares checking each against the rest.
    pub(crate) fn all_claims_fit(&self, node: NodeId, queue: QueueId) -> bool {
        let is_ours = |assignment: &Assignment| assignment.is_claim() && assignment.queue == queue;
        let room = self.room(node, queue, &[], |assignment| is_stopping(assignment) || is_ours(assignment));
        let Some(mut room) = room else { return false };
        self.assignments(node).iter().filter(|assignment| is_ours(assignment)).all(|claim| {
            // One that shuns marks would have to be checked against the later claims too.
            claim.demand.rules.as_ref().is_none_or(|rules| rules.shuns.is_empty())
                && self.layout[node].machine.suits(&self[claim.job].spec.shape, &claim.demand)
                && room.take(&claim.demand, &claim.gpus)
        })
    }

    /// Whether a lone worker's victims still hold all that it has claimed. It then needs free room as any job does.
    pub(crate) fn victims_hold_claim(&self, job: &Job) -> bool {
        let Some(claim) = &job.claim else { return false };
        let [placed] = &claim.placement[..] else { return false };
        let view = NodeView::new(self, placed.node, job.standing().queue, &[]);
        let victims = claim.awaited.iter().flat_map(|&victim| self.assignments_by(victim, placed.node));
        let held = view.sum(victims.filter(|assignment| is_stopping(assignment)));
        let claimed = view.sum(self.assignments_by(job.id, placed.node));
        job.spec.shape.groups[0].demand.marks().is_empty()
            && claimed.iter().zip(&held).all(|(claimed, held)| claimed <= held)
    }
}
