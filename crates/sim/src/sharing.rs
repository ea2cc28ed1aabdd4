//! Divides the network's bandwidth among flows by weighted max-min fairness.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use allot_core::network::Wire;
use rustc_hash::FxHashMap;

/// Identifies a port or a link. A link is keyed by the names of its ends, because sites are renumbered when nodes come
/// or go.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WireKey {
    Port(Wire),
    Link(Arc<[String; 2]>),
}

pub struct Flow {
    /// The wires that the flow crosses, with their capacities. A wire that is crossed twice is listed twice.
    pub wires: Vec<(WireKey, f64)>,
    /// The flow's rate when it has the network to itself.
    pub max_rate: f64,
    /// The fraction of time in which the flow sends.
    pub duty: f64,
}

#[derive(Default)]
struct WireLoad {
    /// The capacity that no flow has been given yet.
    left: f64,
    /// The sum of the duties of the flows whose rates are not fixed yet.
    demand: f64,
    flows: Vec<usize>,
}

impl WireLoad {
    /// Returns the rate at which this wire fills up, as bits. The bits of positive floats sort as the floats do.
    fn level(&self) -> u64 {
        (self.left.max(0.0) / self.demand.max(1e-12)).to_bits()
    }
}

/// Returns each flow's rate while it sends. All rates grow together, and each stops when one of its wires is full.
pub fn rates(flows: &[&Flow]) -> Vec<f64> {
    // A flow's own limit is a wire that only it uses.
    let own =
        |(at, flow): (usize, &&Flow)| WireLoad { left: flow.max_rate * flow.duty, demand: flow.duty, flows: vec![at] };
    let mut loads: Vec<WireLoad> = flows.iter().enumerate().map(own).collect();
    let mut numbers: FxHashMap<&WireKey, usize> = FxHashMap::default();
    for (at, flow) in flows.iter().enumerate() {
        for (wire, capacity) in &flow.wires {
            let number = *numbers.entry(wire).or_insert_with(|| {
                loads.push(WireLoad { left: *capacity, ..WireLoad::default() });
                loads.len() - 1
            });
            loads[number].demand += flow.duty;
            loads[number].flows.push(at);
        }
    }
    let mut fullest: BinaryHeap<_> = (0..).zip(&loads).map(|(number, load)| Reverse((load.level(), number))).collect();
    let mut rates: Vec<Option<f64>> = vec![None; flows.len()];
    while let Some(Reverse((level, number))) = fullest.pop() {
        // Levels only rise, so a stale entry goes back in its new place.
        if loads[number].level() > level {
            fullest.push(Reverse((loads[number].level(), number)));
            continue;
        }
        let rate = f64::from_bits(level);
        for at in std::mem::take(&mut loads[number].flows) {
            if rates[at].is_none() {
                rates[at] = Some(rate.clamp(f64::MIN_POSITIVE, flows[at].max_rate));
                for (wire, _) in &flows[at].wires {
                    let load = &mut loads[numbers[wire]];
                    load.left -= rate * flows[at].duty;
                    load.demand -= flows[at].duty;
                }
            }
        }
    }
    rates.into_iter().flatten().collect()
}
