//! What frameworks do with offers.

use super::Scheduler;
use crate::cell::{Action, Change, Conflict, Offer, Transaction};
use crate::job::{State, WorkerPlacement};
use crate::offers::{Answer, Market};
use crate::resources::Resources;
use crate::{JobId, NodeId, Time};

impl Scheduler {
    pub fn market(&self) -> &Market {
        &self.market
    }

    pub fn market_mut(&mut self) -> &mut Market {
        &mut self.market
    }

    /// Offers frameworks the room that the planner has left.
    pub fn make_offers(&mut self, now: Time) {
        self.market.revoke(&mut self.cell, now);
        self.market.make_offers(&mut self.cell, now);
    }

    /// Uses up a framework's offers on one node, and starts its waiting one-worker jobs on them. With no jobs, this
    /// declines them. Ids that are not of its offers there are passed over.
    pub fn answer_offers(&mut self, now: Time, answer: Answer, jobs: &[JobId]) -> Vec<Result<(), Conflict>> {
        let node = answer.node;
        let is_used = |offer: &Offer| answer.is_of(offer);
        let (used, others): (Vec<Offer>, Vec<Offer>) = self.cell.offers(node).iter().cloned().partition(is_used);
        let Some(priority) = used.first().map(|offer| offer.priority) else {
            return vec![Err(Conflict::NoRoom(node)); jobs.len()];
        };
        // Offers at other priorities may overlap these, and give way to whichever job holds the room.
        let rivals = others.iter().filter(|other| other.priority == priority).cloned().collect();
        self.cell.apply(now, Change::Offers(node, rivals));
        let mut results = Vec::new();
        let mut left = used.iter().map(|offer| offer.size).sum::<Resources>();
        for &id in jobs {
            let size = self.cell[id].held();
            let is_offered = left.covers(size);
            let result = if is_offered { self.launch(now, id, node, &used) } else { Err(Conflict::NoRoom(node)) };
            if result.is_ok() {
                left = left - size;
            }
            results.push(result);
        }
        if self.cell.offers(node) != others {
            self.cell.apply(now, Change::Offers(node, others));
        }
        self.market.note_answer(now, &answer, &used, left, results.iter().any(Result::is_ok));
        results
    }

    fn launch(&mut self, now: Time, id: JobId, node: NodeId, offers: &[Offer]) -> Result<(), Conflict> {
        let job = self.cell[id].in_own_queue();
        let free = self.cell.room(node, job.queue, &[], |_| false).and_then(|mut room| {
            let is_offered = |device: &u16| offers.iter().any(|offer| offer.gpus.contains(device));
            for (device, free) in (0..).zip(&mut room.gpus) {
                if !is_offered(&device) {
                    *free = 0;
                }
            }
            room.assign(&job.spec.shape.groups[0].demand)
        });
        let action = match free {
            Some(gpus) => Action::Accept(vec![WorkerPlacement { node, group: 0, gpus }]),
            None => Action::Claim(
                self.planner.get_mut().evict_on(&self.cell, job, node, now).ok_or(Conflict::NoRoom(node))?,
            ),
        };
        self.cell.commit(now, Transaction::own(id, action))
    }

    /// Fails a task that could not be launched on its offer.
    pub fn drop_task(&mut self, now: Time, id: JobId, conflict: Conflict) {
        self.finish(now, id, None, State::Failed, Some(format!("it could not start on its offer: {conflict}")));
    }

    /// Ends one task that has lost its claim and so can never start. Returns whether there was one.
    pub(super) fn end_stranded_task(&mut self, now: Time) -> bool {
        let Some(id) = self.cell.first_stranded() else { return false };
        self.finish(now, id, None, State::Preempted, Some("it lost its claim before it could start".to_owned()));
        true
    }
}
