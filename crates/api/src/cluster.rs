//! The cluster file. With `jobs` and `events` it is also a simulation.

use std::collections::BTreeMap;

use allot_core::layout::*;
use allot_core::machine::Machine;
use allot_core::refusal::quoted;
use allot_core::units::WHOLE;
use allot_core::{Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::job::{SimulatedJob, models};
use crate::kubernetes::KubernetesSettings;
use crate::limits;
use crate::notebook::NotebookSettings;
use crate::notify::NotifySettings;
use crate::settings::with_settings;
use crate::value::*;

/// The configuration of a cluster: its nodes, allocations, workspaces and executor settings.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterFile {
    /// Pretend nodes, in place of the discovered one.
    pub nodes: Vec<NodeEntry>,
    pub links: Option<Vec<LinkEntry>>,
    /// The node or site that images come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry: Option<String>,
    pub instance_types: BTreeMap<String, InstanceTypeEntry>,
    pub allocations: Vec<AllocationEntry>,
    pub workspaces: Vec<WorkspaceEntry>,
    pub local: LocalSettings,
    #[serde(skip_serializing_if = "is_unset")]
    pub kubernetes: KubernetesSettings,
    #[serde(skip_serializing_if = "is_unset")]
    pub notebooks: NotebookSettings,
    #[serde(skip_serializing_if = "is_unset")]
    pub retention: Retention,
    #[serde(skip_serializing_if = "is_unset")]
    pub notify: NotifySettings,

    // The rest belongs to simulations, and a server refuses it.
    #[schema(ignore, value_type = Object)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<SimulatedJob>,
    #[schema(ignore, value_type = Object)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<EventEntry>,
    #[schema(ignore)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Duration>,
}

fn is_unset<T: Default + PartialEq>(settings: &T) -> bool {
    *settings == T::default()
}

/// How long jobs and logs are kept after a job ends. The default is forever.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// How long jobs are kept. Removing a job also removes its logs, but its use stays in the bills.
    pub jobs: Option<Lifetime>,
    pub logs: Option<Lifetime>,
}

/// Settings of the local executor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LocalSettings {
    /// The container runtime for jobs that have an `image`.
    pub container_runtime: Option<Runtime>,
    /// The log size limit for each worker of each attempt.
    pub log_limit: Option<Bytes>,
    /// The folder that each workspace's jobs and notebooks share, by workspace. An empty path clears the entry.
    #[serde(skip_serializing_if = "is_unset")]
    pub storage: BTreeMap<String, String>,
}

/// A pretend node, or several identical ones.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeEntry {
    pub name: String,
    /// The number of nodes to create, named `NAME-1` to `NAME-count`.
    pub count: Option<NodeCount>,
    pub gpus: Option<NodeGpus>,
    pub gpu_model: Option<String>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    #[serde(default)]
    pub resources: BTreeMap<String, Amount>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub region: Option<String>,
    pub speed: Option<Speed>,
    /// How much longer a worker takes when other workers use all the node's CPUs: 0.3 means 30% longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contention: Option<Contention>,
}

/// The round-trip time and bandwidth between two nodes or sites.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkEntry {
    /// A node, or a site such as `rack=r1`.
    pub from: String,
    pub to: String,
    pub rtt: Option<Latency>,
    pub bandwidth: Option<Bandwidth>,
}

/// A named worker size that jobs can request with `instance_type`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InstanceTypeEntry {
    pub gpus: Option<Gpus>,
    pub gpu_model: Option<Words>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
}

/// An amount of capacity. Omitted CPUs and memory are assigned in proportion to the rest.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SizeEntry {
    pub gpus: Option<WholeGpus>,
    pub gpu_model: Option<String>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceEntry {
    pub currency: String,
    pub gpu_hour: Option<Money>,
    pub cpu_hour: Option<Money>,
}

with_settings! {
    pub struct AllocationEntry {
        pub name: String,
        /// `all`, or a list of names.
        pub nodes: Option<Words>,
        /// Selects every node that has these labels, including nodes that join later.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub node_selector: Option<BTreeMap<String, String>>,
        pub size: Option<SizeEntry>,
        pub project: Option<String>,
        pub owner: Option<String>,
        pub region: Option<String>,
        pub price: Option<PriceEntry>,
        pub workspaces: Option<Words>,
        /// How long a node may be silent before its workers are lost.
        pub node_timeout: Option<Duration>,
        /// The allocation's queues. Setting this key, even to an empty list, switches queues on.
        pub queues: Option<Vec<QueueEntry>>,
    }
}

