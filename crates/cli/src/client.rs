//! The HTTP client.

use std::cell::Cell;
use std::time::{Duration, Instant};

use allot_api::error::{ErrorBody, ErrorCode};
use allot_api::limits;
use allot_api::query::{FreshnessQuery, JobFilter, PageQuery, WaitQuery};
use allot_api::status::JobStatus;
use allot_core::JobId;
use allot_core::job::State;
use anyhow::{Context, Result, anyhow};
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connect::{SOCKET_HOST, Source};
use crate::output;

pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a submission whose answer was lost is tried again.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a submission is retried after a database error, since it may have been stored anyway.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for a standby to take over.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(20);
/// One of several servers is skipped when it leaves a request, and then a health check, unanswered for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(2);
const SINGLE_SERVER_SILENCE_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{message}")]
    Refused { code: String, message: String },
    /// The server is unavailable, and may be back soon. The request can have reached it only if `sent` is true.
    #[error("{message}")]
    Away { sent: bool, message: String },
    #[error("{0}")]
    Leaderless(String),
}

/// Whether the server was unable to handle a request, as opposed to refusing it.
pub fn is_outage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Away { .. } | Error::Leaderless(_)))
        || has_code(error, ErrorCode::Database)
}

/// Whether the server answered with an error that has this code.
pub fn has_code(error: &anyhow::Error, wanted: impl Into<ErrorCode>) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused { code, .. }) if *code == wanted.into())
}

fn lost_contact(error: reqwest::Error) -> Error {
    let place = match error.url() {
        Some(url) if url.host_str() == Some(SOCKET_HOST) => " at its Unix socket".to_owned(),
        url => url.map(|url| format!(" at {}", url.origin().ascii_serialization())).unwrap_or_default(),
    };
    let sent = !error.is_connect();
    let error = anyhow!(error);
    let cause = error.root_cause().to_string();
    let remedy = if cause.contains("fingerprint") {
        "ask its administrator whether that has changed"
    } else if cause.contains("certificate") {
        "give `allot login` the --fingerprint that its administrator has, or set ALLOT_FINGERPRINT or ALLOT_CA_FILE"
    } else if cause.contains("corrupt message") {
        "it may not use TLS, so try http://"
    } else {
        "check that it is running"
    };
    Error::Away { sent, message: format!("cannot reach the server{place} ({cause}); {remedy}") }
}

/// An API client that fails over between servers and retries where that is safe.
pub struct Client {
    http: reqwest::Client,
    source: Source,
    /// Whether an outage has been reported to the user, so that it is reported only once.
    is_waiting: Cell<bool>,
    /// Which of several servers to ask.
    server_index: Cell<usize>,
}

impl Client {
    pub fn new(source: Source) -> Result<Client> {
        Ok(Client { http: source.http_client()?, source, is_waiting: Cell::new(false), server_index: Cell::new(0) })
    }

    /// Waits for an answer. If none comes from one of several servers, the next request goes to the next.
    async fn await_answer<T>(&self, url: Url, answer: impl Future<Output = reqwest::Result<T>>) -> Result<T, Error> {
        let server_index = self.server_index.get();
        let origin = url.origin().ascii_serialization();
        let silence = if self.source.servers() > 1 { SILENCE_TIMEOUT } else { SINGLE_SERVER_SILENCE_TIMEOUT };
        let falls_silent = async {
            tokio::time::sleep(silence).await;
            while self.http.get(format!("{origin}/healthz")).timeout(silence).send().await.is_ok() {
                tokio::time::sleep(silence).await;
            }
        };
        let result = tokio::select! {
            answer = answer => match answer {
                // A standby that takes over drops its connections, and is the one to ask again.
                Err(error) if !error.is_connect() => return Err(lost_contact(error)),
                answer => answer.map_err(lost_contact),
            },
            () = falls_silent => {
                let message = format!("the server at {origin} does not answer; check that it is not paused or overloaded");
                Err(Error::Away { sent: true, message })
            }
        };
        result.inspect_err(|_| self.server_index.set(server_index + 1))
    }

