//! Authentication. It is required on loopback too, since whoever may submit a job may run commands.

use allot_api::error::ErrorCode;
use allot_core::refusal::quoted;
use allot_executor::now;
use axum::extract::{ConnectInfo, FromRequestParts, MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::Peer;
use super::error::ApiError;
use super::monitoring::METRICS;
use super::network::PROBE_ROUTES;
use super::sessions::{PROOF, TICKET};
use super::{App, AppState};
use crate::access::ADMIN;
use crate::access::registry::Token;
use crate::access::secrets::{hash, is_same, verified};
use crate::access::{Caller, Delegate, PROBE, SCRAPER};
use crate::engine::{BATCH_TOKEN, MASTER_TOKEN};

/// The prefix of an outside scheduler's token.
pub const SCHEDULER_TOKEN: &str = "allot_scheduler_";

pub fn unauthorized(message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message)
}

fn lapsed() -> ApiError {
    unauthorized("your sign-on provider has not vouched for you lately; sign in again, with `allot login URL --sso`")
}

impl AppState {
    /// Authenticates a user's token, or the administrator token of any server on the database.
    pub async fn bearer(&self, token: &str) -> Result<Caller, ApiError> {
        let view = self.engine.view();
        let hash = hash(token);
        let caller =
            match view.registry.tokens.get(Token::id(&hash)).filter(|stored| is_same(&stored.hash, &hash)).cloned() {
                Some(known) if !known.is_valid(now()) => {
                    return Err(unauthorized("the token has expired; ask a server administrator for another"));
                }
                Some(known) if view.registry.has_lapsed(&known.user, now()) => return Err(lapsed()),
                Some(known) => Caller::new(view, &known.user, Some(Token::id(&hash)), now()),
                None if is_same(token, &self.server.info.token)
                    || !token.is_empty() && self.engine.reader.is_shared_token(&hash).await? =>
                {
                    Caller::new(view, ADMIN, None, now())
                }
                None => None,
            };
        caller.ok_or_else(|| unauthorized("the token is missing, wrong or revoked; send `Authorization: Bearer` with one from `allot token create`, or that in the server's server.json"))
    }

    /// Authenticates the token of an outside scheduler or a job. Returns `None` for any other token.
    async fn delegate(&self, token: &str) -> Result<Option<Caller>, ApiError> {
        let view = self.engine.view();
        if token.starts_with(SCHEDULER_TOKEN) {
            let hash = hash(token);
            let known = view.registry.schedulers.iter().find(|(_, scheduler)| is_same(&scheduler.hash, &hash));
            return Ok(known.map(|(name, _)| Caller::for_scheduler(view.clone(), name)));
        }
        let Some(kind) = [MASTER_TOKEN, BATCH_TOKEN].into_iter().find(|kind| token.starts_with(kind)) else {
            return Ok(None);
        };
        let Some(claim) = verified(&self.engine.key, token).map(str::to_owned) else { return Ok(None) };
        let Some((id, spec)) = self.engine.read(move |state| Ok(state.claimant(kind, &claim))).await? else {
            return Err(unauthorized(
                "the token was for an attempt that has ended; each attempt has its own ALLOT_TOKEN",
            ));
        };
        let child = spec.parent.map(|_| id);
        let delegate = if kind == MASTER_TOKEN { Delegate::Master(id) } else { Delegate::Batch { child } };
        Ok(Caller::for_job(view, delegate, &spec, now()))
    }

    /// Authenticates a caller on the Unix socket. Root and the server's own account count as the administrator, since
    /// they could read that token anyway.
    fn peer(&self, uid: u32) -> Result<Caller, ApiError> {
        let view = self.engine.view();
        let account = tokio::task::block_in_place(|| allot_executor::host::account_name(uid))
            .unwrap_or_else(|| format!("#{uid}"));
        let user = if uid == 0 || uid == rustix::process::geteuid().as_raw() {
            Some(ADMIN.to_owned())
        } else {
            let mut users = view.registry.users.iter();
            users.find(|(_, user)| user.account.as_ref() == Some(&account)).map(|(name, _)| name.clone())
        };
        if user.as_ref().is_some_and(|name| view.registry.has_lapsed(name, now())) {
            return Err(lapsed());
        }
        user.and_then(|name| Caller::new(view, &name, None, now())).ok_or_else(|| {
            unauthorized(format!(
                "Unix account {} is no user's here; a server administrator adds one with `allot user create NAME --account ACCOUNT`",
                quoted(&account)
            ))
        })
    }
}

/// The middleware that authenticates a request, and then serves it within the concurrency limit.
pub async fn require_caller(
    State(app): App,
    ConnectInfo(Peer(uid)): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim().to_owned());
    let path = request.uri().path();
    let proof = request.headers().get(PROOF).map(|value| value.to_str().unwrap_or_default());
    let bears = |known: &Option<String>| token.iter().zip(known).any(|(given, known)| is_same(given, known));
    let caller = match (token.as_deref(), proof, uid) {
        _ if bears(&app.probes.token) && path.starts_with(PROBE_ROUTES) => Caller::for_monitoring(PROBE),
        _ if bears(&app.server.metrics_token) && path == METRICS => Caller::for_monitoring(SCRAPER),
        (Some(ticket), ..) if ticket.starts_with(TICKET) && path == "/api/v1/session" => {
            let signed_in = app.browser(request.headers(), proof.unwrap_or_default()).await;
            app.ticket_holder(ticket, signed_in.ok()).await?
        }
        (None, Some(proof), _) => app.browser(request.headers(), proof).await?,
        (None, None, Some(uid)) => app.peer(uid)?,
        (token, ..) => match app.delegate(token.unwrap_or_default()).await? {
            Some(delegate) => delegate,
            None => app.bearer(token.unwrap_or_default()).await?,
        },
    };
    caller.must_reach(request.method().as_str(), request.extensions().get().map_or("", MatchedPath::as_str))?;
    app.concurrency.serve(caller, request, next).await
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Caller, ApiError> {
        parts.extensions.get().cloned().ok_or_else(|| unauthorized("this route needs a token"))
    }
}
