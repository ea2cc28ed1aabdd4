//! How long the engine's own work takes.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// The engine's metrics since this server became the leader. Times are in seconds.
pub struct EngineMetrics {
    pub planning: Histogram,
    pub commits: Histogram,
    pub failed_commits: Counter,
}

impl Default for EngineMetrics {
    fn default() -> EngineMetrics {
        let durations = || Histogram::new(exponential_buckets(0.000_25, 4.0, 8));
        EngineMetrics { planning: durations(), commits: durations(), failed_commits: Counter::default() }
    }
}
