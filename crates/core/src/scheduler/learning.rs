//! Acting on how attempts end: a retry avoids where it failed, a streak of failures puts hardware under suspicion, and
//! [evidence](super::evidence) that the jobs are sound quarantines it.

use std::collections::BTreeMap;

use super::Scheduler;
use super::evidence::{PROOF, QUICK, Run, SAME_BATCH};
use super::judge::Fate;
use super::quarantine::AFTER_FAILURES;
use crate::cell::{Hardware, JobChange, Source, Stage, Suspicion};
use crate::job::{Attempt, AttemptResult, Job, Origin, Outcome, Phase, RetryCounters, Worker};
use crate::units::{count, listing};
use crate::{JobId, NodeId, Span, Time};

/// A retry waits for another place at least this long, and looks again within ten minutes.
const LEAST_PATIENCE: Span = Span::secs(30);
const MOST_PATIENCE: Span = Span::secs(600);
/// A job that fails anywhere must still come to an end, so only so many of its failures are put down to mere doubt.
const MOST_SPARED: usize = 4;

/// What an attempt's end says of the hardware.
pub(super) enum Lesson {
    Failure(Run, String),
    Success(Vec<Run>),
}

impl Scheduler {
    fn run_of(&self, job: &Job, attempt: &Attempt, worker: &Worker, ended: Time, has_failed: bool) -> Run {
        Run {
            job: job.id,
            attempt: attempt.number,
            program: job.spec.program,
            submitted: job.spec.submitted,
            started: attempt.started,
            ended,
            node: worker.placement.node,
            uses_gpus: !worker.placement.gpus.is_empty(),
            gpus: Hardware::own_gpus(self.cell.layout(), &worker.placement),
            has_failed,
        }
    }

    fn stage_of(&self, Hardware { node, gpu }: Hardware) -> Option<Stage> {
        self.cell.status(node).quarantine_of(gpu).map(|quarantine| quarantine.stage)
    }

    /// Returns what the result of a job's open attempt shows, if anything.
    pub(super) fn lesson_of(&self, id: JobId, result: &AttemptResult) -> Option<Lesson> {
        let job = &self.cell[id];
        let attempt = job.attempt()?;
        if result.outcome == Outcome::Succeeded || result.at - attempt.started >= QUICK {
            let runs = attempt.workers.iter().map(|worker| self.run_of(job, attempt, worker, result.at, false));
            let matters = !self.evidence.is_empty() || !self.cell.nodes_on_probation().is_empty();
            return (matters && result.outcome != Outcome::Lost).then(|| Lesson::Success(runs.collect()));
        }
        let run = self.run_of(job, attempt, attempt.culprit()?, result.at, true);
        let has_alternative = !run.gpus.is_empty() || self.cell.layout().nodes().nth(1).is_some();
        has_alternative.then(|| Lesson::Failure(run, job.spec.user.clone()))
    }

    /// Gives a job another attempt if the hardware that it has failed on is in doubt.
    pub(super) fn allow_for_hardware(&self, id: JobId, result: AttemptResult, fate: Fate) -> (AttemptResult, Fate) {
        let job = &self.cell[id];
        let may_be_spared =
            result.outcome == Outcome::Failed && job.spec.origin == Origin::Submitted && !job.spec.restart_always;
        let failed = job.attempt().filter(|_| may_be_spared).and_then(|attempt| Some((attempt, attempt.culprit()?)));
        let run = failed.map(|(attempt, culprit)| self.run_of(job, attempt, culprit, result.at, true));
        let Some((hardware, state)) = run.and_then(|run| self.doubt_about(job, &run)) else { return (result, fate) };
        let name = hardware.name(self.cell.layout());
        let cause = result.cause.as_ref().map(|cause| format!("{cause}; {name} is {state}, so that spends no retry"));
        let retry_counters = RetryCounters { faults: 0, losses: 0, ..job.retry_counters };
        (AttemptResult { outcome: Outcome::Lost, cause, ..result }, Fate::Requeue { retry_counters, not_before: None })
    }

