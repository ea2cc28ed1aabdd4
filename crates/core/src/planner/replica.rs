//! A planner with a private copy of the cell, which changes for good only by following the master's feed.

use std::sync::Arc;

use super::{Committer, Planner, Shard};
use crate::Time;
use crate::cell::{Action, Cell, Change, Conflict, Saved, Transaction};

/// Proposals go stale while they wait to be sent, so batches are bounded. A gang's proposal takes long to find, so it
/// ends its batch.
const PROPOSALS_AT_ONCE: usize = 256;

pub(super) type Changes = Arc<[(Time, Change)]>;

/// What a planner must know to catch up.
pub struct PlannerUpdate {
    /// A new copy of the cell, which replaces the planner's.
    pub(super) snapshot: Option<Box<Saved>>,
    pub(super) changes: Vec<Changes>,
    pub(super) now: Time,
}

/// A planner and its private copy of the cell.
pub struct Replica {
    cell: Cell,
    planner: Planner,
    shard: Shard,
}

/// Commits to the copy, so that each proposal allows for the ones before it.
struct Draft<'a> {
    cell: &'a mut Cell,
    proposals: Vec<Transaction>,
    has_placed_a_gang: bool,
}

impl Committer for Draft<'_> {
    fn cell(&self) -> &Cell {
        self.cell
    }

    fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        self.cell.commit(now, transaction.clone())?;
        let is_placement = matches!(transaction.action, Action::Start(_) | Action::Claim(_));
        if is_placement && self.cell[transaction.job].spec.shape.workers() > 1 {
            self.has_placed_a_gang = true;
        }
        self.proposals.push(transaction);
        Ok(())
    }

    fn has_enough(&self) -> bool {
        self.has_placed_a_gang || self.proposals.len() >= PROPOSALS_AT_ONCE
    }
}

impl Replica {
    pub fn new(shard: Shard) -> Replica {
        Replica { cell: Cell::default(), planner: Planner::default(), shard }
    }

    pub fn cell(&self) -> &Cell {
        &self.cell
    }

    /// Catches up with the master, and returns the planner's proposals in order.
    pub fn work(&mut self, PlannerUpdate { snapshot, changes, now }: PlannerUpdate) -> Vec<Transaction> {
        if let Some(saved) = snapshot {
            self.cell = Cell::restore(*saved);
            self.planner = Planner { shard: self.shard, ..Planner::default() };
        }
        for (at, change) in changes.iter().flat_map(|batch| batch.iter()) {
            self.cell.apply(*at, change.clone());
        }
        let drafted: Result<Vec<Transaction>, _> = self.cell.atomically(|cell| {
            let mut draft = Draft { cell, proposals: Vec::new(), has_placed_a_gang: false };
            self.planner.run(&mut draft, now);
            // The error undoes every proposal. Those that the master accepts come back through its feed.
            Err(draft.proposals)
        });
        self.cell.take_outbox();
        drafted.unwrap_or_else(|proposals| proposals)
    }
}
