//! Finding, describing, cancelling and repeating jobs. New ones are admitted by the engine.

mod events;
mod logs;
mod resubmit;
mod status;

use allot_api::selection::Selection;
use allot_core::cell::Cell;
use allot_core::scheduler::ENDINGS_IN_A_TURN;
use allot_core::units::jobs;
use allot_core::{JobId, Priority, Refusal, Scheduler};
use allot_store::{Filter, StoredJob};

use crate::access::{Caller, Right};
use crate::engine::{Failure, Handle, Targets};

/// The service that reads and controls existing jobs.
#[derive(Clone)]
pub struct Jobs {
    engine: Handle,
}

impl Jobs {
    pub fn new(engine: Handle) -> Jobs {
        Jobs { engine }
    }

    /// Returns a job as it was last stored. For an array's id, that is its first member.
    pub async fn job(&self, id: JobId) -> Result<StoredJob, Failure> {
        let mut found = self.engine.reader.jobs(&Filter { id: Some(id), ..Filter::default() }, 1).await?;
        Ok(found.pop().ok_or_else(|| Refusal::no_such_job(id))?)
    }

    /// Returns a job for a caller. A job whose outline the caller may not see is reported as not found.
    pub async fn job_for(&self, caller: &Caller, id: JobId) -> Result<StoredJob, Failure> {
        let stored = self.job(id).await?;
        if caller.knows_of(&stored.job) { Ok(stored) } else { Err(Refusal::no_such_job(id).into()) }
    }

    /// Returns the member of a batch job's array that has this id as its plain number, or else the id itself.
    pub async fn by_number(&self, id: JobId) -> Result<JobId, Failure> {
        let earlier = self.engine.reader.submission_up_to(id).await?.filter(|_| id.array_index().is_none());
        Ok(earlier
            .and_then(|(array, request)| request.details().ok()?.member_numbered(array, id.serial()))
            .unwrap_or(id))
    }

    pub async fn requeue(&self, caller: &Caller, id: JobId) -> Result<(), Failure> {
        caller.must(Right::AdvanceJob(&self.job_for(caller, id).await?.job.spec))?;
        let user = caller.name.clone();
        let requeue = move |scheduler: &mut Scheduler, now, id| scheduler.requeue(now, id, &user);
        self.engine.change_each(caller.name.clone(), Targets::one(id, format!("requeued job {id}")), requeue).await
    }

    /// The caller's right to advance the job must have been checked already.
    pub async fn move_to_top(&self, caller: &Caller, id: JobId) -> Result<(), Failure> {
        let find = Targets::one(id, format!("moved job {id} to the top"));
        self.engine.change_each(caller.name.clone(), find, Scheduler::move_to_top).await
    }

    /// The caller's right to advance the job must have been checked already.
    pub async fn give_up(&self, caller: &Caller, id: JobId) -> Result<(), Failure> {
        let user = caller.name.clone();
        let give_up = move |scheduler: &mut Scheduler, now, id| scheduler.give_up(now, id, &user);
        self.engine.change_each(caller.name.clone(), Targets::one(id, format!("gave up job {id}")), give_up).await
    }

    pub async fn cancel(&self, caller: &Caller, selection: &Selection) -> Result<(), Failure> {
        caller.must(Right::ControlJob(&self.job_for(caller, selection.id).await?.job.spec))?;
        self.cancel_all(caller, selection.ids()).await
    }

    /// Cancels several jobs. The caller's right to control them must have been checked already.
    pub async fn cancel_all(&self, caller: &Caller, mut ids: Vec<JobId>) -> Result<(), Failure> {
        let cause = format!("{} cancelled it", caller.name);
        let find = move |cell: &Cell| {
            ids.retain(|&id| !cell.is_over(id));
            let what = format!("cancelled {}", jobs(&ids));
            // Cancel the newest first, so that no job is released by the end of one that it waits for.
            ids.reverse();
            // A large array stops starting at once, and the answer waits until its members have ended too.
            let large = ids.iter().filter(|&&id| cell.members(id).nth(ENDINGS_IN_A_TURN).is_some());
            ids.extend(Vec::from_iter(large.flat_map(|&id| cell.members(id)).map(|job| job.id)));
            Targets { ids, what }
        };
        let cancel = move |scheduler: &mut Scheduler, now, id| {
            scheduler.cancel(now, id, &cause);
            Ok(())
        };
        self.engine.change_each(caller.name.clone(), find, cancel).await
    }

    /// Holds or releases jobs. The caller's right to do so must have been checked already.
    pub async fn hold(&self, caller: &Caller, selection: Selection, held: bool) -> Result<(), Failure> {
        let what = format!("{} job {selection}", if held { "held" } else { "released" });
        let find = move |cell: &Cell| {
            let targets = Targets::within(cell, &selection, |job| job.is_pending() && job.held != held, what);
            // No member may start out of turn, while those before it are held.
            if held { targets.reversed() } else { targets }
        };
        self.engine
            .change_each(caller.name.clone(), find, move |scheduler, now, id| scheduler.hold(now, id, held))
            .await
    }

    /// Changes the priority of jobs. The caller's right to do so must have been checked already.
    pub async fn prioritise(&self, caller: &Caller, selection: Selection, to: Priority) -> Result<(), Failure> {
        let find = move |cell: &Cell| {
            let targets =
                Targets::within(cell, &selection, |job| job.priority != to, format!("made job {selection} {to}"));
            // No member may outrank an earlier one meanwhile, or it would evict that.
            if targets.ids.iter().flat_map(|&id| cell.members(id)).any(|job| job.priority > to) {
                targets.reversed()
            } else {
                targets
            }
        };
        let change = move |scheduler: &mut Scheduler, now, id| scheduler.prioritise(now, id, to);
        self.engine.change_each(caller.name.clone(), find, change).await
    }
}
