//! How allocations and queues stand, how they have moved, and where a queue is heading.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::status::JobStatus;

macro_rules! figures {
    (counted { $($(#[doc = $about:literal])+ $count:ident,)* } measured { $($(#[doc = $meaning:literal])+ $measure:ident,)* }) => {
        /// Of a queue or an allocation. What is not measured is null.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        pub struct Figures {
            $($(#[doc = $about])+ pub $count: f64,)*
            $($(#[doc = $meaning])+ pub $measure: Option<f64>,)*
        }

        impl Figures {
            /// Each with its name and its meaning.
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

// History keeps these by name, and /metrics gives them under it: never rename one.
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
        /// Its GPUs that nothing holds, on nodes that take work
        gpus_free,
        /// Its idle GPUs on nodes that take no work, and those that work from outside holds
        gpus_closed,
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
    /// Whether the caller may change it.
    pub manageable: bool,
    pub figures: Figures,
    /// Empty when queues are off.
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

/// The means over one step.
#[derive(Serialize, ToSchema)]
pub struct Point {
    pub start: Timestamp,
    pub figures: Figures,
}

#[derive(Serialize, ToSchema)]
pub struct Series {
    pub from: Timestamp,
    pub to: Timestamp,
    /// In seconds.
    pub step: f64,
    /// A step in which no server ran has none.
    pub points: Vec<Point>,
}

/// A queue at a moment of the forecast.
#[derive(Serialize, ToSchema)]
pub struct Prospect {
    pub at: Timestamp,
    pub gpus_used: f64,
    pub jobs_waiting: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Timeline {
    /// The first 50, in order.
    pub line: Vec<JobStatus>,
    /// If nothing new arrives. Each holds until the next. Empty while the first forecast is being made.
    pub forecast: Vec<Prospect>,
    /// Where the forecast was cut short, the moment that it had reached.
    pub horizon: Option<Timestamp>,
}
