//! Admission: every check that a job must pass, whichever API it has come by.
//!
//! There are two halves. [`Handle::prepare`] runs in the caller's task, and makes the checks that are slow or need no
//! state. [`EngineState::admit`] runs in the engine, and makes those that must hold at the moment of the commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::job::{Environment, JobDetails, JobFile, Translation};
use allot_api::notify::Notify;
use allot_api::value::PriorityName;
use allot_core::job::{JobSpec, Kind, Origin, State};
use allot_core::refusal::quoted;
use allot_core::resources::{Resources, Shape};
use allot_core::runs::fingerprint;
use allot_core::scheduler::Request;
use allot_core::units::count;
use allot_core::{JobId, Refusal, refuse};
use allot_executor::archives::snapshot_name;
use allot_executor::{Candidate, CheckError, Checked, Program, RunAs};
use allot_store::{Filter, Reader, StoredJob, StoredRequest, Submitted};

use super::{EngineState, Failure, Handle};
use crate::access::{Caller, Right};

/// The way in which a job was submitted.
pub enum Source {
    Api,
    /// The job was translated from a request to another product's API.
    Translated(Translation),
    /// The job is one run of a notebook.
    Notebook,
    /// A Mesos framework launched the job on an offer.
    Task {
        framework: String,
        task: String,
    },
    /// The job is a resubmission. `of` is the first job in the chain of copies.
    Copy {
        of: JobId,
        translation: Option<Translation>,
    },
}

/// A job that has passed the first half of admission.
#[derive(Clone)]
pub struct NewJob {
    pub request: Request,
    pub details: JobDetails,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
    stored: StoredRequest,
    /// The result of the executor's check. It is ignored when an idempotency key matches an earlier job.
    executor_check: Result<(), Failure>,
}

impl NewJob {
    pub fn with_key(self, idempotency_key: Option<String>) -> NewJob {
        NewJob { idempotency_key, ..self }
    }

    pub fn with_request(self, request: Request) -> NewJob {
        NewJob { request, ..self }
    }

    /// Reads the final states of this job's dependencies from the database, since the engine drops ended jobs.
    pub async fn ended_dependencies(&self, reader: &Reader) -> Result<impl Fn(JobId) -> Vec<State> + use<>, Failure> {
        ended_dependencies(&self.request, reader).await
    }
}

async fn ended_dependencies(
    request: &Request,
    reader: &Reader,
) -> Result<impl Fn(JobId) -> Vec<State> + use<>, Failure> {
    let mut ended: BTreeMap<JobId, Vec<State>> = BTreeMap::new();
    for dependency in &request.after {
        let states = reader.states(dependency.on).await?;
        ended.insert(dependency.on, states.into_keys().filter(|state| state.has_ended()).collect());
    }
    for &array in &request.after_each {
        for state in reader.states(array).await?.into_keys().filter(|state| state.has_ended()) {
            ended.entry(array).or_default().push(state);
            let members = reader.ids(&Filter { id: Some(array), states: vec![state], ..Filter::default() }).await?;
            ended.extend(members.into_iter().map(|member| (member, vec![state])));
        }
    }
    Ok(move |id| ended.get(&id).cloned().unwrap_or_default())
}

/// Returns what `~` means to a user. Without an account of their own, their jobs have the server's.
fn home_of(user: RunAs) -> Result<String, Refusal> {
    let home = match user {
        RunAs::Account(name) => {
            tokio::task::block_in_place(|| allot_executor::host::account(&name)).ok().map(|it| it.dir)
        }
        RunAs::Server | RunAs::Unmapped(_) => std::env::home_dir(),
    };
    let unknown = || Refusal::invalid("the server does not know your home, so `~` has no meaning; give a full path");
    Ok(home.ok_or_else(unknown)?.display().to_string())
}

impl Handle {
    /// Runs the first half of admission, in the caller's task.
    pub async fn prepare(&self, caller: &Caller, mut file: JobFile, source: Source) -> Result<NewJob, Failure> {
        // Who may submit it, and where.
        let workspace = caller.workspace(file.workspace.clone())?;
        caller.must_know(file.allocation.as_deref(), None)?;

        let below_home = file.workdir.as_deref().and_then(|folder| folder.strip_prefix('~'));
        if let Some(rest) = below_home.filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            let folder = format!("{}{rest}", home_of(caller.view.registry.run_as(&caller.name))?);
            if !self.executor.shares_folder(Some(&folder)) {
                refuse!(
                    Invalid,
                    "your home is not in a shared folder, so `~` has no meaning in a pod; give a full path"
                );
            }
            file.workdir = Some(folder);
        }

