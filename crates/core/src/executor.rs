//! What passes between the core and whatever runs its workers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    /// Set for a job that has a terminal.
    pub terminal: Option<TerminalSize>,
    pub run_as: RunAs,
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

    /// Who a worker is. No job can override these.
    pub fn identity(&self, worker: &LaunchWorker) -> Vec<(&'static str, String)> {
        let mut variables = vec![
            ("ALLOT_JOB_ID", self.job.id.to_string()),
            ("ALLOT_ATTEMPT", self.attempt.to_string()),
            ("ALLOT_WORKER", worker.number.to_string()),
            ("ALLOT_WORKERS", self.job.spec.shape.workers().to_string()),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
        ];
        variables.extend(self.job.id.array_index().map(|index| ("ALLOT_ARRAY_INDEX", index.to_string())));
        variables
    }

    /// What a bare `torchrun` needs beside [`MASTER_ADDRESSES`]. A job's own `env` may override these.
    pub fn torch_variables(&self, worker: &LaunchWorker, master_port: u16) -> [(&'static str, String); 8] {
        let (rank, size) = (worker.number.to_string(), self.job.spec.shape.workers().to_string());
        [
            ("MASTER_PORT", master_port.to_string()),
            ("RANK", rank.clone()),
            ("WORLD_SIZE", size.clone()),
            ("PET_MASTER_PORT", master_port.to_string()),
            ("PET_NODE_RANK", rank),
            ("PET_NNODES", size),
            ("PET_NPROC_PER_NODE", worker.demand.device_count().max(1).to_string()),
            ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", self.grace.0.div_ceil(1000).to_string()),
        ]
    }
}

/// The variables that hold worker 0's address.
pub const MASTER_ADDRESSES: [&str; 2] = ["MASTER_ADDR", "PET_MASTER_ADDR"];
/// Below the kernel's ephemeral range, so that no outgoing connection takes the port before the job binds it.
pub const MASTER_PORTS: std::ops::Range<u16> = 20_000..29_400;

/// Executors converge: repeating a call is harmless. They answer with [`Report`]s, and no call waits for a worker.
pub trait Executor: Send + Sync {
    /// Refuses a program that could not be launched. With `later`, files that are missing now may yet appear.
    fn check(&self, program: &Program, environment: &Environment, later: bool) -> Result<(), Refusal>;

    fn ensure_running(&self, launch: Launch);

    /// Answers with [`Report::Probed`]. The launch is that of the attempt that was refused.
    fn probe(&self, launch: Launch);

    /// Whether a worker has been launched, and its end is not yet stored.
    fn knows(&self, worker: WorkerId) -> bool;

    /// Asks a worker to stop, and kills it after `grace`.
    fn ensure_stopped(&self, worker: WorkerId, grace: Span);

    /// Drops what is kept of a worker, once its end is stored.
    fn forget(&self, worker: WorkerId);
}
