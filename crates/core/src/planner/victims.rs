//! The search for the cheapest set of victims on a few candidate nodes.
//!
//! It places workers greedily, tries a bounded number of other sets, and ends by sparing every victim that it can.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Add;

use smallvec::SmallVec;

use super::Horizon;
use crate::cell::{AssignmentState, Cell, Eviction, QueuedJob, ReservedSlices, RoomTrial};
use crate::job::{Placement, WorkerPlacement};
use crate::resources::Demand;
use crate::room::Room;
use crate::{JobId, NodeId, Time};

/// How many sets of victims to try for one worker on one node, and for a whole gang.
const NODE_BUDGET: u32 = 256;
const GANG_BUDGET: u32 = 2048;

/// The harm that an eviction does. Costs are compared field by field, from the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// Victims that a disruption budget protects.
    pub protected: u32,
    /// Victims whose GPUs are all on other queues' parts of the node, and which only hold CPU or memory that is needed.
    bystanders: u32,
    work_lost: u128,
    victims: u32,
    priorities: u32,
    claims_taken: u32,
    awaited: u32,
}

impl Add for Cost {
    type Output = Cost;
    fn add(self, other: Cost) -> Cost {
        Cost {
            protected: self.protected + other.protected,
            bystanders: self.bystanders + other.bystanders,
            work_lost: self.work_lost + other.work_lost,
            victims: self.victims + other.victims,
            priorities: self.priorities + other.priorities,
            claims_taken: self.claims_taken + other.claims_taken,
            awaited: self.awaited + other.awaited,
        }
    }
}

/// A job that could leave. Obstacles are numbered from the cheapest.
struct Obstacle {
    job: JobId,
    cost: Cost,
    /// The candidate nodes that the job is on, by index.
    candidates: Vec<usize>,
    gone: bool,
}

/// A node that the job might use.
struct Candidate<'a> {
    node: NodeId,
    obstacles: Vec<usize>,
    trial: RoomTrial<'a>,
    /// The node's room, without the obstacles that are gone.
    room: Room,
}

/// A set of obstacles, and its cost.
type Choice = (Cost, Vec<usize>);

pub(super) struct Search<'a> {
    cell: &'a Cell,
    job: QueuedJob<'a>,
    obstacles: Vec<Obstacle>,
    numbers: BTreeMap<JobId, usize>,
    candidates: Vec<Candidate<'a>>,
}

