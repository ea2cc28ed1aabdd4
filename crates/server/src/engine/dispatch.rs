//! Passing the core's orders to the executor.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::job::JobFile;
use allot_core::cell::{Cell, Outbox};
use allot_core::executor::{Environment, Executor, Launch, LaunchWorker, Order, Program, Report};
use allot_core::job::{Job, Phase, WorkerEnd};
use allot_core::{JobId, Span, WorkerId};
use allot_local::LocalExecutor;
use allot_store::{Reader, Submitted};
use tokio::sync::mpsc::UnboundedSender;

/// Commands and environments stay on disk, since a hundred thousand waiting jobs' would not fit in memory. A few are
/// kept at hand for jobs that start at once and for arrays.
const COMMANDS_KEPT: usize = 64;

pub struct Dispatcher {
    pub executor: Arc<LocalExecutor>,
    reports: UnboundedSender<Report>,
    commands: BTreeMap<JobId, (String, Environment)>,
}

impl Dispatcher {
    pub fn new(executor: Arc<LocalExecutor>, reports: UnboundedSender<Report>) -> Dispatcher {
        Dispatcher { executor, reports, commands: BTreeMap::new() }
    }

    pub fn remember(&mut self, submitted: BTreeMap<JobId, Submitted>) {
        self.commands.extend(submitted.into_iter().map(|(id, job)| (id, (job.request, job.environment))));
    }

    pub async fn dispatch(&mut self, cell: &Cell, reader: &Reader, outbox: &Outbox) {
        for &order in &outbox.orders {
            match order {
                Order::Stop { worker, kill_at } => self.executor.ensure_stopped(worker, kill_at - allot_local::now()),
                Order::Start { job, attempt } => {
                    // One that was evicted in the same batch is never launched; its stop order ends it.
                    let is_wanted =
                        |job: &&Job| job.attempt().is_some_and(|open| open.number == attempt && open.stop.is_none());
                    if let Some(job) = cell.job(job).filter(is_wanted) {
                        self.start(cell, reader, job, attempt).await;
                    }
                }
            }
        }
        self.commands.retain(|&root, _| cell.members(root).next().is_some());
        // The oldest are the nearest to the front of their lines.
        while self.commands.len() > COMMANDS_KEPT {
            self.commands.pop_last();
        }
    }

    async fn command(&mut self, reader: &Reader, root: JobId) -> allot_store::Result<(Program, &Environment)> {
        let (file, environment) = match self.commands.entry(root) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(place) => place.insert(reader.submission(root).await?),
        };
        Ok((serde_json::from_str::<JobFile>(file)?.program(), environment))
    }

    async fn start(&mut self, cell: &Cell, reader: &Reader, job: &Job, attempt: u32) {
        let executor = self.executor.clone();
        match self.command(reader, job.id.root()).await {
            Ok((program, environment)) => {
                let workers = job.live_workers().map(|(id, worker)| LaunchWorker {
                    number: id.worker,
                    demand: &job.spec.shape.groups[usize::from(worker.spot.group)].demand,
                    gpus: &worker.spot.gpus,
                    has_started: worker.phase != Phase::Starting,
                });
                let (grace, gang_size, workers) = (cell.grace(job), job.spec.shape.workers(), workers.collect());
                executor.ensure_running(Launch {
                    job: job.id,
                    attempt,
                    program: &program,
                    environment,
                    grace,
                    gang_size,
                    workers,
                });
            }
            Err(error) => {
                let end = WorkerEnd::LaunchFault(format!("its command could not be read from the database: {error}"));
                for (worker, _) in job.live_workers().filter(|&(worker, _)| !executor.knows(worker)) {
                    _ = self.reports.send(Report::Ended { worker, at: allot_local::now(), end: end.clone() });
                }
            }
        }
    }

    /// A database restored from a backup may know nothing of a worker that runs, and would give its room away.
    pub fn stop_if_unwanted(&self, cell: &Cell, worker: WorkerId) {
        let is_known =
            cell.job(worker.job).and_then(Job::attempt).is_some_and(|attempt| attempt.number == worker.attempt);
        if !is_known && self.executor.knows(worker) {
            self.executor.ensure_stopped(worker, Span::ZERO);
        }
    }
}
