//! Nodes that fall silent, come back, drain, or carry other people's processes.

use std::sync::Arc;

use super::Scheduler;
use crate::cell::{Change, NodeStatus, OutsideUse, Stray};
use crate::job::WorkerEnd;
use crate::network::Survey;
use crate::units::WHOLE;
use crate::{NodeId, Time, WorkerId};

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
            self.cell.apply(now, Change::Node(node, status));
            self.watch(node);
            if has_come_or_gone {
                self.cell.wake_lingerers(now, &[node]);
            }
        }
    }

    pub fn set_node_down(&mut self, now: Time, node: NodeId, down: bool) {
        self.update_node(now, node, |status| status.down_since = down.then(|| status.down_since.unwrap_or(now)));
    }

    /// Records what others take of a node. Their GPUs are booked on devices that no job holds, the same as before if so.
    pub fn set_outside_use(&mut self, now: Time, node: NodeId, mut outside: OutsideUse) {
        let (status, holds) = (self.cell.status(node), self.cell.holds(node));
        let mut devices: Vec<u16> = (0..self.cell.layout()[node].machine.gpus).rev().collect();
        devices.sort_by_cached_key(|device| {
            let is_held = |claim| holds.iter().any(|hold| hold.is_claim() == claim && hold.gpus.contains(device));
            let is_in_use = is_held(false) || status.strays.iter().any(|stray| stray.gpus.contains(device));
            (is_in_use, is_held(true), !status.outside.as_ref().is_some_and(|old| old.gpus.contains(device)))
        });
        outside.gpus = devices.into_iter().take((outside.size.gpu / WHOLE) as usize).collect();
        outside.gpus.sort_unstable();
        self.update_node(now, node, |status| {
            status.outside = (outside != OutsideUse::default()).then(|| outside.into())
        });
    }

    pub fn set_survey(&mut self, now: Time, survey: Survey) {
        if survey != *self.cell.survey() {
            self.cell.apply(now, Change::Survey(Arc::new(survey)));
        }
    }

    /// A node on which a worker has started has its image.
    pub(super) fn note_image(&mut self, now: Time, worker: WorkerId) {
        let job = &self.cell[worker.job];
        let Some(((image, _), attempt)) = job.spec.work.as_ref().and_then(|work| work.image.clone()).zip(job.attempt())
        else {
            return;
        };
        self.update_node(now, attempt.workers[worker.worker as usize].spot.node, |status| {
            // Each change is stored, so one that is among the newer half keeps its place.
            if status.images.iter().rev().take(IMAGES_KEPT / 2).all(|known| *known != image) {
                status.images.retain(|known| *known != image);
                status.images.drain(..status.images.len().saturating_sub(IMAGES_KEPT - 1));
                status.images.push(image);
            }
        });
    }

    pub(super) fn watch_down_nodes(&mut self) {
        self.node_deadlines.clear();
        self.cell.layout().node_ids().for_each(|node| self.watch(node));
    }

    fn watch(&mut self, node: NodeId) {
        let Some(since) = self.cell.status(node).down_since else { return };
        let timeouts = self.cell.holds(node).iter().map(|hold| self.cell.layout()[hold.allocation].node_timeout);
        self.node_deadlines.extend(timeouts.map(|timeout| (since + timeout, node)));
    }

    pub(super) fn lose_overdue_workers(&mut self, now: Time, node: NodeId) {
        let Some(since) = self.cell.status(node).down_since else { return };
        let layout = self.cell.layout().clone();
        let overdue = self.cell.holds(node).iter().filter(|hold| since + layout[hold.allocation].node_timeout <= now);
        let strays = overdue.filter_map(|hold| {
            let job = &self.cell[hold.job];
            let (worker, _) = job.live_workers().find(|(id, _)| id.worker == hold.worker)?;
            Some(Stray { worker, demand: hold.demand.clone(), gpus: hold.gpus.clone(), grace: self.cell.grace(job) })
        });
        let strays: Vec<Stray> = strays.collect();
        if strays.is_empty() {
            return;
        }
        let mut status = self.cell.status(node).clone();
        status.strays.extend(strays.iter().cloned());
        self.cell.apply(now, Change::Node(node, status));
        let cause = format!("node `{}` did not answer for {}", layout[node].machine.name, now - since);
        strays.into_iter().for_each(|stray| self.end_worker(now, stray.worker, now, WorkerEnd::Lost(cause.clone())));
    }

    /// Frees the room of a lost worker that is now confirmed gone.
    pub(super) fn clear_stray(&mut self, now: Time, worker: WorkerId) {
        let mut nodes = self.cell.layout().node_ids();
        if let Some(node) = nodes.find(|&node| self.cell.status(node).strays.iter().any(|stray| stray.worker == worker))
        {
            self.update_node(now, node, |status| status.strays.retain(|stray| stray.worker != worker));
        }
    }
}
