//! The cell: the master copy of who holds what.
//!
//! It changes only by applying a [`Change`]. Layout, jobs, node statuses and statistics are the state that is stored.
//! Assignments, lines, accounts and timers are indexes derived from them, which [`Cell::audit`] checks.

mod accounts;
mod assignment;
mod audit;
mod budgets;
mod change;
mod claims;
mod commit;
mod delay_wait;
mod delegated;
mod dependencies;
mod growth;
mod health;
mod indexes;
mod limits;
mod line;
mod load;
mod marks;
mod precedence;
mod queued;
mod ranked;
mod reservation;
mod stats;
mod status;
mod undo;
mod waiting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::accounts::Accounts;
pub use self::assignment::{Assignment, AssignmentState, Offer};
pub(crate) use self::audit::exceeds;
pub use self::budgets::{SpentBudget, SpentBudgets};
pub use self::change::{Change, JobChange, Outbox, Submission};
pub use self::commit::{Action, Conflict, Eviction, Transaction};
pub use self::delegated::{DelegatedJobs, tag_of};
pub use self::growth::{Ask, Growth};
pub use self::health::{Avoidance, Fault, Hardware, NodeEvent, Quarantine, Source, Stage, Suspicion};
use self::indexes::ArrayState;
pub use self::indexes::QueueState;
pub use self::line::{Feasibility, Line, ShapeGroupKey};
pub use self::load::RoomTrial;
pub(crate) use self::precedence::Precedence;
pub use self::precedence::QueuePosition;
pub use self::queued::QueuedJob;
pub use self::ranked::Ranked;
pub use self::reservation::{Passer, ReservedSlices, ShadowTime, ShadowTimes};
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
    /// A job of this queue has joined its lines or left them.
    Waiting(QueueId, JobId),
    /// A reservation of this node has been made, given up or changed.
    Reserved(NodeId),
    /// What counts against the allocation-wide limits has changed.
    Limits(AllocationId),
    /// A job has changed that is left to the scheduler whose name has this [tag](tag_of).
    Delegated(JobId, u32),
}

impl Dirty {
    pub fn node(self) -> Option<NodeId> {
        if let Dirty::Node(node) = self { Some(node) } else { None }
    }
}

/// A planner that falls further behind than this starts afresh.
const DIRTY_KEPT: usize = 1 << 16;

/// The state of the cluster: its layout, its nodes and every job that has not ended.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    layout: Arc<Layout>,
    /// Jobs are shared with copies of the cell until they change, so that making a copy stalls the engine only briefly.
    jobs: FxHashMap<JobId, Arc<Job>>,
    ids: BTreeSet<JobId>,
    statuses: Vec<NodeStatus>,
    last_serial: u64,
    last_stamp: u64,
    /// Each queue's statistics, indexed by queue id.
    stats: Vec<QueueStats>,
    /// Each user's finished runs.
    runs: FxHashMap<String, Arc<Vec<Run>>>,
    spent_budgets: Arc<SpentBudgets>,
    survey: Arc<Survey>,
    offers: BTreeMap<NodeId, Vec<Offer>>,
    /// The network is derived from `layout` and `survey`.
    network: Arc<Network>,
    indexes: Indexes,
    dirty: VecDeque<Dirty>,
    dirty_dropped: u64,
    outbox: Outbox,
    /// Inside [`Cell::atomically`], this logs each job as it was before each change.
    undo: Option<Vec<Job>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Indexes {
    /// Each node's assignments, indexed by node id and sorted by job and worker.
    assignments: Vec<Vec<Assignment>>,
    queues: Vec<QueueState>,
    allocations: Vec<Accounts>,
    /// The jobs that have an open attempt.
    started: BTreeSet<JobId>,
    alarms: BTreeSet<(Time, JobId)>,
    expiries: BTreeSet<(Time, JobId)>,
    dependents: dependencies::Dependents,
    /// Pairs of a node and a job that has reserved it.
    reserved: BTreeSet<(NodeId, JobId)>,
    arrays: BTreeMap<JobId, ArrayState>,
    spread: marks::Spread,
    traffic: Traffic,
    health: health::HealthIndex,
    /// Pairs of a node and a job that waits for it as a better place.
    delayed_jobs: BTreeSet<(NodeId, JobId)>,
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
    /// The jobs that have not ended, in any order.
    pub jobs: Vec<Arc<Job>>,
    pub stats: Vec<(StatKey, Stat)>,
    pub last_serial: u64,
    pub spent_budgets: Arc<SpentBudgets>,
    /// This is set only for a copy of the cell. The store leaves it to probes to send their figures again.
    pub survey: Arc<Survey>,
    /// This is set only for a copy of the cell. Offers end with the server that made them.
    pub offers: BTreeMap<NodeId, Vec<Offer>>,
}

