//! Nodes that fall silent, come back, drain, or carry other people's processes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Scheduler;
use crate::cell::{Assignment, Change, LostWorker, NodeStatus, OutsideUse};
use crate::explain::Reason;
use crate::job::{Job, StopCause, WorkerEnd};
use crate::network::Survey;
use crate::units::WHOLE;
use crate::{JobId, NodeId, Refusal, Span, Time, WorkerId, refuse};

const IMAGES_KEPT: usize = 16;

impl Scheduler {
    /// Changes a node's status. To mark it down, keep an earlier `down_since`.
    pub fn update_node(&mut self, now: Time, node: NodeId, update: impl FnOnce(&mut NodeStatus)) {
        let mut status = self.cell.status(node).clone();
        update(&mut status);
        if status != *self.cell.status(node) {
            if status.down_since.is_none() {
                self.node_deadlines.retain(|&(_, other)| other != node);
            }
            let has_come_or_gone = status.takes_work() != self.cell.status(node).takes_work();
            let old = self.cell.status(node);
            let bears_on_gangs = (old.down_since, old.is_gone) != (status.down_since, status.is_gone);
            self.cell.apply(now, Change::Node(node, status));
            if bears_on_gangs {
                for job in self.cell.jobs_on(node) {
                    self.watch_nodes_of(job);
                }
            }
            if has_come_or_gone {
                self.cell.wake_delayed_jobs(now, &[node]);
            }
        }
    }

    pub fn set_node_down(&mut self, now: Time, node: NodeId, down: bool) {
        self.update_node(now, node, |status| status.down_since = down.then(|| status.down_since.unwrap_or(now)));
    }

    /// Records what external workers take of a node. Their GPUs are counted against devices that no job holds, and
    /// where possible against the same ones as before.
    pub fn set_outside_use(&mut self, now: Time, node: NodeId, mut outside: OutsideUse) {
        let status = self.cell.status(node);
        let assignments = self.cell.assignments(node);
        let mut devices: Vec<u16> = (0..self.cell.layout()[node].machine.gpus).rev().collect();
        devices.sort_by_cached_key(|device| {
            let is_held = |claim| {
                assignments.iter().any(|assignment| assignment.is_claim() == claim && assignment.gpus.contains(device))
            };
            let is_in_use =
                is_held(false) || status.lost_workers.iter().any(|lost_worker| lost_worker.gpus.contains(device));
            (is_in_use, is_held(true), !status.outside.as_ref().is_some_and(|old| old.gpus.contains(device)))
        });
        outside.gpus = devices.into_iter().take((outside.size.gpu / WHOLE) as usize).collect();
        outside.gpus.sort_unstable();
        self.update_node(now, node, |status| {
            status.outside = (outside != OutsideUse::default()).then(|| outside.into())
        });
    }

    /// Has the jobs that hold a node's GPUs save their work and start again.
    pub fn vacate_gpus(&mut self, now: Time, node: NodeId, cause: &str) {
        let holders = self.cell.assignments(node).iter().filter(|it| !it.is_claim() && !it.gpus.is_empty());
        for id in Vec::from_iter(holders.map(|assignment| assignment.job)) {
            if !self.cell[id].is_external() {
                self.cell.stop(now, id, crate::job::StopCause::Fault(cause.to_owned()));
            }
        }
    }

    pub fn set_survey(&mut self, now: Time, survey: Survey) {
        if survey != *self.cell.survey() {
            self.cell.apply(now, Change::Survey(Arc::new(survey)));
        }
    }

    /// Records that a worker's node has its image, now that the worker has started.
    pub(super) fn note_image(&mut self, now: Time, worker: WorkerId) {
        let job = &self.cell[worker.job];
        let Some(((image, _), attempt)) = job.spec.work.as_ref().and_then(|work| work.image.clone()).zip(job.attempt())
        else {
            return;
        };
        self.update_node(now, attempt.workers[worker.worker as usize].placement.node, |status| {
            // Each change is stored, so an image that is already among the newer half keeps its place.
            if status.images.iter().rev().take(IMAGES_KEPT / 2).all(|known| *known != image) {
                status.images.retain(|known| *known != image);
                status.images.drain(..status.images.len().saturating_sub(IMAGES_KEPT - 1));
                status.images.push(image);
            }
        });
    }

    pub(super) fn watch_down_nodes(&mut self) {
        self.node_deadlines.clear();
        for node in self.cell.layout().node_ids() {
            self.watch(node);
        }
    }

    /// Returns when a job's workers on a node that is down are given up. Returns `None` if the job may still be running
    /// unharmed, since it would then run twice at once.
    fn given_up_at(&self, node: NodeId, assignment: &Assignment) -> Option<Time> {
        let status = self.cell.status(node);
        let allocation = &self.cell.layout()[assignment.allocation];
        let since = status.down_since?;
        let attempt = self.cell[assignment.job].attempt()?;
        let is_cancelled = attempt.stop.as_ref().is_some_and(|stop| matches!(stop.cause, StopCause::Cancel(_)));
        let is_silent = |node| self.cell.status(node).down_since.is_some() && !self.cell.status(node).is_gone;
        let is_broken = attempt.workers.iter().any(|worker| !is_silent(worker.placement.node));
        match allocation.given_node_timeout() {
            _ if status.is_gone => Some(since),
            None if !is_broken && !is_cancelled => None,
            _ => Some(since + allocation.node_timeout),
        }
    }

