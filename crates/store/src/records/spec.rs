//! The `spec` column of `submissions`, which has what the scheduler made of a request.

use std::sync::Arc;

use allot_core::job::*;
use allot_core::resources::{Demand, Shape};
use allot_core::{JobId, QueueId, Span, Time};

use super::{record, variants};

record! {
    JobSpec as JobSpecRecord {
        "name" => name: String,
        "user" => user: String,
        "workspace" => workspace: String,
        "kind" => kind: Kind,
        "origin" => origin: Origin,
        "queue" => queue: QueueId,
        "submitted" => submitted: Time,
        "shape" => shape: Arc<Shape>,
        "grace" => grace: Span,
        "retries" => retries: u32,
        "restart_always" => restart_always: bool,
    }
    optional {
        "parent" => parent: Option<JobId>,
        "is_master" => is_master: bool,
        "scheduler" => scheduler: Option<Arc<str>>,
        "asked" => asked: Option<Box<Demand>>,
        "work" => work: Option<Box<PlacementHints>>,
        "copy_of" => copy_of: Option<JobId>,
        "command" => command: u32,
        "program" => program: u32,
        "max_idle" => max_idle: Option<Span>,
        "predicted" => predicted: Option<Span>,
        "time_limit" => time_limit: Option<Span>,
        "warning" => warning: Option<Warning>,
        "max_requeues" => max_requeues: Option<u32>,
        "max_wait" => max_wait: Option<Span>,
        "silence" => silence: Option<Silence>,
        "on_preempt" => on_preempt: Option<OnPreempt>,
        "borrow" => borrow: Option<bool>,
        "array_limit" => array_limit: Option<u32>,
        "array_waits_for" => array_waits_for: Vec<Dependency>,
        "cancel_cause" => cancel_cause: Option<Box<str>>,
        "is_brief" => is_brief: bool,
    }
}

variants! {
    Kind as KindRecord {
        "job" => Job,
        "notebook" => Notebook,
    }
}

variants! {
    Origin as OriginRecord {
        "submitted" => Submitted,
        "pods" => External(workers: Arc<[ExternalWorker]>),
        "task" => Task(id: String),
    }
}

record! {
    ExternalWorker as ExternalWorkerRecord {
        "namespace" => namespace: String,
        "name" => name: String,
        "uid" => uid: String,
    }
}

record! {
    PlacementHints as PlacementHintsRecord {}
    optional {
        "expected" => expected: Option<Span>,
        "inputs" => inputs: Vec<(String, u64)>,
        "image" => image: Option<(String, u64)>,
        "sync" => sync: Option<Sync>,
        "patience" => patience: Option<Span>,
    }
}

record! {
    Sync as SyncRecord {
        "bytes" => bytes: u64,
        "every" => every: Span,
    }
}

record! {
    Warning as WarningRecord {
        "before" => before: Span,
        "means_exit" => means_exit: bool,
    }
}

record! {
    Silence as SilenceRecord {
        "limit" => limit: Span,
        "then" => then: OnPreempt,
    }
}

variants! {
    OnPreempt as OnPreemptRecord {
        "requeue" => Requeue,
        "end" => End,
    }
}
