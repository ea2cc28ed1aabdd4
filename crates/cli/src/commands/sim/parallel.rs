//! Running simulations side by side.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};

/// The outcomes are in order. With no number of `threads`, there is one for each CPU.
pub fn in_parallel<T: Sync, U: Send>(
    runs: &[T],
    threads: Option<NonZeroUsize>,
    run: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&number| number < runs.len());
        // One mistake in a file is likely to be in the other runs too.
        Vec::from_iter(
            numbers.map(|number| (number, run(&runs[number]).inspect_err(|_| next.store(runs.len(), Relaxed)))),
        )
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
