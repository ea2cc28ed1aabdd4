//! A queue's waiting jobs, grouped by shape so that planning costs shapes and not jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::books::include;
use super::ranked::Ranked;
use crate::job::{Job, Turn};
use crate::resources::Shape;
use crate::{Priority, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feasibility {
    Possible,
    /// It would fit but for nodes that are down or drained.
    NodesDown,
    NeverFits,
}

/// The jobs of one shape and priority. If the first cannot start, only one with a shorter time limit might.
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
    lanes: FxHashMap<(Priority, Arc<Shape>), Lane>,
    /// The first job of each possible lane, and each job that has a claim. Those stand in no lane.
    front: BTreeSet<Turn>,
    claimants: BTreeSet<Turn>,
    everyone: Ranked<Turn>,
}

fn lane_key(job: &Job) -> (Priority, Arc<Shape>) {
    (job.priority, job.spec.shape.clone())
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
    pub(super) fn add(&mut self, job: &Job, assess: impl FnOnce() -> Feasibility) {
        let turn = job.turn();
        self.everyone.insert(turn);
        if job.claim.is_some() {
            return self.set_claimant(turn, true);
        }
        let fresh = || Lane { turns: BTreeSet::new(), by_limit: BTreeMap::new(), feasibility: assess() };
        alter(&mut self.front, self.lanes.entry(lane_key(job)).or_insert_with(fresh), |lane| {
            lane.turns.insert(turn);
            job.spec.time_limit.into_iter().for_each(|limit| _ = lane.by_limit.entry(limit).or_default().insert(turn));
        });
    }

    pub(super) fn remove(&mut self, job: &Job) {
        let (turn, key) = (job.turn(), lane_key(job));
        self.everyone.remove(&turn);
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
        for ((_, shape), lane) in &mut self.lanes {
            alter(&mut self.front, lane, |lane| lane.feasibility = assess(shape));
        }
    }

    pub fn front(&self) -> &BTreeSet<Turn> {
        &self.front
    }

    pub fn claimants(&self) -> &BTreeSet<Turn> {
        &self.claimants
    }

    pub fn lane(&self, job: &Job) -> Option<&Lane> {
        self.lanes.get(&lane_key(job))
    }

    /// A job's place in line, from 1.
    pub fn position(&self, turn: Turn) -> usize {
        self.everyone.count_before(&turn) + 1
    }

    pub fn length(&self) -> usize {
        self.everyone.count()
    }
}
