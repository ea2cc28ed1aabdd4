//! Planners propose; this one function decides. It takes a gang whole or not at all.

use super::{Assignment, Cell, JobChange, QueuedJob, ReservedSlices};
use crate::delay::{Choice, Predictor};
use crate::job::DelayWait;
use crate::job::{Claim, Job, Placement, ReservedNode, Stop, StopCause, not_among};
use crate::resources::Shape;
use crate::{JobId, NodeId, Priority, QueueId, Span, Time};

/// One proposed action for one waiting job.
#[derive(Clone, Debug, PartialEq)]
pub struct Transaction {
    pub job: JobId,
    /// Whether the job acts as a guest of `shared`, and not in its own queue.
    pub borrows: bool,
    pub action: Action,
    /// The placements that were scored, best first. They are recorded with a start.
    pub choices: Vec<Choice>,
}

impl Transaction {
    /// Makes a transaction in which the job acts in its own queue.
    pub fn own(job: JobId, action: Action) -> Transaction {
        Transaction { job, borrows: false, action, choices: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Start(Placement),
    /// Starts the job on room that was offered to it earlier, whoever has joined the line since.
    Accept(Placement),
    /// Stops the victims and holds the whole placement until they are gone.
    Claim(Eviction),
    DropClaim,
    /// Reserves these nodes, so that jobs behind cannot keep this one waiting for ever.
    Reserve(Vec<ReservedNode>),
    /// Gives up the reserved nodes, but keeps the reservation's stamp.
    DropReservation,
    /// Takes the job out of line for a while, to wait for a better place.
    DelayWait(DelayWait),
}

/// A placement, and the jobs that must make way for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    pub placement: Placement,
    /// The jobs that must leave it: running ones to evict, stopping ones to wait for, and claimants to displace.
    pub leaving: Vec<JobId>,
    /// The jobs in `leaving` that must go for this job to be within its limits, whether or not they are in its way.
    pub over_limit: Vec<JobId>,
}

/// Why a transaction was turned down. The cell is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("the job is not waiting in line")]
    NotInLine,
    #[error("the placement does not match the job's workers and the cell's nodes")]
    Malformed,
    #[error("a job ahead must start first")]
    OutOfTurn,
    #[error("the job's workspace or user is at a limit")]
    LimitReached,
    #[error("a job that borrows must use some of another queue's capacity, and reserves nothing")]
    NotBorrowing,
    #[error("a node lacks the room, has it reserved, or does not suit the job")]
    NoRoom(NodeId),
    #[error("job {0} may not be evicted by this job")]
    NotEvictable(JobId),
    #[error("job {0} is not in the placement's way")]
    NeedlessVictim(JobId),
    #[error("a job that has a claim picks no further victims")]
    AlreadyClaimed,
    #[error("the job's workers must be closer together")]
    Scattered,
    #[error("the job may not wait so long for a better place")]
    DelayTooLong,
    #[error("the job would take its scheduler past its cap")]
    OverCap,
    #[error("a node has changed since the version that the transaction names")]
    Changed(NodeId),
    #[error("another placement of the same transaction met a conflict")]
    Aborted,
}

impl Conflict {
    pub fn code(self) -> &'static str {
        match self {
            Conflict::NotInLine | Conflict::AlreadyClaimed => "not_waiting",
            Conflict::Malformed | Conflict::NotBorrowing | Conflict::DelayTooLong => "malformed",
            Conflict::OutOfTurn => "out_of_turn",
            Conflict::LimitReached => "limit_reached",
            Conflict::NoRoom(_) => "no_room",
            Conflict::NotEvictable(_) => "not_evictable",
            Conflict::NeedlessVictim(_) => "needless_victim",
            Conflict::Scattered => "scattered",
            Conflict::OverCap => "over_cap",
            Conflict::Changed(_) => "changed",
            Conflict::Aborted => "aborted",
        }
    }
}

