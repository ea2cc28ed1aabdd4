//! The cell: the master copy of who holds what.
//!
//! It changes only by applying a [`Change`]. Layout, jobs, node statuses and lore are the state that is stored; holds,
//! lines, accounts and timers are books derived from them, which [`Cell::audit`] checks.

mod accounts;
mod audit;
mod bid;
mod books;
mod change;
mod commit;
mod delegated;
mod hold;
mod limits;
mod line;
mod linger;
mod lore;
mod marks;
mod precedence;
mod ranked;
mod reservation;
mod status;
mod undo;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::accounts::Accounts;
pub(crate) use self::audit::exceeds;
pub use self::bid::Bid;
use self::books::ArrayBook;
pub use self::books::QueueBook;
pub use self::change::{Change, JobChange, Outbox, Submission};
pub use self::commit::{Action, Conflict, Eviction, Transaction};
pub use self::delegated::{Docket, tag_of};
pub use self::hold::{Hold, HoldState, Offer};
pub use self::line::{Feasibility, LaneKey, Line};
use self::lore::Lore;
pub use self::lore::{Lesson, PastUse, Topic};
pub use self::precedence::Place;
pub use self::reservation::{Barred, Outlook, Outlooks};
pub use self::status::{ForeignUse, NodeStatus, OutsideUse, Stray};
use crate::delay::Traffic;
use crate::job::Job;
use crate::layout::Layout;
use crate::network::{Network, Survey};
use crate::resources::Resources;
use crate::runs::Run;
use crate::{AllocationId, JobId, NodeId, QueueId, Time};

/// What a change affected. Planners follow these to keep their indexes fresh.
#[derive(Clone, Copy, Debug)]
pub enum Touch {
    Node(NodeId),
    Line(QueueId),
    /// What counts against the limits that hold across its queues.
    Limits(AllocationId),
    /// A job that is left to the scheduler whose name has this [tag](tag_of).
    Delegated(JobId, u32),
}

impl Touch {
    pub fn node(self) -> Option<NodeId> {
        if let Touch::Node(node) = self { Some(node) } else { None }
    }
}

/// A planner that falls further behind than this starts afresh.
const TOUCHES_KEPT: usize = 1 << 16;

#[derive(Clone, Debug, Default)]
pub struct Cell {
    layout: Arc<Layout>,
    /// Shared with copies of the cell until they change, so that making one holds the engine up only briefly.
    jobs: FxHashMap<JobId, Arc<Job>>,
    ids: BTreeSet<JobId>,
    statuses: Vec<NodeStatus>,
    last_serial: u64,
    last_stamp: u64,
    /// By queue.
    lore: Vec<Lore>,
    /// By user.
    runs: FxHashMap<String, Arc<Vec<Run>>>,
    survey: Arc<Survey>,
    offers: BTreeMap<NodeId, Vec<Offer>>,
    /// Derived from layout and survey.
    network: Arc<Network>,
    books: Books,
    touches: VecDeque<Touch>,
    touches_dropped: u64,
    outbox: Outbox,
    /// While changes are on trial: each job as it was before each of them.
    undo: Option<Vec<Job>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Books {
    holds: Vec<Vec<Hold>>,
    queues: Vec<QueueBook>,
    allocations: Vec<Accounts>,
    alarms: BTreeSet<(Time, JobId)>,
    expiries: BTreeSet<(Time, JobId)>,
    /// Pairs of a job and one that waits for it.
    dependents: BTreeSet<(JobId, JobId)>,
    arrays: BTreeMap<JobId, ArrayBook>,
    spread: marks::Spread,
    traffic: Traffic,
    /// Pairs of a node and a job that waits for it as a better place.
    lingerers: BTreeSet<(NodeId, JobId)>,
    /// Pairs of an application master and one of its children.
    children: BTreeSet<(JobId, JobId)>,
    dockets: BTreeMap<Arc<str>, Docket>,
    /// Tasks that hold no room, and so can never start.
    stranded: BTreeSet<JobId>,
}

/// All that a store keeps of a cell.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub layout: Arc<Layout>,
    pub statuses: Vec<(NodeId, NodeStatus)>,
    /// Those that have not ended.
    pub jobs: Vec<Arc<Job>>,
    pub lore: Vec<(Topic, Lesson)>,
    pub last_serial: u64,
    /// Only in a copy: the store leaves it to probes to send their figures again.
    pub survey: Arc<Survey>,
    /// Only in a copy: offers end with the server that made them.
    pub offers: BTreeMap<NodeId, Vec<Offer>>,
}

impl Cell {
    pub fn restore(saved: Saved) -> Cell {
        let Saved { layout, last_serial, survey, offers, .. } = saved;
        let mut cell = Cell { layout, last_serial, survey, offers, ..Cell::default() };
        cell.statuses.resize(cell.layout.nodes.len(), NodeStatus::default());
        for (node, status) in saved.statuses {
            cell.statuses[node.index()] = status;
        }
        cell.lore.resize(cell.layout.queues.len(), Lore::default());
        saved.lore.into_iter().for_each(|(topic, lesson)| cell.learn(&topic, lesson));
        for job in saved.jobs {
            let stamps = job.attempt().map(|attempt| attempt.stamp).max(job.reservation.as_ref().map(|r| r.stamp));
            cell.last_stamp = cell.last_stamp.max(stamps.unwrap_or(0));
            cell.ids.insert(job.id);
            cell.jobs.insert(job.id, job);
        }
        cell.rebuild_books();
        cell
    }

