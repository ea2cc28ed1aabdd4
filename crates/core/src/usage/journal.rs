//! What jobs have held, summed up by account. The store keeps these sums for jobs that have ended.

use rustc_hash::FxHashMap;

use super::{BilledSlice, Ownership};
use crate::job::{Job, Outcome, WorkerPlacement};
use crate::layout::{Layout, QueueKind, ResourceTime};
use crate::resources::{Devices, Resources};
use crate::units::WHOLE;
use crate::{QueueId, Span, Time};

pub const DAY: Span = Span::secs(86_400);

/// The key under which use is summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    /// Days since the epoch, in UTC. It is 0 in a journal that does not tell days apart.
    pub day: u64,
    pub queue: QueueId,
    /// The index of the billing term in the queue's allocation.
    pub term: usize,
    /// `workspace` and `user` are both empty in the account that records how the queue's own GPUs were used.
    pub workspace: String,
    pub user: String,
}

impl Account {
    pub(super) fn holder(&self) -> Option<(&str, &str)> {
        (!self.workspace.is_empty()).then_some((&*self.workspace, &*self.user))
    }
}

/// Use over time, in the units of [`ResourceTime`]. Every field but `cpu` counts GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Use {
    pub gpu: u128,
    pub cpu: u128,
    /// The part of `gpu` that was borrowed.
    pub borrowed: u128,
    /// The part of `gpu` whose attempts were evicted.
    pub lost: u128,
    /// The part of `gpu` in which the GPUs were seen to do nothing.
    pub wasted: u128,
    /// How much of the queue's own capacity was held by any job. After a resize, that may be another queue's job.
    pub occupied: u128,
    /// The part of `occupied` that borrowers held.
    pub lent: u128,
}

impl Use {
    pub(super) fn add(&mut self, other: &Use) {
        self.gpu += other.gpu;
        self.cpu += other.cpu;
        self.borrowed += other.borrowed;
        self.lost += other.lost;
        self.wasted += other.wasted;
        self.occupied += other.occupied;
        self.lent += other.lent;
    }
}

/// Use summed by account.
#[derive(Default)]
pub struct Journal {
    by_day: bool,
    pub accounts: FxHashMap<Account, Use>,
}

impl Journal {
    pub fn by_day() -> Journal {
        Journal { by_day: true, ..Journal::default() }
    }

    /// Records use over a period, split wherever the day or the allocation's billing term changes.
    fn record(
        &mut self,
        layout: &Layout,
        (queue, workspace, user): (QueueId, &str, &str),
        (from, to): (Time, Time),
        used_in: impl Fn(Span) -> Use,
    ) {
        for (term, (_, mut start, end)) in layout.allocation_of(queue).terms_within(from, to).enumerate() {
            while start < end {
                let day = if self.by_day { start.0 / DAY.0 } else { 0 };
                let until = if self.by_day { end.min(Time((day + 1) * DAY.0)) } else { end };
                let account = Account { day, queue, term, workspace: workspace.to_owned(), user: user.to_owned() };
                self.accounts.entry(account).or_default().add(&used_in(until - start));
                start = until;
            }
        }
    }

    /// Records what a job held during a period. `layout` must be no older than the job and the ownership.
    pub fn see_job(&mut self, layout: &Layout, ownership: &Ownership, job: &Job, (from, to): (Time, Time)) {
        let spec = &*job.spec;
        let home = &layout[job.spec.queue];
        let billed = |placement: &WorkerPlacement, gpus: &[u16]| {
            let share = u64::from(spec.shape.groups[usize::from(placement.group)].demand.share());
            layout[placement.node].machine.billed_gpus(gpus) * share / WHOLE
        };
        for attempt in &job.attempts {
            let gpu = attempt.workers.iter().map(|worker| billed(&worker.placement, &worker.placement.gpus)).sum();
            let size = Resources { gpu, ..spec.shape.total() };
            // Only the sum of an attempt's idle time is kept, so it is spread evenly over the attempt.
            let idle = attempt.measured.as_ref().map_or(Span::ZERO, |measured| measured.gpu_idle);
            let watched = attempt.measured.as_ref().map_or(Span::ZERO, |measured| measured.watched);
            let ran = attempt.result.as_ref().map_or(watched, |result| result.at - attempt.started).max(idle);
            let from = attempt.started.max(from);
            let to = attempt.result.as_ref().map_or(to, |result| result.at.min(to));
            let is_guest = attempt.borrowed.is_some() || home.kind == QueueKind::Shared;
            let is_lost = attempt.result.as_ref().is_some_and(|result| result.outcome == Outcome::Preempted);
            self.record(layout, (spec.queue, &spec.workspace, &spec.user), (from, to), |length| {
                let ResourceTime { gpu, cpu } = ResourceTime::of(size, length);
                Use {
                    gpu,
                    cpu,
                    borrowed: gpu * u128::from(is_guest),
                    lost: gpu * u128::from(is_lost),
                    wasted: (gpu * u128::from(idle.0)).checked_div(ran.0.into()).unwrap_or(0),
                    ..Use::default()
                }
            });
            for placement in attempt.workers.iter().map(|worker| &worker.placement) {
                for (BilledSlice { queue, part, .. }, period) in ownership.slices(placement.node, from, to) {
                    let inside: Devices =
                        placement.gpus.iter().copied().filter(|gpu| part.gpus.contains(gpu)).collect();
                    let gpu = billed(placement, &inside);
                    let is_loan = is_guest && layout[*queue].allocation == home.allocation;
                    if gpu > 0 {
                        self.record(layout, (*queue, "", ""), period, |length| {
                            let occupied = ResourceTime::of(Resources { gpu, ..Resources::default() }, length).gpu;
                            Use { occupied, lent: occupied * u128::from(is_loan), ..Use::default() }
                        });
                    }
                }
            }
        }
    }
}
