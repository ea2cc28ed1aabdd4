//! Moving capacity from one owner to another: whole nodes first, then a slice of one.

use std::cmp::Reverse;

use super::Editor;
use crate::layout::{Layout, Part, Size, Slice};
use crate::resources::Resources;
use crate::units::{WHOLE, bytes, milli};
use crate::{NodeId, QueueId};

/// A queue, or `None` for what no allocation holds.
pub(super) type Owner = Option<QueueId>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dimension {
    Gpu,
    Cpu,
    Memory,
}

impl Dimension {
    /// Each brings the later ones along in proportion, so they are settled in this order.
    pub const ALL: [Dimension; 3] = [Dimension::Gpu, Dimension::Cpu, Dimension::Memory];

    pub fn of(self, amount: Resources) -> u64 {
        [amount.gpu, amount.cpu, amount.memory][self as usize]
    }

    pub fn wanted(self, size: &Size) -> Option<u64> {
        [size.gpu, size.cpu, size.memory][self as usize]
    }

    pub fn words(self, amount: u64) -> String {
        match self {
            Dimension::Gpu => milli(amount, "GPU"),
            Dimension::Cpu => milli(amount, "CPU"),
            Dimension::Memory => format!("{} of memory", bytes(amount)),
        }
    }
}

pub(super) fn scale(amount: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(amount) * u128::from(numerator)).checked_div(denominator.into()).unwrap_or(0) as u64
}

impl Part {
    fn remove(&mut self, other: &Part) {
        self.gpus.retain(|device| !other.gpus.contains(device));
        self.cpu = self.cpu.saturating_sub(other.cpu);
        self.memory = self.memory.saturating_sub(other.memory);
    }
}

impl Layout {
    /// What an owner has of a node.
    pub(super) fn part(&self, node: NodeId, owner: Owner) -> Part {
        let (machine, slices) = (&self[node].machine, &self[node].slices);
        match owner {
            Some(queue) => slices.iter().find(|slice| slice.queue == queue).map(|s| s.part.clone()).unwrap_or_default(),
            None => {
                let mut rest = Part { gpus: (0..machine.gpus).collect(), cpu: machine.cpu, memory: machine.memory };
                slices.iter().for_each(|slice| rest.remove(&slice.part));
                rest
            }
        }
    }

    pub(super) fn hand_over(&mut self, node: NodeId, from: Owner, to: Owner, part: &Part) {
        let slices = &mut self[node].slices;
        if let Some(slice) = slices.iter_mut().find(|slice| Some(slice.queue) == from) {
            slice.part.remove(part);
        }
        if let Some(queue) = to {
            let at = slices.binary_search_by_key(&queue, |slice| slice.queue).unwrap_or_else(|at| {
                slices.insert(at, Slice { queue, part: Part::default() });
                at
            });
            let own = &mut slices[at].part;
            own.gpus.extend_from_slice(&part.gpus);
            own.gpus.sort_unstable();
            own.cpu += part.cpu;
            own.memory += part.memory;
        }
        slices.retain(|slice| slice.part != Part::default());
    }

    pub(super) fn hand_over_all(&mut self, node: NodeId, from: Owner, to: Owner) {
        self.hand_over(node, from, to, &self.part(node, from));
    }
}

/// One owner's part of one node, as a candidate to move.
struct Offer {
    node: NodeId,
    /// With its idle GPUs first.
    part: Part,
    idle_gpus: usize,
    is_whole: bool,
    /// The receiver has some of this node already, so moving this mends a split.
    mends: bool,
    is_busy: bool,
}

impl Offer {
    /// `amount` of it, with the later dimensions in proportion.
    fn cut(&self, dimension: Dimension, amount: u64) -> Part {
        let share = |whole| scale(whole, amount, dimension.of(self.part.size()));
        let gpus = if dimension == Dimension::Gpu { (amount / WHOLE) as usize } else { 0 };
        let cpu = if dimension == Dimension::Memory { 0 } else { share(self.part.cpu) };
        Part { gpus: self.part.gpus[..gpus].into(), cpu, memory: share(self.part.memory) }
    }
}

