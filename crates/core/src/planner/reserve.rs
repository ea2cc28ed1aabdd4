//! Choosing the nodes that a blocked job reserves, and exchanging them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::resting::Resting;
use super::{Horizon, Planner};
use crate::cell::{AssignmentState, Cell, QueuedJob};
use crate::job::ReservedNode;
use crate::machine::has_model_for;
use crate::network::Site;
use crate::resources::Demand;
use crate::room::Room;
use crate::{JobId, NodeId, QueueId, Time};

/// How many nodes of a kind to rank beyond those needed. Up to this many nodes, the choice is exact.
const SPARE_CANDIDATES: usize = 256;

/// Best first: the node that clears earliest, then the one whose oldest job started most recently.
type Rank = (Time, Reverse<Time>, NodeId);

/// Nodes that are the same to a queue when empty.
type NodeKind = (Option<Arc<str>>, Room);

/// A queue's nodes by the first moment that anything on them must end, which is the soonest that they could clear.
#[derive(Clone, Debug, Default)]
pub struct ClearOrder {
    kinds: Vec<(NodeKind, BTreeSet<Rank>)>,
    places: FxHashMap<NodeId, (usize, Rank)>,
}

fn rank(cell: &Cell, node: NodeId, clears: Time) -> Rank {
    let oldest = cell.assignments(node).iter().map(|assignment| assignment.since).min();
    (clears, Reverse(oldest.unwrap_or(Time::NEVER)), node)
}

impl ClearOrder {
    pub fn update(&mut self, cell: &Cell, queue: QueueId, node: NodeId) {
        let known = self.places.remove(&node);
        if let Some((kind, old)) = &known {
            self.kinds[*kind].1.remove(old);
        }
        let Some(room) = cell.queue(queue).available.room(node) else { return };
        // A quarantined GPU changes a node's kind.
        let kind = known.map(|(kind, _)| kind).filter(|&kind| self.kinds[kind].0.1 == *room).unwrap_or_else(|| {
            let kind = (cell.layout()[node].machine.model.clone(), room.clone());
            self.kinds.iter().position(|(other, _)| *other == kind).unwrap_or_else(|| {
                self.kinds.push((kind, BTreeSet::new()));
                self.kinds.len() - 1
            })
        });
        let ends = cell
            .assignments(node)
            .iter()
            .map(|assignment| if assignment.state == AssignmentState::Stopping { Time(0) } else { assignment.until });
        let rank = rank(cell, node, ends.min().unwrap_or(Time(0)));
        self.kinds[kind].1.insert(rank);
        self.places.insert(node, (kind, rank));
    }
}

/// The ranks of the nodes that each gang has reserved, so that an ending costs no look at all the others.
#[derive(Clone, Debug, Default)]
pub(super) struct ReservedRanks(FxHashMap<JobId, KnownRanks>);

#[derive(Clone, Debug, Default)]
struct KnownRanks {
    /// The cell's count of changes.
    as_of: u64,
    ranks: Vec<Rank>,
}

/// Returns a reserved node's rank at any moment before it clears.
fn lasting_rank(cell: &Cell, job: QueuedJob, reserved_node: &ReservedNode) -> Rank {
    rank(cell, reserved_node.node, cell.reserved_node_clears(job, reserved_node, Time(0)))
}

impl ReservedRanks {
    pub fn forget(&mut self, job: JobId) {
        if !self.0.is_empty() {
            self.0.remove(&job);
        }
    }

    /// Returns the rank of each node that a job has reserved, in their order.
    fn of(&mut self, cell: &Cell, job: QueuedJob, resting: &Resting) -> Vec<Rank> {
        let KnownRanks { as_of, ranks } = self.0.entry(job.id).or_default();
        let mut known = std::mem::take(ranks).into_iter().peekable();
        ranks.extend(job.reserved_nodes().iter().map(|reserved_node| {
            let node = reserved_node.node;
            while known.next_if(|rank| rank.2 < node).is_some() {}
            let still_holds = |rank: &Rank| rank.2 == node && !resting.has_changed(&[node], *as_of);
            let rank = known.next_if(still_holds).unwrap_or_else(|| lasting_rank(cell, job, reserved_node));
            debug_assert_eq!(rank, lasting_rank(cell, job, reserved_node));
            rank
        }));
        *as_of = cell.dirty_count();
        ranks.clone()
    }
}

