//! The HTTP client.

use std::cell::Cell;
use std::time::{Duration, Instant};

use allot_api::limits;
use allot_api::query::{JobFilter, PageQuery, WaitQuery};
use allot_api::status::{ErrorBody, JobStatus};
use allot_core::JobId;
use anyhow::{Context, Result, anyhow};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connect::Source;
use crate::output;

pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a submission whose answer was lost is tried again.
const SUBMIT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{message}")]
    Refused { code: String, message: String },
    /// It may be back soon. The request reached it, or may have, only if `sent`.
    #[error("{message}")]
    Away { sent: bool, message: String },
}

/// The API's code for a request that it turned down.
pub fn refusal_code(error: &anyhow::Error) -> Option<&str> {
    match error.downcast_ref() {
        Some(Error::Refused { code, .. }) => Some(code),
        _ => None,
    }
}

fn lost_contact(error: reqwest::Error) -> Error {
    let place = error.url().map(|url| format!(" at {}", url.origin().ascii_serialization())).unwrap_or_default();
    let (sent, error) = (!error.is_connect(), anyhow!(error));
    Error::Away {
        sent,
        message: format!("cannot reach the server{place} ({}); check that it is running", error.root_cause()),
    }
}

pub struct Client {
    http: reqwest::Client,
    source: Source,
    /// So that an outage is mentioned once.
    is_waiting: Cell<bool>,
}

impl Client {
    pub fn new(source: Source) -> Result<Client> {
        // A site's web proxy must not see the token.
        let http = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(10)).build()?;
        Ok(Client { http, source, is_waiting: Cell::new(false) })
    }

    /// `path` is below `/api/v1`; each part is escaped.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let (base, token) =
            self.source.locate().map_err(|error| Error::Away { sent: false, message: error.to_string() })?;
        let mut url = Url::parse(&base).with_context(|| format!("`{base}` is not a URL; correct ALLOT_URL"))?;
        if let Some(name) = path.iter().find(|name| ["", ".", ".."].contains(name)) {
            anyhow::bail!("`{name}` is not a name; give the name of something that exists");
        }
        url.path_segments_mut()
            .into_iter()
            .for_each(|mut parts| _ = parts.pop_if_empty().extend(["api", "v1"]).extend(path));
        let is_read = method == Method::GET;
        let request = fill(self.http.request(method, url).bearer_auth(token))
            .build()
            .context("the token is not usable; correct ALLOT_TOKEN")?;
        if request.body().and_then(|body| body.as_bytes()).is_some_and(|body| body.len() > limits::REQUEST_BYTES) {
            anyhow::bail!(
                "the request is larger than the limit of {}; send less",
                allot_core::units::bytes(limits::REQUEST_BYTES as u64)
            );
        }
        let response = self.http.execute(request).await.map_err(lost_contact)?;
        let status = response.status();
        if status.is_success() {
            self.is_waiting.set(false);
            return Ok(response);
        }
        Err(match serde_json::from_slice::<ErrorBody>(&response.bytes().await.map_err(lost_contact)?) {
            Ok(ErrorBody { error })
                if ["stopping", "overloaded"].contains(&&*error.code) || is_read && error.code == "database" =>
            {
                Error::Away { sent: true, message: error.message }
            }
            Ok(ErrorBody { error }) => Error::Refused { code: error.code, message: error.message },
            Err(_) => Error::Refused {
                code: String::new(),
                message: format!("{base} answered {status}; check that it is an allot server"),
            },
        }
        .into())
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<T> {
        let body = self.send(method, path, fill).await?.bytes().await.map_err(lost_contact)?;
        serde_json::from_slice(&body).context("the server's answer cannot be read; check that it is an allot server")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.call(Method::GET, path, |request| request).await
    }

    pub async fn next_chunk(response: &mut Response) -> Result<Option<impl AsRef<[u8]> + use<>>> {
        Ok(response.chunk().await.map_err(lost_contact)?)
    }

    pub fn is_away(&self) -> bool {
        self.is_waiting.get()
    }

    /// Repeats a request for as long as the server is away.
    pub async fn persist<T>(&self, mut request: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            match request().await {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Away { .. })) => {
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
            let result =
                self.call(Method::POST, path, |request| request.header("Idempotency-Key", &key).json(body)).await;
            match result.as_ref().err().and_then(|error| error.downcast_ref()) {
                Some(Error::Away { sent, .. }) if *sent || in_doubt_since.is_some() => {
                    if in_doubt_since.get_or_insert_with(Instant::now).elapsed() > SUBMIT_PATIENCE {
                        return result
                            .context("the job may or may not have been accepted, which `allot jobs --all` will show");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                _ => {
                    return result
                        .inspect(|job: &JobStatus| job.warnings.iter().for_each(|warning| output::note(warning)));
                }
            }
        }
    }

    pub async fn status(&self, id: &str) -> Result<JobStatus> {
        self.get(&["jobs", &id.parse::<JobId>()?.to_string()]).await
    }

    /// The job once it has ended, or with a `revision` changed; or as it is after `timeout` seconds.
    pub async fn wait(&self, id: &str, revision: Option<u32>, timeout: Option<u64>) -> Result<JobStatus> {
        let query = WaitQuery { revision, timeout };
        self.persist(async || self.call(Method::GET, &["jobs", id, "wait"], |request| request.query(&query)).await)
            .await
    }

    pub async fn wait_for_end(&self, mut job: JobStatus) -> Result<JobStatus> {
        while !job.facts.has_ended() {
            job = self.wait(&job.facts.id, None, None).await?;
        }
        Ok(job)
    }

    /// Oldest first. With `latest`, only so many of the newest.
    pub async fn jobs(&self, filter: &JobFilter, latest: Option<usize>) -> Result<Vec<JobStatus>> {
        let mut jobs: Vec<JobStatus> = Vec::new();
        while let limit @ 1.. = latest.map_or(limits::PAGE, |latest| limits::PAGE.min(latest - jobs.len())) {
            let after = jobs.last().map(|last| last.facts.id.clone());
            let page = PageQuery { limit: Some(limit), after, newest_first: Some(latest.is_some()) };
            let found: Vec<JobStatus> =
                self.call(Method::GET, &["jobs"], |request| request.query(filter).query(&page)).await?;
            let is_last = found.len() < limit;
            jobs.extend(found);
            if is_last {
                break;
            }
        }
        if latest.is_some() {
            jobs.reverse();
        }
        Ok(jobs)
    }
}
