//! Totals of a queue's waiting jobs, kept up to date so that monitoring need not go through a long line.

use std::collections::BTreeMap;

use super::Cell;
use super::indexes::tally;
use crate::Time;
use crate::job::Job;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waiting {
    /// The number of jobs that wait only for room and their turn.
    pub in_line: u32,
    /// The GPUs that those ask for, in thousandths.
    pub gpu: u64,
    /// The number of jobs that wait for something else, such as a release or another job.
    pub blocked: u32,
    /// How many of the jobs in line began to wait at each moment.
    since: BTreeMap<Time, u32>,
}

impl Waiting {
    /// Returns when the job that has been in line for longest began to wait.
    pub fn earliest(&self) -> Option<Time> {
        self.since.keys().next().copied()
    }
}

impl Cell {
    pub(super) fn record_waiting(&mut self, job: &Job, is_in_line: bool, present: bool) {
        let waiting = &mut self.indexes.queues[job.spec.queue.index()].waiting;
        if !is_in_line {
            return tally(&mut waiting.blocked, present);
        }
        tally(&mut waiting.in_line, present);
        let gpu = job.spec.shape.total().gpu;
        waiting.gpu = if present { waiting.gpu + gpu } else { waiting.gpu - gpu };
        let count = waiting.since.entry(job.pending_since).or_default();
        tally(count, present);
        if *count == 0 {
            waiting.since.remove(&job.pending_since);
        }
    }
}
