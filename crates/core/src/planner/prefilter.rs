//! Skips the shape groups that can do nothing: their jobs fit nowhere, and have no reason to reserve.

use smallvec::SmallVec;

use super::Horizon;
use super::views::Views;
use crate::cell::{Cell, ShapeGroupKey};
use crate::index::Class;
use crate::job::QueueKey;
use crate::{Priority, QueueId};

/// With no more shape groups than this, trying them all is quicker.
const FEW_SHAPE_GROUPS: usize = 4;

/// What the prefilter needs to know of one reservation.
struct Reserved<'a> {
    queue_key: QueueKey,
    relative_size: u64,
    /// The classes of the reserved nodes, as they would be if empty.
    kinds: SmallVec<[&'a Class; 2]>,
}

pub(super) struct Prefilter<'a> {
    cell: &'a Cell,
    queue: QueueId,
    allows_outranking: bool,
    reserved: Vec<Reserved<'a>>,
    /// The furthest horizon for the priority that was last asked about.
    horizon: Option<(Priority, Horizon)>,
}

impl<'a> Prefilter<'a> {
    pub fn new(cell: &'a Cell, queue: QueueId) -> Option<Prefilter<'a>> {
        let queue_state = cell.queue(queue);
        if queue_state.line.front().len() <= FEW_SHAPE_GROUPS || !cell.layout().backfills(queue) {
            return None;
        }
        let reserved = cell.reservers(queue).map(|owner| {
            let mut kinds: SmallVec<[&Class; 2]> = SmallVec::new();
            for class in owner
                .reserved_nodes()
                .iter()
                .filter_map(|reserved_node| queue_state.available.class_of(reserved_node.node))
            {
                if !kinds.iter().any(|&known| std::ptr::eq(known, class)) {
                    kinds.push(class);
                }
            }
            Reserved {
                queue_key: owner.queue_key(),
                relative_size: cell.relative_size(queue, &owner.spec.shape),
                kinds,
            }
        });
        let allows_outranking = cell.allows_outranking(queue);
        Some(Prefilter { cell, queue, allows_outranking, reserved: reserved.collect(), horizon: None })
    }

    /// Whether each of the shape group's jobs is sure to find no room and to make no reservation.
    pub fn drops(&mut self, views: &mut Views, earliest: QueueKey, shape_group: &ShapeGroupKey) -> bool {
        let cell = self.cell;
        let queue = self.queue;
        let shape = &*shape_group.shape;
        let covers = |owner: &&Reserved| {
            if self.allows_outranking && owner.queue_key.priority == earliest.priority {
                owner.relative_size >= cell.relative_size(queue, shape)
            } else {
                owner.queue_key < earliest
            }
        };
        let takes_a_worker = |class: &&Class| shape.groups.iter().any(|group| class.takes(shape, &group.demand));
        let is_covered = || self.reserved.iter().filter(covers).any(|owner| owner.kinds.iter().any(takes_a_worker));
        if shape_group.home == queue && (shape.has_node_constraints() || !is_covered()) {
            return false;
        }
        self.horizon.take_if(|(priority, _)| *priority != shape_group.priority);
        let (_, horizon) = *self
            .horizon
            .get_or_insert_with(|| (shape_group.priority, Horizon::furthest(cell, queue, shape_group.priority)));
        !views.takes_a_worker(cell, queue, horizon, earliest.job, shape)
    }
}