with_settings! {
    pub struct QueueEntry {
        pub name: String,
        pub nodes: Option<Words>,
        pub size: Option<SizeEntry>,
        /// The queue that gives or receives capacity when this queue is created or resized. The default is `default`.
        pub from: Option<String>,
        pub workspaces: Option<Words>,
    }
}

/// A workspace, and where its jobs and notebooks go by default. An empty string clears a default.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkspaceEntry {
    pub name: String,
    pub default_allocation: Option<String>,
    pub default_queue: Option<String>,
    pub notebook_allocation: Option<String>,
    pub notebook_queue: Option<String>,
}

/// Something that happens in a simulation. Each entry does one thing.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EventEntry {
    pub at: Option<Duration>,
    pub node_down: Option<String>,
    pub node_up: Option<String>,
    pub drain: Option<String>,
    pub undrain: Option<String>,
    pub cancel: Option<String>,
    pub hold: Option<String>,
    pub release: Option<String>,
    pub apply: Option<Box<ClusterFile>>,
    pub prune: bool,
    pub force: bool,
}

/// A pretend node that sets no CPUs or memory gets these large amounts, so that only GPUs limit placement.
const AMPLE_CPU: u64 = 1024 * WHOLE;
const AMPLE_MEMORY: u64 = 16 << 40;

impl ClusterFile {
    pub fn spec(&self) -> Result<ClusterSpec, Refusal> {
        let count: u64 = self.nodes.iter().map(|node| node.count.as_ref().map_or(1, |count| count.0.into())).sum();
        check_entries("nodes", count as usize, limits::NODES as usize)?;
        check_entries("allocations", self.allocations.len(), limits::ENTRIES)?;
        let link = |entry: &LinkEntry| Link {
            from: entry.from.clone(),
            to: entry.to.clone(),
            rtt_micros: entry.rtt.as_ref().map(|rtt| rtt.0),
            bits_per_second: entry.bandwidth.as_ref().map(|bandwidth| bandwidth.0),
        };
        let instance_type = |entry: &InstanceTypeEntry| InstanceType {
            gpu: entry.gpus.as_ref().map(|gpus| gpus.0),
            cpu: entry.cpus.as_ref().map(|cpus| cpus.0),
            memory: entry.memory.as_ref().map(|memory| memory.0),
            models: models(&entry.gpu_model),
        };
        let workspace = |entry: &WorkspaceEntry| WorkspaceSpec {
            name: entry.name.clone(),
            jobs: Defaults { allocation: entry.default_allocation.clone(), queue: entry.default_queue.clone() },
            notebooks: Defaults { allocation: entry.notebook_allocation.clone(), queue: entry.notebook_queue.clone() },
        };
        Ok(ClusterSpec {
            nodes: self.nodes.iter().flat_map(NodeEntry::machines).collect(),
            links: self.links.as_ref().map(|links| links.iter().map(link).collect()),
            registry: self.registry.clone(),
            instance_types: self
                .instance_types
                .iter()
                .map(|(name, entry)| (name.clone(), instance_type(entry)))
                .collect(),
            allocations: self.allocations.iter().map(AllocationEntry::spec).collect::<Result<_, _>>()?,
            workspaces: self.workspaces.iter().map(workspace).collect(),
        })
    }

    pub fn refuse_simulation_keys(&self) -> Result<(), Refusal> {
        let used =
            [("jobs", !self.jobs.is_empty()), ("events", !self.events.is_empty()), ("until", self.until.is_some())];
        match used.iter().find(|(_, is_used)| *is_used) {
            Some((key, _)) => {
                refuse!(Invalid, "`{key}` belongs at the top of a simulation; remove it, or use `allot sim run`")
            }
            None => Ok(()),
        }
    }
}

