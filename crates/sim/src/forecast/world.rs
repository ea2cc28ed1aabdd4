//! One future: a copy of the real scheduler, run forward with no new jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use allot_core::cell::{Change, JobChange, Outbox};
use allot_core::directive::{Directive, Report};
use allot_core::job::{Job, Placement, StopCause, WorkerEnd};
use allot_core::runs::{Basis, Prediction, RANGE};
use allot_core::{JobId, QueueId, Scheduler, Span, Time, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

/// Services that restart would otherwise keep a world going for ever.
const MOST_MOMENTS: usize = 200_000;
/// A worker that has been stopping for this long is taken to need all its grace.
const PROMPT_STOP: Span = Span::secs(1);

const MARKS_IN_DOUBLING: u64 = 40;

/// A job's next start.
#[derive(Clone, Debug)]
pub struct Start {
    pub at: Time,
    pub placement: Placement,
    pub is_borrowed: bool,
    pub victims: Vec<JobId>,
    /// How many jobs of its allocation end before then, by the [`Basis`] of their run times.
    pub rests_on: [usize; 3],
}

#[derive(Default)]
pub struct Future {
    pub starts: FxHashMap<JobId, Start>,
    /// When each job that is evicted first is.
    pub evictions: BTreeMap<JobId, Time>,
    /// The awaited jobs that end without having started.
    pub ended: FxHashSet<JobId>,
    /// Where it was cut short, the moment that it had reached.
    pub horizon: Option<Time>,
    /// Of the likely future: how each queue stands, at moments that lie further apart the further off they are.
    pub course: Vec<(Time, Vec<Standing>)>,
}

#[derive(Clone, Copy)]
pub struct Standing {
    /// In thousandths.
    pub gpu: u64,
    pub waiting: usize,
}

impl Future {
    fn mark(&mut self, now: Time, standings: impl FnOnce() -> Vec<Standing>) {
        let (first, last) = (self.course.first().map(|it| it.0), self.course.last().map(|it| it.0));
        if first.zip(last).is_none_or(|(first, last)| (now - last).0 > (last - first).0 / MARKS_IN_DOUBLING) {
            self.course.push((now, standings()));
        }
    }
}

pub(super) struct World<'a> {
    scheduler: Scheduler,
    now: Time,
    /// By array or job.
    predictions: &'a FxHashMap<JobId, Prediction>,
    /// Each job runs for the time that this part of such jobs end within.
    part: f64,
    /// Each with whether it has been told to stop.
    workers: FxHashMap<WorkerId, (Time, bool)>,
    endings: BTreeSet<(Time, WorkerId)>,
    awaited: FxHashSet<JobId>,
    victims: FxHashMap<JobId, Vec<JobId>>,
    /// By allocation.
    ended: Vec<[usize; 3]>,
    future: Future,
}

fn standings(scheduler: &Scheduler) -> Vec<Standing> {
    let books = (0..scheduler.cell().layout().queues.len() as u32).map(|id| scheduler.cell().queue(QueueId(id)));
    books.map(|book| Standing { gpu: book.used.gpu, waiting: book.line.length() }).collect()
}

impl<'a> World<'a> {
    pub fn new(
        scheduler: &Scheduler,
        now: Time,
        predictions: &'a FxHashMap<JobId, Prediction>,
        part: f64,
        awaited: &[JobId],
    ) -> World<'a> {
        let cell = scheduler.cell();
        let mut world = World {
            scheduler: scheduler.clone(),
            now,
            predictions,
            part,
            workers: FxHashMap::default(),
            endings: BTreeSet::new(),
            awaited: awaited.iter().copied().collect(),
            victims: FxHashMap::default(),
            ended: vec![[0; 3]; cell.layout().allocations.len()],
            future: Future::default(),
        };
        world.scheduler.take_outbox();
        for (job, attempt) in cell.jobs().filter_map(|job| Some((job, job.attempt()?))) {
            let ends = match &attempt.stop {
                None => world.end_of(job),
                Some(stop) if stop.kill_at + PROMPT_STOP <= now + cell.grace(job) => stop.kill_at,
                Some(stop) => world.stopped_by(stop.kill_at),
            };
            job.live_workers().for_each(|(worker, _)| world.set_end(worker, ends, attempt.stop.is_some()));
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
        let (started, layout) = (job.attempt().map_or(self.now, |it| it.started), self.scheduler.cell().layout());
        started + self.predictions[&job.id.root()].length_of(job, layout, self.part, self.now)
    }

    /// Most jobs stop at once, so only the slower futures allow for the grace.
    fn stopped_by(&self, kill_at: Time) -> Time {
        if self.part > 0.5 { kill_at } else { self.now }
    }

    fn set_end(&mut self, worker: WorkerId, at: Time, is_stopping: bool) {
        let at = at.max(self.now);
        self.workers
            .insert(worker, (at, is_stopping))
            .into_iter()
            .for_each(|(was, _)| _ = self.endings.remove(&(was, worker)));
        self.endings.insert((at, worker));
    }