impl Editor<'_> {
    /// Moves up to `amount` of what `from`'s own jobs leave idle, the largest pieces first. Returns how much.
    fn transfer_idle(
        &mut self,
        (from, to): (Owner, Owner),
        dimension: Dimension,
        amount: u64,
        offers: &[Offer],
    ) -> u64 {
        let idle_part = |offer: &Offer| {
            let (mut idle, holds) = (offer.part.clone(), self.cell.assignments(offer.node));
            // Borrowers are disturbed only by what leaves their allocation.
            for hold in holds.iter().filter(|hold| Some(hold.queue) == from || to.is_none()) {
                idle.remove(&Part {
                    gpus: hold.gpus.clone(),
                    cpu: hold.demand.size.cpu,
                    memory: hold.demand.size.memory,
                });
            }
            idle
        };
        let mut idle = Vec::from_iter(offers.iter().map(|offer| (offer, idle_part(offer))));
        idle.sort_by_key(|(_, part)| Reverse(dimension.of(part.size())));
        let mut missing = amount;
        for (offer, idle) in idle {
            let taken = missing.min(dimension.of(idle.size()));
            let Part { gpus, cpu, memory } = offer.cut(dimension, taken);
            let part =
                Part { gpus: idle.gpus[..gpus.len()].into(), cpu: cpu.min(idle.cpu), memory: memory.min(idle.memory) };
            self.layout.hand_over(offer.node, from, to, &part);
            missing -= taken;
        }
        amount - missing
    }

    /// Moves `amount` of one dimension. If `from` lacks it, nothing moves and the error is what it has.
    pub(super) fn transfer(
        &mut self,
        (from, to): (Owner, Owner),
        dimension: Dimension,
        amount: u64,
        eligible: impl Fn(&super::Machine) -> bool,
    ) -> Result<(), u64> {
        let offer = |node| {
            let (mut part, holds) = (self.layout.part(node, from), self.cell.assignments(node));
            let is_busy = |device: &u16| holds.iter().any(|hold| hold.gpus.contains(device));
            part.gpus.sort_by_key(is_busy);
            Offer {
                node,
                idle_gpus: part.gpus.partition_point(|device| !is_busy(device)),
                is_whole: dimension.of(part.size()) == dimension.of(self.layout[node].machine.size()),
                mends: self.layout.part(node, to) != Part::default(),
                is_busy: !holds.is_empty(),
                part,
            }
        };
        let nodes = self.layout.nodes().filter(|(_, node)| eligible(&node.machine));
        let mut offers: Vec<Offer> = nodes.map(|(node, _)| offer(node)).collect();
        let measure = |offer: &Offer| dimension.of(offer.part.size());
        offers.retain(|offer| measure(offer) > 0);
        let available = offers.iter().map(measure).fold(0, u64::saturating_add);
        if available < amount {
            return Err(available);
        }
        if self.takes_idle_first {
            let taken = self.transfer_idle((from, to), dimension, amount, &offers);
            self.takes_idle_first = false;
            let rest = self.transfer((from, to), dimension, amount - taken, eligible);
            self.takes_idle_first = true;
            return rest;
        }
        // GPUs that stay behind are useless without CPU and memory, so those come from CPU nodes first.
        let strands_gpus = |offer: &Offer| dimension != Dimension::Gpu && !offer.part.gpus.is_empty();
        offers.sort_by_key(|offer| (strands_gpus(offer), !offer.mends, Reverse(measure(offer)), offer.is_busy));

        let mut missing = amount;
        for round in offers.chunk_by(|a, b| strands_gpus(a) == strands_gpus(b)) {
            let mut rest = Vec::new();
            for offer in round {
                if (offer.is_whole || offer.mends) && measure(offer) <= missing {
                    missing -= measure(offer);
                    self.layout.hand_over(offer.node, from, to, &offer.cut(dimension, measure(offer)));
                } else {
                    rest.push(offer);
                }
            }
            // The remainder comes from one node if any has enough, and else from the largest leftovers.
            while missing > 0 && !rest.is_empty() {
                let rank = |offer: &Offer| {
                    let busy_gpus_taken = missing.saturating_sub(offer.idle_gpus as u64 * WHOLE);
                    let disturbance = if dimension == Dimension::Gpu { busy_gpus_taken } else { 0 };
                    (missing.saturating_sub(measure(offer)), !offer.mends, disturbance, measure(offer))
                };
                let offer = rest.remove((0..rest.len()).min_by_key(|&at| rank(rest[at])).unwrap_or(0));
                let taken = missing.min(measure(offer));
                missing -= taken;
                self.layout.hand_over(offer.node, from, to, &offer.cut(dimension, taken));
            }
        }
        Ok(())
    }
}
