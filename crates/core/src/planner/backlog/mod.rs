//! An index of a line with many shape groups, so that a pass need not try each of them.
//!
//! The groups that differ only in CPU and memory form a *family*, or one for each owner where owners are tracked. A
//! family keeps its groups in a tree, and `search.rs` finds the first there that could start, evict or reserve.

mod search;
mod tree;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(super) use self::search::Search;
use self::tree::{Summary, Tree};
use super::resting::{FewNodes, few_nodes};
use super::views::Horizon;
use crate::cell::{Cell, QueuedJob, ShapeGroupKey};
use crate::index::Serial;
use crate::job::QueueKey;
use crate::resources::Shape;
use crate::{JobId, QueueId, Span};

/// A group with more jobs keeps the shortest time limit that it has ever had, since finding the next takes a scan.
const JOBS_SCANNED: usize = 1024;

/// A shape group, or one workspace's and user's jobs in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Group {
    key: ShapeGroupKey,
    owner: Option<Arc<[String; 2]>>,
}

impl Group {
    fn of(cell: &Cell, job: QueuedJob) -> Group {
        let owner = || Arc::new([job.spec.workspace.clone(), job.spec.user.clone()]);
        Group { key: cell.shape_group_of(job), owner: cell.layout().tracks_owner_of(job).then(owner) }
    }

    /// Returns what the groups of this one's family have in common. A job with unequal workers has no relatives.
    fn family(&self) -> Group {
        let mut shape = Shape::clone(&self.key.shape);
        if let [only] = &mut shape.groups[..] {
            only.demand.size.cpu = 0;
            only.demand.size.memory = 0;
        }
        Group { key: ShapeGroupKey { shape: shape.into(), ..self.key.clone() }, owner: self.owner.clone() }
    }
}

/// Where a group stands in its family's tree.
#[derive(Clone, Copy, Debug)]
struct Entry {
    family: FamilyId,
    first: QueueKey,
    shortest: Span,
}

type FamilyId = u64;

#[derive(Clone, Debug)]
struct Family {
    common: Group,
    tree: Tree,
    groups: usize,
    /// A shape with one kind of worker, whose size is set anew for each question.
    probe: Shape,
    nodes: Option<FewNodes>,
    /// The cell's count of changes when none of its groups could do anything, if only a change on `nodes` can help.
    rests_since: Option<u64>,
    /// The first class of nodes that has not been found too small, at this horizon and for this least size.
    miss: Option<(Horizon, [u64; 2], Serial)>,
}

impl Family {
    fn new(cell: &Cell, queue: QueueId, common: Group) -> Family {
        let mut probe = Shape::clone(&common.key.shape);
        if probe.groups.len() > 1 {
            probe.groups.truncate(1);
            probe.groups[0].workers = 1;
        }
        let nodes = few_nodes(cell, queue, &common.key.shape);
        Family { common, tree: Tree::default(), groups: 0, probe, nodes, rests_since: None, miss: None }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Backlog {
    families: FxHashMap<FamilyId, Family>,
    family_ids: FxHashMap<Group, FamilyId>,
    next_family: FamilyId,
    entries: FxHashMap<Group, Entry>,
    /// The first job of each group.
    heads: FxHashMap<JobId, Group>,
    /// The jobs that may have joined the line or left it since the last refresh.
    stale: Vec<JobId>,
}

impl Backlog {
    pub fn new(cell: &Cell, queue: QueueId) -> Backlog {
        Backlog { stale: cell.queue(queue).line.firsts().collect(), ..Backlog::default() }
    }

    pub fn mark(&mut self, job: JobId) {
        if self.stale.last() != Some(&job) {
            self.stale.push(job);
        }
    }

    pub fn refresh(&mut self, cell: &Cell, queue: QueueId) {
        let stale = std::mem::take(&mut self.stale);
        // All changed heads go first, since one of them may now be the head of another group.
        let left: Vec<Group> = stale.iter().filter_map(|job| self.heads.remove(job)).collect();
        let left: Vec<(Span, Group)> = left.into_iter().filter_map(|group| Some((self.take(&group)?, group))).collect();
        for (shortest, group) in left {
            self.put(cell, queue, group, Some(shortest));
        }
        let jobs = stale.iter().filter_map(|&id| cell.job(id)).filter(|job| job.is_pending());
        for job in jobs.flat_map(|job| cell.queued_jobs(job)).filter(|job| job.queue == queue) {
            let group = Group::of(cell, job);
            let is_unaffected = |entry: &Entry| entry.first < job.queue_key() && entry.shortest <= job.time_limit();
            let entry = self.entries.get(&group).copied();
            if entry.as_ref().is_some_and(is_unaffected) {
                continue;
            }
            if let Some(entry) = entry {
                self.heads.remove(&entry.first.job);
            }
            let shortest = self.take(&group).map(|shortest| shortest.min(job.time_limit()));
            self.put(cell, queue, group, shortest);
        }
    }

    /// Takes a group out of its family, and returns its shortest time limit.
    fn take(&mut self, group: &Group) -> Option<Span> {
        let Entry { family: id, first, shortest } = self.entries.remove(group)?;
        let family = self.families.get_mut(&id)?;
        family.tree.remove(first);
        family.groups -= 1;
        family.rests_since = None;
        Some(shortest)
    }

    /// Enters a group as the line has it now. If that leaves its family empty, the family goes.
    fn put(&mut self, cell: &Cell, queue: QueueId, group: Group, shortest: Option<Span>) {
        let common = group.family();
        let owner = group.owner.as_deref().map(|names| names.each_ref().map(String::as_str));
        let jobs = cell.queue(queue).line.jobs_of(&group.key, owner);
        let Some((jobs, first)) = jobs.and_then(|jobs| Some((jobs, jobs.first(None)?))) else {
            if let Some(&id) = self.family_ids.get(&common).filter(|id| self.families[id].groups == 0) {
                self.families.remove(&id);
                self.family_ids.remove(&common);
            }
            return;
        };
        let id = *self.family_ids.entry(common.clone()).or_insert_with(|| {
            self.next_family += 1;
            self.next_family
        });
        let family = self.families.entry(id).or_insert_with(|| Family::new(cell, queue, common));
        let shortest = shortest.filter(|_| jobs.count() > JOBS_SCANNED).unwrap_or_else(|| jobs.shortest());
        let size = group.key.shape.groups[0].demand.size;
        let size = [size.cpu, size.memory];
        let may_reserve = cell[first.job].may_reserve_at().is_none();
        family.tree.insert(Summary { first, least: size, most: size, shortest, may_reserve });
        family.groups += 1;
        family.rests_since = None;
        self.heads.insert(first.job, group.clone());
        self.entries.insert(group, Entry { family: id, first, shortest });
    }

    /// Returns one job of each family. It has the owner, the priority and the GPUs of all the others.
    pub fn samples(&self) -> impl Iterator<Item = JobId> {
        self.families.values().filter_map(|family| Some(family.tree.summary()?.first.job))
    }

    /// Whether a job is the first of its group.
    pub fn is_head(&self, job: JobId) -> bool {
        self.heads.contains_key(&job)
    }
}
