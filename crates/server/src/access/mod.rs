//! Who may do what. Every route asks here, and nothing else decides.

mod delegate;
mod edits;
pub mod registry;
pub mod secrets;
mod view;
mod visibility;

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_core::job::{JobSpec, Kind};
use allot_core::layout::{Allocation, BillingTerm, Layout, the_only_workspace};
use allot_core::refusal::quoted;
use allot_core::{QueueId, Refusal, Time, refuse};
use allot_store::Scope;

pub use self::delegate::Delegate;
pub use self::edits::must_pay_for_what_runs;
pub use self::registry::ADMIN;
use self::registry::{Notebook, User};
pub use self::view::View;

/// The caller names of a network probe and a metrics scraper. No user can have these names.
pub const PROBE: &str = "a probe";
pub const SCRAPER: &str = "a scraper";

/// The authenticated sender of a request.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub user: User,
    /// The id of the request's token. It is `None` if that was the server's own token, or if none was needed.
    pub token: Option<String>,
    /// The server's state at the time of the request.
    pub view: Arc<View>,
    /// This is set if the caller's credential is limited to one purpose.
    pub delegate: Option<Delegate>,
}

/// A permission, together with the object that it applies to.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    Administer,
    /// Reporting what a probe has found.
    Measure,
    /// Reading the metrics of the whole server.
    Scrape,
    /// Managing this user's tokens.
    SpeakFor(&'a str),
    WorkIn(&'a str),
    SeeWorkspace(&'a str),
    /// Changing a workspace in a way that affects all its allocations.
    ManageWorkspace(&'a str),
    SeeAllocation(&'a Allocation),
    SeeBill(&'a Allocation),
    /// Seeing the bill for one billing term, during which the allocation may have been another project's.
    SeeTerm(&'a Allocation, &'a BillingTerm),
    /// Seeing what a user has used in a workspace. That user and the workspace's members may.
    SeeOwnUse {
        workspace: &'a str,
        user: &'a str,
    },
    ManageAllocation(&'a Allocation),
    SeeJob(&'a JobSpec),
    /// Seeing only a job's state, size and priority.
    SeeOutline(&'a JobSpec),
    /// Reading a job's log. The flag says whether the job has a terminal.
    ReadLog(&'a JobSpec, bool),
    ControlJob(&'a JobSpec),
    /// Releasing a job, or any other change that lets it take resources.
    AdvanceJob(&'a JobSpec),
    /// Typing into a job's terminal, or running the job again with its secrets.
    ActAsJob(&'a JobSpec),
    SeeNotebook(&'a Notebook),
    ControlNotebook(&'a Notebook),
    EnterNotebook(&'a Notebook),
}

fn must_be_among<'a>(
    noun: &str,
    name: Option<&str>,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Result<(), Refusal> {
    match name {
        Some(name) if known.clone().all(|other| other != name) => {
            Err(Refusal::unknown(noun, name, known.collect::<BTreeSet<_>>()))
        }
        _ => Ok(()),
    }
}

impl Caller {
    /// Returns `None` if the user has been deleted or has lapsed, or the token is no longer valid.
    pub fn new(view: Arc<View>, name: &str, token: Option<&str>, now: Time) -> Option<Caller> {
        Caller::even_if_lapsed(view, name, token, now).filter(|caller| !caller.view.registry.has_lapsed(name, now))
    }

    /// A running job must not fail because its user's sign-on has run out.
    fn even_if_lapsed(view: Arc<View>, name: &str, token: Option<&str>, now: Time) -> Option<Caller> {
        let is_valid = |id| {
            view.registry.tokens.get(id).is_some_and(|token| {
                token.user == name && token.is_valid(now) && !view.registry.is_orphaned(token, now)
            })
        };
        let user = view.registry.users.get(name).filter(|_| token.is_none_or(is_valid))?.clone();
        Some(Caller { name: name.to_owned(), user, token: token.map(str::to_owned), view, delegate: None })
    }

    /// Returns this caller with their current rights, for a long-running request.
    pub fn as_of(&self, view: Arc<View>) -> Result<Caller, Refusal> {
        let now = allot_executor::now();
        let is_signed_in = |session| view.registry.sessions.get(session).is_some_and(|session| now < session.expires);
        let is_job = matches!(self.delegate, Some(Delegate::Master(_) | Delegate::Batch { .. }));
        let renew = if is_job { Caller::even_if_lapsed } else { Caller::new };
        let fresh = renew(view.clone(), &self.name, self.token.as_deref(), now);
        let Some(mut fresh) =
            fresh.filter(|_| !matches!(&self.delegate, Some(Delegate::Browser(id)) if !is_signed_in(id)))
        else {
            refuse!(Forbidden, "the token or the session of this request has ended; use another");
        };
        if is_job {
            let kept = self.user.workspaces.iter().filter(|name| fresh.may(Right::WorkIn(name)));
            fresh.user = User { workspaces: kept.cloned().collect(), ..User::default() };
        }
        Ok(Caller { delegate: self.delegate.clone(), ..fresh })
    }

    /// Returns the caller for actions that the server takes by itself.
    pub fn server() -> Caller {
        Caller {
            name: ADMIN.to_owned(),
            user: User { admin: true, ..User::default() },
            token: None,
            view: Arc::default(),
            delegate: None,
        }
    }

    /// Returns the caller for a probe or a metrics scraper, which has no user's rights.
    pub fn for_monitoring(name: &str) -> Caller {
        Caller { name: name.to_owned(), user: User::default(), token: None, view: Arc::default(), delegate: None }
    }

    pub fn layout(&self) -> &Layout {
        &self.view.layout
    }

    /// Whether the caller has a right over a queue's allocation. It is false for a queue newer than the request.
    fn in_allocation_of(&self, queue: QueueId, right: impl Fn(&Allocation) -> Right) -> bool {
        queue.index() < self.layout().queues.len() && self.may(right(self.layout().allocation_of(queue)))
    }

    /// Yields, for each allocation that the workspace is bound to, whether the caller manages it.
    fn manages_bindings<'a>(&'a self, workspace: &'a str) -> impl Iterator<Item = bool> {
        self.layout().bindings(workspace).map(|(_, allocation)| self.may(Right::ManageAllocation(allocation)))
    }

    /// Refuses a name that the caller cannot see as if it did not exist, and suggests only names that they can see.
    pub fn must_know(&self, allocation: Option<&str>, queue: Option<&str>) -> Result<(), Refusal> {
        let layout = self.layout();
        let is_seen = |allocation: &Allocation| self.may(Right::SeeAllocation(allocation));
        let allocations =
            layout.allocations.iter().filter(|allocation| is_seen(allocation)).map(|allocation| &*allocation.name);
        let queues = layout.queues.iter().filter(|queue| is_seen(&layout[queue.allocation])).map(|queue| &*queue.name);
        must_be_among("allocation", allocation, allocations).and_then(|()| must_be_among("queue", queue, queues))
    }

    pub fn may(&self, right: Right) -> bool {
        let User { admin, workspaces, projects, .. } = &self.user;
        match right {
            Right::ActAsJob(job) => job.user == self.name && self.may(Right::WorkIn(&job.workspace)),
            Right::EnterNotebook(notebook) => {
                notebook.owner == self.name && self.may(Right::WorkIn(&notebook.workspace))
            }
            Right::ControlJob(job) | Right::ReadLog(job, _)
                if self.keeps_to_workspace() && !workspaces.contains(&job.workspace) =>
            {
                false
            }
            _ if *admin => true,
            Right::Administer => false,
            Right::Measure => self.name == PROBE,
            Right::Scrape => self.name == SCRAPER,
            Right::SpeakFor(user) => user == self.name,
            Right::WorkIn(workspace) => workspaces.contains(workspace),
            Right::SeeWorkspace(name) => {
                workspaces.contains(name) || self.manages_bindings(name).any(|is_theirs| is_theirs)
            }
            Right::ManageWorkspace(name) => self.manages_bindings(name).min() == Some(true),
            Right::SeeTerm(allocation, term) => {
                projects.contains(&term.project) || allocation.owner == self.name && allocation.project == term.project
            }
            Right::SeeOwnUse { workspace, user } => workspaces.contains(workspace) || user == self.name,
            Right::SeeAllocation(allocation) => {
                self.may(Right::SeeBill(allocation)) || !allocation.workspaces.is_disjoint(workspaces)
            }
            Right::SeeBill(allocation) => projects.contains(&allocation.project) || allocation.owner == self.name,
            Right::ManageAllocation(allocation) => projects.contains(&allocation.project),
            Right::SeeJob(job) => workspaces.contains(&job.workspace) || self.may(Right::ControlJob(job)),
            Right::SeeOutline(job) => {
                self.may(Right::SeeJob(job))
                    || self.in_allocation_of(job.queue, |allocation| Right::SeeAllocation(allocation))
            }
            Right::ReadLog(job, has_terminal) => {
                job.user == self.name || workspaces.contains(&job.workspace) && job.kind == Kind::Job && !has_terminal
            }
            Right::ControlJob(job) => {
                job.user == self.name
                    || self.in_allocation_of(job.queue, |allocation| Right::ManageAllocation(allocation))
            }
            Right::AdvanceJob(job) => {
                self.may(Right::ActAsJob(job))
                    || self.in_allocation_of(job.queue, |allocation| Right::ManageAllocation(allocation))
            }
            Right::SeeNotebook(notebook) => notebook.owner == self.name || workspaces.contains(&notebook.workspace),
            Right::ControlNotebook(notebook) => notebook.owner == self.name,
        }
    }

    /// Refuses a caller who lacks the right, and says who has it.
    pub fn must(&self, right: Right) -> Result<(), Refusal> {
        if self.may(right) {
            return Ok(());
        }
        let (action, who) = match right {
            Right::Administer => ("do that".to_owned(), "a server administrator"),
            Right::Measure => ("report measurements".to_owned(), "a probe or a server administrator"),
            Right::Scrape => {
                ("read the metrics".to_owned(), "a server administrator or the bearer of the metrics token")
            }
            Right::SpeakFor(user) => (format!("act for {}", quoted(user)), "they or a server administrator"),
            Right::WorkIn(name) | Right::SeeWorkspace(name) => {
                (format!("use workspace {}", quoted(name)), "its members")
            }
            Right::ManageWorkspace(name) => (
                format!("change workspace {}", quoted(name)),
                "an administrator of all the projects that it is bound to",
            ),
            Right::SeeAllocation(allocation) | Right::SeeBill(allocation) | Right::SeeTerm(allocation, _) => {
                (format!("see allocation `{}`", allocation.name), "those who use or manage it")
            }
            Right::ManageAllocation(allocation) => {
                (format!("change allocation `{}`", allocation.name), "an administrator of its project")
            }
            Right::SeeJob(_) | Right::SeeOutline(_) | Right::SeeOwnUse { .. } => {
                ("see that job".to_owned(), "members of its workspace")
            }
            Right::ReadLog(..) => ("read that log".to_owned(), "the job's user, or for a plain job their workspace,"),
            Right::ControlJob(_) => ("change that job".to_owned(), "its user or an administrator"),
            Right::ActAsJob(_) => ("act as that job".to_owned(), "its user, while a member of its workspace,"),
            Right::AdvanceJob(_) => {
                ("change that job".to_owned(), "its user, while a member of its workspace, or an administrator")
            }
            Right::SeeNotebook(_) | Right::ControlNotebook(_) => {
                ("change that notebook".to_owned(), "its owner or a server administrator")
            }
            Right::EnterNotebook(_) => {
                ("enter that notebook".to_owned(), "its owner, while a member of its workspace,")
            }
        };
        refuse!(Forbidden, "user `{}` may not {action}; only {who} may", self.name)
    }

    /// Returns the jobs that the caller may change or, if `to_see` is set, may see. `None` means all jobs.
    pub fn scope(&self, to_see: bool) -> Option<Scope> {
        let managed =
            self.layout().allocations.iter().filter(|allocation| self.may(Right::ManageAllocation(allocation)));
        (!self.user.admin).then(|| Scope {
            // No user has an empty name.
            user: if self.keeps_to_workspace() { String::new() } else { self.name.clone() },
            workspaces: self.user.workspaces.iter().filter(|_| to_see).cloned().collect(),
            allocations: managed.map(|allocation| allocation.name.clone()).collect(),
        })
    }

    /// Returns the workspace that the caller's work goes to. An administrator who names none, and is not in exactly
    /// one, gets the layout's only workspace.
    pub fn workspace(&self, named: Option<String>) -> Result<String, Refusal> {
        let own = &self.user.workspaces;
        match named {
            Some(name) => self.must(Right::WorkIn(&name)).map(|()| name),
            None if self.user.admin && own.len() != 1 => self.layout().only_workspace().map(str::to_owned),
            None => match the_only_workspace(own.iter().collect())? {
                Some(only) => Ok(only.to_owned()),
                None => refuse!(
                    Forbidden,
                    "user `{}` is in no workspace; a server administrator adds them to one",
                    self.name
                ),
            },
        }
    }
}
