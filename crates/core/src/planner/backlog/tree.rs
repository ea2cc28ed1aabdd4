//! A tree of waiting jobs in key order, in which each branch has a summary that a search can rule out as a whole.
//!
//! It is a treap whose heights come from the jobs' ids, so its form depends only on what it holds.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};

use crate::job::QueueKey;
use crate::{JobId, Span};

/// The extremes of some shape groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Summary {
    pub first: QueueKey,
    /// The least CPU and the least memory that any asks for, and the most of each.
    pub least: [u64; 2],
    pub most: [u64; 2],
    /// No job in them has a shorter time limit.
    pub shortest: Span,
    /// Whether any has waited long enough to reserve nodes.
    pub may_reserve: bool,
}

impl Summary {
    fn join(self, other: Summary) -> Summary {
        Summary {
            first: self.first.min(other.first),
            least: [0, 1].map(|at| self.least[at].min(other.least[at])),
            most: [0, 1].map(|at| self.most[at].max(other.most[at])),
            shortest: self.shortest.min(other.shortest),
            may_reserve: self.may_reserve || other.may_reserve,
        }
    }
}

#[derive(Clone, Debug)]
struct Branch {
    own: Summary,
    whole: Summary,
    before: Tree,
    after: Tree,
}

impl Branch {
    /// Ids rise by even steps, so they are scrambled as SplitMix64 does.
    fn height(&self) -> u64 {
        let JobId(id) = self.own.first.job;
        let mixed = (id ^ id >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
    }

    fn summed(mut self: Box<Branch>) -> Tree {
        let sides = [&self.before, &self.after].into_iter().filter_map(Tree::summary);
        self.whole = sides.fold(self.own, Summary::join);
        Tree(Some(self))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tree(Option<Box<Branch>>);

impl Tree {
    pub fn summary(&self) -> Option<Summary> {
        self.0.as_ref().map(|branch| branch.whole)
    }

    /// Returns the entries before a key and those after it, without the one that has it.
    fn split(self, key: QueueKey) -> (Tree, Tree) {
        let Some(mut branch) = self.0 else { return Default::default() };
        match key.cmp(&branch.own.first) {
            Ordering::Equal => (branch.before, branch.after),
            Ordering::Less => {
                let before;
                (before, branch.before) = std::mem::take(&mut branch.before).split(key);
                (before, branch.summed())
            }
            Ordering::Greater => {
                let after;
                (branch.after, after) = std::mem::take(&mut branch.after).split(key);
                (branch.summed(), after)
            }
        }
    }

    fn followed_by(self, later: Tree) -> Tree {
        match (self.0, later.0) {
            (Some(mut earlier), Some(later)) if earlier.height() > later.height() => {
                earlier.after = std::mem::take(&mut earlier.after).followed_by(Tree(Some(later)));
                earlier.summed()
            }
            (Some(earlier), Some(mut later)) => {
                later.before = Tree(Some(earlier)).followed_by(std::mem::take(&mut later.before));
                later.summed()
            }
            (earlier, later) => Tree(earlier.or(later)),
        }
    }

    pub fn insert(&mut self, own: Summary) {
        let (before, after) = std::mem::take(self).split(own.first);
        let leaf = Branch { own, whole: own, before: Tree(None), after: Tree(None) };
        *self = before.followed_by(Tree(Some(leaf.into()))).followed_by(after);
    }

    pub fn remove(&mut self, key: QueueKey) {
        let (before, after) = std::mem::take(self).split(key);
        *self = before.followed_by(after);
    }

    /// Returns the first key from `from` on whose entry passes `test`. The test is told whether it has a single entry. It
    /// must pass any summary of entries of which it would pass one.
    pub fn find(&self, from: Bound<QueueKey>, test: &mut impl FnMut(Summary, bool) -> bool) -> Option<QueueKey> {
        let Branch { own, whole, before, after } = self.0.as_deref()?;
        if !(from, Bound::Unbounded).contains(&own.first) {
            return after.find(from, test);
        }
        if (before.0.is_some() || after.0.is_some()) && !test(*whole, false) {
            return None;
        }
        before.find(from, test).or_else(|| test(*own, true).then_some(own.first)).or_else(|| after.find(from, test))
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::Priority;

    #[test]
    fn it_finds_what_a_plain_scan_does() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut tree = Tree::default();
        let mut plain = BTreeMap::new();
        for _ in 0..5000 {
            let [first, from] = [(); 2].map(|()| {
                let job = JobId::from_serial(rng.random_range(0..500));
                QueueKey { priority: Reverse(Priority::Medium), key: 0, place: job, job }
            });
            let [size, free] = [(); 2].map(|()| [rng.random_range(0..100), rng.random_range(0..100)]);
            if rng.random_bool(0.6) {
                let own = Summary { first, least: size, most: size, shortest: Span::FOREVER, may_reserve: true };
                tree.insert(own);
                plain.insert(first, own);
            } else {
                tree.remove(first);
                plain.remove(&first);
            }

            let fits = |summary: Summary| summary.least[0] < free[0] / 4 && summary.least[1] < free[1];
            let expected = plain.range(from..).find(|(_, summary)| fits(**summary)).map(|(key, _)| *key);
            assert_eq!(tree.find(Bound::Included(from), &mut |summary, _| fits(summary)), expected);
            assert_eq!(tree.summary(), plain.values().copied().reduce(Summary::join));
        }
    }
}
