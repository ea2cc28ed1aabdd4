//! Attempts whose pace depends on others: those that use the network, or run on a node with `contention`.
//!
//! An attempt fetches, and then computes. Rates hold until anything starts or ends, and are then worked out afresh.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::Cell;
use allot_core::delay::{Demands, Leg};
use allot_core::network::{Speeds, Wire};
use allot_core::{JobId, NodeId, Span, Time};
use rustc_hash::FxHashMap;

use crate::sharing::{self, Flow, Line};

/// A job and the number of an attempt.
pub type Key = (JobId, u32);

/// Less than this many seconds of anything counts as none.
const DUST: f64 = 1e-6;

struct Transfer {
    flow: Flow,
    /// The round trip that passes before bytes move.
    lag: f64,
    bytes: f64,
    rate: f64,
}

impl Transfer {
    fn time_left(&self) -> f64 {
        self.lag + self.bytes / self.rate
    }
}

/// Its figures are for each second of work.
struct Ring {
    flow: Flow,
    bytes: f64,
    round_trips: f64,
}

struct Seat {
    node: NodeId,
    speeds: Speeds,
    /// In thousandths.
    cpu: f64,
}

struct Run {
    seats: Vec<Seat>,
    transfers: Vec<Transfer>,
    ring: Option<Ring>,
    image: Option<String>,
    work: f64,
    progress: Progress,
    /// Seconds for each second of work.
    computing: f64,
    syncing: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When its fetching was over.
    pub began: Time,
    /// Seconds of work.
    pub done: f64,
    /// Seconds of fetching and syncing.
    pub on_network: f64,
}

#[derive(Default)]
pub struct Pace {
    runs: BTreeMap<Key, Run>,
    as_of: Time,
    is_stale: bool,
    /// The nodes that have each image.
    pulled: BTreeSet<(NodeId, String)>,
    /// When the next transfer or run ends.
    next: Option<Time>,
}

fn flow(cell: &Cell, legs: &[Leg], duty: impl Fn(f64) -> f64) -> Flow {
    let network = cell.network();
    let mut wires: Vec<_> = legs.iter().flat_map(|leg| network.wires(leg.from, leg.to, &leg.route)).collect();
    wires.sort_by_key(|&(wire, _)| wire);
    let shares = wires.chunk_by(|a, b| a.0 == b.0).map(|same| same[0].1 / same.len() as f64);
    let most = legs.iter().map(|leg| leg.route.bandwidth).chain(shares).fold(f64::MAX, f64::min);
    let line = |wire| match wire {
        Wire::Between(one, other) => {
            Line::Link([one, other].map(|it| network.topology.name(cell.layout(), it).to_owned()).into())
        }
        port => Line::Port(port),
    };
    Flow { wires: wires.into_iter().map(|(wire, capacity)| (line(wire), capacity)).collect(), most, duty: duty(most) }
}

impl Run {
    fn time_left(&self) -> f64 {
        (self.work - self.progress.done).max(0.0) * (self.computing + self.syncing)
    }
}

impl Pace {
    /// Takes up a job's attempt with so much work to do, unless nothing could slow it.
    pub fn start(&mut self, cell: &Cell, job: JobId, work: Span, now: Time) -> bool {
        let (job, network) = (&cell[job], cell.network());
        let spots = || job.live_workers().map(|(_, worker)| &worker.placement);
        if job.spec.work.is_none() && spots().all(|spot| network.speeds(spot.node).contention == 0.0) {
            return false;
        }
        // What a job does not state, it does not do, whatever the scheduler may assume.
        let sync = job.spec.work.as_ref().and_then(|work| work.sync);
        let demands = Demands { seconds: 1.0, sync, ..Demands::of(network, &job.spec) };
        let nodes: Vec<NodeId> = spots().map(|spot| spot.node).collect();
        self.advance(now);
        let image = demands.image.map(|(name, _)| name.to_owned());
        let lacks_image = |node| image.as_ref().is_some_and(|name| !self.pulled.contains(&(node, name.clone())));
        let tally = Demands::tally(&nodes);
        let legs = tally.iter().flat_map(|&(node, workers)| demands.fetches(node, workers, lacks_image(node)));
        let transfer =
            |leg: Leg| Transfer { flow: flow(cell, &[leg], |_| 1.0), lag: leg.route.rtt, bytes: leg.bytes, rate: 1.0 };
        let transfers: Vec<Transfer> = legs.map(transfer).collect();
        let seat = |spot: &allot_core::job::WorkerPlacement| Seat {
            node: spot.node,
            speeds: *network.speeds(spot.node),
            cpu: job.spec.shape.groups[usize::from(spot.group)].demand.size.cpu as f64,
        };
        let seats: Vec<Seat> = spots().map(seat).collect();
        let computing = seats.iter().map(|seat| 1.0 / seat.speeds.stated).fold(0.0, f64::max);
        let (legs, round_trips) = demands.ring(&nodes);
        let ring = legs.first().map(|&Leg { bytes, .. }| {
            let duty = |rate: f64| (bytes / rate / (bytes / rate + round_trips + computing)).max(DUST);
            Ring { flow: flow(cell, &legs, duty), bytes, round_trips }
        });
        if transfers.is_empty() && ring.is_none() && seats.iter().all(|seat| seat.speeds.contention == 0.0) {
            return false;
        }
        let (work, progress) = (work.as_secs_f64(), Progress { began: now, ..Progress::default() });
        let run = Run { seats, transfers, ring, image, work, progress, computing, syncing: 0.0 };
        self.runs.insert((job.id, job.attempts.last().map_or(0, |attempt| attempt.number)), run);
        self.is_stale = true;
        true
    }

