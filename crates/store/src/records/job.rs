//! The `job` column of `jobs`, which has all that changes about a job.

use std::sync::Arc;

use allot_core::job::*;
use allot_core::resources::Devices;
use allot_core::{JobId, NodeId, Priority, QueueId, Span, Time};
use smallvec::SmallVec;

use super::{record, variants};

record! {
    Job as JobRecord {
        "id" => id: JobId,
        "revision" => revision: u32,
        "priority" => priority: Priority,
        "held" => held: bool,
        "parked" => parked: bool,
        "waits_for" => waits_for: Vec<Dependency>,
        "attempts" => attempts: Vec<Attempt>,
        "strikes" => retry_counters: RetryCounters,
        "pending_since" => pending_since: Time,
        "waited" => waited: Span,
    }
    optional {
        "is_of_age" => may_reserve: bool,
        "place" => place: Option<JobId>,
        "not_before" => not_before: Option<Time>,
        "avoids_until" => avoids_until: Option<Time>,
        "linger" => delay_wait: Option<Box<DelayWait>>,
        "lingering_since" => delayed_since: Option<Time>,
        "claim" => claim: Option<Box<Claim>>,
        "lost_claim_at" => lost_claim_at: Option<Time>,
        "reservation" => reservation: Option<Box<Reservation>>,
        "ending" => ending: Option<Box<Ending>>,
    }
    unstored { spec, order }
}

variants! {
    Priority as PriorityRecord {
        "shared-low" => SharedLow,
        "shared-medium" => SharedMedium,
        "low" => Low,
        "medium" => Medium,
        "high" => High,
    }
}

variants! {
    State as StateRecord {
        "pending" => Pending,
        "starting" => Starting,
        "running" => Running,
        "stopping" => Stopping,
        "succeeded" => Succeeded,
        "failed" => Failed,
        "cancelled" => Cancelled,
        "preempted" => Preempted,
        "timed_out" => TimedOut,
        "expired" => Expired,
    }
}

#[derive(PartialEq, serde::Serialize, serde::Deserialize)]
pub struct DependencyRecord {
    on: u64,
    must_succeed: bool,
    #[serde(default, skip_serializing_if = "super::is_default")]
    must_fail: bool,
}

impl super::Stored for Dependency {
    type Record = DependencyRecord;

    fn to_record(&self) -> DependencyRecord {
        let [must_succeed, must_fail] = [Condition::Succeeds, Condition::Fails].map(|it| self.condition == it);
        DependencyRecord { on: self.on.0, must_succeed, must_fail }
    }

    fn from_record(record: DependencyRecord) -> Dependency {
        let condition = match record {
            DependencyRecord { must_succeed: true, .. } => Condition::Succeeds,
            DependencyRecord { must_fail: true, .. } => Condition::Fails,
            _ => Condition::Ends,
        };
        Dependency { on: JobId(record.on), condition }
    }
}

record! {
    DelayWait as DelayWaitRecord {
        "nodes" => nodes: Vec<NodeId>,
        "ready" => ready: Time,
        "runs_for" => runs_for: Span,
        "gain" => gain: Span,
        "until" => until: Time,
    }
}

record! {
    Claim as ClaimRecord {
        "since" => since: Time,
        "placement" => placement: Placement,
        "awaited" => awaited: Arc<[JobId]>,
        "due" => due: Time,
    }
    optional {
        "over_limit" => over_limit: Vec<JobId>,
        "borrowed" => borrowed: Option<QueueId>,
    }
}

record! {
    Reservation as ReservationRecord {
        "stamp" => stamp: u64,
        "seats" => reserved_nodes: Vec<ReservedNode>,
    }
    optional {
        "outranked" => outranked: Option<Time>,
    }
}

record! {
    ReservedNode as ReservedNodeRecord {
        "node" => node: NodeId,
        "workers" => workers: SmallVec<[u32; 2]>,
    }
}

record! {
    RetryCounters as RetryCountersRecord {
        "failures" => failures: u32,
        "faults" => faults: u32,
        "restarts" => restarts: u32,
        "losses" => losses: u32,
    }
    optional {
        "forfeits" => forfeits: u32,
        "requeues" => requeues: u32,
    }
}

