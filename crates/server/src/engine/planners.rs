//! Planners on threads of their own.

use std::sync::mpsc as blocking;

use allot_core::cell::{Outbox, Transaction};
use allot_core::planner::{Crew, Errand, Remit, Replica};
use allot_core::{Scheduler, Time};
use tokio::sync::mpsc;

type Proposals = (usize, Vec<Transaction>);

pub struct Planners {
    crew: Crew,
    /// A thread ends when its sender is dropped.
    errands: Vec<blocking::Sender<Errand>>,
    proposals: mpsc::UnboundedReceiver<Proposals>,
    /// Received, and not yet committed.
    returned: Vec<Proposals>,
}

impl Planners {
    /// One alone needs no thread and no copy, and is left to the scheduler itself.
    pub fn start(count: usize, scheduler: &mut Scheduler) -> std::io::Result<Planners> {
        let (planners, (proposer, proposals)) = (if count > 1 { count } else { 0 }, mpsc::unbounded_channel());
        let spawn = |planner| {
            let ((sender, errands), proposer) = (blocking::channel(), proposer.clone());
            let mut replica = Replica::new(Remit { planner, planners });
            let work = move || errands.iter().try_for_each(|errand| proposer.send((planner, replica.work(errand))));
            std::thread::Builder::new().name(format!("planner {planner}")).spawn(work).map(|_| sender)
        };
        let errands = (0..planners).map(spawn).collect::<Result<_, _>>()?;
        scheduler.leave_planning_to(planners);
        Ok(Planners { crew: Crew::new(planners), errands, proposals, returned: Vec::new() })
    }

    /// For a scheduler that has been loaded afresh.
    pub fn start_over(&mut self, scheduler: &mut Scheduler) {
        self.crew.start_over();
        scheduler.leave_planning_to(self.crew.size());
    }

    /// Returns once one has come back.
    pub async fn listen(&mut self) {
        match self.proposals.recv().await {
            Some(proposals) => self.returned.push(proposals),
            None => std::future::pending().await,
        }
    }

    pub fn commit_proposals(&mut self, scheduler: &mut Scheduler, now: Time) {
        for (planner, proposals) in self.returned.drain(..).chain(std::iter::from_fn(|| self.proposals.try_recv().ok()))
        {
            self.crew.take(scheduler, now, planner, proposals);
        }
    }

    /// Whether every waiting job has had its chance at the room that there is.
    pub fn have_had_their_say(&self, scheduler: &Scheduler) -> bool {
        self.errands.is_empty() || self.crew.is_at_rest() && scheduler.cell().outbox().changes.is_empty()
    }

    /// They work while the outbox is being stored.
    pub fn follow(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time) {
        if !self.errands.is_empty() {
            for (planner, errand) in self.crew.follow(scheduler.cell(), outbox, now) {
                self.errands[planner].send(errand).expect("a planner's thread lasts as long as its sender");
            }
        }
    }
}
