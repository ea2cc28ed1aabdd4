//! Commands that show jobs.

use allot_api::query::JobFilter;
use allot_api::status::{AttemptFacts, AttemptStatus, JobFacts, JobStatus, WorkerStatus};
use allot_core::job::State;
use allot_core::units::count;
use anyhow::{Result, bail};
use jiff::Timestamp;

use super::estimates;
use crate::connect;
use crate::follow::Follower;
use crate::output::{self, text};

const BLOCKERS_SHOWN: usize = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterFlags {
    /// Only jobs in these states; `held` is a pending job that is on hold
    #[arg(long, value_name = "STATES")]
    state: Option<String>,
    /// Only jobs with this name, in which * stands for any text
    #[arg(long)]
    name: Option<String>,
    /// Only this user's jobs
    #[arg(long)]
    user: Option<String>,
    /// Only this workspace's jobs
    #[arg(short, long)]
    workspace: Option<String>,
    /// Only jobs in this allocation
    #[arg(long)]
    allocation: Option<String>,
    /// Only jobs in this queue
    #[arg(short, long)]
    queue: Option<String>,
    /// Only the members of this array
    #[arg(long, value_name = "ID")]
    array: Option<String>,
    /// Only the children of this application master
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// Only jobs whose name, user or command has this text, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only jobs that hold room on this node
    #[arg(long)]
    node: Option<String>,
}

impl From<FilterFlags> for JobFilter {
    fn from(flags: FilterFlags) -> JobFilter {
        let FilterFlags { state, name, user, workspace, allocation, queue, array, parent, search, node } = flags;
        JobFilter {
            since: None,
            live: None,
            state,
            name,
            user,
            workspace,
            allocation,
            queue,
            array,
            parent,
            search,
            node,
        }
    }
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    filter: FilterFlags,
}

#[derive(clap::Args)]
pub struct LogArgs {
    id: String,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each worker, from the latest attempt
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Start each line with the time at which it was written
    #[arg(short, long)]
    timestamps: bool,
    /// Only this attempt, from 1
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Only this worker, from 0
    #[arg(long, value_name = "N")]
    worker: Option<u32>,
}

/// Formats the workers' nodes and devices, as `n1:0,1 n2:0,1`.
pub fn places(workers: &[WorkerStatus]) -> String {
    let place = |worker: &WorkerStatus| match worker.gpus.as_deref().unwrap_or_default() {
        [] => worker.node.clone(),
        [first, _, .., last] if worker.gpus.as_ref().is_some_and(|gpus| gpus.iter().copied().eq(*first..=*last)) => {
            format!("{}:{first}-{last}", worker.node)
        }
        gpus => format!("{}:{}", worker.node, gpus.iter().map(u16::to_string).collect::<Vec<_>>().join(",")),
    };
    let mut places: Vec<String> = workers.iter().take(4).map(place).collect();
    if workers.len() > 4 {
        places.push(format!("+{}", workers.len() - 4));
    }
    places.join(" ")
}

/// Describes where an attempt runs, and whether that capacity is borrowed.
pub fn site(attempt: &AttemptFacts) -> String {
    places(&attempt.workers) + if attempt.borrowed { " (borrowed)" } else { "" }
}

fn elapsed(from: Timestamp, to: Option<Timestamp>) -> String {
    output::duration(to.unwrap_or_else(Timestamp::now).duration_since(from).as_secs_f64())
}

pub fn moment(time: Timestamp) -> String {
    time.strftime("%F %T UTC").to_string()
}

fn size(job: &JobStatus) -> String {
    format!("{}; {}", count(job.facts.workers as usize, "worker"), output::size_of(job.facts.size))
}

fn time_limit(job: &JobStatus) -> String {
    let warning = job.warn_before.map(|before| format!("warned {} before", output::duration(before)));
    let requeues = job.max_requeues.map(|most| format!("requeued up to {}", count(most as usize, "time")));
    let parts: Vec<_> = [job.facts.time_limit.map(output::duration), warning, requeues].into_iter().flatten().collect();
    parts.join(", ")
}

fn commit(git: &allot_api::job::Git) -> String {
    let state = git.dirty.map_or("perhaps dirty", |dirty| if dirty { "dirty" } else { "clean" });
    format!("{} ({state})", git.commit)
}