impl Cell {
    /// Checks a transaction against the cell as it is now, and applies it if it keeps every rule.
    pub fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        let Transaction { job: id, borrows, action, choices } = transaction;
        let job = self.job(id).filter(|job| job.is_pending()).ok_or(Conflict::NotInLine)?;
        let job = match action {
            Action::DropClaim | Action::DropReservation => job.standing(),
            _ => self.queued_jobs(job).find(|queued| queued.is_guest() == borrows).ok_or(Conflict::NotInLine)?,
        };
        let mut outranked = Vec::new();
        let mut decision = None;
        let on_offer = matches!(action, Action::Accept(_));
        let change = match action {
            Action::Start(placement) | Action::Accept(placement) => {
                // A claimant starts on its claim whoever is ahead.
                let on_claim = on_offer || job.claim.as_ref().is_some_and(|claim| claim.placement == placement);
                self.check_order_and_shape(job, &placement, on_claim, now)?;
                if self.limit_reached(job).is_some() || self.awaits_room_under_limit(&job) {
                    return Err(Conflict::LimitReached);
                }
                let reserved_slices =
                    if on_claim { ReservedSlices::default() } else { self.reserved_under(job, &placement, now, now) };
                self.check_fit(job, &placement, &reserved_slices, |_| false).map_err(Conflict::NoRoom)?;
                if !on_claim && self.is_at_home(job, &placement, |_| false) {
                    return Err(Conflict::NotBorrowing);
                }
                outranked = self.outranked_by(job, &placement);
                if !choices.is_empty() || job.spec.work.is_some() {
                    let nodes: Vec<NodeId> = placement.iter().map(|placed| placed.node).collect();
                    decision = Some(Predictor::new(self, job, now).decision(&nodes, &choices));
                }
                match job.borrowed() {
                    Some(shared) => JobChange::Borrow(shared, placement),
                    None => JobChange::Start(placement),
                }
            }
            Action::Claim(eviction) => {
                self.check_eviction(job, &eviction, now)?;
                self.evict_for(id, job.borrowed(), eviction, now)
            }
            Action::Reserve(reserved_nodes) => {
                self.check_reserved_nodes(job, &reserved_nodes)?;
                JobChange::Reserve(Some(reserved_nodes))
            }
            Action::DelayWait(delay_wait) => {
                self.check_delay_wait(job, &delay_wait, now)?;
                JobChange::DelayWait(Some(delay_wait.into()))
            }
            Action::DropClaim => JobChange::Claim(None),
            Action::DropReservation => JobChange::Reserve(Some(Vec::new())),
        };
        self.change(now, id, change);
        if let Some(decision) = decision {
            self.change(now, id, JobChange::RecordDecision(decision.into()));
        }
        for other in outranked {
            self.change(now, other, JobChange::Outrank);
        }
        Ok(())
    }

    /// Checks that the placement is of this job, and that it is the job's turn.
    fn check_order_and_shape(
        &self,
        job: QueuedJob,
        placement: &Placement,
        on_claim: bool,
        now: Time,
    ) -> Result<(), Conflict> {
        if !self.is_in_line(&job) || job.is_past_expiry(now) {
            return Err(Conflict::NotInLine);
        }
        let expected = job.spec.shape.each_worker().map(|(group, _)| group);
        let known = placement.iter().all(|placed| placed.node.index() < self.layout.nodes.len());
        if !known || !placement.iter().map(|placed| placed.group).eq(expected) {
            return Err(Conflict::Malformed);
        }
        if !self.network.is_one_domain(&job.spec.shape, placement.iter().map(|placed| placed.node)) {
            return Err(Conflict::Scattered);
        }
        if !on_claim && !self.layout.backfills(job.queue) && self.blocker(job).is_some() {
            return Err(Conflict::OutOfTurn);
        }
        Ok(())
    }

    /// Checks that the `over_limit` victims may be evicted, that each is needed, and that together they are enough.
    fn check_relief(&self, job: QueuedJob, Eviction { leaving, over_limit, .. }: &Eviction) -> Result<(), Conflict> {
        if over_limit.is_empty() {
            return self.limit_reached(job).map_or(Ok(()), |_| Err(Conflict::LimitReached));
        }
        for &id in over_limit {
            if job.is_guest()
                || !leaving.contains(&id)
                || !self.job(id).is_some_and(|victim| self.yields_under_limit(victim, job))
            {
                return Err(Conflict::NotEvictable(id));
            }
        }
        let without = |spared: JobId| over_limit.iter().copied().filter(|&id| id != spared).collect::<Vec<_>>();
        if let Some(&id) = over_limit.iter().find(|&&id| self.is_within_limits_without(job, &without(id))) {
            return Err(Conflict::NeedlessVictim(id));
        }
        self.is_within_limits_without(job, over_limit).then_some(()).ok_or(Conflict::LimitReached)
    }

    fn check_eviction(&self, job: QueuedJob, eviction: &Eviction, now: Time) -> Result<(), Conflict> {
        let Eviction { placement, leaving, over_limit } = eviction;
        if job.claim.is_some() {
            return Err(Conflict::AlreadyClaimed);
        }
        self.check_order_and_shape(job, placement, false, now)?;
        self.check_relief(job, eviction)?;
        if leaving.is_empty() || !leaving.is_sorted_by(|a, b| a < b) {
            return Err(Conflict::Malformed);
        }
        let reserved_slices = self.reserved_under(job, placement, now, self.gone_by(leaving, now));
        let is_leaving = |assignment: &Assignment| leaving.binary_search(&assignment.job).is_ok();
        self.check_fit(job, placement, &reserved_slices, is_leaving).map_err(Conflict::NoRoom)?;
        if self.is_at_home(job, placement, is_leaving) {
            return Err(Conflict::NotBorrowing);
        }
        for &id in leaving.iter().filter(|id| !over_limit.contains(id)) {
            let workers = placement.iter().filter(|placed| self.assignments_by(id, placed.node).next().is_some());
            let workers: Vec<_> = workers.collect();
            if self
                .check_fit(job, workers.iter().copied(), &reserved_slices, |assignment| {
                    assignment.job != id && is_leaving(assignment)
                })
                .is_ok()
            {
                return Err(Conflict::NeedlessVictim(id));
            }
            let mut victim_assignments = self.assignments_by(id, workers[0].node);
            if !self.layout.allocation_of(job.queue).has_queues()
                || !victim_assignments.all(|assignment| self.yields_to(assignment, job))
            {
                return Err(Conflict::NotEvictable(id));
            }
        }
        Ok(())
    }

    /// Stops or displaces the jobs that must leave, and returns the claim to record.
    fn evict_for(
        &mut self,
        id: JobId,
        borrowed: Option<QueueId>,
        Eviction { placement, leaving, over_limit }: Eviction,
        now: Time,
    ) -> JobChange {
        let due = self.gone_by(&leaving, now);
        let (displaced, awaited): (Vec<JobId>, Vec<JobId>) =
            leaving.iter().partition(|&&other| self[other].is_pending());
        for other in displaced {
            self.change(now, other, JobChange::Claim(None));
        }
        for &victim in &awaited {
            self.stop(now, victim, StopCause::Evict(Some(id)));
        }
        JobChange::Claim(Some(Claim { since: now, placement, awaited: awaited.into(), over_limit, due, borrowed }))
    }

    fn check_delay_wait(&self, job: QueuedJob, delay_wait: &DelayWait, now: Time) -> Result<(), Conflict> {
        if !self.is_in_line(&job) {
            return Err(Conflict::NotInLine);
        }
        if delay_wait.until <= now || delay_wait.until > now + self.delay_left(job, now) {
            return Err(Conflict::DelayTooLong);
        }
        let known = delay_wait.nodes.iter().all(|node| node.index() < self.layout.nodes.len());
        known.then_some(()).ok_or(Conflict::Malformed)
    }

    fn check_reserved_nodes(&self, job: QueuedJob, reserved_nodes: &[ReservedNode]) -> Result<(), Conflict> {
        if !self.is_in_line(&job) {
            return Err(Conflict::NotInLine);
        }
        if job.is_guest() {
            return Err(Conflict::NotBorrowing);
        }
        let shape = &job.spec.shape;
        let reserved_workers = |group: usize| {
            reserved_nodes.iter().map(|reserved_node| reserved_node.workers.get(group).copied()).sum::<Option<u32>>()
        };
        if !shape.groups.iter().enumerate().all(|(number, group)| reserved_workers(number) == Some(group.workers)) {
            return Err(Conflict::Malformed);
        }
        if !reserved_nodes.is_sorted_by(|a, b| a.node < b.node) {
            return Err(Conflict::Malformed);
        }
        // A large gang exchanges its nodes one at a time, and the planner looks after those that it has already.
        let mut added = not_among(reserved_nodes, job.reserved_nodes());
        if let Some(reserved_node) = added.find(|reserved_node| !self.reserved_node_is_usable(job, reserved_node)) {
            return Err(Conflict::NoRoom(reserved_node.node));
        }
        self.network
            .is_one_domain(shape, reserved_nodes.iter().map(|reserved_node| reserved_node.node))
            .then_some(())
            .ok_or(Conflict::Scattered)
    }

    /// Whether a node takes work, and would hold one of the job's workers if it were empty.
    pub fn takes_a_worker(&self, job: QueuedJob, node: NodeId) -> bool {
        self.takes_a_worker_of(job.queue, &job.spec.shape, node)
    }

    pub(crate) fn takes_a_worker_of(&self, queue: QueueId, shape: &Shape, node: NodeId) -> bool {
        let room = self.queue(queue).available.room(node);
        let takes =
            |demand| room.is_some_and(|room| room.fits(demand)) && self.layout[node].machine.suits(shape, demand);
        shape.groups.iter().any(|group| takes(&group.demand))
    }

    /// Whether a reserved node takes work, and would hold the workers meant for it if it were empty.
    pub fn reserved_node_is_usable(&self, job: QueuedJob, reserved_node: &ReservedNode) -> bool {
        let room = self.queue(job.queue).available.room(reserved_node.node);
        let shape = &job.spec.shape;
        room.is_some_and(|room| {
            room.holds(shape, &reserved_node.workers)
                && self.layout[reserved_node.node].machine.suits_reserved_node(shape, &reserved_node.workers)
        })
    }

    /// Returns the time between a job's stop signal and SIGKILL.
    pub fn grace(&self, job: &Job) -> Span {
        job.spec.grace.min(self.layout.max_grace(job.standing().queue))
    }

    pub(crate) fn eviction_grace(&self, job: &Job) -> Span {
        if job.priority == Priority::SharedLow { Span::ZERO } else { self.grace(job) }
    }

    /// Returns when the last of these jobs would be killed, if the running ones were evicted now.
    pub fn gone_by(&self, leaving: &[JobId], now: Time) -> Time {
        let running = leaving.iter().filter_map(|&id| self.job(id)).filter_map(|job| Some((job, job.attempt()?)));
        let kills = running
            .map(|(job, attempt)| attempt.stop.as_ref().map_or(now + self.eviction_grace(job), |stop| stop.kill_at));
        kills.fold(now, Time::max)
    }

    /// Begins to stop a job's attempt. An attempt that is already stopping keeps its deadline, and only a user's
    /// request, or a fault that explains a worker's failure, changes its cause. Nothing replaces a cancel.
    pub(crate) fn stop(&mut self, now: Time, id: JobId, cause: StopCause) {
        let job = &self[id];
        let kill_at = match (job.attempt().and_then(|attempt| attempt.stop.as_ref()), &cause) {
            (None, StopCause::Evict(_)) => now + self.eviction_grace(job),
            (None, _) => now + self.grace(job),
            (Some(Stop { cause: StopCause::Cancel(_), .. }), _) => return,
            (Some(earlier), StopCause::Cancel(_) | StopCause::Requeue(_)) => earlier.kill_at,
            (Some(Stop { cause: StopCause::Worker(_), kill_at }), StopCause::Fault(_)) => *kill_at,
            (Some(_), _) => return,
        };
        self.change(now, id, JobChange::Stop(Stop { cause, kill_at }));
    }
}
