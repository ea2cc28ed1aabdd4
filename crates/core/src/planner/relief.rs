//! Evicting a job's own side's lower jobs, where they are what keeps it over a limit.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::victims::Search;
use super::{Horizon, Planner};
use crate::cell::{Action, Cell, Eviction, QueuedJob};
use crate::{JobId, NodeId, Time};

/// The cheapest jobs whose leaving brings a job within its limits, none of which could be spared.
fn over_limit(cell: &Cell, job: QueuedJob, now: Time) -> Option<Vec<JobId>> {
    let holds = cell.layout().node_ids().flat_map(|node| cell.assignments(node)).filter(|hold| !hold.gpus.is_empty());
    let others = BTreeSet::from_iter(holds.map(|hold| hold.job)).into_iter().map(|id| &cell[id]);
    let is_of_its_side =
        |other: &&crate::job::Job| other.spec.workspace == job.spec.workspace || other.spec.user == job.spec.user;
    let mut others = Vec::from_iter(others.filter(is_of_its_side).filter(|other| cell.yields_under_limit(other, job)));
    others.sort_by_cached_key(|other| {
        let running = other.attempt().filter(|attempt| attempt.stop.is_none());
        let cost = running.map(|it| (other.priority, u128::from(other.held().gpu) * u128::from((now - it.started).0)));
        (cost, Reverse(other.id))
    });
    let mut chosen = Vec::from_iter(others.iter().map(|other| other.id));
    let counts = Vec::from_iter(0..=chosen.len());
    let enough = counts.partition_point(|&count| !cell.is_within_limits_without(job, &chosen[..count]));
    chosen.truncate(*counts.get(enough)?);
    for at in (0..chosen.len()).rev() {
        let spared = chosen.remove(at);
        if !cell.is_within_limits_without(job, &chosen) {
            chosen.insert(at, spared);
        }
    }
    // With only jobs that are stopping to wait for, it just waits its turn.
    chosen.iter().any(|&id| cell[id].priority < job.priority).then_some(chosen)
}

impl Planner {
    /// The room that its victims leave is tried first, so that nobody else is evicted for it.
    pub(super) fn relief(&mut self, cell: &Cell, job: QueuedJob, now: Time) -> Option<Eviction> {
        let (over_limit, shape) = (over_limit(cell, job, now)?, &job.spec.shape);
        let barred = cell.barred(job, now, cell.gone_by(&over_limit, now), &mut self.shadow_times);
        let workers = over_limit.iter().filter_map(|&id| cell[id].attempt()).flat_map(|attempt| &attempt.workers);
        let nodes = BTreeSet::from_iter(workers.map(|worker| worker.placement.node));
        let nodes: Vec<NodeId> =
            nodes.into_iter().filter(|&node| !barred.dirty(node) && cell.takes_a_worker(job, node)).collect();
        let in_their_room = Search::new(cell, job, Horizon::Evicted { by: job.priority }, &nodes, now)
            .place_without(&over_limit)
            .filter(|spots| cell.network().is_one_domain(shape, spots.iter().map(|spot| spot.node)));
        let (placement, others) = match in_their_room {
            Some(placement) => (placement, Vec::new()),
            None => match self.propose(cell, job, &Vec::from_iter(barred.iter().map(|(node, ..)| node)), now)?.action {
                Action::Start(placement) => (placement, Vec::new()),
                Action::Claim(Eviction { placement, leaving, .. }) => (placement, leaving),
                _ => return None,
            },
        };
        let leaving = BTreeSet::from_iter(others.into_iter().chain(over_limit.iter().copied()));
        Some(Eviction { placement, leaving: leaving.into_iter().collect(), over_limit })
    }
}
