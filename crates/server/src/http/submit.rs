//! Routes that make jobs.

use allot_api::job::JobFile;
use allot_api::status::{DryRun, JobStatus, Resubmission};
use allot_api::value::Array;
use allot_core::job::State as JobState;
use allot_core::{JobId, Refusal, refuse};
use allot_store::Filter;
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;

use super::error::{ApiError, Reply};
use super::extract::{Body, Id};
use super::{App, Shared};
use crate::access::{Caller, Right};
use crate::engine::NewJob;

const LONGEST_KEY: usize = 255;

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Refusal> {
    match headers.get("idempotency-key").map(|key| key.to_str()) {
        None => Ok(None),
        Some(Ok(key)) if (1..=LONGEST_KEY).contains(&key.len()) => Ok(Some(key.to_owned())),
        Some(_) => refuse!(Invalid, "that Idempotency-Key is not usable; give 1 to {LONGEST_KEY} ASCII characters"),
    }
}

impl Shared {
    async fn prepare(&self, caller: &Caller, file: JobFile, headers: &HeaderMap) -> Result<NewJob, ApiError> {
        // Each application master has keys of its own. No header can hold a line break.
        let prefix = caller.master().map(|master| format!("{master}\n")).unwrap_or_default();
        let idempotency_key = idempotency_key(headers)?.map(|key| prefix + &key);
        Ok(NewJob { idempotency_key, ..self.engine.prepare(caller, file, self.gpu_watch.as_ref()).await? })
    }

    pub async fn copy_of(&self, caller: &Caller, id: JobId, options: Resubmission) -> Result<JobFile, ApiError> {
        let old = self.engine.job_for(caller, id).await?.job;
        caller.must(Right::SeeJob(&old.spec))?;
        if old.is_outside() {
            refuse!(
                Conflict,
                "job {id} was made of pods that are not allot's own; have their controller make new ones"
            );
        }
        caller.must(Right::ActAsJob(&old.spec))?;
        if old.spec.kind == allot_core::job::Kind::Notebook {
            refuse!(Conflict, "job {id} was a run of a notebook; use `allot notebook resume`");
        }
        let (file, environment) = self.engine.reader.submission(id).await?;
        let mut file = JobFile {
            workspace: Some(old.spec.workspace.clone()),
            env: environment.stated,
            inherited_env: options.inherited_env,
            after: None,
            after_any: None,
            hold: false,
            ..serde_json::from_str(&file)?
        };
        if file.pty {
            refuse!(Conflict, "job {id} had a terminal, which a copy would lack; use `allot run --pty` again");
        }
        if let Some(Array(array)) = &mut file.array {
            let unsuccessful =
                [JobState::Failed, JobState::Cancelled, JobState::Preempted, JobState::TimedOut, JobState::Expired];
            let states = if options.all || id == old.id { Vec::new() } else { unsuccessful.into() };
            let members = self.engine.reader.ids(&Filter { id: Some(id), states, ..Filter::default() }).await?;
            array.indices = members.iter().filter_map(|member| member.array_index()).collect();
            if array.indices.is_empty() {
                refuse!(
                    Conflict,
                    "no member of array {id} has ended without succeeding; pass --all to repeat them all"
                );
            }
        }
        Ok(file)
    }

    async fn submit(&self, caller: &Caller, file: JobFile, headers: &HeaderMap) -> Reply<JobStatus> {
        let id = self.engine.submit(self.prepare(caller, file, headers).await?).await?;
        let mut status = self.engine.status(id).await?;
        if let Some(executor) =
            self.engine.runner.local().filter(|_| status.facts.size.memory > 0 && status.image.is_none())
        {
            status.warnings.extend(executor.memory_warning().inspect(|warning| tracing::warn!("{warning}")));
        }
        Ok(Json(status))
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
    if file.translation.is_some() {
        refuse!(Invalid, "`translation` is the server's to set; leave it out");
    }
    app.submit(&caller, file, &headers).await
}

/// Says when and where a job would start, whom it would evict, and how it could start sooner. It changes nothing.
#[utoipa::path(post, path = "/jobs/dry-run", request_body = JobFile, responses((status = 200, body = DryRun)))]
pub async fn dry_run(State(app): App, caller: Caller, Body(file): Body<JobFile>) -> Reply<DryRun> {
    Ok(Json(app.forecasts.try_submission(app.prepare(&caller, file, &HeaderMap::new()).await?).await?))
}

/// Submits a job again, or those of an array's members that ended without succeeding. The copy waits for no other job.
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
    app.submit(&caller, app.copy_of(&caller, id, options).await?, &headers).await
}
