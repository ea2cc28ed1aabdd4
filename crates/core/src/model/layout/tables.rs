//! The layout's tables: nodes, allocations, queues and workspaces.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use super::{BillingTerm, Policies, Price, Size};
use crate::job::{Job, Kind};
use crate::machine::Machine;
use crate::resources::{Demand, Devices, Resources, Shape};
use crate::rules::Labels;
use crate::units::WHOLE;
use crate::{AllocationId, NodeId, QueueId, Refusal, Span};

pub const DEFAULT_QUEUE: &str = "default";
pub const SHARED_QUEUE: &str = "shared";
pub const DEFAULT_NODE_TIMEOUT: Span = Span::secs(300);

/// A part of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub gpus: Devices,
    pub cpu: u64,
    pub memory: u64,
}

impl Part {
    pub fn size(&self) -> Resources {
        Resources { gpu: self.gpus.len() as u64 * WHOLE, cpu: self.cpu, memory: self.memory }
    }
}

/// A part of a node that belongs to a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub queue: QueueId,
    pub part: Part,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub machine: Machine,
    /// Whether the node was declared in a cluster file, as opposed to discovered.
    pub declared: bool,
    pub retired: bool,
    /// The node's slices, at most one for each queue.
    pub slices: Vec<Slice>,
    /// The slices that the node had when it left the cluster. They are restored if it comes back.
    pub former_slices: Vec<Slice>,
    /// The GPUs that the node has stopped reporting, each with its queue. This happens whenever its device plugin
    /// restarts.
    pub missing_gpus: Vec<(u16, QueueId)>,
}

/// A kind of node that an autoscaler can add to an allocation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePool {
    /// What each node is like. It has the pool's name, and the labels by which its nodes are known.
    pub machine: Machine,
    pub max_nodes: u32,
}

impl NodePool {
    pub fn has(&self, machine: &Machine) -> bool {
        self.machine.labels.iter().all(|(key, value)| machine.labels.get(key) == Some(value))
    }
}

/// Capacity that is billed to a project and divided among queues.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub name: String,
    pub retired: bool,
    pub project: String,
    pub owner: String,
    pub region: Option<String>,
    pub price: Option<Price>,
    /// Whether the allocation takes every free node that matches `selector`. `nodes: all` sets this with no labels.
    pub takes_new_nodes: bool,
    pub selector: Labels,
    /// The size that it is to have, if it was given one. It holds less while there are too few nodes.
    pub size: Option<Size>,
    pub node_pools: Vec<NodePool>,
    pub workspaces: BTreeSet<String>,
    pub policies: Policies,
    pub node_timeout: Span,
    /// Whether `node_timeout` was set explicitly.
    pub node_timeout_given: bool,
    /// The queue that holds whatever no custom queue does. With queues off, it is the allocation's only, unnamed queue.
    pub default_queue: QueueId,
    /// The `shared` queue, which exists only while queues are on.
    pub shared_queue: Option<QueueId>,
    /// The allocation's size and price over time.
    pub terms: Vec<BillingTerm>,
}

impl Allocation {
    /// Returns `node_timeout` if it was set explicitly. After it, even a job that may still be running is started
    /// again.
    pub fn given_node_timeout(&self) -> Option<Span> {
        Some(self.node_timeout).filter(|&timeout| self.node_timeout_given || timeout != DEFAULT_NODE_TIMEOUT)
    }

