//! The transfers that a placement causes, and an index of those that running jobs are thought to be making.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::job::{Job, JobSpec, Sync};
use crate::network::{Network, Route, Site, Wire};
use crate::{JobId, NodeId, Span, Time};

/// The run time assumed for a job that sets neither an expected duration nor a time limit.
const DEFAULT_WORK: Span = Span::secs(600);
/// The synchronization assumed for a gang that declares none, so that it is placed close together.
const DEFAULT_SYNC: Sync = Sync { bytes: 100_000_000, every: Span::secs(1) };

/// One transfer between two sites.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    pub from: Site,
    pub to: Site,
    pub bytes: f64,
    pub route: Route,
}

/// A job's work in seconds and bytes, with its site names resolved.
pub struct Demands<'a> {
    pub network: &'a Network,
    /// The run time at speed 1.
    pub seconds: f64,
    /// The bytes that each worker fetches from each site, largest first.
    pub inputs: Vec<(Site, f64)>,
    pub image: Option<(&'a str, f64)>,
    pub sync: Option<Sync>,
}

impl<'a> Demands<'a> {
    pub fn of(network: &'a Network, spec: &'a JobSpec) -> Demands<'a> {
        let work = spec.work.as_deref();
        let workers = f64::from(spec.shape.workers());
        let mut inputs: BTreeMap<Site, f64> = BTreeMap::new();
        for (at, bytes) in work.iter().flat_map(|work| &work.inputs).filter(|(_, bytes)| *bytes > 0) {
            *inputs.entry(network.site(at)).or_default() += *bytes as f64 / workers;
        }
        let mut inputs: Vec<(Site, f64)> = inputs.into_iter().collect();
        inputs.sort_by(|a, b| b.1.total_cmp(&a.1));
        Demands {
            network,
            seconds: spec.expected_work().unwrap_or(DEFAULT_WORK).as_secs_f64(),
            inputs,
            image: work.and_then(|work| work.image.as_ref()).map(|(name, bytes)| (&**name, *bytes as f64)),
            sync: Some(work.and_then(|work| work.sync).unwrap_or(DEFAULT_SYNC)),
        }
    }

    pub fn leg(&self, from: Site, to: impl Into<Site>, bytes: f64) -> Option<Leg> {
        let to = to.into();
        Some(Leg { from, to, bytes, route: self.network.route(from, to)? })
    }

    /// Returns the transfers that `workers` workers on one node make before they compute.
    pub fn fetches(
        &self,
        node: impl Into<Site> + Copy,
        workers: usize,
        pulls_image: bool,
    ) -> impl Iterator<Item = Leg> {
        let inputs = self.inputs.iter().map(move |&(site, bytes)| (site, bytes * workers as f64));
        let image = self.image.filter(|_| pulls_image).map(|(_, bytes)| (self.network.registry, bytes));
        inputs.chain(image).filter_map(move |(site, bytes)| self.leg(site, node, bytes))
    }

    /// Returns the transfers around a gang's ring over its whole run, and the time that round trips add. `nodes` are in
    /// worker order.
    pub fn ring(&self, nodes: &[NodeId]) -> (Vec<Leg>, f64) {
        let Some(sync) = self.sync.filter(|sync| sync.bytes > 0 && nodes.len() > 1) else { return (Vec::new(), 0.0) };
        let edges = nodes.iter().zip(nodes.iter().cycle().skip(1));
        let mut legs: Vec<Leg> = edges.filter_map(|(&from, &to)| self.leg(from.into(), to, 0.0)).collect();
        // An all-reduce over n hops passes an nth of the bytes along each, 2(n - 1) times.
        let hops = legs.len() as f64;
        let passes = 2.0 * (hops - 1.0) * self.seconds / sync.every.as_secs_f64();
        for leg in &mut legs {
            leg.bytes = passes * sync.bytes as f64 / hops;
        }
        let longest_rtt = legs.iter().map(|leg| leg.route.rtt).fold(0.0, f64::max);
        (legs, passes.max(0.0) * longest_rtt / 2.0)
    }

    /// Returns each node of a placement with its number of workers, sorted by node.
    pub fn tally(nodes: &[NodeId]) -> Vec<(NodeId, usize)> {
        let mut nodes = nodes.to_vec();
        nodes.sort_unstable();
        nodes.chunk_by(|a, b| a == b).map(|same| (same[0], same.len())).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Flow {
    since: Time,
    bytes: u64,
}

/// The transfers of running jobs. No worker reports its transfers, so these are the predictions from each job's start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    /// The flows on each wire, keyed by end time, job, and whether the flow belongs to a ring.
    flows: FxHashMap<Wire, BTreeMap<(Time, JobId, bool), Flow>>,
    /// The bytes of input that running jobs have in each locality.
    inputs: FxHashMap<Site, u128>,
}

