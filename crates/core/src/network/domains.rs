//! Gangs that must lie `within` one rack, switch or zone: their *domain*.

use std::collections::BTreeMap;

use super::{Network, Site};
use crate::NodeId;
use crate::index::{RoomIndex, WorkerFilter};
use crate::resources::Shape;

const DOMAINS_SEARCHED: usize = 16;

impl Network {
    /// Returns a node's domain for a shape, or `None` if the node lacks the label. For a shape without `within`, all
    /// nodes are in one domain.
    pub fn domain(&self, shape: &Shape, node: NodeId) -> Option<Site> {
        shape.within.map_or(Some(self.topology.outside()), |level| self.topology.chain(node).at(level))
    }

    pub fn is_one_domain(&self, shape: &Shape, mut nodes: impl Iterator<Item = NodeId>) -> bool {
        let Some(first) = nodes.next().map(|node| self.domain(shape, node)) else { return true };
        first.is_some() && nodes.all(|node| self.domain(shape, node) == first)
    }

    /// Returns how many of the first group's workers each domain has room for.
    pub fn slots_by_domain(&self, rooms: &RoomIndex, shape: &Shape, allowed: WorkerFilter) -> BTreeMap<Site, u64> {
        let demand = &shape.groups[0].demand;
        let mut slots = BTreeMap::new();
        for (node, class) in rooms.fitting_nodes(demand, allowed) {
            if let Some(domain) = self.domain(shape, node) {
                *slots.entry(domain).or_default() += u64::from(class.room.slots(demand));
            }
        }
        slots
    }

    /// Returns the domains in which all of a job's workers fit at once, in rising order.
    pub fn domains_with_room(&self, rooms: &RoomIndex, shape: &Shape, allowed: WorkerFilter) -> Vec<Site> {
        if shape.within.is_none() {
            return if rooms.has_room(shape, allowed) { vec![self.topology.outside()] } else { Vec::new() };
        }
        let takes_the_rest = |&domain: &Site| {
            shape.groups.len() == 1
                || rooms
                    .has_room(shape, &|node, demand| self.domain(shape, node) == Some(domain) && allowed(node, demand))
        };
        let slots = self.slots_by_domain(rooms, shape, allowed).into_iter();
        let roomy = slots.filter(|&(_, slots)| slots >= shape.groups[0].workers.into());
        roomy.map(|(domain, _)| domain).filter(takes_the_rest).collect()
    }

    /// Bounds a search for victims or nodes to reserve, by keeping only the domains with the most room in `rooms`.
    pub fn keep_roomiest(&self, domains: &mut Vec<Site>, rooms: &RoomIndex, shape: &Shape, allowed: WorkerFilter) {
        if domains.len() > DOMAINS_SEARCHED {
            let slots = self.slots_by_domain(rooms, shape, allowed);
            domains.sort_by_key(|domain| std::cmp::Reverse(slots.get(domain)));
            domains.truncate(DOMAINS_SEARCHED);
        }
    }

    /// Whether all of a job's workers fit at once, and as close together as it requires.
    pub fn has_room(&self, rooms: &RoomIndex, shape: &Shape, allowed: WorkerFilter) -> bool {
        rooms.has_room(shape, allowed)
            && (shape.within.is_none() || !self.domains_with_room(rooms, shape, allowed).is_empty())
    }
}
