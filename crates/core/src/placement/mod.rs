//! Placement policies. To add one, write a file and list it in [`POLICIES`].

mod defrag;
mod pack;
mod shortlist;
mod spread;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::index::{Class, NodeFilter, RoomIndex, Serial};
use crate::mix::Counts;
use crate::resources::{Demand, Devices, Shape};
use crate::{NodeId, Refusal};

pub const DEFAULT: &str = "defrag";

pub type Maker = fn() -> Box<dyn Policy>;

const POLICIES: &[(&str, Maker)] = &[
    ("defrag", || Box::<defrag::Defrag>::default()),
    ("pack", || Box::new(pack::Pack)),
    ("spread", || Box::new(spread::Spread)),
];

/// One worker to place, and all that a policy may know.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub shape: &'a Shape,
    pub demand: &'a Demand,
    pub rooms: &'a RoomIndex,
    pub allowed: NodeFilter<'a>,
    /// The queue's nodes, were they empty.
    pub capacity: &'a RoomIndex,
    pub mix: &'a Arc<Counts>,
}

/// Chooses where one worker goes. A gang's workers are placed one after another.
///
/// An instance serves one index of rooms under one layout. It may keep caches, which must change no choice.
pub trait Policy: Send + Sync {
    /// Must choose a place whenever an allowed node has room.
    fn choose(&mut self, question: Question) -> Option<(NodeId, Devices)>;
}

pub fn by_name(name: &str) -> Result<Maker, Refusal> {
    crate::refusal::keyword("placement policy", name, POLICIES)
}

impl Question<'_> {
    /// The first allowed node among the classes that tie with the first to have one. They must come best first.
    fn first_of_the_best<K: Ord + Copy>(&self, classes: impl Iterator<Item = (K, Serial)>) -> Option<(K, NodeId)> {
        let mut best = None;
        for (key, serial) in classes {
            if best.is_some_and(|(found, _)| found != key) {
                break;
            }
            let first = self.rooms.nodes_of(serial, self.allowed).next().map(|node| (key, node));
            best = best.into_iter().chain(first).min();
        }
        best
    }
}

fn by_free_room((serial, class): (Serial, &Class)) -> ((u64, u64, u64), Serial) {
    (class.free(), serial)
}
