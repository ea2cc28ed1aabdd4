//! A worker's processes at one moment, and which of them is its program, as opposed to what wraps or serves that.
//!
//! `stop.sh` in the Kubernetes executor makes the same choices inside a pod.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, metadata, read, read_dir, read_link, read_to_string, symlink_metadata};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use allot_api::job::StopSignal;
use allot_executor::{HELPERS, LAUNCHERS, RANK_THREADS, SHELLS, TASK_RUNNERS, is_among};
use procfs::process::FDTarget;

use crate::processes::{Process, Stat};

pub type Processes = BTreeSet<Process>;

/// What a process does in a worker, judged by its name and command line.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Shell,
    Launcher,
    TaskRunner,
    Helper,
    Other,
}

/// One process of a [`Tree`].
pub struct Member {
    pub process: Process,
    pub parent: Option<Process>,
    pub role: Role,
    stat: Stat,
    /// The words of the command line, each without its folder.
    words: Vec<String>,
    /// The inode of each standard stream that is a pipe.
    pipes: [Option<u64>; 3],
}

/// Returns the script or module that an interpreter runs, or else the command itself. Code given with `-c` has no name.
fn program(words: &[String]) -> Option<&str> {
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word {
            "-c" => return None,
            "-W" | "-X" => _ = words.next(),
            _ if word.starts_with('-') || word.starts_with("python") || word == "busybox" || is_among(SHELLS, word) => {
            }
            _ => return Some(word),
        }
    }
    None
}

fn role(process: Process, words: &[String]) -> Role {
    let command = words.iter().find(|word| *word != "busybox").map_or("", |word| word.trim_start_matches('-'));
    match program(words) {
        _ if process.name().is_some_and(|name| is_among(HELPERS, &name)) => Role::Helper,
        _ if is_among(SHELLS, command) => Role::Shell,
        Some(name) if is_among(LAUNCHERS, name) => Role::Launcher,
        Some(name) if is_among(TASK_RUNNERS, name) => Role::TaskRunner,
        _ => Role::Other,
    }
}

/// Whether a trapping shell's script may `wait` for a command that it started with `&`. If it has no `trap`, that came
/// from a file that it sourced, which may do so too.
fn may_wait_for_background(script: &str) -> bool {
    let is_lone = |three: &[u8]| three[1] == b'&' && !b"&<>|".contains(&three[0]) && !b"&>".contains(&three[2]);
    !script.contains("trap") || script.contains("wait") && script.as_bytes().windows(3).any(is_lone)
}

fn has(mask: u64, signal: StopSignal) -> bool {
    mask >> (signal as u8 - 1) & 1 == 1
}

impl Member {
    fn of(process: Process, by_pid: &BTreeMap<i32, Process>) -> Option<Member> {
        let stat = process.stat()?;
        let pid = process.pid;
        // procfs fails on a command line that is not UTF-8.
        let line = String::from_utf8_lossy(&read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).into_owned();
        let words = line.split(['\0', ' ', '\t', '\n']).filter_map(|word| word.rsplit('/').next());
        let words: Vec<_> = words.filter(|word| !word.is_empty()).map(str::to_owned).collect();
        let pipes = [0, 1, 2].map(|stream| {
            metadata(format!("/proc/{pid}/fd/{stream}"))
                .ok()
                .filter(|file| file.file_type().is_fifo())
                .map(|file| file.ino())
        });
        let parent = by_pid.get(&stat.parent).copied();
        Some(Member { process, parent, role: role(process, &words), stat, words, pipes })
    }

    /// Whether the process handles a signal itself. A process that blocks a signal may be waiting for it, but a shell
    /// blocks them all while it forks.
    pub fn catches(&self, signal: StopSignal) -> bool {
        match self.role {
            Role::Shell => has(self.stat.caught, signal),
            Role::Other => has(self.stat.caught | self.stat.blocked, signal),
            Role::Launcher | Role::TaskRunner | Role::Helper => false,
        }
    }

    pub fn ignores(&self, signal: StopSignal) -> bool {
        has(self.stat.ignored, signal)
    }

    /// Whether its parent, a shell, started the process with `&`. That makes it ignore both SIGINT and SIGQUIT, but a
    /// program may catch SIGINT all the same, and bash skips this for `cd x && y &`. It also gives it `/dev/null` to read.
    /// A shell that is itself in the background passes these signs on to every command, so there its script must tell.
    pub fn is_in_background_of(&self, shell: &Member) -> bool {
        if shell.ignores_the_keyboard() {
            return may_wait_for_background(&shell.script());
        }
        self.ignores_the_keyboard()
            || self.has_null_redirected() && !shell.has_null_redirected() && !shell.script().contains("</dev/null")
    }

    fn ignores_the_keyboard(&self) -> bool {
        self.ignores(StopSignal::Int) && self.ignores(StopSignal::Quit)
    }

    /// A shell opens `/dev/null` only to read, while a job is given it to read and write.
    fn has_null_redirected(&self) -> bool {
        let link = format!("/proc/{}/fd/0", self.process.pid);
        read_link(&link).is_ok_and(|target| target == *"/dev/null")
            && symlink_metadata(&link).is_ok_and(|link| link.permissions().readonly())
    }

    /// Returns a shell's command line and script file, without spaces. Bash keeps that file open as descriptor 255, and
    /// dash and BusyBox as 10.
    fn script(&self) -> String {
        const MAX_SCRIPT: u64 = 1 << 20;
        let mut script = Vec::new();
        for path in ["cmdline", "fd/255", "fd/10"].map(|name| format!("/proc/{}/{name}", self.process.pid)) {
            if metadata(&path).is_ok_and(|file| file.is_file()) {
                _ = File::open(path).and_then(|file| file.take(MAX_SCRIPT).read_to_end(&mut script));
            }
        }
        String::from_utf8_lossy(&script).replace(' ', "")
    }

