//! Cgroups, v2 or v1, for memory, CPU time and devices. Workers' groups are made only below the launcher's own, which is
//! the server's unless a service manager starts it.

mod devices;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use allot_core::units::WHOLE;
use procfs::process::{MountInfos, Process};
use procfs::{FromRead, ProcessCGroups};
use serde::{Deserialize, Serialize};

pub use self::devices::DeviceNumber;

pub const CGROUP_REMEDY: &str = "run the packaged service, or `systemd-run --user --scope -p Delegate=yes allot serve`";

const SERVER_LEAF: &str = "allot-server";
/// The `cpu.weight` of each CPU that a worker asks for. With the kernel's highest weight, 250 CPUs keep their proportion.
const WEIGHT_PER_CPU: u64 = 40;
const HIGHEST_WEIGHT: u64 = 10_000;

/// For each controller, the group below which workers' groups can be made, or why there is none. On v2 they are one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parents {
    pub memory: Result<PathBuf, String>,
    pub cpu: Result<PathBuf, String>,
    pub devices: Result<PathBuf, String>,
}

impl Parents {
    pub fn divide_own() -> Parents {
        let [memory, cpu, devices] = ["memory", "cpu", "devices"].map(|controller| {
            let own = OwnCgroup::find(controller).ok_or(format!("the server is in no {controller} cgroup"))?;
            own.delegate(controller).map_err(|error| error.to_string())
        });
        Parents { memory, cpu, devices }
    }

    pub fn has(&self, parent: &Path) -> bool {
        [&self.memory, &self.cpu, &self.devices].into_iter().flatten().any(|own| own == parent)
    }
}

/// One rule for a worker's group.
#[derive(Clone, Serialize, Deserialize)]
pub enum Rule {
    Memory(u64),
    /// Under contention it gets CPU time in proportion to this many thousandths of a CPU.
    Cpu(u64),
    Deny(Vec<DeviceNumber>),
}

/// Returns the `cpu.shares` of v1 for so many thousandths of a CPU.
pub fn cpu_shares(cpu: u64) -> u64 {
    (cpu * 1024 / WHOLE).clamp(2, 262_144)
}

/// This process's cgroup for one controller.
pub struct OwnCgroup {
    mount: PathBuf,
    path: PathBuf,
    is_v2: bool,
}

impl OwnCgroup {
    pub fn find(controller: &str) -> Option<OwnCgroup> {
        // Some other mount's path may not be UTF-8.
        let mounts = fs::read("/proc/self/mountinfo").ok()?;
        let mounts = MountInfos::from_read(String::from_utf8_lossy(&mounts).as_bytes()).ok()?;
        OwnCgroup::locate(controller, &Process::myself().ok()?.cgroups().ok()?, &mounts)
    }

    /// Where both versions are mounted, a controller is in v1 if v1 lists it.
    fn locate(controller: &str, groups: &ProcessCGroups, mounts: &MountInfos) -> Option<OwnCgroup> {
        let v1 = groups.0.iter().find(|group| group.controllers.iter().any(|name| name == controller));
        let group = v1.or_else(|| groups.0.iter().find(|group| group.controllers.is_empty()))?;
        let is_v2 = v1.is_none();
        mounts.0.iter().find_map(|mount| {
            let matches = if is_v2 {
                mount.fs_type == "cgroup2"
            } else {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
            };
            let below_root = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
            let mount = &mount.mount_point;
            matches.then(|| OwnCgroup { path: mount.join(below_root), mount: mount.clone(), is_v2 })
        })
    }

    /// Returns the tightest memory limit on this cgroup or its ancestors.
    pub fn memory_limit(&self) -> Option<u64> {
        let file = if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" };
        let groups = self.path.ancestors().take_while(|group| group.starts_with(&self.mount));
        groups.filter_map(|group| fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()).min()
    }

