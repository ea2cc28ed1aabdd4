//! One future: a copy of the real scheduler, run forward with no new jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use allot_core::cell::{Change, JobChange, Outbox};
use allot_core::directive::{Directive, Report};
use allot_core::job::{Job, Placement, StopCause, WorkerEnd};
use allot_core::runs::{Basis, Prediction, RANGE};
use allot_core::{JobId, QueueId, Scheduler, Span, Time, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

/// The most steps that a world runs for. Services that restart would otherwise keep it going for ever.
const MAX_MOMENTS: usize = 200_000;
/// A worker that has been stopping for this long is taken to need all its grace.
const PROMPT_STOP: Span = Span::secs(1);

/// About how many samples of the queues are kept each time the distance into the future doubles.
const SAMPLES_PER_DOUBLING: u64 = 40;

/// A job's next start.
#[derive(Clone, Debug)]
pub struct Start {
    pub at: Time,
    pub placement: Placement,
    pub is_borrowed: bool,
    pub victims: Vec<JobId>,
    /// How many jobs of the same allocation end before this start, counted by the [`Basis`] of their run times.
    pub endings_by_basis: [usize; 3],
}

/// What happened in one simulated future.
#[derive(Default)]
pub struct Future {
    pub starts: FxHashMap<JobId, Start>,
    /// The time of each evicted job's first eviction.
    pub evictions: BTreeMap<JobId, Time>,
    /// When each of those first starts again.
    pub restarts: BTreeMap<JobId, Time>,
    /// The awaited jobs that end without having started.
    pub ended: FxHashSet<JobId>,
    /// The moment that the simulation had reached, if it was cut short.
    pub horizon: Option<Time>,
    /// Samples of every queue's load, which grow sparser with time. Only the likely future has them.
    pub course: Vec<(Time, Vec<Standing>)>,
}

/// A queue's load at one moment.
#[derive(Clone, Copy)]
pub struct Standing {
    /// The GPUs in use, in thousandths.
    pub gpu: u64,
    pub waiting: usize,
}

impl Future {
    /// Adds a sample to `course`, unless the previous one is too recent.
    fn sample(&mut self, now: Time, standings: impl FnOnce() -> Vec<Standing>) {
        let first = self.course.first().map(|&(at, _)| at);
        let last = self.course.last().map(|&(at, _)| at);
        if first.zip(last).is_none_or(|(first, last)| (now - last).0 > (last - first).0 / SAMPLES_PER_DOUBLING) {
            self.course.push((now, standings()));
        }
    }
}

/// What a future is to show, beyond the starts of the awaited jobs.
#[derive(Clone, Copy, Default)]
pub(super) struct Aims {
    pub follows_victims: bool,
    pub finishes_the_present: bool,
}

/// The state of a future while it is being simulated.
pub(super) struct World<'a> {
    scheduler: Scheduler,
    now: Time,
    /// The predicted run time of each array or job.
    predictions: &'a FxHashMap<JobId, Prediction>,
    /// The quantile of its predicted run time that each job runs for.
    quantile: f64,
    /// When each worker ends, and whether it has been told to stop.
    workers: FxHashMap<WorkerId, (Time, bool)>,
    endings: BTreeSet<(Time, WorkerId)>,
    awaited: FxHashSet<JobId>,
    /// The evicted jobs that have yet to start again.
    requeued: FxHashSet<JobId>,
    victims: FxHashMap<JobId, Vec<JobId>>,
    /// For each allocation, how many jobs have ended, counted by the [`Basis`] of their run times.
    ended: Vec<[usize; 3]>,
    future: Future,
}

fn standings(scheduler: &Scheduler) -> Vec<Standing> {
    let queues = (0..scheduler.cell().layout().queues.len() as u32).map(|id| scheduler.cell().queue(QueueId(id)));
    queues.map(|queue| Standing { gpu: queue.used.gpu, waiting: queue.line.length() }).collect()
}

