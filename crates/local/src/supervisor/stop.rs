//! Asking a worker's processes to stop, in rounds from the inside out.
//!
//! The first round signals only the program. What wraps it is paused meanwhile, so that no launcher signals it again
//! and no script goes on to its next step. Each later round begins when the last one's targets have gone.
//! `stop.sh` in the Kubernetes executor does the same inside a pod.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use allot_api::job::{SignalTo, StopSignal};
use allot_executor::Signalling;
use rustix::process::Signal;

use super::tree::{Member, Processes, Role, Tree};
use crate::processes::{Process, freeze};

/// How long a launcher or a filter gets to finish by itself, once what it served has gone.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);
/// Paused shells get their signal this long before the kill at the latest, or a tenth of the grace if that is less.
const TIME_FOR_TRAPS: Duration = Duration::from_secs(2);
/// For an exit that has begun, which shows sooner than its parent can learn of it.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// All must go before the next round, so it is enough to watch a few at a time.
const MOST_WATCHED: usize = 64;

pub fn raw(signal: StopSignal) -> Signal {
    Signal::from_named_raw(signal as i32).expect("every stop signal has a name")
}

fn first_targets(tree: &Tree, Signalling { signal, to, .. }: Signalling) -> Processes {
    match to {
        SignalTo::Auto => tree.targets(&tree.those(|member| member.catches(signal)), &Processes::new()),
        SignalTo::Main => tree.main().into_iter().collect(),
        SignalTo::All => tree.those(|_| true),
    }
}

#[derive(Default)]
pub struct Stop {
    signalling: Signalling,
    has_terminal: bool,
    /// Those that are still to be signalled. What a signalled process starts is part of its save, and is never here.
    unsignalled: Processes,
    /// Paused shells, and the ancestors of earlier targets.
    wrappers: Processes,
    paused: Processes,
    /// The present targets' ancestors that still run.
    serving: Processes,
    /// The pipes that lead away from earlier targets.
    pipes: BTreeSet<u64>,
    had_time_to_finish: Processes,
    /// Those that the first round found or a later one added.
    seen: Processes,
    awaited: Processes,
    next_round: Option<Instant>,
    traps_due: Option<Instant>,
}

impl Stop {
    pub fn begin(find: impl Fn() -> Vec<Process>, signalling: Signalling, has_terminal: bool, grace: Duration) -> Stop {
        let traps_due = Some(Instant::now() + grace - TIME_FOR_TRAPS.min(grace / 10));
        let mut stop = Stop { signalling, has_terminal, traps_due, ..Stop::default() };
        let frozen = freeze(find);
        let tree = Tree::of(&frozen);
        (stop.seen, stop.unsignalled) = (tree.those(|_| true), tree.those(|_| true));
        let targets = first_targets(&tree, signalling);
        if signalling.to == SignalTo::Auto {
            stop.signal_round(&tree, targets);
        } else {
            targets.iter().for_each(|&target| stop.signal(&tree[target]));
            stop.awaited = targets;
        }
        stop.thaw(&frozen);
        stop
    }

    /// Signals those that a stop would begin with, and nothing else. `None` if there are none. Where their exit ends the
    /// attempt, their wrappers are held, and the rest of the stop follows that exit.
    pub fn warn(find: impl Fn() -> Vec<Process>, signalling: Signalling, has_terminal: bool) -> Option<Stop> {
        let (mut stop, frozen) = (Stop { signalling, has_terminal, ..Stop::default() }, freeze(find));
        let tree = Tree::of(&frozen);
        let targets = first_targets(&tree, signalling);
        if signalling.ends_at_warning && signalling.to == SignalTo::Auto && !targets.is_empty() {
            (stop.seen, stop.unsignalled) = (tree.those(|_| true), tree.those(|it| !targets.contains(&it.process)));
            stop.hold_wrappers(&tree, &targets, Processes::new());
            stop.awaited = targets.clone();
        }
        targets.iter().for_each(|target| target.signal(raw(signalling.signal)));
        stop.thaw(&frozen);
        (!targets.is_empty()).then_some(stop)
    }

    /// The processes that lived when it began, and those that it has found since.
    pub fn seen(&self) -> &Processes {
        &self.seen
    }

    /// When [`advance`](Self::advance) is next due, unless one of these becomes readable first.
    pub fn wakers(&self) -> (Option<Instant>, Vec<OwnedFd>) {
        let watched = Vec::from_iter(self.awaited.iter().take(MOST_WATCHED).filter_map(|process| process.pidfd()));
        let has_missed_an_exit = watched.len() < self.awaited.len().min(MOST_WATCHED);
        let is_racing_a_launcher = !self.serving.is_empty() && self.awaited.len() > 1;
        let soon = (has_missed_an_exit || is_racing_a_launcher).then(|| Instant::now() + LOOK_EVERY);
        ([soon, self.next_round, self.traps_due].into_iter().flatten().min(), watched)
    }

