//! Taking hardware out of use, and bringing it back.

use super::Scheduler;
use crate::cell::{Fault, Hardware, JobChange, NodeStatus, Quarantine, Source, Stage};
use crate::job::{Job, Outcome, StopCause};
use crate::{JobId, NodeId, Refusal, Span, Time, WorkerId, refuse};

/// How long the first quarantine lasts. Each relapse doubles it.
const AFTER_FAULT: Span = Span::secs(3600);
pub(super) const AFTER_FAILURES: Span = Span::secs(600);
const LONGEST_QUARANTINE: Span = Span::secs(86_400);
/// Failures alone close at most one part in this many of an allocation, and always leave something open.
const PARTS: usize = 4;
/// A fault is taken to explain the failures of so long before it was reported.
const REPORTING_LAG: Span = Span::secs(300);

impl NodeStatus {
    fn has_fault(&self, gpu: Option<u16>) -> bool {
        self.faults.iter().any(|fault| fault.gpu == gpu)
    }
}

impl Scheduler {
    /// Refuses a GPU that cannot be told apart from the rest of its node.
    pub fn hardware(&self, node: NodeId, gpu: Option<u16>) -> Result<Hardware, Refusal> {
        let machine = &self.cell.layout()[node].machine;
        let name = &machine.name;
        match gpu {
            Some(_) if machine.picks_devices => {
                refuse!(Invalid, "node `{name}` picks the GPUs of its pods itself; leave the GPU out, to mean the node")
            }
            Some(gpu) if !machine.offers(gpu) => {
                refuse!(
                    Invalid,
                    "node `{name}` hands out no GPU {gpu}; `allot node show {name}` lists those that it does"
                )
            }
            _ => Ok(Hardware { node, gpu }),
        }
    }

    /// Keeps new work off a node or a GPU until it is released. What runs there may finish.
    pub fn quarantine(&mut self, now: Time, node: NodeId, gpu: Option<u16>, cause: String) -> Result<(), Refusal> {
        let hardware = self.hardware(node, gpu)?;
        self.close(now, hardware, Source::Administrator, cause);
        Ok(())
    }

    /// Ends the quarantine or the probation of a GPU, or with `None` those of a node and of its GPUs. A GPU that still
    /// reports a fault is released only by name.
    pub fn release(&mut self, now: Time, node: NodeId, gpu: Option<u16>) -> Result<(), Refusal> {
        let status = self.cell.status(node).clone();
        let is_meant = |other: Option<u16>| other == gpu || gpu.is_none() && !status.has_fault(other);
        if !status.quarantines.iter().any(|quarantine| is_meant(quarantine.gpu)) {
            let name = self.hardware(node, gpu)?.name(self.cell.layout());
            if status.is_quarantined() {
                refuse!(Conflict, "{name} is quarantined only with its whole node; leave the GPU out, to release that");
            }
        }
        self.update_node(now, node, |status| {
            status.quarantines.retain(|quarantine| !is_meant(quarantine.gpu));
            status.suspicions.retain(|suspicion| !is_meant(suspicion.gpu));
        });
        self.evidence.forget_streaks(node, is_meant);
        Ok(())
    }

    pub(super) fn close(&mut self, now: Time, Hardware { node, gpu }: Hardware, source: Source, cause: String) {
        let status = self.cell.status(node);
        let old = status.quarantine_of(gpu);
        let closed = old.filter(|old| old.is_closed());
        let is_weaker = |old: &Quarantine| match source {
            Source::Administrator => false,
            Source::Fault => old.source == Source::Administrator,
            Source::Failures(_) => true,
        };
        if closed.is_some_and(is_weaker) {
            return;
        }
        let relapses = old.map_or(0, |old| old.relapses + u32::from(!old.is_closed()));
        let first = match source {
            Source::Administrator => None,
            Source::Fault => (!status.has_fault(gpu)).then_some(AFTER_FAULT),
            Source::Failures(_) => Some(AFTER_FAILURES),
        };
        let until = first.map(|first| now + Span(first.0 << relapses.min(16)).min(LONGEST_QUARANTINE));
        let since = closed.map_or(now, |old| old.since);
        self.update_node(now, node, |status| {
            status.suspicions.retain(|suspicion| suspicion.gpu != gpu);
            status.quarantines.retain(|quarantine| quarantine.gpu != gpu);
            status.quarantines.push(Quarantine { gpu, source, cause, stage: Stage::Closed, since, until, relapses });
            status.quarantines.sort_by_key(|quarantine| quarantine.gpu);
        });
    }

