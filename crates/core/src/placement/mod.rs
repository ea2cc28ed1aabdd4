//! Placement policies. To add one, write a file and list it in [`POLICIES`].

mod pack;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use crate::index::{Class, NodeFilter, RoomIndex};
use crate::resources::{Demand, Devices, Shape};
use crate::{NodeId, Refusal};

pub const DEFAULT: &str = "pack";

const POLICIES: &[(&str, &dyn Policy)] = &[("pack", &pack::Pack), ("spread", &spread::Spread)];

/// Chooses where one worker goes. A gang's workers are placed one after another.
pub trait Policy: Sync {
    /// Must choose a place whenever an allowed node has room.
    fn choose(
        &self,
        rooms: &RoomIndex,
        shape: &Shape,
        demand: &Demand,
        allowed: NodeFilter,
    ) -> Option<(NodeId, Devices)>;
}

pub fn by_name(name: &str) -> Result<&'static dyn Policy, Refusal> {
    crate::refusal::keyword("placement policy", name, POLICIES)
}

/// The first allowed node with the free GPU, CPU and memory of the first class that has one. Classes that differ only
/// in model, or in how their free GPU is spread, are equally good.
fn first_of_the_best<'a>(
    classes: impl Iterator<Item = (&'a Class, &'a BTreeSet<NodeId>)>,
    allowed: NodeFilter,
) -> Option<NodeId> {
    let mut best = None;
    for (class, nodes) in classes {
        let free = (class.gpu, class.room.cpu, class.room.memory);
        if best.is_some_and(|(found, _)| found != free) {
            break;
        }
        let first = nodes.iter().find(|&&node| allowed(node)).map(|&node| (free, node));
        best = best.into_iter().chain(first).min();
    }
    best.map(|(_, node)| node)
}
