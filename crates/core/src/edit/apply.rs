//! Applying a cluster spec. Capacity is released before it is taken, so one file can swap nodes between owners.

use std::collections::{BTreeMap, BTreeSet};

use super::transfer::{Dimension, Owner};
use super::{Editor, check_name, check_unique};
use crate::job::Kind;
use crate::layout::*;
use crate::network::Topology;
use crate::refusal::Mention;
use crate::{AllocationId, NodeId, QueueId, Refusal};
use crate::{RefusalKind, refuse};

/// The capacity that the spec gives an allocation or a custom queue.
struct CapacityRequest<'a> {
    /// The queue itself, or the allocation's `default`.
    receiver: QueueId,
    /// The owner that capacity is taken from and returned to.
    counterpart: Owner,
    capacity: &'a Capacity,
    nodes: BTreeSet<NodeId>,
    title: String,
    /// Whether the receiver has been given no more than before, and lacks some of that.
    is_short_already: bool,
}

impl Editor<'_> {
    pub(super) fn apply(&mut self, spec: &ClusterSpec, prune: bool) -> Result<(), Refusal> {
        check_unique("allocation", spec.allocations.iter().map(|allocation| &allocation.name))?;
        check_unique("workspace", spec.workspaces.iter().map(|workspace| &workspace.name))?;
        self.declare_nodes(&spec.nodes, prune)?;
        self.adopt_discovered();
        self.forget_former_slices();
        self.held_before = self.holdings();
        if prune {
            self.prune(spec)?;
        }
        let node_ids: BTreeMap<String, NodeId> =
            self.layout.nodes().map(|(id, node)| (node.machine.name.clone(), id)).collect();
        let mut allocations = Vec::new();
        let mut queues = Vec::new();
        let everything = Capacity::ALL;
        for allocation in &spec.allocations {
            let (id, is_new) = self.apply_allocation(allocation)?;
            if let Some(capacity) = allocation.capacity.as_ref().or(is_new.then_some(&everything)) {
                let selector = if let Capacity::Labelled(labels) = capacity { Some(labels.clone()) } else { None };
                self.layout[id].takes_new_nodes = selector.is_some();
                self.layout[id].selector = selector.unwrap_or_default();
                allocations.push(self.capacity_request(self.layout[id].default_queue, None, capacity, &node_ids)?);
            }
            let given = allocation.queues.as_deref().unwrap_or_default();
            let ids: Vec<QueueId> = given.iter().map(|queue| self.apply_queue(id, queue)).collect::<Result<_, _>>()?;
            for (queue, id) in given.iter().zip(ids) {
                let Some(capacity) = &queue.capacity else { continue };
                queues.push(self.capacity_request(
                    id,
                    Some(self.counterpart(id, queue.from.as_deref())?),
                    capacity,
                    &node_ids,
                )?);
            }
        }
        queues.iter().chain(&allocations).try_for_each(|request| self.release(request))?;
        self.take(&allocations)?;
        self.infer_regions();
        self.keep_sizes_of_allocations();
        self.take_new_nodes();
        self.take(&queues)?;
        // A size in the spec is final, even for a queue that another has just taken from.
        queues.iter().try_for_each(|request| self.resize(request, true))?;
        for allocation in &spec.allocations {
            self.check_node_pools(self.layout.allocation_named(&allocation.name)?)?;
        }
        if prune {
            self.prune_workspaces(spec);
        }
        self.apply_other_settings(spec)?;
        // A misspelt name would silently leave a team without its share or its limit.
        let given = spec.allocations.iter().flat_map(|allocation| {
            allocation.queues.iter().flatten().map(|queue| &queue.policies).chain([&allocation.policies])
        });
        given.flat_map(Policies::workspaces).try_for_each(|name| self.layout.workspace_named(name).map(drop))
    }

    fn prune(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        let present: Vec<AllocationId> = self.layout.allocations().map(|(id, _)| id).collect();
        for id in present {
            match spec.allocations.iter().find(|given| given.name == self.layout[id].name).map(|a| &a.queues) {
                None => self.dissolve(id)?,
                Some(None) => self.switch_queues_off(id),
                Some(Some(kept)) => {
                    let custom = self.layout.queues_of(id).filter(|(_, queue)| queue.kind == QueueKind::Custom);
                    let left_out = custom.filter(|(_, queue)| !kept.iter().any(|given| given.name == queue.name));
                    for queue in left_out.map(|(id, _)| id).collect::<Vec<_>>() {
                        self.retire_queue(queue, Some(self.layout[id].default_queue));
                    }
                }
            }
        }
        // Reset the remaining settings, since the rest of the file sets them again.
        for row in &mut self.layout.allocations {
            row.policies = Policies::default();
            row.node_timeout = DEFAULT_NODE_TIMEOUT;
            row.node_timeout_given = false;
            row.node_pools.clear();
        }
        for row in &mut self.layout.queues {
            row.policies = Policies::default();
        }
        for row in self.layout.workspaces.values_mut() {
            *row = Workspace::default();
        }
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

    /// Creates or updates an allocation, except for its capacity. Returns its id, and whether it is new.
    fn apply_allocation(&mut self, spec: &AllocationSpec) -> Result<(AllocationId, bool), Refusal> {
        check_name("allocation", &spec.name)?;
        check_unique("queue", spec.queues.iter().flatten().map(|queue| &queue.name))?;
        for (noun, name) in [("project", &spec.project), ("user", &spec.owner), ("region", &spec.region)] {
            if let Some(name) = name {
                check_name(noun, name)?;
            }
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
        // Unless the spec lists the bindings, granting a queue also binds the workspace. A grant is useless without
        // that.
        let mut bound: Vec<String> =
            spec.queues.iter().flatten().flat_map(|queue| queue.workspaces.iter().flatten()).cloned().collect();
        bound.extend(self.layout[id].workspaces.iter().cloned());
        if is_new && bound.is_empty() {
            bound.push("default".to_owned());
        }
        self.layout[id].workspaces = self.ensure_workspaces(spec.workspaces.as_ref().unwrap_or(&bound))?;
        let row = &mut self.layout[id];
        row.project = spec.project.as_ref().unwrap_or(&row.project).clone();
        row.owner = spec.owner.as_ref().unwrap_or(&row.owner).clone();
        row.region = spec.region.clone().or(row.region.take());
        row.price = spec.price.clone().or(row.price.take());
        row.node_timeout = spec.node_timeout.unwrap_or(row.node_timeout);
        if spec.node_timeout.is_some() {
            row.node_timeout_given = true;
        }
        if let Some(pools) = &spec.node_pools {
            check_unique("node pool", pools.iter().map(|pool| &pool.machine.name))?;
            pools.iter().try_for_each(|pool| check_name("node pool", &pool.machine.name))?;
            row.node_pools.clone_from(pools);
        }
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

    /// Creates or updates a queue, except for its capacity.
    fn apply_queue(&mut self, allocation: AllocationId, spec: &QueueSpec) -> Result<QueueId, Refusal> {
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
            self.layout[id].workspaces = self.ensure_workspaces(names)?;
        }
        for &priority in spec.policies.priorities.iter().flatten() {
            self.layout.check_priority_kind(id, priority)?;
        }
        crate::policy::check_names(&spec.policies)?;
        self.layout[id].policies.override_with(&spec.policies, &format!("queue `{name}`"))?;
        Ok(id)
    }

    fn capacity_request<'a>(
        &mut self,
        receiver: QueueId,
        counterpart: Owner,
        capacity: &'a Capacity,
        node_ids: &BTreeMap<String, NodeId>,
    ) -> Result<CapacityRequest<'a>, Refusal> {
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
        let size = if let Capacity::Size(size) = capacity { Some(size.clone()) } else { None };
        let held = self.held(receiver, counterpart);
        let allocation = self.layout[receiver].allocation;
        let stated =
            if counterpart.is_some() { &mut self.layout[receiver].size } else { &mut self.layout[allocation].size };
        let is_short_already = stated.as_ref().zip(size.as_ref()).is_some_and(|(old, new)| {
            old.shortfall(held).is_some() && old.model == new.model && old.beyond(held).covers(new.beyond(held))
        });
        *stated = size;
        self.held_before.remove(&receiver);
        Ok(CapacityRequest { receiver, counterpart, capacity, nodes, title, is_short_already })
    }

    /// Gives back whatever the receiver holds beyond the request.
    fn release(&mut self, request: &CapacityRequest) -> Result<(), Refusal> {
        // The request is the receiver's whole capacity, so nodes that come back later must not add to it.
        for node in &mut self.layout.nodes {
            node.former_slices.retain(|slice| slice.queue != request.receiver);
        }
        if let Capacity::Size(_) = request.capacity {
            return self.resize(request, false);
        }
        let allocation = self.layout[request.receiver].allocation;
        for node in self.layout.node_ids().filter(|node| !request.nodes.contains(node)) {
            self.layout.hand_over_all(node, Some(request.receiver), request.counterpart);
            let mut owners = self.layout[node].slices.iter().map(|slice| &self.layout[slice.queue]);
            if let Some(queue) = owners.find(|queue| request.counterpart.is_none() && queue.allocation == allocation) {
                let node = &self.layout[node].machine.name;
                let queue = &queue.name;
                refuse!(
                    Conflict,
                    "node `{node}` cannot leave {} while queue `{queue}` holds it; resize that queue",
                    request.title
                );
            }
        }
        Ok(())
    }

    /// Takes the requested capacity. Named nodes go first, so that sizes are made up from the rest.
    fn take(&mut self, requests: &[CapacityRequest]) -> Result<(), Refusal> {
        for request in requests {
            request.nodes.iter().try_for_each(|&node| self.take_node(request, node))?;
        }
        requests.iter().try_for_each(|request| self.resize(request, true))
    }

    fn take_node(&mut self, request: &CapacityRequest, node: NodeId) -> Result<(), Refusal> {
        let layout = &mut self.layout;
        let default_queue = layout.allocation_of(request.receiver).default_queue;
        layout.hand_over_all(node, request.counterpart, Some(request.receiver));
        layout.hand_over_all(node, Some(default_queue), Some(request.receiver));

        let name = &layout[node].machine.name;
        let title = &request.title;
        let allocation = layout[request.receiver].allocation;
        let owners = layout[node].slices.iter().map(|slice| slice.queue);
        let (inside, outside): (Vec<QueueId>, Vec<QueueId>) = owners.partition(|&q| layout[q].allocation == allocation);
        match (request.counterpart, inside.iter().find(|&&queue| queue != request.receiver), outside.first()) {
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
            (Some(_), ..) if inside.is_empty() && !matches!(request.capacity, Capacity::Labelled(_)) => {
                let allocation = &layout[allocation].name;
                refuse!(
                    Invalid,
                    "{title} cannot have node `{name}`, which is not in allocation `{allocation}`; add it there"
                )
            }
            _ => Ok(()),
        }
    }

    /// Shrinks the receiver to the requested size. With `grow`, it also grows a receiver that is too small.
    fn resize(&mut self, request: &CapacityRequest, grow: bool) -> Result<(), Refusal> {
        let Capacity::Size(size) = request.capacity else { return Ok(()) };
        let title = &request.title;
        let Some((dimension, wanted, has)) = self.approach(request.receiver, request.counterpart, size, grow) else {
            return Ok(());
        };
        let [wanted_words, has_words] = [wanted, has].map(|amount| dimension.words(amount));
        if has > wanted {
            refuse!(
                Conflict,
                "{title} cannot shrink to {wanted_words} while its custom queues hold {has_words}; shrink those"
            );
        }
        let may_grow =
            request.counterpart.is_some() && !self.layout.allocation_of(request.receiver).node_pools.is_empty();
        if request.is_short_already || may_grow {
            return Ok(());
        }
        let source = request
            .counterpart
            .map_or("that no allocation holds".to_owned(), |queue| format!("of queue `{}`", self.layout[queue].name));
        let other = if request.counterpart.is_some() { "queue" } else { "allocation" };
        let model = size.model.as_ref().map(|model| format!(" of model {model}")).unwrap_or_default();
        refuse!(
            Conflict,
            "{title} asks for {wanted_words}{model} and can have at most {has_words}, counting all {source}; ask for less, or shrink another {other} first"
        );
    }

    /// Refuses sizes that an allocation could not hold even with all the nodes that it may have.
    fn check_node_pools(&self, id: AllocationId) -> Result<(), Refusal> {
        let Allocation { name, node_pools, takes_new_nodes, .. } = &self.layout[id];
        if node_pools.is_empty() {
            return Ok(());
        }
        if !takes_new_nodes {
            refuse!(
                Invalid,
                "allocation `{name}` has `node_pools`, and would take no new node; give it a `node_selector` or `nodes: all`"
            );
        }
        let promised: u64 = self.layout.queues_of(id).filter_map(|(_, queue)| queue.size.as_ref()?.gpu).sum();
        let most = self.layout.most_gpus(id);
        if promised > most {
            let [promised, most] = [promised, most].map(|gpus| Dimension::Gpu.words(gpus));
            refuse!(
                Conflict,
                "the queues of `{name}` ask for {promised}, and it can grow to {most}; ask for less, or raise `max_nodes`"
            );
        }
        Ok(())
    }

    /// Gives each allocation that names no region the region of its nodes.
    fn infer_regions(&mut self) {
        let Layout { nodes, allocations, queues, .. } = &mut self.layout;
        for node in nodes.iter().filter(|node| node.machine.region.is_some()) {
            for slice in &node.slices {
                let region = &mut allocations[queues[slice.queue.index()].allocation.index()].region;
                *region = region.take().or_else(|| node.machine.region.clone());
            }
        }
    }

    fn apply_network(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        if spec.links.is_none() && spec.registry.is_none() {
            return Ok(());
        }
        if let Some(links) = &spec.links {
            self.layout.links.clone_from(links);
        }
        self.layout.registry = spec.registry.clone().or(self.layout.registry.take());
        let topology = Topology::of(&self.layout);
        let mut named = spec.links.iter().flatten().flat_map(|link| [&link.from, &link.to]).chain(&spec.registry);
        named.try_for_each(|name| topology.check(&self.layout, name, self.layout.nodes().map(|(id, _)| id)))
    }

    fn apply_other_settings(&mut self, spec: &ClusterSpec) -> Result<(), Refusal> {
        spec.instance_types.keys().try_for_each(|name| check_name("instance type", name))?;
        self.layout.instance_types.extend(spec.instance_types.clone());
        self.apply_network(spec)?;
        for given in &spec.workspaces {
            self.ensure_workspaces(std::slice::from_ref(&given.name))?;
            let old = &self.layout.workspaces[&given.name];
            let jobs = self.defaults(&given.name, &old.jobs, &given.jobs, Kind::Job)?;
            let notebooks = self.defaults(&given.name, &old.notebooks, &given.notebooks, Kind::Notebook)?;
            self.layout.workspaces.insert(given.name.clone(), Workspace { jobs, notebooks });
        }
        Ok(())
    }

    fn defaults(&self, workspace: &str, old: &Defaults, given: &Defaults, kind: Kind) -> Result<Defaults, Refusal> {
        let merge = |old: &Option<String>, new: &Option<String>| new.clone().or(old.clone()).filter(|n| !n.is_empty());
        let allocation = merge(&old.allocation, &given.allocation);
        // A queue of the same name in another allocation is another queue.
        let has_moved = old.allocation.is_some() && allocation.is_some() && allocation != old.allocation;
        let merged = Defaults { allocation, queue: merge(if has_moved { &None } else { &old.queue }, &given.queue) };
        if *given != Defaults::default() && merged != Defaults::default() {
            let queue = self.layout.destination(workspace, &merged, &Defaults::default())?;
            self.layout.priority_in(queue, kind, None)?;
        }
        Ok(merged)
    }
}

fn node_id(node_ids: &BTreeMap<String, NodeId>, name: &str) -> Result<NodeId, Refusal> {
    node_ids.get(name).copied().ok_or_else(|| Refusal::unknown("node", name, node_ids.keys().map(String::as_str)))
}
