//! Passing the core's orders to the executor.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use allot_api::job::JobFile;
use allot_core::cell::{Cell, Outbox};
use allot_core::executor::{Environment, Launch, LaunchWorker, Order, Program, Report};
use allot_core::job::{Job, Phase, StopCause, WorkerEnd};
use allot_core::{JobId, Span, WorkerId};
use allot_store::{Reader, Submitted};
use tokio::sync::mpsc::UnboundedSender;

use super::{Desk, wall_clock};
use crate::runner::Runner;

/// Commands and environments stay on disk, since a hundred thousand waiting jobs' would not fit in memory. A few are
/// kept at hand for jobs that start at once and for arrays.
const COMMANDS_KEPT: usize = 64;

pub struct Dispatcher {
    pub runner: Runner,
    reports: UnboundedSender<Report>,
    commands: BTreeMap<JobId, (String, Environment)>,
}

impl Dispatcher {
    pub fn new(runner: Runner, reports: UnboundedSender<Report>) -> Dispatcher {
        Dispatcher { runner, reports, commands: BTreeMap::new() }
    }

    pub fn remember(&mut self, submitted: BTreeMap<JobId, Submitted>) {
        self.commands.extend(submitted.into_iter().map(|(id, job)| (id, (job.request, job.environment))));
    }

    /// After an error some jobs are not launched, and the standing orders must be given.
    pub async fn dispatch(&mut self, desk: &Desk, reader: &Reader, outbox: &Outbox) -> allot_store::Result<()> {
        let (cell, mut outcome) = (desk.scheduler.cell(), Ok(()));
        for &order in &outbox.orders {
            let job = match order {
                Order::Stop { worker, kill_at } => {
                    let stop = cell.job(worker.job).and_then(|job| job.attempt()?.stop.as_ref());
                    if stop.is_some_and(|stop| matches!(stop.cause, StopCause::Cancel(_) | StopCause::TimeLimit)) {
                        self.runner.kubernetes().into_iter().for_each(|cluster| cluster.note_unwanted(worker));
                    }
                    self.runner.ensure_stopped(worker, kill_at - wall_clock());
                    continue;
                }
                Order::Kill { worker } => {
                    self.runner.ensure_killed(worker);
                    continue;
                }
                Order::Warn { worker } => {
                    self.runner.ensure_warned(worker);
                    continue;
                }
                // One that was evicted in the same batch is never launched; its stop order ends it.
                Order::Start { job, attempt } => cell.job(job).filter(|job| {
                    job.attempt().is_some_and(|open| open.number == attempt && open.stop.is_none())
                        && job.live_workers().any(|(worker, _)| !self.runner.knows(worker))
                }),
                Order::Probe { job } => cell.job(job).filter(|job| job.is_pending()),
            };
            // One unreadable record must not hold up the rest, but a database that is away would make each wait.
            if let Some(job) = job.filter(|_| !matches!(outcome, Err(allot_store::Error::Silent))) {
                outcome = self.launch(desk, reader, job).await.and(outcome);
            }
        }
        self.commands.retain(|&root, _| cell.members(root).next().is_some());
        // The oldest are the nearest to the front of their lines.
        while self.commands.len() > COMMANDS_KEPT {
            self.commands.pop_last();
        }
        outcome
    }

    /// Starts the open attempt, or else probes with the last.
    async fn launch(&mut self, desk: &Desk, reader: &Reader, job: &Job) -> allot_store::Result<()> {
        let (cell, run_as) = (desk.scheduler.cell(), desk.registry.run_as(&job.spec.user));
        let (Some(attempt), nothing) = (job.attempts.last(), Default::default()) else { return Ok(()) };
        let (program, environment) = match self.commands.entry(job.id.root()) {
            _ if job.is_outside() => (Default::default(), &nothing),
            entry => {
                let (file, environment) = match entry {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => place.insert(reader.submission(job.id.root()).await?),
                };
                let (file, lost) = JobFile::salvage(file);
                // Without all its keys it would be another job.
                if let Some(key) = lost.first() {
                    let cause = format!("its stored `{key}` cannot be read; submit it afresh");
                    let end = WorkerEnd::Unlaunchable { code: 125, cause };
                    let ends =
                        job.live_workers().map(|(worker, _)| Report::Ended { worker, at: desk.now, end: end.clone() });
                    ends.for_each(|report| _ = self.reports.send(report));
                    return Ok(());
                }
                (Program { run_as, ..file.program() }, &*environment)
            }
        };
        let workers = (0..).zip(&attempt.workers).filter(|(_, worker)| job.is_pending() || worker.end().is_none());
        let workers = workers.map(|(number, worker)| LaunchWorker {
            number,
            machine: &cell.layout()[worker.spot.node].machine,
            demand: &job.spec.shape.groups[usize::from(worker.spot.group)].demand,
            gpus: &worker.spot.gpus,
            has_started: worker.phase != Phase::Starting,
        });
        let (grace, workers, with_token) = (cell.grace(job), workers.collect(), desk.with_token(job, environment));
        let environment = with_token.as_ref().unwrap_or(environment);
        let launch = Launch { job, attempt: attempt.number, program: &program, environment, grace, workers };
        match job.is_pending() {
            true => self.runner.probe(launch),
            false => self.runner.ensure_running(launch),
        }
        Ok(())
    }

    /// A database restored from a backup may know nothing of a worker that runs, and would give its room away.
    pub fn stop_if_unwanted(&self, cell: &Cell, worker: WorkerId) {
        let is_known =
            cell.job(worker.job).and_then(Job::attempt).is_some_and(|attempt| attempt.number == worker.attempt);
        if !is_known && self.runner.knows(worker) {
            self.runner.ensure_stopped(worker, Span::ZERO);
        }
    }
}
