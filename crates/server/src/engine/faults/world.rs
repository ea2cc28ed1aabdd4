//! The true state of the simulation, whatever the engine believes: the time, the nodes and the workers on them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_core::directive::Report;
use allot_core::job::WorkerEnd;
use allot_core::resources::{Demand, Devices};
use allot_core::{JobId, Span, Time, WorkerId};
use allot_executor::Launch;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::sync::mpsc::UnboundedSender;

use super::StoreFault;

/// The number of distinct labels that [`World::count`] is given.
pub const KINDS_COUNTED: usize = 18;

pub struct Process {
    pub node: String,
    pub demand: Demand,
    pub gpus: Devices,
    /// When it will end, and how, unless it is stopped first.
    planned_end: (Time, WorkerEnd),
    /// The grace period of a stop directive that waits for its node to be reachable again.
    pending_stop: Option<Span>,
    pub has_ended: bool,
    /// Whether the executor still tracks the worker. It does until the engine says that the worker's end is stored.
    pub is_known: bool,
}

pub struct World {
    rng: ChaCha8Rng,
    pub now: Time,
    /// The error of the server's clock, in milliseconds.
    pub skew: i64,
    /// When each attempt really began, by its first worker's id.
    pub beginnings: BTreeMap<WorkerId, Time>,
    /// Jobs of which a worker ended, and its record was deleted before any server had read it.
    pub unrecorded: BTreeSet<JobId>,
    /// The numbers of the submissions that are large arrays.
    pub large_arrays: BTreeSet<u64>,
    pub is_calm: bool,
    /// Nodes that are cut off. Their workers run on.
    pub silent: BTreeSet<String>,
    /// Every worker that was ever launched.
    pub processes: BTreeMap<WorkerId, Process>,
    /// The workers that were launched since the last check.
    pub launched: Vec<WorkerId>,
    /// Reports on their way, each with when it arrives.
    in_flight: Vec<(Time, Report)>,
    engine: Option<UnboundedSender<Report>>,
    /// The faults that the next commits and loads will meet.
    pub store_faults: VecDeque<StoreFault>,
    /// How many more directives the server gives before it crashes.
    pub directives_left: Option<u64>,
    pub log: Vec<String>,
    pub tally: BTreeMap<&'static str, u64>,
}

impl Process {
    pub fn end(&self) -> Option<&WorkerEnd> {
        self.has_ended.then_some(&self.planned_end.1)
    }
}

fn exited(code: i32, signalled: bool) -> WorkerEnd {
    WorkerEnd::Exited { code, signalled, note: None }
}

