//! Who may change the layout. An edit is judged by what it would change, so no way of asking gets round this.

use allot_core::cell::Cell;
use allot_core::edit::Edit;
use allot_core::layout::{Allocation, Defaults, Layout};
use allot_core::refusal::quoted;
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

/// Refuses to shrink an allocation below what runs in it. Jobs keep running after a resize, but the bill follows only
/// the size.
pub fn must_pay_for_what_runs(cell: &Cell, new: &Layout) -> Result<(), Refusal> {
    let old = cell.layout();
    for (id, allocation) in old.allocations().filter(|&(id, _)| !new[id].retired) {
        let used = cell.used_in(id);
        let (was, now) = (old.allocation_size(id), new.allocation_size(id));
        if now.gpu < was.gpu.min(used.gpu) || now.cpu < was.cpu.min(used.cpu) {
            refuse!(
                Conflict,
                "allocation `{}` would be smaller than what runs in it; wait, or evict those jobs with --force",
                allocation.name
            );
        }
    }
    Ok(())
}

impl Caller {
    /// Refuses a caller who neither owns nor manages any allocation. This is checked before an edit is tried, since the
    /// edit's errors would reveal what others have.
    pub fn must_have_a_say(&self, layout: &Layout) -> Result<(), Refusal> {
        if !self.user.admin && !layout.allocations().any(|(_, allocation)| self.may(Right::SeeBill(allocation))) {
            refuse!(Forbidden, "user `{}` may not change the configuration; only administrators may", self.name);
        }
        Ok(())
    }

    /// Refuses an edit that names an allocation which the caller cannot see.
    pub fn must_see_target(&self, edit: &Edit) -> Result<(), Refusal> {
        match edit {
            Edit::Dissolve { allocation }
            | Edit::QueuesOff { allocation }
            | Edit::DeleteQueue { allocation, .. }
            | Edit::Access { allocation, .. } => self.must_see_allocation(allocation),
            Edit::Apply { spec, .. } => {
                spec.allocations.iter().try_for_each(|entry| self.must_see_allocation(&entry.name))
            }
            Edit::DeleteWorkspace { .. } => self.must(Right::Administer),
            Edit::MoveNodes { .. } => Ok(()),
        }
    }

    fn must_see_allocation(&self, name: &str) -> Result<(), Refusal> {
        if !self.user.admin && self.must_know(Some(name), None).is_err() {
            refuse!(
                Forbidden,
                "user `{}` has no allocation {}; `allot allocation list` lists theirs, and only a server administrator creates one",
                self.name,
                quoted(name)
            );
        }
        Ok(())
    }

    /// Checks that a caller who is not a server administrator may make every change from `old` to `new`.
    pub fn must_be_allowed(&self, old: &Layout, new: &Layout) -> Result<(), Refusal> {
        let only_admin = |what: &str| -> Result<(), Refusal> {
            refuse!(Forbidden, "user `{}` may not {what}; only a server administrator may", self.name)
        };
        let machines = |layout: &Layout| layout.nodes().map(|(_, node)| node.machine.clone()).collect::<Vec<_>>();
        let is_rewired = (&old.links, &old.registry) != (&new.links, &new.registry);
        if (machines(old), &old.instance_types) != (machines(new), &new.instance_types) || is_rewired {
            only_admin("change nodes, links, the registry or instance types")?;
        }
        if new.allocations().any(|(id, _)| old.allocations.get(id.index()).is_none_or(|allocation| allocation.retired))
        {
            only_admin("create an allocation")?;
        }
        // The core checks that only an allocation's owner dissolves it.
        let kept = old.allocations().filter(|&(id, _)| !new[id].retired && differs(old, new, id));
        for (before, after) in kept.map(|(id, before)| (before, &new[id])) {
            self.must(Right::ManageAllocation(before))?;
            let terms = |allocation: &Allocation| {
                (
                    allocation.project.clone(),
                    allocation.owner.clone(),
                    allocation.price.clone(),
                    allocation.region.clone(),
                    allocation.node_pools.clone(),
                )
            };
            if terms(before) != terms(after) {
                only_admin("change an allocation's project, owner, price, region or node pools")?;
            }
            // Otherwise the caller could draw another project's work to their own allocation.
            for name in
                after.workspaces.difference(&before.workspaces).filter(|name| old.bindings(name).next().is_some())
            {
                if self.manages_bindings(name).all(|is_theirs| !is_theirs) {
                    only_admin("bind a workspace that only other projects have")?;
                }
            }
        }
        if old.workspaces.keys().any(|name| !new.workspaces.contains_key(name)) {
            only_admin("delete a workspace")?;
        }
        for (name, row) in new.workspaces.iter().filter(|(name, row)| old.workspaces.get(*name) != Some(row)) {
            let is_new_and_bare = !old.workspaces.contains_key(name) && *row == Default::default();
            let loses_own = old.bindings(name).any(|(id, allocation)| new[id].retired && allocation.owner == self.name);
            let was = old.workspaces.get(name).cloned().unwrap_or_default();
            let is_theirs =
                |name: &String| new.allocation_named(name).is_ok_and(|id| self.may(Right::ManageAllocation(&new[id])));
            // The caller may not point a default at another project's allocation, or away from one.
            let stays_theirs = |(was, now): (&Defaults, &Defaults)| {
                was == now || was.allocation.iter().chain(&now.allocation).all(is_theirs)
            };
            let is_managed = new.bindings(name).any(|(_, allocation)| self.may(Right::ManageAllocation(allocation)))
                && [(&was.jobs, &row.jobs), (&was.notebooks, &row.notebooks)].into_iter().all(stays_theirs);
            if !(is_managed || loses_own || is_new_and_bare && !self.user.projects.is_empty()) {
                only_admin(&format!("set those defaults for workspace `{name}`"))?;
            }
        }
        Ok(())
    }

    /// Whether an edit by this caller may evict or cancel a job of this queue.
    pub fn may_disrupt(&self, old: &Layout, new: &Layout, queue: QueueId) -> bool {
        self.may(Right::ManageAllocation(old.allocation_of(queue))) || new.allocation_of(queue).retired
    }
}
