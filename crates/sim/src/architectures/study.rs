//! What is compared: a cell, two workloads, their decision times, and the values to sweep.

use allot_api::limits;
use allot_api::value::{Cpus, Duration, Memory, NodeCount, Percent, Speed, Workers};
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span, refuse};
use serde::Deserialize;

/// Of one run, as expected from its rates.
const MOST_TASKS: f64 = 2e7;
const MOST_VALUES: usize = 16;
const MOST_SCHEDULERS: u32 = 64;
const GI: u64 = 1 << 30;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Study {
    pub machines: NodeCount,
    /// Of each machine, as is `memory`.
    pub cpus: Cpus,
    pub memory: Memory,
    /// Of the CPUs, by tasks that never end.
    pub prefill: Percent,
    /// The part of the machines that batch jobs get, where they are partitioned.
    pub batch_partition: Percent,
    pub until: Duration,
    pub seed: u64,
    pub batch: WorkloadEntry,
    pub service: WorkloadEntry,
    pub sweeps: Sweeps,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkloadEntry {
    every: Option<Duration>,
    tasks: Option<Workers>,
    duration: Option<Duration>,
    cpus: Option<Cpus>,
    memory: Option<Memory>,
    t_job: Option<Duration>,
    t_task: Option<Duration>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sweeps {
    pub t_job: Vec<Duration>,
    pub t_task: Vec<Duration>,
    /// Times the usual rate of batch jobs.
    pub load: Vec<Speed>,
    pub schedulers: Vec<NodeCount>,
    /// The load at which those are tried.
    pub schedulers_load: Speed,
}

/// The first three are the means of exponential draws.
#[derive(Clone, Copy)]
pub struct Workload {
    pub every: f64,
    pub tasks: f64,
    pub duration: f64,
    pub size: Resources,
    pub t_job: Span,
    pub t_task: Span,
}

impl Default for Study {
    fn default() -> Study {
        Study {
            machines: NodeCount(500),
            cpus: Cpus(4 * WHOLE),
            memory: Memory(16 * GI),
            prefill: Percent(600_000),
            batch_partition: Percent(500_000),
            until: Duration(Span::secs(3600)),
            seed: 1,
            batch: WorkloadEntry::default(),
            service: WorkloadEntry::default(),
            sweeps: Sweeps::default(),
        }
    }
}

impl Default for Sweeps {
    fn default() -> Sweeps {
        let times = |all: &[u64]| all.iter().map(|&time| Duration(Span(time))).collect();
        Sweeps {
            t_job: times(&[10, 100, 1000, 10_000, 30_000, 100_000]),
            t_task: times(&[1, 10, 100, 1000]),
            load: [1, 4, 8, 12, 16].map(|load| Speed(load * WHOLE)).into(),
            schedulers: [1, 2, 4, 8, 16, 32].map(NodeCount).into(),
            schedulers_load: Speed(8 * WHOLE),
        }
    }
}

impl WorkloadEntry {
    fn or(&self, every: u64, duration: u64) -> Workload {
        let span = |stated: &Option<Duration>, usual| stated.as_ref().map_or(usual, |it| it.0);
        Workload {
            every: span(&self.every, Span::secs(every)).as_secs_f64(),
            tasks: self.tasks.as_ref().map_or(10, |it| it.0).into(),
            duration: span(&self.duration, Span::secs(duration)).as_secs_f64(),
            size: Resources {
                gpu: 0,
                cpu: self.cpus.as_ref().map_or(WHOLE, |it| it.0),
                memory: self.memory.as_ref().map_or(2 * GI, |it| it.0),
            },
            t_job: span(&self.t_job, Span(100)),
            t_task: span(&self.t_task, Span(5)),
        }
    }
}

impl Study {
    /// Batch, and then service.
    pub(super) fn workloads(&self) -> [Workload; 2] {
        [self.batch.or(2, 5), self.service.or(20, 300)]
    }

    pub(super) fn batch_machines(&self) -> u32 {
        (u64::from(self.machines.0) * self.batch_partition.0 / 1_000_000) as u32
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        let Sweeps { t_job, t_task, load, schedulers, schedulers_load } = &self.sweeps;
        match [t_job.len(), t_task.len(), load.len(), schedulers.len()].into_iter().max() {
            Some(0) => refuse!(Invalid, "every sweep is empty; give one some values"),
            Some(..=MOST_VALUES) => {}
            _ => refuse!(Invalid, "a sweep may have {MOST_VALUES} values; give fewer"),
        }
        let most_schedulers = schedulers.iter().map(|count| count.0).max().unwrap_or(1);
        if most_schedulers > MOST_SCHEDULERS {
            refuse!(Invalid, "{most_schedulers} `schedulers` are too many; give at most {MOST_SCHEDULERS}");
        }
        if !(most_schedulers..self.machines.0).contains(&self.batch_machines()) {
            refuse!(
                Invalid,
                "some partition would have no machine; give more `machines`, fewer `schedulers` or another `batch_partition`"
            );
        }
        let highest =
            load.iter().chain(schedulers.first().map(|_| schedulers_load)).map(|load| load.0).fold(WHOLE, u64::max);
        let machine = Resources { gpu: 0, cpu: self.cpus.0, memory: self.memory.0 };
        for (name, workload, load) in [("batch", self.workloads()[0], highest), ("service", self.workloads()[1], WHOLE)]
        {
            if workload.size.cpu == 0 || !machine.covers(workload.size) {
                refuse!(
                    Invalid,
                    "a `{name}` task of {} suits no machine of {machine}; give it some CPU, and no more than that",
                    workload.size
                );
            }
            let tasks = self.until.0.as_secs_f64() / workload.every * workload.tasks * load as f64 / WHOLE as f64;
            if !(..=MOST_TASKS).contains(&tasks) {
                refuse!(
                    Invalid,
                    "a run would have over {MOST_TASKS} `{name}` tasks; raise `every`, or lower `until` or the load"
                );
            }
        }
        if u64::from(self.machines.0) * (self.cpus.0 / self.workloads()[1].size.cpu) > 10 * limits::NODES {
            refuse!(
                Invalid,
                "the cell would hold over {} service tasks; give fewer `machines` or larger tasks",
                10 * limits::NODES
            );
        }
        Ok(())
    }
}
