//! What submitting a job would do, and how it could start sooner.

use std::time::Instant;

use allot_api::forecast::{Alternative, DryRun, RunTime};
use allot_api::status::{JobFacts, WorkerStatus, timestamp};
use allot_core::cell::{Cell, ShadowTime, ShadowTimes};
use allot_core::job::{Job, State, StopCause};
use allot_core::layout::{Defaults, QueueKind};
use allot_core::scheduler::Request;
use allot_core::{JobId, Refusal, Span, Time};
use allot_sim::forecast::{Forecaster, Start};

use super::{BUDGET, Forecasts, estimate};
use crate::engine::{EngineState, Failure, NewJob};

const MAX_QUEUES: usize = 8;
/// A time limit that is suggested still backfills if the job is submitted this much later.
const TIME_TO_ACT: Span = Span::secs(60);

/// Submits the job to a copy of the state. Returns the copy, and the job or its first member.
fn submitted(
    state: &EngineState,
    new: NewJob,
    ended: &impl Fn(JobId) -> Vec<State>,
) -> Result<(EngineState, Job), Failure> {
    let mut trial = state.trial();
    let id = trial.admit(new, ended)?;
    let cell = trial.scheduler.cell();
    let finished = &trial.scheduler.cell().outbox().finished;
    let first =
        cell.members(id).next().into_iter().chain(finished.iter().map(|job| &**job).filter(|job| job.id.root() == id));
    let job = first.min_by_key(|job| job.id).cloned().ok_or_else(|| Refusal::no_such_job(id))?;
    Ok((trial, job))
}

/// Returns the time limits with which the job could backfill ahead of each reservation in its queue, longest first.
fn backfilling_limits(state: &EngineState, job: &Job) -> Vec<Span> {
    let cell = state.scheduler.cell();
    let mut shadow_times = ShadowTimes::default();
    let limits = cell.reservers(job.spec.queue).filter_map(|owner| {
        let ShadowTime::At(start) = shadow_times.of(cell, owner, state.now) else { return None };
        let slack = start - state.now;
        let left = slack.0 - TIME_TO_ACT.0.min(slack.0 / 4);
        let step = if slack > Span::secs(600) { 60_000 } else { 1000 };
        Some(Span(left - left % step)).filter(|&limit| Span::ZERO < limit && limit < job.time_limit())
    });
    let mut limits: Vec<_> = limits.collect();
    limits.sort_unstable_by(|a, b| b.cmp(a));
    limits.dedup();
    limits
}

/// Returns variants of the request that might start sooner, each with the flags that differ. Admission refuses some of
/// them later.
fn variants(state: &EngineState, request: &Request, job: &Job) -> Vec<(String, Request)> {
    let layout = state.scheduler.cell().layout();
    let home = job.spec.queue;
    let mut others: Vec<_> =
        layout.queues().filter(|&(id, _)| id != home && layout.may_use(&job.spec.workspace, id)).collect();
    others.sort_by_key(|(_, queue)| (queue.allocation != layout[home].allocation, queue.kind != QueueKind::Shared));
    let elsewhere = others.into_iter().take(MAX_QUEUES).map(|(id, row)| {
        let allocation = layout.allocation_of(id);
        let queue = allocation.has_queues().then(|| row.name.clone());
        let moved = (row.allocation != layout[home].allocation).then(|| format!("--allocation {}", allocation.name));
        let mut flags: Vec<_> = moved.into_iter().chain(queue.iter().map(|name| format!("--queue {name}"))).collect();
        let priority = request.priority.filter(|&named| layout.priority_in(id, request.kind, Some(named)).is_ok());
        flags.extend((priority != request.priority).then(|| "without --priority".to_owned()));
        let destination = Defaults { allocation: Some(allocation.name.clone()), queue };
        (flags.join(" "), Request { destination, priority, ..request.clone() })
    });
    let may_begin_to_borrow = layout[home].kind != QueueKind::Shared && state.scheduler.cell().as_guest(job).is_none();
    let borrowing =
        may_begin_to_borrow.then(|| ("--borrow".to_owned(), Request { borrow: Some(true), ..request.clone() }));
    let shorter = backfilling_limits(state, job).into_iter().take(2);
    let shorter =
        shorter.map(|limit| (format!("--time-limit {limit}"), Request { time_limit: Some(limit), ..request.clone() }));
    shorter.chain(borrowing).chain(elsewhere).collect()
}

