//! Budgets that are spent. Whoever adds up use decides that, and the cell keeps their new jobs out of line.

use std::collections::BTreeMap;

use super::Cell;
use crate::job::{Job, JobSpec, StopCause};
use crate::layout::{Layout, QueueKind};

/// A budget of one workspace or user that is spent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpentBudget {
    /// `None` for a budget in GPU hours.
    pub currency: Option<String>,
    pub allows_shared: bool,
    /// What its jobs are told.
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpentBudgets {
    pub workspaces: BTreeMap<String, Vec<SpentBudget>>,
    pub users: BTreeMap<String, Vec<SpentBudget>>,
}

impl SpentBudget {
    /// A job that would add nothing to the budget is not held back by it.
    fn holds_back(&self, spec: &JobSpec, layout: &Layout) -> bool {
        let has_gpus = spec.shape.total().gpu > 0;
        let price = layout.allocation_of(spec.queue).price.as_ref();
        let would_spend = self.currency.as_ref().map_or(has_gpus, |currency| {
            price.is_some_and(|it| it.currency == *currency && (it.cpu_hour > 0 || has_gpus && it.gpu_hour > 0))
        });
        would_spend && !(self.allows_shared && layout[spec.queue].kind == QueueKind::Shared)
    }
}

impl Cell {
    pub fn spent_budgets(&self) -> &SpentBudgets {
        &self.spent_budgets
    }

    /// Returns the budget that keeps a job from starting. One that was evicted or has failed may go on, but one that
    /// requeues itself could do so for ever.
    pub fn over_budget(&self, job: &Job) -> Option<&SpentBudget> {
        let SpentBudgets { workspaces, users } = &*self.spent_budgets;
        let mut spent = workspaces.get(&job.spec.workspace).into_iter().chain(users.get(&job.spec.user)).flatten();
        let is_new = || {
            let cause = job.attempts.last().map(|last| last.stop.as_ref().map(|stop| &stop.cause));
            job.is_pending() && matches!(cause, None | Some(Some(StopCause::Requeue(_) | StopCause::TimeLimit)))
        };
        spent.find(|budget| is_new() && budget.holds_back(&job.spec, &self.layout))
    }
}
