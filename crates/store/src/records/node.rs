//! The `status` column of `nodes`.

use allot_core::cell::{ForeignUse, LostWorker, NodeStatus, OutsideUse};
use allot_core::resources::{Counters, Demand, Devices, Resources};
use allot_core::rules::Marks;
use allot_core::{JobId, Time, WorkerId};

use super::record;

record! {
    NodeStatus as NodeStatusRecord {
        "drained" => drained: bool,
        "ignore_foreign" => ignore_foreign: bool,
    }
    optional {
        "down_since" => down_since: Option<Time>,
        "is_gone" => is_gone: bool,
        "foreign" => foreign: Vec<ForeignUse>,
        "strays" => lost_workers: Vec<LostWorker>,
        "closed" => closed: Option<String>,
        "outside" => outside: Option<Box<OutsideUse>>,
        "images" => images: Vec<String>,
    }
}

record! {
    ForeignUse as ForeignUseRecord {
        "gpu" => gpu: u16,
        "pid" => pid: u32,
        "name" => name: String,
        "memory" => memory: u64,
    }
}

record! {
    LostWorker as LostWorkerRecord {
        "worker" => worker: WorkerId,
        "demand" => demand: Demand,
        "gpus" => gpus: Devices,
    }
}

record! {
    WorkerId as WorkerIdRecord {
        "job" => job: JobId,
        "attempt" => attempt: u32,
        "worker" => worker: u32,
    }
}

record! {
    OutsideUse as OutsideUseRecord {
        "size" => size: Resources,
        "counters" => counters: Counters,
        "marks" => marks: Marks,
        "pods" => workers: u32,
        "gpus" => gpus: Devices,
    }
}