/// Describes how the job is stopped, as `SIGTERM, and SIGKILL 30s later`.
fn stopping(job: &JobStatus) -> String {
    let Some((signal, grace)) = job.stop_signal.as_ref().zip(job.grace) else { return String::new() };
    let to = match job.signal_to.as_deref() {
        Some("main") => " to its main process",
        Some("all") => " to all its processes",
        _ => "",
    };
    format!("SIG{signal}{to}, and SIGKILL {} later", output::duration(grace))
}

/// Describes a job using only the details that other teams may see.
fn outline(job: &JobStatus) -> String {
    let JobFacts { id, state, priority, user, .. } = &job.facts;
    let priority = text(&priority.as_ref().map(|priority| format!(" at priority {priority}")));
    format!("job {id} of {} is {state}{priority}: {}", if job.hidden { "another team" } else { user }, size(job))
}

/// Describes the job's state in one line, as `job 7 ended as failed: it exited with code 3`.
pub fn state_line(job: &JobStatus) -> String {
    let id = &job.facts.id;
    let state = &job.facts.state;
    let cause = job.facts.reason.as_ref().map(|reason| format!(": {}", reason.message)).unwrap_or_default();
    match &job.array {
        _ if job.hidden => outline(job),
        Some(_) if job.facts.has_ended() => format!("array {id} ended with {}", members(job)),
        Some(_) => format!("array {id} has {}{cause}", members(job)),
        None if job.facts.has_ended() => format!("job {id} ended as {state}{cause}"),
        None if job.facts.is(State::Pending) => {
            format!("job {id} is waiting ({}){cause}", text(&job.facts.reason.as_ref().map(|reason| &reason.code)))
        }
        None => format!("job {id} is {state} on {}{cause}", text(&job.attempts.last().map(|last| site(&last.facts)))),
    }
}

fn members(job: &JobStatus) -> String {
    let states = job.array.iter().flat_map(|array| &array.states);
    let counts = states.map(|(state, members)| match job.array.as_ref().map_or(0, |array| array.held) {
        held @ 1.. if state == State::Pending.name() => format!("{members} {state} ({held} held)"),
        _ => format!("{members} {state}"),
    });
    counts.collect::<Vec<_>>().join(", ")
}

pub async fn list(args: ListArgs, json: bool) -> Result<()> {
    let filter = JobFilter::from(args.filter);
    let is_filtered = filter != JobFilter::default();
    let filter = JobFilter { live: (!args.all && filter.state.is_none()).then_some(true), ..filter };
    let jobs = connect::existing().await?.jobs(&filter, args.limit).await?;
    if json {
        return output::json(&jobs);
    }
    if jobs.is_empty() {
        output::note(if filter.live.is_some() && is_filtered {
            "no waiting or running job matches; --all shows those that ended"
        } else if filter.live.is_some() {
            "no job is waiting or running; --all shows those that ended"
        } else {
            "no job matches"
        });
        return Ok(());
    }
    let row = |job: &JobStatus| {
        let facts = &job.facts;
        let last = job.attempts.last();
        let each = |amount: f64| {
            if facts.workers > 1 && amount > 0.0 { format!("{}x{amount}", facts.workers) } else { amount.to_string() }
        };
        let (time, detail) = match last.filter(|_| !facts.is(State::Pending)) {
            None if facts.has_ended() => (String::new(), String::new()),
            None => {
                let since = last.and_then(|last| last.ended_at).unwrap_or(job.submitted_at);
                let start = estimates::short_start(&job.start);
                (elapsed(since, None), format!("{}, {start}", text(&facts.reason.as_ref().map(|reason| &reason.code))))
            }
            Some(last) if facts.has_ended() => {
                (elapsed(last.started_at, last.ended_at), text(&facts.exit_code.map(|code| format!("exit {code}"))))
            }
            Some(last) => (elapsed(last.started_at, None), site(&last.facts)),
        };
        let [id, name, state, workspace] = [&facts.id, &facts.name, &facts.state, &facts.workspace].map(String::clone);
        [
            id,
            name,
            state,
            workspace,
            text(&facts.queue),
            text(&facts.priority),
            each(facts.size.gpus),
            each(facts.size.cpus),
            time,
            detail,
        ]
    };
    output::table(
        ["ID", "NAME", "STATE", "WORKSPACE", "QUEUE", "PRIORITY", "GPUS", "CPUS", "TIME", "DETAIL"],
        jobs.iter().map(row),
    )
}

