//! Routes for users, tokens and the audit log.

use allot_api::people::*;
use allot_api::status::timestamp;
use axum::Json;
use axum::extract::State;

use super::error::Reply;
use super::extract::{Body, Names, Params, page_size};
use super::{App, AppState};
use crate::access::ADMIN;
use crate::access::registry::{Consent, Token, User};
use crate::access::secrets::hash;
use crate::access::{Caller, Right};
use crate::services::users;

impl AppState {
    fn user_status(&self, name: &str, User { admin, workspaces, projects, account }: User) -> UserStatus {
        let layout = self.engine.view().layout.clone();
        let warning = match self.executor_status().shared_account {
            _ if name == ADMIN || !self.engine.executor.capabilities().runs_on_host => None,
            Some(shared) => Some(format!(
                "the server is not root, so all its users' jobs run as Unix account `{shared}`, and can read each other's \
                 files and the administrator's token"
            )),
            None => account
                .is_none()
                .then(|| format!("user `{name}` has no Unix account, so they cannot run jobs; map one with --account")),
        };
        UserStatus {
            name: name.to_owned(),
            workspaces: workspaces.into_iter().collect(),
            projects: projects.into_iter().collect(),
            allocations: layout
                .allocations()
                .filter(|(_, allocation)| allocation.owner == name)
                .map(|(_, allocation)| allocation.name.clone())
                .collect(),
            warnings: warning.into_iter().collect(),
            sso: self.engine.view().registry.identities.contains_key(name),
            admin,
            account,
        }
    }
}

fn token_status(Token { hash, user, name, created, expires, .. }: Token) -> TokenStatus {
    let id = Token::id(&hash).to_owned();
    TokenStatus {
        id,
        user,
        name,
        created_at: timestamp(created),
        expires_at: expires.map(timestamp),
        token: None,
        revoked_with_it: 0,
    }
}

/// Describes the caller.
#[utoipa::path(get, path = "/me", responses((status = 200, body = UserStatus)))]
pub async fn me(State(app): App, caller: Caller) -> Json<UserStatus> {
    Json(app.user_status(&caller.name, caller.user))
}

/// Lists users.
#[utoipa::path(get, path = "/users", responses((status = 200, body = Vec<UserStatus>)))]
pub async fn users(State(app): App, caller: Caller) -> Reply<Vec<UserStatus>> {
    caller.must(Right::Administer)?;
    Ok(Json(caller.view.registry.users.iter().map(|(name, user)| app.user_status(name, user.clone())).collect()))
}

/// Creates or changes a user.
#[utoipa::path(put, path = "/users/{user}", params(("user" = String, Path)), request_body = UserPatch, responses((status = 200, body = UserStatus)))]
pub async fn set_user(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(mut patch): Body<UserPatch>,
) -> Reply<UserStatus> {
    caller.must(Right::Administer)?;
    users::check_unused(&app.engine, &name).await?;
    if let Some(account) = patch.account.as_mut().filter(|account| !account.is_empty()) {
        *account = users::account_named(&app.engine, account)?;
    }
    let shared_account = app.executor_status().shared_account;
    let set = app.engine.write(move |state| {
        let consents = patch.shared_account;
        users::check_consent(state, &name, shared_account.filter(|_| !consents))?;
        users::set_user(state, &caller, &name, patch)?;
        if consents {
            state.put(users::SHARED_ACCOUNT, Some(Consent(caller.name.clone())));
        }
        Ok((state.registry.user(&name)?.clone(), name))
    });
    let (user, name) = set.await?;
    Ok(Json(app.user_status(&name, user)))
}

/// Deletes a user and their tokens. No file is touched.
#[utoipa::path(delete, path = "/users/{user}", params(("user" = String, Path)), responses((status = 200, body = UserStatus)))]
pub async fn delete_user(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<UserStatus> {
    caller.must(Right::Administer)?;
    let was = UserStatus { warnings: Vec::new(), ..app.user_status(&name, caller.view.registry.user(&name)?.clone()) };
    app.engine.write(move |state| Ok(users::delete_user(state, &caller, &name)?)).await?;
    Ok(Json(was))
}

/// Lists the caller's tokens, or for a server administrator everyone's.
#[utoipa::path(get, path = "/tokens", responses((status = 200, body = Vec<TokenStatus>)))]
pub async fn tokens(caller: Caller) -> Json<Vec<TokenStatus>> {
    let own = caller.view.registry.tokens.values().filter(|token| caller.may(Right::SpeakFor(&token.user)));
    let mut tokens: Vec<_> = own.cloned().map(token_status).collect();
    tokens.sort_by_key(|token| token.created_at);
    Json(tokens)
}

/// Makes a token. Only its hash is kept.
#[utoipa::path(post, path = "/tokens", request_body = TokenRequest, responses((status = 200, body = TokenStatus)))]
pub async fn create_token(State(app): App, caller: Caller, Body(request): Body<TokenRequest>) -> Reply<TokenStatus> {
    let secret = format!("allot_{}", crate::access::secrets::new_secret()?);
    let hash = hash(&secret);
    let token = app.engine.write(move |state| Ok(users::create_token(state, &caller, request, hash)?)).await?;
    Ok(Json(TokenStatus { token: Some(secret), ..token_status(token) }))
}

/// Revokes a token, and those that were made with it.
#[utoipa::path(delete, path = "/tokens/{token}", params(("token" = String, Path)), responses((status = 200, body = TokenStatus)))]
pub async fn revoke_token(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<TokenStatus> {
    let (token, revoked_with_it) = app.engine.write(move |state| Ok(users::revoke_token(state, &caller, &id)?)).await?;
    Ok(Json(TokenStatus { revoked_with_it, ..token_status(token) }))
}

/// Lists who changed what, newest first.
#[utoipa::path(get, path = "/audit", params(AuditQuery), responses((status = 200, body = Vec<AuditEntry>)))]
pub async fn audit(State(app): App, caller: Caller, Params(query): Params<AuditQuery>) -> Reply<Vec<AuditEntry>> {
    caller.must(Right::Administer)?;
    let limit = page_size(query.limit, "entries")?;
    let audit_entries = app.engine.reader.audit_entries(query.user.as_deref(), query.before, limit).await?.into_iter();
    Ok(Json(
        audit_entries
            .map(|(number, entry)| AuditEntry { number, at: timestamp(entry.at), user: entry.user, what: entry.what })
            .collect(),
    ))
}
