//! How transfers divide the network between them: max-min fairness, with weights.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use allot_core::network::Wire;
use rustc_hash::FxHashMap;

/// A port or a link. Sites are numbered afresh when nodes come or go, so a link goes by the names of its ends.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Line {
    Port(Wire),
    Link(Arc<[String; 2]>),
}

pub struct Flow {
    /// Each with its capacity. One that is crossed twice is listed twice.
    pub wires: Vec<(Line, f64)>,
    /// Its rate with the network to itself.
    pub most: f64,
    /// The part of the time in which it sends.
    pub duty: f64,
}

#[derive(Default)]
struct Shared {
    left: f64,
    /// The duties of the flows that still grow.
    demand: f64,
    flows: Vec<usize>,
}

impl Shared {
    /// The bits of positive floats sort as the floats do.
    fn level(&self) -> u64 {
        (self.left.max(0.0) / self.demand.max(1e-12)).to_bits()
    }
}

/// Each flow's rate while it sends. All grow together, and each stops when one of its wires is full.
pub fn rates(flows: &[&Flow]) -> Vec<f64> {
    // A flow's own limit is a wire that only it uses.
    let own = |(at, flow): (usize, &&Flow)| Shared { left: flow.most * flow.duty, demand: flow.duty, flows: vec![at] };
    let mut shared: Vec<Shared> = flows.iter().enumerate().map(own).collect();
    let mut numbers: FxHashMap<&Line, usize> = FxHashMap::default();
    for (at, flow) in flows.iter().enumerate() {
        for (wire, capacity) in &flow.wires {
            let number = *numbers.entry(wire).or_insert_with(|| {
                shared.push(Shared { left: *capacity, ..Shared::default() });
                shared.len() - 1
            });
            shared[number].demand += flow.duty;
            shared[number].flows.push(at);
        }
    }
    let mut fullest: BinaryHeap<_> = (0..).zip(&shared).map(|(number, it)| Reverse((it.level(), number))).collect();
    let mut rates: Vec<Option<f64>> = vec![None; flows.len()];
    while let Some(Reverse((level, number))) = fullest.pop() {
        // Levels only rise, so a stale entry goes back in its new place.
        if shared[number].level() > level {
            fullest.push(Reverse((shared[number].level(), number)));
            continue;
        }
        let rate = f64::from_bits(level);
        for at in std::mem::take(&mut shared[number].flows) {
            if rates[at].is_none() {
                rates[at] = Some(rate.clamp(f64::MIN_POSITIVE, flows[at].most));
                for (wire, _) in &flows[at].wires {
                    let it = &mut shared[numbers[wire]];
                    (it.left, it.demand) = (it.left - rate * flows[at].duty, it.demand - flows[at].duty);
                }
            }
        }
    }
    rates.into_iter().flatten().collect()
}
