//! Replays a workload, predicts at each submission from the past alone, and scores that against what followed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use allot_core::cell::{Change, Outbox};
use allot_core::job::Job;
use allot_core::runs::RANGE;
use allot_core::{JobId, Refusal, Span, Time};
use serde::Serialize;

use super::Forecaster;
use crate::{Scenario, Simulation};

/// Of a longer workload, only every so-manyth job's start is forecast.
const MOST_FORECASTS: usize = 5000;

/// Mean absolute errors of the natural logarithm, over the jobs for which a baseline says anything.
#[derive(Default, Serialize)]
pub struct Contest {
    pub jobs: usize,
    pub ours: f64,
    pub baseline: f64,
}

/// Ranges that are meant to hold four cases in five. Times are in seconds.
#[derive(Default, Serialize)]
pub struct Ranges {
    pub jobs: usize,
    /// Those for which there was no estimate. The other figures leave them out.
    pub unknown: usize,
    /// The parts of them whose truth lay inside, below and above.
    pub held: f64,
    pub below: f64,
    pub above: f64,
    /// `None` where most ranges have no far end.
    pub median_width: Option<f64>,
    pub median_error: f64,
    pub median_truth: f64,
}

#[derive(Serialize)]
pub struct Backtest {
    pub against_time_limit: Contest,
    pub against_last_two: Contest,
    pub run_times: Ranges,
    /// Of the jobs that waited.
    pub waits: Ranges,
}

/// The low end, the estimate and the high end.
type Range = [Span; 3];

struct Guess {
    run_time: Option<Range>,
    last_two: Option<Span>,
    /// Set where its start was forecast.
    wait: Option<Option<Range>>,
}

#[derive(Default)]
struct Notes {
    /// Those submitted since planning last came to rest.
    fresh: Vec<JobId>,
    guesses: BTreeMap<JobId, Guess>,
    last_two: BTreeMap<String, [Span; 2]>,
}

fn ran(job: &Job) -> Option<Span> {
    let attempt = job.attempts.last()?;
    Some(attempt.result.as_ref()?.at - attempt.started)
}

impl Notes {
    fn see(&mut self, simulation: &Simulation, outbox: &Outbox, is_at_rest: bool, stride: u64) {
        let (scheduler, now) = (simulation.scheduler(), simulation.now());
        for (job, ran) in outbox.finished.iter().filter_map(|job| Some((job, ran(job)?))) {
            self.last_two.entry(job.spec.user.clone()).and_modify(|two| *two = [two[1], ran]).or_insert([ran; 2]);
        }
        let submitted =
            outbox.changes.iter().filter_map(|(_, it)| matches!(it, Change::Submit(_)).then(|| it.job())?);
        for job in submitted.filter_map(|id| scheduler.cell().members(id).next()) {
            let prediction = scheduler.cell().predict(&job.spec);
            let run_time = Some(RANGE.map(|part| prediction.length_of(job, scheduler.cell().layout(), part, now)))
                .filter(|it| it[1] != Span::FOREVER);
            let last_two = self.last_two.get(&job.spec.user).map(|[a, b]| Span(a.0.midpoint(b.0)).min(job.limit()));
            self.guesses.insert(job.id, Guess { run_time, last_two, wait: None });
            self.fresh.extend(job.id.serial().is_multiple_of(stride).then_some(job.id));
        }
        for id in self.fresh.extract_if(.., |_| is_at_rest) {
            if scheduler.cell().job(id).is_some_and(Job::is_pending) {
                let forecast = Forecaster::new(scheduler, now).forecast(&[id], None);
                let wait = |at: Time| if at == Time::NEVER { Span::FOREVER } else { at - now };
                let range = forecast.range(id).map(|[low, high]| [low, forecast.likely.starts[&id].at, high].map(wait));
                self.guesses.entry(id).and_modify(|guess| guess.wait = Some(range));
            }
        }
    }
}

impl Contest {
    /// Each is ours, the baseline's and the truth. Anything under a second counts as one.
    fn of(cases: impl Iterator<Item = [Span; 3]>) -> Contest {
        let logs = Vec::from_iter(cases.map(|case| case.map(|time| time.as_secs_f64().max(1.0).ln())));
        let error =
            |of: usize| logs.iter().fold(0.0, |sum, case| sum + (case[of] - case[2]).abs()) / logs.len().max(1) as f64;
        Contest { jobs: logs.len(), ours: error(0), baseline: error(1) }
    }
}

impl Ranges {
    fn of(cases: Vec<(Option<Range>, Span)>) -> Ranges {
        let known = Vec::from_iter(cases.iter().filter_map(|&(range, truth)| Some((range?, truth))));
        let part = |is: fn(Range, Span) -> bool| {
            known.iter().filter(|it| is(it.0, it.1)).count() as f64 / known.len().max(1) as f64
        };
        let median = |of: fn(Range, Span) -> u64| {
            let mut all = Vec::from_iter(known.iter().map(|it| of(it.0, it.1)));
            all.sort_unstable();
            Span(all.get(all.len() / 2).copied().unwrap_or(0)).as_secs_f64()
        };
        Ranges {
            jobs: cases.len(),
            unknown: cases.len() - known.len(),
            held: part(|[low, _, high], truth| (low..=high).contains(&truth)),
            below: part(|[low, ..], truth| truth < low),
            above: part(|[.., high], truth| truth > high),
            median_width: Some(median(|[low, _, high], _| high.0 - low.0))
                .filter(|&width| width < Span::FOREVER.as_secs_f64() / 2.0),
            median_error: median(|[_, likely, _], truth| likely.0.abs_diff(truth.0)),
            median_truth: median(|_, truth| truth.0),
        }
    }
}

impl Backtest {
    pub fn run(scenario: &Scenario, follow: impl FnOnce(&mut Simulation)) -> Result<Backtest, Refusal> {
        let (mut simulation, notes) = (Simulation::new(scenario)?, Rc::new(RefCell::new(Notes::default())));
        let (stride, seen) = (scenario.workload.jobs.len().div_ceil(MOST_FORECASTS) as u64, notes.clone());
        simulation.observe(Box::new(move |simulation, outbox, is_at_rest| {
            seen.borrow_mut().see(simulation, outbox, is_at_rest, stride)
        }));
        follow(&mut simulation);
        let notes = notes.borrow();
        let guessed = || simulation.all_jobs().filter_map(|job| Some((job, notes.guesses.get(&job.id)?)));
        let contest = |baseline: fn(&Job, &Guess) -> Option<Span>| {
            Contest::of(
                guessed().filter_map(|(job, guess)| Some([guess.run_time?[1], baseline(job, guess)?, ran(job)?])),
            )
        };
        let wait =
            |(job, guess): (&Job, &Guess)| Some((guess.wait?, job.attempts.first()?.started - job.spec.submitted));
        Ok(Backtest {
            against_time_limit: contest(|job, _| job.spec.time_limit),
            against_last_two: contest(|_, guess| guess.last_two),
            run_times: Ranges::of(guessed().filter_map(|(job, guess)| Some((guess.run_time, ran(job)?))).collect()),
            waits: Ranges::of(guessed().filter_map(wait).filter(|&(_, wait)| wait > Span::ZERO).collect()),
        })
    }
}
