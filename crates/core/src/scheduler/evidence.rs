//! Telling hardware that fails jobs from jobs that fail anywhere.
//!
//! A *streak* is the quick failures on a node or a GPU since a job last did well there. A *witness* is a run of the same
//! program that did well elsewhere. None of this is stored, so a restart forgets only what was not yet proved.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::cell::Hardware;
use crate::resources::Devices;
use crate::{JobId, NodeId, Span, Time};

/// A failure is quick if it comes within this time, and a run that lasts longer has done well.
pub const QUICK: Span = Span::secs(300);
/// This many failures in a row, each with a witness, prove hardware bad.
pub const PROOF: usize = 3;
/// So do this many jobs of several users while others work, or of one user whose program has ever done well elsewhere.
const PROOF_BY_NUMBERS: usize = 8;
const SEVERAL_USERS: usize = 3;
/// A streak proves nothing if a program's own failures would give one as long with more than this chance.
const CHANCE: f64 = 0.05;
/// Nobody mends a program this quickly, so jobs that were submitted so close together run the same code.
pub const SAME_BATCH: Span = Span::secs(5);
/// A program that has failed in so many places, and has done well in none, is at fault itself.
const EVERYWHERE: usize = 8;
const FAILURES_KEPT: usize = 16;
const RUNS_KEPT: usize = 256;
const PROGRAMS_KEPT: usize = 1024;
const REMEMBERED_FOR: Span = Span::secs(86_400);

/// One worker's run.
#[derive(Clone, Debug)]
pub struct Run {
    pub job: JobId,
    pub attempt: u32,
    pub program: u32,
    pub submitted: Time,
    pub started: Time,
    pub ended: Time,
    pub node: NodeId,
    pub uses_gpus: bool,
    /// Its [own GPUs](Hardware::own_gpus).
    pub gpus: Devices,
    pub has_failed: bool,
}

impl Run {
    pub fn length(&self) -> Span {
        self.ended - self.started
    }

    pub fn is_on(&self, Hardware { node, gpu }: Hardware) -> bool {
        self.node == node && gpu.is_none_or(|gpu| self.gpus.contains(&gpu) || self.uses_gpus && self.gpus.is_empty())
    }

    fn is_beside(&self, other: &Run) -> bool {
        self.node == other.node && (self.gpus.is_empty() || self.gpus.iter().any(|gpu| other.gpus.contains(gpu)))
    }