    fn note_eviction(&mut self, victim: JobId, by: Option<JobId>) {
        self.future.evictions.entry(victim).or_insert(self.now);
        by.filter(|by| self.awaited.contains(by))
            .into_iter()
            .for_each(|by| self.victims.entry(by).or_default().push(victim));
    }

    /// Until the awaited jobs have started, nothing more can happen, or the real clock reaches `deadline`.
    pub fn run(mut self, deadline: Option<Instant>) -> Future {
        let is_likely = self.part == RANGE[1];
        for moment in 0.. {
            self.settle();
            if is_likely {
                self.future.mark(self.now, || standings(&self.scheduler));
            }
            let next = self.endings.first().map(|&(at, _)| at).into_iter().chain(self.scheduler.next_deadline()).min();
            let Some(next) = next.filter(|&at| at != Time::NEVER && !self.awaited.is_empty()) else { break };
            if moment == MOST_MOMENTS || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.future.horizon = Some(self.now);
                break;
            }
            self.now = self.now.max(next);
        }
        if is_likely && self.future.horizon.is_none() {
            self.run_down();
        }
        self.future
    }

    /// With nothing left to start, the rest of the course needs no scheduler.
    fn run_down(&mut self) {
        let (cell, mut left, mut last) = (self.scheduler.cell(), standings(&self.scheduler), self.now);
        for &(at, worker) in self.endings.iter().filter(|it| it.0 != Time::NEVER) {
            let Some((job, attempt)) = cell.job(worker.job).and_then(|job| Some((job, job.attempt()?))) else {
                continue;
            };
            let Some(it) = attempt.workers.get(worker.worker as usize).filter(|_| attempt.number == worker.attempt)
            else {
                continue;
            };
            if at > last {
                self.future.mark(last, || left.clone());
            }
            let gpu = &mut left[job.standing().queue.index()].gpu;
            (*gpu, last) =
                (gpu.saturating_sub(job.spec.shape.groups[usize::from(it.placement.group)].demand.size.gpu), at);
        }
        self.future.course.push((last, left));
    }

    /// In the same order as a simulation: endings, then timers, then planning, until nothing changes.
    fn settle(&mut self) {
        let mut has_planned = false;
        loop {
            let outbox = self.scheduler.take_outbox();
            self.follow(outbox);
            if self.end_workers() {
                has_planned = false;
            } else if has_planned {
                return;
            } else {
                let changes = self.scheduler.cell().outbox().changes.len();
                self.scheduler.fire_timers(self.now);
                if self.scheduler.cell().outbox().changes.len() == changes {
                    self.scheduler.plan(self.now);
                    has_planned = true;
                }
            }
        }
    }

    fn follow(&mut self, outbox: Outbox) {
        for (_, change) in outbox.changes {
            let Change::Job(id, change) = change else { continue };
            let is_borrowed = matches!(change, JobChange::Borrow(..));
            match change {
                JobChange::Start(placement) | JobChange::Borrow(_, placement) if self.awaited.remove(&id) => {
                    let cell = self.scheduler.cell();
                    let rests_on =
                        cell.job(id).map_or([0; 3], |job| self.ended[cell.layout()[job.spec.queue].allocation.index()]);
                    let victims = self.victims.remove(&id).unwrap_or_default();
                    self.future.starts.insert(id, Start { at: self.now, placement, is_borrowed, victims, rests_on });
                }
                JobChange::Stop(stop) if let StopCause::Evict(by) = stop.cause => self.note_eviction(id, by),
                JobChange::Finish { .. } => self.future.ended.extend(self.awaited.take(&id)),
                _ => {}
            }
        }
        outbox.directives.into_iter().for_each(|order| self.obey(order));
    }

    fn obey(&mut self, order: Directive) {
        match order {
            Directive::Start { job, .. } => {
                let job = &self.scheduler.cell()[job];
                let (ends, pulls_image) = (self.end_of(job), job.spec.work.is_some());
                for worker in Vec::from_iter(job.live_workers().map(|(worker, _)| worker)) {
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

    /// Returns whether any were due. A node that is down is taken to stay so, and says nothing.
    fn end_workers(&mut self) -> bool {
        let mut any = false;
        while let Some((_, worker)) = self.endings.first().copied().filter(|&(at, _)| at <= self.now) {
            self.endings.pop_first();
            let (signalled, cell) = (self.workers.remove(&worker).is_some_and(|it| it.1), self.scheduler.cell());
            if let Some((job, attempt)) = cell.job(worker.job).and_then(|job| Some((job, job.attempt()?))) {
                let spot = attempt.workers.get(worker.worker as usize).map(|it| &it.placement);
                if spot.is_some_and(|spot| cell.status(spot.node).down_since.is_some()) {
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
