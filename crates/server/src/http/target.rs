//! The worker that a request is to get into. Only its job's own user may, and each way in is audited.

use std::sync::Arc;
use std::time::Duration;

use allot_core::job::Job;
use allot_core::units::count;
use allot_core::{JobId, Refusal, WorkerId, refuse};
use allot_executor::{RunAs, Stream};
use allot_store::StoredJob;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use super::AppState;
use super::streams::worker_ends;
use crate::access::{Caller, Right};
use crate::engine::Failure;

const RECHECK_EVERY: Duration = Duration::from_secs(1);
/// What a worker wrote last may still be on its way when it ends.
const LINGER: Duration = Duration::from_secs(5);

pub fn asks_for_upgrade(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol == "tcp")
}

/// Returns the number of the worker that a request names, given the job that was found for `id`.
pub fn worker_number(job: &Job, id: JobId, worker: Option<u32>) -> Result<u32, Refusal> {
    let (number, workers) = (worker.unwrap_or(0), job.spec.shape.workers());
    if job.id != id {
        refuse!(Invalid, "{id} is an array; name a member, such as {}", job.id);
    } else if number >= workers {
        let workers = count(workers as usize, "worker");
        refuse!(NotFound, "job {id} has no worker {number}; it has {workers}, counted from 0");
    }
    Ok(number)
}

pub struct Target {
    caller: Caller,
    pub stored: StoredJob,
    pub number: u32,
}

impl Target {
    pub async fn find(app: &AppState, caller: Caller, id: JobId, worker: Option<u32>) -> Result<Target, Failure> {
        let stored = app.jobs.job_for(&caller, id).await?;
        caller.must(Right::ActAsJob(&stored.job.spec))?;
        let number = worker_number(&stored.job, id, worker)?;
        Ok(Target { caller, stored, number })
    }

    pub fn live_worker(&self) -> Result<WorkerId, Refusal> {
        let (job, number) = (&self.stored.job, self.number);
        let Some((worker, _)) = job.live_workers().find(|(worker, _)| worker.worker == number) else {
            let (id, state) = (job.id, job.state());
            refuse!(Conflict, "worker {number} of job {id} is not running, and the job is {state}; try while it runs");
        };
        Ok(worker)
    }

    pub fn run_as(&self) -> RunAs {
        self.caller.view.registry.run_as(&self.stored.job.spec.user)
    }

    /// Records what the caller does. The worker's name completes the sentence.
    pub async fn audit(&self, app: &AppState, what: &str) -> Result<(), Failure> {
        let (user, what) =
            (self.caller.name.clone(), format!("{what} worker {} of job {}", self.number, self.stored.job.id));
        let audited = app.engine.write(move |state| {
            state.audit(&user, what);
            Ok(())
        });
        audited.await
    }

    /// Returns once the caller may no longer get in.
    pub async fn loses_right(&self, app: &AppState) {
        let right = Right::ActAsJob(&self.stored.job.spec);
        while self.caller.as_of(app.engine.view()).is_ok_and(|caller| caller.may(right)) {
            tokio::time::sleep(RECHECK_EVERY).await;
        }
    }

    /// Answers 101, and joins the caller's connection to one into the worker.
    pub fn tunnel(self, app: Arc<AppState>, worker: WorkerId, upgrade: OnUpgrade, inside: Box<dyn Stream>) -> Response {
        tokio::spawn(async move {
            let Ok(outside) = upgrade.await else { return };
            let ends = async {
                _ = worker_ends(app.engine.clone(), worker).await;
                tokio::time::sleep(LINGER).await;
            };
            let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(outside));
            let (mut from_worker, mut to_worker) = tokio::io::split(inside);
            let inward = async {
                _ = tokio::io::copy(&mut from_client, &mut to_worker).await;
                _ = to_worker.shutdown().await;
                // A worker need not read everything, and closing on unread bytes would cut its answer off.
                tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await
            };
            let outward = async {
                _ = tokio::io::copy(&mut from_worker, &mut to_client).await;
                to_client.shutdown().await
            };
            tokio::select! {
                _ = async { tokio::try_join!(inward, outward) } => {}
                () = self.loses_right(&app) => {}
                () = ends => {}
            }
        });
        (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")]).into_response()
    }
}
