//! Single sign-on by OpenID Connect.

use std::collections::BTreeMap;

use allot_core::layout::Layout;
use allot_core::{Refusal, Span, refuse};
use serde::{Deserialize, Serialize};
use url::{Host, Url};
use utoipa::ToSchema;

use crate::value::Duration;

/// The `sso` section of a cluster file. It is replaced whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SsoSettings {
    pub issuer: String,
    pub client_id: String,
    /// A file on the server's machine. A public client has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_secret_file: Option<String>,
    /// The dashboard's address, exactly as it is registered with the provider.
    pub redirect_url: String,
    /// The default is `profile` and `email`, and `groups` and `offline_access` if the provider has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    /// More parameters for the request that signs someone in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    /// The claim that gives a new user's name. The default is `preferred_username`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_claim: Option<String>,
    /// The default is `groups`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups_claim: Option<String>,
    /// The claim that gives a new user's Unix account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account_claim: Option<String>,
    /// Whether someone may sign in as an existing user of their name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopt_users: bool,
    /// How long the provider's last word on someone's groups is trusted. The default is 10 minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_age: Option<Duration>,
    /// The roles that each group gives.
    pub groups: BTreeMap<String, GroupRoles>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GroupRoles {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workspaces: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub projects: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub admin: bool,
}

/// Parses an address to which secrets may be sent.
pub fn secure_url(key: &str, text: &str) -> Result<Url, Refusal> {
    let is_loopback = |url: &Url| match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    match Url::parse(text) {
        Ok(url) if url.scheme() == "https" || url.scheme() == "http" && is_loopback(&url) => Ok(url),
        _ => refuse!(
            Invalid,
            "the `{key}` for single sign-on is not usable; it must start with https://, except on loopback"
        ),
    }
}

impl SsoSettings {
    pub fn max_age(&self) -> Span {
        self.max_age.as_ref().map_or(Span::secs(600), |age| age.0)
    }

    pub fn check(&self, layout: &Layout) -> Result<(), Refusal> {
        secure_url("issuer", &self.issuer)?;
        secure_url("redirect_url", &self.redirect_url)?;
        if !(Span::secs(5)..=Span::secs(86_400)).contains(&self.max_age()) {
            refuse!(Invalid, "the `max_age` of `sso` is out of range; give 5s to 24h");
        }
        let projects = || layout.allocations.iter().map(|allocation| &*allocation.project);
        for roles in self.groups.values() {
            roles.workspaces.iter().try_for_each(|name| layout.workspace_named(name).map(drop))?;
            if let Some(unknown) = roles.projects.iter().find(|name| projects().all(|known| known != *name)) {
                return Err(Refusal::unknown("project", unknown, std::collections::BTreeSet::from_iter(projects())));
            }
        }
        Ok(())
    }
}

/// A step of signing in. `secret` is made up by the client, and is the same in both.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SsoRequest {
    pub secret: String,
    /// Whether `allot login` asks, and not a browser.
    #[serde(default)]
    pub terminal: bool,
    /// What the provider has sent back, in the second step.
    pub code: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SsoStart {
    pub url: String,
    pub state: String,
}

#[derive(Serialize, Deserialize)]
pub struct SsoFinish {
    /// A token for a terminal, or a ticket for a browser.
    pub credential: String,
}
