//! The mix of job shapes that a queue has seen, with the recent ones counting most.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::resources::Shape;
use crate::units::WHOLE;

/// The count that one job adds. It is above 1 so that a rare shape survives a few halvings.
const JOB_WEIGHT: u64 = 16;
/// All counts are halved when they add up to this.
const HALVE_AT: u64 = 4096 * JOB_WEIGHT;
/// An array counts as at most this many jobs, so that one large array cannot swamp the mix.
const MAX_MEMBERS_COUNTED: u64 = 64;
const MAX_REVIEW_INTERVAL: u64 = 256 * JOB_WEIGHT;
const SHAPES_KEPT: usize = 512;
/// A new edition makes policies score every node again, so one is published only when this fraction of the demand has
/// shifted.
const DRIFT: f64 = 0.15;

/// Shapes with their counts, the most common first.
pub type Counts = Vec<(Arc<Shape>, u64)>;

/// Decaying counts of a queue's job shapes, and the latest published snapshot of them, called the *edition*.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mix {
    recent: FxHashMap<Arc<Shape>, u64>,
    until_review: u64,
    edition: Arc<Counts>,
}

fn total(counts: &Counts) -> u64 {
    counts.iter().map(|(_, count)| count).sum()
}

/// Returns how much must be counted before the next review. While the counts are small, every job causes one.
fn review_interval(counts: &Counts) -> u64 {
    (total(counts) / 8).min(MAX_REVIEW_INTERVAL)
}

/// Returns each shape's fraction of the total GPU demand.
fn demand_shares(counts: &Counts) -> impl Iterator<Item = (&Shape, f64)> {
    let demand = |(shape, count): &(Arc<Shape>, u64)| shape.total().gpu as f64 * *count as f64;
    let all = counts.iter().map(demand).sum::<f64>().max(WHOLE as f64);
    counts.iter().map(move |entry| (&*entry.0, demand(entry) / all))
}

impl Mix {
    pub fn restore(recent: Counts, edition: Arc<Counts>) -> Mix {
        Mix { until_review: review_interval(&recent), recent: recent.into_iter().collect(), edition }
    }

    /// Returns the snapshot that policies use. It is replaced and never altered, so a policy can tell when its scores
    /// are stale.
    pub fn edition(&self) -> &Arc<Counts> {
        &self.edition
    }

    /// Interns a shape, so that all jobs of a common shape share one copy.
    pub(crate) fn shared(&self, shape: Shape) -> Arc<Shape> {
        self.recent.get_key_value(&shape).map_or_else(|| Arc::new(shape), |(known, _)| known.clone())
    }

    /// Counts a submission. Returns whether the mix was reviewed, which is when it is worth storing.
    pub(crate) fn see(&mut self, shape: &Arc<Shape>, members: usize) -> bool {
        let count = JOB_WEIGHT * MAX_MEMBERS_COUNTED.min(members as u64);
        match self.recent.get_mut(shape) {
            Some(seen) => *seen += count,
            None => {
                self.recent.insert(shape.clone(), count);
            }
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

    /// Decays and trims the counts, and publishes a new edition if they have drifted or doubled.
    fn review(&mut self) {
        let mut counts = self.sorted();
        let halves = u32::from(total(&counts) >= HALVE_AT);
        for (_, count) in &mut counts {
            *count >>= halves;
        }
        counts.retain(|&(_, count)| count > 0);
        counts.truncate(SHAPES_KEPT);
        self.recent = counts.iter().cloned().collect();
        self.until_review = review_interval(&counts);

        let before: FxHashMap<&Shape, f64> = demand_shares(&self.edition).collect();
        let gained = demand_shares(&counts).map(|(shape, part)| (part - before.get(shape).unwrap_or(&0.0)).max(0.0));
        let has_doubled = total(&counts) >= 2 * total(&self.edition);
        if gained.sum::<f64>() > DRIFT || has_doubled {
            self.edition = Arc::new(counts);
        }
    }
}
