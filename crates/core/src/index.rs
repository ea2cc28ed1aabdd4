//! Nodes indexed by their free room, so that a search costs time in the number of classes and not of nodes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::NodeId;
use crate::machine::has_model_for;
use crate::resources::{Demand, Resources, Shape};
use crate::room::Room;
use crate::units::WHOLE;

/// A set of nodes that differ only in their labels. Classes sort by reach, then by free GPU, CPU and memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    /// The most GPU that one worker could have. A busy cluster has many classes with only slivers, which this skips.
    pub reach: u64,
    pub gpu: u64,
    /// The free room on each node, with the devices sorted and the full ones left out unless their models differ.
    pub room: Room,
    pub model: Option<Arc<str>>,
}

impl Class {
    pub fn of(room: &Room, model: &Option<Arc<str>>) -> Class {
        let mut room = room.clone();
        if room.mixed.is_none() {
            room.gpus.retain(|free| *free > 0);
            room.gpus.sort_unstable();
        }
        let whole = room.gpus.iter().filter(|&&free| u64::from(free) == WHOLE).count() as u64;
        let reach = (whole * WHOLE).max(room.gpus.iter().max().map_or(0, |&free| free.into()));
        Class { reach, gpu: room.size().gpu, room, model: model.clone() }
    }

    fn first_with(reach: u64, gpu: u64, cpu: u64) -> Class {
        Class { reach, gpu, room: Room { cpu, ..Room::default() }, model: None }
    }

    fn suits(&self, demand: &Demand) -> bool {
        has_model_for(demand, &self.model, self.room.mixed.as_ref())
    }

    pub fn takes(&self, demand: &Demand) -> bool {
        self.reach >= demand.size.gpu && self.suits(demand) && self.room.fits(demand)
    }

    /// Returns the free GPU, CPU and memory, to be compared in that order.
    pub fn free(&self) -> (u64, u64, u64) {
        (self.gpu, self.room.cpu, self.room.memory)
    }
}

/// Decides which nodes a job may use, by properties that a class does not show.
pub type NodeFilter<'a> = &'a dyn Fn(NodeId) -> bool;
/// A [`NodeFilter`] for a job whose workers may have different demands.
pub type WorkerFilter<'a> = &'a dyn Fn(NodeId, &Demand) -> bool;

/// A class's number in one index, in order of appearance. A class that empties and comes back gets a new number.
pub type Serial = u64;

#[derive(Clone, Debug)]
struct Members {
    class: Arc<Class>,
    nodes: BTreeSet<NodeId>,
}

/// The free room on each node, with the nodes grouped into classes.
#[derive(Clone, Debug, Default)]
pub struct RoomIndex {
    sorted: BTreeMap<Arc<Class>, Serial>,
    members: FxHashMap<Serial, Members>,
    serials: BTreeSet<Serial>,
    next_serial: Serial,
    nodes: FxHashMap<NodeId, (Room, Serial)>,
    version: u64,
}

