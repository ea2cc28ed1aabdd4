//! One run of a job: where its workers are, why it was stopped, and how it ended.

use super::{PlacementDecision, Silence};
use crate::resources::Devices;
use crate::{JobId, NodeId, QueueId, Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    Failed,
    Cancelled,
    Preempted,
    TimedOut,
    Lost,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        ["succeeded", "failed", "cancelled", "preempted", "timed_out", "lost"][self as usize]
    }
}

/// Where one worker goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerPlacement {
    pub node: NodeId,
    pub group: u16,
    pub gpus: Devices,
}

/// A spot for each of a job's workers, in worker order.
pub type Placement = Vec<WorkerPlacement>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkerEnd {
    Exited {
        code: i32,
        /// Whether our stop signal reached it first, as an order to stop or as a warning.
        signalled: bool,
        /// What the executor knows of the cause, such as a memory limit.
        note: Option<String>,
    },
    /// Told to stop before it was launched.
    NeverLaunched,
    Lost(String),
    /// A fault of ours or of the cluster, which may pass.
    LaunchFault(String),
    /// The cluster would not take it. The job stays out of line, where it evicts nobody, until a probe passes.
    Refused(Rejection),
    /// Its owner took it away.
    Withdrawn(String),
    /// The job's own fault, such as a missing program.
    Unlaunchable {
        code: i32,
        cause: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub cause: String,
    /// It is likely to be lifted, as a full quota is, so it never fails the job.
    pub passing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Running,
    Ended(WorkerEnd),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worker {
    pub placement: WorkerPlacement,
    pub phase: Phase,
    /// What holds up its start, in the executor's words.
    pub delay: Option<Box<str>>,
}

impl Worker {
    pub fn end(&self) -> Option<&WorkerEnd> {
        match &self.phase {
            Phase::Ended(end) => Some(end),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopCause {
    Cancel(String),
    /// For the named job, or for a forced change of capacity.
    Evict(Option<JobId>),
    TimeLimit,
    Silent(Silence),
    /// This worker failed or was lost, which stops the others.
    Worker(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub cause: StopCause,
    pub kill_at: Time,
}

/// What an attempt has really used. Each figure is that of the worker for which it is highest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Measured {
    pub watched: Span,
    /// In thousandths.
    pub cpu_mean: u64,
    pub cpu_peak: u64,
    pub memory_peak: u64,
    /// Where it has whole GPUs that say: their mean load in percent, and how many were ever at work.
    pub gpu_load: Option<u32>,
    pub gpus_at_work: Option<u32>,
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttemptResult {
    pub at: Time,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub cause: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// From 1.
    pub number: u32,
    /// Orders starts and reservations that fall in one millisecond.
    pub stamp: u64,
    pub started: Time,
    pub workers: Vec<Worker>,
    /// The shared queue, where the job holds this room as its guest.
    pub borrowed: Option<QueueId>,
    pub decision: Option<Box<PlacementDecision>>,
    pub measured: Option<Box<Measured>>,
    /// Whether its workers have been ordered to be warned of its time limit.
    pub warned: bool,
    pub stop: Option<Stop>,
    pub result: Option<AttemptResult>,
}
