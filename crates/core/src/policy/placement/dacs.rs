//! The steps of DACS (Lai, Wang and Wei, IEEE Internet of Things Journal, 2023). The formulas are ours.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::scorer::{TopK, choice};
use super::{Alpha, ScoreContext, Scorer};
use crate::NodeId;
use crate::delay::{Choice, Delays};
use crate::index::Class;
use crate::network::Network;
use crate::units::WHOLE;

/// Nodes whose score is within this fraction of the best are on the shortlist.
const TOLERANCE: f64 = 0.05;
/// The contention assumed for a node where it is neither declared nor measured.
const DEFAULT_CONTENTION: f64 = 0.25;
/// How many others each node's links are sampled to, for `alpha: auto`.
const LINKS_SAMPLED: usize = 4;

pub struct Dacs {
    alpha: Alpha,
    /// The cached alphas for `auto`, indexed by whether the job has GPUs.
    derived: [Option<(Arc<Network>, f64)>; 2],
    /// For each node, how many of the current gang's workers have been counted, and the longest round trip to them.
    farthest: FxHashMap<NodeId, (usize, f64)>,
}

/// Returns the coefficient of variation: the standard deviation over the mean.
fn variation(values: &[f64]) -> f64 {
    let mean =
        |of: &dyn Fn(f64) -> f64| values.iter().map(|&value| of(value)).sum::<f64>() / values.len().max(1) as f64;
    let middle = mean(&|value| value);
    if middle > 0.0 { mean(&|value| (value - middle) * (value - middle)).sqrt() / middle } else { 0.0 }
}

/// Gives more weight to whichever differs more: the time to compute, or the time to move a byte.
fn derive_alpha(ScoreContext { question, predictor, .. }: ScoreContext) -> f64 {
    let mut nodes: Vec<NodeId> = question.capacity.classes().flat_map(|(_, nodes)| nodes).copied().collect();
    nodes.sort_unstable();
    let count = nodes.len();
    let network = predictor.demands.network;
    let others = count.saturating_sub(1).min(LINKS_SAMPLED);
    let pairs = (0..count).flat_map(|at| (1..=others).map(move |nth| (at, (at + nth * count / (others + 1)) % count)));
    let routes = pairs.filter_map(|(from, to)| network.route(nodes[from].into(), nodes[to].into()));
    let links = variation(&routes.map(|route| 1.0 / route.bandwidth).collect::<Vec<_>>());
    let speeds = variation(&nodes.iter().map(|&node| 1.0 / predictor.speed(node)).collect::<Vec<_>>());
    if speeds + links < 1e-6 { 0.5 } else { (speeds / (speeds + links)).clamp(0.1, 0.9) }
}

fn delays(context: &ScoreContext, node: NodeId, class: &Class, to_peers: f64) -> Delays {
    let predictor = context.predictor;
    let demands = &predictor.demands;
    let alone = predictor.alone(node);
    let is_local = !demands.inputs.is_empty() && demands.inputs.iter().all(|&(site, _)| site == node.into());
    let network = to_peers + if is_local { 0.0 } else { alone.network };

    let all = context.question.capacity.room(node).unwrap_or(&class.room).cpu;
    let in_use = all.saturating_sub(class.room.cpu) as f64 / all.max(1) as f64;
    let contention = Some(predictor.contention(node)).filter(|&known| known > 0.0);
    // Crowding is halved, as the other two delays are at the default alpha.
    let crowding = alone.processing * contention.unwrap_or(DEFAULT_CONTENTION) * in_use / 2.0;
    Delays { processing: alone.processing, network, crowding }
}

impl Dacs {
    pub fn new(alpha: Alpha) -> Dacs {
        Dacs { alpha, derived: [None, None], farthest: FxHashMap::default() }
    }

    fn longest_round_trip(&mut self, ScoreContext { predictor, placed, .. }: ScoreContext, node: NodeId) -> f64 {
        if placed.is_empty() {
            return 0.0;
        }
        let (counted, longest) = self.farthest.entry(node).or_default();
        let routes =
            placed[*counted..].iter().filter_map(|peer| predictor.demands.network.route(peer.node.into(), node.into()));
        *longest = routes.map(|route| route.rtt).fold(*longest, f64::max);
        *counted = placed.len();
        *longest
    }

    fn alpha(&mut self, context: ScoreContext) -> f64 {
        if let Alpha::Fixed(thousandths) = self.alpha {
            return thousandths as f64 / WHOLE as f64;
        }
        let network = context.predictor.cell.network();
        let derived = &mut self.derived[usize::from(context.question.shape.total().gpu > 0)];
        derived.take_if(|(from, _)| !Arc::ptr_eq(from, network));
        derived.get_or_insert_with(|| (network.clone(), derive_alpha(context))).1
    }
}

impl Scorer for Dacs {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let alpha = self.alpha(context);
        if context.placed.is_empty() {
            self.farthest.clear();
        }
        let score_node = |(node, class)| {
            let delays = delays(&context, node, class, self.longest_round_trip(context, node));
            (alpha * delays.processing + (1.0 - alpha) * delays.network + delays.crowding, node, class, delays)
        };
        let scored: Vec<_> = context.nodes().map(score_node).collect();
        let cutoff = scored.iter().map(|&(score, ..)| score).fold(f64::MAX, f64::min) * (1.0 + TOLERANCE);
        let mut top = TopK::new();
        for (score, node, class, delays) in scored {
            let key = if score <= cutoff { (false, context.fullness(node, class)) } else { (true, 0.0) };
            top.offer((key, score, node), (node, delays, score));
        }
        top.entries().map(|(node, delays, score)| choice(node, delays, Some(score))).collect()
    }
}
