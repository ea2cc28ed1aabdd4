//! Which framework is offered what.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Bidder, Market, Notice, OfferOrder};
use crate::cell::{Assignment, AssignmentState, Cell, Change, Offer};
use crate::policy::order::{dominant_share, rank_of};
use crate::resources::{Devices, Resources, WORKER_SLOTS};
use crate::room::Room;
use crate::units::WHOLE;
use crate::{NodeId, Time};

/// The part of a room that an offer can express, which has no fractions of GPUs.
fn whole(room: &Room) -> (Resources, Devices) {
    let gpus: Devices = (0..).zip(&room.gpus).filter(|&(_, &free)| u64::from(free) == WHOLE).map(|(n, _)| n).collect();
    (Resources { gpu: gpus.len() as u64 * WHOLE, ..room.size() }, gpus)
}

impl Bidder {
    /// An owner's framework would starve if it were offered only what borrowers leave.
    fn may_evict(&self, cell: &Cell, hold: &Assignment) -> bool {
        cell.may_evict((self.framework.queue, self.framework.priority), (hold.queue, hold.priority))
    }

    /// `earlier` are the older offers on the node that stand.
    pub(super) fn can_keep(&self, cell: &Cell, node: NodeId, offer: &Offer, earlier: &[Offer]) -> bool {
        let rivals = earlier.iter().filter(|other| other.priority == offer.priority);
        let room = cell.room_beside(rivals, node, offer.queue, &[], |hold| self.may_evict(cell, hold));
        let holds_it = |(size, gpus): (Resources, Devices)| {
            size.covers(offer.size) && offer.gpus.iter().all(|device| gpus.contains(device))
        };
        self.gate.has_access
            && !self.gate.must_yield(cell, &self.framework, node)
            && room.as_ref().map(whole).is_some_and(holds_it)
    }

    fn wants(&self, cell: &Cell, node: NodeId) -> bool {
        let (framework, machine) = (&self.framework, &cell.layout()[node].machine);
        (framework.takes_gpus || machine.gpus == 0)
            && (framework.nodes.is_empty() || framework.nodes.contains(&machine.name))
            && framework.rules.as_ref().is_none_or(|rules| rules.admit(machine))
            && !self.gate.must_yield(cell, framework, node)
    }

    /// All that it could have on a node beside these offers, and whether it would have to evict for any of that.
    fn prospect(&self, cell: &Cell, node: NodeId, offers: &[Offer], now: Time) -> Option<(Resources, Devices, bool)> {
        let (queue, off_limits) = (self.framework.queue, self.gate.barred.on(node));
        let locks = offers.iter().filter(|other| other.priority >= self.framework.priority);
        // Room that another job has claimed, or is about to, is no longer to be had.
        let yields = |hold: &Assignment| hold.state == AssignmentState::Running && self.may_evict(cell, hold);
        let room = cell.room_beside(locks, node, queue, &off_limits, yields)?;
        let (size, gpus) = whole(&room);
        let is_filtered = self.filters.get(&node).is_some_and(|&(refused, until)| now < until && refused.covers(size));
        let is_usable = size.cpu > 0 && room.counters.get(WORKER_SLOTS) != Some(&0);
        (is_usable && !is_filtered).then(|| (size, gpus, cell.assignments(node).iter().any(yields)))
    }
}

impl Market {
    /// Lowest goes first. What is on offer counts as held.
    fn rank(&self, cell: &Cell, name: &str, bidder: &Bidder) -> impl Ord + use<> {
        let (queue, workspace) = (bidder.framework.queue, &bidder.framework.workspace);
        let (weight, size) = (cell.layout().share(queue, workspace).weight, cell.queue(queue).size);
        let share = |has: Resources| dominant_share(has.amounts(), size);
        let shares = match self.order {
            OfferOrder::Priority => (u64::MAX - weight, 0),
            OfferOrder::Fair => {
                let is_kin = |other: &Bidder| other.framework.queue == queue && other.framework.workspace == *workspace;
                let kin = self.bidders.iter().filter(|(_, other)| is_kin(other));
                let team = kin.map(|(name, other)| cell.delegated_to(name).held + other.offered).sum();
                (rank_of(share(team) / weight as f64), rank_of(share(cell.delegated_to(name).held + bidder.offered)))
            }
        };
        (Reverse(bidder.framework.priority), shares, bidder.seniority)
    }

    pub(crate) fn make_offers(&mut self, cell: &mut Cell, now: Time) {
        let is_open = |bidder: &Bidder| !bidder.is_suppressed && bidder.gate.has_access && !bidder.gate.is_blocked;
        let mut turns: Vec<Arc<str>> =
            self.bidders.iter().filter(|(_, bidder)| is_open(bidder)).map(|(name, _)| name.clone()).collect();
        let mut have_moved = true;
        for node in std::mem::take(&mut self.unoffered) {
            if std::mem::take(&mut have_moved) {
                turns.sort_by_cached_key(|name| self.rank(cell, name, &self.bidders[name]));
            }
            let mut offers = cell.offers(node).to_vec();
            for name in &turns {
                let Some(bidder) = self.bidders.get_mut(name).filter(|it| it.wants(cell, node)) else { continue };
                let Some((size, gpus, evicts)) = bidder.prospect(cell, node, &offers, now) else { continue };
                self.last_id += 1;
                let (queue, priority) = (bidder.framework.queue, bidder.framework.priority);
                let offer = Offer { id: self.last_id, framework: name.clone(), queue, priority, size, gpus, evicts };
                (bidder.offered, have_moved) = (bidder.offered + size, true);
                self.out.insert(offer.id, (node, now));
                self.notices.push(Notice::Offered(node, offer.clone()));
                offers.push(offer);
            }
            if have_moved {
                cell.apply(now, Change::Offers(node, offers));
            }
        }
        // The offers just made are no news to itself.
        self.dirty_seen = cell.dirty_count();
    }
}
