//! The HTTP API. Each route declares its own part of the OpenAPI document.

pub mod auth;
mod cluster;
mod concurrency;
mod dashboard;
mod document;
pub mod error;
mod events;
pub mod extract;
mod history;
mod inside;
mod jobs;
mod monitoring;
mod network;
mod notebooks;
mod people;
mod ports;
mod schedulers;
mod server;
mod sessions;
mod sso;
pub mod streams;
mod submit;
mod target;
mod usage;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_api::admin::ServerInfo;
use allot_api::error::ErrorCode;
use allot_core::RefusalKind;
use allot_core::WorkerId;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use tokio::sync::Notify;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::concurrency::ConcurrencyLimit;
use self::error::ApiError;
use crate::access::registry::Credential;
use crate::engine::{Failure, Handle};
use crate::services::billing::Billing;
use crate::services::clients::Clients;
use crate::services::forecasts::Forecasts;
use crate::services::health::Storage;
use crate::services::jobs::Jobs;
use crate::services::monitor::Monitor;
use crate::services::notebooks::Notebooks;
use crate::services::probes::Probes;
use crate::services::rate_limit::RateLimiter;
use crate::services::tickets::Tickets;

/// This bounds a TLS handshake, a request's head, a pause in its body, and the wait for the next request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The uid of a caller on the Unix socket.
#[derive(Clone, Copy, Debug)]
pub struct Peer(pub Option<u32>);

/// What every route is given.
pub struct AppState {
    pub engine: Handle,
    pub jobs: Jobs,
    pub notebooks: Arc<Notebooks>,
    pub forecasts: Forecasts,
    pub rate_limiter: RateLimiter,
    probes: Arc<Probes>,
    clients: Arc<Clients>,
    billing: Arc<Billing>,
    monitor: Arc<Monitor>,
    storage: Storage,
    server: Server,
    tickets: Tickets<Credential>,
    pub concurrency: ConcurrencyLimit,
    started_at: jiff::Timestamp,
    /// This wakes log followers on terminal input, so that typing is echoed at once.
    typing: Notify,
    /// The ports whose use is in the audit list already.
    audited_ports: Mutex<BTreeSet<(WorkerId, u16)>>,
    /// The users who are known to have submitted a job before.
    experienced_users: Mutex<BTreeSet<String>>,
}

/// The services that have work of their own in the background.
pub struct Services {
    pub notebooks: Arc<Notebooks>,
    pub probes: Arc<Probes>,
    pub billing: Arc<Billing>,
    pub clients: Arc<Clients>,
    pub monitor: Arc<Monitor>,
}

/// How this server was started.
pub struct Server {
    pub info: ServerInfo,
    pub planners: usize,
    pub mesos_url: Option<String>,
    pub metrics_token: Option<String>,
    /// This is notified when a client asks the server to stop.
    pub stop: Arc<Notify>,
}

impl AppState {
    pub fn new(engine: Handle, services: Services, storage: Storage, server: Server) -> AppState {
        let Services { notebooks, probes, billing, clients, monitor } = services;
        AppState {
            jobs: Jobs::new(engine.clone()),
            forecasts: Forecasts::new(engine.clone()),
            engine,
            notebooks,
            rate_limiter: RateLimiter::default(),
            probes,
            billing,
            clients,
            monitor,
            storage,
            server,
            tickets: Tickets::new(Some(sessions::TICKETS_EACH)),
            concurrency: ConcurrencyLimit::default(),
            started_at: jiff::Timestamp::now(),
            typing: Notify::new(),
            audited_ports: Mutex::default(),
            experienced_users: Mutex::default(),
        }
    }
}

pub type App = State<Arc<AppState>>;

fn api() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(submit::submit, jobs::list))
        .routes(routes!(submit::dry_run))
        .routes(routes!(submit::resubmit))
        .routes(routes!(jobs::show, jobs::update))
        .routes(routes!(jobs::wait))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::dependents))
        .routes(routes!(jobs::requeue))
        .routes(routes!(jobs::cancel_matching))
        .routes(routes!(streams::logs))
        .routes(routes!(streams::input))
        .routes(routes!(ports::connect))
        .routes(routes!(inside::exec))
        .routes(routes!(inside::read_files, inside::write_files))
        .routes(routes!(inside::find_snapshot, inside::put_snapshot))
        .routes(routes!(events::events))
        .routes(routes!(events::webhook_secret))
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
        .routes(routes!(cluster::quarantine))
        .routes(routes!(cluster::release))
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
        .routes(routes!(notebooks::try_notebook))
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
        .routes(routes!(usage::budgets))
        .routes(routes!(history::history))
        .routes(routes!(server::server_status))
        .routes(routes!(server::checks))
        .routes(routes!(server::backup))
        .routes(routes!(server::stop_server))
}

/// Builds the leader's router. The routes in `other_apis` authenticate their callers themselves.
pub fn router(app: Arc<AppState>, other_apis: Router<Arc<AppState>>) -> Router {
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
        ApiError::new(StatusCode::NOT_FOUND, RefusalKind::NotFound, "there is no such route; /openapi.json lists them")
    };
    let no_method = || async {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorCode::MethodNotAllowed,
            "this route has no such method; /openapi.json lists them",
        )
    };
    // The guard covers the fallback too, so a route is open only by being added after it.
    guarded
        .route_layer(from_fn_with_state(query_keys, document::refuse_unknown_keys))
        .method_not_allowed_fallback(no_method)
        .fallback(no_route)
        .layer(from_fn_with_state(app.clone(), auth::require_caller))
        .merge(open)
        .merge(dashboard::router())
        .merge(sso::router())
        .merge(other_apis)
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], document)))
        .layer(from_fn_with_state(app.notebooks.clone(), crate::services::notebooks::intercept))
        .with_state(app)
}

/// What a server answers while it neither leads nor can reach a leader.
pub fn leaderless() -> Router {
    // Closing the connection lets the client's next try be proxied, once there is a leader.
    let unavailable = || async { ([(header::CONNECTION, "close")], ApiError::from(Failure::Leaderless)) };
    Router::new().route("/healthz", get(health)).fallback(unavailable)
}

/// What a listener that speaks only TLS answers to plain HTTP.
pub fn tls_only() -> Router {
    let message = "this server speaks only TLS; use https://, and have any token that was sent here revoked";
    let refuse = move || async move {
        ([(header::CONNECTION, "close")], ApiError::new(StatusCode::BAD_REQUEST, ErrorCode::TlsOnly, message))
    };
    Router::new().fallback(refuse)
}

/// What a leader answers while it cannot renew its lease. Its health check fails too, since another may lead by now.
pub fn cut_off() -> Router {
    let message =
        "the server's database failed (it has not answered for some seconds); check that it is up, then try again";
    let unavailable = move || async move {
        ([(header::CONNECTION, "close")], ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ErrorCode::CutOff, message))
    };
    Router::new().fallback(unavailable)
}

/// Answers while the server is up. Needs no token.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String, content_type = "text/plain")))]
async fn health() -> &'static str {
    "ok\n"
}
