//! Forecasts when waiting jobs will start. The real scheduler is run forward three times: with likely, short and long
//! run times.

mod backtest;
mod world;

use std::time::{Duration, Instant};

use allot_core::runs::{Prediction, RANGE};
use allot_core::{JobId, Scheduler, Span, Time};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::backtest::Backtest;
use self::world::{Aims, World};
pub use self::world::{Future, Start};

/// The quantiles of predicted run time that the short and the long future use.
const SHORT: f64 = 0.25;
const LONG: f64 = 0.8;
/// A start within this time counts as imminent.
const IMMINENT: Span = Span::secs(10);

/// Makes forecasts from a scheduler's current state, which it does not change.
pub struct Forecaster<'a> {
    scheduler: &'a Scheduler,
    now: Time,
    /// The predicted run time of each array or job. Jobs that end in a simulated future do not update these.
    predictions: FxHashMap<JobId, Prediction>,
    aims: Aims,
}

/// The likely future, and the short and long futures that bound it.
pub struct Forecast {
    pub made_at: Time,
    pub likely: Future,
    others: [Future; 2],
    /// The jobs that wait for just one job to end, while their user has a job running in the same queue. Users often
    /// cancel that job at once.
    may_start_at_once: FxHashSet<JobId>,
}

impl<'a> Forecaster<'a> {
    /// Predicts every job's run time. The scheduler must do its own planning, rather than leave it to a pool.
    pub fn new(scheduler: &'a Scheduler, now: Time) -> Forecaster<'a> {
        let cell = scheduler.cell();
        let mut predictions = FxHashMap::default();
        let limit_use = cell.limit_use();
        for job in cell.jobs() {
            let predict = || Prediction::new(&job.spec, cell.runs_of(&job.spec.user), &limit_use);
            predictions.entry(job.id.root()).or_insert_with(predict);
        }
        Forecaster { scheduler, now, predictions, aims: Aims::default() }
    }

    /// Has the likely future go on until the jobs that are evicted in it have started again.
    pub fn following_victims(self) -> Self {
        Forecaster { aims: Aims { follows_victims: true, ..self.aims }, ..self }
    }

    /// Has all that happens at once be worked out, whatever the budget, so that no such eviction is left out.
    pub fn finishing_the_present(self) -> Self {
        Forecaster { aims: Aims { finishes_the_present: true, ..self.aims }, ..self }
    }

    /// Returns the pending jobs whose start is worth forecasting.
    pub fn waiting(&self) -> Vec<JobId> {
        let cell = self.scheduler.cell();
        cell.jobs()
            .filter(|job| job.is_pending() && !job.held && !job.was_refused() && !cell.awaits_its_scheduler(job))
            .map(|job| job.id)
            .collect()
    }

    fn future(&self, quantile: f64, awaited: &[JobId], deadline: Option<Instant>) -> Future {
        World::new(self.scheduler, self.now, &self.predictions, quantile, awaited).run(deadline, self.aims)
    }

    /// Simulates only the likely future, until the `awaited` jobs start or `budget` of real time has passed.
    pub fn likely(&self, awaited: &[JobId], budget: Option<Duration>) -> Future {
        self.future(RANGE[1], awaited, budget.map(|budget| Instant::now() + budget))
    }

    /// Simulates all three futures. The likely one may take most of the budget, since an estimate matters more than its
    /// range, and the others share what it leaves.
    pub fn forecast(&self, awaited: &[JobId], budget: Option<Duration>) -> Forecast {
        let end = budget.map(|budget| Instant::now() + budget);
        let likely = self.likely(awaited, budget.map(|budget| budget * 3 / 4));
        let awaited: Vec<_> = awaited.iter().copied().filter(|id| likely.starts.contains_key(id)).collect();
        let halfway = end.map(|end| end - end.saturating_duration_since(Instant::now()) / 2);
        let others =
            [(SHORT, halfway), (LONG, end)].map(|(quantile, deadline)| self.future(quantile, &awaited, deadline));
        let cell = self.scheduler.cell();
        let busy: FxHashSet<_> = cell.started_jobs().map(|job| (&job.spec.user, job.spec.queue)).collect();
        let may_start_at_once = |id: &JobId| {
            likely.starts[id].endings_by_basis.iter().sum::<usize>() == 1
                && busy.contains(&(&cell[*id].spec.user, cell[*id].spec.queue))
        };
        let may_start_at_once = awaited.into_iter().filter(may_start_at_once).collect();
        Forecast { made_at: self.now, likely, others, may_start_at_once }
    }
}

impl Forecast {
    /// Returns a job's earliest and latest start. The latest is `NEVER` if the long future did not reach its start.
    pub fn range(&self, id: JobId) -> Option<[Time; 2]> {
        let Start { at: likely, endings_by_basis: [by_history, ..], .. } = *self.likely.starts.get(&id)?;
        let [short, long] = self.others.each_ref().map(|future| future.starts.get(&id).map(|start| start.at));
        // Jobs that should end at any moment, and may run for ever, say nothing of when their room will be free.
        if long.is_none() && self.others[1].horizon.is_none() && by_history > 0 && likely < self.made_at + IMMINENT {
            return None;
        }
        let all = [short.or(self.others[0].horizon).unwrap_or(likely), long.unwrap_or(Time::NEVER)];
        let soonest = if self.may_start_at_once.contains(&id) { self.made_at } else { likely };
        Some([all.into_iter().fold(soonest, Time::min), all.into_iter().fold(likely, Time::max)])
    }
}
