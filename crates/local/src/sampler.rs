//! Samples this machine: its workers' processes, its GPUs and the whole of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_api::map::{DeviceLoad, MachineLoad};
use allot_core::layout::Layout;
use allot_executor::{Cpu, NodeReading, RunningWorker, Sample, Sampler};
use futures_util::future::BoxFuture;
use tokio::task::{block_in_place, spawn_blocking};

use crate::LocalExecutor;
use crate::gauges::Gauges;

pub struct LocalSampler {
    executor: Arc<LocalExecutor>,
    gauges: Result<Gauges, String>,
}

impl LocalSampler {
    pub fn new(executor: Arc<LocalExecutor>, home: PathBuf) -> LocalSampler {
        LocalSampler { executor, gauges: Gauges::new(home).map_err(|error| error.to_string()) }
    }

    async fn devices(&self) -> Vec<DeviceLoad> {
        let executor = self.executor.clone();
        let look = move || {
            executor
                .gpus
                .iter()
                .flat_map(|watch| (0..watch.gpus.count()).map(|gpu| watch.gpus.device_load(gpu)))
                .collect()
        };
        spawn_blocking(look).await.unwrap_or_default()
    }

    async fn take(&mut self, layout: &Layout, workers: &[RunningWorker]) -> Sample {
        let mut sample = Sample::default();
        for (worker, (seconds, memory)) in block_in_place(|| self.executor.consumption()) {
            sample.workers.entry(worker).or_default().cpu_and_memory = Some((Cpu::Seconds(seconds), memory));
        }
        let Some((_, node)) = layout.nodes().next().filter(|(_, node)| !node.declared) else {
            let cause = "these nodes are pretend ones, so they have no GPU, disk or network to measure";
            sample.unmeasured.push(cause.to_owned());
            return sample;
        };
        let devices = self.devices().await;
        for worker in workers.iter().filter(|worker| !worker.gpus.is_empty()) {
            let loads = worker.gpus.iter().map(|&gpu| Some((gpu, devices.get(usize::from(gpu))?.load?)));
            let Some(loads) = loads.collect::<Option<Vec<_>>>() else { continue };
            let reading = sample.workers.entry(worker.id).or_default();
            if worker.shares_its_gpu {
                reading.shared_gpu_load = Some(loads[0].1);
            } else {
                reading.gpu_loads = loads;
            }
        }
        if node.machine.gpus > 0 && devices.iter().all(|device| device.load.is_none()) {
            sample.unmeasured.push("NVML gives no load for these GPUs; check `nvidia-smi`".into());
        }
        let load = match &mut self.gauges {
            Ok(gauges) => block_in_place(|| {
                let load = gauges.read();
                self.executor.unbind_crowded(|cpus| load.cpus.is_some() && gauges.are_busy(cpus));
                load
            }),
            Err(error) => {
                sample.unmeasured.push(format!("this machine's own figures cannot be read ({error}); mount /proc"));
                MachineLoad::default()
            }
        };
        sample.nodes.insert(node.machine.name.clone(), NodeReading { load, devices });
        sample
    }
}

impl Sampler for LocalSampler {
    fn sample<'a>(&'a mut self, layout: &'a Layout, workers: &'a [RunningWorker]) -> BoxFuture<'a, Sample> {
        Box::pin(self.take(layout, workers))
    }

    /// The pause grows with the cost of a sample, which is slow with thousands of processes.
    fn rest_after(&self, took: Duration) -> Duration {
        (took * 50).clamp(Duration::from_secs(2), Duration::from_secs(20))
    }

    fn is_idle(&self) -> bool {
        !self.executor.has_workers()
    }
}
