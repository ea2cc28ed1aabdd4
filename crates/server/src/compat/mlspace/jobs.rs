//! Routes for jobs. A job's name is our id for it.

use allot_api::control::Resubmission;
use allot_api::error::ErrorCode;
use allot_api::status::{Amounts, JobStatus, timestamp};
use allot_api::value::Moment;
use allot_core::job::{Job, Kind, Phase, State as JobState, WorkerEnd};
use allot_core::layout::Layout;
use allot_core::{JobId, Refusal, Time};
use allot_executor::now;
use allot_store::{Filter, StoredJob};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::launch::Submission;
use super::names::{self, uuid};
use super::{Member, Query};
use crate::access::{Caller, Right};
use crate::engine::{Failure, NewJob, Source};
use crate::http::error::{ApiError, Reply};
use crate::http::extract::{Body, Id, Names};
use crate::http::{App, AppState};

/// The most entries in a list. It is also what the client asks for by default.
pub const LONGEST_LIST: usize = 6000;
const FILTERS: &str = "region limit offset status allocation_name queue_id start_date end_date job_author";
/// All of ML Space's statuses, including some that allot never reports.
const STATUSES: &str =
    "Pending Running Completing Completed Succeeded Failed Stopped Deleted Terminated Terminating Restarting";

/// Returns ML Space's name for a state. A stopping job counts as running, because it still prints and the client
/// follows a log only while its job is running.
pub fn status_name(state: JobState) -> &'static str {
    match state {
        JobState::Pending | JobState::Starting => "Pending",
        JobState::Running | JobState::Stopping => "Running",
        JobState::Succeeded => "Completed",
        JobState::Cancelled => "Stopped",
        JobState::Preempted => "Terminated",
        JobState::Failed | JobState::TimedOut | JobState::Expired => "Failed",
    }
}

fn seconds(time: Time) -> u64 {
    time.0 / 1000
}

pub fn gpu_count(job: &Job) -> u64 {
    Amounts::from(job.spec.shape.total()).gpus.ceil() as u64
}

impl AppState {
    async fn accept(&self, job: NewJob) -> Reply<Value> {
        let warnings = job.details.translation.clone().map(|translation| translation.warnings).unwrap_or_default();
        // Over TLS the client repeats a request that gets a 5xx, and nothing tells a repeat from another job.
        let id = self.engine.submit(job).await.map_err(|failure| match failure {
            Failure::Store(_) => ApiError::new(
                StatusCode::CONFLICT,
                ErrorCode::Database,
                format!("{failure}; first see whether the job is listed"),
            ),
            other => other.into(),
        })?;
        Ok(Json(
            json!({"job_name": id.to_string(), "status": "Pending", "created_at": seconds(now()), "warnings": warnings}),
        ))
    }

    async fn visible_job(&self, caller: &Caller, id: JobId) -> Result<StoredJob, ApiError> {
        let stored = self.jobs.job_for(caller, id).await?;
        caller.must(Right::SeeJob(&stored.job.spec))?;
        Ok(stored)
    }

    async fn visible_status(&self, caller: &Caller, id: JobId) -> Result<JobStatus, ApiError> {
        Ok(self.jobs.status_from(self.visible_job(caller, id).await?, id).await?)
    }

    /// Calls `visit` for each matching job that the caller may see, newest first. Runs of notebooks are left out.
    async fn each_job(
        &self,
        caller: &Caller,
        filter: Filter,
        mut visit: impl FnMut(&StoredJob, &Layout) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut filter = Filter { within: caller.scope(true), newest_first: true, ..filter };
        loop {
            let page = self.engine.reader.jobs(&filter, LONGEST_LIST).await?;
            let layout = self.engine.read(|state| Ok(state.scheduler.cell().layout().clone())).await?;
            for stored in page.iter().filter(|stored| stored.job.spec.kind == Kind::Job) {
                visit(stored, &layout)?;
            }
            let Some(last) = page.last() else { return Ok(()) };
            filter.after = Some(last.job.id);
        }
    }

    async fn live_in_queue(
        &self,
        caller: &Caller,
        queue: &str,
        visit: impl FnMut(&StoredJob, &Layout) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let layout = caller.layout();
        let queue = names::queue(caller, queue)?;
        let allocation = Some(layout.allocation_of(queue).name.clone());
        let queue = Some(layout[queue].name.clone());
        self.each_job(caller, Filter { only_live: true, allocation, queue, ..Filter::default() }, visit).await
    }
}

