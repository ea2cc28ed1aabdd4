//! Judging an attempt whose workers have all ended.

use crate::cell::Cell;
use crate::job::{
    Attempt, AttemptResult, Job, OnPreempt, Outcome, Rejection, RetryCounters, State, StopCause, WorkerEnd,
};
use crate::units::count;
use crate::{Span, Time};

/// A job whose launch meets this many faults in a row is taken never to launch.
const LAUNCH_TRIES: u32 = 8;
/// A job fails once the cluster has refused its launch outright this many times in a row.
pub(super) const REFUSALS: u32 = 5;
const LONGEST_BACKOFF: Span = Span::secs(300);
/// A service that stayed up this long starts its backoff afresh.
const STEADY_RUN: Span = Span::secs(600);
/// An attempt that is lost sooner than this after its start counts towards a backoff.
const QUICK_LOSS: Span = Span::secs(30);
const KILLED: i32 = 128 + 9;
/// An executor may report times cut to whole seconds.
const CLOCK_STEP: Span = Span::secs(1);
/// A job that is requeued at its time limit stays out of line for so long, so that those who wait get its room first.
const GIVE_WAY: Span = Span::secs(1);

/// What becomes of a job after an attempt.
pub(super) enum Fate {
    Requeue { retry_counters: RetryCounters, not_before: Option<Time> },
    End(State, Option<String>),
}

/// Returns when to try again after this many failures: in 1 s after the first, doubling each time.
pub(super) fn backoff(now: Time, failures: u32) -> Time {
    now + Span::secs(1 << (failures - 1).min(16)).min(LONGEST_BACKOFF)
}

pub(super) fn refused_for_good(times: u32, cause: &str) -> String {
    format!("its launch was refused {times} times in a row: {cause}")
}

/// Returns how an attempt's workers ended. The worker that caused the others to be stopped comes first.
fn ends(attempt: &Attempt) -> impl Iterator<Item = (usize, &WorkerEnd)> + Clone {
    let culprit = attempt.stop.as_ref().and_then(|stop| match stop.cause {
        StopCause::Worker(worker) => Some(worker as usize),
        _ => None,
    });
    culprit.into_iter().chain(0..attempt.workers.len()).filter_map(|n| Some((n, attempt.workers[n].end()?)))
}

fn exit_code(end: &WorkerEnd) -> Option<i32> {
    match end {
        WorkerEnd::Exited { code, .. } | WorkerEnd::Unlaunchable { code, .. } => Some(*code),
        _ => None,
    }
}

fn failure(attempt: &Attempt) -> Option<String> {
    ends(attempt).filter(|(_, end)| exit_code(end) != Some(0)).find_map(|(worker, end)| {
        let WorkerEnd::Exited { code, note, .. } = end else { return None };
        let who = if attempt.workers.len() > 1 { format!("worker {worker}") } else { "it".to_owned() };
        Some(match note {
            Some(note) => format!("{who} exited with code {code} because {note}"),
            None => format!("{who} exited with code {code}"),
        })
    })
}

/// Returns a note for an attempt that was told to stop and was killed, so that it may not have saved its work.
fn kill_note(cell: &Cell, job: &Job, attempt: &Attempt, at: Time) -> Option<String> {
    let stop = attempt.stop.as_ref().filter(|stop| at + CLOCK_STEP >= stop.kill_at)?;
    let was_killed =
        |(_, end): &(usize, &WorkerEnd)| matches!(end, WorkerEnd::Exited { code: KILLED, signalled: true, .. });
    let (worker, _) = ends(attempt).find(was_killed)?;
    let who = if attempt.workers.len() > 1 { format!("worker {worker}") } else { "it".to_owned() };
    let grace = if matches!(stop.cause, StopCause::Evict(_)) { cell.eviction_grace(job) } else { cell.grace(job) };
    Some(match grace {
        Span::ZERO => format!("{who} was killed at once, with no grace"),
        grace => format!("{who} was killed at the end of its grace of {grace}"),
    })
}

