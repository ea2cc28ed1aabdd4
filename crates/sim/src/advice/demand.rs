//! What each queue was asked for, and what it will be if that goes on as it has gone.

use std::collections::BTreeMap;

use allot_core::layout::Layout;
use allot_core::units::WHOLE;
use allot_core::{QueueId, Span, Time};
use serde::Serialize;

use crate::scenario::{Listed, Workload};

/// With fewer jobs a queue shows no trend.
const FEWEST_JOBS: usize = 40;
const MOST_GROWTH: f64 = 2.0;

/// In GPUs, or in CPUs where the queue has none: means over the period.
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

/// From the first arrival to the last end, were nothing to wait.
fn period(workload: &Workload) -> Span {
    Span(workload.jobs.iter().map(|job| (job.at + job.duration.unwrap_or_default()).0).max().unwrap_or(0).max(1))
}

fn last_arrival(workload: &Workload) -> Time {
    workload.jobs.iter().map(|job| job.at).max().unwrap_or_default()
}

impl Demand {
    /// The trend is the line through the two halves of the period, carried on for one half more.
    pub fn of(workload: &Workload, layout: &Layout) -> Vec<Demand> {
        let (length, middle) = (period(workload).as_secs_f64(), Time(last_arrival(workload).0 / 2));
        let mut halves: BTreeMap<QueueId, (usize, [[f64; 2]; 2])> = BTreeMap::new();
        for (job, queue) in workload.jobs.iter().filter_map(|job| Some((job, queue_of(job, layout)?))) {
            let (keys, (jobs, work)) = (&job.template.file, halves.entry(queue).or_default());
            let each = [keys.gpus.as_ref().map_or(0, |it| it.0), keys.cpus.as_ref().map_or(WHOLE, |it| it.0)];
            let seconds =
                job.duration.unwrap_or_default().as_secs_f64() * f64::from(keys.workers.as_ref().map_or(1, |it| it.0));
            work.iter_mut()
                .zip(each)
                .for_each(|(work, each)| work[usize::from(job.at > middle)] += seconds * each as f64);
            *jobs += 1;
        }
        let demand = |(id, row): (QueueId, &allot_core::layout::Queue)| {
            let ((jobs, work), whole) =
                (halves.get(&id).copied().unwrap_or_default(), layout.allocation_size(row.allocation));
            let size = if row.kind == allot_core::layout::QueueKind::Shared { whole } else { layout.queue_size(id) };
            let (unit, size, [first, second]) =
                if size.gpu > 0 { ("GPUs", size.gpu, work[0]) } else { ("CPUs", size.cpu, work[1]) };
            let past = (first + second) / length / WHOLE as f64;
            let growth =
                if jobs >= FEWEST_JOBS && past > 0.0 { (2.0 * second - first) / first.midpoint(second) } else { 1.0 };
            let (allocation, queue) = (layout[row.allocation].name.clone(), row.name.clone());
            let projected = past * growth.clamp(1.0 / MOST_GROWTH, MOST_GROWTH);
            Demand { id, allocation, queue, unit, size: size as f64 / WHOLE as f64, jobs, past, projected }
        };
        layout.queues().map(demand).collect()
    }

    /// The same jobs, thinned out or repeated until each queue has its projected demand.
    pub fn project(demands: &[Demand], workload: &Workload, layout: &Layout) -> Workload {
        let growth = |it: &Demand| (it.id, (if it.past > 0.0 { it.projected / it.past } else { 1.0 }, 0.5));
        let (mut owed, mut projected) = (BTreeMap::from_iter(demands.iter().map(growth)), workload.clone());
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
