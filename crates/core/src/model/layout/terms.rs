//! Allocation sizes and prices as dated intervals. An allocation is billed by its size, whatever is used.

use crate::resources::Resources;
use crate::units::WHOLE;
use crate::{Span, Time};

/// Hourly prices, in millionths of the currency.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Price {
    pub currency: String,
    pub gpu_hour: u64,
    pub cpu_hour: u64,
}

/// An allocation's project, size and price from `from` until the next term begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BillingTerm {
    pub from: Time,
    pub project: String,
    pub size: Resources,
    pub price: Option<Price>,
}

/// Thousandths of a GPU and of a CPU, times milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceTime {
    pub gpu: u128,
    pub cpu: u128,
}

impl ResourceTime {
    pub fn of(size: Resources, length: Span) -> ResourceTime {
        let [gpu, cpu] = [size.gpu, size.cpu].map(|amount| u128::from(amount) * u128::from(length.0));
        ResourceTime { gpu, cpu }
    }
}

/// Money, summed exactly. It is rounded only when it is read, so that many short terms lose no more than one long one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge(u128);

impl Charge {
    pub fn add_work(&mut self, price: &Price, work: ResourceTime) {
        let [gpu, cpu] = [(work.gpu, price.gpu_hour), (work.cpu, price.cpu_hour)];
        let [gpu, cpu] = [gpu, cpu].map(|(work, hourly)| work.saturating_mul(hourly.into()));
        self.0 = self.0.saturating_add(gpu).saturating_add(cpu);
    }

    /// Returns the amount in millionths of the currency, rounded down.
    pub fn millionths(self) -> u128 {
        self.0 / (u128::from(WHOLE) * 3_600_000)
    }
}

impl std::fmt::Display for Price {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [gpu, cpu] = [self.gpu_hour, self.cpu_hour].map(|amount| crate::units::decimal(amount.into(), 6));
        write!(f, "{gpu} {} a GPU-hour and {cpu} a CPU-hour", self.currency)
    }
}
