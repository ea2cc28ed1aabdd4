//! The commands that make jobs: `sbatch`, `salloc`, `srun` outside a job, and `allot submit` with a batch script.

mod header;
mod request;
mod size;

use std::io::{IsTerminal, Read, stdin};
use std::path::Path;
use std::process::ExitCode;

use allot_api::forecast::DryRun;
use allot_api::job::JobFile;
use allot_api::limits;
use allot_api::query::JobFilter;
use allot_api::status::JobStatus;
use allot_api::value::{OnPreemptName, Words};
use allot_core::job::{OnPreempt, State};
use allot_executor::agent;
use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;

use self::header::Script;
use self::request::Request;
pub use self::request::{dependencies, destination};
use super::allocation::{self, Allocation};
use super::getopt::Parsed;
use super::options::Options;
use super::{caller, environment, hostlist, values};
use crate::client::Client;
use crate::commands::{exec, run};
use crate::{git, output, snapshot};

const SBATCH_VARIABLES: &str = "SBATCH_ACCOUNT:account SBATCH_ARRAY_INX:array SBATCH_CONSTRAINT:constraint \
    SBATCH_CPUS_PER_GPU:cpus-per-gpu SBATCH_DISTRIBUTION:distribution SBATCH_ERROR:error SBATCH_EXCLUSIVE:exclusive \
    SBATCH_EXPORT:export SBATCH_GPUS:gpus SBATCH_GPUS_PER_NODE:gpus-per-node SBATCH_GPUS_PER_TASK:gpus-per-task \
    SBATCH_GRES:gres SBATCH_INPUT:input SBATCH_JOB_NAME:job-name SBATCH_MEM_PER_CPU:mem-per-cpu \
    SBATCH_MEM_PER_GPU:mem-per-gpu SBATCH_MEM_PER_NODE:mem SBATCH_NO_REQUEUE:no-requeue SBATCH_OPEN_MODE:open-mode \
    SBATCH_OUTPUT:output SBATCH_OVERCOMMIT:overcommit SBATCH_PARTITION:partition SBATCH_QOS:qos SBATCH_REQUEUE:requeue \
    SBATCH_RESERVATION:reservation SBATCH_SIGNAL:signal SBATCH_TIMELIMIT:time SBATCH_WAIT:wait";
const SRUN_VARIABLES: &str = "SLURM_ACCOUNT:account SLURM_PARTITION:partition SLURM_QOS:qos SLURM_TIMELIMIT:time";
const SALLOC_VARIABLES: &str = "SALLOC_ACCOUNT:account SALLOC_PARTITION:partition SALLOC_QOS:qos SALLOC_TIMELIMIT:time";

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn read_script(name: &str, source: impl Read) -> Result<Script> {
    let mut saved = Vec::new();
    source
        .take(limits::SCRIPT_BYTES as u64 + 1)
        .read_to_end(&mut saved)
        .with_context(|| format!("{name} cannot be read"))?;
    Script::new(name, &saved)
}

async fn fill(
    client: &Client,
    job: &mut JobFile,
    options: &Options,
    script: Option<&Script>,
    ignores_partition: bool,
) -> Result<()> {
    let notice = Request { client, options, job, ignores_partition, ignored: Vec::new() }.fill().await?;
    environment::add_script(job, script.map_or(&[], |script| &script.text));
    let nodes = job.workers.as_ref().map_or(1, |workers| workers.0);
    let notice = notice.map(|notice| script.map_or(notice.clone(), |script| format!("{}: {notice}", script.name)));
    for remark in notice.into_iter().chain(script.iter().flat_map(|script| script.remarks(nodes))) {
        output::note(&remark);
    }
    Ok(())
}

/// Fills in a job of `allot submit` or `allot run` if its program is a batch script, and otherwise does nothing.
pub async fn fill_from_script(job: &mut JobFile) -> Result<()> {
    let Some(name) = Words::of(&job.command).first().cloned() else { return Ok(()) };
    let path = Path::new(job.workdir.as_deref().unwrap_or_default()).join(&name);
    let mut start = Vec::new();
    let read = |file: std::fs::File| file.take(limits::SCRIPT_BYTES as u64 + 1).read_to_end(&mut start);
    if !path.is_file() || std::fs::File::open(&path).and_then(read).is_err() || start.contains(&0) {
        return Ok(());
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&search_path).any(|folder| folder.join(&name).is_file());
    // A bare name that is not on the PATH would not be found as a program, but `sbatch` accepts it.
    let is_bare_script = start.starts_with(b"#!") && !name.contains('/') && !is_on_path;
    if !is_bare_script && !start.windows(7).any(|bytes| bytes == b"#SBATCH") {
        return Ok(());
    }
    let script = Script::new(&name, &start)?;
    if !is_bare_script && !script.has_options() {
        script.remarks(1).iter().for_each(|remark| output::note(remark));
        return Ok(());
    }
    let options = script.options()?;
    let has_own_output = job.output.is_some();
    fill(&crate::connect::existing_or_new().await?, job, &options, Some(&script), true).await?;
    if let Some(batch) = &mut job.batch {
        batch.default_output = script.has_options() && !has_own_output;
    }
    Ok(())
}

