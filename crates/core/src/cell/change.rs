//! The one type by which the cell changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Cell, Dirty, NodeEvent, NodeStatus, Offer, QueueStats, StatKey, tag_of};
use crate::directive::Directive;
use crate::job::Measured;
use crate::job::*;
use crate::job::{DelayWait, PlacementDecision};
use crate::layout::Layout;
use crate::network::Survey;
use crate::{JobId, NodeId, Priority, QueueId, Time, WorkerId};

/// A job or an array that has been accepted.
#[derive(Clone, Debug)]
pub struct Submission {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub priority: Priority,
    pub held: bool,
    pub waits_for: Vec<Dependency>,
    /// An array's indices, in rising order.
    pub indices: Option<Vec<u32>>,
    pub begin: Option<Time>,
    /// How many serials after its own are set aside, as numbers for an array's members.
    pub spare_serials: u64,
}

/// One change to the cell. A copy of the cell stays equal to it by applying the same changes in order.
#[derive(Clone, Debug)]
pub enum Change {
    Submit(Submission),
    Job(JobId, JobChange),
    Node(NodeId, NodeStatus),
    Layout(Arc<Layout>),
    /// Gives a job or a whole array another spec. Its queue, groups and sizes may change only if it has never started.
    Reshape(JobId, Arc<JobSpec>),
    /// Replaces all earlier measurements of the network.
    Survey(Arc<Survey>),
    SpentBudgets(Arc<super::SpentBudgets>),
    /// Replaces the outstanding offers on the node.
    Offers(NodeId, Vec<Offer>),
}

/// One change to one job.
#[derive(Clone, Debug)]
pub enum JobChange {
    Hold(bool),
    /// Lets an array's member into line, now that the array's limit allows it.
    Admit,
    Prioritise(Priority),
    /// Gives the job this job's place by arrival.
    TakePlace(JobId),
    /// Replaces the dependencies that the job still waits for.
    Depend(Vec<Dependency>),
    EndBackoff,
    /// Has the job wait until then for another place than it has failed in, or with `None` wait no longer.
    Avoid(Option<Time>),
    /// Records that the failure of this attempt was not the job's, with the true cause, and gives back its retry.
    Excuse(u32, String),
    /// Adds a note to the open attempt.
    Note(String),
    /// Records that the job has waited long enough to reserve nodes.
    AllowReserving,
    /// Keeps the job out of line until then. With `probe`, the executor is asked whether it could launch by now.
    BackOff {
        until: Time,
        faults: u32,
        probe: bool,
    },
    /// Records why this worker is slow to leave its phase.
    Delay(u32, Box<str>),
    Claim(Option<Claim>),
    /// Sets or removes the reservation. If the job has one already, the new one keeps its stamp.
    Reserve(Option<Vec<ReservedNode>>),
    /// Records that a higher-ranked job has started on this job's reserved room.
    Outrank,
    Start(Placement),
    /// Starts the job as a guest of this shared queue.
    Borrow(QueueId, Placement),
    /// Records how the placement was chosen. It follows a start.
    RecordDecision(Box<PlacementDecision>),
    /// Takes the job out of line to wait for a better place, or with `None` puts it back.
    DelayWait(Option<Box<DelayWait>>),
    Worker(u32, Phase),
    /// Records the attempt's measured use. It wakes nobody who waits for the job.
    Measure(Box<Measured>),
    /// Warns the workers that the time limit is near.
    Warn,
    /// Moves all the job's timestamps by this many milliseconds, after the clock was stepped.
    Shift(i64),
    Stop(Stop),
    Requeue {
        result: AttemptResult,
        retry_counters: RetryCounters,
        not_before: Option<Time>,
    },
    /// Ends the job. `result` is that of the open attempt, if there is one.
    Finish {
        result: Option<AttemptResult>,
        ending: Ending,
    },
}

/// What the cell's driver must store, and then carry out.
#[derive(Clone, Debug, Default)]
pub struct Outbox {
    pub changes: Vec<(Time, Change)>,
    pub events: Vec<JobEvent>,
    pub node_events: Vec<NodeEvent>,
    pub finished: Vec<Arc<Job>>,
    pub changed_stats: BTreeSet<StatKey>,
    pub directives: Vec<Directive>,
}

