//! A job, and what it holds while it waits.
//!
//! The store keeps these types as JSON: add fields with defaults, and never rename one.

mod attempt;

use std::cmp::{Ordering, Reverse};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::attempt::*;
use crate::delay::{Linger, Work};
use crate::order::shortest;
use crate::refusal::{Refusal, keyword};
use crate::resources::{Demand, Resources, Shape};
use crate::{JobId, NodeId, Priority, QueueId, Span, Time, WorkerId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Job,
    Notebook,
}

/// Who made a job, and so who runs it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Submitted,
    /// Pods that someone else made, in worker order. Each runs once, and their controller decides what follows.
    Pods(Arc<[PodRef]>),
    /// Launched on an offer, under its framework's name for it. It runs there once, or not at all.
    Task(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Origin {
    pub fn pods(&self) -> &[PodRef] {
        if let Origin::Pods(pods) = self { pods } else { &[] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnPreempt {
    Requeue,
    End,
}

/// What becomes of a job whose workers have all printed nothing for so long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Silence {
    pub limit: Span,
    pub then: OnPreempt,
}

/// The user of other people's pods. Kubernetes does not record who made a pod.
pub const POD_USER: &str = "kubernetes";

/// A signal that comes ahead of the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub before: Span,
    /// Whether programs take its signal as an order to exit, so that exit code 0 does not show that the work is done.
    pub means_exit: bool,
}

/// What a submission fixed. An array's members share one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub user: String,
    pub workspace: String,
    pub kind: Kind,
    pub origin: Origin,
    /// The application master that started it, and with which it ends.
    pub parent: Option<JobId>,
    /// It gets a token with which to start children.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_master: bool,
    /// Who places it, if the planner does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<Arc<str>>,
    pub queue: QueueId,
    pub submitted: Time,
    pub shape: Arc<Shape>,
    /// What each worker's own command gets, where the shape counts sidecars and the like as well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<Box<Demand>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work: Option<Box<Work>>,
    /// The first job or array that it repeats, itself or through other copies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_of: Option<JobId>,
    /// A fingerprint, by which history knows it.
    #[serde(default)]
    pub command: u32,
    /// How long history said, at its submission, that it would run at speed 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicted: Option<Span>,
    pub time_limit: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<Warning>,
    /// How many times it may go back in line at its time limit. `None` ends it there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_requeues: Option<u32>,
    pub max_wait: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub silence: Option<Silence>,
    pub grace: Span,
    /// `None` goes by the priority.
    pub on_preempt: Option<OnPreempt>,
    /// `None` goes by the queue.
    #[serde(default)]
    pub borrow: Option<bool>,
    pub retries: u32,
    pub restart_always: bool,
    /// How many of an array's members may be in line or running at once.
    pub array_limit: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub on: JobId,
    /// `after`, as opposed to `after_any`.
    pub must_succeed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Starting,
    Running,
    Stopping,
    Succeeded,
    Failed,
    Cancelled,
    Preempted,
    TimedOut,
    Expired,
}

impl State {
    const NAMED: [(&str, State); 10] = [
        ("pending", State::Pending),
        ("starting", State::Starting),
        ("running", State::Running),
        ("stopping", State::Stopping),
        ("succeeded", State::Succeeded),
        ("failed", State::Failed),
        ("cancelled", State::Cancelled),
        ("preempted", State::Preempted),
        ("timed_out", State::TimedOut),
        ("expired", State::Expired),
    ];

    pub fn name(self) -> &'static str {
        State::NAMED[self as usize].0
    }

    pub fn has_ended(self) -> bool {
        self >= State::Succeeded
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for State {
    type Err = Refusal;
    fn from_str(word: &str) -> Result<State, Refusal> {
        keyword("state", word, &State::NAMED)
    }
}

/// A whole placement kept for a job while the jobs on it stop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub since: Time,
    pub placement: Placement,
    /// Its victims, and the jobs already stopping that it counts on.
    pub awaited: Arc<[JobId]>,
    /// Those of them that must go before it is within its limits, wherever they run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub over_limit: Vec<JobId>,
    /// When the last of them is killed, if it has not gone by then.
    pub due: Time,
    /// The shared queue, where the job holds this room as its guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub borrowed: Option<QueueId>,
}

/// A reserved node, and how many workers of each group it is meant for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub node: NodeId,
    pub workers: SmallVec<[u32; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    /// The reservation's date. Attempts with a lower stamp were already running when it was first made.
    pub stamp: u64,
    /// When a job of its priority first took its room by outranking it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outranked: Option<Time>,
    /// Empty while no nodes could hold the job. The date is kept for when some can.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Time,
    pub state: State,
    pub cause: Option<String>,
}

/// What has gone wrong so far, for retries and backoff.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strikes {
    /// Failed attempts, which alone spend `retries`.
    pub failures: u32,
    /// Launch faults in a row.
    pub faults: u32,
    /// Quick exits of a service in a row.
    pub restarts: u32,
    /// Attempts in a row that were lost soon after they started.
    pub losses: u32,
    /// Reservations at home that it gave up in order to borrow, since it last started there.
    #[serde(default)]
    pub forfeits: u32,
    /// Times that it went back in line at its time limit.
    #[serde(default)]
    pub requeues: u32,
}