    /// Whether the process ignores SIGTSTP, as a shell with job control does.
    pub fn is_interactive(&self) -> bool {
        self.stat.ignored >> (libc::SIGTSTP - 1) & 1 == 1
    }

    /// Whether the process's children may need it to keep running, as a store or to pass on their output.
    pub fn may_serve(&self) -> bool {
        let files = procfs::process::Process::new(self.process.pid).and_then(|process| process.fd());
        files.into_iter().flatten().flatten().filter(|file| file.fd > 2).any(|file| match file.target {
            FDTarget::Pipe(_) | FDTarget::Socket(_) => true,
            FDTarget::Path(path) => path.ends_with("ptmx"),
            _ => false,
        })
    }

    fn is_a_rank(&self) -> bool {
        // procfs gives a thread's name only with its whole `stat`, which costs more.
        let threads = read_dir(format!("/proc/{}/task", self.process.pid)).into_iter().flatten().flatten();
        let mut names = threads.filter_map(|thread| read_to_string(thread.path().join("comm")).ok());
        names.any(|name| is_among(RANK_THREADS, name.trim_end()))
    }

    /// Whether this process exists only to run a descendant, as `wrapper.py train.py` does.
    fn launches(&self, below: &Member) -> bool {
        let theirs = program(&below.words);
        let names = |word: &String| Some(word) == below.words.first() || Some(&**word) == theirs;
        theirs != program(&self.words) && self.words.iter().skip(1).any(names) || below.is_a_rank() && !self.is_a_rank()
    }

    pub fn input(&self) -> Option<u64> {
        self.pipes[0]
    }

    pub fn outputs(&self) -> impl Iterator<Item = u64> {
        self.pipes[1..].iter().flatten().copied()
    }
}

/// A snapshot of a worker's processes.
pub struct Tree(BTreeMap<Process, Member>);

impl std::ops::Index<Process> for Tree {
    type Output = Member;

    fn index(&self, process: Process) -> &Member {
        &self.0[&process]
    }
}

impl Tree {
    pub fn of(processes: &Processes) -> Tree {
        let by_pid = processes.iter().map(|process| (process.pid, *process)).collect();
        let mut tree =
            Tree(processes.iter().filter_map(|&process| Some((process, Member::of(process, &by_pid)?))).collect());
        // A shell's child has the shell's handlers for a moment, and a signal that it took then would be lost.
        let traps_above = |member: &Member| {
            let shell = tree.0.get(&member.parent?).filter(|parent| parent.role == Role::Shell)?;
            member.stat.is_just_forked().then_some((member.process, shell.stat.caught))
        };
        for (process, inherited) in Vec::from_iter(tree.members().filter_map(traps_above)) {
            tree.0.entry(process).and_modify(|member| member.stat.caught &= !inherited);
        }
        tree
    }

    /// Returns the members from the oldest, so parents come first.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.0.values()
    }

    pub fn select(&self, is_wanted: impl Fn(&Member) -> bool) -> Processes {
        self.members().filter(|member| is_wanted(member)).map(|member| member.process).collect()
    }

    /// Returns the oldest process. That is the one that the executor started, for as long as it lives.
    pub fn main(&self) -> Option<Process> {
        self.0.keys().next().copied()
    }

    /// Returns a process and then its ancestors.
    pub fn lineage(&self, process: Process) -> impl Iterator<Item = &Member> {
        std::iter::successors(self.0.get(&process), |member| self.0.get(&member.parent?)).take(self.0.len())
    }

    pub fn ancestors(&self, of: &Processes) -> Processes {
        of.iter().flat_map(|&process| self.lineage(process).skip(1)).map(|member| member.process).collect()
    }

    /// Returns the roots and all their descendants.
    pub fn subtrees(&self, roots: &Processes) -> Processes {
        self.select(|member| self.lineage(member.process).any(|above| roots.contains(&above.process)))
    }

    /// Returns the processes that read the output of the given ones or of their ancestors, as `tee` does.
    pub fn filters(&self, of: &Processes) -> Processes {
        let mut pipes = BTreeSet::new();
        let mut filters = Processes::new();
        let mut writers = of | &self.ancestors(of);
        while !writers.is_empty() {
            pipes.extend(writers.iter().flat_map(|&writer| self[writer].outputs()));
            writers = &self.select(|member| member.input().is_some_and(|pipe| pipes.contains(&pipe))) - &filters;
            filters.extend(&writers);
        }
        filters
    }

    /// Chooses the processes in `due` that are signalled first. They are the topmost ones that are neither filters nor
    /// the shell, launcher or known wrapper of another.
    pub fn targets(&self, due: &Processes, wrappers: &Processes) -> Processes {
        let due = due - &self.filters(due);
        let mut programs = due.clone();
        for &process in &due {
            let lineage: Vec<_> = self.lineage(process).collect();
            for (depth, above) in lineage.iter().enumerate().skip(1) {
                let is_wrapper = above.role == Role::Shell || wrappers.contains(&above.process);
                if programs.contains(&above.process)
                    && (is_wrapper || lineage[..depth].iter().any(|below| above.launches(below)))
                {
                    programs.remove(&above.process);
                }
            }
        }
        let is_topmost =
            |&process: &Process| !self.lineage(process).skip(1).any(|above| programs.contains(&above.process));
        programs.iter().copied().filter(is_topmost).collect()
    }
}
