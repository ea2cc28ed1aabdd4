//! Trying commits out, and taking them back.

use super::Cell;

impl Cell {
    /// Runs `commits`, and undoes all that it did if it returns an error. It may only commit transactions.
    pub(crate) fn atomically<T, E>(&mut self, commits: impl FnOnce(&mut Cell) -> Result<T, E>) -> Result<T, E> {
        let changes = self.outbox.changes.len();
        let directives = self.outbox.directives.len();
        let stamp = self.last_stamp;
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
        self.outbox.directives.truncate(directives);
        self.outbox.events.truncate(events);
        self.last_stamp = stamp;
        result
    }

    /// Drops the dirty entries of changes that were undone before anyone saw them, so that followers see no change.
    pub(crate) fn forget_dirty_since(&mut self, seen: u64) {
        if let Some(kept) = seen.checked_sub(self.dirty_dropped) {
            self.dirty.truncate(kept as usize);
        }
    }
}
