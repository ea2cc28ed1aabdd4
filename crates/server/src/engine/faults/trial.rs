//! The run of one seed: a burst of requests and faults, and then no faults until nothing more happens.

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
use super::{FaultyStore, SimulatedClock, StoreFault, world};
use crate::engine::database::Database;
use crate::engine::step::Engine;
use crate::engine::{Config, Failure, Handle, Start};

const YEAR: i64 = 365 * 86_400_000;
const ROUNDS: u64 = 70;
/// No seed needs a tenth of this many steps, unless the engine spins.
const MAX_STEPS: u64 = 20_000;

pub struct Trial {
    folder: tempfile::TempDir,
    pub engine: Engine<FaultyStore>,
    handle: Handle,
    /// When the engine would wake by itself. Sleep does not follow the wall clock.
    wake_at: Option<Time>,
    unanswered: Vec<Request>,
    /// The accepted jobs, by the numbers of their submissions.
    pub accepted: BTreeMap<u64, JobId>,
    pub cancelled: Vec<JobId>,
    steps: u64,
}

async fn start(folder: &tempfile::TempDir) -> (Engine<FaultyStore>, Handle) {
    loop {
        let mut candidate = Candidate::open(&Location::Sqlite(folder.path().join("db"))).await.unwrap();
        let Election::Won(store) = candidate.try_to_lead("").await.unwrap() else { panic!("SQLite has no rivals") };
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
        // The database is in memory if possible, since a simulated crash needs no real sync.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (engine, handle) = start(&folder).await;
        let mut trial = Trial {
            folder,
            engine,
            handle,
            wake_at: None,
            unanswered: Vec::new(),
            accepted: BTreeMap::new(),
            cancelled: Vec::new(),
            steps: 0,
        };
        for number in 0..ROUNDS {
            trial.start_round(number).await;
            let until = world(|world| world.now + Span(world.pick(&[0, 0, 10, 700, 5000, 30_000, 90_000])));
            trial.run_until(until).await;
        }
        world(|world| {
            world.is_calm = true;
            world.silent.clear();
            world.store_faults.clear();
            world.note("the storm is over".to_owned());
        });
        trial.unanswered.extend((0..NODES).map(Request::ReportNode));
        trial.run_until(world(|world| world.now + Span::secs(5))).await;
        trial.unanswered.extend(trial.accepted.values().map(|&id| Request::Hold(id, false)));
        trial.unanswered.push(Request::Apply(CLUSTER.to_owned(), true));
        trial.run_until(Time::NEVER).await;
        trial.check_ending().await;
    }

    async fn start_round(&mut self, number: u64) {
        let known: Vec<_> = self.accepted.values().rev().take(8).copied().collect();
        let kind = world(|world| world.below(100));
        let job = (!known.is_empty()).then(|| world(|world| world.pick(&known)));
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
                Request::ReportNode(node)
            }
            _ => world.any_job(number, job),
        });
        self.unanswered.push(request);
        let store_fault = world(|world| world.pick(&[StoreFault::NotApplied, StoreFault::AppliedButFailed]));
        let fault = world(|world| world.below(40));
        match fault {
            // The fault hits a later commit if this step has none.
            0..4 => world(|world| world.store_faults.push_back(store_fault)),
            4 => world(|world| {
                world.store_faults.extend([store_fault, StoreFault::NotApplied, store_fault, StoreFault::NotApplied])
            }),
            5..7 => world(|world| {
                world.skew += world.pick(&[-YEAR, -3_600_000, -40_000, -900, 900, 40_000, 3_600_000, YEAR]);
                world.note(format!("the clock is now off by {} ms", world.skew));
                world.count("clock jumps");
            }),
            7..11 => self.crash_in_a_step(fault < 9, store_fault).await,
            _ => {}
        }
    }

    /// Crashes the server just before a step's commit, just after it, or amid the directives that follow. No client
    /// gets an answer.
    async fn crash_in_a_step(&mut self, at_commit: bool, store_fault: StoreFault) {
        world(|world| {
            world.deliver();
            world.directives_left = Some(if at_commit { 0 } else { world.below(4) });
            world.store_faults = if at_commit { [store_fault].into() } else { Default::default() };
        });
        let requests = self.unanswered.clone();
        let mut asked: Vec<_> = requests.into_iter().map(|request| request.ask(self.handle.clone())).collect();
        for answer in &mut asked {
            _ = unconstrained(answer).now_or_never();
        }
        self.engine.step(&mut Vec::new()).await;
        world(|world| {
            world.note(format!("the server crashes with {:?} in hand", self.unanswered));
            world.count(if at_commit { "crashes around a commit" } else { "crashes amid orders" });
            world.now = world.now + Span(world.pick(&[50, 3000, 120_000]));
            world.directives_left = None;
            if world.below(3) == 0 {
                world.deliver();
                world.lose_records();
            }
            if world.below(5) == 0 {
                world.store_faults.push_back(store_fault);
            }
        });
        (self.engine, self.handle) = start(&self.folder).await;
        self.check().await;
        self.step().await;
    }

    async fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < MAX_STEPS, "the engine never comes to rest");
        let requests = std::mem::take(&mut self.unanswered);
        let mut asked: Vec<_> =
            requests.into_iter().map(|request| (request.clone().ask(self.handle.clone()), request)).collect();
        for (answer, _) in &mut asked {
            assert!(unconstrained(answer).now_or_never().is_none());
        }
        self.engine.step(&mut Vec::new()).await;
        self.check().await;
        for (answer, request) in asked {
            let is_large = |number| world(|world| world.large_arrays.contains(number));
            if matches!(&request, Request::Submit(number, _) if is_large(number))
                && !self.engine.awaiting_rows.is_empty()
            {
                // The client loses patience, and asks again while the rows are being stored.
                world(|world| world.count("arrays asked for again while half stored"));
                self.unanswered.push(request);
                continue;
            }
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
        self.wake_at = sleep.map(|span| world(|world| world.now + span));
    }

    /// Advances time to `end`. The engine steps only when something would wake it, so that a missing timer shows.
    async fn run_until(&mut self, end: Time) {
        world(|world| world.deliver());
        self.step().await;
        while let Some(next) =
            world(|world| world.next_event()).into_iter().chain(self.wake_at).min().filter(|&at| at <= end)
        {
            let has_news = world(|world| {
                world.now = world.now.max(next);
                world.deliver()
            });
            if has_news || self.wake_at.is_some_and(|at| at <= next) {
                self.step().await;
            }
        }
        world(|world| world.now = if end == Time::NEVER { world.now } else { world.now.max(end) });
    }
}
