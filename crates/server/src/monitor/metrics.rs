//! What Prometheus scrapes. The only labels are allocations, queues and states, so the series are bounded.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use allot_core::QueueId;
use allot_core::cell::{Cell, Change, JobChange, Outbox};
use allot_core::job::{Job, State, StopCause};
use allot_core::layout::Layout;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{Census, Monitor};

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

const ENDINGS: [State; 6] =
    [State::Succeeded, State::Failed, State::Cancelled, State::Preempted, State::TimedOut, State::Expired];
const NODE_STATES: [&str; 4] = ["ready", "draining", "drained", "down"];
/// In seconds.
const WAITS: [f64; 10] = [1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 259_200.0];

/// What the engine has done since this server took the lead.
pub struct Tallies {
    ended: Family<Labels, Counter>,
    evictions: Family<Labels, Counter>,
    waits: Family<Labels, Histogram>,
    pub planning: Histogram,
    pub commits: Histogram,
    pub failed_commits: Counter,
}

/// Names hold nothing that the format would need escaped.
fn labels(layout: &Layout, queue: QueueId, state: Option<State>) -> Labels {
    let names = [("allocation", layout.allocation_of(queue).name.clone()), ("queue", layout[queue].name.clone())];
    names.into_iter().chain(state.map(|state| ("state", state.to_string()))).collect()
}

impl Tallies {
    pub fn new() -> Tallies {
        let [planning, commits] = [(); 2].map(|()| Histogram::new(exponential_buckets(0.000_25, 4.0, 8)));
        let waits = Family::new_with_constructor((|| Histogram::new(WAITS)) as fn() -> Histogram);
        let (ended, evictions, failed_commits) = Default::default();
        Tallies { ended, evictions, waits, planning, commits, failed_commits }
    }

    /// After its commit.
    pub fn note(&self, cell: &Cell, outbox: &Outbox) {
        let of = |job: &Job, state| labels(cell.layout(), job.spec.queue, state);
        outbox.finished.iter().for_each(|job| _ = self.ended.get_or_create(&of(job, Some(job.state()))).inc());
        for (at, change) in &outbox.changes {
            let Change::Job(id, change) = change else { continue };
            match (change, cell.job(*id)) {
                (JobChange::Start(_) | JobChange::Borrow(..), Some(job)) => {
                    self.waits.get_or_create(&of(job, None)).observe((*at - job.pending_since).as_secs_f64());
                }
                (JobChange::Stop(stop), Some(job)) if matches!(stop.cause, StopCause::Evict(_)) => {
                    self.evictions.get_or_create(&of(job, None)).inc();
                }
                _ => {}
            }
        }
    }

    fn register(&self, registry: &mut Registry, layout: &Layout) {
        // A series that is born at 1 shows no increase.
        for (queue, _) in layout.queues() {
            ENDINGS.into_iter().for_each(|state| _ = self.ended.get_or_create(&labels(layout, queue, Some(state))));
            _ = self.evictions.get_or_create(&labels(layout, queue, None));
            _ = self.waits.get_or_create(&labels(layout, queue, None));
        }
        registry.register("jobs_ended", "Jobs that have ended", self.ended.clone());
        registry.register("evictions", "Attempts that were told to make way", self.evictions.clone());
        registry.register("wait_seconds", "How long jobs waited before each start", self.waits.clone());
        registry.register("planning_seconds", "How long each turn of planning took", self.planning.clone());
        registry.register("commit_seconds", "How long each commit to the database took", self.commits.clone());
        registry.register("failed_commits", "Commits that the database failed", self.failed_commits.clone());
    }
}

fn gauge(value: f64) -> Gauge<f64, AtomicU64> {
    let gauge = Gauge::default();
    gauge.set(value);
    gauge
}

impl Census {
    fn register(&self, registry: &mut Registry) {
        let mut families: BTreeMap<(&str, &str), Gauges> = BTreeMap::new();
        for (queue, _) in self.layout.queues() {
            for (name, help, value) in self.queues[queue.index()].each() {
                let family = families.entry((name, help)).or_default();
                value.into_iter().for_each(|it| _ = family.get_or_create(&labels(&self.layout, queue, None)).set(it));
            }
        }
        for ((name, help), family) in families {
            registry.register(format!("queue_{name}"), help.trim(), family);
        }
        let nodes = Gauges::default();
        let count = |state: &str, more| _ = nodes.get_or_create(&vec![("state", state.to_owned())]).inc_by(more);
        NODE_STATES.into_iter().chain(["closed"]).for_each(|state| count(state, 0.0));
        for state in self.layout.nodes().map(|(id, _)| &*self.nodes[id.index()].state) {
            count(if NODE_STATES.contains(&state) { state } else { "closed" }, 1.0);
        }
        registry.register("nodes", "Nodes, by their state", nodes);
    }
}

impl Monitor {
    /// What needs no engine is given while the engine is away too.
    pub async fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("allot");
        let census = self.census().await;
        let is_applied = self.engine.read(|desk| Ok(desk.config_trouble.is_none())).await.ok();
        let is_blind = self.engine.runner.trouble().is_some();
        let signs = [
            ("engine_up", "1 while the engine can read its state and takes requests", Some(is_applied.is_some())),
            ("executor_up", "1 while the nodes can be seen, so that jobs are placed", Some(!is_blind)),
            ("config_applied", "0 while the cluster file cannot be applied", is_applied),
        ];
        for (name, help, is) in signs {
            is.into_iter().for_each(|is| registry.register(name, help, gauge(is.into())));
        }
        self.engine.tallies.register(&mut registry, &self.engine.view().layout);
        census.iter().for_each(|census| census.register(&mut registry));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
