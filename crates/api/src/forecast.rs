//! What is foreseen of jobs: how long they run, when they start, and what they need.

use allot_core::cell::Cell;
use allot_core::job::Job;
use allot_core::job::Measured;
use allot_core::runs::RANGE;
use allot_core::units::{WHOLE, count};
use allot_core::{Span, Time};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// In seconds, from an attempt's start. Four such jobs in five should end between `low` and `high`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunTime {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    /// `history`, `expected_duration` or `time_limit`.
    pub basis: String,
    /// How many of its user's jobs it goes by, and how many of those had its name, command and size.
    pub runs: usize,
    pub alike_runs: usize,
}

impl RunTime {
    /// `None` where the far end of the range is unknown.
    pub fn new(cell: &Cell, job: &Job, now: Time) -> Option<RunTime> {
        let prediction = cell.predict(&job.spec);
        let lengths = Some(RANGE.map(|part| prediction.length_of(job, cell.layout(), part, now)))
            .filter(|all| all[2] != Span::FOREVER)?;
        let ([low, median, high], [runs, alike_runs]) = (lengths.map(Span::as_secs_f64), prediction.runs);
        Some(RunTime { low, median, high, basis: prediction.basis.name().to_owned(), runs, alike_runs })
    }

    /// Why a job that has some history to go by has no prediction all the same.
    pub fn why_unknown(cell: &Cell, job: &Job) -> Option<String> {
        let prediction = cell.predict(&job.spec);
        let runs = count(prediction.runs[0], "past job");
        prediction
            .is_open_ended()
            .then(|| format!("it has no time limit, and is unlike the {runs} of its user that ran to the end"))
    }
}

/// It should hold four starts in five.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct StartRange {
    pub earliest: Timestamp,
    /// Null where no end is in sight if jobs run long.
    pub latest: Option<Timestamp>,
}

/// Of a waiting job, if nothing new arrives.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StartEstimate {
    /// Null where it is unknown.
    pub estimated_start: Option<Timestamp>,
    pub estimated_start_range: Option<StartRange>,
    /// What the estimate rests on, or why there is none.
    pub estimated_start_basis: Option<String>,
}

/// A way to submit a job that would start it sooner.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Alternative {
    /// The flags that differ.
    pub change: String,
    pub allocation: String,
    pub queue: Option<String>,
    pub priority: Option<String>,
    /// In seconds.
    pub time_limit: Option<f64>,
    pub estimated_start: Timestamp,
    pub victims: Vec<String>,
}

/// What a change of configuration would do to the jobs in hand. Only a dry run fills these.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Effects {
    /// Waiting jobs that would start at once, or as soon as their victims have gone.
    pub started: Vec<String>,
    /// Those that would no longer fit, be allowed in, or have a start in sight.
    pub stalled: Vec<String>,
    pub sooner: Vec<String>,
    pub later: Vec<String>,
}

/// What an attempt has really used. Each figure is that of the worker for which it is highest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MeasuredUse {
    /// The seconds from its start that these cover.
    pub watched: f64,
    pub mean_cpus: f64,
    pub peak_cpus: f64,
    /// In bytes.
    pub peak_memory: u64,
    /// The mean of its GPUs, in percent.
    pub gpu_load: Option<u32>,
}

impl From<&Measured> for MeasuredUse {
    fn from(it: &Measured) -> MeasuredUse {
        let [mean_cpus, peak_cpus] = [it.cpu_mean, it.cpu_peak].map(|cpu| cpu as f64 / WHOLE as f64);
        MeasuredUse {
            watched: it.watched.as_secs_f64(),
            mean_cpus,
            peak_cpus,
            peak_memory: it.memory_peak,
            gpu_load: it.gpu_load,
        }
    }
}