    /// Returns hardware that may be to blame for a failure, and why.
    fn doubt_about(&self, job: &Job, run: &Run) -> Option<(Hardware, &'static str)> {
        let cell = &self.cell;
        let in_doubt = |stage| cell.in_doubt_on(run.node).find(|&it| run.is_on(it) && self.stage_of(it) == Some(stage));
        if let Some(hardware) = in_doubt(Stage::Closed) {
            return Some((hardware, "quarantined"));
        }
        if run.length() >= QUICK || job.times_spared() >= MOST_SPARED {
            return None;
        }
        let can_leave = |hardware| cell.could_fit_without(job.in_own_queue(), &[hardware]);
        if let Some(hardware) = in_doubt(Stage::Untried).filter(|&it| job.times_spared() == 0 || can_leave(it)) {
            return Some((hardware, "on probation"));
        }
        let is_suspect = |&hardware: &Hardware| {
            let Some(streak) = self.evidence.streak(hardware) else { return false };
            let own = streak.runs().filter(|failed| failed.program == run.program);
            // Whoever submits a job after seeing the last one fail is mending it, and wants to hear of this failure too.
            let is_of_sweep = own.clone().any(|failed| run.submitted <= failed.submitted + SAME_BATCH);
            let is_repeat = own.clone().any(|failed| failed.job == job.id);
            let is_explained = match is_repeat {
                // A retry that found no other place has shown nothing new.
                true => self.is_outlasted(run.ended, hardware),
                false => streak.is_proved || own.count() >= PROOF && is_of_sweep,
            };
            is_explained && !self.evidence.seems_broken(run.program, hardware) && can_leave(hardware)
        };
        run.hardware().filter(is_suspect).last().map(|hardware| (hardware, "under suspicion"))
    }

    /// Whether a program that has failed on some hardware has been running elsewhere for much longer.
    fn is_outlasted(&self, now: Time, hardware: Hardware) -> bool {
        let Some(long_enough) = self.evidence.streak(hardware).map(|it| it.time_to_outlast()) else { return false };
        self.open_runs(now, hardware).iter().any(|run| !run.is_on(hardware) && run.length() >= long_enough)
    }

    /// Ends a retry's wait for other hardware, unless there is still cause to doubt where it failed.
    pub(super) fn review_avoidance(&mut self, now: Time, id: JobId) {
        let job = &self.cell[id];
        let last = job
            .attempts
            .last()
            .and_then(|attempt| Some(self.run_of(job, attempt, attempt.culprit()?, attempt.result.as_ref()?.at, true)));
        let until = last.and_then(|run| {
            let is_in_doubt = |hardware| {
                let has_streak = self.evidence.streak(hardware).is_some_and(|streak| {
                    let of_job = streak.runs().filter(|failed| failed.job == id).count();
                    streak.jobs().len() > 1 || of_job > 1 && job.times_spared() > 0
                });
                (has_streak && !self.evidence.seems_broken(run.program, hardware)
                    || self.stage_of(hardware) == Some(Stage::Untried))
                    && self.cell.could_fit_without(job.in_own_queue(), &[hardware])
            };
            run.hardware().any(is_in_doubt).then(|| now + (now - run.ended).clamp(LEAST_PATIENCE, MOST_PATIENCE))
        });
        self.cell.change(now, id, JobChange::Avoid(until));
    }

    pub(super) fn learn(&mut self, now: Time, lesson: Lesson) {
        match lesson {
            Lesson::Failure(run, user) => self.learn_from_failure(now, &run, &user),
            Lesson::Success(runs) => {
                for run in &runs {
                    self.learn_from_success(now, run);
                }
            }
        }
    }

    fn learn_from_success(&mut self, now: Time, run: &Run) {
        let accused = self.evidence.add_success(run);
        self.credit(now, run);
        for hardware in accused {
            if self.is_proved(hardware, &[]) {
                self.convict(now, hardware);
            }
        }
    }

