//! A planner's indexes. Each is built when first asked for and then refreshed only for the nodes that changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::promises::is_sound;
use super::reserve::ClearOrder;
use crate::cell::{Assignment, AssignmentState, Cell, QueuedJob};
use crate::index::{RoomIndex, Serial};
use crate::policy::placement::{self, Placer};
use crate::resources::Shape;
use crate::{JobId, NodeId, Priority, QueueId};

/// Which assignments a view of a queue's room counts as gone. The further the horizon, the more a job must evict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Horizon {
    /// Nothing is gone, so only free room counts.
    Now,
    /// Gone are the workers that are stopping, the claims that a job of priority `by` may take over, and the running
    /// jobs that it may evict up to priority `up_to`.
    Soon { by: Priority, up_to: Option<Priority> },
    /// Gone is all that a job of priority `by` may evict, and nothing else, even if it is stopping.
    Evicted { by: Priority },
}

impl Horizon {
    /// Whether this horizon counts an assignment as gone.
    pub fn clears(self, cell: &Cell, queue: QueueId, assignment: &Assignment) -> bool {
        let may_evict = |by| cell.may_evict((queue, by), (assignment.queue, assignment.priority));
        match self {
            Horizon::Now => false,
            Horizon::Soon { .. } if assignment.state == AssignmentState::Stopping => true,
            Horizon::Soon { by, up_to } => {
                (assignment.is_claim() || Some(assignment.priority) <= up_to) && may_evict(by)
            }
            Horizon::Evicted { by } => may_evict(by),
        }
    }

    /// Returns the horizons that could differ for a job of priority `by`, from doing no harm to doing the most.
    pub fn ladder(cell: &Cell, queue: QueueId, by: Priority) -> impl DoubleEndedIterator<Item = Horizon> + Clone {
        let queue_state = cell.queue(queue);
        let preempts = cell.layout().allocation_of(queue).has_queues();
        let lower =
            Priority::ALL.into_iter().filter(move |&priority| priority < by && queue_state.has_running(priority));
        let steps = queue_state.is_in_flux().then_some(None).into_iter().chain(lower.map(Some));
        [Horizon::Now].into_iter().chain(steps.filter(move |_| preempts).map(move |up_to| Horizon::Soon { by, up_to }))
    }

    /// Returns the horizon at which a job of priority `by` has the most room.
    pub fn furthest(cell: &Cell, queue: QueueId, by: Priority) -> Horizon {
        Horizon::ladder(cell, queue, by).next_back().unwrap_or(Horizon::Now)
    }
}

/// An index over a queue's nodes, with the nodes for which it is out of date.
#[derive(Clone, Debug)]
struct NodeIndex<T> {
    index: T,
    stale: Vec<NodeId>,
}

impl<T: Default> NodeIndex<T> {
    fn new(cell: &Cell, queue: QueueId) -> Self {
        let nodes = cell.queue(queue).capacity.classes().flat_map(|(_, nodes)| nodes);
        NodeIndex { index: T::default(), stale: nodes.copied().collect() }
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
        for node in self.stale.drain(..) {
            update(&mut self.index, node);
        }
        &mut self.index
    }
}

const MISSES_KEPT: usize = 1 << 16;

#[derive(Clone, Debug, Default)]
struct Rooms {
    index: RoomIndex,
    /// For a job that fitted nowhere, the serial of the first class that has not been checked. Only classes that have
    /// appeared since need be checked again.
    misses: FxHashMap<JobId, (Arc<Shape>, Serial)>,
}

#[derive(Clone, Debug, Default)]
struct QueueViews {
    settled_claims: FxHashSet<JobId>,
    /// The version of the available nodes at which all reservations were last found sound.
    reservations_sound_at: Option<u64>,
    rooms: BTreeMap<Horizon, NodeIndex<Rooms>>,
    clear_order: Option<NodeIndex<ClearOrder>>,
    placer: OwnPlacer,
}

/// The queue's placement policy, made when first needed. It holds only caches, so a copy starts without them.
#[derive(Default)]
struct OwnPlacer(Option<Placer>);

impl Clone for OwnPlacer {
    fn clone(&self) -> OwnPlacer {
        OwnPlacer(None)
    }
}

impl fmt::Debug for OwnPlacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Placer")
    }
}

/// A planner's cached indexes of each queue's room.
#[derive(Clone, Debug, Default)]
pub struct Views {
    queues: FxHashMap<QueueId, QueueViews>,
    /// The queues whose placers have been asked in this run.
    asked: Vec<QueueId>,
}

impl Views {
    /// Marks a node as stale in each of a queue's indexes.
    pub fn mark(&mut self, queue: QueueId, node: NodeId) {
        if let Some(views) = self.queues.get_mut(&queue) {
            for view in views.rooms.values_mut() {
                view.mark(node);
            }
            if let Some(order) = &mut views.clear_order {
                order.mark(node);
            }
        }
    }

    /// Returns a queue's room at a horizon. A caller that alters it for a trial must [`mark`](Self::mark) those nodes
    /// afterwards.
    pub fn rooms(&mut self, cell: &Cell, queue: QueueId, horizon: Horizon) -> &mut RoomIndex {
        &mut refreshed(&mut self.queues.entry(queue).or_default().rooms, cell, queue, horizon).index
    }

