//! The planner walks each line and proposes transactions. It changes the cell only through a [`Committer`].

mod advance;
mod evict;
mod pass;
mod placing;
mod pool;
mod prefilter;
mod promises;
mod propose;
mod relief;
mod replica;
mod reserve;
mod shard;
mod victims;
mod views;
mod walk;

use std::collections::BTreeSet;

pub use self::pool::PlannerPool;
pub use self::replica::{PlannerUpdate, Replica};
pub use self::shard::Shard;
pub use self::views::Horizon;
use self::views::Views;
use crate::cell::{Cell, Conflict, Dirty, ShadowTimes, Transaction};
use crate::index::RoomIndex;
use crate::layout::QueueKind;
use crate::{QueueId, Time};

/// Where a planner reads the cell and sends its transactions.
pub trait Committer {
    fn cell(&self) -> &Cell;
    fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict>;

    /// Planning stops once this is true, and its next run goes on from there.
    fn has_enough(&self) -> bool {
        false
    }
}

impl Committer for Cell {
    fn cell(&self) -> &Cell {
        self
    }

    fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        Cell::commit(self, now, transaction)
    }
}

/// Holds only caches, so a new planner decides just as an old one would.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    shard: Shard,
    dirty_seen: u64,
    views: Views,
    shadow_times: ShadowTimes,
    shadow_times_at: Time,
    /// Queues where something may now start. Shared ones sort last, so that owners take their room before borrowers.
    dirty_queues: BTreeSet<(bool, QueueId)>,
    conflicts: u64,
}

impl Planner {
    /// Plans until nothing changes.
    pub fn run(&mut self, committer: &mut impl Committer, now: Time) {
        self.follow(committer.cell(), now);
        while let Some(next) = self.dirty_queues.pop_first() {
            // Plain starts only take room, so they give those already passed over no new chance.
            if self.pass(committer, next.1, now) {
                self.dirty_queues.insert(next);
            } else {
                self.dirty_queues.remove(&next);
            }
            if committer.has_enough() {
                break;
            }
        }
        self.views.forget_intentions();
    }

    /// Plans one remit's jobs in every queue, whatever has been looked at before.
    pub fn run_for(&mut self, shard: Shard, cell: &mut Cell, now: Time) {
        self.dirty_queues.extend(cell.layout().queues().map(|(queue, row)| (row.kind == QueueKind::Shared, queue)));
        self.shard = shard;
        self.run(cell, now);
    }

    /// How many of its transactions have been turned down.
    pub fn conflicts(&self) -> u64 {
        self.conflicts
    }

    /// The room that a queue has, node by node.
    pub fn rooms(&mut self, cell: &Cell, queue: QueueId, horizon: Horizon, now: Time) -> &RoomIndex {
        self.follow(cell, now);
        self.views.rooms(cell, queue, horizon)
    }

    fn commit(&mut self, committer: &mut impl Committer, transaction: Transaction, now: Time) -> Result<(), Conflict> {
        let result = committer.commit(now, transaction);
        self.conflicts += u64::from(result.is_err());
        self.follow(committer.cell(), now);
        result
    }

    /// Catches up with what has changed in the cell.
    fn follow(&mut self, cell: &Cell, now: Time) {
        if (self.dirty_seen, self.shadow_times_at) == (cell.dirty_count(), now) {
            return;
        }
        self.shadow_times.clear();
        let layout = cell.layout();
        let mut mark_queue_dirty = |queue: QueueId| {
            let book = cell.queue(queue);
            if !book.line.front().is_empty() || !book.line.claimants().is_empty() || !book.reservers.is_empty() {
                self.dirty_queues.insert((layout[queue].kind == QueueKind::Shared, queue));
            }
        };
        match cell.dirty_since(self.dirty_seen) {
            None => {
                self.views = Views::default();
                layout.queues().for_each(|(queue, _)| mark_queue_dirty(queue));
            }
            Some(dirty) => dirty.for_each(|dirty| match dirty {
                Dirty::Node(node) => layout.queues_on(node).for_each(|queue| {
                    self.views.mark(queue, node);
                    self.views.unsettle_claims(cell, queue, node);
                    mark_queue_dirty(queue);
                }),
                Dirty::Delegated(..) => {}
                Dirty::Limits(allocation) => {
                    layout.queues_of(allocation).for_each(|(queue, _)| mark_queue_dirty(queue))
                }
                // What a base queue waits for bears on `shared-low`, and some of it may stand in `shared`.
                Dirty::Line(queue) => {
                    [queue].into_iter().chain(layout.allocation_of(queue).shared_queue).for_each(&mut mark_queue_dirty)
                }
            }),
        }
        (self.dirty_seen, self.shadow_times_at) = (cell.dirty_count(), now);
    }
}
