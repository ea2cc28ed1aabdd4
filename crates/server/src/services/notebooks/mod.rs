//! Jupyter Servers: a record for each, a job for each run, and a proxy in front of them.

mod gate;
mod pausing;
mod proxy;

use std::collections::BTreeMap;
use std::sync::Mutex;

use allot_api::job::{JobFile, check_description};
use allot_api::limits;
use allot_api::notebook::*;
use allot_api::status::{Reason, timestamp};
use allot_api::value::{Duration, Words};
use allot_core::edit::check_name;
use allot_core::job::State;
use allot_core::refusal::quoted;
use allot_core::{JobId, Refusal, RefusalKind, Span, Time, refuse};
use allot_executor::Term;
use allot_executor::{Candidate, CheckError, Program};

pub use self::gate::cookies;
pub use self::proxy::intercept;
use crate::access::registry::{Notebook, PauseCause, Registry};
use crate::access::secrets::new_secret;
use crate::access::{Caller, Right};
use crate::engine::{EngineState, Failure, Handle, NewJob, Source};
use crate::services::jobs::Jobs;
use crate::services::tickets::Tickets;

const ID_PREFIX: &str = "nb-";
/// Jupyter listens here if its worker has a network of its own, and otherwise on the port that the worker is given.
const PRIVATE_PORT: u16 = 8888;
const GRACE: Span = Span::secs(10);

/// The service that starts, pauses and proxies notebooks.
pub struct Notebooks {
    engine: Handle,
    jobs: Jobs,
    term: Term,
    /// The unused tickets. Each holds a notebook's id and the cookie that it is exchanged for.
    tickets: Tickets<(String, String)>,
    /// When each run was last in use, for the runs that have been seen to answer.
    active: Mutex<BTreeMap<JobId, Time>>,
}

fn no_such_notebook(name: &str) -> Refusal {
    Refusal::new(
        RefusalKind::NotFound,
        format!("there is no notebook {}; `allot notebook list` lists them", quoted(name)),
    )
}

impl Registry {
    /// Finds a notebook by its id, or by its name among the caller's own.
    pub fn notebook(&self, caller: &Caller, name: &str) -> Result<(String, Notebook), Refusal> {
        let own = || self.notebooks.iter().find(|(_, notebook)| notebook.owner == caller.name && notebook.name == name);
        let found = self
            .notebooks
            .get_key_value(name)
            .or_else(own)
            .filter(|(_, notebook)| caller.may(Right::SeeNotebook(notebook)));
        found.map(|(id, notebook)| (id.clone(), notebook.clone())).ok_or_else(|| no_such_notebook(name))
    }
}

impl PauseCause {
    pub fn name(self) -> &'static str {
        ["user", "idle", "schedule", "low_gpu"][self as usize]
    }
}

/// Cancels a notebook's job and records why. It does nothing unless the notebook is running or waiting.
fn pause_notebook(state: &mut EngineState, id: &str, notebook: Notebook, by: PauseCause, user: &str, cause: &str) {
    if state.scheduler.cell().job(notebook.job).is_some() && notebook.paused.is_none() {
        state.scheduler.cancel(state.now, notebook.job, cause);
        state.audit(user, format!("notebook {id}: {cause}"));
        state.put(id, Some(Notebook { paused: Some(by), ..notebook }));
    }
}

impl Notebooks {
    pub fn new(engine: Handle, term: Term) -> Notebooks {
        // There is no limit per user: the ML Space API issues a ticket with every read of a notebook, and polling must
        // not invalidate an earlier one.
        Notebooks {
            jobs: Jobs::new(engine.clone()),
            engine,
            term,
            tickets: Tickets::new(None),
            active: Mutex::default(),
        }
    }

    fn port(&self) -> Option<u16> {
        self.engine.executor.capabilities().has_private_ports.then_some(PRIVATE_PORT)
    }

    fn check_rules(&self, rules: &PauseRules) -> Result<(), Refusal> {
        if rules.low_gpu.is_some() && !self.engine.executor.capabilities().sees_gpus {
            refuse!(
                Invalid,
                "this server cannot measure GPU load, which needs NVML on its own machine; pause on idle time instead"
            );
        }
        rules.check()
    }

