//! Routes about the server itself.

use allot_api::admin::ServerStatus;
use axum::Json;
use axum::extract::State;

use super::error::Reply;
use super::{App, Shared};
use crate::access::{Caller, Right};

impl Shared {
    /// Set where jobs are processes, and the server cannot give them accounts of their own.
    pub fn shared_account(&self) -> Option<String> {
        let uid = rustix::process::geteuid().as_raw();
        (self.engine.runner.local().is_some() && !allot_local::is_root())
            .then(|| allot_local::account_name(uid).unwrap_or(format!("#{uid}")))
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
    let cluster_trouble = app.engine.runner.kubernetes().and_then(|cluster| cluster.trouble());
    Ok(Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        url: app.info.url.clone(),
        pid: app.info.pid,
        started_at: app.started_at,
        executor: if local.is_some() { "local" } else { "kubernetes" }.to_owned(),
        container_runtime: local.and(settings.container_runtime),
        enforces_memory: local.is_none_or(|executor| executor.enforces_memory()),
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

/// Stops the server. Running jobs go on, and the next server adopts them.
#[utoipa::path(post, path = "/server/stop", responses((status = 200, body = ServerStatus)))]
pub async fn stop_server(app: App, caller: Caller) -> Reply<ServerStatus> {
    caller.must(Right::Administer)?;
    let user = caller.name.clone();
    let noted = app.engine.write(move |desk| {
        desk.record(&user, "stopped the server".to_owned());
        Ok(())
    });
    // A server whose disk is full must still be able to stop.
    _ = noted.await;
    let status = server_status(app.clone(), caller).await;
    app.stop.notify_one();
    status
}
