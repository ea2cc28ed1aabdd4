//! Predicts how long a job would take in a place, and how much it would delay running jobs. Times are in seconds.

use std::cell::{OnceCell, RefCell};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Demands, Leg};
use crate::cell::{Assignment, AssignmentState, Cell, QueuedJob};
use crate::job::{PlacementCandidate, PlacementDecision};
use crate::network::Wire;
use crate::{NodeId, Span, Time};

const NODES_RECORDED: usize = 8;
/// With more flows than this on a wire, their sum is worth caching.
const FEW_FLOWS: usize = 8;

/// The predicted cost of a placement, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Delays {
    pub processing: f64,
    pub network: f64,
    /// What sharing the place with other jobs costs, beyond `processing` and `network`.
    pub crowding: f64,
}

impl Delays {
    /// Returns the job's own time, without crowding.
    pub fn own(&self) -> f64 {
        self.processing + self.network
    }

    pub fn total(&self) -> f64 {
        self.own() + self.crowding
    }
}

/// A place that a policy has scored.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The node for the next worker, and perhaps the nodes for the workers after it.
    pub nodes: Vec<NodeId>,
    pub delays: Delays,
    pub score: Option<f64>,
}

impl Choice {
    fn record(&self) -> PlacementCandidate {
        let nodes = Demands::tally(&self.nodes);
        let micros = |seconds: f64| (seconds * 1e6).round() as u64;
        PlacementCandidate {
            node_count: nodes.len() as u32,
            nodes: nodes.into_iter().map(|(node, _)| node).take(NODES_RECORDED).collect(),
            processing: micros(self.delays.processing),
            network: micros(self.delays.network),
            crowding: micros(self.delays.crowding),
            score: self.score.map(micros),
        }
    }
}

/// How long some transfers take, and how much they delay the transfers of other jobs.
#[derive(Clone, Copy, Default)]
struct TransferCost {
    seconds: f64,
    delay_to_others: f64,
}

/// Predicts one queued job's delays on any nodes of a cell.
pub struct Predictor<'a> {
    pub cell: &'a Cell,
    pub job: QueuedJob<'a>,
    pub now: Time,
    pub demands: Demands<'a>,
    /// The CPU request of the job's largest worker, in thousandths.
    cpu: f64,
    uses_gpus: bool,
    overlaps: RefCell<FxHashMap<(Wire, u64), f64>>,
    /// The cached results of `remote_fetch` for each site, without the image and with it.
    remote_fetches: OnceCell<Vec<[OnceCell<Option<f64>>; 2]>>,
}