    pub fn has_queues(&self) -> bool {
        self.shared_queue.is_some()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueKind {
    #[default]
    Default,
    Custom,
    Shared,
}

impl QueueKind {
    pub fn name(self) -> &'static str {
        ["default", "custom", "shared"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    pub retired: bool,
    pub allocation: AllocationId,
    pub kind: QueueKind,
    /// The size that a custom queue is to have, if it was given one. It holds less while there are too few nodes.
    pub size: Option<Size>,
    /// The workspaces granted a custom queue.
    pub workspaces: BTreeSet<String>,
    /// The queue's overrides of its allocation's policies.
    pub policies: Policies,
}

/// Where one kind of work goes when it names no allocation or queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defaults {
    pub allocation: Option<String>,
    pub queue: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    pub jobs: Defaults,
    pub notebooks: Defaults,
}

impl Workspace {
    pub fn defaults(&self, kind: Kind) -> &Defaults {
        match kind {
            Kind::Job => &self.jobs,
            Kind::Notebook => &self.notebooks,
        }
    }
}

/// A link between two sites, as the cluster file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub from: String,
    pub to: String,
    pub rtt_micros: Option<u64>,
    pub bits_per_second: Option<u64>,
}

/// A named worker size.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InstanceType {
    pub gpu: Option<u64>,
    pub cpu: Option<u64>,
    pub memory: Option<u64>,
    pub models: Vec<String>,
}

/// The cluster's configuration: its nodes, and how they are divided among allocations and queues.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub allocations: Vec<Allocation>,
    pub queues: Vec<Queue>,
    pub workspaces: BTreeMap<String, Workspace>,
    pub instance_types: BTreeMap<String, InstanceType>,
    pub links: Vec<Link>,
    /// The site that images come from.
    pub registry: Option<String>,
}

macro_rules! table {
    ($id:ident, $row:ident, $field:ident) => {
        impl Index<$id> for Layout {
            type Output = $row;
            fn index(&self, id: $id) -> &$row {
                &self.$field[id.index()]
            }
        }

        impl IndexMut<$id> for Layout {
            fn index_mut(&mut self, id: $id) -> &mut $row {
                &mut self.$field[id.index()]
            }
        }

        impl Layout {
            /// Returns the rows that are not retired, each with its id.
            pub fn $field(&self) -> impl Iterator<Item = ($id, &$row)> + Clone {
                (0..).map($id).zip(&self.$field).filter(|(_, row)| !row.retired)
            }
        }
    };
}

table!(NodeId, Node, nodes);
table!(AllocationId, Allocation, allocations);
table!(QueueId, Queue, queues);

fn find<'a, T>(noun: &str, name: &str, rows: impl Iterator<Item = (T, &'a str)> + Clone) -> Result<T, Refusal> {
    let found = rows.clone().find(|&(_, known)| known == name);
    found.map(|(id, _)| id).ok_or_else(|| Refusal::unknown(noun, name, rows.map(|(_, known)| known)))
}

