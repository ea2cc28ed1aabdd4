//! A guaranteed share and a ceiling for each workspace. First come those furthest below their guarantee, in proportion
//! to it, and then those least above it.

use super::{QueueOrder, dominant_share, fraction, rank_of};
use crate::QueueId;
use crate::cell::Cell;
use crate::job::JobSpec;
use crate::layout::percent;

pub struct Capacity;

fn held(cell: &Cell, queue: QueueId, workspace: &str) -> f64 {
    let book = cell.queue(queue);
    dominant_share(book.accounts.held(workspace, None).amounts(), book.size)
}

impl QueueOrder for Capacity {
    fn ranks_owners(&self) -> bool {
        true
    }

    fn rank(&self, cell: &Cell, queue: QueueId, workspace: &str, user: Option<&str>) -> u64 {
        if user.is_some() {
            return 0;
        }
        let (held, guarantee) =
            (held(cell, queue, workspace), fraction(cell.layout().share(queue, workspace).guarantee));
        rank_of(if held < guarantee { held / guarantee } else { 1.0 + held - guarantee })
    }

    fn describe(&self, cell: &Cell, queue: QueueId, job: &JobSpec) -> Option<String> {
        let workspace = &*job.workspace;
        let (held, guarantee) =
            (100.0 * held(cell, queue, workspace), percent(cell.layout().share(queue, workspace).guarantee));
        Some(format!("by capacity, where workspace `{workspace}` holds {held:.0}% and is guaranteed {guarantee}"))
    }

    fn has_ceilings(&self) -> bool {
        true
    }
}
