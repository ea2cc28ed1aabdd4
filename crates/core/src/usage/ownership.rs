//! Which queue had what, over time.

use crate::layout::{Layout, Slice};
use crate::resources::Resources;
use crate::{NodeId, QueueId, Time};

/// Values, each with the moment from which it held.
#[derive(Clone)]
struct Timeline<T>(Vec<(Time, T)>);

impl<T: PartialEq + Clone> Timeline<T> {
    fn set(&mut self, from: Time, value: &T) {
        if self.0.last().is_none_or(|(_, last)| last != value) {
            self.0.push((from, value.clone()));
        }
    }

    fn between(&self, from: Time, to: Time) -> impl Iterator<Item = (&T, Time, Time)> {
        let later = &self.0[self.0.partition_point(|(since, _)| *since <= from).saturating_sub(1)..];
        let ends = later.iter().skip(1).map(|(since, _)| *since).chain([Time::NEVER]);
        let parts = later.iter().zip(ends).map(move |((since, value), end)| (value, from.max(*since), to.min(end)));
        parts.take_while(|(_, start, end)| start <= end)
    }
}

#[derive(Clone, Default)]
pub struct Ownership {
    /// By queue.
    sizes: Vec<Timeline<Resources>>,
    /// By node.
    owners: Vec<Timeline<Vec<Slice>>>,
}

impl Ownership {
    /// Oldest first.
    pub fn see_layout(&mut self, since: Time, layout: &Layout) {
        self.owners.resize(layout.nodes.len(), Timeline(Vec::new()));
        self.sizes.resize(layout.queues.len(), Timeline(Vec::new()));
        let mut sizes = vec![Resources::default(); layout.queues.len()];
        for (owners, node) in self.owners.iter_mut().zip(&layout.nodes) {
            node.slices.iter().for_each(|it| sizes[it.queue.index()] = sizes[it.queue.index()] + it.part.size());
            owners.set(since, &node.slices);
        }
        self.sizes.iter_mut().zip(&sizes).for_each(|(timeline, size)| timeline.set(since, size));
    }

    pub(super) fn sizes(&self, from: Time, to: Time) -> impl Iterator<Item = (QueueId, Resources, (Time, Time))> {
        (0..).map(QueueId).zip(&self.sizes).flat_map(move |(queue, sizes)| {
            sizes.between(from, to).map(move |(size, start, end)| (queue, *size, (start, end)))
        })
    }

    pub(super) fn slices(&self, node: NodeId, from: Time, to: Time) -> impl Iterator<Item = (&Slice, (Time, Time))> {
        let stretches = self.owners.get(node.index()).into_iter().flat_map(move |owners| owners.between(from, to));
        stretches.flat_map(|(slices, start, end)| slices.iter().map(move |slice| (slice, (start, end))))
    }
}
