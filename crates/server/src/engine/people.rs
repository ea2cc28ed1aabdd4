//! Changing users, tokens and sessions.

use std::collections::BTreeSet;

use allot_api::limits;
use allot_api::people::{TokenRequest, UserPatch};
use allot_core::job::POD_USER;
use allot_core::layout::check_name;
use allot_core::refusal::quoted;
use allot_core::units::listing;
use allot_core::{Refusal, Span, refuse};

use super::Desk;
use crate::ADMIN;
use crate::access::{Caller, Right};
use crate::registry::{OutsideScheduler, Session, Token, User};

fn roles(User { admin, workspaces, projects, account }: &User) -> String {
    let [workspaces, projects] = [workspaces, projects].map(|names| Vec::from_iter(names.iter().cloned()).join(","));
    format!(
        "admin={admin} workspaces={workspaces} projects={projects} account={}",
        account.as_deref().unwrap_or_default()
    )
}

impl Desk {
    /// Creates the user if need be.
    pub fn set_user(&mut self, caller: &Caller, name: &str, patch: UserPatch) -> Result<(), Refusal> {
        check_name("user", name)?;
        if name == POD_USER || name == ADMIN && patch.admin == Some(false) {
            refuse!(Invalid, "user `{name}` is the server's own and cannot be changed so; name another");
        }
        let (layout, old) = (self.scheduler.cell().layout(), self.registry.users.get(name));
        patch.workspaces.iter().flatten().try_for_each(|name| layout.workspace_named(name).map(drop))?;
        let projects: BTreeSet<&str> = layout.allocations.iter().map(|it| &*it.project).collect();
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
        let mut others = self.registry.users.iter().filter(|(other, _)| *other != name && user.account.is_some());
        if let Some((other, _)) = others.find(|(_, other)| other.account == user.account) {
            refuse!(Conflict, "that Unix account is mapped to user `{other}` already; give each user their own");
        }
        if old != Some(&user) {
            self.record(
                &caller.name,
                format!("{} user {name}: {}", if old.is_some() { "set" } else { "created" }, roles(&user)),
            );
            self.put(name, Some(user));
        }
        Ok(())
    }

    pub fn delete_user(&mut self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        self.registry.user(name)?;
        let cell = self.scheduler.cell();
        let has = [
            (name == ADMIN, "the server itself"),
            (cell.jobs().any(|job| job.spec.user == name), "jobs that have not ended"),
            (self.registry.notebooks.values().any(|it| it.owner == name), "notebooks"),
            (cell.layout().allocations().any(|(_, it)| it.owner == name), "an allocation"),
        ];
        if has.iter().any(|(has, _)| *has) {
            let what = listing(has.iter().filter(|(has, _)| *has).map(|(_, what)| what), "and");
            refuse!(Conflict, "user `{name}` still owns {what}; remove that first, or just revoke their tokens");
        }
        self.drop_tokens(|token| token.user == name);
        self.drop_sessions(name, 0);
        self.put::<User>(name, None);
        self.record(&caller.name, format!("deleted user {name}"));
        Ok(())
    }

    /// With those that were made with them, for whichever user. Returns how many went.
    fn drop_tokens(&mut self, goes: impl Fn(&Token) -> bool) -> usize {
        let registry = self.registry.clone();
        let mut doomed = Vec::from_iter(registry.tokens.iter().filter(|(_, it)| goes(it)).map(|(id, _)| id));
        let before = registry.tokens.len();
        while let Some(id) = doomed.pop() {
            self.put::<Token>(id, None);
            doomed.extend(registry.tokens.iter().filter(|(_, it)| it.parent.as_ref() == Some(id)).map(|(id, _)| id));
            for (name, scheduler) in registry.schedulers.iter().filter(|(_, it)| it.parent.as_ref() == Some(id)) {
                self.put(name, Some(OutsideScheduler { hash: String::new(), parent: None, ..scheduler.clone() }));
            }
        }
        before - self.registry.tokens.len()
    }