impl Layout {
    /// Returns the ids of all nodes, including retired ones, on which jobs may still be stopping. The iterator borrows
    /// nothing, so the layout may change while it is in use.
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// Returns a filter for whether a node's labels and taints admit a worker. A class of nodes does not show those.
    pub fn selected_by<'a>(&'a self, shape: &'a Shape) -> impl Fn(NodeId, &Demand) -> bool {
        |node, demand| self[node].machine.is_selected(shape, demand)
    }

    /// Whether this layout has a job's queue and nodes. A layout that is older than the job may not.
    pub fn knows(&self, job: &Job) -> bool {
        let mut workers = job.attempts.iter().flat_map(|attempt| &attempt.workers);
        job.spec.queue.index() < self.queues.len()
            && workers.all(|worker| worker.placement.node.index() < self.nodes.len())
    }

    pub fn node_named(&self, name: &str) -> Result<NodeId, Refusal> {
        find("node", name, self.nodes().map(|(id, node)| (id, &*node.machine.name)))
    }

    pub fn allocation_named(&self, name: &str) -> Result<AllocationId, Refusal> {
        find("allocation", name, self.allocations().map(|(id, allocation)| (id, &*allocation.name)))
    }

    pub fn queue_named(&self, allocation: AllocationId, name: &str) -> Result<QueueId, Refusal> {
        if !self[allocation].has_queues() {
            let allocation = &self[allocation].name;
            let name = crate::refusal::quoted(name);
            crate::refuse!(
                Invalid,
                "allocation `{allocation}` has no queues, so there is no queue {name}; leave the queue out, or \
                 switch queues on with `allot allocation set {allocation} --queues on`"
            );
        }
        find("queue", name, self.queues_of(allocation).map(|(id, queue)| (id, &*queue.name)))
    }

    pub fn workspace_named(&self, name: &str) -> Result<&Workspace, Refusal> {
        let known = || self.workspaces.keys().map(String::as_str);
        self.workspaces.get(name).ok_or_else(|| Refusal::unknown("workspace", name, known()))
    }

    pub fn queues_of(&self, allocation: AllocationId) -> impl Iterator<Item = (QueueId, &Queue)> + Clone {
        self.queues().filter(move |(_, queue)| queue.allocation == allocation)
    }

    pub fn allocation_of(&self, queue: QueueId) -> &Allocation {
        &self[self[queue].allocation]
    }

    /// Returns the allocations that a workspace is bound to.
    pub fn bindings<'a>(&'a self, workspace: &'a str) -> impl Iterator<Item = (AllocationId, &'a Allocation)> {
        self.allocations().filter(move |(_, allocation)| allocation.workspaces.contains(workspace))
    }

    pub fn may_use(&self, workspace: &str, queue: QueueId) -> bool {
        let row = &self[queue];
        !row.retired
            && self[row.allocation].workspaces.contains(workspace)
            && (row.kind != QueueKind::Custom || row.workspaces.contains(workspace))
    }

    /// Whether a queue's jobs may run on `owner`'s capacity.
    pub fn reaches(&self, queue: QueueId, owner: QueueId) -> bool {
        let row = &self[queue];
        queue == owner || (row.kind == QueueKind::Shared && !row.retired && row.allocation == self[owner].allocation)
    }

    /// Returns the queues whose jobs may run on a node. `shared` may appear more than once.
    pub fn queues_on(&self, node: NodeId) -> impl Iterator<Item = QueueId> {
        let owners = self[node].slices.iter().map(|slice| slice.queue);
        owners.flat_map(|owner| [Some(owner), self.allocation_of(owner).shared_queue]).flatten()
    }

    /// Returns the capacity that a queue's jobs may run on, node by node.
    pub fn parts(&self, queue: QueueId) -> impl Iterator<Item = (NodeId, &Part)> {
        self.nodes().flat_map(move |(id, node)| {
            node.slices.iter().filter(move |slice| self.reaches(queue, slice.queue)).map(move |slice| (id, &slice.part))
        })
    }

    pub fn queue_size(&self, queue: QueueId) -> Resources {
        self.parts(queue).map(|(_, part)| part.size()).sum()
    }

    pub fn allocation_size(&self, allocation: AllocationId) -> Resources {
        let slices = self.nodes.iter().flat_map(|node| &node.slices);
        slices.filter(|slice| self[slice.queue].allocation == allocation).map(|slice| slice.part.size()).sum()
    }

    /// Returns the size that a queue is to have. That of `default` is what its allocation's size leaves.
    pub fn stated_size(&self, queue: QueueId) -> Option<Size> {
        if self[queue].kind != QueueKind::Default {
            return self[queue].size.clone();
        }
        let whole = self.allocation_of(queue).size.clone()?;
        let custom = self.queues_of(self[queue].allocation).filter(|(_, row)| row.kind == QueueKind::Custom);
        let due = |(id, row): (QueueId, &Queue)| {
            let held = self.queue_size(id);
            held + row.size.as_ref().map(|size| size.beyond(held)).unwrap_or_default()
        };
        Some(whole.changed_by(Resources::default(), custom.map(due).sum()))
    }

    /// Returns what a queue lacks of its stated size, if anything.
    pub fn shortfall(&self, queue: QueueId) -> Option<Size> {
        self.stated_size(queue)?.shortfall(self.queue_size(queue))
    }

    /// Returns a queue's name for a message. With queues off, it names the allocation.
    pub fn title(&self, queue: QueueId) -> String {
        match self.allocation_of(queue) {
            allocation if allocation.has_queues() => format!("queue `{}`", self[queue].name),
            allocation => format!("allocation `{}`", allocation.name),
        }
    }
}
