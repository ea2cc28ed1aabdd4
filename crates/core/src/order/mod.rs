//! Queue orders. They sort waiting jobs inside a priority, and never evict. To add one, write a file and list it in
//! [`ORDERS`].

mod capacity;
mod fair;
pub mod shortest;

use crate::cell::Cell;
use crate::layout::WHOLE_QUEUE;
use crate::resources::Resources;
use crate::{QueueId, Refusal};

pub const FIFO: &str = "fifo";

/// Those with no `Order` rank no owners, and go by each job's turn.
const ORDERS: &[(&str, Option<&dyn Order>)] =
    &[(FIFO, None), ("fair", Some(&fair::Fair)), ("capacity", Some(&capacity::Capacity)), (shortest::SHORTEST, None)];

pub trait Order: Sync {
    /// The rank of a workspace among the others, or of a user within it. Lowest goes first, and equals go by arrival.
    /// It may depend on nothing but the cell.
    fn rank(&self, cell: &Cell, queue: QueueId, workspace: &str, user: Option<&str>) -> u64;

    /// Why a workspace's and user's jobs stand where they do, for an explanation.
    fn describe(&self, cell: &Cell, queue: QueueId, workspace: &str, user: &str) -> String;

    /// Whether the cell must keep decayed past use for it.
    fn remembers(&self) -> bool {
        false
    }

    /// Whether workspaces are held to their ceilings.
    fn has_ceilings(&self) -> bool {
        false
    }
}

pub fn by_name(name: &str) -> Result<Option<&'static dyn Order>, Refusal> {
    crate::refusal::keyword("queue order", name, ORDERS)
}

/// The largest part of a queue that some use takes of any one resource, from 0 to 1.
pub fn dominant_share(used: [f64; 3], size: Resources) -> f64 {
    let parts = used.into_iter().zip(size.amounts()).filter(|&(_, size)| size > 0.0);
    parts.map(|(used, size)| used / size).fold(0.0, f64::max)
}

/// Fine enough to tell a second of one GPU in a week on thousands, and coarse enough to hide rounding.
pub fn rank_of(share: f64) -> u64 {
    (share * 1e13).round() as u64
}

fn fraction(millionths: u64) -> f64 {
    millionths as f64 / WHOLE_QUEUE as f64
}
