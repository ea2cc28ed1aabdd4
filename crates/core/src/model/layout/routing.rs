//! Which workspace, queue and priority a submission gets. No access is an error, never a fallback.

use super::{Defaults, Layout, QueueKind};
use crate::job::Kind;
use crate::units::listing;
use crate::{Priority, QueueId, Refusal, Span, refuse};

fn choices(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    listing(names.map(|name| format!("`{name}`")), "or")
}

/// Returns the one workspace in `open`, if there is one. Several are refused as ambiguous.
pub fn the_only_workspace(open: Vec<&String>) -> Result<Option<&str>, Refusal> {
    if open.len() > 1 {
        refuse!(
            Invalid,
            "there are several workspaces; name {} as the `workspace`, with -w or ALLOT_WORKSPACE",
            choices(open.into_iter())
        );
    }
    Ok(open.first().map(|only| only.as_str()))
}

impl Layout {
    /// Returns the workspace for a submission that names none: the only one that is bound to an allocation.
    pub fn only_workspace(&self) -> Result<&str, Refusal> {
        let bound = self.workspaces.keys().filter(|name| self.bindings(name).next().is_some());
        match the_only_workspace(bound.collect())? {
            Some(only) => Ok(only),
            None => refuse!(Invalid, "no workspace is bound to an allocation; bind one with `allot workspace bind`"),
        }
    }

    /// Returns the queue for a submission. What `named` leaves out comes from the workspace's `defaults`.
    pub fn destination(&self, workspace: &str, named: &Defaults, defaults: &Defaults) -> Result<QueueId, Refusal> {
        let allocation = match named.allocation.as_ref().or(defaults.allocation.as_ref()) {
            Some(name) => self.allocation_named(name)?,
            None => match self.bindings(workspace).collect::<Vec<_>>()[..] {
                [(only, _)] => only,
                [] => refuse!(
                    Forbidden,
                    "workspace `{workspace}` is bound to no allocation; bind it with `allot workspace bind`"
                ),
                ref several => refuse!(
                    Invalid,
                    "workspace `{workspace}` has several allocations and no default; name {} as the `allocation`",
                    choices(several.iter().map(|(_, allocation)| &allocation.name))
                ),
            },
        };
        let row = &self[allocation];
        if !row.workspaces.contains(workspace) {
            let name = &row.name;
            refuse!(
                Forbidden,
                "workspace `{workspace}` is not bound to allocation `{name}`; use another, or bind it with \
                 `allot workspace bind {workspace} --allocation {name}`"
            );
        }
        let is_default_allocation = defaults.allocation.as_ref().is_none_or(|default| *default == row.name);
        let queue = match named
            .queue
            .as_ref()
            .or(defaults.queue.as_ref().filter(|_| is_default_allocation && row.has_queues()))
        {
            Some(name) => self.queue_named(allocation, name)?,
            None => row.default_queue,
        };
        if !self.may_use(workspace, queue) {
            let open = self.queues_of(allocation).filter(|&(id, _)| self.may_use(workspace, id));
            refuse!(
                Forbidden,
                "workspace `{workspace}` has not been granted queue `{}`; use {}, or ask an administrator for access",
                self[queue].name,
                choices(open.map(|(_, queue)| &queue.name))
            );
        }
        Ok(queue)
    }

    /// Checks a named priority, or supplies the queue's default.
    pub fn priority_in(&self, queue: QueueId, kind: Kind, named: Option<Priority>) -> Result<Priority, Refusal> {
        let title = || self.title(queue);
        let is_shared = self[queue].kind == QueueKind::Shared;
        match (named, kind) {
            (None, _) if !self.allocation_of(queue).has_queues() => Ok(Priority::Medium),
            (Some(named), _) if !self.allocation_of(queue).has_queues() => {
                refuse!(Invalid, "{} has no queues and so no priorities; leave priority `{named}` out", title())
            }
            (_, Kind::Notebook) if is_shared => {
                refuse!(Invalid, "a notebook cannot run in queue `shared`; use `default` or a custom queue")
            }
            (None | Some(Priority::High), Kind::Notebook) => Ok(Priority::High),
            (Some(named), Kind::Notebook) => {
                refuse!(Invalid, "a notebook is always `high`; leave priority `{named}` out")
            }
            (None, Kind::Job) => {
                Ok(self.priorities(queue).find(|&priority| priority <= Priority::Medium).unwrap_or(Priority::High))
            }
            (Some(named), Kind::Job) => {
                self.check_priority_kind(queue, named)?;
                if !self.priorities(queue).any(|allowed| allowed == named) {
                    refuse!(
                        Forbidden,
                        "{} does not allow priority `{named}`; use {}",
                        title(),
                        choices(self.priorities(queue))
                    );
                }
                Ok(named)
            }
        }
    }

    pub(crate) fn check_priority_kind(&self, queue: QueueId, named: Priority) -> Result<(), Refusal> {
        match (self[queue].kind == QueueKind::Shared, named.is_shared()) {
            (true, false) => {
                refuse!(Invalid, "priority `{named}` is not one of queue `shared`; use `shared-medium` or `shared-low`")
            }
            (false, true) => {
                let title = self.title(queue);
                refuse!(
                    Invalid,
                    "priority `{named}` belongs to queue `shared`; in {title} use `high`, `medium` or `low`"
                )
            }
            _ => Ok(()),
        }
    }

    /// Checks a job's time limit, or supplies the queue's default. A notebook has only the limit that it sets itself.
    pub fn time_limit_in(&self, queue: QueueId, kind: Kind, given: Option<Span>) -> Result<Option<Span>, Refusal> {
        match (kind, given, self.max_time_limit(queue)) {
            (Kind::Job, None, _) => Ok(self.default_time_limit(queue)),
            (Kind::Job, Some(given), Some(longest)) if given > longest => refuse!(
                Forbidden,
                "{} allows a time limit of at most {longest}, not {given}; ask for less, or use another queue",
                self.title(queue)
            ),
            _ => Ok(given),
        }
    }
}
