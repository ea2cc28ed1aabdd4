//! Deciding how far down the priorities an eviction must reach, and which nodes to search for victims.

use rustc_hash::FxHashSet;

use super::victims::{Cost, Search};
use super::{Horizon, Planner};
use crate::cell::{Cell, Eviction, QueuedJob, ReservedSlices};
use crate::index::WorkerFilter;
use crate::network::Site;
use crate::resources::Demand;
use crate::{NodeId, Time};

/// Beyond the job's own worker count, for each horizon. It bounds the search's cost, never its success.
const SPARE_CANDIDATES: usize = 64;

impl Planner {
    pub(super) fn evict(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        mut barred: ReservedSlices,
        suitable: WorkerFilter,
        now: Time,
    ) -> Option<Eviction> {
        let (queue, shape, by) = (job.queue, &job.spec.shape, job.priority);
        let mut starts = now;
        loop {
            let allowed = |node, demand: &Demand| suitable(node, demand) && !barred.dirty(node);
            let eviction = self.cheapest_eviction(cell, job, &allowed, now)?;
            // A job that counts on others' stopping instead of evicting is an evicting job. One that has no such choice
            // just waits its turn.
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
            // Waiting for the victims may make it too late to backfill. Each round bars more, so this ends.
            starts = starts.max(cell.gone_by(&eviction.leaving, now));
            barred = cell.barred(job, now, starts, &mut self.shadow_times);
            if !eviction.placement.iter().any(|spot| barred.dirty(spot.node)) {
                return Some(eviction);
            }
        }
    }

    /// The nearest horizon at which the job fits gives the victims whose highest priority is lowest.
    fn cheapest_eviction(&mut self, cell: &Cell, job: QueuedJob, allowed: WorkerFilter, now: Time) -> Option<Eviction> {
        let (queue, shape) = (job.queue, &job.spec.shape);
        let (mut ladder, network) = (Horizon::ladder(cell, queue, job.priority).skip(1), cell.network());
        let reach = ladder.find(|&horizon| network.has_room(self.views.rooms(cell, queue, horizon), shape, allowed))?;
        let evictions = self.likeliest_domains(cell, job, reach, allowed).into_iter().filter_map(|domain| {
            let inside = |node, demand: &Demand| network.domain(shape, node) == Some(domain) && allowed(node, demand);
            self.search(cell, job, reach, &inside, now)
        });
        evictions.min_by_key(|&(cost, _)| cost).map(|(_, eviction)| eviction)
    }

    fn likeliest_domains(&mut self, cell: &Cell, job: QueuedJob, reach: Horizon, allowed: WorkerFilter) -> Vec<Site> {
        let (network, shape) = (cell.network(), &job.spec.shape);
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
        let (queue, shape, ladder) = (job.queue, &job.spec.shape, Horizon::ladder(cell, job.queue, job.priority));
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
