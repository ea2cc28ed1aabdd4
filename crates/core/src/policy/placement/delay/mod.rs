//! Least predicted completion time: the job's own, plus what it adds to the jobs that run already.

mod gang;
mod patience;

use super::scorer::{TopK, choice};
use super::{ScoreContext, Scorer};
use crate::delay::Choice;
use crate::index::Class;
use crate::job::DelayWait;
use crate::{NodeId, Span};

/// Sums that differ by less than this fraction count as equal, since the order of addition can cause that much.
const ROUNDING: f64 = 1e-12;

pub struct Delay;

/// Room for some of a job's workers on one node, now or in `ready` seconds.
#[derive(Clone, Copy)]
struct Opening {
    node: NodeId,
    workers: u32,
    ready: f64,
}

/// Returns the best places for one worker, each with the seconds until it is ready. Ties go to the first, which is the
/// tightest.
fn rank_singly(context: &ScoreContext, openings: impl Iterator<Item = (NodeId, f64)>) -> Vec<(f64, Choice)> {
    let predictor = context.predictor;
    let mut top = TopK::new();
    for (node, ready) in openings {
        let could_place =
            top.bound().is_none_or(|bound| predictor.could_beat(node, ready, bound * (1.0 - ROUNDING) - ready));
        if could_place && (context.question.allowed)(node) {
            let delays = predictor.delays(&[node], ready);
            top.offer(ready + delays.total(), (ready, choice(node, delays, Some(ready + delays.total()))));
        }
    }
    top.entries().collect()
}

impl Scorer for Delay {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let demand = context.question.demand;
        let workers = context.question.shape.workers();
        let mut places = Vec::new();
        if workers > 1 && context.placed.is_empty() {
            let opening = |(node, class): (_, &Class)| Opening {
                node,
                workers: class.room.slots(demand).min(workers),
                ready: 0.0,
            };
            places = gang::rank(&context, context.nodes().map(opening).collect());
        }
        // A gang of unequal workers may fit only one at a time.
        if places.is_empty() {
            places = rank_singly(&context, gang::nearest_nodes(&context).map(|node| (node, 0.0)));
        }
        places.into_iter().map(|(_, choice)| choice).collect()
    }

    fn better_later(&self, context: ScoreContext, best: &Choice, patience: Span) -> Option<DelayWait> {
        patience::better_later(&context, best, patience)
    }
}
