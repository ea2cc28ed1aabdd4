//! Bringing an engine up: load the state, adopt what runs, and take in this machine and the cluster file.

use std::path::Path;
use std::sync::Arc;

use allot_api::cluster::{ClusterFile, LocalSettings};
use allot_api::parse;
use allot_core::layout::Edit;
use allot_local::{Gpus, LocalExecutor};
use allot_store::Store;
use anyhow::{Context, Result, anyhow};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::desk::load;
use super::{Desk, Dispatcher, EditOptions, Engine, Handle, Scrub};
use crate::ADMIN;

/// Past this many requests in hand, new ones are told to come back later.
const INBOX: usize = 4096;
const START_FILE_DIGEST: &str = "start_file_digest";

/// The cluster file that a server is started with.
pub struct StartFile {
    name: String,
    digest: String,
    edit: Edit,
    settings: LocalSettings,
    force: bool,
}

impl StartFile {
    pub fn read(path: &Path, prune: bool, force: bool) -> Result<StartFile> {
        let (name, text) = (path.display().to_string(), parse::read_text(path)?);
        let file: ClusterFile = parse::yaml(&text, &name)?;
        let spec = file.refuse_simulation_keys().and_then(|()| file.spec()).context(name.clone())?;
        let digest = hex::encode(Sha256::new().chain_update(&text).chain_update([u8::from(prune)]).finalize());
        Ok(StartFile { name, digest, edit: Edit::Apply { spec, prune }, settings: file.local, force })
    }
}

impl Engine {
    pub async fn start(
        home: &Path,
        database: &Path,
        file: Option<StartFile>,
        forget_gpus: bool,
    ) -> Result<(Engine, Handle, Option<Gpus>)> {
        let trouble =
            |error| anyhow!("cannot use the database {}: {error}; it has been left as it is", database.display());
        let mut store = Store::open(database).await.map_err(trouble)?;
        let (scheduler, settings) = load(&mut store).await.map_err(trouble)?;
        let known = scheduler.cell().layout().nodes.iter().find(|node| !node.declared);
        let (machine, gpus) = allot_local::discover(known.map(|node| &node.machine), forget_gpus);
        let mut desk = Desk { scheduler, settings, discovered: vec![machine], ..Desk::default() };

        let (report_sender, mut reports) = mpsc::unbounded_channel();
        let executor = LocalExecutor::open(home, store.instance(), report_sender.clone());
        let executor = Arc::new(executor.with_context(|| format!("cannot adopt the workers in {}", home.display()))?);
        let now = desk.tick();
        let unstored_reports: Vec<_> = std::iter::from_fn(|| reports.try_recv().ok()).collect();
        unstored_reports.iter().for_each(|report| desk.scheduler.report(now, report.clone()));
        let applied = store.setting(START_FILE_DIGEST).await.map_err(trouble)?;
        desk.configure(file.filter(|file| Some(&file.digest) != applied.as_ref()))?;

        let (sender, messages) = mpsc::channel(INBOX);
        let handle = Handle { messages: sender, reader: store.reader().clone(), executor: executor.clone() };
        let mut engine = Engine {
            dispatcher: Dispatcher::new(executor, report_sender),
            desk,
            store,
            messages,
            reports,
            unstored_reports,
            needs_standing_orders: true,
            retry_at: None,
            scrub: Scrub::default(),
        };
        // What an earlier server saw on the GPUs may be long gone.
        let foreign = gpus.as_ref().map(|gpus| gpus.foreign_use(&handle.executor));
        engine.desk.record_foreign_use(foreign.unwrap_or_default());
        engine.commit().await.map_err(trouble)?;
        Ok((engine, handle, gpus))
    }
}

impl Desk {
    fn configure(&mut self, file: Option<StartFile>) -> Result<()> {
        // A first start with a file must not make the default allocation beforehand.
        if file.is_none() || !self.scheduler.cell().layout().allocations.is_empty() {
            self.edit(ADMIN, &Edit::refresh(), LocalSettings::default(), EditOptions::default())?;
        }
        if let Some(StartFile { name, digest, edit, settings, force }) = file {
            let applied =
                self.edit(ADMIN, &edit, settings, EditOptions { force, dry_run: false }).context(name.clone())?;
            tracing::info!("applied {name}, with {}", allot_core::units::count(applied.changes.len(), "change"));
            self.unstored_settings.insert(START_FILE_DIGEST, digest);
        }
        Ok(())
    }
}