impl Planner {
    /// Returns the nodes that a blocked job should reserve, if they differ from those that it has.
    pub(super) fn better_reservation(&mut self, cell: &Cell, job: QueuedJob, now: Time) -> Option<Vec<ReservedNode>> {
        let old = job.reserved_nodes();
        let network = cell.network();
        let shape = &job.spec.shape;
        if shape.within.is_none() && !old.is_empty() && self.views.are_reservations_sound(cell, job.queue) {
            return self.exchange(cell, job, old, now);
        }
        let mut kept: Vec<ReservedNode> =
            old.iter().filter(|reserved_node| cell.reserved_node_is_usable(job, reserved_node)).cloned().collect();
        let own = match shape.within {
            Some(_) => kept.first().and_then(|reserved_node| network.domain(shape, reserved_node.node)),
            None => Some(network.topology.outside()),
        };
        kept.retain(|reserved_node| network.domain(shape, reserved_node.node) == own);
        let mut reserved_nodes = own.and_then(|domain| self.complete_reservation(cell, job, domain, kept, now));
        if shape.within.is_some() {
            reserved_nodes = self.reserve_in_best_domain(cell, job, reserved_nodes, now);
        }
        let reserved_nodes = reserved_nodes?;
        let reserved_nodes = self.exchange(cell, job, &reserved_nodes, now).unwrap_or(reserved_nodes);
        (reserved_nodes != old).then_some(reserved_nodes)
    }

    fn complete_reservation(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        domain: Site,
        mut reserved_nodes: Vec<ReservedNode>,
        now: Time,
    ) -> Option<Vec<ReservedNode>> {
        for group in 0..job.spec.shape.groups.len() {
            self.add_reserved_nodes(cell, job, (group, domain), &mut reserved_nodes, now)?;
        }
        Some(reserved_nodes)
    }

    /// Picks the best domain to reserve in. The job's `own` nodes give way only to a domain that has some room now and
    /// a start that is surer or sooner, so the reservation cannot move for ever.
    fn reserve_in_best_domain(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        own: Option<Vec<ReservedNode>>,
        now: Time,
    ) -> Option<Vec<ReservedNode>> {
        let network = cell.network();
        let shape = &job.spec.shape;
        let allowed = cell.layout().selected_by(shape);
        let soon = self.views.rooms(cell, job.queue, Horizon::furthest(cell, job.queue, job.priority));
        let mut domains = match own {
            Some(_) => network.slots_by_domain(soon, shape, &allowed).into_keys().collect(),
            None => network.domains_with_room(&cell.queue(job.queue).available, shape, &allowed),
        };
        network.keep_roomiest(&mut domains, soon, shape, &allowed);
        let worst = |reserved_nodes: &Vec<ReservedNode>| {
            let ranks = reserved_nodes.iter().map(|reserved_node| {
                rank(cell, reserved_node.node, cell.reserved_node_clears(job, reserved_node, now))
            });
            (cell.is_start_unknown(job, reserved_nodes), ranks.max())
        };
        let prospect = |reserved_nodes: &Vec<ReservedNode>| {
            let (is_unknown, rank) = worst(reserved_nodes);
            (is_unknown, rank.map(|(clears, ..)| clears))
        };
        let choices =
            domains.into_iter().filter_map(|domain| self.complete_reservation(cell, job, domain, Vec::new(), now));
        let best = choices.min_by_key(worst);
        own.into_iter().chain(best).min_by_key(prospect)
    }

    /// Reserves nodes for the workers of one group that have none yet.
    fn add_reserved_nodes(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        (group, domain): (usize, Site),
        reserved_nodes: &mut Vec<ReservedNode>,
        now: Time,
    ) -> Option<()> {
        let shape = &job.spec.shape;
        let mut missing = shape.groups[group].workers
            - reserved_nodes.iter().map(|reserved_node| reserved_node.workers[group]).sum::<u32>();
        if missing == 0 {
            return Some(());
        }
        let mut taken: BTreeMap<NodeId, ReservedNode> =
            reserved_nodes.iter().map(|reserved_node| (reserved_node.node, reserved_node.clone())).collect();
        let with_more = |taken: &BTreeMap<NodeId, ReservedNode>, node: NodeId, more: u32| {
            let mut reserved_node =
                taken.get(&node).cloned().unwrap_or(ReservedNode { node, workers: smallvec![0; shape.groups.len()] });
            reserved_node.workers[group] += more;
            reserved_node
        };
        let ranks = self.candidates(cell, job, (group, domain), missing, now, |node| with_more(&taken, node, 1));

        // A node takes as many workers as it has room for on the first date that all of them could be found.
        let slots = |node: NodeId, date: Time| {
            let room = match date {
                Time::NEVER => cell.queue(job.queue).available.room(node).cloned(),
                _ => cell.room(node, job.queue, &[], |assignment| {
                    cell.yields_to(assignment, job) || assignment.until <= date
                }),
            };
            let left = room.and_then(|room| room.after(shape, &with_more(&taken, node, 0).workers));
            left.map_or(0, |room| room.slots(&shape.groups[group].demand))
        };
        let ends = ranks.iter().flat_map(|rank| cell.assignments(rank.2)).map(|assignment| assignment.until.max(now));
        let dates: Vec<Time> = ends.chain([now, Time::NEVER]).collect::<BTreeSet<_>>().into_iter().collect();
        let too_early =
            |&date: &Time| ranks.iter().map(|rank| u64::from(slots(rank.2, date))).sum::<u64>() < missing.into();
        let date = *dates.get(dates.partition_point(too_early))?;

        let mut added = Vec::new();
        for node in ranks.iter().map(|rank| rank.2) {
            let workers = slots(node, date).min(missing);
            missing -= workers;
            if workers > 0 {
                added.push(with_more(&taken, node, workers));
            }
        }
        taken.extend(added.into_iter().map(|reserved_node| (reserved_node.node, reserved_node)));
        *reserved_nodes = taken.into_values().collect();
        Some(())
    }

