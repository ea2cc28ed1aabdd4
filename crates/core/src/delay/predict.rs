//! How long a job would take in a place, and how long it would hold up those that run already. In seconds.

use std::cell::{OnceCell, RefCell};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Demands, Leg};
use crate::cell::{Assignment, AssignmentState, Cell, QueuedJob};
use crate::job::{PlacementCandidate, PlacementDecision};
use crate::network::Wire;
use crate::{NodeId, Span, Time};

const NODES_RECORDED: usize = 8;
/// With more flows than this on a wire, their sum is worth remembering.
const FEW_FLOWS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Delays {
    pub processing: f64,
    pub network: f64,
    /// What sharing the place costs beyond those two.
    pub crowding: f64,
}

impl Delays {
    pub fn own(&self) -> f64 {
        self.processing + self.network
    }

    pub fn total(&self) -> f64 {
        self.own() + self.crowding
    }
}

/// A place that a policy has weighed.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// For the next worker, and perhaps for those after it.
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

/// How long some transfers take, and how much later others' end for them.
#[derive(Clone, Copy, Default)]
struct Crossing {
    seconds: f64,
    harm: f64,
}

pub struct Predictor<'a> {
    pub cell: &'a Cell,
    pub job: QueuedJob<'a>,
    pub now: Time,
    pub demands: Demands<'a>,
    /// Of its largest worker, in thousandths.
    cpu: f64,
    uses_gpus: bool,
    overlaps: RefCell<FxHashMap<(Wire, u64), f64>>,
    /// By site, without the image and with it.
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

    /// Probes time CPUs, which say little of a GPU job's pace.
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

    /// For one worker, with nothing else going on.
    pub fn alone(&self, node: NodeId) -> Delays {
        let legs = self.demands.fetches(node, 1, self.lacks_image(node));
        let network = legs.map(|leg| leg.route.rtt + leg.bytes / leg.route.bandwidth).fold(0.0, f64::max);
        Delays { processing: self.demands.seconds / self.speed(node), network, crowding: 0.0 }
    }

    /// What one worker's fetching costs itself and others, at least. It is worked out once for a whole rack, and is
    /// `None` where nodes differ by more than their ports.
    fn remote_fetch(&self, node: NodeId) -> Option<f64> {
        let (network, pulls_image) = (self.demands.network, self.lacks_image(node));
        let (site, topology) = (network.stand_in(node)?, &network.topology);
        let known = self.remote_fetches.get_or_init(|| vec![Default::default(); topology.group_count()]);
        *known[site.index() - topology.outside().index()][usize::from(pulls_image)].get_or_init(|| {
            let sources =
                self.demands.inputs.iter().map(|input| input.0).chain(pulls_image.then_some(network.registry));
            let is_remote = sources.flat_map(|source| topology.chain(source).sites()).all(|around| around != site);
            let fetch = is_remote.then(|| self.cross(self.demands.fetches(site, 1, pulls_image), true))?;
            Some(fetch.seconds + fetch.harm)
        })
    }

    /// Whether the total for one worker that starts `after` so long could be below a bound. Each step costs more than
    /// the one before.
    pub fn could_beat(&self, node: NodeId, after: f64, bound: f64) -> bool {
        let processing = self.demands.seconds / self.speed(node);
        processing < bound && {
            let fetch = self.remote_fetch(node).unwrap_or_else(|| self.alone(node).network);
            processing + fetch < bound && {
                let (processing, harm) = self.compute(node, 1, after);
                processing + fetch + harm < bound
            }
        }
    }

    /// Near that total, and quicker to find.
    pub fn estimate(&self, node: NodeId, after: f64) -> f64 {
        let Some(fetch) = self.remote_fetch(node) else { return self.delays(&[node], after).total() };
        let (processing, harm) = self.compute(node, 1, after);
        processing + fetch + harm
    }

    /// How much longer a worker is expected to keep its room. One that is overdue is given as long again as it is late.
    pub fn time_left(&self, hold: &Assignment) -> f64 {
        match hold.state {
            AssignmentState::Stopping => 0.0,
            _ if hold.expected == Time::NEVER => f64::INFINITY,
            _ => (hold.expected - self.now).max(self.now - hold.expected).min(hold.until - self.now).as_secs_f64(),
        }
    }

    pub fn overlap(&self, wire: (Wire, f64), bytes: f64) -> f64 {
        let (traffic, now) = (self.cell.traffic(), self.now);
        match traffic.flow_count(wire.0) {
            0 => 0.0,
            1..=FEW_FLOWS => traffic.overlap(wire, bytes, now),
            _ => {
                let mut known = self.overlaps.borrow_mut();
                *known.entry((wire.0, bytes.to_bits())).or_insert_with(|| traffic.overlap(wire, bytes, now))
            }
        }
    }

    /// They go all at once, and the most crowded wire or the slowest route decides when the last is over.
    fn cross(&self, legs: impl Iterator<Item = Leg>, counts_rtt: bool) -> Crossing {
        let mut loads: SmallVec<[(Wire, f64, f64, f64); 6]> = SmallVec::new();
        let mut crossing = Crossing::default();
        for Leg { from, to, bytes, route } in legs {
            let rtt = if counts_rtt { route.rtt } else { 0.0 };
            crossing.seconds = crossing.seconds.max(rtt + bytes / route.bandwidth);
            loads.extend(
                self.cell.network().wires(from, to, &route).map(|(wire, capacity)| (wire, capacity, bytes, rtt)),
            );
        }
        loads.sort_by_key(|&(wire, ..)| wire);
        for same in loads.chunk_by(|a, b| a.0 == b.0) {
            let ((wire, capacity, _, rtt), bytes) = (same[0], same.iter().map(|load| load.2).sum());
            let overlap = self.overlap((wire, capacity), bytes);
            crossing.seconds = crossing.seconds.max(rtt + (bytes + overlap) / capacity);
            crossing.harm = crossing.harm.max(overlap / capacity);
        }
        crossing
    }

    /// For so many workers that start on a node `after` so long: their time, and the harm to others there.
    fn compute(&self, node: NodeId, workers: usize, after: f64) -> (f64, f64) {
        let (contention, alone) = (self.contention(node), self.demands.seconds / self.speed(node));
        if contention == 0.0 {
            return (alone, 0.0);
        }
        let drag = contention / self.cell.network().speeds(node).cpu;
        let others_pods = self.cell.status(node).outside.as_ref().map_or(0, |outside| outside.size.cpu);
        let (mut beside, mut shared) = ((self.cpu * (workers - 1) as f64 + others_pods as f64) * alone, 0.0);
        for holds in self.cell.assignments(node).chunk_by(|a, b| a.job == b.job).filter(|it| it[0].job != self.job.id) {
            let together = (self.time_left(&holds[0]) - after).clamp(0.0, alone);
            beside += together * holds.iter().map(|hold| hold.demand.size.cpu as f64).sum::<f64>();
            shared += together;
        }
        (alone + drag * beside, drag * self.cpu * workers as f64 * shared)
    }

    /// How much longer a worker takes on a node for each second of its time that it shares with one like itself.
    pub fn drag(&self, node: NodeId) -> f64 {
        self.contention(node) * self.cpu / self.cell.network().speeds(node).cpu
    }

    /// The delays, and the part of them that passes before computing begins.
    fn foresee(&self, tally: &[(NodeId, usize)], ring: &[NodeId], after: f64) -> (Delays, f64) {
        let legs =
            tally.iter().flat_map(|&(node, workers)| self.demands.fetches(node, workers, self.lacks_image(node)));
        let fetch = self.cross(legs, true);
        let mut delays = Delays { processing: 0.0, network: fetch.seconds, crowding: fetch.harm };
        for &(node, workers) in tally {
            let (processing, harm) = self.compute(node, workers, after);
            (delays.processing, delays.crowding) = (delays.processing.max(processing), delays.crowding + harm);
        }
        if tally.len() > 1 {
            let (legs, round_trips) = self.demands.ring(ring);
            let sync = self.cross(legs.into_iter(), false);
            (delays.network, delays.crowding) =
                (delays.network + round_trips + sync.seconds, delays.crowding + sync.harm);
        }
        (delays, fetch.seconds)
    }

    /// For workers on these nodes, in their order, that start `after` so long.
    pub fn delays(&self, nodes: &[NodeId], after: f64) -> Delays {
        match nodes {
            &[node] => self.foresee(&[(node, 1)], nodes, after).0,
            _ => self.foresee(&Demands::tally(nodes), nodes, after).0,
        }
    }

    /// What to keep of a start on these nodes. `choices` are those that its queue's policy weighed, if it did.
    pub fn decision(&self, nodes: &[NodeId], choices: &[Choice]) -> PlacementDecision {
        let (delays, fetch) = self.foresee(&Demands::tally(nodes), nodes, 0.0);
        let unweighed = choices.is_empty().then(|| Choice { nodes: nodes.to_vec(), delays, score: None });
        PlacementDecision {
            policy: unweighed.is_none().then(|| self.cell.layout().placement(self.job.queue).to_owned()),
            places: choices.iter().chain(&unweighed).map(Choice::record).collect(),
            pulls_image: nodes.iter().any(|&node| self.lacks_image(node)),
            fetched_in: Span::of_secs_f64(fetch),
            done_in: Span::of_secs_f64(delays.own()),
        }
    }
}
