//! Applying a cluster spec. Capacity is released before it is taken, so one file can swap nodes between owners.

use std::collections::{BTreeMap, BTreeSet};

use super::transfer::{Dimension, Owner};
use super::{Editor, check_name, check_unique};
use crate::job::Kind;
use crate::layout::*;
use crate::machine::Machine;
use crate::network::Topology;
use crate::refusal::Mention;
use crate::rules::Labels;
use crate::{AllocationId, NodeId, QueueId, Refusal};
use crate::{RefusalKind, refuse};

/// A statement that an allocation or a custom queue should have some capacity.
struct Want<'a> {
    /// The queue itself, or the allocation's `default`.
    receiver: QueueId,
    counterpart: Owner,
    capacity: &'a Capacity,
    nodes: BTreeSet<NodeId>,
    title: String,
}

impl Editor<'_> {
    pub(super) fn apply(&mut self, spec: &ClusterSpec, prune: bool) -> Result<(), Refusal> {
        check_unique("allocation", spec.allocations.iter().map(|allocation| &allocation.name))?;
        check_unique("workspace", spec.workspaces.iter().map(|workspace| &workspace.name))?;
        self.declare_nodes(&spec.nodes, prune)?;
        self.adopt_discovered();
        if prune {
            self.prune(spec)?;
        }
        let node_ids: BTreeMap<String, NodeId> =
            self.layout.nodes().map(|(id, node)| (node.machine.name.clone(), id)).collect();
        let (mut allocations, mut queues, everything) = (Vec::new(), Vec::new(), Capacity::ALL);
        for allocation in &spec.allocations {
            let (id, is_new) = self.describe_allocation(allocation)?;
            if let Some(capacity) = allocation.capacity.as_ref().or(is_new.then_some(&everything)) {
                let selector = if let Capacity::Labelled(labels) = capacity { Some(labels.clone()) } else { None };
                (self.layout[id].takes_new_nodes, self.layout[id].selector) =
                    (selector.is_some(), selector.unwrap_or_default());
                allocations.push(self.want(self.layout[id].default_queue, None, capacity, &node_ids)?);
            }
            let stated = allocation.queues.as_deref().unwrap_or_default();
            let ids: Vec<QueueId> =
                stated.iter().map(|queue| self.describe_queue(id, queue)).collect::<Result<_, _>>()?;
            for (queue, id) in stated.iter().zip(ids) {
                let Some(capacity) = &queue.capacity else { continue };
                queues.push(self.want(id, Some(self.counterpart(id, queue.from.as_deref())?), capacity, &node_ids)?);
            }
        }
        queues.iter().chain(&allocations).try_for_each(|want| self.release(want))?;
        self.take(&allocations)?;
        self.settle_regions();
        self.take_new_nodes();
        self.take(&queues)?;
        // A stated size is final, even for a queue that another has just taken from.
        queues.iter().try_for_each(|want| self.resize(want, true))?;
        if prune {
            self.prune_workspaces(spec);
        }
        self.describe_the_rest(spec)?;
        // A misspelt name would silently leave a team without its share or its limit.
        let stated = spec.allocations.iter().flat_map(|allocation| {
            allocation.queues.iter().flatten().map(|queue| &queue.policies).chain([&allocation.policies])
        });
        stated.flat_map(Policies::workspaces).try_for_each(|name| self.layout.workspace_named(name).map(drop))
    }

    fn prune(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        let present: Vec<AllocationId> = self.layout.allocations().map(|(id, _)| id).collect();
        for id in present {
            match spec.allocations.iter().find(|stated| stated.name == self.layout[id].name).map(|a| &a.queues) {
                None => self.dissolve(id)?,
                Some(None) => self.switch_queues_off(id),
                Some(Some(kept)) => {
                    let custom = self.layout.queues_of(id).filter(|(_, queue)| queue.kind == QueueKind::Custom);
                    let left_out = custom.filter(|(_, queue)| !kept.iter().any(|stated| stated.name == queue.name));
                    for queue in left_out.map(|(id, _)| id).collect::<Vec<_>>() {
                        self.retire_queue(queue, Some(self.layout[id].default_queue));
                    }
                }
            }
        }
        // What is left is stated afresh by the rest of the file.
        for row in &mut self.layout.allocations {
            (row.policies, row.node_timeout, row.states_node_timeout) =
                (Policies::default(), DEFAULT_NODE_TIMEOUT, false);
        }
        self.layout.queues.iter_mut().for_each(|row| row.policies = Policies::default());
        self.layout.workspaces.values_mut().for_each(|row| *row = Workspace::default());
        self.layout.instance_types.clear();
        self.layout.links.clear();
        self.layout.registry = None;
        Ok(())
    }

    fn prune_workspaces(&mut self, spec: &ClusterSpec) {
        let layout = &self.layout;
        let bound = layout.allocations().flat_map(|(_, row)| &row.workspaces);
        let in_use: BTreeSet<String> =
            bound.chain(layout.queues().flat_map(|(_, row)| &row.workspaces)).cloned().collect();
        self.layout
            .workspaces
            .retain(|name, _| in_use.contains(name) || spec.workspaces.iter().any(|w| w.name == *name));
    }

    fn describe_allocation(&mut self, spec: &AllocationSpec) -> Result<(AllocationId, bool), Refusal> {
        check_name("allocation", &spec.name)?;
        check_unique("queue", spec.queues.iter().flatten().map(|queue| &queue.name))?;
        for (noun, name) in [("project", &spec.project), ("user", &spec.owner), ("region", &spec.region)] {
            name.iter().try_for_each(|name| check_name(noun, name))?;
        }
        let at = self.layout.allocations.iter().position(|row| row.name == spec.name).unwrap_or_else(|| {
            self.layout.allocations.push(Allocation { retired: true, ..Allocation::default() });
            self.layout.allocations.len() - 1
        });
        let id = AllocationId(at as u32);
        let is_new = self.layout[id].retired;
        if is_new {
            self.layout[id] = Allocation {
                name: spec.name.clone(),
                project: "default".to_owned(),
                owner: self.user.to_owned(),
                node_timeout: DEFAULT_NODE_TIMEOUT,
                default_queue: self.ensure_queue(id, DEFAULT_QUEUE, QueueKind::Default),
                terms: std::mem::take(&mut self.layout[id].terms),
                ..Allocation::default()
            };
        }
        if spec.queues.is_some() {
            self.layout[id].shared_queue = Some(self.ensure_queue(id, SHARED_QUEUE, QueueKind::Shared));
        }
        // Unless the bindings are stated, a grant brings one, since it would be of no use without.
        let mut bound: Vec<String> =
            spec.queues.iter().flatten().flat_map(|queue| queue.workspaces.iter().flatten()).cloned().collect();
        bound.extend(self.layout[id].workspaces.iter().cloned());
        bound.extend((is_new && bound.is_empty()).then(|| "default".to_owned()));
        self.layout[id].workspaces = self.name_workspaces(spec.workspaces.as_ref().unwrap_or(&bound))?;
        let row = &mut self.layout[id];
        row.project = spec.project.as_ref().unwrap_or(&row.project).clone();
        row.owner = spec.owner.as_ref().unwrap_or(&row.owner).clone();
        row.region = spec.region.clone().or(row.region.take());
        row.price = spec.price.clone().or(row.price.take());
        row.node_timeout = spec.node_timeout.unwrap_or(row.node_timeout);
        row.states_node_timeout |= spec.node_timeout.is_some();
        crate::policy::check_names(&spec.policies)?;
        row.policies.override_with(&spec.policies, &format!("allocation `{}`", spec.name))?;
        Ok((id, is_new))
    }

    fn ensure_queue(&mut self, allocation: AllocationId, name: &str, kind: QueueKind) -> QueueId {
        let queues = &mut self.layout.queues;
        let fresh = Queue { name: name.to_owned(), allocation, kind, ..Queue::default() };
        let at = queues.iter().position(|row| row.allocation == allocation && row.name == name).unwrap_or(queues.len());
        match queues.get_mut(at) {
            None => queues.push(fresh),
            Some(row) if row.retired => *row = fresh,
            Some(_) => {}
        }
        QueueId(at as u32)
    }

    fn describe_queue(&mut self, allocation: AllocationId, spec: &QueueSpec) -> Result<QueueId, Refusal> {
        let name = &spec.name;
        check_name("queue", name)?;
        if spec.capacity.is_none() && self.layout.queue_named(allocation, name).is_err() {
            refuse!(Invalid, "new queue `{name}` has no capacity; give it `nodes` or a `size`");
        }
        let id = self.ensure_queue(allocation, name, QueueKind::Custom);
        let kind = self.layout[id].kind;
        match kind {
            QueueKind::Shared if spec.capacity.is_some() => {
                refuse!(
                    Invalid,
                    "queue `shared` is whatever the others are not using and cannot be resized; resize another"
                )
            }
            QueueKind::Default if spec.capacity.is_some() => {
                refuse!(
                    Invalid,
                    "queue `default` is all that no custom queue holds; resize a custom queue or the allocation"
                )
            }
            _ if kind != QueueKind::Custom && spec.workspaces.is_some() => {
                refuse!(Invalid, "queue `{name}` is open to every bound workspace; list `workspaces` on the allocation")
            }
            _ => {}
        }
        if let Some(names) = &spec.workspaces {
            self.layout[id].workspaces = self.name_workspaces(names)?;
        }
        for &priority in spec.policies.priorities.iter().flatten() {
            self.layout.check_priority_kind(id, priority)?;
        }
        crate::policy::check_names(&spec.policies)?;
        self.layout[id].policies.override_with(&spec.policies, &format!("queue `{name}`"))?;
        Ok(id)
    }

    fn want<'a>(
        &self,
        receiver: QueueId,
        counterpart: Owner,
        capacity: &'a Capacity,
        node_ids: &BTreeMap<String, NodeId>,
    ) -> Result<Want<'a>, Refusal> {
        let allocation = self.layout.allocation_of(receiver);
        let title = match counterpart {
            Some(_) => format!("queue `{}`", self.layout[receiver].name),
            None => format!("allocation `{}`", allocation.name),
        };
        let nodes = match capacity {
            Capacity::Nodes(names) => names.iter().map(|name| node_id(node_ids, name)).collect::<Result<_, _>>()?,
            Capacity::Labelled(labels) => {
                let nodes = self.layout.nodes().filter(|(_, node)| node.machine.belongs(&allocation.region, labels));
                nodes.map(|(id, _)| id).collect()
            }
            Capacity::Size(_) => BTreeSet::new(),
        };
        Ok(Want { receiver, counterpart, capacity, nodes, title })
    }

    fn release(&mut self, want: &Want) -> Result<(), Refusal> {
        // What is stated now is the whole of it, whatever nodes come back.
        for node in &mut self.layout.nodes {
            node.former_slices.retain(|slice| slice.queue != want.receiver);
        }
        if let Capacity::Size(_) = want.capacity {
            return self.resize(want, false);
        }
        let allocation = self.layout[want.receiver].allocation;
        for node in self.layout.node_ids().filter(|node| !want.nodes.contains(node)) {
            self.layout.hand_over_all(node, Some(want.receiver), want.counterpart);
            let mut owners = self.layout[node].slices.iter().map(|slice| &self.layout[slice.queue]);
            if let Some(queue) = owners.find(|queue| want.counterpart.is_none() && queue.allocation == allocation) {
                let (node, queue) = (&self.layout[node].machine.name, &queue.name);
                refuse!(
                    Conflict,
                    "node `{node}` cannot leave {} while queue `{queue}` holds it; resize that queue",
                    want.title
                );
            }
        }
        Ok(())
    }

    /// Named nodes go first, so that sizes are made up from the rest.
    fn take(&mut self, wants: &[Want]) -> Result<(), Refusal> {
        for want in wants {
            want.nodes.iter().try_for_each(|&node| self.take_node(want, node))?;
        }
        wants.iter().try_for_each(|want| self.resize(want, true))
    }

    fn take_node(&mut self, want: &Want, node: NodeId) -> Result<(), Refusal> {
        let layout = &mut self.layout;
        let default_queue = layout.allocation_of(want.receiver).default_queue;
        layout.hand_over_all(node, want.counterpart, Some(want.receiver));
        layout.hand_over_all(node, Some(default_queue), Some(want.receiver));

        let (name, title, allocation) = (&layout[node].machine.name, &want.title, layout[want.receiver].allocation);
        let owners = layout[node].slices.iter().map(|slice| slice.queue);
        let (inside, outside): (Vec<QueueId>, Vec<QueueId>) = owners.partition(|&q| layout[q].allocation == allocation);
        match (want.counterpart, inside.iter().find(|&&queue| queue != want.receiver), outside.first()) {
            (None, _, Some(&other)) => {
                let other = &layout.allocation_of(other).name;
                let message = format!(
                    "{title} cannot have node `{name}`, which allocation `{other}` holds, and allocations never \
                     overlap; shrink `{other}`, or dissolve it by applying with --prune"
                );
                let otherwise = format!("{title} cannot have node `{name}`, which is not free; take another");
                Err(Refusal::new(RefusalKind::Conflict, message)
                    .with(Mention::Allocation { name: other.clone(), otherwise }))
            }
            (Some(_), Some(&other), _) => {
                let other = &layout[other].name;
                refuse!(
                    Conflict,
                    "{title} cannot have node `{name}`, which queue `{other}` holds; take it `from` that queue"
                )
            }
            (Some(_), ..) if inside.is_empty() && !matches!(want.capacity, Capacity::Labelled(_)) => {
                let allocation = &layout[allocation].name;
                refuse!(
                    Invalid,
                    "{title} cannot have node `{name}`, which is not in allocation `{allocation}`; add it there"
                )
            }
            _ => Ok(()),
        }
    }

    /// Brings a size about: by giving back only, or with `grow` by taking as well.
    fn resize(&mut self, want: &Want, grow: bool) -> Result<(), Refusal> {
        let Capacity::Size(size) = want.capacity else { return Ok(()) };
        let region = self.layout.allocation_of(want.receiver).region.clone();
        let of_model = |machine: &Machine| size.model.is_none() || machine.model.as_deref() == size.model.as_deref();
        let (receiver, title) = (Some(want.receiver), &want.title);
        for dimension in Dimension::ALL {
            let Some(wanted) = dimension.wanted(size) else { continue };
            let has = dimension.of(match want.counterpart {
                Some(_) => self.layout.queue_size(want.receiver),
                None => self.layout.allocation_size(self.layout[want.receiver].allocation),
            });
            if has > wanted {
                if let Err(free) = self.transfer((receiver, want.counterpart), dimension, has - wanted, |_| true) {
                    let (wanted, held) = (dimension.words(wanted), dimension.words(has - free));
                    refuse!(
                        Conflict,
                        "{title} cannot shrink to {wanted} while its custom queues hold {held}; shrink those"
                    );
                }
            } else if grow && has < wanted {
                let eligible = |machine: &Machine| machine.belongs(&region, &Labels::new()) && of_model(machine);
                if let Err(free) = self.transfer((want.counterpart, receiver), dimension, wanted - has, eligible) {
                    let source = want.counterpart.map_or("that no allocation holds".to_owned(), |queue| {
                        format!("of queue `{}`", self.layout[queue].name)
                    });
                    let other = if want.counterpart.is_some() { "queue" } else { "allocation" };
                    let model = size.model.as_ref().map(|model| format!(" of model {model}")).unwrap_or_default();
                    refuse!(
                        Conflict,
                        "{title} asks for {}{model} and can have at most {}, counting all {source}; ask for less, or shrink another {other} first",
                        dimension.words(wanted),
                        dimension.words(has + free)
                    );
                }
            }
        }
        Ok(())
    }

    /// An allocation that names no region is in that of its nodes.
    fn settle_regions(&mut self) {
        let Layout { nodes, allocations, queues, .. } = &mut self.layout;
        for node in nodes.iter().filter(|node| node.machine.region.is_some()) {
            for slice in &node.slices {
                let region = &mut allocations[queues[slice.queue.index()].allocation.index()].region;
                *region = region.take().or_else(|| node.machine.region.clone());
            }
        }
    }

    fn describe_the_network(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        if spec.links.is_none() && spec.registry.is_none() {
            return Ok(());
        }
        spec.links.iter().for_each(|links| self.layout.links.clone_from(links));
        self.layout.registry = spec.registry.clone().or(self.layout.registry.take());
        let topology = Topology::of(&self.layout);
        let mut named = spec.links.iter().flatten().flat_map(|link| [&link.from, &link.to]).chain(&spec.registry);
        named.try_for_each(|name| topology.check(&self.layout, name, self.layout.nodes().map(|(id, _)| id)))
    }

    fn describe_the_rest(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        spec.instance_types.keys().try_for_each(|name| check_name("instance type", name))?;
        self.layout.instance_types.extend(spec.instance_types.clone());
        self.describe_the_network(spec)?;
        for stated in &spec.workspaces {
            self.name_workspaces(std::slice::from_ref(&stated.name))?;
            let old = &self.layout.workspaces[&stated.name];
            let jobs = self.defaults(&stated.name, &old.jobs, &stated.jobs, Kind::Job)?;
            let notebooks = self.defaults(&stated.name, &old.notebooks, &stated.notebooks, Kind::Notebook)?;
            self.layout.workspaces.insert(stated.name.clone(), Workspace { jobs, notebooks });
        }
        Ok(())
    }

    fn defaults(&self, workspace: &str, old: &Defaults, stated: &Defaults, kind: Kind) -> Result<Defaults, Refusal> {
        let merge = |old: &Option<String>, new: &Option<String>| new.clone().or(old.clone()).filter(|n| !n.is_empty());
        let allocation = merge(&old.allocation, &stated.allocation);
        // A queue of the same name in another allocation is another queue.
        let has_moved = old.allocation.is_some() && allocation.is_some() && allocation != old.allocation;
        let merged = Defaults { allocation, queue: merge(if has_moved { &None } else { &old.queue }, &stated.queue) };
        if *stated != Defaults::default() && merged != Defaults::default() {
            let queue = self.layout.destination(workspace, &merged, &Defaults::default())?;
            self.layout.priority_in(queue, kind, None)?;
        }
        Ok(merged)
    }
}

fn node_id(node_ids: &BTreeMap<String, NodeId>, name: &str) -> Result<NodeId, Refusal> {
    node_ids.get(name).copied().ok_or_else(|| Refusal::unknown("node", name, node_ids.keys().map(String::as_str)))
}
