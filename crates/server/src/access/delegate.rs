//! Programs whose credentials serve one purpose: application masters, outside schedulers and browsers.

use std::sync::Arc;

use allot_core::job::{Job, JobSpec};
use allot_core::{JobId, Refusal, Time, refuse};

use super::{Caller, Right};
use crate::access::View;
use crate::access::registry::{OutsideScheduler, User};

const MASTER_ROUTES: [(&str, &str); 7] = [
    ("POST", "/api/v1/jobs"),
    ("GET", "/api/v1/jobs"),
    ("GET", "/api/v1/jobs/{id}"),
    ("GET", "/api/v1/jobs/{id}/wait"),
    ("GET", "/api/v1/jobs/{id}/logs"),
    ("POST", "/api/v1/jobs/{id}/cancel"),
    ("GET", "/api/v1/nodes"),
];
const SCHEDULER_ROUTES: [(&str, &str); 3] =
    [("GET", "/api/v1/cell"), ("GET", "/api/v1/cell/changes"), ("POST", "/api/v1/cell/transactions")];

/// These routes make credentials that would outlast a browser's session.
const MINTING_ROUTES: [(&str, &str); 5] = [
    ("GET", "/api/v1/me/webhook-secret"),
    ("POST", "/api/v1/tokens"),
    ("POST", "/api/v1/tickets"),
    ("POST", "/api/v1/session"),
    ("PUT", "/api/v1/schedulers/{scheduler}"),
];

/// A caller whose credential is limited to one purpose.
#[derive(Clone)]
pub enum Delegate {
    /// A signed-in browser, with the id of its session.
    Browser(String),
    Master(JobId),
    Scheduler(String),
}

impl Caller {
    /// Returns the caller for an application master. It is the job's user with one role only, member of the job's
    /// workspace, and it keeps that role only while the user has it.
    pub fn for_master(view: Arc<View>, id: JobId, spec: &JobSpec, now: Time) -> Option<Caller> {
        let owner = Caller::new(view, &spec.user, None, now)?;
        let workspaces =
            owner.may(Right::WorkIn(&spec.workspace)).then(|| spec.workspace.clone()).into_iter().collect();
        Some(Caller { user: User { workspaces, ..User::default() }, delegate: Some(Delegate::Master(id)), ..owner })
    }

    pub fn for_scheduler(view: Arc<View>, name: &str) -> Caller {
        let delegate = Some(Delegate::Scheduler(name.to_owned()));
        // No user can have this name.
        Caller { name: format!("scheduler {name}"), user: User::default(), token: None, view, delegate }
    }

    pub fn master(&self) -> Option<JobId> {
        if let Some(Delegate::Master(id)) = self.delegate { Some(id) } else { None }
    }

    pub fn must_be_a_scheduler(&self) -> Result<&str, Refusal> {
        let Some(Delegate::Scheduler(name)) = &self.delegate else {
            refuse!(Forbidden, "this route is for outside schedulers; use a token from `allot scheduler create`");
        };
        Ok(name)
    }

    /// Whether the caller may know that a job exists. An application master knows only of itself and its children.
    pub fn knows_of(&self, job: &Job) -> bool {
        self.may(Right::SeeOutline(&job.spec))
            && self.master().is_none_or(|master| job.id == master || job.spec.parent == Some(master))
    }

    pub fn sees_scheduler(&self, scheduler: &OutsideScheduler) -> bool {
        self.may(Right::Administer) || scheduler.workspaces.iter().any(|name| self.may(Right::SeeWorkspace(name)))
    }

    /// Refuses a route that a delegate may not use. `route` is the declared pattern, such as `/api/v1/jobs/{id}`.
    pub fn must_reach(&self, method: &str, route: &str) -> Result<(), Refusal> {
        match self.delegate {
            Some(_) if route.is_empty() => refuse!(NotFound, "there is no such route; /openapi.json lists them"),
            Some(Delegate::Master(id)) if !MASTER_ROUTES.contains(&(method, route)) => refuse!(
                Forbidden,
                "the token of job {id} serves only to list nodes and to start, watch and cancel its children; use a user's token"
            ),
            Some(Delegate::Scheduler(_)) if !SCHEDULER_ROUTES.contains(&(method, route)) => {
                refuse!(Forbidden, "a scheduler's token serves only the routes under /api/v1/cell; use a user's token")
            }
            Some(Delegate::Browser(_)) if MINTING_ROUTES.contains(&(method, route)) => {
                refuse!(Forbidden, "a browser's session cannot make credentials; use a token")
            }
            _ => Ok(()),
        }
    }
}