pub async fn submit(State(app): App, member: Member, Body(job): Body<Submission>) -> Reply<Value> {
    let (file, translation) = app.translate(&member, job)?;
    app.accept(app.engine.prepare(&member.0, file, Source::Translated(translation)).await?).await
}

#[derive(Deserialize)]
pub struct Named {
    job_name: String,
}

pub async fn restart(State(app): App, caller: Caller, Body(Named { job_name }): Body<Named>) -> Reply<Value> {
    let copy = app.jobs.copy(&caller, job_name.parse()?, Resubmission::default()).await?;
    app.accept(copy.job).await
}

pub async fn status(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    let job = app.visible_status(&caller, id).await?;
    let second = |at: Option<jiff::Timestamp>| at.map_or(0, |at| at.as_second());
    Ok(Json(json!({
        "uid": uuid("job", &job.facts.id),
        "job_name": job.facts.id,
        "status": status_name(job.facts.state.parse()?).to_lowercase(),
        "created_at": job.submitted_at.as_second(),
        "pending_at": job.submitted_at.as_second(),
        "running_at": second(job.attempts.last().map(|last| last.started_at)),
        "completed_at": second(job.ended_at),
        "reason": job.facts.reason.map(|reason| reason.message),
        "warnings": job.warnings,
    })))
}

pub async fn kill(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    app.jobs.cancel(&caller, &id.into()).await?;
    Ok(Json(json!({"job_name": id.to_string(), "status": "deleted", "deleted_at": seconds(now()).to_string()})))
}

fn item(StoredJob { job, request, .. }: &StoredJob, layout: &Layout) -> Result<Value, Failure> {
    let file = request.details().unwrap_or_default();
    let spec = &job.spec;
    let allocation = layout.allocation_of(job.spec.queue);
    let ran: u64 = job
        .attempts
        .iter()
        .map(|attempt| (attempt.result.as_ref().map_or_else(now, |end| end.at) - attempt.started).0)
        .sum();
    let ended = job.ending.as_ref().map(|ending| ending.at);
    let started = job.attempts.last().map(|last| last.started);
    Ok(json!({
        "uid": uuid("job", &job.id.to_string()),
        "job_name": job.id.to_string(),
        "status": status_name(job.state()),
        "region": names::region(allocation),
        "instance_type": file.instance_type.unwrap_or_default(),
        "job_desc": file.description.unwrap_or_default(),
        "job_author": spec.user,
        "created_dt": timestamp(spec.submitted),
        "updated_dt": timestamp(ended.or(started).unwrap_or(spec.submitted)),
        "completed_dt": ended.map(timestamp),
        // The allocation is what is billed.
        "cost": "0",
        "gpu_count": gpu_count(job),
        "duration": format!("{}s", ran / 1000),
        "namespace": spec.workspace,
        "queue_name": layout[spec.queue].name,
        "queue_id": names::queue_uuid(layout, spec.queue),
        "allocation_name": allocation.name,
        "allocation_id": uuid("allocation", &allocation.name),
    }))
}

pub async fn list(State(app): App, Member(caller, workspace): Member, query: Query) -> Reply<Value> {
    for (key, _) in &query.0 {
        Query::check_among("filter", key, FILTERS)?;
    }
    for status in query.all("status") {
        Query::check_among("status", status, STATUSES)?;
    }
    caller.must_know(query.one("allocation_name"), None)?;
    let moment = |key| Ok::<_, Refusal>(query.one(key).map(str::parse::<Moment>).transpose()?.map(|moment| moment.0));
    let from = moment("start_date")?;
    let to = moment("end_date")?;
    let page = query.page()?;
    let queue = query.one("queue_id").map(|id| names::queue(&caller, id)).transpose()?;
    let mut count = 0;
    let mut jobs = Vec::new();
    let filter = Filter { workspace: Some(workspace), live_since: from, ..Filter::default() };
    let visit = |stored: &StoredJob, layout: &Layout| {
        let spec = &stored.job.spec;
        let allocation = layout.allocation_of(stored.job.spec.queue);
        if query.matches("status", status_name(stored.job.state()))
            && query.matches("job_author", &spec.user)
            && query.matches("allocation_name", &allocation.name)
            && names::is_in(allocation, query.one("region"))
            && queue.is_none_or(|queue| queue == spec.queue)
            && from.is_none_or(|from| from <= spec.submitted)
            && to.is_none_or(|to| spec.submitted <= to)
        {
            if page.contains(&count) {
                jobs.push(item(stored, layout)?);
            }
            count += 1;
        }
        Ok(())
    };
    app.each_job(&caller, filter, visit).await?;
    Ok(Json(json!({"count": count, "jobs": jobs})))
}

