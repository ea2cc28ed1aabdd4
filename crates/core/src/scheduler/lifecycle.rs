//! From a worker's report to the end of its job, and of the jobs that waited for it.

use super::Scheduler;
use super::judge::{Fate, judge};
use crate::cell::{Change, JobChange};
use crate::directive::Report;
use crate::job::Measured;
use crate::job::{AttemptResult, Condition, Dependency, Ending, JobSpec, Phase, State, StopCause, WorkerEnd};
use crate::{JobId, Time, WorkerId};

pub(super) fn broken_dependency(on: JobId, state: State) -> String {
    if state == State::Succeeded {
        return format!("it was to run only if job {on} did not succeed");
    }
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
            Report::Delayed(worker, cause) if matches!(self.phase(worker), Some(Phase::Starting | Phase::Running)) => {
                self.cell.change(now, worker.job, JobChange::Delay(worker.worker, cause.into()));
            }
            Report::Started(_) | Report::Delayed(..) => {}
            Report::Noted(worker, note) => self.note(now, worker.job, worker.attempt, note),
            Report::Harmed(worker, cause) => self.spare_from_fault(now, worker.job, worker.attempt, &cause),
            Report::Fault(node, fault) => self.take_fault(now, &node, fault),
            Report::Faults(node, faults) => self.set_faults(now, &node, faults),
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

    /// Tells a job's user something about an attempt, unless that has ended or has been told so, or too much, already.
    pub fn note(&mut self, now: Time, id: JobId, attempt: u32, note: String) {
        let open = self.cell.job(id).and_then(|job| job.attempt()).filter(|open| open.number == attempt);
        if open.is_some_and(|open| open.notes.len() < crate::job::NOTES_KEPT && !open.notes.contains(&note)) {
            self.cell.change(now, id, JobChange::Note(note));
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
        if let WorkerEnd::NodeFault(_) = &end {
            self.take_launch_fault(now, worker);
        }
        // Once external workers are placed, their controller decides what the end of one means for the rest.
        let stops_the_rest = if self.cell[id].is_external() {
            matches!(end, WorkerEnd::LaunchFault(_) | WorkerEnd::NodeFault(_) | WorkerEnd::Unlaunchable { .. })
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
        let (result, fate) = judge(&self.cell, &self.cell[id], at.min(now), now);
        let (result, fate) = self.allow_for_hardware(id, result, fate);
        let lesson = self.lesson_of(id, &result);
        match (result, fate) {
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
        if let Some(lesson) = lesson {
            self.learn(now, lesson);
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
                let is_over = self.cell.is_over(on);
                if !is_over && state == State::Succeeded {
                    continue;
                }
                for waiter in self.cell.dependents(on).collect::<Vec<_>>() {
                    let waits_for = self.cell.dependencies_of(waiter);
                    let needs = |condition| waits_for.contains(&Dependency { on, condition });
                    if needs(if state == State::Succeeded { Condition::Fails } else { Condition::Succeeds }) {
                        let cause = broken_dependency(if state == State::Succeeded { on } else { id }, state);
                        if !self.cancel_in_turns(now, waiter, &cause) {
                            let ending = Ending { at: now, state: State::Cancelled, cause: Some(cause) };
                            endings.extend(self.cell.members(waiter).map(|job| (job.id, None, ending.clone())));
                        }
                    } else if is_over {
                        // Jobs tend to end in order, so the last is the likeliest to be left.
                        if waits_for.iter().rev().all(|dependency| self.cell.is_over(dependency.on)) {
                            self.set_dependencies(now, waiter, Vec::new());
                        }
                    } else if needs(Condition::Fails) {
                        // A member has failed, so the others need only end.
                        let mut waits_for = waits_for.to_vec();
                        for dependency in waits_for.iter_mut().filter(|dependency| dependency.on == on) {
                            dependency.condition = Condition::Ends;
                        }
                        self.set_dependencies(now, waiter, waits_for);
                    }
                }
            }
        }
    }

    /// Replaces a job's own dependencies, or those that an array's members share.
    fn set_dependencies(&mut self, now: Time, waiter: JobId, waits_for: Vec<Dependency>) {
        let Some(first) = self.cell.members(waiter).next() else { return };
        let change = if first.id == waiter {
            Change::Job(waiter, JobChange::Depend(waits_for))
        } else {
            Change::Reshape(waiter, JobSpec { array_waits_for: waits_for, ..JobSpec::clone(&first.spec) }.into())
        };
        self.cell.apply(now, change);
    }

    /// Lets as many of an array's members into line as its limit allows.
    pub(super) fn fill_array(&mut self, now: Time, array: JobId) {
        while let Some(next) = self.cell.next_to_admit(array) {
            self.cell.change(now, next, JobChange::Admit);
        }
    }
}
