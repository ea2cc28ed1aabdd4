//! What this machine as a whole uses.

use std::path::PathBuf;
use std::time::Instant;

use allot_api::map::MachineLoad;
use allot_executor::host::disk_room;
use sysinfo::{Networks, System};

/// Reads this machine's CPU, memory, disk and network load.
pub struct Gauges {
    system: System,
    networks: Networks,
    folder: PathBuf,
    last_reading: Option<Instant>,
}

/// The longest gap between two readings, in seconds, over which rates are still computed.
const LONGEST_GAP: f32 = 30.0;
const BUSY_PERCENT: f32 = 90.0;
/// The name prefixes of virtual interfaces. Their traffic stays on the machine, or is counted again on a physical one.
const VIRTUAL_INTERFACES: [&str; 7] = ["lo", "veth", "docker", "podman", "br-", "virbr", "bond"];

impl Gauges {
    /// Creates gauges that measure the disk that `folder` is on.
    pub fn new(folder: PathBuf) -> Result<Gauges, sysinfo::Error> {
        Ok(Gauges { system: System::new()?, networks: Networks::new()?, folder, last_reading: None })
    }

    /// Whether these CPUs were all but fully used, up to the last reading.
    pub fn are_busy(&self, cpus: &[usize]) -> bool {
        let loads = cpus.iter().filter_map(|&cpu| self.system.cpus().get(cpu)).map(sysinfo::Cpu::usage);
        loads.sum::<f32>() >= BUSY_PERCENT * cpus.len() as f32
    }

    /// Takes a reading. Rates cover the time since the last reading, so they are missing at first and after a long gap.
    pub fn read(&mut self) -> MachineLoad {
        self.system.refresh_cpu_usage();
        self.system.refresh_memory();
        self.networks.refresh(true);
        let seconds = self.last_reading.replace(Instant::now()).map(|then| then.elapsed().as_secs_f32());
        let seconds = seconds.filter(|&seconds| seconds < LONGEST_GAP);
        let physical = self
            .networks
            .iter()
            .filter(|(name, _)| !VIRTUAL_INTERFACES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)));
        let moved = physical.fold([0; 2], |[received, sent], (_, network)| {
            [received + network.received(), sent + network.transmitted()]
        });
        let disk = disk_room(&self.folder).ok();
        let [received, sent] = moved.map(|bytes| seconds.map(|seconds| bytes as f32 / seconds));
        MachineLoad {
            cpus: seconds.map(|_| self.system.global_cpu_usage() / 100.0 * self.system.cpus().len() as f32),
            memory: Some(self.system.used_memory() as f32),
            disk_used: disk.map(|(free, size)| (size - free) as f32),
            disk_size: disk.map(|(_, size)| size as f32),
            received,
            sent,
            gpu_load: None,
        }
    }
}
