//! Keeping the layout's nodes in line with the cluster, and counting what pods use of them beyond our assignments.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use allot_core::cell::{Cell, OutsideUse};
use allot_core::edit::Edit;
use allot_core::layout::Layout;
use allot_core::resources::Demand;
use allot_core::rules::Rules;
use allot_core::units::WHOLE;
use allot_core::{NodeId, Scheduler, Span, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use super::external::ExternalPods;
use crate::Settings;
use crate::cache::Cache;
use crate::executor::KubeState;
use crate::facts::{Pod, budgets};

/// A new layout costs in proportion to the nodes, so changes that come close together are taken as one.
const NODES_PER_MILLISECOND: usize = 5;

#[derive(Default)]
pub struct Nodes {
    /// The layout that `ids` was built from.
    layout: Weak<Layout>,
    ids: FxHashMap<String, NodeId>,
    is_stale: bool,
    not_before: Time,
    /// The nodes that have left the cluster, and stay in the layout for the work that may still be on them.
    departed: Vec<NodeId>,
}

/// Returns the demand that the cell has assigned to a pod on a node, if the pod is a worker's.
fn assigned_demand<'a>(cell: &'a Cell, node: NodeId, pod: &Pod, external_pods: &ExternalPods) -> Option<&'a Demand> {
    let (job, worker) = pod.worker.map(|id| (id.job, id.worker)).or_else(|| external_pods.worker_of(pod))?;
    let is_of = |attempt| pod.worker.is_none_or(|id| id.attempt == attempt);
    let is_current = cell.job(job).and_then(|job| job.attempt()).is_some_and(|attempt| is_of(attempt.number));
    let assignment = cell
        .assignments(node)
        .iter()
        .find(|assignment| is_current && (assignment.job, assignment.worker) == (job, worker));
    let mut lost_workers = cell.status(node).lost_workers.iter();
    let lost_worker =
        lost_workers.find(|lost| (lost.worker.job, lost.worker.worker) == (job, worker) && is_of(lost.worker.attempt));
    assignment.map(|assignment| &assignment.demand).or(lost_worker.map(|lost_worker| &lost_worker.demand))
}

