//! Choosing the nodes that a blocked job reserves, and exchanging them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::{Horizon, Planner};
use crate::cell::{Bid, Cell, HoldState};
use crate::job::Seat;
use crate::network::Site;
use crate::resources::Demand;
use crate::room::Room;
use crate::{NodeId, QueueId, Time};

/// How many nodes of a kind to weigh beyond those needed. Up to this many nodes, the choice is exact.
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
    let oldest = cell.holds(node).iter().map(|hold| hold.since).min();
    (clears, Reverse(oldest.unwrap_or(Time::NEVER)), node)
}

impl ClearOrder {
    pub fn update(&mut self, cell: &Cell, queue: QueueId, node: NodeId) {
        let known = self.places.remove(&node).inspect(|(kind, old)| _ = self.kinds[*kind].1.remove(old));
        let Some(room) = cell.queue(queue).available.room(node) else { return };
        let kind = known.map(|(kind, _)| kind).unwrap_or_else(|| {
            let kind = (cell.layout()[node].machine.model.clone(), room.clone());
            self.kinds.iter().position(|(other, _)| *other == kind).unwrap_or_else(|| {
                self.kinds.push((kind, BTreeSet::new()));
                self.kinds.len() - 1
            })
        });
        let ends =
            cell.holds(node).iter().map(|hold| if hold.state == HoldState::Stopping { Time(0) } else { hold.until });
        let rank = rank(cell, node, ends.min().unwrap_or(Time(0)));
        self.kinds[kind].1.insert(rank);
        self.places.insert(node, (kind, rank));
    }
}

impl Planner {
    /// The seats that a blocked job should have, if they differ from those that it has.
    pub(super) fn better_seats(&mut self, cell: &Cell, job: Bid, now: Time) -> Option<Vec<Seat>> {
        let (old, network, shape) = (job.seats(), cell.network(), &job.spec.shape);
        let mut kept: Vec<Seat> = old.iter().filter(|seat| cell.seat_is_usable(job, seat)).cloned().collect();
        let own = match shape.within {
            Some(_) => kept.first().and_then(|seat| network.domain(shape, seat.node)),
            None => Some(network.topology.outside()),
        };
        kept.retain(|seat| network.domain(shape, seat.node) == own);
        let mut seats = own.and_then(|domain| self.complete_seats(cell, job, domain, kept, now));
        if shape.within.is_some() {
            seats = self.seats_in_best_domain(cell, job, seats, now);
        }
        let mut seats = seats?;
        self.exchange(cell, job, &mut seats, now);
        seats.sort_by_key(|seat| seat.node);
        (seats != old).then_some(seats)
    }

    fn complete_seats(
        &mut self,
        cell: &Cell,
        job: Bid,
        domain: Site,
        mut seats: Vec<Seat>,
        now: Time,
    ) -> Option<Vec<Seat>> {
        for group in 0..job.spec.shape.groups.len() {
            self.add_seats(cell, job, (group, domain), &mut seats, now)?;
        }
        Some(seats)
    }

    /// Seats that it has already give way only to a domain that has some room now and a start that is surer or sooner,
    /// so it cannot go round for ever.
    fn seats_in_best_domain(&mut self, cell: &Cell, job: Bid, own: Option<Vec<Seat>>, now: Time) -> Option<Vec<Seat>> {
        let (network, shape) = (cell.network(), &job.spec.shape);
        let allowed = cell.layout().selected_by(shape);
        let soon = self.views.rooms(cell, job.queue, Horizon::furthest(cell, job.queue, job.priority));
        let mut domains = match own {
            Some(_) => network.slots_by_domain(soon, shape, &allowed).into_keys().collect(),
            None => network.domains_with_room(&cell.queue(job.queue).available, shape, &allowed),
        };
        network.keep_roomiest(&mut domains, soon, shape, &allowed);
        let worst = |seats: &Vec<Seat>| {
            let ranks = seats.iter().map(|seat| rank(cell, seat.node, cell.seat_clears(job, seat, now)));
            (cell.is_start_unknown(job, seats), ranks.max())
        };
        let prospect = |seats: &Vec<Seat>| {
            let (is_unknown, rank) = worst(seats);
            (is_unknown, rank.map(|(clears, ..)| clears))
        };
        let choices = domains.into_iter().filter_map(|domain| self.complete_seats(cell, job, domain, Vec::new(), now));
        let best = choices.min_by_key(worst);
        own.into_iter().chain(best).min_by_key(prospect)
    }

