//! What passes between the core and whatever runs its workers.

mod signals;
mod variables;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::signals::*;
pub use self::variables::*;
use crate::job::{Job, Rejection, WorkerEnd};
use crate::layout::Machine;
use crate::resources::{Demand, Devices};
use crate::{JobId, Refusal, Span, Time, WorkerId};

/// To be carried out only once the changes that caused it are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Start {
        job: JobId,
        attempt: u32,
    },
    Stop {
        worker: WorkerId,
        kill_at: Time,
    },
    /// For a worker that was given up. It must not save, since a later attempt's checkpoint may be there by now.
    Kill {
        worker: WorkerId,
    },
    /// Send the stop signal ahead of the time limit, and let the worker run on.
    Warn {
        worker: WorkerId,
    },
    /// Find out, without starting anything, whether the cluster still refuses this job.
    Probe {
        job: JobId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Started(WorkerId),
    /// It has not started yet, for this cause.
    Delayed(WorkerId, String),
    Probed(JobId, Result<(), Rejection>),
    /// The worker and all its descendants are gone.
    Ended {
        worker: WorkerId,
        at: Time,
        end: WorkerEnd,
    },
}

/// A job's command. It holds no secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    pub argv: Vec<String>,
    pub workdir: Option<String>,
    pub image: Option<String>,
    pub umask: Option<u32>,
    pub limits: ProcessLimits,
    pub signalling: Signalling,
    /// Whether it gave `cpus` itself.
    pub states_cpus: bool,
    /// The paths that [`Executor::check`] found when it was submitted. It is not launched while one is missing.
    pub required_paths: Vec<String>,
    /// Set for a job that has a terminal.
    pub terminal: Option<TerminalSize>,
    pub run_as: RunAs,
}

/// The submitter's soft limits, as `ulimit` sets them. `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessLimits {
    pub open_files: Option<u64>,
    pub stack: Option<u64>,
    pub locked_memory: Option<u64>,
}

/// Whose Unix account a job gets, from an executor that has the choice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RunAs {
    #[default]
    Server,
    Account(String),
    /// This user has none.
    Unmapped(String),
}

/// Where a workspace's storage is in a container. The name is ML Space's.
pub const STORAGE_IN_CONTAINER: &str = "/home/jovyan";
pub const STORAGE_VARIABLE: &str = "ALLOT_STORAGE";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A job's environment. Its values are secrets, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment {
    /// The job's own `env`.
    pub stated: BTreeMap<String, String>,
    /// The submitter's, if the client sent it.
    pub inherited: Option<BTreeMap<String, String>>,
}

/// One attempt, as an executor needs it.
pub struct Launch<'a> {
    pub job: &'a Job,
    pub attempt: u32,
    pub program: &'a Program,
    pub environment: &'a Environment,
    pub grace: Span,
    /// Those that have not ended.
    pub workers: Vec<LaunchWorker<'a>>,
}

pub struct LaunchWorker<'a> {
    pub number: u32,
    pub machine: &'a Machine,
    pub demand: &'a Demand,
    pub gpus: &'a Devices,
    /// It has been reported as started, so it must never be launched again.
    pub has_started: bool,
}

impl Launch<'_> {
    pub fn id(&self, worker: &LaunchWorker) -> WorkerId {
        WorkerId { job: self.job.id, attempt: self.attempt, worker: worker.number }
    }
}

/// Executors converge: repeating a call is harmless. They answer with [`Report`]s, and no call waits for a worker.
pub trait Executor: Send + Sync {
    /// Refuses a program that could not be launched. With `later`, files that are missing now may yet appear.
    /// Returns the paths that the program needs and that are there now.
    fn check(
        &self,
        workspace: &str,
        program: &Program,
        environment: &Environment,
        later: bool,
    ) -> Result<Vec<String>, Refusal>;

    fn ensure_running(&self, launch: Launch);

    /// Answers with [`Report::Probed`]. The launch is that of the attempt that was refused.
    fn probe(&self, launch: Launch);

    /// Whether a worker has been launched, and its end is not yet stored.
    fn knows(&self, worker: WorkerId) -> bool;

    /// Asks a worker to stop, and kills it after `grace`.
    fn ensure_stopped(&self, worker: WorkerId, grace: Span);

    /// Ends a worker without letting it save.
    fn ensure_killed(&self, worker: WorkerId) {
        self.ensure_stopped(worker, Span::ZERO);
    }

    /// Sends a worker its stop signal without stopping it, unless that has been done already.
    fn ensure_warned(&self, worker: WorkerId);

    /// Drops what is kept of a worker, once its end is stored.
    fn forget(&self, worker: WorkerId);
}
