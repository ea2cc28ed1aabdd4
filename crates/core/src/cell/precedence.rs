//! Who goes before whom in a queue's line.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeSet;

use super::{Bid, Cell};
use crate::job::{Job, Spot, Turn};
use crate::order::Rank;
use crate::{JobId, Priority, Span};

/// This long after another job first took its reserved room by outranking it, a job goes first in its priority.
/// Otherwise its owner's smaller jobs could keep it behind others for ever.
const PATIENCE: Span = Span::secs(86_400);

/// A place in line. Under `fifo` it sorts as the turn does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    priority: Reverse<Priority>,
    /// `None` goes first.
    rank: Option<Rank>,
    pub job: JobId,
}

impl From<Turn> for Place {
    fn from(Turn(priority, job): Turn) -> Place {
        Place { priority, rank: None, job }
    }
}

impl Place {
    pub fn turn(self) -> Turn {
        Turn(self.priority, self.job)
    }
}

impl Cell {
    pub fn place(&self, bid: Bid) -> Place {
        let Some(order) = self.layout.order(bid.queue) else { return bid.turn().into() };
        let outranked =
            bid.reservation.as_ref().filter(|_| !bid.is_guest()).and_then(|reservation| reservation.outranked);
        let is_overdue = outranked.is_some_and(|since| self.ranked_as_of(bid.queue) - since >= PATIENCE);
        let rank = (!is_overdue).then(|| order.rank(self, bid.queue, &bid.spec.workspace, &bid.spec.user));
        Place { rank, ..bid.turn().into() }
    }

    /// Those of some turns in `bid`'s queue that come before it.
    fn ahead<'a>(&'a self, bid: Bid, turns: &'a BTreeSet<Turn>) -> impl Iterator<Item = Bid<'a>> + use<'a> {
        let queue = bid.queue;
        let place = (!turns.is_empty() && self.layout.order(queue).is_some()).then(|| self.place(bid));
        let last = if place.is_some() { Turn(Reverse(bid.priority), JobId(u64::MAX)) } else { bid.turn() };
        let others = turns.range(..last).map(move |turn| self.bid(turn.1, queue));
        others.filter(move |&other| place.is_none_or(|place| self.place(other) < place))
    }

    /// The first job that `bid` must not pass where there is no backfill. Guests and jobs at a limit block nobody.
    pub fn blocker(&self, bid: Bid) -> Option<JobId> {
        let mut blockers = self
            .ahead(bid, self.queue(bid.queue).line.front())
            .filter(|&other| !other.is_guest() && self.limit_reached(other).is_none());
        let first = match self.layout.order(bid.queue) {
            None => blockers.next(),
            Some(_) => blockers.min_by_key(|&other| self.place(other)),
        };
        first.map(|other| other.id)
    }

    /// Whether a reservation is in force. That of a claimant, or of a job at a limit, lies dormant.
    pub fn is_reserving(&self, job: &Job) -> bool {
        job.claim.is_none() && self.limit_reached(job.own_bid()).is_none()
    }

    /// The jobs ahead of `bid` whose reservations are in force.
    pub fn reservers_ahead<'a>(&'a self, bid: Bid) -> impl Iterator<Item = Bid<'a>> + use<'a> {
        self.ahead(bid, &self.queue(bid.queue).reservers).filter(|owner| self.is_reserving(owner))
    }

    /// The reservers whose room a start would be the first to take by rank alone.
    pub(super) fn outranked_by(&self, bid: Bid, placement: &[Spot]) -> Vec<JobId> {
        if self.layout.order(bid.queue).is_none() {
            return Vec::new();
        }
        let place = self.place(bid);
        let reservers = self.queue(bid.queue).reservers.iter().map(|turn| self[turn.1].own_bid());
        let is_outranked = |other: &Bid| {
            other.priority == bid.priority
                && other.reservation.as_ref().is_some_and(|reservation| reservation.outranked.is_none())
                && other.seats().iter().any(|seat| placement.iter().any(|spot| spot.node == seat.node))
                && self.place(*other) > place
        };
        reservers.filter(is_outranked).map(|other| other.id).collect()
    }

    /// A job's number in its own line, from 1, were the ranks to stay as they are.
    pub fn position(&self, job: &Job) -> usize {
        let (queue, own) = (job.spec.queue, self.place(job.own_bid()));
        let (book, order) = (self.queue(queue), self.layout.order(queue));
        let by_rank = |rank: Option<Rank>| match rank.cmp(&own.rank) {
            Ordering::Less => Turn(own.priority, JobId(u64::MAX)),
            Ordering::Equal => own.turn(),
            Ordering::Greater => Turn(own.priority, JobId(0)),
        };
        let rank = |workspace: &str, user: &str| order.map(|order| order.rank(self, queue, workspace, user));
        let ahead = book.line.rosters().map(|(owner, roster)| {
            roster.count_before(&by_rank(owner.as_deref().and_then(|(workspace, user)| rank(workspace, user))))
        });
        // An overdue reserver stands before the rest of its roster.
        let has_jumped = |other: &Bid| other.turn() >= by_rank(rank(&other.spec.workspace, &other.spec.user));
        ahead.sum::<usize>() + self.ahead(job.own_bid(), &book.reservers).filter(has_jumped).count() + 1
    }
}
