//! Gives probes their errands, one at a time for each node, and keeps the scheduler told of the fresh figures.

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

/// A node is kept for an errand this long, unless its probe reports back first.
const LONGEST_ERRAND: Duration = Duration::from_secs(20);
/// In seconds: before an errand that brought nothing is given again. It doubles with each try.
const RETRY_AFTER: f64 = 60.0;
/// In seconds: between the reports of a probe that has nothing to do.
const LONGEST_REST: f64 = 15.0;
/// In a large cluster probes rest longer, and their figures reach the scheduler less often.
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
        let (all, outside) = (cell.layout()[node].machine.cpu, cell.status(node).outside.as_ref());
        let used = cell.assignments(node).iter().map(|hold| hold.demand.size.cpu).chain(outside.map(|it| it.size.cpu));
        Load {
            cpus: all.div_ceil(WHOLE) as u32,
            has_jobs: cell.has_work(node),
            is_half_full: 2 * used.sum::<u64>() > all,
        }
    }
}

struct Probe {
    report: ProbeReport,
    heard: Instant,
    /// Those that it is to measure from. `None` until it is in the plan.
    peers: Option<Vec<String>>,
    /// The errands that have brought nothing yet, the latest last.
    given: Vec<Given>,
}

struct Given {
    errand: Errand,
    at: Instant,
    tries: i32,
}

impl Probe {
    fn silence(&self) -> f64 {
        self.heard.elapsed().as_secs_f64()
    }
}

#[derive(Default)]
struct Measurements {
    probes: BTreeMap<String, Probe>,
    /// For each node that an errand involves: whose errand it is, and since when. Two at once would spoil each other.
    busy: BTreeMap<String, (String, Instant)>,
}

impl Measurements {
    fn rest(&self, every: f64) -> f64 {
        (every / 10.0).clamp(0.5, LONGEST_REST).max(self.probes.len() as f64 / REPORTS_A_SECOND)
    }

    fn is_there(&self, probe: &Probe) -> bool {
        probe.silence() < 2.0 * self.rest(probe.report.every) + LONGEST_ERRAND.as_secs_f64()
    }

    /// Each with the age of its figure. CPUs are timed when no job would disturb that, or be disturbed; a node that is
    /// never idle is timed once.
    fn errands_due(&self, Probe { report, peers, .. }: &Probe, load: Load) -> Vec<(Errand, f64)> {
        let is_idle = !load.has_jobs && !load.is_half_full;
        let mut errands = Vec::new();
        if is_idle || report.pace.is_none() && !load.is_half_full {
            errands.push((Errand::Pace, report.pace.map(|it| it.age)));
        }
        if is_idle {
            errands.push((Errand::Contention { threads: load.cpus }, report.contention.map(|it| it.age)));
        }
        for (node, peer) in peers.iter().flatten().filter_map(|node| self.probes.get_key_value(node)) {
            let age = report.peers.iter().find(|known| known.node == *node).map(|known| known.age);
            errands.push((Errand::Peer { node: node.clone(), address: peer.report.address }, age));
        }
        let aged = errands.into_iter().map(|(errand, age)| (errand, age.unwrap_or(f64::MAX)));
        aged.filter(|&(_, age)| age >= report.every).collect()
    }

    fn take_report(&mut self, name: String, report: ProbeReport, load: Load) -> ProbeOrders {
        let (every, now) = (report.every, Instant::now());
        let (peers, given) = self.probes.remove(&name).map(|old| (old.peers, old.given)).unwrap_or_default();
        for node in given.last().into_iter().flat_map(|last| involved(&name, &last.errand)) {
            if self.busy.get(node).is_some_and(|(owner, _)| *owner == name) {
                self.busy.remove(node);
            }
        }
        let mut probe = Probe { report, heard: now, peers, given };
        let mut due = self.errands_due(&probe, load);
        probe.given.retain(|given| due.iter().any(|(errand, _)| *errand == given.errand));
        due.retain_mut(|(errand, age)| {
            let Some(given) = probe.given.iter().find(|given| given.errand == *errand) else { return true };
            *age = given.at.elapsed().as_secs_f64();
            *age >= every.min(RETRY_AFTER * 2f64.powi(given.tries - 1))
        });
        // What has waited longest goes first, so that slow or failing errands keep no other out.
        due.sort_by(|a, b| b.1.total_cmp(&a.1));
        let is_free = |node: &str| self.busy.get(node).is_none_or(|(_, since)| since.elapsed() > LONGEST_ERRAND);
        let errand = due.iter().map(|(errand, _)| errand).find(|errand| involved(&name, errand).all(is_free)).cloned();
        for node in errand.iter().flat_map(|errand| involved(&name, errand)) {
            self.busy.insert(node.to_owned(), (name.clone(), now));
        }
        if let Some(errand) = errand.clone() {
            let before = probe.given.extract_if(.., |given| given.errand == errand).next();
            probe.given.push(Given { errand, at: now, tries: before.map_or(1, |it| it.tries.saturating_add(1)) });
        }
        let has_more_to_do = !due.is_empty() || probe.peers.is_none();
        self.probes.insert(name, probe);
        let rest = if has_more_to_do { self.rest(0.0) } else { self.rest(every) };
        ProbeOrders { errand, rest }
    }

