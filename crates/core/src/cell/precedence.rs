//! Who goes before whom in a queue's line, and whose reservations a job must respect.

use std::cmp::{Ordering, Reverse};

use rustc_hash::FxHashMap;

use super::limits::Asker;
use super::{Cell, QueuedJob, ShapeGroupKey};
use crate::job::{Job, QueueKey, WorkerPlacement};
use crate::policy::order::{dominant_share, rank_of};
use crate::resources::Shape;
use crate::{JobId, Priority, QueueId, Span};

/// This long after another job first took its reserved room by outranking it, a job goes first in its priority.
/// Otherwise its owner's other jobs could keep it behind for ever.
const TIMEOUT: Span = Span::secs(86_400);

/// A place in line. Under `fifo` it sorts as the turn does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Reverse<Priority>,
    /// The workspace's and the user's. `None` goes first.
    rank: Option<[u64; 2]>,
    key: u64,
    pub job: JobId,
}

impl From<QueueKey> for QueuePosition {
    fn from(QueueKey { priority, key, job }: QueueKey) -> QueuePosition {
        QueuePosition { priority, rank: None, key, job }
    }
}

impl QueuePosition {
    pub fn queue_key(self) -> QueueKey {
        QueueKey { priority: self.priority, key: self.key, job: self.job }
    }
}

/// Finds the jobs that go first in a queue's lanes, working out each rank once.
pub struct Heads<'a> {
    cell: &'a Cell,
    queue: QueueId,
    ranks: FxHashMap<(&'a str, Option<&'a str>), u64>,
}

impl<'a> Heads<'a> {
    fn rank(&mut self, workspace: &'a str, user: Option<&'a str>) -> u64 {
        let (cell, queue) = (self.cell, self.queue);
        let Some(order) = cell.layout.owner_order(queue) else { return 0 };
        *self.ranks.entry((workspace, user)).or_insert_with(|| order.rank(cell, queue, workspace, user))
    }

    /// Of a lane's jobs that no limit holds back, the one that goes first; or the first with a time limit below a bound.
    pub fn of(&mut self, shape_group: &ShapeGroupKey, below: Option<Span>) -> Option<QueuePosition> {
        let (cell, queue) = (self.cell, self.queue);
        let job_set = cell.queue(queue).line.shape_group(shape_group)?;
        if job_set.by_owner.is_empty() {
            return job_set.all.first(below).map(QueuePosition::from);
        }
        let (needs, mut best) = (shape_group.shape.total(), None);
        for (workspace, users) in &job_set.by_owner {
            let team = self.rank(workspace, None);
            for (user, jobs) in users {
                if best.is_some_and(|(best_team, _, _)| best_team < team) {
                    break;
                }
                let Some(queue_key) = jobs.first(below) else { continue };
                let key = (team, self.rank(workspace, Some(user)), queue_key);
                let asker = Asker { workspace, user, home: shape_group.home, queue, needs };
                if best.is_none_or(|best| key < best) && cell.excess(asker, false).is_none() {
                    best = Some(key);
                }
            }
        }
        best.map(|(.., queue_key)| cell.place(cell.queued(queue_key.job, queue)))
    }
}