impl Cell {
    /// Applies a change without checking it. It comes from the scheduler, or from the feed of the cell that this one
    /// copies.
    pub fn apply(&mut self, now: Time, change: Change) {
        match &change {
            Change::Submit(submission) => self.add_jobs(now, submission),
            Change::Job(id, change) => self.change_job(now, *id, change),
            Change::Node(node, status) => self.change_node(now, *node, status),
            Change::Reshape(root, spec) => self.reshape(*root, spec),
            Change::Survey(survey) => {
                self.survey = survey.clone();
                self.rebuild_traffic();
            }
            Change::SpentBudgets(budgets) => {
                self.spent_budgets = budgets.clone();
                self.rebuild_indexes();
            }
            Change::Offers(node, offers) => {
                if offers.is_empty() {
                    self.offers.remove(node);
                } else {
                    self.offers.insert(*node, offers.clone());
                }
                self.mark_dirty(Dirty::Node(*node));
            }
            Change::Layout(layout) => {
                let before = std::mem::replace(&mut self.layout, layout.clone());
                self.stats.resize(layout.queues.len(), QueueStats::default());
                self.statuses.resize(layout.nodes.len(), NodeStatus::default());
                self.rebuild_indexes();
                self.settle_all_use(now, &before);
            }
        }
        self.outbox.changes.push((now, change));
    }

    pub(crate) fn change(&mut self, now: Time, job: JobId, change: JobChange) {
        self.apply(now, Change::Job(job, change));
    }

    fn add_jobs(&mut self, now: Time, submission: &Submission) {
        let Submission { id, spec, priority, held, waits_for, indices, begin, spare_serials } = submission;
        self.last_serial = id.serial() + spare_serials;
        let order = self.order_keys(spec);
        let queue = spec.queue;
        let state = State::Pending;
        let event = JobEvent { at: now, job: *id, queue, state, attempt: 0, outcome: None, waited: None, note: None };
        self.outbox.events.push(event);
        self.jobs.reserve(indices.as_ref().map_or(1, Vec::len));
        let members = indices.iter().flatten().map(|&index| id.member(index));
        for (place, id) in (0..).zip(members.chain(indices.is_none().then_some(*id))) {
            let job = Job {
                id,
                spec: spec.clone(),
                revision: 0,
                priority: *priority,
                order,
                place: None,
                may_reserve: false,
                held: *held,
                parked: spec.array_limit.is_some_and(|limit| *held || place >= limit),
                waits_for: waits_for.clone(),
                not_before: *begin,
                avoids_until: None,
                delay_wait: None,
                delayed_since: None,
                claim: None,
                lost_claim_at: None,
                reservation: None,
                attempts: Vec::new(),
                retry_counters: RetryCounters::default(),
                pending_since: spec.submitted,
                waited: crate::Span::ZERO,
                ending: None,
            };
            if place == 0 {
                self.record_shape(&job, indices.as_ref().map_or(1, Vec::len));
                self.settle_use(now, &job);
            }
            self.enter(&job);
            self.ids.insert(id);
            self.jobs.insert(id, Arc::new(job));
        }
    }

    fn reshape(&mut self, root: JobId, spec: &Arc<JobSpec>) {
        let members = self.ids.range(root.span()).map(|id| self.jobs.remove(id).expect("each id has its job"));
        let members: Vec<Arc<Job>> = members.collect();
        // Members share some entries of the indexes, which go only with the last of them.
        for job in &members {
            self.withdraw(job);
        }
        for mut job in members {
            let own = Arc::make_mut(&mut job);
            own.spec = spec.clone();
            own.order = self.order_keys(spec);
            own.revision = own.revision.wrapping_add(own.is_revised_with_its_spec().into());
            self.enter(&job);
            self.jobs.insert(job.id, job);
        }
    }