    pub fn save(&self) -> Saved {
        Saved {
            layout: self.layout.clone(),
            statuses: (0..).map(NodeId).zip(self.statuses.iter().cloned()).collect(),
            jobs: self.ids.iter().map(|id| self.jobs[id].clone()).collect(),
            lore: self.topics().map(|topic| (topic.clone(), self.lesson(&topic))).collect(),
            last_serial: self.last_serial,
            survey: self.survey.clone(),
            offers: self.offers.clone(),
        }
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    /// Without the search that the layout would need.
    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        self.network.topology.node_named(name)
    }

    pub fn traffic(&self) -> &Traffic {
        &self.books.traffic
    }

    pub fn survey(&self) -> &Survey {
        &self.survey
    }

    /// A job that has not ended. Finished jobs leave memory.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    pub fn jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.ids.iter().map(|&id| &self[id])
    }

    /// The unfinished jobs that an id stands for: one job, or an array's members.
    pub fn members(&self, id: JobId) -> impl Iterator<Item = &Job> {
        self.ids.range(id.span()).map(|&id| &self[id])
    }

    pub fn status(&self, node: NodeId) -> &NodeStatus {
        &self.statuses[node.index()]
    }

    pub fn holds(&self, node: NodeId) -> &[Hold] {
        self.books.holds.get(node.index()).map_or(&[], Vec::as_slice)
    }

    /// Those that have workers there, without those that only claim room.
    pub fn jobs_on(&self, node: NodeId) -> BTreeSet<JobId> {
        self.holds(node).iter().filter(|hold| !hold.is_claim()).map(|hold| hold.job).collect()
    }

    /// In the order in which they were made.
    pub fn offers(&self, node: NodeId) -> &[Offer] {
        self.offers.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Whether anything of ours holds or may still run on a node.
    pub fn has_work(&self, node: NodeId) -> bool {
        !self.holds(node).is_empty() || !self.status(node).strays.is_empty()
    }

    pub fn queue(&self, queue: QueueId) -> &QueueBook {
        &self.books.queues[queue.index()]
    }

    pub fn used_in(&self, allocation: AllocationId) -> Resources {
        self.layout.queues_of(allocation).map(|(queue, _)| self.queue(queue).used).sum()
    }

    pub fn next_id(&self) -> JobId {
        JobId::from_serial(self.last_serial + 1)
    }

    /// Whether a job stands in its queue's line, with nothing but capacity and order in its way.
    pub fn is_in_line(&self, job: &Job) -> bool {
        let gated =
            job.held || job.parked || !job.waits_for.is_empty() || job.not_before.is_some() || job.linger.is_some();
        job.is_pending() && !gated && self.layout.may_use(&job.spec.workspace, job.spec.queue)
    }

    pub fn first_alarm(&self) -> Option<(Time, JobId)> {
        self.books.alarms.first().copied()
    }

    pub fn first_expiry(&self) -> Option<(Time, JobId)> {
        self.books.expiries.first().copied()
    }

    pub fn dependents(&self, on: JobId) -> impl Iterator<Item = JobId> {
        self.books.dependents.range((on, JobId(0))..=(on, JobId(u64::MAX))).map(|&(_, waiter)| waiter)
    }

    pub fn children(&self, of: JobId) -> impl Iterator<Item = JobId> {
        self.books.children.range((of, JobId(0))..=(of, JobId(u64::MAX))).map(|&(_, child)| child)
    }

    /// The member that an array's limit lets into line next, if it has room for one.
    pub fn next_to_admit(&self, array: JobId) -> Option<JobId> {
        let book = self.books.arrays.get(&array)?;
        let next = *book.parked.first()?;
        self.jobs[&next].spec.array_limit.is_some_and(|limit| book.admitted < limit).then_some(next)
    }

    /// The changes, endings and orders since the outbox was last taken.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn take_outbox(&mut self) -> Outbox {
        std::mem::take(&mut self.outbox)
    }

    pub fn touch_count(&self) -> u64 {
        self.touches_dropped + self.touches.len() as u64
    }

    /// What was touched after `seen` touches, or `None` if that may be anything.
    pub fn touches_since(&self, seen: u64) -> Option<impl Iterator<Item = Touch>> {
        let skip = seen.checked_sub(self.touches_dropped)?;
        (seen <= self.touch_count()).then(|| self.touches.range(skip as usize..).copied())
    }

    fn touch(&mut self, touch: Touch) {
        if self.touches.len() == TOUCHES_KEPT {
            self.touches.pop_front();
            self.touches_dropped += 1;
        }
        self.touches.push_back(touch);
    }

    fn touch_everything(&mut self) {
        self.touches_dropped = self.touch_count() + 1;
        self.touches.clear();
    }
}

/// For ids taken from the cell's own books.
impl std::ops::Index<JobId> for Cell {
    type Output = Job;
    fn index(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }
}
