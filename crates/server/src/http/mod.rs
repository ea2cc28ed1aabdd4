//! The HTTP API. Each route declares its own part of the OpenAPI document.

mod cluster;
mod document;
mod error;
mod extract;
mod jobs;
mod streams;
mod submit;

use std::sync::Arc;

use allot_api::admin::ServerStatus;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::Notify;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::error::{ApiError, Reply};
use crate::engine::{Failure, Handle};
use crate::gpu_watch::GpuWatch;
use crate::home::ServerInfo;

struct Shared {
    engine: Handle,
    gpu_watch: Option<GpuWatch>,
    info: ServerInfo,
    started_at: jiff::Timestamp,
    stop: Arc<Notify>,
    /// Wakes those who follow logs, since typing is echoed at once.
    typing: Notify,
}

type App = State<Arc<Shared>>;

fn api() -> OpenApiRouter<Arc<Shared>> {
    OpenApiRouter::new()
        .routes(routes!(submit::submit, jobs::list))
        .routes(routes!(submit::dry_run))
        .routes(routes!(submit::resubmit))
        .routes(routes!(jobs::show, jobs::update))
        .routes(routes!(jobs::wait))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::cancel_matching))
        .routes(routes!(streams::logs))
        .routes(routes!(streams::input))
        .routes(routes!(streams::resize))
        .routes(routes!(cluster::apply))
        .routes(routes!(cluster::export))
        .routes(routes!(cluster::allocations))
        .routes(routes!(cluster::dissolve))
        .routes(routes!(cluster::queues_off))
        .routes(routes!(cluster::queues))
        .routes(routes!(cluster::delete_queue))
        .routes(routes!(cluster::bind, cluster::unbind))
        .routes(routes!(cluster::workspaces))
        .routes(routes!(cluster::delete_workspace))
        .routes(routes!(cluster::nodes))
        .routes(routes!(cluster::update_node))
        .routes(routes!(server_status))
        .routes(routes!(stop_server))
}

pub fn router(engine: Handle, gpu_watch: Option<GpuWatch>, info: &ServerInfo, stop: Arc<Notify>) -> Router {
    let shared = Arc::new(Shared {
        engine,
        gpu_watch,
        info: info.clone(),
        started_at: jiff::Timestamp::now(),
        stop,
        typing: Notify::new(),
    });
    let (guarded, mut document) =
        OpenApiRouter::with_openapi(document::preamble()).nest("/api/v1", api()).split_for_parts();
    let (open, health_document) = OpenApiRouter::new().routes(routes!(health)).split_for_parts();
    document::describe_errors_and_tokens(&mut document);
    let query_keys = Arc::new(document::QueryKeys::of(&mut document));
    document.merge(health_document);
    let document = serde_json::to_string(&document).expect("the document always serialises");

    let no_route = || async {
        ApiError::new(StatusCode::NOT_FOUND, "not_found", "there is no such route; /openapi.json lists them")
    };
    let no_method = || async {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "not_allowed",
            "this route has no such method; /openapi.json lists them",
        )
    };
    // The guard covers the fallback too, so a route is open only by being added after it.
    guarded
        .route_layer(from_fn_with_state(query_keys, document::refuse_unknown_keys))
        .method_not_allowed_fallback(no_method)
        .fallback(no_route)
        .layer(from_fn_with_state(shared.clone(), require_token))
        .merge(open)
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], document)))
        .with_state(shared)
}

/// What a server answers while it neither leads nor can reach a leader.
pub fn leaderless() -> Router {
    // Closing has the client's next try passed on, once there is a leader.
    let away = || async { ([(header::CONNECTION, "close")], ApiError::from(Failure::Leaderless)) };
    Router::new().route("/healthz", get(health)).fallback(away)
}

/// What a leader answers while it cannot renew its lease. Its health check fails too, since another may lead by now.
pub fn cut_off() -> Router {
    let message =
        "the server's database failed (it has not answered for some seconds); check that it is up, then try again";
    let away = move || async move {
        ([(header::CONNECTION, "close")], ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "cut_off", message))
    };
    Router::new().fallback(away)
}

pub fn hash(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// On loopback too, since whoever may submit may run commands.
async fn require_token(State(app): App, request: Request, next: Next) -> Result<Response, ApiError> {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim());
    let is_own = bool::from(token.as_bytes().ct_eq(app.info.token.as_bytes()));
    if !is_own && (token.is_empty() || !app.engine.reader.is_shared_token(&hash(token)).await?) {
        let message =
            "the token is missing or wrong; send `Authorization: Bearer` with the one in the server's server.json";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message));
    }
    Ok(next.run(request).await)
}

/// Answers while the server is up. Needs no token.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String, content_type = "text/plain")))]
async fn health() -> &'static str {
    "ok\n"
}

/// Describes the server.
#[utoipa::path(get, path = "/server", responses((status = 200, body = ServerStatus)))]
async fn server_status(State(app): App) -> Reply<ServerStatus> {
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
            .chain(config_trouble)
            .collect(),
        jobs,
        conflicts,
    }))
}

/// Stops the server. Running jobs go on, and the next server adopts them.
#[utoipa::path(post, path = "/server/stop", responses((status = 200, body = ServerStatus)))]
async fn stop_server(app: App) -> Reply<ServerStatus> {
    let status = server_status(app.clone()).await;
    app.stop.notify_one();
    status
}
