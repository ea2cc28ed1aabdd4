//! Routes that enrol outside schedulers, and those that they call.

use allot_api::cell::{CellView, TransactionReply, TransactionRequest};
use allot_api::error::ErrorCode;
use allot_api::query::{ChangesQuery, ForceQuery};
use allot_api::schedulers::{SchedulerPatch, SchedulerStatus};
use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use tokio::time::{Instant, timeout_at};

use super::auth::SCHEDULER_TOKEN;
use super::error::{ApiError, Reply};
use super::extract::{Body, Names, Params, wait_timeout};
use super::{App, AppState};
use crate::access::secrets::hash;
use crate::access::{Caller, Right};
use crate::services::rate_limit::Permit;
use crate::services::schedulers::{self, shared_state};

/// Lists outside schedulers and Mesos frameworks.
#[utoipa::path(get, path = "/schedulers", responses((status = 200, body = Vec<SchedulerStatus>)))]
pub async fn schedulers(State(app): App, caller: Caller) -> Reply<Vec<SchedulerStatus>> {
    Ok(Json(app.engine.read(move |state| Ok(schedulers::schedulers(state, &caller))).await?))
}

/// Creates or changes an outside scheduler. Only the hash of its token is kept.
#[utoipa::path(put, path = "/schedulers/{scheduler}", params(("scheduler" = String, Path)), request_body = SchedulerPatch, responses((status = 200, body = SchedulerStatus)))]
pub async fn set_scheduler(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(patch): Body<SchedulerPatch>,
) -> Reply<SchedulerStatus> {
    caller.must(Right::Administer)?;
    let secret = format!("{SCHEDULER_TOKEN}{}", crate::access::secrets::new_secret()?);
    let set = app.engine.write(move |state| {
        let token = schedulers::set_scheduler(state, &caller, &name, patch, hash(&secret))?.then_some(secret);
        let status = schedulers::schedulers(state, &caller).into_iter().find(|status| status.name == name);
        Ok(SchedulerStatus { token, ..status.unwrap_or_default() })
    });
    Ok(Json(set.await?))
}

/// Deletes an outside scheduler, or removes a framework.
#[utoipa::path(delete, path = "/schedulers/{scheduler}", params(("scheduler" = String, Path), ForceQuery), responses((status = 200, body = SchedulerStatus)))]
pub async fn delete_scheduler(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Params(query): Params<ForceQuery>,
) -> Reply<SchedulerStatus> {
    caller.must(Right::Administer)?;
    let force = query.force.unwrap_or(false);
    Ok(Json(app.engine.write(move |state| Ok(schedulers::delete_scheduler(state, &caller, &name, force)?)).await?))
}

/// The calling outside scheduler's name and its permit. The request counts as in flight before its body is read.
pub struct Scheduler(String, Permit);

impl FromRequestParts<std::sync::Arc<AppState>> for Scheduler {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &std::sync::Arc<AppState>) -> Result<Scheduler, ApiError> {
        let caller = Caller::from_request_parts(parts, app).await?;
        let name = caller.must_be_a_scheduler()?;
        Ok(Scheduler(name.to_owned(), app.rate_limiter.enter(name, allot_api::limits::REQUESTS_IN_HAND)?))
    }
}

fn too_old() -> ApiError {
    let message = "what has changed since that version is no longer known; read /api/v1/cell again";
    ApiError::new(StatusCode::GONE, ErrorCode::Resynchronise, message)
}

/// All that an outside scheduler may know of the cell.
#[utoipa::path(get, path = "/cell", responses((status = 200, body = CellView)))]
pub async fn snapshot(State(app): App, Scheduler(name, permit): Scheduler) -> Reply<CellView> {
    Ok(Json(app.engine.read(permit.reading(move |state| shared_state::snapshot(state, &name)).await).await?))
}

/// What has changed since a version, once anything has or the time is up. For a version that is too old, 410.
#[utoipa::path(get, path = "/cell/changes", params(ChangesQuery), responses((status = 200, body = CellView)))]
pub async fn changes(
    State(app): App,
    Scheduler(name, permit): Scheduler,
    Params(query): Params<ChangesQuery>,
) -> Reply<CellView> {
    let mut since = query.since;
    let mut versions = app.engine.versions.clone();
    let deadline = Instant::now() + wait_timeout(query.timeout);
    loop {
        versions.mark_unchanged();
        let name = name.clone();
        let view = app
            .engine
            .read(permit.reading(move |state| shared_state::changes(state, &name, &since)).await)
            .await?
            .ok_or_else(too_old)?;
        let has_changes = !view.queues.is_empty() || !view.nodes.is_empty() || !view.jobs.is_empty();
        if has_changes || Instant::now() >= deadline || timeout_at(deadline, versions.changed()).await.is_err() {
            return Ok(Json(view));
        }
        since = view.version;
    }
}

/// Places jobs that are left to the calling scheduler. What is accepted is on disk before this answers.
#[utoipa::path(post, path = "/cell/transactions", request_body = TransactionRequest, responses((status = 200, body = TransactionReply)))]
pub async fn transact(
    State(app): App,
    Scheduler(name, permit): Scheduler,
    Body(transaction): Body<TransactionRequest>,
) -> Reply<TransactionReply> {
    shared_state::check_size(&transaction)?;
    let reply =
        app.engine.write(permit.writing(move |state| shared_state::transact(state, &name, transaction)).await).await?;
    Ok(Json(reply.ok_or_else(too_old)?))
}
