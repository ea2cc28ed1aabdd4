//! One seed's story: a storm of work and faults, and then calm until nothing more happens.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::edit::Edit;
use allot_core::{JobId, Span, Time};
use allot_store::{Candidate, Election, Location};
use futures_util::FutureExt;
use tokio::task::coop::unconstrained;

use super::executor::SimulatedExecutor;
use super::requests::{CLUSTER, NODES, Request, node_name};
use super::{FaultyStore, Mishap, SimulatedClock, world};
use crate::engine::database::Database;
use crate::engine::step::Engine;
use crate::engine::{Config, Failure, Handle, Start};

const YEAR: i64 = 365 * 86_400_000;
const BLOWS: u64 = 70;
/// No seed needs a tenth of them, unless the engine spins.
const MOST_TURNS: u64 = 20_000;

pub struct Trial {
    folder: tempfile::TempDir,
    pub engine: Engine<FaultyStore>,
    handle: Handle,
    /// When the engine would wake by itself. Sleep does not follow the wall clock.
    alarm: Option<Time>,
    unanswered: Vec<Request>,
    /// By their numbers.
    pub accepted: BTreeMap<u64, JobId>,
    pub cancelled: Vec<JobId>,
    turns: u64,
}

async fn start(folder: &tempfile::TempDir) -> (Engine<FaultyStore>, Handle) {
    loop {
        let mut candidate = Candidate::open(&Location::Sqlite(folder.path().join("db"))).await.unwrap();
        let Election::Won(store) = candidate.stand("").await.unwrap() else { panic!("SQLite has no rivals") };
        let mut store = FaultyStore(store);
        let Ok(loaded) = store.load_state().await else { continue };
        let reports = tokio::sync::mpsc::unbounded_channel();
        world(|world| world.connect(reports.0.clone()));
        let spec = parse::yaml::<ClusterFile>(CLUSTER, "the cluster").unwrap().spec().unwrap();
        let config = Config {
            name: "the cluster".to_owned(),
            digest: "the same at each start".to_owned(),
            edit: Edit::Apply { spec, prune: false },
            settings: Default::default(),
            force: false,
        };
        let start = Start {
            loaded,
            executor: Arc::new(SimulatedExecutor),
            reports,
            executor_settings: Vec::new(),
            check_settings: |_| Ok(()),
            clock: Arc::new(SimulatedClock),
            controllers: Vec::new(),
            observers: Vec::new(),
            config: Some(config),
            tolerates_config_failure: false,
            planners: 1,
            offers: None,
            address: Default::default(),
        };
        match crate::engine::start(store, start).await {
            Ok(started) => return (started.engine, started.handle),
            Err(error) => assert!(error.is::<allot_store::Error>(), "the server cannot start: {error:#}"),
        }
    }
}

impl Trial {
    pub async fn run() {
        // In memory where it can be, since a simulated crash needs no real sync.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (engine, handle) = start(&folder).await;
        let (unanswered, accepted, cancelled) = Default::default();
        let mut trial = Trial { folder, engine, handle, alarm: None, unanswered, accepted, cancelled, turns: 0 };
        for number in 0..BLOWS {
            trial.strike(number).await;
            let until = world(|world| world.now + Span(world.pick(&[0, 0, 10, 700, 5000, 30_000, 90_000])));
            trial.live_until(until).await;
        }
        world(|world| {
            (world.is_calm, world.silent, world.mishaps) = (true, Default::default(), Default::default());
            world.note("the storm is over".to_owned());
        });
        trial.unanswered.extend((0..NODES).map(Request::TellOf));
        trial.live_until(world(|world| world.now + Span::secs(5))).await;
        trial.unanswered.extend(trial.accepted.values().map(|&id| Request::Hold(id, false)));
        trial.unanswered.push(Request::Apply(CLUSTER.to_owned(), true));
        trial.live_until(Time::NEVER).await;
        trial.check_ending().await;
    }

