//! The steps of single sign-on, for the dashboard and `allot login`. They need no token.
//!
//! The server keeps nothing between them. The client makes up a secret, from which come the state, the nonce and PKCE's
//! verifier, so the code that the provider sends back is of use to that client alone.

use std::sync::Arc;

use allot_api::error::ErrorCode;
use allot_api::people::TokenRequest;
use allot_api::sso::{SsoFinish, SsoRequest, SsoStart};
use allot_api::value::Duration;
use allot_core::{Refusal, Span, refuse};
use allot_executor::now;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::auth::unauthorized;
use super::error::{ApiError, Reply};
use super::extract::Body;
use super::sessions::TICKET;
use super::{App, AppState};
use crate::access::Caller;
use crate::access::registry::Credential;
use crate::access::secrets::{hash, hmac, new_secret};
use crate::engine::Failure;
use crate::services::sso::{self, Provider};
use crate::services::users;

const TOKEN_LIFE: Span = Span::secs(30 * 86_400);
/// Anyone may ask, and each request becomes one to the provider.
static UNDER_WAY: Semaphore = Semaphore::const_new(16);

fn failed(error: sso::Error) -> ApiError {
    match error {
        sso::Error::Refused => unauthorized(error),
        sso::Error::Unusable(_) => ApiError::new(StatusCode::BAD_GATEWAY, ErrorCode::System, error),
    }
}

impl AppState {
    /// Returns the provider, and the verifier that goes with a secret.
    async fn provider(&self, secret: &str) -> Result<(Provider, String, SemaphorePermit<'static>), ApiError> {
        let Some(settings) = self.engine.view().sso.clone() else {
            refuse!(NotFound, "this server has no single sign-on; use a token from `allot token create`");
        };
        if secret.len() < 32 {
            refuse!(Invalid, "that `secret` is too short; make up one of at least 32 random characters");
        }
        let permit = UNDER_WAY.try_acquire().map_err(|_| Failure::Overloaded)?;
        let verifier = hex::encode(hmac(self.engine.key.as_bytes(), &format!("sign-on by {secret}")));
        Ok((Provider::discover(settings).await.map_err(failed)?, verifier, permit))
    }
}

async fn start(State(app): App, Body(request): Body<SsoRequest>) -> Reply<SsoStart> {
    let (provider, verifier, _permit) = app.provider(&request.secret).await?;
    let state = format!("{}-{}", if request.terminal { "terminal" } else { "browser" }, &hash(&request.secret)[..32]);
    Ok(Json(SsoStart { url: provider.authorization_url(&state, &verifier).map_err(failed)?.into(), state }))
}

async fn finish(State(app): App, Body(request): Body<SsoRequest>) -> Reply<SsoFinish> {
    let code =
        request.code.ok_or_else(|| Refusal::invalid("there is no `code`; give the one that the provider sent"))?;
    let (provider, verifier, _permit) = app.provider(&request.secret).await?;
    let (grant, claims) = provider.redeem(&code, &verifier).await.map_err(failed)?;
    let name = sso::sign_in(&app.engine, provider.settings, grant, claims).await?;
    let caller = Caller::new(app.engine.view(), &name, None, now()).ok_or_else(|| failed(sso::Error::Refused))?;
    if !request.terminal {
        let (ticket, _) = app.tickets.issue(&name, Credential::Account(caller.user.account))?;
        return Ok(Json(SsoFinish { credential: format!("{TICKET}{ticket}") }));
    }
    let credential = format!("allot_{}", new_secret()?);
    let wanted = TokenRequest { user: None, name: Some("login".to_owned()), expires_in: Some(Duration(TOKEN_LIFE)) };
    let hash = hash(&credential);
    app.engine.write(move |state| Ok(users::create_token(state, &caller, wanted, hash)?)).await?;
    Ok(Json(SsoFinish { credential }))
}

pub fn router() -> Router<Arc<AppState>> {
    let is_on = |State(app): App| async move { Json(app.engine.view().sso.is_some()) };
    Router::new()
        .route("/api/v1/sso", get(is_on))
        .route("/api/v1/sso/start", post(start))
        .route("/api/v1/sso/finish", post(finish))
}
