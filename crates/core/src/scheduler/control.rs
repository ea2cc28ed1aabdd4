//! What users do to jobs that they have submitted. An array's id stands for all its members.

use super::{ENDINGS_IN_A_TURN, Scheduler};
use crate::cell::{Change, JobChange};
use crate::job::{Job, JobSpec, OnPreempt, Origin, State, StopCause};
use crate::{JobId, Priority, Refusal, Span, Time, refuse};

const LONGEST_IDLE_WARNING: Span = Span::secs(1800);

impl Scheduler {
    fn members(&self, id: JobId, wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.cell.members(id).filter(|job| wanted(job)).map(|job| job.id).collect()
    }

    /// Takes a large array out of line for good, and leaves it to planning to end the members that have never started.
    /// Returns false for a job, or an array that one turn can end.
    pub(super) fn cancel_in_turns(&mut self, now: Time, array: JobId, cause: &str) -> bool {
        let Some(member) = self.cell.members(array).nth(ENDINGS_IN_A_TURN) else { return false };
        if member.spec.cancel_cause.is_none() {
            let old = JobSpec::clone(&member.spec);
            let spec = JobSpec { cancel_cause: Some(cause.into()), array_waits_for: Vec::new(), ..old };
            self.cell.apply(now, Change::Reshape(array, spec.into()));
        }
        true
    }

    /// Cancels a job or an array. It does nothing to a job that has ended.
    pub fn cancel(&mut self, now: Time, id: JobId, cause: &str) {
        let takes_turns = self.cancel_in_turns(now, id, cause);
        let has_a_past = |job: &Job| !job.attempts.is_empty() || job.claim.is_some() || job.reservation.is_some();
        // Go from the back, so that an array's limit does not admit each member just before it is cancelled.
        for member in self.members(id, |job| !takes_turns || has_a_past(job)).into_iter().rev() {
            if self.cell[member].is_pending() {
                self.finish(now, member, None, State::Cancelled, Some(cause.to_owned()));
            } else {
                self.cell.stop(now, member, StopCause::Cancel(cause.to_owned()));
            }
            self.watch_nodes_of(member);
        }
    }

    /// Stops what runs of a job or an array, and puts it back in line. That spends no retry.
    pub fn requeue(&mut self, now: Time, id: JobId, user: &str) -> Result<(), Refusal> {
        fn cause(job: &Job) -> Option<&StopCause> {
            Some(&job.attempt()?.stop.as_ref()?.cause)
        }
        let running = self.members(id, |job| !job.is_pending() && !matches!(cause(job), Some(StopCause::Cancel(_))));
        let Some(&first) = running.first() else {
            refuse!(Conflict, "job {id} is not running, or has been cancelled; `allot resubmit {id}` submits a copy");
        };
        if self.cell[first].spec.origin != Origin::Submitted {
            refuse!(Conflict, "job {id} can run only once; have whatever made it make another");
        }
        for member in running {
            let job = &self.cell[member];
            // An eviction that will requeue it stays on record as one.
            if !matches!(cause(job), Some(StopCause::Evict(_))) || job.on_preempt() == OnPreempt::End {
                self.cell.stop(now, member, StopCause::Requeue(user.to_owned()));
                self.watch_nodes_of(member);
            }
        }
        Ok(())
    }

    /// Stops an attempt that has printed nothing for as long as its job allows.
    pub fn stop_silent(&mut self, now: Time, id: JobId, attempt: u32) {
        let is_that_attempt =
            |job: &&Job| job.attempt().is_some_and(|open| open.number == attempt && open.stop.is_none());
        if let Some(silence) = self.cell.job(id).filter(is_that_attempt).and_then(|job| job.spec.silence) {
            self.cell.stop(now, id, StopCause::Silent(silence));
        }
    }

    /// Warns an attempt whose GPUs have done nothing for most of its `max_idle`, and stops it once the rest has passed since.
    /// `warned` is how long this spell had lasted at its warning.
    pub fn heed_idleness(&mut self, now: Time, (id, attempt): (JobId, u32), idle_for: Span, warned: &mut Option<Span>) {
        let is_that_attempt = |job: &&Job| job.attempt().is_some_and(|open| open.number == attempt);
        let job = self.cell.job(id).filter(|job| job.state() == State::Running).filter(is_that_attempt);
        let limit = job.and_then(|job| self.cell.layout().max_idle_of(job)).unwrap_or(Span(u64::MAX));
        let notice = (limit.0 / 4).min(LONGEST_IDLE_WARNING.0);
        match *warned {
            _ if idle_for.0 < limit.0 - notice => *warned = None,
            None => {
                *warned = Some(idle_for);
                let [idle_for, notice] = [idle_for.0 / 1000, notice.div_ceil(1000)].map(Span::secs);
                let note = format!(
                    "its GPUs have done nothing for {idle_for}, and `max_idle` stops it if they stay so for {notice} more"
                );
                self.cell.change(now, id, JobChange::Note(note));
            }
            Some(warned) if idle_for.0 >= warned.0 + notice => self.cell.stop(now, id, StopCause::Idle(limit)),
            Some(_) => {}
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

    /// Moves a job or an array ahead of its user's other waiting jobs of that queue and priority. They trade places
    /// among themselves, so nobody else's job moves.
    pub fn move_to_top(&mut self, now: Time, id: JobId) -> Result<(), Refusal> {
        let Some(first) = self.cell.members(id).find(|job| job.is_pending()) else {
            refuse!(Conflict, "job {id} is not waiting, so it has no place in line");
        };
        let is_peer = |job: &&Job| {
            job.is_pending()
                && job.claim.is_none()
                && (job.priority, job.spec.queue) == (first.priority, first.spec.queue)
                && (&job.spec.user, &job.spec.workspace) == (&first.spec.user, &first.spec.workspace)
        };
        let mut keys: Vec<_> = self.cell.jobs().filter(is_peer).map(Job::queue_key).collect();
        if let Some(ahead) = keys.iter().find(|other| other.key < first.order.at_home) {
            let order = self.cell.layout().order_name(first.spec.queue);
            refuse!(Conflict, "its queue's order, `{order}`, puts job {} first; hold that job instead", ahead.job);
        }
        keys.sort_unstable_by_key(|key| key.place);
        let (moved, others): (Vec<_>, Vec<_>) = keys.iter().copied().partition(|key| id.span().contains(&key.job));
        for (job, taken) in moved.into_iter().chain(others).zip(keys) {
            if job.place != taken.place {
                self.cell.change(now, job.job, JobChange::TakePlace(taken.place));
            }
        }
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
