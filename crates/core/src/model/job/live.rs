//! A job as it changes, and what it holds while it waits.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Attempt, DelayWait, Dependency, JobSpec, OnPreempt, Origin, Phase, Placement, State, Worker, WorkerEnd};
use crate::resources::Resources;
use crate::{JobId, NodeId, Priority, QueueId, Span, Time, WorkerId};

/// A whole placement kept for a job while the jobs on it stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub since: Time,
    pub placement: Placement,
    /// The claim's victims, and the jobs already stopping whose room it counts on.
    pub awaited: Arc<[JobId]>,
    /// The awaited jobs that must end, wherever they run, before the claimant is within its limits.
    pub over_limit: Vec<JobId>,
    /// When the last awaited job is killed, if it has not exited by then.
    pub due: Time,
    /// The shared queue, if the job has borrowed this room through it.
    pub borrowed: Option<QueueId>,
}

/// A reserved node, and how many workers of each group it is meant for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservedNode {
    pub node: NodeId,
    pub workers: SmallVec<[u32; 2]>,
}

/// Returns the entries of `list` that `other` lacks. Both are sorted by node.
pub fn not_among<'a>(list: &'a [ReservedNode], other: &'a [ReservedNode]) -> impl Iterator<Item = &'a ReservedNode> {
    let mut rest = other.iter().peekable();
    list.iter().filter(move |entry| {
        while rest.next_if(|other| other.node < entry.node).is_some() {}
        rest.peek() != Some(entry)
    })
}

/// Nodes that are set aside for a waiting job, so that later jobs cannot starve it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The sequence number from when the reservation was first made. Attempts with a lower stamp were running already.
    pub stamp: u64,
    /// When a job of the same priority first took the reserved room by outranking this job.
    pub outranked: Option<Time>,
    /// The list is sorted by node. It is empty while no nodes could hold the job, and the stamp is kept for when some can.
    pub reserved_nodes: Vec<ReservedNode>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub at: Time,
    pub state: State,
    pub cause: Option<String>,
}

/// What has gone wrong so far, for retries and backoff.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryCounters {
    /// The number of failed attempts. Only these count against `retries`.
    pub failures: u32,
    /// The number of consecutive launch faults.
    pub faults: u32,
    /// The number of consecutive quick exits of a service.
    pub restarts: u32,
    /// The number of consecutive attempts that were lost soon after they started.
    pub losses: u32,
    /// The number of reservations in its own queue that the job gave up to borrow, since it last started there.
    pub forfeits: u32,
    /// The number of times that the job was requeued at its time limit.
    pub requeues: u32,
}

/// A job's sort key in a queue whose order does not rank owners. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: Reverse<Priority>,
    /// The key that the queue's order gives the job.
    pub key: u64,
    /// The job's place by arrival, in which order ids sort.
    pub place: JobId,
    pub job: JobId,
}

/// The keys that the orders of a job's queues give it. The cell derives them from the layout, so they are not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OrderKeys {
    /// The job's key in its own queue.
    pub at_home: u64,
    /// The job's key in `shared`, when it borrows.
    pub as_guest: u64,
    /// The job may not reserve nodes before this time.
    pub reserves_from: Option<Time>,
}

/// A job's spec, together with all of its changing state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub id: JobId,
    /// The spec is stored once for a whole array.
    pub spec: Arc<JobSpec>,
    /// The number of changes to the job, so that a client can wait for the next.
    pub revision: u32,
    /// The priority is always `medium` in an allocation without queues.
    pub priority: Priority,
    pub order: OrderKeys,
    /// The job whose place by arrival this one has taken, if its user has reordered their jobs.
    pub place: Option<JobId>,
    /// Whether the job has waited as long as its queue's order requires before it may reserve nodes.
    pub may_reserve: bool,
    pub held: bool,
    /// Whether this is an array member that the array's limit keeps out of line.
    pub parked: bool,
    /// The dependencies of this job alone, until the last of them has been met.
    pub waits_for: Vec<Dependency>,
    pub not_before: Option<Time>,
    /// Until then the job would rather wait than run where it has failed.
    pub avoids_until: Option<Time>,
    pub delay_wait: Option<Box<DelayWait>>,
    /// When the job first passed up a place, since it last started.
    pub delayed_since: Option<Time>,
    pub claim: Option<Box<Claim>>,
    /// When the job last lost a claim, before its first attempt.
    pub lost_claim_at: Option<Time>,
    pub reservation: Option<Box<Reservation>>,
    /// The latest attempts, up to [`Job::ATTEMPTS_KEPT`] of them.
    pub attempts: Vec<Attempt>,
    pub retry_counters: RetryCounters,
    pub pending_since: Time,
    /// Time spent pending before `pending_since`.
    pub waited: Span,
    pub ending: Option<Box<Ending>>,
}

impl Job {
    /// Bounds the size of a service that restarts for months.
    pub const ATTEMPTS_KEPT: usize = 1000;

