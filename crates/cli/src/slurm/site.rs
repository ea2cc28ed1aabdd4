//! The cluster in Slurm's terms: partitions, and their nodes with features.

use allot_api::admin::{QueueStatus, WorkspaceStatus};
use allot_api::node::NodeStatus;
use allot_api::people::UserStatus;
use allot_api::status::Amounts;
use allot_core::refusal::quoted;
use anyhow::{Context, Result, ensure};

use crate::client::Client;
use crate::connect;

pub const DEFAULT_QUEUE: &str = "default";
pub const CLUSTER: &str = "allot";

/// A queue, or an allocation that has none.
#[derive(Clone, Default)]
pub struct Partition {
    pub name: String,
    pub allocation: String,
    pub queue: Option<String>,
    is_shared: bool,
    pub workspaces: Vec<String>,
    pub default_time_limit: Option<f64>,
    pub max_time_limit: Option<f64>,
}

impl From<QueueStatus> for Partition {
    fn from(queue: QueueStatus) -> Partition {
        let QueueStatus { name, allocation, kind, workspaces, default_time_limit, max_time_limit, .. } = queue;
        let is_shared = kind == "shared";
        Partition {
            queue: Some(name.clone()),
            name,
            allocation,
            is_shared,
            workspaces,
            default_time_limit,
            max_time_limit,
        }
    }
}

/// The partitions that the caller can see.
pub struct Partitions {
    pub all: Vec<Partition>,
    default: Option<usize>,
}

impl Partitions {
    pub async fn load(client: &Client, workspace: Option<&str>) -> Result<Partitions> {
        let (queues, workspaces, me): (Vec<QueueStatus>, Vec<WorkspaceStatus>, UserStatus) =
            tokio::try_join!(client.get(&["queues"]), client.get(&["workspaces"]), client.get(&["me"]))?;
        let mut all: Vec<Partition> = queues.into_iter().map(Partition::from).collect();
        for allocation in workspaces.iter().flat_map(|workspace| &workspace.allocations) {
            if all.iter().all(|partition| partition.allocation != *allocation) {
                let users = workspaces.iter().filter(|workspace| workspace.allocations.contains(allocation));
                let workspaces = users.map(|workspace| workspace.name.clone()).collect();
                all.push(Partition {
                    name: DEFAULT_QUEUE.into(),
                    allocation: allocation.clone(),
                    workspaces,
                    ..Partition::default()
                });
            }
        }
        let name =
            workspace.map(str::to_owned).or(connect::variable("ALLOT_WORKSPACE")).or(me.workspaces.first().cloned());
        let workspace = workspaces.iter().find(|it| name.as_ref().is_none_or(|name| it.name == *name));
        let default = workspace.and_then(|workspace| {
            let allocation = workspace.default_allocation.as_ref().or(workspace.allocations.first())?;
            let name = workspace.default_queue.as_deref().unwrap_or(DEFAULT_QUEUE);
            all.iter().position(|queue| queue.allocation == *allocation && queue.name == name)
        });
        Ok(Partitions { all, default })
    }

    pub fn default(&self) -> Option<&Partition> {
        self.all.get(self.default?)
    }

    /// Finds a queue by its name, or an allocation's default queue by the allocation's name.
    pub fn named(&self, name: &str) -> Option<&Partition> {
        let is_at_home = |queue: &&Partition| self.default().is_some_and(|it| it.allocation == queue.allocation);
        let queues = || self.all.iter().filter(|queue| queue.name == name);
        let of_allocation = || self.all.iter().find(|queue| queue.allocation == name && queue.name == DEFAULT_QUEUE);
        queues().find(is_at_home).or(queues().next()).or_else(of_allocation)
    }

    pub fn is_default(&self, queue: &Partition) -> bool {
        self.default().is_some_and(|default| std::ptr::eq(default, queue))
    }
}

/// Returns what a queue has of a node, less what other schedulers' pods take.
pub fn share(node: &NodeStatus, queue: &Partition) -> Option<Amounts> {
    let slices = node.slices.iter().filter(|slice| {
        slice.allocation == queue.allocation
            && (queue.is_shared || slice.queue.as_ref().is_none_or(|name| *name == queue.name))
    });
    let add =
        |a: Amounts, b: Amounts| Amounts { gpus: a.gpus + b.gpus, cpus: a.cpus + b.cpus, memory: a.memory + b.memory };
    let own = slices.map(|slice| slice.size).reduce(add)?;
    let others = node.used_by_others;
    Some(Amounts {
        gpus: own.gpus,
        cpus: own.cpus.min(node.size.cpus - others.cpus),
        memory: own.memory.min(node.size.memory.saturating_sub(others.memory)),
    })
}

/// Returns a node's features: its GPU model, the values of its labels, and the keys of those that are only flags.
pub fn features(node: &NodeStatus) -> impl Iterator<Item = &str> {
    let labels = node.labels.iter().filter(|(_, value)| *value != "false");
    let labels = labels.map(|(key, value)| if ["", "true"].contains(&&**value) { key } else { value });
    labels.chain(&node.gpu_model).map(String::as_str)
}

/// Evaluates a `--constraint`, in which `&` and `|` go from left to right.
pub fn satisfies(constraint: &str, has: &mut impl FnMut(&str) -> bool) -> Result<bool> {
    let invalid = || format!("{} is not usable; join features with & or |, and give no counts", quoted(constraint));
    // Each entry is a value so far, and whether `|` follows it.
    let mut open = vec![(true, false)];
    for piece in constraint.split_inclusive(['&', ',', '|', '(', ')', '[', ']']) {
        let feature = piece.trim_end_matches(['&', ',', '|', '(', ')', '[', ']']);
        ensure!(!feature.contains('*'), invalid());
        let join = |(value, is_or): &mut (bool, bool), next: bool| {
            *value = if *is_or { *value || next } else { *value && next }
        };
        if !feature.trim().is_empty() {
            join(open.last_mut().with_context(invalid)?, has(feature.trim()));
        }
        match &piece[feature.len()..] {
            "(" | "[" => open.push((true, false)),
            ")" | "]" => {
                let (inner, _) = open.pop().with_context(invalid)?;
                join(open.last_mut().with_context(invalid)?, inner);
            }
            operator => open.last_mut().with_context(invalid)?.1 = operator == "|",
        }
    }
    ensure!(open.len() == 1, invalid());
    Ok(open[0].0)
}
