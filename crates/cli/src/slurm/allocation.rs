//! The running job as its agents and its commands know it, and the variables that describe it.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use allot_core::JobId;
use allot_executor::agent::{self, Assignment};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::environment::Variables;
use super::hostlist;
use super::pattern::Names;
use crate::client::Client;
use crate::connect::Source;
use crate::login::Login;

pub const FILE: &str = "job.json";
/// This file is made in the job's folder when the job is asked to save and leave.
pub const EVICTED: &str = "evicted";
/// The folder, in the job's, that has the copy of its script.
pub const SCRIPT: &str = "script";

/// One worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    /// Its name in the node list, which resolves.
    pub name: String,
    pub hostname: String,
    /// Where its agent listens.
    pub address: SocketAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Allocation {
    pub assignment: Assignment,
    pub id: JobId,
    pub attempt: u32,
    pub user: String,
    pub nodes: Vec<Node>,
    /// Which of the nodes this is.
    pub index: usize,
    /// This worker's `CUDA_VISIBLE_DEVICES`, which a script may have changed in its own environment.
    pub devices: Option<String>,
}

pub fn folder() -> Option<PathBuf> {
    std::env::var_os(agent::SCRATCH).map(PathBuf::from)
}

/// Returns the nodes' own names for names that the present job may know them by.
pub fn real_names(names: Vec<String>) -> Vec<String> {
    let Ok(Some(job)) = Allocation::current() else { return names };
    let real = |name: String| job.node_named(&name).map_or(name, |index| job.assignment.nodes[index].clone());
    names.into_iter().map(real).collect()
}

/// Deals a number out as evenly as it goes, with the larger parts first.
pub fn evenly(total: u32, parts: usize) -> Vec<u32> {
    let parts = parts as u32;
    (0..parts).map(|part| total / parts + u32::from(part < total % parts)).collect()
}

/// Sets the `SLURM_` variables that have a value.
pub fn set<const N: usize>(variables: &mut Variables, entries: [(&str, Option<String>); N]) {
    for (names, value) in entries {
        for name in names.split(' ').map(|name| format!("SLURM_{name}").into()) {
            match &value {
                Some(value) => variables.insert(name, value.into()),
                None => variables.remove::<std::ffi::OsString>(&name),
            };
        }
    }
}

pub fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

/// Opens a file of output. Several writers may share it, so each write goes to its end.
pub fn open_output(path: &str, appends: bool) -> Result<File> {
    let open = || {
        // submitit makes the folder only once it knows the job's id, by when the job may run.
        Path::new(path).parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let file = File::options().append(true).create(true).open(path)?;
        if !appends && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        std::io::Result::Ok(file)
    };
    open().with_context(|| format!("{path} cannot be written; name a file in a folder of yours"))
}

impl Allocation {
    /// Returns the batch job that this process runs in, if it does.
    pub fn current() -> Result<Option<Allocation>> {
        let Some(folder) = folder() else { return Ok(None) };
        let text = std::fs::read(folder.join(FILE));
        let ended = || format!("the batch job of this shell is starting, or has ended; unset {}", agent::SCRATCH);
        Ok(Some(serde_json::from_slice(&text.with_context(ended)?)?))
    }

    pub fn client(&self) -> Result<Client> {
        let Assignment { url, token, fingerprint, .. } = self.assignment.clone();
        if let Some(socket) = folder().map(|folder| folder.join(super::tunnel::FOR_COMMANDS)).filter(|it| it.exists()) {
            return Client::new(Source::Socket(socket, Some(token)));
        }
        let ca_file = crate::connect::variable("ALLOT_CA_FILE");
        Client::new(Source::at(&Login { url, token, ca_file, fingerprint })?)
    }

    /// Finds a worker by any of its names.
    pub fn node_named(&self, name: &str) -> Option<usize> {
        let by_other_name = |(node, real): (&Node, &String)| real == name || node.hostname == name;
        let listed = self.nodes.iter().position(|node| node.name == name);
        listed.or_else(|| self.nodes.iter().zip(&self.assignment.nodes).position(by_other_name))
    }

