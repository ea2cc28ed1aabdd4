//! Who goes before whom in a queue's line, and whose reservations a job must respect.

use std::cmp::{Ordering, Reverse};

use rustc_hash::FxHashMap;

use super::limits::LimitQuery;
use super::line::JobSet;
use super::{Cell, QueuedJob, ShapeGroupKey};
use crate::job::{Job, JobSpec, QueueKey, WorkerPlacement};
use crate::policy::order::{QueueOrder, dominant_share, rank_of};
use crate::resources::Resources;
use crate::{JobId, Priority, QueueId, Span};

/// A reserver is overdue, and goes first in its priority, this long after a higher-ranked job first took its reserved
/// room. Otherwise its owner's other jobs could keep it behind for ever.
const OVERDUE_AFTER: Span = Span::secs(86_400);

/// How many of a shape group's first jobs are looked at for one that is sure to go first.
const FIRST_TRIED: usize = 16;

/// A job's position in line: its [`QueueKey`] plus its owner's rank. Under `fifo` it sorts as the key does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Reverse<Priority>,
    /// The ranks of the job's workspace and user. `None` goes first.
    rank: Option<[u64; 2]>,
    key: u64,
    place: JobId,
    pub job: JobId,
}

impl From<QueueKey> for QueuePosition {
    fn from(QueueKey { priority, key, place, job }: QueueKey) -> QueuePosition {
        QueuePosition { priority, rank: None, key, place, job }
    }
}

impl QueuePosition {
    /// Returns the position of another job of the same owner and priority.
    pub fn with_key(self, queue_key: QueueKey) -> QueuePosition {
        QueuePosition { rank: self.rank, ..queue_key.into() }
    }

    pub fn queue_key(self) -> QueueKey {
        QueueKey { priority: self.priority, key: self.key, place: self.place, job: self.job }
    }
}

/// What a reserver has over the jobs that have no reservation.
#[derive(Clone, Copy)]
pub(crate) struct Precedence {
    position: QueuePosition,
    goes_by_age: bool,
    /// Its [size](Cell::relative_size), where it goes before smaller jobs of its priority.
    size: Option<u64>,
}

impl Precedence {
    /// Whether its reservation [binds](Cell::binds) such jobs, from this position on and up to this size.
    pub fn binds_from(self, position: QueuePosition, size: impl Fn() -> u64) -> bool {
        let is_larger = || self.size.is_some_and(|own| own > size());
        self.position < position || self.position.priority == position.priority && (self.goes_by_age || is_larger())
    }

    /// Whether its reservation makes it needless for such jobs to reserve, provided that they could use its nodes.
    pub fn covers_from(self, position: QueuePosition, size: impl Fn() -> u64) -> bool {
        // One of the same size is enough.
        self.binds_from(position, || size().saturating_sub(1))
    }
}

/// Finds the job that goes first in each of a queue's shape groups, working out each owner's rank only once.
pub struct Heads<'a> {
    cell: &'a Cell,
    queue: QueueId,
    order: Option<&'static dyn QueueOrder>,
    ranks: FxHashMap<(&'a str, Option<&'a str>), u64>,
}

impl<'a> Heads<'a> {
    fn rank(&mut self, workspace: &'a str, user: Option<&'a str>) -> u64 {
        let cell = self.cell;
        let queue = self.queue;
        let Some(order) = self.order else { return 0 };
        *self.ranks.entry((workspace, user)).or_insert_with(|| order.rank(cell, queue, workspace, user))
    }

    /// Returns the position that a job has unless it is overdue.
    pub(crate) fn position_by_rank(&mut self, queued: QueuedJob<'a>) -> QueuePosition {
        let JobSpec { workspace, user, .. } = &*queued.job.spec;
        let rank = self.order.map(|_| [None, Some(&**user)].map(|user| self.rank(workspace, user)));
        QueuePosition { rank, ..queued.queue_key().into() }
    }

