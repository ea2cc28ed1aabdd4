//! Limits on workspaces and users, and the ceilings of order `capacity`.

use std::fmt;

use super::accounts::{Accounts, Tally};
use super::{Cell, QueuedJob};
use crate::job::{EXTERNAL_USER, Job, JobSpec};
use crate::layout::{Layout, Limit, Policies, WHOLE_QUEUE, percent};
use crate::refusal::quoted;
use crate::resources::Resources;
use crate::units::{count, milli};
use crate::{JobId, Priority, QueueId, Refusal, refuse};

/// Whose limit, and where it holds.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    layout: &'a Layout,
    noun: &'static str,
    name: &'a str,
    queue: QueueId,
    is_allocation_wide: bool,
}

impl Subject<'_> {
    /// Whether a job of the same queue counts against it, given the workspace of the job that asks.
    fn covers(&self, job: &Job, workspace: &str) -> bool {
        let spec = &job.spec;
        match self.noun {
            "workspace" => spec.workspace == self.name,
            _ => spec.user == self.name && (self.name != EXTERNAL_USER || spec.workspace == workspace),
        }
    }

    fn words(&self) -> (String, String) {
        let place = match self.is_allocation_wide {
            true => format!("allocation `{}`", self.layout.allocation_of(self.queue).name),
            false => self.layout.title(self.queue),
        };
        (format!("{} {}", self.noun, quoted(self.name)), place)
    }
}

/// A limit that a job would pass by starting.
pub enum Excess<'a> {
    Gpus { subject: Subject<'a>, most: u64, has: u64, needs: u64 },
    Ceiling { subject: Subject<'a>, ceiling: u64, most: Resources, has: Resources, needs: Resources },
}

impl fmt::Display for Excess<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (subject, most, has, needs) = match *self {
            Excess::Gpus { subject, most, has, needs } => {
                (subject, milli(most, "GPU"), (has > 0).then(|| milli(has, "GPU")), milli(needs, "GPU"))
            }
            Excess::Ceiling { subject, ceiling, most, has, needs } => {
                let has = (has != Resources::default()).then(|| has.to_string());
                (subject, format!("{} ({most})", percent(ceiling)), has, needs.to_string())
            }
        };
        let ((who, place), has) = (subject.words(), has.map(|has| format!(", has {has}")).unwrap_or_default());
        write!(f, "{who} may use at most {most} at once in {place}{has}, and the job needs {needs}")
    }
}

/// A job, as far as limits go, acting in `queue`.
#[derive(Clone, Copy)]
pub(super) struct Asker<'a> {
    pub workspace: &'a str,
    pub user: &'a str,
    pub home: QueueId,
    pub queue: QueueId,
    pub needs: Resources,
}

impl Asker<'_> {
    fn of(spec: &JobSpec, queue: QueueId) -> Asker<'_> {
        Asker { workspace: &spec.workspace, user: &spec.user, home: spec.queue, queue, needs: spec.shape.total() }
    }
}

impl Cell {
    /// The first that `test` finds among the limits that bear on a job. It is given what counts against each.
    fn find_limit<'a, T>(
        &'a self,
        Asker { workspace, user, home, queue, .. }: Asker<'a>,
        test: impl Fn(Subject<'a>, Limit, &dyn Fn() -> Tally) -> Option<T>,
    ) -> Option<T> {
        let (layout, allocation) = (&*self.layout, self.layout[queue].allocation);
        let within = |queue, is_allocation_wide, policies: &Policies, accounts: &Accounts| {
            let (limits, subject) =
                (policies.limits.as_ref()?, |noun, name| Subject { layout, noun, name, queue, is_allocation_wide });
            test(subject("workspace", workspace), limits.workspaces.on(workspace), &|| accounts.workspace(workspace))
                .or_else(|| test(subject("user", user), limits.users.on(user), &|| accounts.user(user, workspace)))
        };
        let of_queue = |queue: QueueId| within(queue, false, &layout[queue].policies, &self.queue(queue).accounts);
        of_queue(home).or_else(|| (queue != home).then(|| of_queue(queue))?).or_else(|| {
            within(queue, true, &layout[allocation].policies, &self.indexes.allocations[allocation.index()])
        })
    }

    /// With `alone`, as if its workspace and user had nothing else.
    pub(super) fn excess<'a>(&'a self, asker: Asker<'a>, alone: bool) -> Option<Excess<'a>> {
        let needs = asker.needs;
        let over_gpus = self.find_limit(asker, |subject, limit, tally| {
            let (most, has) = (limit.running_gpus?, if alone { 0 } else { tally().gpus });
            (needs.gpu > 0 && has + needs.gpu > most).then_some(Excess::Gpus { subject, most, has, needs: needs.gpu })
        });
        over_gpus.or_else(|| self.over_ceiling(asker, alone))
    }

