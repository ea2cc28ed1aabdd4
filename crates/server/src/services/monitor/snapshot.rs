//! One count of the whole cell, from which every caller's overview, map and metrics are cut.

use std::sync::Arc;

use allot_api::admin::node_state;
use allot_api::map::GpuState;
use allot_api::overview::{AllocationOverview, Figures, Overview, QueueOverview};
use allot_api::status::{Amounts, timestamp};
use allot_core::cell::Cell;
use allot_core::job::Kind;
use allot_core::layout::Layout;
use allot_core::network::Network;
use allot_core::units::WHOLE;
use allot_core::{AllocationId, NodeId, QueueId, Time};

use super::sample::Uses;
use crate::access::{Caller, Right};

#[derive(Clone, Copy, Default)]
pub struct Device {
    pub state: GpuState,
    pub owner: Option<QueueId>,
    pub borrower: Option<QueueId>,
    /// In thousandths.
    pub held: u16,
    lent: u16,
}

pub struct NodeCount {
    pub state: String,
    pub cpu_used: u64,
    pub devices: Vec<Device>,
}

pub struct ClusterSnapshot {
    pub at: Time,
    pub layout: Arc<Layout>,
    pub network: Arc<Network>,
    /// By id, as are the next two.
    pub nodes: Vec<NodeCount>,
    pub queues: Vec<Figures>,
    pub allocations: Vec<Figures>,
    unmeasured: Vec<String>,
}

fn gpus(thousandths: impl Into<u64>) -> f64 {
    thousandths.into() as f64 / WHOLE as f64
}

/// `reserving` are the queues for whose jobs the node is kept.
fn count_node(cell: &Cell, node: NodeId, reserving: &[QueueId]) -> NodeCount {
    let (layout, status, holds) = (cell.layout(), cell.status(node), cell.assignments(node));
    let mut devices = vec![Device::default(); layout[node].machine.gpus.into()];
    let mut mark = |gpus: &[u16], change: &dyn Fn(&mut Device)| {
        gpus.iter().for_each(|&gpu| devices.get_mut(usize::from(gpu)).into_iter().for_each(change));
    };
    for slice in &layout[node].slices {
        let is_kept = reserving.iter().any(|&queue| layout.reaches(queue, slice.queue));
        let state = if is_kept { GpuState::Reserved } else { GpuState::Free };
        mark(&slice.part.gpus, &|it| (it.owner, it.state) = (Some(slice.queue), state));
    }
    let claimed = holds.iter().filter(|hold| hold.is_claim()).map(|hold| &hold.gpus);
    for gpus in claimed.chain(cell.offers(node).iter().map(|offer| &offer.gpus)) {
        mark(gpus, &|it| it.state = GpuState::Reserved);
    }
    if !status.takes_work() {
        mark(&Vec::from_iter(0..layout[node].machine.gpus), &|it| it.state = GpuState::Closed);
    }
    let foreign = Vec::from_iter(status.blocking_processes().iter().map(|process| process.gpu));
    let lost_workers = status.lost_workers.iter().map(|lost_worker| &lost_worker.gpus[..]);
    for gpus in lost_workers.chain(status.outside.iter().map(|outside| &outside.gpus[..])).chain([&foreign[..]]) {
        mark(gpus, &|it| it.state = GpuState::Outside);
    }
    let (running, mut cpu_used) = (holds.iter().filter(|hold| !hold.is_claim()), 0);
    for hold in running {
        let (share, borrower) = (hold.demand.share(), hold.priority.is_shared().then(|| cell[hold.job].spec.queue));
        cpu_used += hold.demand.size.cpu;
        mark(&hold.gpus, &|it| {
            (it.held, it.lent) = (it.held + share, it.lent + borrower.map_or(0, |_| share));
            it.borrower = it.borrower.or(borrower).filter(|_| it.lent == it.held);
            it.state = if it.borrower.is_some() { GpuState::Borrowed } else { GpuState::Own };
        });
    }
    NodeCount { state: node_state(cell, node).to_owned(), cpu_used, devices }
}

/// Here `gpu_load_percent` is still a sum.
fn count_jobs(cell: &Cell, now: Time, uses: &Uses, queues: &mut [Figures]) {
    for job in cell.jobs() {
        let Some(attempt) = job.attempt() else {
            if cell.is_in_line(job) {
                let it = &mut queues[job.spec.queue.index()];
                it.jobs_waiting += 1.0;
                it.gpus_waiting += gpus(job.spec.shape.total().gpu);
                it.longest_wait_seconds = it.longest_wait_seconds.max((now - job.pending_since).as_secs_f64());
            }
            continue;
        };
        queues[job.spec.queue.index()].gpus_borrowed += attempt.borrowed.map_or(0.0, |_| gpus(job.held().gpu));
        let it = &mut queues[attempt.borrowed.unwrap_or(job.spec.queue).index()];
        *if job.spec.kind == Kind::Notebook { &mut it.notebooks_running } else { &mut it.jobs_running } += 1.0;
        for (worker, _) in job.live_workers() {
            let used = uses.workers.get(&(worker.job, worker.worker)).copied().unwrap_or_default();
            it.workers += 1.0;
            it.gpus_measured += f64::from(used.gpu_loads.1);
            *it.gpu_load_percent.get_or_insert(0.0) += f64::from(used.gpu_loads.0);
            if let Some((cpus, memory)) = used.cpus_and_memory {
                it.workers_measured += 1.0;
                *it.cpus_measured.get_or_insert(0.0) += cpus;
                *it.memory_measured_bytes.get_or_insert(0.0) += memory as f64;
            }
        }
    }
}

