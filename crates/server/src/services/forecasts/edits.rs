//! What a change of configuration would do to the jobs in hand.

use allot_api::admin::Applied;
use allot_core::cell::{Cell, Feasibility};
use allot_core::job::Job;
use allot_core::{JobId, Span, Time};
use allot_sim::forecast::{Forecaster, Future};

use super::{BUDGET, Forecasts};
use crate::access::{Caller, Right};
use crate::engine::{EngineState, Failure};

/// A start that moves by less has not moved.
const SAME_TIME: Span = Span::secs(1);

fn future(state: &EngineState) -> Future {
    let forecaster = Forecaster::new(&state.scheduler, state.now);
    forecaster.likely(&forecaster.waiting(), Some(BUDGET / 2))
}

fn could_start(cell: &Cell, job: &Job) -> bool {
    cell.layout().may_use(&job.spec.workspace, job.spec.queue)
        && cell.feasibility(job.spec.queue, &job.spec.shape) == Feasibility::Possible
}

fn add_effects(applied: &mut Applied, caller: &Caller, states: [&EngineState; 2]) {
    let ([before, after], [old, new], now) =
        (states.map(future), states.map(|state| state.scheduler.cell()), states[0].now);
    let is_seen = |job: &&Job| caller.may(Right::SeeOutline(&job.spec));
    let start = |future: &Future, id: JobId| future.starts.get(&id).map_or(Time::NEVER, |start| start.at);
    for job in old.jobs().filter(|job| job.is_pending() && new.job(job.id).is_some()).filter(is_seen) {
        let (was, is, effects) = (start(&before, job.id), start(&after, job.id), &mut applied.effects);
        let has_lost_its_start = was != Time::NEVER && is == Time::NEVER && after.horizon.is_none();
        let list = match () {
            () if is == now && was > now => &mut effects.started,
            () if has_lost_its_start || could_start(old, job) && !could_start(new, job) => &mut effects.stalled,
            () if is < was && is + SAME_TIME <= was.min(before.horizon.unwrap_or(Time::NEVER)) => &mut effects.sooner,
            () if was + SAME_TIME <= is && is != Time::NEVER => &mut effects.later,
            () => continue,
        };
        list.push(job.id.to_string());
    }
    let is_for_a_job = |id: &JobId| after.evictions[id] == now && before.evictions.get(id) != Some(&now);
    let victims = after.evictions.keys().copied().filter(is_for_a_job).filter_map(|id| old.job(id)).filter(is_seen);
    let victims = victims.filter(|job| new.job(job.id).and_then(Job::attempt).is_some_and(|it| it.stop.is_none()));
    applied.evicted.extend(victims.map(|job| job.id.to_string()));
}

impl Forecasts {
    /// `edit` is carried out on a copy.
    pub async fn try_edit(
        &self,
        caller: &Caller,
        edit: impl FnOnce(&mut EngineState) -> Result<Applied, Failure>,
    ) -> Result<Applied, Failure> {
        let tried = self.try_out(&self.edits, |state| {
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
