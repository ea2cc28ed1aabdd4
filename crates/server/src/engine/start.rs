//! Bringing an engine up: load the state, adopt what runs, and take in the nodes and the cluster file.

use std::path::Path;
use std::sync::Arc;

use allot_core::executor::Report;
use allot_core::layout::Edit;
use allot_kube::{Connection, Identity, Intake, KubeExecutor};
use allot_local::{Gpus, Launcher, LocalExecutor};
use allot_store::Store;
use anyhow::{Context, Result};
use tokio::sync::mpsc::{self, UnboundedSender};

use super::adoption::square;
use super::{Desk, Dispatcher, EditOptions, Engine, Handle, Planners, Scrub, ServerSettings};
use crate::Offers;
use crate::access::Caller;
use crate::config_file::{Config, DIGEST};
use crate::monitor::Tallies;
use crate::runner::Runner;
use crate::workplace::{Workplace, host_name};

/// Past this many requests in hand, new ones are told to come back later.
const INBOX: usize = 4096;
const POD_SECRET: &str = "pod_secret";
const SIGNING_KEY: &str = "signing_key";
const WORKPLACE: &str = "workplace";

pub struct Start<'a> {
    pub home: &'a Path,
    pub launcher: Option<&'a Path>,
    pub cluster: Option<&'a Connection>,
    pub config: Option<Config>,
    pub forget_gpus: bool,
    pub planners: usize,
    pub offers: Option<&'a Offers>,
    /// How jobs reach the server.
    pub job_url: String,
    pub fingerprint: Option<String>,
}

pub struct Started {
    pub engine: Engine,
    pub handle: Handle,
    pub gpus: Option<Gpus>,
    /// That of the cluster file last applied.
    pub config_digest: Option<String>,
}

impl Start<'_> {
    async fn workplace(&self, store: &mut Store, desk: &mut Desk) -> Result<Workplace> {
        let cell = desk.scheduler.cell();
        let stored = store.setting(WORKPLACE).await?.map(|text| serde_json::from_str(&text)).transpose()?;
        let stored = stored.or((!cell.layout().nodes.is_empty()).then_some(Workplace::Local(None)));
        let own = Workplace::new(self.cluster.is_some(), store.is_shared().then_some(self.home));
        let workplace = own.reconcile(stored, cell.jobs().any(|job| job.attempt().is_some()))?;
        desk.store_setting(WORKPLACE, serde_json::to_string(&workplace)?);
        Ok(workplace)
    }

    async fn runner(
        &self,
        store: &mut Store,
        desk: &mut Desk,
        reports: UnboundedSender<Report>,
    ) -> Result<(Runner, Option<Gpus>)> {
        #[cfg(test)]
        if let Some(world) = super::faults::connect(&reports) {
            return Ok((Runner::Simulated(world), None));
        }
        let (workplace, term) = (self.workplace(store, desk).await?, store.term().clone());
        if let Some(cluster) = self.cluster {
            let secret = store.setting(POD_SECRET).await?.map_or_else(crate::secrets::new_secret, Ok)?;
            desk.store_setting(POD_SECRET, secret.clone());
            let identity = Identity { instance: store.instance().to_owned(), secret };
            let holder = (!store.is_shared()).then(|| format!("{}:{}", host_name(), self.home.display()));
            let executor = KubeExecutor::open(cluster, identity, holder, term, store.logs().clone(), reports).await?;
            desk.cluster = Some(executor.clone());
            return Ok((Runner::Kubernetes(executor), None));
        }
        let known = desk.scheduler.cell().layout().nodes.iter().find(|node| !node.declared);
        let (machine, gpus) = allot_local::discover(known.map(|node| &node.machine), self.forget_gpus);
        desk.this_machine = Some(machine);
        let home = if let Workplace::Local(Some(first)) = &workplace { &first.path } else { self.home };
        let launcher = Launcher::new(self.launcher)?;
        let executor = LocalExecutor::open(home, store.instance(), launcher, reports, term);
        let executor = executor.with_context(|| format!("cannot adopt the workers in {}", home.display()))?;
        Ok((Runner::Local(Arc::new(executor)), gpus))
    }
}

