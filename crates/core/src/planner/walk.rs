//! The order in which one pass visits a line: the first job of each shape group, each claimant and each reserver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};

use super::Planner;
use super::backlog::Search;
use crate::cell::{Cell, QueuePosition};
use crate::job::QueueKey;
use crate::layout::QueueKind;
use crate::{JobId, QueueId, Span, Time};

/// With no more shape groups than this, trying them all is quicker than keeping an index of them.
/// Tests have short lines, and must reach the index too.
const FEW_SHAPE_GROUPS: usize = if cfg!(debug_assertions) { 4 } else { 16 };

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
    /// In a line with many shape groups, this finds those that are worth a visit. The snapshot then has none.
    search: Option<Search>,
    /// The jobs behind a blocked one of their shape group that a shorter time limit may let in, each with the limit to
    /// beat.
    shorter: BTreeMap<QueuePosition, Span>,
}

impl Walk {
    pub fn new(cell: &Cell, planner: &mut Planner, queue: QueueId) -> Walk {
        let queue_state = cell.queue(queue);
        let shape_groups = queue_state.line.front();
        let search = (shape_groups.len() > FEW_SHAPE_GROUPS && cell.layout().backfills(queue)).then(Search::default);
        if search.is_none() {
            planner.backlogs.remove(&queue);
        }
        let snapshot = (!cell.goes_by_queue_key(queue)).then(|| {
            let mut heads = cell.heads(queue);
            // With no backfill and no guests, the first head either blocks the line or makes the pass begin again.
            let needs_only_first = !cell.layout().backfills(queue) && cell.layout()[queue].kind != QueueKind::Shared;
            let first = needs_only_first.then(|| heads.first_own()).flatten();
            let leaders = shape_groups
                .values()
                .take_while(|_| search.is_none() && !needs_only_first)
                .filter_map(|shape_group| heads.of(shape_group, None))
                .chain(first)
                .map(|position| (position, true));
            let reservers = queue_state.reservers.iter().filter(|queue_key| !planner.resting.is_resting(queue_key.job));
            let promised = reservers
                .chain(queue_state.line.claimants())
                .map(|queue_key| (cell.queue_position(cell.queued(queue_key.job, queue)), false));
            let mut snapshot: Vec<(QueuePosition, bool)> = leaders.chain(promised).collect();
            snapshot.sort_unstable_by_key(|&entry| Reverse(entry));
            snapshot.dedup_by_key(|&mut (position, _)| position);
            snapshot
        });
        Walk { queue, cursor: Unbounded, snapshot, search, shorter: BTreeMap::new() }
    }

    /// Whether the walk follows a snapshot of the line, which any change to the cell puts out of date.
    pub fn is_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Adds a visit to a job that might backfill because its time limit is below `bound`.
    pub fn add_shorter(&mut self, position: QueuePosition, bound: Span) {
        self.shorter.insert(position, bound);
    }

    /// Returns the next job that needs no search, and whether it heads its shape group.
    fn next_listed(&mut self, cell: &Cell, planner: &Planner, line_is_blocked: bool) -> Option<(QueuePosition, bool)> {
        let queue_state = cell.queue(self.queue);
        let claimants = queue_state.line.claimants();
        if let Some(snapshot) = &mut self.snapshot {
            let has_no_promise = |(position, _): &mut (QueuePosition, _)| {
                ![claimants, &queue_state.reservers].iter().any(|keys| keys.contains(&position.queue_key()))
            };
            while line_is_blocked && snapshot.pop_if(has_no_promise).is_some() {}
            return snapshot.last().copied();
        }
        let rest = (self.cursor, Unbounded);
        let leader = queue_state.line.front().range(rest).next().filter(|_| !line_is_blocked && self.search.is_none());
        let leader = leader.map(|(queue_key, _)| (queue_key, true));
        let claimant = claimants.range(rest).next();
        let mut reservers = queue_state.reservers.range(rest).take_while(|&key| claimant.is_none_or(|it| key < it));
        let promised = reservers.find(|queue_key| !planner.resting.is_resting(queue_key.job)).or(claimant);
        let both = leader.into_iter().chain(promised.map(|queue_key| (queue_key, false)));
        both.map(|(&queue_key, is_group_head)| (queue_key.into(), is_group_head)).min_by_key(|&(position, _)| position)
    }

    /// Returns the next job to visit. Past a job that blocks the line, only claimants and reservers are visited.
    pub fn next(&mut self, cell: &Cell, planner: &mut Planner, line_is_blocked: bool, now: Time) -> Option<Visit> {
        let shorter = self.shorter.keys().next().map(|&position| (position, true));
        let listed = self.next_listed(cell, planner, line_is_blocked).into_iter().chain(shorter);
        let mut next = listed.min_by_key(|&(position, is_group_head)| (position, !is_group_head));
        if let Some(search) = &mut self.search {
            let stop = next.map(|(position, _)| position);
            let found = search.peek(planner, (cell, self.queue, now), self.cursor, stop);
            let backlog = &planner.backlogs[&self.queue];
            if found.is_some() {
                search.advance(backlog);
            }
            let listed = next.map(|(position, is_head)| (position, is_head || backlog.is_head(position.job)));
            next = found.map(|position| (position, true)).or(listed);
        }
        let (position, is_group_head) = next?;
        self.cursor = Excluded(position.queue_key());
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.pop_if(|(last, _)| *last == position);
        }
        Some(Visit { job: position.job, is_group_head, bound: self.shorter.remove(&position) })
    }
}
