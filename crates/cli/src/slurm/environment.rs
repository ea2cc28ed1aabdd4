//! What a batch job takes from its submitter: their variables, and the script, which travels among them.

use std::collections::BTreeMap;
use std::ffi::OsString;

use allot_api::job::{JobFile, SCRIPT_PART};
use allot_executor::{RANK_VARIABLES, agent};
use base64::prelude::{BASE64_STANDARD, Engine};

pub type Variables = BTreeMap<OsString, OsString>;

const PART_BYTES: usize = 90_000;
/// An executor sets these in every job, and Slurm in none. The user's own values get past that under another name.
const MASTER_VARIABLES: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];
const KEPT: &str = "SBATCH_KEPT_";
/// The names, after `SLURM_`, that describe a job or a step. The rest may be the user's own.
const OF_A_JOB: &str = "JOB STEP ARRAY_ NODE NNODES NTASKS NPROCS TASK PROCID LOCALID GTIDS CPUS_ GPUS MEM_PER_ SUBMIT_ \
    RESTART_ CLUSTER_NAME LAUNCH_ DISTRIBUTION OVERCOMMIT EXPORT_ENV OPEN_MODE";

pub fn describes_a_job(name: &str) -> bool {
    let is_among = |rest: &str| OF_A_JOB.split_whitespace().any(|start| rest.starts_with(start));
    name == "SLURMD_NODENAME" || name.strip_prefix("SLURM_").is_some_and(is_among)
}

/// Removes what would make a job that is submitted from a batch job take itself for that one.
pub fn leave_job(variables: &mut BTreeMap<String, String>) {
    let Ok(folder) = std::env::var(agent::SCRATCH) else { return };
    // This is the number that allot gives a script or a task, and the new job must get its own.
    let tasks = variables.get("SLURM_GTIDS").map_or(1, |ranks| ranks.split(',').count());
    let cpus = variables.get("SLURM_CPUS_ON_NODE").and_then(|cpus| cpus.parse::<usize>().ok());
    let threads = cpus.map(|cpus| (cpus / tasks).max(1).to_string());
    variables.retain(|name, value| {
        !describes_a_job(name) && (name != "OMP_NUM_THREADS" || Some(&*value) != threads.as_ref())
    });
    if let Some(path) = variables.get_mut("PATH") {
        *path = path.split(':').filter(|part| !part.starts_with(&folder)).collect::<Vec<_>>().join(":");
    }
}

/// A value of `--export`.
pub struct Export<'a> {
    pub takes_all: bool,
    /// Each is a name, with a value unless it takes the present one.
    pub named: Vec<(&'a str, Option<&'a str>)>,
}

impl Export<'_> {
    pub fn parse(text: Option<&str>) -> Export<'_> {
        let mut export = Export { takes_all: text.is_none(), named: Vec::new() };
        let mut quote = None;
        let is_separator = move |c: char| {
            if "'\"".contains(c) && quote.is_none_or(|open| open == c) {
                quote = quote.xor(Some(c));
            }
            c == ',' && quote.is_none()
        };
        for item in text.unwrap_or_default().split(is_separator).filter(|item| !item.is_empty()) {
            match item.split_once('=') {
                Some((name, value)) => export.named.push((name, Some(value))),
                None if item.eq_ignore_ascii_case("all") => export.takes_all = true,
                None if item.eq_ignore_ascii_case("none") || item.eq_ignore_ascii_case("nil") => {}
                None => export.named.push((item, None)),
            }
        }
        export
    }
}

pub fn without_values(text: &str) -> String {
    let Export { takes_all, named } = Export::parse(Some(text));
    let names: Vec<_> = takes_all.then_some("ALL").into_iter().chain(named.into_iter().map(|(name, _)| name)).collect();
    if names.is_empty() { "NONE".to_owned() } else { names.join(",") }
}

/// Applies `--export` to a job that has its submitter's whole environment.
pub fn export(job: &mut JobFile, text: Option<&str>) {
    let Export { takes_all, named } = Export::parse(text);
    for (name, value) in named {
        if let Some(value) = value.map(str::to_owned).or_else(|| std::env::var(name).ok()) {
            job.env.entry(name.to_owned()).or_insert(value);
        }
    }
    job.inherited_env.take_if(|_| !takes_all);
    // In a job that is no batch job, they are allot's.
    let are_own = std::env::var_os("ALLOT_JOB_ID").is_none() || std::env::var_os(agent::SCRATCH).is_some();
    for variables in job.inherited_env.iter_mut().filter(|_| are_own).chain([&mut job.env]) {
        for name in MASTER_VARIABLES.into_iter().chain(RANK_VARIABLES) {
            if let Some(value) = variables.remove(name) {
                variables.insert(format!("{KEPT}{name}"), value);
            }
        }
    }
}

pub fn add_script(job: &mut JobFile, script: &[u8]) {
    let parts = script.chunks(PART_BYTES).chain([&[][..]]).enumerate();
    job.env.extend(parts.map(|(number, part)| (format!("{SCRIPT_PART}{number}"), BASE64_STANDARD.encode(part))));
}

/// Returns the script that this worker was given. It is empty if the job runs a plain command.
pub fn script() -> Vec<u8> {
    let parts =
        (0..).map_while(|number| std::env::var(format!("{SCRIPT_PART}{number}")).ok().filter(|part| !part.is_empty()));
    parts.flat_map(|part| BASE64_STANDARD.decode(part).unwrap_or_default()).collect()
}

/// Returns this worker's variables as its submitter meant them.
pub fn of_worker() -> Variables {
    let mut variables = Variables::new();
    let mut kept = Variables::new();
    for (name, value) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if let Some(name) = text.strip_prefix(KEPT) {
            kept.insert(name.into(), value);
        } else if text == agent::MORE_VARIABLES {
            let more: BTreeMap<String, String> = serde_json::from_slice(value.as_encoded_bytes()).unwrap_or_default();
            kept.extend(more.into_iter().map(|(name, value)| (name.into(), value.into())));
        } else if !text.starts_with(SCRIPT_PART)
            && !describes_a_job(&text)
            && ![&MASTER_VARIABLES[..], &RANK_VARIABLES, &[agent::ASSIGNMENT, agent::OWN_HOSTS]]
                .concat()
                .contains(&&*text)
        {
            variables.insert(name, value);
        }
    }
    variables.append(&mut kept);
    variables
}