impl<'a> World<'a> {
    pub fn new(
        scheduler: &Scheduler,
        now: Time,
        predictions: &'a FxHashMap<JobId, Prediction>,
        quantile: f64,
        awaited: &[JobId],
    ) -> World<'a> {
        let cell = scheduler.cell();
        let mut world = World {
            scheduler: scheduler.clone(),
            now,
            predictions,
            quantile,
            workers: FxHashMap::default(),
            endings: BTreeSet::new(),
            awaited: awaited.iter().copied().collect(),
            requeued: FxHashSet::default(),
            victims: FxHashMap::default(),
            ended: vec![[0; 3]; cell.layout().allocations.len()],
            future: Future::default(),
        };
        world.scheduler.take_outbox();
        for (job, attempt) in cell.started_jobs().filter_map(|job| Some((job, job.attempt()?))) {
            let ends = match &attempt.stop {
                None => world.end_of(job),
                Some(stop) if stop.kill_at + PROMPT_STOP <= now + cell.grace(job) => stop.kill_at,
                Some(stop) => world.stopped_by(stop.kill_at),
            };
            for (worker, _) in job.live_workers() {
                world.set_end(worker, ends, attempt.stop.is_some());
            }
            if let Some(StopCause::Evict(by)) = attempt.stop.as_ref().map(|stop| &stop.cause) {
                world.note_eviction(job.id, *by);
            }
        }
        for lost_worker in cell.layout().node_ids().flat_map(|node| &cell.status(node).lost_workers) {
            world.set_end(lost_worker.worker, now, true);
        }
        world
    }

    fn end_of(&self, job: &Job) -> Time {
        // Only its time limit ends a service.
        if job.spec.restart_always {
            return Time::NEVER;
        }
        let started = job.attempt().map_or(self.now, |attempt| attempt.started);
        let layout = self.scheduler.cell().layout();
        started + self.predictions[&job.id.root()].length_of(job, layout, self.quantile, self.now)
    }

    /// Returns when a stopping worker ends. Most jobs stop at once, so only the long future allows for the grace
    /// period.
    fn stopped_by(&self, kill_at: Time) -> Time {
        if self.quantile > 0.5 { kill_at } else { self.now }
    }

    fn set_end(&mut self, worker: WorkerId, at: Time, is_stopping: bool) {
        let at = at.max(self.now);
        if let Some((previous, _)) = self.workers.insert(worker, (at, is_stopping)) {
            self.endings.remove(&(previous, worker));
        }
        self.endings.insert((at, worker));
    }

    fn note_eviction(&mut self, victim: JobId, by: Option<JobId>) {
        if !self.future.evictions.contains_key(&victim) {
            self.future.evictions.insert(victim, self.now);
            self.requeued.insert(victim);
        }
        if let Some(by) = by.filter(|by| self.awaited.contains(by)) {
            self.victims.entry(by).or_default().push(victim);
        }
    }

    /// Runs until the awaited jobs have started, nothing more can happen, or the real clock reaches `deadline`.
    pub fn run(mut self, deadline: Option<Instant>, Aims { follows_victims, finishes_the_present }: Aims) -> Future {
        let is_likely = self.quantile == RANGE[1];
        for moment in 0.. {
            let is_exempt = moment == 0 && finishes_the_present;
            if !self.settle(deadline.filter(|_| !is_exempt)) {
                self.future.horizon = Some(self.now);
                break;
            }
            if is_likely {
                self.future.sample(self.now, || standings(&self.scheduler));
            }
            let next = self.endings.first().map(|&(at, _)| at).into_iter().chain(self.scheduler.next_deadline()).min();
            let goes_on = !self.awaited.is_empty() || follows_victims && is_likely && !self.requeued.is_empty();
            let Some(next) = next.filter(|&at| at != Time::NEVER && goes_on) else { break };
            if moment == MAX_MOMENTS || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.future.horizon = Some(self.now);
                break;
            }
            self.now = self.now.max(next);
        }
        if is_likely && self.future.horizon.is_none() {
            self.sample_remaining_endings();
        }
        self.future
    }

    /// Samples the queues as the remaining workers end. With nothing left to start, this needs no scheduler.
    fn sample_remaining_endings(&mut self) {
        let cell = self.scheduler.cell();
        let mut left = standings(&self.scheduler);
        let mut last = self.now;
        for &(at, worker) in self.endings.iter().filter(|&&(at, _)| at != Time::NEVER) {
            let Some((job, attempt)) = cell.job(worker.job).and_then(|job| Some((job, job.attempt()?))) else {
                continue;
            };
            let Some(state) = attempt.workers.get(worker.worker as usize).filter(|_| attempt.number == worker.attempt)
            else {
                continue;
            };
            if at > last {
                self.future.sample(last, || left.clone());
            }
            let gpu = &mut left[job.standing().queue.index()].gpu;
            *gpu = gpu.saturating_sub(job.spec.shape.groups[usize::from(state.placement.group)].demand.size.gpu);
            last = at;
        }
        self.future.course.push((last, left));
    }

    /// Applies endings, then timers, then planning, until nothing changes. A simulation uses the same order.
    /// Returns false if the real clock reaches `deadline` first.
    fn settle(&mut self, deadline: Option<Instant>) -> bool {
        let is_time_up = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let mut has_planned = false;
        loop {
            let outbox = self.scheduler.take_outbox();
            self.handle_outbox(outbox);
            if self.end_workers() {
                has_planned = false;
            } else if has_planned {
                return true;
            } else {
                let changes = self.scheduler.cell().outbox().changes.len();
                self.scheduler.fire_timers(self.now);
                if self.scheduler.cell().outbox().changes.len() == changes {
                    if !self.scheduler.plan_until(self.now, &is_time_up) {
                        let outbox = self.scheduler.take_outbox();
                        self.handle_outbox(outbox);
                        return false;
                    }
                    has_planned = true;
                }
            }
        }
    }

    fn handle_outbox(&mut self, outbox: Outbox) {
        for (_, change) in outbox.changes {
            let Change::Job(id, change) = change else { continue };
            let is_borrowed = matches!(change, JobChange::Borrow(..));
            if (is_borrowed || matches!(change, JobChange::Start(_))) && self.requeued.remove(&id) {
                self.future.restarts.insert(id, self.now);
            }
            match change {
                JobChange::Start(placement) | JobChange::Borrow(_, placement) if self.awaited.remove(&id) => {
                    let cell = self.scheduler.cell();
                    let endings_by_basis =
                        cell.job(id).map_or([0; 3], |job| self.ended[cell.layout()[job.spec.queue].allocation.index()]);
                    let victims = self.victims.remove(&id).unwrap_or_default();
                    self.future
                        .starts
                        .insert(id, Start { at: self.now, placement, is_borrowed, victims, endings_by_basis });
                }
                JobChange::Stop(stop) if let StopCause::Evict(by) = stop.cause => self.note_eviction(id, by),
                JobChange::Finish { .. } => {
                    self.requeued.remove(&id);
                    self.future.ended.extend(self.awaited.take(&id));
                }
                _ => {}
            }
        }
        for directive in outbox.directives {
            self.execute(directive);
        }
    }

    fn execute(&mut self, directive: Directive) {
        match directive {
            Directive::Start { job, .. } => {
                let job = &self.scheduler.cell()[job];
                let ends = self.end_of(job);
                let pulls_image = job.spec.work.is_some();
                let workers: Vec<_> = job.live_workers().map(|(worker, _)| worker).collect();
                for worker in workers {
                    self.set_end(worker, ends, false);
                    // Only a node's images depend on this report.
                    if pulls_image {
                        self.scheduler.report(self.now, Report::Started(worker));
                    }
                }
            }
            Directive::Stop { worker, kill_at } => {
                if let Some(&(ends, false)) = self.workers.get(&worker).filter(|&&(ends, _)| ends > self.now) {
                    self.set_end(worker, self.stopped_by(kill_at).min(ends), true);
                }
            }
            Directive::Kill { worker } => self.set_end(worker, self.now, true),
            Directive::Warn { .. } => {}
            Directive::Probe { job } => self.scheduler.report(self.now, Report::Probed(job, Ok(()))),
        }
    }

    /// Ends the workers that are due, and returns whether any was reported. A node that is down is assumed to stay
    /// down, and reports nothing.
    fn end_workers(&mut self) -> bool {
        let mut any = false;
        while let Some((_, worker)) = self.endings.first().copied().filter(|&(at, _)| at <= self.now) {
            self.endings.pop_first();
            let signalled = self.workers.remove(&worker).is_some_and(|(_, is_stopping)| is_stopping);
            let cell = self.scheduler.cell();
            if let Some((job, attempt)) = cell.job(worker.job).and_then(|job| Some((job, job.attempt()?))) {
                let placement = attempt.workers.get(worker.worker as usize).map(|state| &state.placement);
                if placement.is_some_and(|placement| cell.status(placement.node).down_since.is_some()) {
                    continue;
                }
                let basis = self.predictions[&job.id.root()].basis;
                if worker.worker == 0 && !signalled && basis != Basis::Nothing {
                    self.ended[cell.layout()[job.spec.queue].allocation.index()][basis as usize] += 1;
                }
            }
            let end = WorkerEnd::Exited { code: if signalled { 128 + 15 } else { 0 }, signalled, note: None };
            self.scheduler.report(self.now, Report::Ended { worker, at: self.now, end });
            any = true;
        }
        any
    }
}
