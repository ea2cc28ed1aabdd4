//! The state that the engine owns, and that reads and writes are given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_core::cell::Saved;
use allot_core::{JobId, Refusal, Scheduler, Span, Time};
use allot_executor::{Clock, Executor, ExecutorSettings};
use allot_store::{AuditEntry, PendingRecords};

use super::clock::ClockBase;
use super::{Loaded, ServerSettings};
use crate::access::View;
use crate::access::registry::{Record, Registry};

/// Checks every executor's section of a cluster file, including those of the executors that this server does not have.
pub type SettingsCheck = fn(&ExecutorSettings) -> Result<(), Refusal>;

pub struct EngineState {
    pub scheduler: Scheduler,
    /// The time of the current batch. It goes back only when the clock is stepped.
    pub now: Time,
    pub settings: ServerSettings,
    pub registry: Arc<Registry>,
    /// The live jobs and arrays that have a `max_silence`.
    pub silence_watched: Arc<BTreeSet<JobId>>,
    /// A number that changes at each load, since the cell then counts its changes and its offers afresh.
    pub epoch: u64,
    /// The key that signs credentials.
    pub key: Arc<str>,
    pub executor: Arc<dyn Executor>,
    /// The size of the last step of the clock, in milliseconds.
    pub last_clock_step: Option<i64>,
    /// A sentence for each stored row that was left out at the last load.
    pub unreadable: Vec<String>,
    /// Why the cluster file, as it is now, has not been applied.
    pub config_error: Option<String>,
    pub(super) check_settings: SettingsCheck,
    pub(super) clock: Arc<dyn Clock>,
    pub(super) clock_base: ClockBase,
    pub(super) pending: PendingRecords,
}

impl EngineState {
    pub(super) fn new(
        executor: Arc<dyn Executor>,
        check_settings: SettingsCheck,
        clock: Arc<dyn Clock>,
    ) -> EngineState {
        EngineState {
            scheduler: Scheduler::default(),
            now: Time(0),
            settings: ServerSettings::default(),
            registry: Arc::default(),
            silence_watched: Arc::default(),
            epoch: 0,
            key: Arc::default(),
            executor,
            last_clock_step: None,
            unreadable: Vec::new(),
            config_error: None,
            check_settings,
            clock,
            clock_base: ClockBase::default(),
            pending: PendingRecords::default(),
        }
    }

    /// Replaces the state with what was loaded, at a start or after a failed commit.
    pub(super) fn restore(&mut self, loaded: Loaded) {
        let Loaded { cell, settings, registry, clock_base, last_commit, unreadable } = loaded;
        let watched = cell.jobs.iter().filter(|job| job.spec.silence.is_some());
        self.silence_watched = Arc::new(watched.map(|job| job.id.root()).collect());
        let cell = Saved { spent_budgets: allot_api::budget::spent(registry.budget_alerts.values()).into(), ..cell };
        let earlier = std::mem::replace(&mut self.scheduler, Scheduler::restore(cell));
        self.scheduler.market_mut().order = earlier.market().order;
        self.scheduler.market_mut().timeout = earlier.market().timeout;
        self.settings = settings;
        self.registry = registry.into();
        self.unreadable = unreadable;
        self.clock_base = ClockBase::resume(clock_base, last_commit, &*self.clock);
        let now = self.clock.now();
        self.epoch = now.0.max(self.epoch + 1);
        self.now = now.max(self.now.min(now + Span::secs(1)));
    }

    /// Adds a setting to the batch's commit.
    pub fn store_setting(&mut self, name: &'static str, value: String) {
        self.pending.settings.insert(name, value);
    }

    /// Adds a record to the batch's commit. `None` removes the record.
    pub fn store_record(&mut self, kind: &'static str, name: &str, value: Option<&impl serde::Serialize>) {
        let text = value.map(|value| serde_json::to_string(value).expect("records always serialise"));
        self.pending.records.insert((kind, name.to_owned()), text);
    }

    /// Changes a record of the registry, both here and in the batch's commit. `None` removes it.
    pub fn put<T: Record>(&mut self, name: &str, value: Option<T>) {
        self.store_record(T::KIND, name, value.as_ref());
        let table = T::table(Arc::make_mut(&mut self.registry));
        match value {
            Some(value) => table.insert(name.to_owned(), value),
            None => table.remove(name),
        };
    }

    /// Adds an entry to the audit log, in the same commit as the change that it tells of.
    pub fn audit(&mut self, user: &str, what: String) {
        self.pending.audit_entries.push(AuditEntry { at: self.now, user: user.to_owned(), what });
    }

    /// Returns a new view if `old` is out of date.
    pub(super) fn view_after(&self, old: &View) -> Option<View> {
        let layout = self.scheduler.cell().layout();
        let ServerSettings { notebooks, retention, notify, budgets, sso, .. } = &self.settings;
        let is_same = Arc::ptr_eq(&old.layout, layout)
            && Arc::ptr_eq(&old.registry, &self.registry)
            && Arc::ptr_eq(&old.silence_watched, &self.silence_watched)
            && old.notebooks == *notebooks
            && old.retention == *retention
            && old.budgets == *budgets
            && old.sso == *sso
            && old.notify == *notify;
        (!is_same).then(|| View {
            layout: layout.clone(),
            registry: self.registry.clone(),
            notebooks: notebooks.clone(),
            retention: retention.clone(),
            notify: notify.clone(),
            budgets: budgets.clone(),
            sso: sso.clone(),
            silence_watched: self.silence_watched.clone(),
        })
    }

    fn copy_with(&self, scheduler: Scheduler) -> EngineState {
        EngineState {
            scheduler,
            now: self.now,
            settings: self.settings.clone(),
            registry: self.registry.clone(),
            ..EngineState::new(self.executor.clone(), self.check_settings, self.clock.clone())
        }
    }

    /// Returns a function that makes a copy to try things on. The engine only copies the state, and the slower work of
    /// indexing it again is left to whoever calls that function.
    pub fn copier(&self) -> impl FnOnce() -> EngineState + use<> {
        let rest = self.copy_with(Scheduler::default());
        // The copy has no market that would take an offer back.
        let saved = Saved { offers: BTreeMap::new(), ..self.scheduler.cell().save() };
        move || EngineState { scheduler: Scheduler::restore(saved), ..rest }
    }

    /// Clones a state that `copier` made. This is too slow to call on the engine's own state.
    pub fn trial(&self) -> EngineState {
        self.copy_with(self.scheduler.clone())
    }
}
