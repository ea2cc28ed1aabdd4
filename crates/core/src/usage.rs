//! What was paid for and what was used over a period, worked out from past layouts and jobs.

use std::collections::BTreeMap;

use crate::job::{Job, JobSpec, Outcome, Spot};
use crate::layout::{Allocation, Charge, Layout, Price, QueueKind, Slice, Term};
use crate::resources::Resources;
use crate::{NodeId, QueueId, Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum By {
    Project,
    Allocation,
    Queue,
    Workspace,
    User,
}

impl By {
    pub const NAMED: [(&str, By); 5] = [
        ("project", By::Project),
        ("allocation", By::Allocation),
        ("queue", By::Queue),
        ("workspace", By::Workspace),
        ("user", By::User),
    ];

    /// Whether its rows hold capacity, and so have a size and a bill.
    pub fn holds_capacity(self) -> bool {
        matches!(self, By::Project | By::Allocation | By::Queue)
    }
}

/// Thousandths of a GPU and of a CPU, times milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub gpu: u128,
    pub cpu: u128,
}

impl Work {
    fn add(&mut self, size: Resources, length: Span) {
        self.gpu += u128::from(size.gpu) * u128::from(length.0);
        self.cpu += u128::from(size.cpu) * u128::from(length.0);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub bill: Charge,
    /// What was used, at its allocation's price.
    pub worth: Charge,
    pub size: Work,
    pub used: Work,
    /// The part of `used` that was taken as a guest.
    pub borrowed: Work,
    /// What any job held of `size`. After a resize that may be another queue's job.
    occupied: Work,
    /// What guests used of `size`.
    pub lent: Work,
    /// The part of `used` whose attempts were evicted.
    pub lost: Work,
}

impl Tally {
    pub fn idle_gpu(&self) -> u128 {
        self.size.gpu.saturating_sub(self.occupied.gpu)
    }
}

/// Values, each with the moment from which it held.
struct Timeline<T>(Vec<(Time, T)>);

impl<T: PartialEq + Clone> Timeline<T> {
    fn set(&mut self, from: Time, value: &T) {
        if self.0.last().is_none_or(|(_, last)| last != value) {
            self.0.push((from, value.clone()));
        }
    }

    fn between(&self, from: Time, to: Time) -> impl Iterator<Item = (&T, Time, Time)> {
        let later = &self.0[self.0.partition_point(|(since, _)| *since <= from).saturating_sub(1)..];
        let ends = later.iter().skip(1).map(|(since, _)| *since).chain([Time::NEVER]);
        let parts = later.iter().zip(ends).map(move |((since, value), end)| (value, from.max(*since), to.min(end)));
        parts.take_while(|(_, start, end)| start <= end)
    }
}

/// A row's name, and the currency of its money.
pub type Heading = (String, Option<String>);

/// Whether to count an allocation's capacity, or a job in it, for as long as a term held.
pub type Counts<'a> = &'a (dyn Fn(&Allocation, &Term, Option<&JobSpec>) -> bool + Sync);

struct Rows<'a> {
    counts: Counts<'a>,
    layout: &'a Layout,
    by: By,
    tallies: BTreeMap<Heading, Tally>,
}

impl Rows<'_> {
    /// Splits a stretch of time wherever the project or the price of a queue's allocation changed.
    fn book(
        &mut self,
        (queue, job): (QueueId, Option<&JobSpec>),
        (from, to): (Time, Time),
        mut enter: impl FnMut(&mut Tally, Option<&Price>, Span),
    ) {
        let allocation = self.layout.allocation_of(queue);
        let terms = allocation.terms_between(from, to);
        for (term, start, end) in terms.filter(|(term, start, end)| start < end && (self.counts)(allocation, term, job))
        {
            let name = match (self.by, job) {
                (By::Project, _) => term.project.clone(),
                (By::Allocation, _) => allocation.name.clone(),
                (By::Queue, _) => format!("{}/{}", allocation.name, self.layout[queue].name),
                (By::Workspace, Some(job)) => job.workspace.clone(),
                (By::User, Some(job)) => job.user.clone(),
                (_, None) => return,
            };
            let currency = term.price.as_ref().map(|price| price.currency.clone());
            enter(self.tallies.entry((name, currency)).or_default(), term.price.as_ref(), end - start);
        }
    }

    fn book_capacity(&mut self, queue: QueueId, size: Resources, period: (Time, Time)) {
        if size != Resources::default() {
            self.book((queue, None), period, |tally, price, length| {
                tally.size.add(size, length);
                price.into_iter().for_each(|price| tally.bill.add(price, size, length));
            });
        }
    }
}

