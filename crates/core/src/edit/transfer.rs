//! Moving capacity from one owner to another: whole nodes first, then a slice of one.

use std::cmp::Reverse;

use super::Editor;
use crate::layout::{Layout, Part, Size, Slice};
use crate::machine::Machine;
use crate::resources::Resources;
use crate::rules::Labels;
use crate::units::{WHOLE, bytes, milli};
use crate::{NodeId, QueueId, gpu_model};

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
                let mut rest = Part { gpus: machine.offered().collect(), cpu: machine.cpu, memory: machine.memory };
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
    /// Returns what a queue holds, or with no `source` what its allocation does.
    pub(super) fn held(&self, receiver: QueueId, source: Owner) -> Resources {
        match source {
            Some(_) => self.layout.queue_size(receiver),
            None => self.layout.allocation_size(self.layout[receiver].allocation),
        }
    }

    /// Returns tests of the machines and of the GPU models that a size may be made of.
    fn sources_for(
        &self,
        receiver: QueueId,
        size: &Size,
    ) -> (impl Fn(&Machine) -> bool + use<>, impl Fn(&str) -> bool + use<>) {
        let region = self.layout.allocation_of(receiver).region.clone();
        let is_whole = |machine: &Machine, gpu| !gpu_model::is_partial(machine.model_of(gpu));
        let has_whole_gpus =
            self.layout.nodes().any(|(_, node)| node.machine.offered().any(|gpu| is_whole(&node.machine, gpu)));
        let wanted = size.model.clone();
        let accepts_model = move |model: &str| match wanted.as_slice() {
            [] if !has_whole_gpus => true,
            wanted => gpu_model::accepts(wanted, model),
        };
        let (names_model, accepts) = (size.model.is_some(), accepts_model.clone());
        let others = self
            .layout
            .allocations()
            .filter(|&(id, row)| id != self.layout[receiver].allocation && !row.selector.is_empty());
        let selected: Vec<_> = others.map(|(_, row)| (row.region.clone(), row.selector.clone())).collect();
        let is_for_allocation = self.layout[receiver].kind == crate::layout::QueueKind::Default;
        let eligible = move |machine: &Machine| {
            if is_for_allocation && selected.iter().any(|(region, selector)| machine.belongs(region, selector)) {
                return false;
            }
            machine.belongs(&region, &Labels::new()) && (!names_model || machine.models().into_iter().any(&accepts))
        };
        (eligible, accepts_model)
    }

    /// Returns how much of one dimension `source` could give towards a size.
    pub(super) fn spare(&mut self, receiver: QueueId, source: Owner, size: &Size, dimension: Dimension) -> u64 {
        let (eligible, accepts_model) = self.sources_for(receiver, size);
        self.transfer((source, Some(receiver)), dimension, u64::MAX, eligible, accepts_model).err().unwrap_or(0)
    }

    /// Brings what a receiver holds as near to a size as it can, and upwards only with `grows`. Returns the first
    /// dimension that it has missed, with the amount wanted and the amount held.
    pub(super) fn approach(
        &mut self,
        receiver: QueueId,
        source: Owner,
        size: &Size,
        grows: bool,
    ) -> Option<(Dimension, u64, u64)> {
        let (eligible, accepts_model) = self.sources_for(receiver, size);
        let mut missed = None;
        for dimension in Dimension::ALL {
            let Some(wanted) = dimension.wanted(size) else { continue };
            let has = dimension.of(self.held(receiver, source));
            if has == wanted || has < wanted && !grows {
                continue;
            }
            let mut transfer = |amount| match has > wanted {
                true => self.transfer((Some(receiver), source), dimension, amount, |_| true, |_| true),
                false => self.transfer((source, Some(receiver)), dimension, amount, &eligible, &accepts_model),
            };
            if let Err(most) = transfer(has.abs_diff(wanted)) {
                _ = transfer(most);
                missed.get_or_insert((dimension, wanted, if has > wanted { has - most } else { has + most }));
            }
        }
        missed
    }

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
    fn transfer(
        &mut self,
        (from, to): (Owner, Owner),
        dimension: Dimension,
        amount: u64,
        eligible: impl Fn(&Machine) -> bool,
        accepts_model: impl Fn(&str) -> bool,
    ) -> Result<(), u64> {
        let candidate = |node| {
            let mut part = self.layout.part(node, from);
            if dimension == Dimension::Gpu && !part.gpus.is_empty() {
                // The GPUs that stay behind keep their share of the rest.
                let all = part.gpus.len() as u64;
                part.gpus.retain(|gpu| accepts_model(self.layout[node].machine.model_of(*gpu)));
                [part.cpu, part.memory] = [part.cpu, part.memory].map(|it| scale(it, part.gpus.len() as u64, all));
            }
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
        let nodes = self.layout.nodes().filter(|&(id, node)| eligible(&node.machine) && !self.is_gone(id));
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
            let rest = self.transfer((from, to), dimension, amount - taken, eligible, accepts_model);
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