    pub fn advance(&mut self, find: impl Fn() -> Vec<Process>) {
        let (now, mut is_one_leaving) = (Instant::now(), false);
        self.awaited.retain(|process| {
            let stat = process.stat();
            is_one_leaving |= stat.as_ref().is_none_or(|stat| stat.is_exiting);
            stat.is_some()
        });
        // A launcher that saw one rank exit would kill the others.
        if is_one_leaving {
            self.serving.iter().for_each(|process| process.signal(Signal::STOP));
            self.paused.append(&mut self.serving);
        }
        if self.traps_due.take_if(|due| *due <= now).is_some() {
            let tree = Tree::of(&(&self.paused & &self.unsignalled));
            let signal = self.signalling.signal;
            let trapping = tree.those(|member| member.role == Role::Shell && member.catches(signal));
            trapping.iter().for_each(|&shell| self.signal(&tree[shell]));
            self.thaw(&trapping);
        }
        let is_overdue = self.next_round.take_if(|due| *due <= now).is_some();
        if (self.awaited.is_empty() || is_overdue) && !self.unsignalled.is_empty() {
            let frozen = freeze(find);
            self.later_round(&Tree::of(&frozen));
            self.thaw(&frozen);
        }
    }

    fn later_round(&mut self, tree: &Tree) {
        self.next_round = None;
        for member in tree.members() {
            let is_next_step = member.parent.is_some_and(|parent| self.unsignalled.contains(&parent));
            if (is_next_step || member.role == Role::Helper) && self.seen.insert(member.process) {
                self.unsignalled.insert(member.process);
            }
        }
        self.unsignalled = tree.those(|member| self.unsignalled.contains(&member.process));
        // A handler has left these behind to finish its save.
        self.awaited = tree.those(|member| member.parent.is_none() && !self.seen.contains(&member.process));
        if !self.awaited.is_empty() {
            return;
        }
        let is_due =
            |member: &Member| member.catches(self.signalling.signal) || self.wrappers.contains(&member.process);
        let mut targets = tree.targets(&(&tree.those(is_due) & &self.unsignalled), &self.wrappers);
        // A container ends with its main process.
        if let Some(main) = tree.main().filter(|main| targets.len() > 1 && self.wrappers.contains(main)) {
            targets.remove(&main);
        }
        let written = BTreeSet::from_iter(tree.members().flat_map(Member::outputs));
        let is_draining = |pipe| self.pipes.contains(&pipe) && !written.contains(&pipe);
        let finishing = tree.those(|member| {
            member.input().is_some_and(is_draining)
                || member.role == Role::Launcher && targets.contains(&member.process)
        });
        self.awaited = &finishing - &self.had_time_to_finish;
        if self.awaited.is_empty() {
            return self.signal_round(tree, targets);
        }
        self.had_time_to_finish.extend(&self.awaited);
        self.paused = &self.paused - &self.awaited;
        self.next_round = Some(Instant::now() + TIME_TO_FINISH);
    }

    /// Pauses the targets' ancestors, but for those that they may need, and these other shells.
    fn hold_wrappers(&mut self, tree: &Tree, targets: &Processes, shells: Processes) {
        let ancestors = &tree.ancestors(targets) & &self.unsignalled;
        self.serving = tree.those(|it| ancestors.contains(&it.process) && it.role != Role::Shell && it.may_serve());
        self.wrappers.extend(&ancestors | &shells);
        self.paused = &(&self.paused | &(&ancestors | &shells)) - &self.serving;
        self.pipes.extend(tree.filters(targets).iter().filter_map(|&filter| tree[filter].input()));
    }

    fn signal_round(&mut self, tree: &Tree, targets: Processes) {
        if targets.is_empty() {
            return self.unsignalled.clone().into_iter().for_each(|process| self.signal(&tree[process]));
        }
        let filters = tree.filters(&targets);
        let shells = &tree.those(|member| member.role == Role::Shell) & &self.unsignalled;
        self.hold_wrappers(tree, &targets, &shells - &(&tree.subtrees(&targets) | &filters));

        // A shell runs its trap only once its foreground command has ended, and a target with no handler leaves its
        // children no reason to stay.
        let goes_with_its_parent = |child: &Member| {
            let parent = child.parent.filter(|parent| targets.contains(parent)).map(|parent| &tree[parent]);
            parent.is_some_and(|parent| {
                !parent.catches(self.signalling.signal) || parent.role == Role::Shell && !child.is_in_background()
            })
        };
        let along = &tree.subtrees(&tree.those(goes_with_its_parent)) - &filters;
        for process in &(&targets | &along) & &self.unsignalled {
            self.signal(&tree[process]);
        }
        self.awaited = targets;
    }

    fn signal(&mut self, member: &Member) {
        let (signal, is_shell) = (self.signalling.signal, member.role == Role::Shell);
        // A shell takes SIGINT as dealt with if its command has not died of it, and goes on.
        let would_go_on = signal == StopSignal::Int && is_shell && self.paused.contains(&member.process);
        member.process.signal(if would_go_on || member.ignores(signal) { Signal::TERM } else { raw(signal) });
        // An interactive shell ignores SIGTERM, and leaves when its terminal hangs up.
        if self.has_terminal && (is_shell && member.is_interactive() || member.ignores(StopSignal::Term)) {
            member.process.signal(Signal::HUP);
        }
        self.unsignalled.remove(&member.process);
        self.paused.remove(&member.process);
    }

    /// Children wake before their parents, so that no shell sees a stopped job.
    fn thaw(&self, frozen: &Processes) {
        (frozen - &self.paused).iter().rev().for_each(|process| process.signal(Signal::CONT));
    }
}
