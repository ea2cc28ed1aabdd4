//! Predicts how long a job will run from its user's latest jobs. The store keeps a `Run` as JSON.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::job::{Attempt, Job, JobSpec, Kind, Outcome, WorkerEnd};
use crate::layout::Layout;
use crate::units::WHOLE;
use crate::{Span, Time};

/// How many runs are kept for each user.
const RUNS_KEPT: usize = 48;
/// How many of those may share a name, command and size, so that a sweep does not push out the weekly job.
const ALIKE_KEPT: usize = 8;
/// A run's weight is multiplied by this for each of its name, command and size that differs from the job's.
const MISMATCH_FACTOR: f64 = 0.25;
/// The weight of a run that differs is also multiplied by this if it had another time limit.
const OTHER_LIMIT_FACTOR: f64 = 0.125;
/// A run's weight is multiplied by this for each run that is more similar, or as similar and newer.
const DECAY: f64 = 0.85;
/// Quick failures end first, so early history is biased short. These fractions of the time limit are added as cases to
/// offset that.
const PARTS_OF_LIMIT: [f64; 4] = [1.0 / 16.0, 0.25, 0.5, f64::INFINITY];
const WEIGHT_OF_LIMIT: f64 = 0.5;
/// Even when all runs are equal, each end of the range is this factor away from the median.
const MIN_SPREAD: f64 = 1.2;
/// History predicts nothing for a job with no limit that has run this many times as long as any before it.
const OUTLIVED: f64 = 4.0;

/// A job is brief if this part of its predicted run times is within `BRIEF`.
const ALL_BUT_SURE: f64 = 0.95;
pub const BRIEF: Span = Span::secs(3600);

/// The quantiles of a prediction: the ends of a range that should hold four cases in five, and the median.
pub const RANGE: [f64; 3] = [0.1, 0.5, 0.9];

pub fn fingerprint(what: impl std::hash::Hash) -> u32 {
    FxBuildHasher.hash_one(what) as u32
}

/// Returns a fingerprint that the jobs of a sweep have in common, from the name of their script.
pub fn program(user: &str, script: &str) -> u32 {
    fingerprint((user, script.replace(|c: char| c.is_ascii_digit(), "")))
}

/// What the history keeps of one finished job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    /// The fingerprints of the job's name, command and size.
    pub traits: [u32; 3],
    pub limit: Option<Span>,
    /// The run time at speed 1, or `None` if the job ran to its limit.
    pub work: Option<Span>,
}

fn traits(spec: &JobSpec) -> [u32; 3] {
    [
        fingerprint(&spec.name),
        spec.command,
        fingerprint((spec.shape.workers(), spec.shape.total().amounts().map(f64::to_bits))),
    ]
}

/// Whether a job ends without being told to. Notebooks and services do not.
pub(crate) fn ends_by_itself(spec: &JobSpec) -> bool {
    spec.kind == Kind::Job && !spec.restart_always
}

/// Returns the speed of the slowest node in a job's latest attempt.
pub fn speed_of(job: &Job, layout: &Layout) -> f64 {
    let workers = job.attempts.last().into_iter().flat_map(|attempt| &attempt.workers);
    workers.map(|worker| layout[worker.placement.node].machine.speed).min().unwrap_or(WHOLE) as f64 / WHOLE as f64
}

/// Returns the fetch time predicted at an attempt's start. It depends on the placement, so it does not count as work.
fn fetching(attempt: &Attempt) -> Span {
    attempt.decision.as_ref().map_or(Span::ZERO, |decision| decision.fetched_in)
}

impl Run {
    /// Returns the run of a job that has ended. A job that was interrupted gives none, even if it resumed from a
    /// checkpoint.
    pub fn of(job: &Job, layout: &Layout) -> Option<Run> {
        let outcomes = job.attempts.iter().filter_map(|attempt| Some(attempt.result.as_ref()?.outcome));
        let was_cut_off = outcomes.into_iter().any(|outcome| {
            matches!(outcome, Outcome::Preempted | Outcome::Lost | Outcome::Cancelled | Outcome::Requeued)
        });
        let is_whole = ends_by_itself(&job.spec) && !was_cut_off && job.retry_counters.requeues == 0;
        let last = job.attempts.last().filter(|_| is_whole)?;
        if !last.workers.iter().all(|worker| matches!(worker.end(), Some(WorkerEnd::Exited { .. }))) {
            return None;
        }
        let ran = last.result.as_ref()?.at - last.started;
        let left_at_warning = last.warned && last.result.as_ref()?.outcome == Outcome::TimedOut;
        let work = (ran < job.time_limit() && !left_at_warning)
            .then(|| Span::of_secs_f64(ran.0.saturating_sub(fetching(last).0) as f64 / 1000.0 * speed_of(job, layout)));
        Some(Run { traits: traits(&job.spec), limit: job.spec.time_limit, work })
    }

