//! Models attempts whose speed depends on others: those that use the network, or run on a node with `contention`.
//!
//! An attempt fetches its data and then computes. Rates are recomputed whenever anything starts or ends.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::Cell;
use allot_core::delay::{Demands, Leg};
use allot_core::network::{Speeds, Wire};
use allot_core::{JobId, NodeId, Span, Time};
use rustc_hash::FxHashMap;

use crate::sharing::{self, Flow, WireKey};

/// A job and the number of one of its attempts.
pub type Key = (JobId, u32);

/// A time shorter than this many seconds counts as zero.
const EPSILON: f64 = 1e-6;

struct Transfer {
    flow: Flow,
    /// The seconds left of the round trip that passes before any bytes move.
    latency: f64,
    bytes: f64,
    rate: f64,
}

impl Transfer {
    fn time_left(&self) -> f64 {
        self.latency + self.bytes / self.rate
    }
}

/// The ring over which a gang's workers sync. Its figures are per second of work.
struct Ring {
    flow: Flow,
    bytes: f64,
    round_trips: f64,
}

struct Worker {
    node: NodeId,
    speeds: Speeds,
    /// The worker's CPU request, in thousandths.
    cpu: f64,
}

/// An attempt whose speed is being modelled.
struct Run {
    workers: Vec<Worker>,
    transfers: Vec<Transfer>,
    ring: Option<Ring>,
    image: Option<String>,
    work: f64,
    progress: Progress,
    /// The seconds spent computing, and syncing, per second of work.
    computing: f64,
    syncing: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When the attempt finished fetching.
    pub began: Time,
    /// The seconds of work done so far.
    pub done: f64,
    /// The seconds spent fetching and syncing so far.
    pub on_network: f64,
}

/// Tracks the progress of all attempts whose speed can change while they run.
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

/// Builds one flow over all of `legs`. `duty` maps its top rate to the fraction of time in which it sends.
fn flow(cell: &Cell, legs: &[Leg], duty: impl Fn(f64) -> f64) -> Flow {
    let network = cell.network();
    let mut wires: Vec<_> = legs.iter().flat_map(|leg| network.wires(leg.from, leg.to, &leg.route)).collect();
    wires.sort_by_key(|&(wire, _)| wire);
    let shares = wires.chunk_by(|a, b| a.0 == b.0).map(|same| same[0].1 / same.len() as f64);
    let max_rate = legs.iter().map(|leg| leg.route.bandwidth).chain(shares).fold(f64::MAX, f64::min);
    let key_of = |wire| match wire {
        Wire::Between(one, other) => {
            WireKey::Link([one, other].map(|site| network.topology.name(cell.layout(), site).to_owned()).into())
        }
        port => WireKey::Port(port),
    };
    Flow {
        wires: wires.into_iter().map(|(wire, capacity)| (key_of(wire), capacity)).collect(),
        max_rate,
        duty: duty(max_rate),
    }
}

impl Run {
    fn time_left(&self) -> f64 {
        (self.work - self.progress.done).max(0.0) * (self.computing + self.syncing)
    }
}

impl Pace {
    /// Starts tracking a job's attempt with `work` left to do. Returns false, and does not track it, if nothing could
    /// slow it.
    pub fn start(&mut self, cell: &Cell, job: JobId, work: Span, now: Time) -> bool {
        let job = &cell[job];
        let network = cell.network();
        let placements = || job.live_workers().map(|(_, worker)| &worker.placement);
        if job.spec.work.is_none() && placements().all(|placement| network.speeds(placement.node).contention == 0.0) {
            return false;
        }
        // A job syncs only if its spec says so, whatever the scheduler may assume.
        let sync = job.spec.work.as_ref().and_then(|work| work.sync);
        let demands = Demands { seconds: 1.0, sync, ..Demands::of(network, &job.spec) };
        let nodes: Vec<NodeId> = placements().map(|placement| placement.node).collect();
        self.advance(now);
        let image = demands.image.map(|(name, _)| name.to_owned());
        let lacks_image = |node| image.as_ref().is_some_and(|name| !self.pulled.contains(&(node, name.clone())));
        let tally = Demands::tally(&nodes);
        let legs = tally.iter().flat_map(|&(node, workers)| demands.fetches(node, workers, lacks_image(node)));
        let transfer = |leg: Leg| Transfer {
            flow: flow(cell, &[leg], |_| 1.0),
            latency: leg.route.rtt,
            bytes: leg.bytes,
            rate: 1.0,
        };
        let transfers: Vec<Transfer> = legs.map(transfer).collect();
        let worker = |placement: &allot_core::job::WorkerPlacement| Worker {
            node: placement.node,
            speeds: *network.speeds(placement.node),
            cpu: job.spec.shape.groups[usize::from(placement.group)].demand.size.cpu as f64,
        };
        let workers: Vec<Worker> = placements().map(worker).collect();
        let computing = workers.iter().map(|worker| 1.0 / worker.speeds.stated).fold(0.0, f64::max);
        let (legs, round_trips) = demands.ring(&nodes);
        let ring = legs.first().map(|&Leg { bytes, .. }| {
            let duty = |rate: f64| (bytes / rate / (bytes / rate + round_trips + computing)).max(EPSILON);
            Ring { flow: flow(cell, &legs, duty), bytes, round_trips }
        });
        if transfers.is_empty() && ring.is_none() && workers.iter().all(|worker| worker.speeds.contention == 0.0) {
            return false;
        }
        let work = work.as_secs_f64();
        let progress = Progress { began: now, ..Progress::default() };
        let run = Run { workers, transfers, ring, image, work, progress, computing, syncing: 0.0 };
        self.runs.insert((job.id, job.attempts.last().map_or(0, |attempt| attempt.number)), run);
        self.is_stale = true;
        true
    }

