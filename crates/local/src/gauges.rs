//! What this machine as a whole uses.

use std::path::PathBuf;
use std::time::Instant;

use allot_api::map::MachineLoad;
use allot_executor::host::disk_room;
use sysinfo::{Networks, System};

pub struct Gauges {
    system: System,
    networks: Networks,
    folder: PathBuf,
    last_look: Option<Instant>,
}

/// In seconds.
const LONGEST_GAP: f32 = 30.0;
/// Their traffic stays on the machine, or is counted again on the wire that it leaves by.
const INNER_INTERFACES: [&str; 7] = ["lo", "veth", "docker", "podman", "br-", "virbr", "bond"];

impl Gauges {
    /// The disk is the one that `folder` is on.
    pub fn new(folder: PathBuf) -> Result<Gauges, sysinfo::Error> {
        Ok(Gauges { system: System::new()?, networks: Networks::new()?, folder, last_look: None })
    }

    /// Rates are those since the last look, so the first has none, nor has one after a long gap.
    pub fn look(&mut self) -> MachineLoad {
        self.system.refresh_cpu_usage();
        self.system.refresh_memory();
        self.networks.refresh(true);
        let seconds = self.last_look.replace(Instant::now()).map(|then| then.elapsed().as_secs_f32());
        let seconds = seconds.filter(|&seconds| seconds < LONGEST_GAP);
        let wires = self
            .networks
            .iter()
            .filter(|(name, _)| !INNER_INTERFACES.iter().any(|it| name.to_string_lossy().starts_with(it)));
        let moved = wires.fold([0; 2], |[received, sent], (_, it)| [received + it.received(), sent + it.transmitted()]);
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
