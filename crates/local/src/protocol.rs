//! What passes between the server and a supervisor.
//!
//! A supervisor may be older than the server that adopts it, so the record and the control lines are a versioned
//! format: add to them freely, since unknown lines and fields are passed over, and raise [`VERSION`] for anything else.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use allot_core::job::{Rejection, WorkerEnd};
use allot_core::{Span, Time};
use allot_executor::{Exec, ProcessLimits, Signalling, TerminalSize};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::cgroup::Rule;
use crate::container::Container;
use crate::processes::Process;

pub const VERSION: u32 = 1;

/// A variable that is set in every worker's environment, to find its processes where parentage cannot.
pub const TAG_VARIABLE: &str = "ALLOT_WORKER_TAG";

/// All that a supervisor needs. It is handed over in memory, since it holds secrets.
#[derive(Serialize, Deserialize)]
pub struct LaunchSpec {
    pub files: WorkerFiles,
    pub header: Header,
    /// The account to run as, or `None` for the server's own.
    pub account: Option<Account>,
    pub argv: Vec<String>,
    pub workdir: Option<String>,
    pub variables: BTreeMap<String, String>,
    pub terminal: Option<TerminalSize>,
    pub reads_input: bool,
    pub separate_stderr: bool,
    pub output: Option<String>,
    /// Whether the command joins a worker that runs already.
    pub is_exec: bool,
    /// A folder that is made for the worker's account, and removed when the worker ends.
    pub scratch: Option<PathBuf>,
    pub umask: Option<u32>,
    pub limits: ProcessLimits,
    pub signalling: Signalling,
    pub required_paths: Vec<String>,
    /// The rules on the worker's cgroups.
    pub rules: Vec<(PathBuf, Rule)>,
    pub memory: u64,
    pub grace: Span,
    pub log: PathBuf,
    pub log_limit: u64,
    /// The machine's uptime at which the server's lease expires. After that a successor may have launched the worker
    /// itself.
    pub not_after: Time,
}

impl LaunchSpec {
    /// Returns the spec of a command that runs beside this worker.
    pub fn beside(mut self, Exec { mut argv, terminal }: Exec) -> LaunchSpec {
        if let Some(Container { runtime, name, .. }) = &self.header.container {
            let prefix = [runtime.as_str(), "exec", if terminal.is_some() { "-it" } else { "-i" }, name];
            argv.splice(..0, prefix.map(str::to_owned));
        }
        if terminal.is_some() {
            self.variables.entry("TERM".to_owned()).or_insert("xterm".to_owned());
        }
        let required_paths = Vec::new();
        LaunchSpec { argv, terminal, reads_input: true, separate_stderr: true, is_exec: true, required_paths, ..self }
    }
}

/// A record's first line, written by the server before the supervisor exists.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub version: u32,
    pub boot_id: String,
    pub tag: String,
    pub master_port: u16,
    /// The torchrun port for programs that are started in a notebook, where Jupyter itself has `master_port`.
    pub spare_port: Option<u16>,
    pub gpus: Vec<u16>,
    /// The cgroup that limits its memory.
    pub cgroup: Option<PathBuf>,
    /// Its cgroups for CPU time and devices, where they are not that one.
    pub other_cgroups: Vec<PathBuf>,
    /// The CPUs near its GPUs, on which it is started.
    pub cpus: Vec<usize>,
    pub container: Option<Container>,
    /// Whether the supervisor knows the control lines that name a socket.
    pub calls_back: bool,
}

impl Header {
    pub fn cgroups(&self) -> impl Iterator<Item = &Path> {
        self.cgroup.iter().chain(&self.other_cgroups).map(PathBuf::as_path)
    }

    pub fn remove_cgroups(&self) {
        for group in self.cgroups() {
            _ = std::fs::remove_dir(group);
        }
    }
}

/// One line of a record.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Header(Header),
    /// Names the supervisor. It is written before the command is started, so a record without it means that the command
    /// never ran.
    Launching(Option<Process>),
    /// Names the main process, once the command has started.
    Started(Option<Process>),
    Ended {
        at: Time,
        #[serde(with = "EndRecord")]
        end: WorkerEnd,
    },
}

