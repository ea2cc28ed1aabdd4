//! The cell: the master copy of who holds what.
//!
//! It changes only by applying a [`Change`]. Layout, jobs, node statuses and lore are the state that is stored; holds,
//! lines, accounts and timers are books derived from them, which [`Cell::audit`] checks.

mod accounts;
mod assignment;
mod audit;
mod change;
mod commit;
mod delay_wait;
mod delegated;
mod indexes;
mod limits;
mod line;
mod marks;
mod precedence;
mod queued;
mod ranked;
mod reservation;
mod stats;
mod status;
mod undo;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::accounts::Accounts;
pub use self::assignment::{Assignment, AssignmentState, Offer};
pub(crate) use self::audit::exceeds;
pub use self::change::{Change, JobChange, Outbox, Submission};
pub use self::commit::{Action, Conflict, Eviction, Transaction};
pub use self::delegated::{DelegatedJobs, tag_of};
use self::indexes::ArrayState;
pub use self::indexes::QueueState;
pub use self::line::{Feasibility, Line, ShapeGroupKey};
pub use self::precedence::QueuePosition;
pub use self::queued::QueuedJob;
pub use self::reservation::{ReservedSlices, ShadowTime, ShadowTimes};
use self::stats::QueueStats;
pub use self::stats::{PastUse, Stat, StatKey};
pub use self::status::{ForeignUse, LostWorker, NodeStatus, OutsideUse};
use crate::delay::Traffic;
use crate::job::Job;
use crate::layout::Layout;
use crate::network::{Network, Survey};
use crate::resources::Resources;
use crate::runs::Run;
use crate::{AllocationId, JobId, NodeId, QueueId, Time};

/// What a change affected. Planners follow these to keep their indexes fresh.
#[derive(Clone, Copy, Debug)]
pub enum Dirty {
    Node(NodeId),
    Line(QueueId),
    /// What counts against the limits that hold across its queues.
    Limits(AllocationId),
    /// A job that is left to the scheduler whose name has this [tag](tag_of).
    Delegated(JobId, u32),
}

impl Dirty {
    pub fn node(self) -> Option<NodeId> {
        if let Dirty::Node(node) = self { Some(node) } else { None }
    }
}

