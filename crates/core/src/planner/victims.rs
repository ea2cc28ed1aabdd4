//! The search for the cheapest set of victims on a few candidate nodes.
//!
//! It seats workers greedily, tries a bounded number of other sets, and ends by sparing everyone that it can.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Add;

use super::Horizon;
use crate::cell::{AssignmentState, Cell, Eviction, QueuedJob, ReservedSlices};
use crate::job::{Placement, WorkerPlacement};
use crate::resources::Demand;
use crate::room::Room;
use crate::{JobId, NodeId, Time};

/// How many sets of victims to try for one worker on one node, and for a whole gang.
const NODE_BUDGET: u32 = 256;
const GANG_BUDGET: u32 = 2048;

/// Compared field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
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
    sites: Vec<usize>,
    gone: bool,
}

/// A candidate node.
struct Site {
    node: NodeId,
    obstacles: Vec<usize>,
    /// With the obstacles that are gone taken off.
    room: Room,
}

type Choice = (Cost, Vec<usize>);

pub(super) struct Search<'a> {
    cell: &'a Cell,
    job: QueuedJob<'a>,
    obstacles: Vec<Obstacle>,
    numbers: BTreeMap<JobId, usize>,
    sites: Vec<Site>,
}

impl<'a> Search<'a> {
    pub fn new(cell: &'a Cell, job: QueuedJob<'a>, reach: Horizon, nodes: &[NodeId], now: Time) -> Search<'a> {
        let queue = job.queue;
        let mut found: BTreeMap<JobId, Obstacle> = BTreeMap::new();
        for (site, &node) in nodes.iter().enumerate() {
            for hold in cell.assignments(node).iter().filter(|hold| reach.clears(cell, queue, hold)) {
                let cost = || match hold.state {
                    AssignmentState::Stopping => Cost { awaited: 1, ..Cost::default() },
                    AssignmentState::Claim(_) => Cost { claims_taken: 1, ..Cost::default() },
                    AssignmentState::Running => {
                        let size = cell[hold.job].spec.shape.total();
                        let rate = if size.gpu > 0 { size.gpu } else { size.cpu };
                        let work_lost = u128::from(rate) * u128::from((now - hold.since).0);
                        let bystanders = u32::from(!hold.gpus.is_empty() && !cell.is_on_gpus_of(queue, node, hold));
                        Cost { bystanders, work_lost, victims: 1, priorities: hold.priority as u32, ..Cost::default() }
                    }
                };
                let fresh = || Obstacle { job: hold.job, cost: cost(), sites: Vec::new(), gone: false };
                let sites = &mut found.entry(hold.job).or_insert_with(fresh).sites;
                if sites.last() != Some(&site) {
                    sites.push(site);
                }
            }
        }
        let mut obstacles: Vec<Obstacle> = found.into_values().collect();
        // Among equals the latest arrival goes first.
        obstacles.sort_by_key(|obstacle| (obstacle.cost, Reverse(obstacle.job)));
        let site = |&node| Site {
            node,
            obstacles: Vec::new(),
            room: cell.room(node, queue, &[], |_| false).unwrap_or_default(),
        };
        let mut sites: Vec<Site> = nodes.iter().map(site).collect();
        for (number, obstacle) in obstacles.iter().enumerate() {
            obstacle.sites.iter().for_each(|&site| sites[site].obstacles.push(number));
        }
        let numbers = obstacles.iter().enumerate().map(|(number, obstacle)| (obstacle.job, number)).collect();
        Search { cell, job, obstacles, numbers, sites }
    }

    /// Takes the room of these jobs as free, since they are to leave anyway.
    pub fn place_without(mut self, doomed: &[JobId]) -> Option<Placement> {
        let numbers = Vec::from_iter(doomed.iter().filter_map(|job| self.numbers.get(job)).copied());
        self.set_gone(&numbers, true);
        self.placement()
    }

    pub fn run(mut self) -> Option<(Cost, Eviction)> {
        let everyone: Vec<usize> = (0..self.obstacles.len()).collect();
        let mut chosen = self.seat_greedily().unwrap_or_else(|| {
            self.set_gone(&everyone, true);
            everyone.clone()
        });
        chosen.sort_unstable();
        self.spare(&mut chosen, &Search::job_fits);
        if self.job.spec.shape.workers() > 1 {
            // PlacementSearch one worker at a time misses a victim that clears several nodes at once.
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
        // Unequal workers are found greedily, so this placement may need fewer victims than the search did.
        if self.job.spec.shape.groups.len() > 1 {
            let fits = |search: &Self| {
                search
                    .cell
                    .check_fit(search.job, &placement, &ReservedSlices::default(), |hold| search.is_gone(hold.job))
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
        numbers.iter().for_each(|&number| self.obstacles[number].gone = gone);
        let mut sites: Vec<usize> = numbers.iter().flat_map(|&number| &self.obstacles[number].sites).copied().collect();
        sites.sort_unstable();
        sites.dedup();
        for site in sites {
            let room = self.cell.room(self.sites[site].node, self.job.queue, &[], |hold| self.is_gone(hold.job));
            self.sites[site].room = room.unwrap_or_default();
        }
    }

    fn cost(&self, numbers: &[usize]) -> Cost {
        numbers.iter().map(|&number| self.obstacles[number].cost).fold(Cost::default(), Add::add)
    }

    /// Each site suits some of the job's workers, and need not suit all.
    fn suits(&self, node: NodeId, demand: &Demand) -> bool {
        self.cell.layout()[node].machine.suits(&self.job.spec.shape, demand)
    }

    fn job_fits(&self) -> bool {
        match &self.job.spec.shape.groups[..] {
            [group] => {
                let slots = self.sites.iter().map(|site| u64::from(site.room.slots(&group.demand)));
                slots.sum::<u64>() >= group.workers.into()
            }
            _ => self.placement().is_some(),
        }
    }

    /// Sites come in order of the harm that it takes to use them, so first fit uses free room first.
    fn placement(&self) -> Option<Placement> {
        let mut rooms: Vec<(NodeId, Room)> = self.sites.iter().map(|site| (site.node, site.room.clone())).collect();
        let mut placement = Vec::new();
        for (number, group) in (0u16..).zip(&self.job.spec.shape.groups) {
            let suitable = rooms.iter_mut().filter(|(node, _)| self.suits(*node, &group.demand));
            let spots = suitable.flat_map(|(node, room)| {
                std::iter::from_fn(move || {
                    room.assign(&group.demand).map(|gpus| WorkerPlacement { node: *node, group: number, gpus })
                })
            });
            let expected = placement.len() + group.workers as usize;
            placement.extend(spots.take(group.workers as usize));
            if placement.len() < expected {
                return None;
            }
        }
        Some(placement)
    }

    /// Seats each worker where it adds least cost, and leaves the chosen obstacles gone.
    fn seat_greedily(&mut self) -> Option<Vec<usize>> {
        let shape = &*self.job.job.spec.shape;
        let mut found = vec![vec![0; shape.groups.len()]; self.sites.len()];
        let mut chosen = Vec::new();
        for (number, group) in shape.groups.iter().enumerate() {
            // For each site, once worked out: what one more worker would cost there, if it can be found at all.
            let mut quotes: Vec<Option<Option<Choice>>> = vec![None; self.sites.len()];
            for _ in 0..group.workers {
                let mut best: Option<(Cost, usize)> = None;
                for site in 0..self.sites.len() {
                    if quotes[site].is_none() && self.suits(self.sites[site].node, &group.demand) {
                        let mut workers = found[site].clone();
                        workers[number] += 1;
                        let fits = |search: &Self| search.sites[site].room.holds(shape, &workers);
                        let mut present = self.sites[site].obstacles.clone();
                        present.retain(|&obstacle| !self.obstacles[obstacle].gone);
                        let floor = present.first().map(|&cheapest| self.obstacles[cheapest].cost);
                        if !fits(self) && best.zip(floor).is_some_and(|((cost, _), floor)| cost <= floor) {
                            continue;
                        }
                        quotes[site] = Some(self.cheapest(&present, &fits));
                    }
                    let quote = quotes[site].iter().flatten().map(|(cost, _)| (*cost, site));
                    best = best.into_iter().chain(quote).min();
                }
                let (_, site) = best?;
                let (_, victims) = quotes[site].take()??;
                found[site][number] += 1;
                self.set_gone(&victims, true);
                victims.iter().flat_map(|&victim| &self.obstacles[victim].sites).for_each(|&site| quotes[site] = None);
                chosen.extend(victims);
            }
        }
        Some(chosen)
    }

    /// The cheapest of `present` whose leaving makes `fits` true. Leaves them all present.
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
