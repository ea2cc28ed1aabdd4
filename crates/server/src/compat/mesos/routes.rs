//! The Mesos v1 scheduler API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allot_api::value::check_entries;
use allot_api::{limits, parse};
use allot_core::{Refusal, RefusalKind, refuse};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::call::{Call, Credential, Kind};
use super::launch::{Candidate, candidate};
use super::stream::{Events, HEARTBEAT_EVERY, heartbeat};
use super::subscribe::Subscription;
use super::{Master, Mesos};
use crate::access::secrets::verified;
use crate::engine::{EngineState, Failure, Handle};
use crate::http::auth::unauthorized;
use crate::http::error::ApiError;
use crate::http::extract::Raw;
use crate::http::{App, AppState};
use crate::services::rate_limit::Permit;

pub const ROUTES: [&str; 2] = ["/api/v1/scheduler", "/version"];
/// The delay before a stream is closed or a subscription fails with a 5xx, since `pymesos` tries again at once.
pub const PAUSE: Duration = Duration::from_secs(1);
const STREAM_ID: &str = "mesos-stream-id";
const JSON: &str = "application/json";

pub fn router(mesos: Mesos) -> Router<Arc<AppState>> {
    let answer = move |State(app): App, headers, body| answer(Routes { app, mesos }, headers, body);
    // The version is that of the Mesos whose API this is.
    Router::new().route(ROUTES[0], post(answer)).route(ROUTES[1], get(Json(serde_json::json!({"version": "1.11.0"}))))
}

