//! Samples this machine: its workers' processes, its GPUs and the whole of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_api::map::{DeviceLoad, MachineLoad};
use allot_core::WorkerId;
use allot_core::cell::Cell;
use allot_core::units::WHOLE;
use allot_local::{Gauges, LocalExecutor, MachineUse};

use super::sample::{Cpu, NodeReading, Reading, Sample};
use crate::engine::Handle;
use crate::gpu_watch::GpuWatch;

/// With thousands of processes, a look takes long.
pub fn rest_after(took: Duration) -> Duration {
    (took * 50).clamp(Duration::from_secs(2), Duration::from_secs(20))
}

pub struct ThisMachine {
    executor: Arc<LocalExecutor>,
    gpus: Option<GpuWatch>,
    gauges: Result<Gauges, String>,
}

/// Of the workers that have whole GPUs which all say. The load of a GPU that is shared is no one worker's.
fn gpu_loads(cell: &Cell, devices: &[DeviceLoad]) -> Vec<(WorkerId, Vec<(u16, u32)>)> {
    let holds = cell.layout().nodes().flat_map(|(node, _)| cell.holds(node));
    let loads = holds.filter(|hold| hold.demand.size.gpu >= WHOLE && !hold.is_claim()).filter_map(|hold| {
        let worker = WorkerId { job: hold.job, attempt: cell[hold.job].attempt()?.number, worker: hold.worker };
        let loads = hold.gpus.iter().map(|&gpu| Some((gpu, devices.get(usize::from(gpu))?.load?)));
        Some((worker, loads.collect::<Option<_>>()?))
    });
    loads.collect()
}

fn load_of(MachineUse { cpus, memory, disk, traffic }: MachineUse) -> MachineLoad {
    let [disk_used, disk_size] = [0, 1].map(|at| disk.map(|bytes| bytes[at] as f32));
    let [received, sent] = [0, 1].map(|at| traffic.map(|rates| rates[at]));
    MachineLoad { cpus, memory: Some(memory as f32), disk_used, disk_size, received, sent, gpu_load: None }
}

impl ThisMachine {
    pub fn new(executor: Arc<LocalExecutor>, gpus: Option<GpuWatch>, home: PathBuf) -> ThisMachine {
        ThisMachine { executor, gpus, gauges: Gauges::new(home).map_err(|error| error.to_string()) }
    }

    pub(super) async fn sample(&mut self, engine: &Handle) -> Sample {
        let mut sample = Sample::new();
        for it in tokio::task::block_in_place(|| self.executor.readings()) {
            let cpu_and_memory = Some((Cpu::Seconds(it.cpu_seconds), it.memory));
            sample.workers.insert(it.worker, Reading { cpu_and_memory, gpu_loads: Vec::new() });
        }
        let layout = engine.view().layout.clone();
        let Some((_, node)) = layout.nodes().next().filter(|(_, node)| !node.declared) else {
            sample
                .unmeasured
                .push("these nodes are pretend ones, so they have no GPU, disk or network to measure".into());
            return sample;
        };
        let devices = if let Some(gpus) = &self.gpus { gpus.devices().await } else { Vec::new() };
        if devices.iter().any(|device| device.load.is_some()) {
            let devices = devices.clone();
            let loads = engine.read(move |desk| Ok(gpu_loads(desk.scheduler.cell(), &devices))).await;
            for (worker, loads) in loads.into_iter().flatten() {
                sample.workers.entry(worker).or_default().gpu_loads = loads;
            }
        } else if node.machine.gpus > 0 {
            sample.unmeasured.push("NVML gives no load for these GPUs; check `nvidia-smi`".into());
        }
        let load = match &mut self.gauges {
            Ok(gauges) => load_of(tokio::task::block_in_place(|| gauges.look())),
            Err(error) => {
                sample.unmeasured.push(format!("this machine's own figures cannot be read ({error}); mount /proc"));
                MachineLoad::default()
            }
        };
        sample.nodes.insert(node.machine.name.clone(), NodeReading { load, devices });
        sample
    }
}
