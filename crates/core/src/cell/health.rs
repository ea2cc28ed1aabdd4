//! Hardware that is faulty, quarantined, on probation or under suspicion, and where a job would rather not run.

use std::collections::BTreeSet;

use super::indexes::include;
use super::{Cell, NodeStatus, QueuedJob};
use crate::job::{Attempt, Job, Outcome, StopCause, Worker, WorkerPlacement};
use crate::layout::Layout;
use crate::resources::{Devices, Shape};
use crate::units::WHOLE;
use crate::{NodeId, Span, Time};

/// A job keeps away from the places of this many of its last attempts.
const ATTEMPTS_AVOIDED: usize = 4;

/// A node, or one of its GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hardware {
    pub node: NodeId,
    pub gpu: Option<u16>,
}

impl Hardware {
    pub fn name(self, layout: &Layout) -> String {
        let node = &layout[self.node].machine.name;
        self.gpu.map_or_else(|| format!("node `{node}`"), |gpu| format!("GPU {gpu} of `{node}`"))
    }

    pub fn is_under(self, placement: &WorkerPlacement) -> bool {
        self.node == placement.node && self.gpu.is_none_or(|gpu| placement.gpus.contains(&gpu))
    }

    /// Returns the GPUs that can be told from their node in a worker's failure. There are none if it had them all, or
    /// if the node has picked them.
    pub fn own_gpus(layout: &Layout, placement: &WorkerPlacement) -> Devices {
        let machine = &layout[placement.node].machine;
        let has_all = placement.gpus.len() as u64 * WHOLE >= machine.size().gpu;
        if machine.picks_devices || has_all { Devices::new() } else { placement.gpus.clone() }
    }
}

/// A fault of a GPU, or with `None` of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub gpu: Option<u16>,
    pub cause: String,
}

/// Who or what has quarantined something.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Administrator,
    /// The hardware or its driver has reported a fault.
    Fault,
    /// Jobs kept failing on it. This names their user, if they had only one.
    Failures(Option<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Closed,
    /// It is on probation, and no job has done well on it since. A job that fails there quickly gets another attempt.
    Untried,
    /// It is on probation, and large jobs go elsewhere if they can.
    Probation,
}

/// The quarantine of a GPU, or with `None` of a node, and the probation that follows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quarantine {
    pub gpu: Option<u16>,
    pub source: Source,
    pub cause: String,
    pub stage: Stage,
    pub since: Time,
    /// When the quarantine or the probation ends. With `None` it waits for an administrator, or for a fault to clear.
    pub until: Option<Time>,
    /// How many times in a row it has come back from probation.
    pub relapses: u32,
}

impl Quarantine {
    pub fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }

    pub fn state(&self) -> &'static str {
        if self.is_closed() { "quarantined" } else { "probation" }
    }
}

/// Keeps one user's program off a GPU or a node while it is found out whose fault its failures there are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suspicion {
    pub gpu: Option<u16>,
    pub program: u32,
    pub until: Time,
}

/// A record that hardware has become `quarantined`, is on `probation`, or is `ready` again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeEvent {
    pub at: Time,
    pub hardware: Hardware,
    pub state: String,
    pub cause: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct HealthIndex {
    alarms: BTreeSet<(Time, NodeId)>,
    suspected: BTreeSet<(u32, Hardware)>,
    slightly_suspected: BTreeSet<(u32, Hardware)>,
    on_probation: BTreeSet<NodeId>,
    in_quarantine: BTreeSet<NodeId>,
}

/// Where a job would rather not run.
#[derive(Default)]
pub struct Avoidance {
    /// Where it has failed, and where its program is under suspicion.
    pub preferably: Vec<Hardware>,
    /// The part of that for whose sake it waits.
    pub strictly: Vec<Hardware>,
}

/// Returns the worker that failed, or the only one of an attempt that a fault has stopped.
fn unlucky_worker(attempt: &Attempt) -> Option<&Worker> {
    match (attempt.stop.as_ref().map(|stop| &stop.cause), &attempt.workers[..]) {
        (Some(StopCause::Fault(_)), [only]) => Some(only),
        _ => attempt.culprit(),
    }
}

fn of_program(all: &BTreeSet<(u32, Hardware)>, program: u32) -> impl Iterator<Item = Hardware> {
    let from_it = all.range((program, Hardware { node: NodeId(0), gpu: None })..);
    from_it.take_while(move |(other, _)| *other == program).map(|&(_, hardware)| hardware)
}