fn together(a: Figures, b: &Figures) -> Figures {
    let value = |of: &Figures, name: &str| of.each().find(|it| it.0 == name)?.2;
    let sum = Figures::by_name(|name| [&a, b].into_iter().filter_map(|of| value(of, name)).reduce(|a, b| a + b));
    Figures { longest_wait_seconds: a.longest_wait_seconds.max(b.longest_wait_seconds), ..sum }
}

fn finish(it: &mut Figures) {
    it.gpu_load_percent = it.gpu_load_percent.filter(|_| it.gpus_measured > 0.0).map(|sum| sum / it.gpus_measured);
    if it.workers == 0.0 {
        (it.cpus_measured, it.memory_measured_bytes) = (Some(0.0), Some(0.0));
    }
    // Fractions of GPUs leave crumbs in a sum.
    let exact = *it;
    *it = Figures::by_name(|name| exact.each().find(|it| it.0 == name)?.2.map(|value| (value * 1e3).round() / 1e3));
}

impl ClusterSnapshot {
    pub fn take(cell: &Cell, now: Time, uses: &Uses) -> ClusterSnapshot {
        let layout = cell.layout().clone();
        let mut reserving = vec![Vec::new(); layout.nodes.len()];
        for owner in layout.queues().flat_map(|(queue, _)| cell.reservers(queue)) {
            owner.reserved_nodes().iter().for_each(|seat| reserving[seat.node.index()].push(owner.queue));
        }
        let nodes = Vec::from_iter(layout.node_ids().map(|node| count_node(cell, node, &reserving[node.index()])));

        let mut queues = vec![Figures::default(); layout.queues.len()];
        for (id, it) in (0..).map(QueueId).zip(&mut queues) {
            let Amounts { gpus, cpus, memory } = cell.queue(id).used.into();
            (it.gpus_used, it.cpus_used, it.memory_used_bytes) = (gpus, cpus, memory as f64);
        }
        for (id, node) in layout.nodes() {
            for slice in &node.slices {
                let (it, Amounts { gpus, cpus, memory }) = (&mut queues[slice.queue.index()], slice.part.size().into());
                (it.gpus, it.cpus, it.memory_bytes) = (it.gpus + gpus, it.cpus + cpus, it.memory_bytes + memory as f64);
            }
            for (device, owner) in nodes[id.index()].devices.iter().filter_map(|it| Some((it, it.owner?))) {
                let (it, idle) = (&mut queues[owner.index()], gpus(WHOLE.saturating_sub(device.held.into())));
                let is_open = cell.status(id).takes_work() && device.state != GpuState::Outside;
                *if is_open { &mut it.gpus_free } else { &mut it.gpus_closed } += idle;
                it.gpus_lent += gpus(device.lent);
            }
        }
        count_jobs(cell, now, uses, &mut queues);

        let mut allocations = vec![Figures::default(); layout.allocations.len()];
        for (queue, figures) in layout.queues.iter().zip(&queues).filter(|(_, it)| **it != Figures::default()) {
            allocations[queue.allocation.index()] = together(allocations[queue.allocation.index()], figures);
        }
        queues.iter_mut().chain(&mut allocations).for_each(finish);
        let (network, unmeasured) = (cell.network().clone(), uses.unmeasured.clone());
        ClusterSnapshot { at: now, layout, network, nodes, queues, allocations, unmeasured }
    }

    /// Whether its figures stay as they are until the cell changes.
    pub fn is_idle(&self) -> bool {
        self.allocations.iter().all(|it| it.workers + it.jobs_waiting == 0.0)
    }

    fn queues_of(&self, allocation: AllocationId) -> Vec<QueueOverview> {
        let mut queues = Vec::from_iter(self.layout.queues_of(allocation));
        queues.sort_by_key(|(_, queue)| queue.kind as u8);
        let named = queues.into_iter().filter(|_| self.layout[allocation].has_queues());
        let overview = named.map(|(id, it)| QueueOverview {
            name: it.name.clone(),
            kind: it.kind.name(),
            figures: self.queues[id.index()],
        });
        overview.collect()
    }

    pub fn overview(&self, caller: &Caller) -> Overview {
        let seen = self.layout.allocations().filter(|(_, it)| caller.may(Right::SeeAllocation(it)));
        let allocations = seen.map(|(id, it)| AllocationOverview {
            name: it.name.clone(),
            project: it.project.clone(),
            manageable: caller.may(Right::ManageAllocation(it)),
            figures: self.allocations[id.index()],
            queues: self.queues_of(id),
        });
        Overview { at: timestamp(self.at), allocations: allocations.collect(), unmeasured: self.unmeasured.clone() }
    }
}
