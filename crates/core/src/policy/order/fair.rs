//! Weighted dominant-resource fairness: between workspaces, and then between a workspace's users. Use is what one holds
//! now plus a decaying mean of what one has held.

use super::{QueueOrder, dominant_share, rank_of};
use crate::QueueId;
use crate::cell::Cell;
use crate::job::JobSpec;
use crate::units::{WHOLE, decimal};

pub struct Fair;

/// Returns the present use and the decayed past use of a workspace, or of one user in it.
fn usage(cell: &Cell, queue: QueueId, workspace: &str, user: Option<&str>) -> [[f64; 3]; 2] {
    [cell.queue(queue).accounts.held(workspace, user).amounts(), cell.past_use(queue, workspace, user)]
}

impl QueueOrder for Fair {
    fn ranks_owners(&self) -> bool {
        true
    }

    fn rank(&self, cell: &Cell, queue: QueueId, workspace: &str, user: Option<&str>) -> u64 {
        let [now, past] = usage(cell, queue, workspace, user);
        let share = dominant_share(std::array::from_fn(|kind| now[kind] + past[kind]), cell.queue(queue).size);
        let weight = if user.is_some() { WHOLE } else { cell.layout().share(queue, workspace).weight };
        rank_of(share * WHOLE as f64 / weight as f64)
    }

    fn describe(&self, cell: &Cell, queue: QueueId, job: &JobSpec) -> Option<String> {
        let workspace = &*job.workspace;
        let percent = |used| 100.0 * dominant_share(used, cell.queue(queue).size);
        let [[now, past], [users_now, users_past]] =
            [None, Some(&*job.user)].map(|user| usage(cell, queue, workspace, user).map(percent));
        let weight = decimal(cell.layout().share(queue, workspace).weight.into(), 3);
        Some(format!(
            "by fair share, where workspace `{workspace}` has weight {weight}, holds {now:.0}% and has lately held \
             {past:.1}% (this user {users_now:.0}% and {users_past:.1}%)"
        ))
    }

    fn remembers(&self) -> bool {
        true
    }
}
