//! The state that requests work on, and the requests that need more than one call to the scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_api::job::JobFile;
use allot_api::limits;
use allot_core::cell::{ForeignUse, Saved};
use allot_core::executor::{Environment, Program};
use allot_core::job::State;
use allot_core::layout::Machine;
use allot_core::refusal::quoted;
use allot_core::rules::Rules;
use allot_core::scheduler::Request;
use allot_core::{JobId, Refusal, Scheduler, Span, Time, refuse};
use allot_kube::KubeExecutor;
use allot_store::{Deed, Paperwork, Reader, Store, Submitted};

use super::clock::Clock;
use super::waiters::Waiters;
use super::{Failure, ServerSettings, wall_clock};
use crate::mesos::Frameworks;
use crate::registry::{Record, Registry};

#[derive(Clone)]
pub struct NewJob {
    pub request: Request,
    /// The job file as JSON, less its environment's values.
    pub file: String,
    pub program: Program,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
    /// The executor's word on it, which does not count against a job that was accepted before.
    pub launchable: Result<(), Failure>,
}

#[derive(Default)]
pub struct Desk {
    pub scheduler: Scheduler,
    /// The same for a whole batch. It goes back only when the clock is stepped.
    pub now: Time,
    pub(super) clock: Clock,
    /// In milliseconds.
    pub last_clock_step: Option<i64>,
    /// The stored rows that were left out at the last load, in words.
    pub unreadable: Vec<String>,
    pub settings: ServerSettings,
    pub registry: Arc<Registry>,
    pub must_speak: Arc<BTreeSet<JobId>>,
    pub frameworks: Frameworks,
    /// Differs after each load, since the cell counts its touches and its offers afresh.
    pub epoch: u64,
    /// Signs credentials.
    pub key: Arc<str>,
    pub(super) job_url: String,
    pub(super) fingerprint: Option<String>,
    pub(super) paperwork: Paperwork,
    /// Why the cluster file, as it is now, has not been applied.
    pub config_trouble: Option<String>,
    pub(super) pod_settings: Arc<allot_kube::Settings>,
    /// One of these two is set, and gives the nodes.
    pub(super) this_machine: Option<Machine>,
    pub(super) cluster: Option<KubeExecutor>,
    pub(super) submitted: BTreeMap<JobId, Submitted>,
    pub(super) unstored_settings: BTreeMap<&'static str, String>,
    pub(super) waiters: Waiters,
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
    /// At a start, and again after a failed commit.
    pub(super) async fn load(&mut self, store: &mut Store) -> allot_store::Result<()> {
        let (saved, settings) = (store.load().await?, ServerSettings::load(store).await?);
        let pod_settings = allot_kube::Settings::new(&settings.kubernetes);
        self.pod_settings = pod_settings.map_err(<serde_json::Error as serde::de::Error>::custom)?.into();
        self.registry = Registry::load(store).await?.into();
        self.must_speak =
            Arc::new(saved.jobs.iter().filter(|job| job.spec.silence.is_some()).map(|job| job.id.root()).collect());
        let earlier = std::mem::replace(&mut self.scheduler, Scheduler::restore(saved));
        let market = self.scheduler.market_mut();
        (market.order, market.timeout) = (earlier.market().order, earlier.market().timeout);
        let now = wall_clock();
        (self.clock, self.unreadable) = (Clock::load(store).await?, store.take_unreadable());
        (self.settings, self.epoch, self.now) =
            (settings, now.0.max(self.epoch + 1), now.max(self.now.min(now + Span::secs(1))));
        self.frameworks = Frameworks::load(store, &self.registry, self.scheduler.cell(), now).await?;
        Ok(())
    }

    /// It goes into the batch's commit.
    pub fn store_setting(&mut self, name: &'static str, value: String) {
        self.unstored_settings.insert(name, value);
    }

    /// It goes into the batch's commit. `None` removes it.
    pub fn store_record(&mut self, kind: &'static str, name: &str, value: Option<&impl serde::Serialize>) {
        let text = value.map(|value| serde_json::to_string(value).expect("records always serialise"));
        self.paperwork.records.insert((kind, name.to_owned()), text);
    }

    /// The same for a record of the registry.
    pub fn put<T: Record>(&mut self, name: &str, value: Option<T>) {
        self.store_record(T::KIND, name, value.as_ref());
        let table = T::table(Arc::make_mut(&mut self.registry));
        match value {
            Some(value) => table.insert(name.to_owned(), value),
            None => table.remove(name),
        };
    }

    /// Notes who changed what, in the same commit as the change.
    pub fn record(&mut self, user: &str, what: String) {
        self.paperwork.deeds.push(Deed { at: self.now, user: user.to_owned(), what });
    }

    /// With this scheduler, to try things on.
    fn with(&self, scheduler: Scheduler) -> Desk {
        let (registry, settings, this_machine) =
            (self.registry.clone(), self.settings.clone(), self.this_machine.clone());
        let (pod_settings, cluster) = (self.pod_settings.clone(), self.cluster.clone());
        Desk { scheduler, registry, settings, this_machine, now: self.now, pod_settings, cluster, ..Desk::default() }
    }