/// The form of a worker's end on disk. Supervisors of older releases still write it, so it must not change.
#[derive(Serialize, Deserialize)]
#[serde(remote = "WorkerEnd", rename_all = "snake_case")]
enum EndRecord {
    Exited { code: i32, signalled: bool, note: Option<String> },
    NeverLaunched,
    Lost(String),
    LaunchFault(String),
    Refused(#[serde(with = "RejectionRecord")] Rejection),
    Withdrawn(String),
    NodeFault(String),
    Unlaunchable { code: i32, cause: String },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Rejection")]
struct RejectionRecord {
    cause: String,
    #[serde(rename = "passing")]
    is_temporary: bool,
}

/// One line to a supervisor's control pipe. Each is short enough to be written whole or not at all.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Stop {
        grace: Span,
    },
    Warn,
    Input(Vec<u8>),
    Resize(TerminalSize),
    /// This and the next two name a socket on which to [call back](crate::handover).
    Exec(String),
    LendInput(String),
    EndInput(String),
}

/// Serialises a value as one line of JSON.
pub fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("these types always serialise");
    line.push(b'\n');
    line
}

/// The state that a record's entries add up to.
#[derive(Default)]
pub struct Record {
    pub header: Header,
    pub launching: bool,
    pub started: bool,
    pub supervisor: Option<Process>,
    pub main: Option<Process>,
    pub ended: Option<(Time, WorkerEnd)>,
}

impl Record {
    /// Whether a process belongs to this worker. Parentage covers a program that rewrites its environment, and the tag
    /// covers a container that is not our child.
    pub fn owns(&self, process: Process) -> bool {
        process.ancestors().any(|ancestor| Some(ancestor) == self.supervisor)
            || process.tag().is_some_and(|tag| tag == self.header.tag)
    }
}

/// The path of a worker's record. Its other files lie beside it.
#[derive(Clone, Serialize, Deserialize)]
pub struct WorkerFiles(pub PathBuf);

impl WorkerFiles {
    /// Returns the path of the control pipe, which the supervisor holds open for as long as it lives. No pid is needed
    /// to find or to stop the supervisor.
    pub fn control(&self) -> PathBuf {
        self.0.with_added_extension("control")
    }

    /// Opens the control pipe for writing. This fails once the supervisor has gone.
    pub fn open_control(&self) -> io::Result<tokio::net::unix::pipe::Sender> {
        open_sender(&self.control())
    }

    /// Returns the path of a container's environment file, which exists while the container runs.
    pub fn env_file(&self, container: &Container) -> PathBuf {
        container
            .rootless
            .as_ref()
            .map_or_else(|| self.0.with_added_extension("env"), |rootless| rootless.env_file.clone())
    }

    pub fn append(&self, entry: &Entry) -> io::Result<File> {
        let mut record = append_privately(&self.0)?;
        record.write_all(&line(entry))?;
        Ok(record)
    }

    /// Reads the record. A line that was cut short by a loss of power counts as not written.
    pub fn read(&self) -> io::Result<Record> {
        let mut record = Record::default();
        for entry in
            std::fs::read(&self.0)?.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
        {
            match entry {
                Entry::Header(header) => record.header = header,
                Entry::Launching(supervisor) => {
                    record.launching = true;
                    record.supervisor = supervisor;
                }
                Entry::Started(main) => {
                    record.started = true;
                    record.main = main;
                }
                Entry::Ended { at, end } => record.ended = Some((at, end)),
            }
        }
        Ok(record)
    }

    pub fn remove(&self) {
        for path in [self.control(), self.0.clone()] {
            _ = std::fs::remove_file(path);
        }
    }
}

pub fn open_sender(pipe: &Path) -> io::Result<tokio::net::unix::pipe::Sender> {
    tokio::net::unix::pipe::OpenOptions::new().open_sender(pipe)
}

/// Opens a file for appending, with access for its owner only. It also creates the folder, which may have been deleted.
pub fn append_privately(path: &Path) -> io::Result<File> {
    let open = || File::options().create(true).append(true).mode(0o600).open(path);
    match open() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), create_privately).and_then(|()| open())
        }
        opened => opened,
    }
}

pub fn create_privately(folder: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}
