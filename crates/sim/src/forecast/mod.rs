//! When waiting jobs will start: the real scheduler is run forward with jobs that run as predicted, short, and long.

mod backtest;
mod world;

use std::time::{Duration, Instant};

use allot_core::runs::{Prediction, RANGE};
use allot_core::{JobId, Scheduler, Span, Time};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::backtest::Backtest;
use self::world::World;
pub use self::world::{Future, Start};

/// How long jobs run in the short and the long future, as parts of their distributions.
const SHORT: f64 = 0.25;
const LONG: f64 = 0.8;
const ANY_MOMENT: Span = Span::secs(10);

pub struct Forecaster<'a> {
    scheduler: &'a Scheduler,
    now: Time,
    /// By array or job. What ends in an imagined future teaches nothing.
    predictions: FxHashMap<JobId, Prediction>,
}

pub struct Forecast {
    pub made_at: Time,
    pub likely: Future,
    others: [Future; 2],
    /// Those that wait for just one job to end, while their user has one running. People often cancel it at once.
    may_start_at_once: FxHashSet<JobId>,
}

impl<'a> Forecaster<'a> {
    /// The scheduler must do its own planning.
    pub fn new(scheduler: &'a Scheduler, now: Time) -> Forecaster<'a> {
        let (cell, mut predictions) = (scheduler.cell(), FxHashMap::default());
        cell.jobs().for_each(|job| _ = predictions.entry(job.id.root()).or_insert_with(|| cell.predict(&job.spec)));
        Forecaster { scheduler, now, predictions }
    }

    /// Those for which it is worth running on.
    pub fn waiting(&self) -> Vec<JobId> {
        let cell = self.scheduler.cell();
        cell.jobs()
            .filter(|job| job.is_pending() && !job.held && !job.was_refused() && !cell.awaits_its_scheduler(job))
            .map(|job| job.id)
            .collect()
    }

    fn future(&self, part: f64, awaited: &[JobId], deadline: Option<Instant>) -> Future {
        World::new(self.scheduler, self.now, &self.predictions, part, awaited).run(deadline)
    }

    pub fn likely(&self, awaited: &[JobId], budget: Option<Duration>) -> Future {
        self.future(RANGE[1], awaited, budget.map(|budget| Instant::now() + budget))
    }

    /// The likely future may take half the budget, and the others share what it leaves.
    pub fn forecast(&self, awaited: &[JobId], budget: Option<Duration>) -> Forecast {
        let (end, likely) =
            (budget.map(|budget| Instant::now() + budget), self.likely(awaited, budget.map(|it| it / 2)));
        let awaited = Vec::from_iter(awaited.iter().copied().filter(|id| likely.starts.contains_key(id)));
        let halfway = end.map(|end| end - end.saturating_duration_since(Instant::now()) / 2);
        let others = [(SHORT, halfway), (LONG, end)].map(|(part, deadline)| self.future(part, &awaited, deadline));
        let cell = self.scheduler.cell();
        let running = cell.jobs().filter(|job| job.attempt().is_some());
        let busy: FxHashSet<_> = running.map(|job| (&job.spec.user, job.spec.queue)).collect();
        let may_start_at_once = |id: &JobId| {
            likely.starts[id].rests_on.iter().sum::<usize>() == 1
                && busy.contains(&(&cell[*id].spec.user, cell[*id].spec.queue))
        };
        let may_start_at_once = awaited.into_iter().filter(may_start_at_once).collect();
        Forecast { made_at: self.now, likely, others, may_start_at_once }
    }
}

impl Forecast {
    /// The earliest and the latest start. The latest is `NEVER` where a future did not get so far.
    pub fn range(&self, id: JobId) -> Option<[Time; 2]> {
        let Start { at: likely, rests_on: [by_history, ..], .. } = *self.likely.starts.get(&id)?;
        let [short, long] = self.others.each_ref().map(|future| future.starts.get(&id).map(|start| start.at));
        // Jobs that should end at any moment, and may run for ever, say nothing of when their room will be free.
        if long.is_none() && self.others[1].horizon.is_none() && by_history > 0 && likely < self.made_at + ANY_MOMENT {
            return None;
        }
        let all = [short.or(self.others[0].horizon).unwrap_or(likely), long.unwrap_or(Time::NEVER)];
        let soonest = if self.may_start_at_once.contains(&id) { self.made_at } else { likely };
        Some([all.into_iter().fold(soonest, Time::min), all.into_iter().fold(likely, Time::max)])
    }
}