    async fn strike(&mut self, number: u64) {
        let known = Vec::from_iter(self.accepted.values().rev().take(8).copied());
        let (kind, job) = world(|world| (world.below(100), (!known.is_empty()).then(|| world.pick(&known))));
        let request = world(|world| match (kind, job) {
            (..6, Some(job)) => Request::Cancel(job),
            (..10, Some(job)) => Request::Hold(job, kind < 8),
            (..18, _) => world.any_change(),
            (..32, _) => {
                let node = world.below(NODES);
                if !world.silent.remove(&node_name(node)) && world.silent.len() < 2 {
                    world.silent.insert(node_name(node));
                    world.count("nodes cut off");
                }
                world.note(format!("the silent nodes are {:?}", world.silent));
                Request::TellOf(node)
            }
            _ => world.any_job(number, job),
        });
        self.unanswered.push(request);
        let (mishap, fault) = world(|world| (world.pick(&[Mishap::NotDone, Mishap::DoneUnheard]), world.below(40)));
        match fault {
            // It strikes a later commit if this turn has none.
            0..4 => world(|world| world.mishaps.push_back(mishap)),
            4 => world(|world| world.mishaps.extend([mishap, Mishap::NotDone, mishap, Mishap::NotDone])),
            5..7 => world(|world| {
                world.skew += world.pick(&[-YEAR, -3_600_000, -40_000, -900, 900, 40_000, 3_600_000, YEAR]);
                world.note(format!("the clock is now off by {} ms", world.skew));
                world.count("clock jumps");
            }),
            7..11 => self.crash_in_a_turn(fault < 9, mishap).await,
            _ => {}
        }
    }

    /// Just before its commit, just after it, or amid the orders that follow. No answer gets out.
    async fn crash_in_a_turn(&mut self, at_commit: bool, mishap: Mishap) {
        world(|world| {
            world.deliver();
            world.orders_left = Some(if at_commit { 0 } else { world.below(4) });
            world.mishaps = Vec::from_iter(at_commit.then_some(mishap)).into();
        });
        let requests = self.unanswered.clone();
        let mut asked = Vec::from_iter(requests.into_iter().map(|request| request.ask(self.handle.clone())));
        asked.iter_mut().for_each(|answer| _ = unconstrained(answer).now_or_never());
        self.engine.step(&mut Vec::new()).await;
        world(|world| {
            world.note(format!("the server crashes with {:?} in hand", self.unanswered));
            world.count(if at_commit { "crashes around a commit" } else { "crashes amid orders" });
            world.now = world.now + Span(world.pick(&[50, 3000, 120_000]));
            world.orders_left = None;
            if world.below(3) == 0 {
                world.deliver();
                world.lose_records();
            }
            if world.below(5) == 0 {
                world.mishaps.push_back(mishap);
            }
        });
        (self.engine, self.handle) = start(&self.folder).await;
        self.check().await;
        self.turn().await;
    }

    async fn turn(&mut self) {
        self.turns += 1;
        assert!(self.turns < MOST_TURNS, "the engine never comes to rest");
        let requests = std::mem::take(&mut self.unanswered);
        let mut asked =
            Vec::from_iter(requests.into_iter().map(|request| (request.clone().ask(self.handle.clone()), request)));
        asked.iter_mut().for_each(|(answer, _)| assert!(unconstrained(answer).now_or_never().is_none()));
        self.engine.step(&mut Vec::new()).await;
        self.check().await;
        for (answer, request) in asked {
            let answer = answer.await;
            world(|world| world.note(format!("{request:?} gets {answer:?}")));
            match (request, answer) {
                (request, Err(Failure::Store(_))) => self.unanswered.push(request),
                (Request::Submit(number, _), Ok(Some(id))) => {
                    assert!(self.accepted.values().all(|&other| other != id), "{id:?} was given out twice");
                    self.accepted.insert(number, id);
                }
                (Request::Cancel(id), Ok(_)) => self.cancelled.push(id),
                (Request::Apply(..), Ok(_)) => world(|world| world.count("changes of configuration")),
                (_, Ok(_) | Err(Failure::Refused(_))) => {}
                (request, Err(failure)) => panic!("{request:?} failed: {failure}"),
            }
        }
        let retry = (!self.unanswered.is_empty()).then_some(Span::secs(2));
        let sleep = self.engine.longest_sleep().into_iter().chain(retry).min();
        self.alarm = sleep.map(|span| world(|world| world.now + span));
    }

    /// The engine has a turn only when something would wake it, so that a missing alarm shows.
    async fn live_until(&mut self, end: Time) {
        world(|world| world.deliver());
        self.turn().await;
        while let Some(next) =
            world(|world| world.next_event()).into_iter().chain(self.alarm).min().filter(|&at| at <= end)
        {
            let has_news = world(|world| {
                world.now = world.now.max(next);
                world.deliver()
            });
            if has_news || self.alarm.is_some_and(|at| at <= next) {
                self.turn().await;
            }
        }
        world(|world| world.now = if end == Time::NEVER { world.now } else { world.now.max(end) });
    }
}
