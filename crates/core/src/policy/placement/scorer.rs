//! What the policies that go by delay, and their baselines, have in common.

use super::Question;
use crate::delay::{Choice, Delays, Predictor};
use crate::index::Class;
use crate::job::DelayWait;
use crate::job::WorkerPlacement;
use crate::{NodeId, Span};

/// How many places are kept: the winner and its runners-up.
const PLACES_KEPT: usize = 4;

/// All that a [`Scorer`] may know when it places one worker.
#[derive(Clone, Copy)]
pub struct ScoreContext<'a> {
    pub question: Question<'a>,
    pub predictor: &'a Predictor<'a>,
    /// The placements of the gang's earlier workers.
    pub placed: &'a [WorkerPlacement],
}

/// A policy that looks at each node, and not only at the room on it. It may keep caches, which must change no choice.
pub trait Scorer: Send + Sync {
    /// Returns the best few places, best first. There must be one whenever an allowed node has room.
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice>;

    /// Returns a wait of at most `patience` for a place that is better than `best`, if one is worth waiting for.
    fn better_later(&self, _context: ScoreContext, _best: &Choice, _patience: Span) -> Option<DelayWait> {
        None
    }

    /// Ends a planning pass. What was planned for other jobs in this pass must not affect the next.
    fn forget(&mut self) {}
}

/// The few entries with the lowest keys, lowest first. Ties go to the entry that was offered first.
pub(super) struct TopK<K, T>(Vec<(K, T)>);

impl<K: PartialOrd + Copy, T> TopK<K, T> {
    pub fn new() -> Self {
        TopK(Vec::new())
    }

    /// Returns the key that a new entry must beat, or `None` while the list is not full.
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
    /// Returns the nodes with room for the worker, tightest first, whether or not they are allowed.
    pub(super) fn fitting_nodes(&self) -> impl Iterator<Item = (NodeId, &'a Class)> + use<'a> {
        let Question { rooms, demand, .. } = self.question;
        rooms.fitting_nodes(demand, &|_, _| true)
    }

    /// Returns the allowed nodes with room for the worker, tightest first.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (NodeId, &'a Class)> + use<'a> {
        let allowed = self.question.allowed;
        self.fitting_nodes().filter(move |&(node, _)| allowed(node))
    }

    /// Returns the fractions of a node's CPU and memory that would be left with the worker on it.
    pub(super) fn parts_left(&self, node: NodeId, class: &Class) -> [f64; 2] {
        let Question { capacity, demand, .. } = self.question;
        let room = &class.room;
        let all = capacity.room(node).unwrap_or(room);
        [(room.cpu - demand.size.cpu, all.cpu), (room.memory - demand.size.memory, all.memory)]
            .map(|(left, all)| left as f64 / all.max(1) as f64)
    }

    /// Returns the mean fraction of a node's CPU and memory that would be in use with the worker on it.
    pub(super) fn fullness(&self, node: NodeId, class: &Class) -> f64 {
        1.0 - self.parts_left(node, class).iter().sum::<f64>() / 2.0
    }

    /// Returns the allowed nodes with the lowest keys. Ties go to the node that was declared first.
    pub(super) fn lowest<K: PartialOrd + Copy>(&self, mut key: impl FnMut(NodeId, &Class) -> K) -> Vec<Choice> {
        let mut top = TopK::new();
        for (node, class) in self.nodes() {
            top.offer((key(node, class), node), node);
        }
        top.entries().map(|node| choice(node, self.predictor.alone(node), None)).collect()
    }
}

pub(super) fn choice(node: NodeId, delays: Delays, score: Option<f64>) -> Choice {
    Choice { nodes: vec![node], delays, score }
}
