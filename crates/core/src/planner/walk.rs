//! The order in which one pass visits a line: the first job of each lane, each claimant and each reserver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use super::prefilter::Prefilter;
use super::views::Views;
use crate::cell::{Cell, QueuePosition};
use crate::job::QueueKey;
use crate::{JobId, QueueId, Span};

#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub job: JobId,
    /// Whether it stands for the rest of its lane, so that one with a shorter time limit is to be tried if it fails.
    pub leads: bool,
    /// The time limit that it was chosen for beating.
    pub bound: Option<Span>,
}

pub(super) struct Walk {
    queue: QueueId,
    /// A line that goes by turn is read as it changes.
    behind: Bound<QueueKey>,
    /// Any other is listed beforehand, last first, each with whether it leads. The list holds until the cell changes.
    listed: Option<Vec<(QueuePosition, bool)>>,
    /// Jobs behind a blocked one of their lane that a shorter time limit may let in, each with the limit to beat.
    shorter: BTreeMap<QueuePosition, Span>,
}

impl Walk {
    pub fn new(cell: &Cell, views: &mut Views, queue: QueueId) -> Walk {
        let listed = (!cell.goes_by_queue_key(queue)).then(|| {
            let (book, mut prefilter, mut heads) = (cell.queue(queue), Prefilter::new(cell, queue), cell.heads(queue));
            let mut is_dropped = |queue_key, shape_group| {
                prefilter.as_mut().is_some_and(|prefilter| prefilter.drops(views, queue_key, shape_group))
            };
            let shape_groups =
                book.line.front().iter().filter(|&(&queue_key, shape_group)| !is_dropped(queue_key, shape_group));
            let leaders =
                shape_groups.filter_map(|(_, shape_group)| heads.of(shape_group, None)).map(|place| (place, true));
            let promised = book
                .line
                .claimants()
                .union(&book.reservers)
                .map(|queue_key| (cell.place(cell.queued(queue_key.job, queue)), false));
            let mut listed: Vec<(QueuePosition, bool)> = leaders.chain(promised).collect();
            listed.sort_unstable_by_key(|&entry| Reverse(entry));
            listed.dedup_by_key(|&mut (place, _)| place);
            listed
        });
        Walk { queue, behind: Unbounded, listed, shorter: BTreeMap::new() }
    }

    pub fn is_listed(&self) -> bool {
        self.listed.is_some()
    }

    pub fn add_shorter(&mut self, place: QueuePosition, bound: Span) {
        self.shorter.insert(place, bound);
    }

    /// Past a job that blocks the line, only claimants and reservers are visited.
    pub fn next(&mut self, cell: &Cell, views: &mut Views, line_is_blocked: bool) -> Option<Visit> {
        let book = cell.queue(self.queue);
        let promises = [book.line.claimants(), &book.reservers];
        let shorter = self.shorter.keys().next().map(|&place| (place, true));
        let in_line = match &mut self.listed {
            Some(listed) => {
                let has_no_promise = |(place, _): &mut (QueuePosition, _)| {
                    !promises.iter().any(|turns| turns.contains(&place.queue_key()))
                };
                while line_is_blocked && listed.pop_if(has_no_promise).is_some() {}
                listed.last().copied()
            }
            None => {
                let promised =
                    promises.iter().filter_map(|turns| turns.range((self.behind, Unbounded)).next().copied()).min();
                let stop = promised.into_iter().chain(shorter.map(|(place, _)| place.queue_key())).min();
                let mut shape_groups =
                    book.line.front().range((self.behind, stop.map_or(Unbounded, Included))).peekable();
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
        let (place, leads) = in_line.into_iter().chain(shorter).min_by_key(|&(place, leads)| (place, !leads))?;
        self.behind = Excluded(place.queue_key());
        self.listed.iter_mut().for_each(|listed| _ = listed.pop_if(|(last, _)| *last == place));
        Some(Visit { job: place.job, leads, bound: self.shorter.remove(&place) })
    }
}
