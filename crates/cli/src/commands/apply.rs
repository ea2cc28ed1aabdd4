//! `allot apply`, and what the commands that edit one thing share with it.

use std::path::PathBuf;

use allot_api::admin::{AllocationStatus, Applied};
use allot_api::cluster::{AllocationEntry, ClusterFile, SizeEntry};
use allot_api::forecast::Effects;
use allot_api::parse;
use allot_api::query::{EditQuery, PruneQuery};
use allot_api::value::*;
use allot_core::Refusal;
use allot_core::units::listing;
use anyhow::{Context, Result, bail};
use reqwest::Method;

use crate::client::Client;
use crate::{connect, output};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Remove what the file leaves out
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    edit: EditFlags,
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct EditFlags {
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Evict jobs that are left outside their queue's capacity, and cancel those whose queue is deleted
    #[arg(long)]
    force: bool,
}

impl EditFlags {
    pub fn query(self) -> EditQuery {
        EditQuery { dry_run: Some(self.dry_run), force: Some(self.force), expect: None }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Capacity")]
pub struct CapacityFlags {
    /// These nodes, or `all`
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["gpus", "gpu_model", "cpus", "memory"])]
    nodes: Vec<String>,
    /// This many GPUs: whole nodes first, then part of one
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<WholeGpus>,
    /// Take only GPUs of this model
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// [default: in proportion to the GPUs]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpus: Option<Cpus>,
    /// [default: in proportion]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Memory>,
}

impl CapacityFlags {
    pub fn required(self) -> Result<(Option<Words>, Option<SizeEntry>)> {
        let size = SizeEntry { gpus: self.gpus, gpu_model: self.gpu_model, cpus: self.cpus, memory: self.memory };
        Ok(match &self.nodes[..] {
            [] if size == SizeEntry::default() => bail!("no capacity is given; give --nodes, --gpus or --cpus"),
            [] => (None, Some(size)),
            [only] => (Some(Words::One(only.clone())), None),
            _ => (Some(Words::Many(self.nodes)), None),
        })
    }
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    let file: ClusterFile = parse::yaml_file(&args.file)?;
    file.refuse_simulation_keys().and_then(|()| file.spec()).context(args.file.display().to_string())?;
    apply(&connect::existing().await?, &file, args.edit, args.prune, json).await
}

pub async fn export(json: bool) -> Result<()> {
    let file: ClusterFile = connect::existing().await?.get(&["export"]).await?;
    if json { output::json(&file) } else { output::bytes(file.to_yaml().map_err(anyhow::Error::msg)?.as_bytes()) }
}

pub async fn apply(client: &Client, file: &ClusterFile, edit: EditFlags, prune: bool, json: bool) -> Result<()> {
    let prune = PruneQuery { prune: Some(prune) };
    print(
        &client.call(Method::POST, &["apply"], |request| request.query(&edit.query()).query(&prune).json(file)).await?,
        json,
    )
}

pub async fn apply_allocation(client: &Client, entry: AllocationEntry, edit: EditFlags, json: bool) -> Result<()> {
    apply(client, &ClusterFile { allocations: vec![entry], ..ClusterFile::default() }, edit, false, json).await
}

pub fn print(applied: &Applied, json: bool) -> Result<()> {
    if json {
        return output::json(applied);
    }
    let Effects { started, stalled, sooner, later, stranded, overstaying, warnings } = &applied.effects;
    let impacts = [
        ("cancel", &applied.cancelled),
        ("evict", &applied.evicted),
        ("start", started),
        ("stall", stalled),
        ("bring forward", sooner),
        ("put off", later),
        ("leave no room to restart", stranded),
        ("leave outside its queue, until it ends,", overstaying),
    ];
    let impacts = impacts.into_iter().filter(|(_, jobs)| !jobs.is_empty());
    let mut lines = applied.changes.clone();
    lines.extend(impacts.map(|(verb, jobs)| format!("{verb} {}", allot_core::units::jobs(jobs))));
    lines.extend(warnings.iter().cloned());
    match (lines.is_empty(), applied.dry_run) {
        (true, _) => lines.push("nothing to change".to_owned()),
        (false, true) => lines.push("this was a dry run, and nothing has changed".to_owned()),
        (false, false) => {}
    }
    lines.iter().try_for_each(|line| output::line(line))
}

/// Returns the item with this name, or an error if there is none.
pub fn named<T>(noun: &str, name: &str, mut items: Vec<T>, name_of: impl Fn(&T) -> &str) -> Result<T> {
    match items.iter().position(|item| name_of(item) == name) {
        Some(at) => Ok(items.swap_remove(at)),
        None => Err(Refusal::unknown(noun, name, items.iter().map(name_of)).into()),
    }
}

/// Returns the named allocation, or the only allocation if no name is given.
pub async fn choose_allocation(client: &Client, name: Option<&str>) -> Result<AllocationStatus> {
    let mut allocations: Vec<AllocationStatus> = client.get(&["allocations"]).await?;
    match (name, allocations.len()) {
        (Some(name), _) => named("allocation", name, allocations, |allocation| &allocation.name),
        (None, 0) => bail!("there is no allocation; make one with `allot allocation create`"),
        (None, 1) => Ok(allocations.remove(0)),
        (None, _) => {
            let names = listing(allocations.iter().map(|allocation| format!("`{}`", allocation.name)), "or");
            bail!("there are several allocations; name {names} with --allocation")
        }
    }
}