impl PartialEq for RoomIndex {
    fn eq(&self, other: &RoomIndex) -> bool {
        self.classes().eq(other.classes()) && self.nodes.keys().all(|&node| self.room(node) == other.room(node))
    }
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
        self.version += 1;
        if let Some((_, serial)) = self.nodes.remove(&node)
            && let Entry::Occupied(mut members) = self.members.entry(serial)
        {
            members.get_mut().nodes.remove(&node);
            if members.get().nodes.is_empty() {
                self.sorted.remove(&members.remove().class);
                self.serials.remove(&serial);
            }
        }
        let Some(room) = room else { return };
        let class = Class::of(&room, model);
        let serial = self.sorted.get(&class).copied().unwrap_or_else(|| self.add_class(class));
        if let Some(members) = self.members.get_mut(&serial) {
            members.nodes.insert(node);
        }
        self.nodes.insert(node, (room, serial));
    }

    fn add_class(&mut self, class: Class) -> Serial {
        let class = Arc::new(class);
        let serial = self.next_serial;
        self.next_serial += 1;
        self.sorted.insert(class.clone(), serial);
        self.serials.insert(serial);
        self.members.insert(serial, Members { class, nodes: BTreeSet::new() });
        serial
    }

    /// Returns a number that rises with each change of a node's room.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn class_count(&self) -> usize {
        self.members.len()
    }

    pub fn classes(&self) -> impl Iterator<Item = (&Class, &BTreeSet<NodeId>)> {
        self.sorted.iter().map(|(class, serial)| (&**class, &self.members[serial].nodes))
    }

    pub fn class_of(&self, node: NodeId) -> Option<&Class> {
        self.nodes.get(&node).map(|(_, serial)| &*self.members[serial].class)
    }

    /// Returns a class and its nodes, or `None` if it has emptied.
    pub fn class(&self, serial: Serial) -> Option<(&Class, &BTreeSet<NodeId>)> {
        self.members.get(&serial).map(|members| (&*members.class, &members.nodes))
    }

    pub fn next_serial(&self) -> Serial {
        self.next_serial
    }

    /// Returns the classes with a serial of `first` or later that still have nodes.
    pub fn classes_since(&self, first: Serial) -> impl Iterator<Item = (Serial, &Class)> {
        self.serials.range(first..).map(|serial| (*serial, &*self.members[serial].class))
    }

    pub fn greatest_reach(&self) -> Option<u64> {
        self.sorted.last_key_value().map(|(class, _)| class.reach)
    }

    /// Returns the distinct reaches of the classes in rising order, from the least that could hold the worker.
    pub fn reaches(&self, demand: &Demand) -> impl Iterator<Item = u64> {
        let first_from =
            |least| self.sorted.range(Class::first_with(least, 0, 0)..).next().map(|(class, _)| class.reach);
        let mut least = demand.size.gpu;
        std::iter::from_fn(move || first_from(least).inspect(|reach| least = reach + 1))
    }

    /// Returns the classes within these reaches that have room for a worker, tightest first.
    pub fn fitting_within<'a>(
        &'a self,
        reaches: RangeInclusive<u64>,
        demand: &'a Demand,
    ) -> impl Iterator<Item = (Serial, &'a Class)> {
        let (least, most) = reaches.into_inner();
        let mut rest = self.sorted.range(Class::first_with(least, least, demand.size.cpu)..);
        std::iter::from_fn(move || {
            loop {
                let (class, &serial) = rest.next().filter(|(class, _)| class.reach <= most)?;
                if class.room.cpu < demand.size.cpu {
                    rest = self.sorted.range(Class::first_with(class.reach, class.gpu, demand.size.cpu)..);
                } else if class.takes(demand) {
                    return Some((serial, &**class));
                }
            }
        })
    }

    /// Returns the classes of one reach that have room for a worker, roomiest first.
    pub fn fitting_from_roomiest<'a>(
        &'a self,
        reach: u64,
        demand: &'a Demand,
    ) -> impl Iterator<Item = (Serial, &'a Class)> {
        let classes = self.sorted.range(Class::first_with(reach, 0, 0)..Class::first_with(reach + 1, 0, 0));
        classes.rev().map(|(class, &serial)| (serial, &**class)).filter(|(_, class)| class.takes(demand))
    }

    /// Returns all the classes with room for a worker, tightest first.
    pub fn fitting<'a>(&'a self, demand: &'a Demand) -> impl Iterator<Item = (Serial, &'a Class)> {
        self.fitting_within(demand.size.gpu..=u64::MAX, demand)
    }

    /// Whether any class has room for a worker. `since` is the first class that has not been found wanting, and is moved
    /// on if none has.
    pub fn takes_since(&self, demand: &Demand, since: &mut Serial) -> bool {
        let takes = match *since {
            0 => self.fitting(demand).next().is_some(),
            first => first < self.next_serial && self.classes_since(first).any(|(_, class)| class.takes(demand)),
        };
        if !takes {
            *since = self.next_serial;
        }
        takes
    }

    /// Returns a class's allowed nodes, in the order of the cluster file.
    pub fn nodes_of<'a>(&'a self, serial: Serial, allowed: NodeFilter<'a>) -> impl Iterator<Item = NodeId> {
        self.members[&serial].nodes.iter().copied().filter(move |&node| allowed(node))
    }

    /// Returns the allowed nodes with room for a worker, tightest first.
    pub fn fitting_nodes<'a>(
        &'a self,
        demand: &'a Demand,
        allowed: WorkerFilter<'a>,
    ) -> impl Iterator<Item = (NodeId, &'a Class)> {
        let classes = self.fitting(demand);
        let nodes =
            classes.flat_map(|(serial, class)| self.members[&serial].nodes.iter().map(move |&node| (node, class)));
        nodes.filter(move |&(node, _)| allowed(node, demand))
    }

    /// Whether all of a job's workers fit at once. This is exact for one group. Several are placed greedily, in order.
    pub fn has_room(&self, shape: &Shape, allowed: WorkerFilter) -> bool {
        let mut used: BTreeMap<NodeId, Room> = BTreeMap::new();
        shape.groups.iter().enumerate().all(|(number, group)| {
            let is_last = number + 1 == shape.groups.len();
            let mut missing = group.workers;
            self.fitting_nodes(&group.demand, allowed).any(|(node, class)| {
                if is_last {
                    missing = missing.saturating_sub(used.get(&node).unwrap_or(&class.room).slots(&group.demand));
                } else {
                    let room = used.entry(node).or_insert_with(|| class.room.clone());
                    while missing > 0 && room.assign(&group.demand).is_some() {
                        missing -= 1;
                    }
                }
                missing == 0
            })
        })
    }

    /// Returns how many workers fit at once, whatever the nodes' labels.
    pub fn slots(&self, demand: &Demand) -> u64 {
        let nodes = |serial| self.members[&serial].nodes.len() as u64;
        self.fitting(demand).map(|(serial, class)| u64::from(class.room.slots(demand)) * nodes(serial)).sum()
    }

    /// Returns the total room on the allowed nodes whose GPU model the shape accepts.
    pub fn total(&self, shape: &Shape, allowed: WorkerFilter) -> Resources {
        let demand = &shape.groups[0].demand;
        let suitable = self.classes().filter(|(class, _)| class.suits(demand));
        let count = |nodes: &BTreeSet<NodeId>| {
            if shape.has_node_constraints() {
                nodes.iter().filter(|&&node| shape.groups.iter().any(|group| allowed(node, &group.demand))).count()
            } else {
                nodes.len()
            }
        };
        suitable.map(|(class, nodes)| class.room.size_for(demand).times(count(nodes) as u32)).sum()
    }
}
