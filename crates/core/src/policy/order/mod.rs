//! Queue orders. They sort the waiting jobs of one priority, and never evict.
//!
//! To add one, write a file here that implements [`QueueOrder`], and list it in [`ORDERS`].

mod capacity;
mod fair;
mod fifo;
mod shortest;

use crate::cell::Cell;
use crate::job::JobSpec;
use crate::layout::WHOLE_QUEUE;
use crate::resources::Resources;
use crate::{QueueId, Refusal, Span};

pub const DEFAULT: (&str, &dyn QueueOrder) = ("fifo", &fifo::Fifo);

pub const ORDERS: &[(&str, &dyn QueueOrder)] =
    &[DEFAULT, ("fair", &fair::Fair), ("capacity", &capacity::Capacity), ("shortest", &shortest::Shortest)];

/// Jobs go by priority, then by their workspace's [`rank`](Self::rank), then by their user's, then by their own
/// [`job_key`](Self::job_key), and last by arrival. The lowest goes first at each step.
pub trait QueueOrder: Sync {
    /// Says why a job stands where it does. This ends the sentence "it is number 3 of 9 in its queue, ...".
    fn describe(&self, cell: &Cell, queue: QueueId, job: &JobSpec) -> Option<String>;

    /// Returns a job's sort key. It is computed once, so waiting jobs need no sorting as time passes.
    fn job_key(&self, _job: &JobSpec) -> u64 {
        0
    }

    /// Whether this order implements [`rank`](Self::rank). If so, planning costs more with each owner who has waiting
    /// jobs.
    fn ranks_owners(&self) -> bool {
        false
    }

    /// Returns the rank of a workspace among the others, or of a user within it. It may depend on nothing but the cell.
    fn rank(&self, _cell: &Cell, _queue: QueueId, _workspace: &str, _user: Option<&str>) -> u64 {
        0
    }

    /// Whether this order needs the cell to keep each owner's decayed past use.
    fn remembers(&self) -> bool {
        false
    }

    /// Whether workspaces are held to their ceilings.
    fn has_ceilings(&self) -> bool {
        false
    }

    /// Returns how long a job must wait before it may reserve nodes. Its reservation then also holds against the jobs
    /// ahead of it. Without this, an order that lets later jobs go first could starve a large job.
    fn reserves_after(&self) -> Option<Span> {
        None
    }
}

pub fn by_name(name: &str) -> Result<&'static dyn QueueOrder, Refusal> {
    crate::refusal::keyword("queue order", name, ORDERS)
}

/// Returns the largest fraction of `size` that `used` takes of any one resource, from 0 to 1.
pub fn dominant_share(used: [f64; 3], size: Resources) -> f64 {
    let parts = used.into_iter().zip(size.amounts()).filter(|&(_, size)| size > 0.0);
    parts.map(|(used, size)| used / size).fold(0.0, f64::max)
}

/// Converts a share to an integer rank. The scale is fine enough to show one GPU-second in a week on thousands of GPUs,
/// and coarse enough to hide rounding errors.
pub fn rank_of(share: f64) -> u64 {
    (share * 1e13).round() as u64
}

fn fraction(millionths: u64) -> f64 {
    millionths as f64 / WHOLE_QUEUE as f64
}
