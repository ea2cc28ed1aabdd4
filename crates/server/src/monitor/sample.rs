//! One look at what workers and nodes really use, whatever its source.

use std::collections::BTreeMap;
use std::time::Instant;

use allot_api::map::{DeviceLoad, MachineLoad};
use allot_core::cell::Cell;
use allot_core::{JobId, NodeId, WorkerId};

#[derive(Clone, Copy)]
pub enum Cpu {
    /// Since the worker's start.
    Seconds(f64),
    /// The CPUs that it has lately kept busy.
    Rate(f64),
}

#[derive(Default)]
pub struct Reading {
    pub cpu_and_memory: Option<(Cpu, u64)>,
    /// In percent, by device.
    pub gpu_loads: Vec<(u16, u32)>,
}

#[derive(Clone, Default)]
pub struct NodeReading {
    pub load: MachineLoad,
    pub devices: Vec<DeviceLoad>,
}

pub struct Sample {
    pub at: Instant,
    pub workers: BTreeMap<WorkerId, Reading>,
    /// By name.
    pub nodes: BTreeMap<String, NodeReading>,
    /// Why some figures are missing.
    pub unmeasured: Vec<String>,
}

/// What a worker uses just now.
#[derive(Clone, Copy, Default)]
pub struct Use {
    pub cpus_and_memory: Option<(f64, u64)>,
    /// The sum of its GPUs' loads, and how many they are.
    pub gpu_loads: (u32, u32),
}

#[derive(Default)]
pub struct Uses {
    /// By job and worker.
    pub workers: BTreeMap<(JobId, u32), Use>,
    pub unmeasured: Vec<String>,
}

impl Sample {
    pub fn new() -> Sample {
        Sample { at: Instant::now(), workers: BTreeMap::new(), nodes: BTreeMap::new(), unmeasured: Vec::new() }
    }

    pub fn into_nodes(mut self, cell: &Cell, uses: &Uses) -> BTreeMap<NodeId, NodeReading> {
        let pretend = |node: NodeId| {
            let holds = cell.holds(node).iter().filter(|hold| !hold.is_claim());
            let mut each = holds.map(|hold| uses.workers.get(&(hold.job, hold.worker))?.cpus_and_memory);
            let sums = each.try_fold((0.0, 0), |sums, it| it.map(|(cpus, memory)| (sums.0 + cpus, sums.1 + memory)));
            let (cpus, memory) = sums.map(|(cpus, memory)| (cpus as f32, memory as f32)).unzip();
            NodeReading { load: MachineLoad { cpus, memory, ..MachineLoad::default() }, devices: Vec::new() }
        };
        let readings = cell.layout().nodes().filter_map(|(id, node)| {
            let mut reading = if node.declared { pretend(id) } else { self.nodes.remove(&node.machine.name)? };
            let loads = Vec::from_iter(reading.devices.iter().filter_map(|device| device.load));
            reading.load.gpu_load = (!loads.is_empty()).then(|| loads.iter().sum::<u32>() as f32 / loads.len() as f32);
            Some((id, reading))
        });
        readings.collect()
    }
}
