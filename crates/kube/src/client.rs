//! Requests to the API server: bounded in number and in time, and made only while this server leads.

use std::fmt;
use std::time::Duration;

use allot_core::job::Rejection;
use allot_core::{Span, Time};
use allot_executor::Term;
use anyhow::Context;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Request;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::Identity;
use crate::facts::{Key, Pod};

const NOT_FOUND: &str = "cannot find a Kubernetes cluster; set KUBECONFIG, or run the server in a pod";
const IN_FLIGHT: usize = 32;
/// The timeout of one request. It is longer than an admission webhook may take.
pub const TIMEOUT: Duration = Duration::from_secs(40);
pub const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// A connection to the API server, configured as `kubectl` would be.
#[derive(Clone)]
pub struct Connection {
    pub(crate) client: kube::Client,
    pub url: String,
}

impl Connection {
    pub async fn find() -> anyhow::Result<Connection> {
        Connection::with(kube::Config::infer().await.context(NOT_FOUND)?)
    }

    pub async fn from_kubeconfig(file: &std::path::Path) -> anyhow::Result<Connection> {
        let file = kube::config::Kubeconfig::read_from(file)?;
        Connection::with(kube::Config::from_custom_kubeconfig(file, &Default::default()).await?)
    }

    fn with(mut config: kube::Config) -> anyhow::Result<Connection> {
        let url = config.cluster_url.to_string();
        // Retries are ours, so that each is made under the lease.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        // The library would take HTTPS_PROXY, which is meant for the web, and overlook NO_PROXY.
        config.proxy_url = None;
        Ok(Connection { client: config.try_into().context(NOT_FOUND)?, url })
    }
}

/// A failed request, with the cluster's own message. The request may have taken effect only if the error
/// [`is_transient`](Self::is_transient).
#[derive(Debug)]
pub struct ApiError {
    /// The HTTP status, or 0 if no answer came.
    pub code: u16,
    pub message: String,
    /// How long the API server asked us to wait before a retry.
    pub retry_after: Duration,
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> ApiError {
        match error {
            kube::Error::Api(status) => {
                let seconds = status.details.map_or(0, |details| details.retry_after_seconds);
                ApiError {
                    code: status.code,
                    message: status.message,
                    retry_after: Duration::from_secs(seconds.into()),
                }
            }
            other => ApiError::new(0, anyhow::Error::from(other).root_cause()),
        }
    }
}

impl ApiError {
    pub fn new(code: u16, message: impl ToString) -> ApiError {
        ApiError { code, message: message.to_string(), retry_after: Duration::ZERO }
    }

    pub fn no_answer() -> ApiError {
        ApiError::new(0, "the API server does not answer")
    }

    /// Whether the error is not about the request itself, which is then worth repeating.
    pub fn is_transient(&self) -> bool {
        let lost_race_for_quota = self.code == 409 && self.message.contains("on resourcequotas");
        matches!(self.code, 0 | 401 | 408 | 429 | 500..) && !self.message.contains("failed calling webhook")
            || lost_race_for_quota
    }

    /// Returns the pause before the next try, given the last pause. It grows only while the API server is overloaded.
    pub fn pause_after(&self, last: Duration) -> Duration {
        let grown = if self.code == 429 { 2 * last } else { Duration::ZERO };
        grown.clamp(RETRY_PAUSE, LONGEST_PAUSE).max(self.retry_after)
    }

    /// Whether the object does not exist, or another object has taken its name.
    pub fn is_gone(&self) -> bool {
        matches!(self.code, 404 | 409)
    }

    pub fn rejection(self) -> Rejection {
        let is_of_quota = self.message.contains("exceeded quota") || self.message.contains("status unknown for quota");
        Rejection {
            is_temporary: is_of_quota || !matches!(self.code, 400 | 403 | 404 | 413 | 422),
            cause: self.message,
        }
    }
}

pub type ApiResult<T> = Result<T, ApiError>;

/// Makes requests to the API server, a limited number at a time and only while this server holds its lease.
pub struct Client {
    pub inner: kube::Client,
    pub term: Term,
    pub identity: Identity,
    slots: Semaphore,
}

pub fn path(kind: &str, namespace: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{namespace}/{kind}"))
}

fn body(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("Kubernetes objects always serialise")
}

