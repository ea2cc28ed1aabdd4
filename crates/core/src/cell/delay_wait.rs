//! Delay scheduling: a job may leave the line for a while, to wait for a better place than the one it could have now.

use std::collections::BTreeSet;

use super::{Cell, JobChange, QueuedJob};
use crate::delay::Predictor;
use crate::job::DelayWait;
use crate::job::Job;
use crate::{JobId, NodeId, Span, Time};

impl Cell {
    /// Returns how much longer a job may wait for a better place.
    pub fn delay_left(&self, job: QueuedJob, now: Time) -> Span {
        let own = job.spec.work.as_ref().and_then(|work| work.patience);
        let left = (job.delayed_since.unwrap_or(now) + own.unwrap_or_else(|| self.layout.patience(job.queue))) - now;
        // A job with a reservation or a claim has cost others room, and one that can expire may get no second chance.
        let must_take_any =
            job.is_guest() || job.claim.is_some() || !job.reserved_nodes().is_empty() || job.expiry().is_some();
        if left == Span::ZERO || must_take_any || self.has_evictable_in_line(job) { Span::ZERO } else { left }
    }

    /// Whether a job that this one may evict is in line. It would take the place that was passed up, only to be evicted
    /// if the better one fell through.
    fn has_evictable_in_line(&self, job: QueuedJob) -> bool {
        let mut queues = [job.queue].into_iter().chain(self.layout.allocation_of(job.queue).shared_queue);
        queues.any(|queue| {
            let mut lowest_first = self.queue(queue).line.front().values().rev();
            let other = lowest_first.find(|shape_group| shape_group.home == queue);
            other.is_some_and(|shape_group| self.may_evict((job.queue, job.priority), (queue, shape_group.priority)))
        })
    }

    /// Returns the jobs that wait for this node as a better place.
    pub fn delayed_for(&self, node: NodeId) -> impl Iterator<Item = (&Job, &DelayWait)> {
        let waiting = self.indexes.delayed_jobs.range((node, JobId(0))..=(node, JobId(u64::MAX)));
        waiting.filter_map(|&(_, id)| Some((&self[id], self[id].delay_wait.as_deref()?)))
    }

    pub(crate) fn has_delayed_jobs(&self) -> bool {
        !self.indexes.delayed_jobs.is_empty()
    }

    /// Puts back in line the delayed jobs that wait for any of these nodes, or that might now do better on one.
    pub(crate) fn wake_delayed_jobs(&mut self, now: Time, nodes: &[NodeId]) {
        let mut woken: BTreeSet<JobId> = self.indexes.delayed_jobs.iter().map(|&(_, id)| id).collect();
        woken.retain(|&id| {
            let job = self[id].in_own_queue();
            let Some(delay_wait) = &job.delay_wait else { return false };
            let predictor = Predictor::new(self, job, now);
            let to_beat = (delay_wait.ready - now) + delay_wait.runs_for;
            let is_better =
                |node| self.takes_a_worker(job, node) && predictor.alone(node).own() < to_beat.as_secs_f64();
            nodes.iter().any(|&node| delay_wait.nodes.contains(&node) || is_better(node))
        });
        for id in woken {
            self.change(now, id, JobChange::DelayWait(None));
        }
    }
}
