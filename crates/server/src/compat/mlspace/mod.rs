//! The API of Cloud.ru's ML Space, translated to allot's own. It decides nothing: the same rights and rules apply as
//! elsewhere.

mod capacity;
mod edits;
mod jobs;
mod launch;
mod logs;
mod names;
mod notebooks;
mod queues;

use std::sync::Arc;

use allot_api::error::ErrorDetail;
use allot_core::Refusal;
use allot_core::RefusalKind;
use allot_core::refusal::quoted;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::Caller;
use crate::http::error::{ApiError, Reply};
use crate::http::extract::{Body, Params};
use crate::http::{App, AppState};

/// The lifetime in seconds that is reported for a token that never expires.
const A_YEAR: u64 = 365 * 86_400;

pub fn router(shared: Arc<AppState>) -> Router<Arc<AppState>> {
    let no_route = || async {
        ApiError::new(
            StatusCode::NOT_FOUND,
            RefusalKind::NotFound,
            "allot does not offer this part of the ML Space API",
        )
    };
    let default_rules = get(notebooks::usual_rules).post(notebooks::set_usual_rules);
    Router::new()
        .route("/jobs", get(jobs::list).post(jobs::submit))
        .route("/jobs/restart", post(jobs::restart))
        .route("/jobs/{job}", get(jobs::status).delete(jobs::kill))
        .route("/jobs/{job}/logs", get(logs::logs))
        .route("/jobs/{job}/nodes", get(jobs::nodes))
        .route("/jobs/{job}/params", get(jobs::params))
        .route("/jobs/{job}/preemptors", get(jobs::preemptors))
        .route("/jobs/{job}/pods", get(jobs::pods))
        .route("/jobs/elastic/{job}/pods", get(jobs::pods))
        .route("/workspaces/v3/", get(capacity::workspaces))
        .route("/workspaces/v3/{workspace}", get(capacity::workspace))
        .route("/workspaces/v3/{workspace}/allocations", get(capacity::bindings))
        .route("/workspaces/v3/{workspace}/allocations/{allocation}/queues", get(queues::of_workspace))
        .route("/workspaces/v1/x_api_key", get(api_key))
        .route("/allocations/", get(capacity::allocations))
        .route("/allocations/defaults", get(capacity::default_allocations))
        .route("/allocations/{allocation}", get(capacity::allocation))
        .route("/allocations/{allocation}/nodes", get(capacity::nodes))
        .route("/allocations/{allocation}/assignments", get(capacity::assignments))
        .route("/allocations/{allocation}/instance-types", get(capacity::types_in_allocation))
        .route("/allocations/{allocation}/defaults", post(edits::usual_allocation).delete(edits::usual_allocation))
        .route("/instance_types/{region}/available", get(capacity::available_types))
        .route("/configs", get(capacity::configs))
        .route("/queues/", get(queues::list).post(edits::create))
        .route("/queues/defaults", get(queues::defaults))
        .route("/queues/{queue}", get(queues::show).put(edits::describe).delete(edits::delete))
        .route("/queues/{queue}/nodes", post(edits::add_nodes))
        .route("/queues/{queue}/assign", post(edits::assign).delete(edits::assign))
        .route("/queues/{queue}/workspaces/assign", post(edits::assign_several))
        .route("/queues/{queue}/defaults", post(edits::usual_queue).delete(edits::usual_queue))
        .route("/queues/{queue}/instance-types", get(capacity::types_in_queue))
        .route("/queues/{queue}/jobs", get(jobs::in_queue))
        .route("/queues/{queue}/pods", get(jobs::pods_in_queue))
        .route("/queues/{queue}/notebooks", get(notebooks::in_queue))
        .route("/queues/{queue}/awaiting-launch-resources", get(queues::waiting))
        .route("/notebooks/v2/notebooks", get(notebooks::list))
        .route("/notebooks/v2/{namespace}/notebook", post(notebooks::create))
        .route("/notebooks/v1/notebook/{notebook}", get(notebooks::show))
        .route("/notebooks/v2/notebook/{notebook}", delete(notebooks::delete))
        .route("/notebooks/v2/notebook/{notebook}/pause", post(notebooks::pause))
        .route("/notebooks/v2/notebook/{notebook}/modify", post(notebooks::modify))
        .route("/notebooks/v1/{namespace}/notebook/{notebook}/resume", post(notebooks::resume))
        .route("/notebooks/v2/autoshutdown-rules/workspace/{workspace}", default_rules)
        .route("/notebooks/v1/autoshutdown-rules/workspace/{workspace}", delete(notebooks::clear_usual_rules))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(from_fn_with_state(shared, require_caller))
        .route("/service_auth", post(log_in))
        .layer(map_response(reword_errors))
}

/// Rewrites an error's body in ML Space's format.
async fn reword_errors(mut response: Response) -> Response {
    let Some(ErrorDetail { message, .. }) = response.extensions_mut().remove() else { return response };
    let status = response.status();
    (status, Json(json!({"error_code": status.as_u16(), "error_message": message}))).into_response()
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim()).filter(|value| !value.is_empty())
}

