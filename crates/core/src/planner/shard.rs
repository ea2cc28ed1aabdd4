//! How the jobs are divided among several planners.

use crate::job::Job;

/// The jobs of one planner. Half the planners, rounded up, place one-worker jobs and the rest place gangs, so that
/// neither waits for the other's search. Each half divides the queues, so a queue's jobs of one kind keep their order.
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
    /// Returns the shard that a job falls in.
    pub fn of(job: &Job, planners: usize) -> Shard {
        let for_lone = planners.div_ceil(2);
        let queue = job.spec.queue.index();
        let planner = if planners > 1 && job.spec.shape.workers() > 1 {
            for_lone + queue % (planners - for_lone)
        } else {
            queue % for_lone
        };
        Shard { planner, planners }
    }

    /// Whether this shard's planner is the one to plan a job.
    pub fn covers(self, job: &Job) -> bool {
        self.planners == 1 || Shard::of(job, self.planners) == self
    }
}
