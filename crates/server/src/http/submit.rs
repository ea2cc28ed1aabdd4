//! Routes that make jobs.

use allot_api::control::Resubmission;
use allot_api::forecast::DryRun;
use allot_api::job::JobFile;
use allot_api::status::JobStatus;
use allot_core::{JobId, Refusal, refuse};
use allot_executor::lock;
use allot_store::Filter;
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;

use super::error::Reply;
use super::extract::{Body, Id};
use super::{App, AppState};
use crate::access::Caller;
use crate::engine::{Failure, NewJob, Source};
use crate::services::budgets;

const LONGEST_KEY: usize = 255;

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Refusal> {
    match headers.get("idempotency-key").map(|key| key.to_str()) {
        None => Ok(None),
        Some(Ok(key)) if (1..=LONGEST_KEY).contains(&key.len()) => Ok(Some(key.to_owned())),
        Some(_) => refuse!(Invalid, "that Idempotency-Key is not usable; give 1 to {LONGEST_KEY} ASCII characters"),
    }
}

impl AppState {
    async fn submit(&self, caller: &Caller, job: NewJob, headers: &HeaderMap) -> Reply<JobStatus> {
        // Each application master has keys of its own. No header can hold a line break.
        let prefix = caller.master().map(|master| format!("{master}\n")).unwrap_or_default();
        let idempotency_key = idempotency_key(headers)?.map(|key| prefix + &key);
        let longest_detachment = job.details.longest_detachment();
        // A client that goes before the answer drops this future, and its job is the very kind that must be watched.
        let (engine, clients) = (self.engine.clone(), self.clients.clone());
        let submit = async move {
            let id = engine.submit(job.with_key(idempotency_key)).await?;
            _ = longest_detachment.map(|timeout| clients.watch(id, timeout));
            Ok::<_, Failure>(id)
        };
        let id = match longest_detachment {
            Some(_) => tokio::spawn(submit).await.map_err(|_| Failure::Stopping)??,
            None => submit.await?,
        };
        let mut status = self.jobs.status(id).await?;
        if let Some(warning) = self.engine.executor.warning_for(&status) {
            status.warnings.push(warning);
        }
        status.warnings.extend(budgets::warnings(&caller.view.registry, &status.facts.workspace, &caller.name));
        if status.facts.size.gpus == 0.0 && self.is_first_job_beside_gpus(caller, id).await {
            status.warnings.push("this job sees no GPU, since it asks for none; `--gpus 1` gives it one".to_owned());
        }
        Ok(Json(status))
    }

    /// Whether a job is its user's first, on a server that has real GPUs. That is when to say that they must be asked for.
    async fn is_first_job_beside_gpus(&self, caller: &Caller, id: JobId) -> bool {
        if !lock(&self.experienced_users).insert(caller.name.clone()) {
            return false;
        }
        let earlier =
            Filter { user: Some(caller.name.clone()), after: Some(id), newest_first: true, ..Filter::default() };
        caller.layout().nodes().any(|(_, node)| !node.declared && node.machine.gpus > 0)
            && self.engine.reader.jobs(&earlier, 1).await.is_ok_and(|jobs| jobs.is_empty())
    }
}

/// Submits a job. It is on disk before this answers.
#[utoipa::path(
    post, path = "/jobs", request_body = JobFile, responses((status = 200, body = JobStatus)),
    params(("Idempotency-Key" = Option<String>, Header, description = "Repeating a request with the same key returns the same job."))
)]
pub async fn submit(
    State(app): App,
    caller: Caller,
    headers: HeaderMap,
    Body(file): Body<JobFile>,
) -> Reply<JobStatus> {
    app.submit(&caller, app.engine.prepare(&caller, file, Source::Api).await?, &headers).await
}

/// Says when and where a job would start, whom it would evict, and how it could start sooner. It changes nothing.
#[utoipa::path(post, path = "/jobs/dry-run", request_body = JobFile, responses((status = 200, body = DryRun)))]
pub async fn dry_run(State(app): App, caller: Caller, Body(file): Body<JobFile>) -> Reply<DryRun> {
    let mut run = app.forecasts.try_submission(app.engine.prepare(&caller, file, Source::Api).await?).await?;
    run.warnings.extend(budgets::warnings(&caller.view.registry, &run.workspace, &caller.name));
    Ok(Json(run))
}

/// Submits a job again, or those of an array's members that ended without succeeding. The copy waits for the same
/// jobs, or for their own copies.
#[utoipa::path(
    post, path = "/jobs/{id}/resubmit", params(("id" = String, Path)), request_body = Resubmission,
    responses((status = 200, body = JobStatus))
)]
pub async fn resubmit(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    headers: HeaderMap,
    Body(options): Body<Resubmission>,
) -> Reply<JobStatus> {
    let copy = app.jobs.copy(&caller, id, options).await?;
    let mut status = app.submit(&caller, copy.job, &headers).await?;
    status.warnings.extend(copy.warnings);
    Ok(status)
}
