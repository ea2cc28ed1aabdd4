//! Nodes indexed by the room that they have, so that a search costs classes and not nodes.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::NodeId;
use crate::resources::{Demand, Resources, Shape};
use crate::room::Room;

/// Nodes that are interchangeable but for their labels. Classes sort by free GPU, then CPU, then memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub gpu: u64,
    /// With its devices sorted and the full ones left out.
    pub room: Room,
    pub model: Option<Arc<str>>,
}

impl Class {
    fn of(room: &Room, model: &Option<Arc<str>>) -> Class {
        let mut room = room.clone();
        room.gpus.retain(|free| *free > 0);
        room.gpus.sort_unstable();
        Class { gpu: room.size().gpu, room, model: model.clone() }
    }

    fn first_with(gpu: u64, cpu: u64) -> Class {
        Class { gpu, room: Room { cpu, ..Room::default() }, model: None }
    }

    fn suits(&self, shape: &Shape) -> bool {
        shape.accepts_model(self.model.as_deref().unwrap_or_default())
    }
}

/// Decides which single nodes a job may use, for what a class does not show.
pub type NodeFilter<'a> = &'a dyn Fn(NodeId) -> bool;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoomIndex {
    classes: BTreeMap<Class, BTreeSet<NodeId>>,
    nodes: FxHashMap<NodeId, (Room, Option<Arc<str>>)>,
}

impl RoomIndex {
    pub fn room(&self, node: NodeId) -> Option<&Room> {
        self.nodes.get(&node).map(|(room, _)| room)
    }

    /// Records a node's room; `None` takes the node out.
    pub fn set(&mut self, node: NodeId, model: &Option<Arc<str>>, room: Option<Room>) {
        if self.room(node) == room.as_ref() {
            return;
        }
        if let Some((old, model)) = self.nodes.remove(&node)
            && let btree_map::Entry::Occupied(mut class) = self.classes.entry(Class::of(&old, &model))
        {
            class.get_mut().remove(&node);
            if class.get().is_empty() {
                class.remove();
            }
        }
        if let Some(room) = room {
            self.classes.entry(Class::of(&room, model)).or_default().insert(node);
            self.nodes.insert(node, (room, model.clone()));
        }
    }

    pub fn classes(&self) -> impl DoubleEndedIterator<Item = (&Class, &BTreeSet<NodeId>)> {
        self.classes.iter()
    }

    /// The classes with room for a worker, tightest first.
    pub fn fitting<'a>(
        &'a self,
        shape: &'a Shape,
        demand: &'a Demand,
    ) -> impl Iterator<Item = (&'a Class, &'a BTreeSet<NodeId>)> {
        let mut rest = self.classes.range(Class::first_with(demand.size.gpu, demand.size.cpu)..);
        std::iter::from_fn(move || {
            loop {
                let (class, nodes) = rest.next()?;
                if class.room.cpu < demand.size.cpu {
                    rest = self.classes.range(Class::first_with(class.gpu, demand.size.cpu)..);
                } else if class.suits(shape) && class.room.fits(demand) {
                    return Some((class, nodes));
                }
            }
        })
    }

    /// The same, roomiest first.
    pub fn fitting_from_roomiest<'a>(
        &'a self,
        shape: &'a Shape,
        demand: &'a Demand,
    ) -> impl Iterator<Item = (&'a Class, &'a BTreeSet<NodeId>)> {
        let enough_gpu = self.classes.range(Class::first_with(demand.size.gpu, demand.size.cpu)..);
        enough_gpu.rev().filter(|(class, _)| class.suits(shape) && class.room.fits(demand))
    }

    /// The allowed nodes with room for a worker, tightest first.
    pub fn fitting_nodes<'a>(
        &'a self,
        shape: &'a Shape,
        demand: &'a Demand,
        allowed: NodeFilter<'a>,
    ) -> impl Iterator<Item = (NodeId, &'a Class)> {
        let classes = self.fitting(shape, demand);
        classes
            .flat_map(|(class, nodes)| nodes.iter().map(move |&node| (node, class)))
            .filter(|&(node, _)| allowed(node))
    }

    /// Whether all of a job's workers fit at once. Exact for one group; several are seated greedily, in order.
    pub fn has_room(&self, shape: &Shape, allowed: NodeFilter) -> bool {
        let mut used: BTreeMap<NodeId, Room> = BTreeMap::new();
        shape.groups.iter().enumerate().all(|(number, group)| {
            let is_last = number + 1 == shape.groups.len();
            let mut missing = group.workers;
            self.fitting_nodes(shape, &group.demand, allowed).any(|(node, class)| {
                if is_last {
                    missing = missing.saturating_sub(used.get(&node).unwrap_or(&class.room).slots(&group.demand));
                } else {
                    let room = used.entry(node).or_insert_with(|| class.room.clone());
                    while missing > 0 && room.seat(&group.demand).is_some() {
                        missing -= 1;
                    }
                }
                missing == 0
            })
        })
    }

    /// All room on allowed nodes of a model that the shape accepts.
    pub fn total(&self, shape: &Shape, allowed: NodeFilter) -> Resources {
        let suitable = self.classes.iter().filter(|(class, _)| class.suits(shape));
        let count = |nodes: &BTreeSet<NodeId>| match shape.selector.is_empty() {
            true => nodes.len(),
            false => nodes.iter().filter(|&&node| allowed(node)).count(),
        };
        suitable.map(|(class, nodes)| class.room.size().times(count(nodes) as u32)).sum()
    }
}
