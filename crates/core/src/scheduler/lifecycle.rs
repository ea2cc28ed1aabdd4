//! From a worker's report to the end of its job, and of the jobs that waited for it.

use super::Scheduler;
use super::judge::{Fate, judge};
use crate::cell::JobChange;
use crate::directive::Report;
use crate::job::Measured;
use crate::job::{AttemptResult, Ending, Phase, State, StopCause, WorkerEnd};
use crate::{JobId, Time, WorkerId};

pub(super) fn broken_dependency(on: JobId, state: State) -> String {
    format!("it was to run after job {on}, which ended as {state}")
}

impl Scheduler {
    /// Takes an executor's report. A report that is late or repeated changes nothing.
    pub fn report(&mut self, now: Time, report: Report) {
        match report {
            Report::Started(worker) if self.phase(worker) == Some(&Phase::Starting) => {
                self.cell.change(now, worker.job, JobChange::Worker(worker.worker, Phase::Running));
                self.note_image(now, worker);
            }
            Report::Delayed(worker, cause) if self.phase(worker) == Some(&Phase::Starting) => {
                self.cell.change(now, worker.job, JobChange::Delay(worker.worker, cause.into()));
            }
            Report::Started(_) | Report::Delayed(..) => {}
            Report::Probed(job, result) => self.take_probe(now, job, result),
            Report::Ended { worker, at, end } => match self.phase(worker) {
                Some(Phase::Starting | Phase::Running) => self.end_worker(now, worker, at, end),
                _ => self.clear_lost_worker(now, worker),
            },
        }
    }

    /// Records an attempt's measured use, unless the attempt has ended.
    pub fn record_use(&mut self, now: Time, id: JobId, attempt: u32, measured: Measured) {
        if self.cell.job(id).and_then(|job| job.attempt()).is_some_and(|open| open.number == attempt) {
            self.cell.change(now, id, JobChange::Measure(measured.into()));
        }
    }

    fn phase(&self, id: WorkerId) -> Option<&Phase> {
        let attempt = self.cell.job(id.job)?.attempt().filter(|attempt| attempt.number == id.attempt)?;
        Some(&attempt.workers.get(id.worker as usize)?.phase)
    }

    fn heeds_warning(&self, id: JobId, end: &WorkerEnd) -> bool {
        self.cell[id].attempt().is_some_and(|attempt| attempt.warned)
            && matches!(end, WorkerEnd::Exited { signalled: true, .. })
    }

    pub(super) fn end_worker(&mut self, now: Time, worker: WorkerId, at: Time, end: WorkerEnd) {
        let id = worker.job;
        // Once external workers are placed, their controller decides what the end of one means for the rest.
        let stops_the_rest = if self.cell[id].is_external() {
            matches!(end, WorkerEnd::LaunchFault(_) | WorkerEnd::Unlaunchable { .. })
        } else {
            // After a warning the others are saving too, and a second signal would cut that short.
            !matches!(end, WorkerEnd::Exited { code: 0, .. }) && !self.heeds_warning(id, &end)
        };
        self.cell.change(now, id, JobChange::Worker(worker.worker, Phase::Ended(end)));
        let job = &self.cell[id];
        let is_last = self.cell[id].live_workers().next().is_none();
        if self.cell.has_delayed_jobs() && (is_last || job.is_external()) {
            let workers = job.attempt().into_iter().flat_map(|attempt| &attempt.workers);
            let nodes: Vec<_> = workers.map(|worker| worker.placement.node).collect();
            self.cell.wake_delayed_jobs(now, &nodes);
        }
        if !is_last {
            if stops_the_rest {
                self.cell.stop(now, id, StopCause::Worker(worker.worker));
            }
            return;
        }
        match judge(&self.cell, &self.cell[id], at.min(now), now) {
            // A task's framework decides what follows.
            (result, Fate::Requeue { .. }) if self.cell[id].is_task() => {
                let cause = result.cause.clone();
                self.finish(now, id, Some(result), State::Failed, cause);
            }
            (result, Fate::Requeue { retry_counters, not_before }) => {
                self.cell.change(now, id, JobChange::Requeue { result, retry_counters, not_before });
            }
            (result, Fate::End(state, cause)) => self.finish(now, id, Some(result), state, cause),
        }
    }

    /// Ends a job, and with it its children and every job that needed it to succeed.
    pub(super) fn finish(
        &mut self,
        now: Time,
        id: JobId,
        result: Option<AttemptResult>,
        state: State,
        cause: Option<String>,
    ) {
        let at = result.as_ref().map_or(now, |result| result.at);
        // Use a list and not recursion, since a chain of dependencies can be very long.
        let mut endings = vec![(id, result, Ending { at, state, cause })];
        while let Some((id, result, ending)) = endings.pop() {
            if self.cell.job(id).is_none() {
                continue;
            }
            let state = ending.state;
            self.cell.change(now, id, JobChange::Finish { result, ending });
            self.fill_array(now, id.root());
            for child in self.cell.children(id).collect::<Vec<_>>() {
                let cause = format!("its application master, job {id}, ended as {state}");
                if self.cell[child].is_pending() {
                    endings.push((child, None, Ending { at: now, state: State::Cancelled, cause: Some(cause) }));
                } else {
                    self.cell.stop(now, child, StopCause::Cancel(cause));
                }
                self.watch_nodes_of(child);
            }
            for on in [Some(id), id.array_index().map(|_| id.root())].into_iter().flatten() {
                if self.cell.dependents(on).next().is_none() {
                    continue;
                }
                let is_over = self.cell.members(on).next().is_none();
                if !is_over && state == State::Succeeded {
                    continue;
                }
                for waiter in self.cell.dependents(on).collect::<Vec<_>>() {
                    let needs_success = self.cell[waiter].waits_for.iter().any(|d| d.on == on && d.must_succeed);
                    if needs_success && state != State::Succeeded {
                        let cause = Some(broken_dependency(id, state));
                        endings.push((waiter, None, Ending { at: now, state: State::Cancelled, cause }));
                    } else if is_over {
                        self.cell.change(now, waiter, JobChange::Satisfy(on));
                    }
                }
            }
        }
    }

    /// Lets as many of an array's members into line as its limit allows.
    pub(super) fn fill_array(&mut self, now: Time, array: JobId) {
        while let Some(next) = self.cell.next_to_admit(array) {
            self.cell.change(now, next, JobChange::Admit);
        }
    }
}
