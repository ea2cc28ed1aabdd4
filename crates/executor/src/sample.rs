//! Measuring what workers and nodes really use.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allot_api::map::{DeviceLoad, MachineLoad};
use allot_core::WorkerId;
use allot_core::layout::Layout;
use allot_core::resources::Devices;
use futures_util::future::BoxFuture;

/// Measures the load of workers and nodes periodically.
pub trait Sampler: Send {
    fn sample<'a>(&'a mut self, layout: &'a Layout, workers: &'a [RunningWorker]) -> BoxFuture<'a, Sample>;

    /// Returns how long to wait before the next sample, given how long the last one took.
    fn rest_after(&self, took: Duration) -> Duration;

    /// Whether sampling may stop until a job starts, or until someone asks for a node's load.
    fn is_idle(&self) -> bool;
}

pub struct RunningWorker {
    pub id: WorkerId,
    pub gpus: Devices,
    /// The load of a GPU that workers share cannot be attributed to one of them.
    pub shares_its_gpu: bool,
}

/// A worker's CPU use, in the form that its source gives.
#[derive(Clone, Copy)]
pub enum Cpu {
    /// The CPU time that the worker has used since its start.
    Seconds(f64),
    /// The number of CPUs that the worker has recently kept busy.
    Rate(f64),
}

/// The measured use of one worker.
#[derive(Default)]
pub struct Reading {
    pub cpu_and_memory: Option<(Cpu, u64)>,
    /// Each GPU's index, with its load in percent.
    pub gpu_loads: Vec<(u16, u32)>,
    /// The load of the GPU that it shares with others.
    pub shared_gpu_load: Option<u32>,
}

/// The measured load of one node and its GPUs.
#[derive(Clone, Default)]
pub struct NodeReading {
    pub load: MachineLoad,
    pub devices: Vec<DeviceLoad>,
}

/// The readings of all workers and nodes at one moment.
pub struct Sample {
    pub at: Instant,
    pub workers: BTreeMap<WorkerId, Reading>,
    /// Each node's reading, by the node's name.
    pub nodes: BTreeMap<String, NodeReading>,
    /// Each sentence says why some figures are missing.
    pub unmeasured: Vec<String>,
}

impl Default for Sample {
    fn default() -> Sample {
        Sample { at: Instant::now(), workers: BTreeMap::new(), nodes: BTreeMap::new(), unmeasured: Vec::new() }
    }
}
