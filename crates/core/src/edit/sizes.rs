//! Keeping allocations and queues at their stated sizes as nodes come and go.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Editor;
use super::transfer::{Dimension, Owner, scale};
use crate::layout::{Capacity, ClusterSpec, Layout, Part, Queue, QueueKind, Size, Slice};
use crate::machine::Machine;
use crate::resources::Resources;
use crate::units::WHOLE;
use crate::{AllocationId, NodeId, QueueId};

/// A queue with a size, or the `default` queue of an allocation with one.
type Holder = (QueueId, Size);

impl Size {
    /// Returns the dimension in which a shortfall is shared, and the smallest step in it.
    fn measure(&self) -> (Dimension, u64) {
        if self.gpu.is_some_and(|gpu| gpu > 0) { (Dimension::Gpu, WHOLE) } else { (Dimension::Cpu, 1) }
    }

    fn amount(&self) -> u64 {
        self.measure().0.wanted(self).unwrap_or(0)
    }

    fn is_exactly(&self, held: Resources) -> bool {
        Dimension::ALL.into_iter().all(|dimension| dimension.wanted(self).is_none_or(|it| it == dimension.of(held)))
    }

    /// Returns the part of this size that goes with so much of its measure.
    fn cut_to(&self, amount: u64) -> Size {
        let cut = |stated: Option<u64>| stated.map(|stated| scale(stated, amount, self.amount()));
        Size { gpu: cut(self.gpu), cpu: cut(self.cpu), memory: cut(self.memory), model: self.model.clone() }
    }
}

/// Divides so many steps in proportion to what each wants. The odd ones go to those that hold the most, so that nothing
/// moves back and forth.
fn share_out(steps: u64, wanted_and_held: &[(u64, u64)]) -> Vec<u64> {
    let all_wanted: u64 = wanted_and_held.iter().map(|&(wanted, _)| wanted).sum();
    let steps = steps.min(all_wanted);
    let mut shares: Vec<u64> = wanted_and_held.iter().map(|&(wanted, _)| scale(wanted, steps, all_wanted)).collect();
    let mut order: Vec<usize> = (0..shares.len()).filter(|&at| shares[at] < wanted_and_held[at].0).collect();
    order.sort_by_key(|&at| wanted_and_held[at].1 <= shares[at]);
    let odd = steps - shares.iter().sum::<u64>();
    for &at in order.iter().take(odd as usize) {
        shares[at] += 1;
    }
    shares
}

impl Layout {
    /// Returns a copy in which the sizes that format 1 did not keep are filled in, where they can be known: `file` states
    /// what the owner has, or it has a part of a node that only a size could have given it.
    pub fn with_sizes_recalled(&self, file: Option<&ClusterSpec>) -> Layout {
        let mut layout = self.clone();
        let recall = |is_own: &dyn Fn(QueueId) -> bool, is_divided: bool, stated: Option<&Capacity>| {
            let slices = self.nodes.iter().flat_map(|node| {
                node.slices.iter().chain(&node.former_slices).map(move |slice| (&node.machine, slice))
            });
            let own = slices.filter(|(_, slice)| is_own(slice.queue)).map(|(machine, slice)| (machine, &slice.part));
            let mut held: Resources = own.clone().map(|(_, part)| part.size()).sum();
            let share =
                |(machine, part): (&Machine, &Part)| machine.size().part(part.size().gpu, machine.size().gpu.max(1));
            let in_proportion: Resources = own.clone().map(share).sum();
            let if_stated = |held: u64, usual: u64| (held.abs_diff(usual) > usual / 100).then_some(held);
            let models = BTreeSet::from_iter(own.map(|(machine, _)| machine.model.as_deref()));
            let model = models.first().copied().flatten().filter(|_| models.len() == 1).map(str::to_owned);
            let missing = self.nodes.iter().flat_map(|node| &node.missing_gpus);
            held.gpu += missing.filter(|(_, queue)| is_own(*queue)).count() as u64 * WHOLE;
            match stated {
                Some(Capacity::Size(size)) if size.measure().0.of(held) == size.amount() => Some(size.clone()),
                _ if !is_divided => None,
                _ if held.gpu > 0 => {
                    let (cpu, memory) =
                        (if_stated(held.cpu, in_proportion.cpu), if_stated(held.memory, in_proportion.memory));
                    Some(Size { gpu: Some(held.gpu), cpu, memory, model })
                }
                _ => Some(Size { cpu: Some(held.cpu), ..Size::default() }),
            }
        };
        let ever_owned = || self.nodes.iter().map(|node| (node, [&node.slices[..], &node.former_slices].concat()));
        for (id, allocation) in self.allocations() {
            let entry = file.and_then(|file| file.allocations.iter().find(|entry| entry.name == allocation.name));
            let is_inside = |queue: QueueId| self[queue].allocation == id;
            let is_divided = ever_owned().any(|(node, slices)| {
                let own = slices.iter().filter(|slice| is_inside(slice.queue)).map(|slice| slice.part.size());
                ![Resources::default(), node.machine.size()].contains(&own.sum())
            });
            if allocation.size.is_none() && !allocation.takes_new_nodes {
                layout[id].size = recall(&is_inside, is_divided, entry.and_then(|entry| entry.capacity.as_ref()));
            }
            for (id, queue) in self.queues_of(id).filter(|(_, row)| row.kind == QueueKind::Custom && row.size.is_none())
            {
                let mut entries = entry.into_iter().flat_map(|entry| entry.queues.iter().flatten());
                let stated = entries.find(|entry| entry.name == queue.name).and_then(|entry| entry.capacity.as_ref());
                let is_divided = ever_owned().any(|(_, slices)| {
                    slices.iter().any(|slice| slice.queue == id)
                        && slices.iter().any(|slice| slice.queue != id && is_inside(slice.queue))
                });
                layout[id].size = recall(&|other| other == id, is_divided, stated);
            }
        }
        layout
    }
}

