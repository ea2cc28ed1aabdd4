//! The route that reaches a port of a running worker.

use std::time::Duration;

use allot_api::query::WorkerQuery;
use allot_core::units::count;
use allot_core::{JobId, Refusal, RefusalKind, WorkerId, refuse};
use allot_executor::lock;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;

use super::App;
use super::error::ApiError;
use super::extract::{Names, Params};
use super::streams::worker_ends;
use crate::access::{Caller, Right};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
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
    let job = app.jobs.job_for(&caller, id).await?.job;
    caller.must(Right::ActAsJob(&job.spec))?;
    let (number, workers) = (query.worker.unwrap_or(0), job.spec.shape.workers());
    if job.id != id {
        refuse!(Invalid, "{id} is an array; name a member, such as {}", job.id);
    } else if number >= workers {
        refuse!(
            NotFound,
            "job {id} has no worker {number}; it has {}, counted from 0",
            count(workers as usize, "worker")
        );
    }
    let Some(worker) = job.live_workers().map(|(worker, _)| worker).find(|worker: &WorkerId| worker.worker == number)
    else {
        refuse!(
            Conflict,
            "worker {number} of job {id} is not running, and the job is {}; try while it runs",
            job.state()
        );
    };
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != "tcp") {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }

    // A browser opens many connections, and one entry tells of them all.
    if !lock(&app.audited_ports).contains(&(worker, port)) {
        let user = caller.name.clone();
        let audited = app.engine.write(move |state| {
            state.audit(&user, format!("connected to port {port} of worker {number} of job {id}"));
            Ok(())
        });
        audited.await?;
        let mut audited = lock(&app.audited_ports);
        if audited.len() >= PORTS_REMEMBERED {
            audited.clear();
        }
        audited.insert((worker, port));
    }
    let run_as = caller.view.registry.run_as(&job.spec.user);
    let connected =
        tokio::time::timeout(CONNECT_TIMEOUT, app.engine.executor.connect(worker, Some(port), run_as)).await;
    let mut inside = connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
        let message = format!(
            "port {port} of job {id} cannot be reached ({error:#}); check that its program listens on 127.0.0.1"
        );
        Refusal::new(RefusalKind::Conflict, message)
    })?;
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let Ok(outside) = upgrade.await else { return };
        let loses_right = async {
            while caller.as_of(app.engine.view()).is_ok_and(|caller| caller.may(Right::ActAsJob(&job.spec))) {
                tokio::time::sleep(RECHECK_EVERY).await;
            }
        };
        // What the worker wrote last may still be on its way when it ends.
        let ends = async {
            _ = worker_ends(app.engine.clone(), worker).await;
            tokio::time::sleep(RECHECK_EVERY).await;
        };
        let mut outside = TokioIo::new(outside);
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut outside, &mut inside) => {}
            () = loses_right => {}
            () = ends => {}
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")]).into_response())
}