    pub fn names(&self) -> Names<'_> {
        Names {
            job: self.assignment.number,
            member: self.id.array_index().map(|index| (self.id.serial(), index)),
            name: &self.assignment.name,
            user: &self.user,
            restarts: self.attempt - 1,
            node: &self.nodes[0].name,
            ..Names::default()
        }
    }

    /// Whether a file of output keeps what it has. By default, a requeue loses nothing of the earlier attempts.
    pub fn appends(&self) -> bool {
        self.assignment.options.append.unwrap_or(self.attempt > 1)
    }

    /// Adds the variables that a batch script gets.
    pub fn describe(&self, variables: &mut Variables) {
        let job = &self.assignment;
        let options = &job.options;
        let count = self.nodes.len();
        let tasks = match options.tasks {
            Some(tasks) => evenly(tasks, count),
            None => vec![(job.cpus / options.cpus_per_task.unwrap_or(1)).max(1); count],
        };
        let number = |value: Option<u32>| value.and_then(text);
        let array = |at: usize| number(job.array.map(|array| array[at]));
        let is_per_node = options.mem_per_cpu.or(options.mem_per_gpu).is_none();
        // Scripts change to this folder, and must stay in their snapshot.
        let is_here = !job.has_snapshot && Path::new(&options.submit_dir).is_dir();
        let here = std::env::current_dir().ok().map(|folder| folder.to_string_lossy().into_owned());
        let gpus = ["ALLOT_GPUS", "CUDA_VISIBLE_DEVICES"]
            .into_iter()
            .find_map(|name| variables.get(std::ffi::OsStr::new(name)))
            .map(|it| it.to_string_lossy().into_owned());
        let numbered = || (0..job.gpus).map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(",");
        let entries = [
            ("JOB_ID JOBID", text(job.number)),
            ("JOB_NAME", text(&job.name)),
            (
                "JOB_NODELIST NODELIST",
                text(hostlist::compress(&self.nodes.iter().map(|it| &it.name).collect::<Vec<_>>())),
            ),
            ("JOB_NUM_NODES NNODES", text(count)),
            ("JOB_PARTITION", text(&job.partition)),
            ("JOB_ACCOUNT", text(&job.account)),
            ("JOB_QOS", text("normal")),
            ("JOB_USER", text(&self.user)),
            ("JOB_UID", text(rustix::process::getuid().as_raw())),
            ("JOB_GID", text(rustix::process::getgid().as_raw())),
            ("JOB_DEPENDENCY", options.dependency.clone()),
            ("CLUSTER_NAME", text(super::site::CLUSTER)),
            ("SUBMIT_DIR", if is_here { text(&options.submit_dir) } else { here }),
            ("SUBMIT_HOST", text(&options.submit_host)),
            ("PROCID LOCALID NODEID GTIDS", text(0)),
            ("CPUS_ON_NODE", text(job.cpus)),
            ("JOB_CPUS_PER_NODE", text(hostlist::counts(&vec![job.cpus; count]))),
            ("TASKS_PER_NODE", text(hostlist::counts(&tasks))),
            ("NTASKS NPROCS", number(options.tasks)),
            ("NTASKS_PER_NODE", number(options.tasks_per_node)),
            ("NTASKS_PER_GPU", number(options.tasks_per_gpu)),
            ("CPUS_PER_TASK", number(options.cpus_per_task)),
            ("CPUS_PER_GPU", number(options.cpus_per_gpu)),
            ("GPUS", options.gpus.clone()),
            ("GPUS_PER_NODE", options.gpus_per_node.clone()),
            ("GPUS_PER_TASK", options.gpus_per_task.clone()),
            ("GPU_BIND", options.gpu_bind.clone()),
            ("GPUS_ON_NODE", text(job.gpus).filter(|_| job.gpus > 0)),
            ("JOB_GPUS", Some(gpus.unwrap_or_else(numbered)).filter(|_| job.gpus > 0)),
            ("MEM_PER_NODE", text(job.memory).filter(|_| job.memory > 0 && is_per_node)),
            ("MEM_PER_CPU", options.mem_per_cpu.and_then(text)),
            ("MEM_PER_GPU", options.mem_per_gpu.and_then(text)),
            ("DISTRIBUTION", options.distribution.clone()),
            ("OVERCOMMIT", text(1).filter(|_| options.overcommit)),
            ("EXPORT_ENV", options.export.clone().filter(|export| export != "ALL")),
            ("OPEN_MODE", options.append.and_then(|appends| text(if appends { "a" } else { "t" }))),
            ("RESTART_COUNT", text(self.attempt - 1).filter(|_| self.attempt > 1)),
            ("ARRAY_JOB_ID", job.array.and(text(self.id.serial()))),
            ("ARRAY_TASK_ID", number(self.id.array_index())),
            ("ARRAY_TASK_MIN", array(0)),
            ("ARRAY_TASK_MAX", array(1)),
            ("ARRAY_TASK_STEP", array(2)),
            ("ARRAY_TASK_COUNT", array(3)),
        ];
        set(variables, entries);
        variables.insert("SLURMD_NODENAME".into(), self.nodes[0].name.clone().into());
        // A bare torchrun in the script has this node alone.
        variables.insert("PET_NNODES".into(), "1".into());
    }
}
