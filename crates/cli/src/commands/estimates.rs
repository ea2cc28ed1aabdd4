//! Forecasts, in words.

use allot_api::forecast::{MeasuredUse, RunTime, StartEstimate};
use allot_core::units::{bytes, count};
use jiff::Timestamp;

use crate::output::{duration, text};

/// Formats a moment as `now` or `in 5m`.
pub fn from_now(moment: Timestamp) -> String {
    match moment.duration_since(Timestamp::now()).as_secs_f64().round() {
        ..1.0 => "now".to_owned(),
        seconds => format!("in {}", duration(seconds)),
    }
}

/// Formats an estimate as `in 5m (earliest in 2m, latest in 9m); based on ...`. Empty for a job that is not waiting.
pub fn start(estimate: &StartEstimate) -> String {
    let Some(basis) = &estimate.estimated_start_basis else { return String::new() };
    let Some((start, range)) = estimate.estimated_start.zip(estimate.estimated_start_range) else {
        return format!("unknown, since {basis}");
    };
    let [likely, earliest] = [start, range.earliest].map(from_now);
    match range.latest.map(from_now) {
        Some(latest) if latest == earliest => format!("{likely}; {basis}"),
        Some(latest) => format!("{likely} (earliest {earliest}, latest {latest}); {basis}"),
        None => format!("{likely} (earliest {earliest}, with no latest in sight); {basis}"),
    }
}

/// Formats an estimate for a table, as `starts in 5m`.
pub fn short_start(estimate: &StartEstimate) -> String {
    match (estimate.estimated_start, estimate.estimated_start_range.and_then(|range| range.latest)) {
        (None, _) => "start unknown".to_owned(),
        (Some(at), None) => format!("starts {} or later", from_now(at)),
        (Some(at), Some(_)) => format!("starts {}", from_now(at)),
    }
}

pub fn run_time(prediction: &Option<RunTime>, why_unknown: &Option<String>) -> String {
    let Some(RunTime { low, median, high, basis, runs, alike_runs }) = prediction else {
        return text(&why_unknown.as_ref().map(|cause| format!("an unknown time, since {cause}")));
    };
    let [low, median, high] = [low, median, high].map(|seconds| duration(seconds.ceil()));
    match &**basis {
        "history" => {
            let alike = if *alike_runs == 0 { "none".to_owned() } else { alike_runs.to_string() };
            let runs = count(*runs, "job");
            format!("{median} ({low} to {high}), based on this user's last {runs}, {alike} of them like this one")
        }
        "time_limit" => format!("up to {high}, based on its time limit"),
        _ => format!("{median} ({low} to {high}), based on its expected duration"),
    }
}

pub fn measured(used: &Option<MeasuredUse>) -> String {
    let Some(MeasuredUse { mean_cpus, peak_cpus, peak_memory, gpu_load, .. }) = used else { return String::new() };
    let gpus = text(&gpu_load.map(|load| format!("GPU load {load}%, ")));
    format!("{gpus}CPUs {mean_cpus:.1} (at most {peak_cpus:.1}), memory at most {}", bytes(*peak_memory))
}
