//! How long a job will run, going by its user's latest jobs. The store keeps a `Run` as JSON.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::job::{Attempt, Job, JobSpec, Kind, Outcome, WorkerEnd};
use crate::layout::Layout;
use crate::units::WHOLE;
use crate::{Span, Time};

/// For each user, and of those for each name, command and size, so that a sweep does not push out the weekly job.
const RUNS_KEPT: usize = 48;
const ALIKE_KEPT: usize = 8;
/// A run's weight is cut by this for each of name, command and size that differs, and by the second for its limit.
const UNLIKE: (f64, f64) = (0.25, 0.125);
/// And by this for each run that is more alike, or as alike and newer.
const DECAY: f64 = 0.85;
/// Quick failures end first, so early history is too short. These parts of the limit weigh against it.
const PARTS_OF_LIMIT: [f64; 4] = [1.0 / 16.0, 0.25, 0.5, f64::INFINITY];
const WEIGHT_OF_LIMIT: f64 = 0.5;
/// Even equal runs leave this much doubt at each end of the range.
const DOUBT: f64 = 1.2;
/// History says nothing of a job with no limit that has run so many times as long as any before it.
const OUTLIVED: f64 = 4.0;

/// The ends of a range that should hold four cases in five, and its middle.
pub const RANGE: [f64; 3] = [0.1, 0.5, 0.9];

pub fn fingerprint(what: impl std::hash::Hash) -> u32 {
    FxBuildHasher.hash_one(what) as u32
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    /// Of its name, its command and its size.
    pub traits: [u32; 3],
    pub limit: Option<Span>,
    /// At speed 1. `None` where it ran to its limit.
    pub work: Option<Span>,
}

fn traits(spec: &JobSpec) -> [u32; 3] {
    [
        fingerprint(&spec.name),
        spec.command,
        fingerprint((spec.shape.workers(), spec.shape.total().amounts().map(f64::to_bits))),
    ]
}

/// Notebooks and services end when someone says so.
pub(crate) fn ends_by_itself(spec: &JobSpec) -> bool {
    spec.kind == Kind::Job && !spec.restart_always
}

/// That of its latest attempt's slowest node.
pub fn speed_of(job: &Job, layout: &Layout) -> f64 {
    let workers = job.attempts.last().into_iter().flat_map(|attempt| &attempt.workers);
    workers.map(|worker| layout[worker.placement.node].machine.speed).min().unwrap_or(WHOLE) as f64 / WHOLE as f64
}

/// As was predicted at its start. That depends on its place, and is no part of its work.
fn fetching(attempt: &Attempt) -> Span {
    attempt.decision.as_ref().map_or(Span::ZERO, |decision| decision.fetched_in)
}

impl Run {
    /// Of a job that has ended. One that was cut off teaches nothing, even if it went on later from a checkpoint.
    pub fn of(job: &Job, layout: &Layout) -> Option<Run> {
        let outcomes = job.attempts.iter().filter_map(|attempt| Some(attempt.result.as_ref()?.outcome));
        let was_cut_off = outcomes
            .into_iter()
            .any(|outcome| matches!(outcome, Outcome::Preempted | Outcome::Lost | Outcome::Cancelled));
        let is_whole = ends_by_itself(&job.spec) && !was_cut_off && job.retry_counters.requeues == 0;
        let last = job.attempts.last().filter(|_| is_whole)?;
        last.workers.iter().all(|worker| matches!(worker.end(), Some(WorkerEnd::Exited { .. }))).then_some(())?;
        let ran = last.result.as_ref()?.at - last.started;
        let left_at_warning = last.warned && last.result.as_ref()?.outcome == Outcome::TimedOut;
        let work = (ran < job.limit() && !left_at_warning)
            .then(|| Span::of_secs_f64(ran.0.saturating_sub(fetching(last).0) as f64 / 1000.0 * speed_of(job, layout)));
        Some(Run { traits: traits(&job.spec), limit: job.spec.time_limit, work })
    }

    /// `runs` are oldest first.
    pub fn add_to(self, runs: &mut Vec<Run>) {
        let mut alike = (0..runs.len()).filter(|&at| runs[at].traits == self.traits);
        let oldest_alike = alike.next().filter(|_| alike.count() + 1 >= ALIKE_KEPT);
        oldest_alike.or((runs.len() >= RUNS_KEPT).then_some(0)).into_iter().for_each(|at| _ = runs.remove(at));
        runs.push(self);
    }

    /// How alike it is to a job, and the seconds that it suggests for that. Infinity means the whole limit.
    fn suggest(&self, traits: [u32; 3], limit: Option<Span>) -> (f64, f64) {
        let differences = self.traits.iter().zip(traits).filter(|(ours, theirs)| **ours != *theirs).count();
        // The same job takes as long under any limit. Of another, only the part of the limit that it used carries over.
        let has_other_limit = differences > 0 && self.limit != limit;
        let likeness = UNLIKE.0.powi(differences as i32) * if has_other_limit { UNLIKE.1 } else { 1.0 };
        let seconds = match (self.work, self.limit, limit) {
            (Some(work), Some(was), Some(is)) if has_other_limit => work.as_secs_f64() * is.0 as f64 / was.0 as f64,
            (Some(work), ..) | (None, Some(work), None) => work.as_secs_f64(),
            (None, ..) => f64::INFINITY,
        };
        (likeness, seconds)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    History,
    /// Its `expected_duration`.
    Stated,
    Limit,
    Nothing,
}

impl Basis {
    pub fn name(self) -> &'static str {
        ["history", "expected_duration", "time_limit", "nothing"][self as usize]
    }
}

