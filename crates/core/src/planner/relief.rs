//! Limit relief: a job evicts its own workspace's or user's lower-priority jobs, if they keep it over a limit.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::victims::Search;
use super::{Horizon, Planner};
use crate::cell::{Action, Cell, Eviction, QueuedJob};
use crate::{JobId, NodeId, Time};

/// Returns the cheapest jobs whose leaving brings a job within its limits, none of which could be spared.
fn over_limit(cell: &Cell, job: QueuedJob, now: Time) -> Option<Vec<JobId>> {
    let assignments = cell
        .layout()
        .node_ids()
        .flat_map(|node| cell.assignments(node))
        .filter(|assignment| !assignment.gpus.is_empty());
    let others = BTreeSet::from_iter(assignments.map(|assignment| assignment.job)).into_iter().map(|id| &cell[id]);
    let has_same_owner =
        |other: &&crate::job::Job| other.spec.workspace == job.spec.workspace || other.spec.user == job.spec.user;
    let mut others: Vec<_> =
        others.filter(has_same_owner).filter(|other| cell.yields_under_limit(other, job)).collect();
    others.sort_by_cached_key(|other| {
        let running = other.attempt().filter(|attempt| attempt.stop.is_none());
        let cost = running
            .map(|attempt| (other.priority, u128::from(other.held().gpu) * u128::from((now - attempt.started).0)));
        (cost, Reverse(other.id))
    });
    let mut chosen: Vec<JobId> = others.iter().map(|other| other.id).collect();
    let counts: Vec<usize> = (0..=chosen.len()).collect();
    let enough = counts.partition_point(|&count| !cell.is_within_limits_without(job, &chosen[..count]));
    chosen.truncate(*counts.get(enough)?);
    for at in (0..chosen.len()).rev() {
        let spared = chosen.remove(at);
        if !cell.is_within_limits_without(job, &chosen) {
            chosen.insert(at, spared);
        }
    }
    // If none of them has a lower priority, they are all stopping anyway and the job just waits its turn.
    chosen.iter().any(|&id| cell[id].priority < job.priority).then_some(chosen)
}

impl Planner {
    /// Finds an eviction that brings a job within its limits. The room that those victims leave is tried first, so that
    /// nobody else is evicted.
    pub(super) fn relief(&mut self, cell: &Cell, job: QueuedJob, now: Time) -> Option<Eviction> {
        let over_limit = over_limit(cell, job, now)?;
        let shape = &job.spec.shape;
        let reserved_slices = cell.reserved_against(job, now, cell.gone_by(&over_limit, now), &mut self.shadow_times);
        let workers = over_limit.iter().filter_map(|&id| cell[id].attempt()).flat_map(|attempt| &attempt.workers);
        let nodes = BTreeSet::from_iter(workers.map(|worker| worker.placement.node));
        let nodes: Vec<NodeId> = nodes
            .into_iter()
            .filter(|&node| !reserved_slices.has_any_on(node) && cell.takes_a_worker(job, node))
            .collect();
        let in_their_room = Search::new(cell, job, Horizon::Evicted { by: job.priority }, &nodes, now)
            .place_without(&over_limit)
            .filter(|placement| cell.network().is_one_domain(shape, placement.iter().map(|placed| placed.node)));
        let (placement, others) = match in_their_room {
            Some(placement) => (placement, Vec::new()),
            None => match self
                .propose(cell, job, &Vec::from_iter(reserved_slices.iter().map(|(node, ..)| node)), now)?
                .action
            {
                Action::Start(placement) => (placement, Vec::new()),
                Action::Claim(Eviction { placement, leaving, .. }) => (placement, leaving),
                _ => return None,
            },
        };
        let leaving = BTreeSet::from_iter(others.into_iter().chain(over_limit.iter().copied()));
        Some(Eviction { placement, leaving: leaving.into_iter().collect(), over_limit })
    }
}
