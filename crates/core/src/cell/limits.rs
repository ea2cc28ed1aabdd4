//! Limits on workspaces and users, and the ceilings of order `capacity`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use super::accounts::{Accounts, Tally};
use super::{Cell, QueuedJob};
use crate::job::{EXTERNAL_USER, Job, JobSpec};
use crate::layout::{Layout, Limit, Policies, WHOLE_QUEUE, percent};
use crate::refusal::quoted;
use crate::resources::{Resources, Shape};
use crate::units::{count, milli};
use crate::{JobId, Priority, QueueId, Refusal, refuse};

/// The workspace or user that a limit is on, and the queue or allocation where it applies.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    layout: &'a Layout,
    noun: &'static str,
    name: &'a str,
    queue: QueueId,
    is_allocation_wide: bool,
}

impl Subject<'_> {
    /// Whether a job of the same queue counts against this limit. `workspace` is that of the job being checked.
    fn covers(&self, job: &Job, workspace: &str) -> bool {
        let spec = &job.spec;
        match self.noun {
            "workspace" => spec.workspace == self.name,
            _ => spec.user == self.name && (self.name != EXTERNAL_USER || spec.workspace == workspace),
        }
    }

    /// Returns the words for who is limited, and for where.
    fn words(&self) -> (String, String) {
        let place = if self.is_allocation_wide {
            format!("allocation `{}`", self.layout.allocation_of(self.queue).name)
        } else {
            self.layout.title(self.queue)
        };
        (format!("{} {}", self.noun, quoted(self.name)), place)
    }
}

/// The GPUs that waiting jobs would add under each limit.
pub(super) type Promised<'a> = BTreeMap<(&'static str, &'a str, Option<QueueId>), u64>;

impl<'a> Subject<'a> {
    fn key(&self) -> (&'static str, &'a str, Option<QueueId>) {
        (self.noun, self.name, (!self.is_allocation_wide).then_some(self.queue))
    }
}

/// A limit that a job would exceed by starting.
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
                let most = if most.cpu == u64::MAX { milli(most.gpu, "GPU") } else { most.to_string() };
                (subject, format!("{} ({most})", percent(ceiling)), has, needs.to_string())
            }
        };
        let (who, place) = subject.words();
        let has = has.map(|has| format!(", has {has}")).unwrap_or_default();
        write!(f, "{who} may use at most {most} at once in {place}{has}, and the job needs {needs}")
    }
}

/// What limits need to know about a job that acts in `queue`. `home` is the job's own queue.
#[derive(Clone, Copy)]
pub(super) struct LimitQuery<'a> {
    pub workspace: &'a str,
    pub user: &'a str,
    pub home: QueueId,
    pub queue: QueueId,
    pub shape: &'a Shape,
}

impl LimitQuery<'_> {
    fn of(spec: &JobSpec, queue: QueueId) -> LimitQuery<'_> {
        LimitQuery { workspace: &spec.workspace, user: &spec.user, home: spec.queue, queue, shape: &spec.shape }
    }

    /// Returns the GPUs that the job counts for.
    pub fn gpus(&self) -> u64 {
        self.shape.weigh(self.shape.total().gpu)
    }
}

impl Cell {
    /// Runs `test` on each limit that applies to a job, with what counts against it, and returns the first finding.
    fn find_limit<'a, T>(
        &'a self,
        LimitQuery { workspace, user, home, queue, .. }: LimitQuery<'a>,
        test: impl Fn(Subject<'a>, Limit, &dyn Fn() -> Tally) -> Option<T>,
    ) -> Option<T> {
        let layout = &*self.layout;
        let allocation = self.layout[queue].allocation;
        let within = |queue, is_allocation_wide, policies: &Policies, accounts: &Accounts| {
            let limits = policies.limits.as_ref()?;
            let subject = |noun, name| Subject { layout, noun, name, queue, is_allocation_wide };
            test(subject("workspace", workspace), limits.workspaces.on(workspace), &|| accounts.workspace(workspace))
                .or_else(|| test(subject("user", user), limits.users.on(user), &|| accounts.user(user, workspace)))
        };
        let of_queue = |queue: QueueId| within(queue, false, &layout[queue].policies, &self.queue(queue).accounts);
        of_queue(home).or_else(|| (queue != home).then(|| of_queue(queue))?).or_else(|| {
            within(queue, true, &layout[allocation].policies, &self.indexes.allocations[allocation.index()])
        })
    }