/// The run times that a job may have.
#[derive(Clone, Debug)]
pub struct Prediction {
    pub basis: Basis,
    /// How many runs it goes by, and how many of those had its name, command and size.
    pub runs: [usize; 2],
    limit: Span,
    /// Seconds at speed 1, rising, each with its weight.
    cases: SmallVec<[(f64, f64); 8]>,
}

impl Prediction {
    /// `runs` are its user's.
    pub fn new(spec: &JobSpec, runs: &[Run]) -> Prediction {
        let (limit, stated) = (spec.time_limit.map(Span::as_secs_f64), spec.work.as_ref().and_then(|it| it.expected));
        let mut prediction = Prediction {
            basis: Basis::Nothing,
            runs: [0; 2],
            limit: spec.time_limit.unwrap_or(Span::FOREVER),
            cases: SmallVec::new(),
        };
        if let Some(stated) = stated {
            prediction.basis = Basis::Stated;
            prediction.cases.extend(
                [(0.6, 1.0), (1.0, 3.0), (1.6, 1.0)].map(|(part, weight)| (part * stated.as_secs_f64(), weight)),
            );
        } else if ends_by_itself(spec) && !runs.is_empty() {
            prediction.learn(spec, runs);
        } else if let Some(limit) = limit {
            prediction.basis = Basis::Limit;
            prediction.cases.extend([(limit / 16.0, 0.15), (limit / 4.0, 0.15), (f64::INFINITY, 0.7)]);
        }
        prediction
    }

    fn learn(&mut self, spec: &JobSpec, runs: &[Run]) {
        let traits = traits(spec);
        let mut suggestions = Vec::from_iter(runs.iter().rev().map(|run| run.suggest(traits, spec.time_limit)));
        suggestions.sort_by(|a, b| b.0.total_cmp(&a.0));
        let decays = std::iter::successors(Some(1.0), |decay| Some(decay * DECAY));
        self.cases =
            suggestions.iter().zip(decays).map(|(&(likeness, seconds), decay)| (seconds, likeness * decay)).collect();
        if let Some(limit) = spec.time_limit {
            let least = suggestions.iter().map(|&(_, seconds)| seconds).fold(f64::INFINITY, f64::min);
            let weight = WEIGHT_OF_LIMIT / PARTS_OF_LIMIT.len() as f64;
            self.cases.extend(PARTS_OF_LIMIT.map(|part| ((part * limit.as_secs_f64()).max(least), weight)));
        }
        self.cases.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        (self.basis, self.runs) =
            (Basis::History, [runs.len(), runs.iter().filter(|run| run.traits == traits).count()]);
    }

    /// Whether it goes only by jobs that were not like this one, with no time limit to bound the error.
    pub fn is_open_ended(&self) -> bool {
        self.basis == Basis::History && self.runs[1] == 0 && self.limit == Span::FOREVER
    }

    /// The seconds at speed 1 that this part of such jobs stay within, of those that have done so many.
    fn work(&self, part: f64, done: f64) -> f64 {
        if self.is_open_ended() && part > RANGE[1] {
            return f64::INFINITY;
        }
        let open = &self.cases[self.cases.partition_point(|&(seconds, _)| seconds < done)..];
        let mut left = part * open.iter().map(|&(_, weight)| weight).sum::<f64>();
        let reaches = |&&(_, weight): &&(f64, f64)| {
            left -= weight;
            left <= 0.0
        };
        match (open.iter().find(reaches), self.cases.last()) {
            (Some((seconds, _)), _) => (seconds * DOUBT.powf((part - RANGE[1]) / (RANGE[2] - RANGE[1]))).max(done),
            // Half of those that have outrun all that is known go on for a third as long again.
            (None, Some((longest, _))) if done < OUTLIVED * longest && !self.is_open_ended() => {
                done / (1.0 - part).powf(0.4)
            }
            _ => f64::INFINITY,
        }
    }

    /// The time that this part of such jobs end within, at speed 1.
    pub fn length(&self, part: f64) -> Span {
        Span::of_secs_f64(self.work(part, 0.0)).min(self.limit)
    }

    /// The same for a job's open attempt if it has one, allowing for its place and for how long it has run.
    pub fn length_of(&self, job: &Job, layout: &Layout, part: f64, now: Time) -> Span {
        let Some(attempt) = job.attempt() else { return self.length(part) };
        let (speed, fetching) = (speed_of(job, layout), fetching(attempt));
        let done = (now - (attempt.started + fetching)).as_secs_f64() * speed;
        (Span::of_secs_f64(self.work(part, done) / speed) + fetching).min(self.limit)
    }

    /// The median at speed 1, where history gives one below the limit.
    pub fn changed_stats(&self) -> Option<Span> {
        Some(self.length(RANGE[1])).filter(|&work| self.basis == Basis::History && work < self.limit)
    }
}