    /// One user's word closes hardware to the others only once.
    pub(super) fn may_close_for(&self, hardware: Hardware, source: &Source) -> bool {
        let old = self.cell.status(hardware.node).quarantine_of(hardware.gpu);
        let is_same_word = matches!(source, Source::Failures(Some(_))) && old.is_some_and(|old| old.source == *source);
        !is_same_word && self.may_close(hardware)
    }

    /// Whether failures may close this hardware too. Nodes are counted as nodes, and GPUs as GPUs.
    fn may_close(&self, hardware: Hardware) -> bool {
        let layout = self.cell.layout();
        layout[hardware.node].slices.iter().all(|slice| {
            let allocation = layout[slice.queue].allocation;
            let [mut nodes, mut gpus] = [Count::default(); 2];
            for (id, node) in layout.nodes() {
                let mut own =
                    node.slices.iter().filter(|slice| layout[slice.queue].allocation == allocation).peekable();
                let status = self.cell.status(id);
                let is_out = |gpu| Hardware { node: id, gpu } == hardware || status.closures().any(|it| it.gpu == gpu);
                if own.peek().is_some() {
                    nodes.add(is_out(None));
                }
                for &gpu in own.flat_map(|slice| &slice.part.gpus) {
                    gpus.add(is_out(None) || is_out(Some(gpu)));
                }
            }
            let leaves_gpus = gpus.out < gpus.all || layout[hardware.node].machine.gpus == 0;
            leaves_gpus && if hardware.gpu.is_some() { gpus.is_bounded() } else { nodes.is_bounded() }
        })
    }

    /// Quarantines what has had a fault. The jobs that have just failed on it get their retries back.
    pub(super) fn take_fault(&mut self, now: Time, name: &str, Fault { gpu, cause }: Fault) {
        let Some(node) = self.cell.node_named(name) else { return };
        let Ok(hardware) = self.hardware(node, gpu) else { return };
        let sentence = format!("{} failed: {cause}", hardware.name(self.cell.layout()));
        self.close(now, hardware, Source::Fault, cause);
        let mut harmed = Vec::new();
        for job in self.cell.jobs() {
            let is_recent = |at: Time| now - at <= REPORTING_LAG;
            for attempt in
                job.attempts.iter().rev().take_while(|it| it.result.as_ref().is_none_or(|it| is_recent(it.at)))
            {
                if attempt.culprit().is_some_and(|worker| hardware.is_under(&worker.placement)) {
                    harmed.push((job.id, attempt.number));
                }
            }
        }
        for (id, attempt) in harmed {
            self.spare_from_fault(now, id, attempt, &sentence);
        }
    }

    /// Takes the list of a node's lasting faults. Only a new one quarantines, so an administrator's release stands.
    pub fn set_faults(&mut self, now: Time, name: &str, faults: Vec<Fault>) {
        let Some(node) = self.cell.node_named(name).filter(|&node| self.cell.status(node).faults != faults) else {
            return;
        };
        let old = self.cell.status(node).faults.clone();
        self.update_node(now, node, |status| status.faults = faults.clone());
        for fault in faults.into_iter().filter(|fault| !old.contains(fault)) {
            self.take_fault(now, name, fault);
        }
        let status = self.cell.status(node);
        let awaits_repair = |it: &&Quarantine| it.source == Source::Fault && it.until.is_none();
        let repaired = status.closures().filter(awaits_repair).map(|it| it.gpu).filter(|&gpu| !status.has_fault(gpu));
        for gpu in repaired.collect::<Vec<_>>() {
            self.begin_probation(now, Hardware { node, gpu });
        }
    }

    pub(super) fn take_launch_fault(&mut self, now: Time, worker: WorkerId) {
        let Some(attempt) = self.cell[worker.job].attempt() else { return };
        let hardware = Hardware { node: attempt.workers[worker.worker as usize].placement.node, gpu: None };
        // The cause may quote the job, so it is not shown to everyone.
        let source = Source::Failures(Some(self.cell[worker.job].spec.user.clone()));
        if self.may_close_for(hardware, &source) {
            let cause = format!("a container of job {} could not be given its GPUs there", worker.job);
            self.close(now, hardware, source, cause);
        }
    }