        // What it inherits.
        if !self.executor.shares_folder(file.workdir.as_deref().or(file.inherited_workdir.as_deref())) {
            file.drop_inheritance();
        }
        if let Some(master) = caller.master() {
            let (master_request, master_environment) = self.reader.submission(master).await?;
            file.inherit_from(master_request.details()?, master_environment);
        }

        // An image has an environment of its own, which a submitter's would break. On a cluster every job has an image,
        // and a shared folder is what brings the submitter's programs.
        if file.image.is_some() && self.executor.capabilities().runs_on_host {
            file.inherited_env = None;
        }

        // Whether it is well formed, and within the limits on any job.
        let environment = file.take_environment()?;
        let mut details = file.details();
        for (_, destination) in Notify::parse(&details.notify)?.destinations {
            caller.view.notify.check(&destination)?;
        }
        let mut request =
            file.request(&caller.name, |id| id.parse().map_err(|unknown: Refusal| Refusal::invalid(unknown.message)))?;
        request.workspace = Some(workspace);
        request.parent = caller.master();
        request.command = fingerprint(&details.argv);
        request.script = Some(file.default_name() + &super::batch::start_of_script(&environment));
        self.check_dependencies_are_visible(caller, &request).await?;

        // Whether the executor could launch it.
        let program = Program::new(&details, caller.view.registry.run_as(&caller.name));
        self.check_snapshot(caller, &file, &details).await?;
        let checked = self.ask_executor(&request, &program, &environment).await;
        if let Ok(Checked { required_paths, snapshot_base }) = checked.clone() {
            details.required_paths = required_paths;
            if details.snapshot.is_some() {
                file.workdir.clone_from(&snapshot_base);
                details.workdir = snapshot_base;
            }
        }

        // A task has been offered its GPUs already.
        let may_use_gpus = request.size.gpu.is_some() || request.instance_type.is_some();
        if may_use_gpus && !matches!(source, Source::Task { .. }) {
            self.refresh_foreign_use().await;
        }
        match source {
            Source::Api => {}
            Source::Translated(translation) => details.translation = Some(translation),
            Source::Notebook => request.kind = Kind::Notebook,
            Source::Task { framework, task } => {
                request.origin = Origin::Task(task);
                request.scheduler = Some(framework.into());
            }
            Source::Copy { of, translation } => {
                request.copy_of = Some(of);
                details.translation = translation;
            }
        }
        let stored = StoredRequest::new(&file, &details);
        Ok(NewJob { request, details, environment, idempotency_key: None, stored, executor_check: checked.map(drop) })
    }

    async fn check_snapshot(&self, caller: &Caller, file: &JobFile, details: &JobDetails) -> Result<(), Failure> {
        let remedy =
            "upload the folder with `PUT /snapshots/{id}` and give that as `snapshot_id`, as `allot submit` does";
        match &details.snapshot {
            Some(id) if !self.archives.touch(&snapshot_name(&caller.name, id)).await? => {
                refuse!(Invalid, "you have no snapshot {id}; {remedy}")
            }
            None if file.snapshot == Some(true) => refuse!(Invalid, "`snapshot` is set and none was sent; {remedy}"),
            _ => Ok(()),
        }
    }

    /// Refuses a dependency that the caller cannot see, since waiting for it would reveal that it exists and how it
    /// ends.
    async fn check_dependencies_are_visible(&self, caller: &Caller, request: &Request) -> Result<(), Failure> {
        if caller.user.admin {
            return Ok(());
        }
        for on in request.after.iter().map(|dependency| dependency.on).chain(request.after_each.iter().copied()) {
            let found = self.reader.jobs(&Filter { id: Some(on), ..Filter::default() }, 1).await?;
            if !found.iter().any(|stored| caller.knows_of(&stored.job)) {
                refuse!(Invalid, "there is no job `{on}` to wait for; name one already submitted");
            }
        }
        Ok(())
    }

    async fn ask_executor(
        &self,
        request: &Request,
        program: &Program,
        environment: &Environment,
    ) -> Result<Checked, Failure> {
        let gang = if request.workers > Some(1) { Some(request.shape(&self.view().layout)?) } else { None };
        let candidate = Candidate {
            workspace: request.workspace.as_deref().unwrap_or_default(),
            program,
            environment,
            gang: gang.as_ref(),
            // A job that it waits for may be what makes its program or its folder.
            starts_later: request.held
                || !request.after.is_empty()
                || !request.after_each.is_empty()
                || request.singleton
                || request.begin.is_some(),
        };
        self.executor.check(candidate).await.map_err(|error| match error {
            CheckError::Refused(refusal) => Failure::Refused(refusal),
            CheckError::Unavailable(cause) => Failure::Unavailable(cause),
        })
    }
}

