//! Running simulations side by side.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};

/// Calls `run` on each item in parallel, and returns the results in order. `threads` defaults to one for each CPU.
pub fn in_parallel<T: Sync, U: Send>(
    runs: &[T],
    threads: Option<NonZeroUsize>,
    run: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&number| number < runs.len());
        // Stop at the first error, since a mistake in a file is likely to affect the other runs too.
        numbers
            .map(|number| (number, run(&runs[number]).inspect_err(|_| next.store(runs.len(), Relaxed))))
            .collect::<Vec<_>>()
    };
    let threads = threads.map_or_else(std::thread::available_parallelism, Ok)?.get().min(runs.len());
    let done = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join()).collect::<Result<Vec<_>, _>>()
    });
    let mut done: Vec<_> = done.map_err(|_| anyhow!("a simulation crashed"))?.into_iter().flatten().collect();
    done.sort_by_key(|&(number, _)| number);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
