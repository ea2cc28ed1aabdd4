//! Outside schedulers and Mesos frameworks, as administrators see them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::Amounts;
use crate::value::{CpuCap, GpuCap, JobCount, MemoryCap};

/// What is left out stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerPatch {
    /// Those whose jobs may be left to it. It sees the allocations that they are bound to.
    pub workspaces: Option<Vec<String>>,
    /// The most that its jobs may hold together.
    pub max_gpus: Option<GpuCap>,
    pub max_cpus: Option<CpuCap>,
    pub max_memory: Option<MemoryCap>,
    /// The most jobs that may be left to it and not have ended.
    pub max_jobs: Option<JobCount>,
    /// End its token, and make another.
    pub new_token: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SchedulerStatus {
    pub name: String,
    /// `outside` or `mesos`.
    pub kind: String,
    pub workspaces: Vec<String>,
    /// Those that have not ended.
    pub jobs: usize,
    /// Those of them that await a placement.
    pub waiting: usize,
    pub held: Amounts,
    /// Null where there is no cap.
    pub max_gpus: Option<f64>,
    pub max_cpus: Option<f64>,
    pub max_memory: Option<u64>,
    pub max_jobs: u64,
    pub framework: Option<FrameworkStatus>,
    /// Given only once, when it is made.
    pub token: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FrameworkStatus {
    /// What it calls itself.
    pub name: String,
    pub user: String,
    /// As `allocation/queue`.
    pub queue: String,
    pub connected: bool,
    /// What it has been offered and has not answered.
    pub offered: Amounts,
}
