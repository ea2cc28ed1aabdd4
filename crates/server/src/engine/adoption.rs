//! Squaring this machine's workers with a database that may be older than they are, as after a restore.

use std::time::Duration;

use allot_core::cell::Cell;
use allot_core::executor::{Executor, Report};
use allot_core::job::{Phase, WorkerEnd};
use allot_core::{Span, Time, WorkerId};
use allot_local::LocalExecutor;
use tokio::sync::mpsc::UnboundedReceiver;

const STOP_PATIENCE: Duration = Duration::from_secs(10);

/// Returns the reports to begin with. `last_change` is when the database was last written.
pub async fn square(
    cell: &Cell,
    executor: &LocalExecutor,
    reports: &mut UnboundedReceiver<Report>,
    last_change: Time,
) -> Vec<Report> {
    let is_known =
        |id: &WorkerId| cell.job(id.job).and_then(|job| job.attempt()).is_some_and(|it| it.number == id.attempt);
    // One of these must be gone before its job is placed, or it would be taken for the new attempt, on other GPUs.
    let mut strangers = Vec::from_iter(executor.workers().into_iter().filter(|id| !is_known(id)));
    strangers.iter().for_each(|&worker| executor.ensure_stopped(worker, Span::ZERO));
    let mut heard = Vec::new();
    while !strangers.is_empty()
        && let Ok(Some(report)) = tokio::time::timeout(STOP_PATIENCE, reports.recv()).await
    {
        strangers.retain(|id| !matches!(report, Report::Ended { worker, .. } if worker == *id));
        heard.push(report);
    }
    // These ended at a time that nobody knows any more, and the days since must not be billed.
    let workers = cell.jobs().flat_map(|job| job.live_workers());
    let vanished = workers.filter(|(id, worker)| worker.phase == Phase::Running && !executor.knows(*id));
    let end = WorkerEnd::Lost("no trace of its process is left".to_owned());
    heard.extend(vanished.map(|(worker, _)| Report::Ended { worker, at: last_change, end: end.clone() }));
    heard
}
