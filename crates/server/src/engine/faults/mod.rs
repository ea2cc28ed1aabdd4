//! The real engine, core and SQLite store under seeded faults, with a simulated clock and simulated workers.
//!
//! A seed decides everything, so `ALLOT_TEST_SEEDS=17..18` replays one, and `0..10000` tries many.

mod checks;
mod executor;
mod requests;
mod trial;
mod world;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use allot_core::{Span, Time};
use allot_executor::Clock;
use allot_store::{Batch, Store};
use futures_util::future::BoxFuture;

use self::trial::Trial;
use self::world::World;
use super::Loaded;
use super::database::Database;

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

fn world<T>(look: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| look(world.as_mut().expect("only the simulation runs an engine in these tests")))
}

struct SimulatedClock;

impl Clock for SimulatedClock {
    fn now_and_boot_time(&self) -> (Time, i64) {
        world(|world| (world.wall_clock(), world.skew))
    }

    /// Only adoption sleeps, since the simulation takes the engine's steps itself.
    fn sleep(&self, length: Duration) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            world(|world| {
                world.now = world.now + Span(length.as_millis() as u64);
                world.deliver();
            });
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum StoreFault {
    /// The call fails and has no effect.
    NotApplied,
    /// The call takes effect, but its caller is told that it failed.
    AppliedButFailed,
}

/// The real store, whose commits and loads fail when the seed says so.
struct FaultyStore(Box<Store>);

async fn with_faults<T>(work: impl Future<Output = allot_store::Result<T>>) -> allot_store::Result<T> {
    let store_fault = world(World::next_store_fault);
    if store_fault == Some(StoreFault::NotApplied) {
        return Err(allot_store::Error::Timeout);
    }
    let done = work.await.expect("the real database does not fail");
    if store_fault.is_some() { Err(allot_store::Error::Timeout) } else { Ok(done) }
}

impl Database for FaultyStore {
    async fn load_state(&mut self) -> allot_store::Result<Loaded> {
        with_faults(self.0.load_state()).await
    }

    async fn commit_batch(&mut self, batch: Batch<'_>) -> allot_store::Result<()> {
        with_faults(self.0.commit_batch(batch)).await
    }
}

impl Deref for FaultyStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

impl DerefMut for FaultyStore {
    fn deref_mut(&mut self) -> &mut Store {
        &mut self.0
    }
}

#[test]
fn no_fault_loses_a_job_runs_one_twice_or_keeps_it_from_finishing() {
    let seeds = std::env::var("ALLOT_TEST_SEEDS").unwrap_or("0..20".to_owned());
    let (first, end) = seeds.split_once("..").expect("ALLOT_TEST_SEEDS is FIRST..END");
    let mut tally = BTreeMap::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        WORLD.set(Some(World::new(seed)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(Trial::run())));
        let world = WORLD.take().unwrap();
        assert!(outcome.is_ok(), "seed {seed} failed after:\n{}", world.log.join("\n"));
        for (what, times) in world.tally {
            *tally.entry(what).or_insert(0) += times;
        }
    }
    println!("{tally:#?}");
    let is_short = end.parse::<u64>().unwrap() - first.parse::<u64>().unwrap() < 20;
    assert!(is_short || tally.len() == world::KINDS_COUNTED, "some kind of event never came about");
}
