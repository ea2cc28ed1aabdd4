//! Changing users, tokens and sessions.

use std::collections::BTreeSet;

use allot_api::limits;
use allot_api::people::{TokenRequest, UserPatch};
use allot_core::edit::check_name;
use allot_core::job::EXTERNAL_USER;
use allot_core::refusal::quoted;
use allot_core::units::listing;
use allot_core::{Refusal, Span, refuse};
use allot_store::Filter;

use crate::access::ADMIN;
use crate::access::registry::{Identity, OutsideScheduler, Session, Token, User};
use crate::access::{Caller, Right};
use crate::engine::{EngineState, Failure, Handle, store_user};

pub const SHARED_ACCOUNT: &str = "shared_account";

/// Refuses a new user the name of one whose jobs or use are still on record.
pub async fn check_unused(engine: &Handle, name: &str) -> Result<(), Failure> {
    let theirs = Filter { user: Some(name.to_owned()), ..Filter::default() };
    if engine.view().registry.user(name).is_err()
        && (!engine.reader.jobs(&theirs, 1).await?.is_empty() || engine.reader.is_in_ledger(name).await?)
    {
        refuse!(
            Conflict,
            "an earlier user `{name}` left jobs, whose logs, secrets and use would pass to this one; choose another name"
        );
    }
    Ok(())
}

/// Returns a Unix account as it is stored, if jobs could run under it.
pub fn account_named(engine: &Handle, account: &str) -> Result<String, Refusal> {
    if account.contains(':') && !engine.executor.capabilities().runs_on_host {
        return allot_executor::host::Ids::of(account).map(|_| account.to_owned());
    }
    Ok(tokio::task::block_in_place(|| allot_executor::host::account(account))?.name)
}

/// Refuses the first user of a server whose jobs all share one account, until that has been accepted.
pub fn check_consent(state: &EngineState, name: &str, shared_account: Option<String>) -> Result<(), Refusal> {
    let users = &state.registry.users;
    let is_first =
        users.len() == 1 && !users.contains_key(name) && !state.registry.consents.contains_key(SHARED_ACCOUNT);
    if let Some(account) = shared_account.filter(|_| is_first) {
        refuse!(
            Conflict,
            "this server is not root, so every user's jobs would run as Unix account `{account}` and could read the \
             administrator's token; run it as root, or accept that once with --shared-account"
        );
    }
    Ok(())
}

pub fn check(state: &EngineState, name: &str, user: &User) -> Result<(), Refusal> {
    check_name("user", name)?;
    if name == EXTERNAL_USER || name == ADMIN && !user.admin {
        refuse!(Invalid, "user `{name}` is the server's own and cannot be changed so; name another");
    }
    let mut others = state.registry.users.iter().filter(|(other, _)| *other != name && user.account.is_some());
    if let Some((other, _)) = others.find(|(_, other)| other.account == user.account) {
        refuse!(Conflict, "that Unix account is mapped to user `{other}` already; give each user their own");
    }
    Ok(())
}

/// Updates a user, or creates one that does not exist.
pub fn set_user(state: &mut EngineState, caller: &Caller, name: &str, patch: UserPatch) -> Result<(), Refusal> {
    let layout = state.scheduler.cell().layout();
    let old = state.registry.users.get(name);
    for workspace in patch.workspaces.iter().flatten() {
        layout.workspace_named(workspace)?;
    }
    let projects: BTreeSet<&str> = layout.allocations.iter().map(|allocation| &*allocation.project).collect();
    if let Some(unknown) = patch.projects.iter().flatten().find(|name| !projects.contains(name.as_str())) {
        return Err(Refusal::unknown("project", unknown, projects));
    }
    let was = old.cloned().unwrap_or_default();
    let user = User {
        admin: patch.admin.unwrap_or(was.admin),
        workspaces: patch.workspaces.map_or(was.workspaces, BTreeSet::from_iter),
        projects: patch.projects.map_or(was.projects, BTreeSet::from_iter),
        account: patch.account.or(was.account).filter(|account| !account.is_empty()),
    };
    check(state, name, &user)?;
    if let Some(identity) = state.registry.identities.get(name) {
        if state.settings.sso.as_ref().is_none_or(|sso| sso.issuer != identity.issuer) {
            // Their provider has gone, so this makes them an ordinary user.
            state.put::<Identity>(name, None);
        } else if old.is_some_and(|old| User { account: user.account.clone(), ..old.clone() } != user) {
            refuse!(Conflict, "the roles of `{name}` follow their groups; change those, or `sso` in the cluster file");
        }
    }
    store_user(state, &caller.name, name, user);
    Ok(())
}

