//! What users do to jobs that they have submitted. An array's id stands for all its members.

use super::Scheduler;
use crate::cell::JobChange;
use crate::job::{Job, State, StopCause};
use crate::{JobId, Priority, Refusal, Time, refuse};

impl Scheduler {
    fn members(&self, id: JobId, wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.cell.members(id).filter(|job| wanted(job)).map(|job| job.id).collect()
    }

    /// Cancels a job or an array. It does nothing to a job that has ended.
    pub fn cancel(&mut self, now: Time, id: JobId, cause: &str) {
        // Go from the back, so that an array's limit does not admit each member just before it is cancelled.
        for member in self.members(id, |_| true).into_iter().rev() {
            if self.cell[member].is_pending() {
                self.finish(now, member, None, State::Cancelled, Some(cause.to_owned()));
            } else {
                self.cell.stop(now, member, StopCause::Cancel(cause.to_owned()));
            }
            self.watch_nodes_of(member);
        }
    }

    /// Stops an attempt that has printed nothing for as long as its job allows.
    pub fn stop_silent(&mut self, now: Time, id: JobId, attempt: u32) {
        let is_that_attempt =
            |job: &&Job| job.attempt().is_some_and(|open| open.number == attempt && open.stop.is_none());
        if let Some(silence) = self.cell.job(id).filter(is_that_attempt).and_then(|job| job.spec.silence) {
            self.cell.stop(now, id, StopCause::Silent(silence));
        }
    }

    /// Takes waiting jobs out of line, or puts them back in their old place.
    pub fn hold(&mut self, now: Time, id: JobId, held: bool) -> Result<(), Refusal> {
        if self.members(id, Job::is_pending).is_empty() {
            let verb = if held { "held" } else { "released" };
            refuse!(Conflict, "job {id} is not waiting, so it cannot be {verb}; `allot status {id}` shows its state");
        }
        for member in self.members(id, |job| job.is_pending() && job.held != held) {
            self.cell.change(now, member, JobChange::Hold(held));
        }
        self.fill_array(now, id.root());
        Ok(())
    }

    pub fn prioritise(&mut self, now: Time, id: JobId, priority: Priority) -> Result<(), Refusal> {
        let Some(job) = self.cell.members(id).next() else {
            refuse!(Conflict, "job {id} has ended, so its priority no longer matters; resubmit it to run it again");
        };
        self.cell.layout().priority_in(job.spec.queue, job.spec.kind, Some(priority))?;
        if let Some(master) =
            job.spec.parent.and_then(|id| self.cell.job(id)).filter(|master| master.priority < priority)
        {
            let id = master.id;
            let most = master.priority;
            refuse!(
                Forbidden,
                "the children of job {id} cannot outrank it; use `{most}` or lower, or raise job {id} first"
            );
        }
        // A master takes its children down with it, or they would evict it.
        let children = self.cell.members(id).flat_map(|master| self.cell.children(master.id));
        let children: Vec<JobId> = children.filter(|&child| self.cell[child].priority > priority).collect();
        for member in children.into_iter().chain(self.members(id, |job| job.priority != priority)) {
            self.cell.change(now, member, JobChange::Prioritise(priority));
        }
        Ok(())
    }
}
