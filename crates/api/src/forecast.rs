//! Predictions about jobs: how long they run, when they start, and what they need.

use allot_core::cell::Cell;
use allot_core::job::Job;
use allot_core::job::Measured;
use allot_core::runs::RANGE;
use allot_core::units::{WHOLE, count};
use allot_core::{Span, Time};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::{Amounts, Reason, WorkerStatus};

/// A predicted run time, in seconds from an attempt's start. Four in five similar jobs should end between `low` and
/// `high`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunTime {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    /// `history`, `expected_duration` or `time_limit`.
    pub basis: String,
    /// The number of the user's past jobs that the prediction is based on.
    pub runs: usize,
    /// How many of those jobs had the same name, command and size as this one.
    pub alike_runs: usize,
}

impl RunTime {
    /// Returns `None` if the upper end of the range is unknown.
    pub fn new(cell: &Cell, job: &Job, now: Time) -> Option<RunTime> {
        let prediction = cell.predict(&job.spec);
        let lengths = Some(RANGE.map(|part| prediction.length_of(job, cell.layout(), part, now)))
            .filter(|all| all[2] != Span::FOREVER)?;
        let [low, median, high] = lengths.map(Span::as_secs_f64);
        let [runs, alike_runs] = prediction.runs;
        Some(RunTime { low, median, high, basis: prediction.basis.name().to_owned(), runs, alike_runs })
    }

    /// Explains why a job has no prediction even though its user has past jobs.
    pub fn why_unknown(cell: &Cell, job: &Job) -> Option<String> {
        let prediction = cell.predict(&job.spec);
        let runs = count(prediction.runs[0], "past job");
        prediction
            .is_open_ended()
            .then(|| format!("it has no time limit, and is unlike the {runs} of its user that ran to the end"))
    }
}

/// The range of likely start times. Four in five jobs should start within their range.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct StartRange {
    pub earliest: Timestamp,
    /// The latest likely start, or null if no start can be predicted when other jobs run long.
    pub latest: Option<Timestamp>,
}

/// The estimated start of a waiting job, assuming that no new jobs arrive.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StartEstimate {
    /// The most likely start time, or null if it is unknown.
    pub estimated_start: Option<Timestamp>,
    pub estimated_start_range: Option<StartRange>,
    /// What the estimate is based on, or why there is none.
    pub estimated_start_basis: Option<String>,
}

/// A way to submit a job that would start it sooner.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Alternative {
    /// The command-line flags that differ from the original submission.
    pub change: String,
    pub allocation: String,
    pub queue: Option<String>,
    pub priority: Option<String>,
    /// The time limit, in seconds.
    pub time_limit: Option<f64>,
    pub estimated_start: Timestamp,
    /// The jobs that would be evicted.
    pub victims: Vec<String>,
}

/// How a configuration change would affect current jobs. Only a dry run, or a change that expects one, fills these fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Effects {
    /// Waiting jobs that would start at once, or as soon as their victims have gone.
    pub started: Vec<String>,
    /// Jobs that would no longer fit, no longer be admitted, or no longer have an estimated start.
    pub stalled: Vec<String>,
    /// Jobs that would start sooner.
    pub sooner: Vec<String>,
    /// Jobs that would start later.
    pub later: Vec<String>,
    /// Running jobs that could never start again, should they be evicted or fail.
    pub stranded: Vec<String>,
    /// Running jobs that would keep capacity that is no longer their queue's, until they end.
    pub overstaying: Vec<String>,
    /// What else would stop working, such as a workspace's default.
    pub warnings: Vec<String>,
}

/// The resources that an attempt actually used. Each figure is the highest among its workers.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MeasuredUse {
    /// The period that the figures cover, in seconds from the attempt's start.
    pub watched: f64,
    pub mean_cpus: f64,
    pub peak_cpus: f64,
    /// The peak memory use, in bytes.
    pub peak_memory: u64,
    /// The mean load of the worker's GPUs, in percent.
    pub gpu_load: Option<u32>,
}

impl From<&Measured> for MeasuredUse {
    fn from(measured: &Measured) -> MeasuredUse {
        let [mean_cpus, peak_cpus] = [measured.cpu_mean, measured.cpu_peak].map(|cpu| cpu as f64 / WHOLE as f64);
        MeasuredUse {
            watched: measured.watched.as_secs_f64(),
            mean_cpus,
            peak_cpus,
            peak_memory: measured.memory_peak,
            gpu_load: measured.gpu_load,
        }
    }
}

/// What submitting a job would do. For an array, it describes the first member.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    pub workspace: String,
    pub allocation: String,
    pub queue: Option<String>,
    pub priority: Option<String>,
    pub starts_now: bool,
    /// The number of its workers.
    #[serde(default)]
    pub worker_count: u32,
    /// What each worker would have.
    #[serde(default)]
    pub size: Amounts,
    /// Its time limit in seconds, which may be its queue's.
    #[serde(default)]
    pub time_limit: Option<f64>,
    /// Whether the job would start on other queues' idle capacity.
    #[serde(default)]
    pub borrowed: bool,
    /// Where the job's workers are expected to start.
    pub workers: Vec<WorkerStatus>,
    /// The jobs that it would evict in order to start.
    pub victims: Vec<String>,
    /// Why the job would not start at once.
    pub reason: Option<Reason>,
    #[serde(flatten)]
    pub start: StartEstimate,
    #[serde(default)]
    pub predicted_run_time: Option<RunTime>,
    /// Why the user's past jobs give no run time prediction.
    #[serde(default)]
    pub run_time_unknown: Option<String>,
    /// A warning for each part of the request that would not be honoured.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Other ways to submit the job that would start it sooner, soonest first.
    #[serde(default)]
    pub alternatives: Vec<Alternative>,
}