impl Cell {
    pub fn restore(saved: Saved) -> Cell {
        let Saved { layout, last_serial, spent_budgets, survey, offers, .. } = saved;
        let mut cell = Cell { layout, last_serial, spent_budgets, survey, offers, ..Cell::default() };
        cell.statuses.resize(cell.layout.nodes.len(), NodeStatus::default());
        for (node, status) in saved.statuses {
            cell.statuses[node.index()] = status;
        }
        cell.stats.resize(cell.layout.queues.len(), QueueStats::default());
        for (stat_key, stat) in saved.stats {
            cell.set_stat(&stat_key, stat);
        }
        cell.ids = saved.jobs.iter().map(|job| job.id).collect();
        cell.jobs.reserve(saved.jobs.len());
        for job in saved.jobs {
            let stamps = job.attempt().map(|attempt| attempt.stamp).max(job.reservation.as_ref().map(|r| r.stamp));
            cell.last_stamp = cell.last_stamp.max(stamps.unwrap_or(0));
            cell.jobs.insert(job.id, job);
        }
        cell.rebuild_indexes();
        cell
    }

    pub fn save(&self) -> Saved {
        Saved {
            layout: self.layout.clone(),
            statuses: (0..).map(NodeId).zip(self.statuses.iter().cloned()).collect(),
            jobs: self.jobs.values().cloned().collect(),
            stats: self.stat_keys().map(|stat_key| (stat_key.clone(), self.stat(&stat_key))).collect(),
            last_serial: self.last_serial,
            survey: self.survey.clone(),
            spent_budgets: self.spent_budgets.clone(),
            offers: self.offers.clone(),
        }
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    /// Looks a node up by name, without the search that the layout would need.
    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        self.network.topology.node_named(name)
    }

    pub fn traffic(&self) -> &Traffic {
        &self.indexes.traffic
    }

    pub fn survey(&self) -> &Survey {
        &self.survey
    }

    /// Returns a job that has not ended. Finished jobs leave memory.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    pub fn jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.ids.iter().map(|&id| &self[id])
    }

    /// Returns the jobs that have an open attempt, without going through those that wait.
    pub fn started_jobs(&self) -> impl Iterator<Item = &Job> {
        self.indexes.started.iter().map(|&id| &self[id])
    }

    /// The unfinished jobs that an id stands for: one job, or an array's members.
    pub fn members(&self, id: JobId) -> impl Iterator<Item = &Job> {
        self.ids.range(id.span()).map(|&id| &self[id])
    }

    pub fn status(&self, node: NodeId) -> &NodeStatus {
        &self.statuses[node.index()]
    }

    pub fn assignments(&self, node: NodeId) -> &[Assignment] {
        self.indexes.assignments.get(node.index()).map_or(&[], Vec::as_slice)
    }

    /// Returns the jobs that have workers on a node, without those that only claim room there.
    pub fn jobs_on(&self, node: NodeId) -> BTreeSet<JobId> {
        self.assignments(node)
            .iter()
            .filter(|assignment| !assignment.is_claim())
            .map(|assignment| assignment.job)
            .collect()
    }

    /// Returns a node's outstanding offers, oldest first.
    pub fn offers(&self, node: NodeId) -> &[Offer] {
        self.offers.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Whether a node has any assignment, or a lost worker that may still run.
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
        let has_dependencies = job.dependencies().next().is_some();
        let gated = job.held || job.parked || has_dependencies || job.not_before.is_some() || job.delay_wait.is_some();
        job.is_pending()
            && !gated
            && job.spec.cancel_cause.is_none()
            && self.layout.may_use(&job.spec.workspace, job.spec.queue)
            && self.over_budget(job).is_none()
    }

    pub fn first_alarm(&self) -> Option<(Time, JobId)> {
        self.indexes.alarms.first().copied()
    }

    pub fn first_expiry(&self) -> Option<(Time, JobId)> {
        self.indexes.expiries.first().copied()
    }

    /// Returns a job whose `max_wait` runs out at this very moment.
    pub(crate) fn expiring_at(&self, now: Time) -> Option<JobId> {
        self.indexes.expiries.range((now, JobId(0))..=(now, JobId(u64::MAX))).next().map(|&(_, id)| id)
    }

    pub fn children(&self, of: JobId) -> impl Iterator<Item = JobId> {
        self.indexes.children.range((of, JobId(0))..=(of, JobId(u64::MAX))).map(|&(_, child)| child)
    }

    /// The member that an array's limit lets into line next, if it has room for one.
    pub fn next_to_admit(&self, array: JobId) -> Option<JobId> {
        let state = self.indexes.arrays.get(&array)?;
        let next = *state.parked.first()?;
        self.jobs[&next].spec.array_limit.is_some_and(|limit| state.admitted < limit).then_some(next)
    }

    /// Returns the changes, finished jobs and directives since the outbox was last taken.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn take_outbox(&mut self) -> Outbox {
        std::mem::take(&mut self.outbox)
    }

    /// Returns how many [`Dirty`] entries there have ever been, which serves as the cell's version.
    pub fn dirty_count(&self) -> u64 {
        self.dirty_dropped + self.dirty.len() as u64
    }

    /// Returns the entries after the first `seen`, or `None` if they are no longer known and anything may have changed.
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

/// Panics if the job has ended, so it is for ids taken from the cell's own indexes.
impl std::ops::Index<JobId> for Cell {
    type Output = Job;
    fn index(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }
}
