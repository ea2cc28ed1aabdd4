//! The planner walks each queue's line and proposes transactions. It changes the cell only through a [`Committer`].
//! Start reading at `pass.rs`, which has the main loop and explains the terms.

mod advance;
mod backlog;
mod devices;
mod evict;
mod pass;
mod placing;
mod pool;
mod promises;
mod propose;
mod relief;
mod replica;
mod reserve;
mod resting;
mod shard;
mod victims;
mod views;
mod walk;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use self::backlog::Backlog;
pub use self::pool::PlannerPool;
pub use self::replica::{PlannerUpdate, Replica};
use self::reserve::ReservedRanks;
use self::resting::Resting;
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

    /// Whether planning should stop for now. The next run goes on from there.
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

/// The cell, for a run that is to end when its time is up.
pub(crate) struct Turn<'a> {
    pub cell: &'a mut Cell,
    pub now: Time,
    pub is_time_up: &'a dyn Fn() -> bool,
    pub commits: usize,
}

/// The next run walks the line from its front again, so each must get some way.
const COMMITS_IN_ANY_TURN: usize = 32;

impl Committer for Turn<'_> {
    fn cell(&self) -> &Cell {
        self.cell
    }

    fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        self.cell.commit(now, transaction).inspect(|()| self.commits += 1)
    }

    fn has_enough(&self) -> bool {
        // A job that is about to expire has no later turn.
        self.commits >= COMMITS_IN_ANY_TURN && (self.is_time_up)() && self.cell.expiring_at(self.now).is_none()
    }
}

/// Decides which waiting jobs start, and where. It holds only caches, so a new planner decides just as an old one
/// would.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    shard: Shard,
    /// The cell's [`dirty_count`](Cell::dirty_count) when the planner last caught up with it.
    dirty_seen: u64,
    views: Views,
    /// The index of each line that has many shape groups.
    backlogs: FxHashMap<QueueId, Backlog>,
    resting: Resting,
    reserved_ranks: ReservedRanks,
    shadow_times: ShadowTimes,
    shadow_times_at: Time,
    /// The queues where something may now start, each with whether it is a `shared` queue. Those sort last, so that
    /// owners take their room before borrowers.
    dirty_queues: BTreeSet<(bool, QueueId)>,
    /// The queue in which the last run was cut short. The queues after it go first, so that it cannot keep them waiting.
    cut_short_in: Option<QueueId>,
    conflicts: u64,
}

impl Planner {
    /// Plans until nothing changes, or the committer has enough. Returns whether nothing is left to do.
    pub fn run(&mut self, committer: &mut impl Committer, now: Time) -> bool {
        self.follow(committer.cell(), now);
        while let Some(next) = self.take_dirty_queue() {
            // Plain starts only take room, so they give the jobs already passed over no new chance.
            if self.pass(committer, next.1, now) {
                self.dirty_queues.insert(next);
            } else {
                self.dirty_queues.remove(&next);
            }
            if committer.has_enough() {
                self.cut_short_in = Some(next.1);
                break;
            }
        }
        self.views.reset_scorers();
        self.dirty_queues.is_empty()
    }

    fn take_dirty_queue(&mut self) -> Option<(bool, QueueId)> {
        let later = |last| self.dirty_queues.iter().copied().find(|&(is_shared, queue)| !is_shared && queue > last);
        match self.cut_short_in.and_then(later) {
            Some(next) => self.dirty_queues.take(&next),
            None => {
                self.cut_short_in = None;
                self.dirty_queues.pop_first()
            }
        }
    }

    /// Plans one shard's jobs in every queue, whatever has been looked at before.
    pub fn run_for(&mut self, shard: Shard, cell: &mut Cell, now: Time) {
        self.dirty_queues.extend(cell.layout().queues().map(|(queue, row)| (row.kind == QueueKind::Shared, queue)));
        self.shard = shard;
        self.run(cell, now);
    }

    /// Returns how many of this planner's transactions have been turned down.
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
        if result.is_err() {
            self.conflicts += 1;
        }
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
            let queue_state = cell.queue(queue);
            if !queue_state.line.front().is_empty()
                || !queue_state.line.claimants().is_empty()
                || !queue_state.reservers.is_empty()
            {
                self.dirty_queues.insert((layout[queue].kind == QueueKind::Shared, queue));
            }
        };
        // A base queue's waiting jobs affect `shared-low`, and some of them may be guests in `shared`.
        let with_shared = |queue: QueueId| [queue].into_iter().chain(layout.allocation_of(queue).shared_queue);
        match cell.dirty_since(self.dirty_seen) {
            None => {
                self.views = Views::default();
                self.backlogs.clear();
                self.resting = Resting::default();
                self.reserved_ranks = ReservedRanks::default();
                for (queue, _) in layout.queues() {
                    mark_queue_dirty(queue);
                }
            }
            Some(entries) => {
                for dirty in entries {
                    match dirty {
                        Dirty::Node(node) => {
                            self.resting.mark(cell, node);
                            for queue in layout.queues_on(node) {
                                self.views.mark(queue, node);
                                self.views.unsettle_claims(cell, queue, node);
                                mark_queue_dirty(queue);
                            }
                        }
                        Dirty::Reserved(node) => {
                            self.resting.mark(cell, node);
                            self.views.review_reservations(cell, node);
                        }
                        Dirty::Delegated(..) => {}
                        Dirty::Limits(allocation) => {
                            for (queue, _) in layout.queues_of(allocation) {
                                mark_queue_dirty(queue);
                            }
                        }
                        Dirty::Line(queue) => {
                            for queue in with_shared(queue) {
                                mark_queue_dirty(queue);
                            }
                        }
                        Dirty::Waiting(queue, job) => {
                            self.resting.forget(job);
                            self.reserved_ranks.forget(job);
                            for queue in with_shared(queue) {
                                mark_queue_dirty(queue);
                                if cell.queue(queue).line.front().is_empty() {
                                    self.backlogs.remove(&queue);
                                } else if let Some(backlog) = self.backlogs.get_mut(&queue) {
                                    backlog.mark(job);
                                }
                            }
                        }
                    }
                }
            }
        }
        self.dirty_seen = cell.dirty_count();
        self.shadow_times_at = now;
    }
}
