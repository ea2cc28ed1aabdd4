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

/// Which framework goes first among those of one priority.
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
    /// Whether the framework is offered room on nodes that have GPUs.
    pub takes_gpus: bool,
    /// The names of the only nodes that the framework wants, or empty for any.
    pub nodes: BTreeSet<String>,
    /// The placement rules that its tasks would have.
    pub rules: Option<Arc<Rules>>,
}

/// A framework that has joined, and its state.
#[derive(Clone, Debug)]
struct Subscriber {
    framework: Framework,
    /// The framework's place in the order of joining. Only offers with a greater id were made since it joined.
    seniority: u64,
    is_suppressed: bool,
    /// What the framework has declined on each node, and until when.
    filters: BTreeMap<NodeId, (Resources, Time)>,
    offered: Resources,
    gate: Gate,
}

/// A framework's answer to its offers on one node.
#[derive(Clone, Copy)]
pub struct Answer<'a> {
    pub framework: &'a str,
    pub node: NodeId,
    pub offers: &'a [u64],
    /// How long the framework wants no new offer of what it leaves.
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

/// The frameworks that have joined, and their outstanding offers.
#[derive(Clone, Debug)]
pub struct Market {
    pub order: OfferOrder,
    /// An offer that has had no answer for so long is rescinded, and its framework passed over there for as long again.
    pub timeout: Span,
    subscribers: BTreeMap<Arc<str>, Subscriber>,
    /// Each offer's node, and when it was made. Ids rise with time.
    outstanding: BTreeMap<u64, (NodeId, Time)>,
    last_id: u64,
    filter_ends: BTreeSet<(Time, NodeId)>,
    dirty_seen: u64,
    /// The nodes whose offers may no longer stand.
    unchecked: BTreeSet<NodeId>,
    /// The nodes that may have room to offer.
    unoffered: BTreeSet<NodeId>,
    /// Whether every node must be checked again.
    must_check_all: bool,
    notices: Vec<Notice>,
}

impl Default for Market {
    fn default() -> Market {
        Market {
            order: OfferOrder::default(),
            timeout: DEFAULT_TIMEOUT,
            subscribers: BTreeMap::new(),
            outstanding: BTreeMap::new(),
            last_id: 0,
            filter_ends: BTreeSet::new(),
            dirty_seen: 0,
            unchecked: BTreeSet::new(),
            unoffered: BTreeSet::new(),
            must_check_all: false,
            notices: Vec::new(),
        }
    }
}

impl Market {
    /// Adds a framework. It replaces any other of that name, whose offers are withdrawn.
    pub fn join(&mut self, name: Arc<str>, framework: Framework) {
        self.last_id += 1;
        let seniority = self.last_id;
        let filters = BTreeMap::new();
        let offered = Resources::default();
        let gate = Gate::default();
        self.subscribers
            .insert(name, Subscriber { framework, seniority, is_suppressed: false, filters, offered, gate });
        self.must_check_all = true;
    }

    /// Removes a framework. Its offers are withdrawn without a notice, and its jobs go on.
    pub fn leave(&mut self, name: &str) {
        if self.subscribers.remove(name).is_some() {
            self.must_check_all = true;
        }
    }

    pub fn has_joined(&self, name: &str) -> bool {
        self.subscribers.contains_key(name)
    }

    /// Stops making offers to a framework until it is revived.
    pub fn suppress(&mut self, name: &str) {
        if let Some(subscriber) = self.subscribers.get_mut(name) {
            subscriber.is_suppressed = true;
        }
    }

    /// Ends a framework's suppression and its filters.
    pub fn revive(&mut self, name: &str) {
        let Some(subscriber) = self.subscribers.get_mut(name) else { return };
        self.unoffered.extend(std::mem::take(&mut subscriber.filters).into_keys());
        if subscriber.is_suppressed {
            subscriber.is_suppressed = false;
            self.must_check_all = true;
        }
    }

    /// What a framework has been offered and has not answered.
    pub fn offered(&self, name: &str) -> Resources {
        self.subscribers.get(name).map(|subscriber| subscriber.offered).unwrap_or_default()
    }

