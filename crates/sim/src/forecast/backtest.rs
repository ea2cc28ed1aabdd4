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

/// The most starts to forecast. In a longer workload, only every nth job's start is forecast.
const MAX_FORECASTS: usize = 5000;

/// Compares our run time estimates with a baseline's, by the mean absolute error of their natural logarithms. It covers
/// the jobs for which the baseline has an estimate.
#[derive(Default, Serialize)]
pub struct Contest {
    pub jobs: usize,
    pub ours: f64,
    pub baseline: f64,
}

/// How well the predicted ranges, which should hold four cases in five, matched the truth. Times are in seconds.
#[derive(Default, Serialize)]
pub struct Ranges {
    pub jobs: usize,
    /// The number of jobs that had no estimate. The figures below leave them out.
    pub unknown: usize,
    /// The fraction of jobs whose true value lay inside the range. `below` and `above` are the rest.
    pub held: f64,
    pub below: f64,
    pub above: f64,
    /// The median width of the ranges, or `None` if most have no upper end.
    pub median_width: Option<f64>,
    pub median_error: f64,
    pub median_truth: f64,
}

/// How accurate the predictions were over one workload.
#[derive(Serialize)]
pub struct Backtest {
    pub against_time_limit: Contest,
    pub against_last_two: Contest,
    pub run_times: Ranges,
    /// The accuracy of the predicted waits, over the jobs that waited.
    pub waits: Ranges,
}

/// The low end, the estimate and the high end.
type Range = [Span; 3];

/// What was predicted for a job when it was submitted.
struct Estimate {
    run_time: Option<Range>,
    /// The mean run time of the user's last two jobs, capped at this job's time limit.
    last_two: Option<Span>,
    /// The predicted wait. The outer `Option` says whether the job's start was forecast at all.
    wait: Option<Option<Range>>,
}

#[derive(Default)]
struct Recorder {
    /// The jobs to forecast that were submitted since planning last came to rest.
    fresh: Vec<JobId>,
    estimates: BTreeMap<JobId, Estimate>,
    /// The run times of each user's last two jobs.
    last_two: BTreeMap<String, [Span; 2]>,
}

fn last_run_time(job: &Job) -> Option<Span> {
    let attempt = job.attempts.last()?;
    Some(attempt.result.as_ref()?.at - attempt.started)
}

impl Recorder {
    fn observe(&mut self, simulation: &Simulation, outbox: &Outbox, is_idle: bool, stride: u64) {
        let scheduler = simulation.scheduler();
        let now = simulation.now();
        for (job, ran) in outbox.finished.iter().filter_map(|job| Some((job, last_run_time(job)?))) {
            self.last_two.entry(job.spec.user.clone()).and_modify(|two| *two = [two[1], ran]).or_insert([ran; 2]);
        }
        let submitted = outbox
            .changes
            .iter()
            .filter_map(|(_, change)| if matches!(change, Change::Submit(_)) { change.job() } else { None });
        for job in submitted.filter_map(|id| scheduler.cell().members(id).next()) {
            let prediction = scheduler.cell().predict(&job.spec);
            let run_time = Some(RANGE.map(|part| prediction.length_of(job, scheduler.cell().layout(), part, now)))
                .filter(|range| range[1] != Span::FOREVER);
            let last_two =
                self.last_two.get(&job.spec.user).map(|[a, b]| Span(a.0.midpoint(b.0)).min(job.time_limit()));
            self.estimates.insert(job.id, Estimate { run_time, last_two, wait: None });
            if job.id.serial().is_multiple_of(stride) {
                self.fresh.push(job.id);
            }
        }
        for id in self.fresh.extract_if(.., |_| is_idle) {
            if scheduler.cell().job(id).is_some_and(Job::is_pending) {
                let forecast = Forecaster::new(scheduler, now).forecast(&[id], None);
                let wait = |at: Time| if at == Time::NEVER { Span::FOREVER } else { at - now };
                let range = forecast.range(id).map(|[low, high]| [low, forecast.likely.starts[&id].at, high].map(wait));
                self.estimates.entry(id).and_modify(|estimate| estimate.wait = Some(range));
            }
        }
    }
}

impl Contest {
    /// Scores cases of our estimate, the baseline's and the truth. A time under a second counts as one second.
    fn of(cases: impl Iterator<Item = [Span; 3]>) -> Contest {
        let logs: Vec<_> = cases.map(|case| case.map(|time| time.as_secs_f64().max(1.0).ln())).collect();
        let error =
            |of: usize| logs.iter().fold(0.0, |sum, case| sum + (case[of] - case[2]).abs()) / logs.len().max(1) as f64;
        Contest { jobs: logs.len(), ours: error(0), baseline: error(1) }
    }
}

impl Ranges {
    fn of(cases: Vec<(Option<Range>, Span)>) -> Ranges {
        let known: Vec<_> = cases.iter().filter_map(|&(range, truth)| Some((range?, truth))).collect();
        let part = |is: fn(Range, Span) -> bool| {
            known.iter().filter(|&&(range, truth)| is(range, truth)).count() as f64 / known.len().max(1) as f64
        };
        let median = |of: fn(Range, Span) -> u64| {
            let mut all: Vec<_> = known.iter().map(|&(range, truth)| of(range, truth)).collect();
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
    /// Builds a simulation of `scenario`, lets `drive` run it, and scores the predictions made on the way.
    pub fn run(scenario: &Scenario, drive: impl FnOnce(&mut Simulation)) -> Result<Backtest, Refusal> {
        let mut simulation = Simulation::new(scenario)?;
        let recorder = Rc::new(RefCell::new(Recorder::default()));
        let stride = scenario.workload.jobs.len().div_ceil(MAX_FORECASTS) as u64;
        let observer = recorder.clone();
        simulation.observe(Box::new(move |simulation, outbox, is_idle| {
            observer.borrow_mut().observe(simulation, outbox, is_idle, stride)
        }));
        drive(&mut simulation);
        let recorder = recorder.borrow();
        let estimated = || simulation.all_jobs().filter_map(|job| Some((job, recorder.estimates.get(&job.id)?)));
        let contest = |baseline: fn(&Job, &Estimate) -> Option<Span>| {
            Contest::of(estimated().filter_map(|(job, estimate)| {
                Some([estimate.run_time?[1], baseline(job, estimate)?, last_run_time(job)?])
            }))
        };
        let wait = |(job, estimate): (&Job, &Estimate)| {
            Some((estimate.wait?, job.attempts.first()?.started - job.spec.submitted))
        };
        Ok(Backtest {
            against_time_limit: contest(|job, _| job.spec.time_limit),
            against_last_two: contest(|_, estimate| estimate.last_two),
            run_times: Ranges::of(
                estimated().filter_map(|(job, estimate)| Some((estimate.run_time, last_run_time(job)?))).collect(),
            ),
            waits: Ranges::of(estimated().filter_map(wait).filter(|&(_, wait)| wait > Span::ZERO).collect()),
        })
    }
}
