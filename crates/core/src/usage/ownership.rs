//! Which queue had what, over time.

use crate::layout::{Node, Part};
use crate::resources::Resources;
use crate::{NodeId, QueueId, Time};

/// A part of a node that belonged to a queue.
#[derive(Clone, Debug, PartialEq)]
pub struct BilledSlice {
    pub queue: QueueId,
    pub part: Part,
    /// What its GPUs count for in thousandths, if some of them are partial.
    pub gpu: Option<u64>,
}

impl BilledSlice {
    pub fn all_of(node: &Node) -> Vec<BilledSlice> {
        let slices = node.slices.iter().map(|slice| {
            let gpu = Some(node.machine.billed_gpus(&slice.part.gpus)).filter(|&gpu| gpu != slice.part.size().gpu);
            BilledSlice { queue: slice.queue, part: slice.part.clone(), gpu }
        });
        slices.collect()
    }

    fn size(&self) -> Resources {
        let size = self.part.size();
        Resources { gpu: self.gpu.unwrap_or(size.gpu), ..size }
    }
}

/// A series of values, each with the time from which it applied.
#[derive(Clone)]
struct Timeline<T>(Vec<(Time, T)>);

fn timeline<T>(all: &mut Vec<Timeline<T>>, index: usize) -> &mut Timeline<T> {
    if all.len() <= index {
        all.resize_with(index + 1, || Timeline(Vec::new()));
    }
    &mut all[index]
}

impl<T> Timeline<T> {
    /// Sets the value from `from` on. Values dated at or after `from` are dropped, since they lasted no time or were
    /// dated by a clock that ran ahead.
    fn set(&mut self, from: Time, value: T) {
        while self.0.pop_if(|(since, _)| *since >= from).is_some() {}
        self.0.push((from, value));
    }

    fn latest(&self) -> Option<&T> {
        self.0.last().map(|(_, value)| value)
    }

    fn between(&self, from: Time, to: Time) -> impl Iterator<Item = (&T, Time, Time)> {
        let later = &self.0[self.0.partition_point(|(since, _)| *since <= from).saturating_sub(1)..];
        let ends = later.iter().skip(1).map(|(since, _)| *since).chain([Time::NEVER]);
        let parts = later.iter().zip(ends).map(move |((since, value), end)| (value, from.max(*since), to.min(end)));
        parts.take_while(|(_, start, end)| start <= end)
    }
}

/// The history of how nodes were divided among queues.
#[derive(Clone, Default)]
pub struct Ownership {
    /// Each queue's size over time, indexed by queue.
    sizes: Vec<Timeline<Resources>>,
    /// Each node's slices over time, indexed by node.
    owners: Vec<Timeline<Vec<BilledSlice>>>,
}

impl Ownership {
    /// Records that a node has had these slices from `since` on. Calls must come oldest first.
    pub fn assign(&mut self, node: NodeId, since: Time, slices: Vec<BilledSlice>) {
        let owners = timeline(&mut self.owners, node.index());
        for slice in owners.latest().into_iter().flatten() {
            let sizes = timeline(&mut self.sizes, slice.queue.index());
            sizes.set(since, sizes.latest().copied().unwrap_or_default() - slice.size());
        }
        for slice in &slices {
            let sizes = timeline(&mut self.sizes, slice.queue.index());
            sizes.set(since, sizes.latest().copied().unwrap_or_default() + slice.size());
        }
        owners.set(since, slices);
    }

    pub(super) fn sizes(&self, from: Time, to: Time) -> impl Iterator<Item = (QueueId, Resources, (Time, Time))> {
        (0..).map(QueueId).zip(&self.sizes).flat_map(move |(queue, sizes)| {
            sizes.between(from, to).map(move |(size, start, end)| (queue, *size, (start, end)))
        })
    }

    pub(super) fn slices(
        &self,
        node: NodeId,
        from: Time,
        to: Time,
    ) -> impl Iterator<Item = (&BilledSlice, (Time, Time))> {
        let stretches = self.owners.get(node.index()).into_iter().flat_map(move |owners| owners.between(from, to));
        stretches.flat_map(|(slices, start, end)| slices.iter().map(move |slice| (slice, (start, end))))
    }
}
