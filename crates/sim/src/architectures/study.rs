//! What is compared: a cell, two workloads, their decision times, and the values to sweep.

use allot_api::limits;
use allot_api::value::{Cpus, Duration, Memory, NodeCount, Percent, Speed, Workers};
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span, refuse};
use serde::Deserialize;

/// The most tasks of one workload that a run may be expected to have, given its rates.
const MOST_TASKS: f64 = 2e7;
const MOST_VALUES: usize = 16;
const MOST_SCHEDULERS: u32 = 64;
const GI: u64 = 1 << 30;

/// A study file, which describes the comparison to run.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Study {
    pub machines: NodeCount,
    /// The CPUs of each machine.
    pub cpus: Cpus,
    /// The memory of each machine.
    pub memory: Memory,
    /// The share of the CPUs that is filled beforehand with tasks that never end.
    pub prefill: Percent,
    /// The share of the machines that batch jobs get in the partitioned design.
    pub batch_partition: Percent,
    pub until: Duration,
    pub seed: u64,
    pub batch: WorkloadEntry,
    pub service: WorkloadEntry,
    pub sweeps: Sweeps,
}

/// A workload as written in a study file, where every key is optional.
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

/// The values to try for each swept parameter.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sweeps {
    pub t_job: Vec<Duration>,
    pub t_task: Vec<Duration>,
    /// Multiples of the base arrival rate of batch jobs.
    pub load: Vec<Speed>,
    pub schedulers: Vec<NodeCount>,
    /// The load at which `schedulers` is swept.
    pub schedulers_load: Speed,
}

/// A workload with its defaults filled in. `every`, `tasks` and `duration` are the means of exponential draws.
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
    fn with_defaults(&self, every: u64, duration: u64) -> Workload {
        let span = |given: &Option<Duration>, default| given.as_ref().map_or(default, |time| time.0);
        Workload {
            every: span(&self.every, Span::secs(every)).as_secs_f64(),
            tasks: self.tasks.as_ref().map_or(10, |tasks| tasks.0).into(),
            duration: span(&self.duration, Span::secs(duration)).as_secs_f64(),
            size: Resources {
                gpu: 0,
                cpu: self.cpus.as_ref().map_or(WHOLE, |cpus| cpus.0),
                memory: self.memory.as_ref().map_or(2 * GI, |memory| memory.0),
            },
            t_job: span(&self.t_job, Span(100)),
            t_task: span(&self.t_task, Span(5)),
        }
    }
}

impl Study {
    /// Returns the batch workload and the service workload.
    pub(super) fn workloads(&self) -> [Workload; 2] {
        [self.batch.with_defaults(2, 5), self.service.with_defaults(20, 300)]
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
        let largest_count = schedulers.iter().map(|count| count.0).max().unwrap_or(1);
        if largest_count > MOST_SCHEDULERS {
            refuse!(Invalid, "{largest_count} `schedulers` are too many; give at most {MOST_SCHEDULERS}");
        }
        if !(largest_count..self.machines.0).contains(&self.batch_machines()) {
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
