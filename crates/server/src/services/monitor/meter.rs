//! Turns samples into what each worker uses now, and what each attempt has used.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use allot_core::cell::Cell;
use allot_core::job::Measured;
use allot_core::units::WHOLE;
use allot_core::{JobId, Span, Time, WorkerId};

use allot_executor::{Cpu, Sample};

use super::idle::Idleness;
use super::sample::{Use, Uses};

/// Figures are stored when a peak has risen by a tenth, or the time watched has doubled or grown by this.
const STORE_EVERY: Span = Span::secs(600);
/// A GPU counts as busy from this load, in percent.
const BUSY_GPU_LOAD: u32 = 5;

/// The running means and peaks of one worker.
struct Meter {
    /// The time of the last reading, and the CPU seconds used by then.
    last: Option<(Instant, f64)>,
    /// The unrounded mean of CPU use. `gpu_load` is the same for GPUs.
    cpus: f64,
    gpu_load: Option<f64>,
    gpus_at_work: BTreeSet<u16>,
    measured: Measured,
}

impl Meter {
    /// Continues from what was stored before a restart of the server, or before a sample that failed.
    fn resume(stored: Option<&Measured>) -> Meter {
        let measured = stored.cloned().unwrap_or_default();
        let cpus = measured.cpu_mean as f64 / WHOLE as f64;
        let gpu_load = measured.gpu_load.map(f64::from);
        Meter { last: None, cpus, gpu_load, gpus_at_work: BTreeSet::new(), measured }
    }

    /// Records a reading, and returns how many CPUs were busy since the last one. `loads` pairs each GPU with its load.
    fn record(&mut self, (cpu, memory): (Cpu, u64), at: Instant, ran: Span, loads: &[(u16, u32)]) -> f64 {
        let measured = &mut self.measured;
        // A reading stands for the time since the last.
        let weight = (1.0 - measured.watched.as_secs_f64() / ran.as_secs_f64()).max(0.0);
        let blend = |mean: f64, reading: f64| mean + (reading - mean) * weight;
        let recent = match cpu {
            Cpu::Seconds(seconds) => {
                self.cpus = seconds / ran.as_secs_f64();
                let last = self.last.replace((at, seconds));
                last.map_or(self.cpus, |(then, before)| (seconds - before).max(0.0) / (at - then).as_secs_f64())
            }
            Cpu::Rate(rate) => {
                self.cpus = blend(self.cpus, rate);
                rate
            }
        };
        let [peak, mean] = [recent, self.cpus].map(|cpus| (cpus * WHOLE as f64) as u64);
        measured.watched = ran;
        measured.memory_peak = measured.memory_peak.max(memory);
        measured.cpu_mean = mean;
        measured.cpu_peak = measured.cpu_peak.max(mean).max(peak);
        if !loads.is_empty() {
            let load = f64::from(loads.iter().map(|(_, load)| load).sum::<u32>()) / loads.len() as f64;
            self.gpu_load = Some(blend(self.gpu_load.unwrap_or(load), load));
            self.gpus_at_work.extend(loads.iter().filter(|(_, load)| *load >= BUSY_GPU_LOAD).map(|&(gpu, _)| gpu));
            measured.gpu_load = self.gpu_load.map(|mean| mean.round() as u32);
            measured.gpus_at_work = measured.gpus_at_work.max(Some(self.gpus_at_work.len() as u32));
        }
        recent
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
        gpu_idle: a.gpu_idle.max(b.gpu_idle),
    }
}

/// Whether the figures have changed enough to be stored again.
fn is_worth_storing(new: &Measured, old: &Measured) -> bool {
    let has_risen = |new: u64, old: u64| new > old + old / 10;
    has_risen(new.cpu_peak, old.cpu_peak)
        || has_risen(new.memory_peak, old.memory_peak)
        || new.gpus_at_work > old.gpus_at_work
        || has_risen(new.gpu_idle.0, old.gpu_idle.0)
        || new.watched >= old.watched + old.watched.min(STORE_EVERY)
}

/// The figures to store, by job and attempt.
type ToStore = BTreeMap<(JobId, u32), Measured>;

#[derive(Default)]
pub struct Meters {
    workers: BTreeMap<WorkerId, Meter>,
    pub idleness: Idleness,
}

impl Meters {
    pub fn record(&mut self, cell: &Cell, now: Time, sample: &Sample) -> (Uses, ToStore) {
        let mut before = std::mem::take(&mut self.workers);
        let mut to_store = ToStore::new();
        let mut uses = Uses { unmeasured: sample.unmeasured.clone(), ..Uses::default() };
        for (&id, reading) in &sample.workers {
            let Some(attempt) = cell.job(id.job).and_then(|job| job.attempt()) else { continue };
            // In under a second, one tick of the clock would count for too much.
            if attempt.number != id.attempt || now - attempt.started < Span::secs(1) {
                continue;
            }
            let mut meter = before.remove(&id).unwrap_or_else(|| Meter::resume(attempt.measured.as_deref()));
            let loads = &reading.gpu_loads;
            let cpus_and_memory = reading
                .cpu_and_memory
                .map(|usage| (meter.record(usage, sample.at, now - attempt.started, loads), usage.1));
            let gpu_loads = (loads.iter().map(|(_, load)| load).sum(), loads.len() as u32);
            uses.workers.insert((id.job, id.worker), Use { cpus_and_memory, gpu_loads });
            if cpus_and_memory.is_some() {
                let all = to_store.entry((id.job, id.attempt)).or_default();
                *all = highest(all, &meter.measured);
            }
            self.workers.insert(id, meter);
        }
        let stored = |id: JobId| cell[id].attempt().and_then(|attempt| attempt.measured.as_deref());
        self.idleness.record(cell, sample);
        for (run, gpu_idle) in self.idleness.totals().filter(|&(_, total)| total > Span::ZERO) {
            // A container, or a pod with no Metrics API, has no other figures.
            let measured = to_store.entry(run).or_insert_with(|| stored(run.0).cloned().unwrap_or_default());
            measured.gpu_idle = gpu_idle;
            measured.watched = cell[run.0].attempt().map_or(measured.watched, |attempt| now - attempt.started);
        }
        to_store.retain(|&(id, _), new| stored(id).is_none_or(|old| is_worth_storing(new, old)));
        (uses, to_store)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn means_and_peaks_go_on_from_what_was_stored() {
        let mut meter = Meter::resume(None);
        meter.record((Cpu::Rate(4.0), 900), Instant::now(), Span::secs(300), &[(0, 80), (1, 80)]);
        let mut meter = Meter::resume(Some(&meter.measured));
        meter.record((Cpu::Rate(0.0), 100), Instant::now(), Span::secs(400), &[(0, 0), (1, 0)]);
        let Measured { cpu_mean, cpu_peak, memory_peak, gpu_load, gpus_at_work, .. } = meter.measured;
        assert_eq!((cpu_mean, cpu_peak, memory_peak, gpu_load, gpus_at_work), (3000, 4000, 900, Some(60), Some(2)));
    }
}
