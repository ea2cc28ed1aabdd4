//! Squaring the workers that earlier servers left with a database that may be older than they are, as after a restore.

use std::time::Duration;

use allot_core::directive::Report;
use allot_core::job::{Job, Phase, WorkerEnd};
use allot_core::{Span, Time, WorkerId};
use allot_executor::StopIntent;
use tokio::sync::mpsc::UnboundedReceiver;

use super::EngineState;

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the reports to begin with.
pub async fn adopt(state: &EngineState, reports: &mut UnboundedReceiver<Report>, last_commit: Time) -> Vec<Report> {
    let (cell, executor) = (state.scheduler.cell(), &state.executor);
    let Some(mut unwanted) = executor.adopted_workers() else { return Vec::new() };

    // An unwanted worker must be gone before its job is placed, or it would be taken for the new attempt, on other GPUs.
    let is_wanted =
        |id: &WorkerId| cell.job(id.job).and_then(Job::attempt).is_some_and(|open| open.number == id.attempt);
    unwanted.retain(|id| !is_wanted(id));
    for &worker in &unwanted {
        executor.ensure_stopped(worker, Span::ZERO, StopIntent::Disruption);
    }
    let mut heard = Vec::new();
    while !unwanted.is_empty() {
        let report = tokio::select! {
            biased;
            report = reports.recv() => report,
            () = state.clock.sleep(STOP_TIMEOUT) => None,
        };
        let Some(report) = report else { break };
        if let Report::Ended { worker, .. } = report {
            unwanted.retain(|&id| id != worker);
        }
        heard.push(report);
    }

    // A worker that has vanished ended at a time that nobody knows any more, and the days since must not be billed.
    for (id, worker) in cell.jobs().flat_map(Job::live_workers) {
        if worker.phase == Phase::Running && !executor.knows(id) {
            let end = WorkerEnd::Lost("no trace of its process is left".to_owned());
            heard.push(Report::Ended { worker: id, at: last_commit, end });
        }
    }
    heard
}