    /// Returns the open attempt, which is the one that holds room now.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.result.is_none())
    }

    pub fn reserved_nodes(&self) -> &[ReservedNode] {
        self.reservation.as_ref().map_or(&[], |reservation| &reservation.reserved_nodes)
    }

    /// Returns the dependencies that keep the job out of line, some of which may have been met.
    pub fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.spec.array_waits_for.iter().chain(&self.waits_for)
    }

    pub fn is_pending(&self) -> bool {
        self.ending.is_none() && self.attempt().is_none()
    }

    /// Whether a new spec counts as a change to this job. It does not for an array's waiting members, which would all
    /// have to be stored again.
    pub fn is_revised_with_its_spec(&self) -> bool {
        self.id.array_index().is_none() || !self.is_pending()
    }

    pub fn state(&self) -> State {
        match (&self.ending, self.attempt()) {
            (Some(ending), _) => ending.state,
            (None, None) => State::Pending,
            (None, Some(attempt)) if attempt.stop.is_some() => State::Stopping,
            (None, Some(attempt)) if attempt.workers.iter().any(|w| w.phase == Phase::Starting) => State::Starting,
            (None, Some(_)) => State::Running,
        }
    }

    /// Returns the workers of the open attempt that have not ended.
    pub fn live_workers(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.attempt().into_iter().flat_map(move |attempt| {
            let live = (0..).zip(&attempt.workers).filter(|(_, worker)| worker.end().is_none());
            live.map(move |(worker, state)| (WorkerId { job: self.id, attempt: attempt.number, worker }, state))
        })
    }

    /// Whether the job consists of external workers.
    pub fn is_external(&self) -> bool {
        matches!(self.spec.origin, Origin::External(_))
    }

    pub fn is_task(&self) -> bool {
        matches!(self.spec.origin, Origin::Task(_))
    }

    /// Whether the job still holds a worker's room. Our gangs keep all their room until the last worker ends. An
    /// external worker frees its room when it ends, because its replacement needs it.
    pub fn holds_room_for(&self, worker: &Worker) -> bool {
        !self.is_external() || worker.end().is_none()
    }

    /// Returns the resources that the job's attempt or claim takes.
    pub fn held(&self) -> Resources {
        let size = |worker: &Worker| self.spec.shape.groups[usize::from(worker.placement.group)].demand.size;
        if self.is_external() && self.attempt().is_some() {
            self.live_workers().map(|(_, worker)| size(worker)).sum()
        } else {
            self.spec.shape.total()
        }
    }

    /// Whether the cluster refused the job's last attempt.
    pub fn was_refused(&self) -> bool {
        let mut workers = self.attempts.last().into_iter().flat_map(|attempt| &attempt.workers);
        workers.any(|worker| matches!(worker.end(), Some(WorkerEnd::Refused(_))))
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.ending.as_ref()?;
        self.attempts.last()?.result.as_ref()?.exit_code
    }

    pub fn on_preempt(&self) -> OnPreempt {
        let default = if self.priority == Priority::SharedLow { OnPreempt::End } else { OnPreempt::Requeue };
        self.spec.on_preempt.unwrap_or(default)
    }

    pub fn time_limit(&self) -> Span {
        self.spec.time_limit.unwrap_or(Span::FOREVER)
    }

    /// Returns the total time that the job has spent pending.
    pub fn wait(&self, now: Time) -> Span {
        if self.is_pending() { self.waited + (now - self.pending_since) } else { self.waited }
    }

    /// Returns when the job will end without having started, if nothing changes.
    pub fn expiry(&self) -> Option<Time> {
        if self.spec.cancel_cause.is_some() && self.attempts.is_empty() {
            return Some(Time(0));
        }
        let at_risk = self.attempts.is_empty() && self.claim.is_none();
        let end = self.spec.submitted + self.spec.max_wait.filter(|_| at_risk)?;
        // One that has outlasted its `max_wait` on a claim gets a last try when it loses that.
        Some(self.lost_claim_at.map_or(end, |lost| lost.max(end)))
    }

    /// Whether the job may no longer start. It is still here if very many have expired together.
    pub fn is_past_expiry(&self, now: Time) -> bool {
        self.expiry().is_some_and(|expiry| expiry < now)
    }

    /// Returns when the job may begin to reserve nodes, if it may not yet.
    pub fn may_reserve_at(&self) -> Option<Time> {
        self.order.reserves_from.filter(|_| !self.may_reserve)
    }

    /// Moves all of the job's timestamps by `by` milliseconds, except the submission time, which is in its spec.
    pub(crate) fn shift(&mut self, by: i64) {
        let mut moments = vec![&mut self.pending_since];
        moments.extend(self.not_before.iter_mut().chain(&mut self.delayed_since).chain(&mut self.avoids_until));
        moments.extend(&mut self.lost_claim_at);
        if let Some(wait) = self.delay_wait.as_deref_mut() {
            moments.extend([&mut wait.until, &mut wait.ready]);
        }
        if let Some(claim) = self.claim.as_deref_mut() {
            moments.extend([&mut claim.since, &mut claim.due]);
        }
        if let Some(reservation) = &mut self.reservation {
            moments.extend(&mut reservation.outranked);
        }
        for Attempt { started, stop, result, .. } in &mut self.attempts {
            moments.extend(stop.as_mut().map(|stop| &mut stop.kill_at));
            moments.extend(result.as_mut().map(|result| &mut result.at));
            moments.push(started);
        }
        for moment in moments {
            *moment = moment.shifted(by);
        }
    }

    /// Returns when the open attempt must be warned of its time limit, if that is still to come.
    pub fn warning_due(&self) -> Option<Time> {
        let attempt = self.attempt().filter(|attempt| !attempt.warned && attempt.stop.is_none())?;
        Some(attempt.started + Span(self.spec.time_limit?.0.saturating_sub(self.spec.warning?.before.0)))
    }

    /// Returns the job's next deadline. For a pending job, that is the end of its backoff or of its wait for a better
    /// place or for another than it failed in, or when it may begin to reserve nodes. For an open attempt, it is the warning or the time limit.
    pub fn next_deadline(&self) -> Option<Time> {
        match self.attempt() {
            None => {
                let waits_until = self.not_before.or(self.delay_wait.as_ref().map(|delay_wait| delay_wait.until));
                waits_until.into_iter().chain(self.may_reserve_at()).chain(self.avoids_until).min()
            }
            Some(attempt) => {
                let limit = self.spec.time_limit.filter(|_| attempt.stop.is_none());
                self.warning_due().or(limit.map(|limit| attempt.started + limit))
            }
        }
    }
}
