//! What passes between the core and whatever runs its workers.

use crate::cell::Fault;
use crate::job::{Rejection, WorkerEnd};
use crate::{JobId, Time, WorkerId};

/// An instruction from the core to the executor. It must be carried out only after the changes that caused it are
/// stored.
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
    /// Kill a worker that was given up as lost. It must not save, since a later attempt may have written a checkpoint
    /// by now.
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

/// What the executor tells the core about a worker, a probe or a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Started(WorkerId),
    /// Why a worker is slow to start, or to end once it has started.
    Delayed(WorkerId, String),
    Probed(JobId, Result<(), Rejection>),
    /// Something that the worker's user should know.
    Noted(WorkerId, String),
    /// The hardware has harmed this worker, as the text says.
    Harmed(WorkerId, String),
    /// The named node has had a fault, of which no trace may stay.
    Fault(String, Fault),
    /// These are all the lasting faults that the named node has now.
    Faults(String, Vec<Fault>),
    /// The worker and all its descendants are gone.
    Ended {
        worker: WorkerId,
        at: Time,
        end: WorkerEnd,
    },
}
