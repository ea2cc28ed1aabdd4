//! One job's part of a forecast, as the API gives it.

use allot_api::forecast::{StartEstimate, StartRange};
use allot_api::status::{Reason, timestamp};
use allot_core::units::count;
use allot_core::{JobId, Time};
use allot_sim::forecast::{Forecast, Start};

pub fn unknown(cause: &str) -> StartEstimate {
    StartEstimate { estimated_start_basis: Some(cause.to_owned()), ..StartEstimate::default() }
}

pub fn victims(start: Option<&Start>) -> Vec<String> {
    start.iter().flat_map(|start| &start.victims).map(ToString::to_string).collect()
}

/// Says in words what an estimated start is based on.
fn basis(start: &Start) -> String {
    let sources = ["how long similar jobs took", "the stated duration", "the time limit"];
    let parts = start.endings_by_basis.iter().zip(sources).filter(|(jobs, _)| **jobs > 0);
    let parts: Vec<_> = parts.map(|(&jobs, source)| format!("{source}, for {} ahead", count(jobs, "job"))).collect();
    match start.endings_by_basis {
        [0, 0, 0] => "no job has to finish first".to_owned(),
        _ => format!("based on {}", parts.join(", and on ")),
    }
}

/// Returns a job's estimated start, or the reason why it has none.
pub fn of(forecast: &Forecast, id: JobId, reason: Option<&Reason>, now: Time) -> StartEstimate {
    let Some((start, [earliest, latest])) = forecast.likely.starts.get(&id).zip(forecast.range(id)) else {
        return unknown(match reason.map(|reason| &*reason.code) {
            Some("held") => "it is held",
            Some("left_to_scheduler") => "its own scheduler decides",
            Some("over_budget") => "it waits for its budget to be renewed or raised",
            Some("scaling_up") => "it waits for new nodes",
            Some("never_fits" | "nodes_down") => "it does not fit the nodes that take work",
            _ if forecast.likely.ended.contains(&id) => "it is expected to expire or be cancelled before it can start",
            _ if forecast.likely.horizon.is_some() => "it lies beyond what a forecast has time to work out",
            Some("dependency") => "a job that it waits for has no end in sight",
            Some("backing_off") => "its next try may fare no better than its last",
            _ if reason.is_some_and(|reason| !reason.blockers.is_empty()) => {
                "it waits for jobs that have no time limit, and no history of their like to go by"
            }
            _ => "what holds it up has no end in sight",
        });
    };
    let moment = |at: Time| timestamp(at.max(now));
    StartEstimate {
        estimated_start: Some(moment(start.at)),
        estimated_start_range: Some(StartRange {
            earliest: moment(earliest),
            latest: (latest != Time::NEVER).then(|| moment(latest)),
        }),
        estimated_start_basis: Some(basis(start)),
    }
}