    /// Whether any node has room for a worker of the job's first group, whatever its labels.
    pub fn takes_a_worker(&mut self, cell: &Cell, job: QueuedJob, horizon: Horizon) -> bool {
        let views = self.queues.entry(job.queue).or_default();
        let Rooms { index, misses } = refreshed(&mut views.rooms, cell, job.queue, horizon);
        let shape = &job.spec.shape;
        let demand = &shape.groups[0].demand;
        if index.greatest_reach() < Some(demand.size.gpu) {
            return false;
        }
        // A waiting job's size can be changed.
        let miss = misses.get(&job.id).filter(|(missed, _)| Arc::ptr_eq(missed, shape));
        let mut since = miss.map_or(0, |&(_, since)| since);
        let takes = index.takes_since(demand, &mut since);
        if !takes {
            if misses.len() == MISSES_KEPT {
                misses.clear();
            }
            misses.insert(job.id, (shape.clone(), since));
        }
        takes
    }

    /// Whether all of a job's workers fit at once, ignoring reservations.
    pub fn has_room(&mut self, cell: &Cell, job: QueuedJob, horizon: Horizon) -> bool {
        if !self.takes_a_worker(cell, job, horizon) {
            return false;
        }
        let shape = &job.spec.shape;
        match &shape.groups[..] {
            [group] if !shape.has_node_constraints() => {
                group.workers == 1 || self.rooms(cell, job.queue, horizon).slots(&group.demand) >= group.workers.into()
            }
            _ => {
                cell.network().has_room(self.rooms(cell, job.queue, horizon), shape, &cell.layout().selected_by(shape))
            }
        }
    }

    /// Whether every job of a queue could still use all the nodes that it has reserved. Only a change in the queue's
    /// available nodes can undo that, since a reservation is checked when it is made.
    pub fn are_reservations_sound(&mut self, cell: &Cell, queue: QueueId) -> bool {
        let queue_state = cell.queue(queue);
        let version = Some(queue_state.available.version());
        let sound_at = &mut self.queues.entry(queue).or_default().reservations_sound_at;
        let mut reservers = queue_state.reservers.iter().map(|queue_key| cell[queue_key.job].in_own_queue());
        if *sound_at != version && reservers.all(|job| is_sound(cell, job)) {
            *sound_at = version;
        }
        *sound_at == version
    }

    /// Checks the reservations of a node again, since their jobs' rules may have changed.
    pub fn review_reservations(&mut self, cell: &Cell, node: NodeId) {
        for owner in cell.reservations_on(node) {
            let reserved_nodes = owner.reserved_nodes();
            let at = reserved_nodes.binary_search_by_key(&node, |reserved_node| reserved_node.node);
            if !at.is_ok_and(|at| cell.reserved_node_is_usable(owner, &reserved_nodes[at])) {
                self.queues.entry(owner.queue).or_default().reservations_sound_at = None;
            }
        }
    }

    /// Returns the settled claimants: those that were found to have no room yet, and whose nodes have not changed
    /// since.
    pub fn settled_claims(&mut self, cell: &Cell, queue: QueueId) -> &mut FxHashSet<JobId> {
        let settled = &mut self.queues.entry(queue).or_default().settled_claims;
        if !settled.is_empty() && settled.len() > 2 * cell.queue(queue).line.claimants().len() {
            settled.clear();
        }
        settled
    }

    pub fn unsettle_claims(&mut self, cell: &Cell, queue: QueueId, node: NodeId) {
        if let Some(views) = self.queues.get_mut(&queue).filter(|views| !views.settled_claims.is_empty()) {
            for claim in cell.assignments(node).iter().filter(|assignment| assignment.is_claim()) {
                views.settled_claims.remove(&claim.job);
            }
        }
    }

    /// The room that is free now, and the policy that chooses among it.
    pub fn free_rooms(&mut self, cell: &Cell, queue: QueueId) -> (&mut RoomIndex, &mut Placer) {
        if !self.asked.contains(&queue) {
            self.asked.push(queue);
        }
        let QueueViews { rooms, placer, .. } = self.queues.entry(queue).or_default();
        let make = || placement::by_name(cell.layout().placement(queue)).expect("checked when the layout was made");
        (&mut refreshed(rooms, cell, queue, Horizon::Now).index, placer.0.get_or_insert_with(make))
    }

    /// Has each scorer that was asked in this run forget the places that it meant for jobs in the run.
    pub fn reset_scorers(&mut self) {
        for queue in self.asked.drain(..) {
            if let Some(Placer::ByNode(scorer)) = self.queues.get_mut(&queue).and_then(|views| views.placer.0.as_mut())
            {
                scorer.forget();
            }
        }
    }

    pub fn clear_order(&mut self, cell: &Cell, queue: QueueId) -> &ClearOrder {
        let order =
            self.queues.entry(queue).or_default().clear_order.get_or_insert_with(|| NodeIndex::new(cell, queue));
        order.refresh(|order, node| order.update(cell, queue, node))
    }
}

fn refreshed<'a>(
    views: &'a mut BTreeMap<Horizon, NodeIndex<Rooms>>,
    cell: &Cell,
    queue: QueueId,
    horizon: Horizon,
) -> &'a mut Rooms {
    views.entry(horizon).or_insert_with(|| NodeIndex::new(cell, queue)).refresh(|rooms, node| {
        let room = cell.room(node, queue, &[], |assignment| horizon.clears(cell, queue, assignment));
        rooms.index.set(node, &cell.layout()[node].machine.model, room);
    })
}
