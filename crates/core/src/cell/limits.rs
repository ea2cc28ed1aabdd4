//! Limits on workspaces and users, and the ceilings of order `capacity`.

use std::fmt;

use super::accounts::Tally;
use super::{Bid, Cell};
use crate::job::JobSpec;
use crate::layout::{Layout, Limit, WHOLE_QUEUE, percent};
use crate::refusal::quoted;
use crate::resources::Resources;
use crate::units::{count, milli};
use crate::{QueueId, Refusal, refuse};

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

impl Cell {
    /// Each limit that bears on a job that acts in `queue`, with what counts against it.
    fn limits_on<'a>(&'a self, spec: &'a JobSpec, queue: QueueId) -> impl Iterator<Item = (Subject<'a>, Limit, Tally)> {
        let (layout, allocation) = (&*self.layout, self.layout[queue].allocation);
        let of_queue =
            move |queue: QueueId| (queue, false, &layout[queue].policies.limits, &self.queue(queue).accounts);
        let scopes = [
            Some(of_queue(spec.queue)),
            (queue != spec.queue).then(|| of_queue(queue)),
            Some((queue, true, &layout[allocation].policies.limits, &self.books.allocations[allocation.index()])),
        ];
        scopes.into_iter().flatten().flat_map(move |(queue, is_allocation_wide, limits, accounts)| {
            let subject = move |noun, name| Subject { layout, noun, name, queue, is_allocation_wide };
            let (workspace, user) = (&*spec.workspace, &*spec.user);
            limits.iter().flat_map(move |limits| {
                [
                    (subject("workspace", workspace), limits.workspaces.on(workspace), accounts.workspace(workspace)),
                    (subject("user", user), limits.users.on(user), accounts.user(user)),
                ]
            })
        })
    }

    /// With `alone`, as if its workspace and user had nothing else.
    fn excess<'a>(&'a self, spec: &'a JobSpec, queue: QueueId, alone: bool) -> Option<Excess<'a>> {
        let (layout, needs) = (&*self.layout, spec.shape.total());
        let over_gpus = self.limits_on(spec, queue).find_map(|(subject, limit, tally)| {
            let (most, has) = (limit.running_gpus?, if alone { 0 } else { tally.gpus });
            (needs.gpu > 0 && has + needs.gpu > most).then_some(Excess::Gpus { subject, most, has, needs: needs.gpu })
        });
        over_gpus.or_else(|| {
            layout.order(queue).filter(|order| order.has_ceilings())?;
            let (name, book) = (&*spec.workspace, self.queue(queue));
            let ceiling = Some(layout.share(queue, name).ceiling).filter(|&ceiling| ceiling < WHOLE_QUEUE)?;
            let most = book.size.part(ceiling, WHOLE_QUEUE);
            let has = if alone { Resources::default() } else { book.accounts.held(name, None) };
            let subject = Subject { layout, noun: "workspace", name, queue, is_allocation_wide: false };
            (!(most - has).covers(needs)).then_some(Excess::Ceiling { subject, ceiling, most, has, needs })
        })
    }

    /// The limit that keeps a waiting job from starting. A claimant has been counted already, and so has passed.
    pub fn limit_reached<'a>(&'a self, bid: Bid<'a>) -> Option<Excess<'a>> {
        let may_have_limits =
            self.layout.tells_owners_apart(bid.queue) || self.layout.tells_owners_apart(bid.spec.queue);
        (may_have_limits && bid.claim.is_none()).then(|| self.excess(&bid.job.spec, bid.queue, false)).flatten()
    }

    /// Refuses a submission of so many jobs that could never run within its limits, or that has too many before it.
    pub(crate) fn check_limits(&self, spec: &JobSpec, jobs: usize) -> Result<(), Refusal> {
        if !self.layout.tells_owners_apart(spec.queue) {
            return Ok(());
        }
        if let Some(excess) = self.excess(spec, spec.queue, true) {
            refuse!(NeverFits, "{excess}; ask for less, or ask an administrator to raise the limit");
        }
        for (subject, limit, tally) in self.limits_on(spec, spec.queue) {
            if let Some(most) = limit.waiting_jobs.filter(|&most| tally.waiting + jobs as u64 > most) {
                let ((who, place), most, has) = (subject.words(), count(most as usize, "job"), tally.waiting);
                let remedy = if jobs > 1 { "submit a shorter array" } else { "submit it when some have started" };
                refuse!(
                    LimitReached,
                    "{who} may have at most {most} waiting in {place}, has {has}, and this adds {jobs}; {remedy}"
                );
            }
        }
        Ok(())
    }
}
