//! Deciding how far down the priorities an eviction must reach, and which nodes to search for victims.

use rustc_hash::FxHashSet;

use super::victims::Search;
use super::{Horizon, Planner};
use crate::cell::{Cell, Eviction};
use crate::index::NodeFilter;
use crate::job::Job;
use crate::{NodeId, Time};

/// Beyond the job's own worker count, for each horizon. It bounds the search's cost, never its success.
const SPARE_CANDIDATES: usize = 64;

impl Planner {
    /// The nearest horizon at which the job fits gives the victims whose highest priority is lowest.
    pub(super) fn evict(&mut self, cell: &Cell, job: &Job, allowed: NodeFilter, now: Time) -> Option<Eviction> {
        let (queue, shape) = (job.spec.queue, &job.spec.shape);
        let ladder = Horizon::ladder(cell, job);
        let reach =
            ladder.clone().skip(1).find(|&horizon| self.views.rooms(cell, queue, horizon).has_room(shape, allowed))?;

        let (mut nodes, mut seen): (Vec<NodeId>, _) = (Vec::new(), FxHashSet::default());
        for horizon in ladder.take_while(|&horizon| horizon <= reach) {
            let rooms = self.views.rooms(cell, queue, horizon);
            for group in &shape.groups {
                let fitting = rooms.fitting_nodes(shape, &group.demand, allowed).map(|(node, _)| node);
                nodes.extend(fitting.filter(|&node| seen.insert(node)).take(group.workers as usize + SPARE_CANDIDATES));
            }
        }
        Search::new(cell, job, reach, &nodes, now).run()
    }
}
