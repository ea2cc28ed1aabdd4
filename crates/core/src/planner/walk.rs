//! The order in which one pass visits a line: the first job of each lane, each claimant and each reserver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};

use crate::cell::{Cell, Place};
use crate::job::Turn;
use crate::{JobId, QueueId, Span};

pub(super) struct Walk {
    queue: QueueId,
    /// Under `fifo` the line is read as it changes.
    behind: Bound<Turn>,
    /// Under other orders it is sorted beforehand, last first, and the walk holds only until the ranks move.
    ranked: Option<Vec<Place>>,
    /// Jobs behind a blocked one of their lane that a shorter time limit may let in, each with the limit to beat.
    shorter: BTreeMap<Place, Span>,
}

impl Walk {
    pub fn new(cell: &Cell, queue: QueueId) -> Walk {
        let book = cell.queue(queue);
        let ranked = cell.layout().order(queue).map(|_| {
            let turns = book.line.front().union(&book.reservers);
            let mut places: Vec<Place> = turns.map(|turn| cell.place(cell.bid(turn.1, queue))).collect();
            places.sort_unstable_by_key(|&place| Reverse(place));
            places
        });
        Walk { queue, behind: Unbounded, ranked, shorter: BTreeMap::new() }
    }

    pub fn is_ranked(&self) -> bool {
        self.ranked.is_some()
    }

    pub fn add_shorter(&mut self, place: Place, bound: Span) {
        self.shorter.insert(place, bound);
    }

    /// The next job, and the limit that it was chosen for beating. Past a blocked job only promises are visited.
    pub fn next(&mut self, cell: &Cell, line_is_blocked: bool) -> Option<(JobId, Option<Span>)> {
        let book = cell.queue(self.queue);
        let open = [if line_is_blocked { book.line.claimants() } else { book.line.front() }, &book.reservers];
        let in_line = match &mut self.ranked {
            None => open
                .iter()
                .filter_map(|turns| turns.range((self.behind, Unbounded)).next())
                .min()
                .map(|&turn| turn.into()),
            Some(places) => {
                let is_passed_over = |place: &mut Place| !open.iter().any(|turns| turns.contains(&place.turn()));
                while line_is_blocked && places.pop_if(is_passed_over).is_some() {}
                places.last().copied()
            }
        };
        let place = in_line.into_iter().chain(self.shorter.keys().next().copied()).min()?;
        self.behind = Excluded(place.turn());
        self.ranked.iter_mut().for_each(|places| _ = places.pop_if(|last| *last == place));
        Some((place.job, self.shorter.remove(&place)))
    }
}
