//! Turns samples into what each worker uses now, and what each attempt has used.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use allot_core::cell::Cell;
use allot_core::job::Measured;
use allot_core::units::WHOLE;
use allot_core::{JobId, Span, Time, WorkerId};

use allot_executor::{Cpu, Sample};

use super::sample::{Use, Uses};

/// Figures are stored when a peak has risen by a tenth, or the time watched has doubled or grown by this.
const STORE_EVERY: Span = Span::secs(600);
/// In percent.
const AT_WORK: u32 = 5;

struct Meter {
    /// The last reading's moment and seconds of CPU.
    last: Option<(Instant, f64)>,
    /// Its means, unrounded.
    cpus: f64,
    gpu_load: Option<f64>,
    gpus_at_work: BTreeSet<u16>,
    measured: Measured,
}

impl Meter {
    /// Goes on from what was stored before a restart of the server, or before a sample that failed.
    fn after(stored: Option<&Measured>) -> Meter {
        let measured = stored.cloned().unwrap_or_default();
        let (cpus, gpu_load) = (measured.cpu_mean as f64 / WHOLE as f64, measured.gpu_load.map(f64::from));
        Meter { last: None, cpus, gpu_load, gpus_at_work: BTreeSet::new(), measured }
    }

    /// Returns the CPUs that it has lately kept busy. `loads` are by GPU.
    fn note(&mut self, (cpu, memory): (Cpu, u64), at: Instant, ran: Span, loads: &[(u16, u32)]) -> f64 {
        let it = &mut self.measured;
        // A reading stands for the time since the last.
        let weight = (1.0 - it.watched.as_secs_f64() / ran.as_secs_f64()).max(0.0);
        let blend = |mean: f64, reading: f64| mean + (reading - mean) * weight;
        let lately = match cpu {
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
        let [peak, mean] = [lately, self.cpus].map(|cpus| (cpus * WHOLE as f64) as u64);
        (it.watched, it.memory_peak) = (ran, it.memory_peak.max(memory));
        (it.cpu_mean, it.cpu_peak) = (mean, it.cpu_peak.max(mean).max(peak));
        if !loads.is_empty() {
            let load = f64::from(loads.iter().map(|it| it.1).sum::<u32>()) / loads.len() as f64;
            self.gpu_load = Some(blend(self.gpu_load.unwrap_or(load), load));
            self.gpus_at_work.extend(loads.iter().filter(|it| it.1 >= AT_WORK).map(|it| it.0));
            it.gpu_load = self.gpu_load.map(|mean| mean.round() as u32);
            it.gpus_at_work = it.gpus_at_work.max(Some(self.gpus_at_work.len() as u32));
        }
        lately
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
            let mut meter = before.remove(&id).unwrap_or_else(|| Meter::after(attempt.measured.as_deref()));
            let loads = &reading.gpu_loads;
            let cpus_and_memory =
                reading.cpu_and_memory.map(|it| (meter.note(it, sample.at, now - attempt.started, loads), it.1));
            let gpu_loads = (loads.iter().map(|it| it.1).sum(), loads.len() as u32);
            uses.workers.insert((id.job, id.worker), Use { cpus_and_memory, gpu_loads });
            if cpus_and_memory.is_some() {
                let all = news.entry((id.job, id.attempt)).or_default();
                *all = highest(all, &meter.measured);
            }
            self.0.insert(id, meter);
        }
        let stored = |id: JobId| cell[id].attempt().and_then(|attempt| attempt.measured.as_deref());
        news.retain(|&(id, _), new| stored(id).is_none_or(|old| is_news(new, old)));
        (uses, news)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn means_and_peaks_go_on_from_what_was_stored() {
        let mut meter = Meter::after(None);
        meter.note((Cpu::Rate(4.0), 900), Instant::now(), Span::secs(300), &[(0, 80), (1, 80)]);
        let mut meter = Meter::after(Some(&meter.measured));
        meter.note((Cpu::Rate(0.0), 100), Instant::now(), Span::secs(400), &[(0, 0), (1, 0)]);
        let Measured { cpu_mean, cpu_peak, memory_peak, gpu_load, gpus_at_work, .. } = meter.measured;
        assert_eq!((cpu_mean, cpu_peak, memory_peak, gpu_load, gpus_at_work), (3000, 4000, 900, Some(60), Some(2)));
    }
}