impl NodeEntry {
    fn machines(&self) -> Vec<Machine> {
        let machine = Machine {
            name: self.name.clone(),
            gpus: self.gpus.as_ref().map_or(0, |gpus| gpus.0),
            model: self.gpu_model.as_ref().map(|model| model.trim().to_lowercase().into()),
            cpu: self.cpus.as_ref().map_or(AMPLE_CPU, |cpus| cpus.0),
            memory: self.memory.as_ref().map_or(AMPLE_MEMORY, |memory| memory.0),
            counters: self.resources.iter().map(|(name, amount)| (name.clone(), amount.0)).collect(),
            labels: self.labels.clone(),
            region: self.region.clone(),
            speed: self.speed.as_ref().map_or(WHOLE, |speed| speed.0),
            contention: self.contention.as_ref().map_or(0, |contention| contention.0),
            ..Machine::default()
        };
        match &self.count {
            None => vec![machine],
            Some(count) => {
                (1..=count.0).map(|n| Machine { name: format!("{}-{n}", self.name), ..machine.clone() }).collect()
            }
        }
    }
}

fn capacity(name: &str, nodes: &Option<Words>, size: &Option<SizeEntry>) -> Result<Option<Capacity>, Refusal> {
    Ok(match (nodes, size) {
        (Some(_), Some(_)) => refuse!(Invalid, "{} has both `nodes` and a `size`; keep one", quoted(name)),
        (Some(Words::One(all)), None) if all.eq_ignore_ascii_case("all") => Some(Capacity::ALL),
        (Some(names), None) => Some(Capacity::Nodes(names.as_slice().to_vec())),
        (None, Some(SizeEntry { gpus: None, cpus: None, .. })) => {
            refuse!(Invalid, "the `size` of {} has no `gpus` or `cpus`; give one or both", quoted(name))
        }
        (None, Some(size)) => Some(Capacity::Size(Size {
            gpu: size.gpus.as_ref().map(|gpus| gpus.0 * WHOLE),
            cpu: size.cpus.as_ref().map(|cpus| cpus.0),
            memory: size.memory.as_ref().map(|memory| memory.0),
            model: size.gpu_model.as_ref().map(|model| model.trim().to_lowercase()),
        })),
        (None, None) => None,
    })
}

impl AllocationEntry {
    pub fn spec(&self) -> Result<AllocationSpec, Refusal> {
        check_entries("queues", self.queues.as_ref().map_or(0, Vec::len), limits::ENTRIES)?;
        let price = |entry: &PriceEntry| {
            if entry.currency.len() != 3 || !entry.currency.bytes().all(|letter| letter.is_ascii_alphabetic()) {
                refuse!(Invalid, "{} is not a currency; write three letters, such as USD", quoted(&entry.currency));
            }
            let [gpu_hour, cpu_hour] =
                [&entry.gpu_hour, &entry.cpu_hour].map(|money| money.as_ref().map_or(0, |money| money.0));
            Ok::<_, Refusal>(Price { currency: entry.currency.to_uppercase(), gpu_hour, cpu_hour })
        };
        let capacity = match (capacity(&self.name, &self.nodes, &self.size)?, &self.node_selector) {
            (Some(_), Some(_)) => {
                refuse!(Invalid, "{} has a `node_selector` beside `nodes` or a `size`; keep one", quoted(&self.name))
            }
            (capacity, labels) => capacity.or(labels.clone().map(Capacity::Labelled)),
        };
        Ok(AllocationSpec {
            name: self.name.clone(),
            capacity,
            project: self.project.clone(),
            owner: self.owner.clone(),
            region: self.region.clone(),
            price: self.price.as_ref().map(price).transpose()?,
            workspaces: self.workspaces.as_ref().map(|names| names.as_slice().to_vec()),
            policies: self.settings().spec()?,
            node_timeout: self.node_timeout.as_ref().map(|timeout| timeout.0),
            queues: self.queues.as_ref().map(|queues| queues.iter().map(QueueEntry::spec).collect()).transpose()?,
        })
    }
}

impl QueueEntry {
    fn spec(&self) -> Result<QueueSpec, Refusal> {
        Ok(QueueSpec {
            name: self.name.clone(),
            capacity: capacity(&self.name, &self.nodes, &self.size)?,
            from: self.from.clone(),
            workspaces: self.workspaces.as_ref().map(|names| names.as_slice().to_vec()),
            policies: self.settings().spec()?,
        })
    }
}
