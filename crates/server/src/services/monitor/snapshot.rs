//! One snapshot of the whole cell, from which every caller's overview, map and metrics are derived.

use std::sync::Arc;

use allot_api::map::GpuState;
use allot_api::node::node_state;
use allot_api::overview::{AllocationOverview, Figures, Overview, QueueOverview};
use allot_api::status::{Amounts, timestamp};
use allot_core::cell::Cell;
use allot_core::job::{JobSpec, Kind};
use allot_core::layout::Layout;
use allot_core::network::Network;
use allot_core::resources::Devices;
use allot_core::units::WHOLE;
use allot_core::{AllocationId, JobId, NodeId, QueueId, Time};

use super::sample::Uses;
use crate::access::{Caller, Right};

/// The state of one GPU.
#[derive(Clone, Copy, Default)]
pub struct Device {
    pub state: GpuState,
    pub owner: Option<QueueId>,
    /// The queue of the job that holds it, if that borrows it or has outlasted a resize.
    pub borrower: Option<QueueId>,
    /// The share of the GPU that is in use, in thousandths.
    pub held: u16,
    lent: u16,
    is_quarantined: bool,
}

/// The state and usage of one node.
pub struct NodeSnapshot {
    pub state: String,
    pub cpu_used: u64,
    pub devices: Vec<Device>,
    pub holders: Vec<Holder>,
}

/// A job that holds some of a node's GPUs, or that they are kept for.
pub struct Holder {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub gpus: Devices,
    pub is_waiting: bool,
}

/// The state of every node, and the figures of every queue and allocation, at one moment.
pub struct ClusterSnapshot {
    pub at: Time,
    pub layout: Arc<Layout>,
    pub network: Arc<Network>,
    /// The nodes, indexed by id, as are `queues` and `allocations`.
    pub nodes: Vec<NodeSnapshot>,
    pub queues: Vec<Figures>,
    pub allocations: Vec<Figures>,
    unmeasured: Vec<String>,
}

fn gpus(thousandths: impl Into<u64>) -> f64 {
    thousandths.into() as f64 / WHOLE as f64
}

/// Works out the state of a node and its GPUs. `reserving` lists the jobs that have reserved the node.
fn snapshot_node(cell: &Cell, node: NodeId, reserving: &[JobId]) -> NodeSnapshot {
    let layout = cell.layout();
    let status = cell.status(node);
    let assignments = cell.assignments(node);
    let mut devices = vec![Device::default(); layout[node].machine.gpus.into()];
    let mut mark = |gpus: &[u16], change: &dyn Fn(&mut Device)| {
        for &gpu in gpus {
            if let Some(device) = devices.get_mut(usize::from(gpu)) {
                change(device);
            }
        }
    };
    let holder =
        |job, gpus: &Devices, is_waiting| Holder { job, spec: cell[job].spec.clone(), gpus: gpus.clone(), is_waiting };
    let with_gpus = assignments.iter().filter(|assignment| !assignment.gpus.is_empty());
    let mut holders = Vec::from_iter(with_gpus.map(|it| holder(it.job, &it.gpus, it.is_claim())));
    for slice in &layout[node].slices {
        let reserver = reserving.iter().find(|&&job| layout.reaches(cell[job].spec.queue, slice.queue));
        holders.extend(reserver.map(|&job| holder(job, &slice.part.gpus, true)));
        let state = if reserver.is_some() { GpuState::Reserved } else { GpuState::Free };
        mark(&slice.part.gpus, &|device| {
            device.owner = Some(slice.queue);
            device.state = state;
        });
    }
    let claimed = assignments.iter().filter(|assignment| assignment.is_claim()).map(|assignment| &assignment.gpus);
    for gpus in claimed.chain(cell.offers(node).iter().map(|offer| &offer.gpus)) {
        mark(gpus, &|device| device.state = GpuState::Reserved);
    }
    if !status.takes_work() {
        mark(&Vec::from_iter(0..layout[node].machine.gpus), &|device| device.state = GpuState::Closed);
    }
    for closure in status.closures() {
        let gpus = closure.gpu.map_or_else(|| Vec::from_iter(0..layout[node].machine.gpus), |gpu| vec![gpu]);
        mark(&gpus, &|device| {
            device.state = GpuState::Quarantined;
            device.is_quarantined = true;
        });
    }
    let foreign: Vec<_> = status.blocking_processes().iter().map(|process| process.gpu).collect();
    let lost_workers = status.lost_workers.iter().map(|lost_worker| &lost_worker.gpus[..]);
    for gpus in lost_workers.chain(status.outside.iter().map(|outside| &outside.gpus[..])).chain([&foreign[..]]) {
        mark(gpus, &|device| device.state = GpuState::Outside);
    }
    let running = assignments.iter().filter(|assignment| !assignment.is_claim());
    let mut cpu_used = 0;
    for assignment in running {
        let share = assignment.demand.share();
        let borrower = assignment.priority.is_shared().then(|| cell[assignment.job].spec.queue);
        cpu_used += assignment.demand.size.cpu;
        mark(&assignment.gpus, &|device| {
            device.held += share;
            device.lent += borrower.map_or(0, |_| share);
            let is_lent = device.lent == device.held;
            let outlaster = Some(assignment.queue).filter(|&queue| borrower.is_none() && device.owner != Some(queue));
            device.borrower = if is_lent { device.borrower.or(borrower) } else { outlaster };
            device.state = if is_lent { GpuState::Borrowed } else { GpuState::Own };
        });
    }
    NodeSnapshot { state: node_state(cell, node).to_owned(), cpu_used, devices, holders }
}