    /// Gives the notebook a new token, and returns the job for a run with it.
    async fn prepare_run(
        &self,
        caller: &Caller,
        notebook: &mut Notebook,
        inherited_env: Option<BTreeMap<String, String>>,
    ) -> Result<NewJob, Failure> {
        let settings = &caller.view.notebooks;
        let requested: JobFile = serde_json::from_value(notebook.file.clone())?;
        let jupyter =
            settings.command.as_ref().map_or(vec!["jupyter-lab".to_owned()], |words| words.as_slice().to_vec());
        let port = self.port().map(|port| port.to_string()).unwrap_or_default();
        let wrapper = ["sh", "-c", include_str!("start.sh"), "notebook", &port, "--"].map(str::to_owned);
        notebook.token = new_secret()?;
        let file = JobFile {
            name: Some(notebook.name.clone()),
            command: Some(Words::Many([&wrapper[..], &jupyter].concat())),
            image: requested.image.clone().or(settings.image.clone()),
            env: [("JUPYTER_TOKEN".to_owned(), notebook.token.clone())].into(),
            grace: Some(Duration(GRACE)),
            inherited_env,
            ..requested
        };
        let job = self.engine.prepare(caller, file, Source::Notebook).await?;
        // Admission has seen only the wrapper, and a missing Jupyter deserves a better message than the shell's.
        let bare = Program { argv: jupyter, ..Program::new(&job.details, caller.view.registry.run_as(&caller.name)) };
        let workspace = &notebook.workspace;
        let environment = &job.environment;
        let candidate = Candidate { workspace, program: &bare, environment, gang: None, starts_later: false };
        match self.engine.executor.check(candidate).await {
            Err(CheckError::Refused(Refusal { kind: RefusalKind::MissingProgram, .. })) => refuse!(
                MissingProgram,
                "there is no program {} on the notebook's PATH; `pip install jupyterlab`, or give its full path as \
                 `notebooks: {{command: PATH}}` in the cluster file",
                quoted(&bare.argv[0])
            ),
            _ => Ok(job),
        }
    }

    /// Returns a new notebook's id, its record and its first run, none of which is stored yet.
    pub async fn prepare(
        &self,
        caller: &Caller,
        request: NotebookRequest,
    ) -> Result<(String, Notebook, NewJob), Failure> {
        let NotebookRequest {
            name,
            description,
            workspace,
            allocation,
            queue,
            gpus,
            gpu_model,
            cpus,
            memory,
            instance_type,
            image,
            pause,
            inherited_env,
        } = request;
        let id = format!("{ID_PREFIX}{}", &new_secret()?[..10]);
        let workspace = caller.workspace(workspace)?;
        let name = name.unwrap_or_else(|| id.clone());
        check_name("notebook", &name)?;
        self.check_rules(&pause)?;
        let file = JobFile {
            workspace: Some(workspace.clone()),
            description,
            allocation,
            queue,
            gpus,
            gpu_model,
            cpus,
            memory,
            instance_type,
            image,
            ..JobFile::default()
        };
        let mut notebook = Notebook {
            owner: caller.name.clone(),
            created: allot_executor::now(),
            rules: pause,
            job: JobId::default(),
            paused: None,
            token: String::new(),
            key: new_secret()?,
            name,
            workspace,
            file: serde_json::to_value(file)?,
        };
        let job = self.prepare_run(caller, &mut notebook, inherited_env).await?;
        Ok((id, notebook, job))
    }

    pub async fn start(&self, caller: &Caller, request: NotebookRequest) -> Result<NotebookStatus, Failure> {
        let (id, notebook, job) = self.prepare(caller, request).await?;
        let key = id.clone();
        let started = self.engine.write(move |state| {
            let Notebook { name, owner, .. } = &notebook;
            let own: Vec<&Notebook> = state.registry.notebooks.values().filter(|other| other.owner == *owner).collect();
            if own.iter().any(|other| other.name == *name) {
                refuse!(
                    Conflict,
                    "user `{owner}` has a notebook `{name}` already; resume or delete it, or choose another name"
                );
            } else if own.len() >= limits::NOTEBOOKS {
                refuse!(LimitReached, "user `{owner}` has {} notebooks, which is the limit; delete one", own.len());
            }
            let job = state.admit(job, |_| Vec::new())?;
            state.audit(owner, format!("notebook {key}: started as job {job}"));
            state.put(&key, Some(Notebook { job, ..notebook }));
            Ok(())
        });
        started.await?;
        self.show(caller, &id).await
    }

    pub async fn resume(&self, caller: &Caller, name: &str, changes: Resumption) -> Result<NotebookStatus, Failure> {
        let (id, mut notebook) = caller.view.registry.notebook(caller, name)?;
        caller.must(Right::EnterNotebook(&notebook))?;
        if let instance_type @ Some(_) = changes.instance_type {
            let old = serde_json::from_value(notebook.file)?;
            let new = JobFile { instance_type, gpus: None, gpu_model: None, cpus: None, memory: None, ..old };
            notebook.file = serde_json::to_value(new)?;
        }
        let remedy = format!("allot notebook resume {}", notebook.name);
        let inherited_env = self.jobs.environment_for_copy(notebook.job, changes.inherited_env, &remedy).await?;
        let job = self.prepare_run(caller, &mut notebook, inherited_env).await?;
        let key = id.clone();
        // Wait for the last run to end, so that a resume may follow a pause at once.
        if notebook.paused.is_some() {
            let gone = self.engine.wait(notebook.job, crate::engine::Until::Ended);
            _ = tokio::time::timeout(std::time::Duration::from_millis(2 * GRACE.0), gone).await;
        }
        let resumed = self.engine.write(move |state| {
            let present = state.registry.notebooks.get(&key).ok_or_else(|| no_such_notebook(&key))?.clone();
            if let Some(job) = state.scheduler.cell().job(present.job) {
                refuse!(
                    Conflict,
                    "notebook `{}` is {}, so it cannot be resumed; it must be paused first",
                    present.name,
                    job.state()
                );
            }
            let job = state.admit(job, |_| Vec::new())?;
            state.audit(&present.owner, format!("notebook {key}: resumed as job {job}"));
            state.put(&key, Some(Notebook { job, paused: None, rules: present.rules, ..notebook }));
            Ok(())
        });
        resumed.await?;
        self.show(caller, &id).await
    }

