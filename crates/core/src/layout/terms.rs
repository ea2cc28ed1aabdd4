//! Allocation sizes and prices as dated intervals. An allocation is billed by its size, whatever is used.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Allocation, Layout};
use crate::resources::Resources;
use crate::units::WHOLE;
use crate::usage::Work;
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

/// Money, summed exactly. It is rounded only when it is read, so that many short terms lose no more than one long one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge(u128);

impl Charge {
    pub fn add_work(&mut self, price: &Price, work: Work) {
        let [gpu, cpu] = [(work.gpu, price.gpu_hour), (work.cpu, price.cpu_hour)];
        let [gpu, cpu] = [gpu, cpu].map(|(work, hourly)| work.saturating_mul(hourly.into()));
        self.0 = self.0.saturating_add(gpu).saturating_add(cpu);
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
            owed.entry(&price.currency).or_default().add_work(price, Work::of(term.size, end - start));
        }
        owed.into_iter().map(|(currency, charge)| (currency, charge.millionths())).collect()
    }

    /// Every term, each with the part of a period that it covers, which may end before it begins.
    pub fn terms_within(&self, from: Time, to: Time) -> impl Iterator<Item = (&Term, Time, Time)> {
        let ends = self.terms.iter().skip(1).map(|next| next.from).chain([Time::NEVER]);
        self.terms.iter().zip(ends).map(move |(term, end)| (term, term.from.max(from), end.min(to)))
    }

    /// Only those that cover some of it.
    pub fn terms_between(&self, from: Time, to: Time) -> impl Iterator<Item = (&Term, Time, Time)> {
        self.terms_within(from, to).filter(|(_, start, end)| start <= end)
    }
}

impl Layout {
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
