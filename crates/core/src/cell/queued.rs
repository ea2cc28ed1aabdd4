//! The lines that a job waits in. A job that may borrow is in two: that of its own (home) queue, and that of `shared`
//! as a guest.

use std::cmp::Reverse;
use std::ops::Deref;

use super::{Assignment, Cell, ReservedSlices};
use crate::job::{Job, JobSpec, Kind, OnPreempt, OrderKeys, QueueKey, ReservedNode, WorkerPlacement};
use crate::{JobId, Priority, QueueId};

/// A job that has given up this many reservations to borrow, and been sent back each time, waits for its own queue.
const FORFEITS: u32 = 3;

/// A job under the rules of one queue. For a guest, `queue` and `priority` differ from the job's own, and these are the
/// ones that count.
#[derive(Clone, Copy, Debug)]
pub struct QueuedJob<'a> {
    pub job: &'a Job,
    pub queue: QueueId,
    pub priority: Priority,
}

impl Deref for QueuedJob<'_> {
    type Target = Job;
    fn deref(&self) -> &Job {
        self.job
    }
}

impl<'a> QueuedJob<'a> {
    /// Whether the job is acting in `shared` to borrow room, and not in its own queue.
    pub fn is_guest(&self) -> bool {
        self.queue != self.job.spec.queue
    }

    /// The value of `borrowed` for an attempt or a claim that it makes.
    pub fn borrowed(&self) -> Option<QueueId> {
        self.is_guest().then_some(self.queue)
    }

    /// Returns the key that orders the job in this queue's line.
    pub fn queue_key(&self) -> QueueKey {
        let key = if self.is_guest() { self.job.order.as_guest } else { self.job.order.at_home };
        QueueKey {
            priority: Reverse(self.priority),
            key,
            place: self.job.place.unwrap_or(self.job.id),
            job: self.job.id,
        }
    }

    /// Returns the job's reserved nodes. A guest has none.
    pub fn reserved_nodes(&self) -> &'a [ReservedNode] {
        if self.is_guest() { &[] } else { self.job.reserved_nodes() }
    }
}

impl Job {
    pub fn queue_key(&self) -> QueueKey {
        self.in_own_queue().queue_key()
    }

    pub fn queued_in(&self, queue: QueueId) -> QueuedJob<'_> {
        let priority = if queue == self.spec.queue { self.priority } else { Priority::SharedMedium };
        QueuedJob { job: self, queue, priority }
    }

    pub fn in_own_queue(&self) -> QueuedJob<'_> {
        self.queued_in(self.spec.queue)
    }

    /// Returns the job in the queue where its attempt or claim holds room, or in its own queue if it holds none.
    pub fn standing(&self) -> QueuedJob<'_> {
        let borrowed = self.attempt().map_or_else(|| self.claim.as_ref()?.borrowed, |attempt| attempt.borrowed);
        self.queued_in(borrowed.unwrap_or(self.spec.queue))
    }
}

impl Cell {
    pub(crate) fn order_keys(&self, job: &JobSpec) -> OrderKeys {
        let order = self.layout.order(job.queue);
        let shared = self.layout.allocation_of(job.queue).shared_queue;
        OrderKeys {
            at_home: order.job_key(job),
            as_guest: shared.map_or(0, |shared| self.layout.order(shared).job_key(job)),
            reserves_from: order.reserves_after().map(|wait| job.submitted + wait),
        }
    }

    /// Returns a live job under the rules of `queue`, which is its own or `shared`.
    pub fn queued(&self, id: JobId, queue: QueueId) -> QueuedJob<'_> {
        self[id].queued_in(queue)
    }

    /// Returns the job as a guest of `shared`, if it may borrow.
    pub fn as_guest<'a>(&self, job: &'a Job) -> Option<QueuedJob<'a>> {
        let spec = &job.spec;
        let layout = &self.layout;
        // A job that an eviction would end borrows only if it sets `borrow` itself.
        let by_default = || layout.borrows(spec.queue) && spec.on_preempt != Some(OnPreempt::End);
        let may = spec.kind == Kind::Job && spec.scheduler.is_none();
        let wants = may && job.retry_counters.forfeits < FORFEITS && spec.borrow.unwrap_or_else(by_default);
        let shared = layout.allocation_of(spec.queue).shared_queue.filter(|&shared| wants && shared != spec.queue)?;
        layout.max_time_limit(shared).is_none_or(|longest| job.time_limit() <= longest).then(|| job.queued_in(shared))
    }

    /// Returns a waiting job once for each line that it is in. A claimant is only in the line where it made its claim.
    pub fn queued_jobs<'a>(&self, job: &'a Job) -> impl Iterator<Item = QueuedJob<'a>> + use<'a> {
        [Some(job.standing()), self.as_guest(job).filter(|_| job.claim.is_none())].into_iter().flatten()
    }

    /// Whether a guest's placement lies wholly within its own queue. That is no borrowing, and would jump its own line.
    pub fn is_at_home(
        &self,
        queued: QueuedJob,
        placement: &[WorkerPlacement],
        gone: impl Fn(&Assignment) -> bool,
    ) -> bool {
        // CPUs on a divided node belong to nobody in particular, so the same placement may fit both ways.
        queued.is_guest()
            && self.check_fit(queued.in_own_queue(), placement, &ReservedSlices::default(), &gone).is_ok()
            && self.check_fit(queued, placement, &ReservedSlices::home_of(&queued, placement), &gone).is_err()
    }
}
