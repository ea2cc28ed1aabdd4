//! `srun` inside a job: it asks the first agent for room, has each node's agent run its tasks, and gathers their output.

mod plan;
mod streams;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use allot_executor::agent;
use allot_executor::frames::Frame;
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::plan::Plan;
use self::streams::{Input, Sinks};
use super::agent::tasks;
use super::allocation::Allocation;
use super::environment::{self, Variables};
use super::getopt::Parsed;
use super::layout::{Share, StepAnswer};
use super::options::Options;
use super::wire::{Connection, Notice, Request, Scope, Task};
use super::{caller, values};
use crate::output;

const VARIABLES: &str = "SRUN_CPUS_PER_TASK:cpus-per-task SLURM_DISTRIBUTION:distribution SLURM_GPU_BIND:gpu-bind \
    SLURM_KILL_BAD_EXIT:kill-on-bad-exit SLURM_LABELIO:label SLURM_OPEN_MODE:open-mode SLURM_OVERCOMMIT:overcommit \
    SLURM_OVERLAP:overlap SLURM_UNBUFFEREDIO:unbuffered SLURM_WAIT:wait";

/// Returns the step's id and shares, with the connection that holds them.
async fn ask_for_room(job: &Allocation, plan: &Plan, may_wait: bool) -> Result<(u32, Vec<Share>, Connection)> {
    let mut first = job.ask(0, &Request::Step(plan.request.clone())).await.context("the job has ended")?;
    loop {
        match first.read_answer().await.context("the job has ended")? {
            StepAnswer::Granted { step, shares } => return Ok((step, shares, first)),
            StepAnswer::Waiting if may_wait => {
                output::note("this step waits for others to end; --overlap lets it share with them")
            }
            StepAnswer::Waiting => bail!("other steps have the job's CPUs or GPUs; wait for them, or give --overlap"),
            StepAnswer::NeverFits => {
                let (cpus, gpus) = (job.assignment.cpus, job.assignment.gpus);
                bail!(
                    "the step needs more than the job's {cpus} CPUs and {gpus} GPUs on each node; ask for less, or make the job larger"
                )
            }
        }
    }
}

/// Runs one task, and returns once all its output is written. Its exit code is sent as soon as it is known.
async fn run_task(
    job: &Allocation,
    node: usize,
    task: Task,
    input: Input,
    mut sinks: Sinks,
    exits: mpsc::UnboundedSender<u8>,
) -> Result<()> {
    let lost = || format!("node {} was lost", job.nodes[node].name);
    let Connection { mut from, to } = job.ask(node, &Request::Task(task)).await.with_context(lost)?;
    let read = async {
        let mut has_exited = false;
        while let Ok(Some(frame)) = sinks.flushing(from.next()).await? {
            match frame {
                Frame::Stdout(data) => sinks.0[0].write(data)?,
                Frame::Stderr(data) => sinks.0[1].write(data)?,
                Frame::Exit(code) => has_exited = exits.send(code).is_ok(),
                _ => {}
            }
        }
        sinks.finish()?;
        has_exited.then_some(()).with_context(lost)
    };
    tokio::select!(result = read => result, never = input.send(to) => match never {})
}

/// Runs a task that has this process's terminal as a child of this process.
async fn run_here(job: &Allocation, task: Task, own: &Variables) -> Result<ExitCode> {
    let _caught = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let (message, code) = match tokio::process::Command::from(tasks::command(job, &task, own)).status().await {
        Ok(status) => (String::new(), status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8),
        Err(error) => tasks::failure(&task, &error),
    };
    eprint!("{message}");
    Ok(ExitCode::from(code))
}

pub async fn run(job: Allocation, line: Parsed, command: Vec<OsString>) -> Result<ExitCode> {
    let mut options = Options::default();
    options.add_variables(VARIABLES)?;
    options.add(line.options, |_| String::new())?;
    let mut variables: Variables = std::env::vars_os().collect();
    // One that `--jobid` has started beside the script has the worker's raw variables.
    if std::env::var_os(agent::ASSIGNMENT).is_some() {
        variables = environment::of_worker();
        caller::adopt(&job, &mut variables)?;
        job.describe(&mut variables);
    }
    tasks::raise_file_limit();
    let plan = Plan::new(&job, &options, &variables)?;
    let (step, shares, _room) = ask_for_room(&job, &plan, !options.has("immediate")).await?;
    let mut all = plan.tasks(&job, &options, (step, &shares), command, &variables)?;
    if options.has("pty") {
        return run_here(&job, all.swap_remove(0).1, &variables).await;
    }

    let caught = [libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];
    let caught = caught.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
    let mut caught = caught.into_iter().collect::<Result<Vec<_>>>()?;
    let nodes: Vec<usize> = all.iter().map(|(node, _)| *node).collect();
    let inputs = Input::for_tasks(&job, &options, step, &nodes)?;
    let sinks = Sinks::for_tasks(&job, &options, step, &nodes)?;
    let (exits, mut exited) = mpsc::unbounded_channel();
    let tasks = all.into_iter().zip(inputs).zip(sinks).enumerate().map(|(rank, (((node, task), input), sinks))| {
        let (job, exits) = (&job, exits.clone());
        async move {
            let (own, mut code) = mpsc::unbounded_channel();
            let report = async { code.recv().await.map(|code| exits.send((rank, code))) };
            tokio::join!(run_task(job, node, task, input, sinks, own), report).0
        }
    });
    let mut tasks: FuturesUnordered<_> = tasks.collect();

    let kills_on_failure = options.get("kill-on-bad-exit").is_some_and(|value| value != "0");
    let wait = options.count("wait").filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    let mut limit = options
        .parse("time", values::time_limit)?
        .flatten()
        .map(|it| Instant::now() + Duration::from_secs(it.next_multiple_of(60)));
    let mut kill_at = None;
    let mut was_interrupted = false;
    let mut highest = 0;
    let due =
        async |at: Option<Instant>| futures_util::future::OptionFuture::from(at.map(tokio::time::sleep_until)).await;
    loop {
        let signals = futures_util::future::select_all(
            caught.iter_mut().map(|(number, it)| Box::pin(async { it.recv().await.map(|()| *number) })),
        );
        let notice = tokio::select! {
            biased;
            Some((rank, code)) = exited.recv() => {
                highest = highest.max(code);
                kill_at = kill_at.or(wait.map(|wait| Instant::now() + wait));
                if code != 0 {
                    output::note(&format!("error: {}: task {rank}: Exited with exit code {code}", job.nodes[nodes[rank]].name));
                }
                if code == 0 || !kills_on_failure {
                    continue;
                }
                Notice::Terminate(step)
            }
            (Some(number), ..) = signals => match number {
                libc::SIGTERM | libc::SIGHUP => Notice::Terminate(step),
                libc::SIGINT if std::mem::replace(&mut was_interrupted, true) => Notice::Signal(Scope::Step(step), 9),
                _ => Notice::Signal(Scope::Step(step), number as u8),
            },
            Some(()) = due(limit) => {
                limit = None;
                output::note("error: the step has reached its time limit");
                Notice::Terminate(step)
            }
            Some(()) = due(kill_at) => {
                kill_at = None;
                Notice::Signal(Scope::Step(step), 9)
            }
            ended = tasks.next() => match ended.transpose()? {
                Some(()) => continue,
                None => return Ok(ExitCode::from(highest)),
            },
        };
        _ = job.tell(0, notice).await;
    }
}
