//! Transactions of outside schedulers, which pass through the same commit as the planner's.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use crate::cell::{Action, Cell, Conflict, Dirty, Eviction, QueuedJob, ShadowTimes, Transaction};
use crate::job::{Job, Placement, WorkerPlacement};
use crate::resources::{Devices, Resources};
use crate::{JobId, NodeId, Time};

/// Where a scheduler wants one job.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub job: JobId,
    /// Each worker's node and GPUs. A worker with no GPUs named gets the fullest that fit.
    pub workers: Vec<(NodeId, Option<Devices>)>,
    /// The jobs that must leave first.
    pub evict: BTreeSet<JobId>,
}

/// The conditions on one transaction of an outside scheduler.
#[derive(Clone, Copy)]
pub struct TransactionOptions<'a> {
    pub scheduler: &'a str,
    /// The most that the scheduler's jobs may hold together.
    pub cap: Resources,
    pub all_or_nothing: bool,
    /// A [`Cell::dirty_count`]. Any change to a node since then is a conflict, not only one that leaves too little
    /// room.
    pub unchanged_since: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accepted {
    Started,
    /// The job starts when its victims have gone.
    Claimed,
}

fn placement(cell: &Cell, job: &Job, proposal: &Proposal, now: Time) -> Result<Placement, Conflict> {
    if proposal.workers.len() != job.spec.shape.workers() as usize {
        return Err(Conflict::Malformed);
    }
    let mut rooms = BTreeMap::new();
    let reserved_slices = cell.reserved_against(job.in_own_queue(), now, now, &mut ShadowTimes::default());
    let workers = job.spec.shape.each_worker().zip(&proposal.workers).map(|((group, demand), &(node, ref named))| {
        let free = || {
            cell.room_for(job.in_own_queue(), node, &reserved_slices, |assignment| {
                proposal.evict.contains(&assignment.job)
            })
        };
        let room = rooms.entry(node).or_insert_with(free).as_mut().ok_or(Conflict::NoRoom(node))?;
        let gpus = named.clone().unwrap_or_else(|| room.fullest_devices(demand));
        let exist = gpus.iter().all(|&device| device < cell.layout()[node].machine.gpus);
        if named.is_some() && (gpus.len() != demand.device_count() || !gpus.is_sorted_by(|a, b| a < b) || !exist) {
            return Err(Conflict::Malformed);
        }
        room.take(demand, &gpus).then_some(WorkerPlacement { node, group, gpus }).ok_or(Conflict::NoRoom(node))
    });
    workers.collect()
}

fn commit(cell: &mut Cell, now: Time, options: TransactionOptions, proposal: &Proposal) -> Result<Accepted, Conflict> {
    let is_theirs = |job: &&Job| job.spec.scheduler.as_deref() == Some(options.scheduler);
    let job = cell.job(proposal.job).filter(is_theirs).filter(|job| cell.awaits_its_scheduler(job));
    let job = job.ok_or(Conflict::NotInLine)?;
    if !(options.cap - cell.delegated_to(options.scheduler).held).covers(job.held()) {
        return Err(Conflict::OverCap);
    }
    let placement = placement(cell, job, proposal, now)?;
    let leaving: Vec<JobId> = proposal.evict.iter().copied().collect();
    // To claim the room of a job that is stopping anyway would be to jump the line.
    let may_evict = |other: QueuedJob| cell.may_evict((job.spec.queue, job.priority), (other.queue, other.priority));
    if let Some(&first) = leaving.first()
        && !leaving.iter().filter_map(|&id| cell.job(id)).any(|other| may_evict(other.standing()))
    {
        return Err(if cell.job(first).is_some() {
            Conflict::NotEvictable(first)
        } else {
            Conflict::NeedlessVictim(first)
        });
    }
    let (action, accepted) = if leaving.is_empty() {
        (Action::Start(placement), Accepted::Started)
    } else {
        (Action::Claim(Eviction { placement, leaving, over_limit: Vec::new() }), Accepted::Claimed)
    };
    cell.commit(now, Transaction::own(proposal.job, action)).map(|()| accepted)
}

impl Scheduler {
    /// Commits the proposals, and returns what became of each. Their nodes must exist in the cell.
    pub fn transact(
        &mut self,
        now: Time,
        options: TransactionOptions,
        proposals: &[Proposal],
    ) -> Vec<Result<Accepted, Conflict>> {
        // The jobs that stand in line have the first call on any room that has just come free.
        self.plan(now);
        let dirty = self.cell.dirty_since(options.unchanged_since.unwrap_or(self.cell.dirty_count()));
        let changed: Option<BTreeSet<NodeId>> = dirty.map(|dirty| dirty.filter_map(Dirty::node).collect());
        let has_changed = |node: &NodeId| changed.as_ref().is_none_or(|nodes| nodes.contains(node));
        let attempt = |cell: &mut Cell, proposal: &Proposal| {
            let stale = proposal.workers.iter().map(|&(node, _)| node).find(has_changed);
            stale.map_or_else(|| commit(cell, now, options, proposal), |node| Err(Conflict::Changed(node)))
        };
        let attempt_all =
            |cell: &mut Cell| proposals.iter().map(|proposal| attempt(cell, proposal)).collect::<Vec<_>>();
        if !options.all_or_nothing {
            return attempt_all(&mut self.cell);
        }
        let dirty = self.cell.dirty_count();
        let whole = self.cell.atomically(|cell| {
            let results = attempt_all(cell);
            if results.iter().all(Result::is_ok) { Ok(results) } else { Err(results) }
        });
        whole.unwrap_or_else(|results| {
            self.cell.forget_dirty_since(dirty);
            results.into_iter().map(|result| result.and(Err(Conflict::Aborted))).collect()
        })
    }
}
