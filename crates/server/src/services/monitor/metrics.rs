//! What Prometheus scrapes. The only labels are allocations, queues and states, so the series are bounded.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use allot_core::QueueId;
use allot_core::job::{JobEvent, Outcome, State};
use allot_core::layout::Layout;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{ClusterSnapshot, Monitor};
use crate::engine::Observer;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

const ENDINGS: [State; 6] =
    [State::Succeeded, State::Failed, State::Cancelled, State::Preempted, State::TimedOut, State::Expired];
const NODE_STATES: [&str; 5] = ["ready", "draining", "drained", "quarantined", "down"];
/// The buckets of the histogram of waits, in seconds.
const WAIT_BUCKETS: [f64; 10] = [1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 259_200.0];

/// The counters of job events. They count from when this server became the leader.
pub struct JobMetrics {
    ended: Family<Labels, Counter>,
    evictions: Family<Labels, Counter>,
    waits: Family<Labels, Histogram>,
}

/// Returns a queue's labels. Names contain nothing that the format would need escaped.
fn labels(layout: &Layout, queue: QueueId, state: Option<State>) -> Labels {
    let names = [("allocation", layout.allocation_of(queue).name.clone()), ("queue", layout[queue].name.clone())];
    names.into_iter().chain(state.map(|state| ("state", state.to_string()))).collect()
}

impl Default for JobMetrics {
    fn default() -> JobMetrics {
        let waits = Family::new_with_constructor((|| Histogram::new(WAIT_BUCKETS)) as fn() -> Histogram);
        JobMetrics { ended: Family::default(), evictions: Family::default(), waits }
    }
}

impl Observer for JobMetrics {
    fn observe(&self, layout: &Layout, events: &[JobEvent]) {
        for event in events.iter().filter(|event| event.note.is_none()) {
            if event.state.has_ended() {
                self.ended.get_or_create(&labels(layout, event.queue, Some(event.state))).inc();
            }
            if event.state == State::Stopping && event.outcome == Some(Outcome::Preempted) {
                self.evictions.get_or_create(&labels(layout, event.queue, None)).inc();
            }
            if let Some(waited) = event.waited {
                self.waits.get_or_create(&labels(layout, event.queue, None)).observe(waited.as_secs_f64());
            }
        }
    }
}

impl JobMetrics {
    fn register(&self, registry: &mut Registry, layout: &Layout) {
        // Create every series at 0, since one that first appears at 1 shows no increase.
        for (queue, _) in layout.queues() {
            for state in ENDINGS {
                _ = self.ended.get_or_create(&labels(layout, queue, Some(state)));
            }
            _ = self.evictions.get_or_create(&labels(layout, queue, None));
            _ = self.waits.get_or_create(&labels(layout, queue, None));
        }
        registry.register("jobs_ended", "Jobs that have ended", self.ended.clone());
        registry.register("evictions", "Attempts that were told to make way", self.evictions.clone());
        registry.register("wait_seconds", "How long jobs waited before each start", self.waits.clone());
    }
}

fn gauge(value: f64) -> Gauge<f64, AtomicU64> {
    let gauge = Gauge::default();
    gauge.set(value);
    gauge
}

impl ClusterSnapshot {
    fn register(&self, registry: &mut Registry) {
        let mut families: BTreeMap<(&str, &str), Gauges> = BTreeMap::new();
        for (queue, _) in self.layout.queues() {
            for (name, help, value) in self.queues[queue.index()].each() {
                let family = families.entry((name, help)).or_default();
                if let Some(value) = value {
                    _ = family.get_or_create(&labels(&self.layout, queue, None)).set(value);
                }
            }
        }
        for ((name, help), family) in families {
            registry.register(format!("queue_{name}"), help.trim(), family);
        }
        let nodes = Gauges::default();
        let count = |state: &str, more| _ = nodes.get_or_create(&vec![("state", state.to_owned())]).inc_by(more);
        for state in NODE_STATES.into_iter().chain(["closed"]) {
            count(state, 0.0);
        }
        for state in self.layout.nodes().map(|(id, _)| &*self.nodes[id.index()].state) {
            count(if NODE_STATES.contains(&state) { state } else { "closed" }, 1.0);
        }
        registry.register("nodes", "Nodes, by their state", nodes);
    }
}

impl Monitor {
    /// Returns all metrics as text. Those that do not need the engine are given even while it is down.
    pub async fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("allot");
        let snapshot = self.snapshot().await;
        let is_applied = self.engine.read(|state| Ok(state.config_error.is_none())).await.ok();
        let is_unavailable = self.engine.executor.unavailable().is_some();
        let flags = [
            ("engine_up", "1 while the engine can read its state and takes requests", Some(is_applied.is_some())),
            ("executor_up", "1 while the nodes can be seen, so that jobs are placed", Some(!is_unavailable)),
            ("config_applied", "0 while the cluster file cannot be applied", is_applied),
        ];
        for (name, help, value) in flags {
            if let Some(value) = value {
                registry.register(name, help, gauge(value.into()));
            }
        }
        self.job_metrics.register(&mut registry, &self.engine.view().layout);
        registry.register(
            "planning_seconds",
            "How long each turn of planning took",
            self.engine.metrics.planning.clone(),
        );
        registry.register(
            "commit_seconds",
            "How long each commit to the database took",
            self.engine.metrics.commits.clone(),
        );
        registry.register(
            "failed_commits",
            "Commits that the database failed",
            self.engine.metrics.failed_commits.clone(),
        );
        if let Ok(snapshot) = &snapshot {
            snapshot.register(&mut registry);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
