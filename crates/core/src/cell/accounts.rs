//! What each workspace and user holds and has waiting. It is tracked only where a queue order or a limit needs it.

use rustc_hash::FxHashMap;

use super::{Cell, Dirty, QueuedJob};
use crate::job::{EXTERNAL_USER, Job};
use crate::layout::Layout;
use crate::resources::Resources;
use crate::{Priority, QueueId};

/// The totals of one workspace or user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub waiting: u64,
    /// The GPUs that count against limits: those of a queue's own jobs wherever they run, and in `shared` those of its
    /// guests too.
    pub gpus: u64,
    /// The part of `gpus` that jobs hold at priority `low`, and the part at `medium`.
    pub evictable_gpus: [u64; 2],
    /// What is held under this queue's rules. Both this and `gpus` count claims as well as attempts.
    pub held: Resources,
}

impl Tally {
    fn shift(&mut self, by: Tally, up: bool) {
        let moved = |own: u64, by: u64| if up { own + by } else { own - by };
        *self = Tally {
            waiting: moved(self.waiting, by.waiting),
            gpus: moved(self.gpus, by.gpus),
            evictable_gpus: [0, 1].map(|at| moved(self.evictable_gpus[at], by.evictable_gpus[at])),
            held: if up { self.held + by.held } else { self.held - by.held },
        }
    }
}

/// Changes the entry for a name. The map keeps an entry only while it differs from the default.
pub(super) fn amend<T: Default + PartialEq>(map: &mut FxHashMap<String, T>, name: &str, change: impl FnOnce(&mut T)) {
    let (name, mut value) = map.remove_entry(name).unwrap_or_else(|| (name.to_owned(), T::default()));
    change(&mut value);
    if value != T::default() {
        map.insert(name, value);
    }
}

/// One value for a workspace as a whole, and one for each of its users.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PerWorkspace<T> {
    pub whole: T,
    pub members: FxHashMap<String, T>,
}

impl<T> PerWorkspace<T> {
    pub fn of(&self, user: Option<&str>) -> Option<&T> {
        user.map_or(Some(&self.whole), |user| self.members.get(user))
    }
}

/// The tallies of the workspaces and users of one queue or allocation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Accounts {
    pub(super) workspaces: FxHashMap<String, PerWorkspace<Tally>>,
    /// Each user's total across workspaces.
    users: FxHashMap<String, Tally>,
}

impl Accounts {
    pub fn workspace(&self, name: &str) -> Tally {
        self.workspaces.get(name).map(|entry| entry.whole).unwrap_or_default()
    }

    /// Returns a user's total across workspaces. Each workspace's external workers count as a separate user.
    pub fn user(&self, name: &str, workspace: &str) -> Tally {
        let in_workspace = || self.workspaces.get(workspace)?.members.get(name);
        if name == EXTERNAL_USER { in_workspace() } else { self.users.get(name) }.copied().unwrap_or_default()
    }

    /// Returns what a workspace holds, or what one user holds in it.
    pub fn held(&self, workspace: &str, user: Option<&str>) -> Resources {
        self.workspaces.get(workspace).and_then(|entry| entry.of(user)).map(|tally| tally.held).unwrap_or_default()
    }

    fn record(&mut self, job: &Job, by: Tally, present: bool) {
        amend(&mut self.workspaces, &job.spec.workspace, |entry| {
            entry.whole.shift(by, present);
            amend(&mut entry.members, &job.spec.user, |tally| tally.shift(by, present));
        });
        amend(&mut self.users, &job.spec.user, |tally| tally.shift(by, present));
    }
}

impl Layout {
    /// Whether this queue has an order or a limit that depends on a job's owner.
    pub fn tracks_owners(&self, queue: QueueId) -> bool {
        self.owner_order(queue).is_some() || self.has_limits(queue)
    }

    pub fn has_limits(&self, queue: QueueId) -> bool {
        self[queue].policies.limits.is_some() || self.allocation_of(queue).policies.limits.is_some()
    }

    /// Whether a waiting job's owner matters in the line that it is in. A guest brings its own queue's limits along.
    pub fn tracks_owner_of(&self, queued: QueuedJob) -> bool {
        self.tracks_owners(queued.queue) || queued.is_guest() && self.tracks_owners(queued.spec.queue)
    }
}

impl Cell {
    pub(super) fn record_accounts(&mut self, job: &Job, present: bool) {
        let own = job.spec.queue;
        let standing = job.standing().queue;
        if !self.layout.tracks_owners(own) && !self.layout.tracks_owners(standing) {
            return;
        }
        let holds_room = job.attempt().is_some() || job.claim.is_some();
        let held = if holds_room { job.held() } else { Resources::default() };
        let gpus = job.spec.shape.weigh(held.gpu);
        let evictable_gpus =
            [Priority::Low, Priority::Medium].map(|priority| if job.priority == priority { gpus } else { 0 });
        let whole = Tally { waiting: job.is_pending().into(), gpus, evictable_gpus, held };
        let parts = if own == standing {
            [Some((own, whole)), None]
        } else {
            [
                Some((own, Tally { held: Resources::default(), ..whole })),
                Some((standing, Tally { waiting: 0, ..whole })),
            ]
        };
        for (queue, part) in parts.into_iter().flatten() {
            if self.layout.tracks_owners(queue) {
                self.indexes.queues[queue.index()].accounts.record(job, part, present);
                self.mark_dirty(Dirty::Line(queue));
            }
        }
        let allocation = self.layout[own].allocation;
        if self.layout[allocation].policies.limits.is_some() {
            self.indexes.allocations[allocation.index()].record(job, whole, present);
            if holds_room {
                self.mark_dirty(Dirty::Limits(allocation));
            }
        }
    }
}