impl Editor<'_> {
    /// Returns what each queue with a size holds.
    pub(super) fn holdings(&self) -> BTreeMap<QueueId, Resources> {
        let sized = self.layout.queues().filter(|(_, queue)| queue.size.is_some());
        sized.map(|(id, _)| (id, self.layout.queue_size(id))).collect()
    }

    /// Changes the size of each queue that an administrator has given to or taken from, without stating its size.
    pub(super) fn follow_transfers(&mut self) {
        for (id, before) in std::mem::take(&mut self.held_before) {
            let after = self.layout.queue_size(id);
            self.layout[id].size = self.layout[id].size.take().map(|size| size.changed_by(after, before));
        }
    }

    pub(super) fn keep_sizes_of_allocations(&mut self) {
        let sized = self.layout.allocations().filter_map(|(_, row)| Some((row.default_queue, row.size.clone()?)));
        let holders: Vec<Holder> = sized.collect();
        self.keep_sizes(holders, None);
    }

    pub(super) fn keep_sizes_of_queues(&mut self) {
        for id in Vec::from_iter(self.layout.allocations().map(|(id, _)| id)) {
            let sized = self.layout.queues_of(id).filter_map(|(id, queue)| Some((id, queue.size.clone()?)));
            let holders: Vec<Holder> = sized.collect();
            let default_queue = Some(self.layout[id].default_queue);
            if self.layout[id].node_pools.is_empty() {
                self.keep_sizes(holders.clone(), default_queue);
            } else {
                self.keep_sizes_on_demand(id, holders.clone());
            }
            for (queue, size) in holders {
                self.take_idle_part(queue, &size);
            }
        }
    }

    /// A queue that waits for nodes or for a device plugin makes do with what `default` leaves idle, if it has work.
    fn take_idle_part(&mut self, queue: QueueId, size: &Size) {
        let is_known = self.cell.layout().queues.get(queue.index()).is_some_and(|old| !old.retired);
        let Some((node, part)) = is_known.then(|| self.cell.idle_part_for(queue)).flatten() else { return };
        let source = Some(self.layout.allocation_of(queue).default_queue);
        let is_unmoved = self.layout[node].slices == self.cell.layout()[node].slices;
        if is_unmoved && size.beyond(self.layout.queue_size(queue)).gpu >= part.size().gpu {
            self.layout.hand_over(node, source, Some(queue), &part);
        }
    }

    /// Takes from those with sizes the nodes that have been deleted, and stay only for the work that may be left on them.
    pub(super) fn leave_gone_nodes(&mut self) {
        for node in Vec::from_iter(self.layout.node_ids().filter(|&node| self.is_gone(node))) {
            for Slice { queue, .. } in self.layout[node].slices.clone() {
                let allocation = self.layout.allocation_of(queue);
                let heir = allocation.size.is_none().then_some(allocation.default_queue);
                let row = &self.layout[queue];
                if row.size.is_some() || allocation.size.is_some() && row.kind == QueueKind::Default {
                    self.layout.hand_over_all(node, Some(queue), heir);
                }
            }
        }
    }

    /// Those with sizes are made whole from any nodes, so one that comes back owes them nothing.
    pub(super) fn forget_former_slices(&mut self) {
        let Layout { nodes, queues, allocations, .. } = &mut self.layout;
        let has_size = |queue: &Queue| {
            queue.size.is_some()
                || queue.kind == QueueKind::Default && allocations[queue.allocation.index()].size.is_some()
        };
        for node in nodes {
            node.former_slices.retain(|slice| !has_size(&queues[slice.queue.index()]));
        }
    }

    pub(super) fn is_gone(&self, node: NodeId) -> bool {
        node.index() < self.cell.layout().nodes.len()
            && !self.cell.layout()[node].retired
            && self.cell.status(node).is_gone
    }

    /// Returns what counts towards a size. A node that reports no GPU at all is waiting for its device plugin.
    fn counted(&self, holder: QueueId, size: &Size, source: Owner) -> Resources {
        let layout = &self.layout;
        let is_own = |queue: QueueId| {
            queue == holder || source.is_none() && layout[queue].allocation == layout[holder].allocation
        };
        let awaited =
            layout.nodes().filter(|(_, node)| node.machine.gpus == 0).flat_map(|(_, node)| &node.missing_gpus);
        let gpu = awaited.filter(|(_, queue)| is_own(*queue)).count() as u64 * WHOLE;
        let held = self.held(holder, source);
        held + Resources { gpu: gpu.min(size.beyond(held).gpu), ..Resources::default() }
    }

    /// Makes holders whole from `source`. Those that want the same kind of capacity share a shortfall in proportion.
    fn keep_sizes(&mut self, holders: Vec<Holder>, source: Owner) {
        let mut kinds: BTreeMap<_, Vec<Holder>> = BTreeMap::new();
        for (queue, size) in holders {
            let region = self.layout.allocation_of(queue).region.clone();
            // Those that name a model have less to choose from, and go first.
            kinds
                .entry((size.model.is_none(), size.model.clone(), size.measure().1, region))
                .or_default()
                .push((queue, size));
        }
        for holders in kinds.into_values() {
            if holders.iter().all(|(queue, size)| size.is_exactly(self.counted(*queue, size, source))) {
                continue;
            }
            let (dimension, step) = holders[0].1.measure();
            let steps = |(queue, size): &Holder| {
                (size.amount() / step, dimension.of(self.counted(*queue, size, source)) / step)
            };
            let wanted_and_held: Vec<(u64, u64)> = holders.iter().map(steps).collect();
            let spare = self.spare(holders[0].0, source, &holders[0].1, dimension) / step;
            let shares =
                share_out(spare + wanted_and_held.iter().map(|&(_, held)| held).sum::<u64>(), &wanted_and_held);
            let target = |((queue, size), share): (&Holder, u64)| {
                let awaited = self.counted(*queue, size, source) - self.held(*queue, source);
                let size = if share * step < size.amount() { size.cut_to(share * step) } else { size.clone() };
                (*queue, size.changed_by(Resources::default(), awaited))
            };
            let mut targets: Vec<Holder> = holders.iter().zip(shares).map(target).collect();
            let will_grow = |(queue, size): &&Holder| size.amount() > dimension.of(self.held(*queue, source));
            let growing: Vec<QueueId> = targets.iter().filter(will_grow).map(|&(queue, _)| queue).collect();
            targets.sort_by_key(|(_, size)| Reverse(size.amount()));
            for (queue, size) in &targets {
                self.approach(*queue, source, size, false);
            }
            // The scraps of a shortfall would leave a queue with no whole node for its largest jobs.
            for queue in growing.into_iter().filter(|_| source.is_some() && dimension == Dimension::Gpu) {
                let is_scrap = |&(node, part): &(NodeId, &Part)| {
                    let whole = self.layout[node].machine.size().gpu;
                    let is_within_size = targets.iter().any(|(own, size)| *own == queue && size.amount() >= whole);
                    !part.gpus.is_empty() && part.size().gpu < whole && is_within_size
                };
                for node in Vec::from_iter(self.layout.parts(queue).filter(is_scrap).map(|(node, _)| node)) {
                    self.layout.hand_over_all(node, Some(queue), source);
                }
            }
            for (queue, size) in &targets {
                self.approach(*queue, source, size, true);
            }
        }
    }

    /// Where nodes come on demand, a queue has its size only as far as its jobs need it. New nodes, and idle ones that no
    /// job waits for, go to the queues that ask.
    fn keep_sizes_on_demand(&mut self, id: AllocationId, holders: Vec<Holder>) {
        let default_queue = Some(self.layout[id].default_queue);
        let mut asks = self.cell.growth().asks;
        asks.retain(|ask| !ask.is_met && self.layout[ask.queue].allocation == id && !self.layout[ask.queue].retired);
        for node in self.layout.node_ids() {
            let row = self.layout[node].clone();
            let is_inside = row.slices.iter().all(|slice| self.layout[slice.queue].allocation == id);
            let was_owned = self.cell.layout().nodes.get(node.index()).is_some_and(|old| !old.slices.is_empty());
            if row.slices.is_empty() || !is_inside || was_owned && !self.cell.is_spare(node) {
                continue;
            }
            if let Some(at) = asks.iter().position(|ask| ask.pool.has(&row.machine)) {
                let asker = asks.remove(at).queue;
                for slice in &row.slices {
                    self.layout.hand_over_all(node, Some(slice.queue), Some(asker));
                }
            }
        }
        for (queue, size) in holders {
            self.approach(queue, default_queue, &size, false);
        }
    }
}
