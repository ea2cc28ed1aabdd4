//! One workload under four designs of scheduler, after the Omega paper. Every placement goes through the real commit, and
//! every offer through the real market; only the time that a decision takes is modelled.

mod cell;
mod model;
mod study;

use allot_core::units::{WHOLE, decimal, fine_duration};
use allot_core::{Refusal, Span};
use serde::Serialize;

pub use self::study::Study;
use self::study::Workload;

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

/// One run.
#[derive(Clone, Serialize)]
pub struct Setting {
    pub sweep: &'static str,
    /// In seconds, times the usual load, or schedulers.
    pub value: f64,
    #[serde(skip)]
    pub label: String,
    pub design: Design,
    #[serde(skip)]
    workloads: [Workload; 2],
    /// For batch jobs. Services have one.
    #[serde(skip)]
    schedulers: u32,
}

/// Of one workload. Times are means in seconds, and count to the end of the run for a job that never got so far.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Figures {
    pub jobs: usize,
    /// Until its scheduler first looked at it.
    pub wait: f64,
    /// Until its last task was placed.
    pub placed_in: f64,
    /// The part of their time that its schedulers spent deciding.
    pub busyness: f64,
    /// Transactions that met a conflict, for each that met none.
    pub conflict_fraction: f64,
    pub abandoned: usize,
    pub unplaced: usize,
}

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
        let cells = |it: &Figures| {
            [
                fine_duration(it.wait),
                fine_duration(it.placed_in),
                format!("{:.2}", it.busyness),
                format!("{:.2}", it.conflict_fraction),
            ]
        };
        let names = [self.setting.label.clone(), <&str>::from(self.setting.design).to_owned()];
        let abandoned = (self.batch.abandoned + self.service.abandoned).to_string();
        let mut cells = names.into_iter().chain(cells(&self.batch)).chain(cells(&self.service)).chain([abandoned]);
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    }
}

impl Study {
    /// By sweep, then value, then design.
    pub fn settings(&self) -> Result<Vec<Setting>, Refusal> {
        use Design::*;
        self.check()?;
        let ([batch, service], mut settings) = (self.workloads(), Vec::new());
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
        for t_job in self.sweeps.t_job.iter().map(|it| it.0) {
            add("t_job", time(t_job), [batch, Workload { t_job, ..service }], 1, &all);
        }
        for t_task in self.sweeps.t_task.iter().map(|it| it.0) {
            add("t_task", time(t_task), [batch, Workload { t_task, ..service }], 1, &all);
        }
        for load in self.sweeps.load.iter().map(|it| it.0) {
            add("load", (load as f64 / WHOLE as f64, decimal(load.into(), 3) + "x"), loaded(load), 1, &all[1..5]);
        }
        for count in self.sweeps.schedulers.iter().map(|it| it.0) {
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
