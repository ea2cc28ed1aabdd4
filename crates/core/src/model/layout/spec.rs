//! What a cluster file asks for. Whatever is `None` or left out stays as it is.

use std::collections::BTreeMap;

use super::{Defaults, InstanceType, Link, NodePool, Policies, Price, Size};
use crate::Span;
use crate::machine::Machine;
use crate::rules::Labels;

#[derive(Clone, Debug, Default)]
pub struct ClusterSpec {
    pub nodes: Vec<Machine>,
    pub links: Option<Vec<Link>>,
    pub registry: Option<String>,
    pub instance_types: BTreeMap<String, InstanceType>,
    pub allocations: Vec<AllocationSpec>,
    pub workspaces: Vec<WorkspaceSpec>,
}

impl ClusterSpec {
    pub fn is_empty(&self) -> bool {
        let ClusterSpec { nodes, links, registry, instance_types, allocations, workspaces } = self;
        nodes.len() + instance_types.len() + allocations.len() + workspaces.len() == 0
            && links.is_none()
            && registry.is_none()
    }
}

/// The ways to give the capacity of an allocation or a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Capacity {
    /// Every node that has these labels, now or later.
    Labelled(Labels),
    Nodes(Vec<String>),
    Size(Size),
}

impl Capacity {
    pub const ALL: Capacity = Capacity::Labelled(Labels::new());
}

#[derive(Clone, Debug, Default)]
pub struct AllocationSpec {
    pub name: String,
    pub capacity: Option<Capacity>,
    pub project: Option<String>,
    pub owner: Option<String>,
    pub region: Option<String>,
    pub price: Option<Price>,
    pub workspaces: Option<Vec<String>>,
    pub policies: Policies,
    pub node_timeout: Option<Span>,
    pub node_pools: Option<Vec<NodePool>>,
    /// Any `Some`, even of an empty list, switches queues on.
    pub queues: Option<Vec<QueueSpec>>,
}

#[derive(Clone, Debug, Default)]
pub struct QueueSpec {
    pub name: String,
    pub capacity: Option<Capacity>,
    /// The queue that this one trades capacity with, if that is not `default`.
    pub from: Option<String>,
    pub workspaces: Option<Vec<String>>,
    pub policies: Policies,
}

/// A workspace's defaults. An empty allocation or queue name clears that default.
#[derive(Clone, Debug, Default)]
pub struct WorkspaceSpec {
    pub name: String,
    pub jobs: Defaults,
    pub notebooks: Defaults,
}