    /// The engine only copies the state. Working out its books again is left to whoever calls the result.
    pub fn copier(&self) -> impl FnOnce() -> Desk + use<> {
        // The copy has no market that would take an offer back.
        let (desk, saved) =
            (self.with(Scheduler::default()), Saved { offers: BTreeMap::new(), ..self.scheduler.cell().save() });
        move || Desk { scheduler: Scheduler::restore(saved), ..desk }
    }

    /// Of a copy.
    pub fn trial(&self) -> Desk {
        self.with(self.scheduler.clone())
    }

    /// Why the cluster cannot be seen. Nothing is placed meanwhile.
    pub fn blindness(&self) -> Option<String> {
        self.cluster.as_ref()?.trouble()
    }

    /// Those of any worker of a workspace, where the executor has rules.
    pub fn rules_of(&self, workspace: &str) -> Result<Option<Arc<Rules>>, Refusal> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        let mut request = Request { workspace: Some(workspace.to_owned()), ..Request::default() };
        let (mut shape, id) = (self.scheduler.shape(&request)?, self.scheduler.cell().next_id());
        let program = Program { image: Some(String::new()), ..Program::default() };
        cluster.dress(&self.pod_settings, id, &mut request, &mut shape, &program)?;
        Ok(shape.groups.remove(0).demand.rules)
    }

    pub(super) async fn submit(&mut self, reader: &Reader, job: NewJob) -> Result<JobId, Failure> {
        if let Some(earlier) = self.submitted_before(reader, &job).await? {
            return Ok(earlier);
        }
        let ended = job.ended_dependencies(reader).await?;
        self.accept(job, ended)
    }

    pub fn accept(&mut self, job: NewJob, ended: impl Fn(JobId) -> Vec<State>) -> Result<JobId, Failure> {
        let NewJob { mut request, file, program, environment, idempotency_key, launchable } = job;
        launchable?;
        let (mut shape, cell) = (self.scheduler.shape(&request)?, self.scheduler.cell());
        if let Some(cluster) = &self.cluster {
            cell.layout().workspace_named(request.workspace.as_deref().unwrap_or_default())?;
            cluster.dress(&self.pod_settings, cell.next_id(), &mut request, &mut shape, &program)?;
        }
        self.check_scheduler(&request, shape.total())?;
        let must_speak = request.silence.is_some();
        let id = self.scheduler.submit_shaped(self.now, request, shape, ended)?;
        if must_speak {
            Arc::make_mut(&mut self.must_speak).insert(id);
        }
        self.submitted.insert(id, Submitted { request: file, environment, idempotency_key });
        Ok(id)
    }

    /// For a job that the intake has made of someone else's pods.
    pub(super) fn note_outsider(&mut self, id: JobId, file: &JobFile) {
        let request = serde_json::to_string(file).expect("a job file always serialises");
        self.submitted.insert(id, Submitted { request, environment: Environment::default(), idempotency_key: None });
    }

    /// The job that an earlier request with the same key made, in this batch or before it.
    async fn submitted_before(&self, reader: &Reader, job: &NewJob) -> Result<Option<JobId>, Failure> {
        let Some(key) = &job.idempotency_key else { return Ok(None) };
        let is_same = |file: &str, environment: &Environment| -> serde_json::Result<bool> {
            let (earlier, repeat): (JobFile, JobFile) = (serde_json::from_str(file)?, serde_json::from_str(&job.file)?);
            Ok(earlier.states_the_same_as(&repeat) && environment.stated == job.environment.stated)
        };
        let is_theirs = |id: JobId| {
            let (cell, ended) = (self.scheduler.cell(), &self.scheduler.cell().outbox().finished);
            let mut jobs = cell.members(id).chain(ended.iter().map(|job| &**job).filter(|job| job.id.root() == id));
            jobs.next().is_some_and(|first| first.spec.user == job.request.user)
        };
        let (id, is_same) = match self
            .submitted
            .iter()
            .find(|(id, other)| other.idempotency_key.as_ref() == Some(key) && is_theirs(**id))
        {
            Some((&id, other)) => (id, is_same(&other.request, &other.environment)?),
            None => {
                let Some(id) = reader.submitted_with_key(&job.request.user, key).await? else { return Ok(None) };
                let (file, environment) = reader.submission(id).await?;
                (id, is_same(&file, &environment)?)
            }
        };
        if !is_same {
            refuse!(
                Conflict,
                "Idempotency-Key {} was used for job {id}, which differs from this one; use a new key",
                quoted(key.lines().last().unwrap_or_default())
            );
        }
        Ok(Some(id))
    }

    /// Pretend nodes have no real GPUs for anyone to hold.
    pub fn record_foreign_use(&mut self, foreign: Vec<ForeignUse>) {
        let layout = self.scheduler.cell().layout().clone();
        if let Some((node, _)) = layout.nodes().next().filter(|(_, node)| !node.declared) {
            self.scheduler.update_node(self.now, node, |status| status.foreign = foreign);
        }
    }

    pub fn local_settings(&self) -> allot_local::Settings {
        allot_local::Settings {
            container_runtime: self.settings.local.container_runtime.clone().and_then(|runtime| runtime.0),
            log_limit: self.settings.local.log_limit.as_ref().map_or(limits::DEFAULT_LOG_BYTES, |limit| limit.0),
            storage: self.settings.local.storage.clone(),
            pretend: self.scheduler.cell().layout().nodes().next().is_some_and(|(_, node)| node.declared),
        }
    }
}
