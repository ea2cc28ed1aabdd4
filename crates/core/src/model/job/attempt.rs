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
    Requeued,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        ["succeeded", "failed", "cancelled", "preempted", "timed_out", "lost", "requeued"][self as usize]
    }
}

/// Where one worker goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerPlacement {
    pub node: NodeId,
    pub group: u16,
    pub gpus: Devices,
}

/// The placement of each of a job's workers, in worker order.
pub type Placement = Vec<WorkerPlacement>;

/// How a worker ended, as the executor reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkerEnd {
    Exited {
        code: i32,
        /// Whether our stop signal reached the worker before it exited, either to stop it or as a warning.
        signalled: bool,
        /// What the executor knows of the cause, such as a memory limit.
        note: Option<String>,
    },
    /// The worker was told to stop before it was launched.
    NeverLaunched,
    Lost(String),
    /// The launch failed through a fault of ours or of the cluster, which may be temporary.
    LaunchFault(String),
    /// The launch failed through a fault of its node, such as a broken driver.
    NodeFault(String),
    /// The cluster would not accept the worker. The job stays out of line, and so evicts nobody, until a probe passes.
    Refused(Rejection),
    /// The worker's owner removed it.
    Withdrawn(String),
    /// The launch failed through the job's own fault, such as a missing program.
    Unlaunchable {
        code: i32,
        cause: String,
    },
}

/// The cluster's reason for not accepting a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub cause: String,
    /// Whether the rejection is likely to be temporary, as a full quota is. Such a rejection never fails the job.
    pub is_temporary: bool,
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
    /// What delays the worker's start, in the executor's words.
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
    /// The attempt is evicted for the named job, or with `None` for a forced change of capacity.
    Evict(Option<JobId>),
    TimeLimit,
    Silent(Silence),
    /// This worker failed or was lost, which stops the others.
    Worker(u32),
    /// This user has asked for the job to start again.
    Requeue(String),
    /// Its GPUs have done nothing for this long.
    Idle(Span),
    /// The hardware under it has failed, as this says.
    Fault(String),
}

impl StopCause {
    pub fn name(&self) -> &'static str {
        match self {
            StopCause::Cancel(_) => "cancel",
            StopCause::Evict(_) => "evict",
            StopCause::TimeLimit => "time_limit",
            StopCause::Silent(_) => "silence",
            StopCause::Worker(_) => "worker",
            StopCause::Requeue(_) => "requeue",
            StopCause::Idle(_) => "idle",
            StopCause::Fault(_) => "fault",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub cause: StopCause,
    pub kill_at: Time,
}

/// What an attempt has really used. Each figure is the highest among its workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Measured {
    pub watched: Span,
    /// The mean CPU use, in thousandths of a CPU.
    pub cpu_mean: u64,
    pub cpu_peak: u64,
    pub memory_peak: u64,
    /// The mean GPU load in percent. It is known only for whole GPUs that report their load.
    pub gpu_load: Option<u32>,
    /// How many of those GPUs were ever busy.
    pub gpus_at_work: Option<u32>,
    /// How long a GPU has done nothing. Unlike the other figures, this is the mean over all the attempt's GPUs.
    pub gpu_idle: Span,
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttemptResult {
    pub at: Time,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub cause: Option<String>,
}

/// One run of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// Attempts are numbered from 1.
    pub number: u32,
    /// A sequence number that orders starts and reservations within one millisecond.
    pub stamp: u64,
    pub started: Time,
    pub workers: Vec<Worker>,
    /// The shared queue, if the job has borrowed this room through it.
    pub borrowed: Option<QueueId>,
    pub decision: Option<Box<PlacementDecision>>,
    pub measured: Option<Box<Measured>>,
    /// Whether the directive to warn the workers of the time limit has been issued.
    pub warned: bool,
    /// What its user should know of it, such as an error that a GPU reported.
    pub notes: Vec<String>,
    pub stop: Option<Stop>,
    pub result: Option<AttemptResult>,
}

/// An attempt keeps only so many notes.
pub const NOTES_KEPT: usize = 16;

impl Attempt {
    /// Returns the worker whose end spoiled the attempt, if any did.
    pub fn culprit(&self) -> Option<&Worker> {
        let has_failed = |worker: &&Worker| match worker.end() {
            Some(WorkerEnd::Exited { code, signalled, .. }) => *code != 0 && !signalled,
            Some(WorkerEnd::LaunchFault(_) | WorkerEnd::NodeFault(_) | WorkerEnd::Unlaunchable { .. }) => true,
            _ => false,
        };
        match self.stop.as_ref().map(|stop| &stop.cause) {
            Some(&StopCause::Worker(number)) => self.workers.get(number as usize).filter(has_failed),
            Some(_) => None,
            None => self.workers.iter().find(has_failed),
        }
    }
}