impl Job {
    /// Returns the hardware that this job has ended by failing on, if that came into doubt soon afterwards.
    pub fn failed_before(&self, doubts: &[(Hardware, Time)]) -> Option<Hardware> {
        let attempt = self.attempts.last().filter(|_| !doubts.is_empty() && self.ending.is_some())?;
        let (culprit, at) = (attempt.culprit()?, attempt.result.as_ref()?.at);
        let follows = |since: Time| since >= at && since - at <= Span::secs(86_400);
        let found = doubts.iter().find(|&&(hardware, since)| hardware.is_under(&culprit.placement) && follows(since));
        found.map(|&(hardware, _)| hardware)
    }

    /// Returns how many of this job's failures have been put down to the hardware.
    pub fn times_spared(&self) -> usize {
        let failures = self.attempts.iter().filter(|attempt| attempt.culprit().is_some());
        failures.filter(|attempt| attempt.result.as_ref().is_some_and(|it| it.outcome == Outcome::Lost)).count()
    }
}

impl Shape {
    /// Whether more than one GPU or worker is lost when any of them fails.
    pub fn is_large(&self) -> bool {
        self.workers() > 1 || self.groups[0].demand.device_count() > 1
    }
}

impl Cell {
    pub(super) fn record_health(&mut self, node: NodeId, status: &NodeStatus, present: bool) {
        let index = &mut self.indexes.health;
        let ends = status.quarantines.iter().filter_map(|quarantine| quarantine.until);
        let suspicions = status.suspicions.iter().chain(&status.slight_suspicions);
        if let Some(at) = ends.chain(suspicions.map(|suspicion| suspicion.until)).min() {
            include(&mut index.alarms, (at, node), present);
        }
        for &Suspicion { gpu, program, .. } in &status.suspicions {
            include(&mut index.suspected, (program, Hardware { node, gpu }), present);
        }
        for &Suspicion { gpu, program, .. } in &status.slight_suspicions {
            include(&mut index.slightly_suspected, (program, Hardware { node, gpu }), present);
        }
        if status.quarantines.iter().any(|quarantine| !quarantine.is_closed()) {
            include(&mut index.on_probation, node, present);
        }
        if status.closures().next().is_some() {
            include(&mut index.in_quarantine, node, present);
        }
    }

    /// Updates the indexes for a node's new status. The waiting jobs of a program that comes under suspicion, or out of
    /// it, change their shape group.
    pub(super) fn change_health(&mut self, node: NodeId, old: &NodeStatus, new: &NodeStatus) {
        let has = |status: &NodeStatus, program| status.suspicions.iter().any(|suspicion| suspicion.program == program);
        let flips = |&program: &u32| {
            has(old, program) != has(new, program) && self.suspected_by(program).all(|it| it.node == node)
        };
        let programs: Vec<u32> =
            old.suspicions.iter().chain(&new.suspicions).map(|it| it.program).filter(flips).collect();
        let mut regrouped = Vec::new();
        if !programs.is_empty() {
            regrouped.extend(
                self.jobs.values().filter(|job| job.is_pending() && programs.contains(&job.spec.program)).cloned(),
            );
            regrouped.sort_by_key(|job| job.id);
        }
        for job in &regrouped {
            self.withdraw(job);
        }
        self.record_health(node, old, false);
        self.record_health(node, new, true);
        for job in &regrouped {
            self.enter(job);
        }
    }

    pub(super) fn record_node_events(&mut self, at: Time, node: NodeId, old: &NodeStatus, new: &NodeStatus) {
        let event = |quarantine: &Quarantine, state: &str| NodeEvent {
            at,
            hardware: Hardware { node, gpu: quarantine.gpu },
            state: state.to_owned(),
            cause: quarantine.cause.clone(),
        };
        let is_news = |new: &&Quarantine| {
            old.quarantine_of(new.gpu).is_none_or(|old| (old.state(), &old.cause) != (new.state(), &new.cause))
        };
        let begun = new.quarantines.iter().filter(is_news).map(|quarantine| event(quarantine, quarantine.state()));
        let ended = old.quarantines.iter().filter(|quarantine| new.quarantine_of(quarantine.gpu).is_none());
        self.outbox.node_events.extend(begun.chain(ended.map(|quarantine| event(quarantine, "ready"))));
    }

    pub fn first_health_alarm(&self) -> Option<(Time, NodeId)> {
        self.indexes.health.alarms.first().copied()
    }

    /// Returns the nodes that are quarantined, or have a GPU that is.
    pub fn nodes_in_quarantine(&self) -> &BTreeSet<NodeId> {
        &self.indexes.health.in_quarantine
    }

    pub fn nodes_on_probation(&self) -> &BTreeSet<NodeId> {
        &self.indexes.health.on_probation
    }

