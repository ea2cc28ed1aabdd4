//! Watches the cell and the machines: what is held, what is really used, and how both have moved.

mod census;
mod cluster;
mod history;
mod local;
mod map;
mod meter;
mod metrics;
mod prometheus;
mod sample;
mod trails;

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::map::NodeLoad;
use allot_api::overview::Series;
use allot_core::NodeId;
use allot_lease::now;
use tokio::sync::{Mutex, watch};

pub use self::census::Census;
use self::history::History;
pub use self::history::{Subject, Tier};
pub use self::local::ThisMachine;
use self::meter::Meters;
pub use self::metrics::Tallies;
pub use self::prometheus::Prometheus;
use self::sample::{Sample, Uses};
use self::trails::Trails;
use crate::engine::{Failure, Handle};

/// A census is good for this many times what it took, up to the next.
const CHARGE: u32 = 50;
const CENSUS_LIFE: Duration = Duration::from_secs(5);
const RECORD_EVERY: Duration = Duration::from_secs(5);
/// While nothing runs, history is brought up to date this seldom.
const IDLE_RECORD_EVERY: Duration = Duration::from_secs(300);
/// An idle machine is measured for so long after someone has asked.
const INTEREST: Duration = Duration::from_secs(60);
/// Past this, a source has hung.
const SAMPLE_LIFE: Duration = Duration::from_secs(300);

pub enum Source {
    Local(Box<ThisMachine>),
    Cluster(allot_kube::KubeExecutor, Option<Prometheus>),
}

pub struct Monitor {
    engine: Handle,
    uses: watch::Sender<Option<(Instant, Arc<Uses>)>>,
    trails: Mutex<Trails>,
    /// With when it goes stale.
    census: Mutex<Option<(Instant, Arc<Census>)>>,
    history: Mutex<History>,
    last_asked: watch::Sender<Option<Instant>>,
}

impl Monitor {
    pub fn new(engine: Handle, series: allot_store::Series) -> Monitor {
        Monitor {
            engine,
            uses: watch::Sender::new(None),
            trails: Mutex::default(),
            census: Mutex::default(),
            history: Mutex::new(History::new(series)),
            last_asked: watch::Sender::new(None),
        }
    }

    fn uses(&self) -> Arc<Uses> {
        let uses = self.uses.borrow().clone();
        uses.filter(|(at, uses)| uses.workers.is_empty() || at.elapsed() < SAMPLE_LIFE)
            .map(|it| it.1)
            .unwrap_or_default()
    }

    pub async fn census(&self) -> Result<Arc<Census>, Failure> {
        let (mut kept, layout) = (self.census.lock().await, self.engine.view().layout.clone());
        if let Some((_, census)) =
            kept.as_ref().filter(|(end, it)| Instant::now() < *end && Arc::ptr_eq(&it.layout, &layout))
        {
            return Ok(census.clone());
        }
        let uses = self.uses();
        let taken = self.engine.read(move |desk| {
            let (began, census) = (Instant::now(), Census::take(desk.scheduler.cell(), desk.now, &uses));
            Ok((began + CENSUS_LIFE.min(began.elapsed() * CHARGE), census.into()))
        });
        Ok(kept.insert(taken.await?).1.clone())
    }

    pub async fn series(&self, subject: Subject, tier: Tier) -> Result<Series, Failure> {
        let census = self.census().await?;
        let mut history = self.history.lock().await;
        history.note(&census).await?;
        history.series(subject, tier).await
    }

    pub async fn load_of(&self, node: NodeId) -> NodeLoad {
        self.last_asked.send_replace(Some(Instant::now()));
        self.trails.lock().await.of(node, now(), self.uses().unmeasured.clone())
    }

    pub async fn keep_history(self: Arc<Self>) {
        let mut versions = self.engine.versions.clone();
        loop {
            versions.mark_unchanged();
            let (began, census) = (now(), self.census().await);
            if let Ok(census) = &census {
                // The engine tells of a database that fails, and the next try stores what this one could not.
                _ = self.history.lock().await.note(census).await;
            }
            tokio::time::sleep(RECORD_EVERY).await;
            // One that was kept from before may have missed a change.
            if census.is_ok_and(|census| census.is_idle() && began <= census.at) {
                _ = tokio::time::timeout(IDLE_RECORD_EVERY, versions.changed()).await;
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.engine.runner.local().is_some_and(|executor| !executor.has_workers())
            && self.uses().workers.is_empty()
            && self.last_asked.borrow().is_none_or(|at| at.elapsed() > INTEREST)
    }

    pub async fn keep_measuring(self: Arc<Self>, mut source: Source) {
        let (mut meters, mut versions, mut asked) =
            (Meters::default(), self.engine.versions.clone(), self.last_asked.subscribe());
        loop {
            let began = Instant::now();
            let (sample, rest): (Sample, _) = match &mut source {
                Source::Local(machine) => (machine.sample(&self.engine).await, local::rest_after(began.elapsed())),
                Source::Cluster(cluster, prometheus) => {
                    let sample = cluster::sample(&self.engine, cluster, prometheus.as_ref()).await;
                    (sample, cluster::rest_after(began.elapsed()))
                }
            };
            let noted = self.engine.write(move |desk| {
                let (uses, news) = meters.note(desk.scheduler.cell(), desk.now, &sample);
                for ((job, attempt), measured) in news {
                    desk.scheduler.record_use(desk.now, job, attempt, measured);
                }
                let nodes = sample.into_nodes(desk.scheduler.cell(), &uses);
                Ok((meters, uses, nodes))
            });
            let (uses, nodes);
            (meters, uses, nodes) = noted.await.unwrap_or_default();
            self.uses.send_replace(Some((Instant::now(), uses.into())));
            self.trails.lock().await.note(now(), nodes);
            tokio::time::sleep(rest).await;
            if self.is_idle() {
                tokio::select!(Ok(()) = versions.changed() => {}, _ = asked.changed() => {});
            }
        }
    }
}