pub async fn status(id: &str, json: bool) -> Result<()> {
    let job = connect::existing().await?.status(id).await?;
    if json {
        return output::json(&job);
    }
    let facts = &job.facts;
    if job.hidden {
        return output::line(&outline(&job));
    }
    output::fields([
        ("id", facts.id.clone()),
        ("name", facts.name.clone()),
        ("description", text(&job.description)),
        ("state", facts.state.clone()),
        ("members", members(&job)),
        ("reason", text(&facts.reason.as_ref().map(|reason| &reason.message))),
        ("should start", estimates::start(&job.start)),
        ("should run for", estimates::run_time(&job.predicted_run_time, &job.run_time_unknown)),
        ("exit code", text(&facts.exit_code)),
        ("warnings", job.warnings.join("; ")),
        ("user", facts.user.clone()),
        ("workspace", facts.workspace.clone()),
        ("allocation", facts.allocation.clone()),
        ("queue", text(&facts.queue)),
        ("priority", text(&facts.priority)),
        ("scheduler", text(&job.scheduler)),
        ("child of", text(&job.parent)),
        ("copy of", text(&job.copy_of)),
        ("size", size(&job)),
        ("used", estimates::measured(&job.measured_use)),
        ("could ask for", job.suggestions.join("; ")),
        ("time limit", time_limit(&job)),
        ("max idle", text(&job.max_idle.map(output::duration))),
        ("stopped with", stopping(&job)),
        ("command", shlex::try_join(job.command.iter().map(String::as_str))?),
        ("folder", text(&job.workdir)),
        ("snapshot", text(&job.snapshot_id.as_ref().and_then(|id| id.get(..12)))),
        ("git commit", job.git.as_ref().map(commit).unwrap_or_default()),
        ("output", text(&job.output)),
        (
            "with no client",
            text(&job.detach_timeout.map(|timeout| format!("cancelled after {}", output::duration(timeout)))),
        ),
        ("image", text(&job.image)),
        ("pods", job.pods.join(", ")),
        ("env", job.env_names.join(", ")),
        ("submitted", moment(job.submitted_at)),
        ("ended", text(&job.ended_at.map(moment))),
    ])?;
    if job.attempts.is_empty() {
        return Ok(());
    }
    let row = |AttemptStatus { facts, started_at, ended_at, .. }: &AttemptStatus| {
        let [outcome, cause] = [&facts.outcome, &facts.cause].map(text);
        [facts.number.to_string(), moment(*started_at), elapsed(*started_at, *ended_at), site(facts), outcome, cause]
    };
    output::line("")?;
    output::table(["ATTEMPT", "STARTED", "TIME", "ON", "OUTCOME", "CAUSE"], job.attempts.iter().map(row))
}

pub async fn why(id: &str, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let job = client.status(id).await?;
    if json {
        return output::json(&job);
    }
    output::line(&state_line(&job))?;
    let placed = job.attempts.last().filter(|_| !job.facts.is(State::Pending));
    if let Some(placement) = placed.and_then(|last| last.facts.placement.as_ref()) {
        super::delays::print_places(placement)?;
    }
    for id in job.facts.reason.iter().flat_map(|reason| &reason.blockers).take(BLOCKERS_SHOWN) {
        // It may be in an allocation that the caller does not see.
        if let Ok(blocker) = client.status(id).await {
            output::line(&format!("  {}", outline(&blocker)))?;
        }
    }
    if job.start.estimated_start_basis.is_some() {
        output::line(&format!("estimated start: {}", estimates::start(&job.start)))?;
    }
    if !job.estimated_victims.is_empty() {
        output::line(&format!(
            "to start, it is expected to evict {}",
            allot_core::units::jobs(&job.estimated_victims)
        ))?;
    }
    Ok(())
}

pub async fn logs(LogArgs { id, follow, tail, timestamps, attempt, worker }: LogArgs, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let job = client.status(&id).await?;
    if job.hidden {
        bail!("job {id} is another team's, so its log is not yours to read");
    }
    let latest = job.attempts.last().map_or(0, |last| last.facts.number);
    if let Some(attempt) = attempt.filter(|&attempt| attempt == 0 || attempt > latest && job.array.is_none() && !follow)
    {
        bail!("job {id} has no attempt {attempt}; it has had {}, counted from 1", count(latest as usize, "attempt"));
    }
    if latest == 0 && job.array.is_none() && !follow {
        output::note(&format!("there is no log yet; {}", state_line(&job)));
    }
    Follower { follow, tail, timestamps, attempt, worker, json, ..Follower::new(&client) }.print(job).await.map(drop)
}
