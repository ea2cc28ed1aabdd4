//! Samples what the workers on this machine really use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use allot_core::cell::Cell;
use allot_core::measured::Measured;
use allot_core::units::WHOLE;
use allot_core::{JobId, Span, Time, WorkerId};
use allot_local::Reading;

use crate::engine::Handle;
use crate::gpu_watch::GpuWatch;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Figures are stored when a peak has risen by a tenth, or the time watched has doubled or grown by this.
const STORE_EVERY: Span = Span::secs(600);
/// In percent.
const AT_WORK: u32 = 5;

#[derive(Default)]
struct Meter {
    /// The last reading's moment and seconds of CPU.
    last: Option<(Instant, f64)>,
    /// The sum of its GPUs' loads, and how many there have been.
    loads: (u32, u32),
    gpus_at_work: BTreeSet<u16>,
    measured: Measured,
}

impl Meter {
    /// `loads` are by GPU.
    fn note(&mut self, reading: &Reading, at: Instant, ran: Span, loads: &[(u16, u32)]) {
        let (thousandths, it) = (|seconds: f64, over: f64| (seconds / over * WHOLE as f64) as u64, &mut self.measured);
        (it.watched, it.memory_peak) = (ran, it.memory_peak.max(reading.memory));
        it.cpu_mean = thousandths(reading.cpu_seconds, ran.as_secs_f64());
        let lately = self.last.replace((at, reading.cpu_seconds));
        let lately = lately.map(|(then, before)| thousandths(reading.cpu_seconds - before, (at - then).as_secs_f64()));
        it.cpu_peak = it.cpu_peak.max(it.cpu_mean).max(lately.unwrap_or(0));
        for &(gpu, load) in loads {
            self.loads = (self.loads.0.saturating_add(load), self.loads.1 + 1);
            self.gpus_at_work.extend((load >= AT_WORK).then_some(gpu));
            (it.gpu_load, it.gpus_at_work) = (Some(self.loads.0 / self.loads.1), Some(self.gpus_at_work.len() as u32));
        }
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
struct Meters(BTreeMap<WorkerId, Meter>);

impl Meters {
    fn note(&mut self, cell: &Cell, now: Time, (at, readings): (Instant, Vec<Reading>), loads: &[Option<u32>]) -> News {
        let (mut before, mut news) = (std::mem::take(&mut self.0), News::new());
        for reading in readings {
            let WorkerId { job, attempt: number, worker } = reading.worker;
            let Some((job, attempt)) = cell.job(job).and_then(|job| Some((job, job.attempt()?))) else { continue };
            // Over less, a tick of the clock would count for too much.
            if attempt.number != number || now - attempt.started < Span::secs(1) {
                continue;
            }
            let spot = &attempt.workers[worker as usize].spot;
            let has_real_gpus = !cell.layout()[spot.node].declared && job.spec.shape.groups[0].demand.size.gpu >= WHOLE;
            let loads =
                spot.gpus.iter().filter(|_| has_real_gpus).map(|&gpu| Some((gpu, (*loads.get(usize::from(gpu))?)?)));
            let mut meter = before.remove(&reading.worker).unwrap_or_default();
            meter.note(&reading, at, now - attempt.started, &loads.collect::<Option<Vec<_>>>().unwrap_or_default());
            // Peaks from before a restart of the server still count.
            let peaks =
                || Measured { cpu_mean: 0, gpu_load: None, ..attempt.measured.as_deref().cloned().unwrap_or_default() };
            let all = news.entry((job.id, number)).or_insert_with(peaks);
            *all = highest(all, &meter.measured);
            self.0.insert(reading.worker, meter);
        }
        let stored = |id: JobId| cell[id].attempt().and_then(|attempt| attempt.measured.as_deref());
        news.retain(|&(id, _), new| stored(id).is_none_or(|old| is_news(new, old)));
        news
    }
}

pub async fn keep_measuring(mut engine: Handle, gpus: Option<GpuWatch>) {
    let (Some(executor), mut meters) = (engine.runner.local().cloned(), Meters::default()) else { return };
    // An idle server sleeps until its cell changes.
    while executor.has_workers() || engine.versions.changed().await.is_ok() {
        tokio::time::sleep(LOOK_EVERY).await;
        let loads = if let Some(gpus) = &gpus { gpus.loads().await } else { Vec::new() };
        let readings = (Instant::now(), tokio::task::block_in_place(|| executor.readings()));
        let noted = engine.write(move |desk| {
            for ((job, attempt), measured) in meters.note(desk.scheduler.cell(), desk.now, readings, &loads) {
                desk.scheduler.record_use(desk.now, job, attempt, measured);
            }
            Ok(meters)
        });
        meters = noted.await.unwrap_or_default();
    }
}
