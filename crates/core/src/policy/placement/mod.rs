//! Placement policies. To add one, write a file and list it in [`POLICIES`].

mod dacs;
mod defrag;
mod delay;
mod elasticfog;
mod flow;
mod kcss;
mod least_allocated;
mod nas;
mod pack;
mod scorer;
mod shortlist;
mod spread;
#[cfg(test)]
mod tests;
mod tsra;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub use self::flow::Budget;
pub use self::scorer::{ScoreContext, Scorer};
use crate::index::{Class, NodeFilter, RoomIndex, Serial};
use crate::mix::Counts;
use crate::refusal::{keyword, quoted};
use crate::resources::{Demand, Devices, Shape};
use crate::units::{WHOLE, decimal};
use crate::{NodeId, Refusal, refuse};

pub const DEFAULT: &str = "defrag";
/// The policies that take a parameter, each with the parameter's name.
const PARAMETERS: [(&str, &str); 2] = [("dacs", "alpha"), ("flow", "budget")];

/// A placement policy, which looks either at free room alone or at each node.
pub enum Placer {
    ByRoom(Box<dyn Policy>),
    ByNode(Box<dyn Scorer>),
}

type Maker = fn(Option<&str>) -> Result<Placer, Refusal>;

const POLICIES: &[(&str, Maker)] = &[
    ("defrag", |_| Ok(Placer::ByRoom(Box::<defrag::Defrag>::default()))),
    ("pack", |_| Ok(Placer::ByRoom(Box::new(pack::Pack)))),
    ("spread", |_| Ok(Placer::ByRoom(Box::new(spread::Spread)))),
    ("delay", |_| Ok(Placer::ByNode(Box::new(delay::Delay)))),
    ("flow", |budget| Ok(Placer::ByNode(Box::new(flow::Flow::new(budget.map(str::parse).transpose()?))))),
    ("dacs", |alpha| Ok(Placer::ByNode(Box::new(dacs::Dacs::new(alpha.map_or(Ok(Alpha::HALF), str::parse)?))))),
    ("least-allocated", |_| Ok(Placer::ByNode(Box::new(least_allocated::LeastAllocated)))),
    ("elasticfog", |_| Ok(Placer::ByNode(Box::new(elasticfog::ElasticFog)))),
    ("tsra", |_| Ok(Placer::ByNode(Box::new(tsra::Tsra)))),
    ("nas", |_| Ok(Placer::ByNode(Box::new(nas::Nas)))),
    ("kcss", |_| Ok(Placer::ByNode(Box::new(kcss::Kcss)))),
];

/// The weight of processing delay against network delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alpha {
    /// A fixed weight, in thousandths.
    Fixed(u64),
    Auto,
}

impl Alpha {
    const HALF: Alpha = Alpha::Fixed(WHOLE / 2);
}

impl FromStr for Alpha {
    type Err = Refusal;
    fn from_str(text: &str) -> Result<Alpha, Refusal> {
        match text.trim().parse::<f64>() {
            Ok(weight) if (0.0..=1.0).contains(&weight) => Ok(Alpha::Fixed((weight * WHOLE as f64).round() as u64)),
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Alpha::Auto),
            _ => {
                refuse!(Invalid, "{} is not an alpha; write a number from 0 to 1 such as 0.25, or `auto`", quoted(text))
            }
        }
    }
}

impl fmt::Display for Alpha {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Alpha::Fixed(thousandths) => f.write_str(&decimal((*thousandths).into(), 3)),
            Alpha::Auto => f.write_str("auto"),
        }
    }
}

/// Splits a setting such as `pack` or `dacs:0.25` into the policy and its parameter.
pub fn parts(setting: &str) -> (&str, Option<&str>) {
    setting.split_once(':').map_or((setting, None), |(name, parameter)| (name.trim(), Some(parameter)))
}

/// Returns the name of a policy's parameter.
pub fn parameter_of(policy: &str) -> Option<&'static str> {
    PARAMETERS.iter().find(|(name, _)| name.eq_ignore_ascii_case(policy)).map(|&(_, parameter)| parameter)
}

/// Returns the refusal for a parameter that belongs to another policy.
pub fn not_taken(policy: &str, parameter: &str) -> Refusal {
    let taker = PARAMETERS.iter().find(|(_, name)| *name == parameter).map_or("", |(taker, _)| taker);
    Refusal::invalid(format!("placement {} has no {parameter}; leave that out, or use `{taker}`", quoted(policy)))
}

/// One worker to place, and all that a policy may know.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub shape: &'a Shape,
    pub demand: &'a Demand,
    pub rooms: &'a RoomIndex,
    pub allowed: NodeFilter<'a>,
    /// The room that the queue's nodes would have if they were empty.
    pub capacity: &'a RoomIndex,
    pub mix: &'a Arc<Counts>,
}

/// Chooses where one worker goes. A gang's workers are placed one after another.
///
/// An instance serves one index of rooms under one layout. It may keep caches, which must change no choice.
pub trait Policy: Send + Sync {
    /// Returns a node and its devices. It must choose a place whenever an allowed node has room.
    fn choose(&mut self, question: Question) -> Option<(NodeId, Devices)>;
}

pub fn by_name(setting: &str) -> Result<Placer, Refusal> {
    let (name, parameter) = parts(setting);
    let make = keyword("placement policy", name, POLICIES)?;
    match parameter.filter(|_| parameter_of(name).is_none()) {
        Some(given) => Err(not_taken(name, if given.ends_with('s') { "budget" } else { "alpha" })),
        None => make(parameter),
    }
}

impl Question<'_> {
    /// Returns the first allowed node among the classes with the best key that has any. `classes` must come best first.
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
