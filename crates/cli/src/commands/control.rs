//! Commands that wait for jobs or steer them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::process::ExitCode;

use allot_api::control::{Cancelled, JobPatch};
use allot_api::query::{FreshnessQuery, JobFilter};
use allot_api::selection::Selection;
use allot_api::status::JobStatus;
use allot_api::value::{Duration, PriorityName};
use allot_core::JobId;
use allot_core::job::State;
use allot_core::refusal::quoted;
use allot_core::units::count;
use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;

use super::jobs::{FilterFlags, state_line};
use crate::client::Client;
use crate::job_flags::JobFlags;
use crate::{connect, output};

/// Each change would wait for a forecast of its own, so more jobs than this get none, unless their priority changes.
/// So many members of an array are also changed together.
const MOST_ESTIMATED: usize = 10;

#[derive(clap::Args)]
pub struct Ids {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

#[derive(clap::Args)]
pub struct WaitArgs {
    #[command(flatten)]
    jobs: Ids,
    /// Give up after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct CancelArgs {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every job that has not ended
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: FilterFlags,
}

#[derive(clap::Args)]
#[command(mut_args(hide_unless_changeable))]
pub struct UpdateArgs {
    #[command(flatten)]
    jobs: Ids,
    /// Move it ahead of your other waiting jobs of the same queue and priority
    #[arg(long)]
    top: bool,
    #[command(flatten)]
    changes: JobFlags,
}

#[derive(clap::Args)]
pub struct PriorityArgs {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// high, medium or low; in `shared`, shared-medium or shared-low
    priority: PriorityName,
}

fn can_change(key: &str) -> bool {
    serde_json::json!(JobPatch::default()).get(key).is_some()
}

/// The other flags are still read, so that the refusal can lead to `resubmit`.
fn hide_unless_changeable(flag: clap::Arg) -> clap::Arg {
    let id = flag.get_id().as_str();
    let is_hidden = !["ids", "top", "file", "json"].contains(&id) && !can_change(id);
    // The help for a default would be untrue, since what is not named stays as it is.
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    flag.hide(is_hidden).help(help.split("[default: ").next().unwrap_or_default().trim_end().to_owned())
}

/// Looks up every id first, so that a command with one mistyped id changes nothing.
pub async fn look_up(client: &Client, words: &[String]) -> Result<Vec<JobStatus>> {
    let mut jobs = Vec::new();
    let mut arrays: BTreeMap<JobId, BTreeMap<String, JobStatus>> = BTreeMap::new();
    for word in words {
        let selection: Selection = word.parse()?;
        if selection.indices.is_none() {
            jobs.push(client.status_with(word, FreshnessQuery::NO_ESTIMATE).await?);
            continue;
        }
        let array = match arrays.entry(selection.id) {
            Entry::Occupied(listed) => listed.into_mut(),
            Entry::Vacant(entry) => {
                let filter = JobFilter { array: Some(selection.id.to_string()), ..JobFilter::default() };
                let members = client.list_jobs(&filter, None, FreshnessQuery::NO_ESTIMATE).await?;
                entry.insert(members.into_iter().map(|member| (member.facts.id.clone(), member)).collect())
            }
        };
        // A range stands for the members that the array has within it.
        let members = Vec::from_iter(selection.ids().iter().filter_map(|id| array.get(&id.to_string()).cloned()));
        ensure!(!members.is_empty(), "there is no job within {}; `allot jobs --all` lists them", quoted(word));
        jobs.extend(members);
    }
    Ok(jobs)
}

async fn connect_and_look_up(words: &[String]) -> Result<(Client, Vec<JobStatus>)> {
    let client = connect::existing().await?;
    let jobs = look_up(&client, words).await?;
    Ok((client, jobs))
}

/// Returns the word for each request that changes these jobs.
fn words_for(jobs: &[JobStatus], takes_ranges: bool) -> Result<Vec<String>> {
    if !takes_ranges || jobs.len() <= MOST_ESTIMATED {
        return Ok(jobs.iter().map(|job| job.facts.id.clone()).collect());
    }
    let ids: Vec<JobId> = jobs.iter().map(|job| job.facts.id.parse()).collect::<Result<_, _>>()?;
    Ok(Selection::covering(&ids).iter().map(Selection::to_string).collect())
}

/// Returns the status of each changed job. The reply for a range sums up its array, so then they are looked up again.
async fn statuses(client: &Client, words: &[String], replies: Vec<JobStatus>) -> Result<Vec<JobStatus>> {
    let is_complete = words.iter().eq(replies.iter().map(|reply| &reply.facts.id));
    if is_complete { Ok(replies) } else { look_up(client, words).await }
}

fn report(jobs: &[JobStatus], json: bool) -> Result<()> {
    if json { output::json(&jobs) } else { jobs.iter().try_for_each(|job| output::line(&state_line(job))) }
}

pub async fn wait(args: WaitArgs, json: bool) -> Result<ExitCode> {
    let (client, mut jobs) = connect_and_look_up(&args.jobs.ids).await?;
    let all_end = async {
        for job in &mut jobs {
            *job = client.wait_for_end(job.clone()).await?;
        }
        anyhow::Ok(())
    };
    match args.timeout {
        None => all_end.await?,
        Some(limit) => {
            let waited = tokio::time::timeout(std::time::Duration::from_millis(limit.0.0), all_end).await;
            waited.ok().with_context(|| format!("not every job had ended after {limit}; they go on"))??;
        }
    }
    report(&jobs, json)?;
    Ok(if jobs.iter().all(|job| job.facts.is(State::Succeeded)) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn cancel(args: CancelArgs, json: bool) -> Result<()> {
    let filter = JobFilter::from(args.filter);
    match (args.ids.is_empty(), args.all || filter != JobFilter::default()) {
        (true, false) => bail!("nothing is named to cancel; give ids, a filter such as --name, or --all"),
        (false, true) => bail!("ids and filters do not go together; give one or the other"),
        (true, true) => {
            let filter = JobFilter { live: Some(true), ..filter };
            let cancelled: Cancelled =
                connect::existing().await?.call(Method::POST, &["jobs", "cancel"], |r| r.query(&filter)).await?;
            if cancelled.ids.is_empty() && !args.all {
                output::note("no waiting or running job matches; `allot jobs` lists them");
            }
            if json {
                output::json(&cancelled.ids)
            } else {
                output::line(&format!("cancelled {}", count(cancelled.ids.len(), "job")))
            }
        }
        (false, false) => {
            let (client, jobs) = connect_and_look_up(&args.ids).await?;
            let words = words_for(&jobs, true)?;
            let mut replies = Vec::new();
            // Cancel the latest first, so that a waiting job does not start on the resources of one just cancelled.
            for word in words.iter().rev() {
                replies.push(client.call(Method::POST, &["jobs", word, "cancel"], |request| request).await?);
            }
            replies.reverse();
            if json {
                output::json(&jobs.iter().map(|job| &job.facts.id).collect::<Vec<_>>())
            } else {
                report(&statuses(&client, &words, replies).await?, false)
            }
        }
    }
}

async fn patch(ids: &[String], patch: JobPatch, json: bool) -> Result<()> {
    let (client, jobs) = connect_and_look_up(ids).await?;
    let is_estimated = jobs.len() <= MOST_ESTIMATED || patch.priority.is_some();
    let query = if is_estimated { FreshnessQuery::default() } else { FreshnessQuery::NO_ESTIMATE };
    let words = words_for(&jobs, patch.takes_ranges())?;
    let mut replies = Vec::new();
    for word in &words {
        let job: JobStatus =
            client.call(Method::PATCH, &["jobs", word], |request| request.query(&query).json(&patch)).await?;
        if !job.estimated_victims.is_empty() {
            let victims = allot_core::units::jobs(&job.estimated_victims);
            output::note(&format!("to start, job {} is expected to evict {victims}", job.facts.id));
        }
        replies.push(job);
    }
    let jobs = statuses(&client, &words, replies).await?;
    if json || patch.time_limit.is_none() {
        return report(&jobs, json);
    }
    for job in &jobs {
        let limit = job.facts.time_limit.map(|limit| format!("; its time limit is now {}", output::duration(limit)));
        output::line(&(state_line(job) + &limit.unwrap_or_default()))?;
    }
    Ok(())
}

pub async fn update(args: UpdateArgs, json: bool) -> Result<()> {
    let keys = args.changes.into_keys()?.keys();
    if args.top {
        ensure!(keys.is_empty(), "--top goes alone; change the other keys in a command of their own");
        // The job that is moved last ends up first.
        let ids: Vec<_> = args.jobs.ids.into_iter().rev().collect();
        return patch(&ids, JobPatch { top: true, ..JobPatch::default() }, json).await;
    }
    ensure!(!keys.is_empty(), "nothing is named to change; give a flag such as --time-limit, --gpus or --queue");
    if let Some(key) = keys.keys().find(|key| !can_change(key)) {
        bail!("a job's `{key}` cannot be changed; cancel it, and give that flag to `allot resubmit`");
    }
    patch(&args.jobs.ids, serde_json::from_value(keys.into())?, json).await
}

pub async fn hold(jobs: Ids, held: bool, json: bool) -> Result<()> {
    patch(&jobs.ids, JobPatch { hold: Some(held), ..JobPatch::default() }, json).await
}

pub async fn reprioritise(args: PriorityArgs, json: bool) -> Result<()> {
    patch(&args.ids, JobPatch { priority: Some(args.priority), ..JobPatch::default() }, json).await
}

pub async fn requeue(jobs: Ids, json: bool) -> Result<()> {
    let (client, mut jobs) = connect_and_look_up(&jobs.ids).await?;
    for job in &mut jobs {
        *job = client.call(Method::POST, &["jobs", &job.facts.id, "requeue"], |request| request).await?;
    }
    report(&jobs, json)
}

pub async fn give_up(jobs: Ids, json: bool) -> Result<()> {
    patch(&jobs.ids, JobPatch { give_up: true, ..JobPatch::default() }, json).await
}