/// Repeats a request until it succeeds or fails with an error that is not transient.
pub async fn retry<T, F: Future<Output = ApiResult<T>>>(mut request: impl FnMut() -> F) -> ApiResult<T> {
    let mut pause = Duration::ZERO;
    loop {
        match request().await {
            Err(error) if error.is_transient() => pause = error.pause_after(pause),
            answer => return answer,
        }
        tokio::time::sleep(pause).await;
    }
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl Client {
    pub fn new(connection: &Connection, term: Term, identity: Identity) -> Client {
        Client { inner: connection.client.clone(), term, identity, slots: Semaphore::new(IN_FLIGHT) }
    }

    pub fn is_busy(&self) -> bool {
        self.slots.available_permits() < IN_FLIGHT / 2
    }

    /// Sends a request. It is built only once it has a slot, so that thousands of waiting calls cost little.
    pub async fn call<T: DeserializeOwned>(&self, build: impl FnOnce() -> Built) -> ApiResult<T> {
        let _slot = self.slots.acquire().await;
        self.term.in_force().await;
        let request = build().map_err(|error| ApiError::new(400, error))?;
        let answer = Box::pin(tokio::time::timeout(TIMEOUT, self.inner.request(request))).await;
        Ok(answer.map_err(|_| ApiError::no_answer())??)
    }

    async fn call_for_pod(&self, build: impl FnOnce() -> Built) -> ApiResult<Pod> {
        Ok(Pod::of(*self.call::<Box<core::Pod>>(build).await?, &self.identity))
    }

    pub async fn create(&self, kind: &str, namespace: &str, object: &Value, dry_run: bool) -> ApiResult<()> {
        let options = PostParams { dry_run, ..PostParams::default() };
        self.call::<IgnoredAny>(|| path(kind, namespace).create(&options, body(object))).await.map(drop)
    }

    pub async fn create_pod(&self, namespace: &str, pod: &core::Pod, dry_run: bool) -> ApiResult<Pod> {
        let options = PostParams { dry_run, ..PostParams::default() };
        self.call_for_pod(|| path("pods", namespace).create(&options, body(pod))).await
    }

    pub async fn pod(&self, key: &Key) -> ApiResult<Pod> {
        self.call_for_pod(|| path("pods", &key.namespace).get(&key.name, &GetParams::default())).await
    }

    pub async fn bind(&self, pod: &Pod, node: &str) -> ApiResult<()> {
        let Key { namespace, name } = &pod.key;
        let build = || {
            let binding = json!({"metadata": {"name": name, "uid": pod.uid}, "target": {"kind": "Node", "name": node}});
            path("pods", namespace).create_subresource("binding", name, &PostParams::default(), body(&binding))
        };
        self.call::<IgnoredAny>(build).await.map(drop)
    }

    /// Deletes a pod with at least a second of grace. A grace of 0 would be a force delete, which frees the pod's
    /// resources while it still runs.
    pub async fn delete_pod(&self, pod: &Pod, kill_at: Time) -> ApiResult<()> {
        let build = || {
            let grace = (kill_at - allot_executor::now()).max(Span::secs(1)).0.div_ceil(1000);
            let options = DeleteParams {
                grace_period_seconds: Some(grace.try_into().unwrap_or(u32::MAX)),
                preconditions: Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None }),
                ..DeleteParams::default()
            };
            path("pods", &pod.key.namespace).delete(&pod.key.name, &options)
        };
        self.call::<IgnoredAny>(build).await.map(drop)
    }

    /// Sets a condition on a pod, provided that its metadata still has the values in `guard`.
    pub async fn set_condition(&self, key: &Key, guard: Value, condition: Value) -> ApiResult<()> {
        let patch = Patch::Strategic(json!({"metadata": guard, "status": {"conditions": [condition]}}));
        let build =
            || path("pods", &key.namespace).patch_subresource("status", &key.name, &PatchParams::default(), &patch);
        self.call::<IgnoredAny>(build).await.map(drop)
    }

    pub async fn patch(&self, of: Request, name: &str, patch: Value) -> ApiResult<()> {
        self.call::<IgnoredAny>(|| of.patch(name, &PatchParams::default(), &Patch::Strategic(patch))).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(status: Value) -> ApiError {
        kube::Error::Api(serde_json::from_value(status).unwrap()).into()
    }

    #[test]
    fn an_overloaded_api_server_gets_the_rest_that_it_asks_for_and_then_more() {
        let busy = refusal(json!({"code": 429, "details": {"retryAfterSeconds": 3}}));
        let pauses = std::iter::successors(Some(Duration::ZERO), |&last| Some(busy.pause_after(last)));
        assert_eq!(pauses.map(|pause| pause.as_secs()).take(6).collect::<Vec<_>>(), [0, 3, 6, 12, 16, 16]);
        assert_eq!(ApiError::no_answer().pause_after(LONGEST_PAUSE), RETRY_PAUSE);
    }

    #[test]
    fn a_race_for_a_quota_is_not_taken_for_an_object_that_exists() {
        let conflict = |message| refusal(json!({"code": 409, "message": message})).is_transient();
        assert!(conflict(r#"Operation cannot be fulfilled on resourcequotas "gpus": the object has been modified"#));
        assert!(!conflict(r#"secrets "allot-1" already exists"#));
    }
}
