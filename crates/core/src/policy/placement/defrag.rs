//! Takes the place that leaves the room most useful to the mix of jobs that the queue has seen.
//!
//! A node's *worth* is how much of its free GPU that mix can be expected to use, in thousandths of a GPU. A worker goes
//! where it lowers the worth least. A *sliver* is what is free on a partly used GPU. docs/background/scheduling.md
//! describes the four terms. Their weights were tuned on Alibaba's 2023 trace, on other seeds than the benchmark's.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::shortlist::Shortlists;
use super::{Policy, Question};
use crate::NodeId;
use crate::index::{Class, RoomIndex};
use crate::mix::Counts;
use crate::resources::{Demand, Devices, Resources};
use crate::units::WHOLE;

/// The chance that a sliver finds no taker, weighed against the part of the fractional workers that would fit it.
const NO_TAKER: f64 = 0.04;
/// GPU demand is cut into this many equal bands, from the workers that need least CPU or memory for each GPU.
const BANDS: usize = 3;
/// Workers are matched to nodes, so a node can be filled with this fraction of the average CPU or memory for each GPU.
const THRIFT: f64 = 0.85;
/// The weight of the loss for whole GPUs that multi-GPU workers cannot use.
const BIG_WORKERS: f64 = 0.33;
/// GPUs that are nearly enough for a big worker lose up to this much less, since an ending may complete them.
const NEARLY: f64 = 0.5;
/// The weight of the premium on GPU models that some workers depend on.
const SCARCITY: f64 = 0.5;
/// Beyond this pressure, more demand for a model does not raise its premium.
const MAX_PRESSURE: f64 = 1.5;

const GPU: usize = WHOLE as usize;

#[derive(Default)]
pub struct Defrag {
    /// The worth function, and the edition of the mix that it was learned from.
    cached_worth: Option<(Arc<Counts>, Worth)>,
    shortlists: Shortlists,
}

impl Policy for Defrag {
    fn choose(&mut self, question: Question) -> Option<(NodeId, Devices)> {
        let Question { rooms, demand, mix, capacity, .. } = question;
        if self.cached_worth.take_if(|(from, _)| !Arc::ptr_eq(from, mix)).is_some() {
            self.shortlists = Shortlists::default();
        }
        let (_, worth) = self.cached_worth.get_or_insert_with(|| (mix.clone(), Worth::learn(mix, capacity)));
        let node = self.shortlists.best(question, |class| worth.least_loss(class, demand).0)?;
        let room = rooms.room(node)?;
        let class = rooms.class_of(node)?;
        let (_, free) = worth.least_loss(class, demand);
        let devices = room.devices_for(demand).filter(|&(_, other)| other == free).map(|(device, _)| device);
        Some((node, devices.take(demand.device_count()).collect()))
    }
}

/// A kind of GPU worker, and how many have been seen.
struct WorkerKind<'a> {
    demand: &'a Demand,
    workers: f64,
    /// This kind's fraction of the total GPU demand.
    part: f64,
}

/// The function that gives a node's worth, learned from a mix.
pub(super) struct Worth {
    /// The expected use of a device, indexed by its free thousandths.
    slivers: Vec<f64>,
    /// For each band, the GPU that a unit of CPU, and of memory, keeps busy.
    bands: [(f64, f64); BANDS],
    /// The GPU counts that multi-GPU workers ask for, each with the worth that a whole GPU loses if they cannot use it.
    big: Vec<(u32, f64)>,
    /// What a model's GPUs are worth beyond the others'.
    premiums: Vec<(Option<Arc<str>>, f64)>,
}

impl Worth {
    pub fn learn(mix: &Counts, capacity: &RoomIndex) -> Worth {
        let groups = mix.iter().flat_map(|(shape, count)| shape.groups.iter().map(move |group| (group, count)));
        let kinds = groups.filter(|(group, _)| group.demand.size.gpu > 0).map(|(group, &count)| {
            let workers = f64::from(group.workers) * count as f64;
            WorkerKind { demand: &group.demand, workers, part: workers * group.demand.size.gpu as f64 }
        });
        let mut kinds: Vec<WorkerKind> = kinds.collect();
        let all: f64 = kinds.iter().map(|kind| kind.part).sum();
        for kind in &mut kinds {
            kind.part /= all;
        }

        let mut big = BTreeMap::new();
        for kind in kinds.iter().filter(|kind| kind.demand.device_count() > 1) {
            *big.entry(kind.demand.device_count() as u32).or_default() += BIG_WORKERS * kind.part * WHOLE as f64;
        }
        let (cpu, memory) = (bands(&kinds, |size| size.cpu), bands(&kinds, |size| size.memory));
        Worth {
            slivers: slivers(&kinds),
            bands: std::array::from_fn(|band| (cpu[band], memory[band])),
            big: big.into_iter().collect(),
            premiums: premiums(&kinds, capacity),
        }
    }

