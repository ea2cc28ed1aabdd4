//! Gives probes their measurements to make (errands), one at a time for each node, and passes the results on to the
//! scheduler.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use allot_api::network::{Errand, ProbeOrders, ProbeReport, STALE_AFTER};
use allot_core::NodeId;
use allot_core::cell::Cell;
use allot_core::network::{Network, Processor, Reading, Survey, Topology};
use allot_core::units::WHOLE;
use tokio::sync::Notify;

use crate::engine::{Failure, Handle};

/// A node stays reserved for an errand this long, unless its probe reports back first.
const ERRAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The seconds before an errand that gave no result is assigned again. The delay doubles with each try.
const RETRY_AFTER: f64 = 60.0;
/// The most seconds between the reports of an idle probe, unless the cluster is large.
const MAX_REPORT_INTERVAL: f64 = 15.0;
/// In a large cluster, probes report less often and their results reach the scheduler less often.
const REPORTS_A_SECOND: f64 = 50.0;
const NODES_PUBLISHED_A_SECOND: f64 = 250.0;

/// How much of a node is in use.
#[derive(Clone, Copy)]
struct Load {
    cpus: u32,
    has_jobs: bool,
    is_half_full: bool,
}

impl Load {
    fn of(cell: &Cell, node: NodeId) -> Load {
        let all = cell.layout()[node].machine.cpu;
        let outside = cell.status(node).outside.as_ref();
        let used = cell
            .assignments(node)
            .iter()
            .map(|assignment| assignment.demand.size.cpu)
            .chain(outside.map(|outside| outside.size.cpu));
        Load {
            cpus: all.div_ceil(WHOLE) as u32,
            has_jobs: cell.has_work(node),
            is_half_full: 2 * used.sum::<u64>() > all,
        }
    }
}

struct Probe {
    report: ProbeReport,
    last_report_at: Instant,
    /// The nodes that this probe measures its links from. It is `None` until the probe is in the plan.
    peers: Option<Vec<String>>,
    /// The errands that have given no result yet, the latest last.
    assigned: Vec<AssignedErrand>,
}

struct AssignedErrand {
    errand: Errand,
    at: Instant,
    tries: i32,
}

impl Probe {
    fn silence(&self) -> f64 {
        self.last_report_at.elapsed().as_secs_f64()
    }
}

#[derive(Default)]
struct Measurements {
    probes: BTreeMap<String, Probe>,
    /// For each node that an errand involves, the probe that runs the errand and when it began. Two errands on one node
    /// would disturb each other.
    busy: BTreeMap<String, (String, Instant)>,
}

impl Measurements {
    /// Returns the seconds until a probe's next report, if it measures each figure `every` so many seconds.
    fn report_interval(&self, every: f64) -> f64 {
        (every / 10.0).clamp(0.5, MAX_REPORT_INTERVAL).max(self.probes.len() as f64 / REPORTS_A_SECOND)
    }

    fn is_present(&self, probe: &Probe) -> bool {
        probe.silence() < 2.0 * self.report_interval(probe.report.every) + ERRAND_TIMEOUT.as_secs_f64()
    }

    /// Returns the errands that are due, each with the age of its last result. CPUs are timed when no job would disturb
    /// the timing or be disturbed by it; a node that is never idle is timed once.
    fn errands_due(&self, Probe { report, peers, .. }: &Probe, load: Load) -> Vec<(Errand, f64)> {
        let is_idle = !load.has_jobs && !load.is_half_full;
        let mut errands = Vec::new();
        if is_idle || report.pace.is_none() && !load.is_half_full {
            errands.push((Errand::Pace, report.pace.map(|figure| figure.age)));
        }
        if is_idle {
            errands.push((Errand::Contention { threads: load.cpus }, report.contention.map(|figure| figure.age)));
        }
        for (node, peer) in peers.iter().flatten().filter_map(|node| self.probes.get_key_value(node)) {
            let age = report.peers.iter().find(|known| known.node == *node).map(|known| known.age);
            errands.push((Errand::Peer { node: node.clone(), address: peer.report.address }, age));
        }
        let aged = errands.into_iter().map(|(errand, age)| (errand, age.unwrap_or(f64::MAX)));
        aged.filter(|&(_, age)| age >= report.every).collect()
    }

