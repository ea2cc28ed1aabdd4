//! Our reading of ElasticFog (Nguyen et al., IEEE Access, 2020), which divides workers among locations in proportion to
//! their traffic. A location's traffic is the inputs that lie there, of this job and of those that run.

use rustc_hash::FxHashMap;

use super::{ScoreContext, Scorer};
use crate::delay::Choice;
use crate::network::Site;

pub struct ElasticFog;

impl Scorer for ElasticFog {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let cell = context.predictor.cell;
        let demands = &context.predictor.demands;
        let locality = |site: Site| demands.network.topology.locality(site);
        let mut workers: FxHashMap<Site, usize> = FxHashMap::default();
        let running = cell.layout().node_ids().map(|node| (node, cell.assignments(node).len()));
        for (node, count) in running.chain(context.placed.iter().map(|placement| (placement.node, 1))) {
            *workers.entry(locality(node.into())).or_default() += count;
        }
        let gang = f64::from(context.question.shape.workers());
        context.lowest(|node, class| {
            let here = locality(node.into());
            let own: f64 = demands.inputs.iter().filter(|(at, _)| locality(*at) == here).map(|(_, bytes)| bytes).sum();
            let traffic = own * gang + cell.traffic().inputs_at(here);
            (-traffic / (workers[&here] + 1) as f64, context.fullness(node, class))
        })
    }
}
