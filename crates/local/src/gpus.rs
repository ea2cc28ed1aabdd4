//! NVIDIA GPUs, through NVML loaded at run time. NVML numbers them in PCI order, as workers are told to.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_api::map::DeviceLoad;
use allot_core::cell::ForeignUse;
use allot_core::gpu_model::short_name;
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use crate::LocalExecutor;
use crate::processes::Process;

/// The GPU memory at which foreign processes count. It is more than a desktop uses, and less than any training run.
const SUBSTANTIAL_MEMORY: u64 = 1 << 30;

pub struct Gpus {
    nvml: Nvml,
    pub count: u16,
    pub model: Option<Arc<str>>,
}

impl Gpus {
    pub fn open() -> Result<Gpus, NvmlError> {
        let nvml = Nvml::init()?;
        let count = nvml.device_count()?;
        // The count includes GPUs that are lost or closed to us, and those must not cost us the others.
        let names = (0..count).filter_map(|index| nvml.device_by_index(index).and_then(|device| device.name()).ok());
        let models: BTreeSet<String> = names.map(|name| short_name(&name)).collect();
        if models.len() > 1 {
            tracing::warn!("this machine mixes GPU models {models:?}; jobs see them all as model `mixed`");
        }
        let model = models.first().map(|first| if models.len() == 1 { first.as_str() } else { "mixed" }.into());
        Ok(Gpus { nvml, count: count as u16, model })
    }

    /// Whether an error means only that the machine has no NVML.
    pub fn is_absence(error: &NvmlError) -> bool {
        matches!(error, NvmlError::LibloadingError(_))
    }

    /// Returns a GPU's load in percent, over the driver's last sample.
    pub fn load(&self, gpu: u16) -> Option<u32> {
        Some(self.nvml.device_by_index(gpu.into()).ok()?.utilization_rates().ok()?.gpu)
    }

    pub fn device_load(&self, gpu: u16) -> DeviceLoad {
        let memory = self.nvml.device_by_index(gpu.into()).and_then(|device| device.memory_info()).ok();
        let (memory_used, memory_size) = memory.map(|memory| (memory.used, memory.total)).unzip();
        DeviceLoad { load: self.load(gpu), memory_used, memory_size }
    }

    /// Returns why no job could use a GPU, or `None` if it is healthy.
    pub fn fault(&self, gpu: u16) -> Option<String> {
        use NvmlError::{GpuLost, InsufficientPower, IrqIssue, Unknown};
        let device = match self.nvml.device_by_index(gpu.into()) {
            Ok(device) => device,
            Err(error) => return Some(format!("NVML cannot reach it: {error}")),
        };
        match device.running_compute_processes_count() {
            _ if device.mig_mode().is_ok_and(|mode| mode.current == 1) => Some("it is in MIG mode".to_owned()),
            Err(error @ (GpuLost | InsufficientPower | IrqIssue | Unknown)) => {
                Some(format!("NVML cannot reach it: {error}"))
            }
            _ => None,
        }
    }

    /// Returns the processes and the faults that keep GPUs from being handed out.
    pub fn foreign_use(&self, executor: &LocalExecutor) -> Vec<ForeignUse> {
        let mut found = Vec::new();
        for gpu in 0..self.count {
            if let Some(fault) = self.fault(gpu) {
                found.push(ForeignUse { gpu, pid: 0, name: fault, memory: 0 });
                continue;
            }
            // Records are read before and after NVML is asked, so that a worker which starts or ends meanwhile is not
            // taken for a foreign process.
            let mut ours = executor.records_on(gpu);
            let running = self.nvml.device_by_index(gpu.into()).and_then(|device| device.running_compute_processes());
            ours.extend(executor.records_on(gpu));
            let mut foreign = Vec::new();
            for info in running.unwrap_or_default() {
                let UsedGpuMemory::Used(memory) = info.used_gpu_memory else { continue };
                // Inside a container NVML gives the host's pids, which mean nothing here. On a GPU that has our own
                // workers, such a pid is assumed to be ours.
                let process = Process::of(info.pid as i32);
                let is_ours = |process: Process| ours.iter().any(|record| record.owns(process));
                if ours.is_empty() || process.is_some_and(|process| !is_ours(process)) {
                    let name = process.and_then(Process::name).unwrap_or_else(|| "name unknown".to_owned());
                    foreign.push(ForeignUse { gpu, pid: info.pid, name, memory });
                }
            }
            if foreign.iter().map(|usage| usage.memory).sum::<u64>() >= SUBSTANTIAL_MEMORY {
                // Memory is rounded up, so that a busy foreign process does not cause a commit at every poll.
                let coarse = |memory: u64| memory.next_multiple_of(SUBSTANTIAL_MEMORY / 4);
                found.extend(foreign.into_iter().map(|usage| ForeignUse { memory: coarse(usage.memory), ..usage }));
            }
        }
        found.sort_by_key(|process| (process.gpu, process.pid));
        found
    }
}
