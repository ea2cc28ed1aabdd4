//! Our reading of the network-aware scheduler of Santos et al. (NetSoft, 2019): the shortest round trip to the job's
//! largest input, among the nodes whose way there has bandwidth to spare.

use super::{ScoreContext, Scorer};
use crate::delay::Choice;

pub struct Nas;

impl Scorer for Nas {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let predictor = context.predictor;
        let demands = &predictor.demands;
        context.lowest(|node, class| {
            let leg = demands.inputs.first().and_then(|&(site, bytes)| demands.leg(site, node, bytes));
            // Other transfers would at least halve its rate.
            let is_crowded = leg.is_some_and(|leg| {
                let mut wires = demands.network.wires(leg.from, leg.to, &leg.route);
                wires.any(|wire| {
                    (leg.bytes + predictor.overlap(wire, leg.bytes)) / wire.1 >= 2.0 * leg.bytes / leg.route.bandwidth
                })
            });
            (is_crowded, leg.map_or(0.0, |leg| leg.route.rtt), context.fullness(node, class))
        })
    }
}
