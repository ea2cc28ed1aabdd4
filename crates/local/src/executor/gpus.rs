//! Watching the GPUs while workers run: their faults, other people's processes, and workers that stray.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_core::cell::{Fault, ForeignUse};
use allot_core::directive::Report;
use allot_core::{JobId, WorkerId};
use allot_executor::xid::Blame;
use allot_executor::{Reports, lock};
use tokio::task::spawn_blocking;

use super::{LocalExecutor, Workers};
use crate::discovery::SUPERVISOR_NAME;
use crate::gpus::Gpus;
use crate::gpus::health::Events;
use crate::processes::Process;
use crate::protocol::Record;

/// The GPU memory at which foreign processes count. It is more than a desktop uses, and less than any training run.
const SUBSTANTIAL_MEMORY: u64 = 1 << 30;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A driver that hangs must not hold back the report of a worker's end for longer.
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
const STRAYS_KEPT: usize = 20;

pub struct GpuWatch {
    pub gpus: Gpus,
    node: String,
    workers: Workers,
    reports: Reports,
    /// This is held throughout a look, which may hang with the driver.
    events: Mutex<Events>,
    /// The lasting faults that were last reported.
    reported: Mutex<Option<Vec<Fault>>>,
    has_faults: AtomicBool,
    /// The latest jobs that were seen on a GPU not their own, each with that GPU.
    pub strays: Mutex<BTreeSet<(JobId, u16)>>,
}

impl GpuWatch {
    pub(super) fn new(gpus: Gpus, node: String, workers: Workers, reports: Reports) -> GpuWatch {
        let events = Mutex::new(gpus.subscribe());
        let (reported, has_faults, strays) = Default::default();
        GpuWatch { gpus, node, workers, reports, events, reported, has_faults, strays }
    }

    /// Reports the lasting faults again, since the first report may have come before the scheduler knew the node.
    pub(super) fn repeat_faults(&self) {
        if let Some(faults) = lock(&self.reported).as_ref().filter(|faults| !faults.is_empty()) {
            _ = self.reports.send(Report::Faults(self.node.clone(), faults.clone()));
        }
    }

    pub fn has_faults(&self) -> bool {
        self.has_faults.load(Ordering::Relaxed)
    }

    fn workers_on(&self, gpu: u16) -> Vec<WorkerId> {
        lock(&self.workers).iter().filter(|(_, handle)| handle.header.gpus.contains(&gpu)).map(|(&id, _)| id).collect()
    }

    fn tell_workers(&self, gpu: u16, report: fn(WorkerId, String) -> Report, text: &str) {
        for worker in self.workers_on(gpu) {
            _ = self.reports.send(report(worker, format!("GPU {gpu} of `{}` {text}", self.node)));
        }
    }

    /// Reports the events since the last look, and if `is_thorough` any change in the lasting faults. This blocks.
    pub(super) fn look(&self, is_thorough: bool) {
        let events = lock(&self.events);
        for (index, xid) in events.take() {
            for (gpu, _) in self.gpus.cards().filter(|(_, card)| card.index == index) {
                if xid.blame() == Blame::Gpu {
                    self.has_faults.store(true, Ordering::Relaxed);
                    let fault = Fault { gpu: Some(gpu), cause: format!("it reported {xid}") };
                    _ = self.reports.send(Report::Fault(self.node.clone(), fault));
                }
                let report = if xid.blame() == Blame::Program { Report::Noted } else { Report::Harmed };
                self.tell_workers(gpu, report, &format!("reported {xid}"));
            }
        }
        if !is_thorough {
            return;
        }
        let reported = lock(&self.reported).clone();
        let mut faults = Vec::new();
        for (gpu, trouble) in self.gpus.cards().filter_map(|(gpu, card)| Some((gpu, self.gpus.trouble(card)?))) {
            let fault = Fault { gpu: Some(gpu), cause: trouble.cause };
            // What a new server finds may be old, and a job that has lived with it is left to run.
            if trouble.harms_jobs && reported.as_ref().is_some_and(|reported| !reported.contains(&fault)) {
                self.tell_workers(gpu, Report::Harmed, &format!("failed: {}", fault.cause));
            }
            faults.push(fault);
        }
        if reported.as_ref() != Some(&faults) {
            self.has_faults.store(!faults.is_empty(), Ordering::Relaxed);
            let mut reported = lock(&self.reported);
            _ = self.reports.send(Report::Faults(self.node.clone(), reported.insert(faults).clone()));
        }
    }