    /// Prepares this cgroup to hold workers' groups, and returns its path.
    fn delegate(self, controller: &str) -> io::Result<PathBuf> {
        // A restarted server may find itself in the leaf that an earlier one made.
        let parent =
            if self.is_v2 && self.path.ends_with(SERVER_LEAF) { self.path.with_file_name("") } else { self.path };
        // On v2 devices are filtered by a program, and have no controller.
        if self.is_v2 && controller != "devices" {
            if !fs::read_to_string(parent.join("cgroup.controllers"))?.split_whitespace().any(|name| name == controller)
            {
                return Err(io::Error::other(format!("the server's cgroup has been given no {controller} controller")));
            }
            // Only the root may both hold processes and limit its children. For CPUs the kernel would not refuse, and would
            // make the children unfit for processes instead.
            let is_root = !parent.join("cgroup.type").exists();
            let members = fs::read_to_string(parent.join("cgroup.procs"))?;
            if !is_root && !members.is_empty() {
                if members.trim() != std::process::id().to_string() {
                    return Err(io::Error::other("other processes share the server's cgroup"));
                }
                fs::create_dir_all(parent.join(SERVER_LEAF))?;
                fs::write(parent.join(SERVER_LEAF).join("cgroup.procs"), "0")?;
            }
            fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"))?;
        }
        let probe = parent.join(format!("allot-probe-{}", std::process::id()));
        fs::create_dir(&probe)?;
        let may_deny = if controller == "devices" { devices::deny(&probe, &[(0, 0)]) } else { Ok(()) };
        fs::remove_dir(&probe)?;
        if controller == "cpu" {
            // Jobs that keep every CPU busy must not starve the server and their supervisors.
            _ = fs::write(parent.join(SERVER_LEAF).join("cpu.weight"), HIGHEST_WEIGHT.to_string());
        }
        may_deny.map(|()| parent)
    }
}

/// Makes a worker's group if need be, and puts a rule on it.
pub fn create(group: &Path, rule: &Rule) -> io::Result<()> {
    fs::create_dir_all(group)?;
    match *rule {
        Rule::Memory(bytes) => limit_memory(group, bytes),
        Rule::Cpu(cpu) if group.join("cpu.weight").exists() => {
            fs::write(group.join("cpu.weight"), (cpu * WEIGHT_PER_CPU / WHOLE).clamp(1, HIGHEST_WEIGHT).to_string())
        }
        Rule::Cpu(cpu) => fs::write(group.join("cpu.shares"), cpu_shares(cpu).to_string()),
        Rule::Deny(ref files) => devices::deny(group, files),
    }
}

fn limit_memory(group: &Path, memory: u64) -> io::Result<()> {
    let (limit, swap, swap_limit) = if group.join("memory.max").exists() {
        ("memory.max", "memory.swap.max", 0)
    } else {
        ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", memory)
    };
    fs::write(group.join(limit), memory.to_string())?;
    // This file is absent if the kernel does not account for swap.
    _ = fs::write(group.join(swap), swap_limit.to_string());
    Ok(())
}

/// Returns the file by which a process of one thread joins a group. Moving a thread, which v1 allows, takes no lock on
/// the whole machine, and so saves several milliseconds.
pub fn entrance(group: &Path) -> io::Result<File> {
    let open = |name| File::options().write(true).open(group.join(name));
    open("tasks").or_else(|_| open("cgroup.procs"))
}

pub fn members(group: &Path) -> Vec<i32> {
    fs::read_to_string(group.join("cgroup.procs"))
        .unwrap_or_default()
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .collect()
}

/// Whether a process was killed for exceeding the group's own limit.
pub fn ran_out_of_memory(group: &Path) -> bool {
    let has_counted = |file: &str, event: &str| {
        let counts = fs::read_to_string(group.join(file)).unwrap_or_default();
        counts.lines().filter_map(|line| line.split_once(' ')).any(|(name, count)| name == event && count != "0")
    };
    // `oom_kill` also counts what a limit above, or the machine's own shortage, has killed. Only v2 tells them apart.
    (has_counted("memory.events", "oom") && has_counted("memory.events", "oom_kill"))
        || has_counted("memory.oom_control", "oom_kill")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn locate(groups: &str, mounts: &str) -> Option<OwnCgroup> {
        let groups = ProcessCGroups::from_read(groups.as_bytes()).unwrap();
        OwnCgroup::locate("memory", &groups, &MountInfos::from_read(mounts.as_bytes()).unwrap())
    }

    #[test]
    fn the_memory_controller_is_found_in_either_version() {
        let v2 = "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
        let own = locate("0::/system.slice/allot.service\n", v2).unwrap();
        assert_eq!((own.path.to_str(), own.is_v2), (Some("/sys/fs/cgroup/system.slice/allot.service"), true));

        let hybrid = format!("{v2}31 24 0:27 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
        let own = locate("4:memory:/docker/a/b\n0::/\n", &hybrid).unwrap();
        assert_eq!((own.path.to_str(), own.is_v2), (Some("/sys/fs/cgroup/memory/b"), false));
    }

    #[test]
    fn the_tightest_limit_above_counts() {
        let mount = tempfile::tempdir().unwrap();
        let path = mount.path().join("a/b/c");
        fs::create_dir_all(&path).unwrap();
        for (group, limit) in [("a", "1000\n"), ("a/b", "2000\n"), ("a/b/c", "max\n")] {
            fs::write(mount.path().join(group).join("memory.max"), limit).unwrap();
        }
        assert_eq!(OwnCgroup { mount: mount.path().into(), path, is_v2: true }.memory_limit(), Some(1000));
    }
}
