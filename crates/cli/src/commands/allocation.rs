//! `allot allocation`.

use allot_api::admin::AllocationStatus;
use allot_api::cluster::AllocationEntry;
use allot_api::value::Duration;
use anyhow::{Result, bail};
use reqwest::Method;

use super::apply::{self, CapacityFlags, EditFlags, apply_allocation, choose_allocation};
use super::settings::{SettingFlags, limits_text};
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Args)]
pub struct Holdings {
    #[command(flatten)]
    fixed: CapacityFlags,
    /// Every node that has these labels, now or later
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = crate::job_flags::pair::<String>, conflicts_with_all = ["nodes", "gpus", "gpu_model", "cpus", "memory"])]
    node_selector: Vec<(String, String)>,
}

impl Holdings {
    fn give_to(self, entry: AllocationEntry) -> Result<AllocationEntry> {
        if !self.node_selector.is_empty() {
            return Ok(AllocationEntry { node_selector: Some(self.node_selector.into_iter().collect()), ..entry });
        }
        let (nodes, size) = self.fixed.required()?;
        Ok(AllocationEntry { nodes, size, ..entry })
    }
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List allocations, and how much of each is used
    #[command(alias = "ls")]
    List,
    /// Show one allocation
    #[command(alias = "get")]
    Show { name: String },
    /// Reserve capacity that no allocation holds
    Create {
        name: String,
        /// Run jobs in order of arrival, with no queues or priorities
        #[arg(long)]
        no_queues: bool,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        capacity: Holdings,
        #[command(flatten)]
        settings: Settings,
    },
    /// Give an allocation other nodes or another size
    Resize {
        name: String,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        capacity: Holdings,
    },
    /// Change an allocation's settings
    Set {
        name: String,
        /// Switch queues on or off
        #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
        queues: Option<bool>,
        #[command(flatten)]
        edit: EditFlags,
        #[command(flatten)]
        settings: Settings,
    },
    /// Give up an allocation. Only its owner may
    #[command(visible_alias = "delete")]
    Dissolve {
        name: String,
        #[command(flatten)]
        edit: EditFlags,
    },
}

#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    policies: SettingFlags,
    /// The project that pays for it
    #[arg(long)]
    project: Option<String>,
    /// The user who may dissolve it
    #[arg(long)]
    owner: Option<String>,
    /// The region that its nodes are in
    #[arg(long)]
    region: Option<String>,
    /// How long a node may be silent before its workers are lost
    #[arg(long, value_name = "TIME")]
    node_timeout: Option<Duration>,
}

impl Settings {
    fn entry(self, name: String, switch_queues_on: bool) -> AllocationEntry {
        AllocationEntry {
            name,
            workspaces: self.policies.workspaces(),
            project: self.project,
            owner: self.owner,
            region: self.region,
            node_timeout: self.node_timeout,
            queues: switch_queues_on.then(Vec::new),
            ..AllocationEntry::default()
        }
        .with(&self.policies.settings())
    }
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    match verb {
        Verb::List => list(client.get(&["allocations"]).await?, json),
        Verb::Show { name } => show(choose_allocation(&client, Some(&name)).await?, json),
        Verb::Create { name, no_queues, edit, capacity, settings } => {
            if client.get::<Vec<AllocationStatus>>(&["allocations"]).await?.iter().any(|other| other.name == name) {
                bail!("allocation `{name}` exists already; change it with `allot allocation resize` or `set`");
            }
            apply_allocation(&client, capacity.give_to(settings.entry(name, !no_queues))?, edit, json).await
        }
        Verb::Resize { name, edit, capacity } => {
            choose_allocation(&client, Some(&name)).await?;
            apply_allocation(
                &client,
                capacity.give_to(AllocationEntry { name, ..AllocationEntry::default() })?,
                edit,
                json,
            )
            .await
        }
        Verb::Set { name, queues, edit, settings } => {
            choose_allocation(&client, Some(&name)).await?;
            let entry = settings.entry(name.clone(), queues == Some(true));
            if queues != Some(false) {
                return apply_allocation(&client, entry, edit, json).await;
            }
            if serde_json::to_value(&entry)?
                != serde_json::to_value(AllocationEntry { name: name.clone(), ..Default::default() })?
            {
                bail!("`--queues off` is a change of its own; give the other settings in a second command");
            }
            apply::print(
                &client.call(Method::DELETE, &["allocations", &name, "queues"], |r| r.query(&edit.query())).await?,
                json,
            )
        }
        Verb::Dissolve { name, edit } => apply::print(
            &client.call(Method::DELETE, &["allocations", &name], |request| request.query(&edit.query())).await?,
            json,
        ),
    }
}

fn list(allocations: Vec<AllocationStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&allocations);
    }
    let row = |allocation: AllocationStatus| {
        let [gpus, cpus, memory] = output::shares(allocation.used, allocation.size);
        [
            allocation.name,
            allocation.project,
            gpus,
            cpus,
            memory,
            some_of(&allocation.nodes),
            some_of(&allocation.queues.unwrap_or_default()),
            some_of(&allocation.workspaces),
        ]
    };
    output::table(
        ["NAME", "PROJECT", "GPUS", "CPUS", "MEMORY", "NODES", "QUEUES", "WORKSPACES"],
        allocations.into_iter().map(row),
    )
}

fn show(allocation: AllocationStatus, json: bool) -> Result<()> {
    if json {
        return output::json(&allocation);
    }
    let billed: Vec<String> =
        allocation.billed.iter().map(|(currency, amount)| format!("{amount} {currency}")).collect();
    let facts = [
        ("name", allocation.name),
        ("project", allocation.project),
        ("owner", allocation.owner),
        ("region", text(&allocation.region)),
        ("nodes", allocation.nodes.join(", ")),
        ("short of its size by", text(&allocation.shortfall.map(output::size_of))),
        ("queues", allocation.queues.map_or("off".to_owned(), |queues| queues.join(", "))),
        ("workspaces", allocation.workspaces.join(", ")),
        ("limits", limits_text(&allocation.limits)?),
        ("price", text(&allocation.price)),
        ("billed so far", billed.join(", ")),
    ];
    output::fields(facts.into_iter().chain(output::share_fields(allocation.used, allocation.size)))
}
