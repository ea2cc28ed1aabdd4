//! The ways to change a layout. Each works on a copy, so a refused edit changes nothing.

mod apply;
mod diff;
mod inventory;
mod sizes;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};

pub use self::diff::differences;
use crate::cell::Cell;
use crate::layout::{AllocationSpec, Capacity, ClusterSpec, Defaults, Layout, Queue, QueueKind};
use crate::machine::Machine;
use crate::refusal::quoted;
use crate::resources::Resources;
use crate::{AllocationId, QueueId, Refusal, Time, refuse};

/// A requested change to the layout.
#[derive(Clone, Debug)]
pub enum Edit {
    /// Creates or updates what the spec names. With `prune`, removes what it leaves out.
    Apply {
        spec: ClusterSpec,
        prune: bool,
    },
    Dissolve {
        allocation: String,
    },
    QueuesOff {
        allocation: String,
    },
    /// Deletes a custom queue. Its capacity goes to `heir`, or else to `default`.
    DeleteQueue {
        allocation: String,
        queue: String,
        heir: Option<String>,
    },
    /// Gives a queue all that its allocation has of these nodes.
    MoveNodes {
        queue: QueueId,
        nodes: Vec<String>,
    },
    /// Binds a workspace to an allocation or grants it a queue. With `granted` false, revokes that access.
    Access {
        workspace: String,
        allocation: String,
        queue: Option<String>,
        granted: bool,
    },
    DeleteWorkspace {
        workspace: String,
    },
}

impl Edit {
    /// Returns an edit that only brings in the nodes as they were last discovered.
    pub fn refresh() -> Edit {
        Edit::Apply { spec: ClusterSpec::default(), prune: false }
    }

    /// Returns the layout that results when `user` makes this edit to the cell's layout.
    pub fn perform(&self, cell: &Cell, discovered: &[Machine], user: &str, now: Time) -> Result<Layout, Refusal> {
        self.perform_with(Editor::new(cell, discovered, user), now)
    }

    /// Works like [`Edit::perform`], but splits nodes if that moves less of the capacity that is in use.
    pub(crate) fn perform_sparingly(
        &self,
        cell: &Cell,
        discovered: &[Machine],
        user: &str,
        now: Time,
    ) -> Result<Layout, Refusal> {
        self.perform_with(Editor { takes_idle_first: true, ..Editor::new(cell, discovered, user) }, now)
    }

    fn perform_with(&self, mut editor: Editor, now: Time) -> Result<Layout, Refusal> {
        editor.leave_gone_nodes();
        editor.held_before = editor.holdings();
        editor.perform(self)?;
        editor.follow_transfers();
        editor.keep_sizes_of_allocations();
        editor.keep_sizes_of_queues();
        // An allocation can give up only what its queues have given back.
        editor.keep_sizes_of_allocations();
        editor.drop_unbound_grants();
        editor.update_defaults(matches!(self, Edit::Apply { prune: true, .. }));
        editor.check_regions()?;
        editor.layout.record_terms(now);
        Ok(editor.layout)
    }
}

/// A copy of the layout that is being edited, with what the edit needs to know.
pub(super) struct Editor<'a> {
    pub layout: Layout,
    /// The cell shows which capacity is in use, so that idle capacity can move first.
    pub cell: &'a Cell,
    pub discovered: &'a [Machine],
    pub user: &'a str,
    pub takes_idle_first: bool,
    /// What the queues with sizes held before the edit's own transfers. Those whose size it states are left out.
    pub held_before: BTreeMap<QueueId, Resources>,
}

