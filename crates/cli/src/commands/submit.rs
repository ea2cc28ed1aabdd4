//! `allot submit` and `allot resubmit`.

use allot_api::control::Resubmission;
use allot_api::forecast::DryRun;
use allot_api::status::JobStatus;
use allot_core::units::count;
use anyhow::Result;
use reqwest::Method;

use super::control::look_up;
use super::estimates;
use super::jobs::places;
use crate::job_flags::{JobFlags, NewJobFlags, inherited_environment};
use crate::{connect, git, output, snapshot};

#[derive(clap::Args)]
pub struct Args {
    /// Say when and where it would start, whom it would evict and how it could start sooner, and submit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    job: NewJobFlags,
}

#[derive(clap::Args)]
pub struct ResubmitArgs {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Repeat all of an array's members
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    changes: JobFlags,
}

fn print_id(job: &JobStatus, json: bool) -> Result<()> {
    if json { output::json(job) } else { output::line(&job.facts.id) }
}

pub async fn submit(args: Args, json: bool) -> Result<()> {
    let mut job = args.job.into_job().await?;
    let client = connect::existing_or_new().await?;
    if !args.dry_run {
        snapshot::add_to(&client, &mut job).await?;
        return print_id(&client.create_job(&["jobs"], &job).await?, json);
    }
    job.snapshot = None;
    let trial: DryRun = client.call(Method::POST, &["jobs", "dry-run"], |request| request.json(&job)).await?;
    trial.warnings.iter().for_each(|warning| output::note(warning));
    if json {
        return output::json(&trial);
    }
    let borrowing = if trial.borrowed { ", on borrowed capacity" } else { "" };
    let starts = if trial.starts_now { "now".to_owned() } else { estimates::start(&trial.start) };
    let evicts = |victims: &[String]| if victims.is_empty() { String::new() } else { allot_core::units::jobs(victims) };
    output::fields([
        ("workspace", trial.workspace),
        ("allocation", trial.allocation),
        ("queue", output::text(&trial.queue)),
        ("priority", output::text(&trial.priority)),
        ("size", format!("{}; {}", count(trial.worker_count as usize, "worker"), output::size_of(trial.size))),
        ("time limit", trial.time_limit.map_or("none".to_owned(), output::duration)),
        ("starts", starts + borrowing),
        ("not now", output::text(&trial.reason.map(|reason| reason.message))),
        ("on", places(&trial.workers)),
        ("evicts", evicts(&trial.victims)),
        ("runs for", estimates::run_time(&trial.predicted_run_time, &trial.run_time_unknown)),
        ("warnings", trial.warnings.join("; ")),
    ])?;
    if trial.alternatives.is_empty() {
        return Ok(());
    }
    let rows = trial.alternatives.into_iter().map(|option| {
        [
            option.change,
            estimates::from_now(option.estimated_start),
            output::text(&option.priority),
            evicts(&option.victims),
        ]
    });
    output::line("")?;
    output::table(["SOONER WITH", "STARTS", "PRIORITY", "EVICTS"], rows)
}

pub async fn resubmit(args: ResubmitArgs, json: bool) -> Result<()> {
    let mut changes = args.changes.into_keys()?;
    if let Some(workdir) = &mut changes.workdir {
        *workdir = std::path::absolute(&*workdir)?.to_string_lossy().into_owned();
    }
    let client = connect::existing_or_new().await?;
    if changes.snapshot == Some(true) {
        let here = std::env::current_dir()?.to_string_lossy().into_owned();
        changes.git = git::state_of(changes.workdir.get_or_insert(here)).await;
        snapshot::add_to(&client, &mut changes).await?;
        changes.workdir = changes.inherited_workdir.take();
    }
    let mut originals = look_up(&client, &args.ids).await?;
    // A job is copied after those that it waited for, so that its copy waits for theirs.
    originals.sort_by_key(|job| job.facts.id.parse::<allot_core::JobId>().ok());
    for original in originals {
        let mut changes = changes.clone();
        if let Some(folder) = changes.workdir.as_ref().or(original.workdir.as_ref())
            && original.snapshot_id.is_none()
        {
            changes.git = git::state_of(folder).await;
        }
        let changes = Some(changes).filter(|changes| *changes != Default::default());
        let options = Resubmission { inherited_env: Some(inherited_environment()), all: args.all, changes };
        print_id(&client.create_job(&["jobs", &original.facts.id, "resubmit"], &options).await?, json)?;
    }
    Ok(())
}
