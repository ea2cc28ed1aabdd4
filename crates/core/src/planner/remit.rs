//! Which jobs each of several planners sees to.

use crate::job::Job;

/// Half the planners, rounded up, place lone workers and the rest place gangs, so that neither waits for the other's
/// search. Each half divides the queues, and so a queue's jobs of one kind keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remit {
    pub planner: usize,
    pub planners: usize,
}

impl Default for Remit {
    fn default() -> Remit {
        Remit { planner: 0, planners: 1 }
    }
}

impl Remit {
    /// The one that a job falls in.
    pub fn of(job: &Job, planners: usize) -> Remit {
        let (for_lone, queue) = (planners.div_ceil(2), job.spec.queue.index());
        let planner = match planners > 1 && job.spec.shape.workers() > 1 {
            true => for_lone + queue % (planners - for_lone),
            false => queue % for_lone,
        };
        Remit { planner, planners }
    }

    pub fn covers(self, job: &Job) -> bool {
        self.planners == 1 || Remit::of(job, self.planners) == self
    }
}
