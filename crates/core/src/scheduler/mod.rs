//! The core's entry point. A driver feeds it events, calls [`Scheduler::plan`], stores the outbox and carries out its
//! directives.

mod clock;
mod control;
mod evidence;
mod judge;
mod learning;
mod lifecycle;
mod nodes;
mod offers;
mod probes;
mod quarantine;
mod reconfigure;
mod submit;
mod transact;
mod update;

use std::cell::RefCell;
use std::collections::BTreeSet;

pub use self::reconfigure::Impact;
pub use self::submit::{ArraySpec, DEFAULT_GRACE, Request};
pub use self::transact::{Accepted, Proposal, TransactionOptions};
use crate::cell::{Cell, Conflict, JobChange, Outbox, Saved, Transaction};
use crate::directive::Directive;
use crate::explain::{Explainer, Reason, ReasonsByShape};
use crate::index::RoomIndex;
use crate::job::{State, StopCause};
use crate::offers::Market;
use crate::planner::{Horizon, Planner, Shard, Turn};
use crate::{JobId, NodeId, QueueId, Time};

/// Storing the ends of this many jobs takes about as long as a turn of planning does.
pub const ENDINGS_IN_A_TURN: usize = 500;

/// A cell, with the planner and the timers that act on it.
#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    cell: Cell,
    /// The planner holds only caches, which an explanation may fill without changing any state.
    planner: RefCell<Planner>,
    /// How many planners work on copies of the cell. With none, `planner` does all the planning.
    pool_size: usize,
    /// How many of the pool's transactions have been turned down.
    pool_conflicts: u64,
    /// Whether planning was cut short, and has yet to be taken up again.
    is_unfinished: bool,
    market: Market,
    evidence: evidence::Evidence,
    /// The jobs that nodes were last asked for.
    scaling_up: BTreeSet<JobId>,
    /// When to look for lost workers on nodes that are down.
    node_deadlines: BTreeSet<(Time, NodeId)>,
}

impl Scheduler {
    /// Loads state. No old decision is made again.
    pub fn restore(saved: Saved) -> Scheduler {
        let mut scheduler = Scheduler { cell: Cell::restore(saved), ..Scheduler::default() };
        scheduler.watch_down_nodes();
        scheduler
    }

    pub fn cell(&self) -> &Cell {
        &self.cell
    }

    pub fn conflicts(&self) -> u64 {
        self.planner.borrow().conflicts() + self.pool_conflicts
    }

    /// Leaves planning to a [`PlannerPool`](crate::planner::PlannerPool) of this size, or with 0 takes it back.
    pub fn leave_planning_to(&mut self, planners: usize) {
        self.pool_size = planners;
        self.is_unfinished = false;
        self.planner = RefCell::default();
    }

