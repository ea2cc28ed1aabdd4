//! Our reading of the Kubernetes default: the node with the largest parts of its CPU and memory left.

use super::{ScoreContext, Scorer};
use crate::delay::Choice;

pub struct LeastAllocated;

impl Scorer for LeastAllocated {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        context.lowest(|node, class| context.fullness(node, class))
    }
}