    /// Looks before a worker's end is reported, so that a fault which caused it is known first.
    pub(crate) async fn look_at_end(self: Arc<Self>, has_failed: bool) {
        _ = tokio::time::timeout(LOOK_TIMEOUT, spawn_blocking(move || self.look(has_failed))).await;
    }

    pub(super) async fn keep_looking(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let watch = self.clone();
            _ = spawn_blocking(move || watch.look(true)).await;
        }
    }

    fn report_stray(&self, worker: WorkerId, gpu: u16) {
        let name = format!("GPU {gpu} of `{}`", self.node);
        let note =
            format!("it was seen on {name}, which is not its own; have it leave CUDA_VISIBLE_DEVICES as it is given");
        let mut strays = lock(&self.strays);
        if strays.insert((worker.job, gpu)) && strays.len() > STRAYS_KEPT {
            strays.pop_first();
        }
        _ = self.reports.send(Report::Noted(worker, note));
        for owner in self.workers_on(gpu).into_iter().filter(|owner| owner.job != worker.job) {
            _ = self.reports.send(Report::Noted(owner, format!("job {} was seen on its {name}", worker.job)));
        }
    }
}

impl LocalExecutor {
    fn records_of(&self, workers: Vec<WorkerId>) -> impl Iterator<Item = (WorkerId, Record)> {
        workers.into_iter().map(|id| (id, self.files(id).read().unwrap_or_default()))
    }

    fn worker_of(&self, process: Process) -> Option<WorkerId> {
        let is_supervisor = |above: Process| above.name().as_deref() == SUPERVISOR_NAME.to_str().ok();
        let may_be_ours = process.tag().is_some() || process.ancestors().any(is_supervisor);
        let workers = if may_be_ours { lock(&self.workers).keys().copied().collect() } else { Vec::new() };
        self.records_of(workers).find(|(_, record)| record.owns(process)).map(|(id, _)| id)
    }

    /// Returns the processes that keep GPUs from being handed out, and reports those that are our workers'.
    pub(super) fn find_foreign_use(&self, watch: &GpuWatch) -> Vec<ForeignUse> {
        let mut found = Vec::new();
        for (gpu, _) in watch.gpus.cards().filter(|(_, card)| !card.is_divided) {
            // Records are read before and after NVML is asked, so that a worker which starts or ends meanwhile is not
            // taken for a foreign process.
            let mut ours: Vec<_> = self.records_of(watch.workers_on(gpu)).collect();
            let running = watch.gpus.processes(gpu);
            ours.extend(self.records_of(watch.workers_on(gpu)));
            let mut foreign = Vec::new();
            for (pid, memory) in running {
                // Inside a container NVML gives the host's pids, which mean nothing here. On a GPU that has our own
                // workers, such a pid is assumed to be ours.
                let process = Process::of(pid as i32);
                let is_ours = |process: Process| ours.iter().any(|(_, record)| record.owns(process));
                if ours.is_empty() || process.is_some_and(|process| !is_ours(process)) {
                    let stray = process.filter(|_| !lock(&self.settings).pretend).and_then(|it| self.worker_of(it));
                    if let Some(worker) = stray.filter(|worker| !watch.workers_on(gpu).contains(worker)) {
                        watch.report_stray(worker, gpu);
                    }
                    let name = process.and_then(Process::name).unwrap_or_else(|| "name unknown".to_owned());
                    foreign.push(ForeignUse { gpu, pid, name, memory });
                }
            }
            if foreign.iter().map(|usage| usage.memory).sum::<u64>() >= SUBSTANTIAL_MEMORY {
                // Memory is rounded up, so that a busy foreign process does not cause a commit at every poll.
                let coarse = |memory: u64| memory.next_multiple_of(SUBSTANTIAL_MEMORY / 4);
                found.extend(foreign.into_iter().map(|usage| ForeignUse { memory: coarse(usage.memory), ..usage }));
            }
        }
        found.sort_by_key(|process| (process.gpu, process.pid));
        found
    }
}
