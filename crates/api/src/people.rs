//! Users, their tokens, and the record of what they changed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::value::Duration;

/// Changes to a user. Omitted fields keep their values, and a given list replaces the current one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserPatch {
    /// Whether the user administers the server.
    pub admin: Option<bool>,
    /// The workspaces that the user is a member of.
    pub workspaces: Option<Vec<String>>,
    /// The projects that the user administers.
    pub projects: Option<Vec<String>>,
    /// The user's Unix account. An empty name clears it.
    pub account: Option<String>,
    /// Accepts that all users' jobs share one Unix account. A local server that is not root needs this once.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shared_account: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UserStatus {
    pub name: String,
    pub admin: bool,
    pub workspaces: Vec<String>,
    pub projects: Vec<String>,
    /// The allocations that the user owns.
    pub allocations: Vec<String>,
    pub account: Option<String>,
    /// Whether the user signs in by single sign-on, and so has the roles of their groups.
    #[serde(default)]
    pub sso: bool,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    /// The user that the token is for. The default is the caller.
    pub user: Option<String>,
    /// A label that says what the token is for.
    pub name: Option<String>,
    /// The token's lifetime. By default it never expires, but it cannot outlast the token that requests it.
    pub expires_in: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenStatus {
    pub id: String,
    pub user: String,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// The secret token. It is returned only once, when it is created.
    pub token: Option<String>,
    /// In the reply to a revocation, the number of tokens that were created with this one and are revoked with it.
    #[serde(default)]
    pub revoked_with_it: usize,
}

#[derive(Serialize, ToSchema)]
pub struct SessionStatus {
    pub user: String,
    /// A value that each request must send in the `Allot-Proof` header.
    pub proof: String,
    pub expires_at: Timestamp,
}

/// A record of one change and who made it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub number: u64,
    pub at: Timestamp,
    pub user: String,
    pub what: String,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    pub user: Option<String>,
    /// Only entries with a lower number.
    pub before: Option<u64>,
    /// The number of entries to return. The default is 100, and the maximum is 1000.
    pub limit: Option<usize>,
}
