//! Sharing a job's CPUs and GPUs out among its steps, which the first agent does.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use tokio::sync::watch;

use super::Agent;
use crate::slurm::allocation::Allocation;
use crate::slurm::layout::{Share, StepAnswer, StepRequest, lay_out};
use crate::slurm::wire::{Connection, Notice, Scope};

pub struct Steps {
    whole: Vec<Share>,
    free: watch::Sender<Vec<Share>>,
    next: Cell<u32>,
    pub running: Cell<u32>,
}

impl Steps {
    pub fn new(job: &Allocation) -> Steps {
        let share =
            |node| Share { node, tasks: 0, cpus: job.assignment.cpus, gpus: (0..job.assignment.gpus).collect() };
        let whole: Vec<_> = (0..job.nodes.len()).map(share).collect();
        Steps { free: watch::Sender::new(whole.clone()), whole, next: Cell::new(0), running: Cell::new(0) }
    }

    fn take(&self, shares: &[Share]) {
        // Nobody gains by this, so nobody is woken.
        self.free.send_if_modified(|free| {
            for share in shares {
                free[share.node].cpus -= share.cpus;
                free[share.node].gpus.retain(|gpu| !share.gpus.contains(gpu));
            }
            false
        });
    }

    fn give_back(&self, shares: &[Share]) {
        self.free.send_modify(|free| {
            for share in shares {
                free[share.node].cpus += share.cpus;
                free[share.node].gpus.extend(&share.gpus);
                free[share.node].gpus.sort_unstable();
            }
        });
    }
}

impl Agent {
    /// Gives a step its room once that is free, and ends the step when its `srun` has gone.
    pub(super) async fn hold_step(self: &Rc<Self>, request: StepRequest, mut srun: Connection) -> io::Result<()> {
        let steps = &self.steps;
        let Some(mut shares) = lay_out(&request, &steps.whole) else {
            return srun.answer(&StepAnswer::NeverFits).await;
        };
        let mut free = steps.free.subscribe();
        let mut has_waited = false;
        loop {
            if request.overlaps {
                break;
            }
            let found = lay_out(&request, &free.borrow_and_update());
            if let Some(found) = found {
                shares = found;
                steps.take(&shares);
                break;
            }
            if !std::mem::replace(&mut has_waited, true) {
                srun.answer(&StepAnswer::Waiting).await?;
            }
            tokio::select!(_ = free.changed() => {}, () = srun.closed() => return Ok(()));
        }
        let step = steps.next.replace(steps.next.get() + 1);
        _ = srun.answer(&StepAnswer::Granted { step, shares: shares.clone() }).await;
        steps.running.update(|count| count + 1);
        srun.closed().await;
        steps.running.update(|count| count - 1);
        // Its tasks may be saving, which the job's own stop sees through.
        if self.stage.get() == super::Stage::Running {
            let kill = Notice::Signal(Scope::Step(step), 9);
            self.act_on(kill);
            let others = shares.iter().filter(|share| share.node > 0);
            futures_util::future::join_all(others.map(|share| self.job.tell(share.node, kill))).await;
        }
        if !request.overlaps {
            steps.give_back(&shares);
        }
        Ok(())
    }
}
