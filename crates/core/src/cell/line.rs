//! A queue's waiting jobs, grouped by shape so that planning costs shapes and not jobs.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Bid;
use super::accounts::amend;
use super::books::include;
use super::ranked::Ranked;
use crate::job::Turn;
use crate::layout::Layout;
use crate::resources::Shape;
use crate::{Priority, QueueId, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feasibility {
    Possible,
    /// It would fit but for nodes that are down or drained.
    NodesDown,
    NeverFits,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub(super) all: Ranked,
    /// The same jobs by workspace and user, where an order or a limit tells owners apart.
    pub(super) by_owner: FxHashMap<String, FxHashMap<String, Ranked>>,
}

impl Roster {
    fn include(&mut self, layout: &Layout, bid: Bid, present: bool) {
        let change = |jobs: &mut Ranked| jobs.include(bid.turn(), bid.limit(), present);
        change(&mut self.all);
        if layout.tells_owners_apart(bid.queue) || bid.is_guest() && layout.tells_owners_apart(bid.spec.queue) {
            amend(&mut self.by_owner, &bid.spec.workspace, |users| amend(users, &bid.spec.user, change));
        }
    }
}

/// What the jobs of a lane have in common. If the one that goes first cannot start, only one with a shorter time limit
/// might.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LaneKey {
    pub priority: Priority,
    pub shape: Arc<Shape>,
    /// The jobs' own queue, which differs from the line's for guests.
    pub home: QueueId,
}

impl From<Bid<'_>> for LaneKey {
    fn from(bid: Bid) -> LaneKey {
        LaneKey { priority: bid.priority, shape: bid.spec.shape.clone(), home: bid.spec.queue }
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Lane {
    roster: Roster,
    feasibility: Feasibility,
}

impl Lane {
    /// Its earliest job, unless it can start nothing and so blocks nobody.
    fn earliest(&self) -> Option<Turn> {
        self.roster.all.first(None).filter(|_| self.feasibility == Feasibility::Possible)
    }

    /// Keeps `front` true across a change.
    fn alter(&mut self, key: &LaneKey, front: &mut BTreeMap<Turn, LaneKey>, change: impl FnOnce(&mut Lane)) {
        let before = self.earliest();
        change(self);
        if self.earliest() != before {
            before.into_iter().for_each(|turn| _ = front.remove(&turn));
            front.extend(self.earliest().map(|turn| (turn, key.clone())));
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    lanes: FxHashMap<LaneKey, Lane>,
    front: BTreeMap<Turn, LaneKey>,
    /// These stand in no lane.
    claimants: BTreeSet<Turn>,
    /// The queue's own jobs, without its guests.
    pub(super) own: Roster,
    /// Guests from queues that tell owners apart.
    owned_guests: usize,
}

impl Line {
    pub(super) fn enrol(&mut self, layout: &Layout, bid: Bid, present: bool) {
        self.own.include(layout, bid, present);
    }

    pub(super) fn include(&mut self, layout: &Layout, bid: Bid, present: bool, assess: impl FnOnce() -> Feasibility) {
        if bid.claim.is_some() {
            return include(&mut self.claimants, bid.turn(), present);
        }
        if bid.is_guest() && layout.tells_owners_apart(bid.spec.queue) {
            self.owned_guests = if present { self.owned_guests + 1 } else { self.owned_guests - 1 };
        }
        let key = LaneKey::from(bid);
        let mut lane = match self.lanes.entry(key.clone()) {
            Entry::Occupied(lane) => lane,
            Entry::Vacant(none) => none.insert_entry(Lane { roster: Roster::default(), feasibility: assess() }),
        };
        lane.get_mut().alter(&key, &mut self.front, |lane| lane.roster.include(layout, bid, present));
        if lane.get().roster.all.count() == 0 {
            lane.remove();
        }
    }

    /// The result is the same in whatever order the lanes come.
    pub(super) fn reassess(&mut self, assess: impl Fn(&Shape) -> Feasibility) {
        for (key, lane) in &mut self.lanes {
            lane.alter(key, &mut self.front, |lane| lane.feasibility = assess(&key.shape));
        }
    }

    /// The lanes whose jobs could start, by their earliest job.
    pub fn front(&self) -> &BTreeMap<Turn, LaneKey> {
        &self.front
    }

    pub fn claimants(&self) -> &BTreeSet<Turn> {
        &self.claimants
    }

    pub(super) fn lane(&self, key: &LaneKey) -> Option<&Roster> {
        self.lanes.get(key).map(|lane| &lane.roster)
    }

    /// A lane's jobs, by turn.
    pub fn members<'a>(&'a self, lane: &LaneKey) -> impl Iterator<Item = Turn> + use<'a> {
        self.lane(lane).into_iter().flat_map(|roster| roster.all.turns())
    }

    pub fn has_limit_below(&self, lane: &LaneKey, bound: Span) -> bool {
        self.lane(lane).is_some_and(|roster| roster.all.first(Some(bound)).is_some())
    }

    pub(super) fn has_owned_guests(&self) -> bool {
        self.owned_guests > 0
    }

    pub fn length(&self) -> usize {
        self.own.all.count()
    }
}
