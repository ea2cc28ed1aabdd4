//! Gives each workspace a guaranteed share and a ceiling. Workspaces furthest below their guarantee, in proportion to
//! it, go first. Then come those that are least above it.

use super::{QueueOrder, dominant_share, fraction, rank_of};
use crate::QueueId;
use crate::cell::Cell;
use crate::job::JobSpec;
use crate::layout::percent;

pub struct Capacity;

/// Returns the dominant share of the queue that a workspace holds now.
fn held(cell: &Cell, queue: QueueId, workspace: &str) -> f64 {
    let state = cell.queue(queue);
    dominant_share(state.accounts.held(workspace, None).amounts(), state.size)
}

impl QueueOrder for Capacity {
    fn ranks_owners(&self) -> bool {
        true
    }

    fn rank(&self, cell: &Cell, queue: QueueId, workspace: &str, user: Option<&str>) -> u64 {
        if user.is_some() {
            return 0;
        }
        let held = held(cell, queue, workspace);
        let guarantee = fraction(cell.layout().share(queue, workspace).guarantee);
        rank_of(if held < guarantee { held / guarantee } else { 1.0 + held - guarantee })
    }

    fn describe(&self, cell: &Cell, queue: QueueId, job: &JobSpec) -> Option<String> {
        let workspace = &*job.workspace;
        let held = 100.0 * held(cell, queue, workspace);
        let guarantee = percent(cell.layout().share(queue, workspace).guarantee);
        Some(format!("by capacity, where workspace `{workspace}` holds {held:.0}% and is guaranteed {guarantee}"))
    }

    fn has_ceilings(&self) -> bool {
        true
    }
}