pub async fn in_queue(State(app): App, caller: Caller, Names(queue): Names<String>) -> Reply<Value> {
    let mut jobs = Vec::new();
    app.live_in_queue(&caller, &queue, |stored, layout| item(stored, layout).map(|item| jobs.push(item))).await?;
    Ok(Json(json!({"jobs": jobs})))
}

/// Describes the workers of a job's last attempt as pods.
fn pods_of(job: &Job, layout: &Layout) -> Vec<Value> {
    let Some(attempt) = job.attempts.last() else { return Vec::new() };
    let ended = attempt.result.as_ref().map(|result| result.at);
    let pods = attempt.workers.iter().enumerate().map(|(number, worker)| {
        let status = match &worker.phase {
            Phase::Starting => "Pending",
            Phase::Running => "Running",
            Phase::Ended(WorkerEnd::Exited { signalled: true, .. } | WorkerEnd::NeverLaunched) => "Stopped",
            Phase::Ended(WorkerEnd::Exited { code: 0, .. }) => "Completed",
            Phase::Ended(_) => "Failed",
        };
        json!({
            "uid": uuid("pod", &format!("{}/{}/{number}", job.id, attempt.number)),
            "job_name": job.id.to_string(),
            "job_version": number.checked_sub(1).map_or("mpimaster-0".to_owned(), |number| format!("mpiworker-{number}")),
            "node_name": layout[worker.placement.node].machine.name,
            "duration": (ended.unwrap_or_else(now) - attempt.started).0 / 1000,
            "status": status,
            "reason": attempt.result.as_ref().and_then(|result| result.cause.as_ref()),
            "running_at": timestamp(attempt.started),
            "completed_at": ended.map(timestamp),
            "updated_at": timestamp(ended.unwrap_or(attempt.started)),
        })
    });
    pods.collect()
}

pub async fn pods(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    let job = app.visible_job(&caller, id).await?.job;
    Ok(Json(json!({"pods": app.engine.read(move |state| Ok(pods_of(&job, state.scheduler.cell().layout()))).await?})))
}

pub async fn pods_in_queue(State(app): App, caller: Caller, Names(queue): Names<String>) -> Reply<Value> {
    let mut pods = Vec::new();
    let visit = |StoredJob { job, .. }: &StoredJob, layout: &Layout| {
        if job.attempt().is_some() {
            pods.extend(pods_of(job, layout));
        }
        Ok(())
    };
    app.live_in_queue(&caller, &queue, visit).await?;
    Ok(Json(json!({"pods": pods})))
}

pub async fn nodes(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    let workers = app.visible_status(&caller, id).await?.attempts.pop().into_iter().flat_map(|last| last.facts.workers);
    Ok(Json(json!({"node_names": workers.map(|worker| worker.node).collect::<std::collections::BTreeSet<_>>()})))
}

pub async fn params(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    let StoredJob { job, request, .. } = app.visible_job(&caller, id).await?;
    let file = request.file().unwrap_or_default();
    let details = request.details()?;
    Ok(Json(match &details.translation {
        Some(translation) => serde_json::from_str(&translation.source)?,
        None => json!({
            "script": shlex::try_join(details.argv.iter().map(String::as_str)).ok(),
            "type": "binary",
            "base_image": file.image,
            "instance_type": file.instance_type,
            "n_workers": job.spec.shape.workers(),
            "processes_per_worker": 1,
            "job_desc": file.description,
            "allocation_name": file.allocation,
            "queue_name": file.queue,
            "priority_class": file.priority,
        }),
    }))
}

pub async fn preemptors(State(app): App, caller: Caller, Id(id): Id) -> Reply<Value> {
    let mut preemptors = Vec::new();
    for by in app.visible_status(&caller, id).await?.attempts.into_iter().filter_map(|attempt| attempt.facts.evicted_by)
    {
        let job = match app.jobs.status_for(&caller, by.parse()?).await {
            // The preemptor's record has expired.
            Err(Failure::Refused(_)) => continue,
            status => status?.facts,
        };
        let kind = if job.kind == "notebook" { "notebook" } else { "job" };
        preemptors.push(json!({"id": uuid("job", &by), "name": by, "priority": job.priority, "type": kind}));
    }
    Ok(Json(json!({"preemptors": preemptors})))
}
