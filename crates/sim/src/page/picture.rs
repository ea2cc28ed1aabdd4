//! What the HTML report draws of one run. Its size is bounded, however many jobs and nodes there were.

use std::ops::Range;

use allot_core::job::{Attempt, Job};
use allot_core::units::{WHOLE, count, duration};
use allot_core::{Span, Time};

use crate::Simulation;
use crate::summary::{end_of, was_preempted};

/// The number of time steps that a run is divided into.
pub(super) const STEPS: usize = 300;
const MAX_ROWS: usize = 100;
/// Up to this many devices and bars, the timeline shows each attempt.
const MAX_DEVICES: usize = 160;
const MAX_BARS: usize = 3000;
const WAIT_POINTS: usize = 1000;

/// One worker on a range of adjacent GPUs, or on its node's CPU row if it has no GPU.
pub(super) struct Bar {
    pub rows: Range<usize>,
    pub time: Range<Time>,
    pub workspace: String,
    pub is_borrowed: bool,
    pub was_preempted: bool,
    pub title: String,
}

pub(super) enum Timeline {
    Bars(Vec<Bar>),
    /// The fraction of each row that was held in each step.
    Shades(Vec<[f64; STEPS]>),
}

/// The data behind one run's charts.
pub struct Picture {
    pub(super) end: Time,
    /// The mean number of GPUs held in each step, or of CPUs if no job has a GPU.
    pub(super) held: [f64; STEPS],
    pub(super) capacity: f64,
    pub(super) unit: &'static str,
    /// Evenly spaced quantiles of the jobs' waits, from the shortest to the longest.
    pub(super) waits: Vec<Span>,
    /// The label of each node or group of nodes, with the rows that it covers.
    pub(super) labels: Vec<(String, Range<usize>)>,
    pub(super) timeline: Timeline,
}

/// Adds an amount that was held for some time to the means of the steps that it touches.
fn spread(steps: &mut [f64; STEPS], time: Range<Time>, end: Time, amount: f64) {
    let [from, to] = [time.start, time.end].map(|time| time.0 as f64 / end.0 as f64 * STEPS as f64);
    for (step, mean) in steps.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
        *mean += amount * (to.min(step as f64 + 1.0) - from.max(step as f64));
    }
}

impl Simulation {
    fn all_attempts(&self) -> impl Iterator<Item = (&Job, &Attempt)> {
        self.all_jobs().flat_map(|job| job.attempts.iter().map(move |attempt| (job, attempt)))
    }

    pub fn picture(&self) -> Picture {
        let nodes = &self.scheduler.cell().layout().nodes;
        let end = self.now.max(Time(1));
        let has_gpus = self.all_jobs().any(|job| job.spec.shape.total().gpu > 0);
        let amount =
            |size: allot_core::resources::Resources| if has_gpus { size.gpu } else { size.cpu } as f64 / WHOLE as f64;
        let per_row = nodes.len().div_ceil(MAX_ROWS).max(1);
        let sizes: Vec<f64> =
            nodes.chunks(per_row).map(|row| row.iter().map(|node| amount(node.machine.size())).sum()).collect();

        let mut held = [0.0; STEPS];
        let mut shades = vec![[0.0; STEPS]; sizes.len()];
        for (job, attempt) in self.all_attempts() {
            let time = attempt.started..end_of(attempt, self.now);
            spread(&mut held, time.clone(), end, amount(job.spec.shape.total()));
            for (worker, (_, demand)) in attempt.workers.iter().zip(job.spec.shape.each_worker()) {
                let row = worker.placement.node.index() / per_row;
                spread(&mut shades[row], time.clone(), end, amount(demand.size) / sizes[row].max(f64::MIN_POSITIVE));
            }
        }
        let (labels, timeline) = self.bars().filter(|_| has_gpus).unwrap_or_else(|| {
            let labels = nodes.chunks(per_row).enumerate().map(|(row, nodes)| {
                let more = if nodes.len() > 1 { format!(" +{}", nodes.len() - 1) } else { String::new() };
                (nodes[0].machine.name.clone() + &more, row..row + 1)
            });
            (labels.collect(), Timeline::Shades(shades))
        });
        let mut waits: Vec<Span> = self.all_jobs().map(|job| job.wait(self.now)).collect();
        waits.sort_unstable();
        let points = waits.len().min(WAIT_POINTS);
        let waits = (1..=points).map(|point| waits[point * waits.len() / points - 1]).collect();
        Picture {
            end,
            held,
            capacity: sizes.iter().sum(),
            unit: if has_gpus { "GPUs" } else { "CPUs" },
            waits,
            labels,
            timeline,
        }
    }

    /// Returns row labels and a timeline with a row for each GPU, if the run is small enough for that.
    #[expect(clippy::type_complexity)]
    fn bars(&self) -> Option<(Vec<(String, Range<usize>)>, Timeline)> {
        let nodes = &self.scheduler.cell().layout().nodes;
        let workers = || {
            self.all_attempts()
                .flat_map(|(job, attempt)| attempt.workers.iter().map(move |worker| (job, attempt, &worker.placement)))
        };
        if workers().nth(MAX_BARS).is_some() {
            return None;
        }
        // A node may have had more GPUs than it has now.
        let mut rows: Vec<(usize, bool)> =
            nodes.iter().map(|node| (node.machine.gpus.into(), node.machine.gpus == 0)).collect();
        for (.., placement) in workers() {
            let (gpus, has_cpu_row) = &mut rows[placement.node.index()];
            *gpus = placement.gpus.iter().map(|&device| usize::from(device) + 1).fold(*gpus, usize::max);
            if placement.gpus.is_empty() {
                *has_cpu_row = true;
            }
        }
        let mut labels = Vec::new();
        let mut next = 0;
        for (node, (gpus, has_cpu_row)) in nodes.iter().zip(rows) {
            let first = next;
            next += gpus + usize::from(has_cpu_row);
            labels.push((node.machine.name.clone(), first..next));
        }
        let mut bars = Vec::new();
        for (job, attempt, placement) in workers() {
            let rows = &labels[placement.node.index()].1;
            let time = attempt.started..end_of(attempt, self.now);
            let mut devices: Vec<usize> =
                placement.gpus.iter().map(|&device| rows.start + usize::from(device)).collect();
            devices.extend(placement.gpus.is_empty().then_some(rows.end - 1));
            devices.sort_unstable();
            let [from, to] = [time.start, time.end].map(|time| duration(Span(time.0).as_secs_f64()));
            let outcome = attempt.result.as_ref().map_or("running", |result| result.outcome.name());
            let spec = &job.spec;
            let workers = count(attempt.workers.len(), "worker");
            let title = format!("{} of {}, {workers}: {from} to {to}, {outcome}", spec.name, spec.workspace);
            bars.extend(devices.chunk_by(|a, b| a + 1 == *b).map(|run| Bar {
                rows: run[0]..run[0] + run.len(),
                time: time.clone(),
                workspace: spec.workspace.clone(),
                is_borrowed: attempt.borrowed.is_some() || job.priority.is_shared(),
                was_preempted: was_preempted(attempt),
                title: title.clone(),
            }));
        }
        (next <= MAX_DEVICES).then_some((labels, Timeline::Bars(bars)))
    }
}
