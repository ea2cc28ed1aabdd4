//! A queue's line: its waiting jobs, grouped by shape so that the cost of planning grows with shapes and not with jobs.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::accounts::amend;
use super::indexes::include;
use super::ranked::Ranked;
use super::{Cell, QueuedJob};
use crate::job::QueueKey;
use crate::layout::Layout;
use crate::resources::Shape;
use crate::{JobId, Priority, QueueId, Span};

/// Whether a shape would fit a queue that had nothing running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feasibility {
    Possible,
    /// The shape would fit if nothing were down, drained or quarantined.
    NodesDown,
    NeverFits,
}

/// A set of waiting jobs, sorted by [`QueueKey`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSet {
    pub(super) all: Ranked,
    /// The same jobs by workspace and user. It is filled only if an order or a limit depends on the owner.
    pub(super) by_owner: FxHashMap<String, FxHashMap<String, Ranked>>,
}

impl JobSet {
    fn include(&mut self, layout: &Layout, queued: QueuedJob, present: bool) {
        let change = |jobs: &mut Ranked| jobs.include(queued.queue_key(), queued.time_limit(), present);
        change(&mut self.all);
        if layout.tracks_owner_of(queued) {
            amend(&mut self.by_owner, &queued.spec.workspace, |users| amend(users, &queued.spec.user, change));
        }
    }
}

/// What the jobs of a shape group have in common. If the group's first job cannot start, only one with a shorter time
/// limit might.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShapeGroupKey {
    pub priority: Priority,
    pub shape: Arc<Shape>,
    /// The jobs' own queue, which differs from the line's for guests.
    pub home: QueueId,
    /// A job that waits for another place than it failed in is a group of its own, so that it holds up no other.
    pub lone: Option<JobId>,
    /// So are the jobs of a program that is kept off some hardware.
    pub program: Option<u32>,
    /// Brief jobs may use reserved room that others may not.
    pub is_brief: bool,
}

impl Cell {
    pub fn shape_group_of(&self, queued: QueuedJob) -> ShapeGroupKey {
        let spec = &queued.spec;
        ShapeGroupKey {
            priority: queued.priority,
            shape: spec.shape.clone(),
            home: spec.queue,
            lone: queued.avoids_until.map(|_| queued.id),
            program: self.suspected_by(spec.program).next().map(|_| spec.program),
            is_brief: spec.is_brief,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
struct ShapeGroup {
    job_set: JobSet,
    feasibility: Feasibility,
}

impl ShapeGroup {
    /// Returns the group's earliest job, unless its shape cannot start at all and so blocks nobody.
    fn earliest(&self) -> Option<QueueKey> {
        self.job_set.all.first(None).filter(|_| self.feasibility == Feasibility::Possible)
    }

    /// Applies `change` to the group, and keeps its entry in `front` up to date.
    fn alter(
        &mut self,
        key: &ShapeGroupKey,
        front: &mut BTreeMap<QueueKey, ShapeGroupKey>,
        change: impl FnOnce(&mut ShapeGroup),
    ) {
        let before = self.earliest();
        change(self);
        if self.earliest() != before {
            if let Some(queue_key) = before {
                front.remove(&queue_key);
            }
            if let Some(queue_key) = self.earliest() {
                front.insert(queue_key, key.clone());
            }
        }
    }
}

/// The jobs that wait in one queue for nothing but room and their turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    shape_groups: FxHashMap<ShapeGroupKey, ShapeGroup>,
    front: BTreeMap<QueueKey, ShapeGroupKey>,
    /// The jobs that have claimed room. They are in no shape group.
    claimants: BTreeSet<QueueKey>,
    /// The queue's own jobs, without its guests.
    pub(super) own: JobSet,
    /// The number of guests whose own queue tracks owners.
    owned_guests: usize,
}

impl Line {
    pub(super) fn include_own(&mut self, layout: &Layout, queued: QueuedJob, present: bool) {
        self.own.include(layout, queued, present);
    }

    pub(super) fn include(
        &mut self,
        layout: &Layout,
        (queued, key): (QueuedJob, ShapeGroupKey),
        present: bool,
        assess: impl FnOnce() -> Feasibility,
    ) {
        if queued.claim.is_some() {
            return include(&mut self.claimants, queued.queue_key(), present);
        }
        if queued.is_guest() && layout.tracks_owners(queued.spec.queue) {
            self.owned_guests = if present { self.owned_guests + 1 } else { self.owned_guests - 1 };
        }
        let mut shape_group = match self.shape_groups.entry(key.clone()) {
            Entry::Occupied(shape_group) => shape_group,
            Entry::Vacant(vacant) => {
                vacant.insert_entry(ShapeGroup { job_set: JobSet::default(), feasibility: assess() })
            }
        };
        shape_group
            .get_mut()
            .alter(&key, &mut self.front, |shape_group| shape_group.job_set.include(layout, queued, present));
        if shape_group.get().job_set.all.count() == 0 {
            shape_group.remove();
        }
    }

    /// Works out each group's feasibility again. The result does not depend on the order of the groups.
    pub(super) fn reassess(&mut self, assess: impl Fn(&Shape) -> Feasibility) {
        for (key, shape_group) in &mut self.shape_groups {
            shape_group.alter(key, &mut self.front, |shape_group| shape_group.feasibility = assess(&key.shape));
        }
    }

    /// Returns the shape groups whose jobs could start, keyed by their earliest job.
    pub fn front(&self) -> &BTreeMap<QueueKey, ShapeGroupKey> {
        &self.front
    }

    pub fn claimants(&self) -> &BTreeSet<QueueKey> {
        &self.claimants
    }

    pub(super) fn shape_group(&self, key: &ShapeGroupKey) -> Option<&JobSet> {
        self.shape_groups.get(key).map(|shape_group| &shape_group.job_set)
    }

    /// Returns all of a shape group's jobs, or those of one workspace and user where owners are tracked.
    pub fn jobs_of(&self, shape_group: &ShapeGroupKey, owner: Option<[&str; 2]>) -> Option<&Ranked> {
        let job_set = self.shape_group(shape_group)?;
        owner.map_or(Some(&job_set.all), |[workspace, user]| job_set.by_owner.get(workspace)?.get(user))
    }

    /// Returns the first job of each shape group, or each owner's first where owners are tracked.
    pub fn firsts(&self) -> impl Iterator<Item = JobId> {
        let sets = self.shape_groups.values().flat_map(|ShapeGroup { job_set, .. }| {
            job_set.by_owner.values().flat_map(|users| users.values()).chain([&job_set.all])
        });
        sets.filter_map(|jobs| Some(jobs.first(None)?.job))
    }

    pub fn could_start(&self, shape_group: &ShapeGroupKey) -> bool {
        self.shape_groups.get(shape_group).is_some_and(|group| group.feasibility == Feasibility::Possible)
    }

    /// Returns a shape group's jobs in key order.
    pub fn members<'a>(&'a self, shape_group: &ShapeGroupKey) -> impl Iterator<Item = QueueKey> + use<'a> {
        self.shape_group(shape_group).into_iter().flat_map(|job_set| job_set.all.keys())
    }

    /// Whether a shape group has a job whose time limit is below `bound`.
    pub fn has_limit_below(&self, shape_group: &ShapeGroupKey, bound: Span) -> bool {
        self.shape_group(shape_group).is_some_and(|job_set| job_set.all.first(Some(bound)).is_some())
    }

    pub(super) fn has_owned_guests(&self) -> bool {
        self.owned_guests > 0
    }

    /// Returns the number of the queue's own jobs in line, without guests.
    pub fn length(&self) -> usize {
        self.own.all.count()
    }
}