    /// Returns the hardware that faults or failures have put in doubt, each with when its present stage began.
    pub fn doubts(&self) -> Vec<(Hardware, Time)> {
        let of_node = |&node: &NodeId| {
            let own = self.status(node).quarantines.iter().filter(|it| it.source != Source::Administrator);
            own.map(move |quarantine| (Hardware { node, gpu: quarantine.gpu }, quarantine.since))
        };
        self.nodes_in_quarantine().union(self.nodes_on_probation()).flat_map(of_node).collect()
    }

    /// Returns what of a node is quarantined or on probation.
    pub fn in_doubt_on(&self, node: NodeId) -> impl Iterator<Item = Hardware> {
        self.status(node).quarantines.iter().map(move |quarantine| Hardware { node, gpu: quarantine.gpu })
    }

    pub fn suspected_by(&self, program: u32) -> impl Iterator<Item = Hardware> {
        of_program(&self.indexes.health.suspected, program)
    }

    /// Returns the hardware on which a job's last attempts have failed, the latest first.
    pub fn failed_on(&self, job: &Job) -> Vec<Hardware> {
        let mut all = Vec::new();
        for worker in job.attempts.iter().rev().take(ATTEMPTS_AVOIDED).filter_map(unlucky_worker) {
            let node = worker.placement.node;
            let gpus = Hardware::own_gpus(&self.layout, &worker.placement);
            all.extend(gpus.is_empty().then_some(Hardware { node, gpu: None }));
            all.extend(gpus.into_iter().map(|gpu| Hardware { node, gpu: Some(gpu) }));
        }
        all
    }

    /// A job waits only for what it could do without, so one that has nowhere else to go is never held up.
    pub fn avoidance(&self, job: QueuedJob) -> Avoidance {
        if job.claim.is_some() || job.attempts.is_empty() && self.indexes.health.suspected.is_empty() {
            return Avoidance::default();
        }
        let suspected: Vec<Hardware> = self.suspected_by(job.spec.program).collect();
        let mut preferably = [suspected.clone(), self.failed_on(&job)].concat();
        if job.times_spared() > 0 {
            preferably.extend(self.nodes_on_probation().iter().flat_map(|&node| self.in_doubt_on(node)));
        }
        let mut lists: Vec<Vec<Hardware>> = vec![suspected];
        if job.avoids_until.is_some() {
            lists.push(preferably.clone());
            let others = of_program(&self.indexes.health.slightly_suspected, job.spec.program);
            lists.push(preferably.iter().copied().chain(others).collect());
        }
        let gpus_only = |all: &[Hardware]| all.iter().copied().filter(|hardware| hardware.gpu.is_some()).collect();
        let mut choices = lists.into_iter().rev().flat_map(|all| [gpus_only(&all), all].into_iter().rev());
        let strictly = choices.find(|all| !all.is_empty() && self.could_fit_without(job, all));
        let strictly = strictly.unwrap_or_else(|| self.part_to_avoid(job));
        preferably.extend(Vec::from_iter(strictly.iter().filter(|hardware| !preferably.contains(hardware))));
        Avoidance { preferably, strictly }
    }

    /// Returns as many of the GPUs that a large job has just failed on as it can do without, and others each time.
    fn part_to_avoid(&self, job: QueuedJob) -> Vec<Hardware> {
        let mut failed_on = if job.avoids_until.is_some() { self.failed_on(&job) } else { Vec::new() };
        // What it has failed on most often comes first.
        let all = failed_on.clone();
        failed_on.sort_by_key(|&one| (std::cmp::Reverse(all.iter().filter(|&&other| other == one).count()), one));
        failed_on.dedup();
        let mut avoided = Vec::new();
        for hardware in failed_on {
            avoided.push(hardware);
            if !self.could_fit_without(job, &avoided) {
                avoided.pop();
            }
        }
        avoided
    }

    /// Whether a job's queue, if it were empty, would have room for each of its groups apart from some hardware.
    pub fn could_fit_without(&self, job: QueuedJob, avoided: &[Hardware]) -> bool {
        let shape = &job.spec.shape;
        let available = &self.queue(job.queue).available;
        let allowed = self.layout.selected_by(shape);
        shape.groups.iter().all(|group| {
            let mut missing = group.workers;
            available.fitting_nodes(&group.demand, &allowed).any(|(node, _)| {
                let room = available.room(node).cloned().and_then(|room| room.without(node, avoided));
                missing = missing.saturating_sub(room.map_or(0, |room| room.slots(&group.demand)));
                missing == 0
            })
        })
    }
}

impl crate::room::Room {
    /// Returns this room of a node without some hardware, or `None` if the node itself is among that.
    pub fn without(mut self, node: NodeId, avoided: &[Hardware]) -> Option<Self> {
        for hardware in avoided.iter().filter(|hardware| hardware.node == node) {
            self.close([hardware.gpu?]);
        }
        Some(self)
    }
}
