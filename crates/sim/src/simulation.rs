//! The simulation's event loop and virtual clock. Starting a job and planning take no simulated time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use allot_api::cluster::ClusterFile;
use allot_api::job::check_name_and_limit;
use allot_api::value::Words;
use allot_core::cell::{Change, JobChange, Outbox};
use allot_core::edit::Edit;
use allot_core::job::{Job, Phase, StopCause, WorkerEnd};
use allot_core::refusal::quoted;
use allot_core::scheduler::Request;
use allot_core::units::WHOLE;
use allot_core::{JobId, Refusal, Scheduler, Span, Time, WorkerId, refuse};

use crate::budgets::Budgets;
use crate::events::{Event, USER};
use crate::scenario::{Listed, Scenario, Workload};
use crate::summary::History;
use crate::workers::{Behaviour, Workers};

/// A callback that runs after each round of changes. Its flag says whether planning has come to rest.
pub type Observer = Box<dyn FnMut(&Simulation, &Outbox, bool)>;

/// Runs a [`Scenario`] through the real scheduler, with simulated workers.
#[derive(Default)]
pub struct Simulation {
    pub(crate) scheduler: Scheduler,
    pub(crate) now: Time,
    until: Option<Time>,
    pub(crate) workload: Arc<Workload>,
    pub(crate) default_workspace: Option<String>,
    /// The jobs yet to arrive. This field and the next two identify a job by its index in the workload.
    arrivals: VecDeque<usize>,
    pub(crate) accepted: Vec<Option<JobId>>,
    pub(crate) refusals: BTreeMap<usize, Refusal>,
    events: VecDeque<(Time, Event)>,
    /// The latest job submitted under each name that other jobs or events refer to.
    ids: BTreeMap<String, Option<JobId>>,
    pub(crate) workers: Workers,
    pub(crate) finished: BTreeMap<JobId, Arc<Job>>,
    /// The history of each job that has been evicted or requeued.
    pub(crate) histories: BTreeMap<JobId, History>,
    /// One warning for each event that the scheduler refused, and for each time that a budget was spent.
    pub(crate) warnings: Vec<String>,
    /// The GPU time that the allocations have had, in GPU thousandths times milliseconds.
    pub(crate) gpu_time: u128,
    gpus_allocated: u64,
    pub(crate) budgets: Budgets,
    observer: Option<Observer>,
}

impl Simulation {
    pub fn new(Scenario { cluster: file, workload, default_workspace }: &Scenario) -> Result<Simulation, Refusal> {
        if file.nodes.is_empty() {
            refuse!(Invalid, "the simulation has no nodes; list some under `nodes`");
        }
        let mut order: Vec<usize> = (0..workload.jobs.len()).collect();
        order.sort_by_key(|&number| workload.jobs[number].at);
        let mut simulation = Simulation {
            until: file.until.as_ref().map(|until| Time(until.0.0)),
            workload: workload.clone(),
            default_workspace: default_workspace.clone(),
            accepted: vec![None; order.len()],
            arrivals: order.into(),
            ..Simulation::default()
        };
        let first = Event::Apply { edit: Edit::Apply { spec: file.spec()?, prune: false }, force: false };
        first.happen(&mut simulation.scheduler, &mut simulation.workers, Time(0), None)?;
        simulation.load_events(file)?;
        let budgets = file.budgets.as_deref().unwrap_or_default();
        allot_api::budget::Budget::check_all(budgets, simulation.scheduler.cell().layout())?;
        simulation.budgets = Budgets::new(budgets);
        for number in 0..workload.jobs.len() {
            simulation.check_job(number)?;
        }

        let awaited = workload
            .files()
            .flat_map(|job| [&job.after, &job.after_any, &job.after_failure, &job.after_each])
            .flat_map(Words::of);
        let named = simulation.events.iter().filter_map(|(_, event)| event.job()).chain(awaited.map(String::as_str));
        simulation.ids = named.map(|name| (name.to_owned(), None)).collect();
        Ok(simulation)
    }