    /// The best `wanted` nodes for one more worker each, best first.
    fn candidates(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        (group, domain): (usize, Site),
        wanted: u32,
        now: Time,
        reserved_node: impl Fn(NodeId) -> ReservedNode,
    ) -> Vec<Rank> {
        let queue = job.queue;
        let shape = &job.spec.shape;
        let wanted = wanted as usize;
        let demand = &shape.groups[group].demand;
        let usable = |node: NodeId| {
            cell.network().domain(shape, node) == Some(domain)
                && cell.reserved_node_is_usable(job, &reserved_node(node))
        };
        let is_usable_for = |node: NodeId, _: &Demand| usable(node);
        let mut best: BTreeSet<Rank> = BTreeSet::new();
        let consider = |best: &mut BTreeSet<Rank>, node: NodeId| {
            best.insert(rank(cell, node, cell.reserved_node_clears(job, &reserved_node(node), now)));
            if best.len() > wanted {
                best.pop_last();
            }
        };
        if let Some(nodes) = self.resting.nodes_of(cell, job) {
            for &node in nodes.iter().filter(|&&node| usable(node)) {
                consider(&mut best, node);
            }
            return best.into_iter().collect();
        }
        let ready = self
            .views
            .rooms(cell, queue, Horizon::furthest(cell, job.queue, job.priority))
            .fitting_nodes(demand, &is_usable_for);
        for (node, _) in ready.take(wanted + SPARE_CANDIDATES) {
            consider(&mut best, node);
        }
        for ((model, room), nodes) in &self.views.clear_order(cell, queue).kinds {
            if !has_model_for(demand, model, room.mixed.as_ref()) || !room.fits(demand) {
                continue;
            }
            for soonest in nodes.iter().filter(|rank| usable(rank.2)).take(wanted + SPARE_CANDIDATES) {
                if best.len() == wanted && best.last().is_some_and(|worst| worst <= soonest) {
                    break;
                }
                consider(&mut best, soonest.2);
            }
        }
        best.into_iter().collect()
    }

    /// Exchanges reserved nodes that must still clear, the worst first, for nodes that have the room now. Returns `None` if
    /// there is nothing to exchange. Both lists are sorted by node.
    fn exchange(
        &mut self,
        cell: &Cell,
        job: QueuedJob,
        reserved_nodes: &[ReservedNode],
        now: Time,
    ) -> Option<Vec<ReservedNode>> {
        let shape = &job.spec.shape;
        // A lone worker that had room anywhere would have started.
        if shape.workers() == 1 || reserved_nodes.len() == cell.queue(job.queue).capacity.node_count() {
            return None;
        }
        let is_new = |node: NodeId, demand: &Demand| {
            reserved_nodes.binary_search_by_key(&node, |reserved_node| reserved_node.node).is_err()
                && cell.layout().selected_by(shape)(node, demand)
                && cell.network().is_one_domain(shape, [reserved_nodes[0].node, node].into_iter())
        };
        let rooms = self.views.rooms(cell, job.queue, Horizon::furthest(cell, job.queue, job.priority));
        let ready = shape.groups.iter().flat_map(|group| {
            rooms.fitting_nodes(&group.demand, &is_new).take(reserved_nodes.len() + SPARE_CANDIDATES)
        });
        let mut ready: BTreeSet<NodeId> = ready.map(|(node, _)| node).collect();
        if ready.is_empty() {
            return None;
        }
        let reserved_slices = cell.reserved_against(job, now, now, &mut self.shadow_times);
        ready.retain(|&node| !reserved_slices.has_any_on(node));
        let ranks = if reserved_nodes == job.reserved_nodes() {
            self.reserved_ranks.of(cell, job, &self.resting)
        } else {
            reserved_nodes.iter().map(|reserved_node| lasting_rank(cell, job, reserved_node)).collect()
        };
        let mut waiting: BinaryHeap<(Rank, usize)> =
            ranks.into_iter().zip(0..).filter(|(rank, _)| rank.0 > now).collect();
        let mut exchanged = reserved_nodes.to_vec();
        while let Some((_, at)) = waiting.pop().filter(|_| !ready.is_empty()) {
            let has_room = |node: &NodeId| {
                rooms.room(*node).is_some_and(|room| room.holds(shape, &reserved_nodes[at].workers))
                    && cell.layout()[*node].machine.suits_reserved_node(shape, &reserved_nodes[at].workers)
            };
            if let Some(node) = ready.iter().copied().find(has_room) {
                ready.remove(&node);
                exchanged[at].node = node;
            }
        }
        exchanged.sort_by_key(|reserved_node| reserved_node.node);
        (exchanged != reserved_nodes).then_some(exchanged)
    }
}