pub fn switched_off() -> Router<Arc<AppState>> {
    let message = "the Mesos API is off; start the server with --mesos-listen";
    Router::new().route(
        ROUTES[0],
        post(move || async move { ApiError::new(StatusCode::NOT_FOUND, RefusalKind::NotFound, message) }),
    )
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn basic_credential(headers: &HeaderMap) -> Option<Credential> {
    let (_, encoded) = header_text(headers, "authorization")?
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    pair.split_once(':')
        .map(|(principal, secret)| Credential { principal: principal.to_owned(), secret: secret.to_owned() })
}

fn required<T>(field: Option<T>, name: &str) -> Result<T, Refusal> {
    field.ok_or_else(|| Refusal::invalid(format!("the call has no `{name}`; add it")))
}

async fn answer(routes: Routes, headers: HeaderMap, Raw(body): Raw) -> Result<Response, ApiError> {
    let only_json = |status, name| {
        ApiError::new(status, RefusalKind::Invalid, format!("only JSON is spoken here; set {name} to {JSON}"))
    };
    if !header_text(&headers, "content-type").is_some_and(|kind| kind.starts_with(JSON)) {
        return Err(only_json(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type"));
    }
    if header_text(&headers, "accept").is_some_and(|kinds| !kinds.contains(JSON) && !kinds.contains("/*")) {
        return Err(only_json(StatusCode::NOT_ACCEPTABLE, "Accept"));
    }
    let call: Call = parse::json(&body)?;
    if call.kind != Kind::Subscribe {
        return routes.handle_call(&headers, call).await.map(|()| StatusCode::ACCEPTED.into_response());
    }
    let subscribed = routes.subscribe(&headers, call).await;
    if subscribed.as_ref().is_err_and(|error| error.status().is_server_error()) {
        tokio::time::sleep(PAUSE).await;
    }
    subscribed
}

struct Subscriber {
    events: Events,
    engine: Handle,
}

impl Subscriber {
    async fn next(mut self) -> Option<(Result<String, Infallible>, Subscriber)> {
        match tokio::time::timeout(HEARTBEAT_EVERY, self.events.recv()).await {
            Ok(Some((records, _))) => Some((Ok(records), self)),
            Ok(None) => {
                tokio::time::sleep(PAUSE).await;
                None
            }
            Err(_) => Some((Ok(heartbeat()), self)),
        }
    }
}

/// Wakes the engine, which then finds the stream closed.
impl Drop for Subscriber {
    fn drop(&mut self) {
        self.events.close();
        self.engine.wake();
    }
}

/// Carries out a call. If it fails, it has changed nothing.
fn perform(master: &mut Master, id: &str, call: Call, candidates: Vec<Candidate>) -> Result<(), Refusal> {
    match call.kind {
        Kind::Accept => master.respond(id, required(call.accept, "accept")?, candidates),
        Kind::Decline => master.respond(id, required(call.decline, "decline")?, Vec::new()),
        Kind::Acknowledge => master.acknowledge(id, required(call.acknowledge, "acknowledge")?),
        Kind::Kill => master.kill(id, required(call.kill, "kill")?),
        Kind::Reconcile => master.reconcile(id, &call.reconcile.map(|reconcile| reconcile.tasks).unwrap_or_default()),
        Kind::Suppress => master.state.scheduler.market_mut().suppress(id),
        Kind::Revive => master.state.scheduler.market_mut().revive(id),
        Kind::Teardown => master.tear_down(id),
        Kind::Subscribe | Kind::Unspoken => {}
    }
    Ok(())
}

struct Routes {
    app: Arc<AppState>,
    mesos: Mesos,
}

impl Routes {
    /// Admits a call under its workspace's rate limit, so that a team gains no time by running more frameworks.
    fn permit_for(&self, workspace: &str) -> Result<Permit, Failure> {
        self.app.rate_limiter.enter(&format!("mesos:{workspace}"), 2 * limits::FRAMEWORKS)
    }

    async fn write<T: Send + 'static>(
        &self,
        permit: &Permit,
        work: impl FnOnce(&mut Master) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let mesos = self.mesos.clone();
        self.app.engine.write(permit.writing(move |state: &mut EngineState| mesos.with_master(state, work)).await).await
    }

    async fn subscribe(&self, headers: &HeaderMap, call: Call) -> Result<Response, ApiError> {
        let subscribe = required(call.subscribe, "subscribe")?;
        let Some(Credential { principal, secret }) =
            basic_credential(headers).or(subscribe.credentials.first().cloned())
        else {
            return Err(unauthorized("sign in with a workspace's name as the principal, and a token as the secret"));
        };
        let caller = self.app.bearer(secret.trim()).await.map_err(|error| match error.status() {
            StatusCode::UNAUTHORIZED => {
                unauthorized("the secret is no valid token; give one from `allot token create`")
            }
            _ => error,
        })?;
        if headers.contains_key(STREAM_ID) {
            refuse!(Invalid, "SUBSCRIBE opens a new stream; leave Mesos-Stream-Id out");
        }
        let permit = self.permit_for(&caller.workspace(Some(principal.clone()))?)?;
        let subscription = Subscription::new(&caller, principal, call.framework_id.map(|id| id.value), subscribe)?;
        let nonce = crate::access::secrets::new_secret()?;
        let work = move |master: &mut Master| Ok(master.subscribe(subscription, &nonce)?);
        let (id, events) = self.write(&permit, work).await?;
        let records =
            futures_util::stream::unfold(Subscriber { events, engine: self.app.engine.clone() }, Subscriber::next);
        Ok(([(header::CONTENT_TYPE.as_str(), JSON), (STREAM_ID, &id)], axum::body::Body::from_stream(records))
            .into_response())
    }

    /// Handles any call but SUBSCRIBE. The stream's id is the credential, since `mesoshttp` sends no other.
    async fn handle_call(&self, headers: &HeaderMap, mut call: Call) -> Result<(), ApiError> {
        let stale = || Refusal::invalid("the framework has no stream with that Mesos-Stream-Id; subscribe again");
        let id = required(call.framework_id.take(), "framework_id")?.value;
        let stream = required(header_text(headers, STREAM_ID), "Mesos-Stream-Id")?.to_owned();
        let owns_stream = verified(&self.app.engine.key, &stream)
            .and_then(|claim| claim.rsplit_once('.'))
            .is_some_and(|(owner, _)| owner == id);
        let view = self.app.engine.view();
        let framework = view.registry.frameworks.get(&id).filter(|_| owns_stream).ok_or_else(stale)?;
        let ended =
            || unauthorized("the framework's token, or its user's membership, has ended; subscribe with another");
        let caller = framework.caller(view.clone(), allot_executor::now()).ok_or_else(ended)?;
        let permit = self.permit_for(&framework.workspace)?;

        let operations = call.accept.iter_mut().flat_map(|accept| accept.operations.drain(..));
        let tasks: Vec<_> =
            operations.filter_map(|operation| operation.launch).flat_map(|launch| launch.task_infos).collect();
        check_entries("task_infos", tasks.len(), limits::DELEGATED_JOBS as usize)?;
        let mut candidates = Vec::new();
        for task in tasks {
            candidates.push(candidate(&self.app.engine, &caller, &id, framework, task).await);
        }
        let work = move |master: &mut Master| match master.frameworks.stream_id(&id) {
            Some(open) if open == stream => Ok(perform(master, &id, call, candidates)?),
            Some(_) => Err(stale().into()),
            None => refuse!(Forbidden, "the framework has no open stream; subscribe again"),
        };
        Ok(self.write(&permit, work).await?)
    }
}
