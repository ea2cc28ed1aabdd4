//! Predicted run times, and forecasts of starts.

use allot_core::job::{JobSpec, Kind};
use allot_core::runs::{Basis, Prediction, RANGE};
use allot_core::{JobId, Span, Time};
use allot_sim::forecast::{Backtest, Forecast, Forecaster};
use allot_sim::{SimAttempt, SimJob};

use crate::lab::{Lab, Run};
use crate::property::punctual_scenario;

fn forecast(run: &Run) -> (Vec<JobId>, Forecast) {
    let forecaster = Forecaster::new(run.0.scheduler(), run.0.now());
    (forecaster.waiting(), forecaster.forecast(&forecaster.waiting(), None))
}

/// The next start of a job that waited at some second, and its victims.
fn what_happened(jobs: &[SimJob], id: JobId, since: f64) -> Option<(f64, Vec<String>)> {
    let job = jobs.iter().find(|job| job.facts.id == id.to_string()).unwrap();
    let start = job.attempts.iter().find(|attempt| attempt.start > since)?.start;
    let is_its_doing = |it: &&SimAttempt| {
        it.facts.evicted_by == Some(id.to_string()) && it.end.is_some_and(|end| since < end && end <= start)
    };
    let victims = jobs.iter().flat_map(|job| job.attempts.iter().filter(is_its_doing).map(|_| job.facts.id.clone()));
    Some((start, sorted(victims)))
}

fn sorted(ids: impl Iterator<Item = String>) -> Vec<String> {
    let mut ids = Vec::from_iter(ids);
    ids.sort_unstable();
    ids
}

#[test]
fn when_jobs_run_to_their_limits_and_nothing_arrives_every_start_and_victim_is_as_forecast() {
    let (mut starts, mut victims) = (0, 0);
    for seed in 0..200 {
        let mut run = punctual_scenario(seed).run_to(0);
        let forecasts = [300, 450, 1000, 4000].map(|second| (second, forecast(run.to(second))));
        let jobs = run.finish().all();
        for (second, (waiting, forecast)) in forecasts {
            for id in waiting {
                let foreseen = forecast.likely.starts.get(&id);
                let foreseen =
                    foreseen.map(|it| (Span(it.at.0).as_secs_f64(), sorted(it.victims.iter().map(JobId::to_string))));
                assert_eq!(foreseen, what_happened(&jobs, id, second as f64), "seed {seed}, job {id}, at {second}");
                (starts, victims) =
                    foreseen.iter().fold((starts, victims), |sums, it| (sums.0 + 1, sums.1 + it.1.len()));
            }
        }
    }
    assert!(starts > 2000 && victims > 50, "{starts} starts and {victims} victims test too little");
}

/// Its low end, median and high end, in seconds.
fn predicted(run: &mut Run, name: &str) -> (Basis, [u64; 3]) {
    let newest = run.all().into_iter().rfind(|job| job.facts.name == name).unwrap();
    let (id, now) = (newest.facts.id.parse().unwrap(), run.0.now());
    let cell = run.0.scheduler().cell();
    let prediction = cell.predict(&cell[id].spec);
    (prediction.basis, RANGE.map(|part| prediction.length_of(&cell[id], cell.layout(), part, now).0 / 1000))
}

#[test]
fn a_job_goes_by_its_users_likest_runs_even_after_a_restart_and_a_sweep() {
    let lab = (0..3).fold(Lab::new("n1:8"), |lab, day| lab.job("nightly", day * 1000, 600, "user: x, gpus: 4"));
    let lab = (0..100).fold(lab, |lab, number| lab.job("sweep", 3000 + number * 10, 5, "user: x, gpus: 1"));
    let mut run = lab
        .job("nightly", 5000, 600, "user: x, gpus: 4")
        .job("other", 5000, 600, "user: y, time_limit: 1600")
        .run_to(5000);
    run.restart();
    let cell = run.0.scheduler().cell();
    assert_eq!(Vec::from_iter(cell.jobs().map(|job| job.spec.predicted)), [Some(Span::secs(600)), None]);
    assert_eq!(predicted(&mut run, "other"), (Basis::Limit, [83, 1600, 1600]));
}

#[test]
fn a_job_that_has_run_past_the_short_ones_is_taken_for_a_long_one_and_at_last_is_unknown() {
    let lab = [10, 1000, 10, 10]
        .into_iter()
        .zip(0..)
        .fold(Lab::new("n1:8"), |lab, (length, at)| lab.job("long", at * 2000, length, "gpus: 8"));
    let mut run = lab.job("long", 10_000, 9000, "gpus: 8").job("next", 10_000, 1, "gpus: 8").run_to(10_000);
    assert_eq!(predicted(&mut run, "long").1[1], 10);
    assert_eq!(predicted(run.to(10_100), "long").1, [833, 1000, 1200]);
    let (next, (_, forecast_then)) = (run.id("next"), forecast(&run));
    assert_eq!(
        (forecast_then.likely.starts[&next].at, forecast_then.likely.starts[&next].endings_by_basis),
        (Time(11_000_000), [1, 0, 0])
    );
    assert!(predicted(run.to(12_000), "long").1[1] > 2000);
    assert!(forecast(run.to(15_000)).1.range(next).is_none());
    assert_eq!(run.finish().state("next"), "succeeded");
}

