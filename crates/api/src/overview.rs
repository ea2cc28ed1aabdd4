//! The current figures of allocations and queues, their history, and a queue's forecast.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::status::JobStatus;

macro_rules! figures {
    (counted { $($(#[doc = $about:literal])+ $count:ident,)* } measured { $($(#[doc = $meaning:literal])+ $measure:ident,)* }) => {
        /// The capacity, use and backlog of a queue or an allocation. A figure that is not measured is null.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        pub struct Figures {
            $($(#[doc = $about])+ #[serde(default)] #[schema(required)] pub $count: f64,)*
            $($(#[doc = $meaning])+ pub $measure: Option<f64>,)*
        }

        impl Figures {
            /// Returns the name, description and value of each figure.
            pub fn each(&self) -> impl Iterator<Item = (&'static str, &'static str, Option<f64>)> + use<> {
                [
                    $((stringify!($count), concat!($($about),+), Some(self.$count)),)*
                    $((stringify!($measure), concat!($($meaning),+), self.$measure),)*
                ]
                .into_iter()
            }

            pub fn by_name(value: impl Fn(&str) -> Option<f64>) -> Figures {
                Figures {
                    $($count: value(stringify!($count)).unwrap_or(0.0),)*
                    $($measure: value(stringify!($measure)),)*
                }
            }
        }
    };
}

// History stores these figures by name, and /metrics exports them by name, so never rename one. The doc comments are
// the metrics' help text.
figures! {
    counted {
        /// GPUs that it owns
        gpus,
        /// GPUs that jobs hold under its rules
        gpus_used,
        /// Its GPUs that shared and borrowing jobs hold
        gpus_lent,
        /// GPUs that its jobs hold as guests of the shared queue
        gpus_borrowed,
        /// Its GPUs that nothing holds or has reserved, on nodes that take work
        gpus_free,
        /// Its idle GPUs that a waiting job has reserved or claimed, or that are on offer
        gpus_reserved,
        /// Its idle GPUs that are quarantined or on nodes that take no work, and those that work from outside holds
        gpus_closed,
        /// Its GPUs that are quarantined, by themselves or with their nodes
        gpus_quarantined,
        /// GPUs that the jobs in line ask for
        gpus_waiting,
        /// CPUs that it owns
        cpus,
        /// CPUs that jobs hold under its rules
        cpus_used,
        /// Memory that it owns
        memory_bytes,
        /// Memory that jobs hold under its rules
        memory_used_bytes,
        /// Jobs that hold room under its rules, without notebooks
        jobs_running,
        /// Notebooks that hold room under its rules
        notebooks_running,
        /// Jobs and notebooks in line
        jobs_waiting,
        /// Jobs that wait out of line, such as those on hold or behind a dependency
        jobs_blocked,
        /// How long the job that has been in line longest has been there
        longest_wait_seconds,
        /// Workers that hold room under its rules
        workers,
        /// Workers whose CPU and memory are measured
        workers_measured,
        /// Held GPUs whose load is measured
        gpus_measured,
    }
    measured {
        /// CPUs that the measured workers really use
        cpus_measured,
        /// Memory that the measured workers really use
        memory_measured_bytes,
        /// Mean load of the measured GPUs
        gpu_load_percent,
    }
}

#[derive(Serialize, ToSchema)]
pub struct QueueOverview {
    pub name: String,
    /// `default`, `custom` or `shared`.
    pub kind: &'static str,
    pub figures: Figures,
}

#[derive(Serialize, ToSchema)]
pub struct AllocationOverview {
    pub name: String,
    pub project: String,
    /// Whether the caller may change the allocation.
    pub manageable: bool,
    pub figures: Figures,
    /// The allocation's queues. Empty when queues are off.
    pub queues: Vec<QueueOverview>,
}

#[derive(Serialize, ToSchema)]
pub struct Overview {
    pub at: Timestamp,
    pub allocations: Vec<AllocationOverview>,
    /// Why some figures are not measured.
    pub unmeasured: Vec<String>,
}

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SubjectQuery {
    pub allocation: String,
    pub queue: Option<String>,
}

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RangeQuery {
    /// `hour`, `day` or `month`. The default is `hour`.
    pub range: Option<String>,
}

/// The mean of each figure over one step.
#[derive(Serialize, ToSchema)]
pub struct Point {
    pub start: Timestamp,
    /// For how many seconds of the step a server was running.
    pub covered: f64,
    pub figures: Figures,
}

/// The history of a queue's or an allocation's figures.
#[derive(Serialize, ToSchema)]
pub struct Series {
    pub from: Timestamp,
    pub to: Timestamp,
    /// The length of a step, in seconds.
    pub step: f64,
    /// One point for each step, except for steps in which no server was running.
    pub points: Vec<Point>,
}

/// The predicted state of a queue at one moment.
#[derive(Serialize, ToSchema)]
pub struct Prospect {
    pub at: Timestamp,
    pub gpus_used: f64,
    pub jobs_waiting: usize,
}

/// An eviction that is under way or foreseen.
#[derive(Serialize, ToSchema)]
pub struct Interruption {
    pub job: String,
    pub evicted_at: Timestamp,
    /// Null if no new start is foreseen.
    pub restarts_at: Option<Timestamp>,
}

/// A queue's waiting jobs and its forecast.
#[derive(Default, Serialize, ToSchema)]
pub struct Timeline {
    /// The first 50 waiting jobs, in queue order.
    pub line: Vec<JobStatus>,
    /// The first 12 of its running jobs, and the first 12 that borrow its GPUs.
    pub running: Vec<JobStatus>,
    /// How many more of those there are.
    pub more_running: usize,
    /// The evictions of the jobs in `line` and `running`.
    pub interruptions: Vec<Interruption>,
    /// The predicted states, assuming that no new jobs arrive. Each lasts until the next. Empty until the first
    /// forecast is ready.
    pub forecast: Vec<Prospect>,
    /// The time that the forecast had reached, if it was cut short.
    pub horizon: Option<Timestamp>,
}
