//! What was paid for and what was used over a period, worked out from past layouts and from a journal of jobs.

mod journal;
mod ownership;

use std::collections::BTreeMap;

pub use self::journal::{Account, DAY, Journal, Use};
pub use self::ownership::{BilledSlice, Ownership};
use crate::layout::{Allocation, BillingTerm, Charge, Layout, ResourceTime};
use crate::resources::Resources;
use crate::{QueueId, Time};

/// What the rows of a usage report are grouped by.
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

    /// Whether rows of this kind hold capacity, and so have a size and a bill.
    pub fn holds_capacity(self) -> bool {
        matches!(self, By::Project | By::Allocation | By::Queue)
    }
}

/// The totals in one row of a usage report.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub bill: Charge,
    /// The value of what was used, at its allocation's price.
    pub worth: Charge,
    pub size: ResourceTime,
    pub used: Use,
}

/// A row's name, and the currency of its money.
pub type Heading = (String, Option<String>);

/// A filter that decides what counts during one billing term. Given a workspace and a user, it decides on their use of
/// the allocation. Given `None`, it decides on the allocation's capacity.
pub type Counts<'a> = &'a (dyn Fn(&Allocation, &BillingTerm, Option<(&str, &str)>) -> bool + Sync);

/// A usage report that is being summed.
pub struct Usage<'a> {
    counts: Counts<'a>,
    layout: &'a Layout,
    by: By,
    pub tallies: BTreeMap<Heading, Tally>,
}

impl<'a> Usage<'a> {
    /// Starts an empty report. `layout` must be no older than anything that is added to it.
    pub fn new(layout: &'a Layout, by: By, counts: Counts<'a>) -> Usage<'a> {
        Usage { counts, layout, by, tallies: BTreeMap::new() }
    }

    fn tally(&mut self, queue: QueueId, term: &BillingTerm, holder: Option<(&str, &str)>) -> Option<&mut Tally> {
        let allocation =
            Some(self.layout.allocation_of(queue)).filter(|allocation| (self.counts)(allocation, term, holder))?;
        let name = match self.by {
            By::Project => term.project.clone(),
            By::Allocation => allocation.name.clone(),
            By::Queue => format!("{}/{}", allocation.name, self.layout[queue].name),
            By::Workspace => holder?.0.to_owned(),
            By::User => holder?.1.to_owned(),
        };
        Some(self.tallies.entry((name, term.price.as_ref().map(|price| price.currency.clone()))).or_default())
    }

    pub fn see_use(&mut self, account: &Account, used: &Use) {
        let term = &self.layout.allocation_of(account.queue).terms[account.term];
        if let Some(tally) = self.tally(account.queue, term, account.holder()) {
            tally.used.add(used);
            if let Some(price) = &term.price {
                tally.worth.add_work(price, ResourceTime { gpu: used.gpu, cpu: used.cpu });
            }
        }
    }

    fn see_size(&mut self, queue: QueueId, size: Resources, (from, to): (Time, Time)) {
        let terms = self.layout.allocation_of(queue).terms_between(from, to);
        for (term, start, end) in terms.filter(|(_, start, end)| start < end && size != Resources::default()) {
            if let Some(tally) = self.tally(queue, term, None) {
                let work = ResourceTime::of(size, end - start);
                tally.size = ResourceTime { gpu: tally.size.gpu + work.gpu, cpu: tally.size.cpu + work.cpu };
                if let Some(price) = &term.price {
                    tally.bill.add_work(price, work);
                }
            }
        }
    }

    pub fn see_capacity(&mut self, ownership: &Ownership, (from, to): (Time, Time)) {
        if self.by == By::Queue {
            for (queue, size, period) in ownership.sizes(from, to) {
                self.see_size(queue, size, period);
            }
            return;
        }
        for allocation in &self.layout.allocations {
            for (term, start, end) in allocation.terms_between(from, to) {
                self.see_size(allocation.default_queue, term.size, (start, end));
            }
        }
    }
}
