//! Single sign-on: users whom a provider vouches for, and whose roles follow its groups.

mod provider;

use std::time::Duration;

use allot_api::sso::SsoSettings;
use allot_core::refusal::quoted;
use allot_core::{Refusal, Span, Time, refuse};
use allot_executor::now;
use futures_util::StreamExt;

pub use self::provider::{Claims, Error, Provider};
use super::users;
use crate::access::ADMIN;
use crate::access::registry::{Grant, Identity, User};
use crate::engine::{Failure, Handle, SIGN_ON, store_user, with_roles};

const CHECKS_AT_ONCE: usize = 8;

fn groups_claim(settings: &SsoSettings) -> &str {
    settings.groups_claim.as_deref().unwrap_or("groups")
}

/// Returns the name that someone new would have.
fn name_in(claims: &Claims, settings: &SsoSettings) -> Result<String, Refusal> {
    let claim = settings.user_claim.as_deref().unwrap_or("preferred_username");
    let Some(name) = claims.text(claim) else {
        refuse!(
            Forbidden,
            "the provider gave no claim {}; an administrator sets `user_claim` or `scopes`",
            quoted(claim)
        );
    };
    Ok(name.replace(|it: char| !it.is_alphanumeric() && !"_-".contains(it), "."))
}

/// Records a sign-in, creating the user if need be, and returns their name.
pub async fn sign_in(engine: &Handle, settings: SsoSettings, grant: Grant, claims: Claims) -> Result<String, Failure> {
    let (registry, groups) = (engine.view().registry.clone(), claims.list(groups_claim(&settings)));
    let subject = claims.text("sub").unwrap_or_default().to_owned();
    let is_theirs = |identity: &Identity| identity.issuer == settings.issuer && identity.subject == subject;
    let known = registry.identities.iter().find(|(_, identity)| is_theirs(identity)).map(|(name, _)| name.clone());
    let has_a_role = groups.iter().any(|group| settings.groups.contains_key(group));
    let no_role = || {
        Refusal::new(
            allot_core::RefusalKind::Forbidden,
            "you are in no group that may use allot; ask an administrator to add you to one",
        )
    };
    let mut account = None;
    let name = match known {
        Some(name) => name,
        None if !has_a_role => return Err(no_role().into()),
        None => {
            let name = name_in(&claims, &settings)?;
            users::check_unused(engine, &name).await?;
            if let Some(named) = settings.account_claim.as_ref().and_then(|claim| claims.text(claim)) {
                account = Some(users::account_named(engine, named)?);
            }
            name
        }
    };
    let needs_id_token = claims.needs_id_token(groups_claim(&settings));
    if grant.refresh_token.is_none() {
        tracing::warn!("the sign-on provider gave no refresh token, so {name} must soon sign in again; see `scopes`");
    }
    let shared_account = tokio::task::block_in_place(|| engine.executor.status()).shared_account;
    let recorded = engine.write(move |state| {
        let old = state.registry.identities.get(&name).filter(|identity| identity.issuer == settings.issuer);
        let user = state.registry.users.get(&name).cloned();
        let may_have_it = old.map_or(user.is_none() || settings.adopt_users, |identity| identity.subject == subject);
        if name == ADMIN || !may_have_it {
            refuse!(
                Conflict,
                "user `{name}` exists, and is not yours; an administrator may set `adopt_users` if it is"
            );
        }
        let user = user.unwrap_or(User { account, ..User::default() });
        users::check_consent(state, &name, shared_account)?;
        users::check(state, &name, &user)?;
        store_user(state, SIGN_ON, &name, with_roles(&user, &groups, &settings));
        let valid_until = state.now + settings.max_age();
        state.put(
            &name,
            Some(Identity {
                issuer: settings.issuer,
                subject,
                groups,
                needs_id_token,
                grant: Some(grant),
                valid_until,
            }),
        );
        Ok(name)
    });
    let name = recorded.await?;
    if has_a_role { Ok(name) } else { Err(no_role().into()) }
}

/// Asks the provider about one user again, and stores what it says.
async fn check(engine: &Handle, provider: &Provider, name: String, old: Identity) -> Result<(), Error> {
    let (asked_at, Some(grant)) = (now(), &old.grant) else { return Ok(()) };
    let mut new = old.clone();
    let outcome = async {
        let (grant, id_token) = provider.refresh(grant).await?;
        // A refresh token may serve only once, so the next is kept whatever follows.
        let claims = provider.claims(new.grant.insert(grant), id_token.as_deref()).await?;
        if old.needs_id_token && id_token.is_none() {
            return Err(anyhow::anyhow!("it gave no new ID token, and only those have the groups").into());
        }
        Some(claims).filter(|claims| claims.text("sub") == Some(&old.subject)).ok_or(Error::Refused)
    };
    let outcome = outcome.await;
    match &outcome {
        Ok(claims) => {
            new.groups = claims.list(groups_claim(&provider.settings));
            new.valid_until = asked_at + provider.settings.max_age();
        }
        Err(Error::Refused) => (new.grant, new.valid_until) = (None, Time(0)),
        Err(_) if new.grant == old.grant => return outcome.map(drop),
        Err(_) => {}
    }
    let stored = engine.write(move |state| {
        // They may have signed in again, or been deleted, meanwhile.
        if state.registry.identities.get(&name).is_some_and(|present| present.grant == old.grant) {
            if new.grant.is_none() {
                state.audit(SIGN_ON, format!("the provider no longer vouches for {name}"));
            }
            if let Some((user, settings)) = state.registry.users.get(&name).zip(state.settings.sso.as_ref()) {
                store_user(state, SIGN_ON, &name, with_roles(user, &new.groups, settings));
            }
            state.put(&name, Some(new));
        }
        Ok(())
    });
    // The engine reports a database that fails.
    _ = stored.await;
    outcome.map(drop).or_else(|error| if matches!(error, Error::Refused) { Ok(()) } else { Err(error) })
}

/// Checks each user once half of `max_age` has passed, which leaves time to try again.
async fn check_due(engine: &Handle, settings: SsoSettings) -> Result<(), Error> {
    let due_by = now() + Span(settings.max_age().0 / 2);
    let is_due = |identity: &Identity| {
        let is_overlong = identity.valid_until > now() + settings.max_age();
        identity.issuer == settings.issuer
            && identity.grant.is_some()
            && (identity.valid_until <= due_by || is_overlong)
    };
    let mut due = engine.view().registry.identities.clone();
    due.retain(|_, identity| is_due(identity));
    if due.is_empty() {
        return Ok(());
    }
    let provider = Provider::discover(settings).await?;
    let checks = Vec::from_iter(due.into_iter().map(|(name, identity)| check(engine, &provider, name, identity)));
    futures_util::stream::iter(checks).buffer_unordered(CHECKS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

pub async fn keep_checking(mut engine: Handle) {
    let mut last_error = None;
    loop {
        let Ok(Some(settings)) = engine.views.wait_for(|view| view.sso.is_some()).await.map(|view| view.sso.clone())
        else {
            return;
        };
        let pause = Duration::from_millis(settings.max_age().0 / 20).min(Duration::from_secs(10));
        let error = check_due(&engine, settings).await.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("{error}");
        }
        last_error = error;
        tokio::time::sleep(pause).await;
    }
}
