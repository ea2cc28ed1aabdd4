//! Allocation sizes and prices as dated intervals. An allocation is billed by its size, whatever is used.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Allocation, Layout};
use crate::resources::Resources;
use crate::units::WHOLE;
use crate::{AllocationId, Time};

/// Amounts are in millionths of the currency.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Price {
    pub currency: String,
    pub gpu_hour: u64,
    pub cpu_hour: u64,
}

/// What held from `from` until the next term.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    pub from: Time,
    pub project: String,
    pub size: Resources,
    pub price: Option<Price>,
}

impl Allocation {
    /// What a project owes for this allocation over a period: millionths, by currency.
    pub fn bill(&self, project: &str, from: Time, to: Time) -> BTreeMap<&str, u128> {
        let mut owed: BTreeMap<&str, u128> = BTreeMap::new();
        let ends = self.terms.iter().skip(1).map(|next| next.from).chain([Time::NEVER]);
        for (term, end) in self.terms.iter().zip(ends).filter(|(term, _)| term.project == project) {
            let Some(price) = &term.price else { continue };
            let hourly = u128::from(term.size.gpu) * u128::from(price.gpu_hour)
                + u128::from(term.size.cpu) * u128::from(price.cpu_hour);
            let length = end.min(to) - term.from.max(from);
            let total = owed.entry(&price.currency).or_default();
            *total = total.saturating_add(hourly.saturating_mul(length.0.into()));
        }
        // Dividing last keeps the terms' remainders.
        owed.values_mut().for_each(|total| *total /= u128::from(WHOLE) * 3_600_000);
        owed
    }
}

impl Layout {
    /// The sum over a project's allocations, dissolved ones included.
    pub fn bill(&self, project: &str, from: Time, to: Time) -> BTreeMap<&str, u128> {
        let mut owed = BTreeMap::new();
        for (currency, amount) in self.allocations.iter().flat_map(|allocation| allocation.bill(project, from, to)) {
            *owed.entry(currency).or_default() += amount;
        }
        owed
    }

    /// Opens a term for each allocation whose size, price or project has changed.
    pub(super) fn record_terms(&mut self, now: Time) {
        for id in (0..self.allocations.len() as u32).map(AllocationId) {
            let size = self.allocation_size(id);
            let Allocation { terms, project, price, .. } = &mut self[id];
            if terms.last().is_none_or(|last| (last.size, &last.project, &last.price) != (size, project, price)) {
                terms.push(Term { from: now, project: project.clone(), size, price: price.clone() });
            }
        }
    }
}

impl std::fmt::Display for Price {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [gpu, cpu] = [self.gpu_hour, self.cpu_hour].map(|amount| crate::units::decimal(amount.into(), 6));
        write!(f, "{gpu} {} a GPU-hour and {cpu} a CPU-hour", self.currency)
    }
}
