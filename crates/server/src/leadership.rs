//! A server's life: it stands by until it can lead, leads until it is deposed, and then stands by again.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use allot_store::{Candidate, Election, Store};
use anyhow::{Error, Result, anyhow};
use tokio::sync::{Notify, watch};

use crate::bookkeeper::Bookkeeper;
use crate::config_file::{Config, ConfigFile};
use crate::doctor::Premises;
use crate::door::Role;
use crate::engine::{Engine, Start};
use crate::expiry::Sweeper;
use crate::gpu_watch::GpuWatch;
use crate::home::ServerInfo;
use crate::monitor::{Monitor, Prometheus, Source, ThisMachine};
use crate::notebooks::Notebooks;
use crate::runner::Runner;
use crate::surveyor::Surveyor;
use crate::{Options, http, silence, workplace};

const STAND_EVERY: Duration = Duration::from_millis(250);
/// After failing to take up the lead. It gives another standby its chance.
const BENCHED_FOR: Duration = Duration::from_secs(3);

pub struct Server<'a> {
    pub options: &'a Options,
    pub premises: Premises,
    pub config_file: Option<ConfigFile>,
    pub probe_token: Option<String>,
    pub metrics_token: Option<String>,
    pub prometheus: Option<Prometheus>,
    pub info: &'a ServerInfo,
    pub address: String,
    pub job_url: String,
    pub mesos_url: Option<String>,
    pub role: watch::Sender<Role>,
}

impl Server<'_> {
    fn trouble(&self, error: allot_store::Error) -> Error {
        anyhow!(
            "cannot use the database {}: {error}; it has been left as it is; {}",
            self.premises.database,
            error.remedy()
        )
    }

    /// Until it has announced that it is ready, any fault ends the server. After that it waits faults out.
    pub async fn run(
        &self,
        mut config: Option<Config>,
        announce: impl FnOnce() -> Result<()>,
        quit: impl Future<Output = ()>,
    ) -> Result<()> {
        let (stop, mut announce) = (Arc::new(Notify::new()), Some(announce));
        let mut quit = pin!(async { tokio::select!(() = quit => (), () = stop.notified() => ()) });
        let mut candidate = Candidate::open(&self.premises.database).await.map_err(|error| self.trouble(error))?;
        // A token that is given is the same for all servers, wherever they run.
        let holder = match &self.options.token_file {
            Some(_) => String::new(),
            None => format!("{}:{}", workplace::host_name(), self.options.home.path().display()),
        };
        candidate
            .share_token(&holder, &crate::secrets::hash(&self.info.token))
            .await
            .map_err(|error| self.trouble(error))?;
        let mut last_complaint = String::new();
        loop {
            let (outcome, pause) = match candidate.stand(&self.address).await {
                Ok(Election::Won(store)) => {
                    let is_first = announce.is_some();
                    let ready = || announce.take().map_or(Ok(()), |announce| announce());
                    match self.lead(store, config.take().filter(|_| is_first), ready, stop.clone(), quit.as_mut()).await
                    {
                        Ok(true) => return Ok(()),
                        Ok(false) => (Ok(()), STAND_EVERY),
                        Err(error) => (Err(error), BENCHED_FOR),
                    }
                }
                Ok(Election::Lost(leader)) => {
                    self.follow(leader);
                    (announce.take().map_or(Ok(()), |announce| announce()), STAND_EVERY)
                }
                Err(error) => (Err(self.trouble(error)), STAND_EVERY),
            };
            match outcome.map_err(|error| (format!("{error:#}"), error)) {
                Err((_, error)) if announce.is_some() || self.premises.sqlite_file().is_some() => {
                    return Err(error);
                }
                Err((complaint, _)) if complaint != last_complaint => {
                    tracing::error!("{complaint}");
                    last_complaint = complaint;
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

    /// Returns whether it was told to quit, as opposed to deposed.
    async fn lead(
        &self,
        store: Box<Store>,
        config: Option<Config>,
        ready: impl FnOnce() -> Result<()>,
        stop: Arc<Notify>,
        quit: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<bool> {
        self.role.send_replace(Role::Leaderless);
        let (term, is_shared) = (store.term().clone(), store.is_shared());
        let (ledger, series, expiry) = (store.ledger(), store.series(), store.expiry());
        let start = Start {
            home: self.options.home.path(),
            launcher: self.options.launcher.as_deref(),
            cluster: self.premises.cluster.as_ref(),
            config,
            forget_gpus: self.options.prune,
            planners: self.options.planners,
            offers: self.options.offers.as_ref(),
            job_url: self.job_url.clone(),
            fingerprint: self.info.fingerprint.clone().filter(|_| self.job_url.starts_with("https")),
        };
        let started = Engine::start(store, start).await.map_err(|error| match error.downcast() {
            Ok(error) => self.trouble(error),
            Err(other) => other,
        })?;
        let gpu_watch = started.gpus.and_then(|gpus| GpuWatch::new(gpus, started.handle.clone()));
        gpu_watch.iter().for_each(|watch| term.spawn(watch.clone().keep_looking()));
        if let Some(file) = self.config_file.clone() {
            term.spawn(file.keep_applying(started.handle.clone(), started.config_digest));
        }
        let monitor = Arc::new(Monitor::new(started.handle.clone(), series));
        term.spawn(monitor.clone().keep_history());
        term.spawn(monitor.clone().keep_measuring(match started.handle.runner.clone() {
            Runner::Local(executor) => {
                Source::Local(ThisMachine::new(executor, gpu_watch.clone(), self.options.home.path().into()).into())
            }
            Runner::Kubernetes(cluster) => Source::Cluster(cluster, self.prometheus.clone()),
            #[cfg(test)]
            Runner::Simulated(_) => unreachable!("the simulation starts its own engine"),
        }));
        let notebooks = Arc::new(Notebooks::new(started.handle.clone(), gpu_watch.clone(), term.clone()));
        term.spawn(notebooks.clone().keep_pausing());
        term.spawn(silence::keep_listening(started.handle.clone()));
        let surveyor = Arc::new(Surveyor::new(started.handle.clone(), self.probe_token.clone()));
        term.spawn(surveyor.clone().keep_publishing());
        let bookkeeper = Arc::new(Bookkeeper::new(started.handle.clone(), ledger));
        term.spawn(bookkeeper.clone().keep_settling());
        term.spawn(Sweeper { engine: started.handle.clone(), expiry }.keep_sweeping());
        let scheduling = http::Scheduling { planners: self.options.planners, mesos_url: self.mesos_url.clone() };
        let metrics_token = self.metrics_token.clone();
        let premises = self.premises.clone();
        let services = http::Services { premises, gpu_watch, notebooks, surveyor, bookkeeper, monitor, metrics_token };
        let router = http::router(started.handle, services, self.info, scheduling, stop);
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
            outcome => outcome.map(|()| true).map_err(|error| self.trouble(error)),
        }
    }
}