    pub(crate) fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        self.cell.commit(now, transaction).inspect_err(|_| self.pool_conflicts += 1)
    }

    pub(crate) fn plan_for(&mut self, shard: Shard, now: Time) {
        self.planner.get_mut().run_for(shard, &mut self.cell, now);
    }

    /// What is free in a queue, node by node.
    pub fn free_rooms(&mut self, queue: QueueId, now: Time) -> &RoomIndex {
        self.planner.get_mut().rooms(&self.cell, queue, Horizon::Now, now)
    }

    pub fn take_outbox(&mut self) -> Outbox {
        self.cell.take_outbox()
    }

    /// Returns the directives that bring an executor in line with the cell, whatever it has missed.
    pub fn standing_directives(&self) -> Vec<Directive> {
        let attempts =
            || self.cell.started_jobs().filter_map(|job| Some((job, job.attempt().filter(|a| a.stop.is_none())?)));
        let warned = attempts().filter(|(_, attempt)| attempt.warned).flat_map(|(job, _)| job.live_workers());
        let warnings = warned.map(|(worker, _)| Directive::Warn { worker });
        let starts = attempts().map(|(job, attempt)| Directive::Start { job: job.id, attempt: attempt.number });
        let nodes = self.cell.layout().node_ids();
        nodes.flat_map(|node| self.cell.stops_due_on(node)).chain(starts).chain(warnings).collect()
    }

    /// When [`plan`](Self::plan) must next be called, if nothing happens before.
    pub fn next_deadline(&self) -> Option<Time> {
        if self.is_unfinished {
            return Some(Time(0));
        }
        let jobs = [self.cell.first_alarm(), self.cell.first_expiry()].into_iter().flatten().map(|(at, _)| at);
        let nodes = self.node_deadlines.first().copied().into_iter().chain(self.cell.first_health_alarm());
        jobs.chain(nodes.map(|(at, _)| at)).chain(self.market.next_deadline()).min()
    }

    /// Acts on time limits, backoffs, quarantines and silent nodes that are due.
    pub fn fire_timers(&mut self, now: Time) {
        while let Some((_, id)) = self.cell.first_alarm().filter(|&(at, _)| at <= now) {
            let job = &self.cell[id];
            if job.is_pending() {
                if job.may_reserve_at().is_some_and(|at| at <= now) {
                    self.cell.change(now, id, JobChange::AllowReserving);
                } else if job.avoids_until.is_some_and(|at| at <= now) {
                    self.review_avoidance(now, id);
                } else if job.delay_wait.is_some() {
                    self.cell.change(now, id, JobChange::DelayWait(None));
                } else {
                    self.end_backoff(now, id);
                }
            } else if job.warning_due().is_some() && !self.is_past_its_limit(id, now) {
                self.cell.change(now, id, JobChange::Warn);
            } else {
                // If the limit itself passed before the warning was sent, as while no server ran, one signal is enough.
                self.cell.stop(now, id, StopCause::TimeLimit);
            }
        }
        while let Some(&(at, node)) = self.node_deadlines.first().filter(|&&(at, _)| at <= now) {
            self.node_deadlines.remove(&(at, node));
            self.lose_overdue_workers(now, node);
        }
        while let Some((_, node)) = self.cell.first_health_alarm().filter(|&(at, _)| at <= now) {
            self.review_suspicions(now, node);
            self.advance_quarantines(now, node);
        }
    }

    fn is_past_its_limit(&self, id: JobId, now: Time) -> bool {
        self.cell[id].attempt().is_some_and(|attempt| attempt.started + self.cell[id].time_limit() <= now)
    }

    /// Fires timers, then plans until nothing changes.
    pub fn plan(&mut self, now: Time) {
        self.plan_until(now, &|| false);
    }

    /// Like [`plan`](Self::plan), but it may stop once `is_time_up`, and go on at the next call. Returns whether it has
    /// finished.
    pub fn plan_until(&mut self, now: Time, is_time_up: &dyn Fn() -> bool) -> bool {
        self.take_turn(now, is_time_up, usize::MAX)
    }

    /// Like [`plan_until`](Self::plan_until), but no more than so many waiting jobs expire. The rest cannot start, and
    /// make the next turn due at once.
    pub fn take_turn(&mut self, now: Time, is_time_up: &dyn Fn() -> bool, mut endings: usize) -> bool {
        self.fire_timers(now);
        while self.expire_one(now, &mut endings, |expiry| expiry < now) {}
        self.market.revoke(&mut self.cell, now);
        // A job whose `max_wait` runs out at this very moment has one last chance, and its expiry may let others start.
        self.run_planner(now, is_time_up);
        while self.market.revoke(&mut self.cell, now)
            || self.expire_one(now, &mut endings, |expiry| expiry <= now)
            || self.end_stranded_task(now)
        {
            self.run_planner(now, is_time_up);
        }
        !self.is_unfinished
    }

    fn run_planner(&mut self, now: Time, is_time_up: &dyn Fn() -> bool) {
        if self.pool_size == 0 {
            let mut turn = Turn { cell: &mut self.cell, now, is_time_up, commits: 0 };
            self.is_unfinished = !self.planner.get_mut().run(&mut turn, now);
            return;
        }
        // A job that is about to expire cannot wait for the pool, so its shard is planned here.
        let mut planned = Vec::new();
        while let Some(shard) = self.cell.expiring_at(now).map(|id| Shard::of(&self.cell[id], self.pool_size))
            && !planned.contains(&shard)
        {
            self.plan_for(shard, now);
            planned.push(shard);
        }
    }

    fn expire_one(&mut self, now: Time, allowed: &mut usize, is_due: impl Fn(Time) -> bool) -> bool {
        let Some((_, id)) = self.cell.first_expiry().filter(|&(at, _)| *allowed > 0 && is_due(at)) else {
            return false;
        };
        *allowed -= 1;
        let spec = &self.cell[id].spec;
        let max_wait = spec.max_wait.unwrap_or_default();
        let (state, cause) = match &spec.cancel_cause {
            Some(cause) => (State::Cancelled, cause.to_string()),
            None => (State::Expired, format!("it had not started within its max_wait of {max_wait}")),
        };
        self.finish(now, id, None, state, Some(cause));
        true
    }

    /// Returns why a job waits, or `None` if it does not. The reason is worked out only when asked for.
    pub fn explain(&self, id: JobId, now: Time) -> Option<Reason> {
        self.explainer(now)(id)
    }

    /// Returns [`explain`](Self::explain) for many jobs. It goes through the nodes only once for each shape.
    pub fn explainer(&self, now: Time) -> impl FnMut(JobId) -> Option<Reason> {
        let cell = &self.cell;
        let mut by_shape = ReasonsByShape::default();
        move |id| {
            let job = cell.job(id).filter(|job| job.is_pending())?.in_own_queue();
            let planner = &mut *self.planner.borrow_mut();
            let planning_lags = self.pool_size > 0 || self.is_unfinished;
            let is_scaling_up = self.scaling_up.contains(&id);
            Some(Explainer { cell, planner, by_shape: &mut by_shape, job, now, planning_lags, is_scaling_up }.reason())
        }
    }

    /// Returns the nodes that waiting jobs need an autoscaler to add, and notes which jobs those are.
    pub fn ask_for_nodes(&mut self) -> Vec<crate::cell::Ask> {
        let growth = self.cell.growth();
        self.scaling_up = growth.jobs;
        growth.asks
    }

    /// Gives allocations and queues the sizes that format 1 did not keep, where those can be known.
    pub fn recall_sizes(&mut self, now: Time, file: Option<&crate::layout::ClusterSpec>) -> Result<(), crate::Refusal> {
        self.reconfigure(now, self.cell.layout().with_sizes_recalled(file), false).map(drop)
    }
}