    /// Lifts the doubts that a run which does well has answered.
    fn credit(&mut self, now: Time, run: &Run) {
        let status = self.cell.status(run.node);
        if status.quarantines.is_empty() && status.suspicions.is_empty() {
            return;
        }
        let node = run.node;
        let mut suspicions = status.suspicions.clone();
        suspicions.retain(|it| self.evidence.streak(Hardware { node, gpu: it.gpu }).is_some());
        let is_telling = run.uses_gpus || self.cell.layout()[run.node].machine.gpus == 0;
        self.update_node(now, run.node, |status| {
            status.suspicions = suspicions;
            for quarantine in
                status.quarantines.iter_mut().filter(|it| it.stage == Stage::Untried && it.since <= run.started)
            {
                if is_telling && run.is_on(Hardware { node: run.node, gpu: quarantine.gpu }) {
                    quarantine.stage = Stage::Probation;
                }
            }
        });
    }

    fn learn_from_failure(&mut self, now: Time, run: &Run, user: &str) {
        self.evidence.add_failure(run, user);
        if self.evidence.fails_everywhere(run.program) {
            return;
        }
        let last_result = self.cell.job(run.job).and_then(|job| job.attempts.last()?.result.as_ref());
        let was_spared = last_result.is_some_and(|result| result.outcome == Outcome::Lost);
        if let Some(job) = self.cell.job(run.job).filter(|job| !job.spec.restart_always) {
            let patience = Span(run.length().0 * 4).clamp(LEAST_PATIENCE, MOST_PATIENCE);
            let until = job.not_before.unwrap_or(now) + patience;
            let Some(&hardware) = self.cell.failed_on(job).first() else { return };
            if self.cell.could_fit_without(job.in_own_queue(), &[hardware]) {
                self.cell.change(now, run.job, JobChange::Avoid(Some(until)));
                self.suspect_slightly(now, hardware, run.program, until);
            }
        }
        for hardware in run.hardware() {
            self.consider(now, hardware, run.program, was_spared);
        }
    }

    fn failures_needed(&self, hardware: Hardware) -> usize {
        if self.stage_of(hardware) == Some(Stage::Untried) { 1 } else { PROOF }
    }

    /// Puts hardware under suspicion if its streak has grown long enough. Each suspicion ends with a job trying it again.
    fn consider(&mut self, now: Time, hardware: Hardware, program: u32, was_spared: bool) {
        let Some(streak) = self.evidence.streak(hardware).filter(|_| self.has_long_streak(hardware)) else { return };
        let is_due = was_spared
            || streak.length >= 2 * streak.length_at_suspicion && self.evidence.is_beyond_chance(hardware, &[]);
        let is_open = self.cell.suspected_by(program).all(|other| other != hardware);
        self.evidence.accuse(hardware);
        if is_due
            && is_open
            && let Some(streak) = self.evidence.streak_mut(hardware)
        {
            streak.length_at_suspicion = streak.length;
            streak.probes += u32::from(was_spared);
            let length = Span(streak.time_to_outlast().0 << streak.probes.min(16)).min(AFTER_FAILURES);
            self.suspect(now, hardware, program, now + length);
        }
    }

    fn suspect(&mut self, now: Time, Hardware { node, gpu }: Hardware, program: u32, until: Time) {
        self.update_node(now, node, |status| {
            status.suspicions.retain(|other| (other.gpu, other.program) != (gpu, program));
            status.suspicions.push(Suspicion { gpu, program, until });
        });
    }

    /// Returns the runs of a streak's programs that have not ended.
    fn open_runs(&self, now: Time, hardware: Hardware) -> Vec<Run> {
        let Some(streak) = self.evidence.streak(hardware) else { return Vec::new() };
        let mut runs = Vec::new();
        for assignment in self.cell.layout().node_ids().flat_map(|node| self.cell.assignments(node)) {
            let job = &self.cell[assignment.job];
            if let Some(attempt) = job.attempt().filter(|attempt| attempt.stop.is_none())
                && let worker = &attempt.workers[assignment.worker as usize]
                && worker.phase == Phase::Running
                && streak.runs().any(|failed| failed.program == job.spec.program)
            {
                runs.push(self.run_of(job, attempt, worker, now, false));
            }
        }
        runs
    }

