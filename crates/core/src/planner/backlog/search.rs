//! Finding, in the order of the line, the shape groups that could do something. A group that fits nowhere, or only on
//! room that is reserved against it, and that has no reason to reserve, is passed over with all its like.

use std::cell::{LazyCell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Bound::{self, Excluded, Included};

use rustc_hash::FxHashMap;

use super::tree::Summary;
use super::{Backlog, Family, FamilyId};
use crate::cell::{Cell, Passer, Precedence, QueuePosition, QueuedJob};
use crate::index::RoomIndex;
use crate::job::QueueKey;
use crate::planner::promises::is_covered;
use crate::planner::{Horizon, Planner};
use crate::resources::{Resources, Shape};
use crate::{JobId, NodeId, QueueId, Time};

/// The next group of one family.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Next {
    position: QueuePosition,
    /// Whether it is known that this group could do something. Otherwise none before it can.
    could_act: bool,
    family: FamilyId,
}

/// One pass's merge of a queue's families.
#[derive(Default)]
pub(in crate::planner) struct Search {
    upcoming: BinaryHeap<Reverse<Next>>,
    reservers: Reservers,
    /// The cell's count of changes for which all this holds.
    as_of: Option<u64>,
}

/// The precedence of each reserver that has been asked about, since every family asks about the same few.
#[derive(Default)]
struct Reservers(RefCell<FxHashMap<JobId, Option<Precedence>>>);

impl Reservers {
    /// Returns `None` for a reservation that is not in force.
    fn precedence(&self, cell: &Cell, owner: QueuedJob) -> Option<Precedence> {
        let find = || cell.is_reserving(&owner).then(|| cell.precedence(owner));
        *self.0.borrow_mut().entry(owner.id).or_insert_with(find)
    }
}

impl Family {
    fn first_from(&self, from: Bound<QueueKey>) -> Option<QueueKey> {
        self.tree.find(from, &mut |_, _| true)
    }
}

impl Search {
    /// Returns the first group that could do something, unless it comes after `stop`. If the cell has changed since the
    /// last call, the search begins again at `cursor`.
    pub fn peek(
        &mut self,
        planner: &mut Planner,
        (cell, queue, now): (&Cell, QueueId, Time),
        cursor: Bound<QueueKey>,
        stop: Option<QueuePosition>,
    ) -> Option<QueuePosition> {
        let mut backlog = planner.backlogs.remove(&queue).unwrap_or_else(|| Backlog::new(cell, queue));
        if self.as_of.replace(cell.dirty_count()) != Some(cell.dirty_count()) {
            backlog.refresh(cell, queue);
            self.reservers.0.get_mut().clear();
            let mut heads = cell.heads(queue);
            let is_awake = |family: &Family| {
                family
                    .rests_since
                    .zip(family.nodes.as_ref())
                    .is_none_or(|(since, nodes)| planner.resting.has_changed(nodes, since))
            };
            let firsts = backlog.families.iter().filter(|(_, family)| is_awake(family)).filter_map(|(&id, family)| {
                let position = heads.position_by_rank(cell.queued(family.first_from(cursor)?.job, queue));
                Some(Reverse(Next { position, could_act: false, family: id }))
            });
            self.upcoming = firsts.collect();
        }
        let found = loop {
            let next = self.upcoming.peek().map(|next| next.0);
            let Some(next) = next.filter(|next| stop.is_none_or(|stop| next.position <= stop)) else { break None };
            if next.could_act {
                break Some(next.position);
            }
            self.upcoming.pop();
            let Backlog { families, heads, .. } = &mut backlog;
            let family = families.get_mut(&next.family).expect("a family goes only when the cell changes");
            let could_start = |first: QueueKey| cell.queue(queue).line.could_start(&heads[&first.job].key);
            let context = (cell, queue, now);
            if let Some(key) =
                first_that_could_act(planner, context, &self.reservers, family, next.position, could_start)
            {
                self.upcoming.push(Reverse(Next { position: next.position.with_key(key), could_act: true, ..next }));
            }
        };
        planner.backlogs.insert(queue, backlog);
        found
    }

    /// Moves on from the group that `peek` has just returned.
    pub fn advance(&mut self, backlog: &Backlog) {
        let Some(Reverse(Next { position, family, .. })) = self.upcoming.pop() else { return };
        if let Some(key) = backlog.families[&family].first_from(Excluded(position.queue_key())) {
            self.upcoming.push(Reverse(Next { position: position.with_key(key), could_act: false, family }));
        }
    }
}