pub fn delete_user(state: &mut EngineState, caller: &Caller, name: &str) -> Result<(), Refusal> {
    state.registry.user(name)?;
    let cell = state.scheduler.cell();
    let has = [
        (name == ADMIN, "the server itself"),
        (cell.jobs().any(|job| job.spec.user == name), "jobs that have not ended"),
        (state.registry.notebooks.values().any(|notebook| notebook.owner == name), "notebooks"),
        (cell.layout().allocations().any(|(_, allocation)| allocation.owner == name), "an allocation"),
    ];
    if has.iter().any(|(has, _)| *has) {
        let what = listing(has.iter().filter(|(has, _)| *has).map(|(_, what)| what), "and");
        refuse!(Conflict, "user `{name}` still owns {what}; remove that first, or just revoke their tokens");
    }
    drop_tokens(state, |token| token.user == name);
    drop_sessions(state, name, 0);
    state.put::<User>(name, None);
    state.put::<Identity>(name, None);
    state.audit(&caller.name, format!("deleted user {name}"));
    Ok(())
}

/// Deletes the matching tokens and every token that was made with them, for whichever user. Returns how many were
/// deleted.
fn drop_tokens(state: &mut EngineState, matches: impl Fn(&Token) -> bool) -> usize {
    let registry = state.registry.clone();
    let mut to_delete: Vec<_> = registry.tokens.iter().filter(|(_, token)| matches(token)).map(|(id, _)| id).collect();
    let before = registry.tokens.len();
    while let Some(id) = to_delete.pop() {
        state.put::<Token>(id, None);
        to_delete
            .extend(registry.tokens.iter().filter(|(_, token)| token.parent.as_ref() == Some(id)).map(|(id, _)| id));
        for (name, scheduler) in
            registry.schedulers.iter().filter(|(_, scheduler)| scheduler.parent.as_ref() == Some(id))
        {
            state.put(name, Some(OutsideScheduler { hash: String::new(), parent: None, ..scheduler.clone() }));
        }
    }
    before - state.registry.tokens.len()
}

/// Deletes all of a user's sessions but the newest `kept`, and anyone's sessions that have expired.
fn drop_sessions(state: &mut EngineState, user: &str, kept: usize) {
    let registry = state.registry.clone();
    let now = state.now;
    let mut user_sessions: Vec<_> = registry.sessions.iter().filter(|(_, session)| session.user == user).collect();
    user_sessions.sort_by_key(|(_, session)| std::cmp::Reverse(session.expires));
    let ended = registry.sessions.iter().filter(|(_, session)| session.expires <= now);
    for (name, _) in user_sessions.into_iter().skip(kept).chain(ended) {
        state.put::<Session>(name, None);
    }
}

pub fn open_session(state: &mut EngineState, name: &str, session: Session) -> Result<(), Refusal> {
    state.registry.user(&session.user)?;
    drop_sessions(state, &session.user, limits::SESSIONS - 1);
    state.put(name, Some(session));
    Ok(())
}

pub fn create_token(
    state: &mut EngineState,
    caller: &Caller,
    request: TokenRequest,
    hash: String,
) -> Result<Token, Refusal> {
    let user = request.user.unwrap_or_else(|| caller.name.clone());
    let now = state.now;
    caller.must(Right::SpeakFor(&user))?;
    state.registry.user(&user)?;
    // Without this check, a request that was under way would outlast its token's revocation.
    if caller.token.as_ref().is_some_and(|id| !state.registry.tokens.contains_key(id)) {
        refuse!(Forbidden, "the token has just been revoked; ask a server administrator for another");
    }
    if request.expires_in.as_ref().is_some_and(|length| length.0 == Span::ZERO) {
        refuse!(Invalid, "a token that expires in 0s is of no use; leave `expires_in` out for one that never does");
    }
    if let Some(name) = &request.name {
        check_name("token", name)?;
    }
    if state.registry.tokens.values().filter(|token| token.user == user && token.is_valid(now)).count()
        >= limits::TOKENS
    {
        refuse!(LimitReached, "user `{user}` has {} tokens, which is the limit; revoke one", limits::TOKENS);
    }
    let parent_expires = caller.token.as_ref().and_then(|id| caller.view.registry.tokens.get(id)?.expires);
    let expires = request.expires_in.map(|length| now + length.0).into_iter().chain(parent_expires).min();
    drop_tokens(state, |token| token.user == user && !token.is_valid(now));
    state.audit(&caller.name, format!("created token {} for {user}", Token::id(&hash)));
    let token = Token { hash, user, name: request.name, created: now, expires, parent: caller.token.clone() };
    state.put(Token::id(&token.hash), Some(token.clone()));
    Ok(token)
}

/// Revokes a token. Returns it, and how many tokens that were made with it were revoked too.
pub fn revoke_token(state: &mut EngineState, caller: &Caller, id: &str) -> Result<(Token, usize), Refusal> {
    let Some(token) = state.registry.tokens.get(id).filter(|token| caller.may(Right::SpeakFor(&token.user))).cloned()
    else {
        refuse!(
            NotFound,
            "there is no token {}; `allot token list` gives the ids",
            quoted(&id.chars().take(12).collect::<String>())
        );
    };
    let others = drop_tokens(state, |other| other.hash == token.hash) - 1;
    let with_it = if others > 0 { format!(", and {others} made with it") } else { String::new() };
    state.audit(&caller.name, format!("revoked token {id} of {}{with_it}", token.user));
    Ok((token, others))
}