async fn finish(client: &Client, job: &mut JobFile) -> Result<()> {
    job.git = git::state_of(job.workdir.as_ref().or(job.inherited_workdir.as_ref()).map_or("", |folder| folder)).await;
    snapshot::add_to(client, job).await
}

async fn try_only(client: &Client, job: &JobFile) -> Result<ExitCode> {
    let trial: DryRun = client.call(Method::POST, &["jobs", "dry-run"], |request| request.json(job)).await?;
    let start = trial.start.estimated_start.map_or("an unknown time".to_owned(), values::show_moment);
    let nodes = hostlist::compress(&trial.workers.iter().map(|worker| &worker.node).collect::<Vec<_>>());
    let cpus = trial.size.cpus * f64::from(trial.worker_count);
    let partition = trial.queue.as_deref().unwrap_or(super::site::DEFAULT_QUEUE);
    output::note(&format!(
        "Job 0 to start at {start} using {cpus} processors on nodes {nodes} in partition {partition}"
    ));
    Ok(ExitCode::SUCCESS)
}

/// Returns the highest exit code among a job's members, once all have ended.
async fn highest_code(client: &Client, job: JobStatus) -> Result<u8> {
    let mut members = vec![client.wait_for_end(job).await?];
    if members[0].array.is_some() {
        let filter = JobFilter { array: Some(members[0].facts.id.clone()), ..JobFilter::default() };
        members = client.persist(async || client.jobs(&filter, None).await).await?;
    }
    let code = |job: &JobStatus| match job.facts.exit_code {
        _ if job.facts.is(State::Succeeded) => 0,
        Some(code @ 1..=255) if job.facts.is(State::Failed) => code as u8,
        _ => 1,
    };
    Ok(members.iter().map(code).max().unwrap_or(0))
}

/// A script that submits itself at its `--signal` would double at each eviction, since it is requeued too. If this is such
/// a successor, it is made to follow the present job, whose id is returned.
fn take_over(job: &mut JobFile, script: &Script) -> Result<Option<String>> {
    let Some(folder) = allocation::folder().filter(|it| it.join(allocation::EVICTED).exists()) else { return Ok(None) };
    let Some(own) = Allocation::current()? else { return Ok(None) };
    let mut copies = std::fs::read_dir(folder.join(allocation::SCRIPT)).into_iter().flatten().flatten();
    let is_same_script = copies.any(|copy| std::fs::read(copy.path()).is_ok_and(|text| text == script.text));
    // Every wrapped command has one name.
    let is_namesake = job.name.as_ref() == Some(&own.assignment.name) && own.assignment.name != "wrap";
    if !is_same_script && !is_namesake {
        return Ok(None);
    }
    let id = own.id.to_string();
    let others = |ids: &Option<Words>| Words::of(ids).iter().filter(|&other| *other != id).cloned().collect::<Vec<_>>();
    job.after = Words::many(others(&job.after));
    job.after_any = Words::many([others(&job.after_any), vec![id.clone()]].concat());
    Ok(Some(id))
}

pub async fn sbatch(line: Parsed) -> Result<ExitCode> {
    let mut command = line.operands.clone();
    let (script, name) = match (line.get("wrap"), command.first()) {
        (Some(_), Some(_)) => bail!("--wrap takes the place of a script; give one of them"),
        (Some(wrapped), None) => {
            // The text is there to be shown, and to tell which files the job needs.
            command = vec!["wrap".to_owned(), wrapped.to_owned()];
            (Script::new("wrap", format!("#!/bin/sh\nset --\n{wrapped}\n").as_bytes())?, "wrap".to_owned())
        }
        (None, Some(path)) => {
            let file =
                std::fs::File::open(path).with_context(|| format!("{path} cannot be read; name a batch script"))?;
            (read_script(path, file)?, file_name(path).to_owned())
        }
        (None, None) => {
            command = vec!["sbatch".to_owned()];
            (read_script("standard input", stdin())?, "sbatch".to_owned())
        }
    };
    ensure!(script.text.starts_with(b"#!"), "{} does not begin with #!; make its first line #!/bin/bash", script.name);
    let mut options = if line.has("wrap") { Options::default() } else { script.options()? };
    options.add_variables(SBATCH_VARIABLES)?;
    options.add(line.options, |_| String::new())?;

    let client = super::connect_or_start().await?;
    let name = options.text("job-name").or(Some(name));
    let mut job = JobFile { name, command: Some(Words::Many(command)), ..JobFile::default() };
    fill(&client, &mut job, &options, Some(&script), false).await?;
    if options.has("test-only") {
        return try_only(&client, &job).await;
    }
    finish(&client, &mut job).await?;
    let replaced = take_over(&mut job, &script)?;
    let job = client.create_job(&["jobs"], &job).await?;
    if let Some(id) = replaced {
        client.persist(async || client.send(Method::POST, &["jobs", &id, "cancel"], |request| request).await).await?;
        output::note(&format!("job {} takes the place of job {id}, which will not be requeued", job.facts.id));
    }
    if options.has("parsable") {
        output::line(&job.facts.id)?;
    } else if !options.has("quiet") {
        output::line(&format!("Submitted batch job {}", job.facts.id))?;
    }
    Ok(ExitCode::from(if options.has("wait") { highest_code(&client, job).await? } else { 0 }))
}