    fn load_events(&mut self, file: &ClusterFile) -> Result<(), Refusal> {
        if file.events.is_empty() {
            return Ok(());
        }
        let jobs: BTreeSet<&str> = self.workload.jobs.iter().filter_map(|job| job.name.as_deref()).collect();
        let mut nodes: BTreeSet<String> =
            self.scheduler.cell().layout().nodes().map(|(_, node)| node.machine.name.clone()).collect();
        for later in file.events.iter().filter_map(|entry| entry.apply.as_ref()) {
            nodes.extend(later.spec()?.nodes.into_iter().map(|machine| machine.name));
        }
        let mut events = Vec::new();
        for (number, entry) in (1..).zip(&file.events) {
            let checked = Event::new(entry).and_then(|event| match (&event, event.job()) {
                (_, Some(job)) if !jobs.contains(job) => Err(Refusal::unknown("job", job, jobs.iter().copied())),
                (Event::Down(node, _) | Event::Drain(node, _) | Event::Health(node, ..), _)
                    if !nodes.contains(node) =>
                {
                    Err(Refusal::unknown("node", node, nodes.iter().map(String::as_str)))
                }
                _ => Ok(event),
            });
            let event = checked.map_err(|refusal| Refusal::invalid(format!("event {number}: {refusal}")))?;
            events.push((Time(entry.at.as_ref().map_or(0, |at| at.0.0)), event));
        }
        events.sort_by_key(|&(at, _)| at);
        self.events = events.into();
        Ok(())
    }

    /// Refuses a job that has no duration, or that would keep the simulation running for ever.
    fn check_job(&self, number: usize) -> Result<(), Refusal> {
        let job = &self.workload.jobs[number];
        let name = || self.workload.name(number);
        let Some(duration) = job.duration else {
            refuse!(Invalid, "job {} has no `duration`; say how long it runs, such as 10m", quoted(&name()));
        };
        let is_cancelled =
            || self.events.iter().any(|(at, e)| *at > job.at && matches!(e, Event::Cancel(other) if *other == name()));
        let fastest =
            || self.scheduler.cell().layout().nodes().map(|(_, node)| node.machine.speed).max().unwrap_or(WHOLE);
        let times_out = || job.time_limit.is_some_and(|limit| limit.0.saturating_mul(fastest()) / WHOLE < duration.0);
        if job.template.file.restart.as_ref().is_some_and(|restart| restart.0)
            && self.until.is_none()
            && !times_out()
            && !is_cancelled()
        {
            refuse!(
                Invalid,
                "job {} restarts for ever, so the run would never end; set `until`, or cancel it",
                quoted(&name())
            );
        }
        Ok(())
    }

