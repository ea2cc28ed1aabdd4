//! Timing this node's CPUs by the wall clock, so that a quota on the node counts as slowness.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// A whole number of the kernel's quota periods.
const WINDOW: Duration = Duration::from_millis(500);
const WINDOWS: usize = 3;
/// Uses up a quota that was saved while the probe slept.
const WARM_UP: Duration = Duration::from_millis(150);
/// Less than this is noise.
const LEAST_CONTENTION: f64 = 0.05;

/// Rounds a second. A round is arithmetic on a table that outgrows the nearest cache.
fn spin(table: &mut [u64], lasts: Duration) -> f64 {
    let (began, mut rounds, mut state) = (Instant::now(), 0u32, 1u64);
    while began.elapsed() < lasts {
        for _ in 0..4096 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            table[(state >> 48) as usize % table.len()] ^= state;
        }
        black_box(&mut *table);
        rounds += 1;
    }
    f64::from(rounds) / began.elapsed().as_secs_f64()
}

/// Of each of so many threads, in the window that others disturbed least.
pub fn pace(threads: usize) -> f64 {
    let windows = || {
        let mut table = vec![0; 1 << 14];
        spin(&mut table, WARM_UP);
        [(); WINDOWS].map(|()| spin(&mut table, WINDOW))
    };
    let all: Vec<[f64; WINDOWS]> = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(windows)).collect();
        running.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    (0..WINDOWS).map(|window| all.iter().map(|it| it[window]).sum::<f64>() / threads as f64).fold(0.0, f64::max)
}

/// How much longer a thread takes for all the other CPUs being busy.
pub fn contention(cpus: usize) -> f64 {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(cpus);
    if threads < 2 {
        return 0.0;
    }
    let slowdown = (pace(1) / pace(threads) - 1.0) * threads as f64 / (threads - 1) as f64;
    if slowdown < LEAST_CONTENTION { 0.0 } else { slowdown }
}