    /// Appends this run to `runs`, which are oldest first, and drops an old one if too many are kept.
    pub fn add_to(self, runs: &mut Vec<Run>) {
        let mut alike = (0..runs.len()).filter(|&at| runs[at].traits == self.traits);
        let oldest_alike = alike.next().filter(|_| alike.count() + 1 >= ALIKE_KEPT);
        if let Some(at) = oldest_alike {
            runs.remove(at);
        } else if runs.len() >= RUNS_KEPT {
            runs.remove(0);
        }
        runs.push(self);
    }

    /// Returns this run's similarity to a job, and the seconds that it suggests for the job. Infinity means the whole
    /// limit.
    fn suggest(&self, traits: [u32; 3], limit: Option<Span>) -> (f64, f64) {
        let differences = self.traits.iter().zip(traits).filter(|(ours, theirs)| **ours != *theirs).count();
        // The same job takes as long under any limit. For a different job, only the fraction of the limit carries over.
        let has_other_limit = differences > 0 && self.limit != limit;
        let similarity =
            MISMATCH_FACTOR.powi(differences as i32) * if has_other_limit { OTHER_LIMIT_FACTOR } else { 1.0 };
        let seconds = match (self.work, self.limit, limit) {
            (Some(work), Some(was), Some(is)) if has_other_limit => work.as_secs_f64() * is.0 as f64 / was.0 as f64,
            (Some(work), ..) | (None, Some(work), None) => work.as_secs_f64(),
            (None, ..) => f64::INFINITY,
        };
        (similarity, seconds)
    }
}

/// How much of their time limits a site's jobs use. Each user counts once, however many jobs they run.
#[derive(Clone, Debug, Default)]
pub struct LimitUse {
    /// The middle of each tenth of the distribution. Infinity means the whole limit.
    parts: Vec<f64>,
    users: usize,
}

impl LimitUse {
    /// Fewer users say more about themselves than about a newcomer.
    const MIN_USERS: usize = 3;
    const PARTS: usize = 10;

    pub fn of<'a>(histories: impl Iterator<Item = &'a [Run]>) -> LimitUse {
        let part = |run: &Run| {
            let limit = run.limit?.as_secs_f64();
            Some(run.work.map_or(f64::INFINITY, |work| work.as_secs_f64() / limit))
        };
        let mut weighted = Vec::new();
        let mut users = 0;
        for runs in histories {
            let parts = Vec::from_iter(runs.iter().filter_map(part));
            users += usize::from(!parts.is_empty());
            weighted.extend(parts.iter().map(|&part| (part, 1.0 / parts.len() as f64)));
        }
        if users < Self::MIN_USERS {
            return LimitUse::default();
        }
        weighted.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let mut parts = Vec::new();
        let mut below = 0.0;
        for (part, weight) in weighted {
            below += weight / users as f64;
            parts.resize((below * Self::PARTS as f64).round() as usize, part);
        }
        LimitUse { parts, users }
    }

    /// Returns run times in seconds under this limit. Their weights add up to the number of users.
    fn cases(&self, limit: f64) -> impl Iterator<Item = (f64, f64)> {
        self.parts.iter().map(move |part| (part * limit, self.users as f64 / Self::PARTS as f64))
    }
}

/// What a prediction is based on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    History,
    /// The job's own `expected_duration`.
    Stated,
    Limit,
    Nothing,
}

impl Basis {
    pub fn name(self) -> &'static str {
        ["history", "expected_duration", "time_limit", "nothing"][self as usize]
    }
}

/// A weighted distribution of the run times that a job may have.
#[derive(Clone, Debug)]
pub struct Prediction {
    pub basis: Basis,
    /// How many runs the prediction uses, and how many of those had the job's name, command and size.
    pub runs: [usize; 2],
    limit: Span,
    /// The possible run times in seconds at speed 1, in rising order, each with its weight.
    cases: SmallVec<[(f64, f64); 8]>,
}

