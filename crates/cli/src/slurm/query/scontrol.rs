//! `scontrol`.

use allot_api::control::JobPatch;
use allot_api::node::NodeStatus;
use allot_api::selection::Selection;
use allot_api::status::JobStatus;
use allot_api::value::{Duration, Memory, Words};
use allot_core::Span;
use allot_core::job::State;
use allot_core::refusal::quoted;
use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;

use super::job::{self, Job, Me};
use super::{show, squeue};
use crate::client::Client;
use crate::output;
use crate::slurm::allocation::{Allocation, real_names};
use crate::slurm::getopt::Parsed;
use crate::slurm::site::Partitions;
use crate::slurm::wire::Notice;
use crate::slurm::{connect, hostlist, submit, values};

pub const OPTIONS: &str = "all/a details/d oneliner/o quiet/Q";
const VERBS: &str = "allot's scontrol has show (job, hostnames, hostlist, node, partition or config), hold, release, \
    requeue, top, update and ping";

/// Whether a word is a name, or the start of it.
fn is(word: &str, name: &str) -> bool {
    word.len() >= name.len().min(3) && name.starts_with(&word.to_lowercase())
}

fn print(line: &Parsed, records: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let (between, after) = if line.has("oneliner") { (" ", "\n") } else { ("\n   ", "\n\n") };
    let text =
        |lines: Vec<String>| lines.iter().map(|line| output::sanitise(line)).collect::<Vec<_>>().join(between) + after;
    output::bytes(records.into_iter().map(text).collect::<String>().as_bytes())
}

async fn named(client: &Client, id: &str) -> Result<Vec<Job>> {
    let jobs = job::find(client, &Me::load(client).await?, id).await?;
    ensure!(!jobs.is_empty(), "Invalid job id specified for job {id}");
    Ok(jobs)
}

async fn show(line: &Parsed, entity: &str, name: Option<&str>) -> Result<()> {
    if is(entity, "hostnames") || is(entity, "hostlistsorted") {
        let list = name.map(str::to_owned).or(std::env::var("SLURM_JOB_NODELIST").ok());
        let mut names = hostlist::expand(&list.context("there is no list of nodes; give one")?)?;
        if is(entity, "hostnames") {
            return names.iter().try_for_each(|name| output::line(name));
        } else if entity.len() > "hostlist".len() {
            names.sort_by_key(|name| (name.trim_end_matches(char::is_numeric).to_owned(), name.len(), name.clone()));
        }
        return output::line(&hostlist::compress(&names));
    } else if is(entity, "configuration") {
        return show::config().iter().try_for_each(|line| output::line(line));
    }
    let client = connect().await?;
    if is(entity, "jobs") || is(entity, "jobid") {
        let jobs = match name {
            Some(id) => named(&client, id).await?,
            None => job::select(&client, &Me::load(&client).await?, line, &[], squeue::recent()).await?,
        };
        return print(line, job::fold_arrays(jobs).iter().map(show::job));
    }
    ensure!(is(entity, "partitions") || is(entity, "nodes"), "{} cannot be shown; {VERBS}", quoted(entity));
    let (partitions, mut nodes): (_, Vec<NodeStatus>) =
        tokio::try_join!(Partitions::load(&client, None), client.get(&["nodes"]))?;
    if is(entity, "nodes") {
        let names = name.map(hostlist::expand).transpose()?.map(real_names);
        nodes.retain(|node| names.as_ref().is_none_or(|names| names.contains(&node.name)));
        ensure!(!nodes.is_empty(), "there is no node {}; `sinfo` lists them", quoted(name.unwrap_or_default()));
        return print(line, nodes.iter().map(|node| show::node(node, &partitions.all)));
    }
    let queues: Vec<_> = match name {
        Some(name) => vec![
            partitions
                .named(name)
                .with_context(|| format!("there is no partition {}; `sinfo` lists them", quoted(name)))?,
        ],
        None => partitions.all.iter().collect(),
    };
    print(line, queues.into_iter().map(|queue| show::partition(queue, partitions.is_default(queue), &nodes)))
}

async fn patch(client: &Client, id: &str, patch: &JobPatch) -> Result<()> {
    client.call::<JobStatus>(Method::PATCH, &["jobs", id], |request| request.json(patch)).await.map(drop)
}

async fn requeue(client: &Client, job: &Job) -> Result<()> {
    let id = job.id.to_string();
    ensure!(
        job.status.batch.as_ref().is_none_or(|batch| batch.requeue),
        "job {id} has --no-requeue; submit it without"
    );
    let own = Allocation::current()?.filter(|own| own.id == job.id);
    let request = async || client.call::<JobStatus>(Method::POST, &["jobs", &id, "requeue"], |request| request).await;
    // A job that has saved, and cannot say so to a server that is restarting, would end for good.
    if let Some(own) = &own {
        _ = own.tell(0, Notice::Requeuing).await;
        client.persist(request).await?
    } else {
        request().await?
    };
    if let Some(own) = own {
        _ = own.tell(0, Notice::Proceed).await;
    }
    Ok(())
}

