//! Programs whose credentials serve one purpose: application masters, batch jobs, outside schedulers and browsers.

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
/// What Slurm's commands need in order to look, and then in order to act.
const BATCH_READS: [&str; 9] = [
    "/api/v1/jobs",
    "/api/v1/jobs/{id}",
    "/api/v1/jobs/{id}/wait",
    "/api/v1/jobs/{id}/logs",
    "/api/v1/me",
    "/api/v1/nodes",
    "/api/v1/queues",
    "/api/v1/server",
    "/api/v1/workspaces",
];
const BATCH_ACTS: [(&str, &str); 8] = [
    ("POST", "/api/v1/jobs"),
    ("POST", "/api/v1/jobs/dry-run"),
    ("PATCH", "/api/v1/jobs/{id}"),
    ("POST", "/api/v1/jobs/{id}/cancel"),
    ("POST", "/api/v1/jobs/{id}/requeue"),
    ("POST", "/api/v1/jobs/{id}/exec"),
    ("GET", "/api/v1/snapshots/{snapshot}"),
    ("PUT", "/api/v1/snapshots/{snapshot}"),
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
    /// A batch job. One that is an application master's child may only see and requeue itself, or the master could
    /// act through it.
    Batch {
        child: Option<JobId>,
    },
    Scheduler(String),
}

impl Caller {
    /// Returns the caller for a job's token. It is the job's user with one role only, member of the job's
    /// workspace, and it keeps that role only while the user has it.
    pub fn for_job(view: Arc<View>, delegate: Delegate, spec: &JobSpec, now: Time) -> Option<Caller> {
        let owner = Caller::even_if_lapsed(view, &spec.user, None, now)?;
        let workspaces =
            owner.may(Right::WorkIn(&spec.workspace)).then(|| spec.workspace.clone()).into_iter().collect();
        Some(Caller { user: User { workspaces, ..User::default() }, delegate: Some(delegate), ..owner })
    }

    pub fn for_scheduler(view: Arc<View>, name: &str) -> Caller {
        let delegate = Some(Delegate::Scheduler(name.to_owned()));
        // No user can have this name.
        Caller { name: format!("scheduler {name}"), user: User::default(), token: None, view, delegate }
    }

    pub fn master(&self) -> Option<JobId> {
        if let Some(Delegate::Master(id)) = self.delegate { Some(id) } else { None }
    }

    /// Returns the only job that the caller may see, if there is such a limit.
    pub fn sole_job(&self) -> Option<JobId> {
        if let Some(Delegate::Batch { child }) = self.delegate { child } else { None }
    }

    /// Whether the caller is a batch job, whose user's own jobs elsewhere are out of its reach.
    pub fn keeps_to_workspace(&self) -> bool {
        matches!(self.delegate, Some(Delegate::Batch { .. }))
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
            && self.sole_job().is_none_or(|own| job.id == own)
            && self.master().is_none_or(|master| job.id == master || job.spec.parent == Some(master))
    }

    pub fn sees_scheduler(&self, scheduler: &OutsideScheduler) -> bool {
        self.may(Right::Administer) || scheduler.workspaces.iter().any(|name| self.may(Right::SeeWorkspace(name)))
    }

    /// Refuses a route that a delegate may not use. `route` is the declared pattern, such as `/api/v1/jobs/{id}`.
    pub fn must_reach(&self, method: &str, route: &str) -> Result<(), Refusal> {
        let is_shut_out = || self.view.registry.identities.get(&self.name).is_some_and(|it| it.grant.is_none());
        match self.delegate {
            Some(_) if (method, route) == ("POST", "/api/v1/jobs") && is_shut_out() => {
                refuse!(Forbidden, "the sign-on provider has refused this job's user; they must sign in again")
            }
            Some(_) if route.is_empty() => refuse!(NotFound, "there is no such route; /openapi.json lists them"),
            Some(Delegate::Master(id)) if !MASTER_ROUTES.contains(&(method, route)) => refuse!(
                Forbidden,
                "the token of job {id} serves only to list nodes and to start, watch and cancel its children; use a user's token"
            ),
            Some(Delegate::Batch { child })
                if BATCH_ACTS.contains(&(method, route)) && (child.is_none() || route.ends_with("/requeue")) =>
            {
                Ok(())
            }
            Some(Delegate::Batch { .. }) if method != "GET" || !BATCH_READS.contains(&route) => {
                refuse!(Forbidden, "a batch job's token serves only Slurm's commands; use a user's token")
            }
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
