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
    /// Its victims, and the jobs already stopping that it counts on.
    pub awaited: Arc<[JobId]>,
    /// Those of them that must go before it is within its limits, wherever they run.
    pub over_limit: Vec<JobId>,
    /// When the last of them is killed, if it has not gone by then.
    pub due: Time,
    /// The shared queue, where the job holds this room as its guest.
    pub borrowed: Option<QueueId>,
}

/// A reserved node, and how many workers of each group it is meant for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservedNode {
    pub node: NodeId,
    pub workers: SmallVec<[u32; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The reservation's date. Attempts with a lower stamp were already running when it was first made.
    pub stamp: u64,
    /// When a job of its priority first took its room by outranking it.
    pub outranked: Option<Time>,
    /// Empty while no nodes could hold the job. The date is kept for when some can.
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
    /// Failed attempts, which alone spend `retries`.
    pub failures: u32,
    /// Launch faults in a row.
    pub faults: u32,
    /// Quick exits of a service in a row.
    pub restarts: u32,
    /// Attempts in a row that were lost soon after they started.
    pub losses: u32,
    /// Reservations at home that it gave up in order to borrow, since it last started there.
    pub forfeits: u32,
    /// Times that it went back in line at its time limit.
    pub requeues: u32,
}

/// A job's place in a line whose order ranks no owners. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: Reverse<Priority>,
    /// The queue's order gives this.
    pub key: u64,
    /// Ids sort by arrival.
    pub job: JobId,
}

/// What the orders of a job's queues make of it. The cell works this out from the layout, so it is not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OrderKeys {
    /// Its key in its own queue.
    pub at_home: u64,
    /// Its key in `shared`, when it borrows.
    pub as_guest: u64,
    /// It may reserve no nodes before this.
    pub reserves_from: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub id: JobId,
    /// Stored once for a whole array.
    pub spec: Arc<JobSpec>,
    /// Counts its changes, so that a client can wait for the next.
    pub revision: u32,
    /// Always `medium` in an allocation without queues.
    pub priority: Priority,
    pub order: OrderKeys,
    /// It has waited for as long as its queue's order asks before it may reserve nodes.
    pub is_of_age: bool,
    pub held: bool,
    /// An array member kept out of line by the array's limit.
    pub parked: bool,
    pub waits_for: Vec<Dependency>,
    pub not_before: Option<Time>,
    pub delay_wait: Option<Box<DelayWait>>,
    /// When it first passed up a place, since it last started.
    pub delayed_since: Option<Time>,
    pub claim: Option<Box<Claim>>,
    pub reservation: Option<Box<Reservation>>,
    /// The latest [`Job::ATTEMPTS_KEPT`].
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

    /// The attempt that holds room now.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.result.is_none())
    }

    pub fn reserved_nodes(&self) -> &[ReservedNode] {
        self.reservation.as_ref().map_or(&[], |reservation| &reservation.reserved_nodes)
    }

    pub fn is_pending(&self) -> bool {
        self.ending.is_none() && self.attempt().is_none()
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

    /// The workers of the present attempt that have not ended.
    pub fn live_workers(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.attempt().into_iter().flat_map(move |attempt| {
            let live = (0..).zip(&attempt.workers).filter(|(_, worker)| worker.end().is_none());
            live.map(move |(worker, state)| (WorkerId { job: self.id, attempt: attempt.number, worker }, state))
        })
    }

    pub fn is_outside(&self) -> bool {
        matches!(self.spec.origin, Origin::External(_))
    }

    pub fn is_task(&self) -> bool {
        matches!(self.spec.origin, Origin::Task(_))
    }

    /// Our gangs keep all their room until the last worker ends. That of an outside worker is needed by its replacement.
    pub fn holds_room_for(&self, worker: &Worker) -> bool {
        !self.is_outside() || worker.end().is_none()
    }

    /// What its attempt or its claim takes.
    pub fn held(&self) -> Resources {
        let size = |worker: &Worker| self.spec.shape.groups[usize::from(worker.placement.group)].demand.size;
        match self.is_outside() && self.attempt().is_some() {
            true => self.live_workers().map(|(_, worker)| size(worker)).sum(),
            false => self.spec.shape.total(),
        }
    }

    /// Whether its last attempt was turned away by the cluster.
    pub fn was_refused(&self) -> bool {
        let mut workers = self.attempts.last().into_iter().flat_map(|attempt| &attempt.workers);
        workers.any(|worker| matches!(worker.end(), Some(WorkerEnd::Refused(_))))
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.ending.as_ref()?;
        self.attempts.last()?.result.as_ref()?.exit_code
    }

    pub fn on_preempt(&self) -> OnPreempt {
        let usual = if self.priority == Priority::SharedLow { OnPreempt::End } else { OnPreempt::Requeue };
        self.spec.on_preempt.unwrap_or(usual)
    }

    pub fn limit(&self) -> Span {
        self.spec.time_limit.unwrap_or(Span::FOREVER)
    }

    /// All the time that it has spent pending.
    pub fn wait(&self, now: Time) -> Span {
        if self.is_pending() { self.waited + (now - self.pending_since) } else { self.waited }
    }

    /// When `max_wait` ends it, if nothing changes.
    pub fn expiry(&self) -> Option<Time> {
        let at_risk = self.attempts.is_empty() && self.claim.is_none();
        self.spec.max_wait.filter(|_| at_risk).map(|wait| self.spec.submitted + wait)
    }

    /// Returns when it may begin to reserve nodes, if it may not yet.
    pub fn comes_of_age(&self) -> Option<Time> {
        self.order.reserves_from.filter(|_| !self.is_of_age)
    }

    /// Moves all its moments but for its submission, which is in its spec.
    pub(crate) fn shift(&mut self, by: i64) {
        let mut moments = vec![&mut self.pending_since];
        moments.extend(self.not_before.iter_mut().chain(&mut self.delayed_since));
        moments.extend(self.delay_wait.iter_mut().map(|it| &mut **it).flat_map(|it| [&mut it.until, &mut it.ready]));
        moments.extend(self.claim.iter_mut().map(|it| &mut **it).flat_map(|it| [&mut it.since, &mut it.due]));
        moments.extend(self.reservation.iter_mut().flat_map(|it| &mut it.outranked));
        for Attempt { started, stop, result, .. } in &mut self.attempts {
            let ends = stop.iter_mut().map(|it| &mut it.kill_at).chain(result.iter_mut().map(|it| &mut it.at));
            moments.extend(ends.chain([started]));
        }
        moments.into_iter().for_each(|moment| *moment = moment.shifted(by));
    }

    /// When its open attempt is to be warned of its time limit, if that is still to come.
    pub fn warning_due(&self) -> Option<Time> {
        let attempt = self.attempt().filter(|attempt| !attempt.warned && attempt.stop.is_none())?;
        Some(attempt.started + Span(self.spec.time_limit?.0.saturating_sub(self.spec.warning?.before.0)))
    }

    /// When it comes of age, its warning is due, or its backoff, its wait for a better place or its time limit runs out.
    pub fn alarm(&self) -> Option<Time> {
        match self.attempt() {
            None => {
                let rests_until = self.not_before.or(self.delay_wait.as_ref().map(|delay_wait| delay_wait.until));
                rests_until.into_iter().chain(self.comes_of_age()).min()
            }
            Some(attempt) => {
                let limit = self.spec.time_limit.filter(|_| attempt.stop.is_none());
                self.warning_due().or(limit.map(|limit| attempt.started + limit))
            }
        }
    }
}