impl Handle {
    /// Checks a job with some keys changed just as a new one is checked, and has it changed. The caller's right to change
    /// it must have been checked.
    pub async fn update(&self, caller: &Caller, job: &StoredJob, id: JobId, changes: JobFile) -> Result<(), Failure> {
        let old = job.job.spec.clone();
        if old.origin != Origin::Submitted || old.kind == Kind::Notebook {
            refuse!(
                Conflict,
                "job {id} was not submitted as a job, so its keys cannot be changed; change what made it"
            );
        }
        let is_limit_alone = changes == JobFile { time_limit: changes.time_limit.clone(), ..JobFile::default() };
        let sets_dependencies =
            [&changes.after, &changes.after_any, &changes.after_failure].into_iter().any(Option::is_some);
        let keeps_priority = changes.priority.is_none();
        let what = format!("updated job {id}: {}", changes.describe());
        caller.must_know(changes.allocation.as_deref(), None)?;
        let layout = caller.layout();
        let (allocation, queue) = (layout.allocation_of(old.queue), &layout[old.queue]);
        let moves_allocation = changes.allocation.as_ref().is_some_and(|name| *name != allocation.name);
        if moves_allocation {
            caller.must(Right::WorkIn(&old.workspace))?;
        }

        // The workspace's defaults may have changed since, and the job must stay where it is.
        let mut file = job.request.file()?;
        file.batch.iter().try_for_each(|batch| batch.check_resize(&changes))?;
        file.allocation = Some(allocation.name.clone());
        file.queue = (allocation.has_queues() && !moves_allocation).then(|| queue.name.clone());
        let mut file = file.changed(changes);
        if sets_dependencies && (file.singleton || file.after_each.is_some()) {
            refuse!(
                Conflict,
                "job {id} has `singleton` or `after_each`, which new dependencies would undo; resubmit it"
            );
        }
        let old_details = job.request.details()?;
        let details = JobDetails {
            required_paths: old_details.required_paths,
            translation: old_details.translation,
            ..file.details()
        };
        file.inherited_env = old_details.inherits_env.then(BTreeMap::new);
        file.check_runnable()?;
        let mut request =
            file.request(&old.user, |id| id.parse().map_err(|unknown: Refusal| Refusal::invalid(unknown.message)))?;
        let JobSpec { name, workspace, parent, command, copy_of, .. } = JobSpec::clone(&old);
        request = Request { name, workspace: Some(workspace), parent, command, copy_of, ..request };
        if sets_dependencies {
            self.check_dependencies_are_visible(caller, &request).await?;
        }
        let ended = ended_dependencies(&request, &self.reader).await?;
        let size: u64 = self.reader.states(id).await?.values().sum();
        let user = caller.name.clone();

        self.write(move |state| {
            let cell = state.scheduler.cell();
            // Its new request was worked out from the old, so an update that came between would be undone.
            if cell.members(id).next().is_some_and(|job| job.spec != old) || state.pending.updated.contains_key(&id) {
                refuse!(Conflict, "job {id} has just been changed; try again");
            }
            if let Some(limit) = request.time_limit.filter(|_| is_limit_alone) {
                state.scheduler.set_time_limit(state.now, id, limit)?;
            } else {
                if id.array_index().is_none() && (1..size).contains(&(cell.members(id).count() as u64)) {
                    refuse!(
                        Conflict,
                        "some members of array {id} have ended, so only its time limit and priority can change"
                    );
                }
                if keeps_priority {
                    // It keeps its priority wherever the queue has it.
                    let layout = cell.layout();
                    let defaults = layout.workspace_named(&old.workspace)?.defaults(old.kind);
                    let queue = layout.destination(&old.workspace, &request.destination, defaults)?;
                    let present = cell.members(id).next().map(|job| job.priority);
                    request.priority =
                        present.filter(|&priority| layout.priority_in(queue, old.kind, Some(priority)).is_ok());
                    if queue != old.queue {
                        file.priority = request.priority.map(PriorityName);
                    }
                }
                let shape = state.shape_for(id, &mut request, &details)?;
                state.scheduler.update_waiting(state.now, id, (request, shape), sets_dependencies, ended)?;
            }
            state.pending.updated.insert(id, StoredRequest::new(&file, &details));
            state.audit(&user, what);
            Ok(())
        })
        .await
    }
}

impl EngineState {
    /// Works out what the executor would really need for a request, and checks that against its scheduler's caps.
    fn shape_for(&self, id: JobId, request: &mut Request, details: &JobDetails) -> Result<Shape, Refusal> {
        let layout = self.scheduler.cell().layout();
        let mut shape = request.shape(layout)?;
        layout.workspace_named(request.workspace.as_deref().unwrap_or_default())?;
        self.executor.adapt(
            &self.settings.executors,
            id,
            &Program::new(details, RunAs::Server),
            request,
            &mut shape,
        )?;
        self.check_scheduler(request, shape.total())?;
        Ok(shape)
    }

