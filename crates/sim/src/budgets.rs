//! Budgets in simulated time, whose calendar starts on 1 January 1970.

use allot_api::budget::{self, Budget, BudgetState, BudgetStatus};
use allot_core::job::Job;
use allot_core::layout::Layout;
use allot_core::usage::{Journal, Ownership};
use allot_core::{Scheduler, Span, Time};

struct Meter {
    budget: Budget,
    period: (Time, Time),
    /// What the jobs that have ended used in that period.
    settled: u128,
    state: BudgetState,
}

#[derive(Default)]
pub struct Budgets {
    meters: Vec<Meter>,
    /// How each stood at the last review.
    pub statuses: Vec<BudgetStatus>,
}

impl Meter {
    fn use_by<'a>(&self, jobs: impl Iterator<Item = &'a Job>, layout: &Layout, now: Time) -> u128 {
        let mut journal = Journal::default();
        for job in jobs.filter(|job| self.budget.covers(&job.spec.workspace, &job.spec.user)) {
            journal.see_job(layout, &Ownership::default(), job, (self.period.0, now));
        }
        self.budget.use_in(layout, journal.accounts.iter())
    }
}

impl Budgets {
    pub fn new(budgets: &[Budget]) -> Budgets {
        let meter = |budget: &Budget| Meter {
            budget: budget.clone(),
            period: (Time(0), Time(0)),
            settled: 0,
            state: BudgetState::Ok,
        };
        Budgets { meters: budgets.iter().map(meter).collect(), statuses: Vec::new() }
    }

    pub fn settle(&mut self, job: &Job, layout: &Layout, now: Time) {
        for meter in &mut self.meters {
            meter.settled += meter.use_by([job].into_iter(), layout, now);
        }
    }

    /// Tells the scheduler which are spent by now, and adds a warning for each that has just been.
    pub fn review(&mut self, scheduler: &mut Scheduler, now: Time, warnings: &mut Vec<String>) {
        if self.meters.is_empty() {
            return;
        }
        let cell = scheduler.cell();
        let started = Vec::from_iter(cell.jobs().filter(|job| !job.attempts.is_empty()));
        self.statuses.clear();
        for meter in &mut self.meters {
            if now >= meter.period.1 {
                (meter.period, meter.settled, meter.state) = (meter.budget.period.around(now), 0, BudgetState::Ok);
            }
            let status =
                meter.budget.status(meter.settled + meter.use_by(started.iter().copied(), cell.layout(), now), now);
            if std::mem::replace(&mut meter.state, status.state) != status.state && status.state == BudgetState::Spent {
                warnings.push(format!("by {}, {}", Span(now.0), status.summary()));
            }
            self.statuses.push(status);
        }
        scheduler.set_spent_budgets(now, budget::spent(&self.statuses));
    }

    /// Returns when the first spent budget is renewed, if a job waits for one.
    pub fn next_renewal(&self, scheduler: &Scheduler) -> Option<Time> {
        let spent = self.meters.iter().filter(|meter| meter.state == BudgetState::Spent);
        let cell = scheduler.cell();
        let first = spent.map(|meter| meter.period.1).min().filter(|&at| at != Time::NEVER);
        first.filter(|_| cell.jobs().any(|job| cell.over_budget(job).is_some()))
    }
}
