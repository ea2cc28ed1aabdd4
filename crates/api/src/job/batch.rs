//! The `batch` key: what a job that runs as a Slurm batch script needs, beyond the keys of any job.

use allot_core::job::{Job, OnPreempt};
use allot_core::{Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{JobDetails, JobFile};
use crate::limits;

/// A script may hold secrets, and so is stored as variables are: in Base64, in parts that have this name and a number
/// from 0. An empty part ends it.
pub const SCRIPT_PART: &str = "SBATCH_SCRIPT_";

/// Each field is the `sbatch` option of its name, if that was given. The job's command runs once, in worker 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    /// The number of tasks that the job was sized for, if any option asked for tasks.
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub gpus: Option<String>,
    pub gpus_per_node: Option<String>,
    pub gpus_per_task: Option<String>,
    pub gpu_bind: Option<String>,
    /// This and the next are in MiB.
    pub mem_per_cpu: Option<u64>,
    pub mem_per_gpu: Option<u64>,
    pub distribution: Option<String>,
    pub overcommit: bool,
    pub constraint: Option<String>,
    pub dependency: Option<String>,
    pub export: Option<String>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    /// Whether a job with no `output` writes `slurm-ID.out`.
    pub default_output: bool,
    /// Whether the files are appended to. By default the first attempt empties them, and later ones append.
    pub append: Option<bool>,
    pub signal: Option<BatchSignal>,
    /// Whether the command is the `srun` that made the job.
    pub is_srun: bool,
    /// For a copy of some members of an array: that array's lowest index, its highest, its step and its size.
    #[schema(value_type = Option<Vec<u32>>, min_items = 4, max_items = 4)]
    pub array: Option<[u32; 4]>,
    pub submit_dir: String,
    pub submit_host: String,
}

/// A signal that comes before the time limit, and at an eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BatchSignal {
    pub number: u8,
    /// Seconds.
    pub before: u32,
    /// Whether the script gets it, and not its steps.
    pub to_script: bool,
}

impl JobDetails {
    /// Returns what a batch job is told of its array, in the order of [`Batch::array`].
    pub fn array_shape(&self) -> Option<[u32; 4]> {
        let indices = &self.numbered_members;
        let step = match indices[..] {
            [first, second, ..] if indices.windows(2).all(|pair| pair[1] - pair[0] == second - first) => second - first,
            _ => 1,
        };
        let own = [*indices.first()?, *indices.last()?, step, indices.len() as u32];
        Some(self.batch.as_ref()?.array.unwrap_or(own))
    }
}

impl Batch {
    /// Refuses a new size that the job's steps would not follow, since its options say how they are laid out.
    pub fn check_resize(&self, changes: &JobFile) -> Result<(), Refusal> {
        let per_gpu = self.tasks_per_gpu.or(self.cpus_per_gpu).is_some();
        let has_gpus =
            per_gpu || [&self.gpus, &self.gpus_per_node, &self.gpus_per_task].into_iter().any(Option::is_some);
        let has_cpus = self.cpus_per_task.or(self.cpus_per_gpu).is_some();
        if changes.workers.is_some() && (self.tasks.is_some() || self.gpus.is_some())
            || (changes.gpus.is_some() || changes.instance_type.is_some()) && has_gpus
            || (changes.cpus.is_some() || changes.instance_type.is_some()) && has_cpus
        {
            refuse!(Conflict, "the job's steps are laid out by its Slurm options; give the new size to `sbatch`");
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        let counts = [self.tasks, self.tasks_per_node, self.tasks_per_gpu, self.cpus_per_task, self.cpus_per_gpu];
        if counts.into_iter().flatten().any(|count| !(1..=limits::TASKS).contains(&count.into())) {
            refuse!(Invalid, "a batch job's numbers of tasks and CPUs must be from 1 to {}", limits::TASKS);
        }
        if serde_json::to_string(self).is_ok_and(|text| text.len() > 32 << 10 || text.contains("\\u0000")) {
            refuse!(Invalid, "a batch job's options hold a NUL or take over 32Ki; shorten its paths and lists");
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct BatchStatus {
    /// Its `SLURM_JOB_ID`. `GET /jobs/{id}` takes that for the id of an array's member.
    pub number: u64,
    /// How many of its array's members may run at once.
    pub array_limit: Option<u32>,
    /// Whether it may be requeued.
    pub requeue: bool,
    pub options: Batch,
}

impl BatchStatus {
    pub fn new(job: &Job, details: &JobDetails) -> Option<BatchStatus> {
        Some(BatchStatus {
            options: Batch::clone(details.batch.as_ref()?),
            number: details.number_of(job.id)?,
            array_limit: job.spec.array_limit,
            requeue: job.spec.on_preempt != Some(OnPreempt::End),
        })
    }
}
