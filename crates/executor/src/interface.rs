//! The [`Executor`] trait, with the types that only it uses.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use allot_api::admin::Check;
use allot_api::job::{Environment, JobFile};
use allot_api::status::JobStatus;
use allot_core::cell::{Cell, ForeignUse, Outbox};
use allot_core::directive::Report;
use allot_core::job::Job;
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::resources::Shape;
use allot_core::rules::Rules;
use allot_core::scheduler::Request;
use allot_core::{JobId, Refusal, Scheduler, Span, Time, WorkerId};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Chunks, Exec, ExecutorSettings, Launch, LogMark, Program, RunAs, Sampler, TerminalSize};

/// The channel on which an executor reports what happens to its workers. It is given to the executor when that opens.
pub type Reports = tokio::sync::mpsc::UnboundedSender<Report>;

/// The channel on which an executor hands over connections to the API that have come out of its workers.
pub type Connections = tokio::sync::mpsc::UnboundedSender<Box<dyn Stream>>;

/// The features that an executor supports. They do not change while it is open.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// The value of `--executor` that selects this executor.
    pub name: &'static str,
    /// Whether jobs are processes on the server's machine. Such jobs have Unix accounts, and can get their submitter's
    /// environment and folder.
    pub runs_on_host: bool,
    /// A cluster file may declare pretend nodes in place of the real ones.
    pub allows_pretend_nodes: bool,
    /// Each worker has a network namespace of its own, in which every port is free.
    pub has_private_ports: bool,
    /// Whether [`Executor::foreign_use`] and [`Executor::gpu_load`] return real data.
    pub sees_gpus: bool,
    /// The shortest useful pause between two reads of a log that is being followed.
    pub log_poll_interval: Duration,
}

/// An executor's current setup, as `allot server status` shows it.
#[derive(Default)]
pub struct ExecutorStatus {
    pub runs_images: bool,
    pub container_runtime: Option<String>,
    pub enforces_memory: bool,
    /// The Unix account that all users' jobs run as, where they cannot each have their own.
    pub shared_account: Option<String>,
    /// The folders that workers on other machines share with their submitters.
    pub shared_folders: Vec<String>,
}

/// A job that has been submitted, and not yet accepted.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub workspace: &'a str,
    pub program: &'a Program,
    pub environment: &'a Environment,
    /// The job's shape, if it has several workers.
    pub gang: Option<&'a Shape>,
    /// Whether the job starts later, in which case files that are missing now may still appear.
    pub starts_later: bool,
}

/// What [`Executor::check`] has found out about a job.
#[derive(Clone, Default)]
pub struct Checked {
    /// The paths that the job needs and that exist now.
    pub required_paths: Vec<String>,
    /// The folder below which its snapshot is to run, or `None` for one that lasts only as long as the worker.
    pub snapshot_base: Option<String>,
}

/// Why [`Executor::check`] did not accept a job.
pub enum CheckError {
    Refused(Refusal),
    /// The executor cannot check the job at the moment. The string gives the cause.
    Unavailable(String),
}

impl From<Refusal> for CheckError {
    fn from(refusal: Refusal) -> CheckError {
        CheckError::Refused(refusal)
    }
}

/// A worker that no longer runs.
pub struct EndedWorker<'a> {
    pub id: WorkerId,
    pub workspace: &'a str,
    pub node: &'a str,
    pub program: &'a Program,
}

/// Why a worker is being stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum StopIntent {
    /// The worker is preempted, or its gang has broken. Whoever created it may want to create it again.
    Disruption,
    /// The worker's job was cancelled, or has reached its time limit.
    Final,
}

/// A connection to a worker's port, or to a command beside it.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A backend that runs workers. Its calls are idempotent, and none of them waits for a worker.
///
/// The engine calls most of the methods that return no future from its own loop, so those must be quick, unless they
/// say that they block. Methods with a default are optional.
pub trait Executor: Send + Sync {
    // Settings and health.

    fn capabilities(&self) -> Capabilities;

    /// Returns the executor's current setup. This may block.
    fn status(&self) -> ExecutorStatus;

    /// Applies the current settings. The engine calls this after each commit, before it starts or stops anything.
    fn configure(&self, settings: &Arc<ExecutorSettings>, layout: &Layout);

    /// Returns why the nodes cannot be observed at the moment. Meanwhile nothing is placed, and no node is declared
    /// lost.
    fn unavailable(&self) -> Option<String> {
        None
    }

    /// Runs the executor's part of `allot doctor`.
    fn diagnose(self: Arc<Self>) -> BoxFuture<'static, Vec<Check>>;

    // Inventory.

    /// Returns the real nodes, as they would be under these settings.
    fn machines(&self, settings: &Arc<ExecutorSettings>, cell: &Cell) -> Result<Vec<Machine>, Refusal>;

    /// Finds the processes that keep this machine's GPUs from being handed out. This blocks.
    fn foreign_use(&self) -> Vec<ForeignUse> {
        Vec::new()
    }

    /// Returns a reconciler, if nodes and work can come and go independently of the server.
    fn reconciler(self: Arc<Self>) -> Option<Box<dyn Reconciler>> {
        None
    }

    // Admission.

    /// Whether a job that is submitted from this folder runs in it, with its submitter's environment.
    fn shares_folder(&self, _folder: Option<&str>) -> bool {
        true
    }

    /// Refuses a job that could not be launched.
    fn check<'a>(&'a self, job: Candidate<'a>) -> BoxFuture<'a, Result<Checked, CheckError>>;

