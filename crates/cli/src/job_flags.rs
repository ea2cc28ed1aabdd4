//! The flags that describe a job. Each is a job file's key with dashes, and overrides it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use allot_api::job::{Input, JobFile, Ulimits, sweep};
use allot_api::parse;
use allot_api::value::*;
use allot_core::refusal::quoted;
use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};

use crate::output;

#[derive(clap::Args)]
pub struct JobFlags {
    /// A job file, or - for standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// [default: that of its script or its program]
    #[arg(long)]
    name: Option<String>,
    /// A note for people
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Needed when there are several [default: $ALLOT_WORKSPACE]
    #[arg(short, long)]
    workspace: Option<String>,
    /// The allocation that its queue is in [default: the workspace's]
    #[arg(long)]
    allocation: Option<String>,
    /// `shared` runs on what the others leave idle [default: the workspace's, or `default`]
    #[arg(short, long)]
    queue: Option<String>,
    /// high, medium or low; in `shared`, shared-medium or shared-low
    #[arg(short, long)]
    priority: Option<PriorityName>,
    /// If it cannot start in its queue, run on others' idle capacity until they want it back [default: the queue's]
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    borrow: Option<bool>,
    /// Leave its placement to this outside scheduler
    #[arg(long, value_name = "NAME")]
    scheduler: Option<String>,
    /// Give it a token with which to start, watch and cancel children
    #[arg(long)]
    master: bool,

