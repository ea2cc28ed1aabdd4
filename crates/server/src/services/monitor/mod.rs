//! Watches the cell and the machines: what is held, what is really used, and how both have moved.

mod history;
mod idle;
mod map;
mod meter;
mod metrics;
mod node_history;
mod sample;
mod snapshot;

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::map::{ClusterMap, MapQuery, NodeLoad};
use allot_api::overview::Series;
use allot_core::NodeId;
use allot_core::cell::Cell;
use allot_core::job::Phase;
use allot_core::units::WHOLE;
use allot_executor::{RunningWorker, now};
use tokio::sync::{Mutex, watch};

use self::history::History;
pub use self::history::{Subject, Tier};
use self::meter::Meters;
pub use self::metrics::JobMetrics;
use self::node_history::NodeHistory;
use self::sample::{Uses, node_readings};
pub use self::snapshot::ClusterSnapshot;
use crate::access::Caller;
use crate::engine::{Failure, Handle};

/// A snapshot is reused for this many times as long as it took to make, up to `SNAPSHOT_LIFE`.
const SNAPSHOT_LIFE_FACTOR: u32 = 50;
const SNAPSHOT_LIFE: Duration = Duration::from_secs(5);
const RECORD_EVERY: Duration = Duration::from_secs(5);
/// While nothing runs, history is brought up to date only this often.
const IDLE_RECORD_EVERY: Duration = Duration::from_secs(300);
/// An idle machine is measured for this long after someone has asked for its load.
const MEASURE_AFTER_REQUEST: Duration = Duration::from_secs(60);
/// A sample that is older than this is ignored, since its source has hung.
const SAMPLE_LIFE: Duration = Duration::from_secs(300);

fn running_workers(cell: &Cell) -> Vec<RunningWorker> {
    let mut running = Vec::new();
    for job in cell.started_jobs() {
        for (id, worker) in job.live_workers().filter(|(_, worker)| worker.phase == Phase::Running) {
            let shares_its_gpu = job.spec.shape.groups[usize::from(worker.placement.group)].demand.size.gpu < WHOLE;
            running.push(RunningWorker { id, gpus: worker.placement.gpus.clone(), shares_its_gpu });
        }
    }
    running
}

/// The service behind the overview, the cluster map, load history and metrics.
pub struct Monitor {
    engine: Handle,
    job_metrics: Arc<JobMetrics>,
    uses: watch::Sender<Option<(Instant, Arc<Uses>)>>,
    node_history: Mutex<NodeHistory>,
    /// The cached snapshot, and when it goes stale.
    snapshot: Mutex<Option<(Instant, Arc<ClusterSnapshot>)>>,
    history: Mutex<History>,
    last_asked: watch::Sender<Option<Instant>>,
}

impl Monitor {
    pub fn new(engine: Handle, series: allot_store::Series, job_metrics: Arc<JobMetrics>) -> Monitor {
        Monitor {
            engine,
            job_metrics,
            uses: watch::Sender::new(None),
            node_history: Mutex::default(),
            snapshot: Mutex::default(),
            history: Mutex::new(History::new(series)),
            last_asked: watch::Sender::new(None),
        }
    }

    fn uses(&self) -> Arc<Uses> {
        let uses = self.uses.borrow().clone();
        uses.filter(|(at, uses)| uses.workers.is_empty() || at.elapsed() < SAMPLE_LIFE)
            .map(|(_, uses)| uses)
            .unwrap_or_default()
    }

    pub async fn snapshot(&self) -> Result<Arc<ClusterSnapshot>, Failure> {
        let mut cached = self.snapshot.lock().await;
        let layout = self.engine.view().layout.clone();
        if let Some((_, snapshot)) =
            cached.as_ref().filter(|(end, snapshot)| Instant::now() < *end && Arc::ptr_eq(&snapshot.layout, &layout))
        {
            return Ok(snapshot.clone());
        }
        let uses = self.uses();
        let taken = self.engine.read(move |state| {
            let began = Instant::now();
            let snapshot = ClusterSnapshot::take(state.scheduler.cell(), state.now, &uses);
            Ok((began + SNAPSHOT_LIFE.min(began.elapsed() * SNAPSHOT_LIFE_FACTOR), snapshot.into()))
        });
        Ok(cached.insert(taken.await?).1.clone())
    }

    pub async fn series(&self, subject: Subject, tier: Tier) -> Result<Series, Failure> {
        let snapshot = self.snapshot().await?;
        let mut history = self.history.lock().await;
        history.record(&snapshot).await?;
        history.series(subject, tier).await
    }

    pub async fn map(&self, caller: &Caller, query: &MapQuery) -> Result<ClusterMap, Failure> {
        Ok(self.snapshot().await?.map(caller, query, &*self.node_history.lock().await)?)
    }

    pub async fn load_of(&self, node: NodeId) -> NodeLoad {
        self.last_asked.send_replace(Some(Instant::now()));
        self.node_history.lock().await.of(node, now(), self.uses().unmeasured.clone())
    }

    pub async fn keep_history(self: Arc<Self>) {
        let mut versions = self.engine.versions.clone();
        loop {
            versions.mark_unchanged();
            let began = now();
            let snapshot = self.snapshot().await;
            if let Ok(snapshot) = &snapshot {
                // The engine reports a database that fails, and the next try stores what this one could not.
                _ = self.history.lock().await.record(snapshot).await;
            }
            tokio::time::sleep(RECORD_EVERY).await;
            // A snapshot that was cached before this round may have missed a change.
            if snapshot.is_ok_and(|snapshot| snapshot.is_idle() && began <= snapshot.at) {
                _ = tokio::time::timeout(IDLE_RECORD_EVERY, versions.changed()).await;
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.uses().workers.is_empty() && self.last_asked.borrow().is_none_or(|at| at.elapsed() > MEASURE_AFTER_REQUEST)
    }

    pub async fn keep_measuring(self: Arc<Self>) {
        let Some(mut sampler) = self.engine.executor.clone().sampler() else { return };
        let mut meters = Meters::default();
        let mut versions = self.engine.versions.clone();
        let mut asked = self.last_asked.subscribe();
        loop {
            let began = Instant::now();
            let running =
                self.engine.read(|state| Ok(running_workers(state.scheduler.cell()))).await.unwrap_or_default();
            let sample = sampler.sample(&self.engine.view().layout, &running).await;
            let pause = sampler.rest_after(began.elapsed());
            let recorded = self.engine.write(move |state| {
                let (uses, to_store) = meters.record(state.scheduler.cell(), state.now, &sample);
                for ((job, attempt), measured) in to_store {
                    state.scheduler.record_use(state.now, job, attempt, measured);
                }
                meters.idleness.enforce(&mut state.scheduler, state.now);
                let nodes = node_readings(sample, state.scheduler.cell(), &uses);
                Ok((meters, uses, nodes))
            });
            let (uses, nodes);
            (meters, uses, nodes) = recorded.await.unwrap_or_default();
            self.uses.send_replace(Some((Instant::now(), uses.into())));
            self.node_history.lock().await.record(now(), nodes);
            tokio::time::sleep(pause).await;
            if sampler.is_idle() && self.is_idle() {
                tokio::select!(Ok(()) = versions.changed() => {}, _ = asked.changed() => {});
            }
        }
    }
}