    fn change_job(&mut self, now: Time, id: JobId, change: &JobChange) {
        let job = Arc::make_mut(self.jobs.get_mut(&id).expect("changes are made to live jobs"));
        if let Some(undo) = &mut self.undo {
            undo.push(Job::clone(job));
        }
        // These changes are frequent and hardly affect the indexes, so the job is not withdrawn and entered again.
        match change {
            JobChange::Delay(worker, cause) => {
                job.revision = job.revision.wrapping_add(1);
                open_attempt(job).workers[*worker as usize].delay = Some(cause.clone());
                return;
            }
            JobChange::Worker(worker, phase) if !job.is_external() || *phase == Phase::Running => {
                job.revision = job.revision.wrapping_add(1);
                let old = std::mem::replace(&mut open_attempt(job).workers[*worker as usize].phase, phase.clone());
                if old == Phase::Starting && job.state() == State::Running {
                    self.outbox.events.extend(event(now, job));
                }
                if let Some(tag) = job.spec.scheduler.as_deref().map(tag_of) {
                    self.mark_dirty(Dirty::Delegated(id, tag));
                }
                return;
            }
            JobChange::Note(note) => {
                job.revision = job.revision.wrapping_add(1);
                let notes = &mut open_attempt(job).notes;
                notes.drain(..(notes.len() + 1).saturating_sub(NOTES_KEPT));
                notes.push(note.clone());
                let note = Some(note.as_str().into());
                let event = event(now, job).map(|event| JobEvent { outcome: None, waited: None, note, ..event });
                return self.outbox.events.extend(event);
            }
            JobChange::Measure(measured) => return open_attempt(job).measured = Some(measured.clone()),
            JobChange::Reserve(reserved_nodes) => {
                self.last_stamp += 1;
                let (stamp, outranked) =
                    job.reservation.as_ref().map_or((self.last_stamp, None), |old| (old.stamp, old.outranked));
                let before = job.reservation.take().map(|old| old.reserved_nodes).unwrap_or_default();
                job.reservation = reserved_nodes
                    .clone()
                    .map(|reserved_nodes| Box::new(Reservation { stamp, outranked, reserved_nodes }));
                let after = reserved_nodes.as_deref().unwrap_or_default();
                let queue = job.spec.queue;
                let queue_key = job.queue_key();
                super::indexes::include(
                    &mut self.indexes.queues[queue.index()].reservers,
                    queue_key,
                    !job.reserved_nodes().is_empty(),
                );
                for given_up in not_among(&before, after) {
                    self.record_reserved(given_up.node, id, false);
                }
                for added in not_among(after, &before) {
                    self.record_reserved(added.node, id, true);
                }
                self.mark_dirty(Dirty::Line(queue));
                return;
            }
            _ => {}
        }
        let mut job = self.jobs.remove(&id).expect("it was there a moment ago");
        self.settle_use(now, &job);
        self.withdraw(&job);
        let own = Arc::make_mut(&mut job);
        own.revision = own.revision.wrapping_add(1);
        let (before, had_claim) = (own.state(), own.claim.is_some());
        self.mutate(now, own, change);
        if had_claim && own.claim.is_none() && own.attempts.is_empty() {
            own.lost_claim_at = Some(now);
        }
        if own.state() != before {
            self.outbox.events.extend(event(now, own));
        }
        if job.ending.is_some() {
            self.ids.remove(&id);
            self.record_run(&job);
            self.outbox.finished.push(job);
        } else {
            self.enter(&job);
            self.jobs.insert(id, job);
        }
    }