impl Nodes {
    pub fn due(&self) -> Option<Time> {
        self.is_stale.then_some(self.not_before)
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Rebuilds the layout if that is due. Returns whether the layout has changed since the last call, here or by an
    /// edit.
    pub fn refresh_layout(
        &mut self,
        shared: &KubeState,
        scheduler: &mut Scheduler,
        settings: &Settings,
        has_changed: bool,
        now: Time,
    ) -> bool {
        let cell = scheduler.cell();
        if has_changed || self.departed.iter().any(|&node| !cell.has_work(node)) {
            self.is_stale = true;
        }
        if self.is_stale && self.not_before <= now {
            self.departed.clear();
            let machines = shared.machines(settings, cell);
            self.is_stale = false;
            self.not_before = now + Span((machines.len() / NODES_PER_MILLISECOND) as u64);
            let layout = Edit::refresh().perform(cell, &machines, "admin", now);
            drop(machines);
            if let Err(refusal) = layout.and_then(|layout| scheduler.reconfigure(now, layout, false)) {
                tracing::error!("the cluster's nodes cannot be taken in: {refusal}");
            }
        }
        let layout = scheduler.cell().layout();
        let is_new = self.layout.as_ptr() != Arc::as_ptr(layout);
        if is_new {
            self.layout = Arc::downgrade(layout);
            self.ids = layout.nodes().map(|(id, node)| (node.machine.name.clone(), id)).collect();
        }
        is_new
    }

    /// Sets the status of the named nodes, or of all.
    pub fn update(
        &mut self,
        cache: &Cache,
        scheduler: &mut Scheduler,
        settings: &Settings,
        external_pods: &ExternalPods,
        names: Option<FxHashSet<String>>,
        now: Time,
    ) {
        let mut nodes: Vec<(NodeId, &String)> = match &names {
            Some(names) => names.iter().filter_map(|name| Some((*self.ids.get(name)?, name))).collect(),
            None => self.ids.iter().map(|(name, &id)| (id, name)).collect(),
        };
        nodes.sort_unstable();
        for (id, name) in nodes {
            let node = cache.nodes.get(name);
            if node.is_none() && !self.departed.contains(&id) {
                self.departed.push(id);
            }
            scheduler.set_node_down(now, id, node.is_none_or(|node| !node.is_ready));
            let job_of = |pod: &Pod| pod.worker.map(|id| id.job).or_else(|| Some(external_pods.worker_of(pod)?.0));
            let protected = budgets::protected(&cache.budgets, cache.pods_on(name));
            let protected: BTreeSet<_> = protected.into_iter().filter_map(job_of).collect();
            let is_gone = node.is_none_or(|node| !node.is_ready && node.is_out_of_service);
            // The queues that had it are made whole from other nodes.
            self.is_stale |= is_gone != scheduler.cell().status(id).is_gone;
            scheduler.update_node(now, id, |status| {
                status.closed = node.and_then(|node| node.closed.clone());
                status.is_gone = is_gone;
                status.protected = protected.into_iter().collect();
            });
            if node.is_some_and(|node| node.awaits_new_driver) {
                scheduler.vacate_gpus(now, id, "its node's GPU driver is being upgraded");
            }

            if let Some(node) = node {
                let of_gpus = match &cache.gpu_faults {
                    Some(all) => all.get(name).cloned().unwrap_or_default(),
                    None => crate::health::among(&scheduler.cell().status(id).faults),
                };
                // The node can stay in use if the kubelet already keeps pods off those GPUs.
                let are_withdrawn = || node.withdrawn_gpus(&settings.gpu_resource) >= of_gpus.len();
                let of_gpus = if of_gpus.is_empty() || are_withdrawn() { &[] } else { &of_gpus[..] };
                scheduler.set_faults(now, name, [&node.faults, of_gpus].concat());
            }

            // When a node's allocatable GPUs drop, a worker may be left with a number that it no longer has. The kubelet
            // knows no numbers, so that worker really has one of the others.
            let cell = scheduler.cell();
            let running = cell.assignments(id).iter().filter(|assignment| !assignment.is_claim());
            let held =
                running.flat_map(|it| &it.gpus).chain(cell.status(id).lost_workers.iter().flat_map(|it| &it.gpus));
            let renumbered = held.filter(|&&gpu| gpu >= cell.layout()[id].machine.gpus).count() as u64;
            let mut outside = OutsideUse::default();
            outside.size.gpu = renumbered * WHOLE;
            let mut marks = Rules::default();
            for pod in cache.pods_on(name) {
                // A worker's pod may take more than was assigned, as when a webhook has added a container.
                let assigned = assigned_demand(scheduler.cell(), id, pod, external_pods);
                let (size, counters) =
                    cache.needs(pod, &settings.gpu_resource, Some(&scheduler.cell().layout()[id].machine));
                outside.size = outside.size + (size - assigned.map(|demand| demand.size).unwrap_or_default());
                for (name, amount) in counters {
                    let more = amount
                        .saturating_sub(assigned.and_then(|demand| demand.counters.get(&name)).copied().unwrap_or(0));
                    if more > 0 {
                        *outside.counters.entry(name).or_default() += more;
                    }
                }
                let mut own = Rules::default();
                cache.marks(pod.peer(), &mut own);
                let is_unassigned = |mark: &&_| assigned.is_none_or(|demand| !demand.marks().contains(mark));
                allot_core::rules::add_marks(&mut marks.bears, own.bears.iter().filter(is_unassigned));
                outside.workers += u32::from(assigned.is_none());
            }
            scheduler.set_outside_use(now, id, OutsideUse { marks: marks.bears, ..outside });
        }
    }
}
