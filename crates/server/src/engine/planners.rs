//! Planners on threads of their own.

use std::sync::mpsc as blocking;

use allot_core::cell::{Outbox, Transaction};
use allot_core::planner::{PlannerPool, PlannerUpdate, Replica, Shard};
use allot_core::{Scheduler, Time};
use tokio::sync::mpsc;

type Proposals = (usize, Vec<Transaction>);

pub struct Planners {
    pool: PlannerPool,
    /// A thread ends when its sender is dropped.
    updates: Vec<blocking::Sender<PlannerUpdate>>,
    proposals: mpsc::UnboundedReceiver<Proposals>,
    /// Proposals that have been received but not yet committed.
    received: Vec<Proposals>,
}

impl Planners {
    /// Starts `count` planner threads. A single planner needs no thread and no replica, so the scheduler then plans by
    /// itself.
    pub fn start(count: usize, scheduler: &mut Scheduler) -> std::io::Result<Planners> {
        let planners = if count > 1 { count } else { 0 };
        let (proposer, proposals) = mpsc::unbounded_channel();
        let spawn = |planner| {
            let (sender, updates) = blocking::channel();
            let proposer = proposer.clone();
            let mut replica = Replica::new(Shard { planner, planners });
            let work = move || updates.iter().try_for_each(|update| proposer.send((planner, replica.work(update))));
            std::thread::Builder::new().name(format!("planner {planner}")).spawn(work).map(|_| sender)
        };
        let updates = (0..planners).map(spawn).collect::<Result<_, _>>()?;
        scheduler.leave_planning_to(planners);
        Ok(Planners { pool: PlannerPool::new(planners), updates, proposals, received: Vec::new() })
    }

    /// Resets the planners after the scheduler has been reloaded.
    pub fn start_over(&mut self, scheduler: &mut Scheduler) {
        self.pool.start_over();
        scheduler.leave_planning_to(self.pool.size());
    }

    /// Waits until a planner sends proposals.
    pub async fn listen(&mut self) {
        match self.proposals.recv().await {
            Some(proposals) => self.received.push(proposals),
            None => std::future::pending().await,
        }
    }

    pub fn commit_proposals(&mut self, scheduler: &mut Scheduler, now: Time) {
        for (planner, proposals) in self.received.drain(..).chain(std::iter::from_fn(|| self.proposals.try_recv().ok()))
        {
            self.pool.take(scheduler, now, planner, proposals);
        }
    }

    /// Whether every waiting job has had its chance at the room that there is.
    pub fn are_caught_up(&self, scheduler: &Scheduler) -> bool {
        self.updates.is_empty() || self.pool.is_idle() && scheduler.cell().outbox().changes.is_empty()
    }

    /// Sends the outbox's changes to the planners, which work while the outbox is being stored.
    pub fn follow(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time) {
        if !self.updates.is_empty() {
            for (planner, update) in self.pool.follow(scheduler.cell(), outbox, now) {
                self.updates[planner].send(update).expect("a planner's thread lasts as long as its sender");
            }
        }
    }
}
