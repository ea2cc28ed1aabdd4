//! Users, their tokens, and the record of what they changed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::value::Duration;

/// What is left out stays as it is, and a list that is given replaces the present one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserPatch {
    /// Whether they administer the server.
    pub admin: Option<bool>,
    /// Those that they are a member of.
    pub workspaces: Option<Vec<String>>,
    /// Those that they administer.
    pub projects: Option<Vec<String>>,
    /// Their Unix account. An empty name clears it.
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
    /// Those that they own.
    pub allocations: Vec<String>,
    pub account: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    /// The default is the caller.
    pub user: Option<String>,
    /// What it is for.
    pub name: Option<String>,
    /// The default is never. It cannot outlast the token that asks for it.
    pub expires_in: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenStatus {
    pub id: String,
    pub user: String,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// Given only once, when it is made.
    pub token: Option<String>,
    /// In the reply to a revocation: how many tokens had been made with it.
    #[serde(default)]
    pub revoked_with_it: usize,
}

#[derive(Serialize, ToSchema)]
pub struct SessionStatus {
    pub user: String,
    /// Each request must bear it in the header `Allot-Proof`.
    pub proof: String,
    pub expires_at: Timestamp,
}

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
    /// 100 unless given, and at most 1000.
    pub limit: Option<usize>,
}
