//! The core's entry point. A driver feeds it events, calls [`Scheduler::plan`], stores the outbox and carries out its
//! directives.

mod clock;
mod control;
mod judge;
mod lifecycle;
mod nodes;
mod offers;
mod probes;
mod reconfigure;
mod submit;
mod transact;
mod update;

use std::cell::RefCell;
use std::collections::BTreeSet;

pub use self::reconfigure::Impact;
pub use self::submit::{ArraySpec, Request};
pub use self::transact::{Accepted, Proposal, TransactionOptions};
use crate::cell::{Cell, Conflict, JobChange, Outbox, Saved, Transaction};
use crate::directive::Directive;
use crate::explain::{Explainer, Reason};
use crate::index::RoomIndex;
use crate::job::{State, StopCause};
use crate::offers::Market;
use crate::planner::{Horizon, Planner, Shard};
use crate::{JobId, NodeId, QueueId, Time};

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
    market: Market,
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
        let attempts = || self.cell.jobs().filter_map(|job| Some((job, job.attempt().filter(|a| a.stop.is_none())?)));
        let warned = attempts().filter(|(_, attempt)| attempt.warned).flat_map(|(job, _)| job.live_workers());
        let warnings = warned.map(|(worker, _)| Directive::Warn { worker });
        let starts = attempts().map(|(job, attempt)| Directive::Start { job: job.id, attempt: attempt.number });
        let nodes = self.cell.layout().node_ids();
        nodes.flat_map(|node| self.cell.stops_due_on(node)).chain(starts).chain(warnings).collect()
    }

    /// When [`plan`](Self::plan) must next be called, if nothing happens before.
    pub fn next_deadline(&self) -> Option<Time> {
        let jobs = [self.cell.first_alarm(), self.cell.first_expiry()].into_iter().flatten().map(|(at, _)| at);
        jobs.chain(self.node_deadlines.first().map(|&(at, _)| at)).chain(self.market.next_deadline()).min()
    }

    /// Acts on time limits, backoffs and silent nodes that are due.
    pub fn fire_timers(&mut self, now: Time) {
        while let Some((_, id)) = self.cell.first_alarm().filter(|&(at, _)| at <= now) {
            let job = &self.cell[id];
            if job.is_pending() {
                if job.may_reserve_at().is_some_and(|at| at <= now) {
                    self.cell.change(now, id, JobChange::AllowReserving);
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
    }

    fn is_past_its_limit(&self, id: JobId, now: Time) -> bool {
        self.cell[id].attempt().is_some_and(|attempt| attempt.started + self.cell[id].time_limit() <= now)
    }

    /// Fires timers, then plans until nothing changes.
    pub fn plan(&mut self, now: Time) {
        self.fire_timers(now);
        while self.expire_one(now, |expiry| expiry < now) {}
        self.market.revoke(&mut self.cell, now);
        // A job whose `max_wait` runs out at this very moment has one last chance, and its expiry may let others start.
        self.run_planner(now);
        while self.market.revoke(&mut self.cell, now)
            || self.expire_one(now, |expiry| expiry <= now)
            || self.end_stranded_task(now)
        {
            self.run_planner(now);
        }
    }

    fn run_planner(&mut self, now: Time) {
        if self.pool_size == 0 {
            return self.planner.get_mut().run(&mut self.cell, now);
        }
        // A job that is about to expire cannot wait for the pool, so its shard is planned here.
        let mut planned = Vec::new();
        let due = |cell: &Cell| cell.first_expiry().filter(|&(at, _)| at <= now).map(|(_, id)| id);
        while let Some(shard) = due(&self.cell).map(|id| Shard::of(&self.cell[id], self.pool_size))
            && !planned.contains(&shard)
        {
            self.plan_for(shard, now);
            planned.push(shard);
        }
    }

    fn expire_one(&mut self, now: Time, is_due: impl Fn(Time) -> bool) -> bool {
        let Some((at, id)) = self.cell.first_expiry().filter(|&(at, _)| is_due(at)) else { return false };
        let cause = format!("it had not started within its max_wait of {}", at - self.cell[id].spec.submitted);
        self.finish(now, id, None, State::Expired, Some(cause));
        true
    }

    /// Returns why a job waits, or `None` if it does not. The reason is worked out only when asked for.
    pub fn explain(&self, id: JobId, now: Time) -> Option<Reason> {
        let job = self.cell.job(id).filter(|job| job.is_pending())?;
        let cell = &self.cell;
        let planner = &mut *self.planner.borrow_mut();
        let has_pool = self.pool_size > 0;
        Some(Explainer { cell, planner, job: job.in_own_queue(), now, has_pool }.reason())
    }
}
