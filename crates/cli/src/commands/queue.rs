//! `allot queue`.

use allot_api::admin::QueueStatus;
use allot_api::cluster::{AllocationEntry, QueueEntry};
use allot_api::query::DeleteQueueQuery;
use anyhow::{Result, bail};
use reqwest::Method;

use super::apply::{self, CapacityFlags, EditFlags, apply_allocation, choose_allocation, named};
use super::settings::{SettingFlags, limits_text};
use crate::client::Client;
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Args)]
pub struct Which {
    name: String,
    /// Needed when there are several
    #[arg(long)]
    allocation: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List queues: what each uses, lends and has waiting
    #[command(alias = "ls")]
    List {
        /// Only this allocation's
        #[arg(long)]
        allocation: Option<String>,
    },
    /// Show one queue
    #[command(alias = "get")]
    Show(Which),
    /// Set capacity aside for some workspaces
    Create {
        #[command(flatten)]
        which: Which,
        /// The queue to take the capacity from [default: default]
        #[arg(long, value_name = "QUEUE")]
        from: Option<String>,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        capacity: CapacityFlags,
        #[command(flatten)]
        policies: SettingFlags,
    },
    /// Trade capacity with another queue
    Resize {
        #[command(flatten)]
        which: Which,
        /// The queue that gives or gets the difference [default: default]
        #[arg(long, visible_alias = "to", value_name = "QUEUE")]
        from: Option<String>,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        capacity: CapacityFlags,
    },
    /// Change a queue's settings
    Set {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        policies: SettingFlags,
    },
    /// Delete a custom queue
    Delete {
        #[command(flatten)]
        which: Which,
        /// The queue that gets its capacity [default: default]
        #[arg(long, value_name = "QUEUE")]
        to: Option<String>,
        #[command(flatten)]
        edit: EditFlags,
    },
}

async fn queues_of(client: &Client, allocation: Option<&str>) -> Result<(String, Vec<QueueStatus>)> {
    let allocation = choose_allocation(client, allocation).await?.name;
    let mut queues: Vec<QueueStatus> = client.get(&["queues"]).await?;
    queues.retain(|queue| queue.allocation == allocation);
    Ok((allocation, queues))
}

async fn find(client: &Client, which: &Which) -> Result<QueueStatus> {
    named("queue", &which.name, queues_of(client, which.allocation.as_deref()).await?.1, |queue| &queue.name)
}

fn entry(name: String, policies: SettingFlags) -> QueueEntry {
    QueueEntry { name, workspaces: policies.workspaces(), ..QueueEntry::default() }.with(&policies.settings())
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let (allocation, entry, edit) = match verb {
        Verb::List { allocation: None } => return list(client.get(&["queues"]).await?, json),
        Verb::List { allocation } => return list(queues_of(&client, allocation.as_deref()).await?.1, json),
        Verb::Show(which) => return show(find(&client, &which).await?, json),
        Verb::Delete { which, to, edit } => {
            let allocation = choose_allocation(&client, which.allocation.as_deref()).await?.name;
            let path = ["allocations", &allocation, "queues", &which.name];
            return apply::print(
                &client
                    .call(Method::DELETE, &path, |r| r.query(&edit.query()).query(&DeleteQueueQuery { to: to.clone() }))
                    .await?,
                json,
            );
        }
        Verb::Create { which, from, edit, capacity, policies } => {
            let (allocation, queues) = queues_of(&client, which.allocation.as_deref()).await?;
            if queues.iter().any(|queue| queue.name == which.name) {
                bail!("queue `{}` exists already; change it with `allot queue resize` or `set`", which.name);
            }
            let (nodes, size) = capacity.required()?;
            if policies.workspaces().is_none() {
                output::note(&format!(
                    "no workspace may use it yet; grant it with `allot workspace bind NAME --queue {}`",
                    which.name
                ));
            }
            (allocation, QueueEntry { nodes, size, from, ..entry(which.name, policies) }, edit)
        }
        Verb::Resize { which, from, edit, capacity } => {
            let (nodes, size) = capacity.required()?;
            (
                find(&client, &which).await?.allocation,
                QueueEntry { name: which.name, nodes, size, from, ..QueueEntry::default() },
                edit,
            )
        }
        Verb::Set { which, edit, policies } => {
            (find(&client, &which).await?.allocation, entry(which.name, policies), edit)
        }
    };
    apply_allocation(
        &client,
        AllocationEntry { name: allocation, queues: Some(vec![entry]), ..AllocationEntry::default() },
        edit,
        json,
    )
    .await
}

fn list(queues: Vec<QueueStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&queues);
    }
    let row = |queue: QueueStatus| {
        let [mut gpus, mut cpus, _] = output::shares(queue.used, queue.size);
        let missing = queue.shortfall.unwrap_or_default();
        for (column, missing) in [(&mut gpus, missing.gpus), (&mut cpus, missing.cpus)] {
            if missing > 0.0 {
                *column += &format!(" ({missing} short)");
            }
        }
        [
            queue.name,
            queue.allocation,
            gpus,
            queue.gpus_lent.to_string(),
            cpus,
            queue.waiting.to_string(),
            some_of(&queue.nodes),
            some_of(&queue.workspaces),
        ]
    };
    output::table(
        ["NAME", "ALLOCATION", "GPUS", "LENT", "CPUS", "WAITING", "NODES", "WORKSPACES"],
        queues.into_iter().map(row),
    )
}

fn show(queue: QueueStatus, json: bool) -> Result<()> {
    if json {
        return output::json(&queue);
    }
    let is_fair = queue.order == "fair";
    let shares = queue.shares.spec()?.into_iter().map(|(name, share)| format!("{name} {share}"));
    let facts = [
        ("name", queue.name),
        ("allocation", queue.allocation),
        ("nodes", queue.nodes.join(", ")),
        ("workspaces", queue.workspaces.join(", ")),
        ("backfill", queue.backfill.to_string()),
        ("placement", queue.placement),
        ("alpha", text(&queue.alpha)),
        ("budget", text(&queue.budget)),
        ("patience", if queue.patience > 0.0 { output::duration(queue.patience) } else { String::new() }),
        ("order", queue.order),
        ("half-life", if is_fair { output::duration(queue.half_life) } else { String::new() }),
        ("shares", shares.collect::<Vec<_>>().join(", ")),
        ("limits", limits_text(&queue.limits)?),
        ("borrow", queue.borrow.to_string()),
        ("priorities", queue.priorities.join(", ")),
        ("default time limit", text(&queue.default_time_limit.map(output::duration))),
        ("max time limit", text(&queue.max_time_limit.map(output::duration))),
        ("max grace", output::duration(queue.max_grace)),
        ("max idle", text(&queue.max_idle.map(output::duration))),
        ("short of its size by", text(&queue.shortfall.map(output::size_of))),
        ("waiting", queue.waiting.to_string()),
        ("GPUs lent", queue.gpus_lent.to_string()),
    ];
    output::fields(facts.into_iter().chain(output::share_fields(queue.used, queue.size)))
}
