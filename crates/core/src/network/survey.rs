//! What probes have measured, and which pairs of nodes they are to measure.

use std::collections::BTreeMap;

use super::{Level, Site, Topology};
use crate::NodeId;

/// Fresh figures only. They are not stored, since probes send theirs again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    pub readings: Vec<Reading>,
    pub processors: Vec<Processor>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub from: NodeId,
    pub to: NodeId,
    /// In seconds.
    pub rtt: f64,
    pub bytes_per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    pub node: NodeId,
    /// Of one thread, in any unit that all nodes share.
    pub pace: f64,
    pub contention: Option<f64>,
}

/// Two sites side by side, and a node in each that stands for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub sites: [Site; 2],
    pub nodes: [NodeId; 2],
}

impl Topology {
    /// Pairs each site with the next few beside it, so that the samples grow only as the nodes do. Its nodes take turns.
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
