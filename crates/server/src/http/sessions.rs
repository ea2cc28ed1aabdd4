//! Signing a browser in and out.
//!
//! A session is two secrets. The cookie is out of any script's reach, but goes to every port of the host. The proof is
//! kept by the page, for its own origin alone, and sent in a header, which no other site can have a browser add.

use allot_api::notebook::Ticket;
use allot_api::people::SessionStatus;
use allot_api::status::timestamp;
use allot_core::{Span, refuse};
use allot_executor::now;
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;

use super::auth::unauthorized;
use super::error::{ApiError, Reply};
use super::{App, AppState};
use crate::access::ADMIN;
use crate::access::registry::SESSION_LIFE;
use crate::access::registry::{Credential, Session};
use crate::access::secrets::{hash, is_same, new_secret};
use crate::access::{Caller, Delegate};
use crate::services::notebooks::cookies;
use crate::services::users;

pub const PROOF: &str = "allot-proof";
pub const TICKET: &str = "allot_ticket_";
pub const TICKETS_EACH: usize = 20;

impl AppState {
    /// Returns a cookie name that differs from those of servers on the host's other ports.
    fn cookie_name(&self) -> String {
        format!("allot-{}=", &hash(&self.engine.key)[..8])
    }

    /// Builds the `Set-Cookie` header. The cookie has no `Path`, so the browser sends it only to the API.
    fn cookie(&self, headers: &HeaderMap, value: &str, life: Span) -> [(header::HeaderName, String); 1] {
        let is_behind_tls = headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
        let secure = if is_behind_tls || self.server.info.url.starts_with("https") { "; Secure" } else { "" };
        let name = self.cookie_name();
        let seconds = life.0 / 1000;
        [(header::SET_COOKIE, format!("{name}{value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"))]
    }

    fn credential_of(&self, caller: &Caller) -> Credential {
        match &caller.token {
            Some(id) => Credential::Token(id.clone()),
            None if caller.name == ADMIN => Credential::ServerToken(hash(&self.server.info.token)),
            None => Credential::Account(caller.user.account.clone()),
        }
    }

    /// Returns the caller, or `None` if the credential that they signed in with is no longer valid.
    async fn caller_with(&self, user: &str, credential: &Credential) -> Result<Option<Caller>, ApiError> {
        let caller = |token| Caller::new(self.engine.view(), user, token, now());
        Ok(match credential {
            Credential::Token(id) => caller(Some(id)),
            Credential::Account(account) => caller(None).filter(|caller| caller.user.account == *account),
            Credential::ServerToken(known) => {
                let is_valid =
                    *known == hash(&self.server.info.token) || self.engine.reader.is_shared_token(known).await?;
                caller(None).filter(|_| is_valid)
            }
        })
    }

    /// Redeems a sign-in ticket. `signed_in` is the browser's current user, whom a link from someone else must not
    /// silently replace.
    pub async fn ticket_holder(&self, ticket: &str, signed_in: Option<Caller>) -> Result<Caller, ApiError> {
        let spent = || unauthorized("that link has been used or is over a minute old; run `allot dashboard` again");
        let (user, credential) =
            ticket.strip_prefix(TICKET).and_then(|secret| self.tickets.redeem(secret)).ok_or_else(spent)?;
        if let Some(Caller { name, .. }) = signed_in.filter(|caller| caller.name != user) {
            refuse!(
                Forbidden,
                "that link is for {user}, and you are signed in as {name}; sign out, then get a new one"
            );
        }
        self.caller_with(&user, &credential).await?.ok_or_else(spent)
    }

    /// Authenticates a browser by its session cookie and its proof.
    pub async fn browser(&self, headers: &HeaderMap, proof: &str) -> Result<Caller, ApiError> {
        let view = self.engine.view();
        let name = self.cookie_name();
        let proof = hash(proof);
        let mut known = cookies(headers)
            .filter_map(|cookie| view.registry.sessions.get_key_value(&hash(cookie.strip_prefix(&name)?)));
        let ended = || unauthorized("your session has ended; sign in again");
        let (id, session) =
            known.find(|(_, session)| is_same(&session.proof, &proof) && now() < session.expires).ok_or_else(ended)?;
        let caller = self.caller_with(&session.user, &session.credential).await?.ok_or_else(ended)?;
        Ok(Caller { delegate: Some(Delegate::Browser(id.clone())), ..caller })
    }
}

/// Gives a link that signs one browser in to the dashboard, once and within a minute.
#[utoipa::path(post, path = "/tickets", responses((status = 200, body = Ticket)))]
pub async fn create_ticket(State(app): App, caller: Caller) -> Reply<Ticket> {
    let (ticket, end) = app.tickets.issue(&caller.name, app.credential_of(&caller))?;
    Ok(Json(Ticket { url: format!("{}/#/enter/{TICKET}{ticket}", app.server.info.url), expires_at: timestamp(end) }))
}

/// Signs a browser in, for a token or a ticket. Its requests then bear the cookie, and the proof in `Allot-Proof`.
#[utoipa::path(post, path = "/session", responses((status = 200, body = SessionStatus)))]
pub async fn sign_in(State(app): App, caller: Caller, headers: HeaderMap) -> Result<impl IntoResponse, ApiError> {
    let cookie = new_secret()?;
    let proof = new_secret()?;
    let expires = now() + SESSION_LIFE;
    let session =
        Session { user: caller.name.clone(), credential: app.credential_of(&caller), proof: hash(&proof), expires };
    let id = hash(&cookie);
    app.engine.write(move |state| Ok(users::open_session(state, &id, session)?)).await?;
    let status = SessionStatus { user: caller.name, proof, expires_at: timestamp(expires) };
    Ok((app.cookie(&headers, &cookie, SESSION_LIFE), Json(status)))
}

/// Ends the caller's session, if they came with one.
#[utoipa::path(delete, path = "/session", responses((status = 204)))]
pub async fn sign_out(State(app): App, caller: Caller, headers: HeaderMap) -> Result<impl IntoResponse, ApiError> {
    if let Some(Delegate::Browser(id)) = caller.delegate {
        let closed = app.engine.write(move |state| {
            state.put::<Session>(&id, None);
            Ok(())
        });
        closed.await?;
    }
    Ok((StatusCode::NO_CONTENT, app.cookie(&headers, "", Span::ZERO)))
}