impl World {
    pub fn new(seed: u64) -> World {
        World {
            rng: ChaCha8Rng::seed_from_u64(seed),
            now: Time(1_800_000_000_000),
            skew: 0,
            beginnings: BTreeMap::new(),
            unrecorded: BTreeSet::new(),
            large_arrays: BTreeSet::new(),
            is_calm: false,
            silent: BTreeSet::new(),
            processes: BTreeMap::new(),
            launched: Vec::new(),
            in_flight: Vec::new(),
            engine: None,
            store_faults: VecDeque::new(),
            directives_left: None,
            log: Vec::new(),
            tally: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.rng.random_range(0..bound)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn fault_one_in(&mut self, odds: u64) -> bool {
        !self.is_calm && self.below(odds) == 0
    }

    pub fn note(&mut self, what: String) {
        self.log.push(format!("{:9.3} {what}", (self.now.0 % 100_000_000_000) as f64 / 1000.0));
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn wall_clock(&self) -> Time {
        Time(self.now.0.saturating_add_signed(self.skew))
    }

    pub(super) fn next_store_fault(&mut self) -> Option<StoreFault> {
        let store_fault = self.store_faults.pop_front()?;
        self.note(format!("the database fails: {store_fault:?}"));
        self.count(if store_fault == StoreFault::NotApplied {
            "commits and loads that failed"
        } else {
            "commits that seemed to"
        });
        Some(store_fault)
    }

    fn post(&mut self, report: Report) {
        if matches!(report, Report::Started(_)) && self.fault_one_in(8) {
            return self.count("reports lost");
        }
        for copy in 0..1 + u64::from(self.fault_one_in(6)) {
            let delay = if self.fault_one_in(4) { self.pick(&[5, 900, 20_000, 200_000]) } else { 0 };
            self.in_flight.push((self.now + Span(delay), report.clone()));
            if copy > 0 || delay > 0 {
                self.count(if copy > 0 { "reports repeated" } else { "reports late" });
            }
        }
    }

    fn report_on(&mut self, worker: WorkerId) {
        let (at, end) = self.processes[&worker].planned_end.clone();
        let ended = Report::Ended { worker, at: Time(at.0.saturating_add_signed(self.skew)), end };
        self.post(if self.processes[&worker].has_ended { ended } else { Report::Started(worker) });
    }

    pub fn known(&self, is_chosen: impl Fn(&Process) -> bool) -> Vec<WorkerId> {
        self.processes.iter().filter(|(_, process)| process.is_known && is_chosen(process)).map(|(&id, _)| id).collect()
    }

    /// The workers that still run are found again. Nothing is left of those that have ended.
    pub fn lose_records(&mut self) {
        for worker in self.known(|process| process.has_ended) {
            self.processes.get_mut(&worker).unwrap().is_known = false;
            self.unrecorded.insert(worker.job);
            self.note(format!("the record of {worker} is lost"));
            self.count("records lost");
        }
    }

    /// A new server hears nothing of what was on its way to the last, and finds out about the workers that are left.
    pub fn connect(&mut self, engine: UnboundedSender<Report>) {
        *self.tally.entry("reports lost").or_default() += std::mem::take(&mut self.in_flight).len() as u64;
        for worker in self.known(|_| true) {
            self.report_on(worker);
        }
        self.engine = Some(engine);
        self.deliver();
    }

    fn is_held_up(&self, report: &Report) -> bool {
        let (Report::Started(worker) | Report::Ended { worker, .. }) = report else { return false };
        self.processes.get(worker).is_some_and(|process| self.silent.contains(&process.node))
    }

    /// Returns whether anything reached the engine.
    pub fn deliver(&mut self) -> bool {
        for worker in self.known(|process| process.pending_stop.is_some() && !self.silent.contains(&process.node)) {
            let grace = self.processes.get_mut(&worker).unwrap().pending_stop.take();
            self.stop(worker, grace.unwrap());
        }
        for worker in self.known(|process| !process.has_ended && process.planned_end.0 <= self.now) {
            self.processes.get_mut(&worker).unwrap().has_ended = true;
            self.note(format!("{worker} ends: {:?}", self.processes[&worker].planned_end.1));
            self.report_on(worker);
        }
        let (due, rest): (Vec<_>, _) = std::mem::take(&mut self.in_flight)
            .into_iter()
            .partition(|(at, report)| *at <= self.now && !self.is_held_up(report));
        self.in_flight = rest;
        for (_, report) in &due {
            self.note(format!("the engine hears {report:?}"));
            _ = self.engine.as_ref().unwrap().send(report.clone());
        }
        !due.is_empty()
    }

    pub fn next_event(&self) -> Option<Time> {
        let ends = self.processes.values().filter(|process| !process.has_ended).map(|process| process.planned_end.0);
        ends.chain(self.in_flight.iter().filter(|(_, report)| !self.is_held_up(report)).map(|(at, _)| *at)).min()
    }

    /// Counts one directive, and returns whether the server is still alive to give it.
    pub fn accepts_directive(&mut self) -> bool {
        let is_alive = self.directives_left != Some(0);
        self.directives_left = self.directives_left.map(|left| left.saturating_sub(1));
        is_alive
    }

    pub fn launch(&mut self, launch: &Launch) {
        for worker in &launch.workers {
            let id = launch.id(worker);
            if self.processes.get(&id).is_some_and(|process| process.is_known) || !self.accepts_directive() {
                continue;
            }
            if worker.has_started && self.unrecorded.contains(&id.job) {
                let end = WorkerEnd::Lost("no trace of its process is left".to_owned());
                self.post(Report::Ended { worker: id, at: self.wall_clock(), end });
                continue;
            }
            let is_new = self.unrecorded.contains(&id.job) || !self.processes.contains_key(&id);
            assert!(!worker.has_started && is_new, "{id} was launched twice");
            // The command is how many seconds it runs, and its exit code.
            let [seconds, code] = [0, 1].map(|at| launch.program.argv[at].parse::<u64>().unwrap());
            let planned_end = if self.fault_one_in(25) {
                (self.now, WorkerEnd::LaunchFault("bad luck".to_owned()))
            } else {
                (self.now + Span::secs(seconds), exited(code as i32, false))
            };
            let node = worker.machine.name.clone();
            let demand = worker.demand.clone();
            let gpus = worker.gpus.clone();
            self.note(format!("{id} is launched on {node} with GPUs {gpus:?}"));
            self.count("launches");
            let process =
                Process { node, demand, gpus, planned_end, pending_stop: None, has_ended: false, is_known: true };
            self.processes.insert(id, process);
            self.launched.push(id);
            self.report_on(id);
        }
    }

    pub fn stop(&mut self, worker: WorkerId, grace: Span) {
        self.note(format!("{worker} is told to stop within {grace}"));
        let takes = Span(self.pick(&[0, 300, 5000, 1_000_000]));
        let at = self.wall_clock();
        match self.processes.get_mut(&worker).filter(|process| process.is_known) {
            None => self.post(Report::Ended { worker, at, end: WorkerEnd::NeverLaunched }),
            Some(process) if self.silent.contains(&process.node) => process.pending_stop = Some(grace),
            Some(process) if self.now + takes.min(grace) < process.planned_end.0 => {
                process.planned_end = (self.now + takes.min(grace), exited(if takes > grace { 137 } else { 0 }, true));
            }
            Some(_) => {}
        }
    }

    pub fn forget(&mut self, worker: WorkerId) {
        if let Some(process) = self.processes.get_mut(&worker) {
            assert!(process.has_ended, "{worker} was forgotten while it ran");
            process.is_known = false;
        }
    }
}
