//! Turns samples into what each worker uses now, and what each attempt has used.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use allot_core::cell::Cell;
use allot_core::measured::Measured;
use allot_core::units::WHOLE;
use allot_core::{JobId, Span, Time, WorkerId};

use super::sample::{Cpu, Sample, Use, Uses};

/// Figures are stored when a peak has risen by a tenth, or the time watched has doubled or grown by this.
const STORE_EVERY: Span = Span::secs(600);
/// In percent.
const AT_WORK: u32 = 5;

#[derive(Default)]
struct Meter {
    /// The last reading's moment and seconds of CPU.
    last: Option<(Instant, f64)>,
    /// The sum of its rates of CPU, and how many there have been.
    rates: (f64, u32),
    /// The same for its GPUs' loads.
    loads: (u32, u32),
    gpus_at_work: BTreeSet<u16>,
    measured: Measured,
}

impl Meter {
    /// The CPUs that it has kept busy lately, and on average.
    fn cpus(&mut self, cpu: Cpu, at: Instant, ran: Span) -> [f64; 2] {
        match cpu {
            Cpu::Seconds(seconds) => {
                let (mean, last) = (seconds / ran.as_secs_f64(), self.last.replace((at, seconds)));
                [last.map_or(mean, |(then, before)| (seconds - before).max(0.0) / (at - then).as_secs_f64()), mean]
            }
            Cpu::Rate(rate) => {
                self.rates = (self.rates.0 + rate, self.rates.1 + 1);
                [rate, self.rates.0 / f64::from(self.rates.1)]
            }
        }
    }

    /// Returns the CPUs that it has lately kept busy. `loads` are by GPU.
    fn note(&mut self, (cpu, memory): (Cpu, u64), at: Instant, ran: Span, loads: &[(u16, u32)]) -> f64 {
        let (cpus, it) = (self.cpus(cpu, at, ran), &mut self.measured);
        let [lately, mean] = cpus.map(|cpus| (cpus * WHOLE as f64) as u64);
        (it.watched, it.memory_peak) = (ran, it.memory_peak.max(memory));
        (it.cpu_mean, it.cpu_peak) = (mean, it.cpu_peak.max(mean).max(lately));
        for &(gpu, load) in loads {
            self.loads = (self.loads.0.saturating_add(load), self.loads.1 + 1);
            self.gpus_at_work.extend((load >= AT_WORK).then_some(gpu));
            (it.gpu_load, it.gpus_at_work) = (Some(self.loads.0 / self.loads.1), Some(self.gpus_at_work.len() as u32));
        }
        cpus[0]
    }
}

fn highest(a: &Measured, b: &Measured) -> Measured {
    Measured {
        watched: a.watched.max(b.watched),
        cpu_mean: a.cpu_mean.max(b.cpu_mean),
        gpu_load: a.gpu_load.max(b.gpu_load),
        cpu_peak: a.cpu_peak.max(b.cpu_peak),
        memory_peak: a.memory_peak.max(b.memory_peak),
        gpus_at_work: a.gpus_at_work.max(b.gpus_at_work),
    }
}

fn is_news(new: &Measured, old: &Measured) -> bool {
    let has_risen = |new: u64, old: u64| new > old + old / 10;
    has_risen(new.cpu_peak, old.cpu_peak)
        || has_risen(new.memory_peak, old.memory_peak)
        || new.gpus_at_work > old.gpus_at_work
        || new.watched >= old.watched + old.watched.min(STORE_EVERY)
}

/// What is to be stored, by job and attempt.
type News = BTreeMap<(JobId, u32), Measured>;

#[derive(Default)]
pub struct Meters(BTreeMap<WorkerId, Meter>);

impl Meters {
    pub fn note(&mut self, cell: &Cell, now: Time, sample: &Sample) -> (Uses, News) {
        let (mut before, mut news) = (std::mem::take(&mut self.0), News::new());
        let mut uses = Uses { unmeasured: sample.unmeasured.clone(), ..Uses::default() };
        for (&id, reading) in &sample.workers {
            let Some(attempt) = cell.job(id.job).and_then(|job| job.attempt()) else { continue };
            // Over less, a tick of the clock would count for too much.
            if attempt.number != id.attempt || now - attempt.started < Span::secs(1) {
                continue;
            }
            let (mut meter, loads) = (before.remove(&id).unwrap_or_default(), &reading.gpu_loads);
            let cpus_and_memory =
                reading.cpu_and_memory.map(|it| (meter.note(it, sample.at, now - attempt.started, loads), it.1));
            let gpu_loads = (loads.iter().map(|it| it.1).sum(), loads.len() as u32);
            uses.workers.insert((id.job, id.worker), Use { cpus_and_memory, gpu_loads });
            if cpus_and_memory.is_some() {
                // Peaks from before a restart of the server still count.
                let stored = || attempt.measured.as_deref().cloned().unwrap_or_default();
                let all = news.entry((id.job, id.attempt)).or_insert_with(|| Measured {
                    cpu_mean: 0,
                    gpu_load: None,
                    ..stored()
                });
                *all = highest(all, &meter.measured);
            }
            self.0.insert(id, meter);
        }
        let stored = |id: JobId| cell[id].attempt().and_then(|attempt| attempt.measured.as_deref());
        news.retain(|&(id, _), new| stored(id).is_none_or(|old| is_news(new, old)));
        (uses, news)
    }
}
