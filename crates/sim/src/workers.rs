//! The simulated executor: workers that run for a stated time, on nodes that may fall silent.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::Cell;
use allot_core::directive::{Directive, Report};
use allot_core::job::WorkerEnd;
use allot_core::units::WHOLE;
use allot_core::{JobId, NodeId, Span, Time, WorkerId};
use rustc_hash::FxHashMap;

use crate::pace::{Key, Pace, Progress};
use crate::scenario::Listed;

const TERMINATED: i32 = 128 + 15;
const KILLED: i32 = 128 + 9;

/// How a simulated job behaves. Times are at speed 1.
#[derive(Clone, Copy)]
pub struct Behaviour {
    duration: Span,
    stops_in: Span,
    checkpoint_every: Option<Span>,
    exit_code: i32,
}

impl Behaviour {
    pub fn of(listed: &Listed) -> Option<Behaviour> {
        let job = &listed.template.simulation;
        Some(Behaviour {
            duration: listed.duration?,
            stops_in: job.stops_in.as_ref().map_or(Span::ZERO, |time| time.0),
            checkpoint_every: job.checkpoint_every.as_ref().map(|time| time.0),
            exit_code: job.exit_code.as_ref().map_or(0, |code| code.0),
        })
    }
}

struct Worker {
    node: NodeId,
    /// When it began to compute.
    started: Time,
    speed: u64,
    /// `NEVER` while its attempt's pace may change.
    ends: Time,
    code: i32,
    signalled: bool,
}

#[derive(Default)]
pub struct Workers {
    /// By serial number, from 1.
    behaviours: Vec<Behaviour>,
    running: FxHashMap<WorkerId, Worker>,
    endings: BTreeSet<(Time, WorkerId)>,
    /// Workers that ended on a node that is down, whose reports wait for it.
    unreported: BTreeSet<(NodeId, WorkerId)>,
    /// Work that each job's checkpoint holds.
    saved: BTreeMap<JobId, Span>,
    pace: Pace,
    /// Seconds that each job's attempts have spent fetching and syncing, once they are over.
    pub on_network: BTreeMap<JobId, f64>,
}

fn mean_speed(progress: Progress, now: Time) -> u64 {
    (progress.done * WHOLE as f64 / (now - progress.began).as_secs_f64().max(1e-3)).round().max(1.0) as u64
}

impl Workers {
    pub fn add(&mut self, behaviour: Behaviour) {
        self.behaviours.push(behaviour);
    }

    fn behaviour(&self, job: JobId) -> Behaviour {
        self.behaviours[job.serial() as usize - 1]
    }

    pub fn next_event(&mut self) -> Option<Time> {
        let ending = self.endings.first().map(|&(at, _)| at);
        ending.into_iter().chain(self.pace.next_event()).min().filter(|&at| at != Time::NEVER)
    }

    /// Gives the workers of an attempt that has left [`Pace`] their end, and the mean speed that they had.
    fn fix_end(&mut self, (job, attempt): Key, progress: Progress, now: Time, ends: Time) {
        if progress.on_network > 0.0 {
            *self.on_network.entry(job).or_default() += progress.on_network;
        }
        for id in (0..).map(|worker| WorkerId { job, attempt, worker }) {
            let Some(worker) = self.running.get_mut(&id) else { break };
            self.endings.remove(&(worker.ends, id));
            (worker.started, worker.speed, worker.ends) = (progress.began, mean_speed(progress, now), ends);
            self.endings.insert((ends, id));
        }
    }

    /// The workers that really run, including those that the scheduler has given up for lost.
    pub fn running(&self) -> impl Iterator<Item = WorkerId> {
        self.endings.iter().map(|&(_, worker)| worker)
    }

    pub fn obey(&mut self, cell: &Cell, now: Time, order: Directive, reports: &mut Vec<Report>) {
        match order {
            Directive::Start { job, .. } => self.start(cell, now, job, reports),
            Directive::Stop { worker, kill_at } => self.stop(cell, now, worker, kill_at),
            Directive::Kill { worker } => self.stop(cell, now, worker, now),
            // A simulated worker runs on to its limit.
            Directive::Warn { .. } => {}
            Directive::Probe { job } => reports.push(Report::Probed(job, Ok(()))),
        }
    }

