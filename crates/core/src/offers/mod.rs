//! Two-level scheduling: room is offered to frameworks, and locked until they answer. None of this is stored.

mod allocate;
mod gate;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::gate::Gate;
use crate::cell::{Cell, Change, Dirty, Offer};
use crate::resources::Resources;
use crate::rules::Rules;
use crate::{NodeId, Priority, QueueId, Span, Time};

pub const DEFAULT_TIMEOUT: Span = Span::secs(30);
/// A framework that takes nothing is passed over for this long, whatever it asks, so that the next one gets its turn.
const SHORTEST_REFUSAL: Span = Span::secs(1);

/// Who goes first among frameworks of one priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum OfferOrder {
    /// The workspace with the least dominant share for its weight, and in it the framework with the least.
    #[default]
    Fair,
    /// The workspace with the greatest weight, and then the first to have joined, whatever they hold.
    Priority,
}

/// Whose jobs a framework starts, and what room it can use. Its jobs have its name as their `scheduler`.
#[derive(Clone, Debug, Default)]
pub struct Framework {
    pub workspace: String,
    pub user: String,
    pub queue: QueueId,
    pub priority: Priority,
    /// Without this it is offered nothing on a node that has GPUs.
    pub takes_gpus: bool,
    /// The only nodes that it wants, by name; empty for any.
    pub nodes: BTreeSet<String>,
    /// Those that its tasks would have.
    pub rules: Option<Arc<Rules>>,
}

#[derive(Clone, Debug)]
struct Bidder {
    framework: Framework,
    /// Its place in the order of joining.
    seniority: u64,
    is_suppressed: bool,
    /// What it has turned down on each node, and until when.
    filters: BTreeMap<NodeId, (Resources, Time)>,
    offered: Resources,
    gate: Gate,
}

/// A framework's word on its offers of one node.
#[derive(Clone, Copy)]
pub struct Answer<'a> {
    pub framework: &'a str,
    pub node: NodeId,
    pub offers: &'a [u64],
    /// How long it wants no new offer of what it leaves.
    pub refuse_for: Span,
}

impl Answer<'_> {
    pub(crate) fn is_of(&self, offer: &Offer) -> bool {
        *offer.framework == *self.framework && self.offers.contains(&offer.id)
    }
}

/// What a framework must be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Offered(NodeId, Offer),
    Rescinded(Offer),
}

#[derive(Clone, Debug)]
pub struct Market {
    pub order: OfferOrder,
    /// An offer that has had no answer for so long is rescinded, and its framework passed over there for as long again.
    pub timeout: Span,
    bidders: BTreeMap<Arc<str>, Bidder>,
    /// Each offer's node, and when it was made. Ids rise with time.
    out: BTreeMap<u64, (NodeId, Time)>,
    last_id: u64,
    filter_ends: BTreeSet<(Time, NodeId)>,
    dirty_seen: u64,
    /// Nodes whose offers may no longer stand, and those that may have room to offer.
    unchecked: BTreeSet<NodeId>,
    unoffered: BTreeSet<NodeId>,
    looks_everywhere: bool,
    notices: Vec<Notice>,
}

impl Default for Market {
    fn default() -> Market {
        Market {
            order: OfferOrder::default(),
            timeout: DEFAULT_TIMEOUT,
            bidders: BTreeMap::new(),
            out: BTreeMap::new(),
            last_id: 0,
            filter_ends: BTreeSet::new(),
            dirty_seen: 0,
            unchecked: BTreeSet::new(),
            unoffered: BTreeSet::new(),
            looks_everywhere: false,
            notices: Vec::new(),
        }
    }
}

impl Market {
    /// In place of any of that name, whose offers are withdrawn.
    pub fn join(&mut self, name: Arc<str>, framework: Framework) {
        self.last_id += 1;
        let (seniority, filters, offered, gate) =
            (self.last_id, BTreeMap::new(), Resources::default(), Gate::default());
        self.bidders.insert(name, Bidder { framework, seniority, is_suppressed: false, filters, offered, gate });
        self.looks_everywhere = true;
    }

    /// Its offers are withdrawn without a word. Its jobs go on.
    pub fn leave(&mut self, name: &str) {
        self.looks_everywhere |= self.bidders.remove(name).is_some();
    }

    pub fn has_joined(&self, name: &str) -> bool {
        self.bidders.contains_key(name)
    }

    pub fn suppress(&mut self, name: &str) {
        self.bidders.get_mut(name).into_iter().for_each(|bidder| bidder.is_suppressed = true);
    }

    /// Ends its suppression and its filters.
    pub fn revive(&mut self, name: &str) {
        let Some(bidder) = self.bidders.get_mut(name) else { return };
        self.unoffered.extend(std::mem::take(&mut bidder.filters).into_keys());
        self.looks_everywhere |= std::mem::take(&mut bidder.is_suppressed);
    }