/// Returns a family's first group from a position on that could start, evict or reserve. It leaves out reservers, which
/// a pass visits anyway.
fn first_that_could_act(
    planner: &mut Planner,
    (cell, queue, now): (&Cell, QueueId, Time),
    reservers: &Reservers,
    family: &mut Family,
    from: QueuePosition,
    could_start: impl Fn(QueueKey) -> bool,
) -> Option<QueueKey> {
    let job = cell.queued(from.job, queue);
    if cell.is_at_gpu_limit(job) {
        return None;
    }
    let Family { tree, probe, nodes, miss, common, .. } = family;
    let whole = tree.summary()?;
    let horizon = Horizon::furthest(cell, queue, job.priority);
    let rooms = &*planner.views.rooms(cell, queue, horizon);
    let nodes = nodes.as_deref();
    let known = miss.filter(|&(missed_at, least, _)| (missed_at, least) == (horizon, whole.least));
    let mut since = known.map_or(0, |(.., since)| since);
    let least = sized(probe, whole.least);
    let has_room = rooms.takes_since(&least.groups[0].demand, &mut since) && fits(cell, rooms, least, nodes, |_| true);
    *miss = Some((horizon, whole.least, since));

    let is_reserver = |first: QueueKey| cell.queue(queue).reservers.contains(&first);
    let shadow_times = RefCell::new(&mut planner.shadow_times);
    let mut could_act = |summary: Summary, is_single: bool| {
        if is_single && (is_reserver(summary.first) || !could_start(summary.first)) {
            return false;
        }
        let position = from.with_key(summary.first).max(from);
        // The size of the largest job, if none of its workers has more than this CPU and memory.
        let size = |[cpu, memory]: [u64; 2]| match &common.key.shape.groups[..] {
            [only] => cell.relative_size(queue, Resources { cpu, memory, ..only.demand.size }.times(only.workers)),
            _ => cell.relative_size(queue, common.key.shape.total()),
        };
        let largest = LazyCell::new(|| size(summary.most));
        let covers = |owner: QueuedJob| {
            reservers.precedence(cell, owner).is_some_and(|it| it.covers_from(position, || *largest))
        };
        if summary.may_reserve && !job.is_guest() && !is_covered(cell, queue, sized(probe, summary.most), nodes, covers)
        {
            return true;
        }
        let passer = Passer { priority: job.priority, until: now + summary.shortest, is_brief: common.key.is_brief };
        let bars = |owner: QueuedJob, node: NodeId| {
            // A job may be too large to be bound, but that matters only if it fits.
            let [cpu, memory] = summary.most;
            let fitting =
                || rooms.room(node).map_or([cpu, memory], |room| [cpu.min(room.cpu), memory.min(room.memory)]);
            owner.queue == queue
                && reservers.precedence(cell, owner).is_some_and(|it| it.binds_from(position, || size(fitting())))
                && !cell.lends_to(owner, passer, now, &mut shadow_times.borrow_mut())
        };
        // A shared job may use the other slices of a node.
        let is_open = |node: NodeId| {
            job.priority.is_shared() && cell.layout()[node].slices.len() > 1
                || !cell.reservations_on(node).any(|owner| bars(owner, node))
        };
        has_room && fits(cell, rooms, sized(probe, summary.least), nodes, is_open)
    };
    let found = tree.find(Included(from.queue_key()), &mut could_act);

    // Ranks and limits can end a reservation's cover with no change on any node.
    let depends_on_nodes_alone = common.owner.is_none() || family.groups == 1 && is_reserver(whole.first);
    let rests = found.is_none() && !has_room && from.queue_key() == whole.first && depends_on_nodes_alone;
    family.rests_since = rests.then_some(cell.dirty_count());
    found
}

fn sized(probe: &mut Shape, [cpu, memory]: [u64; 2]) -> &Shape {
    let size = &mut probe.groups[0].demand.size;
    size.cpu = cpu;
    size.memory = memory;
    probe
}

/// Whether a shape with one kind of worker fits on the open nodes. `nodes` lists those that it selects, if they are few.
fn fits(
    cell: &Cell,
    rooms: &RoomIndex,
    shape: &Shape,
    nodes: Option<&[NodeId]>,
    is_open: impl Fn(NodeId) -> bool,
) -> bool {
    let group = &shape.groups[0];
    let Some(nodes) = nodes else {
        let is_enough = group.workers == 1 || rooms.slots(&group.demand) >= group.workers.into();
        return is_enough
            && rooms.has_room(shape, &|node, demand| cell.layout().selected_by(shape)(node, demand) && is_open(node));
    };
    let slots = |&node: &NodeId| {
        let class = rooms.class_of(node).filter(|class| class.takes(&group.demand) && is_open(node));
        class.map_or(0, |class| u64::from(class.room.slots(&group.demand)))
    };
    nodes.iter().map(slots).sum::<u64>() >= group.workers.into()
}
