//! The simulated executor: workers that run for a given time, on nodes that may fall silent or go bad.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::{Cell, Hardware};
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
    /// When the worker began to compute.
    started: Time,
    speed: u64,
    /// When the worker ends. This is `NEVER` while [`Pace`] tracks its attempt.
    ends: Time,
    code: i32,
    signalled: bool,
}

/// All simulated workers. They carry out the scheduler's directives and report back.
#[derive(Default)]
pub struct Workers {
    /// Each job's behaviour, indexed by its serial number minus one.
    behaviours: Vec<Behaviour>,
    running: FxHashMap<WorkerId, Worker>,
    endings: BTreeSet<(Time, WorkerId)>,
    /// Workers that ended on a node that is down. They are reported when the node comes back.
    unreported: BTreeSet<(NodeId, WorkerId)>,
    /// The amount of work that each job's checkpoint holds.
    saved: BTreeMap<JobId, Span>,
    /// The hardware on which workers fail, each with how long that takes.
    bad: BTreeMap<Hardware, Span>,
    doomed: BTreeSet<(Time, WorkerId)>,
    /// The attempts that bad hardware has failed, each with how long the work took that its checkpoints kept.
    pub crashed: BTreeMap<Key, Span>,
    pace: Pace,
    /// The seconds that each job's finished attempts spent fetching and syncing.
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
        while self.doomed.first().is_some_and(|(_, worker)| !self.running.contains_key(worker)) {
            self.doomed.pop_first();
        }
        let endings = self.endings.first().into_iter().chain(self.doomed.first()).map(|&(at, _)| at);
        endings.chain(self.pace.next_event()).min().filter(|&at| at != Time::NEVER)
    }

    /// Sets the end time and mean speed of an attempt's workers, once [`Pace`] no longer tracks it.
    fn fix_end(&mut self, (job, attempt): Key, progress: Progress, now: Time, ends: Time) {
        if progress.on_network > 0.0 {
            *self.on_network.entry(job).or_default() += progress.on_network;
        }
        for id in (0..).map(|worker| WorkerId { job, attempt, worker }) {
            let Some(worker) = self.running.get_mut(&id) else { break };
            self.endings.remove(&(worker.ends, id));
            worker.started = progress.began;
            worker.speed = mean_speed(progress, now);
            worker.ends = ends;
            self.endings.insert((ends, id));
        }
    }

    /// Returns the workers that are really running, including those that the scheduler considers lost.
    pub fn running(&self) -> impl Iterator<Item = WorkerId> {
        self.endings.iter().map(|&(_, worker)| worker)
    }

    pub fn execute(&mut self, cell: &Cell, now: Time, directive: Directive, reports: &mut Vec<Report>) {
        match directive {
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
            let node = worker.placement.node;
            let code = behaviour.exit_code;
            self.running.insert(id, Worker { node, started: now, speed, ends, code, signalled: false });
            self.endings.insert((ends, id));
            reports.push(Report::Started(id));
            let on_node = self.bad.range(Hardware { node, gpu: None }..=Hardware { node, gpu: Some(u16::MAX) });
            let under = on_node.filter(|(hardware, _)| hardware.is_under(&worker.placement));
            self.doomed.extend(under.map(|(_, &fails_after)| (now + fails_after, id)));
        }
    }

    /// Makes workers fail on some hardware: those that are `running` there, and all that start there until its repair.
    pub fn spoil(&mut self, hardware: Hardware, fails_after: Span, running: &[WorkerId], now: Time) {
        self.bad.insert(hardware, fails_after);
        self.doomed.extend(running.iter().map(|&worker| (now + fails_after, worker)));
    }

    pub fn repair(&mut self, Hardware { node, gpu }: Hardware) {
        self.bad.retain(|bad, _| bad.node != node || gpu.is_some() && bad.gpu != gpu);
    }

    fn crash(&mut self, id: WorkerId, now: Time) {
        if !self.running.get(&id).is_some_and(|worker| !worker.signalled && worker.ends > now) {
            return;
        }
        self.interrupt(id, now);
        let Some(worker) = self.running.get_mut(&id) else { return };
        self.endings.remove(&(worker.ends, id));
        (worker.ends, worker.code) = (now, 1);
        self.endings.insert((now, id));
        if !self.crashed.contains_key(&(id.job, id.attempt)) {
            let kept = self.checkpoint(id, now, now).unwrap_or_default();
            self.crashed.insert((id.job, id.attempt), kept);
        }
    }

    /// Takes a worker's attempt out of [`Pace`], if it is there.
    fn interrupt(&mut self, id: WorkerId, now: Time) {
        if let Some((progress, left)) = self.pace.interrupt((id.job, id.attempt), now) {
            self.fix_end((id.job, id.attempt), progress, now, now + left.max(Span(1)));
        }
    }

    fn stop(&mut self, cell: &Cell, now: Time, id: WorkerId, kill_at: Time) {
        let stops_in = self.behaviour(id.job).stops_in;
        let gets_signal =
            |worker: &Worker| !worker.signalled && worker.ends > now && cell.status(worker.node).down_since.is_none();
        if !self.running.get(&id).is_some_and(gets_signal) {
            return;
        }
        self.interrupt(id, now);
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
        let every = self.behaviour(worker.job).checkpoint_every?;
        let state = self.running.get(&worker)?;
        let paced = self.pace.progress((worker.job, worker.attempt), now);
        let (started, speed) =
            paced.map_or((state.started, state.speed), |progress| (progress.began, mean_speed(progress, now)));
        let done = (cut_off - started).0.saturating_mul(speed) / WHOLE;
        let kept = done - done.checked_rem(every.0).unwrap_or(0);
        let saved = self.saved.entry(worker.job).or_default();
        *saved = *saved + Span(kept);
        Some(Span(kept * WHOLE / speed))
    }

    /// Adds a report for each worker that has ended by `now` on a node that is up.
    pub fn report_ended(&mut self, cell: &Cell, now: Time, reports: &mut Vec<Report>) {
        for (key, progress) in self.pace.finish(now) {
            self.fix_end(key, progress, now, now);
        }
        while let Some(&(at, id)) = self.doomed.first().filter(|&&(at, _)| at <= now) {
            self.doomed.remove(&(at, id));
            self.crash(id, now);
        }
        let is_up = |node: NodeId| cell.status(node).down_since.is_none();
        let mut ended: Vec<WorkerId> =
            self.unreported.extract_if(.., |&(node, _)| is_up(node)).map(|(_, id)| id).collect();
        while let Some(&(at, id)) = self.endings.first().filter(|&&(at, _)| at <= now) {
            self.endings.remove(&(at, id));
            let node = self.running[&id].node;
            if is_up(node) {
                ended.push(id);
            } else {
                self.unreported.insert((node, id));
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
