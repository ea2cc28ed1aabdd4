//! Keeping a worker on the CPUs near its GPUs, and so on their memory, for as long as those CPUs are enough. Linux has no
//! mere preference for a CPU, so the worker is bound, and is let go once they are all busy.

use std::collections::BTreeSet;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::processes::{self, Process};

pub fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu);
    }
    set
}

/// Returns the CPUs to bind a worker to. There are none if the `near` ones are fewer than it asks for, or all there are.
pub fn choose(near: BTreeSet<usize>, asked: u64) -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let cpus: Vec<usize> = near.into_iter().filter(|&cpu| allowed.is_set(cpu)).collect();
    if (asked..allowed.count().into()).contains(&(cpus.len() as u64)) { cpus } else { Vec::new() }
}

/// Lets a supervisor's descendants use every CPU, except those that have chosen CPUs of their own.
pub fn unbind(supervisor: Process, cpus: &[usize]) {
    let Ok(all) = sched_getaffinity(None) else { return };
    let bound = set_of(cpus);
    for process in processes::family(|stat| stat.process == supervisor) {
        let threads = std::fs::read_dir(format!("/proc/{}/task", process.pid)).into_iter().flatten().flatten();
        for thread in threads.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)) {
            if sched_getaffinity(Some(thread)) == Ok(bound) {
                _ = sched_setaffinity(Some(thread), &all);
            }
        }
    }
}
