//! Stops the jobs that have printed nothing for their `max_silence`. A restart of the server starts that time afresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::job::State;
use allot_core::{JobId, Span, WorkerId};

use crate::engine::{EngineState, Failure, Handle};

const POLL_EVERY: Duration = Duration::from_secs(1);

/// A job and the number of its attempt.
type Run = (JobId, u32);

/// Returns the running attempts that have a `max_silence`, each with that limit and its number of workers.
fn watched_runs(state: &mut EngineState) -> Result<Vec<(Run, Span, u32)>, Failure> {
    let cell = state.scheduler.cell();
    let is_live = |root: &JobId| cell.members(*root).next().is_some();
    if !state.silence_watched.iter().all(is_live) {
        Arc::make_mut(&mut state.silence_watched).retain(is_live);
    }
    let jobs =
        state.silence_watched.iter().flat_map(|&root| cell.members(root)).filter(|job| job.state() == State::Running);
    Ok(jobs
        .filter_map(|job| Some(((job.id, job.attempt()?.number), job.spec.silence?.limit, job.spec.shape.workers())))
        .collect())
}

/// Returns how many bytes an attempt has printed, or `None` if that is unknown, as when a log has reached its limit.
async fn printed_bytes(engine: &Handle, (job, attempt): Run, workers: u32) -> Option<u64> {
    let mut sum = 0;
    for worker in (0..workers).map(|worker| WorkerId { job, attempt, worker }) {
        sum += Some(engine.executor.log_length(worker).await.ok()?)
            .filter(|&length| length < engine.executor.log_limit())?;
    }
    engine.executor.unavailable().is_none().then_some(sum)
}

/// Polls the log lengths of watched jobs, and stops those whose logs have not grown within their limit.
pub async fn keep_watching(mut engine: Handle) {
    let mut last_output: BTreeMap<Run, (u64, Instant)> = BTreeMap::new();
    while engine.views.wait_for(|view| !view.silence_watched.is_empty()).await.is_ok() {
        tokio::time::sleep(POLL_EVERY).await;
        let mut before = std::mem::take(&mut last_output);
        for (run, limit, workers) in engine.write(watched_runs).await.unwrap_or_default() {
            let limit = Duration::from_millis(limit.0);
            let known = before.remove(&run);
            // A long limit need not be checked each second.
            if let Some(known) = known.filter(|(_, since)| {
                since.elapsed() < limit && since.elapsed().as_secs() % (limit.as_secs() / 20 + 1) != 0
            }) {
                last_output.insert(run, known);
                continue;
            }
            let Some(length) = printed_bytes(&engine, run, workers).await else { continue };
            let since = known.filter(|(known, _)| *known == length).map_or_else(Instant::now, |(_, since)| since);
            last_output.insert(run, (length, since));
            if since.elapsed() >= limit {
                let (job, attempt) = run;
                let stop = move |state: &mut EngineState| {
                    state.scheduler.stop_silent(state.now, job, attempt);
                    Ok(())
                };
                _ = engine.write(stop).await;
            }
        }
    }
}
