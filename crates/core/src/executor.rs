//! What passes between the core and whatever runs its workers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::WorkerEnd;
use crate::resources::{Demand, Devices};
use crate::{JobId, Refusal, Span, Time, WorkerId};

/// To be carried out only once the changes that caused it are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Start { job: JobId, attempt: u32 },
    Stop { worker: WorkerId, kill_at: Time },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Started(WorkerId),
    /// The worker and all its descendants are gone.
    Ended {
        worker: WorkerId,
        at: Time,
        end: WorkerEnd,
    },
}

/// A job's command. It holds no secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub workdir: Option<String>,
    pub image: Option<String>,
    pub umask: Option<u32>,
    /// Set for a job that has a terminal.
    pub terminal: Option<TerminalSize>,
}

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
    pub job: JobId,
    pub attempt: u32,
    pub program: &'a Program,
    pub environment: &'a Environment,
    pub grace: Span,
    pub gang_size: u32,
    /// Those that have not ended.
    pub workers: Vec<LaunchWorker<'a>>,
}

pub struct LaunchWorker<'a> {
    pub number: u32,
    pub demand: &'a Demand,
    pub gpus: &'a Devices,
    /// It has been reported as started, so it must never be launched again.
    pub has_started: bool,
}

/// Executors converge: repeating a call is harmless. They answer with [`Report`]s, and no call waits for a worker.
pub trait Executor: Send + Sync {
    /// Refuses a program that could not be launched. With `later`, files that are missing now may yet appear.
    fn check(&self, program: &Program, environment: &Environment, later: bool) -> Result<(), Refusal>;

    fn ensure_running(&self, launch: Launch);

    /// Asks a worker to stop, and kills it after `grace`.
    fn ensure_stopped(&self, worker: WorkerId, grace: Span);

    /// Drops what is kept of a worker, once its end is stored.
    fn forget(&self, worker: WorkerId);
}
