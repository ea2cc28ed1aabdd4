//! Commands that wait for jobs or steer them.

use std::process::ExitCode;

use allot_api::query::JobFilter;
use allot_api::status::{Cancelled, JobPatch, JobStatus};
use allot_api::value::{Duration, PriorityName};
use allot_core::job::State;
use allot_core::units::count;
use anyhow::{Context, Result, bail};
use reqwest::Method;

use super::jobs::{FilterFlags, state_line};
use crate::client::Client;
use crate::{connect, output};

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
pub struct PriorityArgs {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// high, medium or low; in `shared`, shared-medium or shared-low
    priority: PriorityName,
}

/// Looks up every id first, so that a command with one mistyped id changes nothing.
async fn look_up(ids: &[String]) -> Result<(Client, Vec<JobStatus>)> {
    let client = connect::existing().await?;
    let mut jobs = Vec::new();
    for id in ids {
        jobs.push(client.status(id).await?);
    }
    Ok((client, jobs))
}

fn report(jobs: &[JobStatus], json: bool) -> Result<()> {
    if json { output::json(&jobs) } else { jobs.iter().try_for_each(|job| output::line(&state_line(job))) }
}

pub async fn wait(args: WaitArgs, json: bool) -> Result<ExitCode> {
    let (client, mut jobs) = look_up(&args.jobs.ids).await?;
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
            if json {
                output::json(&cancelled.ids)
            } else {
                output::line(&format!("cancelled {}", count(cancelled.ids.len(), "job")))
            }
        }
        (false, false) => {
            let (client, mut jobs) = look_up(&args.ids).await?;
            // Cancel the latest first, so that a waiting job does not start on the resources of one just cancelled.
            for job in jobs.iter_mut().rev() {
                *job = client.call(Method::POST, &["jobs", &job.facts.id, "cancel"], |request| request).await?;
            }
            if json { output::json(&args.ids) } else { report(&jobs, false) }
        }
    }
}

async fn patch(ids: &[String], patch: JobPatch, json: bool) -> Result<()> {
    let (client, mut jobs) = look_up(ids).await?;
    for job in &mut jobs {
        *job = client.call(Method::PATCH, &["jobs", &job.facts.id], |request| request.json(&patch)).await?;
    }
    report(&jobs, json)
}

pub async fn hold(jobs: Ids, held: bool, json: bool) -> Result<()> {
    patch(&jobs.ids, JobPatch { hold: Some(held), ..JobPatch::default() }, json).await
}

pub async fn reprioritise(args: PriorityArgs, json: bool) -> Result<()> {
    patch(&args.ids, JobPatch { priority: Some(args.priority), ..JobPatch::default() }, json).await
}

pub async fn give_up(jobs: Ids, json: bool) -> Result<()> {
    patch(&jobs.ids, JobPatch { give_up: true, ..JobPatch::default() }, json).await
}