    /// Sends one request. `path` is below `/api/v1`, and each part is escaped.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let (base, token) = self
            .source
            .locate(self.server_index.get())
            .map_err(|error| Error::Away { sent: false, message: error.to_string() })?;
        let mut url = Url::parse(&base).with_context(|| format!("`{base}` is not a URL; correct ALLOT_URL"))?;
        if let Some(name) = path.iter().find(|name| ["", ".", ".."].contains(name)) {
            anyhow::bail!("`{name}` is not a name; use one that starts with a letter or digit");
        }
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().extend(["api", "v1"]).extend(path);
        }
        let mut request = self.http.request(method, url);
        if let Some(token) = &token {
            request = request.bearer_auth(token);
        }
        let request =
            fill(request).build().ok().context("the token has characters that no token has; copy it again")?;
        if request.body().and_then(|body| body.as_bytes()).is_some_and(|body| body.len() > limits::REQUEST_BYTES) {
            anyhow::bail!(
                "the request is larger than the limit of {}; send less",
                allot_core::units::bytes(limits::REQUEST_BYTES as u64)
            );
        }
        let response = self.await_answer(request.url().clone(), self.http.execute(request)).await?;
        let status = response.status();
        if status.is_success() || status == reqwest::StatusCode::SWITCHING_PROTOCOLS {
            self.is_waiting.set(false);
            return Ok(response);
        }
        Err(match serde_json::from_slice::<ErrorBody>(&response.bytes().await.map_err(lost_contact)?) {
            Ok(ErrorBody { error }) if error.code == ErrorCode::Stopping || error.code == ErrorCode::Overloaded => {
                Error::Away { sent: true, message: error.message }
            }
            Ok(ErrorBody { error }) if error.code == ErrorCode::CutOff => {
                self.server_index.set(self.server_index.get() + 1);
                Error::Away { sent: false, message: error.message }
            }
            Ok(ErrorBody { error }) if error.code == ErrorCode::NoLeader => Error::Leaderless(error.message),
            Ok(ErrorBody { error }) => Error::Refused { code: error.code, message: error.message },
            Err(_) => Error::Refused {
                code: String::new(),
                message: format!("{base} answered {status}; check that it is an allot server"),
            },
        }
        .into())
    }

    /// Sends a request whose connection then carries a stream of its own.
    pub async fn upgrade(
        &self,
        method: Method,
        path: &[&str],
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<reqwest::Upgraded> {
        let ask = |request| fill(request).header(CONNECTION, "upgrade").header(UPGRADE, "tcp");
        Ok(self.send(method, path, ask).await?.upgrade().await?)
    }

    async fn call_once<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<(T, bool)> {
        let response = self.send(method, path, fill).await?;
        let has_more = response.headers().contains_key(reqwest::header::LINK);
        let answer = serde_json::from_slice(&self.await_answer(response.url().clone(), response.bytes()).await?);
        Ok((answer.context("the server's answer cannot be read; check that it is an allot server")?, has_more))
    }

    /// Sends a request and parses the reply, retrying through a change of leader. A write that may have been applied is
    /// not repeated.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<T> {
        let is_write = method != Method::GET;
        match self.call_with_failover(method, path, fill).await {
            // A change to many jobs takes several commits, so some of it may stand.
            Err(error) if is_write && matches!(error.downcast_ref(), Some(Error::Away { sent: true, .. })) => {
                Err(error
                    .context("the request may have taken effect, wholly or in part, so check before you repeat it"))
            }
            result => Ok(result?.0),
        }
    }

    /// Like `call`, but it leaves a lost answer for the caller to explain, and also returns whether another page follows.
    async fn call_with_failover<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<(T, bool)> {
        let mut failing_since = None;
        let mut unreachable = 0;
        loop {
            let result = self.call_once(method.clone(), path, &fill).await;
            let may_repeat = match result.as_ref().err().and_then(|error| error.downcast_ref()) {
                Some(Error::Away { sent: false, .. }) => {
                    unreachable += 1;
                    unreachable < self.source.servers()
                }
                Some(Error::Away { .. }) => method == Method::GET,
                Some(Error::Leaderless(_)) => true,
                _ => false,
            };
            if !may_repeat || failing_since.get_or_insert_with(Instant::now).elapsed() > FAILOVER_TIMEOUT {
                return result;
            }
            if !matches!(result.err().and_then(|error| error.downcast().ok()), Some(Error::Away { sent: false, .. })) {
                unreachable = 0;
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Sends a GET request with no retries.
    pub async fn once<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        Ok(self.call_once(Method::GET, path, |request| request).await?.0)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.call(Method::GET, path, |request| request).await
    }

    pub async fn next_chunk(&self, response: &mut Response) -> Result<Option<impl AsRef<[u8]> + use<>>> {
        Ok(self.await_answer(response.url().clone(), response.chunk()).await?)
    }

    /// Returns the server's URL, or `None` if the client uses a Unix socket.
    pub fn url(&self) -> Result<Option<String>> {
        Ok(Some(self.source.locate(self.server_index.get())?.0).filter(|_| !matches!(self.source, Source::Socket(..))))
    }

    pub fn is_on_this_machine(&self) -> bool {
        let is_loopback = |url: Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        self.url().is_ok_and(|url| url.is_none_or(|url| url.parse().is_ok_and(is_loopback)))
    }

    pub fn is_away(&self) -> bool {
        self.is_waiting.get()
    }

    /// Repeats a request for as long as the server is away.
    pub async fn persist<T>(&self, mut request: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            match request().await {
                Err(error) if is_outage(&error) => {
                    if !self.is_waiting.replace(true) {
                        output::note("the server is away; jobs go on, and this waits for it to come back");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                result => return result,
            }
        }
    }

    /// Makes a job exactly once, even if the first answer is lost.
    pub async fn create_job(&self, path: &[&str], body: &impl Serialize) -> Result<JobStatus> {
        let key = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let mut in_doubt_since = None;
        loop {
            let fill = |request: RequestBuilder| request.header("Idempotency-Key", &key).json(body);
            let result = self.call_with_failover(Method::POST, path, fill).await.map(|(job, _)| job);
            let timeout = match result.as_ref().err().and_then(|error| error.downcast_ref()) {
                Some(Error::Away { sent, .. }) if *sent || in_doubt_since.is_some() => SUBMIT_TIMEOUT,
                Some(Error::Refused { code, .. }) if *code == ErrorCode::Database => DATABASE_TIMEOUT,
                _ => {
                    return result.inspect(|job: &JobStatus| {
                        for warning in &job.warnings {
                            output::note(warning);
                        }
                        crate::snapshot::mention_folder(job);
                    });
                }
            };
            if in_doubt_since.get_or_insert_with(Instant::now).elapsed() > timeout {
                return result.context("the job may or may not have been accepted, which `allot jobs --all` will show");
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    pub async fn status(&self, id: &str) -> Result<JobStatus> {
        self.status_with(id, FreshnessQuery::default()).await
    }

    pub async fn status_with(&self, id: &str, freshness: FreshnessQuery) -> Result<JobStatus> {
        let path = ["jobs", &id.parse::<JobId>()?.to_string()];
        self.call(Method::GET, &path, |request| request.query(&freshness)).await
    }

    /// Returns the job when it ends, when its revision differs from `revision`, or after `timeout` seconds.
    pub async fn wait(&self, id: &str, revision: Option<u32>, timeout: Option<u64>) -> Result<JobStatus> {
        let query = WaitQuery { revision, timeout };
        self.persist(async || self.call(Method::GET, &["jobs", id, "wait"], |request| request.query(&query)).await)
            .await
    }

    /// Returns a job once it has started or ended. An array, or another team's job, is returned at once.
    pub async fn wait_for_start(&self, mut job: JobStatus) -> Result<JobStatus> {
        while (job.facts.is(State::Pending) || job.facts.is(State::Starting)) && job.array.is_none() && !job.hidden {
            job = self.wait(&job.facts.id, Some(job.revision), None).await?;
        }
        Ok(job)
    }

    pub async fn wait_for_end(&self, mut job: JobStatus) -> Result<JobStatus> {
        while !job.facts.has_ended() {
            job = self.wait(&job.facts.id, None, None).await?;
        }
        Ok(job)
    }

    /// Lists the matching jobs, oldest first. `latest` limits the list to that many of the newest.
    pub async fn jobs(&self, filter: &JobFilter, latest: Option<usize>) -> Result<Vec<JobStatus>> {
        self.list_jobs(filter, latest, FreshnessQuery::default()).await
    }

    /// Like `jobs`, but it does not wait for a new forecast.
    pub async fn quick_jobs(&self, filter: &JobFilter) -> Result<Vec<JobStatus>> {
        self.list_jobs(filter, None, FreshnessQuery::QUICK).await
    }

    pub async fn list_jobs(
        &self,
        filter: &JobFilter,
        latest: Option<usize>,
        freshness: FreshnessQuery,
    ) -> Result<Vec<JobStatus>> {
        let mut jobs: Vec<JobStatus> = Vec::new();
        while let limit @ 1.. = latest.map_or(limits::PAGE, |latest| limits::PAGE.min(latest - jobs.len())) {
            let after = jobs.last().map(|last| last.facts.id.clone());
            let page = PageQuery { limit: Some(limit), after, newest_first: Some(latest.is_some()) };
            let (found, has_more): (Vec<JobStatus>, _) = self
                .call_with_failover(Method::GET, &["jobs"], |request| {
                    request.query(filter).query(&page).query(&freshness)
                })
                .await?;
            jobs.extend(found);
            if !has_more {
                break;
            }
        }
        if latest.is_some() {
            jobs.reverse();
        }
        Ok(jobs)
    }
}
