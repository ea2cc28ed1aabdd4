//! The last hour of each node's load. It is kept in memory, and thinned so that a large cluster takes no more of it.

use std::collections::{BTreeMap, VecDeque};

use allot_api::map::{LoadPoint, MachineLoad, NodeLoad};
use allot_api::status::timestamp;
use allot_core::{NodeId, Span, Time};

use allot_executor::NodeReading;

const LENGTH: Span = Span::secs(3600);
const SHORTEST_STEP: Span = Span::secs(10);
const MAX_POINTS: u64 = 100_000;
/// A reading that is older than this is not shown as the current load.
const MAX_READING_AGE: Span = Span::secs(300);

#[derive(Default)]
pub struct NodeHistory {
    latest: (Time, BTreeMap<NodeId, NodeReading>),
    /// The past samples, oldest first. Each is sorted by node.
    past: VecDeque<(Time, Vec<(NodeId, MachineLoad)>)>,
}

impl NodeHistory {
    fn step(&self) -> Span {
        Span(LENGTH.0 * self.latest.1.len() as u64 / MAX_POINTS).max(SHORTEST_STEP)
    }

    pub fn record(&mut self, now: Time, nodes: BTreeMap<NodeId, NodeReading>) {
        self.latest = (now, nodes);
        self.past.retain(|&(at, _)| now - at < LENGTH);
        if self.past.back().is_none_or(|&(at, _)| now - at >= self.step()) {
            self.past.push_back((now, self.latest.1.iter().map(|(&node, reading)| (node, reading.load)).collect()));
        }
    }

    pub fn latest_of(&self, node: NodeId, now: Time) -> NodeReading {
        self.latest.1.get(&node).filter(|_| now - self.latest.0 < MAX_READING_AGE).cloned().unwrap_or_default()
    }

    pub fn of(&self, node: NodeId, now: Time, unmeasured: Vec<String>) -> NodeLoad {
        let latest = self.latest_of(node, now);
        let points = self.past.iter().filter(|(at, _)| now - *at < LENGTH).filter_map(|(at, loads)| {
            let found = loads.binary_search_by_key(&node, |&(id, _)| id).ok()?;
            Some(LoadPoint { at: timestamp(*at), load: loads[found].1 })
        });
        // If samples come less often than the step, report their real interval.
        let gaps = self.past.iter().zip(self.past.iter().skip(1)).map(|(before, after)| after.0 - before.0);
        let step = gaps.min().unwrap_or_else(|| self.step()).as_secs_f64();
        NodeLoad { now: latest.load, devices: latest.devices, step, points: points.collect(), unmeasured }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_cluster_keeps_an_hour_in_a_bounded_number_of_points() {
        let mut node_history = NodeHistory::default();
        let end = Time(0) + Span::secs(7200);
        let nodes: BTreeMap<_, _> = (0..5000).map(|node| (NodeId(node), NodeReading::default())).collect();
        for at in (0..=end.0).step_by(60_000) {
            node_history.record(Time(at), nodes.clone());
        }
        let load = node_history.of(NodeId(7), end, Vec::new());
        assert_eq!((load.points.len(), load.step), (20, 180.0));
        assert_eq!(node_history.past.iter().map(|(_, loads)| loads.len() as u64).sum::<u64>(), MAX_POINTS);
    }
}
