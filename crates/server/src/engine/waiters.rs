//! Clients that wait for a job to change or to end.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::JobId;
use allot_core::cell::Cell;
use tokio::sync::oneshot;

use super::Failure;

#[derive(Clone, Copy)]
pub enum Until {
    Ended,
    /// The job's revision differs from this one. A whole array has no revision, so it is waited for until it ends.
    ChangedFrom(u32),
}

struct Waiter {
    id: JobId,
    until: Until,
    wake: oneshot::Sender<Result<(), Failure>>,
}

impl Waiter {
    fn is_done(&self, cell: &Cell) -> bool {
        self.wake.is_closed()
            || match (cell.job(self.id), self.until) {
                (Some(job), Until::ChangedFrom(revision)) => job.revision != revision,
                _ => cell.is_over(self.id),
            }
    }
}

/// Waiters by the id that was returned at submission, so an array's members share one key.
#[derive(Default)]
pub struct Waiters(BTreeMap<JobId, Vec<Waiter>>);

impl Waiters {
    pub fn add(&mut self, cell: &Cell, id: JobId, until: Until, wake: oneshot::Sender<Result<(), Failure>>) {
        self.0.entry(id.root()).or_default().push(Waiter { id, until, wake });
        self.wake(cell, [id]);
    }

    pub fn wake(&mut self, cell: &Cell, changed: impl IntoIterator<Item = JobId>) {
        for root in changed.into_iter().map(JobId::root).collect::<BTreeSet<_>>() {
            let Some(waiters) = self.0.get_mut(&root) else { continue };
            for waiter in waiters.extract_if(.., |waiter| waiter.is_done(cell)) {
                _ = waiter.wake.send(Ok(()));
            }
            if waiters.is_empty() {
                self.0.remove(&root);
            }
        }
    }

    pub fn wake_all(&mut self, cell: &Cell) {
        self.wake(cell, self.0.keys().copied().collect::<Vec<_>>());
    }
}
