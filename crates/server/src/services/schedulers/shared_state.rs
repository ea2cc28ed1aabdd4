//! What an outside scheduler reads of the cell, and its commits. No state is kept for a scheduler: a version is a
//! position in the cell's own bounded log of `Dirty` entries.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use allot_api::cell::*;
use allot_api::limits;
use allot_api::value::{Words, check_entries};
use allot_core::cell::{Cell, Conflict, Dirty, tag_of};
use allot_core::refusal::quoted;
use allot_core::resources::Devices;
use allot_core::scheduler::{Accepted, Proposal, TransactionOptions};
use allot_core::{JobId, NodeId, QueueId, Refusal, refuse};

use crate::access::registry::OutsideScheduler;
use crate::engine::{EngineState, Failure};

/// The part of the cell that one outside scheduler may see.
struct SchedulerView<'a> {
    cell: &'a Cell,
    name: &'a str,
    scheduler: &'a OutsideScheduler,
    /// The prefix of every valid version. It changes when the cell is loaded again or the scheduler's rights change.
    version_prefix: String,
}

impl SchedulerView<'_> {
    fn sees(&self, queue: QueueId) -> bool {
        !self.cell.layout().allocation_of(queue).workspaces.is_disjoint(&self.scheduler.workspaces)
    }

    fn sees_node(&self, node: NodeId) -> bool {
        self.cell.layout().queues_on(node).any(|queue| self.sees(queue))
    }

    /// Returns the dirty count in a version, if every change since then is still in the log.
    fn count_in(&self, version: &str) -> Option<u64> {
        let count = version.strip_prefix(&self.version_prefix)?.parse().ok()?;
        self.cell.dirty_since(count).map(|_| count)
    }

    fn view(
        &self,
        queues: impl IntoIterator<Item = QueueId>,
        nodes: impl IntoIterator<Item = NodeId>,
        jobs: impl IntoIterator<Item = JobId>,
    ) -> CellView {
        let cell = self.cell;
        let layout = self.cell.layout();
        let queue = |id| (queue_key(layout, id), QueueView::new(cell, id));
        let node = |id: NodeId| (layout[id].machine.name.clone(), NodeView::new(cell, id, |queue| self.sees(queue)));
        // Another scheduler may have the same tag.
        let job = |id: JobId| match cell.job(id) {
            Some(job) if job.spec.scheduler.as_deref() != Some(self.name) => None,
            job => Some((id.to_string(), job.map(|job| JobView::new(cell, job)))),
        };
        CellView {
            version: format!("{}{}", self.version_prefix, cell.dirty_count()),
            queues: queues.into_iter().filter(|&id| self.sees(id)).map(queue).collect(),
            nodes: nodes.into_iter().filter(|&id| self.sees_node(id)).map(node).collect(),
            jobs: jobs.into_iter().filter_map(job).collect(),
        }
    }

    fn node(&self, name: &str) -> Option<NodeId> {
        self.cell.node_named(name).filter(|&node| self.sees_node(node))
    }

    /// Converts a placement to a proposal. One that names an unknown node gets no workers, so that it fails like any
    /// other conflict.
    fn proposal(&self, placement: &PlacementRequest) -> Result<Proposal, Refusal> {
        let id =
            |text: &String| text.parse().map_err(|_| Refusal::invalid(format!("{} is not a job's id", quoted(text))));
        let worker = |worker: &WorkerRequest| {
            let mut gpus = worker.gpus.as_deref().map(Devices::from_slice);
            if let Some(gpus) = &mut gpus {
                gpus.sort_unstable();
            }
            Some((self.node(&worker.node)?, gpus))
        };
        Ok(Proposal {
            job: id(&placement.job)?,
            workers: placement.workers.iter().map(worker).collect::<Option<_>>().unwrap_or_default(),
            evict: Words::of(&placement.evict).iter().map(id).collect::<Result<_, _>>()?,
        })
    }

    fn result(&self, placement: PlacementRequest, outcome: Result<Accepted, Conflict>) -> PlacementResult {
        let name_of = |node: NodeId| Some(&self.cell.layout()[node].machine.name);
        let conflict = outcome.err().map(|conflict| {
            let unknown = || placement.workers.iter().map(|worker| &worker.node).find(|name| self.node(name).is_none());
            let job = placement.job.parse().ok().and_then(|id| self.cell.job(id));
            let (message, node) = match (conflict, unknown(), job) {
                (Conflict::Malformed, Some(name), _) => (format!("there is no node {}", quoted(name)), Some(name)),
                (Conflict::Malformed, _, Some(job)) => {
                    let advice = "give one entry for each worker, with as many of its node's `gpus` as it needs";
                    (format!("the job needs {}; {advice}", job.spec.shape), None)
                }
                (Conflict::NoRoom(node), _, Some(job)) => {
                    let lack = if self.cell.takes_a_worker(job.in_own_queue(), node) {
                        "has too little that is free and not reserved"
                    } else {
                        "would take no such worker in its queue even if it were empty"
                    };
                    (format!("the job needs {}, and the node {lack}", job.spec.shape), name_of(node))
                }
                (Conflict::Changed(node), ..) => (conflict.to_string(), name_of(node)),
                _ => (conflict.to_string(), None),
            };
            ConflictView { code: conflict.code(), message, node: node.cloned() }
        });
        let result = match outcome {
            Ok(Accepted::Started) => "started",
            Ok(Accepted::Claimed) => "claimed",
            Err(_) => "conflict",
        };
        PlacementResult { job: placement.job, result, conflict }
    }
}

