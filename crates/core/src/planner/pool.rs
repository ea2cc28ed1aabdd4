//! The master's side of parallel planning: what each planner has yet to hear, and what becomes of its proposals.
//! Whoever drives it carries errands and proposals to and fro.

use super::replica::Changes;
use super::{PlannerUpdate, Shard};
use crate::cell::{Cell, Conflict, Outbox, Transaction};
use crate::{Scheduler, Time};

/// A planner that falls further behind than this gets a new copy instead.
const CHANGES_KEPT: usize = 1 << 16;
/// After so many errands in a row that placed nothing for conflicts, its jobs are planned once on the master itself.
const RETRIES: u32 = 4;

#[derive(Clone, Default)]
struct Member {
    /// `None` where it needs a new copy.
    unheard: Option<Vec<Changes>>,
    unheard_count: usize,
    is_out: bool,
    /// What it is working on is of a cell that has been thrown away.
    is_misled: bool,
    setbacks: u32,
}

pub struct PlannerPool(Vec<Member>);

impl PlannerPool {
    pub fn new(planners: usize) -> PlannerPool {
        PlannerPool(vec![Member::default(); planners])
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Whether every planner has had its say on all that it has been told.
    pub fn is_at_rest(&self) -> bool {
        self.0.iter().all(|member| !member.is_out && member.unheard.as_ref().is_some_and(Vec::is_empty))
    }

    /// For a cell that has been loaded afresh.
    pub fn start_over(&mut self) {
        for member in &mut self.0 {
            *member = Member { is_out: member.is_out, is_misled: member.is_out, ..Member::default() };
        }
    }

    /// Takes each outbox as it leaves the cell, and returns errands for the planners that are free and have news.
    pub fn follow(&mut self, cell: &Cell, outbox: &Outbox, now: Time) -> Vec<(usize, PlannerUpdate)> {
        let news: Option<Changes> = (!outbox.changes.is_empty()).then(|| outbox.changes.as_slice().into());
        let mut updates = Vec::new();
        for (number, member) in self.0.iter_mut().enumerate() {
            member.unheard_count += outbox.changes.len();
            member.unheard.take_if(|_| member.unheard_count > CHANGES_KEPT);
            member.unheard.iter_mut().for_each(|unheard| unheard.extend(news.clone()));
            if !member.is_out && !member.unheard.as_ref().is_some_and(Vec::is_empty) {
                let changes = member.unheard.replace(Vec::new());
                let snapshot = changes.is_none().then(|| Box::new(cell.save()));
                (member.is_out, member.unheard_count) = (true, 0);
                updates.push((number, PlannerUpdate { snapshot, changes: changes.unwrap_or_default(), now }));
            }
        }
        updates
    }

    /// Commits what a planner has brought back.
    pub fn take(&mut self, scheduler: &mut Scheduler, now: Time, planner: usize, proposals: Vec<Transaction>) {
        let (shard, member) = (Shard { planner, planners: self.0.len() }, &mut self.0[planner]);
        member.is_out = false;
        if std::mem::take(&mut member.is_misled) {
            return;
        }
        // It stops at a conflict, since later jobs would otherwise pass the one that met it.
        let mut results = proposals.into_iter().map(|proposal| scheduler.commit(now, proposal));
        let conflict_at = results.position(|result| result.is_err_and(|conflict| conflict != Conflict::NotInLine));
        member.setbacks = if conflict_at == Some(0) { member.setbacks + 1 } else { 0 };
        // Without news it would have no call to try again.
        let has_news = member.unheard_count > 0 || !scheduler.cell().outbox().changes.is_empty();
        if member.setbacks == RETRIES || conflict_at.is_some() && !has_news {
            member.setbacks = 0;
            scheduler.plan_for(shard, now);
        }
    }
}
