//! Finding and signalling a worker's processes, and never a process that merely has one of their old pids.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::Path;

use procfs::{Current, FromRead, Uptime};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::protocol::TAG_VARIABLE;

/// A pid and a start time name one process for the length of a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Process {
    /// This field is first, so that processes sort from the oldest.
    start_ticks: u64,
    pub pid: i32,
}

/// The fields of `/proc/PID/stat` that we use.
pub struct Stat {
    pub process: Process,
    pub parent: i32,
    pub session: i32,
    is_dead: bool,
    /// Whether the kernel is tearing the process down, which takes a while for a large one.
    pub is_exiting: bool,
    /// Whether it has no program of its own yet, since it has been forked and no `exec` has been completed.
    is_a_copy: bool,
    /// This mask and the next two have a bit for each signal, starting at signal 1.
    pub blocked: u64,
    pub ignored: u64,
    pub caught: u64,
    /// The CPU time of the process and of the children that it has reaped.
    cpu_ticks: u64,
    resident_pages: u64,
}

fn stat(pid: i32) -> Option<Stat> {
    let stat = procfs::process::Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    Some(Stat {
        process: Process { pid, start_ticks: stat.starttime },
        parent: stat.ppid,
        session: stat.session,
        // A process whose first thread has exited looks like a zombie while its others still run.
        is_dead: stat.state == 'Z' && stat.num_threads == 1,
        is_exiting: stat.flags & libc::PF_EXITING as u32 != 0,
        is_a_copy: stat.flags & libc::PF_FORKNOEXEC as u32 != 0 || stat.startcode == 0,
        cpu_ticks: stat.utime + stat.stime + u64::try_from(stat.cutime + stat.cstime).unwrap_or(0),
        resident_pages: stat.rss,
        blocked: stat.blocked,
        ignored: stat.sigignore,
        caught: stat.sigcatch,
    })
}

impl Stat {
    /// Whether the process is a copy of its parent that was made within the last second.
    pub fn is_just_forked(&self) -> bool {
        let started = self.process.start_ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
        self.is_a_copy && Uptime::current().is_ok_and(|now| now.uptime - started < 1.0)
    }
}

fn table() -> Vec<Stat> {
    // `procfs::process::all_processes` would open each process's folder as well as its `stat`.
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?)).collect()
}

pub fn all() -> impl Iterator<Item = Process> {
    table().into_iter().map(|stat| stat.process)
}

impl Process {
    pub fn of(pid: i32) -> Option<Process> {
        stat(pid).map(|stat| stat.process)
    }

    /// Returns the process's state, or `None` once it has exited.
    pub fn stat(self) -> Option<Stat> {
        stat(self.pid).filter(|stat| stat.process == self && !stat.is_dead)
    }

    /// Opens a pidfd for this process. The pidfd pins whoever has the pid, and the start time then shows whether that
    /// is still this process.
    pub fn pidfd(self) -> Option<OwnedFd> {
        let pinned = pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok();
        pinned.filter(|_| Process::of(self.pid) == Some(self))
    }

    pub fn signal(self, signal: Signal) {
        if let Some(pidfd) = self.pidfd() {
            _ = pidfd_send_signal(pidfd, signal);
        }
    }

    pub fn tag(self) -> Option<String> {
        self.variable(TAG_VARIABLE)
    }

    /// Returns an environment variable as it was when the process started.
    pub fn variable(self, name: &str) -> Option<String> {
        // procfs would copy every variable into a map, and some scans call this for every process.
        let environment = std::fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value = variables.find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    }

    /// Returns this process and then its ancestors.
    pub fn ancestors(self) -> impl Iterator<Item = Process> {
        std::iter::successors(stat(self.pid), |child| stat(child.parent)).map(|ancestor| ancestor.process)
    }

    pub fn name(self) -> Option<String> {
        let name = std::fs::read(format!("/proc/{}/comm", self.pid)).ok()?;
        Some(String::from_utf8_lossy(&name).chars().filter(|c| !c.is_control()).collect())
    }
}

/// Returns the living processes that are roots or descend from one, parents first.
pub fn family(is_root: impl Fn(&Stat) -> bool) -> Vec<Process> {
    let (mut found, rest): (Vec<Stat>, Vec<Stat>) = table().into_iter().partition(is_root);
    let mut children: BTreeMap<i32, Vec<Stat>> = BTreeMap::new();
    for stat in rest {
        children.entry(stat.parent).or_default().push(stat);
    }
    let mut next = 0;
    while let Some(stat) = found.get(next) {
        found.extend(children.remove(&stat.process.pid).unwrap_or_default());
        next += 1;
    }
    found.into_iter().filter(|stat| !stat.is_dead).map(|stat| stat.process).collect()
}

