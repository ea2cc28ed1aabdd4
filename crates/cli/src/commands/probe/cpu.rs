//! Timing this node's CPUs by the wall clock, so that a quota on the node counts as slowness.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// The length of one measurement, which is a whole number of the kernel's CPU quota periods.
const WINDOW: Duration = Duration::from_millis(500);
const WINDOWS: usize = 3;
/// The warm-up uses up any CPU quota that was saved while the probe slept.
const WARM_UP: Duration = Duration::from_millis(150);
/// Contention below this is treated as noise.
const LEAST_CONTENTION: f64 = 0.05;

/// Counts the rounds that end in each window. A round is arithmetic on a table that outgrows the nearest cache.
fn spin(began: Instant) -> [u64; WINDOWS] {
    let mut table = vec![0u64; 1 << 14];
    let mut state = 1u64;
    let mut rounds = [0; WINDOWS];
    loop {
        for _ in 0..4096 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            table[(state >> 50) as usize] ^= state;
        }
        black_box(&mut table);
        if let Some(since) = began.elapsed().checked_sub(WARM_UP) {
            let Some(count) = rounds.get_mut(since.div_duration_f64(WINDOW) as usize) else { return rounds };
            *count += 1;
        }
    }
}

/// Returns the rounds per second of each of `threads` threads, in the window that other work disturbed least.
pub fn pace(threads: usize) -> f64 {
    let began = Instant::now();
    let all: Vec<[u64; WINDOWS]> = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(|| spin(began))).collect();
        running.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let best = (0..WINDOWS).map(|window| all.iter().map(|rounds| rounds[window]).sum()).fold(1, u64::max);
    best as f64 / threads as f64 / WINDOW.as_secs_f64()
}

/// Measures how much longer a thread takes when all the other CPUs are busy.
pub fn contention(cpus: usize) -> f64 {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(cpus);
    if threads < 2 {
        return 0.0;
    }
    let slowdown = (pace(1) / pace(threads) - 1.0) * threads as f64 / (threads - 1) as f64;
    if slowdown < LEAST_CONTENTION { 0.0 } else { slowdown }
}