    /// Stores a probe's report, and picks its next errand from those whose nodes are free.
    fn take_report(&mut self, name: String, report: ProbeReport, load: Load) -> ProbeOrders {
        let every = report.every;
        let now = Instant::now();
        let (peers, assigned) = self.probes.remove(&name).map(|old| (old.peers, old.assigned)).unwrap_or_default();
        for node in assigned.last().into_iter().flat_map(|last| involved_nodes(&name, &last.errand)) {
            if self.busy.get(node).is_some_and(|(owner, _)| *owner == name) {
                self.busy.remove(node);
            }
        }
        let mut probe = Probe { report, last_report_at: now, peers, assigned };
        let mut due = self.errands_due(&probe, load);
        probe.assigned.retain(|assigned| due.iter().any(|(errand, _)| *errand == assigned.errand));
        due.retain_mut(|(errand, age)| {
            let Some(assigned) = probe.assigned.iter().find(|assigned| assigned.errand == *errand) else { return true };
            *age = assigned.at.elapsed().as_secs_f64();
            *age >= every.min(RETRY_AFTER * 2f64.powi(assigned.tries - 1))
        });
        // The errand that has waited longest goes first, so that slow or failing errands starve no others.
        due.sort_by(|a, b| b.1.total_cmp(&a.1));
        let is_free = |node: &str| self.busy.get(node).is_none_or(|(_, since)| since.elapsed() > ERRAND_TIMEOUT);
        let errand =
            due.iter().map(|(errand, _)| errand).find(|errand| involved_nodes(&name, errand).all(is_free)).cloned();
        for node in errand.iter().flat_map(|errand| involved_nodes(&name, errand)) {
            self.busy.insert(node.to_owned(), (name.clone(), now));
        }
        if let Some(errand) = errand.clone() {
            let before = probe.assigned.extract_if(.., |assigned| assigned.errand == errand).next();
            probe.assigned.push(AssignedErrand {
                errand,
                at: now,
                tries: before.map_or(1, |assigned| assigned.tries.saturating_add(1)),
            });
        }
        let has_more_to_do = !due.is_empty() || probe.peers.is_none();
        self.probes.insert(name, probe);
        let rest = if has_more_to_do { self.report_interval(0.0) } else { self.report_interval(every) };
        ProbeOrders { errand, rest }
    }

    /// Forgets the probes that have gone, and assigns peers to the rest.
    fn plan(&mut self, topology: &Topology) {
        let timeout =
            |probe: &Probe| (STALE_AFTER * probe.report.every).max(2.0 * self.report_interval(probe.report.every));
        let gone = self
            .probes
            .iter()
            .filter(|(name, probe)| probe.silence() > timeout(probe) || topology.node_named(name).is_none());
        for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.probes.remove(&name);
        }
        self.busy.retain(|_, (_, since)| since.elapsed() <= ERRAND_TIMEOUT);
        let present = self.probes.iter().filter(|(_, probe)| self.is_present(probe));
        let names: BTreeMap<NodeId, String> =
            present.filter_map(|(name, _)| Some((topology.node_named(name)?, name.clone()))).collect();
        for probe in self.probes.values_mut() {
            probe.peers = Some(Vec::new());
        }
        for [from, to] in topology.samples(names.keys().copied()).into_iter().map(|sample| sample.nodes) {
            let peers = self.probes.get_mut(&names[&to]).and_then(|probe| probe.peers.as_mut());
            if let Some(peers) = peers {
                peers.push(names[&from].clone());
            }
        }
    }

    /// Collects the current results. A link's go stale, but a CPU's stay valid while its probe reports, since the node
    /// may never be idle again.
    fn survey(&self, topology: &Topology) -> Survey {
        let mut survey = Survey::default();
        for (to, probe) in self.probes.iter().filter_map(|(name, probe)| Some((topology.node_named(name)?, probe))) {
            let ProbeReport { every, pace, contention, peers, .. } = &probe.report;
            let contention = contention.map(|figure| figure.value);
            survey.processors.extend(pace.map(|pace| Processor { node: to, pace: pace.value, contention }));
            for peer in peers.iter().filter(|peer| peer.age + probe.silence() <= STALE_AFTER * every) {
                let reading = |from| Reading { from, to, rtt: peer.rtt, bytes_per_second: peer.bandwidth / 8.0 };
                survey.readings.extend(topology.node_named(&peer.node).map(reading));
            }
        }
        survey
    }
}

