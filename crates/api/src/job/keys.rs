//! The keys of a job. They are listed once, for the job file and for a simulation's entry.

use std::collections::BTreeMap;

use allot_core::{Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Input, Ulimits, WindowSize};
use crate::value::*;

/// The keys that only a simulated job has.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct SimulationKeys {
    pub at: Option<Duration>,
    pub duration: Option<Duration>,
    pub stops_in: Option<Duration>,
    pub checkpoint_every: Option<Duration>,
    pub exit_code: Option<ExitCode>,
    pub kind: Option<KindName>,
    pub user: Option<String>,
}

// Serde's `flatten` would share the keys too, but errors would then lose their lines, and misspelt keys would pass.
macro_rules! job_keys {
    ($($(#[$attribute:meta])* $key:ident: $type:ty,)*) => {
        /// A job as its user submits it. Sizes are for each worker.
        // It has no `Debug`, since the environment is secret.
        #[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
        #[serde(default, deny_unknown_fields, try_from = "SimulatedJob")]
        pub struct JobFile {
            $($(#[$attribute])* pub $key: $type,)*
        }

        /// A job in a scenario or a trace. It has the keys of a job file, and the [`SimulationKeys`].
        #[derive(Clone, Default, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct SimulatedJob {
            $($(#[$attribute])* pub $key: $type,)*
            pub at: Option<Duration>,
            pub duration: Option<Duration>,
            pub stops_in: Option<Duration>,
            pub checkpoint_every: Option<Duration>,
            pub exit_code: Option<ExitCode>,
            pub kind: Option<KindName>,
            pub user: Option<String>,
        }

        impl SimulatedJob {
            pub fn split(self) -> (JobFile, SimulationKeys) {
                let SimulatedJob { $($key,)* at, duration, stops_in, checkpoint_every, exit_code, kind, user } = self;
                (JobFile { $($key,)* }, SimulationKeys { at, duration, stops_in, checkpoint_every, exit_code, kind, user })
            }
        }
    };
}

job_keys! {
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    /// A list is the program and its arguments. A single string runs in a shell.
    command: Option<Words>,
    workspace: Option<String>,
    allocation: Option<String>,
    queue: Option<String>,
    priority: Option<PriorityName>,
    workers: Option<Workers>,
    gpus: Option<Gpus>,
    gpu_model: Option<Words>,
    cpus: Option<Cpus>,
    memory: Option<Memory>,
    /// Amounts of the named resources that nodes declare.
    resources: BTreeMap<String, Amount>,
    instance_type: Option<String>,
    node_selector: BTreeMap<String, String>,
    /// The only nodes that it may use, by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Words>,
    /// The outside scheduler that is to place it.
    #[serde(skip_serializing_if = "Option::is_none")]
    scheduler: Option<String>,
    /// Give it a token with which to start children, as an application master.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    master: bool,
    time_limit: Option<Duration>,
    /// Also send `stop_signal` this long before the time limit, without stopping it.
    #[serde(skip_serializing_if = "Option::is_none")]
    warn_before: Option<Duration>,
    /// The default is `end`. A requeue spends no retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    on_time_limit: Option<OnPreemptName>,
    /// How many times it may be requeued at its time limit. The default is 20.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_requeues: Option<Requeues>,
    max_wait: Option<Duration>,
    /// Stop it once all its workers have printed nothing for so long.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_silence: Option<Duration>,
    /// What follows that. The default is `end`.
    #[serde(skip_serializing_if = "Option::is_none")]
    on_silence: Option<OnPreemptName>,
    /// The signal that asks it to stop. The default is `TERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_signal: Option<SignalName>,
    /// Which of its processes get that. The default is `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    signal_to: Option<SignalToName>,
    grace: Option<Duration>,
    on_preempt: Option<OnPreemptName>,
    /// Whether it may run on other queues' idle capacity when it cannot start in its own. The default is its queue's.
    borrow: Option<bool>,
    retries: Option<Retries>,
    restart: Option<Restart>,
    after: Option<Words>,
    after_any: Option<Words>,
    array: Option<Array>,
    /// Submit it on hold.
    hold: bool,
    env: BTreeMap<String, String>,
    /// The submitter's environment. It is erased when the job ends.
    inherited_env: Option<BTreeMap<String, String>>,
    /// The submitter's file mode mask, as a number.
    inherited_umask: Option<u16>,
    /// The submitter's resource limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    inherited_ulimits: Option<Ulimits>,
    /// The submitter's folder, where a job with no `workdir` runs if it runs on the same machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    inherited_workdir: Option<String>,
    image: Option<String>,
    workdir: Option<String>,
    /// Give the job a terminal.
    pty: bool,
    /// Its first size. The usual one is 24 by 80.
    terminal_size: Option<WindowSize>,
    /// Its workers fetch an equal part of each.
    inputs: Vec<Input>,
    /// How long it computes at speed 1. It only guides placement.
    #[serde(skip_serializing_if = "Option::is_none")]
    expected_duration: Option<Duration>,
    /// What a node that has not run its image must pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    image_size: Option<Bytes>,
    /// What a gang's workers combine after each `sync_every` of work.
    #[serde(skip_serializing_if = "Option::is_none")]
    sync_size: Option<Bytes>,
    /// The default is 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    sync_every: Option<Duration>,
    /// All its workers must be in one of these.
    #[serde(skip_serializing_if = "Option::is_none")]
    within: Option<Within>,
    /// Under placement `delay`, how long it may wait for a better place. The default is its queue's.
    #[serde(skip_serializing_if = "Option::is_none")]
    patience: Option<Duration>,
}

/// A job file is read through this, so that a simulated job's key gets a better error than an unknown one.
impl TryFrom<SimulatedJob> for JobFile {
    type Error = Refusal;

    fn try_from(job: SimulatedJob) -> Result<JobFile, Refusal> {
        let (file, SimulationKeys { at, duration, stops_in, checkpoint_every, exit_code, kind, user }) = job.split();
        let keys = [
            ("at", at.is_some()),
            ("duration", duration.is_some()),
            ("stops_in", stops_in.is_some()),
            ("checkpoint_every", checkpoint_every.is_some()),
            ("exit_code", exit_code.is_some()),
            ("kind", kind.is_some()),
            ("user", user.is_some()),
        ];
        if let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set) {
            refuse!(Invalid, "`{key}` belongs to simulated jobs; leave it out of a real one");
        }
        Ok(file)
    }
}