    /// Returns a limit that the job would exceed. With `alone`, its workspace and user are taken to hold nothing else.
    pub(super) fn excess<'a>(&'a self, query: LimitQuery<'a>, alone: bool) -> Option<Excess<'a>> {
        let needs = query.gpus();
        let over_gpus = self.find_limit(query, |subject, limit, tally| {
            let most = limit.running_gpus?;
            let has = if alone { 0 } else { tally().gpus };
            (needs > 0 && has + needs > most).then_some(Excess::Gpus { subject, most, has, needs })
        });
        over_gpus.or_else(|| self.over_ceiling(query, alone))
    }

    /// Returns a workspace's ceiling in a queue, and what that comes to. It is of the size that the queue may reach, since a
    /// job that waits for nodes would otherwise never ask for them.
    fn ceiling_of(&self, queue: QueueId, workspace: &str) -> Option<(u64, Resources)> {
        let layout = &*self.layout;
        layout.owner_order(queue).filter(|order| order.has_ceilings())?;
        let ceiling = Some(layout.share(queue, workspace).ceiling).filter(|&ceiling| ceiling < WHOLE_QUEUE)?;
        let size = self.queue(queue).size;
        let gpu = layout.ceiling(queue).gpu;
        let later = Resources { gpu, ..Resources::default() }.part(ceiling, WHOLE_QUEUE);
        let unbounded = Resources { cpu: u64::MAX, memory: u64::MAX, ..later };
        Some((ceiling, if gpu > size.gpu { unbounded } else { size.part(ceiling, WHOLE_QUEUE) }))
    }

    fn over_ceiling<'a>(&'a self, query: LimitQuery<'a>, alone: bool) -> Option<Excess<'a>> {
        let LimitQuery { workspace: name, queue, shape, .. } = query;
        let needs = shape.total();
        let (ceiling, most) = self.ceiling_of(queue, name)?;
        let has = if alone { Resources::default() } else { self.queue(queue).accounts.held(name, None) };
        let subject = Subject { layout: &self.layout, noun: "workspace", name, queue, is_allocation_wide: false };
        (!(most - has).covers(needs)).then_some(Excess::Ceiling { subject, ceiling, most, has, needs })
    }