    /// Adds to a job's shape whatever its workers will bring with them, such as sidecars and constraints.
    fn adapt(
        &self,
        _settings: &Arc<ExecutorSettings>,
        _id: JobId,
        _program: &Program,
        _request: &mut Request,
        _shape: &mut Shape,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// Returns the constraints that [`adapt`](Self::adapt) would give any worker of a workspace.
    fn rules(&self, _settings: &Arc<ExecutorSettings>, _workspace: &str) -> Result<Option<Arc<Rules>>, Refusal> {
        Ok(None)
    }

    /// Returns a warning for the submitter of a job that has just been accepted.
    fn warning_for(&self, _job: &JobStatus) -> Option<String> {
        None
    }

    /// Returns the folder on the server's machine that a workspace's jobs share.
    fn storage(&self, _workspace: &str, _run_as: &RunAs) -> Option<String> {
        None
    }

    // Launching, adopting and stopping. Each outcome arrives as a report.

    /// Launches the attempt's workers that the executor does not know, unless it finds them running already.
    fn ensure_running(&self, launch: Launch);

    /// Checks, without starting anything, whether a launch that was refused would succeed now.
    fn probe(&self, launch: Launch);

    /// Lists all the workers that earlier servers left. An executor returns `None` if it finds each worker only when
    /// asked to run or stop it. Its reconciler then removes the rest.
    fn adopted_workers(&self) -> Option<Vec<WorkerId>>;

    /// Whether a worker has been launched or adopted, and has not been forgotten since.
    fn knows(&self, worker: WorkerId) -> bool;

    /// Sends a worker its stop signal, and kills it after `grace`.
    fn ensure_stopped(&self, worker: WorkerId, grace: Span, intent: StopIntent);

    /// Ends a worker without letting it save.
    fn ensure_killed(&self, worker: WorkerId) {
        self.ensure_stopped(worker, Span::ZERO, StopIntent::Disruption);
    }

    /// Sends a worker its stop signal and lets it run on, unless that has been done already.
    fn ensure_warned(&self, worker: WorkerId);

    /// Drops all of a worker's state except its log. The engine calls this once the worker's end is stored.
    fn forget(&self, worker: WorkerId);

    // Logs.

    /// Returns the size at which a worker's log stops growing.
    fn log_limit(&self) -> u64;

    fn log_length(&self, worker: WorkerId) -> BoxFuture<'_, anyhow::Result<u64>>;

    /// Returns some of a log's bytes from `offset` on. The result is empty only at the log's current end.
    fn read_log(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>>;

    /// Returns at least the marks that apply to these bytes of a log, in order.
    fn log_marks(&self, _worker: WorkerId, _bytes: Range<u64>) -> BoxFuture<'_, anyhow::Result<Vec<LogMark>>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Brings a log up to date, if the executor collects it only on demand. The server calls this before it reads a
    /// log.
    fn fetch_log<'a>(&'a self, _job: &'a Job, _worker: WorkerId) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Removes some of the logs of a job or an array, and returns whether more may be left.
    fn remove_some_logs(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>>;

    // Getting in.

    /// Starts a command beside a running worker, with its account, environment and limits. The connection carries
    /// [frames](crate::frames). The command ends with the worker.
    fn exec(&self, _worker: WorkerId, _command: Exec) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        Box::pin(async { anyhow::bail!("its executor runs no commands") })
    }

    /// Returns a path of a worker that no longer runs, as [`pack_path`](crate::archives::pack_path) would.
    fn read_files<'a>(&'a self, _worker: EndedWorker<'a>, _path: &'a str) -> BoxFuture<'a, anyhow::Result<Chunks>> {
        Box::pin(async { anyhow::bail!("its executor keeps no files") })
    }

    /// Writes to the standard input of a worker with no terminal, and returns once the worker has taken it. With
    /// `is_last`, the input then ends. Nothing else ends it, so a worker never takes a part for the whole.
    fn send_input(&self, _worker: WorkerId, _input: Vec<u8>, _is_last: bool) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async { anyhow::bail!("its executor passes on no input") })
    }

    /// Writes input to a worker's terminal.
    fn type_into(&self, _worker: WorkerId, _input: &[u8]) {}

    fn resize_terminal(&self, _worker: WorkerId, _size: TerminalSize) {}

    /// Connects to a port on a worker's loopback. The default port is the worker's `MASTER_PORT`.
    fn connect(
        &self,
        worker: WorkerId,
        port: Option<u16>,
        run_as: RunAs,
    ) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>>;

    // Measuring.

    fn sampler(self: Arc<Self>) -> Option<Box<dyn Sampler>> {
        None
    }

    /// Returns the load of one of this machine's GPUs, in percent. This blocks.
    fn gpu_load(&self, _gpu: u16) -> Option<u32> {
        None
    }
}

/// Keeps the scheduler in line with a cluster that changes by itself. The engine calls it inside each of its steps.
pub trait Reconciler: Send {
    /// Returns once the cluster has changed.
    fn changed(&self) -> BoxFuture<'static, ()>;

    /// Returns when [`reconcile`](Self::reconcile) must next be called, if the cluster does not change first.
    fn next_deadline(&self) -> Option<Time>;

    /// Discards the reconciler's view of the cell. The engine calls this when it has just loaded the cell.
    fn start_over(&mut self, cell: &Cell);

    /// Applies the cluster's changes to the scheduler, before planning. Returns the jobs that it has created for work
    /// which others put on the cluster.
    fn reconcile(
        &mut self,
        scheduler: &mut Scheduler,
        settings: &Arc<ExecutorSettings>,
        now: Time,
    ) -> Vec<(JobId, JobFile)>;

    /// Reacts to a commit, once its directives have been passed to the executor.
    fn after_commit(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time);
}
