//! `allot scheduler`.

use allot_api::query::ForceQuery;
use allot_api::schedulers::{SchedulerPatch, SchedulerStatus};
use allot_api::value::{CpuCap, GpuCap, JobCount, MemoryCap};
use allot_core::units::bytes;
use anyhow::{Result, bail};
use reqwest::Method;

use crate::client::Client;
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Args)]
pub struct Terms {
    name: String,
    /// Those whose jobs may be left to it. Needed when there are several
    #[arg(short, long, alias = "workspace", value_name = "NAMES", value_delimiter = ',')]
    workspaces: Option<Vec<String>>,
    /// The most that its jobs may hold together [default: none]
    #[arg(long, value_name = "N|none")]
    max_gpus: Option<GpuCap>,
    /// [default: none]
    #[arg(long, value_name = "N|none")]
    max_cpus: Option<CpuCap>,
    /// [default: none]
    #[arg(long, value_name = "SIZE|none")]
    max_memory: Option<MemoryCap>,
    /// The most jobs that may be left to it and not have ended [default: 10000]
    #[arg(long, value_name = "N")]
    max_jobs: Option<JobCount>,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List outside schedulers and Mesos frameworks
    #[command(alias = "ls")]
    List,
    /// Enrol an outside scheduler and print its token, this once
    Create(Terms),
    /// Change an outside scheduler's workspaces or caps
    Set {
        #[command(flatten)]
        terms: Terms,
        /// End its token, and print another
        #[arg(long)]
        new_token: bool,
    },
    /// Delete an outside scheduler, or remove a framework
    Delete {
        name: String,
        /// Cancel its jobs
        #[arg(long)]
        force: bool,
    },
}

async fn set(client: &Client, terms: Terms, new_token: bool, json: bool) -> Result<()> {
    let Terms { name, workspaces, max_gpus, max_cpus, max_memory, max_jobs } = terms;
    let workspaces = workspaces.map(|names| names.iter().map(|name| name.trim().to_owned()).collect());
    let patch = SchedulerPatch { workspaces, max_gpus, max_cpus, max_memory, max_jobs, new_token };
    let status: SchedulerStatus =
        client.call(Method::PUT, &["schedulers", &name], |request| request.json(&patch)).await?;
    match &status.token {
        _ if json => output::json(&status),
        Some(token) => output::line(token),
        None => list(vec![status]),
    }
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let all: Vec<SchedulerStatus> = client.get(&["schedulers"]).await?;
    let exists = |name: &str| all.iter().any(|scheduler| scheduler.name == name);
    match verb {
        Verb::List if json => output::json(&all),
        Verb::List => list(all),
        Verb::Create(Terms { name, .. }) if exists(&name) => {
            bail!("scheduler `{name}` exists already; change it with `allot scheduler set`")
        }
        Verb::Create(terms) => set(&client, terms, false, json).await,
        Verb::Set { terms: Terms { name, .. }, .. } if !exists(&name) => {
            bail!("there is no scheduler `{name}`; `allot scheduler list` names them")
        }
        Verb::Set { terms, new_token } => set(&client, terms, new_token, json).await,
        Verb::Delete { name, force } => {
            let path = ["schedulers", &name];
            let query = ForceQuery { force: Some(force) };
            let was: SchedulerStatus = client.call(Method::DELETE, &path, |request| request.query(&query)).await?;
            if json { output::json(&was) } else { output::line(&format!("deleted scheduler {name}")) }
        }
    }
}

fn list(schedulers: Vec<SchedulerStatus>) -> Result<()> {
    let capped = |held: String, cap: Option<String>| held + &text(&cap.map(|cap| format!("/{cap}")));
    let row = |scheduler: SchedulerStatus| {
        let detail = scheduler.framework.map(|framework| {
            let link = if framework.connected { "connected" } else { "away" };
            format!("{} of {} in {}, {link}", framework.name, framework.user, framework.queue)
        });
        [
            scheduler.name,
            scheduler.kind,
            some_of(&scheduler.workspaces),
            format!("{}/{}", scheduler.jobs, scheduler.max_jobs),
            scheduler.waiting.to_string(),
            capped(scheduler.held.gpus.to_string(), scheduler.max_gpus.map(|cap| cap.to_string())),
            capped(scheduler.held.cpus.to_string(), scheduler.max_cpus.map(|cap| cap.to_string())),
            capped(bytes(scheduler.held.memory), scheduler.max_memory.map(bytes)),
            text(&detail),
        ]
    };
    let headings = ["NAME", "KIND", "WORKSPACES", "JOBS", "WAITING", "GPUS", "CPUS", "MEMORY", "DETAIL"];
    output::table(headings, schedulers.into_iter().map(row))
}