/// A planner that falls further behind than this starts afresh.
const DIRTY_KEPT: usize = 1 << 16;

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
    stats: Vec<QueueStats>,
    /// By user.
    runs: FxHashMap<String, Arc<Vec<Run>>>,
    survey: Arc<Survey>,
    offers: BTreeMap<NodeId, Vec<Offer>>,
    /// Derived from layout and survey.
    network: Arc<Network>,
    indexes: Indexes,
    dirty: VecDeque<Dirty>,
    dirty_dropped: u64,
    outbox: Outbox,
    /// While changes are on trial: each job as it was before each of them.
    undo: Option<Vec<Job>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Indexes {
    holds: Vec<Vec<Assignment>>,
    queues: Vec<QueueState>,
    allocations: Vec<Accounts>,
    alarms: BTreeSet<(Time, JobId)>,
    expiries: BTreeSet<(Time, JobId)>,
    /// Pairs of a job and one that waits for it.
    dependents: BTreeSet<(JobId, JobId)>,
    arrays: BTreeMap<JobId, ArrayState>,
    spread: marks::Spread,
    traffic: Traffic,
    /// Pairs of a node and a job that waits for it as a better place.
    lingerers: BTreeSet<(NodeId, JobId)>,
    /// Pairs of an application master and one of its children.
    children: BTreeSet<(JobId, JobId)>,
    delegated_jobs: BTreeMap<Arc<str>, DelegatedJobs>,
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
    pub stats: Vec<(StatKey, Stat)>,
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
        cell.stats.resize(cell.layout.queues.len(), QueueStats::default());
        saved.stats.into_iter().for_each(|(stat_key, stat)| cell.learn(&stat_key, stat));
        for job in saved.jobs {
            let stamps = job.attempt().map(|attempt| attempt.stamp).max(job.reservation.as_ref().map(|r| r.stamp));
            cell.last_stamp = cell.last_stamp.max(stamps.unwrap_or(0));
            cell.ids.insert(job.id);
            cell.jobs.insert(job.id, job);
        }
        cell.rebuild_indexes();
        cell
    }

    pub fn save(&self) -> Saved {
        Saved {
            layout: self.layout.clone(),
            statuses: (0..).map(NodeId).zip(self.statuses.iter().cloned()).collect(),
            jobs: self.ids.iter().map(|id| self.jobs[id].clone()).collect(),
            stats: self.stat_keys().map(|stat_key| (stat_key.clone(), self.stat(&stat_key))).collect(),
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
        &self.indexes.traffic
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

    pub fn assignments(&self, node: NodeId) -> &[Assignment] {
        self.indexes.holds.get(node.index()).map_or(&[], Vec::as_slice)
    }

    /// Those that have workers there, without those that only claim room.
    pub fn jobs_on(&self, node: NodeId) -> BTreeSet<JobId> {
        self.assignments(node).iter().filter(|hold| !hold.is_claim()).map(|hold| hold.job).collect()
    }

    /// In the order in which they were made.
    pub fn offers(&self, node: NodeId) -> &[Offer] {
        self.offers.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Whether anything of ours holds or may still run on a node.
    pub fn has_work(&self, node: NodeId) -> bool {
        !self.assignments(node).is_empty() || !self.status(node).lost_workers.is_empty()
    }

    pub fn queue(&self, queue: QueueId) -> &QueueState {
        &self.indexes.queues[queue.index()]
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
            job.held || job.parked || !job.waits_for.is_empty() || job.not_before.is_some() || job.delay_wait.is_some();
        job.is_pending() && !gated && self.layout.may_use(&job.spec.workspace, job.spec.queue)
    }

    pub fn first_alarm(&self) -> Option<(Time, JobId)> {
        self.indexes.alarms.first().copied()
    }

    pub fn first_expiry(&self) -> Option<(Time, JobId)> {
        self.indexes.expiries.first().copied()
    }

    pub fn dependents(&self, on: JobId) -> impl Iterator<Item = JobId> {
        self.indexes.dependents.range((on, JobId(0))..=(on, JobId(u64::MAX))).map(|&(_, waiter)| waiter)
    }

    pub fn children(&self, of: JobId) -> impl Iterator<Item = JobId> {
        self.indexes.children.range((of, JobId(0))..=(of, JobId(u64::MAX))).map(|&(_, child)| child)
    }

    /// The member that an array's limit lets into line next, if it has room for one.
    pub fn next_to_admit(&self, array: JobId) -> Option<JobId> {
        let book = self.indexes.arrays.get(&array)?;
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

    pub fn dirty_count(&self) -> u64 {
        self.dirty_dropped + self.dirty.len() as u64
    }

    /// What was touched after `seen` touches, or `None` if that may be anything.
    pub fn dirty_since(&self, seen: u64) -> Option<impl Iterator<Item = Dirty>> {
        let skip = seen.checked_sub(self.dirty_dropped)?;
        (seen <= self.dirty_count()).then(|| self.dirty.range(skip as usize..).copied())
    }

    fn mark_dirty(&mut self, dirty: Dirty) {
        if self.dirty.len() == DIRTY_KEPT {
            self.dirty.pop_front();
            self.dirty_dropped += 1;
        }
        self.dirty.push_back(dirty);
    }

    fn mark_all_dirty(&mut self) {
        self.dirty_dropped = self.dirty_count() + 1;
        self.dirty.clear();
    }
}

/// For ids taken from the cell's own books.
impl std::ops::Index<JobId> for Cell {
    type Output = Job;
    fn index(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }
}
