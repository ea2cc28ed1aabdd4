//! Allocation sizes and prices as dated intervals. An allocation is billed by its size, whatever is used.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Allocation, Layout};
use crate::resources::Resources;
use crate::units::WHOLE;
use crate::{AllocationId, Span, Time};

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

/// Money, summed exactly. It is rounded only when it is read, so that many short terms lose no more than one long one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge(u128);

impl Charge {
    pub fn add(&mut self, price: &Price, size: Resources, length: Span) {
        let hourly =
            u128::from(size.gpu) * u128::from(price.gpu_hour) + u128::from(size.cpu) * u128::from(price.cpu_hour);
        self.0 = self.0.saturating_add(hourly.saturating_mul(length.0.into()));
    }

    /// Rounded down.
    pub fn millionths(self) -> u128 {
        self.0 / (u128::from(WHOLE) * 3_600_000)
    }
}

impl Allocation {
    /// What a project owes for this allocation over a period: millionths, by currency.
    pub fn bill(&self, project: &str, from: Time, to: Time) -> BTreeMap<&str, u128> {
        let mut owed: BTreeMap<&str, Charge> = BTreeMap::new();
        for (term, start, end) in self.terms_between(from, to).filter(|(term, ..)| term.project == project) {
            let Some(price) = &term.price else { continue };
            owed.entry(&price.currency).or_default().add(price, term.size, end - start);
        }
        owed.into_iter().map(|(currency, charge)| (currency, charge.millionths())).collect()
    }

    /// Each term with the part of a period that it covers.
    pub fn terms_between(&self, from: Time, to: Time) -> impl Iterator<Item = (&Term, Time, Time)> {
        let ends = self.terms.iter().skip(1).map(|next| next.from).chain([Time::NEVER]);
        let parts = self.terms.iter().zip(ends).map(move |(term, end)| (term, term.from.max(from), end.min(to)));
        parts.filter(|(_, start, end)| start <= end)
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
