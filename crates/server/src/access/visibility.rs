//! Allocations, queues and nodes as a caller may see them: `None`, or without other teams' names.

use allot_api::admin::{AllocationStatus, QueueStatus, WorkspaceStatus};
use allot_api::node::NodeStatus;
use allot_api::settings::LimitsEntry;
use allot_core::cell::Cell;
use allot_core::layout::Layout;
use allot_core::{AllocationId, NodeId, QueueId, Refusal, Time};

use super::{Caller, Right};

fn named<'a, Id>(noun: &str, name: &str, seen: impl Iterator<Item = (Id, &'a str)>) -> Result<Id, Refusal> {
    let mut others = Vec::new();
    for (id, known) in seen {
        if known == name {
            return Ok(id);
        }
        others.push(known);
    }
    Err(Refusal::unknown(noun, name, others).into_not_found())
}

impl Caller {
    /// Removes from a refusal the names that the caller may not see.
    pub fn redact(&self, refusal: Refusal) -> Refusal {
        let layout = self.layout();
        refusal.as_seen(|noun, name| match noun {
            _ if self.may(Right::Administer) => true,
            "allocation" => self.must_know(Some(name), None).is_ok(),
            "queue" => self.must_know(None, Some(name)).is_ok(),
            "workspace" => self.may(Right::SeeWorkspace(name)),
            "node" => layout.nodes().any(|(id, node)| node.machine.name == name && self.sees_node(layout, id)),
            "user" | "project" | "site" => false,
            _ => true,
        })
    }

    /// Removes the limits of other users, and the workspaces that the caller may not see.
    fn keep_own(&self, workspaces: &mut Vec<String>, limits: &mut Option<LimitsEntry>) {
        workspaces.retain(|name| self.may(Right::SeeWorkspace(name)));
        if let Some(limits) = limits {
            limits.workspaces.retain(|name, _| self.may(Right::SeeWorkspace(name)));
            limits.users.retain(|name, _| *name == self.name);
        }
    }

    pub fn allocation(&self, cell: &Cell, id: AllocationId, now: Time) -> Option<AllocationStatus> {
        let row = Some(&cell.layout()[id]).filter(|row| self.may(Right::SeeAllocation(row)))?;
        let mut status = AllocationStatus::new(cell, id, now);
        if !self.may(Right::SeeBill(row)) {
            status.billed.clear();
            self.keep_own(&mut status.workspaces, &mut status.limits);
        }
        Some(status)
    }

    pub fn queue(&self, cell: &Cell, id: QueueId) -> Option<QueueStatus> {
        let allocation =
            Some(cell.layout().allocation_of(id)).filter(|allocation| self.may(Right::SeeAllocation(allocation)))?;
        let mut status = QueueStatus::new(cell, id);
        if !self.may(Right::SeeBill(allocation)) {
            status.shares.0.retain(|name, _| self.may(Right::SeeWorkspace(name)));
            self.keep_own(&mut status.workspaces, &mut status.limits);
        }
        Some(status)
    }

    pub fn workspace_status(&self, layout: &Layout, name: &str) -> Option<WorkspaceStatus> {
        let row = layout.workspaces.get(name).filter(|_| self.may(Right::SeeWorkspace(name)))?;
        let mut status = WorkspaceStatus::new(layout, name, row);
        status.allocations.retain(|name| self.must_know(Some(name), None).is_ok());
        status.grants.retain(|grant| status.allocations.contains(&grant.allocation));
        status.queues = status.grants.iter().map(|grant| grant.queue.clone()).collect();
        let defaults = [
            (&mut status.default_allocation, &mut status.default_queue),
            (&mut status.notebook_allocation, &mut status.notebook_queue),
        ];
        for (allocation, queue) in defaults {
            if self.must_know(allocation.as_deref(), queue.as_deref()).is_err() {
                *allocation = None;
                *queue = None;
            }
        }
        Some(status)
    }

    pub fn sees_node(&self, layout: &Layout, id: NodeId) -> bool {
        self.may(Right::Administer)
            || layout[id].slices.iter().any(|slice| self.may(Right::SeeAllocation(layout.allocation_of(slice.queue))))
    }

    /// Finds an allocation. One that the caller cannot see is refused as if it did not exist.
    pub fn allocation_named(&self, layout: &Layout, name: &str) -> Result<AllocationId, Refusal> {
        let seen = layout.allocations().filter(|(_, allocation)| self.may(Right::SeeAllocation(allocation)));
        named("allocation", name, seen.map(|(id, allocation)| (id, &*allocation.name)))
    }

    /// Finds a node. One that the caller cannot see is refused as if it did not exist.
    pub fn node_named(&self, layout: &Layout, name: &str) -> Result<NodeId, Refusal> {
        let seen = layout.nodes().filter(|&(id, _)| self.sees_node(layout, id));
        named("node", name, seen.map(|(id, node)| (id, &*node.machine.name)))
    }

    /// Whether the caller may see a GPU. Some GPUs of a visible node may belong to another allocation.
    pub fn sees_gpu(&self, layout: &Layout, node: NodeId, gpu: u16) -> bool {
        let mut owners = layout[node].slices.iter().filter(|slice| slice.part.gpus.contains(&gpu));
        self.may(Right::Administer)
            || owners.any(|slice| self.may(Right::SeeAllocation(layout.allocation_of(slice.queue))))
    }

    /// Returns a node's status with only the slices that the caller may see. The node itself must be visible to them.
    pub fn node(&self, cell: &Cell, id: NodeId) -> NodeStatus {
        let layout = cell.layout();
        let mut status = NodeStatus::new(cell, id);
        let mut seen =
            layout[id].slices.iter().map(|slice| self.may(Right::SeeAllocation(layout.allocation_of(slice.queue))));
        status.slices.retain(|_| seen.next() == Some(true));
        status
    }
}