impl<'a> Search<'a> {
    pub fn new(cell: &'a Cell, job: QueuedJob<'a>, reach: Horizon, nodes: &[NodeId], now: Time) -> Search<'a> {
        let queue = job.queue;
        let mut found: BTreeMap<JobId, Obstacle> = BTreeMap::new();
        for (candidate, &node) in nodes.iter().enumerate() {
            for assignment in cell.assignments(node).iter().filter(|assignment| reach.clears(cell, queue, assignment)) {
                let cost = || match assignment.state {
                    AssignmentState::Stopping => Cost { awaited: 1, ..Cost::default() },
                    AssignmentState::Claim(_) => Cost { claims_taken: 1, ..Cost::default() },
                    AssignmentState::Running => {
                        let size = cell[assignment.job].spec.shape.total();
                        let rate = if size.gpu > 0 { size.gpu } else { size.cpu };
                        let work_lost = u128::from(rate) * u128::from((now - assignment.since).0);
                        let bystanders =
                            u32::from(!assignment.gpus.is_empty() && !cell.is_on_gpus_of(queue, node, assignment));
                        let mut nodes = cell[assignment.job].live_workers().map(|(_, worker)| worker.placement.node);
                        let is_protected = nodes.any(|node| cell.status(node).protected.contains(&assignment.job));
                        Cost {
                            protected: is_protected.into(),
                            bystanders,
                            work_lost,
                            victims: 1,
                            priorities: assignment.priority as u32,
                            ..Cost::default()
                        }
                    }
                };
                let fresh = || Obstacle { job: assignment.job, cost: cost(), candidates: Vec::new(), gone: false };
                let candidates = &mut found.entry(assignment.job).or_insert_with(fresh).candidates;
                if candidates.last() != Some(&candidate) {
                    candidates.push(candidate);
                }
            }
        }
        let mut obstacles: Vec<Obstacle> = found.into_values().collect();
        // Among equals the latest arrival goes first.
        obstacles.sort_by_key(|obstacle| (obstacle.cost, Reverse(obstacle.job)));
        let candidate = |&node| {
            let trial = RoomTrial::new(cell, node, queue);
            Candidate { node, obstacles: Vec::new(), room: trial.room().unwrap_or_default(), trial }
        };
        let mut candidates: Vec<Candidate> = nodes.iter().map(candidate).collect();
        for (number, obstacle) in obstacles.iter().enumerate() {
            for &candidate in &obstacle.candidates {
                candidates[candidate].obstacles.push(number);
            }
        }
        let numbers = obstacles.iter().enumerate().map(|(number, obstacle)| (obstacle.job, number)).collect();
        Search { cell, job, obstacles, numbers, candidates }
    }

    /// Places the job with the room of these jobs taken as free, since they are to leave anyway.
    pub fn place_without(mut self, leaving: &[JobId]) -> Option<Placement> {
        let numbers: Vec<usize> = leaving.iter().filter_map(|job| self.numbers.get(job)).copied().collect();
        self.set_gone(&numbers, true);
        self.placement()
    }

    pub fn run(mut self) -> Option<(Cost, Eviction)> {
        let everyone: Vec<usize> = (0..self.obstacles.len()).collect();
        let mut chosen = self.place_greedily().unwrap_or_else(|| {
            self.set_gone(&everyone, true);
            everyone.clone()
        });
        chosen.sort_unstable();
        self.spare(&mut chosen, &Search::job_fits);
        if self.job.spec.shape.workers() > 1 {
            // Placing one worker at a time misses a victim that clears several nodes at once.
            self.set_gone(&chosen, false);
            let mut best = (self.cost(&chosen), chosen);
            self.explore(
                &everyone,
                &mut (Cost::default(), Vec::new()),
                &mut best,
                &mut { GANG_BUDGET },
                &Search::job_fits,
            );
            chosen = best.1;
            self.set_gone(&chosen, true);
            self.spare(&mut chosen, &Search::job_fits);
        }
        let placement = self.placement()?;
        // Unequal workers are placed greedily, so this placement may need fewer victims than the search did.
        if self.job.spec.shape.groups.len() > 1 {
            let fits = |search: &Self| {
                search
                    .cell
                    .check_fit(search.job, &placement, &ReservedSlices::default(), |assignment| {
                        search.is_gone(assignment.job)
                    })
                    .is_ok()
            };
            self.spare(&mut chosen, &fits);
        }
        let mut leaving: Vec<JobId> = chosen.iter().map(|&number| self.obstacles[number].job).collect();
        leaving.sort_unstable();
        (!leaving.is_empty()).then(|| (self.cost(&chosen), Eviction { placement, leaving, over_limit: Vec::new() }))
    }

    fn is_gone(&self, job: JobId) -> bool {
        self.numbers.get(&job).is_some_and(|&number| self.obstacles[number].gone)
    }

    fn set_gone(&mut self, numbers: &[usize], gone: bool) {
        let mut changed: SmallVec<[usize; 4]> = SmallVec::new();
        for &number in numbers {
            let obstacle = &mut self.obstacles[number];
            obstacle.gone = gone;
            for &candidate in &obstacle.candidates {
                self.candidates[candidate].trial.set_gone(obstacle.job, gone);
                changed.push(candidate);
            }
        }
        changed.sort_unstable();
        changed.dedup();
        for candidate in changed {
            let candidate = &mut self.candidates[candidate];
            candidate.room = candidate.trial.room().unwrap_or_default();
        }
    }

    fn cost(&self, numbers: &[usize]) -> Cost {
        numbers.iter().map(|&number| self.obstacles[number].cost).fold(Cost::default(), Add::add)
    }

    /// Whether a node suits one kind of worker. Each candidate suits some of the job's workers, but need not suit all.
    fn suits(&self, node: NodeId, demand: &Demand) -> bool {
        self.cell.layout()[node].machine.suits(&self.job.spec.shape, demand)
    }

    fn job_fits(&self) -> bool {
        match &self.job.spec.shape.groups[..] {
            [group] => {
                let slots = self.candidates.iter().map(|candidate| u64::from(candidate.room.slots(&group.demand)));
                slots.sum::<u64>() >= group.workers.into()
            }
            _ => self.placement().is_some(),
        }
    }

    /// Places the workers by first fit. Candidates come in order of the harm that it takes to use them, so free room
    /// goes first.
    fn placement(&self) -> Option<Placement> {
        let mut rooms: Vec<(NodeId, Room)> =
            self.candidates.iter().map(|candidate| (candidate.node, candidate.room.clone())).collect();
        let mut placement = Vec::new();
        for (number, group) in (0u16..).zip(&self.job.spec.shape.groups) {
            let suitable = rooms.iter_mut().filter(|(node, _)| self.suits(*node, &group.demand));
            let workers = suitable.flat_map(|(node, room)| {
                std::iter::from_fn(move || {
                    room.assign(&group.demand).map(|gpus| WorkerPlacement { node: *node, group: number, gpus })
                })
            });
            let expected = placement.len() + group.workers as usize;
            placement.extend(workers.take(group.workers as usize));
            if placement.len() < expected {
                return None;
            }
        }
        Some(placement)
    }

    /// Places each worker where it adds least cost, and leaves the chosen obstacles gone.
    fn place_greedily(&mut self) -> Option<Vec<usize>> {
        let shape = &*self.job.job.spec.shape;
        let mut found = vec![vec![0; shape.groups.len()]; self.candidates.len()];
        let mut chosen = Vec::new();
        for (number, group) in shape.groups.iter().enumerate() {
            // For each candidate, once worked out: what one more worker would cost there, if it can be placed at all.
            let mut quotes: Vec<Option<Option<Choice>>> = vec![None; self.candidates.len()];
            for _ in 0..group.workers {
                let mut best: Option<(Cost, usize)> = None;
                for candidate in 0..self.candidates.len() {
                    if quotes[candidate].is_none() && self.suits(self.candidates[candidate].node, &group.demand) {
                        let mut workers = found[candidate].clone();
                        workers[number] += 1;
                        let fits = |search: &Self| search.candidates[candidate].room.holds(shape, &workers);
                        let mut present = self.candidates[candidate].obstacles.clone();
                        present.retain(|&obstacle| !self.obstacles[obstacle].gone);
                        let floor = present.first().map(|&cheapest| self.obstacles[cheapest].cost);
                        if !fits(self) && best.zip(floor).is_some_and(|((cost, _), floor)| cost <= floor) {
                            continue;
                        }
                        quotes[candidate] = Some(self.cheapest(&present, &fits));
                    }
                    let quote = quotes[candidate].iter().flatten().map(|(cost, _)| (*cost, candidate));
                    best = best.into_iter().chain(quote).min();
                }
                let (_, candidate) = best?;
                let (_, victims) = quotes[candidate].take()??;
                found[candidate][number] += 1;
                self.set_gone(&victims, true);
                for &candidate in victims.iter().flat_map(|&victim| &self.obstacles[victim].candidates) {
                    quotes[candidate] = None;
                }
                chosen.extend(victims);
            }
        }
        Some(chosen)
    }

    /// Returns the cheapest subset of `present` whose leaving makes `fits` true. It leaves them all present.
    fn cheapest(&mut self, present: &[usize], fits: &dyn Fn(&Self) -> bool) -> Option<Choice> {
        let mut chosen = Vec::new();
        while !fits(self) {
            let Some(&next) = present.get(chosen.len()) else {
                self.set_gone(&chosen, false);
                return None;
            };
            self.set_gone(&[next], true);
            chosen.push(next);
        }
        self.spare(&mut chosen, fits);
        self.set_gone(&chosen, false);
        let mut best = (self.cost(&chosen), chosen);
        self.explore(present, &mut (Cost::default(), Vec::new()), &mut best, &mut { NODE_BUDGET }, fits);
        Some(best)
    }

    /// Brings back each chosen obstacle that is not needed, the dearest first.
    fn spare(&mut self, chosen: &mut Vec<usize>, fits: &dyn Fn(&Self) -> bool) {
        for at in (0..chosen.len()).rev() {
            self.set_gone(&chosen[at..=at], false);
            if fits(self) {
                chosen.remove(at);
            } else {
                self.set_gone(&chosen[at..=at], true);
            }
        }
    }

    /// Branch and bound over the sets that extend `path` with obstacles from `rest`.
    fn explore(
        &mut self,
        rest: &[usize],
        path: &mut Choice,
        best: &mut Choice,
        budget: &mut u32,
        fits: &dyn Fn(&Self) -> bool,
    ) {
        let cost_so_far = path.0;
        for (at, &next) in rest.iter().enumerate() {
            path.0 = cost_so_far + self.obstacles[next].cost;
            if path.0 >= best.0 || *budget == 0 {
                break;
            }
            *budget -= 1;
            path.1.push(next);
            self.set_gone(&[next], true);
            if fits(self) {
                *best = path.clone();
            } else {
                self.explore(&rest[at + 1..], path, best, budget, fits);
            }
            self.set_gone(&[next], false);
            path.1.pop();
        }
    }
}