    /// Forgets the probes that have gone, and tells the rest whom to measure.
    fn plan(&mut self, topology: &Topology) {
        let patience = |probe: &Probe| (STALE_AFTER * probe.report.every).max(2.0 * self.rest(probe.report.every));
        let gone =
            self.probes.iter().filter(|(name, it)| it.silence() > patience(it) || topology.node_named(name).is_none());
        for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.probes.remove(&name);
        }
        self.busy.retain(|_, (_, since)| since.elapsed() <= LONGEST_ERRAND);
        let present = self.probes.iter().filter(|(_, probe)| self.is_there(probe));
        let names: BTreeMap<NodeId, String> =
            present.filter_map(|(name, _)| Some((topology.node_named(name)?, name.clone()))).collect();
        self.probes.values_mut().for_each(|probe| probe.peers = Some(Vec::new()));
        for [from, to] in topology.samples(names.keys().copied()).into_iter().map(|sample| sample.nodes) {
            let peers = self.probes.get_mut(&names[&to]).and_then(|probe| probe.peers.as_mut());
            peers.into_iter().for_each(|peers| peers.push(names[&from].clone()));
        }
    }

    /// A link's figures go stale. A CPU's hold for as long as its probe reports, since it may never be idle again.
    fn survey(&self, topology: &Topology) -> Survey {
        let mut survey = Survey::default();
        for (to, probe) in self.probes.iter().filter_map(|(name, probe)| Some((topology.node_named(name)?, probe))) {
            let ProbeReport { every, pace, contention, peers, .. } = &probe.report;
            let contention = contention.map(|it| it.value);
            survey.processors.extend(pace.map(|pace| Processor { node: to, pace: pace.value, contention }));
            for peer in peers.iter().filter(|peer| peer.age + probe.silence() <= STALE_AFTER * every) {
                let reading = |from| Reading { from, to, rtt: peer.rtt, bytes_per_second: peer.bandwidth / 8.0 };
                survey.readings.extend(topology.node_named(&peer.node).map(reading));
            }
        }
        survey
    }
}

fn involved<'a>(own: &'a str, errand: &'a Errand) -> impl Iterator<Item = &'a str> {
    [own].into_iter().chain(if let Errand::Peer { node, .. } = errand { Some(&**node) } else { None })
}

pub struct Probes {
    engine: Handle,
    /// That of probes, which serves for nothing else.
    pub token: Option<String>,
    measurements: Mutex<Measurements>,
    news: Notify,
}

impl Probes {
    pub fn new(engine: Handle, token: Option<String>) -> Probes {
        Probes { engine, token, measurements: Mutex::default(), news: Notify::new() }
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
        self.news.notify_one();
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
            // Otherwise the nodes have changed meanwhile, and the next round will do.
            if Arc::ptr_eq(&network, state.scheduler.cell().network()) {
                state.scheduler.set_survey(state.now, survey);
            }
            Ok(())
        });
        set.await
    }

    /// With no probes, it sleeps.
    pub async fn keep_publishing(self: Arc<Self>) {
        loop {
            self.news.notified().await;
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
        let given =
            [("a", IDLE), ("b", IDLE), ("a", IDLE), ("b", IDLE), ("a", BUSY)].map(|(name, load)| next(name, load));
        assert_eq!(given, ["b", "None", "c", "Some(Pace)", "None"]);
    }
}