    /// Seats the workers of one group that have no seat yet.
    fn add_seats(
        &mut self,
        cell: &Cell,
        job: Bid,
        (group, domain): (usize, Site),
        seats: &mut Vec<Seat>,
        now: Time,
    ) -> Option<()> {
        let shape = &job.spec.shape;
        let mut missing = shape.groups[group].workers - seats.iter().map(|seat| seat.workers[group]).sum::<u32>();
        if missing == 0 {
            return Some(());
        }
        let mut taken: BTreeMap<NodeId, Seat> = seats.iter().map(|seat| (seat.node, seat.clone())).collect();
        let with_more = |taken: &BTreeMap<NodeId, Seat>, node: NodeId, more: u32| {
            let mut seat =
                taken.get(&node).cloned().unwrap_or(Seat { node, workers: smallvec![0; shape.groups.len()] });
            seat.workers[group] += more;
            seat
        };
        let ranks = self.candidates(cell, job, (group, domain), missing, now, |node| with_more(&taken, node, 1));

        // A node takes as many workers as it has room for on the first date that all of them could be seated.
        let slots = |node: NodeId, date: Time| {
            let room = match date {
                Time::NEVER => cell.queue(job.queue).available.room(node).cloned(),
                _ => cell.room(node, job.queue, &[], |hold| cell.yields_to(hold, job) || hold.until <= date),
            };
            let left = room.and_then(|room| room.after(shape, &with_more(&taken, node, 0).workers));
            left.map_or(0, |room| room.slots(&shape.groups[group].demand))
        };
        let ends = ranks.iter().flat_map(|rank| cell.holds(rank.2)).map(|hold| hold.until.max(now));
        let dates: Vec<Time> = ends.chain([now, Time::NEVER]).collect::<BTreeSet<_>>().into_iter().collect();
        let too_early =
            |&date: &Time| ranks.iter().map(|rank| u64::from(slots(rank.2, date))).sum::<u64>() < missing.into();
        let date = *dates.get(dates.partition_point(too_early))?;

        let mut added = Vec::new();
        for node in ranks.iter().map(|rank| rank.2) {
            let workers = slots(node, date).min(missing);
            missing -= workers;
            added.extend((workers > 0).then(|| with_more(&taken, node, workers)));
        }
        taken.extend(added.into_iter().map(|seat| (seat.node, seat)));
        *seats = taken.into_values().collect();
        Some(())
    }

    /// The best `wanted` nodes for one more worker each, best first.
    fn candidates(
        &mut self,
        cell: &Cell,
        job: Bid,
        (group, domain): (usize, Site),
        wanted: u32,
        now: Time,
        seat: impl Fn(NodeId) -> Seat,
    ) -> Vec<Rank> {
        let (queue, shape, wanted) = (job.queue, &job.spec.shape, wanted as usize);
        let demand = &shape.groups[group].demand;
        let usable =
            |node: NodeId| cell.network().domain(shape, node) == Some(domain) && cell.seat_is_usable(job, &seat(node));
        let is_usable_for = |node: NodeId, _: &Demand| usable(node);
        let mut best: BTreeSet<Rank> = BTreeSet::new();
        let weigh = |best: &mut BTreeSet<Rank>, node: NodeId| {
            best.insert(rank(cell, node, cell.seat_clears(job, &seat(node), now)));
            if best.len() > wanted {
                best.pop_last();
            }
        };
        let ready = self.views.rooms(cell, queue, Horizon::furthest(cell, job.queue, job.priority)).fitting_nodes(
            shape,
            demand,
            &is_usable_for,
        );
        ready.take(wanted + SPARE_CANDIDATES).for_each(|(node, _)| weigh(&mut best, node));
        for ((model, room), nodes) in &self.views.clear_order(cell, queue).kinds {
            if !shape.accepts_model(model.as_deref().unwrap_or_default()) || !room.fits(demand) {
                continue;
            }
            for soonest in nodes.iter().filter(|rank| usable(rank.2)).take(wanted + SPARE_CANDIDATES) {
                if best.len() == wanted && best.last().is_some_and(|worst| worst <= soonest) {
                    break;
                }
                weigh(&mut best, soonest.2);
            }
        }
        best.into_iter().collect()
    }

    /// Exchanges seats that must still clear, the worst first, for nodes that have their room now.
    fn exchange(&mut self, cell: &Cell, job: Bid, seats: &mut [Seat], now: Time) {
        let shape = &job.spec.shape;
        // A lone worker that had room anywhere would have started.
        if shape.workers() == 1 {
            return;
        }
        let is_new = |node: NodeId, demand: &Demand| {
            cell.layout().selected_by(shape)(node, demand)
                && cell.network().is_one_domain(shape, [seats[0].node, node].into_iter())
                && seats.iter().all(|seat| seat.node != node)
        };
        let rooms = self.views.rooms(cell, job.queue, Horizon::furthest(cell, job.queue, job.priority));
        let ready = shape
            .groups
            .iter()
            .flat_map(|group| rooms.fitting_nodes(shape, &group.demand, &is_new).take(seats.len() + SPARE_CANDIDATES));
        let mut ready: BTreeSet<NodeId> = ready.map(|(node, _)| node).collect();
        if ready.is_empty() {
            return;
        }
        let barred = cell.barred(job, now, now, &mut self.outlooks);
        ready.retain(|&node| !barred.touches(node));
        let ranks =
            seats.iter().enumerate().map(|(at, seat)| (rank(cell, seat.node, cell.seat_clears(job, seat, now)), at));
        let mut waiting: Vec<(Rank, usize)> = ranks.filter(|(rank, _)| rank.0 > now).collect();
        waiting.sort_unstable_by(|a, b| b.cmp(a));
        for (_, at) in waiting {
            let has_room = |node: &NodeId| {
                rooms.room(*node).is_some_and(|room| room.holds(shape, &seats[at].workers))
                    && cell.layout()[*node].machine.suits_seat(shape, &seats[at].workers)
            };
            if let Some(node) = ready.iter().copied().find(has_room) {
                ready.remove(&node);
                seats[at].node = node;
            }
        }
    }
}
