//! The agent: the command of each worker of a batch job, in the place of Slurm's `slurmstepd`.
//!
//! The first worker's agent runs the script, and shares the job out among steps. Every agent runs the tasks that `srun`
//! gives it. They all end when the script has.

mod groups;
mod roster;
mod script;
mod steps;
mod stopping;
pub mod tasks;

use std::cell::{Cell, RefCell};
use std::os::unix::fs::DirBuilderExt;
use std::process::ExitCode;
use std::rc::Rc;

use allot_executor::agent::{self, Assignment};
use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;

use self::groups::Groups;
use self::steps::Steps;
use self::stopping::Stage;
use super::allocation::{self, Allocation};
use super::environment::{self, Variables};
use super::wire::{Connection, Notice, Request};

struct Agent {
    job: Allocation,
    /// The worker's own variables.
    variables: Variables,
    groups: RefCell<Groups>,
    /// This wakes the task that moves stops along.
    stirred: tokio::sync::Notify,
    steps: Steps,
    open_tasks: tokio::sync::watch::Sender<usize>,
    stage: Cell<Stage>,
    is_requeuing: Cell<bool>,
}

fn variable<T: std::str::FromStr>(name: &str) -> Result<T> {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .with_context(|| format!("{name} is not as allot set it"))
}

impl Agent {
    async fn serve(self: Rc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(self.clone().answer(stream))),
                Err(_) => tokio::time::sleep(crate::client::RETRY_PAUSE).await,
            }
        }
    }

    async fn answer(self: Rc<Self>, stream: TcpStream) {
        let Ok((request, connection)) = Connection::accept(stream, &self.job.assignment.token).await else { return };
        match request {
            Request::Step(request) => _ = self.hold_step(request, connection).await,
            Request::Task(task) => {
                self.open_tasks.send_modify(|count| *count += 1);
                _ = self.run_task(task, connection).await;
                self.open_tasks.send_modify(|count| *count -= 1);
            }
            Request::Notice(notice) => self.announce(notice).await,
            Request::Hello(..) | Request::Roster(_) => {}
        }
    }

    /// Acts on a notice. The first agent also passes it on, unless it is news to nobody.
    async fn announce(self: &Rc<Self>, notice: Notice) {
        if self.act_on(notice) && self.job.index == 0 {
            futures_util::future::join_all((1..self.job.nodes.len()).map(|node| self.job.tell(node, notice))).await;
        }
    }
}

pub async fn run(command: Vec<String>) -> Result<ExitCode> {
    // The signal waits here until there is something to stop.
    let mut terminations = signal(SignalKind::terminate())?;
    // A terminal's keys are meant for the script.
    let _caught = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    rustix::thread::set_name(agent::PROCESS_NAME)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let folder = allocation::folder().context("only allot runs this, as a worker")?;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    // systemd-tmpfiles removes old files, unless their folder is locked.
    let locked = std::fs::File::open(&folder)?;
    _ = locked.try_lock_shared();
    let assignment: Assignment = serde_json::from_str(&variable::<String>(agent::ASSIGNMENT)?)?;
    let index = variable("ALLOT_WORKER")?;
    let met = tokio::select! {
        met = roster::meet(&assignment, index, &folder) => met.context("the job's workers could not reach each other")?,
        _ = terminations.recv() => return Ok(ExitCode::from(128 + 15)),
    };
    super::tunnel::open_if_needed(&assignment.url, &folder).await?;
    let own_name = allot_executor::host::account_name(rustix::process::getuid().as_raw());
    let job = Allocation {
        assignment,
        id: variable("ALLOT_JOB_ID")?,
        attempt: variable("ALLOT_ATTEMPT")?,
        user: own_name.or(std::env::var("USER").ok()).unwrap_or_default(),
        nodes: met.nodes,
        devices: std::env::var(tasks::DEVICES).ok(),
        index,
    };
    super::link(&folder.join("bin"), &format!("/proc/{}/exe", std::process::id()))?;
    std::fs::write(folder.join(allocation::FILE), serde_json::to_vec(&job)?)?;
    let agent = Rc::new(Agent {
        steps: Steps::new(&job),
        job,
        variables: environment::of_worker(),
        groups: RefCell::default(),
        stirred: tokio::sync::Notify::new(),
        open_tasks: tokio::sync::watch::Sender::new(0),
        stage: Cell::new(Stage::Running),
        is_requeuing: Cell::new(false),
    });
    let tasks = tokio::task::LocalSet::new();
    tasks.spawn_local(agent.clone().serve(met.listener));
    tasks.spawn_local(agent.clone().tend(signal(SignalKind::child())?));
    tasks.spawn_local(agent.clone().heed(terminations));
    tasks.spawn_local(agent.clone().warn_of_time_limit());
    let mut lifelines = met.lifelines;
    let code = tasks.run_until(async {
        if index > 0 {
            lifelines[0].closed().await;
            agent.finish().await;
            return Ok(0);
        }
        let mut script = agent.start_script(&command, &folder)?;
        let code = script.exit_code().await;
        agent.await_requeue().await;
        drop(lifelines);
        agent.finish().await;
        script.flush().await;
        anyhow::Ok(code)
    });
    Ok(ExitCode::from(code.await?))
}