fn involved_nodes<'a>(own: &'a str, errand: &'a Errand) -> impl Iterator<Item = &'a str> {
    [own].into_iter().chain(if let Errand::Peer { node, .. } = errand { Some(&**node) } else { None })
}

/// The service that coordinates network and CPU probes.
pub struct Probes {
    engine: Handle,
    /// The token that probes sign in with. It grants nothing else.
    pub token: Option<String>,
    measurements: Mutex<Measurements>,
    new_report: Notify,
}

impl Probes {
    pub fn new(engine: Handle, token: Option<String>) -> Probes {
        Probes { engine, token, measurements: Mutex::default(), new_report: Notify::new() }
    }

    fn measurements(&self) -> MutexGuard<'_, Measurements> {
        allot_executor::lock(&self.measurements)
    }

    pub async fn take_report(&self, name: String, report: ProbeReport) -> Result<ProbeOrders, Failure> {
        report.check()?;
        let asked = name.clone();
        let load = self.engine.read(move |state| {
            let cell = state.scheduler.cell();
            let node = cell.node_named(&asked).map_or_else(|| cell.layout().node_named(&asked), Ok)?;
            Ok(Load::of(cell, node))
        });
        let load = load.await?;
        let orders = self.measurements().take_report(name, report, load);
        self.new_report.notify_one();
        Ok(orders)
    }

    async fn publish(&self) -> Result<(), Failure> {
        let network: Arc<Network> = self.engine.read(|state| Ok(state.scheduler.cell().network().clone())).await?;
        let survey = {
            let mut measurements = self.measurements();
            measurements.plan(&network.topology);
            measurements.survey(&network.topology)
        };
        let set = self.engine.write(move |state| {
            // If the nodes have changed meanwhile, the next round publishes instead.
            if Arc::ptr_eq(&network, state.scheduler.cell().network()) {
                state.scheduler.set_survey(state.now, survey);
            }
            Ok(())
        });
        set.await
    }

    /// Publishes results to the scheduler in a loop, and sleeps while there are no probes.
    pub async fn keep_publishing(self: Arc<Self>) {
        loop {
            self.new_report.notified().await;
            loop {
                let had_probes = !self.measurements().probes.is_empty();
                if self.publish().await.is_ok() && !had_probes {
                    break;
                }
                let pause = (self.measurements().probes.len() as f64 / NODES_PUBLISHED_A_SECOND).max(0.5);
                tokio::time::sleep(Duration::from_secs_f64(pause)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use allot_api::network::Aged;

    use super::*;

    const IDLE: Load = Load { cpus: 8, has_jobs: false, is_half_full: false };
    const BUSY: Load = Load { has_jobs: true, is_half_full: true, ..IDLE };

    fn report(cpu_age: Option<f64>) -> ProbeReport {
        let figure = cpu_age.map(|age| Aged { value: 1.0, age });
        ProbeReport {
            address: ([127, 0, 0, 1], 1).into(),
            every: 600.0,
            pace: figure,
            contention: figure,
            peers: Vec::new(),
        }
    }

    #[test]
    fn errands_keep_off_busy_nodes_and_one_that_fails_makes_way_for_the_rest() {
        let mut measurements = Measurements::default();
        for name in ["a", "b", "c"] {
            assert_eq!(measurements.take_report(name.into(), report(None), BUSY).errand, None);
        }
        measurements.probes.get_mut("a").unwrap().peers = Some(vec!["b".into(), "c".into()]);
        let mut next = |name: &str, load| match measurements.take_report(name.into(), report(Some(700.0)), load).errand
        {
            Some(Errand::Peer { node, .. }) => node,
            other => format!("{other:?}"),
        };
        let assigned =
            [("a", IDLE), ("b", IDLE), ("a", IDLE), ("b", IDLE), ("a", BUSY)].map(|(name, load)| next(name, load));
        assert_eq!(assigned, ["b", "None", "c", "Some(Pace)", "None"]);
    }
}