impl Prediction {
    /// Predicts a job's run time. `runs` is the history of the job's user, and `others` fills in where that is short.
    pub fn new(spec: &JobSpec, runs: &[Run], others: &LimitUse) -> Prediction {
        let limit = spec.time_limit.map(Span::as_secs_f64);
        let given = spec.work.as_ref().and_then(|hints| hints.expected);
        let mut prediction = Prediction {
            basis: Basis::Nothing,
            runs: [0; 2],
            limit: spec.time_limit.unwrap_or(Span::FOREVER),
            cases: SmallVec::new(),
        };
        if let Some(given) = given {
            prediction.basis = Basis::Stated;
            prediction.cases.extend(
                [(0.6, 1.0), (1.0, 3.0), (1.6, 1.0)].map(|(part, weight)| (part * given.as_secs_f64(), weight)),
            );
        } else if ends_by_itself(spec) && !runs.is_empty() {
            prediction.learn(spec, runs, others);
        } else if let Some(limit) = limit {
            prediction.basis = Basis::Limit;
            prediction.cases.extend([(limit / 16.0, 0.15), (limit / 4.0, 0.15), (f64::INFINITY, 0.7)]);
            if ends_by_itself(spec) {
                prediction.cases.extend(others.cases(limit));
                prediction.cases.sort_by(|a, b| a.0.total_cmp(&b.0));
            }
        }
        prediction
    }

    fn learn(&mut self, spec: &JobSpec, runs: &[Run], others: &LimitUse) {
        let traits = traits(spec);
        let mut suggestions: Vec<_> = runs.iter().rev().map(|run| run.suggest(traits, spec.time_limit)).collect();
        suggestions.sort_by(|a, b| b.0.total_cmp(&a.0));
        let decays = std::iter::successors(Some(1.0), |decay| Some(decay * DECAY));
        self.cases = suggestions
            .iter()
            .zip(decays)
            .map(|(&(similarity, seconds), decay)| (seconds, similarity * decay))
            .collect();
        if let Some(limit) = spec.time_limit.map(Span::as_secs_f64) {
            let least = suggestions.iter().map(|&(_, seconds)| seconds).fold(f64::INFINITY, f64::min);
            // The fixed fractions count as one more user.
            let fixed = PARTS_OF_LIMIT.map(|part| (part * limit, 1.0 / PARTS_OF_LIMIT.len() as f64));
            let scale = WEIGHT_OF_LIMIT / (1 + others.users) as f64;
            let cases = fixed.into_iter().chain(others.cases(limit));
            self.cases.extend(cases.map(|(seconds, weight)| (seconds.max(least), weight * scale)));
        }
        self.cases.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        self.basis = Basis::History;
        self.runs = [runs.len(), runs.iter().filter(|run| run.traits == traits).count()];
    }

    /// Whether the prediction uses only jobs that differ from this one, with no time limit to bound the error.
    pub fn is_open_ended(&self) -> bool {
        self.basis == Basis::History && self.runs[1] == 0 && self.limit == Span::FOREVER
    }

    /// Returns the `part` quantile of the run time in seconds at speed 1, given that `done` seconds of work are done.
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
            (Some((seconds, _)), _) => (seconds * MIN_SPREAD.powf((part - RANGE[1]) / (RANGE[2] - RANGE[1]))).max(done),
            // Half of the jobs that have outlasted every known run go on for a third as long again.
            (None, Some((longest, _))) if done < OUTLIVED * longest && !self.is_open_ended() => {
                done / (1.0 - part).powf(0.4)
            }
            _ => f64::INFINITY,
        }
    }

    /// Returns the `part` quantile of the run time at speed 1, capped at the time limit.
    pub fn length(&self, part: f64) -> Span {
        Span::of_secs_f64(self.work(part, 0.0)).min(self.limit)
    }

    /// Works like [`Prediction::length`], but allows for the placement and the elapsed time of the job's open attempt.
    pub fn length_of(&self, job: &Job, layout: &Layout, part: f64, now: Time) -> Span {
        let Some(attempt) = job.attempt() else { return self.length(part) };
        let speed = speed_of(job, layout);
        let fetching = fetching(attempt);
        let done = (now - (attempt.started + fetching)).as_secs_f64() * speed;
        (Span::of_secs_f64(self.work(part, done) / speed) + fetching).min(self.limit)
    }

    /// Whether the job is all but sure to end within [`BRIEF`].
    pub fn is_brief(&self) -> bool {
        let weight_up_to = |most: f64| -> f64 {
            self.cases.iter().filter(|&&(seconds, _)| seconds <= most).map(|&(_, weight)| weight).sum()
        };
        self.limit <= BRIEF || weight_up_to(BRIEF.as_secs_f64()) > ALL_BUT_SURE * weight_up_to(f64::INFINITY)
    }

    /// Returns the median run time at speed 1, if it is based on history and is below the time limit.
    pub fn median_from_history(&self) -> Option<Span> {
        Some(self.length(RANGE[1])).filter(|&work| self.basis == Basis::History && work < self.limit)
    }
}