    /// What a framework has been offered and has not answered.
    pub fn offered(&self, name: &str) -> Resources {
        self.bidders.get(name).map(|bidder| bidder.offered).unwrap_or_default()
    }

    /// One of a framework's offers that still stands, with its node.
    pub fn offer<'a>(&self, cell: &'a Cell, name: &str, id: u64) -> Option<(NodeId, &'a Offer)> {
        let (node, _) = *self.out.get(&id).filter(|_| self.bidders.get(name).is_some_and(|it| it.seniority < id))?;
        Some((node, cell.offers(node).iter().find(|offer| offer.id == id && *offer.framework == *name)?))
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let timeout = self.out.first_key_value().map(|(_, &(_, made))| made + self.timeout);
        timeout.into_iter().chain(self.filter_ends.first().map(|&(at, _)| at)).min()
    }

    /// Returns its framework, unless that has left or joined anew since.
    fn close(&mut self, offer: &Offer) -> Option<&mut Bidder> {
        self.out.remove(&offer.id);
        let bidder = self.bidders.get_mut(&offer.framework).filter(|bidder| bidder.seniority < offer.id)?;
        bidder.offered = bidder.offered - offer.size;
        Some(bidder)
    }

    fn filter(&mut self, name: &str, node: NodeId, size: Resources, until: Time) {
        let Some(bidder) = self.bidders.get_mut(name) else { return };
        let earlier = bidder.filters.insert(node, (size, until)).map(|(_, end)| end);
        let is_needed =
            |end: &Time| self.bidders.values().any(|it| it.filters.get(&node).is_some_and(|it| it.1 == *end));
        if let Some(end) = earlier.filter(|end| !is_needed(end)) {
            self.filter_ends.remove(&(end, node));
        }
        self.filter_ends.insert((until, node));
    }

    pub(crate) fn note_answer(&mut self, now: Time, answer: &Answer, used: &[Offer], left: Resources, took_any: bool) {
        used.iter().for_each(|offer| _ = self.close(offer));
        let refuse_for = if took_any { answer.refuse_for } else { answer.refuse_for.max(SHORTEST_REFUSAL) };
        if refuse_for > Span::ZERO {
            self.filter(answer.framework, answer.node, left, now + refuse_for);
        }
    }

    /// Notes the nodes on which anything that bears on offers has changed.
    fn follow(&mut self, cell: &Cell, now: Time) {
        let mut nodes: Vec<NodeId> = Vec::new();
        match cell.dirty_since(std::mem::replace(&mut self.dirty_seen, cell.dirty_count())) {
            Some(dirty) => nodes.extend(dirty.filter_map(Dirty::node)),
            None => self.looks_everywhere = true,
        }
        while let Some(&(at, node)) = self.filter_ends.first().filter(|&&(at, _)| at <= now) {
            self.filter_ends.remove(&(at, node));
            self.unoffered.insert(node);
        }
        for bidder in self.bidders.values_mut() {
            let gate = Gate::of(cell, &bidder.framework, now);
            self.looks_everywhere |= gate != bidder.gate;
            bidder.gate = gate;
        }
        if std::mem::take(&mut self.looks_everywhere) {
            nodes = cell.layout().node_ids().collect();
        }
        self.unchecked.extend(nodes.iter().filter(|&&node| !cell.offers(node).is_empty()));
        self.unoffered.extend(nodes);
    }

    /// Takes back the offers that have timed out, or whose room has been taken or is needed by a higher priority.
    /// Returns whether there were any.
    pub(crate) fn revoke(&mut self, cell: &mut Cell, now: Time) -> bool {
        let were_out = self.out.len();
        if self.bidders.is_empty() && were_out == 0 {
            self.filter_ends.clear();
            return false;
        }
        self.follow(cell, now);
        let overdue: Vec<_> = self.out.iter().take_while(|(_, (_, made))| *made + self.timeout <= now).collect();
        let last_overdue = overdue.last().map_or(0, |(id, _)| **id);
        self.unchecked.extend(overdue.into_iter().map(|(_, &(node, _))| node));
        for node in std::mem::take(&mut self.unchecked) {
            let mut kept: Vec<Offer> = Vec::new();
            for offer in cell.offers(node) {
                let bidder = self.bidders.get(&offer.framework).filter(|bidder| bidder.seniority < offer.id);
                if offer.id > last_overdue && bidder.is_some_and(|bidder| bidder.can_keep(cell, node, offer, &kept)) {
                    kept.push(offer.clone());
                } else if self.close(offer).is_some() {
                    self.notices.push(Notice::Rescinded(offer.clone()));
                    if offer.id <= last_overdue {
                        let everything = cell.layout()[node].machine.size();
                        self.filter(&offer.framework, node, everything, now + self.timeout);
                    }
                }
            }
            if kept.len() < cell.offers(node).len() {
                cell.apply(now, Change::Offers(node, kept));
                self.unoffered.insert(node);
            }
        }
        self.out.len() < were_out
    }
}
