//! Records an allocation's billing terms, and computes bills from them.

use std::collections::BTreeMap;

use super::{Allocation, BillingTerm, Charge, Layout, ResourceTime, Slice};
use crate::resources::Resources;
use crate::{AllocationId, Time};

impl Allocation {
    /// Returns what a project owes for this allocation over a period, in millionths of each currency.
    pub fn bill(&self, project: &str, from: Time, to: Time) -> BTreeMap<&str, u128> {
        let mut owed: BTreeMap<&str, Charge> = BTreeMap::new();
        for (term, start, end) in self.terms_between(from, to).filter(|(term, ..)| term.project == project) {
            let Some(price) = &term.price else { continue };
            owed.entry(&price.currency).or_default().add_work(price, ResourceTime::of(term.size, end - start));
        }
        owed.into_iter().map(|(currency, charge)| (currency, charge.millionths())).collect()
    }

    /// Returns every term, clipped to a period. A term outside the period comes back with its end before its start.
    pub fn terms_within(&self, from: Time, to: Time) -> impl Iterator<Item = (&BillingTerm, Time, Time)> {
        let ends = self.terms.iter().skip(1).map(|next| next.from).chain([Time::NEVER]);
        self.terms.iter().zip(ends).map(move |(term, end)| (term, term.from.max(from), end.min(to)))
    }

    /// Returns only the terms that overlap a period, clipped to it.
    pub fn terms_between(&self, from: Time, to: Time) -> impl Iterator<Item = (&BillingTerm, Time, Time)> {
        self.terms_within(from, to).filter(|(_, start, end)| start <= end)
    }
}

impl Layout {
    /// Returns an allocation's size, with partial GPUs counted for their part.
    pub fn billed_size(&self, allocation: AllocationId) -> Resources {
        let slices = self.nodes.iter().flat_map(|node| node.slices.iter().map(move |slice| (&node.machine, slice)));
        let own = slices.filter(|(_, slice)| self[slice.queue].allocation == allocation);
        own.map(|(machine, Slice { part, .. })| Resources { gpu: machine.billed_gpus(&part.gpus), ..part.size() }).sum()
    }

    /// Opens a term for each allocation whose size, price or project has changed.
    pub(crate) fn record_terms(&mut self, now: Time) {
        for id in (0..self.allocations.len() as u32).map(AllocationId) {
            let size = self.billed_size(id);
            let Allocation { terms, project, price, .. } = &mut self[id];
            if terms.last().is_none_or(|last| (last.size, &last.project, &last.price) != (size, project, price)) {
                terms.push(BillingTerm { from: now, project: project.clone(), size, price: price.clone() });
            }
        }
    }
}
