//! What a change of configuration would do to the jobs that are running or waiting.

use allot_api::admin::Applied;
use allot_api::budget::{BudgetState, BudgetStatus};
use allot_core::cell::{Cell, Feasibility};
use allot_core::job::{Job, Kind};
use allot_core::layout::{Defaults, Layout};
use allot_core::runs::fingerprint;
use allot_core::units::listing;
use allot_core::{JobId, Span, Time};
use allot_sim::forecast::{Forecaster, Future};

use super::{BUDGET, Forecasts};
use crate::access::{Caller, Right};
use crate::engine::{EngineState, Failure};

/// A start time that moves by less than this counts as unchanged.
const SAME_TIME: Span = Span::secs(1);

fn future(state: &EngineState) -> Future {
    let forecaster = Forecaster::new(&state.scheduler, state.now).finishing_the_present();
    forecaster.likely(&forecaster.waiting(), Some(BUDGET / 2))
}

fn could_start(cell: &Cell, job: &Job) -> bool {
    cell.layout().may_use(&job.spec.workspace, job.spec.queue)
        && cell.over_budget(job).is_none()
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

    let goes_on = |job: &&Job| new.job(job.id).and_then(Job::attempt).is_some_and(|attempt| attempt.stop.is_none());
    let has_run = |job: &&Job| !job.is_pending() && !applied.cancelled.contains(&job.id.to_string());
    let stranded = old.jobs().filter(has_run).filter(|job| could_start(old, job) && !could_start(new, job));
    applied.effects.stranded = stranded.filter(is_visible).map(|job| job.id.to_string()).collect();
    let [outside_before, outside] = states.map(|state| {
        state
            .scheduler
            .impact_of(state.scheduler.cell().layout(), true)
            .map(|impact| impact.evicted)
            .unwrap_or_default()
    });
    let overstaying =
        outside.iter().filter(|id| outside_before.binary_search(id).is_err()).filter_map(|&id| old.job(id));
    let overstaying = overstaying.filter(goes_on).filter(is_visible).map(|job| job.id.to_string());
    applied.effects.overstaying = overstaying.filter(|id| !applied.evicted.contains(id)).collect();
    applied.effects.warnings = dangling_defaults(caller, old.layout(), new.layout());
    let [old_alerts, alerts] = states.map(|state| &state.registry.budget_alerts);
    let is_spent = |alert: &BudgetStatus| alert.state == BudgetState::Spent;
    let spent = alerts.iter().filter(|(key, alert)| is_spent(alert) && !old_alerts.get(*key).is_some_and(is_spent));
    applied.effects.warnings.extend(spent.filter(|_| caller.may(Right::Administer)).map(|(_, alert)| alert.warning()));
}

/// Names each workspace whose work would be refused unless it says where to go.
fn dangling_defaults(caller: &Caller, old: &Layout, new: &Layout) -> Vec<String> {
    let has_a_way = |layout: &Layout, name: &str, kind| {
        let workspace = layout.workspaces.get(name);
        workspace.is_some_and(|it| layout.destination(name, &Defaults::default(), it.defaults(kind)).is_ok())
    };
    let visible = new.workspaces.keys().filter(|name| caller.may(Right::SeeWorkspace(name)));
    let warnings = visible.filter_map(|name| {
        let kinds = [(Kind::Job, "jobs"), (Kind::Notebook, "notebooks")].into_iter();
        let lost = Vec::from_iter(kinds.filter(|&(kind, _)| has_a_way(old, name, kind) && !has_a_way(new, name, kind)));
        let what = (!lost.is_empty()).then(|| listing(lost.iter().map(|(_, noun)| noun), "and"))?;
        Some(format!(
            "the default of workspace `{name}` would lead nowhere, so {what} that rely on it would be refused"
        ))
    });
    warnings.collect()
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
            let Applied { changes, cancelled, evicted, effects, .. } = &applied;
            let harm =
                (cancelled, evicted, &effects.stalled, &effects.stranded, &effects.overstaying, &effects.warnings);
            Ok(Applied { fingerprint: Some(fingerprint((changes, harm))), ..applied })
        });
        tried.await
    }
}