    /// Returns a shape group's first job that no limit holds back. With `below`, only jobs with a shorter time limit
    /// than that count.
    pub fn of(&mut self, shape_group: &ShapeGroupKey, below: Option<Span>) -> Option<QueuePosition> {
        let cell = self.cell;
        let queue = self.queue;
        let job_set = cell.queue(queue).line.shape_group(shape_group)?;
        if job_set.by_owner.is_empty() {
            return job_set.all.first(below).map(QueuePosition::from);
        }
        let ShapeGroupKey { home, ref shape, .. } = *shape_group;
        let is_free = |workspace: &str, user: &str| {
            cell.excess(LimitQuery { workspace, user, home, queue, shape }, false).is_none()
        };
        Some(cell.queue_position(cell.queued(self.first_among(job_set, below, is_free)?.job, queue)))
    }

    /// Returns the first of all the heads of the queue's own shape groups.
    pub fn first_own(&mut self) -> Option<QueuePosition> {
        let cell = self.cell;
        let queue = self.queue;
        let line = &cell.queue(queue).line;
        // Owners are mostly far fewer than shapes, and the very first job mostly heads its group.
        let first = cell.queued(self.first_among(&line.own, None, |_, _| true)?.job, queue);
        let is_head = first.claim.is_none()
            && line.could_start(&cell.shape_group_of(first))
            && cell.limit_reached(first).is_none();
        let own_groups = line.front().values().filter(|shape_group| shape_group.home == queue);
        let heads = own_groups.filter_map(|shape_group| self.of(shape_group, None));
        if !is_head {
            return heads.min();
        }
        let position = cell.queue_position(first);
        debug_assert!(
            heads
                .min()
                .is_some_and(|head| head == position || head.rank.is_none() && cell[head.job].reservation.is_some()),
            "only an overdue reserver goes before the first job by rank"
        );
        Some(position)
    }

    /// Returns a set's first job by priority and rank, of those whose workspace and user are free to start one.
    fn first_among(
        &mut self,
        job_set: &'a JobSet,
        below: Option<Span>,
        is_free: impl Fn(&str, &str) -> bool,
    ) -> Option<QueueKey> {
        let cell = self.cell;
        let priority = job_set.all.first(None)?.priority;
        let is_of_top_priority = |queue_key: &QueueKey| queue_key.priority == priority;
        // No user ranks before one who has used nothing, so such a user's job spares ranking all the others.
        let mut ranks = job_set.by_owner.keys().map(|workspace| self.rank(workspace, None));
        let least = ranks.try_fold(u64::MAX, |least, rank| (rank > 0).then_some(least.min(rank))).unwrap_or(0);
        let tried = if below.is_none() { FIRST_TRIED } else { 0 };
        for queue_key in job_set.all.keys().take(tried).take_while(is_of_top_priority) {
            let JobSpec { workspace, user, .. } = &*cell[queue_key.job].spec;
            let ranks = [None, Some(&**user)].map(|user| self.rank(workspace, user));
            if (self.order.is_none() || ranks == [least, 0]) && is_free(workspace, user) {
                return Some(queue_key);
            }
        }
        let mut best = None;
        for (workspace, users) in &job_set.by_owner {
            let workspace_rank = self.rank(workspace, None);
            for (user, jobs) in users {
                if best.is_some_and(|(best_rank, _, _)| best_rank < workspace_rank) {
                    break;
                }
                let Some(queue_key) = jobs.first(below).filter(is_of_top_priority) else { continue };
                let key = (workspace_rank, self.rank(workspace, Some(user)), queue_key);
                if best.is_none_or(|best| key < best) && is_free(workspace, user) {
                    best = Some(key);
                }
            }
        }
        best.map(|(.., queue_key)| queue_key)
    }
}

