//! Who may change the layout. An edit is judged by what it would change, so no way of asking gets round this.

use allot_core::layout::{Allocation, Layout};
use allot_core::{AllocationId, QueueId, Refusal, refuse};

use super::{Caller, Right};

/// Whether an allocation, its queues or its capacity differ.
fn differs(old: &Layout, new: &Layout, id: AllocationId) -> bool {
    let holdings = |layout: &Layout| {
        let queues: Vec<_> = layout.queues_of(id).map(|(queue, row)| (queue, row.clone())).collect();
        let parts = queues.iter().flat_map(|(queue, _)| layout.parts(*queue)).map(|(node, part)| (node, part.clone()));
        (parts.collect::<Vec<_>>(), queues, Allocation { terms: Vec::new(), ..layout[id].clone() })
    };
    holdings(old) != holdings(new)
}

impl Caller {
    /// Before an edit is even tried, since its errors would tell of what others have.
    pub fn must_have_a_say(&self, layout: &Layout) -> Result<(), Refusal> {
        if !self.user.admin && !layout.allocations().any(|(_, it)| self.may(Right::SeeBill(it))) {
            refuse!(Forbidden, "user `{}` may not change the configuration; only administrators may", self.name);
        }
        Ok(())
    }

    pub fn must_be_allowed(&self, old: &Layout, new: &Layout) -> Result<(), Refusal> {
        let only_admin = |what: &str| match self.user.admin {
            true => Ok(()),
            false => refuse!(Forbidden, "user `{}` may not {what}; only a server administrator may", self.name),
        };
        let machines = |layout: &Layout| layout.nodes().map(|(_, node)| node.machine.clone()).collect::<Vec<_>>();
        if (machines(old), &old.instance_types, &old.links) != (machines(new), &new.instance_types, &new.links) {
            only_admin("change nodes, links or instance types")?;
        }
        if new.allocations().any(|(id, _)| old.allocations.get(id.index()).is_none_or(|it| it.retired)) {
            only_admin("create an allocation")?;
        }
        // The core sees to it that only its owner dissolves one.
        let kept = old.allocations().filter(|&(id, _)| !new[id].retired && differs(old, new, id));
        for (before, after) in kept.map(|(id, before)| (before, &new[id])) {
            self.must(Right::ManageAllocation(before))?;
            let terms = |it: &Allocation| (it.project.clone(), it.owner.clone(), it.price.clone(), it.region.clone());
            if terms(before) != terms(after) {
                only_admin("change an allocation's project, owner, price or region")?;
            }
        }
        if old.workspaces.keys().any(|name| !new.workspaces.contains_key(name)) {
            only_admin("delete a workspace")?;
        }
        for (name, row) in new.workspaces.iter().filter(|(name, row)| old.workspaces.get(*name) != Some(row)) {
            let is_new_and_bare = !old.workspaces.contains_key(name) && *row == Default::default();
            let loses_own = old.bindings(name).any(|(id, it)| new[id].retired && it.owner == self.name);
            let is_managed = new.bindings(name).any(|(_, it)| self.may(Right::ManageAllocation(it)));
            if !(is_managed || loses_own || is_new_and_bare && !self.user.projects.is_empty()) {
                self.must(Right::ManageWorkspace(name))?;
            }
        }
        Ok(())
    }

    /// Whether an edit of theirs may evict or cancel a job of this queue.
    pub fn may_upset(&self, old: &Layout, new: &Layout, queue: QueueId) -> bool {
        self.may(Right::ManageAllocation(old.allocation_of(queue))) || new.allocation_of(queue).retired
    }
}
