//! The settings that are in force in a queue: its own, or else its allocation's, or else the defaults.

use std::collections::BTreeMap;

use super::{Layout, Policies, QueueKind, Share};
use crate::job::Job;
use crate::{Priority, QueueId, Span};

const DEFAULT_MAX_GRACE: Span = Span::secs(120);
const DEFAULT_PROBATION: Span = Span::secs(86_400);
const DEFAULT_HALF_LIFE: Span = Span::secs(7 * 86_400);

impl Layout {
    pub(crate) fn policy<'a, T>(&'a self, queue: QueueId, field: impl Fn(&'a Policies) -> Option<T>) -> Option<T> {
        field(&self[queue].policies).or_else(|| field(&self.allocation_of(queue).policies))
    }

    /// Returns how long a job may wait for a better place, if it sets no `patience` itself.
    pub fn patience(&self, queue: QueueId) -> Span {
        self.policy(queue, |policies| policies.patience).unwrap_or(Span::ZERO)
    }

    pub fn backfills(&self, queue: QueueId) -> bool {
        self.policy(queue, |policies| policies.backfill).unwrap_or(self.allocation_of(queue).has_queues())
    }

    /// Whether a queue's jobs borrow unless they say otherwise.
    pub fn borrows(&self, queue: QueueId) -> bool {
        self.policy(queue, |policies| policies.borrow).unwrap_or(false)
            && self.allocation_of(queue).shared_queue.is_some_and(|shared| shared != queue)
    }

    pub fn max_grace(&self, queue: QueueId) -> Span {
        self.policy(queue, |policies| policies.max_grace).unwrap_or(DEFAULT_MAX_GRACE)
    }

    /// Returns how long the GPUs of a queue's jobs may do nothing.
    pub fn max_idle(&self, queue: QueueId) -> Option<Span> {
        self.policy(queue, |policies| policies.max_idle).filter(|&limit| limit != Span::FOREVER)
    }

    /// Returns the least `max_idle` of a job, its queue, and the queue that it borrows through.
    pub fn max_idle_of(&self, job: &Job) -> Option<Span> {
        let queues = job.attempt().and_then(|attempt| attempt.borrowed).into_iter().chain([job.spec.queue]);
        let least = queues.filter_map(|queue| self.max_idle(queue)).chain(job.spec.max_idle).min();
        least.filter(|_| job.spec.shape.total().gpu > 0)
    }

    /// Returns how long a queue's hardware is on probation once it is back from quarantine.
    pub fn probation(&self, queue: QueueId) -> Span {
        self.policy(queue, |policies| policies.probation).unwrap_or(DEFAULT_PROBATION)
    }

    pub fn half_life(&self, queue: QueueId) -> Span {
        self.policy(queue, |policies| policies.half_life).unwrap_or(DEFAULT_HALF_LIFE)
    }

    pub fn shares(&self, queue: QueueId) -> Option<&BTreeMap<String, Share>> {
        self.policy(queue, |policies| policies.shares.as_ref())
    }

    pub fn share(&self, queue: QueueId, workspace: &str) -> Share {
        self.shares(queue).and_then(|shares| shares.get(workspace)).copied().unwrap_or_default()
    }

    pub fn max_time_limit(&self, queue: QueueId) -> Option<Span> {
        self.policy(queue, |policies| policies.max_time_limit).filter(|&limit| limit != Span::FOREVER)
    }

    /// Returns the time limit of a job that sets none.
    pub fn default_time_limit(&self, queue: QueueId) -> Option<Span> {
        let default =
            self.policy(queue, |policies| policies.default_time_limit).filter(|&limit| limit != Span::FOREVER);
        default.into_iter().chain(self.max_time_limit(queue)).min()
    }

    /// Returns the priorities that a queue's jobs may have, highest first. If the configured list has none of the
    /// queue's kind (base or shared), all of that kind are allowed.
    pub fn priorities(&self, queue: QueueId) -> impl Iterator<Item = Priority> + Clone {
        let is_shared = self[queue].kind == QueueKind::Shared;
        let matches_kind = move |priority: &Priority| priority.is_shared() == is_shared;
        let listed =
            self.policy(queue, |policies| policies.priorities.as_ref()).filter(|list| list.iter().any(matches_kind));
        let all = Priority::ALL.into_iter().rev().filter(matches_kind);
        all.filter(move |priority| listed.is_none_or(|list| list.contains(priority)))
    }
}
