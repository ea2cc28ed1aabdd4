//! `allot node`.

use allot_api::admin::{NodePatch, NodeStatus};
use allot_api::query::LinkQuery;
use allot_core::units::{bytes, three_figures};
use anyhow::Result;
use reqwest::Method;

use super::apply::named;
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List nodes, and how much of each is used
    #[command(alias = "ls")]
    List,
    /// Show one node, and which queue has which part of it
    #[command(alias = "get")]
    Show { name: String },
    /// Show round-trip times and bandwidths, and where each figure comes from
    Links {
        /// From this node to each other one [default: the declared links, and a sample of the rest]
        name: Option<String>,
    },
    /// Let a node finish its work and take no more
    Drain { name: String },
    /// Let a drained node take work again
    #[command(visible_alias = "resume")]
    Undrain { name: String },
    /// Change a node's settings
    Set {
        name: String,
        /// Hand out GPUs even where a process that is not ours holds them
        #[arg(long, value_name = "true|false", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, action = clap::ArgAction::Set)]
        ignore_foreign: bool,
    },
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let (name, patch) = match verb {
        Verb::List => return list(client.get(&["nodes"]).await?, json),
        Verb::Show { name } => {
            return show(named("node", &name, client.get(&["nodes"]).await?, |node: &NodeStatus| &node.name)?, json);
        }
        Verb::Links { name: from } => {
            let links =
                client.call(Method::GET, &["links"], |request| request.query(&LinkQuery { from: from.clone() }));
            return super::delays::print_links(links.await?, json);
        }
        Verb::Drain { name } => (name, NodePatch { drained: Some(true), ..NodePatch::default() }),
        Verb::Undrain { name } => (name, NodePatch { drained: Some(false), ..NodePatch::default() }),
        Verb::Set { name, ignore_foreign } => {
            (name, NodePatch { ignore_foreign: Some(ignore_foreign), ..NodePatch::default() })
        }
    };
    show(client.call(Method::PATCH, &["nodes", &name], |request| request.json(&patch)).await?, json)
}

fn list(nodes: Vec<NodeStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&nodes);
    }
    let row = |it: NodeStatus| {
        let [gpus, cpus, memory] = output::shares(it.used, it.size);
        let owners: Vec<String> =
            it.slices.iter().map(|slice| slice.queue.clone().unwrap_or(slice.allocation.clone())).collect();
        [it.name, it.state, text(&it.gpu_model), gpus, cpus, memory, some_of(&owners), some_of(&it.jobs)]
    };
    output::table(["NAME", "STATE", "MODEL", "GPUS", "CPUS", "MEMORY", "QUEUES", "JOBS"], nodes.into_iter().map(row))
}

fn show(it: NodeStatus, json: bool) -> Result<()> {
    if json {
        return output::json(&it);
    }
    let labels: Vec<String> = it.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let others = it.used_by_others;
    let facts = [
        ("name", it.name),
        ("state", it.state),
        ("GPU model", text(&it.gpu_model)),
        ("region", text(&it.region)),
        ("speed", if it.speed == 1.0 { String::new() } else { three_figures(it.speed) }),
        ("measured CPU speed", text(&it.measured_speed.map(three_figures))),
        ("contention", if it.contention == 0.0 { String::new() } else { three_figures(it.contention) }),
        ("measured contention", text(&it.measured_contention.map(three_figures))),
        ("labels", labels.join(", ")),
        ("taints", it.taints.join(", ")),
        ("jobs", it.jobs.join(", ")),
        (
            "other pods",
            if others == Default::default() {
                String::new()
            } else {
                format!("GPUs {}, CPUs {}, memory {}", others.gpus, others.cpus, bytes(others.memory))
            },
        ),
    ];
    let slices = it.slices.iter().map(|slice| {
        let owner =
            slice.queue.as_ref().map_or(slice.allocation.clone(), |queue| format!("{}/{queue}", slice.allocation));
        (
            "part",
            format!("{owner}: GPUs {:?}, CPUs {}, memory {}", slice.devices, slice.size.cpus, bytes(slice.size.memory)),
        )
    });
    let heeded = if it.ignore_foreign { ", ignored" } else { "" };
    let foreign = it.foreign.iter().map(|p| match p.pid {
        0 => ("unusable", format!("GPU {}, since {}{heeded}", p.gpu, p.name)),
        pid => ("not ours", format!("process {pid} ({}) holds {} of GPU {}{heeded}", p.name, bytes(p.memory), p.gpu)),
    });
    output::fields(facts.into_iter().chain(output::share_fields(it.used, it.size)).chain(slices).chain(foreign))
}
