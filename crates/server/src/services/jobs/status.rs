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

/// The order in which states represent an array: an active member comes first, then one that went wrong.
const STATE_PRECEDENCE: [State; 10] = [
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

/// Truncates a command to `max_bytes`, and returns whether anything was dropped.
fn truncate_command(argv: &mut Vec<String>, max_bytes: usize) -> bool {
    let mut left = max_bytes;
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
    /// Returns a job's status, or only its outline if the caller may not see the whole job.
    pub async fn status_for(&self, caller: &Caller, id: JobId) -> Result<JobStatus, Failure> {
        let first = self.job_for(caller, id).await?;
        let may_see = caller.may(Right::SeeJob(&first.job.spec));
        let status = self.status_from(first, id).await?;
        Ok(if may_see { status } else { status.outline() })
    }

    /// Returns statuses for a list, in which long commands are truncated.
    pub async fn describe(&self, stored: Vec<StoredJob>) -> Result<Vec<JobStatus>, Failure> {
        self.describe_within(stored, limits::LISTED_COMMAND_BYTES).await
    }

    async fn describe_one(&self, stored: StoredJob) -> Result<JobStatus, Failure> {
        Ok(self.describe_within(vec![stored], usize::MAX).await?.remove(0))
    }

    async fn describe_within(&self, stored: Vec<StoredJob>, command_bytes: usize) -> Result<Vec<JobStatus>, Failure> {
        let live: Vec<Option<JobId>> =
            stored.iter().map(|row| row.job.ending.is_none().then_some(row.job.id)).collect();
        let (layout, doubts, fresh) = self
            .engine
            .read(move |state| {
                let mut explain = state.scheduler.explainer(state.now);
                let mut fresh = |id| {
                    let cell = state.scheduler.cell();
                    let job = cell.job(id)?.clone();
                    let run_time = RunTime::new(cell, &job, state.now).ok_or_else(|| RunTime::why_unknown(cell, &job));
                    Some((job, explain(id).or_else(|| state.scheduler.explain_silence(id, state.now)), run_time))
                };
                let fresh: Vec<Option<(Job, _, _)>> = live.into_iter().map(|id| id.and_then(&mut fresh)).collect();
                Ok((state.scheduler.cell().layout().clone(), state.scheduler.cell().doubts(), fresh))
            })
            .await?;
        let mut statuses = Vec::new();
        // The members of an array share their details, so these are parsed once for each root.
        let mut parsed_root = None;
        let mut details = JobDetails::default();
        let mut command_truncated = false;
        for (row, fresh) in stored.into_iter().zip(fresh) {
            let (job, reason, run_time) = match fresh {
                Some(fresh) => fresh,
                // The job has ended since its row was read.
                None if row.job.ending.is_none() => (self.job(row.job.id).await?.job, None, Err(None)),
                None => (row.job, None, Err(None)),
            };
            if parsed_root != Some(job.id.root()) {
                details = row.request.details().unwrap_or_default();
                command_truncated = truncate_command(&mut details.argv, command_bytes);
                parsed_root = Some(job.id.root());
            }
            let mut status = JobStatus { command_truncated, ..JobStatus::new(&job, &details, &layout, reason) };
            if let Some(hardware) = job.failed_before(&doubts) {
                let name = hardware.name(&layout);
                status
                    .warnings
                    .push(format!("it failed on {name}, which has been in doubt since; try `allot resubmit`"));
            }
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

    /// Returns the status of `id`, given its stored job or first member. An array's status summarises its members.
    pub async fn status_from(&self, first: StoredJob, id: JobId) -> Result<JobStatus, Failure> {
        if first.job.id == id {
            return self.describe_one(first).await;
        }
        // Members may change state between the two reads, but only towards their ends, so the loop terminates.
        loop {
            let states = self.engine.reader.states(id).await?;
            let state = STATE_PRECEDENCE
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
            let is_held = member.job.held;
            let mut status = self.describe_one(member).await?;
            if let Some(reason) = status.facts.reason.as_mut().filter(|reason| is_held && reason.code == "held") {
                reason.message = format!("`allot release {id}` puts its held members back in line");
            }
            if status.facts.has_ended() != state.has_ended() {
                status.facts.reason = None;
            }
            status.facts.id = id.to_string();
            status.facts.state = state.name().to_owned();
            status.facts.array_index = None;
            status.facts.exit_code = status.facts.exit_code.filter(|_| state.has_ended());
            status.ended_at = if state.has_ended() {
                self.engine.reader.last_ending(id).await?.map(allot_api::status::timestamp)
            } else {
                None
            };
            status.attempts.clear();
            if !std::mem::take(&mut status.params).is_empty() {
                status.facts.name = first.job.spec.name.clone();
                status.command = first.request.details()?.argv;
            }
            let size = states.values().sum();
            let held =
                self.engine.read(move |state| Ok(state.scheduler.cell().members(id).filter(|job| job.held).count()));
            status.array = Some(ArrayStatus {
                size,
                held: held.await? as u64,
                states: states.into_iter().map(|(state, n)| (state.name().to_owned(), n)).collect(),
            });
            return Ok(status);
        }
    }
}
