//! The order in which one pass visits a line: the first job of each lane, each claimant and each reserver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use super::sieve::Sieve;
use super::views::Views;
use crate::cell::{Cell, Place};
use crate::job::Turn;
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
    behind: Bound<Turn>,
    /// Any other is listed beforehand, last first, each with whether it leads. The list holds until the cell changes.
    listed: Option<Vec<(Place, bool)>>,
    /// Jobs behind a blocked one of their lane that a shorter time limit may let in, each with the limit to beat.
    shorter: BTreeMap<Place, Span>,
}

impl Walk {
    pub fn new(cell: &Cell, views: &mut Views, queue: QueueId) -> Walk {
        let listed = (!cell.goes_by_turn(queue)).then(|| {
            let (book, mut sieve, mut heads) = (cell.queue(queue), Sieve::new(cell, queue), cell.heads(queue));
            let mut is_dropped = |turn, lane| sieve.as_mut().is_some_and(|sieve| sieve.drops(views, turn, lane));
            let lanes = book.line.front().iter().filter(|&(&turn, lane)| !is_dropped(turn, lane));
            let leaders = lanes.filter_map(|(_, lane)| heads.of(lane, None)).map(|place| (place, true));
            let promised =
                book.line.claimants().union(&book.reservers).map(|turn| (cell.place(cell.bid(turn.job, queue)), false));
            let mut listed: Vec<(Place, bool)> = leaders.chain(promised).collect();
            listed.sort_unstable_by_key(|&entry| Reverse(entry));
            listed.dedup_by_key(|&mut (place, _)| place);
            listed
        });
        Walk { queue, behind: Unbounded, listed, shorter: BTreeMap::new() }
    }

    pub fn is_listed(&self) -> bool {
        self.listed.is_some()
    }

    pub fn add_shorter(&mut self, place: Place, bound: Span) {
        self.shorter.insert(place, bound);
    }

    /// Past a job that blocks the line, only claimants and reservers are visited.
    pub fn next(&mut self, cell: &Cell, views: &mut Views, line_is_blocked: bool) -> Option<Visit> {
        let book = cell.queue(self.queue);
        let promises = [book.line.claimants(), &book.reservers];
        let shorter = self.shorter.keys().next().map(|&place| (place, true));
        let in_line = match &mut self.listed {
            Some(listed) => {
                let has_no_promise =
                    |(place, _): &mut (Place, _)| !promises.iter().any(|turns| turns.contains(&place.turn()));
                while line_is_blocked && listed.pop_if(has_no_promise).is_some() {}
                listed.last().copied()
            }
            None => {
                let promised =
                    promises.iter().filter_map(|turns| turns.range((self.behind, Unbounded)).next().copied()).min();
                let stop = promised.into_iter().chain(shorter.map(|(place, _)| place.turn())).min();
                let mut lanes = book.line.front().range((self.behind, stop.map_or(Unbounded, Included))).peekable();
                let mut sieve = lanes.peek().filter(|_| !line_is_blocked).and_then(|_| Sieve::new(cell, self.queue));
                let mut is_dropped = |turn, lane| sieve.as_mut().is_some_and(|sieve| sieve.drops(views, turn, lane));
                let leader = (!line_is_blocked).then(|| lanes.find(|&(&turn, lane)| !is_dropped(turn, lane))).flatten();
                leader.map(|(&turn, _)| (turn.into(), true)).or(promised.map(|turn| (turn.into(), false)))
            }
        };
        let (place, leads) = in_line.into_iter().chain(shorter).min_by_key(|&(place, leads)| (place, !leads))?;
        self.behind = Excluded(place.turn());
        self.listed.iter_mut().for_each(|listed| _ = listed.pop_if(|(last, _)| *last == place));
        Some(Visit { job: place.job, leads, bound: self.shorter.remove(&place) })
    }
}
