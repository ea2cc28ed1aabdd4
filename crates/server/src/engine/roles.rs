//! Recording users' roles, which an administrator gives or which follow their groups.

use std::collections::BTreeSet;

use allot_api::sso::SsoSettings;

use super::EngineState;
use crate::access::registry::User;

/// Who makes the changes that follow from groups, in the audit list. No user can have this name.
pub const SIGN_ON: &str = "single sign-on";

fn roles(User { admin, workspaces, projects, account }: &User) -> String {
    let [workspaces, projects] =
        [workspaces, projects].map(|names| names.iter().cloned().collect::<Vec<_>>().join(","));
    format!(
        "admin={admin} workspaces={workspaces} projects={projects} account={}",
        account.as_deref().unwrap_or_default()
    )
}

pub fn store_user(state: &mut EngineState, by: &str, name: &str, user: User) {
    let old = state.registry.users.get(name);
    if old != Some(&user) {
        state.audit(by, format!("{} user {name}: {}", if old.is_some() { "set" } else { "created" }, roles(&user)));
        state.put(name, Some(user));
    }
}

pub fn with_roles(user: &User, groups: &BTreeSet<String>, settings: &SsoSettings) -> User {
    let roles = || groups.iter().filter_map(|group| settings.groups.get(group));
    User {
        admin: roles().any(|roles| roles.admin),
        workspaces: roles().flat_map(|roles| roles.workspaces.clone()).collect(),
        projects: roles().flat_map(|roles| roles.projects.clone()).collect(),
        account: user.account.clone(),
    }
}

/// Gives everyone who signs in by the provider the roles of their groups.
pub(super) fn follow_groups(state: &mut EngineState) {
    let (registry, Some(settings)) = (state.registry.clone(), state.settings.sso.clone()) else { return };
    for (name, identity) in &registry.identities {
        if let Some(user) = registry.users.get(name) {
            store_user(state, SIGN_ON, name, with_roles(user, &identity.groups, &settings));
        }
    }
}
