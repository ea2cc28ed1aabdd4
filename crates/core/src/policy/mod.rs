//! The policies that a queue can choose by name. Each is one file, and one line that registers it.

pub mod order;
pub mod placement;

use self::order::QueueOrder;
use crate::layout::{Layout, Policies};
use crate::{QueueId, Refusal};

/// Refuses the name of a policy that does not exist.
pub(crate) fn check_names(policies: &Policies) -> Result<(), Refusal> {
    if let Some(name) = &policies.placement {
        placement::by_name(name)?;
    }
    if let Some(name) = &policies.order {
        order::by_name(name)?;
    }
    Ok(())
}

impl Layout {
    pub fn placement(&self, queue: QueueId) -> &str {
        self.policy(queue, |policies| policies.placement.as_deref()).unwrap_or(placement::DEFAULT)
    }

    /// Whether a queue's placement looks at single nodes, and so at where a job's inputs lie.
    pub fn scores_nodes(&self, queue: QueueId) -> bool {
        matches!(placement::by_name(self.placement(queue)), Ok(placement::Placer::ByNode(_)))
    }

    pub fn order_name(&self, queue: QueueId) -> &str {
        self.policy(queue, |policies| policies.order.as_deref()).unwrap_or(order::DEFAULT.0)
    }

    pub fn order(&self, queue: QueueId) -> &'static dyn QueueOrder {
        let Some(name) = self.policy(queue, |policies| policies.order.as_deref()) else { return order::DEFAULT.1 };
        order::by_name(name).expect("it was checked when the layout was made")
    }

    /// Returns a queue's order only if it ranks workspaces and users, so that their jobs can change places as they
    /// wait.
    pub fn owner_order(&self, queue: QueueId) -> Option<&'static dyn QueueOrder> {
        Some(self.order(queue)).filter(|order| order.ranks_owners())
    }
}
