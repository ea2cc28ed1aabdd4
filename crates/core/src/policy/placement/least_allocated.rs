//! Our reading of the Kubernetes default: the node with the largest parts of its CPU and memory left.

use super::{Inquiry, Weigher};
use crate::delay::Choice;

pub struct LeastAllocated;

impl Weigher for LeastAllocated {
    fn rank(&mut self, inquiry: Inquiry) -> Vec<Choice> {
        inquiry.lowest(|node, class| inquiry.fullness(node, class))
    }
}