    /// Returns the worth of a node whose slivers and whole GPUs together offer `usable`.
    fn of(&self, usable: f64, whole: u32, free: Resources, premium: f64) -> f64 {
        // Add one to each, so that having none of a resource that nobody asks for is not a shortage.
        let (cpu, memory) = (free.cpu as f64 + 1.0, free.memory as f64 + 1.0);
        let fed = self.bands.iter().map(|(per_cpu, per_byte)| usable.min(cpu * per_cpu).min(memory * per_byte));
        let left_over = self.big.iter().map(|&(gpus, loss)| {
            let odd = f64::from(whole % gpus);
            odd * (1.0 - NEARLY * odd / f64::from(gpus)) * loss
        });
        fed.sum::<f64>() / BANDS as f64 - left_over.sum::<f64>() + premium * usable
    }

    /// Returns the least worth that a worker takes from a class that it fits, and the free thousandths of the devices
    /// that achieve it.
    pub fn least_loss(&self, class: &Class, demand: &Demand) -> (i64, u16) {
        let premium = self.premiums.iter().find(|(model, _)| *model == class.model).map_or(0.0, |entry| entry.1);
        let devices = &class.room.gpus;
        let free = class.room.size();
        let usable: f64 = devices.iter().map(|&free| self.slivers[usize::from(free)]).sum();
        let whole = (class.reach / WHOLE) as u32;
        let before = self.of(usable, whole, free, premium);
        let share = demand.share();
        let count = demand.device_count() as u32;
        let loss = |on: u16| {
            let taken = (self.slivers[usize::from(on)] - self.slivers[usize::from(on - share)]) * f64::from(count);
            let whole = if usize::from(on) == GPU { whole - count } else { whole };
            ((before - self.of(usable - taken, whole, free - demand.size, premium)).round() as i64, on)
        };
        let mut previous = None;
        let distinct =
            class.room.devices_for(demand).map(|(_, free)| free).filter(|&on| previous.replace(on) != Some(on));
        let choices = distinct.filter(|&on| count > 0 && on >= share);
        choices.map(loss).min().unwrap_or_else(|| loss(0))
    }
}

/// Returns the worth of each size of sliver: the next fractional worker to take it, plus the sliver that this leaves.
fn slivers(kinds: &[WorkerKind]) -> Vec<f64> {
    let mut shares: BTreeMap<usize, f64> = BTreeMap::new();
    for kind in kinds.iter().filter(|kind| kind.demand.size.gpu < WHOLE) {
        *shares.entry(kind.demand.share().into()).or_default() += kind.workers;
    }
    let nobody = NO_TAKER * shares.values().sum::<f64>().max(1.0);
    let mut worth = vec![WHOLE as f64; GPU + 1];
    for free in 0..GPU {
        let takers = shares.range(..=free);
        let used: f64 = takers.clone().map(|(&share, workers)| workers * (share as f64 + worth[free - share])).sum();
        worth[free] = used / (nobody + takers.map(|(_, workers)| workers).sum::<f64>());
    }
    worth
}

/// Returns the GPU that a unit of a resource keeps busy in each band. It is infinite where the band asks for none.
fn bands(kinds: &[WorkerKind], resource: fn(Resources) -> u64) -> [f64; BANDS] {
    let ratio = |kind: &WorkerKind| resource(kind.demand.size) as f64 / kind.demand.size.gpu as f64;
    let mut ratios: Vec<(f64, f64)> = kinds.iter().map(|kind| (ratio(kind), kind.part * BANDS as f64)).collect();
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut needs = [0.0; BANDS];
    let mut from = 0.0;
    for (ratio, width) in ratios {
        for (band, need) in (0u8..).map(f64::from).zip(&mut needs) {
            *need += ratio * (f64::min(from + width, band + 1.0) - f64::max(from, band)).max(0.0);
        }
        from += width;
    }
    needs.map(|need| 1.0 / (THRIFT * need))
}

/// Returns each GPU model's premium. It comes from workers that fit only some models, by their request or their size.
fn premiums(kinds: &[WorkerKind], capacity: &RoomIndex) -> Vec<(Option<Arc<str>>, f64)> {
    let mut supply: BTreeMap<&Option<Arc<str>>, f64> = BTreeMap::new();
    for (class, nodes) in capacity.classes().filter(|(class, _)| class.gpu > 0) {
        *supply.entry(&class.model).or_default() += class.gpu as f64 * nodes.len() as f64;
    }
    let all: f64 = supply.values().sum();
    let mut pressures: BTreeMap<&Option<Arc<str>>, f64> = BTreeMap::new();
    for kind in kinds {
        let fitting = capacity.fitting(kind.demand);
        let models: BTreeMap<_, f64> = fitting.map(|(_, class)| (&class.model, supply[&class.model])).collect();
        let pressure = kind.part * all / models.values().sum::<f64>();
        if models.len() < supply.len() {
            for model in models.into_keys() {
                *pressures.entry(model).or_default() += pressure;
            }
        }
    }
    pressures.into_iter().map(|(model, pressure)| (model.clone(), SCARCITY * pressure.min(MAX_PRESSURE))).collect()
}