/// Sorts by priority, then by the last field, which is 0 except under `shortest`, and then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn(pub Reverse<Priority>, pub JobId, pub u64);

impl Ord for Turn {
    fn cmp(&self, other: &Turn) -> Ordering {
        (self.0, self.2, self.1).cmp(&(other.0, other.2, other.1))
    }
}

impl PartialOrd for Turn {
    fn partial_cmp(&self, other: &Turn) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Stored once for a whole array.
    #[serde(skip)]
    pub spec: Arc<JobSpec>,
    /// Counts its changes, so that a client can wait for the next.
    pub revision: u32,
    /// Always `medium` in an allocation without queues.
    pub priority: Priority,
    /// Whether its own queue, and `shared`, put the shortest first. It follows from the layout.
    #[serde(skip)]
    pub is_sorted_by_size: [bool; 2],
    /// Under `shortest`, it has waited long enough to reserve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_age: bool,
    pub held: bool,
    /// An array member kept out of line by the array's limit.
    pub parked: bool,
    pub waits_for: Vec<Dependency>,
    pub not_before: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub linger: Option<Box<Linger>>,
    /// When it first passed up a place, since it last started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lingering_since: Option<Time>,
    pub claim: Option<Box<Claim>>,
    pub reservation: Option<Box<Reservation>>,
    /// The latest [`Job::ATTEMPTS_KEPT`].
    pub attempts: Vec<Attempt>,
    pub strikes: Strikes,
    pub pending_since: Time,
    /// Time spent pending before `pending_since`.
    pub waited: Span,
    pub ending: Option<Box<Ending>>,
}

impl Job {
    /// Bounds the size of a service that restarts for months.
    pub const ATTEMPTS_KEPT: usize = 1000;

    pub fn turn(&self) -> Turn {
        self.own_bid().turn()
    }

    /// The attempt that holds room now.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.verdict.is_none())
    }

    pub fn seats(&self) -> &[Seat] {
        self.reservation.as_ref().map_or(&[], |reservation| &reservation.seats)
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
        matches!(self.spec.origin, Origin::Pods(_))
    }

    pub fn is_task(&self) -> bool {
        matches!(self.spec.origin, Origin::Task(_))
    }

    /// Our gangs keep all their room until the last worker ends. An outside pod's is needed by its replacement.
    pub fn holds_room_for(&self, worker: &Worker) -> bool {
        !self.is_outside() || worker.end().is_none()
    }

    /// What its attempt or its claim takes.
    pub fn held(&self) -> Resources {
        let size = |worker: &Worker| self.spec.shape.groups[usize::from(worker.spot.group)].demand.size;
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
        self.attempts.last()?.verdict.as_ref()?.exit_code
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

    /// Under `shortest`, when it may begin to reserve nodes, if it may not yet.
    pub fn comes_of_age(&self) -> Option<Time> {
        (self.is_sorted_by_size[0] && !self.is_of_age).then(|| self.spec.submitted + shortest::RESERVES_AFTER)
    }

    /// Moves all its moments but for its submission, which is in its spec.
    pub(crate) fn shift(&mut self, by: i64) {
        let mut moments = vec![&mut self.pending_since];
        moments.extend(self.not_before.iter_mut().chain(&mut self.lingering_since));
        moments.extend(self.linger.iter_mut().map(|it| &mut **it).flat_map(|it| [&mut it.until, &mut it.ready]));
        moments.extend(self.claim.iter_mut().map(|it| &mut **it).flat_map(|it| [&mut it.since, &mut it.due]));
        moments.extend(self.reservation.iter_mut().flat_map(|it| &mut it.outranked));
        for Attempt { started, stop, verdict, .. } in &mut self.attempts {
            let ends = stop.iter_mut().map(|it| &mut it.kill_at).chain(verdict.iter_mut().map(|it| &mut it.at));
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
                let rests_until = self.not_before.or(self.linger.as_ref().map(|linger| linger.until));
                rests_until.into_iter().chain(self.comes_of_age()).min()
            }
            Some(attempt) => {
                let limit = self.spec.time_limit.filter(|_| attempt.stop.is_none());
                self.warning_due().or(limit.map(|limit| attempt.started + limit))
            }
        }
    }
}
