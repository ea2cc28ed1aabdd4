//! A planner's indexes. Each is built when first asked for and then refreshed only for the nodes that changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rustc_hash::FxHashMap;

use super::reserve::ClearOrder;
use crate::cell::{Bid, Cell, Hold, HoldState};
use crate::index::RoomIndex;
use crate::placement::{self, Policy};
use crate::{NodeId, Priority, QueueId};

/// Which holds a view takes to be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Horizon {
    Now,
    /// Those that are stopping, the claims that a job of priority `by` may take over, and the running jobs that it
    /// may evict up to priority `up_to`.
    Soon {
        by: Priority,
        up_to: Option<Priority>,
    },
    /// All that a job of priority `by` may evict, and no others, even if they are stopping.
    Evicted {
        by: Priority,
    },
}

impl Horizon {
    pub fn clears(self, cell: &Cell, queue: QueueId, hold: &Hold) -> bool {
        let may_evict = |by| cell.may_evict((queue, by), (hold.queue, hold.priority));
        match self {
            Horizon::Now => false,
            Horizon::Soon { .. } if hold.state == HoldState::Stopping => true,
            Horizon::Soon { by, up_to } => (hold.is_claim() || Some(hold.priority) <= up_to) && may_evict(by),
            Horizon::Evicted { by } => may_evict(by),
        }
    }

    /// The horizons that could differ for a job, from doing no harm to doing the most.
    pub fn ladder(cell: &Cell, job: Bid) -> impl DoubleEndedIterator<Item = Horizon> + Clone {
        let (book, by) = (cell.queue(job.queue), job.priority);
        let preempts = cell.layout().allocation_of(job.queue).has_queues();
        let lower = Priority::ALL.into_iter().filter(move |&priority| priority < by && book.has_running(priority));
        let steps = book.is_in_flux().then_some(None).into_iter().chain(lower.map(Some));
        [Horizon::Now].into_iter().chain(steps.filter(move |_| preempts).map(move |up_to| Horizon::Soon { by, up_to }))
    }

    pub fn furthest(cell: &Cell, job: Bid) -> Horizon {
        Horizon::ladder(cell, job).next_back().unwrap_or(Horizon::Now)
    }
}

/// Something kept about each node of a queue, with the nodes for which it is out of date.
#[derive(Clone, Debug)]
struct Followed<T> {
    index: T,
    stale: Vec<NodeId>,
}

impl<T: Default> Followed<T> {
    fn new(cell: &Cell, queue: QueueId) -> Self {
        let nodes = cell.queue(queue).capacity.classes().flat_map(|(_, nodes)| nodes);
        Followed { index: T::default(), stale: nodes.copied().collect() }
    }

    fn mark(&mut self, node: NodeId) {
        if self.stale.last() == Some(&node) {
            return;
        }
        // An index that nobody asks for must not grow without bound.
        if self.stale.len() == self.stale.capacity() && self.stale.len() >= 1024 {
            self.stale = self.stale.iter().collect::<BTreeSet<_>>().into_iter().copied().collect();
            self.stale.reserve(self.stale.len());
        }
        self.stale.push(node);
    }

    fn refresh(&mut self, update: impl Fn(&mut T, NodeId)) -> &mut T {
        self.stale.sort_unstable();
        self.stale.dedup();
        self.stale.drain(..).for_each(|node| update(&mut self.index, node));
        &mut self.index
    }
}

#[derive(Clone, Debug, Default)]
struct QueueViews {
    rooms: BTreeMap<Horizon, Followed<RoomIndex>>,
    clear_order: Option<Followed<ClearOrder>>,
    placer: Placer,
}

/// The queue's placement policy, made when first needed. It holds only caches, so a copy starts without them.
#[derive(Default)]
struct Placer(Option<Box<dyn Policy>>);

impl Clone for Placer {
    fn clone(&self) -> Placer {
        Placer(None)
    }
}

impl fmt::Debug for Placer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Placer")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Views(FxHashMap<QueueId, QueueViews>);

impl Views {
    pub fn mark(&mut self, queue: QueueId, node: NodeId) {
        if let Some(views) = self.0.get_mut(&queue) {
            views.rooms.values_mut().for_each(|view| view.mark(node));
            views.clear_order.iter_mut().for_each(|order| order.mark(node));
        }
    }

    /// Whoever alters the index for a trial must [`mark`](Self::mark) those nodes afterwards.
    pub fn rooms(&mut self, cell: &Cell, queue: QueueId, horizon: Horizon) -> &mut RoomIndex {
        refreshed(&mut self.0.entry(queue).or_default().rooms, cell, queue, horizon)
    }

    /// The room that is free now, and the policy that chooses among it.
    pub fn free_rooms(&mut self, cell: &Cell, queue: QueueId) -> (&mut RoomIndex, &mut dyn Policy) {
        let QueueViews { rooms, placer, .. } = self.0.entry(queue).or_default();
        let make = || placement::by_name(cell.layout().placement(queue)).expect("checked when the layout was made")();
        (refreshed(rooms, cell, queue, Horizon::Now), &mut **placer.0.get_or_insert_with(make))
    }

    pub fn clear_order(&mut self, cell: &Cell, queue: QueueId) -> &ClearOrder {
        let order = self.0.entry(queue).or_default().clear_order.get_or_insert_with(|| Followed::new(cell, queue));
        order.refresh(|order, node| order.update(cell, queue, node))
    }
}

fn refreshed<'a>(
    views: &'a mut BTreeMap<Horizon, Followed<RoomIndex>>,
    cell: &Cell,
    queue: QueueId,
    horizon: Horizon,
) -> &'a mut RoomIndex {
    views.entry(horizon).or_insert_with(|| Followed::new(cell, queue)).refresh(|index, node| {
        let room = cell.room(node, queue, &[], |hold| horizon.clears(cell, queue, hold));
        index.set(node, &cell.layout()[node].machine.model, room);
    })
}
