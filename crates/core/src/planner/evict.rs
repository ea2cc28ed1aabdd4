//! Deciding how far down the priorities an eviction must reach, and which nodes to search for victims.

use rustc_hash::FxHashSet;

use super::victims::{Cost, Search};
use super::{Horizon, Planner};
use crate::cell::{Cell, Eviction, QueuedJob, ReservedSlices};
use crate::index::WorkerFilter;
use crate::network::Site;
use crate::resources::Demand;
use crate::{NodeId, Time};

/// How many nodes to search at each horizon beyond the job's worker count. It bounds the search's cost, never its
/// success.
const SPARE_CANDIDATES: usize = 64;

impl Planner {
    /// Finds the cheapest eviction that makes room for a job and keeps off the slices that are reserved against it.
    pub(super) fn evict(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        mut reserved_slices: ReservedSlices,
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Eviction> {
        let queue = job.queue;
        let shape = &job.spec.shape;
        let by = job.priority;
        let mut starts = now;
        loop {
            let allowed = |node, demand: &Demand| suitable(node, demand) && !reserved_slices.has_any_on(node);
            let eviction = self.cheapest_eviction(cell, job, &allowed, now)?;
            // A job may claim the room of jobs that are stopping anyway only if it could have made room by evicting.
            // Otherwise it just waits its turn.
            let evicts = eviction
                .leaving
                .iter()
                .map(|&id| cell[id].standing())
                .any(|other| cell.may_evict((queue, by), (other.queue, other.priority)));
            if !evicts
                && !cell.network().has_room(self.views.rooms(cell, queue, Horizon::Evicted { by }), shape, &allowed)
            {
                return None;
            }
            // Waiting for the victims may make it too late to backfill. Each round rules out more nodes, so the loop
            // ends.
            starts = starts.max(cell.gone_by(&eviction.leaving, now));
            reserved_slices = cell.reserved_against(job, now, starts, &mut self.shadow_times);
            if !eviction.placement.iter().any(|placed| reserved_slices.has_any_on(placed.node)) {
                return Some(eviction);
            }
        }
    }

    /// Searches at the nearest horizon where the job fits, which gives the victims whose highest priority is lowest. As
    /// kube-scheduler does, it goes further to spare a disruption budget, and breaks one only if it must.
    fn cheapest_eviction(&mut self, cell: &Cell, job: QueuedJob, allowed: WorkerFilter, now: Time) -> Option<Eviction> {
        let queue = job.queue;
        let shape = &job.spec.shape;
        let network = cell.network();
        let mut best: Option<(Cost, Eviction)> = None;
        for reach in Horizon::ladder(cell, queue, job.priority).skip(1) {
            if !network.has_room(self.views.rooms(cell, queue, reach), shape, allowed) {
                continue;
            }
            let evictions = self.likeliest_domains(cell, job, reach, allowed).into_iter().filter_map(|domain| {
                let inside =
                    |node, demand: &Demand| network.domain(shape, node) == Some(domain) && allowed(node, demand);
                self.search(cell, job, reach, &inside, now)
            });
            let found = evictions.min_by_key(|&(cost, _)| cost);
            // A borrower's budget is never kept at the cost of an owner's job.
            let takes_own = |(_, eviction): &(Cost, Eviction)| {
                eviction.leaving.iter().any(|&id| !cell[id].standing().priority.is_shared())
            };
            let found = found.filter(|found| best.as_ref().is_none_or(|best| takes_own(best) || !takes_own(found)));
            best = best.into_iter().chain(found).min_by_key(|(cost, _)| cost.protected);
            if best.as_ref().is_none_or(|(cost, _)| cost.protected == 0) {
                break;
            }
        }
        best.map(|(_, eviction)| eviction)
    }

    /// Returns the few network domains that are worth searching: those with the most free room among those where the
    /// job fits at `reach`.
    fn likeliest_domains(&mut self, cell: &Cell, job: QueuedJob, reach: Horizon, allowed: WorkerFilter) -> Vec<Site> {
        let network = cell.network();
        let shape = &job.spec.shape;
        let mut domains = network.domains_with_room(self.views.rooms(cell, job.queue, reach), shape, allowed);
        network.keep_roomiest(&mut domains, self.views.rooms(cell, job.queue, Horizon::Now), shape, allowed);
        domains
    }

    fn search(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        reach: Horizon,
        allowed: WorkerFilter,
        now: Time,
    ) -> Option<(Cost, Eviction)> {
        let queue = job.queue;
        let shape = &job.spec.shape;
        let ladder = Horizon::ladder(cell, job.queue, job.priority);
        let mut nodes: Vec<NodeId> = Vec::new();
        let mut seen = FxHashSet::default();
        for horizon in ladder.take_while(|&horizon| horizon <= reach) {
            let rooms = self.views.rooms(cell, queue, horizon);
            for group in &shape.groups {
                let fitting = rooms.fitting_nodes(&group.demand, allowed).map(|(node, _)| node);
                nodes.extend(fitting.filter(|&node| seen.insert(node)).take(group.workers as usize + SPARE_CANDIDATES));
            }
        }
        Search::new(cell, job, reach, &nodes, now).run()
    }
}
