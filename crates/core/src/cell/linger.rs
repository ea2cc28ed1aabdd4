//! Jobs that stand out of line for a while, to wait for a better place than the one they could have.

use super::{Bid, Cell, JobChange};
use crate::delay::Linger;
use crate::job::Job;
use crate::{JobId, NodeId, Span, Time};

impl Cell {
    /// How much longer a job may pass up places. One that has a reservation or a claim has cost others room, and a guest
    /// takes what it can get.
    pub fn patience(&self, job: Bid, now: Time) -> Span {
        if job.is_guest() || job.claim.is_some() || !job.seats().is_empty() {
            return Span::ZERO;
        }
        let own = job.spec.work.as_ref().and_then(|work| work.patience);
        let since = job.lingering_since.unwrap_or(now);
        // It must not expire for having been choosy.
        let before_expiry = job.expiry().map_or(Span::FOREVER, |expiry| Span((expiry - since).0 / 2));
        (since + own.unwrap_or_else(|| self.layout.patience(job.queue)).min(before_expiry)) - now
    }

    pub fn lingering_for(&self, node: NodeId) -> impl Iterator<Item = (&Job, &Linger)> {
        let waiting = self.books.lingerers.range((node, JobId(0))..=(node, JobId(u64::MAX)));
        waiting.filter_map(|&(_, id)| Some((&self[id], self[id].linger.as_deref()?)))
    }

    /// Puts those that wait for a node back in line.
    pub(crate) fn wake_lingerers(&mut self, now: Time, node: NodeId) {
        for id in self.lingering_for(node).map(|(job, _)| job.id).collect::<Vec<_>>() {
            self.change(now, id, JobChange::Linger(None));
        }
    }
}
