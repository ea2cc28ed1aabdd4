//! How long each attempt's GPUs have done nothing. Only what has been seen counts, so a gap in the samples, or a restart of
//! the server, starts a spell afresh.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allot_core::cell::Cell;
use allot_core::{JobId, Scheduler, Span, Time};
use allot_executor::Sample;

/// Two samples that lie further apart say nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_secs(300);

/// A job and the number of its attempt.
type Run = (JobId, u32);

struct Watch {
    last_seen: Instant,
    /// The share of its GPUs that were idle then.
    idle_share: f64,
    /// Since when all of them have been.
    all_idle_since: Option<Instant>,
    /// How long that spell had lasted when its user was warned.
    warned: Option<Span>,
    /// The mean idle time of its GPUs.
    total: Duration,
}

#[derive(Default)]
pub struct Idleness(BTreeMap<Run, Watch>);

impl Idleness {
    pub fn record(&mut self, cell: &Cell, sample: &Sample) {
        let mut idle_gpus: BTreeMap<Run, usize> = BTreeMap::new();
        for (id, reading) in &sample.workers {
            let loads = reading.gpu_loads.iter().map(|&(_, load)| load).chain(reading.shared_gpu_load);
            if loads.clone().next().is_some() {
                *idle_gpus.entry((id.job, id.attempt)).or_default() += loads.filter(|&load| load == 0).count();
            }
        }
        let mut before = std::mem::take(&mut self.0);
        for (run, idle) in idle_gpus {
            let Some(job) = cell.job(run.0) else { continue };
            let Some(attempt) = job.attempt().filter(|attempt| attempt.number == run.1) else { continue };
            let all: usize = attempt.workers.iter().map(|worker| worker.placement.gpus.len()).sum();
            let working: usize = job.live_workers().map(|(_, worker)| worker.placement.gpus.len()).sum();
            // A worker that has ended leaves its GPUs idle until the rest of its gang has.
            let idle_share = ((idle + all - working) as f64 / all.max(1) as f64).min(1.0);
            let last = before.remove(&run).filter(|last| sample.at - last.last_seen <= LONGEST_GAP);
            let stored = attempt.measured.as_ref().map_or(0, |measured| measured.gpu_idle.0);
            let total = last.as_ref().map_or(Duration::from_millis(stored), |last| {
                last.total + (sample.at - last.last_seen).mul_f64((last.idle_share + idle_share) / 2.0)
            });
            let warned = last.as_ref().and_then(|last| last.warned).filter(|_| idle_share == 1.0);
            let all_idle_since =
                last.and_then(|last| last.all_idle_since).or(Some(sample.at)).filter(|_| idle_share == 1.0);
            self.0.insert(run, Watch { last_seen: sample.at, idle_share, all_idle_since, warned, total });
        }
    }

    /// Returns the mean idle time of each attempt's GPUs.
    pub fn totals(&self) -> impl Iterator<Item = (Run, Span)> {
        self.0.iter().map(|(&run, watch)| (run, Span(watch.total.as_millis() as u64)))
    }

    /// Warns or stops the attempts whose GPUs have all been idle for too long.
    pub fn enforce(&mut self, scheduler: &mut Scheduler, now: Time) {
        for (&run, watch) in &mut self.0 {
            if let Some(since) = watch.all_idle_since {
                let idle_for = Span((watch.last_seen - since).as_millis() as u64);
                scheduler.heed_idleness(now, run, idle_for, &mut watch.warned);
            }
        }
    }
}
