//! The `status` column of `nodes`.

use allot_core::cell::{Fault, ForeignUse, LostWorker, NodeStatus, OutsideUse, Quarantine, Source, Stage, Suspicion};
use allot_core::resources::{Counters, Demand, Devices, Resources};
use allot_core::rules::Marks;
use allot_core::{JobId, Time, WorkerId};

use super::{record, variants};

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
        "faults" => faults: Vec<Fault>,
        "quarantines" => quarantines: Vec<Quarantine>,
        "suspicions" => suspicions: Vec<Suspicion>,
        "slight_suspicions" => slight_suspicions: Vec<Suspicion>,
    }
    unstored { protected }
}

record! {
    Fault as FaultRecord {
        "gpu" => gpu: Option<u16>,
        "cause" => cause: String,
    }
}

record! {
    Quarantine as QuarantineRecord {
        "gpu" => gpu: Option<u16>,
        "source" => source: Source,
        "cause" => cause: String,
        "stage" => stage: Stage,
        "since" => since: Time,
        "until" => until: Option<Time>,
        "relapses" => relapses: u32,
    }
}

variants! {
    Source as SourceRecord {
        "administrator" => Administrator,
        "fault" => Fault,
        "failures" => Failures(user: Option<String>),
    }
}

variants! {
    Stage as StageRecord {
        "closed" => Closed,
        "untried" => Untried,
        "probation" => Probation,
    }
}

record! {
    Suspicion as SuspicionRecord {
        "gpu" => gpu: Option<u16>,
        "program" => program: u32,
        "until" => until: Time,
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