    /// Admits a job, unless a request with the same idempotency key has made it already.
    pub(super) async fn admit_once(&mut self, reader: &Reader, job: NewJob) -> Result<JobId, Failure> {
        if let Some(earlier) = self.submitted_before(reader, &job).await? {
            return Ok(earlier);
        }
        let ended = job.ended_dependencies(reader).await?;
        self.admit(job, ended)
    }

    /// The scheduler makes the last checks: that the job may use its queue, that it could ever fit there, and that the
    /// limits on waiting jobs have room for it.
    pub fn admit(&mut self, job: NewJob, ended: impl Fn(JobId) -> Vec<State>) -> Result<JobId, Failure> {
        let NewJob { mut request, details, environment, idempotency_key, stored, executor_check } = job;
        executor_check?;
        let shape = self.shape_for(self.scheduler.cell().next_id(), &mut request, &details)?;
        let has_max_silence = request.silence.is_some();
        let id = self.scheduler.submit_shaped(self.now, request, shape, ended)?;
        if has_max_silence {
            Arc::make_mut(&mut self.silence_watched).insert(id);
        }
        self.pending.submitted.insert(id, Submitted::new(stored, &details, environment, idempotency_key));
        Ok(id)
    }

    /// Records a job that the executor's reconciler has given the scheduler. Others made its workers, so it has no
    /// command of ours to check.
    pub(super) fn record_found(&mut self, id: JobId, file: &JobFile) {
        let details = file.details();
        let submitted = Submitted::new(StoredRequest::new(file, &details), &details, Environment::default(), None);
        self.pending.submitted.insert(id, submitted);
    }

    /// Records the attempt that has had all its input, or removes that record.
    pub fn note_ended_input(&mut self, job: JobId, attempt: Option<u32>) {
        let value = attempt.map(|attempt| attempt.to_string());
        self.pending.records.insert((allot_store::ENDED_INPUT, job.to_string()), value);
    }

    /// Refuses a job whose outside scheduler does not serve its workspace, or would exceed a limit with it.
    fn check_scheduler(&self, request: &Request, size: Resources) -> Result<(), Refusal> {
        let Some(name) = request.scheduler.as_deref().filter(|_| request.origin == Origin::Submitted) else {
            return Ok(());
        };
        let workspace = request.workspace.as_deref().unwrap_or_default();
        let available =
            self.registry.schedulers.iter().filter(|(_, scheduler)| scheduler.workspaces.contains(workspace));
        let Some((_, scheduler)) = available.clone().find(|(known, _)| *known == name) else {
            if available.clone().next().is_none() {
                refuse!(
                    Invalid,
                    "workspace `{workspace}` has no scheduler {}; leave `scheduler` out, or have an administrator run \
                     `allot scheduler create`",
                    quoted(name)
                );
            }
            return Err(Refusal::unknown("scheduler", name, available.map(|(name, _)| &**name)));
        };
        if !scheduler.cap.covers(size) {
            refuse!(
                Invalid,
                "the job needs {size}, which is past a cap of scheduler `{name}`; ask for less, or have the cap raised"
            );
        }
        let job_count = self.scheduler.cell().delegated_to(name).jobs.len();
        let max_jobs = scheduler.max_jobs as usize;
        if job_count + request.array.as_ref().map_or(1, |array| array.indices.len()) > max_jobs {
            refuse!(
                LimitReached,
                "scheduler `{name}` has {} and may have {max_jobs}; wait for some to end, or have its `max_jobs` raised",
                count(job_count, "job")
            );
        }
        Ok(())
    }

    /// Finds the job that an earlier request with the same key made, in this batch or before it.
    async fn submitted_before(&self, reader: &Reader, job: &NewJob) -> Result<Option<JobId>, Failure> {
        let Some(key) = &job.idempotency_key else { return Ok(None) };
        let is_same = |request: &StoredRequest, environment: &Environment| -> Result<bool, Failure> {
            Ok(request.file()?.same_request_as(&job.stored.file()?) && environment.stated == job.environment.stated)
        };
        let is_same_user = |id: JobId| {
            let cell = self.scheduler.cell();
            let ended = cell.outbox().finished.iter().map(|job| &**job).filter(|job| job.id.root() == id);
            cell.members(id).chain(ended).next().is_some_and(|first| first.spec.user == job.request.user)
        };
        let mut in_batch = self.pending.submitted.iter();
        let (id, is_same) =
            match in_batch.find(|(id, other)| other.idempotency_key.as_ref() == Some(key) && is_same_user(**id)) {
                Some((&id, other)) => (id, is_same(&other.request, &other.environment)?),
                None => {
                    let Some(id) = reader.submitted_with_key(&job.request.user, key).await? else { return Ok(None) };
                    let (request, environment) = reader.submission(id).await?;
                    (id, is_same(&request, &environment)?)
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
}
