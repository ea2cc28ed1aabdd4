//! The master's side of parallel planning: what each planner has yet to be sent, and what becomes of its proposals. The
//! driver carries the updates to the planners and their proposals back.

use super::replica::Changes;
use super::{PlannerUpdate, Shard};
use crate::cell::{Cell, Conflict, Outbox, Transaction};
use crate::{Scheduler, Time};

/// A planner that falls further behind than this gets a new copy instead.
const CHANGES_KEPT: usize = 1 << 16;
/// After this many rounds in a row in which a planner's first proposal conflicts, its jobs are planned once on the
/// master itself.
const RETRIES: u32 = 4;

/// The master's record of one planner.
#[derive(Clone, Default)]
struct Member {
    /// The changes that the planner has yet to be sent, or `None` if it needs a new copy of the cell.
    unsent: Option<Vec<Changes>>,
    unsent_count: usize,
    /// Whether the planner has been sent an update and has not answered.
    is_busy: bool,
    /// Whether the planner is working on a cell that has since been thrown away.
    is_stale: bool,
    failed_rounds: u32,
}

/// Keeps the copies of several planners up to date, and commits their proposals.
pub struct PlannerPool(Vec<Member>);

impl PlannerPool {
    pub fn new(planners: usize) -> PlannerPool {
        PlannerPool(vec![Member::default(); planners])
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Whether every planner is idle and has been sent every change.
    pub fn is_idle(&self) -> bool {
        self.0.iter().all(|member| !member.is_busy && member.unsent.as_ref().is_some_and(Vec::is_empty))
    }

    /// Has every planner start from a new copy, after the cell has been loaded afresh.
    pub fn start_over(&mut self) {
        for member in &mut self.0 {
            *member = Member { is_busy: member.is_busy, is_stale: member.is_busy, ..Member::default() };
        }
    }

    /// Takes each outbox as it leaves the cell, and returns updates for the planners that are idle and behind.
    pub fn follow(&mut self, cell: &Cell, outbox: &Outbox, now: Time) -> Vec<(usize, PlannerUpdate)> {
        let news: Option<Changes> = (!outbox.changes.is_empty()).then(|| outbox.changes.as_slice().into());
        let mut updates = Vec::new();
        for (number, member) in self.0.iter_mut().enumerate() {
            member.unsent_count += outbox.changes.len();
            if member.unsent_count > CHANGES_KEPT {
                member.unsent = None;
            }
            if let Some(unsent) = &mut member.unsent {
                unsent.extend(news.clone());
            }
            if !member.is_busy && !member.unsent.as_ref().is_some_and(Vec::is_empty) {
                let changes = member.unsent.replace(Vec::new());
                let snapshot = changes.is_none().then(|| Box::new(cell.save()));
                member.is_busy = true;
                member.unsent_count = 0;
                updates.push((number, PlannerUpdate { snapshot, changes: changes.unwrap_or_default(), now }));
            }
        }
        updates
    }

    /// Commits a planner's proposals, in order.
    pub fn take(&mut self, scheduler: &mut Scheduler, now: Time, planner: usize, proposals: Vec<Transaction>) {
        let shard = Shard { planner, planners: self.0.len() };
        let member = &mut self.0[planner];
        member.is_busy = false;
        if std::mem::take(&mut member.is_stale) {
            return;
        }
        // Stop at a conflict, since later jobs would otherwise pass the one that met it.
        let mut results = proposals.into_iter().map(|proposal| scheduler.commit(now, proposal));
        let conflict_at = results.position(|result| result.is_err_and(|conflict| conflict != Conflict::NotInLine));
        member.failed_rounds = if conflict_at == Some(0) { member.failed_rounds + 1 } else { 0 };
        // If nothing has changed, the planner gets no update and so would not try again.
        let has_news = member.unsent_count > 0 || !scheduler.cell().outbox().changes.is_empty();
        if member.failed_rounds == RETRIES || conflict_at.is_some() && !has_news {
            member.failed_rounds = 0;
            scheduler.plan_for(shard, now);
        }
    }
}