/// Returns the variants that are forecast to start before `to_beat`, soonest first.
fn alternatives(
    state: &EngineState,
    new: &NewJob,
    job: &Job,
    to_beat: Time,
    ended: &impl Fn(JobId) -> Vec<State>,
) -> Vec<Alternative> {
    let variants = variants(state, &new.request, job);
    let budget = BUDGET / 5 / variants.len().max(1) as u32;
    let sooner = variants.into_iter().filter_map(|(change, request)| {
        let (trial, job) = submitted(state, new.clone().with_request(request), ended).ok()?;
        let future = Forecaster::new(&trial.scheduler, state.now).likely(&[job.id], Some(budget));
        let start = future.starts.get(&job.id).filter(|start| start.at + Span::secs(1) <= to_beat)?;
        let JobFacts { allocation, queue, priority, time_limit, .. } =
            JobFacts::new(&job, trial.scheduler.cell().layout(), None);
        let estimated_start = timestamp(start.at);
        let victims = estimate::victims(Some(start));
        Some(Alternative { change, allocation, queue, priority, time_limit, estimated_start, victims })
    });
    let mut sooner: Vec<_> = sooner.collect();
    sooner.sort_by_key(|alternative| alternative.estimated_start);
    sooner
}

/// Plans for a small part of the budget. Returns whether that was enough.
fn plan_briefly(state: &mut EngineState) -> bool {
    let deadline = Instant::now() + BUDGET / 5;
    state.scheduler.plan_until(state.now, &|| Instant::now() >= deadline)
}

/// Returns the jobs that the first member will evict, followed by those that any member has evicted at once.
fn victims(cell: &Cell, array: JobId, start: Option<&Start>) -> Vec<String> {
    let is_victim = |other: &&Job| {
        let stop = other.attempt().and_then(|attempt| attempt.stop.as_ref());
        stop.is_some_and(|stop| matches!(stop.cause, StopCause::Evict(Some(by)) if by.root() == array))
    };
    let first = start.map_or(&[][..], |start| &start.victims);
    let others = cell.jobs().filter(is_victim).map(|other| other.id).filter(|id| !first.contains(id));
    first.iter().copied().chain(others).map(|id| id.to_string()).collect()
}

fn dry_run(mut state: EngineState, new: NewJob, ended: impl Fn(JobId) -> Vec<State>) -> Result<DryRun, Failure> {
    let now = state.now;
    plan_briefly(&mut state);
    let (mut trial, job) = submitted(&state, new.clone(), &ended)?;
    let forecaster = Forecaster::new(&trial.scheduler, now);
    let awaited: Vec<_> = forecaster.waiting().into_iter().filter(|&id| id == job.id).collect();
    let forecast = forecaster.forecast(&awaited, Some(BUDGET * 3 / 5));
    let start = forecast.likely.starts.get(&job.id);
    let predicted_run_time = RunTime::new(trial.scheduler.cell(), &job, now);

    let is_planned = plan_briefly(&mut trial);
    let waiting = trial.scheduler.explain(job.id, now);
    let cell = trial.scheduler.cell();
    let layout = trial.scheduler.cell().layout();
    let finished = cell.outbox().finished.iter().map(|ended_job| &**ended_job).find(|ended_job| ended_job.id == job.id);
    let planned = cell.job(job.id).or(finished).unwrap_or(&job);
    let JobFacts { workspace, allocation, queue, priority, reason, workers: worker_count, size, time_limit, .. } =
        JobFacts::new(planned, layout, waiting);
    let to_beat = start.map_or(Time::NEVER, |start| start.at);
    let victims = victims(cell, job.id.root(), start);
    let mut warnings = allot_api::status::warnings(&job, layout);
    if !is_planned && !victims.is_empty() {
        warnings.push("there was no time to place every member, so it may evict more jobs than these".to_owned());
    }
    Ok(DryRun {
        worker_count,
        size,
        time_limit,
        starts_now: planned.attempt().is_some(),
        borrowed: start.is_some_and(|start| start.is_borrowed),
        workers: start
            .iter()
            .flat_map(|start| &start.placement)
            .map(|placement| WorkerStatus::at(placement, layout))
            .collect(),
        victims,
        start: estimate::of(&forecast, job.id, reason.as_ref(), now),
        alternatives: if to_beat > now && !awaited.is_empty() {
            alternatives(&state, &new, &job, to_beat, &ended)
        } else {
            Vec::new()
        },
        predicted_run_time,
        run_time_unknown: RunTime::why_unknown(state.scheduler.cell(), &job),
        warnings,
        workspace,
        allocation,
        queue,
        priority,
        reason,
    })
}

impl Forecasts {
    pub async fn try_submission(&self, new: NewJob) -> Result<DryRun, Failure> {
        let ended = new.ended_dependencies(&self.engine.reader).await?;
        self.run_on_copy(&self.submissions, |state| dry_run(state, new, ended)).await
    }
}
