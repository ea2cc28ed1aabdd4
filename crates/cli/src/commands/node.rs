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
    let row = |node: NodeStatus| {
        let [gpus, cpus, memory] = output::shares(node.used, node.size);
        let owners: Vec<String> =
            node.slices.iter().map(|slice| slice.queue.clone().unwrap_or(slice.allocation.clone())).collect();
        [node.name, node.state, text(&node.gpu_model), gpus, cpus, memory, some_of(&owners), some_of(&node.jobs)]
    };
    output::table(["NAME", "STATE", "MODEL", "GPUS", "CPUS", "MEMORY", "QUEUES", "JOBS"], nodes.into_iter().map(row))
}

fn show(node: NodeStatus, json: bool) -> Result<()> {
    if json {
        return output::json(&node);
    }
    let labels: Vec<String> = node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let others = node.used_by_others;
    let facts = [
        ("name", node.name),
        ("state", node.state),
        ("GPU model", text(&node.gpu_model)),
        ("region", text(&node.region)),
        ("speed", if node.speed == 1.0 { String::new() } else { three_figures(node.speed) }),
        ("measured CPU speed", text(&node.measured_speed.map(three_figures))),
        ("contention", if node.contention == 0.0 { String::new() } else { three_figures(node.contention) }),
        ("measured contention", text(&node.measured_contention.map(three_figures))),
        ("labels", labels.join(", ")),
        ("taints", node.taints.join(", ")),
        ("jobs", node.jobs.join(", ")),
        (
            "other pods",
            if others == Default::default() {
                String::new()
            } else {
                format!("GPUs {}, CPUs {}, memory {}", others.gpus, others.cpus, bytes(others.memory))
            },
        ),
    ];
    let slices = node.slices.iter().map(|slice| {
        let owner =
            slice.queue.as_ref().map_or(slice.allocation.clone(), |queue| format!("{}/{queue}", slice.allocation));
        (
            "part",
            format!("{owner}: GPUs {:?}, CPUs {}, memory {}", slice.devices, slice.size.cpus, bytes(slice.size.memory)),
        )
    });
    let ignored = if node.ignore_foreign { ", ignored" } else { "" };
    let foreign = node.foreign.iter().map(|process| match process.pid {
        0 => ("unusable", format!("GPU {}, since {}{ignored}", process.gpu, process.name)),
        pid => (
            "not ours",
            format!("process {pid} ({}) holds {} of GPU {}{ignored}", process.name, bytes(process.memory), process.gpu),
        ),
    });
    output::fields(facts.into_iter().chain(output::share_fields(node.used, node.size)).chain(slices).chain(foreign))
}