impl Cell {
    pub fn heads(&self, queue: QueueId) -> Heads<'_> {
        Heads { cell: self, queue, order: self.layout.owner_order(queue), ranks: FxHashMap::default() }
    }

    /// Returns the jobs that a limit holds back, but that might come within it by evicting their owner's lower-priority
    /// jobs. It lists only each owner's first job in each shape group, in the order of the line.
    pub(crate) fn held_back_by_own_jobs(&self, queue: QueueId) -> Vec<JobId> {
        let line = &self.queue(queue).line;
        let mut positions = Vec::new();
        for shape_group in line
            .front()
            .values()
            .filter(|shape_group| shape_group.home == queue && shape_group.priority > Priority::Low)
        {
            let shape = &shape_group.shape;
            let owners = line.shape_group(shape_group).into_iter().flat_map(|job_set| &job_set.by_owner);
            for (workspace, users) in owners.filter(|_| shape.total().gpu > 0) {
                for (user, jobs) in users {
                    let query = LimitQuery { workspace, user, home: queue, queue, shape };
                    if self.excess(query, false).is_some() && self.may_be_relieved(query, shape_group.priority) {
                        positions.extend(
                            jobs.first(None).map(|queue_key| self.queue_position(self[queue_key.job].in_own_queue())),
                        );
                    }
                }
            }
        }
        positions.sort_unstable();
        positions.into_iter().map(|position| position.job).collect()
    }

    /// Whether the job with the lowest key in each of a queue's shape groups is also the one that goes first.
    pub fn goes_by_queue_key(&self, queue: QueueId) -> bool {
        !self.layout.tracks_owners(queue) && !self.queue(queue).line.has_owned_guests()
    }

    /// Whether jobs can pass a reserver of their priority, as they can where ranks move and there is backfill.
    pub fn allows_outranking(&self, queue: QueueId) -> bool {
        self.layout.owner_order(queue).is_some() && self.layout.backfills(queue)
    }

    /// Returns a job's position in the line of the queue that it acts in.
    pub fn queue_position(&self, queued: QueuedJob) -> QueuePosition {
        let unranked = queued.queue_key().into();
        let Some(order) = self.layout.owner_order(queued.queue) else { return unranked };
        let reservation = queued.reservation.as_ref().filter(|_| !queued.reserved_nodes().is_empty());
        let outranked = reservation.and_then(|reservation| reservation.outranked);
        if outranked.is_some_and(|since| self.ranked_as_of(queued.queue) - since >= OVERDUE_AFTER) {
            return unranked;
        }
        let rank = |user| order.rank(self, queued.queue, &queued.spec.workspace, user);
        QueuePosition { rank: Some([rank(None), rank(Some(&queued.spec.user))]), ..unranked }
    }

    /// Returns the first job that `queued` must not pass in a queue without backfill. Guests and jobs at a limit block
    /// nobody.
    pub fn blocker(&self, queued: QueuedJob) -> Option<JobId> {
        let queue = queued.queue;
        let line = &self.queue(queued.queue).line;
        let first = if self.goes_by_queue_key(queue) {
            line.front()
                .iter()
                .find(|(_, shape_group)| shape_group.home == queue)
                .map(|(&queue_key, _)| queue_key.into())
        } else {
            self.heads(queue).first_own()
        };
        let claimants = line
            .claimants()
            .iter()
            .map(|queue_key| self.queued(queue_key.job, queue))
            .filter(|other| !other.is_guest());
        let overdue = self.reservers(queue).filter(|_| self.layout.owner_order(queue).is_some());
        let first = claimants.chain(overdue).map(|other| self.queue_position(other)).chain(first).min();
        first.filter(|&first| first < self.queue_position(queued)).map(|first| first.job)
    }

    /// Whether a job's reservation is in force. It is dormant while the job has a claim or is at a limit.
    pub fn is_reserving(&self, job: &Job) -> bool {
        job.claim.is_none() && self.limit_reached(job.in_own_queue()).is_none()
    }

    /// A queue's jobs whose reservations are in force.
    pub fn reservers(&self, queue: QueueId) -> impl Iterator<Item = QueuedJob<'_>> {
        self.queue(queue)
            .reservers
            .iter()
            .map(|queue_key| self[queue_key.job].in_own_queue())
            .filter(|owner| self.is_reserving(owner))
    }

    /// Returns an amount's dominant share of a queue, as an integer that can be compared.
    pub fn relative_size(&self, queue: QueueId, size: Resources) -> u64 {
        rank_of(dominant_share(size.amounts(), self.queue(queue).size))
    }

    /// Whether `owner`'s reservation keeps `queued` off its room. It does if `owner` is ahead, and under an order that
    /// ranks owners also if `owner` is larger. Ranks swing as small jobs come and go, and a large job would lose its
    /// room to each swing.
    pub fn binds(&self, owner: QueuedJob, queued: QueuedJob) -> bool {
        let size = |job: QueuedJob| self.relative_size(job.queue, job.spec.shape.total());
        let is_peer = owner.priority == queued.priority && !queued.reserved_nodes().is_empty();
        // Two reservers must not each wait for the other.
        if is_peer && self.goes_by_age(queued.queue) {
            let stamp = |job: QueuedJob| job.reservation.as_ref().map(|reservation| reservation.stamp);
            stamp(owner) < stamp(queued)
        } else if is_peer && self.allows_outranking(queued.queue) {
            let [theirs, ours] = [owner, queued].map(|job| {
                let position = self.queue_position(job);
                (position.rank.is_some(), Reverse(size(job)), position)
            });
            theirs < ours
        } else {
            self.precedence(owner).binds_from(self.queue_position(queued), || size(queued))
        }
    }

    /// Whether the older reservation holds against all. It must where later jobs may go first, or none would be met.
    fn goes_by_age(&self, queue: QueueId) -> bool {
        self.layout.order(queue).reserves_after().is_some() && self.layout.backfills(queue)
    }

    pub(crate) fn precedence(&self, owner: QueuedJob) -> Precedence {
        let queue = owner.queue;
        Precedence {
            position: self.queue_position(owner),
            goes_by_age: self.goes_by_age(queue),
            size: self.allows_outranking(queue).then(|| self.relative_size(queue, owner.spec.shape.total())),
        }
    }

    /// Returns the reservers whose room this start would be the first to take by rank alone.
    pub(super) fn outranked_by(&self, queued: QueuedJob, placement: &[WorkerPlacement]) -> Vec<JobId> {
        if self.layout.owner_order(queued.queue).is_none() {
            return Vec::new();
        }
        let is_outranked = |other: &QueuedJob| {
            other.priority == queued.priority
                && other.id != queued.id
                && other.reservation.as_ref().is_some_and(|reservation| reservation.outranked.is_none())
                && other
                    .reserved_nodes()
                    .iter()
                    .any(|reserved_node| placement.iter().any(|placed| placed.node == reserved_node.node))
                && !self.binds(*other, queued)
        };
        self.reservers(queued.queue).filter(is_outranked).map(|other| other.id).collect()
    }

    /// Returns the first `count` of a queue's own jobs, in the order of their [positions](Self::position).
    pub fn first_in_line(&self, queue: QueueId, count: usize) -> Vec<JobId> {
        let queue_state = self.queue(queue);
        let job_sets =
            queue_state.line.own.by_owner.values().flat_map(|users| users.values()).chain([&queue_state.line.own.all]);
        let keys = job_sets.flat_map(|jobs| jobs.keys().take(count)).chain(queue_state.reservers.iter().copied());
        let mut positions: Vec<_> =
            keys.map(|queue_key| self.queue_position(self[queue_key.job].in_own_queue())).collect();
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().take(count).map(|position| position.job).collect()
    }

    /// Returns a job's number in its own line, counted from 1, if the ranks stay as they are.
    pub fn position(&self, job: &Job) -> usize {
        let queue = job.spec.queue;
        let own = self.queue_position(job.in_own_queue());
        let queue_state = self.queue(queue);
        if self.layout.owner_order(queue).is_none() {
            return queue_state.line.own.all.count_before(own.queue_key()) + 1;
        }
        let mut heads = self.heads(queue);
        let mut cut =
            |workspace, user| match Some([None, Some(user)].map(|user| heads.rank(workspace, user))).cmp(&own.rank) {
                Ordering::Less => QueueKey { key: u64::MAX, place: JobId(u64::MAX), ..own.queue_key() },
                Ordering::Equal => own.queue_key(),
                Ordering::Greater => QueueKey { key: 0, place: JobId(0), job: JobId(0), ..own.queue_key() },
            };
        let job_sets = queue_state
            .line
            .own
            .by_owner
            .iter()
            .flat_map(|(workspace, users)| users.iter().map(move |user| (workspace, user)));
        let ahead: usize = job_sets.map(|(workspace, (user, jobs))| jobs.count_before(cut(workspace, user))).sum();
        // An overdue reserver stands before the rest of its owner's jobs.
        let reservers = queue_state
            .reservers
            .iter()
            .map(|queue_key| &self[queue_key.job])
            .filter(|other| self.queue_position(other.in_own_queue()) < own);
        ahead + reservers.filter(|other| other.queue_key() >= cut(&other.spec.workspace, &other.spec.user)).count() + 1
    }
}
