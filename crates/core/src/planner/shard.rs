//! Which jobs each of several planners sees to.

use crate::job::Job;

/// Half the planners, rounded up, place lone workers and the rest place gangs, so that neither waits for the other's
/// search. Each half divides the queues, and so a queue's jobs of one kind keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub planner: usize,
    pub planners: usize,
}

impl Default for Shard {
    fn default() -> Shard {
        Shard { planner: 0, planners: 1 }
    }
}

impl Shard {
    /// The one that a job falls in.
    pub fn of(job: &Job, planners: usize) -> Shard {
        let (for_lone, queue) = (planners.div_ceil(2), job.spec.queue.index());
        let planner = match planners > 1 && job.spec.shape.workers() > 1 {
            true => for_lone + queue % (planners - for_lone),
            false => queue % for_lone,
        };
        Shard { planner, planners }
    }

    pub fn covers(self, job: &Job) -> bool {
        self.planners == 1 || Shard::of(job, self.planners) == self
    }
}