impl Cell {
    pub fn heads(&self, queue: QueueId) -> Heads<'_> {
        Heads { cell: self, queue, ranks: FxHashMap::default() }
    }

    /// The first job of each owner in each lane that a limit holds back, where evicting that owner's lower jobs might
    /// bring it within. The first in line comes first.
    pub(crate) fn held_back_by_own_side(&self, queue: QueueId) -> Vec<JobId> {
        let (line, mut places) = (&self.queue(queue).line, Vec::new());
        for shape_group in line
            .front()
            .values()
            .filter(|shape_group| shape_group.home == queue && shape_group.priority > Priority::Low)
        {
            let (needs, owners) = (
                shape_group.shape.total(),
                line.shape_group(shape_group).into_iter().flat_map(|job_set| &job_set.by_owner),
            );
            for (workspace, users) in owners.filter(|_| needs.gpu > 0) {
                for (user, jobs) in users {
                    let asker = Asker { workspace, user, home: queue, queue, needs };
                    if self.excess(asker, false).is_some() && self.may_be_relieved(asker, shape_group.priority) {
                        places.extend(jobs.first(None).map(|queue_key| self.place(self[queue_key.job].in_own_queue())));
                    }
                }
            }
        }
        places.sort_unstable();
        places.into_iter().map(|place| place.job).collect()
    }

    /// Whether the earliest job of each of a queue's lanes is also the one that goes first.
    pub fn goes_by_queue_key(&self, queue: QueueId) -> bool {
        !self.layout.tells_owners_apart(queue) && !self.queue(queue).line.has_owned_guests()
    }

    /// Whether jobs can pass a reserver of their priority, as they can where ranks move and there is backfill.
    pub fn allows_outranking(&self, queue: QueueId) -> bool {
        self.layout.owner_order(queue).is_some() && self.layout.backfills(queue)
    }

    pub fn place(&self, queued: QueuedJob) -> QueuePosition {
        let Some(order) = self.layout.owner_order(queued.queue) else { return queued.queue_key().into() };
        let reservation = queued.reservation.as_ref().filter(|_| !queued.reserved_nodes().is_empty());
        let outranked = reservation.and_then(|reservation| reservation.outranked);
        let is_overdue = outranked.is_some_and(|since| self.ranked_as_of(queued.queue) - since >= TIMEOUT);
        let rank = |user| order.rank(self, queued.queue, &queued.spec.workspace, user);
        QueuePosition {
            rank: (!is_overdue).then(|| [None, Some(&*queued.spec.user)].map(rank)),
            ..queued.queue_key().into()
        }
    }

    /// The first job that `bid` must not pass where there is no backfill. Guests and jobs at a limit block nobody.
    pub fn blocker(&self, queued: QueuedJob) -> Option<JobId> {
        let (queue, line) = (queued.queue, &self.queue(queued.queue).line);
        let mut shape_groups = line.front().iter().filter(|(_, shape_group)| shape_group.home == queue);
        let first = match self.goes_by_queue_key(queue) {
            true => shape_groups.next().map(|(&queue_key, _)| queue_key.into()),
            false => {
                let mut heads = self.heads(queue);
                shape_groups.filter_map(|(_, shape_group)| heads.of(shape_group, None)).min()
            }
        };
        let claimants = line
            .claimants()
            .iter()
            .map(|queue_key| self.queued(queue_key.job, queue))
            .filter(|other| !other.is_guest());
        let overdue = self.reservers(queue).filter(|_| self.layout.owner_order(queue).is_some());
        let first = claimants.chain(overdue).map(|other| self.place(other)).chain(first).min();
        first.filter(|&first| first < self.place(queued)).map(|first| first.job)
    }

    /// Whether a reservation is in force. That of a claimant, or of a job at a limit, lies dormant.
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

    /// How large a shape is, for a queue.
    pub fn bulk(&self, queue: QueueId, shape: &Shape) -> u64 {
        rank_of(dominant_share(shape.total().amounts(), self.queue(queue).size))
    }

    /// Whether a reservation keeps `bid` off its room: if its owner is ahead, and where ranks move also if it is larger.
    /// Ranks swing as small jobs come and go, and a large job would lose its room to each swing.
    pub fn binds(&self, owner: QueuedJob, queued: QueuedJob) -> bool {
        // Where later jobs may go first, the older reservation holds against all, or none would ever be met.
        let goes_by_age =
            || self.layout.order(queued.queue).reserves_after().is_some() && self.layout.backfills(queued.queue);
        if owner.priority == queued.priority && goes_by_age() {
            let date = |job: QueuedJob| {
                job.reservation.as_ref().filter(|_| !job.reserved_nodes().is_empty()).map_or(u64::MAX, |it| it.stamp)
            };
            return date(owner) < date(queued);
        }
        if owner.priority != queued.priority || self.layout.owner_order(queued.queue).is_none() {
            return owner.queue_key() < queued.queue_key();
        }
        let [theirs, ours] = [owner, queued].map(|job| {
            let place = self.place(job);
            (place.rank.is_some(), Reverse(self.bulk(job.queue, &job.spec.shape)), place)
        });
        match (self.allows_outranking(queued.queue), queued.reserved_nodes().is_empty()) {
            (false, _) => theirs.2 < ours.2,
            (true, true) => theirs.2 < ours.2 || theirs.1 < ours.1,
            // Two reservers must not each wait for the other.
            (true, false) => theirs < ours,
        }
    }

    /// Whether a reservation makes one of `bid`'s own needless, if it is of nodes that `bid` could use.
    pub fn covers(&self, owner: QueuedJob, queued: QueuedJob) -> bool {
        let [theirs, ours] = [owner, queued].map(|job| move || self.bulk(job.queue, &job.spec.shape));
        self.binds(owner, queued)
            || owner.priority == queued.priority && self.allows_outranking(queued.queue) && theirs() == ours()
    }

    /// The reservers whose room a start would be the first to take by rank alone.
    pub(super) fn outranked_by(&self, queued: QueuedJob, placement: &[WorkerPlacement]) -> Vec<JobId> {
        if self.layout.owner_order(queued.queue).is_none() {
            return Vec::new();
        }
        let is_outranked = |other: &QueuedJob| {
            (other.priority, other.id != queued.id) == (queued.priority, true)
                && other.reservation.as_ref().is_some_and(|reservation| reservation.outranked.is_none())
                && other
                    .reserved_nodes()
                    .iter()
                    .any(|reserved_node| placement.iter().any(|spot| spot.node == reserved_node.node))
                && !self.binds(*other, queued)
        };
        self.reservers(queued.queue).filter(is_outranked).map(|other| other.id).collect()
    }

    /// The first of a queue's own jobs, in the order of their [positions](Self::position).
    pub fn first_in_line(&self, queue: QueueId, count: usize) -> Vec<JobId> {
        let book = self.queue(queue);
        let rosters = book.line.own.by_owner.values().flat_map(|users| users.values()).chain([&book.line.own.all]);
        let turns = rosters.flat_map(|jobs| jobs.turns().take(count)).chain(book.reservers.iter().copied());
        let mut places = Vec::from_iter(turns.map(|queue_key| self.place(self[queue_key.job].in_own_queue())));
        places.sort_unstable();
        places.dedup();
        places.into_iter().take(count).map(|place| place.job).collect()
    }

    /// A job's number in its own line, from 1, were the ranks to stay as they are.
    pub fn position(&self, job: &Job) -> usize {
        let (queue, own) = (job.spec.queue, self.place(job.in_own_queue()));
        let book = self.queue(queue);
        if self.layout.owner_order(queue).is_none() {
            return book.line.own.all.count_before(own.queue_key()) + 1;
        }
        let mut heads = self.heads(queue);
        let mut cut =
            |workspace, user| match Some([None, Some(user)].map(|user| heads.rank(workspace, user))).cmp(&own.rank) {
                Ordering::Less => QueueKey { priority: own.priority, key: u64::MAX, job: JobId(u64::MAX) },
                Ordering::Equal => own.queue_key(),
                Ordering::Greater => QueueKey { priority: own.priority, key: 0, job: JobId(0) },
            };
        let rosters = book
            .line
            .own
            .by_owner
            .iter()
            .flat_map(|(workspace, users)| users.iter().map(move |user| (workspace, user)));
        let ahead: usize = rosters.map(|(workspace, (user, jobs))| jobs.count_before(cut(workspace, user))).sum();
        // An overdue reserver stands before the rest of its owner's jobs.
        let reservers = book
            .reservers
            .iter()
            .map(|queue_key| &self[queue_key.job])
            .filter(|other| self.place(other.in_own_queue()) < own);
        ahead + reservers.filter(|other| other.queue_key() >= cut(&other.spec.workspace, &other.spec.user)).count() + 1
    }
}
