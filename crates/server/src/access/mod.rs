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

/// No user can have these names.
pub const PROBE: &str = "a probe";
pub const SCRAPER: &str = "a scraper";

#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub user: User,
    /// The id of the token that they came with, unless it was the server's own or none was needed.
    pub token: Option<String>,
    /// As of their request.
    pub view: Arc<View>,
    /// Set for a program whose token serves one purpose.
    pub delegate: Option<Delegate>,
}

#[derive(Clone, Copy)]
pub enum Right<'a> {
    Administer,
    /// Reporting what a probe has found.
    Measure,
    /// Reading the metrics of the whole server.
    Scrape,
    /// Over this user's tokens.
    SpeakFor(&'a str),
    WorkIn(&'a str),
    SeeWorkspace(&'a str),
    /// In what reaches all its allocations.
    ManageWorkspace(&'a str),
    SeeAllocation(&'a Allocation),
    SeeBill(&'a Allocation),
    /// The bill for a time in which it may have been another project's.
    SeeTerm(&'a Allocation, &'a BillingTerm),
    /// What they used there, by no more right than that of a team.
    SeeOwnUse {
        workspace: &'a str,
        user: &'a str,
    },
    ManageAllocation(&'a Allocation),
    SeeJob(&'a JobSpec),
    /// Its state, size and priority.
    SeeOutline(&'a JobSpec),
    /// With whether the job has a terminal.
    ReadLog(&'a JobSpec, bool),
    ControlJob(&'a JobSpec),
    /// Releasing it, or anything else that has it take room.
    AdvanceJob(&'a JobSpec),
    /// Typing into it, or running it again with its secrets.
    ActAsJob(&'a JobSpec),
    SeeNotebook(&'a Notebook),
    ControlNotebook(&'a Notebook),
    EnterNotebook(&'a Notebook),
}

fn among<'a>(noun: &str, name: Option<&str>, known: impl Iterator<Item = &'a str> + Clone) -> Result<(), Refusal> {
    match name {
        Some(name) if known.clone().all(|it| it != name) => {
            Err(Refusal::unknown(noun, name, known.collect::<BTreeSet<_>>()))
        }
        _ => Ok(()),
    }
}

impl Caller {
    /// `None` once the user has gone, or the token is no longer valid.
    pub fn new(view: Arc<View>, name: &str, token: Option<&str>, now: Time) -> Option<Caller> {
        let is_valid = |id| view.registry.tokens.get(id).is_some_and(|token| token.user == name && token.is_valid(now));
        let user = view.registry.users.get(name).filter(|_| token.is_none_or(is_valid))?.clone();
        Some(Caller { name: name.to_owned(), user, token: token.map(str::to_owned), view, delegate: None })
    }

    /// The same caller with the rights that they have now, for a request that lasts.
    pub fn as_of(&self, view: Arc<View>) -> Result<Caller, Refusal> {
        let now = allot_executor::now();
        let is_signed_in = |session| view.registry.sessions.get(session).is_some_and(|it| now < it.expires);
        let fresh = Caller::new(view.clone(), &self.name, self.token.as_deref(), now);
        let Some(mut fresh) =
            fresh.filter(|_| !matches!(&self.delegate, Some(Delegate::Browser(it)) if !is_signed_in(it)))
        else {
            refuse!(Forbidden, "the token or the session of this request has ended; use another");
        };
        if self.master().is_some() {
            let kept = self.user.workspaces.iter().filter(|name| fresh.may(Right::WorkIn(name)));
            fresh.user = User { workspaces: kept.cloned().collect(), ..User::default() };
        }
        Ok(Caller { delegate: self.delegate.clone(), ..fresh })
    }

    /// For what the server does by itself.
    pub fn server() -> Caller {
        Caller {
            name: ADMIN.to_owned(),
            user: User { admin: true, ..User::default() },
            token: None,
            view: Arc::default(),
            delegate: None,
        }
    }

    /// The probe or the scraper.
    pub fn instrument(name: &str) -> Caller {
        Caller { name: name.to_owned(), user: User::default(), token: None, view: Arc::default(), delegate: None }
    }

    pub fn layout(&self) -> &Layout {
        &self.view.layout
    }

    /// A queue may be newer than the request.
    fn in_allocation_of(&self, queue: QueueId, right: impl Fn(&Allocation) -> Right) -> bool {
        queue.index() < self.layout().queues.len() && self.may(right(self.layout().allocation_of(queue)))
    }

    fn manages_bindings<'a>(&'a self, workspace: &'a str) -> impl Iterator<Item = bool> {
        self.layout().bindings(workspace).map(|(_, it)| self.may(Right::ManageAllocation(it)))
    }

    /// Refuses a name that they cannot see just as one that does not exist, and offers only those that they can.
    pub fn must_know(&self, allocation: Option<&str>, queue: Option<&str>) -> Result<(), Refusal> {
        let (layout, is_seen) = (self.layout(), |it: &Allocation| self.may(Right::SeeAllocation(it)));
        let allocations = layout.allocations.iter().filter(|it| is_seen(it)).map(|it| &*it.name);
        let queues = layout.queues.iter().filter(|it| is_seen(&layout[it.allocation])).map(|it| &*it.name);
        among("allocation", allocation, allocations).and_then(|()| among("queue", queue, queues))
    }

    pub fn may(&self, right: Right) -> bool {
        let User { admin, workspaces, projects, .. } = &self.user;
        match right {
            Right::ActAsJob(job) => job.user == self.name && self.may(Right::WorkIn(&job.workspace)),
            Right::EnterNotebook(it) => it.owner == self.name && self.may(Right::WorkIn(&it.workspace)),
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
            Right::SeeTerm(it, term) => {
                projects.contains(&term.project) || it.owner == self.name && it.project == term.project
            }
            Right::SeeOwnUse { workspace, user } => workspaces.contains(workspace) || user == self.name,
            Right::SeeAllocation(it) => self.may(Right::SeeBill(it)) || !it.workspaces.is_disjoint(workspaces),
            Right::SeeBill(it) => projects.contains(&it.project) || it.owner == self.name,
            Right::ManageAllocation(it) => projects.contains(&it.project),
            Right::SeeJob(job) => workspaces.contains(&job.workspace) || self.may(Right::ControlJob(job)),
            Right::SeeOutline(job) => {
                self.may(Right::SeeJob(job)) || self.in_allocation_of(job.queue, |it| Right::SeeAllocation(it))
            }
            Right::ReadLog(job, has_terminal) => {
                job.user == self.name || workspaces.contains(&job.workspace) && job.kind == Kind::Job && !has_terminal
            }
            Right::ControlJob(job) => {
                job.user == self.name || self.in_allocation_of(job.queue, |it| Right::ManageAllocation(it))
            }
            Right::AdvanceJob(job) => {
                self.may(Right::ActAsJob(job)) || self.in_allocation_of(job.queue, |it| Right::ManageAllocation(it))
            }
            Right::SeeNotebook(it) => it.owner == self.name || workspaces.contains(&it.workspace),
            Right::ControlNotebook(it) => it.owner == self.name,
        }
    }

    pub fn must(&self, right: Right) -> Result<(), Refusal> {
        if self.may(right) {
            return Ok(());
        }
        let (deed, who) = match right {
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
            Right::SeeAllocation(it) | Right::SeeBill(it) | Right::SeeTerm(it, _) => {
                (format!("see allocation `{}`", it.name), "those who use or manage it")
            }
            Right::ManageAllocation(it) => {
                (format!("change allocation `{}`", it.name), "an administrator of its project")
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
        refuse!(Forbidden, "user `{}` may not {deed}; only {who} may", self.name)
    }

    /// The jobs that they may change, or with `to_see` see. `None` is all.
    pub fn scope(&self, to_see: bool) -> Option<Scope> {
        let managed = self.layout().allocations.iter().filter(|it| self.may(Right::ManageAllocation(it)));
        (!self.user.admin).then(|| Scope {
            user: self.name.clone(),
            workspaces: self.user.workspaces.iter().filter(|_| to_see).cloned().collect(),
            allocations: managed.map(|it| it.name.clone()).collect(),
        })
    }

    /// The workspace that their work goes to. An administrator's is left to the layout, where it is the only one.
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
