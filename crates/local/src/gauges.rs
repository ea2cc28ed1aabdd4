//! What this machine as a whole uses.

use std::path::{Path, PathBuf};
use std::time::Instant;

use sysinfo::{Networks, System};

/// The rates are those since the last look, so the first has none, nor has one after a long gap.
pub struct MachineUse {
    pub cpus: Option<f32>,
    pub memory: u64,
    /// Used and in all.
    pub disk: Option<[u64; 2]>,
    /// Received and sent, in bytes a second.
    pub traffic: Option<[f32; 2]>,
}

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

/// The bytes that are free and in all, less those that are kept for root.
pub fn disk_room(place: &Path) -> std::io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(place)?;
    let used = disk.f_blocks.saturating_sub(disk.f_bfree);
    Ok((disk.f_bavail * disk.f_frsize, (used + disk.f_bavail) * disk.f_frsize))
}

impl Gauges {
    /// The disk is the one that `folder` is on.
    pub fn new(folder: PathBuf) -> Result<Gauges, sysinfo::Error> {
        Ok(Gauges { system: System::new()?, networks: Networks::new()?, folder, last_look: None })
    }

    pub fn look(&mut self) -> MachineUse {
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
        let disk = disk_room(&self.folder).ok().map(|(free, size)| [size - free, size]);
        MachineUse {
            cpus: seconds.map(|_| self.system.global_cpu_usage() / 100.0 * self.system.cpus().len() as f32),
            memory: self.system.used_memory(),
            disk,
            traffic: seconds.map(|seconds| moved.map(|bytes| bytes as f32 / seconds)),
        }
    }
}
