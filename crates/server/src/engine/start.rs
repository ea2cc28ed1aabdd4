//! Bringing an engine up: adopt what runs, take in the nodes and the cluster file, and commit.

use std::sync::Arc;

use allot_core::Span;
use allot_core::directive::Report;
use allot_core::edit::Edit;
use allot_core::offers::OfferOrder;
use allot_executor::{Clock, Executor, Reports};
use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

use super::adoption::adopt;
use super::database::Database;
use super::dispatch::Dispatcher;
use super::edit::CONFIG_DIGEST;
use super::planners::Planners;
use super::state::SettingsCheck;
use super::step::Engine;
use super::{Config, Controller, EditOptions, EngineState, Handle, Loaded, Observer, ServerAddress, ServerSettings};
use crate::access::{Caller, secrets};

/// This is set once the sizes that format 1 did not keep have been worked out.
const SIZES_RECALLED: &str = "sizes_recalled";

/// The capacity of the engine's inbox. Further requests are told to come back later.
const INBOX: usize = 4096;
const SIGNING_KEY: &str = "signing_key";

/// Everything that is needed to start an engine.
pub struct Start {
    pub loaded: Loaded,
    pub executor: Arc<dyn Executor>,
    /// Both ends of the channel that the executor was opened with.
    pub reports: (Reports, mpsc::UnboundedReceiver<Report>),
    /// Settings that must be stored before the executor starts anything.
    pub executor_settings: Vec<(&'static str, String)>,
    pub check_settings: SettingsCheck,
    pub clock: Arc<dyn Clock>,
    pub controllers: Vec<Box<dyn Controller>>,
    pub observers: Vec<Arc<dyn Observer>>,
    pub config: Option<Config>,
    /// Whether to go on with the stored configuration if the cluster file cannot be applied.
    pub tolerates_config_failure: bool,
    pub planners: usize,
    /// The order in which frameworks get offers, and how long each offer stands.
    pub offers: Option<(OfferOrder, Span)>,
    pub address: ServerAddress,
}

pub struct Started<D> {
    pub engine: Engine<D>,
    pub handle: Handle,
    /// The digest of the cluster file that was last applied.
    pub config_digest: Option<String>,
}

pub async fn start<D: Database>(mut store: D, mut start: Start) -> Result<Started<D>> {
    let executor = start.executor;
    let last_commit = start.loaded.last_commit;
    let mut state = EngineState::new(executor.clone(), start.check_settings, start.clock);
    state.restore(start.loaded);
    if let Some((order, timeout)) = start.offers {
        state.scheduler.market_mut().order = order;
        state.scheduler.market_mut().timeout = timeout;
    }
    for controller in &mut start.controllers {
        controller.load(&mut store, &state).await?;
    }
    state.key = store.setting(SIGNING_KEY).await?.map_or_else(secrets::new_secret, Ok)?.into();
    state.store_setting(SIGNING_KEY, state.key.to_string());
    state.pending.settings.extend(start.executor_settings);

    let (report_sender, mut reports) = start.reports;
    let mut unstored_reports = adopt(&state, &mut reports, last_commit).await;
    unstored_reports.extend(std::iter::from_fn(|| reports.try_recv().ok()));
    state.tick();
    for report in &unstored_reports {
        state.scheduler.report(state.now, report.clone());
    }

    if store.setting(SIZES_RECALLED).await?.is_none() {
        let file = start.config.as_ref().and_then(|config| match &config.edit {
            Edit::Apply { spec, .. } => Some(spec),
            _ => None,
        });
        state.scheduler.recall_sizes(state.now, file)?;
        state.store_setting(SIZES_RECALLED, "true".to_owned());
    }
    let applied = store.setting(CONFIG_DIGEST).await?;
    let config = start.config.filter(|config| Some(&config.digest) != applied.as_ref());
    let config_digest = configure(&mut state, config, start.tolerates_config_failure)?.or(applied);
    // What an earlier server saw on the GPUs may be long gone.
    if executor.capabilities().runs_on_host {
        state.record_foreign_use(executor.foreign_use());
    }
    let mut reconciler = executor.clone().reconciler();
    if let Some(reconciler) = &mut reconciler {
        reconciler.start_over(state.scheduler.cell());
    }

    let (sender, messages) = mpsc::channel(INBOX);
    let (view, views) = watch::channel(Arc::default());
    let (version, versions) = watch::channel(Default::default());
    let handle = Handle {
        messages: sender,
        gpu_check: Arc::default(),
        reader: store.reader().clone(),
        archives: store.archives(),
        executor,
        views,
        versions,
        metrics: Arc::default(),
        key: state.key.clone(),
    };
    let mut engine = Engine {
        planners: Planners::start(start.planners, &mut state.scheduler)?,
        last_offers: state.now,
        state,
        store,
        messages,
        reports,
        unstored_reports,
        reconciler,
        controllers: start.controllers,
        observers: start.observers,
        dispatcher: Dispatcher::new(report_sender, start.address),
        waiters: Default::default(),
        awaiting_rows: Vec::new(),
        needs_standing_directives: true,
        retry_at: None,
        outage: None,
        scrub: Default::default(),
        metrics: handle.metrics.clone(),
        view,
        version,
    };
    engine.commit().await?;
    Ok(Started { engine, handle, config_digest })
}

/// Refreshes the nodes and applies the cluster file. Returns the file's digest if it was applied.
fn configure(state: &mut EngineState, config: Option<Config>, tolerates_failure: bool) -> Result<Option<String>> {
    let is_first_start = state.scheduler.cell().layout().allocations.is_empty();
    // A first start with a file must not make the default allocation beforehand.
    if config.is_none() || !is_first_start {
        state.edit(&Caller::server(), Edit::refresh(), ServerSettings::default(), EditOptions::default())?;
    }
    let Some(config) = config else { return Ok(None) };
    let (name, digest) = (config.name.clone(), config.digest.clone());
    match state.apply_config(config) {
        Err(_) if tolerates_failure && !is_first_start => Ok(None),
        applied => applied.map(|()| Some(digest)).context(name),
    }
}