pub fn check_size(transaction: &TransactionRequest) -> Result<(), Refusal> {
    check_entries("placements", transaction.placements.len(), limits::PLACEMENTS)?;
    let size: usize = transaction
        .placements
        .iter()
        .map(|placement| placement.workers.len() + Words::of(&placement.evict).len())
        .sum();
    if size > limits::PLACED_WORKERS {
        refuse!(
            Invalid,
            "the transaction has {size} workers and victims, and the limit is {}; split it",
            limits::PLACED_WORKERS
        );
    }
    Ok(())
}

fn view_for<'a>(state: &'a EngineState, name: &'a str) -> Result<SchedulerView<'a>, Refusal> {
    let Some(scheduler) = state.registry.schedulers.get(name) else {
        refuse!(Forbidden, "scheduler `{name}` has been deleted; have an administrator create it again");
    };
    let mut hasher = DefaultHasher::new();
    (state.epoch, &scheduler.hash, &scheduler.workspaces).hash(&mut hasher);
    Ok(SchedulerView {
        cell: state.scheduler.cell(),
        name,
        scheduler,
        version_prefix: format!("{:08x}.", hasher.finish() as u32),
    })
}

pub fn snapshot(state: &EngineState, name: &str) -> Result<CellView, Failure> {
    let visible = view_for(state, name)?;
    let layout = state.scheduler.cell().layout();
    let queues = layout.queues().map(|(id, _)| id);
    let nodes = layout.nodes().map(|(id, _)| id);
    Ok(visible.view(queues, nodes, visible.cell.delegated_to(name).jobs.iter().copied()))
}

/// Returns what has changed since a version, or `None` if that version is too old.
pub fn changes(state: &EngineState, name: &str, since: &str) -> Result<Option<CellView>, Failure> {
    let visible = view_for(state, name)?;
    let own_tag = tag_of(name);
    let Some(all_dirty) = visible.count_in(since).and_then(|count| visible.cell.dirty_since(count)) else {
        return Ok(None);
    };
    let mut queues = BTreeSet::new();
    let mut nodes = BTreeSet::new();
    let mut jobs = BTreeSet::new();
    for dirty in all_dirty {
        match dirty {
            Dirty::Line(queue) | Dirty::Waiting(queue, _) => queues.insert(queue),
            Dirty::Node(node) => nodes.insert(node),
            Dirty::Delegated(job, tag) => tag == own_tag && jobs.insert(job),
            Dirty::Limits(_) | Dirty::Reserved(_) => false,
        };
    }
    Ok(Some(visible.view(queues, nodes, jobs)))
}

/// Commits a scheduler's placements. Returns `None` if the version in `unchanged_since` is too old.
pub fn transact(
    state: &mut EngineState,
    name: &str,
    request: TransactionRequest,
) -> Result<Option<TransactionReply>, Failure> {
    if let Some(cause) = state.executor.unavailable() {
        return Err(Failure::Unavailable(cause));
    }
    let visible = view_for(state, name)?;
    let unchanged_since = match request.unchanged_since.map(|version| visible.count_in(&version)) {
        Some(None) => return Ok(None),
        given => given.flatten(),
    };
    let proposals: Vec<Proposal> =
        request.placements.iter().map(|placement| visible.proposal(placement)).collect::<Result<_, _>>()?;
    let options = TransactionOptions {
        scheduler: name,
        cap: visible.scheduler.cap,
        all_or_nothing: request.all_or_nothing,
        unchanged_since,
    };
    let outcomes = state.scheduler.transact(state.now, options, &proposals);
    let visible = view_for(state, name)?;
    let results =
        request.placements.into_iter().zip(outcomes).map(|(placement, outcome)| visible.result(placement, outcome));
    Ok(Some(TransactionReply { results: results.collect() }))
}
