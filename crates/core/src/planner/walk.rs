//! The order in which one pass visits a line: the first job of each shape group, each claimant and each reserver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use super::prefilter::Prefilter;
use super::views::Views;
use crate::cell::{Cell, QueuePosition};
use crate::job::QueueKey;
use crate::{JobId, QueueId, Span};

/// The next job for a pass to try.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub job: JobId,
    /// Whether the job stands for the rest of its shape group, so that one with a shorter time limit is tried if it
    /// fails.
    pub is_group_head: bool,
    /// If the job was chosen for its short time limit, this is the bound that the limit is below.
    pub bound: Option<Span>,
}

/// A pass's progress along a line.
pub(super) struct Walk {
    queue: QueueId,
    /// How far the walk has come. A line that is ordered by key alone is read from here on as it changes.
    cursor: Bound<QueueKey>,
    /// Any other line is sorted beforehand, last job first, each with whether it heads its shape group. The snapshot is
    /// valid until the cell changes.
    snapshot: Option<Vec<(QueuePosition, bool)>>,
    /// The jobs behind a blocked one of their shape group that a shorter time limit may let in, each with the limit to
    /// beat.
    shorter: BTreeMap<QueuePosition, Span>,
}

impl Walk {
    pub fn new(cell: &Cell, views: &mut Views, queue: QueueId) -> Walk {
        let snapshot = (!cell.goes_by_queue_key(queue)).then(|| {
            let queue_state = cell.queue(queue);
            let mut prefilter = Prefilter::new(cell, queue);
            let mut heads = cell.heads(queue);
            let mut is_dropped = |queue_key, shape_group| {
                prefilter.as_mut().is_some_and(|prefilter| prefilter.drops(views, queue_key, shape_group))
            };
            let shape_groups = queue_state
                .line
                .front()
                .iter()
                .filter(|&(&queue_key, shape_group)| !is_dropped(queue_key, shape_group));
            let leaders = shape_groups
                .filter_map(|(_, shape_group)| heads.of(shape_group, None))
                .map(|position| (position, true));
            let promised = queue_state
                .line
                .claimants()
                .union(&queue_state.reservers)
                .map(|queue_key| (cell.queue_position(cell.queued(queue_key.job, queue)), false));
            let mut snapshot: Vec<(QueuePosition, bool)> = leaders.chain(promised).collect();
            snapshot.sort_unstable_by_key(|&entry| Reverse(entry));
            snapshot.dedup_by_key(|&mut (position, _)| position);
            snapshot
        });
        Walk { queue, cursor: Unbounded, snapshot, shorter: BTreeMap::new() }
    }

    /// Whether the walk follows a snapshot of the line, which any change to the cell puts out of date.
    pub fn is_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Adds a visit to a job that might backfill because its time limit is below `bound`.
    pub fn add_shorter(&mut self, position: QueuePosition, bound: Span) {
        self.shorter.insert(position, bound);
    }

    /// Returns the next job to visit. Past a job that blocks the line, only claimants and reservers are visited.
    pub fn next(&mut self, cell: &Cell, views: &mut Views, line_is_blocked: bool) -> Option<Visit> {
        let queue_state = cell.queue(self.queue);
        let promises = [queue_state.line.claimants(), &queue_state.reservers];
        let shorter = self.shorter.keys().next().map(|&position| (position, true));
        let in_line = match &mut self.snapshot {
            Some(snapshot) => {
                let has_no_promise = |(position, _): &mut (QueuePosition, _)| {
                    !promises.iter().any(|keys| keys.contains(&position.queue_key()))
                };
                while line_is_blocked && snapshot.pop_if(has_no_promise).is_some() {}
                snapshot.last().copied()
            }
            None => {
                let promised =
                    promises.iter().filter_map(|keys| keys.range((self.cursor, Unbounded)).next().copied()).min();
                let stop = promised.into_iter().chain(shorter.map(|(position, _)| position.queue_key())).min();
                let mut shape_groups =
                    queue_state.line.front().range((self.cursor, stop.map_or(Unbounded, Included))).peekable();
                let mut prefilter =
                    shape_groups.peek().filter(|_| !line_is_blocked).and_then(|_| Prefilter::new(cell, self.queue));
                let mut is_dropped = |queue_key, shape_group| {
                    prefilter.as_mut().is_some_and(|prefilter| prefilter.drops(views, queue_key, shape_group))
                };
                let leader = (!line_is_blocked)
                    .then(|| shape_groups.find(|&(&queue_key, shape_group)| !is_dropped(queue_key, shape_group)))
                    .flatten();
                leader
                    .map(|(&queue_key, _)| (queue_key.into(), true))
                    .or(promised.map(|queue_key| (queue_key.into(), false)))
            }
        };
        let (position, is_group_head) =
            in_line.into_iter().chain(shorter).min_by_key(|&(position, is_group_head)| (position, !is_group_head))?;
        self.cursor = Excluded(position.queue_key());
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.pop_if(|(last, _)| *last == position);
        }
        Some(Visit { job: position.job, is_group_head, bound: self.shorter.remove(&position) })
    }
}
