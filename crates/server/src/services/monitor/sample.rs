//! What workers and nodes use just now, as worked out from a sample.

use std::collections::BTreeMap;

use allot_api::map::MachineLoad;
use allot_core::cell::Cell;
use allot_core::{JobId, NodeId};
use allot_executor::{NodeReading, Sample};

/// What a worker uses just now.
#[derive(Clone, Copy, Default)]
pub struct Use {
    pub cpus_and_memory: Option<(f64, u64)>,
    /// The sum of its GPUs' loads, and how many they are.
    pub gpu_loads: (u32, u32),
}

/// What all workers use just now.
#[derive(Default)]
pub struct Uses {
    /// Each worker's usage, by job and worker number.
    pub workers: BTreeMap<(JobId, u32), Use>,
    pub unmeasured: Vec<String>,
}

/// Takes each node's reading from a sample. A node that is only declared in the cluster file gets the sum of its
/// workers' usage.
pub fn node_readings(mut sample: Sample, cell: &Cell, uses: &Uses) -> BTreeMap<NodeId, NodeReading> {
    let sum_of_workers = |node: NodeId| {
        let assignments = cell.assignments(node).iter().filter(|assignment| !assignment.is_claim());
        let mut per_worker =
            assignments.map(|assignment| uses.workers.get(&(assignment.job, assignment.worker))?.cpus_and_memory);
        let sums =
            per_worker.try_fold((0.0, 0), |sums, used| used.map(|(cpus, memory)| (sums.0 + cpus, sums.1 + memory)));
        let (cpus, memory) = sums.map(|(cpus, memory)| (cpus as f32, memory as f32)).unzip();
        NodeReading { load: MachineLoad { cpus, memory, ..MachineLoad::default() }, devices: Vec::new() }
    };
    let readings = cell.layout().nodes().filter_map(|(id, node)| {
        let mut reading = if node.declared { sum_of_workers(id) } else { sample.nodes.remove(&node.machine.name)? };
        let loads: Vec<_> = reading.devices.iter().filter_map(|device| device.load).collect();
        reading.load.gpu_load = (!loads.is_empty()).then(|| loads.iter().sum::<u32>() as f32 / loads.len() as f32);
        Some((id, reading))
    });
    readings.collect()
}