    fn start(&mut self, cell: &Cell, now: Time, job: JobId, reports: &mut Vec<Report>) {
        let behaviour = self.behaviour(job);
        // The slowest worker sets the gang's pace.
        let speeds = cell[job].live_workers().map(|(_, worker)| cell.layout()[worker.placement.node].machine.speed);
        let speed = speeds.min().unwrap_or(WHOLE);
        let left = behaviour.duration.0.saturating_sub(self.saved.get(&job).map_or(0, |saved| saved.0));
        let is_paced = self.pace.start(cell, job, Span(left), now);
        let ends = if is_paced { Time::NEVER } else { now + Span((left * WHOLE).div_ceil(speed)) };
        for (id, worker) in cell[job].live_workers() {
            let (node, code) = (worker.placement.node, behaviour.exit_code);
            self.running.insert(id, Worker { node, started: now, speed, ends, code, signalled: false });
            self.endings.insert((ends, id));
            reports.push(Report::Started(id));
        }
    }

    fn stop(&mut self, cell: &Cell, now: Time, id: WorkerId, kill_at: Time) {
        let stops_in = self.behaviour(id.job).stops_in;
        let hears = |it: &Worker| !it.signalled && it.ends > now && cell.status(it.node).down_since.is_none();
        if !self.running.get(&id).is_some_and(hears) {
            return;
        }
        if let Some((progress, left)) = self.pace.interrupt((id.job, id.attempt), now) {
            self.fix_end((id.job, id.attempt), progress, now, now + left.max(Span(1)));
        }
        let Some(worker) = self.running.get_mut(&id) else { return };
        self.endings.remove(&(worker.ends, id));
        let kill_at = kill_at.max(now);
        (worker.ends, worker.code) =
            if now + stops_in <= kill_at { (now + stops_in, TERMINATED) } else { (kill_at, KILLED) };
        worker.signalled = true;
        self.endings.insert((worker.ends, id));
    }

    /// Keeps what an interrupted attempt had checkpointed by the time that `worker` was cut off, and returns how long
    /// that work took.
    pub fn checkpoint(&mut self, worker: WorkerId, cut_off: Time, now: Time) -> Option<Span> {
        let (every, state) = (self.behaviour(worker.job).checkpoint_every?, self.running.get(&worker)?);
        let paced = self.pace.progress((worker.job, worker.attempt), now);
        let (started, speed) = paced.map_or((state.started, state.speed), |it| (it.began, mean_speed(it, now)));
        let done = (cut_off - started).0.saturating_mul(speed) / WHOLE;
        let kept = done - done.checked_rem(every.0).unwrap_or(0);
        let saved = self.saved.entry(worker.job).or_default();
        *saved = *saved + Span(kept);
        Some(Span(kept * WHOLE / speed))
    }

    /// The reports of workers that have ended by now, from nodes that answer.
    pub fn due(&mut self, cell: &Cell, now: Time, reports: &mut Vec<Report>) {
        self.pace.finish(now).into_iter().for_each(|(key, progress)| self.fix_end(key, progress, now, now));
        let answers = |node: NodeId| cell.status(node).down_since.is_none();
        let mut ended: Vec<WorkerId> =
            self.unreported.extract_if(.., |&(node, _)| answers(node)).map(|(_, id)| id).collect();
        while let Some(&(at, id)) = self.endings.first().filter(|&&(at, _)| at <= now) {
            self.endings.remove(&(at, id));
            match self.running[&id].node {
                node if answers(node) => ended.push(id),
                node => _ = self.unreported.insert((node, id)),
            }
        }
        for id in ended {
            let Some(Worker { code, signalled, .. }) = self.running.remove(&id) else { continue };
            reports.push(Report::Ended { worker: id, at: now, end: WorkerEnd::Exited { code, signalled, note: None } });
        }
    }

    pub fn forget_checkpoint(&mut self, job: JobId) {
        self.saved.remove(&job);
    }
}
