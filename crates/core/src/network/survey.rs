//! What probes have measured, and which pairs of nodes they are to measure.

use std::collections::BTreeMap;

use super::{Level, Site, Topology};
use crate::NodeId;

/// The fresh measurements from probes. They are not stored, since probes send them again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    pub readings: Vec<Reading>,
    pub processors: Vec<Processor>,
}

/// One measurement of the route between two nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub from: NodeId,
    pub to: NodeId,
    /// The round-trip time in seconds.
    pub rtt: f64,
    pub bytes_per_second: f64,
}

/// One measurement of a node's CPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    pub node: NodeId,
    /// The speed of one thread, in any unit that all nodes share.
    pub pace: f64,
    pub contention: Option<f64>,
}

/// Two sibling sites to measure between, and the node that represents each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub sites: [Site; 2],
    pub nodes: [NodeId; 2],
}

impl Topology {
    /// Pairs each site with its next few siblings, so that the number of samples is linear in the number of nodes. A
    /// site's nodes take turns to represent it.
    pub fn samples(&self, nodes: impl Iterator<Item = NodeId>) -> Vec<Sample> {
        let mut families: BTreeMap<Option<Site>, BTreeMap<Site, Vec<NodeId>>> = BTreeMap::new();
        for node in nodes {
            let mut parent = None;
            for site in self.chain(node).sites() {
                families.entry(parent.replace(site)).or_default().entry(site).or_default().push(node);
            }
        }
        let mut samples = Vec::new();
        for family in families.into_values() {
            let family: Vec<(Site, Vec<NodeId>)> = family.into_iter().collect();
            for (at, (site, members)) in family.iter().enumerate() {
                // Links between zones differ most, and there are few of them.
                let is_wide =
                    [Level::Region, Level::Zone].iter().any(|&level| self.chain(*site).at(level) == Some(*site));
                for step in (1..family.len()).take(if is_wide { 8 } else { 3 }) {
                    let (other, theirs) = &family[(at + step) % family.len()];
                    let nodes = [theirs[(step - 1) % theirs.len()], members[(step - 1) % members.len()]];
                    samples.push(Sample { sites: [*other, *site], nodes });
                }
            }
        }
        samples
    }
}
