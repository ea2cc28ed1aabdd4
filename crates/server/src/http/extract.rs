//! Extractors whose rejections are errors in the API's own form.

use std::time::Duration;

use allot_api::error::ErrorCode;
use allot_api::{limits, parse};
use allot_core::units::bytes;
use allot_core::{JobId, Refusal, refuse};
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::REQUEST_TIMEOUT;
use super::error::ApiError;

const SLOWEST_BYTES_A_SECOND: u64 = 16 << 10;
const DEFAULT_PAGE: usize = 100;
const DEFAULT_WAIT_SECONDS: u64 = 30;
const LONGEST_WAIT_SECONDS: u64 = 300;

/// A request's body, within the limit.
pub struct Raw(pub Bytes);

impl<S: Send + Sync> FromRequest<S> for Raw {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Raw, ApiError> {
        let too_large = || {
            let message =
                format!("the request is larger than the limit of {}; send less", bytes(limits::REQUEST_BYTES as u64));
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::TooLarge, message)
        };
        let given =
            request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        // A client that is still sending sees a reset and not our answer, so a body that is only a little over is read.
        if given.is_some_and(|length| length > 4 * limits::REQUEST_BYTES as u64) {
            return Err(too_large());
        }
        let mut body = Vec::new();
        let mut chunks = request.into_body().into_data_stream();
        let mut length = 0;
        let began = Instant::now();
        let too_slow = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                ErrorCode::TooSlow,
                "the request's body stopped coming; send it again",
            )
        };
        let deadline =
            |length: usize| began + REQUEST_TIMEOUT + Duration::from_secs(length as u64 / SLOWEST_BYTES_A_SECOND);
        while let Some(chunk) =
            timeout_at(deadline(length), futures_util::StreamExt::next(&mut chunks)).await.map_err(too_slow)?
        {
            let chunk = chunk.map_err(|error| {
                Refusal::invalid(format!("the request's body was cut short ({error}); send it again"))
            })?;
            length += chunk.len();
            match length {
                ..=limits::REQUEST_BYTES => body.extend_from_slice(&chunk),
                _ if length > 4 * limits::REQUEST_BYTES => break,
                _ => {}
            }
        }
        if length > limits::REQUEST_BYTES { Err(too_large()) } else { Ok(Raw(body.into())) }
    }
}

/// A JSON body, whatever its content type says. An empty one is `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Body<T>, ApiError> {
        let Raw(body) = Raw::from_request(request, state).await?;
        Ok(Body(parse::json(if body.is_empty() { b"{}" } else { &body })?))
    }
}

/// The parameters in a request's query string.
pub struct Params<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Params<T>, ApiError> {
        let Query(params) =
            Query::try_from_uri(&parts.uri).map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Params(params))
    }
}

/// The parameters in a route's path.
pub struct Names<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Names<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Names<T>, ApiError> {
        let Path(names) = Path::from_request_parts(parts, state)
            .await
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Names(names))
    }
}

/// The job id in a route's path, or the selection of jobs.
pub struct Id<T = JobId>(pub T);

impl<S: Send + Sync, T: std::str::FromStr<Err = Refusal>> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Id<T>, ApiError> {
        let Names(id) = Names::<String>::from_request_parts(parts, state).await?;
        Ok(Id(id.parse()?))
    }
}

pub fn page_size(given: Option<usize>, items: &str) -> Result<usize, Refusal> {
    match given.unwrap_or(DEFAULT_PAGE) {
        limit @ 1..=limits::PAGE => Ok(limit),
        limit => refuse!(Invalid, "a page cannot have {limit} {items}; give a `limit` from 1 to {}", limits::PAGE),
    }
}

/// Returns how long a long poll waits for a change.
pub fn wait_timeout(seconds: Option<u64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(DEFAULT_WAIT_SECONDS).min(LONGEST_WAIT_SECONDS))
}