    /// Workers that start, stop and retry together [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = SIZE)]
    workers: Option<Workers>,
    /// For each worker: whole GPUs, or a fraction such as 0.25 [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = SIZE)]
    gpus: Option<Gpus>,
    /// Acceptable models, such as a100,h100
    #[arg(long, value_name = "MODELS", value_delimiter = ',', help_heading = SIZE)]
    gpu_model: Vec<String>,
    /// For each worker, such as 4, 0.5 or 500m [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = SIZE)]
    cpus: Option<Cpus>,
    /// For each worker, such as 64Gi [default: none reserved]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = SIZE)]
    memory: Option<Memory>,
    /// For each worker, amounts of resources that nodes declare
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = pair::<Amount>, help_heading = SIZE)]
    resources: Vec<(String, Amount)>,
    /// A worker size named in the cluster file
    #[arg(long, value_name = "NAME", help_heading = SIZE)]
    instance_type: Option<String>,
    /// Only nodes with these labels
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair::<String>, help_heading = SIZE)]
    node_selector: Vec<(String, String)>,
    /// Only these nodes, by name
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = SIZE)]
    nodes: Vec<String>,
    /// Not these nodes
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = SIZE)]
    exclude_nodes: Vec<String>,
    /// Give each worker a node of its own, if the queue has enough
    #[arg(long, help_heading = SIZE)]
    spread: bool,
    /// Keep all workers in one node, rack, switch or zone
    #[arg(long, value_name = "LEVEL", help_heading = SIZE)]
    within: Option<Within>,

    /// How long it computes at speed 1 [default: its time limit, or 10m]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = DELAY)]
    expected_duration: Option<Duration>,
    /// Where its data lies, such as n1=10Gi or zone=a=1Ti
    #[arg(long, value_name = "SITE=SIZE", value_delimiter = ',', help_heading = DELAY)]
    inputs: Vec<Input>,
    /// What a node that has not run its image must pull
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = DELAY)]
    image_size: Option<Bytes>,
    /// What its workers combine at each step; 0 if they never talk [default: 100MB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = DELAY)]
    sync_size: Option<Bytes>,
    /// The work in each step [default: 1s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = DELAY)]
    sync_every: Option<Duration>,
    /// How long it may wait for a better place [default: the queue's]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = DELAY)]
    patience: Option<Duration>,

    /// For each attempt, such as 2h. It lets a job backfill
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    time_limit: Option<Duration>,
    /// Also send the stop signal this long before the time limit, without stopping it
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    warn_before: Option<Duration>,
    /// requeue, which spends no retry, or end [default: end]
    #[arg(long, value_name = "WHAT", help_heading = LIFE)]
    on_time_limit: Option<OnPreemptName>,
    /// How many times it may be requeued at its time limit [default: 20]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = LIFE)]
    max_requeues: Option<Requeues>,
    /// Give up if it has not started by then; 0s means now or never
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    max_wait: Option<Duration>,
    /// Stop it once all its workers have printed nothing for so long
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    max_silence: Option<Duration>,
    /// What follows that: requeue or end [default: end]
    #[arg(long, value_name = "WHAT", help_heading = LIFE)]
    on_silence: Option<OnPreemptName>,
    /// Warn it, and then stop it, once all its GPUs have done nothing for so long
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    max_idle: Option<Duration>,
    /// The signal that asks it to stop, such as INT or USR1 [default: TERM]
    #[arg(long, value_name = "SIGNAL", help_heading = LIFE)]
    stop_signal: Option<SignalName>,
    /// Who gets that: auto, which is the program below any shells and launchers, main or all [default: auto]
    #[arg(long, value_name = "WHO", help_heading = LIFE)]
    signal_to: Option<SignalToName>,
    /// Between the stop signal and SIGKILL [default: 30s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = LIFE)]
    grace: Option<Duration>,
    /// requeue or end [default: end for shared-low, else requeue]
    #[arg(long, value_name = "WHAT", help_heading = LIFE)]
    on_preempt: Option<OnPreemptName>,
    /// Further attempts after a failure [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = LIFE)]
    retries: Option<Retries>,
    /// `always` keeps a service running
    #[arg(long, value_name = "WHEN", help_heading = LIFE)]
    restart: Option<Restart>,
    /// Wait for these jobs to succeed
    #[arg(long, value_name = "IDS", value_delimiter = ',', help_heading = LIFE)]
    after: Vec<String>,
    /// Wait for these jobs to end in any way
    #[arg(long, value_name = "IDS", value_delimiter = ',', help_heading = LIFE)]
    after_any: Vec<String>,
    /// Wait for these jobs to end without succeeding
    #[arg(long, value_name = "IDS", value_delimiter = ',', help_heading = LIFE)]
    after_failure: Vec<String>,
    /// Have each member wait for the same member of these arrays to succeed
    #[arg(long, value_name = "IDS", value_delimiter = ',', help_heading = LIFE)]
    after_each: Vec<String>,
    /// Wait for your earlier jobs of the same name to end
    #[arg(long, help_heading = LIFE)]
    singleton: bool,
    /// Do not start before then, such as 2027-03-01T09:00:00+01:00
    #[arg(long, value_name = "MOMENT", help_heading = LIFE)]
    begin: Option<Moment>,
    /// One job for each index, such as 0-99; 0-99%8 runs 8 at a time
    #[arg(long, value_name = "INDICES", allow_hyphen_values = true, help_heading = LIFE)]
    array: Option<Array>,
    /// Keep it out of line until it is released
    #[arg(long, help_heading = LIFE)]
    hold: bool,
    /// Tell a webhook's URL or a mail address of its end; or give `start`, `evict`, `fail` or `end` to say when
    #[arg(long, value_name = "WHERE|WHEN", help_heading = LIFE)]
    notify: Vec<String>,

    /// One job for each line of a CSV file, whose first line names the parameters. Write {NAME} in the command
    #[arg(long, value_name = "FILE", help_heading = SWEEP)]
    params: Option<PathBuf>,
    /// One job for each combination, as in --grid lr=0.1,0.01 --grid seed=1,2,3
    #[arg(long, value_name = "NAME=VALUES", value_parser = pair::<String>, help_heading = SWEEP)]
    grid: Vec<(String, String)>,

    /// Set a variable; NAME alone takes its present value
    #[arg(short, long, value_name = "NAME=VALUE", help_heading = PROCESS)]
    env: Vec<String>,
    /// [default: the present folder]
    #[arg(long, value_name = "FOLDER", help_heading = PROCESS)]
    workdir: Option<String>,
    /// Run a copy of the folder as it is now, less what .gitignore and .allotignore name
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, help_heading = PROCESS)]
    snapshot: Option<bool>,
    /// Also append its log to this file, in which %j is its id
    #[arg(short, long, value_name = "FILE", help_heading = PROCESS)]
    output: Option<String>,
    /// Run in this container image
    #[arg(long, help_heading = PROCESS)]
    image: Option<String>,
}