    /// Sets the deadlines for giving up a node's workers, if the node is down.
    fn watch(&mut self, node: NodeId) {
        if self.cell.status(node).down_since.is_some() {
            let deadlines: Vec<Time> = self
                .cell
                .assignments(node)
                .iter()
                .filter_map(|assignment| self.given_up_at(node, assignment))
                .collect();
            self.node_deadlines.extend(deadlines.into_iter().map(|at| (at, node)));
        }
    }

    /// Sets the deadlines on a job's nodes. Call it after anything that affects when its workers are given up.
    pub(super) fn watch_nodes_of(&mut self, job: JobId) {
        let attempt = self.cell.job(job).and_then(|job| job.attempt());
        let nodes: BTreeSet<NodeId> =
            attempt.iter().flat_map(|attempt| &attempt.workers).map(|worker| worker.placement.node).collect();
        for node in nodes {
            self.watch(node);
        }
    }

    pub(super) fn lose_overdue_workers(&mut self, now: Time, node: NodeId) {
        let status = self.cell.status(node);
        let name = &self.cell.layout()[node].machine.name;
        let cause = match status.down_since {
            None => return,
            Some(_) if status.is_gone => format!("node `{name}` has gone"),
            Some(since) => format!("node `{name}` did not answer for {}", now - since),
        };
        self.lose_workers(now, node, &cause, |scheduler, assignment| {
            scheduler.given_up_at(node, assignment).is_some_and(|at| at <= now)
        });
    }

    fn lose_workers(
        &mut self,
        now: Time,
        node: NodeId,
        cause: &str,
        is_lost: impl Fn(&Scheduler, &Assignment) -> bool,
    ) {
        let lost_workers =
            self.cell.assignments(node).iter().filter(|assignment| is_lost(self, assignment)).filter_map(
                |assignment| {
                    let (worker, _) =
                        self.cell[assignment.job].live_workers().find(|(id, _)| id.worker == assignment.worker)?;
                    Some(LostWorker { worker, demand: assignment.demand.clone(), gpus: assignment.gpus.clone() })
                },
            );
        let lost_workers: Vec<LostWorker> = lost_workers.collect();
        if lost_workers.is_empty() {
            return;
        }
        let mut status = self.cell.status(node).clone();
        status.lost_workers.extend(lost_workers.iter().cloned());
        self.cell.apply(now, Change::Node(node, status));
        for lost in lost_workers {
            self.end_worker(now, lost.worker, now, WorkerEnd::Lost(cause.to_owned()));
        }
    }

    fn silent_nodes_of(&self, job: &Job) -> BTreeSet<NodeId> {
        let nodes = job.live_workers().map(|(_, worker)| worker.placement.node);
        nodes.filter(|&node| self.cell.status(node).down_since.is_some()).collect()
    }

    /// Gives up a job's or an array's workers on silent nodes, because a user says that they no longer run.
    pub fn give_up(&mut self, now: Time, id: JobId, user: &str) -> Result<(), Refusal> {
        let nodes: BTreeSet<NodeId> = self.cell.members(id).flat_map(|job| self.silent_nodes_of(job)).collect();
        if nodes.is_empty() {
            refuse!(Conflict, "job {id} has no worker on a node that is silent; to stop it, use `allot cancel {id}`");
        }
        for node in nodes {
            let cause = format!("{user} gave it up while node `{}` was silent", self.cell.layout()[node].machine.name);
            self.lose_workers(now, node, &cause, |_, assignment| id.span().contains(&assignment.job));
        }
        Ok(())
    }

    /// Explains what will happen to a job that has workers on silent nodes.
    pub fn explain_silence(&self, id: JobId, now: Time) -> Option<Reason> {
        let node = *self.silent_nodes_of(self.cell.job(id)?).first()?;
        let name = &self.cell.layout()[node].machine.name;
        let since = self.cell.status(node).down_since?;
        let whole = |span: Span| Span::secs(span.0.div_ceil(1000));
        let what_follows =
            match self.given_up_at(node, self.cell.assignments(node).iter().find(|assignment| assignment.job == id)?) {
                Some(at) => format!("it is given up in {}", whole(at - now)),
                None => "it may still be running there, so it waits for the node to return".to_owned(),
            };
        let message = format!(
            "node `{name}` has not answered for {}, and {what_follows}; if you know that it no longer runs, \
             `allot give-up {id}` has it start again",
            whole(now - since)
        );
        Some(Reason { code: "node_silent", message, position: None, blockers: Vec::new() })
    }

    /// Frees the room of a lost worker that is now confirmed gone.
    pub(super) fn clear_lost_worker(&mut self, now: Time, worker: WorkerId) {
        let mut nodes = self.cell.layout().node_ids();
        if let Some(node) = nodes
            .find(|&node| self.cell.status(node).lost_workers.iter().any(|lost_worker| lost_worker.worker == worker))
        {
            self.update_node(now, node, |status| {
                status.lost_workers.retain(|lost_worker| lost_worker.worker != worker)
            });
        }
    }
}
