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
    /// Workers that someone else has put on the cluster, in order. Each runs once, and their controller decides what follows.
    External(Arc<[ExternalWorker]>),
    /// Launched on an offer, under its framework's name for it. It runs there once, or not at all.
    Task(String),
}

/// The cluster's own name for such a worker.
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

/// What becomes of a job whose workers have all printed nothing for so long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silence {
    pub limit: Span,
    pub then: OnPreempt,
}

/// The user of jobs that someone else has put on the cluster, which does not record who that was.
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
    /// The application master that started it, and with which it ends.
    pub parent: Option<JobId>,
    /// It gets a token with which to start children.
    pub is_master: bool,
    /// Who places it, if the planner does not.
    pub scheduler: Option<Arc<str>>,
    pub queue: QueueId,
    pub submitted: Time,
    pub shape: Arc<Shape>,
    /// What each worker's own command gets, where the shape counts sidecars and the like as well.
    pub asked: Option<Box<Demand>>,
    pub work: Option<Box<PlacementHints>>,
    /// The first job or array that it repeats, itself or through other copies.
    pub copy_of: Option<JobId>,
    /// A fingerprint, by which history knows it.
    pub command: u32,
    /// How long history said, at its submission, that it would run at speed 1.
    pub predicted: Option<Span>,
    pub time_limit: Option<Span>,
    pub warning: Option<Warning>,
    /// How many times it may go back in line at its time limit. `None` ends it there.
    pub max_requeues: Option<u32>,
    pub max_wait: Option<Span>,
    pub silence: Option<Silence>,
    pub grace: Span,
    /// `None` goes by the priority.
    pub on_preempt: Option<OnPreempt>,
    /// `None` goes by the queue.
    pub borrow: Option<bool>,
    pub retries: u32,
    pub restart_always: bool,
    /// How many of an array's members may be in line or running at once.
    pub array_limit: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub on: JobId,
    /// `after`, as opposed to `after_any`.
    pub must_succeed: bool,
}

impl JobSpec {
    /// How long it runs at speed 1, as it says itself or as its history suggests.
    pub fn expected_work(&self) -> Option<Span> {
        self.work.as_ref().and_then(|work| work.expected).or(self.predicted).or(self.time_limit)
    }
}
