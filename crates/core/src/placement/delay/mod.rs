//! Least predicted completion time: the job's own, plus what it adds to the jobs that run already.

mod gang;
mod patience;

use super::weigher::Podium;
use super::{Inquiry, Weigher};
use crate::delay::{Choice, Linger};
use crate::{NodeId, Span};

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
        // Each test costs more than the one before, and few nodes pass them all.
        if podium.would_take(ready + predictor.demands.seconds / predictor.speed(node))
            && podium.would_take(ready + predictor.alone(node).own())
            && (inquiry.question.allowed)(node)
        {
            let delays = predictor.delays(&[node], ready);
            podium.offer(ready + delays.total(), (node, ready, delays));
        }
    }
    let place = |(node, ready, delays): (_, f64, crate::delay::Delays)| {
        (ready, super::weigher::choice(node, delays, Some(ready + delays.total())))
    };
    podium.entries().map(place).collect()
}

impl Weigher for Delay {
    fn rank(&mut self, inquiry: Inquiry) -> Vec<Choice> {
        let (demand, workers) = (inquiry.question.demand, inquiry.question.shape.workers());
        let mut places = Vec::new();
        if workers > 1 && inquiry.placed.is_empty() {
            let opening = |(node, class): (_, &crate::index::Class)| Opening {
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
