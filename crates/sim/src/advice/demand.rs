//! Each queue's past demand, and its projected demand if the trend continues.

use std::collections::BTreeMap;

use allot_core::layout::Layout;
use allot_core::units::WHOLE;
use allot_core::{QueueId, Span, Time};
use serde::Serialize;

use crate::scenario::{Listed, Workload};

/// A queue with fewer jobs than this is taken to have no trend.
const MIN_JOBS: usize = 40;
const MAX_GROWTH: f64 = 2.0;

/// A queue's size and its mean demand over the period, in GPUs, or in CPUs if the queue has no GPUs.
#[derive(Serialize)]
pub struct Demand {
    #[serde(skip)]
    pub id: QueueId,
    pub allocation: String,
    pub queue: String,
    pub unit: &'static str,
    pub size: f64,
    pub jobs: usize,
    pub past: f64,
    pub projected: f64,
}

fn queue_of(job: &Listed, layout: &Layout) -> Option<QueueId> {
    let allocation = layout.allocation_named(job.template.file.allocation.as_deref()?).ok()?;
    job.template
        .file
        .queue
        .as_deref()
        .map_or(Some(layout[allocation].default_queue), |name| layout.queue_named(allocation, name).ok())
}

/// Returns the time from the start of the workload to its last job's end, if no job had to wait.
fn period(workload: &Workload) -> Span {
    Span(workload.jobs.iter().map(|job| (job.at + job.duration.unwrap_or_default()).0).max().unwrap_or(0).max(1))
}

fn last_arrival(workload: &Workload) -> Time {
    workload.jobs.iter().map(|job| job.at).max().unwrap_or_default()
}

impl Demand {
    /// Measures each queue's demand. The projection extends the line through the period's two halves by one more half.
    pub fn of(workload: &Workload, layout: &Layout) -> Vec<Demand> {
        let length = period(workload).as_secs_f64();
        let middle = Time(last_arrival(workload).0 / 2);
        let mut halves: BTreeMap<QueueId, (usize, [[f64; 2]; 2])> = BTreeMap::new();
        for (job, queue) in workload.jobs.iter().filter_map(|job| Some((job, queue_of(job, layout)?))) {
            let keys = &job.template.file;
            let (jobs, work) = halves.entry(queue).or_default();
            let each = [keys.gpus.as_ref().map_or(0, |gpus| gpus.0), keys.cpus.as_ref().map_or(WHOLE, |cpus| cpus.0)];
            let seconds = job.duration.unwrap_or_default().as_secs_f64()
                * f64::from(keys.workers.as_ref().map_or(1, |workers| workers.0));
            for (work, each) in work.iter_mut().zip(each) {
                work[usize::from(job.at > middle)] += seconds * each as f64;
            }
            *jobs += 1;
        }
        let demand = |(id, row): (QueueId, &allot_core::layout::Queue)| {
            let (jobs, work) = halves.get(&id).copied().unwrap_or_default();
            let whole = layout.allocation_size(row.allocation);
            let size = if row.kind == allot_core::layout::QueueKind::Shared { whole } else { layout.queue_size(id) };
            let (unit, size, [first, second]) =
                if size.gpu > 0 { ("GPUs", size.gpu, work[0]) } else { ("CPUs", size.cpu, work[1]) };
            let past = (first + second) / length / WHOLE as f64;
            let growth =
                if jobs >= MIN_JOBS && past > 0.0 { (2.0 * second - first) / first.midpoint(second) } else { 1.0 };
            let allocation = layout[row.allocation].name.clone();
            let queue = row.name.clone();
            let projected = past * growth.clamp(1.0 / MAX_GROWTH, MAX_GROWTH);
            Demand { id, allocation, queue, unit, size: size as f64 / WHOLE as f64, jobs, past, projected }
        };
        layout.queues().map(demand).collect()
    }

    /// Returns the same jobs, thinned out or repeated until each queue has its projected demand.
    pub fn project(demands: &[Demand], workload: &Workload, layout: &Layout) -> Workload {
        let growth =
            |demand: &Demand| (demand.id, (if demand.past > 0.0 { demand.projected / demand.past } else { 1.0 }, 0.5));
        let mut owed: BTreeMap<_, _> = demands.iter().map(growth).collect();
        let mut projected = workload.clone();
        let length = last_arrival(workload).0 + 1;
        for job in std::mem::take(&mut projected.jobs) {
            let Some((growth, owed)) = queue_of(&job, layout).and_then(|queue| owed.get_mut(&queue)) else { continue };
            *owed += *growth;
            // A repeat comes half a period away, or it would always meet its original.
            let copies = (0..*owed as u64)
                .map(|copy| Listed { at: Time((job.at.0 + copy * length / 2) % length), ..job.clone() });
            projected.jobs.extend(copies);
            *owed = owed.fract();
        }
        projected
    }
}
