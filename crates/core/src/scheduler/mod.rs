//! The core's front door. A driver feeds it events, calls [`Scheduler::plan`], stores the outbox and obeys its orders.

mod control;
mod judge;
mod lifecycle;
mod nodes;
mod probes;
mod reconfigure;
mod submit;

use std::collections::BTreeSet;

pub use self::reconfigure::Upset;
pub use self::submit::{ArraySpec, Request};
use crate::cell::{Cell, JobChange, Outbox, Saved};
use crate::executor::Order;
use crate::explain::{Explainer, Reason};
use crate::job::{State, StopCause};
use crate::planner::Planner;
use crate::{JobId, NodeId, Time};

#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    cell: Cell,
    planner: Planner,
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
        self.planner.conflicts()
    }

    pub fn take_outbox(&mut self) -> Outbox {
        self.cell.take_outbox()
    }

    /// The orders that bring an executor in line with the cell, whatever it has missed.
    pub fn standing_orders(&self, now: Time) -> Vec<Order> {
        let attempts = self.cell.jobs().filter_map(|job| Some((job, job.attempt().filter(|a| a.stop.is_none())?)));
        let starts = attempts.map(|(job, attempt)| Order::Start { job: job.id, attempt: attempt.number });
        let nodes = self.cell.layout().node_ids();
        nodes.flat_map(|node| self.cell.stops_due_on(node, now)).chain(starts).collect()
    }

    /// When [`plan`](Self::plan) must next be called, if nothing happens before.
    pub fn next_deadline(&self) -> Option<Time> {
        let jobs = [self.cell.first_alarm(), self.cell.first_expiry()].into_iter().flatten().map(|(at, _)| at);
        jobs.chain(self.node_deadlines.first().map(|&(at, _)| at)).min()
    }

    /// Acts on time limits, backoffs and silent nodes that are due.
    pub fn fire_timers(&mut self, now: Time) {
        while let Some((_, id)) = self.cell.first_alarm().filter(|&(at, _)| at <= now) {
            match self.cell[id].is_pending() {
                true if self.cell[id].linger.is_some() => self.cell.change(now, id, JobChange::Linger(None)),
                true => self.end_backoff(now, id),
                false => self.cell.stop(now, id, StopCause::TimeLimit),
            }
        }
        while let Some(&(at, node)) = self.node_deadlines.first().filter(|&&(at, _)| at <= now) {
            self.node_deadlines.remove(&(at, node));
            self.lose_overdue_workers(now, node);
        }
    }

    /// Fires timers, then plans until nothing changes.
    pub fn plan(&mut self, now: Time) {
        self.fire_timers(now);
        while self.expire_one(now, |expiry| expiry < now) {}
        // A job whose wait runs out at this very moment has one last chance, and its going may give others theirs.
        self.planner.run(&mut self.cell, now);
        while self.expire_one(now, |expiry| expiry <= now) {
            self.planner.run(&mut self.cell, now);
        }
    }

    fn expire_one(&mut self, now: Time, is_due: impl Fn(Time) -> bool) -> bool {
        let Some((at, id)) = self.cell.first_expiry().filter(|&(at, _)| is_due(at)) else { return false };
        let cause = format!("it had not started within its max_wait of {}", at - self.cell[id].spec.submitted);
        self.finish(now, id, None, State::Expired, Some(cause));
        true
    }

    /// Why a job waits, or `None` if it does not. Worked out only when asked.
    pub fn explain(&mut self, id: JobId, now: Time) -> Option<Reason> {
        let job = self.cell.job(id).filter(|job| job.is_pending())?;
        Some(Explainer { cell: &self.cell, planner: &mut self.planner, job: job.own_bid(), now }.reason())
    }
}