    /// Returns its node, and then each of its own GPUs.
    pub fn hardware(&self) -> impl Iterator<Item = Hardware> {
        [None].into_iter().chain(self.gpus.iter().copied().map(Some)).map(|gpu| Hardware { node: self.node, gpu })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Streak {
    /// The latest failures, each with its user.
    pub failures: VecDeque<(Run, String)>,
    pub length: usize,
    /// The length at which it was last looked into. It must double before it holds a program up again.
    pub length_at_suspicion: usize,
    /// How many jobs have been given another attempt for its sake. Each doubles the next suspicion.
    pub probes: u32,
    /// Whether it has been proved, although its hardware could not be closed.
    pub is_proved: bool,
}

impl Streak {
    pub fn runs(&self) -> impl Iterator<Item = &Run> + Clone {
        self.failures.iter().map(|(run, _)| run)
    }

    pub fn users(&self) -> BTreeSet<&str> {
        self.failures.iter().map(|(_, user)| user.as_str()).collect()
    }

    pub fn jobs(&self) -> BTreeSet<JobId> {
        self.runs().map(|run| run.job).collect()
    }

    pub fn programs(&self) -> BTreeSet<u32> {
        self.runs().map(|run| run.program).collect()
    }

    /// Returns how long a run must last in order to show that it does better.
    pub fn time_to_outlast(&self) -> Span {
        self.runs().map(|run| Span(run.length().0 * 2)).fold(Span::secs(2), Span::max).min(QUICK)
    }

    /// Whether one GPU was in all the failures, and so explains them better than its node does.
    pub fn has_common_gpu(&self) -> bool {
        let mut first = self.runs().take(1).flat_map(|run| &run.gpus);
        first.any(|gpu| self.runs().all(|run| run.gpus.contains(gpu)))
    }

    /// Whether enough of the failures came one after another, as they do when a node hands out its one bad GPU.
    fn is_sequential(&self) -> bool {
        let mut free_from = Time(0);
        let follows =
            |run: &&Run| run.started >= free_from && std::mem::replace(&mut free_from, run.ended) <= run.ended;
        self.runs().filter(follows).count() >= PROOF
    }
}

/// What a program has done since it first failed.
#[derive(Clone, Debug, Default)]
struct History {
    latest: VecDeque<Run>,
    runs: usize,
    last_failure: Time,
    /// The hardware whose streaks are long enough for a witness to close them.
    accused: BTreeSet<Hardware>,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    streaks: BTreeMap<Hardware, Streak>,
    histories: BTreeMap<u32, History>,
    last_success: Time,
}

impl Evidence {
    pub fn streak(&self, hardware: Hardware) -> Option<&Streak> {
        self.streaks.get(&hardware)
    }

    pub fn streak_mut(&mut self, hardware: Hardware) -> Option<&mut Streak> {
        self.streaks.get_mut(&hardware)
    }

    pub fn forget_streaks(&mut self, node: NodeId, is_meant: impl Fn(Option<u16>) -> bool) {
        let all = Hardware { node, gpu: None }..=Hardware { node, gpu: Some(u16::MAX) };
        self.streaks.extract_if(all, |hardware, _| is_meant(hardware.gpu)).for_each(drop);
    }

    fn runs_of(&self, program: u32) -> impl Iterator<Item = &Run> + Clone {
        self.histories.get(&program).into_iter().flat_map(|history| &history.latest)
    }

    fn remember(&mut self, run: &Run) {
        let Some(history) = self.histories.get_mut(&run.program) else { return };
        if history.latest.len() == RUNS_KEPT {
            history.latest.pop_front();
        }
        history.latest.push_back(run.clone());
        history.runs += 1;
    }

    /// Whether there is nothing that a success could bear on.
    pub fn is_empty(&self) -> bool {
        self.histories.is_empty()
    }

    /// Ends the streaks that a run which does well has come after.
    pub fn break_streaks(&mut self, run: &Run) {
        let all = Hardware { node: run.node, gpu: None }..=Hardware { node: run.node, gpu: Some(u16::MAX) };
        let is_broken = |&hardware: &Hardware, streak: &mut Streak| {
            run.is_on(hardware)
                && streak.runs().all(|failed| failed.started <= run.started && failed.uses_gpus <= run.uses_gpus)
        };
        self.streaks.extract_if(all, is_broken).for_each(drop);
    }

    /// Records a success, and returns the hardware that it may be a witness against.
    pub fn add_success(&mut self, run: &Run) -> Vec<Hardware> {
        self.last_success = run.ended;
        self.break_streaks(run);
        self.remember(run);
        let Some(history) = self.histories.get_mut(&run.program) else { return Vec::new() };
        history.accused.retain(|hardware| self.streaks.contains_key(hardware));
        history.accused.iter().copied().collect()
    }

    pub fn add_failure(&mut self, run: &Run, user: &str) {
        let is_stale = |at: Time| run.ended - at > REMEMBERED_FOR;
        if self.histories.len() == PROGRAMS_KEPT
            && let Some((&oldest, _)) = self.histories.iter().min_by_key(|(_, history)| history.last_failure)
        {
            self.histories.remove(&oldest);
        }
        let history = self.histories.entry(run.program).or_default();
        if is_stale(history.last_failure) {
            *history = History::default();
        }
        history.last_failure = run.ended;
        self.remember(run);
        for hardware in run.hardware() {
            let streak = self.streaks.entry(hardware).or_default();
            if streak.runs().last().is_some_and(|last| is_stale(last.ended)) {
                *streak = Streak::default();
            }
            if streak.failures.len() == FAILURES_KEPT {
                streak.failures.pop_front();
            }
            streak.failures.push_back((run.clone(), user.to_owned()));
            streak.length += 1;
        }
    }

    /// Has each later success of a streak's programs bring up that streak.
    pub fn accuse(&mut self, hardware: Hardware) {
        for program in self.streaks.get(&hardware).map(Streak::programs).unwrap_or_default() {
            if let Some(history) = self.histories.get_mut(&program).filter(|history| history.accused.len() < EVERYWHERE)
            {
                history.accused.insert(hardware);
            }
        }
    }

    pub fn fails_everywhere(&self, program: u32) -> bool {
        let runs = self.runs_of(program);
        runs.clone().all(|run| run.has_failed)
            && runs.map(|run| (run.node, run.gpus.first())).collect::<BTreeSet<_>>().len() > EVERYWHERE
    }

    /// Whether a program has failed elsewhere too, and has done well nowhere.
    pub fn seems_broken(&self, program: u32, hardware: Hardware) -> bool {
        self.has_failed_off(program, hardware) && !self.has_done_well_off(program, hardware)
    }

    fn has_done_well_off(&self, program: u32, hardware: Hardware) -> bool {
        self.runs_of(program).any(|run| !run.has_failed && !run.is_on(hardware))
    }

    fn has_failed_off(&self, program: u32, hardware: Hardware) -> bool {
        self.runs_of(program).any(|run| run.has_failed && !run.is_on(hardware))
    }

    /// Returns the share of a program's runs that fail where it is known to work, leaving some hardware out.
    fn own_failure_rate(&self, program: u32, hardware: Hardware, lasting: &[Run]) -> f64 {
        let runs = self.runs_of(program).chain(lasting.iter().filter(|run| run.program == program));
        let (failed, good): (Vec<&Run>, Vec<&Run>) =
            runs.filter(|run| !run.is_on(hardware)).partition(|run| run.has_failed);
        let own = failed.iter().filter(|failed| good.iter().any(|good| good.is_beside(failed))).count();
        own as f64 / (own + good.len()).max(1) as f64
    }

    /// Whether a streak is more than its programs' own failures would be expected to give.
    pub fn is_beyond_chance(&self, hardware: Hardware, lasting: &[Run]) -> bool {
        let Some(streak) = self.streak(hardware) else { return false };
        let mut chance = 1.0;
        let mut trials = 0;
        for program in streak.programs() {
            let failures = streak.runs().filter(|run| run.program == program).count();
            chance *= self.own_failure_rate(program, hardware, lasting).powi(failures as i32);
            trials += self.histories.get(&program).map_or(0, |history| history.runs);
        }
        chance * (trials as f64) < CHANCE
    }

    /// Whether enough witnesses prove hardware bad by `needed` failures. `lasting` has the runs that have done well and
    /// have not ended.
    pub fn proves(&self, hardware: Hardware, needed: usize, picks_devices: bool, lasting: &[Run]) -> bool {
        let Some((streak, began)) = self.streak(hardware).and_then(|it| Some((it, it.runs().next()?.ended))) else {
            return false;
        };
        let has_several_users = streak.users().len() >= SEVERAL_USERS;
        let is_long = streak.jobs().len() >= PROOF_BY_NUMBERS;
        let mut proved = 0;
        for program in streak.programs() {
            let failures = streak.runs().filter(|run| run.program == program);
            let submitted = failures.clone().map(|run| run.submitted);
            let (first, last) = submitted.clone().min().zip(submitted.max()).unwrap_or_default();
            let runs = self.runs_of(program).chain(lasting).filter(|run| run.program == program && !run.has_failed);
            let (here, elsewhere): (Vec<&Run>, Vec<&Run>) = runs.partition(|run| run.is_on(hardware));
            // A node on which the program still runs well is not bad as a whole.
            let works_here = hardware.gpu.is_none() && here.iter().any(|run| run.ended > began);
            if works_here && !(picks_devices && streak.is_sequential()) {
                return false;
            }
            // A sweep's last members often fail by their parameters, so those that went before them show little.
            let is_witness = |run: &&Run| {
                let is_of_batch = first <= run.submitted + SAME_BATCH && run.submitted <= last + SAME_BATCH;
                has_several_users || is_long && run.submitted <= last || is_of_batch && run.started >= began
            };
            if elsewhere.iter().any(is_witness) {
                proved += failures.count();
            }
        }
        // One job's failures may all be its own.
        let has_enough = proved >= needed && streak.jobs().len() >= needed.min(2);
        has_several_users && is_long && self.last_success > began
            || has_enough && self.is_beyond_chance(hardware, lasting)
    }

    /// Returns the GPUs that a streak cannot tell its own from, that one included.
    pub fn suspects(&self, hardware: Hardware) -> Vec<Hardware> {
        let runs = self.streak(hardware).into_iter().flat_map(Streak::runs);
        let is_in_all = |&other: &Hardware| self.streak(other).is_some() && runs.clone().all(|run| run.is_on(other));
        let of_first = runs.clone().take(1).flat_map(Run::hardware);
        of_first.filter(|other| other.gpu.is_some() == hardware.gpu.is_some()).filter(is_in_all).collect()
    }

    /// Takes a streak whose hardware has been closed out of the evidence.
    pub fn settle(&mut self, hardware: Hardware) {
        for program in self.streaks.remove(&hardware).unwrap_or_default().programs() {
            if let Some(history) = self.histories.get_mut(&program) {
                history.latest.retain(|run| !run.has_failed || !run.is_on(hardware));
            }
        }
        // The failures that it explains say nothing of the rest of its node.
        let all = Hardware { node: hardware.node, gpu: None }..=Hardware { node: hardware.node, gpu: Some(u16::MAX) };
        self.streaks.extract_if(all, |_, streak| streak.runs().any(|run| run.is_on(hardware))).for_each(drop);
    }
}