    fn settle_rates(&mut self) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        let flows = self.runs.values().flat_map(|run| {
            let ring = run.ring.iter().filter(|_| run.transfers.is_empty()).map(|ring| &ring.flow);
            run.transfers.iter().map(|transfer| &transfer.flow).chain(ring)
        });
        let mut rates = sharing::rates(&flows.collect::<Vec<_>>()).into_iter();
        let mut busy: FxHashMap<NodeId, f64> = FxHashMap::default();
        for seat in self.runs.values().filter(|run| run.transfers.is_empty()).flat_map(|run| &run.seats) {
            *busy.entry(seat.node).or_default() += seat.cpu;
        }
        let mut soonest = f64::MAX;
        for run in self.runs.values_mut() {
            for (transfer, rate) in run.transfers.iter_mut().zip(&mut rates) {
                transfer.rate = rate;
                soonest = soonest.min(transfer.time_left());
            }
            if run.transfers.is_empty() {
                let time = |Seat { node, speeds, cpu }: &Seat| {
                    (1.0 + speeds.contention * (busy[node] - cpu) / speeds.cpu) / speeds.stated
                };
                run.computing = run.seats.iter().map(time).fold(0.0, f64::max);
                let ring = run.ring.iter().zip(&mut rates).next();
                run.syncing = ring.map_or(0.0, |(ring, rate)| ring.round_trips + ring.bytes / rate);
                soonest = soonest.min(run.time_left());
            }
        }
        let soonest = Span::of_secs_f64((soonest - DUST / 2.0).max(0.0));
        self.next = (!self.runs.is_empty()).then_some(self.as_of + soonest);
    }

    pub fn next_event(&mut self) -> Option<Time> {
        self.settle_rates();
        self.next
    }

    /// To a moment no later than the next event.
    fn advance(&mut self, now: Time) {
        if now > self.as_of {
            self.settle_rates();
            self.pass(now);
        }
    }

    fn pass(&mut self, now: Time) {
        let elapsed = (now - std::mem::replace(&mut self.as_of, now)).as_secs_f64();
        for run in self.runs.values_mut() {
            if run.transfers.is_empty() {
                let done = elapsed / (run.computing + run.syncing);
                run.progress.done += done;
                run.progress.on_network += done * run.syncing;
                continue;
            }
            (run.progress.began, run.progress.on_network) = (now, run.progress.on_network + elapsed);
            run.transfers.retain_mut(|it| {
                (it.lag, it.bytes) = ((it.lag - elapsed).max(0.0), it.bytes - (elapsed - it.lag).max(0.0) * it.rate);
                it.time_left() > DUST
            });
            if let Some(image) = run.image.take_if(|_| run.transfers.is_empty()) {
                self.pulled.extend(run.seats.iter().map(|seat| (seat.node, image.clone())));
            }
        }
    }

    /// Gives up the runs whose work is done by now.
    pub fn finish(&mut self, now: Time) -> Vec<(Key, Progress)> {
        if self.next.take_if(|next| *next <= now).is_none() {
            return Vec::new();
        }
        self.settle_rates();
        self.pass(now);
        (self.is_stale, self.next) = (true, None);
        let is_done = |_: &Key, run: &mut Run| run.transfers.is_empty() && run.time_left() <= DUST;
        self.runs.extract_if(.., is_done).map(|(key, run)| (key, run.progress)).collect()
    }

    pub fn progress(&mut self, key: Key, now: Time) -> Option<Progress> {
        self.runs.contains_key(&key).then(|| self.advance(now))?;
        Some(self.runs[&key].progress)
    }

    /// Gives up a run that is being stopped, with the time that it would still have taken at its present pace.
    pub fn interrupt(&mut self, key: Key, now: Time) -> Option<(Progress, Span)> {
        let progress = self.progress(key, now)?;
        self.is_stale = true;
        Some((progress, Span::of_secs_f64(self.runs.remove(&key)?.time_left())))
    }
}
