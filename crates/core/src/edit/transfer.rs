//! Moving capacity from one owner to another: whole nodes first, then a slice of one.

use std::cmp::Reverse;

use super::Editor;
use crate::layout::{Layout, Part, Size, Slice};
use crate::resources::Resources;
use crate::units::{WHOLE, bytes, milli};
use crate::{NodeId, QueueId};

/// The owner of capacity: a queue, or `None` for capacity that no allocation holds.
pub(super) type Owner = Option<QueueId>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dimension {
    Gpu,
    Cpu,
    Memory,
}

impl Dimension {
    /// Moving one dimension moves the later ones in proportion, so they are handled in this order.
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
    /// Returns the part of a node that an owner has.
    pub(super) fn part(&self, node: NodeId, owner: Owner) -> Part {
        let machine = &self[node].machine;
        let slices = &self[node].slices;
        match owner {
            Some(queue) => slices.iter().find(|slice| slice.queue == queue).map(|s| s.part.clone()).unwrap_or_default(),
            None => {
                let mut rest = Part { gpus: (0..machine.gpus).collect(), cpu: machine.cpu, memory: machine.memory };
                for slice in slices {
                    rest.remove(&slice.part);
                }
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
struct Candidate {
    node: NodeId,
    /// The owner's part, with its idle GPUs listed first.
    part: Part,
    idle_gpus: usize,
    is_whole: bool,
    /// Whether the receiver has some of this node already, so that moving this part undoes a split.
    joins_split: bool,
    is_busy: bool,
}

impl Candidate {
    /// Returns `amount` of this candidate in one dimension, with the later dimensions in proportion.
    fn cut(&self, dimension: Dimension, amount: u64) -> Part {
        let share = |whole| scale(whole, amount, dimension.of(self.part.size()));
        let gpus = if dimension == Dimension::Gpu { (amount / WHOLE) as usize } else { 0 };
        let cpu = if dimension == Dimension::Memory { 0 } else { share(self.part.cpu) };
        Part { gpus: self.part.gpus[..gpus].into(), cpu, memory: share(self.part.memory) }
    }
}

impl Editor<'_> {
    /// Moves up to `amount` of what `from`'s own jobs leave idle, the largest pieces first. Returns the amount moved.
    fn transfer_idle(
        &mut self,
        (from, to): (Owner, Owner),
        dimension: Dimension,
        amount: u64,
        candidates: &[Candidate],
    ) -> u64 {
        let idle_part = |candidate: &Candidate| {
            let mut idle = candidate.part.clone();
            let assignments = self.cell.assignments(candidate.node);
            // Borrowers are disturbed only by what leaves their allocation.
            for assignment in assignments.iter().filter(|assignment| Some(assignment.queue) == from || to.is_none()) {
                idle.remove(&Part {
                    gpus: assignment.gpus.clone(),
                    cpu: assignment.demand.size.cpu,
                    memory: assignment.demand.size.memory,
                });
            }
            idle
        };
        let mut idle: Vec<_> = candidates.iter().map(|candidate| (candidate, idle_part(candidate))).collect();
        idle.sort_by_key(|(_, part)| Reverse(dimension.of(part.size())));
        let mut missing = amount;
        for (candidate, idle) in idle {
            let taken = missing.min(dimension.of(idle.size()));
            let Part { gpus, cpu, memory } = candidate.cut(dimension, taken);
            let part =
                Part { gpus: idle.gpus[..gpus.len()].into(), cpu: cpu.min(idle.cpu), memory: memory.min(idle.memory) };
            self.layout.hand_over(candidate.node, from, to, &part);
            missing -= taken;
        }
        amount - missing
    }

    /// Moves `amount` of one dimension. If `from` has too little, nothing moves and the error is the amount it has.
    pub(super) fn transfer(
        &mut self,
        (from, to): (Owner, Owner),
        dimension: Dimension,
        amount: u64,
        eligible: impl Fn(&super::Machine) -> bool,
    ) -> Result<(), u64> {
        let candidate = |node| {
            let mut part = self.layout.part(node, from);
            let assignments = self.cell.assignments(node);
            let is_busy = |device: &u16| assignments.iter().any(|assignment| assignment.gpus.contains(device));
            part.gpus.sort_by_key(is_busy);
            Candidate {
                node,
                idle_gpus: part.gpus.partition_point(|device| !is_busy(device)),
                is_whole: dimension.of(part.size()) == dimension.of(self.layout[node].machine.size()),
                joins_split: self.layout.part(node, to) != Part::default(),
                is_busy: !assignments.is_empty(),
                part,
            }
        };
        let nodes = self.layout.nodes().filter(|(_, node)| eligible(&node.machine));
        let mut candidates: Vec<Candidate> = nodes.map(|(node, _)| candidate(node)).collect();
        let measure = |candidate: &Candidate| dimension.of(candidate.part.size());
        candidates.retain(|candidate| measure(candidate) > 0);
        let available = candidates.iter().map(measure).fold(0, u64::saturating_add);
        if available < amount {
            return Err(available);
        }
        if self.takes_idle_first {
            let taken = self.transfer_idle((from, to), dimension, amount, &candidates);
            self.takes_idle_first = false;
            let rest = self.transfer((from, to), dimension, amount - taken, eligible);
            self.takes_idle_first = true;
            return rest;
        }
        // GPUs that stay behind are useless without CPU and memory, so those come from CPU nodes first.
        let strands_gpus = |candidate: &Candidate| dimension != Dimension::Gpu && !candidate.part.gpus.is_empty();
        candidates.sort_by_key(|candidate| {
            (strands_gpus(candidate), !candidate.joins_split, Reverse(measure(candidate)), candidate.is_busy)
        });

        let mut missing = amount;
        for round in candidates.chunk_by(|a, b| strands_gpus(a) == strands_gpus(b)) {
            let mut rest = Vec::new();
            for candidate in round {
                if (candidate.is_whole || candidate.joins_split) && measure(candidate) <= missing {
                    missing -= measure(candidate);
                    self.layout.hand_over(candidate.node, from, to, &candidate.cut(dimension, measure(candidate)));
                } else {
                    rest.push(candidate);
                }
            }
            // The remainder comes from one node if any has enough, and else from the largest leftovers.
            while missing > 0 && !rest.is_empty() {
                let rank = |candidate: &Candidate| {
                    let busy_gpus_taken = missing.saturating_sub(candidate.idle_gpus as u64 * WHOLE);
                    let disturbance = if dimension == Dimension::Gpu { busy_gpus_taken } else { 0 };
                    (
                        missing.saturating_sub(measure(candidate)),
                        !candidate.joins_split,
                        disturbance,
                        measure(candidate),
                    )
                };
                let candidate = rest.remove((0..rest.len()).min_by_key(|&at| rank(rest[at])).unwrap_or(0));
                let taken = missing.min(measure(candidate));
                missing -= taken;
                self.layout.hand_over(candidate.node, from, to, &candidate.cut(dimension, taken));
            }
        }
        Ok(())
    }
}
