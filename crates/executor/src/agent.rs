//! How an executor runs allot's own binary as the command of a batch job's workers.
//!
//! An image may have any C library or none, so the binary brings its own, with the loader.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use allot_api::job::Batch;
use serde::{Deserialize, Serialize};

use crate::Signalling;

/// Where a container has the [`files`]. The binary looks for its libraries there first.
pub const FOLDER: &str = "/allot/lib";
/// The words that run the binary in a container. An executor that runs a plain process puts its own path in their place.
pub const PROGRAM: [&str; 2] = ["/allot/lib/ld.so", "/allot/lib/allot"];
/// The name that the agent gives its process, by which a pod's stop hook finds it.
pub const PROCESS_NAME: &std::ffi::CStr = c"allot-agent";
/// The variable that has the [`Assignment`], as JSON.
pub const ASSIGNMENT: &str = "ALLOT_AGENT";
/// The variable that names a folder for the agent, which only the job's account may enter, and which goes with the worker.
pub const SCRATCH: &str = "ALLOT_AGENT_FOLDER";
/// The variable that has those of the job's variables whose names the executor cannot pass on, as JSON.
pub const MORE_VARIABLES: &str = "ALLOT_AGENT_VARIABLES";
/// The variable that is set if `/etc/hosts` is the worker's own to write.
pub const OWN_HOSTS: &str = "ALLOT_AGENT_HOSTS";
/// The variable that is set if the executor runs the verb `relay` beside the agent.
pub const MAY_TUNNEL: &str = "ALLOT_AGENT_TUNNEL";

const LIBRARIES: [&str; 7] =
    ["libc.so.6", "libm.so.6", "libgcc_s.so.1", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1"];

/// What the agents of one attempt are told.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Assignment {
    pub options: Batch,
    /// How the job reaches the server. The token lasts as long as the attempt.
    pub url: String,
    pub token: String,
    pub fingerprint: Option<String>,
    pub number: u64,
    pub name: String,
    pub account: String,
    pub partition: String,
    /// The lowest index of its array, the highest, the step between them, and how many there are.
    pub array: Option<[u32; 4]>,
    /// The size of each worker, in whole CPUs and GPUs, and MiB.
    pub cpus: u32,
    pub gpus: u32,
    pub memory: u64,
    pub signalling: Signalling,
    pub grace: f64,
    /// The node of each worker.
    pub nodes: Vec<String>,
    pub has_terminal: bool,
    /// Whether the job has `warn_before`.
    pub has_warning: bool,
    pub has_snapshot: bool,
    /// How many seconds the attempt may run, as of its start.
    pub time_limit: Option<f64>,
}

/// Returns the command that runs one of the `allot slurm` verbs in a worker.
pub fn command(arguments: &[&str]) -> Vec<String> {
    PROGRAM.iter().chain(&["slurm"]).chain(arguments).map(|&word| word.to_owned()).collect()
}

/// A file that the running binary is made of.
pub struct File {
    pub path: PathBuf,
    /// The end of the last part that is loaded. Symbols for a debugger come after it.
    pub loaded_bytes: u64,
}

/// Returns the files that [`FOLDER`] must have, by their names there.
pub fn files() -> io::Result<BTreeMap<String, File>> {
    let own = std::fs::read_link("/proc/self/exe")?;
    let mut files = BTreeMap::new();
    for line in std::fs::read_to_string("/proc/self/maps")?.lines() {
        let Some(path) = line.find('/').map(|at| &line[at..]) else { continue };
        let name = path.trim_end_matches(" (deleted)").rsplit('/').next().unwrap_or_default();
        // A library's file may have a longer name than the one that it is asked for by.
        let stem = name.split(['-', '.']).next();
        let name = match name {
            _ if own.as_os_str() == path => "allot",
            _ if name.starts_with("ld-") => "ld.so",
            _ if let Some(soname) = LIBRARIES.into_iter().find(|soname| soname.split('.').next() == stem) => soname,
            _ => continue,
        };
        let numbers: Vec<u64> =
            line.split([' ', '-']).filter_map(|word| u64::from_str_radix(word, 16).ok()).take(3).collect();
        let [start, end, offset] = numbers[..] else { continue };
        let path = PathBuf::from(path.trim_end_matches(" (deleted)"));
        let file = files.entry(name.to_owned()).or_insert(File { path, loaded_bytes: 0 });
        file.loaded_bytes = file.loaded_bytes.max(offset + end - start);
    }
    Ok(files)
}