/// Whether an attempt ended because it was warned of its time limit, and not because its work was done.
fn left_at_warning(job: &Job, attempt: &Attempt) -> bool {
    let Some(warning) = job.spec.warning.filter(|_| attempt.warned) else { return false };
    let distrusts_success = warning.means_exit || job.spec.max_requeues.is_some();
    ends(attempt).any(
        |(_, end)| matches!(end, WorkerEnd::Exited { code, signalled: true, .. } if *code != 0 || distrusts_success),
    )
}

/// Decides the result of an attempt that ended `at`, and whether its job ends or is requeued.
pub(super) fn judge(cell: &Cell, job: &Job, at: Time, now: Time) -> (AttemptResult, Fate) {
    let attempt = job.attempt().expect("only an open attempt is judged");
    let ends = ends(attempt).map(|(_, end)| end);
    let codes = ends.clone().filter_map(exit_code);
    let exit_code = codes.clone().find(|&code| code != 0).or(codes.min());
    let kill_note = kill_note(cell, job, attempt, at);
    // An exit code of 0 must not hide what the executor knows to have gone wrong.
    let remark = ends.clone().find_map(|end| match end {
        WorkerEnd::Exited { code: 0, note, .. } => note.clone(),
        _ => None,
    });
    let with_note = |cause: Option<String>| {
        cause.into_iter().chain(kill_note.clone()).chain(remark.clone()).reduce(|a, b| format!("{a}; {b}"))
    };
    let result =
        |outcome, cause| AttemptResult { at: at.max(attempt.started), outcome, exit_code, cause: with_note(cause) };
    let end =
        |outcome, state, cause: Option<String>| (result(outcome, cause.clone()), Fate::End(state, with_note(cause)));
    let requeue = |outcome, cause, retry_counters, not_before| {
        (result(outcome, cause), Fate::Requeue { retry_counters, not_before })
    };
    let retry_counters = RetryCounters { faults: 0, losses: 0, ..job.retry_counters };

    let lost = ends.clone().find_map(|end| if let WorkerEnd::Lost(cause) = end { Some(cause.clone()) } else { None });
    // Work that was done before our signal came is not thrown away, and not run again.
    let beat_our_signal = ends.clone().all(|end| matches!(end, WorkerEnd::Exited { code: 0, signalled: false, .. }));
    let lost = match attempt.stop.as_ref().map(|stop| &stop.cause) {
        Some(StopCause::Fault(cause)) if !beat_our_signal => Some(cause.clone()),
        _ => lost,
    };
    let unless_lost = |outcome| if lost.is_some() { Outcome::Lost } else { outcome };
    let time_out = |cause: String| match job.spec.max_requeues {
        None => end(Outcome::TimedOut, State::TimedOut, Some(cause)),
        Some(most) if retry_counters.requeues < most => {
            let retry_counters = RetryCounters { requeues: retry_counters.requeues + 1, ..retry_counters };
            requeue(Outcome::TimedOut, Some(cause), retry_counters, Some(now + GIVE_WAY))
        }
        Some(most) => {
            let cause = format!("{cause}, and `max_requeues` allows only {}", count(most as usize, "requeue"));
            end(Outcome::TimedOut, State::TimedOut, Some(cause))
        }
    };
    match attempt.stop.as_ref().map(|stop| &stop.cause) {
        Some(StopCause::Cancel(cause)) if !beat_our_signal || job.spec.restart_always => {
            return end(unless_lost(Outcome::Cancelled), State::Cancelled, Some(cause.clone()));
        }
        // A script that asks for this often exits at once, and with any code.
        Some(StopCause::Requeue(user)) => {
            let cause = Some(format!("{user} requeued it"));
            return requeue(unless_lost(Outcome::Requeued), cause, retry_counters, Some(now + GIVE_WAY));
        }
        // A worker on a silent node may have been cut off long before its limit.
        Some(StopCause::TimeLimit) if !beat_our_signal && lost.is_none() => {
            return time_out(format!("it reached its time limit of {}", job.time_limit()));
        }
        None if lost.is_none() && left_at_warning(job, attempt) => {
            return time_out(format!("it exited when it was warned of its time limit of {}", job.time_limit()));
        }
        Some(StopCause::Silent(silence)) if !beat_our_signal && lost.is_none() => {
            let cause = Some(format!("it printed nothing for {}", silence.limit));
            return match silence.then {
                OnPreempt::Requeue => requeue(Outcome::TimedOut, cause, retry_counters, None),
                OnPreempt::End => end(Outcome::TimedOut, State::TimedOut, cause),
            };
        }
        Some(StopCause::Idle(limit)) if !beat_our_signal && lost.is_none() => {
            let cause = format!("its GPUs did nothing for {limit}, which is as long as `max_idle` allows");
            return end(Outcome::TimedOut, State::TimedOut, Some(cause));
        }
        Some(StopCause::Evict(by)) if !beat_our_signal => {
            let cause = Some(
                by.map_or("a forced change of capacity evicted it".to_owned(), |by| format!("job {by} evicted it")),
            );
            return match job.on_preempt() {
                OnPreempt::Requeue => requeue(unless_lost(Outcome::Preempted), cause, retry_counters, None),
                OnPreempt::End => end(unless_lost(Outcome::Preempted), State::Preempted, cause),
            };
        }
        _ => {}
    }
    if job.is_external() {
        let withdrawn =
            ends.clone().find_map(|end| if let WorkerEnd::Withdrawn(cause) = end { Some(cause) } else { None });
        match (&lost, withdrawn) {
            // An external worker runs once. Its controller makes the next.
            (Some(_), _) => return end(Outcome::Lost, State::Failed, lost),
            (None, _) if let Some(WorkerEnd::NodeFault(cause)) = attempt.culprit().and_then(|worker| worker.end()) => {
                return end(Outcome::Lost, State::Failed, Some(cause.clone()));
            }
            (None, Some(cause)) if failure(attempt).is_none() => {
                return end(Outcome::Cancelled, State::Cancelled, Some(cause.clone()));
            }
            _ => {}
        }
    }
    if lost.is_some() {
        // The first loss is bad luck. More in a row may be the job's own doing, and must not spin.
        let losses = if at - attempt.started < QUICK_LOSS { job.retry_counters.losses.saturating_add(1) } else { 0 };
        let not_before = (losses > 1).then(|| backoff(now, losses - 1));
        return requeue(Outcome::Lost, lost, RetryCounters { losses, ..retry_counters }, not_before);
    }
    let try_again = |cause: &String, faults| {
        requeue(
            Outcome::Lost,
            Some(cause.clone()),
            RetryCounters { faults, ..retry_counters },
            Some(backoff(now, faults)),
        )
    };
    for launch in ends {
        let faults = job.retry_counters.faults + 1;
        match launch {
            WorkerEnd::Unlaunchable { cause, .. } => return end(Outcome::Failed, State::Failed, Some(cause.clone())),
            WorkerEnd::Refused(Rejection { cause, is_temporary: false }) if faults >= REFUSALS => {
                return end(Outcome::Failed, State::Failed, Some(refused_for_good(faults, cause)));
            }
            WorkerEnd::Refused(Rejection { cause, .. }) => return try_again(cause, faults.min(REFUSALS)),
            WorkerEnd::LaunchFault(cause) | WorkerEnd::NodeFault(cause) => {
                if faults < LAUNCH_TRIES {
                    return try_again(cause, faults);
                }
                return end(
                    Outcome::Failed,
                    State::Failed,
                    Some(format!("{faults} launches in a row failed: {cause}")),
                );
            }
            _ => {}
        }
    }
    let failure = failure(attempt).map(|cause| [&[cause][..], &attempt.notes].concat().join("; "));
    let outcome = if failure.is_some() { Outcome::Failed } else { Outcome::Succeeded };
    if job.spec.restart_always {
        let restarts = if at - attempt.started >= STEADY_RUN { 1 } else { retry_counters.restarts.saturating_add(1) };
        requeue(outcome, failure, RetryCounters { restarts, ..retry_counters }, Some(backoff(now, restarts)))
    } else if failure.is_none() {
        end(outcome, State::Succeeded, None)
    } else if retry_counters.failures < job.spec.retries {
        requeue(outcome, failure, RetryCounters { failures: retry_counters.failures + 1, ..retry_counters }, None)
    } else {
        end(outcome, State::Failed, failure)
    }
}
