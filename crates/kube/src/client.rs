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
/// Longer than an admission webhook may take.
pub const TIMEOUT: Duration = Duration::from_secs(40);
pub const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// A way to the API server, found as `kubectl` finds it.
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
        (config.default_retry, config.connect_timeout) = (false, Some(Duration::from_secs(5)));
        // The library would take HTTPS_PROXY, which is meant for the web, and overlook NO_PROXY.
        config.proxy_url = None;
        Ok(Connection { client: config.try_into().context(NOT_FOUND)?, url })
    }
}

/// A request that failed, in the cluster's own words. It may have taken effect only if it [`may_pass`](Self::may_pass).
#[derive(Debug)]
pub struct Trouble {
    /// 0 where no answer came.
    pub code: u16,
    pub message: String,
    /// How long the API server asked to be left alone.
    pub retry_after: Duration,
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<kube::Error> for Trouble {
    fn from(error: kube::Error) -> Trouble {
        match error {
            kube::Error::Api(status) => {
                let seconds = status.details.map_or(0, |details| details.retry_after_seconds);
                Trouble { code: status.code, message: status.message, retry_after: Duration::from_secs(seconds.into()) }
            }
            other => Trouble::new(0, anyhow::Error::from(other).root_cause()),
        }
    }
}

impl Trouble {
    pub fn new(code: u16, message: impl ToString) -> Trouble {
        Trouble { code, message: message.to_string(), retry_after: Duration::ZERO }
    }

    pub fn silence() -> Trouble {
        Trouble::new(0, "the API server does not answer")
    }

    /// Whether it says nothing about the request, which is then worth repeating.
    pub fn may_pass(&self) -> bool {
        let lost_race_for_quota = self.code == 409 && self.message.contains("on resourcequotas");
        matches!(self.code, 0 | 401 | 408 | 429 | 500..) && !self.message.contains("failed calling webhook")
            || lost_race_for_quota
    }

    /// Before the next try, given the pause before this one. It grows only while the API server is overloaded.
    pub fn pause_after(&self, last: Duration) -> Duration {
        let grown = if self.code == 429 { 2 * last } else { Duration::ZERO };
        grown.clamp(RETRY_PAUSE, LONGEST_PAUSE).max(self.retry_after)
    }

    /// The object is not there, or another has taken its name.
    pub fn is_gone(&self) -> bool {
        matches!(self.code, 404 | 409)
    }

    pub fn rejection(self) -> Rejection {
        let is_of_quota = self.message.contains("exceeded quota") || self.message.contains("status unknown for quota");
        Rejection { passing: is_of_quota || !matches!(self.code, 400 | 403 | 404 | 413 | 422), cause: self.message }
    }
}

pub type Answer<T> = Result<T, Trouble>;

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

/// Repeats a request until there is an answer that is about it.
pub async fn persist<T, F: Future<Output = Answer<T>>>(mut request: impl FnMut() -> F) -> Answer<T> {
    let mut pause = Duration::ZERO;
    loop {
        match request().await {
            Err(trouble) if trouble.may_pass() => pause = trouble.pause_after(pause),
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

    /// The request is built once it has a slot, so that thousands that wait cost little.
    pub async fn call<T: DeserializeOwned>(&self, build: impl FnOnce() -> Built) -> Answer<T> {
        let _slot = self.slots.acquire().await;
        self.term.in_force().await;
        let request = build().map_err(|error| Trouble::new(400, error))?;
        let answer = Box::pin(tokio::time::timeout(TIMEOUT, self.inner.request(request))).await;
        Ok(answer.map_err(|_| Trouble::silence())??)
    }

    async fn call_for_pod(&self, build: impl FnOnce() -> Built) -> Answer<Pod> {
        Ok(Pod::of(*self.call::<Box<core::Pod>>(build).await?, &self.identity))
    }

    pub async fn create(&self, kind: &str, namespace: &str, object: &Value, dry_run: bool) -> Answer<()> {
        let options = PostParams { dry_run, ..PostParams::default() };
        self.call::<IgnoredAny>(|| path(kind, namespace).create(&options, body(object))).await.map(drop)
    }

    pub async fn create_pod(&self, namespace: &str, pod: &core::Pod, dry_run: bool) -> Answer<Pod> {
        let options = PostParams { dry_run, ..PostParams::default() };
        self.call_for_pod(|| path("pods", namespace).create(&options, body(pod))).await
    }

    pub async fn pod(&self, key: &Key) -> Answer<Pod> {
        self.call_for_pod(|| path("pods", &key.namespace).get(&key.name, &GetParams::default())).await
    }

    pub async fn bind(&self, pod: &Pod, node: &str) -> Answer<()> {
        let Key { namespace, name } = &pod.key;
        let build = || {
            let binding = json!({"metadata": {"name": name, "uid": pod.uid}, "target": {"kind": "Node", "name": node}});
            path("pods", namespace).create_subresource("binding", name, &PostParams::default(), body(&binding))
        };
        self.call::<IgnoredAny>(build).await.map(drop)
    }

    /// A grace of 0 would be a force delete, which gives the pod's room away while it still runs.
    pub async fn delete_pod(&self, pod: &Pod, kill_at: Time) -> Answer<()> {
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

    /// `guard` is what its metadata must still have.
    pub async fn set_condition(&self, key: &Key, guard: Value, condition: Value) -> Answer<()> {
        let patch = Patch::Strategic(json!({"metadata": guard, "status": {"conditions": [condition]}}));
        let build =
            || path("pods", &key.namespace).patch_subresource("status", &key.name, &PatchParams::default(), &patch);
        self.call::<IgnoredAny>(build).await.map(drop)
    }

    pub async fn patch(&self, of: Request, name: &str, patch: Value) -> Answer<()> {
        self.call::<IgnoredAny>(|| of.patch(name, &PatchParams::default(), &Patch::Strategic(patch))).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(status: Value) -> Trouble {
        kube::Error::Api(serde_json::from_value(status).unwrap()).into()
    }

    #[test]
    fn an_overloaded_api_server_gets_the_rest_that_it_asks_for_and_then_more() {
        let busy = refusal(json!({"code": 429, "details": {"retryAfterSeconds": 3}}));
        let pauses = std::iter::successors(Some(Duration::ZERO), |&last| Some(busy.pause_after(last)));
        assert_eq!(Vec::from_iter(pauses.map(|pause| pause.as_secs()).take(6)), [0, 3, 6, 12, 16, 16]);
        assert_eq!(Trouble::silence().pause_after(LONGEST_PAUSE), RETRY_PAUSE);
    }

    #[test]
    fn a_race_for_a_quota_is_not_taken_for_an_object_that_exists() {
        let conflict = |message| refusal(json!({"code": 409, "message": message})).may_pass();
        assert!(conflict(r#"Operation cannot be fulfilled on resourcequotas "gpus": the object has been modified"#));
        assert!(!conflict(r#"secrets "allot-1" already exists"#));
    }
}
