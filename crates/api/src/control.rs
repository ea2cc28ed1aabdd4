//! The requests that act on a job once it has been submitted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::job::{JobFile, WindowSize};
use crate::value::{Cpus, Duration, Gpus, Memory, PriorityName, Words, Workers};

/// A command to run beside a worker.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExecRequest {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// The worker, counted from 0.
    pub worker: Option<u32>,
    /// Give the command a terminal of this size.
    pub terminal_size: Option<WindowSize>,
}

/// Changes to a job. Omitted fields keep their values.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobPatch {
    pub hold: Option<bool>,
    pub priority: Option<PriorityName>,
    /// Declares that the job's workers on silent nodes are no longer running, so that the job may start again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub give_up: bool,
    /// Moves a waiting job ahead of its user's other jobs of the same queue and priority.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub top: bool,
    /// A job's time limit can be changed while it runs.
    pub time_limit: Option<Duration>,
    /// This and the fields after it can be changed until the job first starts.
    pub workers: Option<Workers>,
    pub gpus: Option<Gpus>,
    pub gpu_model: Option<Words>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    pub instance_type: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    /// An empty list removes the job's dependencies of this kind.
    pub after: Option<Words>,
    pub after_any: Option<Words>,
    pub after_failure: Option<Words>,
}

impl JobPatch {
    /// Whether one request can do this to some of an array's members.
    pub fn takes_ranges(&self) -> bool {
        self.changes().is_none() && !self.give_up && !self.top
    }

    /// Returns the job keys that it changes. A priority is among them only beside another.
    pub fn changes(&self) -> Option<JobFile> {
        let JobPatch {
            hold: _,
            give_up: _,
            top: _,
            priority,
            time_limit,
            workers,
            gpus,
            gpu_model,
            cpus,
            memory,
            instance_type,
            allocation,
            queue,
            after,
            after_any,
            after_failure,
        } = self.clone();
        let file = JobFile {
            time_limit,
            workers,
            gpus,
            gpu_model,
            cpus,
            memory,
            instance_type,
            allocation,
            queue,
            after,
            after_any,
            after_failure,
            ..JobFile::default()
        };
        (file != JobFile::default()).then_some(JobFile { priority, ..file })
    }
}

/// The options for submitting a copy of a job.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resubmission {
    /// The submitter's current environment. It is needed if the original job inherited one and has ended.
    pub inherited_env: Option<BTreeMap<String, String>>,
    /// Repeat all of an array's members, not only those that ended without succeeding.
    pub all: bool,
    /// The keys in which the copy differs from the original.
    pub changes: Option<JobFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cancelled {
    pub ids: Vec<String>,
}
