//! What a shape lacks in some room, in words.

use std::collections::{BTreeMap, BTreeSet};

use crate::cell::Cell;
use crate::index::RoomIndex;
use crate::resources::{Resources, Shape, counted};
use crate::units::{bytes, count, decimal, listing, milli};
use crate::{NodeId, QueueId, gpu_model};

/// Describes an amount in only the kinds of resource that the job needs, naming those even if the amount is zero.
fn in_terms_of(amount: Resources, need: Resources) -> String {
    let parts = [
        (need.gpu > 0).then(|| milli(amount.gpu, "GPU")),
        (need.cpu > 0).then(|| milli(amount.cpu, "CPU")),
        (need.memory > 0).then(|| format!("{} of memory", bytes(amount.memory))),
    ];
    listing(parts.into_iter().flatten(), "and")
}

/// Describes the room on the suitable node that has most, comparing GPUs first.
fn roomiest(cell: &Cell, rooms: &RoomIndex, shape: &Shape) -> Option<String> {
    let suits =
        |node: &&NodeId| shape.groups.iter().any(|group| cell.layout()[**node].machine.suits(shape, &group.demand));
    let suitable = rooms.classes().filter(|(_, nodes)| nodes.iter().any(|node| suits(&node)));
    let (class, _) = suitable.max_by_key(|(class, _)| class.free())?;
    let asked = shape.groups.iter().flat_map(|group| group.demand.counters.keys()).collect::<BTreeSet<_>>();
    let counters = asked
        .into_iter()
        .map(|name| format!(", plus {}", counted(name, class.room.counters.get(name).copied().unwrap_or(0))));
    Some(in_terms_of(class.room.size_for(&shape.groups[0].demand), shape.total()) + &counters.collect::<String>())
}

/// Describes the shortage of a gang that fits, but not as close together as it must be.
fn most_in_one_domain(cell: &Cell, rooms: &RoomIndex, shape: &Shape) -> Option<String> {
    let allowed = cell.layout().selected_by(shape);
    let level = shape.within.filter(|_| rooms.has_room(shape, &allowed))?;
    Some(match cell.network().slots_by_domain(rooms, shape, &allowed).into_values().max() {
        Some(most) => format!("room for at most {} in any one {level}", count(most as usize, "such worker")),
        None => format!("no room on a node with a `{level}` label"),
    })
}

/// Why a shape would not fit a queue even if that were empty.
pub(crate) fn never_fits(cell: &Cell, queue: QueueId, shape: &Shape) -> String {
    if let Some(cause) = shape.groups.iter().find_map(|group| group.demand.rules.as_ref()?.blocked.clone()) {
        return cause;
    }
    let capacity = &cell.queue(queue).capacity;
    let title = cell.layout().title(queue);
    let has = match roomiest(cell, capacity, shape) {
        None if capacity.classes().next().is_none() => "has no capacity".to_owned(),
        None if shape.models().is_empty() && shape.selector.is_empty() => "has no node that it may use".to_owned(),
        None if shape.models().is_empty() => "has no node with those labels".to_owned(),
        None => {
            let models = cell.models_in(queue, |_| true).into_iter().filter(|model| !model.is_empty());
            format!("has no such node (the GPU models that its nodes state: {})", listing(models, "and"))
        }
        Some(_) if let Some(most) = most_in_one_domain(cell, capacity, shape) => format!("has {most}"),
        Some(largest) => {
            let total = in_terms_of(capacity.total(shape, &cell.layout().selected_by(shape)), shape.total());
            format!("has {total} in all, and {largest} on its largest node")
        }
    };
    let mut partial = cell.models_in(queue, |_| shape.models().is_empty() && shape.total().gpu > 0);
    partial.retain(|model| gpu_model::is_partial(model));
    let hint = if partial.is_empty() {
        String::new()
    } else {
        format!(
            "; it gets a part of a GPU only if its `gpu_model` is {}",
            listing(partial.into_iter().chain([gpu_model::ANY]), "or")
        )
    };
    format!("the job needs {shape}, but {title} {has}{}{hint}", objections(cell, queue, shape))
}

/// Returns a reason code, and a sentence on what a shape lacks in the room that is free.
pub(super) fn shortage(cell: &Cell, rooms: &RoomIndex, shape: &Shape) -> (&'static str, String) {
    let free = rooms.total(shape, &cell.layout().selected_by(shape));
    let need = shape.total();
    let has = in_terms_of(free, need);
    for (name, each, workers) in
        shape.groups.iter().flat_map(|g| g.demand.counters.iter().map(|(name, &n)| (name, n, g.workers)))
    {
        let counts = rooms
            .classes()
            .map(|(class, nodes)| class.room.counters.get(name).map_or(0, |left| left * nodes.len() as u64));
        let left: u64 = counts.sum();
        if left < each * u64::from(workers) {
            return ("queue_full", format!("it needs {shape}, and the queue has {} free", counted(name, left)));
        }
    }
    let Some(most) = roomiest(cell, rooms, shape).filter(|_| free.covers(need)) else {
        return ("queue_full", format!("it needs {shape}, and the queue has {has} free"));
    };
    if let Some(clash) = most_in_one_domain(cell, rooms, shape).or_else(|| clash(cell, rooms, shape)) {
        return ("fragmented", format!("it needs {shape}; the queue has {has} free in all, but {clash}"));
    }
    let freest_gpu = rooms
        .classes()
        .filter_map(|(class, _)| class.room.gpus.iter().max())
        .max()
        .map_or(0, |&share| u64::from(share));
    let most = if shape.groups.iter().any(|group| u64::from(group.demand.share()) > freest_gpu) {
        format!("the most on one GPU is {}", decimal(freest_gpu.into(), 3))
    } else {
        format!("the most on one node is {most}")
    };
    ("fragmented", format!("it needs {shape}; the queue has {has} free in all, but not in that shape: {most}"))
}

/// Describes the rules that keep a shape's workers off a queue's nodes, with how many nodes each rules out.
pub(super) fn objections(cell: &Cell, queue: QueueId, shape: &Shape) -> String {
    let mut found: BTreeMap<String, BTreeSet<NodeId>> = BTreeMap::new();
    for rules in shape.groups.iter().filter_map(|group| group.demand.rules.as_ref()) {
        for &node in cell.queue(queue).capacity.classes().flat_map(|(_, nodes)| nodes) {
            if let Some(objection) = rules.objection(&cell.layout()[node].machine) {
                found.entry(objection).or_default().insert(node);
            }
        }
    }
    let parts = found.iter().map(|(objection, nodes)| format!("{} {objection}", count(nodes.len(), "node")));
    if found.is_empty() { String::new() } else { format!("; that leaves out {}", listing(parts, "and")) }
}

/// Describes a mark that keeps a worker off a node that suits it.
fn clash(cell: &Cell, rooms: &RoomIndex, shape: &Shape) -> Option<String> {
    shape.groups.iter().find_map(|group| {
        let rules = group.demand.rules.as_ref()?;
        let suits = cell.layout().selected_by(shape);
        rooms.classes().find_map(|(class, nodes)| {
            // A mark that can be named in full says more than another team's.
            let clashes = rules.shuns.iter().filter(|mark| class.room.marks.contains(mark));
            let mark = clashes.min_by_key(|mark| mark.public_name.is_some())?;
            let node = *nodes.iter().find(|&&node| suits(node, &group.demand))?;
            Some(format!(
                "{} keeps it off `{}`",
                mark.public_name.as_ref().unwrap_or(&mark.name),
                cell.layout()[node].machine.name
            ))
        })
    })
}