#[derive(clap::Args)]
pub struct NewJobFlags {
    #[command(flatten)]
    flags: JobFlags,
    /// The program and its arguments. A script's #SBATCH lines are read unless it follows `--`; flags override them
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<String>,
}

const SIZE: &str = "Size and place";
const DELAY: &str = "Placement by delay";
const LIFE: &str = "Starting and ending";
const SWEEP: &str = "Sweeps";
const PROCESS: &str = "Process";

pub fn pair<T: FromStr<Err: ToString>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("write a name and a value with `=` between them")?;
    Ok((name.to_owned(), value.parse().map_err(|error: T::Err| error.to_string())?))
}

/// Returns this process's environment without the `ALLOT_` variables.
pub fn inherited_environment() -> BTreeMap<String, String> {
    let variables = std::env::vars_os().filter_map(|(name, value)| match (name.to_str(), value.into_string()) {
        (Some(name), Ok(value)) => Some((name.to_owned(), value)),
        _ => {
            output::note(&format!(
                "variable {} is not UTF-8, so the job will not have it",
                quoted(&name.to_string_lossy())
            ));
            None
        }
    });
    let mut variables = variables.filter(|(name, _)| !name.starts_with("ALLOT_") && !name.contains('=')).collect();
    crate::slurm::leave_job(&mut variables);
    variables
}

pub fn umask() -> u16 {
    // The mask can be read only by setting it.
    let mask = rustix::process::umask(rustix::fs::Mode::RWXO);
    rustix::process::umask(mask);
    mask.as_raw_mode() as u16
}

fn ulimits() -> Ulimits {
    let soft = |resource| Some(getrlimit(resource).current.and_then(|limit| limit.try_into().ok()).unwrap_or(-1));
    Ulimits { nofile: soft(Resource::Nofile), stack: soft(Resource::Stack), memlock: soft(Resource::Memlock) }
}

/// Warns of an allot flag that follows the program. Without `--`, it was probably meant for allot.
fn warn_of_late_flags(command: &[String]) {
    let ours = ["--gpus", "--cpus", "--memory", "--workers", "--queue", "--priority", "--time-limit"];
    let late = command.iter().filter_map(|word| word.split('=').next()).find(|flag| ours.contains(flag));
    if let Some(flag) = late.filter(|_| std::env::args_os().all(|argument| argument != "--")) {
        output::note(&format!(
            "{flag} comes after the program, so the program gets it; put allot's flags first, then `--`"
        ));
    }
}

pub fn add_inherited_settings(job: &mut JobFile) -> Result<()> {
    let workdir = std::path::absolute(job.workdir.as_deref().unwrap_or("."));
    let workdir = workdir.context("the job's folder cannot be found; name one with --workdir")?;
    let workdir = workdir.to_str().context("the folder's name is not UTF-8; name another with --workdir")?.to_owned();
    if job.workdir.is_some() {
        job.workdir = Some(workdir);
        job.inherited_workdir = None;
    } else {
        job.inherited_workdir = Some(workdir);
    }
    job.workspace = job.workspace.take().or_else(|| crate::connect::variable("ALLOT_WORKSPACE"));
    job.inherited_env = Some(inherited_environment());
    job.inherited_umask = Some(umask());
    job.inherited_ulimits = Some(ulimits());
    Ok(())
}