    /// All of a user's but the newest few, and anyone's that have ended.
    fn drop_sessions(&mut self, user: &str, kept: usize) {
        let (registry, now) = (self.registry.clone(), self.now);
        let mut theirs = Vec::from_iter(registry.sessions.iter().filter(|(_, it)| it.user == user));
        theirs.sort_by_key(|(_, it)| std::cmp::Reverse(it.expires));
        let ended = registry.sessions.iter().filter(|(_, it)| it.expires <= now);
        theirs.into_iter().skip(kept).chain(ended).for_each(|(name, _)| self.put::<Session>(name, None));
    }

    pub fn open_session(&mut self, name: &str, session: Session) -> Result<(), Refusal> {
        self.registry.user(&session.user)?;
        self.drop_sessions(&session.user, limits::SESSIONS - 1);
        self.put(name, Some(session));
        Ok(())
    }

    pub fn create_token(&mut self, caller: &Caller, request: TokenRequest, hash: String) -> Result<Token, Refusal> {
        let (user, now) = (request.user.unwrap_or_else(|| caller.name.clone()), self.now);
        caller.must(Right::SpeakFor(&user))?;
        self.registry.user(&user)?;
        // Or a request that was under way would outlast its token's revocation.
        if caller.token.as_ref().is_some_and(|id| !self.registry.tokens.contains_key(id)) {
            refuse!(Forbidden, "the token has just been revoked; ask a server administrator for another");
        }
        if request.expires_in.as_ref().is_some_and(|length| length.0 == Span::ZERO) {
            refuse!(Invalid, "a token that expires in 0s is of no use; leave `expires_in` out for one that never does");
        }
        request.name.iter().try_for_each(|name| check_name("token", name))?;
        if self.registry.tokens.values().filter(|it| it.user == user && it.is_valid(now)).count() >= limits::TOKENS {
            refuse!(LimitReached, "user `{user}` has {} tokens, which is the limit; revoke one", limits::TOKENS);
        }
        let parents_end = caller.token.as_ref().and_then(|id| caller.view.registry.tokens.get(id)?.expires);
        let expires = request.expires_in.map(|length| now + length.0).into_iter().chain(parents_end).min();
        self.drop_tokens(|token| token.user == user && !token.is_valid(now));
        self.record(&caller.name, format!("created token {} for {user}", Token::id(&hash)));
        let token = Token { hash, user, name: request.name, created: now, expires, parent: caller.token.clone() };
        self.put(Token::id(&token.hash), Some(token.clone()));
        Ok(token)
    }

    /// Returns it, and how many that were made with it have gone too.
    pub fn revoke_token(&mut self, caller: &Caller, id: &str) -> Result<(Token, usize), Refusal> {
        let Some(token) = self.registry.tokens.get(id).filter(|it| caller.may(Right::SpeakFor(&it.user))).cloned()
        else {
            refuse!(
                NotFound,
                "there is no token {}; `allot token list` gives the ids",
                quoted(&id.chars().take(12).collect::<String>())
            );
        };
        let others = self.drop_tokens(|it| it.hash == token.hash) - 1;
        let with_it = if others > 0 { format!(", and {others} made with it") } else { String::new() };
        self.record(&caller.name, format!("revoked token {id} of {}{with_it}", token.user));
        Ok((token, others))
    }

    /// A workspace that is made again under an old name must not inherit its members.
    pub(super) fn forget_deleted_workspaces(&mut self) {
        let (layout, registry) = (self.scheduler.cell().layout().clone(), self.registry.clone());
        let is_gone = |name: &String| !layout.workspaces.contains_key(name);
        for (name, user) in registry.users.iter().filter(|(_, user)| user.workspaces.iter().any(is_gone)) {
            let workspaces = user.workspaces.iter().filter(|name| !is_gone(name)).cloned().collect();
            self.put(name, Some(User { workspaces, ..user.clone() }));
        }
        for (name, it) in registry.schedulers.iter().filter(|(_, it)| it.workspaces.iter().any(is_gone)) {
            let workspaces = it.workspaces.iter().filter(|name| !is_gone(name)).cloned().collect();
            self.put(name, Some(OutsideScheduler { workspaces, ..it.clone() }));
        }
        for name in registry.workspace_pause_rules.keys().filter(|name| is_gone(name)) {
            self.put::<allot_api::notebook::PauseRules>(name, None);
        }
    }
}
