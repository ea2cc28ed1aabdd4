//! What is fixed about a job when it is submitted.

use std::sync::Arc;

use super::PlacementHints;
use crate::resources::{Demand, Shape};
use crate::{JobId, QueueId, Span, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    #[default]
    Job,
    Notebook,
}

/// Who made a job, and so who runs it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Submitted,
    /// The job consists of these external workers, which someone else has put on the cluster, in worker order. Each
    /// runs once, and their controller decides what follows.
    External(Arc<[ExternalWorker]>),
    /// The job was launched on an offer, and this is its framework's name for it. It runs there once, or not at all.
    Task(String),
}

/// The cluster's own name for an external worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalWorker {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Origin {
    pub fn external_workers(&self) -> &[ExternalWorker] {
        if let Origin::External(workers) = self { workers } else { &[] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OnPreempt {
    Requeue,
    End,
}

/// What happens to a job whose workers have all printed nothing for `limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silence {
    pub limit: Span,
    pub then: OnPreempt,
}

/// The user of jobs made of external workers. The cluster does not record who created them.
pub const EXTERNAL_USER: &str = "kubernetes";

/// A signal that comes ahead of the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Warning {
    pub before: Span,
    /// Whether programs take its signal as an order to exit, so that exit code 0 does not show that the work is done.
    pub means_exit: bool,
}

/// What a submission fixed. An array's members share one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSpec {
    pub name: String,
    pub user: String,
    pub workspace: String,
    pub kind: Kind,
    pub origin: Origin,
    /// The application master that started this job. The job ends when its master does.
    pub parent: Option<JobId>,
    /// Whether the job gets a token with which to start child jobs.
    pub is_master: bool,
    /// The scheduler that places the job, if the built-in planner does not.
    pub scheduler: Option<Arc<str>>,
    pub queue: QueueId,
    pub submitted: Time,
    pub shape: Arc<Shape>,
    /// What each worker's own command gets, if the shape also counts overhead such as sidecars.
    pub asked: Option<Box<Demand>>,
    pub work: Option<Box<PlacementHints>>,
    /// The original job or array that this one repeats, directly or through other copies.
    pub copy_of: Option<JobId>,
    /// A fingerprint of the command, used to find similar jobs in the run history.
    pub command: u32,
    /// A fingerprint of the user and of the name of the script. Jobs that share it should fare alike.
    pub program: u32,
    /// The run time at speed 1 that history predicted when the job was submitted.
    pub predicted: Option<Span>,
    /// Whether the job was then all but sure to end within [`BRIEF`](crate::runs::BRIEF).
    pub is_brief: bool,
    pub time_limit: Option<Span>,
    pub warning: Option<Warning>,
    /// How many times the job may be requeued at its time limit. With `None` it ends there.
    pub max_requeues: Option<u32>,
    pub max_wait: Option<Span>,
    pub silence: Option<Silence>,
    pub max_idle: Option<Span>,
    pub grace: Span,
    /// What happens when the job is preempted. `None` uses the default for its priority.
    pub on_preempt: Option<OnPreempt>,
    /// Whether the job may borrow. `None` uses the queue's setting.
    pub borrow: Option<bool>,
    pub retries: u32,
    pub restart_always: bool,
    /// How many of an array's members may be in line or running at once.
    pub array_limit: Option<u32>,
    /// The dependencies that all of an array's members share, until the last of them has been met.
    pub array_waits_for: Vec<Dependency>,
    /// Why all of a large array is being cancelled. The members that have never started end over several turns.
    pub cancel_cause: Option<Box<str>>,
}

/// How a job must end for one that waits for it to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Ends,
    Succeeds,
    /// It ends in any way but success. For an array, one member that does is enough.
    Fails,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub on: JobId,
    pub condition: Condition,
}

impl JobSpec {
    /// Returns the run time at speed 1: the job's own estimate, or else the prediction, or else its time limit.
    pub fn expected_work(&self) -> Option<Span> {
        self.work.as_ref().and_then(|work| work.expected).or(self.predicted).or(self.time_limit)
    }
}
