//! Enrolling outside schedulers, and listing them beside the frameworks.

pub mod shared_state;

use std::collections::BTreeSet;

use allot_api::cell::queue_key;
use allot_api::limits;
use allot_api::schedulers::{FrameworkStatus, SchedulerPatch, SchedulerStatus};
use allot_core::edit::check_name;
use allot_core::refusal::quoted;
use allot_core::resources::Resources;
use allot_core::units::{WHOLE, count, listing};
use allot_core::{JobId, Refusal, refuse};

use crate::access::registry::{FrameworkRegistration, OutsideScheduler};
use crate::access::{Caller, Right};
use crate::engine::EngineState;

const NO_CAP: u64 = u64::MAX;

/// Creates or updates an outside scheduler. Returns whether its token is now the new one, whose hash is `hash`.
pub fn set_scheduler(
    state: &mut EngineState,
    caller: &Caller,
    name: &str,
    patch: SchedulerPatch,
    hash: String,
) -> Result<bool, Refusal> {
    check_name("scheduler", name)?;
    let layout = state.scheduler.cell().layout();
    let old = state.registry.schedulers.get(name);
    let workspaces = match (patch.workspaces, old) {
        (Some(named), _) => BTreeSet::from_iter(named),
        (None, Some(old)) => old.workspaces.clone(),
        (None, None) => [layout.only_workspace()?.to_owned()].into(),
    };
    for workspace in &workspaces {
        layout.workspace_named(workspace)?;
    }
    let cell = state.scheduler.cell();
    let mut jobs = cell.delegated_to(name).jobs.iter().map(|&id| &cell[id]);
    if let Some(job) = jobs.find(|job| !workspaces.contains(&job.spec.workspace)) {
        let id = job.id;
        let workspace = &job.spec.workspace;
        refuse!(
            Conflict,
            "job {id} of workspace `{workspace}` is left to scheduler `{name}`; let it end, or cancel it"
        );
    }
    let was = old.map_or(Resources { gpu: NO_CAP, cpu: NO_CAP, memory: NO_CAP }, |old| old.cap);
    let cap = Resources {
        gpu: patch.max_gpus.map_or(was.gpu, |cap| cap.0.unwrap_or(NO_CAP)),
        cpu: patch.max_cpus.map_or(was.cpu, |cap| cap.0.unwrap_or(NO_CAP)),
        memory: patch.max_memory.map_or(was.memory, |cap| cap.0.unwrap_or(NO_CAP)),
    };
    let max_jobs = patch.max_jobs.map(|most| most.0).or(old.map(|old| old.max_jobs)).unwrap_or(limits::DELEGATED_JOBS);
    let kept = old.filter(|_| !patch.new_token).map(|old| old.hash.clone());
    let takes_token = kept.is_none();
    let verb = if old.is_some() { "set" } else { "created" };
    let parent = if takes_token { caller.token.clone() } else { old.and_then(|old| old.parent.clone()) };
    let scheduler = OutsideScheduler { hash: kept.unwrap_or(hash), parent, workspaces, cap, max_jobs };
    if old != Some(&scheduler) {
        let token = if takes_token { ", with a new token" } else { "" };
        state.audit(
            &caller.name,
            format!("{verb} scheduler {name} for {}{token}", listing(&scheduler.workspaces, "and")),
        );
        state.put(name, Some(scheduler));
    }
    Ok(takes_token)
}

/// Deletes an outside scheduler or a Mesos framework, and returns its last status.
pub fn delete_scheduler(
    state: &mut EngineState,
    caller: &Caller,
    name: &str,
    force: bool,
) -> Result<SchedulerStatus, Refusal> {
    let Some(was) = schedulers(state, caller).into_iter().find(|status| status.name == name) else {
        refuse!(NotFound, "there is no scheduler {}; `allot scheduler list` names them", quoted(name));
    };
    if was.jobs > 0 && !force {
        refuse!(
            Conflict,
            "scheduler `{name}` has {}; let them end, or pass --force to cancel them",
            count(was.jobs, "job")
        );
    }
    let cause = format!("{} deleted its scheduler", caller.name);
    cancel_delegated_jobs(state, name, &cause);
    // A framework's stream is closed once its enrolment is seen to have gone.
    if was.framework.is_some() {
        state.put::<FrameworkRegistration>(name, None);
    } else {
        state.put::<OutsideScheduler>(name, None);
    }
    state.audit(&caller.name, format!("deleted scheduler {name}"));
    Ok(was)
}

pub fn cancel_delegated_jobs(state: &mut EngineState, scheduler: &str, cause: &str) {
    let jobs: Vec<JobId> = state.scheduler.cell().delegated_to(scheduler).jobs.iter().rev().copied().collect();
    for id in jobs {
        state.scheduler.cancel(state.now, id, cause);
    }
}

/// Lists the outside schedulers and Mesos frameworks that the caller may see.
pub fn schedulers(state: &EngineState, caller: &Caller) -> Vec<SchedulerStatus> {
    let cell = state.scheduler.cell();
    let status = |name: &str, kind: &str, workspaces: Vec<String>| SchedulerStatus {
        name: name.to_owned(),
        kind: kind.to_owned(),
        workspaces: workspaces.into_iter().filter(|name| caller.may(Right::SeeWorkspace(name))).collect(),
        jobs: cell.delegated_to(name).jobs.len(),
        waiting: cell.delegated_to(name).jobs.iter().filter(|&&id| cell.awaits_its_scheduler(&cell[id])).count(),
        held: cell.delegated_to(name).held.into(),
        max_jobs: limits::DELEGATED_JOBS,
        ..SchedulerStatus::default()
    };
    let if_capped = |cap: u64| (cap != NO_CAP).then_some(cap);
    let outside = state.registry.schedulers.iter().filter(|(_, scheduler)| caller.sees_scheduler(scheduler));
    let outside = outside.map(|(name, scheduler)| SchedulerStatus {
        max_gpus: if_capped(scheduler.cap.gpu).map(|cap| cap as f64 / WHOLE as f64),
        max_cpus: if_capped(scheduler.cap.cpu).map(|cap| cap as f64 / WHOLE as f64),
        max_memory: if_capped(scheduler.cap.memory),
        max_jobs: scheduler.max_jobs,
        ..status(name, "outside", scheduler.workspaces.iter().cloned().collect())
    });
    let frameworks = state
        .registry
        .frameworks
        .iter()
        .filter(|(_, registration)| caller.may(Right::SeeWorkspace(&registration.workspace)));
    let frameworks = frameworks.map(|(id, registration)| SchedulerStatus {
        framework: Some(FrameworkStatus {
            name: registration.name.clone(),
            user: registration.user.clone(),
            queue: queue_key(cell.layout(), registration.queue),
            connected: state.scheduler.market().has_joined(id),
            offered: state.scheduler.market().offered(id).into(),
        }),
        ..status(id, "mesos", vec![registration.workspace.clone()])
    });
    outside.chain(frameworks).collect()
}
