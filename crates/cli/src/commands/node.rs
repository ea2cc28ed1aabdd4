//! `allot node`.

use allot_api::node::{NodePatch, NodeStatus, QuarantineRequest, QuarantineStatus};
use allot_api::query::LinkQuery;
use allot_core::units::{bytes, three_figures};
use anyhow::Result;
use reqwest::Method;

use super::apply::named;
use super::jobs::moment;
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
    /// Keep new work off a node or a GPU, until it is released
    Quarantine {
        name: String,
        /// Only this GPU
        #[arg(long, value_name = "N")]
        gpu: Option<u16>,
        /// Why; those who wait for it are shown this
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// End a quarantine or a probation
    Release {
        name: String,
        /// Only that of this GPU [default: those of the node, and of its GPUs that report no fault]
        #[arg(long, value_name = "N")]
        gpu: Option<u16>,
    },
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
    let post = async |name: &str, verb: &str, body: QuarantineRequest| {
        show(client.call(Method::POST, &["nodes", name, verb], |request| request.json(&body)).await?, json)
    };
    let (name, patch) = match verb {
        Verb::Quarantine { name, gpu, reason } => {
            return post(&name, "quarantine", QuarantineRequest { gpu, reason }).await;
        }
        Verb::Release { name, gpu } => return post(&name, "release", QuarantineRequest { gpu, reason: None }).await,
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

/// Returns a node's state, with what is quarantined or on probation: `ready, GPU 2 quarantined`.
fn state(node: &NodeStatus) -> String {
    let part = |QuarantineStatus { gpu, state, .. }: &QuarantineStatus| {
        let state = if state == "probation" { "on probation" } else { state };
        gpu.map_or_else(|| state.to_owned(), |gpu| format!("GPU {gpu} {state}"))
    };
    let parts = node.quarantines.iter().map(part).filter(|part| *part != node.state);
    [node.state.clone()].into_iter().chain(parts).collect::<Vec<_>>().join(", ")
}

fn quarantine_field(quarantine: &QuarantineStatus) -> (&'static str, String) {
    let hardware = quarantine.gpu.map_or("the node".to_owned(), |gpu| format!("GPU {gpu}"));
    let until = match quarantine.until {
        Some(until) => moment(until),
        None if quarantine.source == "fault" => "the fault clears".to_owned(),
        None => "it is released".to_owned(),
    };
    let label = if quarantine.state == "probation" { "probation" } else { "quarantined" };
    (label, format!("{hardware}, from {} until {until}: {}", moment(quarantine.since), quarantine.cause))
}

fn list(nodes: Vec<NodeStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&nodes);
    }
    let row = |node: NodeStatus| {
        let [gpus, cpus, memory] = output::shares(node.used, node.size);
        let owners: Vec<String> =
            node.slices.iter().map(|slice| slice.queue.clone().unwrap_or(slice.allocation.clone())).collect();
        [
            node.name.clone(),
            state(&node),
            text(&node.gpu_model),
            gpus,
            cpus,
            memory,
            some_of(&owners),
            some_of(&node.jobs),
        ]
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
        ("name", node.name.clone()),
        ("state", state(&node)),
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
        0 => ("fault", format!("GPU {}: {}", process.gpu, process.name)),
        pid => (
            "not ours",
            format!("process {pid} ({}) holds {} of GPU {}{ignored}", process.name, bytes(process.memory), process.gpu),
        ),
    });
    let devices = node.devices.iter().map(|device| {
        let name = format!("{} {} {}", device.gpu, device.model, text(&device.uuid));
        let has_gone = device.hidden && device.model.is_empty();
        let name = if has_gone { format!("{} is no longer in the machine", device.gpu) } else { name };
        (if device.hidden && !has_gone { "hidden GPU" } else { "GPU" }, name.trim_end().to_owned())
    });
    let lists = slices.chain(devices).chain(foreign).chain(node.quarantines.iter().map(quarantine_field));
    output::fields(facts.into_iter().chain(output::share_fields(node.used, node.size)).chain(lists))
}
