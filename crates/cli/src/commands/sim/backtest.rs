//! `allot sim backtest`.

use allot_core::units::fine_duration;
use allot_sim::Scenario;
use allot_sim::forecast::Backtest;
use anyhow::Result;

use super::Progress;
use crate::output;

pub fn run(scenario: &Scenario, json: bool) -> Result<()> {
    let progress = Progress::new(scenario.workload.jobs.len());
    let found = Backtest::run(scenario, |simulation| progress.follow(simulation))?;
    if json {
        return output::json(&found);
    }
    let baselines = [("the time limit", &found.against_time_limit), ("the user's last two", &found.against_last_two)];
    let rows = baselines.into_iter().filter(|(_, errors)| errors.jobs > 0).map(|(name, errors)| {
        [name.to_owned(), errors.jobs.to_string(), format!("{:.2}", errors.ours), format!("{:.2}", errors.baseline)]
    });
    output::table(["RUN TIME AGAINST", "JOBS", "OUR LOG ERROR", "ITS LOG ERROR"], rows)?;
    output::line("")?;
    let rows = [("run time", &found.run_times), ("wait", &found.waits)].map(|(name, ranges)| {
        let [held, below, above] =
            [ranges.held, ranges.below, ranges.above].map(|part| format!("{:.0}%", part * 100.0));
        let width = ranges.median_width.map_or("no far end".to_owned(), fine_duration);
        let [error, truth] = [ranges.median_error, ranges.median_truth].map(fine_duration);
        [name.to_owned(), ranges.jobs.to_string(), ranges.unknown.to_string(), held, below, above, width, error, truth]
    });
    output::table(["RANGE OF", "JOBS", "UNKNOWN", "HELD", "BELOW", "ABOVE", "MEDIAN WIDTH", "ERROR", "TRUTH"], rows)
}