    fn over_ceiling<'a>(&'a self, asker: Asker<'a>, alone: bool) -> Option<Excess<'a>> {
        let (layout, Asker { workspace: name, queue, needs, .. }) = (&*self.layout, asker);
        layout.owner_order(queue).filter(|order| order.has_ceilings())?;
        let book = self.queue(queue);
        let ceiling = Some(layout.share(queue, name).ceiling).filter(|&ceiling| ceiling < WHOLE_QUEUE)?;
        let most = book.size.part(ceiling, WHOLE_QUEUE);
        let has = if alone { Resources::default() } else { book.accounts.held(name, None) };
        let subject = Subject { layout, noun: "workspace", name, queue, is_allocation_wide: false };
        (!(most - has).covers(needs)).then_some(Excess::Ceiling { subject, ceiling, most, has, needs })
    }

    /// The limit that keeps a waiting job from starting. A claimant has been counted already, and so has passed.
    pub fn limit_reached<'a>(&'a self, queued: QueuedJob<'a>) -> Option<Excess<'a>> {
        let may_have_limits =
            self.layout.tells_owners_apart(queued.queue) || self.layout.tells_owners_apart(queued.spec.queue);
        (may_have_limits && queued.claim.is_none())
            .then(|| self.excess(Asker::of(&queued.job.spec, queued.queue), false))
            .flatten()
    }

    /// Whether the GPUs that its side holds at lower priorities might account for all that keeps a job waiting.
    pub(super) fn may_be_relieved(&self, asker: Asker, priority: Priority) -> bool {
        let lower = [Priority::Low, Priority::Medium].iter().filter(|&&other| other < priority).count();
        let stays_over = self.find_limit(asker, |_, limit, tally| {
            let Tally { gpus, evictable_gpus, .. } = tally();
            (gpus - evictable_gpus[..lower].iter().sum::<u64>() + asker.needs.gpu > limit.running_gpus?).then_some(())
        });
        lower > 0 && stays_over.is_none()
    }

    /// Whether a job may have another stopped in order to come within its limits, or may count on its stopping.
    pub fn yields_under_limit(&self, other: &Job, job: QueuedJob) -> bool {
        let is_leaving = other.attempt().map(|attempt| attempt.stop.is_some());
        other.spec.queue == job.spec.queue
            && Some(other.id) != job.spec.parent
            && is_leaving.is_some_and(|is_leaving| is_leaving || other.priority < job.priority)
    }

    /// Whether a waiting job would be within its limits, once these jobs of its queue had gone.
    pub fn is_within_limits_without(&self, job: QueuedJob, leaving: &[JobId]) -> bool {
        let asker = Asker::of(&job.job.spec, job.queue);
        let over = self.find_limit(asker, |subject, limit, tally| {
            let theirs = leaving.iter().map(|&id| &self[id]).filter(|other| subject.covers(other, asker.workspace));
            let freed: u64 = theirs.map(|other| other.held().gpu).sum();
            (asker.needs.gpu > 0 && tally().gpus.saturating_sub(freed) + asker.needs.gpu > limit.running_gpus?)
                .then_some(())
        });
        over.is_none() && self.over_ceiling(asker, false).is_none()
    }

    /// Whether a claimant's victims still count against its limits.
    pub fn awaits_room_under_limit(&self, job: &Job) -> bool {
        let mut victims = job.claim.iter().flat_map(|claim| &claim.over_limit).filter_map(|&id| self.job(id));
        victims.any(|victim| victim.attempt().is_some_and(|attempt| attempt.stop.is_some()))
    }

    /// Refuses a submission of so many jobs that could never run within its limits, or that has too many before it.
    pub(crate) fn check_limits(&self, spec: &JobSpec, jobs: usize) -> Result<(), Refusal> {
        if !self.layout.tells_owners_apart(spec.queue) {
            return Ok(());
        }
        let asker = Asker::of(spec, spec.queue);
        if let Some(excess) = self.excess(asker, true) {
            refuse!(NeverFits, "{excess}; ask for less, or ask an administrator to raise the limit");
        }
        let too_many = self.find_limit(asker, |subject, limit, tally| {
            Some((subject, limit.waiting_jobs?, tally().waiting)).filter(|&(_, most, has)| has + jobs as u64 > most)
        });
        let Some((subject, most, has)) = too_many else { return Ok(()) };
        let ((who, place), most) = (subject.words(), count(most as usize, "job"));
        let remedy = if jobs > 1 { "submit a shorter array" } else { "submit it when some have started" };
        refuse!(
            LimitReached,
            "{who} may have at most {most} waiting in {place}, has {has}, and this adds {jobs}; {remedy}"
        )
    }
}
