//! The route that reaches a port of a running worker.

use std::time::Duration;

use allot_api::query::WorkerQuery;
use allot_core::{JobId, Refusal, RefusalKind};
use allot_executor::lock;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;

use super::App;
use super::error::ApiError;
use super::extract::{Names, Params};
use super::target::{Target, asks_for_upgrade};
use crate::access::Caller;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The audit list is told of so many ports before any is named in it again.
const PORTS_REMEMBERED: usize = 10_000;

/// Connects to a port on a worker's loopback. With `Connection: upgrade` and `Upgrade: tcp`, the answer is 101 and the
/// connection then carries that port's bytes both ways. Without them, 204 says that the caller could connect.
#[utoipa::path(
    get, path = "/jobs/{id}/ports/{port}", params(("id" = String, Path), ("port" = u16, Path), WorkerQuery),
    responses((status = 101), (status = 204))
)]
pub async fn connect(
    State(app): App,
    caller: Caller,
    Names((id, port)): Names<(String, u16)>,
    Params(query): Params<WorkerQuery>,
    mut request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let id: JobId = id.parse()?;
    let target = Target::find(&app, caller, id, query.worker).await?;
    let worker = target.live_worker()?;
    if !asks_for_upgrade(request.headers()) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }

    // A browser opens many connections, and one entry tells of them all.
    if !lock(&app.audited_ports).contains(&(worker, port)) {
        target.audit(&app, &format!("connected to port {port} of")).await?;
        let mut audited = lock(&app.audited_ports);
        if audited.len() >= PORTS_REMEMBERED {
            audited.clear();
        }
        audited.insert((worker, port));
    }
    let run_as = target.run_as();
    let connected =
        tokio::time::timeout(CONNECT_TIMEOUT, app.engine.executor.connect(worker, Some(port), run_as)).await;
    let inside = connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
        let message = format!(
            "port {port} of job {id} cannot be reached ({error:#}); check that its program listens on 127.0.0.1"
        );
        Refusal::new(RefusalKind::Conflict, message)
    })?;
    Ok(target.tunnel(app, worker, hyper::upgrade::on(&mut request), inside))
}