    pub fn observe(&mut self, observer: Observer) {
        self.observer = Some(observer);
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// Returns the workers that are really running, including those that the scheduler considers lost.
    pub fn running_workers(&self) -> impl Iterator<Item = WorkerId> {
        self.workers.running()
    }

    /// Calls `act` on the scheduler between steps, and lets the consequences play out.
    pub fn intervene<T>(&mut self, act: impl FnOnce(&mut Scheduler, Time) -> T) -> T {
        let result = act(&mut self.scheduler, self.now);
        self.settle();
        result
    }

    /// Runs until nothing more can happen, or until the scenario's `until`.
    /// `progress` is called regularly with the numbers of jobs that have arrived and that have ended.
    pub fn run(&mut self, mut progress: impl FnMut(usize, usize)) {
        self.settle();
        while !self.is_over() && self.step(self.until.unwrap_or(Time::NEVER), &mut progress) {}
    }

    /// Whether all that is left is for quarantines and probations to run out.
    fn is_over(&self) -> bool {
        let cell = self.scheduler.cell();
        let has_work = cell.jobs().next().is_some() || self.workers.running().next().is_some();
        cell.first_health_alarm().is_some() && self.arrivals.is_empty() && self.events.is_empty() && !has_work
    }

    /// Runs through everything that happens up to and at `end`.
    pub fn run_to(&mut self, end: Time) {
        self.settle();
        while self.step(end, &mut |_, _| {}) {}
    }

    /// Returns the time of the next arrival, event, worker ending or scheduler deadline.
    pub fn next_moment(&mut self) -> Option<Time> {
        let arrival = self.arrivals.front().map(|&number| self.workload.jobs[number].at);
        let event = self.events.front().map(|&(at, _)| at);
        let renewal = self.budgets.next_renewal(&self.scheduler);
        [arrival, event, renewal, self.workers.next_event(), self.scheduler.next_deadline()].into_iter().flatten().min()
    }

    /// Plays out the next moment. Returns false if there is none by `end`.
    fn step(&mut self, end: Time, progress: &mut impl FnMut(usize, usize)) -> bool {
        let Some(next) = self.next_moment() else { return false };
        self.advance_clock(next.min(end));
        if next > end {
            return false;
        }
        self.settle();
        while let Some((_, event)) = self.events.pop_front_if(|(at, _)| *at <= next) {
            let job = event.job().and_then(|name| self.ids[name]);
            let happened = event.happen(&mut self.scheduler, &mut self.workers, self.now, job);
            self.settle();
            if let Err(refusal) = happened {
                self.warnings.push(format!("the event at {} did nothing: {refusal}", Span(next.0)));
            }
        }
        while let Some(number) = self.arrivals.pop_front_if(|number| self.workload.jobs[*number].at <= next) {
            self.arrive(number);
            self.settle();
            progress(self.accepted.len() - self.arrivals.len(), self.finished.len());
        }
        progress(self.accepted.len() - self.arrivals.len(), self.finished.len());
        true
    }

    fn advance_clock(&mut self, to: Time) {
        let cell = self.scheduler.cell();
        let elapsed = u128::from((to - self.now).0);
        let used: u64 =
            (0..cell.layout().queues.len() as u32).map(|queue| cell.queue(allot_core::QueueId(queue)).used.gpu).sum();
        // Jobs that outlast a shrink still occupy their GPUs.
        self.gpu_time += u128::from(self.gpus_allocated.max(used)) * elapsed;
        self.now = self.now.max(to);
        self.budgets.review(&mut self.scheduler, self.now, &mut self.warnings);
    }

    fn arrive(&mut self, number: usize) {
        let listed = &self.workload.jobs[number];
        let name = self.workload.name(number);
        let ended = |id: JobId| self.finished.range(id.span()).map(|(_, job)| job.state()).collect();
        match self.request(listed, name.clone()).and_then(|request| self.scheduler.submit(self.now, request, ended)) {
            Ok(id) => {
                if let Some(latest) = self.ids.get_mut(&name) {
                    *latest = Some(id);
                }
                if let Some(behaviour) = Behaviour::of(listed) {
                    self.workers.add(behaviour);
                }
                self.accepted[number] = Some(id);
            }
            Err(refusal) => {
                self.refusals.insert(number, refusal);
            }
        }
    }

    fn request(&self, Listed { template, time_limit, .. }: &Listed, name: String) -> Result<Request, Refusal> {
        let find = |name: &str| match self.ids[name] {
            Some(id) => Ok(id),
            None => refuse!(Invalid, "there is no job {} to wait for; name one already submitted", quoted(name)),
        };
        check_name_and_limit(Some(&name), *time_limit)?;
        if template.file.scheduler.is_some() {
            refuse!(Invalid, "no outside scheduler runs in a simulation; leave `scheduler` out");
        }
        let request = template.file.request(template.simulation.user.as_deref().unwrap_or(USER), find)?;
        let workspace = request.workspace.or_else(|| self.default_workspace.clone());
        let kind = template.simulation.kind.as_ref().map(|kind| kind.0).unwrap_or_default();
        Ok(Request { name, kind, time_limit: *time_limit, workspace, ..request })
    }

    /// Returns the jobs that have ended, followed by the live ones.
    pub(crate) fn all_jobs(&self) -> impl Iterator<Item = &Job> {
        self.finished.values().map(|job| &**job).chain(self.scheduler.cell().jobs())
    }

    /// Applies all endings that are due, including those that timers and evictions cause, and only then plans.
    /// Repeats this until nothing changes.
    fn settle(&mut self) {
        let mut planned = false;
        loop {
            let mut reports = Vec::new();
            let outbox = self.scheduler.take_outbox();
            self.record_changes(&outbox);
            for &directive in &outbox.directives {
                self.workers.execute(self.scheduler.cell(), self.now, directive, &mut reports);
            }
            let started = reports.len();
            self.workers.report_ended(self.scheduler.cell(), self.now, &mut reports);
            let any_ended = reports.len() > started;
            let at_rest = planned && reports.is_empty();
            if let Some(mut observer) = self.observer.take() {
                observer(self, &outbox, at_rest);
                self.observer = Some(observer);
            }
            for job in &outbox.finished {
                self.budgets.settle(job, self.scheduler.cell().layout(), self.now);
            }
            self.finished.extend(outbox.finished.into_iter().map(|job| (job.id, job)));
            for report in reports {
                self.scheduler.report(self.now, report);
            }
            if at_rest {
                return;
            } else if any_ended {
                planned = false;
            } else if !planned {
                self.scheduler.fire_timers(self.now);
                if self.scheduler.cell().outbox().changes.is_empty() {
                    self.scheduler.plan(self.now);
                    planned = true;
                }
            }
        }
    }

    /// Records the changes that affect checkpoints and the summary.
    fn record_changes(&mut self, outbox: &Outbox) {
        let cell = self.scheduler.cell();
        let mut interrupted = BTreeMap::new();
        for (at, change) in &outbox.changes {
            match change {
                Change::Layout(layout) => {
                    self.gpus_allocated = layout.allocations().map(|(id, _)| layout.allocation_size(id).gpu).sum();
                }
                Change::Job(job, JobChange::Stop(stop))
                    if matches!(stop.cause, StopCause::Evict(_) | StopCause::Fault(_)) =>
                {
                    interrupted.entry(*job).or_insert((0, *at, matches!(stop.cause, StopCause::Evict(_))));
                }
                Change::Job(job, JobChange::Worker(worker, Phase::Ended(WorkerEnd::Lost(_)))) => {
                    // An attempt that was stopping already has had its checkpoint counted.
                    let attempt = cell.job(*job).and_then(|job| job.attempts.last());
                    let is_first = |attempt: &&allot_core::job::Attempt| {
                        attempt.stop.as_ref().is_none_or(|stop| stop.cause == StopCause::Worker(*worker))
                    };
                    if let Some(attempt) = attempt.filter(is_first) {
                        let silent_since = cell.status(attempt.workers[*worker as usize].placement.node).down_since;
                        interrupted.entry(*job).or_insert((*worker, silent_since.unwrap_or(*at), false));
                    }
                }
                Change::Job(job, JobChange::Worker(_, Phase::Ended(WorkerEnd::Exited { signalled: false, .. }))) => {
                    let mut attempts = cell.job(*job).into_iter().flat_map(|job| job.attempts.iter().rev());
                    let ended = attempts.find(|attempt| attempt.workers.iter().any(|worker| worker.end().is_some()));
                    if !ended.is_some_and(|attempt| self.workers.crashed.contains_key(&(*job, attempt.number))) {
                        self.workers.forget_checkpoint(*job);
                    }
                }
                Change::Job(id, JobChange::Requeue { .. }) => {
                    let ended = outbox.finished.iter().map(|job| &**job).filter(|job| job.id == *id);
                    let mut attempts = cell.job(*id).into_iter().chain(ended).flat_map(|job| job.attempts.iter().rev());
                    if let Some(attempt) = attempts.find(|attempt| attempt.result.is_some()) {
                        let history = self.histories.entry(*id).or_default();
                        *history =
                            history.after(attempt, self.workers.crashed.get(&(*id, attempt.number)).copied(), *at);
                    }
                }
                _ => {}
            }
        }
        for (job, (worker, cut_off, is_eviction)) in interrupted {
            let attempt = cell.job(job).and_then(|job| job.attempts.last()).map_or(0, |attempt| attempt.number);
            let kept = self.workers.checkpoint(WorkerId { job, attempt, worker }, cut_off, self.now);
            if let Some(kept) = kept.filter(|_| !self.workers.crashed.contains_key(&(job, attempt))) {
                let history = self.histories.entry(job).or_default();
                let sum = if is_eviction { &mut history.checkpointed } else { &mut history.checkpointed_at_faults };
                *sum = *sum + kept;
            }
        }
    }
}
