//! A queue's waiting jobs, grouped by shape so that planning costs shapes and not jobs.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Bid;
use super::books::include;
use super::ranked::Ranked;
use crate::job::{Job, Turn};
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

/// Jobs that the rules cannot tell apart but by arrival and time limit. If the first cannot start, only one with a
/// shorter limit might.
#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    turns: BTreeSet<Turn>,
    by_limit: BTreeMap<Span, BTreeSet<Turn>>,
    feasibility: Feasibility,
}

impl Lane {
    /// The job to try, unless the lane can start nothing and so blocks nobody.
    fn head(&self) -> Option<Turn> {
        self.turns.first().copied().filter(|_| self.feasibility == Feasibility::Possible)
    }

    pub fn has_limit_below(&self, bound: Span) -> bool {
        self.by_limit.first_key_value().is_some_and(|(&shortest, _)| shortest < bound)
    }

    /// The first job behind `after` whose time limit is below `bound`.
    pub fn next_shorter(&self, after: Turn, bound: Span) -> Option<Turn> {
        let firsts =
            self.by_limit.range(..bound).filter_map(|(_, turns)| turns.range((Excluded(after), Unbounded)).next());
        firsts.min().copied()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    lanes: FxHashMap<LaneKey, Lane>,
    /// The first job of each possible lane, and each job that has a claim. Those stand in no lane.
    front: BTreeSet<Turn>,
    claimants: BTreeSet<Turn>,
    /// The queue's own jobs, without its guests.
    rosters: BTreeMap<Owner, Ranked<Turn>>,
}

/// A workspace and a user, where an order or a limit makes them matter.
pub type Owner = Option<Box<(String, String)>>;

fn owner(layout: &Layout, bid: Bid) -> Owner {
    let matters = layout.tells_owners_apart(bid.queue) || bid.is_guest() && layout.tells_owners_apart(bid.spec.queue);
    matters.then(|| Box::new((bid.spec.workspace.clone(), bid.spec.user.clone())))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct LaneKey {
    priority: Priority,
    shape: Arc<Shape>,
    home: QueueId,
    owner: Owner,
}

fn lane_key(layout: &Layout, bid: Bid) -> LaneKey {
    LaneKey { priority: bid.priority, shape: bid.spec.shape.clone(), home: bid.spec.queue, owner: owner(layout, bid) }
}

/// Keeps `front` true across a change to a lane.
fn alter(front: &mut BTreeSet<Turn>, lane: &mut Lane, change: impl FnOnce(&mut Lane)) {
    let before = lane.head();
    change(lane);
    if lane.head() != before {
        before.into_iter().for_each(|turn| _ = front.remove(&turn));
        front.extend(lane.head());
    }
}

impl Line {
    pub(super) fn enrol(&mut self, layout: &Layout, job: &Job, present: bool) {
        match self.rosters.entry(owner(layout, job.own_bid())) {
            Entry::Occupied(mut roster) if !present => {
                roster.get_mut().remove(&job.turn());
                if roster.get().is_empty() {
                    roster.remove();
                }
            }
            entry => entry.or_default().insert(job.turn()),
        }
    }

    pub(super) fn add(&mut self, layout: &Layout, job: Bid, assess: impl FnOnce() -> Feasibility) {
        let turn = job.turn();
        if job.claim.is_some() {
            return self.set_claimant(turn, true);
        }
        let fresh = || Lane { turns: BTreeSet::new(), by_limit: BTreeMap::new(), feasibility: assess() };
        alter(&mut self.front, self.lanes.entry(lane_key(layout, job)).or_insert_with(fresh), |lane| {
            lane.turns.insert(turn);
            job.spec.time_limit.into_iter().for_each(|limit| _ = lane.by_limit.entry(limit).or_default().insert(turn));
        });
    }

    pub(super) fn remove(&mut self, layout: &Layout, job: Bid) {
        let (turn, key) = (job.turn(), lane_key(layout, job));
        if job.claim.is_some() {
            return self.set_claimant(turn, false);
        }
        let lane = self.lanes.get_mut(&key).expect("a job in line has a lane");
        alter(&mut self.front, lane, |lane| _ = lane.turns.remove(&turn));
        if let Some(turns) = lane.by_limit.get_mut(&job.limit()) {
            turns.remove(&turn);
            if turns.is_empty() {
                lane.by_limit.remove(&job.limit());
            }
        }
        if lane.turns.is_empty() {
            self.lanes.remove(&key);
        }
    }

    fn set_claimant(&mut self, turn: Turn, present: bool) {
        include(&mut self.claimants, turn, present);
        include(&mut self.front, turn, present);
    }

    /// The result is the same in whatever order the lanes come.
    pub(super) fn reassess(&mut self, assess: impl Fn(&Shape) -> Feasibility) {
        for (LaneKey { shape, .. }, lane) in &mut self.lanes {
            alter(&mut self.front, lane, |lane| lane.feasibility = assess(shape));
        }
    }

    pub fn front(&self) -> &BTreeSet<Turn> {
        &self.front
    }

    pub fn claimants(&self) -> &BTreeSet<Turn> {
        &self.claimants
    }

    pub fn lane(&self, layout: &Layout, job: Bid) -> Option<&Lane> {
        self.lanes.get(&lane_key(layout, job))
    }

    pub(super) fn rosters(&self) -> impl Iterator<Item = (&Owner, &Ranked<Turn>)> {
        self.rosters.iter()
    }

    pub fn length(&self) -> usize {
        self.rosters.values().map(Ranked::count).sum()
    }
}
