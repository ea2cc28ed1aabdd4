//! The marks on a node: those of the workers on it, and those that reach it from its zone or rack.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Assignment, Cell, Dirty};
use crate::NodeId;
use crate::rules::{Mark, Marks, add_marks};

/// For each scoped mark and each domain that it is in, the number of workers that bear it on each node.
pub(super) type Spread = BTreeMap<(Arc<Mark>, String), BTreeMap<NodeId, u32>>;

impl Cell {
    /// Returns a node's marks. Assignments on other nodes never count as `gone`, so nothing is evicted to clear a whole
    /// domain.
    pub(super) fn marks_on(&self, node: NodeId, gone: impl Fn(&Assignment) -> bool) -> Marks {
        let machine = &self.layout[node].machine;
        let held = self
            .assignments(node)
            .iter()
            .filter(|assignment| !assignment.demand.marks().is_empty() && !gone(assignment));
        let own = held.flat_map(|assignment| assignment.demand.marks()).chain(self.status(node).marks());
        let mut marks = Marks::new();
        add_marks(&mut marks, own.filter(|mark| mark.scope.is_none() || mark.domain(machine).is_some()));
        for ((mark, domain), bearers) in &self.indexes.spread {
            if mark.domain(machine) == Some(domain) && bearers.keys().any(|&other| other != node) {
                add_marks(&mut marks, [mark]);
            }
        }
        marks
    }

    pub(super) fn record_marks<'a>(&mut self, node: NodeId, marks: impl Iterator<Item = &'a Arc<Mark>>, present: bool) {
        for mark in marks {
            let layout = self.layout.clone();
            let Some(domain) = mark.domain(&layout[node].machine) else { continue };
            let key = (mark.clone(), domain.to_owned());
            let bearers = self.indexes.spread.entry(key.clone()).or_default();
            super::indexes::tally(bearers.entry(node).or_default(), present);
            bearers.retain(|_, count| *count > 0);
            if bearers.is_empty() {
                self.indexes.spread.remove(&key);
            }
            let reached = layout.nodes().filter(|(_, other)| mark.domain(&other.machine) == Some(domain));
            for (other, _) in reached {
                self.mark_dirty(Dirty::Node(other));
            }
        }
    }
}
