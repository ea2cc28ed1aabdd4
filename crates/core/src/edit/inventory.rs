//! Adding, changing and retiring nodes.

use std::collections::{BTreeMap, BTreeSet};

use super::transfer::scale;
use super::{Editor, check_name, check_unique};
use crate::layout::{Layout, Node, NodePool, Part};
use crate::machine::Machine;
use crate::rules::Labels;
use crate::{NodeId, Refusal};

impl Machine {
    /// Whether an allocation with this region and selector may have this machine.
    pub(super) fn belongs(&self, region: &Option<String>, selector: &Labels) -> bool {
        (region.is_none() || self.region.is_none() || self.region == *region)
            && selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }
}

impl Editor<'_> {
    /// Adds the nodes that a cluster file declares. While there are any, they replace the discovered ones.
    pub(super) fn declare_nodes(&mut self, machines: &[Machine], prune: bool) -> Result<(), Refusal> {
        check_unique("node", machines.iter().map(|machine| &machine.name))?;
        machines.iter().try_for_each(|machine| check_name("node", &machine.name))?;
        if !machines.is_empty() || prune {
            self.sync_nodes(machines, true, |node| prune || !node.declared);
        }
        Ok(())
    }

    pub(super) fn adopt_discovered(&mut self) {
        if !self.layout.nodes().any(|(_, node)| node.declared) {
            self.sync_nodes(self.discovered, false, |_| true);
            self.release_mismatched_nodes();
        }
    }

    /// Removes a node from its allocation if its labels or region no longer match. Jobs that run on it may finish.
    fn release_mismatched_nodes(&mut self) {
        let Layout { nodes, allocations, queues, .. } = &mut self.layout;
        for Node { machine, slices, .. } in nodes {
            slices.retain(|slice| {
                let allocation = &allocations[queues[slice.queue.index()].allocation.index()];
                machine.belongs(&allocation.region, &allocation.selector)
            });
        }
    }

    /// Gives each free node to the first allocation that takes new nodes and matches it.
    pub(super) fn take_new_nodes(&mut self) {
        for node in self.layout.node_ids() {
            let row = &self.layout[node];
            let mut takers = self.layout.allocations().filter(|_| !row.retired && row.slices.is_empty());
            let taker = takers.find(|(_, allocation)| {
                // Until its device plugin is up, a node of a pool is still on its way.
                let is_coming =
                    |pool: &NodePool| pool.has(&row.machine) && pool.machine.gpus > 0 && row.machine.gpus == 0;
                allocation.takes_new_nodes
                    && row.machine.belongs(&allocation.region, &allocation.selector)
                    && !allocation.node_pools.iter().any(is_coming)
            });
            drop(takers);
            if let Some((id, _)) = taker {
                let region = self.layout[id].region.clone().or(row.machine.region.clone());
                self.layout[id].region = region;
                self.layout.hand_over_all(node, None, Some(self.layout[id].default_queue));
            }
        }
    }

    /// Adds or updates `machines`, and retires each other node for which `retires_if_unlisted` is true.
    fn sync_nodes(&mut self, machines: &[Machine], declared: bool, retires_if_unlisted: impl Fn(&Node) -> bool) {
        let known = self.layout.nodes.iter().map(|node| node.machine.name.clone());
        let known: BTreeMap<String, NodeId> = known.zip((0..).map(NodeId)).collect();
        for machine in machines {
            let fresh = Node { machine: machine.clone(), declared, ..Node::default() };
            match known.get(&machine.name) {
                Some(&id) => self.replace(id, fresh),
                None => self.layout.nodes.push(fresh),
            }
        }
        let listed: BTreeSet<&str> = machines.iter().map(|machine| &*machine.name).collect();
        for node in &mut self.layout.nodes {
            // Pruning with a file that declares no nodes must leave the discovered ones alone.
            let spared = declared && machines.is_empty() && !node.declared;
            if !node.retired && !listed.contains(&*node.machine.name) && retires_if_unlisted(node) && !spared {
                node.retired = true;
                let slices = std::mem::take(&mut node.slices);
                node.former_slices = if declared { Vec::new() } else { slices };
            }
        }
    }

    /// Updates a node. Its owners keep their proportions, and a node that was fully owned stays so.
    fn replace(&mut self, id: NodeId, mut fresh: Node) {
        let mut former = std::mem::take(&mut self.layout[id].former_slices);
        former.retain(|slice| !self.layout[slice.queue].retired);
        self.layout[id].slices.extend(former);
        let was_all_owned = self.layout.part(id, None).size() == Default::default();
        let old = &self.layout[id];
        fresh.slices = old.slices.clone();
        let mut missing = old.missing_gpus.clone();
        for slice in &mut fresh.slices {
            let gone = slice.part.gpus.iter().filter(|&&device| !fresh.machine.offers(device) && !fresh.declared);
            missing.extend(gone.map(|&device| (device, slice.queue)));
            slice.part.gpus.retain(|device| fresh.machine.offers(*device));
            slice.part.cpu = scale(slice.part.cpu, fresh.machine.cpu, old.machine.cpu);
            slice.part.memory = scale(slice.part.memory, fresh.machine.memory, old.machine.memory);
        }
        let heir = old.slices.first().map(|slice| slice.queue).filter(|_| was_all_owned);
        missing.retain(|(_, queue)| fresh.slices.iter().any(|slice| slice.queue == *queue));
        self.layout[id] = fresh;
        for (device, queue) in missing {
            if self.layout[id].machine.offers(device) {
                let part = Part { gpus: [device].into_iter().collect(), ..Part::default() };
                self.layout.hand_over(id, None, Some(queue), &part);
            } else {
                self.layout[id].missing_gpus.push((device, queue));
            }
        }
        self.layout.hand_over_all(id, None, heir);
    }
}