impl<'a> Predictor<'a> {
    pub fn new(cell: &'a Cell, job: QueuedJob<'a>, now: Time) -> Predictor<'a> {
        let spec = &job.job.spec;
        Predictor {
            cell,
            job,
            now,
            demands: Demands::of(cell.network(), spec),
            cpu: spec.shape.groups[0].demand.size.cpu as f64,
            uses_gpus: spec.shape.total().gpu > 0,
            overlaps: RefCell::default(),
            remote_fetches: OnceCell::new(),
        }
    }

    /// Returns a node's speed for this job. Probes time only CPUs, so a GPU job uses the declared speed.
    pub fn speed(&self, node: NodeId) -> f64 {
        let speeds = self.cell.network().speeds(node);
        speeds.measured.filter(|_| !self.uses_gpus).unwrap_or(speeds.stated)
    }

    pub fn contention(&self, node: NodeId) -> f64 {
        let speeds = self.cell.network().speeds(node);
        speeds.measured_contention.filter(|_| !self.uses_gpus).unwrap_or(speeds.contention)
    }

    pub fn lacks_image(&self, node: NodeId) -> bool {
        self.demands.image.is_some_and(|(name, _)| !self.cell.status(node).images.iter().any(|known| known == name))
    }

    /// Returns the delays of one worker on a node, with nothing else going on.
    pub fn alone(&self, node: NodeId) -> Delays {
        let legs = self.demands.fetches(node, 1, self.lacks_image(node));
        let network = legs.map(|leg| leg.route.rtt + leg.bytes / leg.route.bandwidth).fold(0.0, f64::max);
        Delays { processing: self.demands.seconds / self.speed(node), network, crowding: 0.0 }
    }

    /// Returns a lower bound on what one worker's fetches cost it and others. It is computed once for a whole rack, and
    /// is `None` where the rack's nodes differ by more than their ports.
    fn remote_fetch(&self, node: NodeId) -> Option<f64> {
        let network = self.demands.network;
        let pulls_image = self.lacks_image(node);
        let site = network.stand_in(node)?;
        let topology = &network.topology;
        let known = self.remote_fetches.get_or_init(|| vec![Default::default(); topology.group_count()]);
        *known[site.index() - topology.outside().index()][usize::from(pulls_image)].get_or_init(|| {
            let sources =
                self.demands.inputs.iter().map(|input| input.0).chain(pulls_image.then_some(network.registry));
            let is_remote = sources.flat_map(|source| topology.chain(source).sites()).all(|around| around != site);
            let fetch = is_remote.then(|| self.transfer_cost(self.demands.fetches(site, 1, pulls_image), true))?;
            Some(fetch.seconds + fetch.delay_to_others)
        })
    }

    /// Whether the total delay of one worker that starts in `after` seconds could be below `bound`. The cheapest checks
    /// come first.
    pub fn could_beat(&self, node: NodeId, after: f64, bound: f64) -> bool {
        let processing = self.demands.seconds / self.speed(node);
        processing < bound && {
            let fetch = self.remote_fetch(node).unwrap_or_else(|| self.alone(node).network);
            processing + fetch < bound && {
                let (processing, delay_to_others) = self.compute(node, 1, after);
                processing + fetch + delay_to_others < bound
            }
        }
    }

    /// Returns a quick approximation of the total delay of one worker that starts in `after` seconds.
    pub fn estimate(&self, node: NodeId, after: f64) -> f64 {
        let Some(fetch) = self.remote_fetch(node) else { return self.delays(&[node], after).total() };
        let (processing, delay_to_others) = self.compute(node, 1, after);
        processing + fetch + delay_to_others
    }

    /// Returns how much longer a worker is expected to keep its room. An overdue worker is expected to need as long
    /// again as it is late.
    pub fn time_left(&self, assignment: &Assignment) -> f64 {
        match assignment.state {
            AssignmentState::Stopping => 0.0,
            _ if assignment.expected == Time::NEVER => f64::INFINITY,
            _ => (assignment.expected - self.now)
                .max(self.now - assignment.expected)
                .min(assignment.until - self.now)
                .as_secs_f64(),
        }
    }

    /// Returns [`Traffic::overlap`](super::Traffic::overlap), cached for busy wires.
    pub fn overlap(&self, wire: (Wire, f64), bytes: f64) -> f64 {
        let traffic = self.cell.traffic();
        let now = self.now;
        match traffic.flow_count(wire.0) {
            0 => 0.0,
            1..=FEW_FLOWS => traffic.overlap(wire, bytes, now),
            _ => {
                let mut known = self.overlaps.borrow_mut();
                *known.entry((wire.0, bytes.to_bits())).or_insert_with(|| traffic.overlap(wire, bytes, now))
            }
        }
    }

    /// Returns the cost of transfers that all run at once. The most crowded wire or the slowest route decides when the
    /// last one ends.
    fn transfer_cost(&self, legs: impl Iterator<Item = Leg>, counts_rtt: bool) -> TransferCost {
        let mut loads: SmallVec<[(Wire, f64, f64, f64); 6]> = SmallVec::new();
        let mut cost = TransferCost::default();
        for Leg { from, to, bytes, route } in legs {
            let rtt = if counts_rtt { route.rtt } else { 0.0 };
            cost.seconds = cost.seconds.max(rtt + bytes / route.bandwidth);
            loads.extend(
                self.cell.network().wires(from, to, &route).map(|(wire, capacity)| (wire, capacity, bytes, rtt)),
            );
        }
        loads.sort_by_key(|&(wire, ..)| wire);
        for same in loads.chunk_by(|a, b| a.0 == b.0) {
            let (wire, capacity, _, rtt) = same[0];
            let bytes = same.iter().map(|load| load.2).sum();
            let overlap = self.overlap((wire, capacity), bytes);
            cost.seconds = cost.seconds.max(rtt + (bytes + overlap) / capacity);
            cost.delay_to_others = cost.delay_to_others.max(overlap / capacity);
        }
        cost
    }

    /// Returns the processing time of `workers` workers that start on a node in `after` seconds, and the delay that
    /// they cause to other jobs there.
    fn compute(&self, node: NodeId, workers: usize, after: f64) -> (f64, f64) {
        let contention = self.contention(node);
        let alone = self.demands.seconds / self.speed(node);
        if contention == 0.0 {
            return (alone, 0.0);
        }
        let drag = contention / self.cell.network().speeds(node).cpu;
        let external_cpu = self.cell.status(node).outside.as_ref().map_or(0, |outside| outside.size.cpu);
        let mut neighbor_cpu_time = (self.cpu * (workers - 1) as f64 + external_cpu as f64) * alone;
        let mut shared_time = 0.0;
        let by_job = self.cell.assignments(node).chunk_by(|a, b| a.job == b.job);
        for assignments in by_job.filter(|assignments| assignments[0].job != self.job.id) {
            let together = (self.time_left(&assignments[0]) - after).clamp(0.0, alone);
            neighbor_cpu_time +=
                together * assignments.iter().map(|assignment| assignment.demand.size.cpu as f64).sum::<f64>();
            shared_time += together;
        }
        (alone + drag * neighbor_cpu_time, drag * self.cpu * workers as f64 * shared_time)
    }

    /// Returns how much longer a worker takes for each second that it shares a node with an identical worker.
    pub fn drag(&self, node: NodeId) -> f64 {
        self.contention(node) * self.cpu / self.cell.network().speeds(node).cpu
    }

    /// Returns the delays, and the time spent fetching before computing begins.
    fn predict(&self, tally: &[(NodeId, usize)], ring: &[NodeId], after: f64) -> (Delays, f64) {
        let legs =
            tally.iter().flat_map(|&(node, workers)| self.demands.fetches(node, workers, self.lacks_image(node)));
        let fetch = self.transfer_cost(legs, true);
        let mut delays = Delays { processing: 0.0, network: fetch.seconds, crowding: fetch.delay_to_others };
        for &(node, workers) in tally {
            let (processing, delay_to_others) = self.compute(node, workers, after);
            delays.processing = delays.processing.max(processing);
            delays.crowding += delay_to_others;
        }
        if tally.len() > 1 {
            let (legs, round_trips) = self.demands.ring(ring);
            let sync = self.transfer_cost(legs.into_iter(), false);
            delays.network = delays.network + round_trips + sync.seconds;
            delays.crowding += sync.delay_to_others;
        }
        (delays, fetch.seconds)
    }

    /// Returns the delays of workers that start in `after` seconds on these nodes, which are in worker order.
    pub fn delays(&self, nodes: &[NodeId], after: f64) -> Delays {
        match nodes {
            &[node] => self.predict(&[(node, 1)], nodes, after).0,
            _ => self.predict(&Demands::tally(nodes), nodes, after).0,
        }
    }

    /// Returns the record to keep of a start on these nodes. `choices` are the places that the policy scored, if any.
    pub fn decision(&self, nodes: &[NodeId], choices: &[Choice]) -> PlacementDecision {
        let (delays, fetch) = self.predict(&Demands::tally(nodes), nodes, 0.0);
        let unscored = choices.is_empty().then(|| Choice { nodes: nodes.to_vec(), delays, score: None });
        PlacementDecision {
            policy: unscored.is_none().then(|| self.cell.layout().placement(self.job.queue).to_owned()),
            places: choices.iter().chain(&unscored).map(Choice::record).collect(),
            pulls_image: nodes.iter().any(|&node| self.lacks_image(node)),
            fetched_in: Span::of_secs_f64(fetch),
            done_in: Span::of_secs_f64(delays.own()),
        }
    }
}