    fn mutate(&mut self, now: Time, job: &mut Job, change: &JobChange) {
        match change {
            JobChange::Hold(held) => {
                job.held = *held;
                // A held member gives up its slot under the array's limit.
                job.parked = job.spec.array_limit.is_some();
                job.claim = None;
                job.reservation = None;
                job.delay_wait = None;
            }
            JobChange::Admit => job.parked = false,
            JobChange::TakePlace(place) => {
                job.place = Some(*place).filter(|&place| place != job.id);
                job.reservation = None;
            }
            JobChange::Prioritise(priority) => {
                job.priority = *priority;
                job.claim = None;
                job.reservation = None;
            }
            JobChange::Depend(waits_for) => job.waits_for = waits_for.clone(),
            JobChange::Outrank => {
                if let Some(reservation) = &mut job.reservation {
                    reservation.outranked = Some(now);
                }
            }
            JobChange::AllowReserving => job.may_reserve = true,
            JobChange::EndBackoff => job.not_before = None,
            JobChange::Avoid(until) => job.avoids_until = *until,
            JobChange::Excuse(number, cause) => {
                let attempt = job.attempts.iter_mut().find(|attempt| attempt.number == *number);
                if let Some(result) = attempt.and_then(|attempt| attempt.result.as_mut()) {
                    result.outcome = Outcome::Lost;
                    result.cause = Some(cause.clone());
                }
                job.retry_counters.failures = job.retry_counters.failures.saturating_sub(1);
            }
            JobChange::Claim(claim) => job.claim = claim.clone().map(Box::new),
            JobChange::Start(placement) | JobChange::Borrow(_, placement) => {
                self.last_stamp += 1;
                job.waited = job.wait(now);
                job.retry_counters.forfeits = match change {
                    JobChange::Borrow(..) => job.retry_counters.forfeits + u32::from(!job.reserved_nodes().is_empty()),
                    _ => 0,
                };
                job.claim = None;
                job.reservation = None;
                job.delayed_since = None;
                job.avoids_until = None;
                let number = job.attempts.last().map_or(1, |last| last.number + 1);
                let mut workers: Vec<_> = placement
                    .iter()
                    .map(|placed| Worker { placement: placed.clone(), phase: Phase::Starting, delay: None })
                    .collect();
                if job.spec.shape.groups[0].demand.is_spread {
                    // Programs that are given a list of nodes expect it in the cluster's order.
                    workers.sort_by_key(|worker| (worker.placement.group, worker.placement.node));
                }
                if job.attempts.len() == Job::ATTEMPTS_KEPT {
                    job.attempts.remove(0);
                }
                // Most jobs have one attempt, and a list would make room for four.
                job.attempts.reserve_exact(1);
                job.attempts.push(Attempt {
                    number,
                    stamp: self.last_stamp,
                    started: now,
                    workers,
                    borrowed: if let JobChange::Borrow(shared, _) = change { Some(*shared) } else { None },
                    decision: None,
                    measured: None,
                    warned: false,
                    notes: Vec::new(),
                    stop: None,
                    result: None,
                });
                self.outbox.directives.push(Directive::Start { job: job.id, attempt: number });
            }
            JobChange::RecordDecision(decision) => open_attempt(job).decision = Some(decision.clone()),
            JobChange::DelayWait(delay_wait) => {
                job.delay_wait = delay_wait.clone();
                job.delayed_since.get_or_insert(now);
            }
            JobChange::Shift(by) => job.shift(*by),
            JobChange::Warn => {
                open_attempt(job).warned = true;
                self.outbox.directives.extend(job.live_workers().map(|(worker, _)| Directive::Warn { worker }));
            }
            JobChange::Stop(stop) => {
                if open_attempt(job).stop.replace(stop.clone()).is_none() {
                    let directives =
                        job.live_workers().map(|(worker, _)| Directive::Stop { worker, kill_at: stop.kill_at });
                    self.outbox.directives.extend(directives);
                }
            }
            JobChange::Requeue { result, retry_counters, not_before } => {
                open_attempt(job).result = Some(result.clone());
                job.retry_counters = *retry_counters;
                job.not_before = *not_before;
                job.pending_since = now;
            }
            JobChange::Finish { result, ending } => {
                job.waited = job.wait(now);
                if let Some(result) = result {
                    open_attempt(job).result = Some(result.clone());
                }
                job.claim = None;
                job.reservation = None;
                job.delay_wait = None;
                job.ending = Some(Box::new(ending.clone()));
            }
            JobChange::BackOff { until, faults, probe } => {
                job.not_before = Some(*until);
                job.retry_counters.faults = *faults;
                if *probe {
                    self.outbox.directives.push(Directive::Probe { job: job.id });
                }
            }
            JobChange::Worker(worker, phase) => {
                let worker = &mut open_attempt(job).workers[*worker as usize];
                worker.phase = phase.clone();
                worker.delay = None;
            }
            JobChange::Delay(..) | JobChange::Measure(_) | JobChange::Note(_) | JobChange::Reserve(_) => {
                unreachable!("handled without the indexes")
            }
        }
    }

