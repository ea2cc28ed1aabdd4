//! The state that requests work on, and the requests that need more than one call to the scheduler.

use std::collections::BTreeMap;

use allot_api::admin::Applied;
use allot_api::cluster::LocalSettings;
use allot_api::limits;
use allot_core::cell::ForeignUse;
use allot_core::executor::Environment;
use allot_core::job::State;
use allot_core::layout::{Edit, Machine, differences};
use allot_core::refusal::quoted;
use allot_core::scheduler::Request;
use allot_core::{JobId, Refusal, Scheduler, Time, refuse};
use allot_store::{Reader, Store, Submitted};

use super::Failure;
use super::waiters::Waiters;

const LOCAL_SETTINGS: &str = "local";

pub struct NewJob {
    pub request: Request,
    /// The job file as JSON, less its environment's values.
    pub file: String,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
    /// The executor's word on it, which does not count against a job that was accepted before.
    pub launchable: Result<(), Refusal>,
}

#[derive(Clone, Copy, Default)]
pub struct EditOptions {
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Default)]
pub struct Desk {
    pub scheduler: Scheduler,
    /// The same for a whole batch. It never goes back.
    pub now: Time,
    pub settings: LocalSettings,
    pub(super) discovered: Vec<Machine>,
    pub(super) submitted: BTreeMap<JobId, Submitted>,
    pub(super) unstored_settings: BTreeMap<&'static str, String>,
    pub(super) waiters: Waiters,
}

/// At a start, and again after a failed commit.
pub(super) async fn load(store: &mut Store) -> allot_store::Result<(Scheduler, LocalSettings)> {
    let scheduler = Scheduler::restore(store.load().await?);
    let settings = store.setting(LOCAL_SETTINGS).await?.map(|text| serde_json::from_str(&text)).transpose()?;
    Ok((scheduler, settings.unwrap_or_default()))
}

impl NewJob {
    /// The final states among the jobs that it is to wait for.
    pub async fn ended_dependencies(&self, reader: &Reader) -> Result<impl Fn(JobId) -> Vec<State> + use<>, Failure> {
        let mut ended: BTreeMap<JobId, Vec<State>> = BTreeMap::new();
        for on in self.request.after.iter().map(|dependency| dependency.on) {
            ended.insert(on, reader.states(on).await?.into_keys().filter(|state| state.has_ended()).collect());
        }
        Ok(move |id| ended.get(&id).cloned().unwrap_or_default())
    }
}

impl Desk {
    pub(super) fn tick(&mut self) -> Time {
        self.now = self.now.max(allot_local::now());
        self.now
    }

    pub(super) async fn submit(&mut self, reader: &Reader, job: NewJob) -> Result<JobId, Failure> {
        if let Some(earlier) = self.submitted_before(reader, &job).await? {
            return Ok(earlier);
        }
        job.launchable.clone()?;
        let ended = job.ended_dependencies(reader).await?;
        let id = self.scheduler.submit(self.now, job.request, ended)?;
        self.submitted.insert(
            id,
            Submitted { request: job.file, environment: job.environment, idempotency_key: job.idempotency_key },
        );
        Ok(id)
    }

    /// The job that an earlier request with the same key made, in this batch or before it.
    async fn submitted_before(&self, reader: &Reader, job: &NewJob) -> Result<Option<JobId>, Failure> {
        let Some(key) = &job.idempotency_key else { return Ok(None) };
        let is_same =
            |file: &str, environment: &Environment| file == job.file && environment.stated == job.environment.stated;
        let (id, is_same) = match self.submitted.iter().find(|(_, other)| other.idempotency_key.as_ref() == Some(key)) {
            Some((&id, other)) => (id, is_same(&other.request, &other.environment)),
            None => {
                let Some(id) = reader.submitted_with_key(&job.request.user, key).await? else { return Ok(None) };
                let (file, environment) = reader.submission(id).await?;
                (id, is_same(&file, &environment))
            }
        };
        if !is_same {
            refuse!(
                Conflict,
                "Idempotency-Key {} was used for job {id}, which differs from this one; use a new key",
                quoted(key)
            );
        }
        Ok(Some(id))
    }

    /// Changes the layout and the executor's settings together, or neither.
    pub fn edit(
        &mut self,
        user: &str,
        edit: &Edit,
        stated: LocalSettings,
        options: EditOptions,
    ) -> Result<Applied, Failure> {
        let layout = edit.perform(self.scheduler.cell(), &self.discovered, user, self.now)?;
        let kept = if matches!(edit, Edit::Apply { prune: true, .. }) {
            LocalSettings::default()
        } else {
            self.settings.clone()
        };
        let settings = LocalSettings {
            container_runtime: stated.container_runtime.or(kept.container_runtime),
            log_limit: stated.log_limit.or(kept.log_limit),
        };
        let mut changes = differences(self.scheduler.cell().layout(), &layout);
        changes.extend((settings != self.settings).then(|| "local settings: changed".to_owned()));
        let stored_form = serde_json::to_string(&settings)?;
        let upset = match options.dry_run {
            true => self.scheduler.foresee(&layout, options.force)?,
            false => self.scheduler.reconfigure(self.now, layout, options.force)?,
        };
        if !options.dry_run && settings != self.settings {
            self.unstored_settings.insert(LOCAL_SETTINGS, stored_form);
            self.settings = settings;
        }
        let [cancelled, evicted] =
            [upset.cancelled, upset.evicted].map(|ids| ids.iter().map(ToString::to_string).collect());
        Ok(Applied { dry_run: options.dry_run, changes, cancelled, evicted })
    }

    /// Pretend nodes have no real GPUs for anyone to hold.
    pub fn record_foreign_use(&mut self, foreign: Vec<ForeignUse>) {
        let layout = self.scheduler.cell().layout().clone();
        if let Some((node, _)) = layout.nodes().next().filter(|(_, node)| !node.declared) {
            self.scheduler.update_node(self.now, node, |status| status.foreign = foreign);
        }
    }

    pub fn executor_settings(&self) -> allot_local::Settings {
        allot_local::Settings {
            container_runtime: self.settings.container_runtime.clone().and_then(|runtime| runtime.0),
            log_limit: self.settings.log_limit.as_ref().map_or(limits::DEFAULT_LOG_BYTES, |limit| limit.0),
            pretend: self.scheduler.cell().layout().nodes().next().is_some_and(|(_, node)| node.declared),
        }
    }
}
