//! The keys of a job. They are listed once, for the job file and for a simulation's entry.

use std::collections::BTreeMap;

use allot_core::{Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Batch, Git, Input, Ulimits, WindowSize};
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

trait Overlay {
    fn overlaid(self, change: Self) -> Self;
}

impl<T> Overlay for Option<T> {
    fn overlaid(self, change: Self) -> Self {
        change.or(self)
    }
}

impl Overlay for bool {
    fn overlaid(self, change: Self) -> Self {
        self || change
    }
}

impl<T> Overlay for Vec<T> {
    fn overlaid(mut self, change: Self) -> Self {
        self.extend(change);
        self
    }
}

impl<T> Overlay for BTreeMap<String, T> {
    fn overlaid(mut self, change: Self) -> Self {
        self.extend(change);
        self
    }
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

        impl JobFile {
            /// Returns this file with each key that `changes` sets. Maps and lists of inputs are added to.
            pub fn overlaid(self, changes: JobFile) -> JobFile {
                JobFile { $($key: self.$key.overlaid(changes.$key),)* }
            }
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
    /// The names of the only nodes that the job may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Words>,
    /// The names of nodes that the job may not use.
    #[serde(skip_serializing_if = "Option::is_none")]
    exclude_nodes: Option<Words>,
    /// Give each worker a node of its own, if the queue has enough nodes that could hold one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    spread: bool,
    /// The outside scheduler that places the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    scheduler: Option<String>,
    /// Make the job an application master, which gets a token for starting child jobs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    master: bool,
    time_limit: Option<Duration>,
    /// Also send `stop_signal` this long before the time limit, without stopping the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    warn_before: Option<Duration>,
    /// Whether to `requeue` or `end` the job at its time limit. The default is `end`. A requeue does not use up a
    /// retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    on_time_limit: Option<OnPreemptName>,
    /// How many times the job may be requeued at its time limit. The default is 20.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_requeues: Option<Requeues>,
    /// The job expires if it has not started within this time. `0s` means now or never.
    max_wait: Option<Duration>,
    /// Stop the job when none of its workers has printed anything for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_silence: Option<Duration>,
    /// Stop the job when all its GPUs have done nothing for this long. It is warned first.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_idle: Option<Duration>,
    /// Whether to `requeue` or `end` a job that reaches `max_silence`. The default is `end`.
    #[serde(skip_serializing_if = "Option::is_none")]
    on_silence: Option<OnPreemptName>,
    /// The signal that asks the job to stop. The default is `TERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_signal: Option<SignalName>,
    /// Which of the job's processes receive `stop_signal`. The default is `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    signal_to: Option<SignalToName>,
    /// The time between `stop_signal` and SIGKILL.
    grace: Option<Duration>,
    /// Whether to `requeue` or `end` the job when it is evicted.
    on_preempt: Option<OnPreemptName>,
    /// Whether the job may run on other queues' idle capacity when it cannot start in its own. The default is the
    /// queue's setting.
    borrow: Option<bool>,
    /// The number of further attempts after a failure.
    retries: Option<Retries>,
    restart: Option<Restart>,
    /// The jobs that must succeed before this one starts.
    after: Option<Words>,
    /// The jobs that must end, in any way, before this one starts.
    after_any: Option<Words>,
    /// The jobs that must end without succeeding before this one starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    after_failure: Option<Words>,
    /// Arrays whose member of the same index must succeed before each member of this one starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    after_each: Option<Words>,
    /// Wait for the user's earlier jobs of the same name to end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    singleton: bool,
    /// The job does not start before this moment.
    #[serde(skip_serializing_if = "Option::is_none")]
    begin: Option<Moment>,
    /// Run it as Slurm runs a batch script. `sbatch` sets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    batch: Option<Box<Batch>>,
    array: Option<Array>,
    /// One job is made for each of these, and `{NAME}` in its command or `env` stands for its value of a parameter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    params: Vec<BTreeMap<String, String>>,
    /// One job is made for each combination of these parameters' values, and for each entry of `params` if there are any.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    grid: BTreeMap<String, Vec<String>>,
    /// Webhook URLs and mail addresses to tell, and when: `end`, which is the default, `fail`, `evict` or `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    notify: Option<Words>,
    /// Submit the job on hold.
    hold: bool,
    env: BTreeMap<String, String>,
    /// The submitter's environment. It is erased when the job ends.
    inherited_env: Option<BTreeMap<String, String>>,
    /// The submitter's file mode mask, as a number.
    inherited_umask: Option<u16>,
    /// The submitter's resource limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    inherited_ulimits: Option<Ulimits>,
    /// The submitter's working directory. A job with no `workdir` uses it when it runs on the same machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    inherited_workdir: Option<String>,
    image: Option<String>,
    workdir: Option<String>,
    /// Run a copy of the job's folder as it was at submission. A client uploads the copy, and sets `snapshot_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot: Option<bool>,
    /// The id under which the snapshot was uploaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot_id: Option<String>,
    /// The commit that the job was submitted from. Clients set this.
    #[serde(skip_serializing_if = "Option::is_none")]
    git: Option<Git>,
    /// Also append the log to this file, in which `%j` is the job's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<String>,
    /// Record which of the log's bytes went to standard error. The order between the two streams is then not exact.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    separate_stderr: bool,
    /// Give worker 0 a standard input, which a client writes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    stdin: bool,
    /// How long a job with `pty` or `stdin` runs with no client attached, before it is cancelled. The default is 15m.
    #[serde(skip_serializing_if = "Option::is_none")]
    detach_timeout: Option<Duration>,
    /// Give the job a terminal.
    pty: bool,
    /// The terminal's initial size. The default is 24 rows by 80 columns.
    terminal_size: Option<WindowSize>,
    /// The job's input data. Each worker fetches an equal part of each input.
    inputs: Vec<Input>,
    /// How long the job computes on a node of speed 1. This only guides placement.
    #[serde(skip_serializing_if = "Option::is_none")]
    expected_duration: Option<Duration>,
    /// The amount of data that a node must pull if it has not run the job's image before.
    #[serde(skip_serializing_if = "Option::is_none")]
    image_size: Option<Bytes>,
    /// The amount of data that a gang's workers combine after each `sync_every` of work.
    #[serde(skip_serializing_if = "Option::is_none")]
    sync_size: Option<Bytes>,
    /// How long the workers compute between synchronisations. The default is 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    sync_every: Option<Duration>,
    /// Keep all the job's workers in one `node`, `rack`, `switch`, `zone` or `region`.
    #[serde(skip_serializing_if = "Option::is_none")]
    within: Option<Within>,
    /// How long the job may wait for a better place under placement `delay`. The default is the queue's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    patience: Option<Duration>,
}

/// A job file is parsed as a simulated job first, so that a simulation-only key gets a better error than "unknown key".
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