    /// Has an attempt that the hardware has harmed start again, or gives back its retry if it has failed already.
    pub(super) fn spare_from_fault(&mut self, now: Time, id: JobId, number: u32, cause: &str) {
        if self.cell.job(id).and_then(Job::attempt).is_some_and(|open| open.number == number) {
            self.cell.stop(now, id, StopCause::Fault(cause.to_owned()));
        } else {
            self.excuse(now, id, number, cause);
        }
    }

    pub(super) fn excuse(&mut self, now: Time, id: JobId, number: u32, cause: &str) {
        let attempt = self.cell.job(id).and_then(|job| job.attempts.iter().find(|attempt| attempt.number == number));
        if let Some(result) = attempt.and_then(|it| it.result.as_ref()).filter(|it| it.outcome == Outcome::Failed) {
            let cause = format!("{}; {cause}", result.cause.as_deref().unwrap_or_default());
            self.cell.change(now, id, JobChange::Excuse(number, cause));
        }
    }

    fn length_of_probation(&self, node: NodeId) -> Span {
        let layout = self.cell.layout();
        layout[node].slices.iter().map(|slice| layout.probation(slice.queue)).max().unwrap_or(Span::ZERO)
    }

    /// Puts hardware that cannot be closed on probation, or has its probation begin again.
    pub(super) fn doubt(&mut self, now: Time, hardware: Hardware, cause: String) {
        let Hardware { node, gpu } = hardware;
        let length = self.length_of_probation(node);
        let until = Some(now + length);
        self.update_node(now, node, |status| match status.quarantines.iter_mut().find(|it| it.gpu == gpu) {
            Some(old) if old.is_closed() => {}
            // A success may have this called often, and each change is stored.
            Some(old) if old.stage == Stage::Untried && old.until > Some(now + Span(length.0 / 2)) => {}
            Some(old) => (old.stage, old.until) = (Stage::Untried, until),
            None if length == Span::ZERO => {}
            None => {
                let source = Source::Failures(None);
                let stage = Stage::Untried;
                status.quarantines.push(Quarantine { gpu, source, cause, stage, since: now, until, relapses: 0 });
                status.quarantines.sort_by_key(|quarantine| quarantine.gpu);
            }
        });
    }

    fn begin_probation(&mut self, now: Time, Hardware { node, gpu }: Hardware) {
        let length = self.length_of_probation(node);
        self.update_node(now, node, |status| {
            status.quarantines.retain(|quarantine| quarantine.gpu != gpu || length > Span::ZERO);
            if let Some(quarantine) = status.quarantines.iter_mut().find(|quarantine| quarantine.gpu == gpu) {
                quarantine.stage = Stage::Untried;
                quarantine.since = now;
                quarantine.until = Some(now + length);
            }
        });
    }

    /// Ends the quarantines and the probations of a node that are due.
    pub(super) fn advance_quarantines(&mut self, now: Time, node: NodeId) {
        let is_due = |quarantine: &Quarantine| quarantine.until.is_some_and(|until| until <= now);
        for gpu in self.cell.status(node).closures().filter(|it| is_due(it)).map(|it| it.gpu).collect::<Vec<_>>() {
            self.begin_probation(now, Hardware { node, gpu });
        }
        // The jobs that keep off what has failed its probation would otherwise go back to it, and be lost.
        let untried = self.cell.status(node).quarantines.iter().filter(|it| is_due(it) && it.stage == Stage::Untried);
        for hardware in Vec::from_iter(untried.map(|it| Hardware { node, gpu: it.gpu })) {
            let keeps_off = |job: &Job| job.avoids_until.is_some() && job.times_spared() > 0;
            if self.evidence.streak(hardware).is_some() && self.cell.jobs().any(keeps_off) {
                self.doubt(now, hardware, String::new());
            }
        }
        self.update_node(now, node, |status| status.quarantines.retain(|quarantine| !is_due(quarantine)));
    }
}

#[derive(Clone, Copy, Default)]
struct Count {
    all: usize,
    out: usize,
}

impl Count {
    fn add(&mut self, is_out: bool) {
        self.all += 1;
        self.out += usize::from(is_out);
    }

    fn is_bounded(self) -> bool {
        self.out < self.all && self.out <= (self.all / PARTS).max(1)
    }
}
