//! Trying commits out, and taking them back.

use super::Cell;

impl Cell {
    /// Keeps what `commits` does if that returns `Ok`, and else leaves no trace of it. It may only commit transactions.
    pub(crate) fn atomically<T, E>(&mut self, commits: impl FnOnce(&mut Cell) -> Result<T, E>) -> Result<T, E> {
        let (changes, orders, stamp) = (self.outbox.changes.len(), self.outbox.orders.len(), self.last_stamp);
        let events = self.outbox.events.len();
        self.undo = Some(Vec::new());
        let result = commits(self);
        let earlier = self.undo.take().filter(|_| result.is_err());
        let Some(earlier) = earlier else { return result };
        for job in earlier.into_iter().rev() {
            let changed = self.jobs.remove(&job.id).expect("no commit ends a job");
            self.withdraw(&changed);
            self.enter(&job);
            self.jobs.insert(job.id, job.into());
        }
        self.outbox.changes.truncate(changes);
        self.outbox.orders.truncate(orders);
        self.outbox.events.truncate(events);
        self.last_stamp = stamp;
        result
    }

    /// For changes that were taken back before anyone saw them, so that they are no news to those who follow the cell.
    pub(crate) fn forget_touches_since(&mut self, seen: u64) {
        if let Some(kept) = seen.checked_sub(self.touches_dropped) {
            self.touches.truncate(kept as usize);
        }
    }
}
