//! The [`Executor`] trait, with the types that only it uses.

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

use crate::{ExecutorSettings, Launch, Program, RunAs, Sampler, TerminalSize};

/// An executor is given this when it is opened, and says through it what becomes of its workers.
pub type Reports = tokio::sync::mpsc::UnboundedSender<Report>;

/// What the server may ask of an executor. These do not change while it is open.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// The value of `--executor` that chooses it.
    pub name: &'static str,
    /// Jobs are processes on the server's machine. They have Unix accounts, and can get their submitter's environment and
    /// folder.
    pub runs_on_host: bool,
    /// A cluster file may declare pretend nodes in place of the real ones.
    pub allows_pretend_nodes: bool,
    /// Each worker has a network namespace of its own, in which every port is free.
    pub has_private_ports: bool,
    /// [`Executor::foreign_use`] and [`Executor::gpu_load`] have something to say.
    pub sees_gpus: bool,
    /// A log that is followed is worth reading again no sooner than this.
    pub log_poll_interval: Duration,
}

/// How an executor is set up just now, as `allot server status` shows it.
#[derive(Default)]
pub struct ExecutorStatus {
    pub runs_images: bool,
    pub container_runtime: Option<String>,
    pub enforces_memory: bool,
    /// The Unix account that all users' jobs run as, where they cannot each have their own.
    pub shared_account: Option<String>,
}

/// A job that has been submitted, and not yet accepted.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub workspace: &'a str,
    pub program: &'a Program,
    pub environment: &'a Environment,
    /// This is given for a job with several workers.
    pub gang: Option<&'a Shape>,
    /// It will not start at once, so files that are missing now may yet appear.
    pub starts_later: bool,
}

pub enum CheckError {
    Refused(Refusal),
    /// The executor cannot tell just now, for this cause.
    Unavailable(String),
}

impl From<Refusal> for CheckError {
    fn from(refusal: Refusal) -> CheckError {
        CheckError::Refused(refusal)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum StopIntent {
    /// The worker is in the way, or its gang has broken. Whoever made it may want to make it again.
    Disruption,
    /// Its job was cancelled, or has reached its time limit.
    Final,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Whatever runs workers. An executor converges: repeating a call is harmless, and no call waits for a worker.
///
/// The engine calls most of the methods that return no future from its own loop, so those must be quick, unless they say
/// that they block. A method with a default is one that an executor can do without.
pub trait Executor: Send + Sync {
    // Settings and health.

    fn capabilities(&self) -> Capabilities;

    /// This may block.
    fn status(&self) -> ExecutorStatus;

    /// The engine calls this after each commit, before it has anything started or stopped.
    fn configure(&self, settings: &Arc<ExecutorSettings>, layout: &Layout);

    /// Says why the nodes cannot be seen just now. Meanwhile nothing is placed, and no node is given up.
    fn unavailable(&self) -> Option<String> {
        None
    }

    /// Runs the executor's part of `allot doctor`.
    fn diagnose(self: Arc<Self>) -> BoxFuture<'static, Vec<Check>>;

    // Inventory.

    /// Returns the real nodes, as they would be under these settings.
    fn machines(&self, settings: &Arc<ExecutorSettings>, cell: &Cell) -> Result<Vec<Machine>, Refusal>;

    /// Finds the processes and the faults that keep this machine's GPUs from being handed out. This blocks.
    fn foreign_use(&self) -> Vec<ForeignUse> {
        Vec::new()
    }

    /// An executor has one if nodes and work can come and go without the server's doing.
    fn reconciler(self: Arc<Self>) -> Option<Box<dyn Reconciler>> {
        None
    }

    // Admission.

    /// Refuses a job that could not be launched. Otherwise it returns the paths that the job needs and that are there now.
    fn check<'a>(&'a self, job: Candidate<'a>) -> BoxFuture<'a, Result<Vec<String>, CheckError>>;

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

    /// Says what the submitter of a job that has just been accepted should know.
    fn warning_for(&self, _job: &JobStatus) -> Option<String> {
        None
    }

    /// Returns the folder on the server's machine that a workspace's jobs share.
    fn storage(&self, _workspace: &str, _run_as: &RunAs) -> Option<String> {
        None
    }

    // Launching, adopting and stopping. The outcome of each comes as a report.

    /// Launches those of an attempt's workers that it does not know, unless it finds them running already.
    fn ensure_running(&self, launch: Launch);

    /// Finds out, without starting anything, whether a launch that was refused would pass by now.
    fn probe(&self, launch: Launch);

    /// Lists all the workers that earlier servers left. It is `None` from an executor that finds each one only when it
    /// is asked to run or stop it, and whose reconciler removes the rest.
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

    /// Drops all that is kept of a worker but its log. The engine calls this once the worker's end is stored.
    fn forget(&self, worker: WorkerId);

    // Logs.

    /// The size past which a worker's log stops growing.
    fn log_limit(&self) -> u64;

    fn log_length(&self, worker: WorkerId) -> BoxFuture<'_, anyhow::Result<u64>>;

    /// Returns some of a log's bytes from `offset` on, and none only at its present end.
    fn read_log(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>>;

    /// The server calls this before a log is read, for an executor that collects some logs only on demand.
    fn fetch_log<'a>(&'a self, _job: &'a Job, _worker: WorkerId) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Removes some of the logs of a job or an array, and returns whether more may be left.
    fn remove_some_logs(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>>;

    // Terminals and ports.

    /// An executor that has no terminals refuses such jobs in [`check`](Self::check).
    fn type_into(&self, _worker: WorkerId, _input: &[u8]) {}

    fn resize_terminal(&self, _worker: WorkerId, _size: TerminalSize) {}

    /// Connects to a port on a worker's loopback. With no port given, it is the worker's `MASTER_PORT`.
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

    /// When [`reconcile`](Self::reconcile) must next be called, if the cluster does not change before.
    fn next_deadline(&self) -> Option<Time>;

    /// Forgets what it knew of the cell, which has just been loaded.
    fn start_over(&mut self, cell: &Cell);

    /// This comes before planning. It returns the jobs that it has made of work which others put on the cluster.
    fn reconcile(
        &mut self,
        scheduler: &mut Scheduler,
        settings: &Arc<ExecutorSettings>,
        now: Time,
    ) -> Vec<(JobId, JobFile)>;

    /// This comes after a commit, once its directives have been given.
    fn after_commit(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time);
}