    /// Recomputes every rate and the time of the next event, if anything has changed.
    fn update_rates(&mut self) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        let flows = self.runs.values().flat_map(|run| {
            let ring = run.ring.iter().filter(|_| run.transfers.is_empty()).map(|ring| &ring.flow);
            run.transfers.iter().map(|transfer| &transfer.flow).chain(ring)
        });
        let mut rates = sharing::rates(&flows.collect::<Vec<_>>()).into_iter();
        let mut busy: FxHashMap<NodeId, f64> = FxHashMap::default();
        for worker in self.runs.values().filter(|run| run.transfers.is_empty()).flat_map(|run| &run.workers) {
            *busy.entry(worker.node).or_default() += worker.cpu;
        }
        let mut soonest = f64::MAX;
        for run in self.runs.values_mut() {
            for (transfer, rate) in run.transfers.iter_mut().zip(&mut rates) {
                transfer.rate = rate;
                soonest = soonest.min(transfer.time_left());
            }
            if run.transfers.is_empty() {
                let time = |Worker { node, speeds, cpu }: &Worker| {
                    (1.0 + speeds.contention * (busy[node] - cpu) / speeds.cpu) / speeds.stated
                };
                run.computing = run.workers.iter().map(time).fold(0.0, f64::max);
                let ring = run.ring.iter().zip(&mut rates).next();
                run.syncing = ring.map_or(0.0, |(ring, rate)| ring.round_trips + ring.bytes / rate);
                soonest = soonest.min(run.time_left());
            }
        }
        let soonest = Span::of_secs_f64((soonest - EPSILON / 2.0).max(0.0));
        self.next = (!self.runs.is_empty()).then_some(self.as_of + soonest);
    }

    pub fn next_event(&mut self) -> Option<Time> {
        self.update_rates();
        self.next
    }

    /// Advances to `now`, which must be no later than the next event.
    fn advance(&mut self, now: Time) {
        if now > self.as_of {
            self.update_rates();
            self.apply_elapsed(now);
        }
    }

    fn apply_elapsed(&mut self, now: Time) {
        let elapsed = (now - std::mem::replace(&mut self.as_of, now)).as_secs_f64();
        for run in self.runs.values_mut() {
            if run.transfers.is_empty() {
                let done = elapsed / (run.computing + run.syncing);
                run.progress.done += done;
                run.progress.on_network += done * run.syncing;
                continue;
            }
            run.progress.began = now;
            run.progress.on_network += elapsed;
            run.transfers.retain_mut(|transfer| {
                transfer.bytes -= (elapsed - transfer.latency).max(0.0) * transfer.rate;
                transfer.latency = (transfer.latency - elapsed).max(0.0);
                transfer.time_left() > EPSILON
            });
            if let Some(image) = run.image.take_if(|_| run.transfers.is_empty()) {
                self.pulled.extend(run.workers.iter().map(|worker| (worker.node, image.clone())));
            }
        }
    }

    /// Removes and returns the runs whose work is done by `now`.
    pub fn finish(&mut self, now: Time) -> Vec<(Key, Progress)> {
        if self.next.take_if(|next| *next <= now).is_none() {
            return Vec::new();
        }
        self.update_rates();
        self.apply_elapsed(now);
        self.is_stale = true;
        self.next = None;
        let is_done = |_: &Key, run: &mut Run| run.transfers.is_empty() && run.time_left() <= EPSILON;
        self.runs.extract_if(.., is_done).map(|(key, run)| (key, run.progress)).collect()
    }

    pub fn progress(&mut self, key: Key, now: Time) -> Option<Progress> {
        if !self.runs.contains_key(&key) {
            return None;
        }
        self.advance(now);
        Some(self.runs[&key].progress)
    }

    /// Removes a run that is being stopped. Returns its progress and the time it still needed at its current speed.
    pub fn interrupt(&mut self, key: Key, now: Time) -> Option<(Progress, Span)> {
        let progress = self.progress(key, now)?;
        self.is_stale = true;
        Some((progress, Span::of_secs_f64(self.runs.remove(&key)?.time_left())))
    }
}