    /// One of a framework's offers that still stands, with its node.
    pub fn offer<'a>(&self, cell: &'a Cell, name: &str, id: u64) -> Option<(NodeId, &'a Offer)> {
        let (node, _) = *self
            .outstanding
            .get(&id)
            .filter(|_| self.subscribers.get(name).is_some_and(|subscriber| subscriber.seniority < id))?;
        Some((node, cell.offers(node).iter().find(|offer| offer.id == id && *offer.framework == *name)?))
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let timeout = self.outstanding.first_key_value().map(|(_, &(_, made))| made + self.timeout);
        timeout.into_iter().chain(self.filter_ends.first().map(|&(at, _)| at)).min()
    }

    /// Closes an offer. Returns its framework, unless that has left or joined again since.
    fn close(&mut self, offer: &Offer) -> Option<&mut Subscriber> {
        self.outstanding.remove(&offer.id);
        let subscriber =
            self.subscribers.get_mut(&offer.framework).filter(|subscriber| subscriber.seniority < offer.id)?;
        subscriber.offered = subscriber.offered - offer.size;
        Some(subscriber)
    }

    /// Makes a framework no offer of `size` or less on a node until `until`.
    fn filter(&mut self, name: &str, node: NodeId, size: Resources, until: Time) {
        let Some(subscriber) = self.subscribers.get_mut(name) else { return };
        let earlier = subscriber.filters.insert(node, (size, until)).map(|(_, end)| end);
        let is_needed = |end: &Time| {
            self.subscribers.values().any(|other| other.filters.get(&node).is_some_and(|filter| filter.1 == *end))
        };
        if let Some(end) = earlier.filter(|end| !is_needed(end)) {
            self.filter_ends.remove(&(end, node));
        }
        self.filter_ends.insert((until, node));
    }

    pub(crate) fn note_answer(&mut self, now: Time, answer: &Answer, used: &[Offer], left: Resources, took_any: bool) {
        for offer in used {
            self.close(offer);
        }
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
            None => self.must_check_all = true,
        }
        while let Some(&(at, node)) = self.filter_ends.first().filter(|&&(at, _)| at <= now) {
            self.filter_ends.remove(&(at, node));
            self.unoffered.insert(node);
        }
        for subscriber in self.subscribers.values_mut() {
            let gate = Gate::of(cell, &subscriber.framework, now);
            if gate != subscriber.gate {
                self.must_check_all = true;
            }
            subscriber.gate = gate;
        }
        if std::mem::take(&mut self.must_check_all) {
            nodes = cell.layout().node_ids().collect();
        }
        self.unchecked.extend(nodes.iter().filter(|&&node| !cell.offers(node).is_empty()));
        self.unoffered.extend(nodes);
    }

    /// Takes back the offers that have timed out, or whose room has been taken or is needed by a higher priority.
    /// Returns whether there were any.
    pub(crate) fn revoke(&mut self, cell: &mut Cell, now: Time) -> bool {
        let were_out = self.outstanding.len();
        if self.subscribers.is_empty() && were_out == 0 {
            self.filter_ends.clear();
            return false;
        }
        self.follow(cell, now);
        let overdue: Vec<_> =
            self.outstanding.iter().take_while(|(_, (_, made))| *made + self.timeout <= now).collect();
        let last_overdue = overdue.last().map_or(0, |(id, _)| **id);
        self.unchecked.extend(overdue.into_iter().map(|(_, &(node, _))| node));
        for node in std::mem::take(&mut self.unchecked) {
            let mut kept: Vec<Offer> = Vec::new();
            for offer in cell.offers(node) {
                let subscriber =
                    self.subscribers.get(&offer.framework).filter(|subscriber| subscriber.seniority < offer.id);
                if offer.id > last_overdue
                    && subscriber.is_some_and(|subscriber| subscriber.can_keep(cell, node, offer, &kept))
                {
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
        self.outstanding.len() < were_out
    }
}
