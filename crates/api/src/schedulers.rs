//! Outside schedulers and Mesos frameworks, as administrators see them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::Amounts;
use crate::value::{CpuCap, GpuCap, JobCount, MemoryCap};

/// Changes to an outside scheduler. Omitted fields keep their values.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerPatch {
    /// The workspaces that may delegate jobs to the scheduler. It sees the allocations that they are bound to.
    pub workspaces: Option<Vec<String>>,
    /// The most GPUs that the scheduler's jobs may hold together. `max_cpus` and `max_memory` work the same way.
    pub max_gpus: Option<GpuCap>,
    pub max_cpus: Option<CpuCap>,
    pub max_memory: Option<MemoryCap>,
    /// The most unfinished jobs that may be delegated to the scheduler.
    pub max_jobs: Option<JobCount>,
    /// Revoke the scheduler's token and create a new one.
    pub new_token: bool,
}

/// An outside scheduler or a Mesos framework, with its jobs and caps.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SchedulerStatus {
    pub name: String,
    /// `outside` or `mesos`.
    pub kind: String,
    pub workspaces: Vec<String>,
    /// The number of the scheduler's jobs that have not ended.
    pub jobs: usize,
    /// The number of the scheduler's jobs that are waiting for a placement.
    pub waiting: usize,
    pub held: Amounts,
    /// The cap on GPUs. Each of the resource caps is null if it is not set.
    pub max_gpus: Option<f64>,
    pub max_cpus: Option<f64>,
    pub max_memory: Option<u64>,
    pub max_jobs: u64,
    pub framework: Option<FrameworkStatus>,
    /// The scheduler's token. It is returned only once, when it is created.
    pub token: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FrameworkStatus {
    /// The name that the framework gave itself.
    pub name: String,
    pub user: String,
    /// The framework's queue, as `allocation/queue`.
    pub queue: String,
    pub connected: bool,
    /// The resources in offers that the framework has not answered.
    pub offered: Amounts,
}
