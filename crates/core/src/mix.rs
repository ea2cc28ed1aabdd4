//! The mix of job shapes that a queue has seen, with the recent ones counting most.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::resources::Shape;
use crate::units::WHOLE;

/// What one job counts for, so that a rare shape outlasts a few halvings.
const JOB: u64 = 16;
/// All counts are halved when they add up to this.
const HALVE_AT: u64 = 4096 * JOB;
/// One large array must not wipe out all else.
const MOST_MEMBERS: u64 = 64;
const LONGEST_BETWEEN_REVIEWS: u64 = 256 * JOB;
const SHAPES_KEPT: usize = 512;
/// A new edition makes policies score every node afresh, so it waits until this part of the demand has shifted.
const DRIFT: f64 = 0.15;

/// Shapes with their counts, the most common first.
pub type Counts = Vec<(Arc<Shape>, u64)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mix {
    recent: FxHashMap<Arc<Shape>, u64>,
    until_review: u64,
    edition: Arc<Counts>,
}

fn total(counts: &Counts) -> u64 {
    counts.iter().map(|(_, count)| count).sum()
}

/// How much to see before the next review. Early on, every job is news.
fn gap(counts: &Counts) -> u64 {
    (total(counts) / 8).min(LONGEST_BETWEEN_REVIEWS)
}

/// Each shape's part of all the GPU demand.
fn parts(counts: &Counts) -> impl Iterator<Item = (&Shape, f64)> {
    let demand = |(shape, count): &(Arc<Shape>, u64)| shape.total().gpu as f64 * *count as f64;
    let all = counts.iter().map(demand).sum::<f64>().max(WHOLE as f64);
    counts.iter().map(move |entry| (&*entry.0, demand(entry) / all))
}

impl Mix {
    pub fn restore(recent: Counts, edition: Arc<Counts>) -> Mix {
        Mix { until_review: gap(&recent), recent: recent.into_iter().collect(), edition }
    }

    /// What policies go by. It is replaced, never altered, so a policy can tell when its scores are stale.
    pub fn edition(&self) -> &Arc<Counts> {
        &self.edition
    }

    /// One copy of a common shape serves all its jobs.
    pub(crate) fn shared(&self, shape: Shape) -> Arc<Shape> {
        self.recent.get_key_value(&shape).map_or_else(|| Arc::new(shape), |(known, _)| known.clone())
    }

    /// Returns whether the mix was reviewed, which is when it is worth storing.
    pub(crate) fn see(&mut self, shape: &Arc<Shape>, members: usize) -> bool {
        let count = JOB * MOST_MEMBERS.min(members as u64);
        match self.recent.get_mut(shape) {
            Some(seen) => *seen += count,
            None => _ = self.recent.insert(shape.clone(), count),
        }
        self.until_review = self.until_review.saturating_sub(count);
        let is_due = self.until_review == 0;
        if is_due {
            self.review();
        }
        is_due
    }

    pub fn sorted(&self) -> Counts {
        let mut counts: Counts = self.recent.iter().map(|(shape, &count)| (shape.clone(), count)).collect();
        counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        counts
    }

    fn review(&mut self) {
        let mut counts = self.sorted();
        let halves = u32::from(total(&counts) >= HALVE_AT);
        counts.iter_mut().for_each(|(_, count)| *count >>= halves);
        counts.retain(|&(_, count)| count > 0);
        counts.truncate(SHAPES_KEPT);
        self.recent = counts.iter().cloned().collect();
        self.until_review = gap(&counts);

        let before: FxHashMap<&Shape, f64> = parts(&self.edition).collect();
        let gained = parts(&counts).map(|(shape, part)| (part - before.get(shape).unwrap_or(&0.0)).max(0.0));
        let knows_twice_as_much = total(&counts) >= 2 * total(&self.edition);
        if gained.sum::<f64>() > DRIFT || knows_twice_as_much {
            self.edition = Arc::new(counts);
        }
    }
}