/// Adds the waiting and running jobs to their queues' figures. It leaves `gpu_load_percent` as a sum.
fn count_jobs(cell: &Cell, now: Time, uses: &Uses, queues: &mut [Figures]) {
    for (id, figures) in (0..).map(QueueId).zip(&mut *queues) {
        let waiting = &cell.queue(id).waiting;
        figures.jobs_waiting = waiting.in_line.into();
        figures.jobs_blocked = waiting.blocked.into();
        figures.gpus_waiting = gpus(waiting.gpu);
        figures.longest_wait_seconds = waiting.earliest().map_or(0.0, |since| (now - since).as_secs_f64());
    }
    for (job, attempt) in cell.started_jobs().filter_map(|job| Some((job, job.attempt()?))) {
        queues[job.spec.queue.index()].gpus_borrowed += attempt.borrowed.map_or(0.0, |_| gpus(job.held().gpu));
        let figures = &mut queues[attempt.borrowed.unwrap_or(job.spec.queue).index()];
        if job.spec.kind == Kind::Notebook {
            figures.notebooks_running += 1.0;
        } else {
            figures.jobs_running += 1.0;
        }
        for (worker, _) in job.live_workers() {
            let used = uses.workers.get(&(worker.job, worker.worker)).copied().unwrap_or_default();
            figures.workers += 1.0;
            figures.gpus_measured += f64::from(used.gpu_loads.1);
            *figures.gpu_load_percent.get_or_insert(0.0) += f64::from(used.gpu_loads.0);
            if let Some((cpus, memory)) = used.cpus_and_memory {
                figures.workers_measured += 1.0;
                *figures.cpus_measured.get_or_insert(0.0) += cpus;
                *figures.memory_measured_bytes.get_or_insert(0.0) += memory as f64;
            }
        }
    }
}

/// Adds two sets of figures, except that the longest wait is the greater of the two.
fn add_figures(a: Figures, b: &Figures) -> Figures {
    let value = |of: &Figures, name: &str| of.each().find(|entry| entry.0 == name)?.2;
    let sum = Figures::by_name(|name| [&a, b].into_iter().filter_map(|of| value(of, name)).reduce(|a, b| a + b));
    Figures { longest_wait_seconds: a.longest_wait_seconds.max(b.longest_wait_seconds), ..sum }
}

/// Turns the summed GPU load into a mean, and rounds every figure.
fn finish(figures: &mut Figures) {
    figures.gpu_load_percent =
        figures.gpu_load_percent.filter(|_| figures.gpus_measured > 0.0).map(|sum| sum / figures.gpus_measured);
    if figures.workers == 0.0 {
        figures.cpus_measured = Some(0.0);
        figures.memory_measured_bytes = Some(0.0);
    }
    // Fractions of GPUs leave floating-point errors in a sum.
    let exact = *figures;
    *figures =
        Figures::by_name(|name| exact.each().find(|entry| entry.0 == name)?.2.map(|value| (value * 1e3).round() / 1e3));
}