    /// Runs a change on a notebook that the caller controls, and returns its id.
    async fn change(
        &self,
        caller: &Caller,
        name: &str,
        change: impl FnOnce(&mut EngineState, &str, &str, Notebook) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<String, Failure> {
        let caller = caller.clone();
        let name = name.to_owned();
        let changed = self.engine.write(move |state| {
            let (id, notebook) = state.registry.notebook(&caller, &name)?;
            caller.must(Right::ControlNotebook(&notebook))?;
            change(state, &caller.name, &id, notebook)?;
            Ok(id)
        });
        changed.await
    }

    pub async fn pause(&self, caller: &Caller, name: &str) -> Result<NotebookStatus, Failure> {
        let paused = self.change(caller, name, |state, user, id, notebook| {
            pause_notebook(state, id, notebook, PauseCause::User, user, &format!("{user} paused it"));
            Ok(())
        });
        self.show(caller, &paused.await?).await
    }

    pub async fn update(&self, caller: &Caller, name: &str, patch: NotebookPatch) -> Result<NotebookStatus, Failure> {
        check_description(patch.description.as_deref())?;
        if let Some(rules) = &patch.pause {
            self.check_rules(rules)?;
        }
        let updated = self.change(caller, name, |state, user, id, mut notebook| {
            if let (Some(description), Some(keys)) = (patch.description, notebook.file.as_object_mut()) {
                keys.insert("description".to_owned(), description.into());
            }
            notebook.rules = patch.pause.unwrap_or(notebook.rules);
            state.audit(user, format!("notebook {id}: changed its description or when it pauses"));
            state.put(id, Some(notebook));
            Ok(())
        });
        self.show(caller, &updated.await?).await
    }

    /// Deletes a notebook and returns its last status. No file is touched.
    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<NotebookStatus, Failure> {
        let status = self.show(caller, name).await?;
        let deleted = self.change(caller, &status.id, |state, user, id, notebook| {
            state.scheduler.cancel(state.now, notebook.job, &format!("{user} deleted its notebook"));
            state.audit(user, format!("notebook {id}: deleted"));
            state.put::<Notebook>(id, None);
            Ok(())
        });
        deleted.await.map(|_| status)
    }

    /// Sets a workspace's default pause rules. Each applies to the notebooks that have no rule of the same kind.
    pub async fn set_usual_rules(&self, caller: &Caller, workspace: String, rules: PauseRules) -> Result<(), Failure> {
        caller.must(Right::ManageWorkspace(&workspace))?;
        self.check_rules(&rules)?;
        let user = caller.name.clone();
        let set = self.engine.write(move |state| {
            state.scheduler.cell().layout().workspace_named(&workspace)?;
            state.audit(&user, format!("workspace {workspace}: notebooks pause {rules}"));
            state.put(&workspace, Some(rules).filter(|rules| *rules != PauseRules::default()));
            Ok(())
        });
        set.await
    }

    pub async fn list(&self, caller: &Caller) -> Result<Vec<NotebookStatus>, Failure> {
        let registry = &caller.view.registry;
        let seen = registry.notebooks.iter().filter(|(_, notebook)| caller.may(Right::SeeNotebook(notebook)));
        let mut all =
            futures_util::future::try_join_all(seen.map(|(id, notebook)| self.describe(registry, id, notebook)))
                .await?;
        all.sort_by_key(|status| status.created_at);
        Ok(all)
    }

    pub async fn show(&self, caller: &Caller, name: &str) -> Result<NotebookStatus, Failure> {
        let registry = self.engine.view().registry.clone();
        let (id, notebook) = registry.notebook(caller, name)?;
        self.describe(&registry, &id, &notebook).await
    }

    async fn describe(&self, registry: &Registry, id: &str, notebook: &Notebook) -> Result<NotebookStatus, Failure> {
        let job = self.jobs.status(notebook.job).await?;
        let state = match job.facts.state.parse()? {
            State::Pending => "pending",
            State::Running if self.answers(notebook).await => "running",
            State::Starting | State::Running => "starting",
            State::Stopping => "pausing",
            State::Failed => "failed",
            _ => "paused",
        };
        let reason = job.facts.reason.map(|reason| Reason {
            code: notebook.paused.map_or(reason.code.clone(), |by| by.name().to_owned()),
            ..reason
        });
        Ok(NotebookStatus {
            id: id.to_owned(),
            name: notebook.name.clone(),
            description: notebook.description(),
            owner: notebook.owner.clone(),
            workspace: notebook.workspace.clone(),
            state: state.to_owned(),
            job: job.facts.id,
            allocation: job.facts.allocation,
            queue: job.facts.queue,
            size: job.facts.size,
            instance_type: job.instance_type,
            image: job.image,
            pause: registry.pause_rules(notebook),
            created_at: timestamp(notebook.created),
            reason,
        })
    }
}