impl<'a> Editor<'a> {
    fn new(cell: &'a Cell, discovered: &'a [Machine], user: &'a str) -> Editor<'a> {
        let layout = Layout::clone(cell.layout());
        Editor { layout, cell, discovered, user, takes_idle_first: false, held_before: BTreeMap::new() }
    }

    fn perform(&mut self, edit: &Edit) -> Result<(), Refusal> {
        match edit {
            Edit::Apply { spec, prune }
                if spec.allocations.is_empty() && (*prune || self.layout.allocations.is_empty()) =>
            {
                // An export that was cut short must not take everything with it.
                let is_user_made =
                    |queue: &Queue| queue.kind == QueueKind::Custom || self.layout[queue.allocation].name != "main";
                if self.layout.queues().any(|(_, queue)| is_user_made(queue))
                    || self.layout.workspaces.keys().any(|name| name != "default")
                {
                    refuse!(
                        Invalid,
                        "the file names no allocation, so --prune would remove every one, with its queues and workspaces; \
                         check that the file is whole, or use `allot allocation dissolve`"
                    );
                }
                let main = AllocationSpec {
                    name: "main".to_owned(),
                    capacity: Some(Capacity::ALL),
                    queues: Some(Vec::new()),
                    ..AllocationSpec::default()
                };
                self.apply(&ClusterSpec { allocations: vec![main], ..spec.clone() }, *prune)
            }
            Edit::Apply { spec, prune } => self.apply(spec, *prune),
            Edit::Dissolve { allocation } => self.dissolve(self.layout.allocation_named(allocation)?),
            Edit::QueuesOff { allocation } => {
                self.switch_queues_off(self.layout.allocation_named(allocation)?);
                Ok(())
            }
            Edit::DeleteQueue { allocation, queue, heir } => {
                let allocation = self.layout.allocation_named(allocation)?;
                let id = self.layout.queue_named(allocation, queue)?;
                if self.layout[id].kind != QueueKind::Custom {
                    refuse!(Invalid, "queue `{queue}` is the system's and cannot be deleted; only custom queues can");
                }
                let heir = self.counterpart(id, heir.as_deref())?;
                self.retire_queue(id, Some(heir));
                Ok(())
            }
            Edit::MoveNodes { queue, nodes } => nodes.iter().try_for_each(|node| self.move_node(node, *queue)),
            Edit::Access { workspace, allocation, queue, granted } => {
                self.set_access(workspace, self.layout.allocation_named(allocation)?, queue.as_deref(), *granted)
            }
            Edit::DeleteWorkspace { workspace } => {
                self.layout.workspace_named(workspace)?;
                self.layout.workspaces.remove(workspace);
                for row in &mut self.layout.allocations {
                    row.workspaces.remove(workspace);
                }
                for row in &mut self.layout.queues {
                    row.workspaces.remove(workspace);
                }
                Ok(())
            }
        }
    }

    fn move_node(&mut self, name: &str, to: QueueId) -> Result<(), Refusal> {
        let node = self.layout.node_named(name)?;
        let layout = &self.layout;
        if layout[to].retired || layout[to].kind == QueueKind::Shared {
            refuse!(Invalid, "{} cannot hold nodes; name `default` or a custom queue", layout.title(to));
        }
        let owners = layout[node].slices.iter().map(|slice| slice.queue);
        let owners: Vec<QueueId> = owners.filter(|&owner| layout[owner].allocation == layout[to].allocation).collect();
        if owners.is_empty() {
            refuse!(Invalid, "node `{name}` is not in allocation `{}`; add it there", layout.allocation_of(to).name);
        }
        for owner in owners {
            self.layout.hand_over_all(node, Some(owner), Some(to));
        }
        Ok(())
    }

    pub(super) fn dissolve(&mut self, id: AllocationId) -> Result<(), Refusal> {
        let name = &self.layout[id].name;
        let owner = &self.layout[id].owner;
        if owner != self.user {
            refuse!(
                Forbidden,
                "only its owner `{owner}` may dissolve allocation `{name}`; ask them, or change the owner"
            );
        }
        self.switch_queues_off(id);
        self.retire_queue(self.layout[id].default_queue, None);
        self.layout[id].retired = true;
        Ok(())
    }

    pub(super) fn switch_queues_off(&mut self, allocation: AllocationId) {
        let heir = self.layout[allocation].default_queue;
        let others: Vec<QueueId> =
            self.layout.queues_of(allocation).map(|(id, _)| id).filter(|&id| id != heir).collect();
        for queue in others {
            self.retire_queue(queue, Some(heir));
        }
        self.layout[allocation].shared_queue = None;
        self.layout[heir].policies = Default::default();
    }

    pub(super) fn retire_queue(&mut self, queue: QueueId, heir: Option<QueueId>) {
        for node in self.layout.node_ids() {
            self.layout.hand_over_all(node, Some(queue), heir);
        }
        self.layout[queue].retired = true;
    }

    /// Returns the queue that `queue` trades capacity with: the named one, or else `default`.
    pub(super) fn counterpart(&self, queue: QueueId, named: Option<&str>) -> Result<QueueId, Refusal> {
        let Some(name) = named else { return Ok(self.layout.allocation_of(queue).default_queue) };
        let other = self.layout.queue_named(self.layout[queue].allocation, name)?;
        if other == queue || self.layout[other].kind == QueueKind::Shared {
            let queue = &self.layout[queue].name;
            refuse!(
                Invalid,
                "queue `{queue}` cannot trade capacity with `{name}`; name `default` or another custom queue"
            );
        }
        Ok(other)
    }

    fn set_access(
        &mut self,
        workspace: &str,
        id: AllocationId,
        queue: Option<&str>,
        granted: bool,
    ) -> Result<(), Refusal> {
        let queue = queue.map(|name| self.layout.queue_named(id, name)).transpose()?;
        if let Some(open) = queue.map(|queue| &self.layout[queue]).filter(|queue| queue.kind != QueueKind::Custom) {
            refuse!(Invalid, "queue `{}` is open to every bound workspace; leave the queue out", open.name);
        }
        if granted {
            let names = self.ensure_workspaces(&[workspace.to_owned()])?;
            self.layout[id].workspaces.extend(names.clone());
            if let Some(queue) = queue {
                self.layout[queue].workspaces.extend(names.clone());
            }
        } else {
            self.layout.workspace_named(workspace)?;
            match queue {
                Some(queue) => self.layout[queue].workspaces.remove(workspace),
                None => self.layout[id].workspaces.remove(workspace),
            };
        }
        Ok(())
    }

    /// Creates each named workspace that does not exist yet, and returns the names as a set.
    pub(super) fn ensure_workspaces(&mut self, names: &[String]) -> Result<BTreeSet<String>, Refusal> {
        for name in names {
            check_name("workspace", name)?;
            self.layout.workspaces.entry(name.clone()).or_default();
        }
        Ok(names.iter().cloned().collect())
    }

    /// Drops the queue grants of workspaces that are no longer bound. Otherwise binding one again would restore them.
    fn drop_unbound_grants(&mut self) {
        let Layout { queues, allocations, .. } = &mut self.layout;
        for queue in queues {
            queue.workspaces.retain(|name| allocations[queue.allocation.index()].workspaces.contains(name));
        }
    }

    /// Keeps each workspace's work going where it went before, and clears defaults that point at something deleted. A
    /// default to which the workspace merely lost access stays, and gives an error at submission.
    fn update_defaults(&mut self, has_pruned: bool) {
        let mut workspaces = std::mem::take(&mut self.layout.workspaces);
        let (old, new) = (self.cell.layout(), &self.layout);
        for (name, row) in &mut workspaces {
            let [was_bound, bound] = [&**old, new]
                .map(|layout| layout.bindings(name).map(|(_, allocation)| &allocation.name).collect::<Vec<_>>());
            let first = was_bound.first().copied().filter(|_| was_bound.len() == 1);
            let before = old.workspaces.get(name).cloned().unwrap_or_default();
            for (Defaults { allocation, queue }, before) in
                [(&mut row.jobs, before.jobs), (&mut row.notebooks, before.notebooks)]
            {
                let former = first.or(before.allocation.as_ref().filter(|_| has_pruned));
                if allocation.is_none() && bound.len() > 1 {
                    *allocation = former.filter(|former| bound.contains(former)).cloned();
                }
                let has_left = allocation.is_none()
                    && *queue == before.queue
                    && first.is_some_and(|first| !bound.contains(&first));
                let is_dissolved = allocation.take_if(|name| new.allocation_named(name).is_err()).is_some();
                let homes = allocation.as_ref().map_or(bound.clone(), |only| vec![only]);
                let is_there = |name: &String| {
                    new.queues().any(|(id, queue)| queue.name == *name && homes.contains(&&new.allocation_of(id).name))
                };
                queue.take_if(|name| has_left || is_dissolved || !is_there(name));
            }
        }
        self.layout.workspaces = workspaces;
    }

    /// Refuses a layout in which an allocation or a workspace spans regions.
    fn check_regions(&self) -> Result<(), Refusal> {
        for (_, node) in self.layout.nodes() {
            for allocation in node.slices.iter().map(|slice| self.layout.allocation_of(slice.queue)) {
                if let (Some(here), Some(there)) = (&allocation.region, &node.machine.region)
                    && here != there
                {
                    refuse!(
                        Invalid,
                        "allocation `{}` is in region `{here}`, but its node `{}` is in `{there}`; give each region \
                         an allocation of its own",
                        allocation.name,
                        node.machine.name
                    );
                }
            }
        }
        let mut homes = BTreeMap::new();
        for (_, allocation) in self.layout.allocations() {
            let Some(region) = &allocation.region else { continue };
            for workspace in &allocation.workspaces {
                let home = *homes.entry(workspace).or_insert(region);
                if home != region {
                    refuse!(
                        Invalid,
                        "workspace `{workspace}` would be bound to allocations in regions `{home}` and `{region}`; \
                         keep it to one region"
                    );
                }
            }
        }
        Ok(())
    }
}

pub fn check_name(noun: &str, name: &str) -> Result<(), Refusal> {
    let plain = name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    if !plain || !name.starts_with(char::is_alphanumeric) || name.len() > 128 {
        refuse!(
            Invalid,
            "{} is not a usable {noun} name; use up to 128 letters, digits, `.`, `_` or `-`, starting with a letter or digit",
            quoted(name)
        );
    }
    Ok(())
}

pub(super) fn check_unique<'a>(noun: &str, names: impl Iterator<Item = &'a String>) -> Result<(), Refusal> {
    let mut seen = BTreeSet::new();
    match names.into_iter().find(|name| !seen.insert(*name)) {
        Some(name) => refuse!(Invalid, "{noun} {} is given twice; remove or rename one", quoted(name)),
        None => Ok(()),
    }
}
