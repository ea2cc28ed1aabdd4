//! Routes about the server itself.

use allot_api::admin::{Check, ServerStatus};
use allot_executor::ExecutorStatus;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use tokio_util::io::ReaderStream;

use super::error::{ApiError, Reply};
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::services::health;

impl AppState {
    pub fn executor_status(&self) -> ExecutorStatus {
        tokio::task::block_in_place(|| self.engine.executor.status())
    }

    /// Adds an audit entry and ignores a failure, for actions that must work even while the disk is full.
    async fn try_to_record(&self, caller: &Caller, what: &'static str) {
        let user = caller.name.clone();
        let noted = self.engine.write(move |state| {
            state.audit(&user, what.to_owned());
            Ok(())
        });
        _ = noted.await;
    }
}

/// Describes the server.
#[utoipa::path(get, path = "/server", responses((status = 200, body = ServerStatus)))]
pub async fn server_status(State(app): App, caller: Caller) -> Reply<ServerStatus> {
    let facts = app.engine.read(|state| {
        let scheduler = &state.scheduler;
        Ok((scheduler.cell().jobs().len(), scheduler.conflicts(), state.config_error.clone()))
    });
    let (jobs, conflicts, config_error) = facts.await?;
    let executor = app.executor_status();
    let cluster_trouble = app.engine.executor.unavailable();
    Ok(Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        url: app.server.info.url.clone(),
        fingerprint: app.server.info.fingerprint.clone(),
        pid: app.server.info.pid,
        started_at: app.started_at,
        executor: app.engine.executor.capabilities().name.to_owned(),
        container_runtime: executor.container_runtime,
        enforces_memory: executor.enforces_memory,
        troubles: cluster_trouble
            .map(|cause| format!("nothing is placed on the cluster: {cause}"))
            .into_iter()
            .chain(config_error.filter(|_| caller.may(Right::Administer)))
            .collect(),
        shared_account: executor.shared_account,
        shared_folders: executor.shared_folders,
        sends_mail: caller.view.notify.smtp.is_some(),
        jobs,
        conflicts,
        planners: app.server.planners,
        mesos_url: app.server.mesos_url.clone(),
    }))
}

/// Checks the GPUs and cgroups or the rights on Kubernetes, the database and the disk. It reads all of an SQLite file.
#[utoipa::path(get, path = "/server/checks", responses((status = 200, body = Vec<Check>)))]
pub async fn checks(State(app): App, caller: Caller) -> Reply<Vec<Check>> {
    caller.must(Right::Administer)?;
    Ok(Json(health::examine(&app.engine, &app.storage).await))
}

/// A copy of the SQLite database as of one moment. It holds secrets.
#[utoipa::path(post, path = "/server/backup", responses((status = 200, body = String, content_type = "application/vnd.sqlite3")))]
pub async fn backup(State(app): App, caller: Caller) -> Result<impl IntoResponse, ApiError> {
    caller.must(Right::Administer)?;
    app.try_to_record(&caller, "asked for a backup").await;
    let copy = app.storage.back_up().await?;
    let length = copy.metadata()?.len().to_string();
    let headers = [(header::CONTENT_TYPE, "application/vnd.sqlite3".to_owned()), (header::CONTENT_LENGTH, length)];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(copy), 256 << 10))))
}

/// Stops the server. Running jobs go on, and the next server adopts them.
#[utoipa::path(post, path = "/server/stop", responses((status = 200, body = ServerStatus)))]
pub async fn stop_server(app: App, caller: Caller) -> Reply<ServerStatus> {
    caller.must(Right::Administer)?;
    app.try_to_record(&caller, "stopped the server").await;
    let status = server_status(app.clone(), caller).await;
    app.server.stop.notify_one();
    status
}
