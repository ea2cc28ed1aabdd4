//! The cluster file. With `jobs` and `events` it is also a simulation.

use std::collections::BTreeMap;

use allot_core::layout::*;
use allot_core::machine::{Device, Machine};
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
    /// A list replaces all budgets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budgets: Option<Vec<crate::budget::Budget>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sso: Option<crate::sso::SsoSettings>,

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
    /// The GPUs that are never handed out, by number or UUID. The default is the display cards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hide_gpus: Option<Words>,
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
    /// The model of each GPU, if they differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_models: Vec<String>,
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

/// A kind of node that an autoscaler can add. Its amounts are what each node has for jobs.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NodePoolEntry {
    pub name: String,
    pub max_nodes: NodeCount,
    /// The labels that its nodes have, and others do not.
    pub labels: BTreeMap<String, String>,
    pub gpus: Option<NodeGpus>,
    pub gpu_model: Option<String>,
    pub cpus: Cpus,
    pub memory: Memory,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: BTreeMap<String, Amount>,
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
        /// The kinds of node by which an autoscaler may grow it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub node_pools: Option<Vec<NodePoolEntry>>,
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
    /// Jobs fail on the node from now on, and nothing says why.
    pub node_bad: Option<String>,
    /// The node reports a fault, which ends what runs there.
    pub fault: Option<String>,
    /// This ends both.
    pub repair: Option<String>,
    /// These three are then about one of the node's GPUs.
    pub gpu: Option<u16>,
    /// How long a job runs on what is bad before it fails.
    pub fails_after: Option<Duration>,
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
            nodes: self.nodes.iter().map(NodeEntry::machines).collect::<Result<Vec<_>, _>>()?.concat(),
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
    fn machines(&self) -> Result<Vec<Machine>, Refusal> {
        if self.gpu_model.is_some() && !self.gpu_models.is_empty() {
            refuse!(Invalid, "node {} has both `gpu_model` and `gpu_models`; give one of them", quoted(&self.name));
        }
        let models = Vec::from_iter(self.gpu_model.iter().chain(&self.gpu_models).map(|it| it.trim().to_lowercase()));
        let mut machine = Machine {
            name: self.name.clone(),
            gpus: self.gpus.as_ref().map_or(0, |gpus| gpus.0),
            model: models.first().map(|model| model.as_str().into()),
            cpu: self.cpus.as_ref().map_or(AMPLE_CPU, |cpus| cpus.0),
            memory: self.memory.as_ref().map_or(AMPLE_MEMORY, |memory| memory.0),
            counters: self.resources.iter().map(|(name, amount)| (name.clone(), amount.0)).collect(),
            labels: self.labels.clone(),
            region: self.region.clone(),
            speed: self.speed.as_ref().map_or(WHOLE, |speed| speed.0),
            contention: self.contention.as_ref().map_or(0, |contention| contention.0),
            ..Machine::default()
        };
        if !self.gpu_models.is_empty() {
            if models.len() != usize::from(machine.gpus) {
                let (name, listed, gpus) = (quoted(&self.name), models.len(), machine.gpus);
                refuse!(Invalid, "node {name} has {gpus} `gpus` and {listed} `gpu_models`; list one for each GPU");
            }
            machine =
                machine.with_devices(models.into_iter().map(|model| Device { model, ..Device::default() }).collect());
        }
        Ok(match &self.count {
            None => vec![machine],
            Some(count) => {
                (1..=count.0).map(|n| Machine { name: format!("{}-{n}", self.name), ..machine.clone() }).collect()
            }
        })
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

impl From<&Size> for SizeEntry {
    fn from(size: &Size) -> SizeEntry {
        SizeEntry {
            gpus: size.gpu.map(|gpu| WholeGpus(gpu / WHOLE)),
            gpu_model: size.model.clone(),
            cpus: size.cpu.map(Cpus),
            memory: size.memory.map(Memory),
        }
    }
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
        check_entries("node_pools", self.node_pools.as_ref().map_or(0, Vec::len), limits::ENTRIES)?;
        let node_pool = |entry: &NodePoolEntry| NodePool {
            machine: Machine {
                name: entry.name.clone(),
                gpus: entry.gpus.as_ref().map_or(0, |gpus| gpus.0),
                model: entry.gpu_model.as_ref().map(|model| model.trim().to_lowercase().into()),
                cpu: entry.cpus.0,
                memory: entry.memory.0,
                counters: entry.resources.iter().map(|(name, amount)| (name.clone(), amount.0)).collect(),
                // A node without the allocation's own labels would never join it.
                labels: self
                    .node_selector
                    .iter()
                    .flatten()
                    .chain(&entry.labels)
                    .map(|(k, v)| (k.clone(), v.clone()))
                    .collect(),
                ..Machine::default()
            },
            max_nodes: entry.max_nodes.0,
        };
        Ok(AllocationSpec {
            node_pools: self.node_pools.as_ref().map(|pools| pools.iter().map(node_pool).collect()),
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
