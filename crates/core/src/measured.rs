//! What an attempt has really used, and the smaller request that would have done. The store keeps this as JSON.

use serde::{Deserialize, Serialize};

use crate::Span;
use crate::job::{Job, State};
use crate::runs::ends_by_itself;
use crate::units::{WHOLE, bytes, count, decimal};

/// Before this, a job may only be warming up: one that has succeeded, and one that still runs.
const SEEN_ENOUGH: Span = Span::secs(10);
const SETTLES_IN: Span = Span::secs(600);
/// What is suggested leaves this much above the peak, and is at most half of what was asked for.
const HEADROOM: f64 = 1.3;
const MEMORY_STEP: u64 = 128 << 20;

/// Each figure is that of the worker for which it is highest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub watched: Span,
    /// In thousandths.
    pub cpu_mean: u64,
    pub cpu_peak: u64,
    pub memory_peak: u64,
    /// Where it has whole GPUs that say: their mean load in percent, and how many were ever at work.
    pub gpu_load: Option<u32>,
    pub gpus_at_work: Option<u32>,
}

/// Flags, each with its reason.
pub fn smaller_request(job: &Job) -> Vec<String> {
    let Some(used) = job.attempts.last().and_then(|attempt| attempt.measured.as_deref()) else { return Vec::new() };
    let is_known = match job.state() {
        State::Succeeded => used.watched >= SEEN_ENOUGH,
        state => state == State::Running && used.watched >= SETTLES_IN,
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
