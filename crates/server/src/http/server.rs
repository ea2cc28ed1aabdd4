//! Routes about the server itself.

use allot_api::admin::{Check, ServerStatus};
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use tokio_util::io::ReaderStream;

use super::error::{ApiError, Reply};
use super::{App, Shared};
use crate::access::{Caller, Right};

impl Shared {
    /// Set where jobs are processes, and the server cannot give them accounts of their own.
    pub fn shared_account(&self) -> Option<String> {
        let uid = rustix::process::geteuid().as_raw();
        (self.engine.runner.local().is_some() && !allot_local::is_root())
            .then(|| allot_local::account_name(uid).unwrap_or(format!("#{uid}")))
    }

    /// For what must work even while the disk is full.
    async fn try_to_record(&self, caller: &Caller, what: &'static str) {
        let user = caller.name.clone();
        let noted = self.engine.write(move |desk| {
            desk.record(&user, what.to_owned());
            Ok(())
        });
        _ = noted.await;
    }
}

/// Describes the server.
#[utoipa::path(get, path = "/server", responses((status = 200, body = ServerStatus)))]
pub async fn server_status(State(app): App, caller: Caller) -> Reply<ServerStatus> {
    let facts = app.engine.read(|desk| {
        let scheduler = &desk.scheduler;
        Ok((scheduler.cell().jobs().len(), scheduler.conflicts(), desk.local_settings(), desk.config_trouble.clone()))
    });
    let ((jobs, conflicts, settings, config_trouble), local) = (facts.await?, app.engine.runner.local());
    let cluster_trouble = app.engine.runner.trouble();
    Ok(Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        url: app.info.url.clone(),
        fingerprint: app.info.fingerprint.clone(),
        pid: app.info.pid,
        started_at: app.started_at,
        executor: if local.is_some() { "local" } else { "kubernetes" }.to_owned(),
        container_runtime: local.and(settings.container_runtime),
        enforces_memory: local.is_none_or(|executor| executor.cgroup_obstacle().is_none()),
        troubles: cluster_trouble
            .map(|cause| format!("nothing is placed on the cluster: {cause}"))
            .into_iter()
            .chain(config_trouble.filter(|_| caller.may(Right::Administer)))
            .collect(),
        shared_account: app.shared_account(),
        jobs,
        conflicts,
        planners: app.scheduling.planners,
        mesos_url: app.scheduling.mesos_url.clone(),
    }))
}

/// Checks the GPUs and cgroups or the rights on Kubernetes, the database and the disk. It reads all of an SQLite file.
#[utoipa::path(get, path = "/server/checks", responses((status = 200, body = Vec<Check>)))]
pub async fn checks(State(app): App, caller: Caller) -> Reply<Vec<Check>> {
    caller.must(Right::Administer)?;
    Ok(Json(app.premises.examine_with(&app.engine).await?))
}

/// A copy of the SQLite database as of one moment. It holds secrets.
#[utoipa::path(post, path = "/server/backup", responses((status = 200, body = String, content_type = "application/vnd.sqlite3")))]
pub async fn backup(State(app): App, caller: Caller) -> Result<impl IntoResponse, ApiError> {
    caller.must(Right::Administer)?;
    app.try_to_record(&caller, "asked for a backup").await;
    let copy = app.premises.back_up().await?;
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
    app.stop.notify_one();
    status
}