/// Makes a job that runs a command in its first worker, with this process's streams.
async fn attached(options: &Options, name: &str, command: Vec<String>, pty: bool) -> Result<(Client, JobFile)> {
    let client = super::connect_or_start().await?;
    let is_empty = |file: std::fs::Metadata| std::os::unix::fs::FileTypeExt::is_char_device(&file.file_type());
    let stdin = !pty && (stdin().is_terminal() || !std::fs::metadata("/dev/stdin").map_or(true, is_empty));
    let mut job = JobFile {
        name: options.text("job-name").or(Some(name.to_owned())),
        command: Some(Words::Many(command)),
        // A process in the background would be paused for reading its terminal.
        stdin: stdin && !crate::terminal::is_anothers(),
        pty,
        // Its client has passed on output that a second attempt would repeat.
        on_preempt: Some(OnPreemptName(OnPreempt::End)),
        ..JobFile::default()
    };
    fill(&client, &mut job, options, None, false).await?;
    if let Some(batch) = &mut job.batch {
        (batch.input, batch.output, batch.error, batch.default_output) = (None, None, None, false);
    }
    Ok((client, job))
}

/// Runs `srun` with the same words inside a job of the size that they ask for.
pub async fn srun(line: Parsed, words: &[String]) -> Result<ExitCode> {
    let name = file_name(line.operands.first().context("there is no command to run; give one")?).to_owned();
    let mut options = Options::default();
    options.add_variables(SRUN_VARIABLES)?;
    options.add(line.options, |_| String::new())?;
    let mut command: Vec<_> = ["srun".to_owned()].into_iter().chain(words.iter().cloned()).collect();
    // Others may read the command. The job has the values among its variables.
    let is_export = |word: &str| word.len() > "--ex".len() && "--export".starts_with(word);
    for at in 1..command.len() - line.operands.len() {
        if let Some((option, value)) = command[at].split_once('=').filter(|(option, _)| is_export(option)) {
            command[at] = format!("{option}={}", environment::without_values(value));
        } else if is_export(&command[at - 1]) {
            command[at] = environment::without_values(&command[at]);
        }
    }
    let (client, mut job) = attached(&options, &name, command, options.has("pty")).await?;
    job.batch.get_or_insert_default().is_srun = true;
    if options.has("test-only") {
        return try_only(&client, &job).await;
    }
    finish(&client, &mut job).await?;
    run::submit_and_follow(&client, job, false).await
}

pub async fn salloc(line: Parsed) -> Result<ExitCode> {
    let mut options = Options::default();
    options.add_variables(SALLOC_VARIABLES)?;
    options.add(line.options, |_| String::new())?;
    let (name, command) = match line.operands.first() {
        _ if options.has("no-shell") => ("no-shell", ["sleep", "2147483647"].map(str::to_owned).into()),
        Some(_) => ("interactive", line.operands.clone()),
        None => {
            ("interactive", ["/bin/sh", "-c", r#"[ -x "$SHELL" ] && exec "$SHELL"; exec sh"#].map(str::to_owned).into())
        }
    };
    let pty = stdin().is_terminal() && std::io::stdout().is_terminal() && !crate::terminal::is_anothers();
    let (client, mut job) = attached(&options, name, command, pty).await?;
    finish(&client, &mut job).await?;
    if !options.has("no-shell") {
        return run::submit_and_follow(&client, job, false).await;
    }
    let job = client.create_job(&["jobs"], &JobFile { pty: false, stdin: false, ..job }).await?;
    let job = exec::await_start(&client, &job.facts.id).await?;
    if job.facts.has_ended() {
        return Ok(ExitCode::from(run::conclude(&job)));
    }
    output::note(&format!("Granted job allocation {}", job.facts.id));
    Ok(ExitCode::SUCCESS)
}

/// Runs `srun` with the same words inside a job that runs already.
pub async fn srun_in(id: &str, words: &[String], pty: bool) -> Result<ExitCode> {
    let client = super::connect_or_start().await?;
    let job = exec::await_start(&client, id).await?;
    ensure!(job.batch.is_some(), "job {id} was not made by sbatch, srun or salloc; use `allot exec {id}`");
    let name = caller::send(&client, &job.facts.id).await?;
    let command = agent::command(&["join", &name, "--"]).into_iter().chain(words.iter().cloned()).collect();
    exec::converse(&client, &job.facts.id, None, command, pty).await
}
