//! A server's life: it stands by until it can lead, leads until it is deposed, and then stands by again.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use allot_api::admin::ServerInfo;
use allot_executor::{SystemClock, host};
use allot_kube::Prometheus;
use allot_store::{Candidate, Election, Store};
use anyhow::{Error, Result, anyhow};
use axum::Router;
use tokio::sync::{Notify, mpsc, watch};

use super::listener::Role;
use super::{Installation, Options, executor};
use crate::compat::mesos::{self, Mesos};
use crate::compat::mlspace;
use crate::engine::{self, Config, Handle, Loaded, ServerAddress, Start, Started};
use crate::http::{self, AppState, Services};
use crate::services::billing::Billing;
use crate::services::clients::Clients;
use crate::services::config::ConfigFile;
use crate::services::health::Storage;
use crate::services::monitor::{JobMetrics, Monitor};
use crate::services::notebooks::Notebooks;
use crate::services::probes::Probes;
use crate::services::retention::{self, Sweeper};
use crate::services::{notifications, silence};

const ELECTION_INTERVAL: Duration = Duration::from_millis(250);
/// How long a server waits after it fails to start leading, so that another standby gets a chance.
const FAILED_LEAD_BACKOFF: Duration = Duration::from_secs(3);

pub struct Server<'a> {
    pub options: &'a Options,
    pub installation: Installation,
    pub storage: Storage,
    pub config_file: Option<ConfigFile>,
    pub probe_token: Option<String>,
    pub metrics_token: Option<String>,
    pub prometheus: Option<Prometheus>,
    pub info: &'a ServerInfo,
    pub address: String,
    pub job_url: String,
    pub mesos_url: Option<String>,
    pub role: watch::Sender<Role>,
    pub connections: allot_executor::Connections,
}