async fn control(verb: &str, lists: &[&str]) -> Result<()> {
    ensure!(!lists.is_empty(), "no job is named; give its id");
    let client = connect().await?;
    for id in lists.iter().map(|list| list.rsplit('=').next().unwrap_or(list)).flat_map(hostlist::split) {
        let mut jobs = named(&client, id).await?;
        jobs.retain(|job| !job.status.facts.has_ended());
        ensure!(!jobs.is_empty(), "job {id} has ended; `allot resubmit {id}` submits a copy");
        let (waiting, started): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.status.facts.is(State::Pending));
        if verb == "requeue" {
            ensure!(!started.is_empty(), "job {id} waits already");
            for job in started {
                requeue(&client, job).await?;
            }
            continue;
        }
        let change = if verb == "top" {
            JobPatch { top: true, ..JobPatch::default() }
        } else {
            JobPatch { hold: Some(verb != "release"), ..JobPatch::default() }
        };
        let whole = waiting.first().map(|job| job.id.root()).filter(|root| root.to_string() == id);
        let ids = whole.map_or_else(|| waiting.iter().map(|job| job.id).collect(), |root| vec![root]);
        let selections = if change.takes_ranges() {
            Selection::covering(&ids)
        } else {
            ids.into_iter().map(Selection::from).collect()
        };
        for selection in selections {
            patch(&client, &selection.to_string(), &change).await?;
        }
    }
    Ok(())
}

async fn update(words: &[&str]) -> Result<()> {
    let (id, settings) = match words {
        [job, id, settings @ ..] if is(job, "jobid") => (*id, settings),
        [job, settings @ ..] if let Some((_, id)) = job.split_once('=').filter(|(key, _)| is(key, "jobid")) => {
            (id, settings)
        }
        _ => bail!("allot's scontrol updates only jobs; begin with JobId=ID, or use `allot node` and `allot queue`"),
    };
    let client = connect().await?;
    let jobs = named(&client, id).await?;
    let root = jobs[0].id.root().to_string();
    if root == id {
        return patch(&client, id, &change(&client, &jobs[0], settings).await?).await;
    }
    for job in &jobs {
        patch(&client, &job.id.to_string(), &change(&client, job, settings).await?).await?;
    }
    Ok(())
}

async fn change(client: &Client, job: &Job, settings: &[&str]) -> Result<JobPatch> {
    let mut change = JobPatch::default();
    for setting in settings {
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        match &*key.to_lowercase() {
            "timelimit" | "timelimit+" | "timelimit-" => {
                let given = values::time_limit(value.trim_start_matches(['+', '-']))?
                    .context("a time limit cannot be removed; give a long one")?;
                let present = || job.limit().context("the job has no time limit to change; give a whole one");
                let seconds = match key.ends_with(['+', '-']) || value.starts_with(['+', '-']) {
                    true if setting.contains('+') => present()? + given,
                    true => present()?.saturating_sub(given),
                    false => given,
                };
                change.time_limit = Some(Duration(Span::secs(seconds.next_multiple_of(60))));
            }
            "partition" => {
                let partitions = Partitions::load(client, Some(&job.status.facts.workspace)).await?;
                let queue = partitions
                    .named(value)
                    .with_context(|| format!("there is no partition {}; `sinfo` lists them", quoted(value)))?;
                (change.allocation, change.queue) = submit::destination(queue);
            }
            "minmemorynode" => change.memory = Some(Memory(values::memory(value)? << 20)),
            "qos" => change.priority = Some(value.parse()?),
            "dependency" => {
                let keys = submit::dependencies(client, value).await?;
                ensure!(
                    !keys.singleton && keys.after_each.is_none(),
                    "only afterok, afterany and afternotok can be set later"
                );
                [change.after, change.after_any, change.after_failure] =
                    [keys.after, keys.after_any, keys.after_failure].map(|ids| ids.or(Some(Words::Many(Vec::new()))));
            }
            _ => bail!(
                "{} cannot be updated; allot changes TimeLimit, Partition, Dependency, MinMemoryNode and QOS",
                quoted(key)
            ),
        }
    }
    Ok(change)
}

pub async fn run(line: Parsed) -> Result<()> {
    match &line.operands.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [verb, entity, rest @ ..] if is(verb, "show") => {
            let (entity, name) =
                entity.split_once('=').map_or((*entity, rest.first().copied()), |(entity, name)| (entity, Some(name)));
            show(&line, entity, name).await
        }
        [verb @ ("hold" | "uhold" | "release" | "requeue" | "top"), ids @ ..] => control(verb, ids).await,
        [verb, words @ ..] if is(verb, "update") => update(words).await,
        ["ping"] => {
            Me::load(&connect().await?).await?;
            output::line(&format!("Slurmctld(primary) at {} is UP", crate::slurm::site::CLUSTER))
        }
        words => bail!("{} is no command; {VERBS}", quoted(&words.join(" "))),
    }
}
