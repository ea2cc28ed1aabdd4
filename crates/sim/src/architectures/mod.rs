//! Compares four scheduler designs on one workload, after the Omega paper. Every placement goes through the real
//! commit, and every offer through the real market; only the time that a decision takes is modelled.

mod cell;
mod model;
mod study;

use allot_core::units::{WHOLE, decimal, fine_duration};
use allot_core::{Refusal, Span};
use serde::Serialize;

pub use self::study::Study;
use self::study::Workload;

/// A scheduler architecture, or a variant of one.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum Design {
    /// One scheduler, which takes as long over a batch job as over a service.
    SinglePath,
    Monolithic,
    Partitioned,
    Offers,
    Shared,
    SharedCoarse,
    SharedAllOrNothing,
}

impl From<Design> for &str {
    fn from(design: Design) -> &'static str {
        let names = [
            "single path",
            "monolithic",
            "partitioned",
            "offers",
            "shared",
            "shared, coarse",
            "shared, all or nothing",
        ];
        names[design as usize]
    }
}

/// The parameters of one run.
#[derive(Clone, Serialize)]
pub struct Setting {
    pub sweep: &'static str,
    /// The swept value: seconds, a multiple of the base load, or a number of schedulers.
    pub value: f64,
    #[serde(skip)]
    pub label: String,
    pub design: Design,
    #[serde(skip)]
    workloads: [Workload; 2],
    /// The number of batch schedulers. Services have one scheduler.
    #[serde(skip)]
    schedulers: u32,
}

/// The results of one workload. Times are means in seconds. A job that never reached a stage counts until the end of
/// the run.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Figures {
    pub jobs: usize,
    /// The time until a job's scheduler first looked at it.
    pub wait: f64,
    /// The time until a job's last task was placed.
    pub placed_in: f64,
    /// The fraction of their time that the workload's schedulers spent deciding.
    pub busyness: f64,
    /// The ratio of transactions that met a conflict to those that met none.
    pub conflict_fraction: f64,
    pub abandoned: usize,
    pub unplaced: usize,
}

/// The parameters and results of one run.
#[derive(Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub setting: Setting,
    pub batch: Figures,
    pub service: Figures,
}

/// Each sweep's key and title.
pub const SWEEPS: [(&str, &str); 4] = [
    ("t_job", "Time to decide on a service"),
    ("t_task", "Time for each of a service's tasks"),
    ("load", "Rate of batch jobs"),
    ("schedulers", "Batch schedulers"),
];

pub const HEADINGS: [&str; 11] = [
    "value",
    "design",
    "batch wait",
    "placed in",
    "busyness",
    "conflicts",
    "service wait",
    "placed in",
    "busyness",
    "conflicts",
    "abandoned",
];

impl Finding {
    pub fn row(&self) -> [String; HEADINGS.len()] {
        let cells = |figures: &Figures| {
            [
                fine_duration(figures.wait),
                fine_duration(figures.placed_in),
                format!("{:.2}", figures.busyness),
                format!("{:.2}", figures.conflict_fraction),
            ]
        };
        let names = [self.setting.label.clone(), <&str>::from(self.setting.design).to_owned()];
        let abandoned = (self.batch.abandoned + self.service.abandoned).to_string();
        let mut cells = names.into_iter().chain(cells(&self.batch)).chain(cells(&self.service)).chain([abandoned]);
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    }
}

impl Study {
    /// Checks the study and lists its runs, ordered by sweep, then value, then design.
    pub fn settings(&self) -> Result<Vec<Setting>, Refusal> {
        use Design::*;
        self.check()?;
        let [batch, service] = self.workloads();
        let mut settings = Vec::new();
        let mut add =
            |sweep, (value, label): (f64, String), workloads: [Workload; 2], schedulers, designs: &[Design]| {
                let one_path =
                    [Workload { t_job: workloads[1].t_job, t_task: workloads[1].t_task, ..workloads[0] }, workloads[1]];
                settings.extend(designs.iter().map(|&design| {
                    let workloads = if design == SinglePath { one_path } else { workloads };
                    Setting { sweep, value, label: label.clone(), design, workloads, schedulers }
                }));
            };
        let all = [SinglePath, Monolithic, Partitioned, Offers, Shared, SharedCoarse, SharedAllOrNothing];
        let time = |span: Span| (span.as_secs_f64(), span.to_string());
        let loaded = |load: u64| [Workload { every: batch.every * WHOLE as f64 / load as f64, ..batch }, service];
        for t_job in self.sweeps.t_job.iter().map(|time| time.0) {
            add("t_job", time(t_job), [batch, Workload { t_job, ..service }], 1, &all);
        }
        for t_task in self.sweeps.t_task.iter().map(|time| time.0) {
            add("t_task", time(t_task), [batch, Workload { t_task, ..service }], 1, &all);
        }
        for load in self.sweeps.load.iter().map(|load| load.0) {
            add("load", (load as f64 / WHOLE as f64, decimal(load.into(), 3) + "x"), loaded(load), 1, &all[1..5]);
        }
        for count in self.sweeps.schedulers.iter().map(|count| count.0) {
            add(
                "schedulers",
                (count.into(), count.to_string()),
                loaded(self.sweeps.schedulers_load.0),
                count,
                &all[2..5],
            );
        }
        Ok(settings)
    }

    pub fn run(&self, setting: &Setting) -> Result<Finding, Refusal> {
        let [batch, service] = model::Model::new(self, setting)?.run()?;
        Ok(Finding { setting: setting.clone(), batch, service })
    }
}