#[test]
fn a_job_unlike_any_before_it_has_no_far_end_unless_it_has_a_time_limit() {
    for (keys, far_end) in [("gpus: 8", Span::FOREVER.0 / 1000), ("gpus: 8, time_limit: 500", 500)] {
        let lab = Lab::new("n1:8").jobs("echo", 3, (0, 10), 1, "").job("long", 100, 400, keys);
        let mut run = lab.job("next", 100, 1, "gpus: 8").run_to(100);
        assert!((far_end / 100..=far_end).contains(&predicted(&mut run, "long").1[2]));
        let next = run.id("next");
        assert_eq!(forecast(&run).1.range(next).is_some(), far_end == 500);
    }
}

#[test]
fn a_newcomers_job_is_forecast_to_use_as_much_of_its_limit_as_other_users_do() {
    for (users, start) in [(&["a", "b"][..], 11_000), (&["a", "b", "c"], 2000)] {
        let past = |lab: Lab, user| lab.job("past", 0, 10, &format!("user: {user}, time_limit: 100"));
        let lab = users.iter().fold(Lab::new("n1:8"), past);
        let lab = lab.job("first", 1000, 5000, "user: new, gpus: 8, time_limit: 10000");
        let mut run = lab.job("next", 1000, 1, "user: a, gpus: 8").run_to(1000);
        let next = run.id("next");
        assert_eq!(forecast(&run).1.likely.starts[&next].at, Time(start * 1000), "{users:?}");

        // How soon jobs finish says nothing of a notebook, which stays until it is stopped.
        let notebook = JobSpec { kind: Kind::Notebook, time_limit: Some(Span::secs(100)), ..JobSpec::default() };
        let prediction = Prediction::new(&notebook, &[], &run.0.scheduler().cell().limit_use());
        assert_eq!(prediction.length(RANGE[1]), Span::secs(100));
    }
}

#[test]
fn a_prediction_lets_no_job_backfill() {
    let lab =
        Lab::new("n1:8").job("quick", 0, 5, "gpus: 4").job("running", 10, 500, "gpus: 4, user: y, time_limit: 500");
    let mut run = lab.job("gang", 20, 10, "gpus: 8, user: y").job("again", 30, 5, "gpus: 4").run();
    assert_eq!(run.starts(["gang", "again"]), [510, 520]);
}

#[test]
fn delay_goes_by_the_predicted_run_time() {
    let cluster = "nodes: [{name: near, cpus: 1}, {name: fast, cpus: 1, speed: 2}]
links: [{from: near, to: fast, bandwidth: 80Mbit}]
allocations: [{name: main, queues: [], placement: delay}]";
    let keys = "inputs: [{at: near, size: 1GB}]";
    let mut run = Lab::of(cluster).job("unknown", 0, 20, keys).job("known", 1000, 20, keys).run();
    assert_eq!([run.node("unknown"), run.node("known")], ["fast", "near"]);
}

#[test]
fn a_backtest_scores_each_prediction_against_what_followed() {
    let lab = Lab::new("n1:8").jobs("j", 40, (0, 90), 100, "gpus: 8, time_limit: 1000");
    let scenario = allot_api::parse::yaml::<allot_api::cluster::ClusterFile>(&lab.text(), "it").unwrap().into();
    let found = Backtest::run(&scenario, |simulation| simulation.run(|_, _| {})).unwrap();
    assert_eq!((found.against_time_limit.jobs, found.against_last_two.jobs, found.waits.jobs), (40, 38, 39));
    assert!((found.against_time_limit.baseline - 10f64.ln()).abs() < 1e-9 && found.against_time_limit.ours < 0.5);
    assert!(found.waits.held > 0.9 && found.waits.median_error < 1.0);
}

#[test]
fn a_service_ends_only_at_its_limit_and_a_cancelled_job_teaches_nothing() {
    let lab = Lab::new("n1:8").job("slip", 0, 900, "").event(5, "cancel: slip");
    let mut run = lab
        .job("service", 10, 900, "gpus: 8, restart: always, time_limit: 100")
        .job("next", 10, 1, "after_any: service")
        .run_to(10);
    let next = run.id("next");
    assert_eq!(
        (forecast(&run).1.likely.starts[&next].at, predicted(&mut run, "next").0),
        (Time(110_000), Basis::Nothing)
    );
}
