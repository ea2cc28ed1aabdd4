//! Reconciles the workers that earlier servers left with the database, which may be older than they are after a
//! restore.

use std::time::Duration;

use allot_core::directive::Report;
use allot_core::job::{Job, Phase, WorkerEnd};
use allot_core::{Span, Time, WorkerId};
use allot_executor::StopIntent;
use tokio::sync::mpsc::UnboundedReceiver;

use super::EngineState;

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Stops the workers that the database does not know, and marks vanished ones as lost. Returns the first reports for
/// the engine to apply.
pub async fn adopt(state: &EngineState, reports: &mut UnboundedReceiver<Report>, last_commit: Time) -> Vec<Report> {
    let cell = state.scheduler.cell();
    let executor = &state.executor;
    let Some(mut unwanted) = executor.adopted_workers() else { return Vec::new() };

    // An unwanted worker must be gone before its job is placed, or it would be mistaken for the new attempt, on other
    // GPUs.
    let is_wanted =
        |id: &WorkerId| cell.job(id.job).and_then(Job::attempt).is_some_and(|open| open.number == id.attempt);
    unwanted.retain(|id| !is_wanted(id));
    for &worker in &unwanted {
        executor.ensure_stopped(worker, Span::ZERO, StopIntent::Disruption);
    }
    let mut received = Vec::new();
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
        received.push(report);
    }

    // A worker that has vanished ended at a time that nobody knows any more, and the days since must not be billed.
    for (id, worker) in cell.started_jobs().flat_map(Job::live_workers) {
        if worker.phase == Phase::Running && !executor.knows(id) {
            let end = WorkerEnd::Lost("no trace of its process is left".to_owned());
            received.push(Report::Ended { worker: id, at: last_commit, end });
        }
    }
    received
}
