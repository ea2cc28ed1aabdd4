//! Stops the jobs that have printed nothing for their `max_silence`. A restart of the server starts that time afresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::job::State;
use allot_core::{JobId, Span, WorkerId};

use crate::engine::{EngineState, Failure, Handle};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A job and the number of its attempt.
type Run = (JobId, u32);

/// The running ones, each with its limit and its workers.
fn listened_to(state: &mut EngineState) -> Result<Vec<(Run, Span, u32)>, Failure> {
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

/// `None` where that cannot be known, as once a log has reached its limit.
async fn printed(engine: &Handle, (job, attempt): Run, workers: u32) -> Option<u64> {
    let mut sum = 0;
    for worker in (0..workers).map(|worker| WorkerId { job, attempt, worker }) {
        sum += Some(engine.executor.log_length(worker).await.ok()?)
            .filter(|&length| length < engine.executor.log_limit())?;
    }
    engine.executor.unavailable().is_none().then_some(sum)
}

pub async fn keep_listening(mut engine: Handle) {
    let mut heard: BTreeMap<Run, (u64, Instant)> = BTreeMap::new();
    while engine.views.wait_for(|view| !view.silence_watched.is_empty()).await.is_ok() {
        tokio::time::sleep(LOOK_EVERY).await;
        let mut before = std::mem::take(&mut heard);
        for (run, limit, workers) in engine.write(listened_to).await.unwrap_or_default() {
            let limit = Duration::from_millis(limit.0);
            let known = before.remove(&run);
            // A long limit needs no look each second.
            if let Some(known) = known.filter(|(_, since)| {
                since.elapsed() < limit && since.elapsed().as_secs() % (limit.as_secs() / 20 + 1) != 0
            }) {
                heard.insert(run, known);
                continue;
            }
            let Some(length) = printed(&engine, run, workers).await else { continue };
            let since = known.filter(|(known, _)| *known == length).map_or_else(Instant::now, |(_, since)| since);
            heard.insert(run, (length, since));
            if since.elapsed() >= limit {
                let stop = move |state: &mut EngineState| {
                    state.scheduler.stop_silent(state.now, run.0, run.1);
                    Ok(())
                };
                _ = engine.write(stop).await;
            }
        }
    }
}
