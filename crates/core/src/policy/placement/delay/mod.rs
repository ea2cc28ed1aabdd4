//! Least predicted completion time: the job's own, plus what it adds to the jobs that run already.

mod gang;
mod patience;

use super::weigher::{Podium, choice};
use super::{Inquiry, Weigher};
use crate::delay::Choice;
use crate::index::Class;
use crate::job::Linger;
use crate::{NodeId, Span};

/// Sums that differ by less than this part are equal, but for the order in which they were added.
const ROUNDING: f64 = 1e-12;

pub struct Delay;

/// Room for some of a job's workers on one node, now or after so many seconds.
#[derive(Clone, Copy)]
struct Opening {
    node: NodeId,
    workers: u32,
    ready: f64,
}

/// The best places for a lone worker, each with when it is ready. Equals go to the first, which is the tightest.
fn rank_singly(inquiry: &Inquiry, openings: impl Iterator<Item = (NodeId, f64)>) -> Vec<(f64, Choice)> {
    let (predictor, mut podium) = (inquiry.predictor, Podium::new());
    for (node, ready) in openings {
        let could_place =
            podium.bound().is_none_or(|bound| predictor.could_beat(node, ready, bound * (1.0 - ROUNDING) - ready));
        if could_place && (inquiry.question.allowed)(node) {
            let delays = predictor.delays(&[node], ready);
            podium.offer(ready + delays.total(), (ready, choice(node, delays, Some(ready + delays.total()))));
        }
    }
    podium.entries().collect()
}

impl Weigher for Delay {
    fn rank(&mut self, inquiry: Inquiry) -> Vec<Choice> {
        let (demand, workers) = (inquiry.question.demand, inquiry.question.shape.workers());
        let mut places = Vec::new();
        if workers > 1 && inquiry.placed.is_empty() {
            let opening = |(node, class): (_, &Class)| Opening {
                node,
                workers: class.room.slots(demand).min(workers),
                ready: 0.0,
            };
            places = gang::rank(&inquiry, inquiry.nodes().map(opening).collect());
        }
        // A gang of unequal workers may fit only one at a time.
        if places.is_empty() {
            places = rank_singly(&inquiry, gang::nearest_nodes(&inquiry).map(|node| (node, 0.0)));
        }
        places.into_iter().map(|(_, choice)| choice).collect()
    }

    fn better_later(&self, inquiry: Inquiry, best: &Choice, patience: Span) -> Option<Linger> {
        patience::better_later(&inquiry, best, patience)
    }
}