impl Traffic {
    /// Adds the transfers of a job's open attempt, or removes them if `present` is false.
    pub(crate) fn record(&mut self, network: &Network, job: &Job, present: bool) {
        let Some(attempt) = job.attempt() else { return };
        let Some(decision) = &attempt.decision else { return };
        let demands = Demands::of(network, &job.spec);
        for (at, bytes) in job.spec.work.iter().flat_map(|work| &work.inputs) {
            let locality = network.topology.locality(network.site(at));
            let before = self.inputs.remove(&locality).unwrap_or(0);
            let bytes = u128::from(*bytes);
            let after = if present { before + bytes } else { before - bytes };
            if after > 0 {
                self.inputs.insert(locality, after);
            }
        }
        let nodes: Vec<NodeId> = attempt.workers.iter().map(|worker| worker.placement.node).collect();
        let tally = Demands::tally(&nodes);
        let fetches = tally.iter().flat_map(|&(node, workers)| demands.fetches(node, workers, decision.pulls_image));
        let ring = demands.ring(&nodes).0.into_iter().map(|leg| (leg, decision.done_in, true));
        for (leg, lasts, is_ring) in fetches.map(|leg| (leg, decision.fetched_in, false)).chain(ring) {
            let key = (attempt.started + lasts, job.id, is_ring);
            for (wire, _) in network.wires(leg.from, leg.to, &leg.route) {
                let flows = self.flows.entry(wire).or_default();
                if present {
                    let flow = flows.entry(key).or_insert(Flow { since: attempt.started, bytes: 0 });
                    flow.bytes = flow.bytes.saturating_add(leg.bytes as u64);
                } else {
                    flows.remove(&key);
                    if flows.is_empty() {
                        self.flows.remove(&wire);
                    }
                }
            }
        }
    }

    pub fn inputs_at(&self, locality: Site) -> f64 {
        self.inputs.get(&locality).map_or(0.0, |&bytes| bytes as f64)
    }

    pub fn flow_count(&self, wire: Wire) -> usize {
        self.flows.get(&wire).map_or(0, BTreeMap::len)
    }

    /// Returns how many bytes of other flows would cross a wire while a new flow sent `bytes`, with all sharing it
    /// equally. The flows that delay the new one are delayed by as many of its bytes.
    pub fn overlap(&self, (wire, capacity): (Wire, f64), bytes: f64, now: Time) -> f64 {
        let Some(flows) = self.flows.get(&wire) else { return 0.0 };
        let overlap = |(&(until, _, is_ring), flow): (&(Time, JobId, bool), &Flow)| {
            let rate = flow.bytes as f64 / (until - flow.since).as_secs_f64().max(1e-3);
            // A ring is silent while its workers compute.
            let duty_cycle = if is_ring { (rate / capacity).min(1.0) } else { 1.0 };
            (rate * (until - now).as_secs_f64()).min(bytes * duty_cycle)
        };
        flows.range((now + Span(1), JobId(0), false)..).map(overlap).sum()
    }
}
