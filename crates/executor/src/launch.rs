//! What an executor is given in order to run a job.

use allot_api::job::{Environment, JobDetails, SignalTo, Ulimits, WindowSize};
use allot_core::job::Job;
use allot_core::machine::Machine;
use allot_core::resources::{Demand, Devices};
use allot_core::{JobId, Span, WorkerId};
use serde::{Deserialize, Serialize};

use crate::{Signalling, agent};

/// A job's command. It holds no secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    pub argv: Vec<String>,
    pub workdir: Option<String>,
    pub image: Option<String>,
    pub umask: Option<u32>,
    pub limits: ProcessLimits,
    pub signalling: Signalling,
    /// Whether the job set `cpus` explicitly.
    pub sets_cpus: bool,
    /// The paths that [`Executor::check`](crate::Executor::check) found at submission. The job is not launched while
    /// one is missing.
    pub required_paths: Vec<String>,
    /// The size of the job's terminal, if it has one.
    pub terminal: Option<TerminalSize>,
    pub run_as: RunAs,
    /// The id of the snapshot that it runs.
    pub snapshot: Option<String>,
    /// The file that its log is also written to.
    pub output: Option<String>,
    /// Whether worker 0 has a standard input that a client writes.
    pub reads_input: bool,
    pub separate_stderr: bool,
    /// Whether the command is allot's own [agent](crate::agent) for a batch script.
    pub is_agent: bool,
}

impl Program {
    /// Returns the program of a job that has no id yet. Its folder is the one that it was submitted from.
    pub fn new(details: &JobDetails, run_as: RunAs) -> Program {
        // The agent stops the script and its steps as the job's own keys say.
        let (prefix, signalling) = match details.batch {
            Some(_) => (agent::command(&["agent", "--"]), Signalling { to: SignalTo::Main, ..Signalling::default() }),
            None => (Vec::new(), Signalling::of(details)),
        };
        Program {
            argv: [&prefix[..], &details.argv].concat(),
            workdir: details.workdir.clone(),
            image: details.image.clone(),
            umask: details.umask.map(|mask| u32::from(mask & 0o777)),
            limits: details.ulimits.unwrap_or_default().into(),
            signalling,
            sets_cpus: details.sets_cpus,
            required_paths: details.required_paths.clone(),
            terminal: details.terminal.map(TerminalSize::from),
            run_as,
            snapshot: details.snapshot.clone(),
            output: details.output_file(JobId(0)),
            reads_input: details.reads_input,
            separate_stderr: details.separate_stderr,
            is_agent: details.batch.is_some(),
        }
    }

    pub fn of_job(id: JobId, details: &JobDetails, run_as: RunAs) -> Program {
        Program { workdir: details.folder(id), output: details.output_file(id), ..Program::new(details, run_as) }
    }
}

/// The submitter's soft limits, as `ulimit` sets them. `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessLimits {
    pub open_files: Option<u64>,
    pub stack: Option<u64>,
    pub locked_memory: Option<u64>,
}

impl From<Ulimits> for ProcessLimits {
    fn from(Ulimits { nofile, stack, memlock }: Ulimits) -> ProcessLimits {
        let unsigned = |limit: Option<i64>| limit.map(|limit| limit.try_into().unwrap_or(u64::MAX));
        ProcessLimits { open_files: unsigned(nofile), stack: unsigned(stack), locked_memory: unsigned(memlock) }
    }
}

/// The Unix account that a job runs as, on an executor that can choose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RunAs {
    #[default]
    Server,
    Account(String),
    /// The named user has no account.
    Unmapped(String),
}

/// The mount point of a workspace's storage in a container. The path is the one that ML Space uses.
pub const STORAGE_IN_CONTAINER: &str = "/home/jovyan";
pub const STORAGE_VARIABLE: &str = "ALLOT_STORAGE";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

impl From<WindowSize> for TerminalSize {
    fn from(WindowSize { rows, columns }: WindowSize) -> TerminalSize {
        TerminalSize { rows, columns }
    }
}

/// A command to run beside a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exec {
    pub argv: Vec<String>,
    pub terminal: Option<TerminalSize>,
}

impl From<Vec<String>> for Exec {
    fn from(argv: Vec<String>) -> Exec {
        Exec { argv, terminal: None }
    }
}

/// One attempt, as an executor needs it.
pub struct Launch<'a> {
    pub job: &'a Job,
    pub attempt: u32,
    pub program: &'a Program,
    pub environment: &'a Environment,
    pub grace: Span,
    /// The workers that have not ended.
    pub workers: Vec<LaunchWorker<'a>>,
}

/// One worker of a [`Launch`], with its node and resources.
pub struct LaunchWorker<'a> {
    pub number: u32,
    pub machine: &'a Machine,
    pub demand: &'a Demand,
    pub gpus: &'a Devices,
    /// Whether the worker has been reported as started. If so, it must never be launched again.
    pub has_started: bool,
}

impl Launch<'_> {
    pub fn id(&self, worker: &LaunchWorker) -> WorkerId {
        WorkerId { job: self.job.id, attempt: self.attempt, worker: worker.number }
    }
}