    fn change_node(&mut self, now: Time, node: NodeId, status: &NodeStatus) {
        let old = std::mem::replace(&mut self.statuses[node.index()], status.clone());
        self.record_marks(node, old.marks(), false);
        self.record_marks(node, status.marks(), true);
        self.change_health(node, &old, status);
        self.record_node_events(now, node, &old, status);
        if old.takes_work() != status.takes_work() || old.quarantined_gpus().ne(status.quarantined_gpus()) {
            self.record_availability(node);
        }
        if old.down_since.is_some() && (status.down_since.is_none() || status.is_gone) {
            self.outbox.directives.extend(self.stops_due_on(node));
        }
        self.mark_dirty(Dirty::Node(node));
    }

    /// Returns the stop and kill directives that a node may have missed.
    pub(crate) fn stops_due_on(&self, node: NodeId) -> Vec<Directive> {
        let status = self.status(node);
        let lost_workers = status.lost_workers.iter().filter(|_| status.down_since.is_none() || status.is_gone);
        let stopping = self.assignments(node).iter().filter_map(|assignment| {
            let attempt = self[assignment.job].attempt()?;
            let worker = WorkerId { job: assignment.job, attempt: attempt.number, worker: assignment.worker };
            attempt.workers[assignment.worker as usize]
                .end()
                .is_none()
                .then_some((worker, attempt.stop.as_ref()?.kill_at))
        });
        let stopping = stopping.map(|(worker, kill_at)| Directive::Stop { worker, kill_at });
        lost_workers.map(|lost_worker| Directive::Kill { worker: lost_worker.worker }).chain(stopping).collect()
    }
}

/// Describes the state that a job has just entered. A job whose launch failed gets no `Running` event, even though none
/// of its workers is starting any more.
fn event(at: Time, job: &Job) -> Option<JobEvent> {
    let state = job.state();
    let last = job.attempts.last();
    let never_ran = |worker: &Worker| worker.end().is_some_and(|end| !matches!(end, WorkerEnd::Exited { .. }));
    if state == State::Running && last?.workers.iter().any(never_ran) {
        return None;
    }
    let outcome = match last {
        Some(Attempt { result: Some(result), .. }) => Some(result.outcome),
        Some(Attempt { stop: Some(stop), .. }) => match stop.cause {
            StopCause::Cancel(_) => Some(Outcome::Cancelled),
            StopCause::Evict(_) => Some(Outcome::Preempted),
            StopCause::TimeLimit | StopCause::Idle(_) => Some(Outcome::TimedOut),
            StopCause::Fault(_) => Some(Outcome::Lost),
            StopCause::Requeue(_) => Some(Outcome::Requeued),
            StopCause::Silent(_) | StopCause::Worker(_) => None,
        },
        _ => None,
    };
    let attempt = last.map_or(0, |last| last.number);
    let waited = (state == State::Starting).then(|| at - job.pending_since);
    Some(JobEvent { at, job: job.id, queue: job.spec.queue, state, attempt, outcome, waited, note: None })
}

fn open_attempt(job: &mut Job) -> &mut Attempt {
    job.attempts.last_mut().expect("this change is made only to a job that has an attempt")
}

impl Change {
    /// Returns the job or array that the change is about.
    pub fn job(&self) -> Option<JobId> {
        match self {
            Change::Submit(submission) => Some(submission.id),
            Change::Job(id, _) | Change::Reshape(id, _) => Some(*id),
            Change::Node(..) | Change::Layout(_) | Change::SpentBudgets(_) | Change::Survey(_) | Change::Offers(..) => {
                None
            }
        }
    }

    /// Whether the store keeps this change. Surveys and offers are of no use after a restart. Spent budgets are kept by
    /// whoever found them so.
    pub fn is_stored(&self) -> bool {
        !matches!(self, Change::Survey(_) | Change::SpentBudgets(_) | Change::Offers(..))
    }
}
