//! What passes between the core and whatever runs its workers.

use crate::job::{Rejection, WorkerEnd};
use crate::{JobId, Time, WorkerId};

/// To be carried out only once the changes that caused it are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directive {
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
