//! The variables that a worker gets from either executor.

use allot_core::units::WHOLE;

use crate::{Launch, LaunchWorker};

/// The variables that hold worker 0's address.
pub const MASTER_ADDRESSES: [&str; 2] = ["MASTER_ADDR", "PET_MASTER_ADDR"];
/// The range of `MASTER_PORT`. It is below the kernel's ephemeral range, so that no outgoing connection takes the port
/// before the job binds it.
pub const MASTER_PORTS: std::ops::Range<u16> = 20_000..29_400;

/// The variables that torchrun gives each process, plus the one by which Lightning knows its node. A submitter's own
/// values of these describe another job, so they are never inherited.
pub const RANK_VARIABLES: [&str; 7] =
    ["RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"];

type Variables = Vec<(&'static str, String)>;

impl Launch<'_> {
    /// Returns the variables that identify a worker. No job can override them.
    pub fn identity(&self, worker: &LaunchWorker) -> Variables {
        let mut variables = vec![
            ("ALLOT_JOB_ID", self.job.id.to_string()),
            ("ALLOT_ATTEMPT", self.attempt.to_string()),
            ("ALLOT_WORKER", worker.number.to_string()),
            ("ALLOT_WORKERS", self.job.spec.shape.workers().to_string()),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
        ];
        variables.extend(self.job.id.array_index().map(|index| ("ALLOT_ARRAY_INDEX", index.to_string())));
        variables
    }

    /// Returns the variables that PyTorch and a bare `torchrun` need beside [`MASTER_ADDRESSES`]. A job's own `env` may
    /// override them.
    pub fn torch_variables(&self, worker: &LaunchWorker, master_port: u16) -> Variables {
        let rank = worker.number.to_string();
        let workers = self.job.spec.shape.workers();
        let mut variables = vec![
            ("MASTER_PORT", master_port.to_string()),
            ("PET_MASTER_PORT", master_port.to_string()),
            ("PET_NODE_RANK", rank.clone()),
            ("PET_NNODES", workers.to_string()),
            ("PET_NPROC_PER_NODE", worker.demand.device_count().max(1).to_string()),
            ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", self.grace.0.div_ceil(1000).to_string()),
        ];
        // Libraries take any rank to mean that a launcher has started them, so a lone worker has none. A gang's workers
        // get all that torchrun would give one process on each node. With less, Accelerate trains alone in each, and
        // Lightning hangs where it would otherwise refuse a world of another size.
        if workers > 1 {
            let run = self.job.id.to_string();
            let values = [rank.clone(), rank.clone(), rank, workers.to_string(), "0".to_owned(), "1".to_owned(), run];
            variables.extend(RANK_VARIABLES.into_iter().zip(values));
        }
        variables
    }

    /// Returns the variables that apply only if the submitter, the job and its pod template all leave them unset.
    pub fn default_variables(&self, worker: &LaunchWorker, in_container: bool) -> Variables {
        let asked = self.job.spec.asked.as_deref().unwrap_or(worker.demand);
        let mut variables = vec![("PYTHONUNBUFFERED", "1".to_owned())];
        // The CPUs may also come from an instance type.
        if self.program.sets_cpus || asked.size.cpu != WHOLE {
            variables.push(("OMP_NUM_THREADS", asked.size.cpu.div_ceil(WHOLE).max(1).to_string()));
        }
        // Accelerate joins processes that have no device only if it is told to.
        if self.job.spec.shape.workers() > 1 && asked.size.gpu == 0 && asked.counters.is_empty() {
            variables.push(("ACCELERATE_USE_CPU", "true".to_owned()));
        }
        // An image may have no name for its uid, and PyTorch cannot be imported without one.
        if in_container {
            variables.push(("USER", self.job.spec.user.clone()));
        }
        variables
    }
}
