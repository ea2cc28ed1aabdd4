//! What a change of configuration would do to the jobs that are running or waiting.

use allot_api::admin::Applied;
use allot_core::cell::{Cell, Feasibility};
use allot_core::job::Job;
use allot_core::{JobId, Span, Time};
use allot_sim::forecast::{Forecaster, Future};

use super::{BUDGET, Forecasts};
use crate::access::{Caller, Right};
use crate::engine::{EngineState, Failure};

/// A start time that moves by less than this counts as unchanged.
const SAME_TIME: Span = Span::secs(1);

fn future(state: &EngineState) -> Future {
    let forecaster = Forecaster::new(&state.scheduler, state.now);
    forecaster.likely(&forecaster.waiting(), Some(BUDGET / 2))
}

fn could_start(cell: &Cell, job: &Job) -> bool {
    cell.layout().may_use(&job.spec.workspace, job.spec.queue)
        && cell.feasibility(job.spec.queue, &job.spec.shape) == Feasibility::Possible
}

/// Compares the forecasts for the states before and after an edit, and lists the jobs that it affects.
fn add_effects(applied: &mut Applied, caller: &Caller, states: [&EngineState; 2]) {
    let [before, after] = states.map(future);
    let [old, new] = states.map(|state| state.scheduler.cell());
    let now = states[0].now;
    let is_visible = |job: &&Job| caller.may(Right::SeeOutline(&job.spec));
    let start = |future: &Future, id: JobId| future.starts.get(&id).map_or(Time::NEVER, |start| start.at);
    for job in old.jobs().filter(|job| job.is_pending() && new.job(job.id).is_some()).filter(is_visible) {
        let old_start = start(&before, job.id);
        let new_start = start(&after, job.id);
        let effects = &mut applied.effects;
        let has_lost_its_start = old_start != Time::NEVER && new_start == Time::NEVER && after.horizon.is_none();
        let list = if new_start == now && old_start > now {
            &mut effects.started
        } else if has_lost_its_start || could_start(old, job) && !could_start(new, job) {
            &mut effects.stalled
        } else if new_start < old_start && new_start + SAME_TIME <= old_start.min(before.horizon.unwrap_or(Time::NEVER))
        {
            &mut effects.sooner
        } else if old_start + SAME_TIME <= new_start && new_start != Time::NEVER {
            &mut effects.later
        } else {
            continue;
        };
        list.push(job.id.to_string());
    }
    let is_newly_evicted = |id: &JobId| after.evictions[id] == now && before.evictions.get(id) != Some(&now);
    let victims =
        after.evictions.keys().copied().filter(is_newly_evicted).filter_map(|id| old.job(id)).filter(is_visible);
    let victims =
        victims.filter(|job| new.job(job.id).and_then(Job::attempt).is_some_and(|attempt| attempt.stop.is_none()));
    applied.evicted.extend(victims.map(|job| job.id.to_string()));
}

impl Forecasts {
    /// Runs `edit` on a copy of the state, and returns its changes with their effects on jobs.
    pub async fn try_edit(
        &self,
        caller: &Caller,
        edit: impl FnOnce(&mut EngineState) -> Result<Applied, Failure>,
    ) -> Result<Applied, Failure> {
        let tried = self.run_on_copy(&self.edits, |state| {
            let mut trial = state.trial();
            let mut applied = Applied { dry_run: true, ..edit(&mut trial)? };
            if !applied.changes.is_empty() {
                add_effects(&mut applied, caller, [&state, &trial]);
            }
            Ok(applied)
        });
        tried.await
    }
}
