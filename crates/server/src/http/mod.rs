//! The HTTP API. Each route declares its own part of the OpenAPI document.

mod auth;
mod cluster;
mod crowd;
mod dashboard;
mod document;
mod error;
mod extract;
mod history;
mod jobs;
pub mod mesos;
mod mlspace;
mod monitoring;
mod network;
mod notebooks;
mod people;
mod schedulers;
mod server;
mod sessions;
mod streams;
mod submit;
mod usage;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use tokio::sync::Notify;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::crowd::Crowd;
use self::error::ApiError;
use crate::bookkeeper::Bookkeeper;
use crate::doctor::Premises;
use crate::engine::{Failure, Handle};
use crate::forecasts::Forecasts;
use crate::gpu_watch::GpuWatch;
use crate::home::ServerInfo;
use crate::monitor::Monitor;
use crate::notebooks::Notebooks;
use crate::pacing::Pacing;
use crate::registry::Ground;
use crate::surveyor::Surveyor;
use crate::tickets::Tickets;

pub struct Shared {
    engine: Handle,
    gpu_watch: Option<GpuWatch>,
    notebooks: Arc<Notebooks>,
    surveyor: Arc<Surveyor>,
    bookkeeper: Arc<Bookkeeper>,
    monitor: Arc<Monitor>,
    metrics_token: Option<String>,
    tickets: Tickets<Ground>,
    crowd: Crowd,
    premises: Premises,
    pacing: Pacing,
    forecasts: Forecasts,
    info: ServerInfo,
    scheduling: Scheduling,
    started_at: jiff::Timestamp,
    stop: Arc<Notify>,
    /// Wakes those who follow logs, since typing is echoed at once.
    typing: Notify,
}

/// What works beside the engine.
pub struct Services {
    pub premises: Premises,
    pub gpu_watch: Option<GpuWatch>,
    pub notebooks: Arc<Notebooks>,
    pub surveyor: Arc<Surveyor>,
    pub bookkeeper: Arc<Bookkeeper>,
    pub monitor: Arc<Monitor>,
    pub metrics_token: Option<String>,
}

/// How the server was told to schedule.
#[derive(Clone)]
pub struct Scheduling {
    pub planners: usize,
    pub mesos_url: Option<String>,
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
        .routes(routes!(cluster::show_node, cluster::update_node))
        .routes(routes!(monitoring::node_load))
        .routes(routes!(monitoring::overview))
        .routes(routes!(monitoring::series))
        .routes(routes!(monitoring::timeline))
        .routes(routes!(monitoring::map))
        .routes(routes!(sessions::create_ticket))
        .routes(routes!(sessions::sign_in, sessions::sign_out))
        .routes(routes!(network::links))
        .routes(routes!(network::take_report))
        .routes(routes!(people::me))
        .routes(routes!(people::users))
        .routes(routes!(people::set_user, people::delete_user))
        .routes(routes!(people::tokens, people::create_token))
        .routes(routes!(people::revoke_token))
        .routes(routes!(people::audit))
        .routes(routes!(notebooks::list_notebooks, notebooks::start_notebook))
        .routes(routes!(notebooks::show_notebook, notebooks::update_notebook, notebooks::delete_notebook))
        .routes(routes!(notebooks::pause_notebook))
        .routes(routes!(notebooks::resume_notebook))
        .routes(routes!(notebooks::ticket))
        .routes(routes!(notebooks::usual_rules, notebooks::set_usual_rules))
        .routes(routes!(schedulers::schedulers))
        .routes(routes!(schedulers::set_scheduler, schedulers::delete_scheduler))
        .routes(routes!(schedulers::snapshot))
        .routes(routes!(schedulers::changes))
        .routes(routes!(schedulers::transact))
        .routes(routes!(usage::usage))
        .routes(routes!(usage::usage_csv))
        .routes(routes!(history::history))
        .routes(routes!(server::server_status))
        .routes(routes!(server::checks))
        .routes(routes!(server::backup))
        .routes(routes!(server::stop_server))
}

pub fn router(
    engine: Handle,
    Services { premises, gpu_watch, notebooks, surveyor, bookkeeper, monitor, metrics_token }: Services,
    info: &ServerInfo,
    scheduling: Scheduling,
    stop: Arc<Notify>,
) -> Router {
    // On the main port too, since that is where a standby passes connections on to.
    let mesos = if scheduling.mesos_url.is_some() { mesos::router() } else { mesos::switched_off() };
    let shared = Arc::new(Shared {
        forecasts: Forecasts::new(engine.clone()),
        engine,
        gpu_watch,
        notebooks: notebooks.clone(),
        surveyor,
        bookkeeper,
        monitor,
        metrics_token,
        tickets: Tickets::new(Some(sessions::TICKETS_EACH)),
        crowd: Crowd::default(),
        premises,
        pacing: Pacing::default(),
        info: info.clone(),
        scheduling,
        started_at: jiff::Timestamp::now(),
        stop,
        typing: Notify::new(),
    });
    let (guarded, mut document) = OpenApiRouter::with_openapi(document::preamble())
        .nest("/api/v1", api())
        .routes(routes!(monitoring::metrics))
        .split_for_parts();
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
        .layer(from_fn_with_state(shared.clone(), auth::require_caller))
        .merge(open)
        .merge(dashboard::router())
        .merge(mesos)
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], document)))
        .nest("/public/v2", mlspace::router(shared.clone()))
        .layer(from_fn_with_state(notebooks, crate::notebooks::intercept))
        .with_state(shared)
}

/// What a server answers while it neither leads nor can reach a leader.
pub fn leaderless() -> Router {
    // Closing has the client's next try passed on, once there is a leader.
    let away = || async { ([(header::CONNECTION, "close")], ApiError::from(Failure::Leaderless)) };
    Router::new().route("/healthz", get(health)).fallback(away)
}

/// What a listener that speaks only TLS answers to plain HTTP.
pub fn tls_only() -> Router {
    let message = "this server speaks only TLS; use https://, and have any token that was sent here revoked";
    let refuse = move || async move {
        ([(header::CONNECTION, "close")], ApiError::new(StatusCode::BAD_REQUEST, "tls_only", message))
    };
    Router::new().fallback(refuse)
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

/// Answers while the server is up. Needs no token.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String, content_type = "text/plain")))]
async fn health() -> &'static str {
    "ok\n"
}
