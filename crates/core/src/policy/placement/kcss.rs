//! Our reading of KCSS (Menouer, Journal of Supercomputing, 2020): TOPSIS with equal weights, favouring nodes that are
//! well used, already at work, have few containers and get the image soonest. Its disk criterion is left out.

use super::{ScoreContext, Scorer};
use crate::NodeId;
use crate::delay::{Choice, Demands};
use crate::index::Class;

pub struct Kcss;

/// Returns a node's criteria, where less is better: CPU left, memory left, whether it is idle, its number of workers,
/// and the time to pull the image.
fn criteria(context: &ScoreContext, placed: &[(NodeId, usize)], node: NodeId, class: &Class) -> [f64; 5] {
    let predictor = context.predictor;
    let demands = &predictor.demands;
    let [cpu, memory] = context.parts_left(node, class);
    let own = placed.binary_search_by_key(&node, |&(node, _)| node).map_or(0, |at| placed[at].1);
    let workers = predictor.cell.assignments(node).len() + own;
    let image = demands.image.filter(|_| predictor.lacks_image(node));
    let pull = image.and_then(|(_, bytes)| demands.leg(demands.network.registry, node, bytes));
    [cpu, memory, f64::from(workers == 0), workers as f64, pull.map_or(0.0, |leg| leg.bytes / leg.route.bandwidth)]
}

impl Scorer for Kcss {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let placed = Demands::tally(&context.placed.iter().map(|placement| placement.node).collect::<Vec<_>>());
        let mut best = [f64::MAX; 5];
        let mut worst = [0f64; 5];
        let mut squares = [0f64; 5];
        for (node, class) in context.nodes() {
            for (at, value) in criteria(&context, &placed, node, class).into_iter().enumerate() {
                best[at] = best[at].min(value);
                worst[at] = worst[at].max(value);
                squares[at] += value * value;
            }
        }
        context.lowest(|node, class| {
            let values = criteria(&context, &placed, node, class);
            let [from_best, from_worst] = [best, worst].map(|ideal| {
                let gaps =
                    (0..5).map(|at| (values[at] - ideal[at]) * (values[at] - ideal[at]) / squares[at].max(1e-12));
                gaps.sum::<f64>().sqrt()
            });
            from_best / (from_best + from_worst).max(1e-12)
        })
    }
}