/// Returns the token from `Authorization`, with or without `Bearer`, or else from `x-api-key`.
fn token(headers: &HeaderMap) -> &str {
    let given = header(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.rsplit(' ').next());
    given.or(header(headers, "x-api-key")).unwrap_or_default()
}

async fn require_caller(State(app): App, request: Request, next: Next) -> Result<Response, ApiError> {
    let caller = app.bearer(token(request.headers())).await?;
    app.concurrency.serve(caller, request, next).await
}

#[derive(Deserialize)]
struct Keys {
    client_secret: String,
}

/// The client logs in for each command, so this stores nothing.
async fn log_in(State(app): App, Body(Keys { client_secret }): Body<Keys>) -> Reply<Value> {
    let caller = app.bearer(client_secret.trim()).await?;
    let end = caller.token.and_then(|id| caller.view.registry.tokens.get(&id)?.expires);
    let seconds = end.map_or(A_YEAR, |end| (end - allot_executor::now()).0 / 1000);
    Ok(Json(json!({"token": {"access_token": client_secret.trim(), "expires_in": seconds, "token_type": "Bearer"}})))
}

async fn api_key(headers: HeaderMap) -> Json<Value> {
    Json(json!({"x-api-key": token(&headers)}))
}

/// A caller, with the workspace that their request is for.
struct Member(Caller, String);

impl<S: Send + Sync> FromRequestParts<S> for Member {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Member, ApiError> {
        let caller = Caller::from_request_parts(parts, state).await?;
        let named = parts.headers.get("x-workspace-id").map(|id| String::from_utf8_lossy(id.as_bytes()));
        let workspace = caller.workspace(named.map(|id| names::workspace_name(caller.layout(), id.trim())))?;
        caller.layout().workspace_named(&workspace)?;
        Ok(Member(caller, workspace))
    }
}

/// A query whose keys may be repeated.
struct Query(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Query, ApiError> {
        Ok(Query(Params::from_request_parts(parts, state).await?.0))
    }
}

impl Query {
    fn all(&self, key: &'static str) -> impl Iterator<Item = &str> + Clone {
        let values = self.0.iter().filter(move |(name, _)| name == key).flat_map(|(_, value)| value.split(','));
        values.filter(|value| !value.is_empty())
    }

    fn one(&self, key: &'static str) -> Option<&str> {
        self.all(key).next()
    }

    fn required(&self, key: &'static str) -> Result<&str, Refusal> {
        self.one(key).ok_or_else(|| Refusal::invalid(format!("the query has no `{key}`; give one")))
    }

    /// Whether a value is among those given for a key, if any are.
    fn matches(&self, key: &'static str, value: &str) -> bool {
        self.one(key).is_none() || self.all(key).any(|given| given.eq_ignore_ascii_case(value))
    }

    fn check_among(noun: &str, given: &str, known: &str) -> Result<(), Refusal> {
        let is_known = known.split(' ').any(|word| word.eq_ignore_ascii_case(given));
        if is_known { Ok(()) } else { Err(Refusal::unknown(noun, given, known.split(' '))) }
    }

    fn is_true(&self, key: &'static str) -> bool {
        self.one(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    fn number(&self, key: &'static str) -> Result<Option<usize>, Refusal> {
        let bad = |text| Refusal::invalid(format!("{} cannot be the `{key}`; give a whole number", quoted(text)));
        self.one(key).map(|text| text.parse().map_err(|_| bad(text))).transpose()
    }

    /// Returns the range of list positions that `offset` and `limit` ask for.
    fn page(&self) -> Result<std::ops::Range<usize>, Refusal> {
        let offset = self.number("offset")?.unwrap_or(0);
        Ok(offset..offset.saturating_add(self.number("limit")?.unwrap_or(jobs::LONGEST_LIST).min(jobs::LONGEST_LIST)))
    }
}

fn is_set(value: &Value) -> bool {
    ![json!(null), json!(false), json!(""), json!([]), json!({})].contains(value)
}

/// Returns a warning for each of these unsupported fields that is set.
fn ignored_field_warnings(fields: &serde_json::Map<String, Value>) -> impl Iterator<Item = String> {
    fields.iter().filter(|(_, value)| is_set(value)).map(|(key, _)| format!("{} has no effect in allot", quoted(key)))
}

impl AppState {
    /// Returns the image to use. If the server cannot run images, it adds a warning and returns `None`.
    fn usable_image(&self, image: Option<String>, warnings: &mut Vec<String>) -> Option<String> {
        let image = image.filter(|image| !image.is_empty())?;
        if !self.executor_status().runs_images {
            warnings.push(format!(
                "the server has no container runtime, so this runs on the host and not in {}",
                quoted(&image)
            ));
            return None;
        }
        Some(image)
    }
}