impl ClusterSnapshot {
    pub fn take(cell: &Cell, now: Time, uses: &Uses) -> ClusterSnapshot {
        let layout = cell.layout().clone();
        let mut reserving = vec![Vec::new(); layout.nodes.len()];
        for owner in layout.queues().flat_map(|(queue, _)| cell.reservers(queue)) {
            for reserved in owner.reserved_nodes().iter() {
                reserving[reserved.node.index()].push(owner.id);
            }
        }
        let nodes: Vec<_> = layout.node_ids().map(|node| snapshot_node(cell, node, &reserving[node.index()])).collect();

        let mut queues = vec![Figures::default(); layout.queues.len()];
        for (id, figures) in (0..).map(QueueId).zip(&mut queues) {
            let Amounts { gpus, cpus, memory } = cell.queue(id).used.into();
            figures.gpus_used = gpus;
            figures.cpus_used = cpus;
            figures.memory_used_bytes = memory as f64;
        }
        for (id, node) in layout.nodes() {
            for slice in &node.slices {
                let figures = &mut queues[slice.queue.index()];
                let Amounts { gpus, cpus, memory } = slice.part.size().into();
                figures.gpus += gpus;
                figures.cpus += cpus;
                figures.memory_bytes += memory as f64;
            }
            for (device, owner) in nodes[id.index()].devices.iter().filter_map(|device| Some((device, device.owner?))) {
                let figures = &mut queues[owner.index()];
                let idle = gpus(WHOLE.saturating_sub(device.held.into()));
                let is_open =
                    cell.status(id).takes_work() && device.state != GpuState::Outside && !device.is_quarantined;
                figures.gpus_quarantined += f64::from(device.is_quarantined);
                if is_open && device.state == GpuState::Reserved {
                    figures.gpus_reserved += idle;
                } else if is_open {
                    figures.gpus_free += idle;
                } else {
                    figures.gpus_closed += idle;
                }
                figures.gpus_lent += gpus(device.lent);
            }
        }
        count_jobs(cell, now, uses, &mut queues);

        let mut allocations = vec![Figures::default(); layout.allocations.len()];
        for (queue, figures) in layout.queues.iter().zip(&queues).filter(|(_, figures)| **figures != Figures::default())
        {
            allocations[queue.allocation.index()] = add_figures(allocations[queue.allocation.index()], figures);
        }
        for figures in queues.iter_mut().chain(&mut allocations) {
            finish(figures);
        }
        let network = cell.network().clone();
        let unmeasured = uses.unmeasured.clone();
        ClusterSnapshot { at: now, layout, network, nodes, queues, allocations, unmeasured }
    }

    /// Whether no job runs or waits, so that the figures stay as they are until the cell changes.
    pub fn is_idle(&self) -> bool {
        self.allocations.iter().all(|figures| figures.workers + figures.jobs_waiting == 0.0)
    }

    fn queues_of(&self, allocation: AllocationId) -> Vec<QueueOverview> {
        let mut queues: Vec<_> = self.layout.queues_of(allocation).collect();
        queues.sort_by_key(|(_, queue)| queue.kind as u8);
        let named = queues.into_iter().filter(|_| self.layout[allocation].has_queues());
        let overview = named.map(|(id, queue)| QueueOverview {
            name: queue.name.clone(),
            kind: queue.kind.name(),
            figures: self.queues[id.index()],
        });
        overview.collect()
    }

    pub fn overview(&self, caller: &Caller) -> Overview {
        let visible = self.layout.allocations().filter(|(_, allocation)| caller.may(Right::SeeAllocation(allocation)));
        let allocations = visible.map(|(id, allocation)| AllocationOverview {
            name: allocation.name.clone(),
            project: allocation.project.clone(),
            manageable: caller.may(Right::ManageAllocation(allocation)),
            figures: self.allocations[id.index()],
            queues: self.queues_of(id),
        });
        Overview { at: timestamp(self.at), allocations: allocations.collect(), unmeasured: self.unmeasured.clone() }
    }
}
