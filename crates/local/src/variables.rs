//! A worker's environment.

use std::collections::BTreeMap;

use allot_core::executor::{Environment, Launch, LaunchWorker, Program};

use crate::protocol::{Header, TAG_VARIABLE};

pub type Variables = BTreeMap<String, String>;

/// What a job that brought no environment gets of the server's.
const BASICS: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ"];

fn inherited(program: &Program, environment: &Environment) -> Variables {
    let basics = || BASICS.iter().filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?))).collect();
    if program.image.is_some() { Variables::new() } else { environment.inherited.clone().unwrap_or_else(basics) }
}

pub fn search_path(program: &Program, environment: &Environment) -> Option<String> {
    environment.stated.get("PATH").cloned().or_else(|| inherited(program, environment).remove("PATH"))
}

/// Where a job with no `workdir` runs.
pub fn usual_folder() -> String {
    std::env::var("HOME").ok().filter(|home| std::path::Path::new(home).is_dir()).unwrap_or_else(|| "/".to_owned())
}

pub fn for_worker(launch: &Launch, worker: &LaunchWorker, header: &Header, devices: &[u16]) -> Variables {
    let (rank, size, port) = (worker.number.to_string(), launch.gang_size.to_string(), header.master_port.to_string());
    let for_torch = [
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", &port),
        ("RANK", &rank),
        ("WORLD_SIZE", &size),
        ("PET_MASTER_ADDR", "127.0.0.1"),
        ("PET_MASTER_PORT", &port),
        ("PET_NODE_RANK", &rank),
        ("PET_NNODES", &size),
        ("PET_NPROC_PER_NODE", &worker.gpus.len().max(1).to_string()),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", &launch.grace.0.div_ceil(1000).to_string()),
    ];
    let devices = devices.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    let ours = [
        ("ALLOT_JOB_ID", &*launch.job.to_string()),
        ("ALLOT_ATTEMPT", &launch.attempt.to_string()),
        ("ALLOT_WORKER", &rank),
        ("ALLOT_WORKERS", &size),
        (TAG_VARIABLE, &header.tag),
        ("CUDA_VISIBLE_DEVICES", &devices),
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
    ];
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());

    // Later ones win: a job's own `env` may override what we set for torch, and what it merely inherited may not.
    let mut variables = inherited(launch.program, launch.environment);
    variables.extend(launch.program.workdir.clone().map(|folder| ("PWD".to_owned(), folder)));
    variables.extend(for_torch.map(owned));
    variables.extend(launch.environment.stated.clone());
    variables.extend(ours.map(owned));
    variables.extend(launch.job.array_index().map(|index| ("ALLOT_ARRAY_INDEX".to_owned(), index.to_string())));
    variables
}
