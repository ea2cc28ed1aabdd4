//! Our reading of TSRA (Yin, Luo and Luo, IEEE Transactions on Industrial Informatics, 2018): a task stays on the fog
//! node that has its data if it would end in time there, and else goes where transfer and run take least.

use super::{ScoreContext, Scorer};
use crate::delay::Choice;

pub struct Tsra;

impl Scorer for Tsra {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let predictor = context.predictor;
        let home = predictor.demands.inputs.first().map(|&(site, _)| site);
        context.lowest(|node, class| {
            let time = predictor.alone(node).own();
            let is_in_time = predictor.job.spec.time_limit.is_some_and(|limit| time <= limit.as_secs_f64());
            (!(is_in_time && home == Some(node.into())), time, context.fullness(node, class))
        })
    }
}