fn children(pid: i32) -> Vec<i32> {
    let threads = procfs::process::Process::new(pid).and_then(|process| process.tasks());
    let lists = threads.into_iter().flatten().flatten().filter_map(|thread| thread.children().ok());
    lists.flatten().map(|child| child as i32).collect()
}

/// Returns the living descendants of this process, which is a subreaper. Parents come first.
///
/// It follows the kernel's lists of children where there are any. If each supervisor read the whole table, stopping
/// many workers at once would cost the square of their number.
pub fn descendants() -> Vec<Process> {
    let own = rustix::process::getpid().as_raw_pid();
    if !Path::new("/proc/thread-self/children").exists() {
        return family(|stat| stat.parent == own);
    }
    let mut seen = BTreeSet::from([own]);
    let mut found = Vec::new();
    // The second walk finds those who were orphaned during the first.
    let mut parents = vec![own, own];
    while let Some(parent) = parents.pop() {
        for child in children(parent).into_iter().filter_map(stat) {
            if seen.contains(&child.parent) && seen.insert(child.process.pid) {
                parents.push(child.process.pid);
                if !child.is_dead {
                    found.push(child.process);
                }
            }
        }
    }
    found
}

/// Returns for each root the CPU seconds that it and its descendants have used, and the descendants' resident bytes.
pub fn consumption(roots: &[Process]) -> Vec<Option<(f64, u64)>> {
    let table = table();
    let mut children: BTreeMap<i32, Vec<&Stat>> = BTreeMap::new();
    for stat in &table {
        children.entry(stat.parent).or_default().push(stat);
    }
    let by_pid: BTreeMap<_, _> = table.iter().map(|stat| (stat.process.pid, stat)).collect();
    let of_tree = |root: &Process| {
        let root = by_pid.get(&root.pid).filter(|stat| stat.process == *root)?;
        let mut ticks = root.cpu_ticks;
        let mut pages = 0;
        let mut unseen = children.remove(&root.process.pid).unwrap_or_default();
        while let Some(stat) = unseen.pop() {
            ticks += stat.cpu_ticks;
            pages += stat.resident_pages;
            unseen.extend(children.remove(&stat.process.pid).unwrap_or_default());
        }
        Some((ticks as f64 / rustix::param::clock_ticks_per_second() as f64, pages * rustix::param::page_size() as u64))
    };
    roots.iter().map(of_tree).collect()
}

/// Pauses everything that `find` finds, and returns them from the oldest.
///
/// Otherwise a child forked during the search would be missed, and searching again after a signal would hit the helpers
/// that a handler has started in order to save its work.
pub fn freeze(find: impl Fn() -> Vec<Process>) -> BTreeSet<Process> {
    const SEARCHES: usize = 16;
    let mut frozen = BTreeSet::new();
    for _ in 0..SEARCHES {
        let fresh: Vec<Process> = find().into_iter().filter(|process| !frozen.contains(process)).collect();
        if fresh.is_empty() {
            break;
        }
        for process in &fresh {
            process.signal(Signal::STOP);
        }
        frozen.extend(fresh);
    }
    frozen
}

/// Kills everything that `find` finds, and returns whether there was anything.
pub fn kill_all(find: impl Fn() -> Vec<Process>) -> bool {
    let frozen = freeze(find);
    for process in &frozen {
        process.signal(Signal::KILL);
    }
    !frozen.is_empty()
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Stdio;

    use super::*;

    #[test]
    fn a_process_with_an_odd_name_is_found_until_it_has_gone() {
        let folder = tempfile::tempdir().unwrap();
        // The kernel names a process after the link by which it was started.
        let link = folder.path().join(OsStr::from_bytes(b"a) Z (\xff) 1"));
        std::os::unix::fs::symlink("/bin/sh", &link).unwrap();
        let mut child = std::process::Command::new(link).arg0("sh").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id() as i32;
        let process = Process::of(pid).unwrap();
        assert_eq!(process.stat().unwrap().parent, std::process::id() as i32);
        assert!(descendants().contains(&process));

        // This closes the shell's input, at which it exits.
        child.wait().unwrap();
        assert!(process.stat().is_none());
        assert!(children(pid).is_empty());
    }

    #[test]
    fn a_reused_pid_is_never_signalled() {
        let mut newcomer = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let now = Process::of(newcomer.id() as i32).unwrap();
        let earlier_owner = Process { start_ticks: now.start_ticks - 1, ..now };
        earlier_owner.signal(Signal::KILL);
        now.signal(Signal::TERM);
        assert_eq!(newcomer.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    }
}