impl Server<'_> {
    fn database_error(&self, error: allot_store::Error) -> Error {
        anyhow!(
            "cannot use the database {}: {error}; it has been left as it is; {}",
            self.installation.database,
            error.remedy()
        )
    }

    /// Leads or stands by until told to quit. Any fault ends the server until it has announced that it is ready. After
    /// that, a server on PostgreSQL retries.
    pub async fn run(
        &self,
        mut config: Option<Config>,
        announce: impl FnOnce() -> Result<()>,
        quit: impl Future<Output = ()>,
    ) -> Result<()> {
        let stop = Arc::new(Notify::new());
        let mut announce = Some(announce);
        let mut quit = pin!(async { tokio::select!(() = quit => (), () = stop.notified() => ()) });
        let mut candidate =
            Candidate::open(&self.installation.database).await.map_err(|error| self.database_error(error))?;
        // A token from a file is the same for all servers, wherever they run.
        let holder = match &self.options.token_file {
            Some(_) => String::new(),
            None => format!("{}:{}", host::name(), self.options.home.path().display()),
        };
        candidate
            .share_token(&holder, &crate::access::secrets::hash(&self.info.token))
            .await
            .map_err(|error| self.database_error(error))?;
        let mut last_message = String::new();
        loop {
            let (outcome, pause) = match candidate.try_to_lead(&self.address).await {
                Ok(Election::Won(store)) => {
                    let is_first = announce.is_some();
                    let ready = || announce.take().map_or(Ok(()), |announce| announce());
                    match self.lead(store, config.take().filter(|_| is_first), ready, stop.clone(), quit.as_mut()).await
                    {
                        Ok(true) => return Ok(()),
                        Ok(false) => (Ok(()), ELECTION_INTERVAL),
                        Err(error) => (Err(error), FAILED_LEAD_BACKOFF),
                    }
                }
                Ok(Election::Lost(leader)) => {
                    self.follow(leader);
                    (announce.take().map_or(Ok(()), |announce| announce()), ELECTION_INTERVAL)
                }
                Err(error) => (Err(self.database_error(error)), ELECTION_INTERVAL),
            };
            match outcome.map_err(|error| (format!("{error:#}"), error)) {
                Err((_, error)) if announce.is_some() || self.installation.database.sqlite_file().is_some() => {
                    return Err(error);
                }
                Err((message, _)) if message != last_message => {
                    tracing::error!("{message}");
                    last_message = message;
                }
                _ => {}
            }
            tokio::select!(() = &mut quit => return Ok(()), () = tokio::time::sleep(pause) => {});
        }
    }

    fn follow(&self, leader: String) {
        self.role.send_if_modified(|role| match role {
            Role::Following(known) if *known == leader => false,
            // The lease is that of the server that we replace, and will run out.
            _ if leader == self.address => !matches!(std::mem::replace(role, Role::Leaderless), Role::Leaderless),
            _ => {
                tracing::info!("standing by for the leader at {leader}");
                *role = Role::Following(leader);
                true
            }
        });
    }

    async fn start_engine(
        &self,
        mut store: Box<Store>,
        config: Option<Config>,
        mesos: &Mesos,
        job_metrics: &Arc<JobMetrics>,
    ) -> Result<Started<Box<Store>>> {
        let loaded = Loaded::from(&mut store).await?;
        let reports = mpsc::unbounded_channel();

        let opened = executor::open(
            self.options,
            &self.installation,
            self.prometheus.clone(),
            &mut store,
            &loaded.cell,
            (reports.0.clone(), self.connections.clone()),
        )
        .await?;
        let start = Start {
            loaded,
            executor: opened.executor,
            reports,
            executor_settings: opened.settings,
            check_settings: executor::check_settings,
            clock: Arc::new(SystemClock),
            controllers: vec![Box::new(mesos.clone())],
            observers: vec![job_metrics.clone()],
            config,
            // Nobody watches a pod restart, and jobs that block the file can end only while a server runs.
            tolerates_config_failure: self.options.on_kubernetes,
            planners: self.options.planners,
            offers: self.options.offers.as_ref().map(|offers| (offers.order, offers.timeout)),
            address: ServerAddress {
                url: self.job_url.clone(),
                fingerprint: self.info.fingerprint.clone().filter(|_| self.job_url.starts_with("https")),
            },
        };
        engine::start(store, start).await
    }

    /// Starts the services. Their background tasks end with this server's term as the leader.
    fn start_services(&self, started: &Started<Box<Store>>, job_metrics: Arc<JobMetrics>) -> Services {
        let engine = &started.handle;
        let store = started.engine.store();
        let term = store.term();
        let services = Services {
            monitor: Monitor::new(engine.clone(), store.series(), job_metrics).into(),
            notebooks: Notebooks::new(engine.clone(), term.clone()).into(),
            probes: Probes::new(engine.clone(), self.probe_token.clone()).into(),
            billing: Billing::new(engine.clone(), store.ledger()).into(),
            clients: Clients::new(engine.clone()).into(),
        };
        term.spawn(engine.clone().keep_refreshing_foreign_use());
        if let Some(file) = self.config_file.clone() {
            term.spawn(file.keep_applying(engine.clone(), started.config_digest.clone()));
        }
        term.spawn(services.monitor.clone().keep_history());
        term.spawn(services.monitor.clone().keep_measuring());
        term.spawn(services.notebooks.clone().keep_pausing());
        term.spawn(services.probes.clone().keep_publishing());
        term.spawn(services.billing.clone().keep_settling());
        term.spawn(crate::services::budgets::keep_reviewing(engine.clone(), services.billing.clone()));
        term.spawn(crate::services::sso::keep_checking(engine.clone()));
        term.spawn(notifications::keep_collecting(engine.clone()));
        term.spawn(notifications::keep_sending(engine.clone()));
        term.spawn(services.clients.clone().keep_watching());
        term.spawn(retention::keep_removing_archives(engine.clone()));
        term.spawn(silence::keep_watching(engine.clone()));
        term.spawn(Sweeper { engine: engine.clone(), expiry: store.expiry() }.keep_sweeping());
        services
    }

    fn router(&self, engine: Handle, services: Services, mesos: Mesos, stop: Arc<Notify>) -> Router {
        let server = http::Server {
            info: self.info.clone(),
            planners: self.options.planners,
            mesos_url: self.mesos_url.clone(),
            metrics_token: self.metrics_token.clone(),
            stop,
        };
        let app = Arc::new(AppState::new(engine, services, self.storage.clone(), server));
        // Mesos is on the main port too, since that is where a standby passes connections on to.
        let mesos = if self.mesos_url.is_some() { mesos::router(mesos) } else { mesos::switched_off() };
        http::router(app.clone(), mesos.nest("/public/v2", mlspace::router(app)))
    }

    /// Runs one term as the leader. Returns true if the server was told to quit, and false if it was deposed.
    async fn lead(
        &self,
        store: Box<Store>,
        config: Option<Config>,
        ready: impl FnOnce() -> Result<()>,
        stop: Arc<Notify>,
        quit: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<bool> {
        self.role.send_replace(Role::Leaderless);
        let term = store.term().clone();
        let is_shared = store.is_shared();
        let mesos = Mesos::default();
        let job_metrics = Arc::new(JobMetrics::default());
        let started = self.start_engine(store, config, &mesos, &job_metrics).await;
        let started = started.map_err(|error| match error.downcast() {
            Ok(error) => self.database_error(error),
            Err(other) => other,
        })?;
        let services = self.start_services(&started, job_metrics);
        let router = self.router(started.handle, services, mesos, stop);
        self.role.send_replace(Role::Leading(router, term));
        ready()?;
        if is_shared {
            tracing::info!("leading, at {}", self.address);
        }
        let outcome = started.engine.run(quit).await;
        self.role.send_replace(Role::Leaderless);
        match outcome {
            Err(allot_store::Error::Deposed) if is_shared => {
                tracing::warn!("another server has taken over, so this one stands by");
                Ok(false)
            }
            outcome => outcome.map(|()| true).map_err(|error| self.database_error(error)),
        }
    }
}
