//! Routes by which users hear of their jobs.

use allot_api::error::ErrorCode;
use allot_api::events::{EventPage, EventQuery};
use allot_api::notify::WebhookSecret;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::App;
use super::error::{ApiError, Reply};
use super::extract::{Params, page_size, wait_timeout};
use crate::access::{Caller, Right};
use crate::services::notifications;

/// A busy server commits far more often than a follower needs to look.
const SHORTEST_PAUSE: std::time::Duration = std::time::Duration::from_millis(50);

/// Lists the states that the caller's visible jobs have entered. To follow them, pass each reply's `next` as `after`.
#[utoipa::path(get, path = "/events", params(EventQuery), responses((status = 200, body = EventPage)))]
pub async fn events(State(app): App, mut caller: Caller, Params(query): Params<EventQuery>) -> Reply<EventPage> {
    let limit = page_size(query.limit, "events")?;
    let job = query.job.as_deref().map(str::parse).transpose()?;
    if let Some(job) = job {
        caller.must(Right::SeeJob(&app.jobs.job_for(&caller, job).await?.job.spec))?;
    }
    let deadline = Instant::now() + wait_timeout(query.timeout.or(Some(0)));
    let mut versions = app.engine.versions.clone();
    let mut after = query.after;
    loop {
        versions.mark_unchanged();
        let Some(page) = app.jobs.events(&caller, job, after, limit).await? else {
            let message = "no event has had that id yet, so the database may have been restored; leave `after` out";
            return Err(ApiError::new(StatusCode::GONE, ErrorCode::Resynchronise, message));
        };
        let has_news = !page.events.is_empty() || page.more;
        if has_news
            || Instant::now() >= deadline
            || !matches!(timeout_at(deadline, versions.changed()).await, Ok(Ok(())))
        {
            return Ok(Json(page));
        }
        tokio::time::sleep(SHORTEST_PAUSE).await;
        after = Some(page.next);
        caller = caller.as_of(app.engine.view())?;
    }
}

/// Gives the secret that signs the webhooks of the caller's jobs.
#[utoipa::path(get, path = "/me/webhook-secret", responses((status = 200, body = WebhookSecret)))]
pub async fn webhook_secret(State(app): App, caller: Caller) -> Reply<WebhookSecret> {
    Ok(Json(WebhookSecret { secret: notifications::webhook_secret(&app.engine, &caller.name) }))
}