    /// Whether a job would be within its limits on GPUs, if other waiting jobs had started too.
    pub(super) fn is_within_limits_beside<'a>(&'a self, job: &'a Job, promised: &Promised<'a>) -> bool {
        let query = LimitQuery::of(&job.spec, job.spec.queue);
        let exceeded = self.find_limit(query, |subject, limit, tally| {
            let has = tally().gpus + promised.get(&subject.key()).unwrap_or(&0);
            (query.gpus() > 0 && has + query.gpus() > limit.running_gpus?).then_some(())
        });
        let LimitQuery { workspace, queue, .. } = query;
        let under_ceiling = promised.get(&("ceiling", workspace, Some(queue))).unwrap_or(&0) + query.shape.total().gpu;
        let has = || self.queue(queue).accounts.held(workspace, None).gpu;
        exceeded.is_none()
            && self.ceiling_of(queue, workspace).is_none_or(|(_, most)| has() + under_ceiling <= most.gpu)
    }

    pub(super) fn count_against_limits<'a>(&'a self, job: &'a Job, promised: &mut Promised<'a>) {
        *promised.entry(("ceiling", &job.spec.workspace, Some(job.spec.queue))).or_default() +=
            job.spec.shape.total().gpu;
        let (query, promised) = (LimitQuery::of(&job.spec, job.spec.queue), RefCell::new(promised));
        self.find_limit(query, |subject, _, _| {
            *promised.borrow_mut().entry(subject.key()).or_default() += query.gpus();
            None::<()>
        });
    }

    /// Returns the limit that keeps a waiting job from starting. A claimant is counted already, so it has passed.
    pub fn limit_reached<'a>(&'a self, queued: QueuedJob<'a>) -> Option<Excess<'a>> {
        (self.layout.tracks_owner_of(queued) && queued.claim.is_none())
            .then(|| self.excess(LimitQuery::of(&queued.job.spec, queued.queue), false))
            .flatten()
    }

    /// Whether a limit on GPUs holds a waiting job back, as it then does all its owner's jobs with as many.
    pub(crate) fn is_at_gpu_limit(&self, queued: QueuedJob) -> bool {
        matches!(self.limit_reached(queued), Some(Excess::Gpus { .. }))
    }

    /// Whether a limit on GPUs holds a job back in its own queue, and an eviction might change that.
    pub(crate) fn could_evict_to_meet_limit(&self, queued: QueuedJob) -> bool {
        let query = LimitQuery::of(&queued.job.spec, queued.queue);
        !queued.is_guest() && self.is_at_gpu_limit(queued) && self.may_be_relieved(query, queued.priority)
    }

    /// Whether a job might come within its limits by evicting its own workspace's or user's jobs of lower priority.
    pub(super) fn may_be_relieved(&self, query: LimitQuery, priority: Priority) -> bool {
        let lower = [Priority::Low, Priority::Medium].iter().filter(|&&other| other < priority).count();
        let stays_over = self.find_limit(query, |_, limit, tally| {
            let Tally { gpus, evictable_gpus, .. } = tally();
            (gpus - evictable_gpus[..lower].iter().sum::<u64>() + query.gpus() > limit.running_gpus?).then_some(())
        });
        lower > 0 && stays_over.is_none()
    }

    /// Whether `job` may evict `other` in order to come within its limits, or may count on `other` stopping anyway.
    pub fn yields_under_limit(&self, other: &Job, job: QueuedJob) -> bool {
        let is_leaving = other.attempt().map(|attempt| attempt.stop.is_some());
        other.spec.queue == job.spec.queue
            && Some(other.id) != job.spec.parent
            && is_leaving.is_some_and(|is_leaving| is_leaving || other.priority < job.priority)
    }

    /// Whether a waiting job would be within its limits, once these jobs of its queue had gone.
    pub fn is_within_limits_without(&self, job: QueuedJob, leaving: &[JobId]) -> bool {
        let query = LimitQuery::of(&job.job.spec, job.queue);
        let over = self.find_limit(query, |subject, limit, tally| {
            let theirs = leaving.iter().map(|&id| &self[id]).filter(|other| subject.covers(other, query.workspace));
            let freed: u64 = theirs.map(|other| other.spec.shape.weigh(other.held().gpu)).sum();
            (query.gpus() > 0 && tally().gpus.saturating_sub(freed) + query.gpus() > limit.running_gpus?).then_some(())
        });
        over.is_none() && self.over_ceiling(query, false).is_none()
    }

    /// Whether a claimant's victims still count against its limits.
    pub fn awaits_room_under_limit(&self, job: &Job) -> bool {
        let mut victims = job.claim.iter().flat_map(|claim| &claim.over_limit).filter_map(|&id| self.job(id));
        victims.any(|victim| victim.attempt().is_some_and(|attempt| attempt.stop.is_some()))
    }

    /// Refuses a submission of `jobs` jobs if they could never run within their limits, or if too many would be
    /// waiting.
    pub(crate) fn check_limits(&self, spec: &JobSpec, jobs: usize) -> Result<(), Refusal> {
        if !self.layout.tracks_owners(spec.queue) {
            return Ok(());
        }
        let query = LimitQuery::of(spec, spec.queue);
        if let Some(excess) = self.excess(query, true) {
            refuse!(NeverFits, "{excess}; ask for less, or ask an administrator to raise the limit");
        }
        let too_many = self.find_limit(query, |subject, limit, tally| {
            Some((subject, limit.waiting_jobs?, tally().waiting)).filter(|&(_, most, has)| has + jobs as u64 > most)
        });
        let Some((subject, most, has)) = too_many else { return Ok(()) };
        let (who, place) = subject.words();
        let most = count(most as usize, "job");
        let remedy = if jobs > 1 { "submit a shorter array" } else { "submit it when some have started" };
        refuse!(
            LimitReached,
            "{who} may have at most {most} waiting in {place}, has {has}, and this adds {jobs}; {remedy}"
        )
    }
}