/// Give it the layouts first, oldest first and from the one in force at the period's start, and then the jobs.
pub struct Usage<'a> {
    rows: Rows<'a>,
    period: (Time, Time),
    sizes: BTreeMap<QueueId, Timeline<Resources>>,
    owners: BTreeMap<NodeId, Timeline<Vec<Slice>>>,
}

impl<'a> Usage<'a> {
    /// `layout` is the present one.
    pub fn new(layout: &'a Layout, by: By, period: (Time, Time), counts: Counts<'a>) -> Usage<'a> {
        let rows = Rows { counts, layout, by, tallies: BTreeMap::new() };
        Usage { rows, period, sizes: BTreeMap::new(), owners: BTreeMap::new() }
    }

    pub fn see_layout(&mut self, since: Time, layout: &Layout) {
        let mut sizes = vec![Resources::default(); layout.queues.len()];
        for (id, node) in layout.node_ids().zip(&layout.nodes) {
            node.slices.iter().for_each(|it| sizes[it.queue.index()] = sizes[it.queue.index()] + it.part.size());
            self.owners.entry(id).or_insert(Timeline(Vec::new())).set(since, &node.slices);
        }
        for (queue, size) in (0..).map(QueueId).zip(&sizes) {
            self.sizes.entry(queue).or_insert(Timeline(Vec::new())).set(since, size);
        }
    }

    pub fn see_job(&mut self, job: &Job) {
        let (spec, (from, to)) = (&*job.spec, self.period);
        for attempt in &job.attempts {
            let period = (attempt.started.max(from), attempt.verdict.as_ref().map_or(to, |verdict| verdict.at.min(to)));
            let is_guest = attempt.borrowed.is_some() || self.rows.layout[spec.queue].kind == QueueKind::Shared;
            let is_lost = attempt.verdict.as_ref().is_some_and(|verdict| verdict.outcome == Outcome::Preempted);
            let size = spec.shape.total();
            self.rows.book((spec.queue, Some(spec)), period, |tally, price, length| {
                let books = [(&mut tally.used, true), (&mut tally.borrowed, is_guest), (&mut tally.lost, is_lost)];
                books.into_iter().filter(|(_, applies)| *applies).for_each(|(work, _)| work.add(size, length));
                price.into_iter().for_each(|price| tally.worth.add(price, size, length));
            });
            attempt.workers.iter().for_each(|worker| self.see_gpus(spec, &worker.spot, is_guest, period));
        }
    }

    /// Books them to the queues that owned them.
    fn see_gpus(&mut self, spec: &JobSpec, spot: &Spot, is_guest: bool, (from, to): (Time, Time)) {
        let share = u64::from(spec.shape.groups[usize::from(spot.group)].demand.share());
        for (slices, start, end) in self.owners.get(&spot.node).into_iter().flat_map(|it| it.between(from, to)) {
            for Slice { queue, part } in slices {
                let gpu = share * spot.gpus.iter().filter(|gpu| part.gpus.contains(gpu)).count() as u64;
                let is_loan =
                    is_guest && self.rows.layout[*queue].allocation == self.rows.layout[spec.queue].allocation;
                if gpu > 0 {
                    let size = Resources { gpu, ..Resources::default() };
                    self.rows.book((*queue, None), (start, end), |tally, _, length| {
                        tally.occupied.add(size, length);
                        tally.lent.add(size, if is_loan { length } else { Span::ZERO });
                    });
                }
            }
        }
    }

    pub fn finish(mut self) -> BTreeMap<Heading, Tally> {
        let (layout, (from, to)) = (self.rows.layout, self.period);
        if self.rows.by == By::Queue {
            for (&queue, sizes) in &self.sizes {
                sizes
                    .between(from, to)
                    .for_each(|(size, start, end)| self.rows.book_capacity(queue, *size, (start, end)));
            }
        } else {
            for allocation in &layout.allocations {
                for (term, start, end) in allocation.terms_between(from, to) {
                    self.rows.book_capacity(allocation.default_queue, term.size, (start, end));
                }
            }
        }
        self.rows.tallies
    }
}
