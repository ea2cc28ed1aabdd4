//! The faults of GPUs, from NVIDIA's DCGM exporter through Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use allot_core::cell::Fault;
use allot_core::directive::Report;
use allot_core::{Span, WorkerId};
use allot_executor::xid::{Blame, Xid};

use crate::executor::KubeState;
use crate::lock;
use crate::prometheus::{Prometheus, Value};

/// The cause of each fault begins with this.
const SOURCE: &str = "DCGM reports";
const XIDS: &str = "DCGM_FI_DEV_XID_ERRORS";
const WORTH_WAITING: Span = Span::secs(300);
/// The exporter reads the GPUs every 30 s by default, and is commonly scraped every 15 s.
const SCRAPE_WAIT: Duration = Duration::from_secs(45);
const LASTING: &str = r#"{__name__=~"DCGM_FI_DEV_(ROW_REMAP_FAILURE|ECC_DBE_VOL_TOTAL)"} > 0"#;

/// The exporter shows a GPU's last Xid for ever, so only a change is news.
fn xids_within(time: &str) -> String {
    // A range, so that a scrape which failed back then does not make an old Xid look new.
    let before = format!("last_over_time({XIDS}[1h] offset {time})");
    let unchanged = format!("max by (UUID, gpu) ({XIDS}) == max by (UUID, gpu) ({before})");
    format!("{XIDS} > 0 unless on (UUID, gpu) ({unchanged})")
}

impl KubeState {
    /// Returns a fault of a node's GPUs that may explain why a worker has just failed there. A pod ends well before the
    /// exporter is next scraped, so a worker that has much to lose waits for that.
    pub async fn fault_behind_failure(&self, node: &str, ran_for: Span) -> Option<String> {
        let prometheus = self.prometheus.as_ref()?;
        let is_of_node = |series: &&Value| self.node_of(series, |name| name == node).as_deref() == Some(node);
        prometheus.ask(XIDS).await.ok()?.iter().find(is_of_node)?;
        let deadline = Instant::now() + if ran_for >= WORTH_WAITING { SCRAPE_WAIT } else { Duration::ZERO };
        loop {
            let all = prometheus.ask(&xids_within("3m")).await.ok()?;
            let mut xids = all.iter().filter(is_of_node).filter_map(|series| Some(Xid(series.number()? as u64)));
            if let Some(xid) = xids.find(|xid| xid.blame() != Blame::Program) {
                return Some(format!("a GPU of `{node}` reported {xid}"));
            }
            if Instant::now() >= deadline {
                return None;
            }
            tokio::time::sleep(SCRAPE_WAIT / 9).await;
        }
    }
}

/// Returns those of a node's faults that came from here.
pub fn among(faults: &[Fault]) -> Vec<Fault> {
    faults.iter().filter(|fault| fault.cause.starts_with(SOURCE)).cloned().collect()
}

/// Says what a series is about.
pub trait Subjects {
    fn node_of(&self, series: &Value) -> Option<String>;
    fn worker_of(&self, series: &Value) -> Option<WorkerId>;
}

#[derive(Default)]
pub struct GpuHealth {
    /// The Xids that a worker has been told of, by node and GPU. The next worker on that GPU must not be.
    told: BTreeSet<(String, String, u64)>,
}

impl GpuHealth {
    pub async fn check(
        &mut self,
        cluster: &KubeState,
        prometheus: &Prometheus,
        subjects: &impl Subjects,
    ) -> Result<(), String> {
        let read = |series: &Value| {
            Some((subjects.node_of(series)?, series.label("gpu")?.to_owned(), series.number()? as u64))
        };
        let mut told = BTreeSet::new();
        for series in prometheus.ask(&xids_within("3m")).await? {
            let Some(((node, gpu, code), worker)) = read(&series).zip(subjects.worker_of(&series)) else { continue };
            let xid = Xid(code);
            let text = format!("GPU {gpu} of `{node}` reported {xid}");
            if told.insert((node.clone(), gpu.clone(), code)) && !self.told.contains(&(node, gpu, code)) {
                let is_its_own = xid.blame() == Blame::Program;
                _ = cluster.reports.send(if is_its_own {
                    Report::Noted(worker, text)
                } else {
                    Report::Harmed(worker, text)
                });
            }
        }
        self.told = told;

        let mut causes: BTreeMap<String, BTreeMap<String, String>> = BTreeMap::new();
        for series in [xids_within("1h"), LASTING.to_owned()] {
            for series in prometheus.ask(&series).await? {
                let Some((node, gpu, code)) = read(&series) else { continue };
                let cause = match series.label("__name__") {
                    Some("DCGM_FI_DEV_ROW_REMAP_FAILURE") => "a row of memory that could not be remapped".to_owned(),
                    Some("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL") => "uncorrectable memory errors".to_owned(),
                    _ if Xid(code).blame() == Blame::Gpu => Xid(code).to_string(),
                    _ => continue,
                };
                let cause = format!("{SOURCE} {cause} on GPU {gpu}");
                causes.entry(node).or_default().insert(gpu, cause);
            }
        }
        let faults = |causes: BTreeMap<_, _>| causes.into_values().map(|cause| Fault { gpu: None, cause }).collect();
        let found: BTreeMap<String, Vec<Fault>> =
            causes.into_iter().map(|(node, causes)| (node, faults(causes))).collect();
        let mut cache = lock(&cluster.cache);
        if cache.gpu_faults.as_ref() != Some(&found) {
            let nodes: Vec<String> = cache.nodes.keys().cloned().collect();
            cache.changes.nodes.extend(nodes);
            cache.gpu_faults = Some(found);
            cluster.changed.notify_one();
        }
        Ok(())
    }
}
