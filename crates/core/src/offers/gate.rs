//! What a queue's line leaves open to a framework: the same as to a new job of its priority with no time limit.

use std::sync::Arc;

use super::Framework;
use crate::cell::{Cell, ReservedSlices, ShadowTimes};
use crate::job::{Job, JobSpec, OrderKeys};
use crate::resources::Shape;
use crate::{JobId, NodeId, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Gate {
    /// Whether the framework's workspace may use the queue.
    pub has_access: bool,
    /// Whether the queue has no backfill and a job ahead cannot start.
    pub is_blocked: bool,
    pub reserved_slices: ReservedSlices,
    /// The shapes of the waiting jobs that could evict the framework's tasks. To them an offer would look like room in
    /// use.
    higher_priority_shapes: Vec<Arc<Shape>>,
}

impl Gate {
    pub fn of(cell: &Cell, framework: &Framework, now: Time) -> Gate {
        let &Framework { queue, priority, ref workspace, ref user, .. } = framework;
        let layout = cell.layout();
        if !layout.may_use(workspace, queue) {
            return Gate::default();
        }
        let spec = JobSpec { workspace: workspace.clone(), user: user.clone(), queue, ..JobSpec::default() };
        // Nothing is known of its tasks, so they go after all the jobs that wait.
        let order = OrderKeys { at_home: u64::MAX, ..OrderKeys::default() };
        let newcomer = Job { id: JobId(u64::MAX), spec: spec.into(), priority, order, ..Job::default() };
        let queued = newcomer.in_own_queue();
        let mut heads = cell.heads(queue);
        let shape_groups =
            cell.queue(queue).line.front().values().take_while(|shape_group| shape_group.priority > priority);
        let mut higher_priority_shapes: Vec<Arc<Shape>> = shape_groups
            .filter(|shape_group| heads.of(shape_group, None).is_some())
            .map(|shape_group| shape_group.shape.clone())
            .collect();
        higher_priority_shapes.sort_unstable();
        Gate {
            has_access: true,
            is_blocked: !layout.backfills(queue) && cell.blocker(queued).is_some(),
            reserved_slices: cell.reserved_against(queued, now, now, &mut ShadowTimes::default()),
            higher_priority_shapes,
        }
    }

    /// Whether a job of a higher priority waits that could use the node.
    pub fn must_yield(&self, cell: &Cell, framework: &Framework, node: NodeId) -> bool {
        self.higher_priority_shapes.iter().any(|shape| cell.takes_a_worker_of(framework.queue, shape, node))
    }
}