impl Engine {
    pub async fn start(mut store: Box<Store>, start: Start<'_>) -> Result<Started> {
        let mut desk =
            Desk { job_url: start.job_url.clone(), fingerprint: start.fingerprint.clone(), ..Desk::default() };
        if let Some(offers) = start.offers {
            let market = desk.scheduler.market_mut();
            (market.order, market.timeout) = (offers.order, offers.timeout);
        }
        desk.load(&mut store).await?;
        desk.key = store.setting(SIGNING_KEY).await?.map_or_else(crate::secrets::new_secret, Ok)?.into();
        desk.store_setting(SIGNING_KEY, desk.key.to_string());
        let (report_sender, mut reports) = mpsc::unbounded_channel();
        let (runner, gpus) = start.runner(&mut store, &mut desk, report_sender.clone()).await?;
        let mut unstored_reports = match runner.local() {
            Some(executor) => square(desk.scheduler.cell(), executor, &mut reports, store.last_change().await?).await,
            None => Vec::new(),
        };
        unstored_reports.extend(std::iter::from_fn(|| reports.try_recv().ok()));
        desk.tick();
        let now = desk.now;
        unstored_reports.iter().for_each(|report| desk.scheduler.report(now, report.clone()));
        let applied = store.setting(DIGEST).await?;
        let config = start.config.filter(|config| Some(&config.digest) != applied.as_ref());
        let config_digest = desk.configure(config)?.or(applied);
        // What an earlier server saw on the GPUs may be long gone.
        if let Some(executor) = runner.local() {
            desk.record_foreign_use(gpus.as_ref().map(|gpus| gpus.foreign_use(executor)).unwrap_or_default());
        }

        let (sender, messages) = mpsc::channel(INBOX);
        let (view, views) = tokio::sync::watch::channel(Arc::default());
        let (version, versions) = tokio::sync::watch::channel((0, 0));
        let handle = Handle {
            views,
            versions,
            tallies: Arc::new(Tallies::new()),
            key: desk.key.clone(),
            messages: sender,
            reader: store.reader().clone(),
            logs: store.logs().clone(),
            runner: runner.clone(),
        };
        let mut intake = runner.kubernetes().cloned().map(Intake::new);
        intake.iter_mut().for_each(|intake| intake.start_over(desk.scheduler.cell()));
        let mut engine = Engine {
            dispatcher: Dispatcher::new(runner, report_sender),
            planners: Planners::start(start.planners, &mut desk.scheduler)?,
            tallies: handle.tallies.clone(),
            last_offers: now,
            version,
            desk,
            store,
            intake,
            messages,
            reports,
            unstored_reports,
            needs_standing_orders: true,
            retry_at: None,
            outage: None,
            scrub: Scrub::default(),
            view,
        };
        engine.commit().await?;
        Ok(Started { engine, handle, gpus, config_digest })
    }
}

impl Desk {
    /// Returns the digest of the file that it applied.
    fn configure(&mut self, config: Option<Config>) -> Result<Option<String>> {
        let is_first_start = self.scheduler.cell().layout().allocations.is_empty();
        // A first start with a file must not make the default allocation beforehand.
        if config.is_none() || !is_first_start {
            self.edit(&Caller::server(), Edit::refresh(), ServerSettings::default(), EditOptions::default())?;
        }
        let Some(config) = config else { return Ok(None) };
        let (name, digest) = (config.name(), config.digest.clone());
        match self.apply_config(config) {
            // Nobody watches a pod restart, and the work that is in the file's way can end only while a server runs.
            Err(_) if self.cluster.is_some() && !is_first_start => Ok(None),
            applied => applied.map(|()| Some(digest)).context(name),
        }
    }
}
