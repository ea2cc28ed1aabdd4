//! The real engine, core and SQLite store under seeded faults, with a simulated clock and simulated workers.
//!
//! A seed decides everything, so `ALLOT_TEST_SEEDS=17..18` replays one, and `0..10000` tries many.

mod checks;
mod trial;
mod wishes;
mod world;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use allot_core::Time;
use allot_core::executor::{Executor, Report};
use tokio::sync::mpsc::UnboundedSender;

use self::trial::Trial;
use self::world::{Agent, World};

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

fn world<T>(look: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| look(world.as_mut().expect("only the simulation runs an engine in these tests")))
}

pub fn wall_clock() -> Time {
    world(|world| world.wall_clock())
}

pub fn now_and_boot_time() -> (Time, i64) {
    world(|world| (world.wall_clock(), world.skew))
}

pub fn connect(reports: &UnboundedSender<Report>) -> Option<Arc<dyn Executor>> {
    world(|world| world.connect(reports.clone()));
    Some(Arc::new(Agent))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    NotDone,
    /// It took effect, and its caller is told that it failed.
    DoneUnheard,
}

/// Stands between the engine and a commit or a load.
pub async fn disturb(work: impl Future<Output = allot_store::Result<()>>) -> allot_store::Result<()> {
    let mishap = world(World::next_mishap);
    if mishap != Some(Mishap::NotDone) {
        work.await.expect("the real database does not fail");
    }
    mishap.map_or(Ok(()), |_| Err(allot_store::Error::Silent))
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
        assert!(outcome.is_ok(), "seed {seed} failed after:\n{}", world.diary.join("\n"));
        world.tally.into_iter().for_each(|(what, times)| *tally.entry(what).or_insert(0) += times);
    }
    println!("{tally:#?}");
    let is_short = end.parse::<u64>().unwrap() - first.parse::<u64>().unwrap() < 20;
    assert!(is_short || tally.len() == world::KINDS_COUNTED, "some kind of event never came about");
}
