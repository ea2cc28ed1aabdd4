//! Errors as the API gives them.

use allot_api::error::{ErrorBody, ErrorCode, ErrorDetail};
use allot_core::{Refusal, RefusalKind};
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::engine::Failure;

pub type Reply<T> = Result<Json<T>, ApiError>;

pub struct ApiError {
    status: StatusCode,
    detail: ErrorDetail,
}

impl ApiError {
    pub fn new(status: StatusCode, code: impl Into<ErrorCode>, message: impl ToString) -> ApiError {
        ApiError { status, detail: ErrorDetail { code: code.into().name().to_owned(), message: message.to_string() } }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }
}

impl<T: Into<Failure>> From<T> for ApiError {
    fn from(failure: T) -> ApiError {
        match failure.into() {
            Failure::Refused(Refusal { kind, message, .. }) => {
                let status = match kind {
                    RefusalKind::Invalid | RefusalKind::NeverFits | RefusalKind::MissingProgram => {
                        StatusCode::BAD_REQUEST
                    }
                    RefusalKind::NotFound => StatusCode::NOT_FOUND,
                    RefusalKind::Forbidden => StatusCode::FORBIDDEN,
                    RefusalKind::Conflict | RefusalKind::LimitReached => StatusCode::CONFLICT,
                };
                ApiError::new(status, kind, message)
            }
            overloaded @ (Failure::Overloaded | Failure::SchedulerOverloaded) => {
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, ErrorCode::Overloaded, overloaded)
            }
            stopping @ Failure::Stopping => {
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::Stopping, stopping)
            }
            cluster @ Failure::Unavailable(_) => {
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::Cluster, cluster)
            }
            leaderless @ Failure::Leaderless => {
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::NoLeader, leaderless)
            }
            system @ Failure::System(_) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::System, system),
            store @ Failure::Store(_) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::Database, store),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(ErrorBody { error: self.detail.clone() })).into_response();
        // A compatibility API reads this extension to put the error in its own format.
        response.extensions_mut().insert(self.detail);
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        response
    }
}
