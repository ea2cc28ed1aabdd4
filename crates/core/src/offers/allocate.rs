//! Which framework is offered what.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Market, Notice, OfferOrder, Subscriber};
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

impl Subscriber {
    /// Whether the framework's tasks may evict an assignment. Such room is offered too, since an owner's framework
    /// would starve on only what borrowers leave.
    fn may_evict(&self, cell: &Cell, assignment: &Assignment) -> bool {
        cell.may_evict((self.framework.queue, self.framework.priority), (assignment.queue, assignment.priority))
    }

    /// Whether an offer still stands. `earlier` are the older offers on the node that do.
    pub(super) fn can_keep(&self, cell: &Cell, node: NodeId, offer: &Offer, earlier: &[Offer]) -> bool {
        let rivals = earlier.iter().filter(|other| other.priority == offer.priority);
        let room = cell.room_beside(rivals, node, offer.queue, &[], |assignment| self.may_evict(cell, assignment));
        let holds_it = |(size, gpus): (Resources, Devices)| {
            size.covers(offer.size) && offer.gpus.iter().all(|device| gpus.contains(device))
        };
        self.gate.has_access
            && !self.gate.must_yield(cell, &self.framework, node)
            && room.as_ref().map(whole).is_some_and(holds_it)
    }

    fn wants(&self, cell: &Cell, node: NodeId) -> bool {
        let framework = &self.framework;
        let machine = &cell.layout()[node].machine;
        (framework.takes_gpus || machine.gpus == 0)
            && (framework.nodes.is_empty() || framework.nodes.contains(&machine.name))
            && framework.rules.as_ref().is_none_or(|rules| rules.admit(machine))
            && !self.gate.must_yield(cell, framework, node)
    }

    /// Returns all that the framework could have on a node beside these offers, and whether it would have to evict for
    /// any of it.
    fn prospect(&self, cell: &Cell, node: NodeId, offers: &[Offer], now: Time) -> Option<(Resources, Devices, bool)> {
        let queue = self.framework.queue;
        let off_limits = self.gate.reserved_slices.on(node);
        let locks = offers.iter().filter(|other| other.priority >= self.framework.priority);
        // Room that another job has claimed, or is about to, is no longer to be had.
        let yields =
            |assignment: &Assignment| assignment.state == AssignmentState::Running && self.may_evict(cell, assignment);
        let room = cell.room_beside(locks, node, queue, &off_limits, yields)?;
        let (size, gpus) = whole(&room);
        let is_filtered = self.filters.get(&node).is_some_and(|&(refused, until)| now < until && refused.covers(size));
        let is_usable = size.cpu > 0 && room.counters.get(WORKER_SLOTS) != Some(&0);
        (is_usable && !is_filtered).then(|| (size, gpus, cell.assignments(node).iter().any(yields)))
    }
}

impl Market {
    /// Returns a framework's rank, of which the lowest goes first. What is on offer counts as held.
    fn rank(&self, cell: &Cell, name: &str, subscriber: &Subscriber) -> impl Ord + use<> {
        let queue = subscriber.framework.queue;
        let workspace = &subscriber.framework.workspace;
        let weight = cell.layout().share(queue, workspace).weight;
        let size = cell.queue(queue).size;
        let share = |has: Resources| dominant_share(has.amounts(), size);
        let shares = match self.order {
            OfferOrder::Priority => (u64::MAX - weight, 0),
            OfferOrder::Fair => {
                let is_same_workspace =
                    |other: &Subscriber| other.framework.queue == queue && other.framework.workspace == *workspace;
                let same_workspace = self.subscribers.iter().filter(|(_, other)| is_same_workspace(other));
                let workspace_total =
                    same_workspace.map(|(name, other)| cell.delegated_to(name).held + other.offered).sum();
                (
                    rank_of(share(workspace_total) / weight as f64),
                    rank_of(share(cell.delegated_to(name).held + subscriber.offered)),
                )
            }
        };
        (Reverse(subscriber.framework.priority), shares, subscriber.seniority)
    }

    pub(crate) fn make_offers(&mut self, cell: &mut Cell, now: Time) {
        let is_open = |subscriber: &Subscriber| {
            !subscriber.is_suppressed && subscriber.gate.has_access && !subscriber.gate.is_blocked
        };
        let mut order: Vec<Arc<str>> = self
            .subscribers
            .iter()
            .filter(|(_, subscriber)| is_open(subscriber))
            .map(|(name, _)| name.clone())
            .collect();
        let mut ranks_have_moved = true;
        for node in std::mem::take(&mut self.unoffered) {
            if std::mem::take(&mut ranks_have_moved) {
                order.sort_by_cached_key(|name| self.rank(cell, name, &self.subscribers[name]));
            }
            let mut offers = cell.offers(node).to_vec();
            for name in &order {
                let Some(subscriber) = self.subscribers.get_mut(name).filter(|subscriber| subscriber.wants(cell, node))
                else {
                    continue;
                };
                let Some((size, gpus, evicts)) = subscriber.prospect(cell, node, &offers, now) else { continue };
                self.last_id += 1;
                let queue = subscriber.framework.queue;
                let priority = subscriber.framework.priority;
                let offer = Offer { id: self.last_id, framework: name.clone(), queue, priority, size, gpus, evicts };
                subscriber.offered = subscriber.offered + size;
                ranks_have_moved = true;
                self.outstanding.insert(offer.id, (node, now));
                self.notices.push(Notice::Offered(node, offer.clone()));
                offers.push(offer);
            }
            if ranks_have_moved {
                cell.apply(now, Change::Offers(node, offers));
            }
        }
        // The market need not look again at the nodes that its own offers have just made dirty.
        self.dirty_seen = cell.dirty_count();
    }
}
