//! Passing a browser's requests and WebSockets on to its notebook. Nothing on a notebook's host name reaches the API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;

use super::Notebooks;
use super::gate::{self, COOKIE, ENTRANCE};
use crate::access::registry::Notebook;
use crate::access::registry::SESSION_LIFE;
use allot_executor::Stream;
use allot_executor::lock;

/// The limits on the server's own requests to Jupyter, whose answers the notebook's owner controls.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// How soon an open WebSocket notices that its token has expired.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

fn plain(status: StatusCode, text: &str) -> Response {
    (status, [(header::CACHE_CONTROL, "no-store")], format!("{text}\n")).into_response()
}

/// The middleware that handles requests for a notebook's host name, and lets all others through.
pub async fn intercept(State(notebooks): State<Arc<Notebooks>>, request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default().to_owned();
    let Some(label) = gate::label_in_host(&host, &notebooks.engine.view().notebooks) else {
        return next.run(request).await;
    };
    let forbidden = || {
        plain(
            StatusCode::FORBIDDEN,
            "This notebook is open only to its owner, by a fresh link from `allot notebook open`.",
        )
    };
    let Some(id) = notebooks.id_of(&label) else { return forbidden() };
    if let Some(ticket) = request.uri().path().strip_prefix(ENTRANCE) {
        let Some(cookie) = notebooks.redeem(&id, ticket) else { return forbidden() };
        let is_secure = notebooks.engine.view().notebooks.origin().is_some_and(|(scheme, _)| scheme == "https");
        let secure = if is_secure { "; Secure" } else { "" };
        let cookie =
            format!("{COOKIE}{cookie}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", SESSION_LIFE.0 / 1000);
        return (StatusCode::SEE_OTHER, [(header::LOCATION, "/"), (header::SET_COOKIE, &cookie)]).into_response();
    }
    let mut cookies = gate::cookies(request.headers()).filter_map(|cookie| cookie.strip_prefix(COOKIE));
    let admitted = cookies.find_map(|cookie| Some((notebooks.admit(&id, cookie)?, cookie.to_owned())));
    drop(cookies);
    let Some((notebook, cookie)) = admitted.filter(|_| !gate::is_forged(request.method(), request.headers(), &host))
    else {
        return forbidden();
    };
    notebooks.forward(id, cookie, &notebook, request).await.unwrap_or_else(|_| {
        let text = "This notebook is not running. `allot notebook list` says why, and `allot notebook resume` starts one that is paused.";
        plain(StatusCode::SERVICE_UNAVAILABLE, text)
    })
}

impl Notebooks {
    async fn connect(&self, notebook: &Notebook) -> Result<Box<dyn Stream>> {
        let job = notebook.job;
        let worker = self
            .engine
            .read(move |state| Ok(state.scheduler.cell().job(job).and_then(|job| Some(job.live_workers().next()?.0))));
        let worker = worker.await?.context("it does not run")?;
        let run_as = self.engine.view().registry.run_as(&notebook.owner);
        self.engine.executor.connect(worker, self.port(), run_as).await
    }

    /// Sends a request to Jupyter, with Jupyter's own token in place of any credentials.
    async fn send(&self, notebook: &Notebook, mut request: Request) -> Result<hyper::Response<hyper::body::Incoming>> {
        request.headers_mut().insert(header::AUTHORIZATION, format!("token {}", notebook.token).try_into()?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect(notebook).await?)).await?;
        self.term.spawn(async move { _ = connection.with_upgrades().await });
        Ok(sender.send_request(request).await?)
    }

    /// Fetches JSON from Jupyter. Returns `None` if there is no valid answer in time.
    pub(super) async fn ask<T: DeserializeOwned>(&self, notebook: &Notebook, path: &str) -> Option<T> {
        let answer = async {
            let request = Request::get(path).header(header::HOST, "localhost").body(Body::empty()).ok()?;
            let response = self.send(notebook, request).await.ok().filter(|response| response.status().is_success())?;
            serde_json::from_slice(&axum::body::to_bytes(Body::new(response.into_body()), MAX_ANSWER_BYTES).await.ok()?)
                .ok()
        };
        tokio::time::timeout(TIMEOUT, answer).await.ok()?
    }

    pub(super) async fn answers(&self, notebook: &Notebook) -> bool {
        self.ask::<serde::de::IgnoredAny>(notebook, "/api/status").await.is_some()
    }

    async fn forward(
        self: &Arc<Self>,
        id: String,
        cookie: String,
        notebook: &Notebook,
        mut request: Request,
    ) -> Result<Response> {
        // An open tab polls for ever, so only what changes something counts as use. Extensions poll with POST too.
        if request.method() != Method::GET && request.uri().path().starts_with("/api/") {
            lock(&self.active).entry(notebook.job).and_modify(|at| *at = allot_executor::now());
        }
        let other_cookies: Vec<&str> =
            gate::cookies(request.headers()).filter(|cookie| !cookie.starts_with(COOKIE)).collect();
        let other_cookies = HeaderValue::try_from(other_cookies.join("; "))?;
        request.headers_mut().insert(header::COOKIE, other_cookies);
        let browser = hyper::upgrade::on(&mut request);
        let mut response = self.send(notebook, request).await?;

        // A notebook's owner controls what it answers, and must not plant cookies on its neighbours or on the server.
        let is_own = |line: &&HeaderValue| {
            line.to_str()
                .is_ok_and(|text| !text.to_lowercase().split(';').skip(1).any(|part| part.trim().starts_with("domain")))
        };
        let kept: Vec<HeaderValue> =
            response.headers().get_all(header::SET_COOKIE).iter().filter(is_own).cloned().collect();
        response.headers_mut().remove(header::SET_COOKIE);
        for line in kept {
            response.headers_mut().append(header::SET_COOKIE, line);
        }
        // A link that is followed from a notebook must not reveal the notebook's host name.
        response.headers_mut().insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let jupyter = hyper::upgrade::on(&mut response);
            let notebooks = self.clone();
            self.term.spawn(async move {
                let Ok((browser, jupyter)) = tokio::try_join!(browser, jupyter) else { return };
                let mut browser = TokioIo::new(browser);
                let mut jupyter = TokioIo::new(jupyter);
                let access_revoked = async {
                    while notebooks.admit(&id, &cookie).is_some() {
                        tokio::time::sleep(RECHECK_EVERY).await;
                    }
                };
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut browser, &mut jupyter) => {}
                    () = access_revoked => {}
                }
            });
        }
        Ok(response.map(Body::new))
    }
}
