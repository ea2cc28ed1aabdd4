//! The API's errors, and their codes.

use allot_core::RefusalKind;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// An error's body has the code as text, so that an older client can read a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    /// The request itself is at fault.
    Refused(RefusalKind),
    Unauthorized,
    MethodNotAllowed,
    TlsOnly,
    TooLarge,
    TooSlow,
    /// What has changed since the caller's last look is no longer known.
    Resynchronise,
    Overloaded,
    Stopping,
    NoLeader,
    /// The leader cannot renew its lease, so another server may lead by now.
    CutOff,
    Cluster,
    System,
    Database,
}

impl ErrorCode {
    pub fn name(self) -> &'static str {
        match self {
            ErrorCode::Refused(kind) => kind.code(),
            ErrorCode::Unauthorized => "unauthorized",
            ErrorCode::MethodNotAllowed => "not_allowed",
            ErrorCode::TlsOnly => "tls_only",
            ErrorCode::TooLarge => "too_large",
            ErrorCode::TooSlow => "too_slow",
            ErrorCode::Resynchronise => "resynchronise",
            ErrorCode::Overloaded => "overloaded",
            ErrorCode::Stopping => "stopping",
            ErrorCode::NoLeader => "no_leader",
            ErrorCode::CutOff => "cut_off",
            ErrorCode::Cluster => "cluster",
            ErrorCode::System => "system",
            ErrorCode::Database => "database",
        }
    }
}

impl From<RefusalKind> for ErrorCode {
    fn from(kind: RefusalKind) -> ErrorCode {
        ErrorCode::Refused(kind)
    }
}

impl PartialEq<ErrorCode> for String {
    fn eq(&self, code: &ErrorCode) -> bool {
        self == code.name()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    pub code: String,
    /// One sentence that names the cause and the remedy.
    pub message: String,
}
