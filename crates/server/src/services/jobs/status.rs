//! Putting a job's status together from the database and, while the job lives, from the engine.

use allot_api::forecast::RunTime;
use allot_api::job::JobDetails;
use allot_api::limits;
use allot_api::status::{ArrayStatus, JobStatus};
use allot_core::job::{Job, State};
use allot_core::{JobId, Refusal};
use allot_store::{Filter, StoredJob};

use super::Jobs;
use crate::access::{Caller, Right};
use crate::engine::Failure;

/// Which of an array's members speaks for it: one that is active, else one that went wrong.
const MOST_TELLING: [State; 10] = [
    State::Running,
    State::Starting,
    State::Stopping,
    State::Pending,
    State::Failed,
    State::TimedOut,
    State::Preempted,
    State::Expired,
    State::Cancelled,
    State::Succeeded,
];

/// Returns whether anything was dropped.
fn cut_short(argv: &mut Vec<String>, most_bytes: usize) -> bool {
    let mut left = most_bytes;
    for (index, word) in argv.iter_mut().enumerate() {
        if word.len() > left {
            word.truncate(word.floor_char_boundary(left));
            argv.truncate(index + 1);
            return true;
        }
        left = left.saturating_sub(word.len() + 1);
    }
    false
}

impl Jobs {
    pub async fn status_for(&self, caller: &Caller, id: JobId) -> Result<JobStatus, Failure> {
        let first = self.job_for(caller, id).await?;
        let is_open = caller.may(Right::SeeJob(&first.job.spec));
        let status = self.status_from(first, id).await?;
        Ok(if is_open { status } else { status.outline() })
    }

    /// For a list, in which long commands are cut short.
    pub async fn describe(&self, stored: Vec<StoredJob>) -> Result<Vec<JobStatus>, Failure> {
        self.describe_within(stored, limits::LISTED_COMMAND_BYTES).await
    }

    async fn describe_one(&self, stored: StoredJob) -> Result<JobStatus, Failure> {
        Ok(self.describe_within(vec![stored], usize::MAX).await?.remove(0))
    }

    async fn describe_within(&self, stored: Vec<StoredJob>, command_bytes: usize) -> Result<Vec<JobStatus>, Failure> {
        let live: Vec<Option<JobId>> =
            stored.iter().map(|row| row.job.ending.is_none().then_some(row.job.id)).collect();
        let (layout, fresh) = self
            .engine
            .read(move |state| {
                let fresh = |id| {
                    let job = state.scheduler.cell().job(id)?.clone();
                    let cell = state.scheduler.cell();
                    let run_time = RunTime::new(cell, &job, state.now).ok_or_else(|| RunTime::why_unknown(cell, &job));
                    Some((
                        job,
                        state
                            .scheduler
                            .explain(id, state.now)
                            .or_else(|| state.scheduler.explain_silence(id, state.now)),
                        run_time,
                    ))
                };
                let fresh: Vec<Option<(Job, _, _)>> = live.into_iter().map(|id| id.and_then(fresh)).collect();
                Ok((state.scheduler.cell().layout().clone(), fresh))
            })
            .await?;
        let (mut statuses, mut read) = (Vec::new(), (None, JobDetails::default(), false));
        for (row, fresh) in stored.into_iter().zip(fresh) {
            let (job, reason, run_time) = match fresh {
                Some(fresh) => fresh,
                // It has ended since it was read.
                None if row.job.ending.is_none() => (self.job(row.job.id).await?.job, None, Err(None)),
                None => (row.job, None, Err(None)),
            };
            if read.0 != Some(job.id.root()) {
                let mut details = row.request.details().unwrap_or_default();
                let is_cut = cut_short(&mut details.argv, command_bytes);
                read = (Some(job.id.root()), details, is_cut);
            }
            let status = JobStatus { command_truncated: read.2, ..JobStatus::new(&job, &read.1, &layout, reason) };
            statuses.push(match run_time {
                Ok(run_time) => JobStatus { predicted_run_time: Some(run_time), ..status },
                Err(run_time_unknown) => JobStatus { run_time_unknown, ..status },
            });
        }
        Ok(statuses)
    }

    pub async fn status(&self, id: JobId) -> Result<JobStatus, Failure> {
        self.status_from(self.job(id).await?, id).await
    }

    pub async fn status_from(&self, first: StoredJob, id: JobId) -> Result<JobStatus, Failure> {
        if first.job.id == id {
            return self.describe_one(first).await;
        }
        // Members move on between the two reads, but only towards their ends, so this settles.
        loop {
            let states = self.engine.reader.states(id).await?;
            let state = MOST_TELLING
                .into_iter()
                .find(|state| states.contains_key(state))
                .ok_or_else(|| Refusal::no_such_job(id))?;
            let Some(member) = self
                .engine
                .reader
                .jobs(&Filter { id: Some(id), states: vec![state], ..Filter::default() }, 1)
                .await?
                .pop()
            else {
                continue;
            };
            let mut status = self.describe_one(member).await?;
            if status.facts.has_ended() != state.has_ended() {
                status.facts.reason = None;
            }
            (status.facts.id, status.facts.state, status.facts.array_index) =
                (id.to_string(), state.name().to_owned(), None);
            status.facts.exit_code = status.facts.exit_code.filter(|_| state.has_ended());
            status.ended_at = match state.has_ended() {
                true => self.engine.reader.last_ending(id).await?.map(allot_api::status::timestamp),
                false => None,
            };
            status.attempts.clear();
            let size = states.values().sum();
            status.array = Some(ArrayStatus {
                size,
                states: states.into_iter().map(|(state, n)| (state.name().to_owned(), n)).collect(),
            });
            return Ok(status);
        }
    }
}