record! {
    Ending as EndingRecord {
        "at" => at: Time,
        "state" => state: State,
    }
    optional {
        "cause" => cause: Option<String>,
    }
}

record! {
    Attempt as AttemptRecord {
        "number" => number: u32,
        "stamp" => stamp: u64,
        "started" => started: Time,
        "workers" => workers: Vec<Worker>,
    }
    optional {
        "borrowed" => borrowed: Option<QueueId>,
        "weighing" => decision: Option<Box<PlacementDecision>>,
        "measured" => measured: Option<Box<Measured>>,
        "warned" => warned: bool,
        "notes" => notes: Vec<String>,
        "stop" => stop: Option<Stop>,
        "verdict" => result: Option<AttemptResult>,
    }
}

record! {
    Worker as WorkerRecord {
        "spot" => placement: WorkerPlacement,
        "phase" => phase: Phase,
    }
    optional {
        "delay" => delay: Option<Box<str>>,
    }
}

record! {
    WorkerPlacement as WorkerPlacementRecord {
        "node" => node: NodeId,
        "group" => group: u16,
        "gpus" => gpus: Devices,
    }
}

variants! {
    Phase as PhaseRecord {
        "starting" => Starting,
        "running" => Running,
        "ended" => Ended(end: WorkerEnd),
    }
}

variants! {
    WorkerEnd as WorkerEndRecord {
        "exited" => Exited { "code" => code: i32, "signalled" => signalled: bool, "note" => note: Option<String> },
        "never_launched" => NeverLaunched,
        "lost" => Lost(cause: String),
        "launch_fault" => LaunchFault(cause: String),
        "node_fault" => NodeFault(cause: String),
        "refused" => Refused(rejection: Rejection),
        "withdrawn" => Withdrawn(cause: String),
        "unlaunchable" => Unlaunchable { "code" => code: i32, "cause" => cause: String },
    }
}

record! {
    Rejection as RejectionRecord {
        "cause" => cause: String,
        "passing" => is_temporary: bool,
    }
}

record! {
    PlacementDecision as PlacementDecisionRecord {
        "places" => places: Vec<PlacementCandidate>,
        "pulls_image" => pulls_image: bool,
        "fetched_in" => fetched_in: Span,
        "done_in" => done_in: Span,
    }
    optional {
        "policy" => policy: Option<String>,
    }
}

record! {
    PlacementCandidate as PlacementCandidateRecord {
        "nodes" => nodes: Vec<NodeId>,
        "node_count" => node_count: u32,
        "processing" => processing: u64,
        "network" => network: u64,
        "crowding" => crowding: u64,
    }
    optional {
        "score" => score: Option<u64>,
    }
}

record! {
    Measured as MeasuredRecord {}
    optional {
        "watched" => watched: Span,
        "cpu_mean" => cpu_mean: u64,
        "cpu_peak" => cpu_peak: u64,
        "memory_peak" => memory_peak: u64,
        "gpu_load" => gpu_load: Option<u32>,
        "gpus_at_work" => gpus_at_work: Option<u32>,
        "gpu_idle" => gpu_idle: Span,
    }
}

record! {
    Stop as StopRecord {
        "cause" => cause: StopCause,
        "kill_at" => kill_at: Time,
    }
}

variants! {
    StopCause as StopCauseRecord {
        "cancel" => Cancel(cause: String),
        "evict" => Evict(by: Option<JobId>),
        "time_limit" => TimeLimit,
        "silent" => Silent(silence: Silence),
        "worker" => Worker(number: u32),
        "requeue" => Requeue(user: String),
        "idle" => Idle(limit: Span),
        "fault" => Fault(cause: String),
    }
}

record! {
    AttemptResult as AttemptResultRecord {
        "at" => at: Time,
        "outcome" => outcome: Outcome,
    }
    optional {
        "exit_code" => exit_code: Option<i32>,
        "cause" => cause: Option<String>,
    }
}

variants! {
    Outcome as OutcomeRecord {
        "succeeded" => Succeeded,
        "failed" => Failed,
        "cancelled" => Cancelled,
        "preempted" => Preempted,
        "timed_out" => TimedOut,
        "lost" => Lost,
        "requeued" => Requeued,
    }
}
