//! The core's front door. A driver feeds it events, calls [`Scheduler::plan`], stores the outbox and obeys its orders.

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

#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    cell: Cell,
    /// It holds only caches, which an explanation may fill without changing any state.
    planner: RefCell<Planner>,
    /// How many planners work on copies of the cell. With none, this one's own does it all.
    pool_size: usize,
    /// Of their transactions.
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

    /// Leaves planning to a [`PlannerPool`](crate::planner::Crew) of this size, or with 0 takes it back.
    pub fn leave_planning_to(&mut self, planners: usize) {
        (self.pool_size, self.planner) = (planners, RefCell::default());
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

    /// The orders that bring an executor in line with the cell, whatever it has missed.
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
            match self.cell[id].is_pending() {
                true if self.cell[id].comes_of_age().is_some_and(|at| at <= now) => {
                    self.cell.change(now, id, JobChange::ComeOfAge)
                }
                true if self.cell[id].delay_wait.is_some() => self.cell.change(now, id, JobChange::DelayWait(None)),
                true => self.end_backoff(now, id),
                // Once the limit itself has passed, as while no server ran, one signal is enough.
                false if self.cell[id].warning_due().is_some() && !self.is_past_its_limit(id, now) => {
                    self.cell.change(now, id, JobChange::Warn)
                }
                false => self.cell.stop(now, id, StopCause::TimeLimit),
            }
        }
        while let Some(&(at, node)) = self.node_deadlines.first().filter(|&&(at, _)| at <= now) {
            self.node_deadlines.remove(&(at, node));
            self.lose_overdue_workers(now, node);
        }
    }

    fn is_past_its_limit(&self, id: JobId, now: Time) -> bool {
        self.cell[id].attempt().is_some_and(|attempt| attempt.started + self.cell[id].limit() <= now)
    }

    /// Fires timers, then plans until nothing changes.
    pub fn plan(&mut self, now: Time) {
        self.fire_timers(now);
        while self.expire_one(now, |expiry| expiry < now) {}
        self.market.revoke(&mut self.cell, now);
        // A job whose wait runs out at this very moment has one last chance, and its going may give others theirs.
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
        // A last chance cannot wait for the crew.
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

    /// Why a job waits, or `None` if it does not. Worked out only when asked.
    pub fn explain(&self, id: JobId, now: Time) -> Option<Reason> {
        let job = self.cell.job(id).filter(|job| job.is_pending())?;
        let (cell, planner, has_pool) = (&self.cell, &mut *self.planner.borrow_mut(), self.pool_size > 0);
        Some(Explainer { cell, planner, job: job.in_own_queue(), now, has_pool }.reason())
    }
}