    /// Decides the suspicions of a node that are due.
    pub(super) fn review_suspicions(&mut self, now: Time, node: NodeId) {
        let status = self.cell.status(node);
        let due = status.suspicions.iter().chain(&status.slight_suspicions).filter(|it| it.until <= now);
        let due: BTreeMap<Option<u16>, u32> = due.map(|it| (it.gpu, it.program)).collect();
        self.update_node(now, node, |status| {
            status.suspicions.retain(|suspicion| suspicion.until > now);
            status.slight_suspicions.retain(|suspicion| suspicion.until > now);
        });
        for (gpu, program) in due {
            let hardware = Hardware { node, gpu };
            if !self.has_long_streak(hardware) {
                continue;
            }
            let open = self.open_runs(now, hardware);
            let lasting = Vec::from_iter(open.iter().filter(|run| run.length() >= QUICK).cloned());
            for run in &lasting {
                self.evidence.break_streaks(run);
            }
            if self.is_proved(hardware, &lasting) {
                self.convict(now, hardware);
            } else if !open.is_empty() {
                // A witness may yet start, and run for days.
                self.suspect_slightly(now, hardware, program, now + QUICK);
            }
        }
    }

    fn suspect_slightly(&mut self, now: Time, Hardware { node, gpu }: Hardware, program: u32, until: Time) {
        self.update_node(now, node, |status| {
            status.slight_suspicions.retain(|other| (other.gpu, other.program) != (gpu, program));
            status.slight_suspicions.push(Suspicion { gpu, program, until });
        });
    }

    /// Whether hardware that is open has failed often enough in a row to be looked into.
    fn has_long_streak(&self, hardware: Hardware) -> bool {
        let needed = self.failures_needed(hardware);
        let Some(streak) = self.evidence.streak(hardware).filter(|streak| streak.length >= needed) else {
            return false;
        };
        let is_one_gpu = hardware.gpu.is_none() && needed == PROOF && streak.has_common_gpu();
        !is_one_gpu && self.stage_of(hardware) != Some(Stage::Closed)
    }

    fn is_proved(&self, hardware: Hardware, lasting: &[Run]) -> bool {
        let picks_devices = self.cell.layout()[hardware.node].machine.picks_devices;
        self.evidence.proves(hardware, self.failures_needed(hardware), picks_devices, lasting)
    }

    /// Acts against hardware that has been proved bad, and gives back the retries that it cost.
    fn convict(&mut self, now: Time, hardware: Hardware) {
        // A node that is bad as a whole explains the failures on each of its GPUs.
        let node = Hardware { gpu: None, ..hardware };
        if node != hardware && self.evidence.streak(node).is_some_and(|streak| streak.is_proved) {
            return;
        }
        let suspects = self.evidence.suspects(hardware);
        let Some(streak) = self.evidence.streak_mut(hardware) else { return };
        streak.is_proved = true;
        let streak = streak.clone();
        let users = streak.users();
        let source = Source::Failures(users.first().filter(|_| users.len() == 1).map(|&user| user.to_owned()));
        let attempts = count(streak.length, "attempt");
        let names = listing(suspects.iter().map(|suspect| suspect.name(self.cell.layout())), "or");
        if suspects.len() > 1 {
            // Smaller jobs will show which it is.
            let cause = format!("{attempts} in a row failed quickly on it and on the GPUs beside it");
            self.doubt(now, hardware, cause);
        } else if self.may_close_for(hardware, &source) {
            self.evidence.settle(hardware);
            let cause = format!("{attempts} in a row failed on it quickly, and the like did well elsewhere");
            self.close(now, hardware, source, cause);
        } else {
            self.doubt(now, hardware, format!("{attempts} in a row failed on it quickly"));
        }
        let cause = format!("{names} was found to be at fault, so that spends no retry");
        for run in streak.runs() {
            self.excuse(now, run.job, run.attempt, &cause);
        }
    }
}
