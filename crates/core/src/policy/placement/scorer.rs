//! What the policies that go by delay, and their baselines, have in common.

use super::Question;
use crate::delay::{Choice, Delays, Predictor};
use crate::index::Class;
use crate::job::DelayWait;
use crate::job::WorkerPlacement;
use crate::{NodeId, Span};

/// The winner and its runners-up.
const PLACES_KEPT: usize = 4;

#[derive(Clone, Copy)]
pub struct ScoreContext<'a> {
    pub question: Question<'a>,
    pub predictor: &'a Predictor<'a>,
    /// The gang's earlier workers.
    pub placed: &'a [WorkerPlacement],
}

/// A policy that looks at each node, and not only at the room on it. It may keep caches, which must change no choice.
pub trait Scorer: Send + Sync {
    /// The best few places, best first. There must be one whenever an allowed node has room.
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice>;

    /// A place that is worth waiting for, at most so long, in place of the best there is.
    fn better_later(&self, _context: ScoreContext, _best: &Choice, _patience: Span) -> Option<DelayWait> {
        None
    }

    /// A run of planning is over. What was meant for other jobs in it must not sway the next.
    fn forget(&mut self) {}
}

/// The entries with the lowest keys, lowest first. Of equals, the first to come goes first.
pub(super) struct Podium<K, T>(Vec<(K, T)>);

impl<K: PartialOrd + Copy, T> Podium<K, T> {
    pub fn new() -> Self {
        Podium(Vec::new())
    }

    /// The key to beat, once it is full.
    pub fn bound(&self) -> Option<K> {
        self.0.get(PLACES_KEPT - 1).map(|&(last, _)| last)
    }

    pub fn offer(&mut self, key: K, entry: T) {
        if self.bound().is_none_or(|bound| key < bound) {
            self.0.insert(self.0.partition_point(|(other, _)| *other <= key), (key, entry));
            self.0.truncate(PLACES_KEPT);
        }
    }

    pub fn entries(self) -> impl Iterator<Item = T> {
        self.0.into_iter().map(|(_, entry)| entry)
    }
}

impl<'a> ScoreContext<'a> {
    /// The nodes with room for the worker, tightest first, whether or not they are allowed.
    pub(super) fn roomy_nodes(&self) -> impl Iterator<Item = (NodeId, &'a Class)> + use<'a> {
        let Question { rooms, shape, demand, .. } = self.question;
        rooms.fitting_nodes(shape, demand, &|_, _| true)
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = (NodeId, &'a Class)> + use<'a> {
        let allowed = self.question.allowed;
        self.roomy_nodes().filter(move |&(node, _)| allowed(node))
    }

    /// The parts of a node's CPU and memory that would be left with the worker on it.
    pub(super) fn parts_left(&self, node: NodeId, class: &Class) -> [f64; 2] {
        let (Question { capacity, demand, .. }, room) = (self.question, &class.room);
        let all = capacity.room(node).unwrap_or(room);
        [(room.cpu - demand.size.cpu, all.cpu), (room.memory - demand.size.memory, all.memory)]
            .map(|(left, all)| left as f64 / all.max(1) as f64)
    }

    /// Lowest for the node with most of those left.
    pub(super) fn fullness(&self, node: NodeId, class: &Class) -> f64 {
        1.0 - self.parts_left(node, class).iter().sum::<f64>() / 2.0
    }

    /// For a policy that gives each node a key. Equal keys go to the first node declared.
    pub(super) fn lowest<K: PartialOrd + Copy>(&self, mut key: impl FnMut(NodeId, &Class) -> K) -> Vec<Choice> {
        let mut podium = Podium::new();
        self.nodes().for_each(|(node, class)| podium.offer((key(node, class), node), node));
        podium.entries().map(|node| choice(node, self.predictor.alone(node), None)).collect()
    }
}

pub(super) fn choice(node: NodeId, delays: Delays, score: Option<f64>) -> Choice {
    Choice { nodes: vec![node], delays, score }
}
