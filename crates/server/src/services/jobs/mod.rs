//! Finding, describing, cancelling and repeating jobs. New ones are admitted by the engine.

mod events;
mod logs;
mod resubmit;
mod status;

use allot_core::units::jobs;
use allot_core::{JobId, Refusal};
use allot_store::{Filter, StoredJob};

use crate::access::{Caller, Right};
use crate::engine::{Failure, Handle};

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
        let requeued = self.engine.write(move |state| {
            state.scheduler.requeue(state.now, id, &user)?;
            state.audit(&user, format!("requeued job {id}"));
            Ok(())
        });
        requeued.await
    }

    pub async fn cancel(&self, caller: &Caller, id: JobId) -> Result<(), Failure> {
        caller.must(Right::ControlJob(&self.job_for(caller, id).await?.job.spec))?;
        self.cancel_all(caller, vec![id]).await
    }

    /// Cancels several jobs. The caller's right to control them must have been checked already.
    pub async fn cancel_all(&self, caller: &Caller, mut ids: Vec<JobId>) -> Result<(), Failure> {
        let user = caller.name.clone();
        let cancelled = self.engine.write(move |state| {
            ids.retain(|&id| !state.scheduler.cell().is_over(id));
            // Cancel the newest first, so that no job is released by the end of one that it waits for.
            for &id in ids.iter().rev() {
                state.scheduler.cancel(state.now, id, &format!("{user} cancelled it"));
            }
            if !ids.is_empty() {
                state.audit(&user, format!("cancelled {}", jobs(&ids)));
            }
            Ok(())
        });
        cancelled.await
    }
}