impl JobFlags {
    /// Returns the keys that the file and the flags set, and no others.
    pub fn into_keys(self) -> Result<JobFile> {
        let file: JobFile = self.file.as_deref().map(parse::yaml_file).transpose()?.unwrap_or_default();
        let mut env = BTreeMap::new();
        for setting in self.env {
            let (name, value) = match setting.split_once('=') {
                Some((name, value)) => (name.to_owned(), value.to_owned()),
                None => {
                    let unset = || format!("--env {} is not set here; write NAME=VALUE", quoted(&setting));
                    (setting.clone(), std::env::var(&setting).ok().with_context(unset)?)
                }
            };
            env.insert(name, value);
        }
        let mut grid = BTreeMap::new();
        for (name, values) in self.grid {
            let values =
                values.split(',').map(str::trim).filter(|value| !value.is_empty()).map(str::to_owned).collect();
            anyhow::ensure!(
                grid.insert(name.clone(), values).is_none(),
                "--grid names `{name}` twice; give all its values at once"
            );
        }
        let params = match &self.params {
            Some(path) => sweep::read_params(&parse::read_text(path)?, &path.display().to_string())?,
            None => Vec::new(),
        };
        Ok(file.overlaid(JobFile {
            name: self.name,
            workspace: self.workspace,
            allocation: self.allocation,
            queue: self.queue,
            priority: self.priority,
            borrow: self.borrow,
            scheduler: self.scheduler,
            workers: self.workers,
            gpus: self.gpus,
            cpus: self.cpus,
            memory: self.memory,
            instance_type: self.instance_type,
            time_limit: self.time_limit,
            warn_before: self.warn_before,
            on_time_limit: self.on_time_limit,
            max_requeues: self.max_requeues,
            stop_signal: self.stop_signal,
            signal_to: self.signal_to,
            max_wait: self.max_wait,
            within: self.within,
            expected_duration: self.expected_duration,
            image_size: self.image_size,
            sync_size: self.sync_size,
            sync_every: self.sync_every,
            patience: self.patience,
            description: self.description,
            max_silence: self.max_silence,
            max_idle: self.max_idle,
            on_silence: self.on_silence,
            grace: self.grace,
            on_preempt: self.on_preempt,
            retries: self.retries,
            restart: self.restart,
            array: self.array,
            workdir: self.workdir,
            image: self.image,
            master: self.master,
            hold: self.hold,
            inputs: self.inputs,
            nodes: Words::many(self.nodes),
            gpu_model: Words::many(self.gpu_model),
            after: Words::many(self.after),
            after_any: Words::many(self.after_any),
            after_failure: Words::many(self.after_failure),
            after_each: Words::many(self.after_each),
            singleton: self.singleton,
            begin: self.begin,
            exclude_nodes: Words::many(self.exclude_nodes),
            spread: self.spread,
            notify: Words::many(self.notify),
            resources: self.resources.into_iter().collect(),
            node_selector: self.node_selector.into_iter().collect(),
            env,
            params,
            grid,
            snapshot: self.snapshot,
            output: self.output,
            // These have no flag here.
            snapshot_id: None,
            batch: None,
            git: None,
            separate_stderr: false,
            stdin: false,
            detach_timeout: None,
            command: None,
            pty: false,
            terminal_size: None,
            inherited_env: None,
            inherited_umask: None,
            inherited_ulimits: None,
            inherited_workdir: None,
        }))
    }
}

impl NewJobFlags {
    pub async fn into_job(self) -> Result<JobFile> {
        warn_of_late_flags(&self.command);
        let before_command = std::env::args_os().rev().nth(self.command.len());
        let may_be_script = !self.command.is_empty() && before_command.is_some_and(|word| word != "--");
        let mut job =
            self.flags.into_keys()?.overlaid(JobFile { command: Words::many(self.command), ..JobFile::default() });
        if may_be_script {
            crate::slurm::fill_from_script(&mut job).await?;
        }
        if job.batch.is_none() {
            add_inherited_settings(&mut job)?;
        }
        job.git =
            crate::git::state_of(job.workdir.as_ref().or(job.inherited_workdir.as_ref()).map_or("", |folder| folder))
                .await;
        // Validate the job here, so that an invalid one does not cause a server to be started.
        job.clone().take_environment()?;
        Ok(job)
    }
}
