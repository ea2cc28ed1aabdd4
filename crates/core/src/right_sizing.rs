//! Suggests a smaller request for a job, based on what it has really used.

use crate::Span;
use crate::job::{Job, State};
use crate::runs::ends_by_itself;
use crate::units::{WHOLE, bytes, count, decimal};

/// How long a job that has succeeded must have been watched. A shorter sample may show only its warm-up.
const MIN_WATCHED_SUCCEEDED: Span = Span::secs(10);
/// How long a job that still runs must have been watched.
const MIN_WATCHED_RUNNING: Span = Span::secs(600);
/// A suggestion is this multiple of the peak. It is made only if it is at most half of the request.
const HEADROOM: f64 = 1.3;
const MEMORY_STEP: u64 = 128 << 20;

/// Returns the flags to suggest, each with its reason.
pub fn smaller_request(job: &Job) -> Vec<String> {
    let Some(used) = job.attempts.last().and_then(|attempt| attempt.measured.as_deref()) else { return Vec::new() };
    let is_known = match job.state() {
        State::Succeeded => used.watched >= MIN_WATCHED_SUCCEEDED,
        state => state == State::Running && used.watched >= MIN_WATCHED_RUNNING,
    };
    if !is_known || !ends_by_itself(&job.spec) {
        return Vec::new();
    }
    let asked = job.spec.asked.as_deref().unwrap_or(&job.spec.shape.groups[0].demand).size;
    let enough = |peak: u64, step: u64, asked: u64| {
        Some(((peak as f64 * HEADROOM) as u64).max(1).next_multiple_of(step)).filter(|&enough| 2 * enough <= asked)
    };
    let cpus = enough(used.cpu_peak, WHOLE, asked.cpu)
        .map(|cpu| format!("--cpus {}, since it used at most {}", cpu / WHOLE, decimal(used.cpu_peak.into(), 3)));
    let memory = enough(used.memory_peak, MEMORY_STEP, asked.memory)
        .map(|memory| format!("--memory {}Mi, since it used at most {}", memory >> 20, bytes(used.memory_peak)));
    let gpus = used.gpus_at_work.map(|busy| busy.max(1)).filter(|&busy| u64::from(busy) * WHOLE < asked.gpu);
    let gpus = gpus.map(|busy| {
        format!("--gpus {busy}, since it left {} idle", count((asked.gpu / WHOLE) as usize - busy as usize, "GPU"))
    });
    [gpus, cpus, memory].into_iter().flatten().collect()
}
