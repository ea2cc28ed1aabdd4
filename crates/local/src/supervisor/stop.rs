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
/// How often to poll for an exit that has begun, which shows in `/proc` before the parent can learn of it.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The most pidfds that are watched at once. All targets must exit before the next round, so a few are enough.
const MAX_WATCHED: usize = 64;

pub fn raw(signal: StopSignal) -> Signal {
    Signal::from_named_raw(signal as i32).expect("every stop signal has a name")
}

fn first_targets(tree: &Tree, Signalling { signal, to, .. }: Signalling) -> Processes {
    match to {
        SignalTo::Auto => tree.targets(&tree.select(|member| member.catches(signal)), &Processes::new()),
        SignalTo::Main => tree.main().into_iter().collect(),
        SignalTo::All => tree.select(|_| true),
    }
}

/// Returns a worker's processes, and those that it has frozen. For a signal to the main process that is the only one,
/// since the thaw would resume what that process has paused, as a batch job's agent does with its script.
fn first_look(find: impl Fn() -> Vec<Process>, to: SignalTo) -> (Tree, Processes) {
    if to == SignalTo::Main {
        let main = freeze(|| Vec::from_iter(find().into_iter().min()));
        return (Tree::of(&find().into_iter().collect()), main);
    }
    let frozen = freeze(find);
    (Tree::of(&frozen), frozen)
}

/// Sends a signal to the programs that catch it, below any shells and launchers. Returns false if there are none.
pub fn signal_programs(processes: Vec<Process>, signal: StopSignal) -> bool {
    let tree = Tree::of(&processes.into_iter().collect());
    let mut targets = first_targets(&tree, Signalling { signal, ..Signalling::default() });
    targets.retain(|&target| tree[target].role != Role::Shell);
    for target in &targets {
        target.signal(raw(signal));
    }
    !targets.is_empty()
}

/// The state of a stop or a warning that is in progress.
#[derive(Default)]
pub struct Stop {
    signalling: Signalling,
    has_terminal: bool,
    /// The processes that are still to be signalled. A process that a signalled one starts is part of its save, and is
    /// never here.
    unsignalled: Processes,
    /// Paused shells, and the ancestors of earlier targets.
    wrappers: Processes,
    paused: Processes,
    /// The present targets' ancestors that still run.
    serving: Processes,
    /// The pipes that lead away from earlier targets.
    pipes: BTreeSet<u64>,
    had_time_to_finish: Processes,
    /// The processes that the first round found or a later one added.
    seen: Processes,
    /// The processes that must exit before the next round.
    awaited: Processes,
    next_round: Option<Instant>,
    traps_due: Option<Instant>,
}

impl Stop {
    pub fn begin(find: impl Fn() -> Vec<Process>, signalling: Signalling, has_terminal: bool, grace: Duration) -> Stop {
        let traps_due = Some(Instant::now() + grace - TIME_FOR_TRAPS.min(grace / 10));
        let mut stop = Stop { signalling, has_terminal, traps_due, ..Stop::default() };
        let (tree, frozen) = first_look(find, signalling.to);
        stop.seen = tree.select(|_| true);
        stop.unsignalled = tree.select(|_| true);
        let targets = first_targets(&tree, signalling);
        if signalling.to == SignalTo::Auto {
            stop.signal_round(&tree, targets);
        } else {
            for &target in &targets {
                stop.signal(&tree[target]);
            }
            stop.awaited = targets;
        }
        stop.thaw(&frozen);
        stop
    }

    /// Signals only the processes that a stop would begin with, and returns `None` if there are none. If their exit
    /// ends the attempt, their wrappers are paused, and the rest of the stop follows that exit.
    pub fn warn(find: impl Fn() -> Vec<Process>, signalling: Signalling, has_terminal: bool) -> Option<Stop> {
        let mut stop = Stop { signalling, has_terminal, ..Stop::default() };
        let (tree, frozen) = first_look(find, signalling.to);
        let targets = first_targets(&tree, signalling);
        if signalling.ends_at_warning && signalling.to == SignalTo::Auto && !targets.is_empty() {
            stop.seen = tree.select(|_| true);
            stop.unsignalled = tree.select(|member| !targets.contains(&member.process));
            stop.pause_wrappers(&tree, &targets, Processes::new());
            stop.awaited = targets.clone();
        }
        for target in &targets {
            target.signal(raw(signalling.signal));
        }
        stop.thaw(&frozen);
        (!targets.is_empty()).then_some(stop)
    }

    /// Returns the processes that were alive when the stop began, and those that it has found since.
    pub fn seen(&self) -> &Processes {
        &self.seen
    }

    /// Returns when [`advance`](Self::advance) is next due, and the pidfds that make it due sooner by becoming
    /// readable.
    pub fn wakers(&self) -> (Option<Instant>, Vec<OwnedFd>) {
        let watched: Vec<_> = self.awaited.iter().take(MAX_WATCHED).filter_map(|process| process.pidfd()).collect();
        let has_missed_an_exit = watched.len() < self.awaited.len().min(MAX_WATCHED);
        let is_racing_a_launcher = !self.serving.is_empty() && self.awaited.len() > 1;
        let soon = (has_missed_an_exit || is_racing_a_launcher).then(|| Instant::now() + POLL_INTERVAL);
        ([soon, self.next_round, self.traps_due].into_iter().flatten().min(), watched)
    }

    /// Takes note of exits, and begins the next round if it is due.
    pub fn advance(&mut self, find: impl Fn() -> Vec<Process>) {
        let now = Instant::now();
        let mut is_one_leaving = false;
        self.awaited.retain(|process| {
            let stat = process.stat();
            if stat.as_ref().is_none_or(|stat| stat.is_exiting) {
                is_one_leaving = true;
            }
            stat.is_some()
        });
        // A launcher that saw one rank exit would kill the others.
        if is_one_leaving {
            for process in &self.serving {
                process.signal(Signal::STOP);
            }
            self.paused.append(&mut self.serving);
        }
        if self.traps_due.take_if(|due| *due <= now).is_some() {
            let tree = Tree::of(&(&self.paused & &self.unsignalled));
            let signal = self.signalling.signal;
            let trapping = tree.select(|member| member.role == Role::Shell && member.catches(signal));
            for &shell in &trapping {
                self.signal(&tree[shell]);
            }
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
        self.unsignalled = tree.select(|member| self.unsignalled.contains(&member.process));
        // A handler has left these behind to finish its save.
        self.awaited = tree.select(|member| member.parent.is_none() && !self.seen.contains(&member.process));
        if !self.awaited.is_empty() {
            return;
        }
        let is_due =
            |member: &Member| member.catches(self.signalling.signal) || self.wrappers.contains(&member.process);
        let mut targets = tree.targets(&(&tree.select(is_due) & &self.unsignalled), &self.wrappers);
        // A container ends with its main process.
        if let Some(main) = tree.main().filter(|main| targets.len() > 1 && self.wrappers.contains(main)) {
            targets.remove(&main);
        }
        let written: BTreeSet<_> = tree.members().flat_map(Member::outputs).collect();
        let is_draining = |pipe| self.pipes.contains(&pipe) && !written.contains(&pipe);
        let finishing = tree.select(|member| {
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

    /// Pauses `shells` and the targets' ancestors, except for the ancestors that the targets may still need.
    fn pause_wrappers(&mut self, tree: &Tree, targets: &Processes, shells: Processes) {
        let ancestors = &tree.ancestors(targets) & &self.unsignalled;
        self.serving = tree
            .select(|member| ancestors.contains(&member.process) && member.role != Role::Shell && member.may_serve());
        self.wrappers.extend(&ancestors | &shells);
        self.paused = &(&self.paused | &(&ancestors | &shells)) - &self.serving;
        self.pipes.extend(tree.filters(targets).iter().filter_map(|&filter| tree[filter].input()));
    }

    fn signal_round(&mut self, tree: &Tree, targets: Processes) {
        if targets.is_empty() {
            for process in self.unsignalled.clone() {
                self.signal(&tree[process]);
            }
            return;
        }
        let filters = tree.filters(&targets);
        let shells = &tree.select(|member| member.role == Role::Shell) & &self.unsignalled;
        self.pause_wrappers(tree, &targets, &shells - &(&tree.subtrees(&targets) | &filters));

        // A shell runs its trap only once its foreground command has ended, and a target with no handler leaves its
        // children no reason to stay.
        let goes_with_its_parent = |child: &Member| {
            let parent = child.parent.filter(|parent| targets.contains(parent)).map(|parent| &tree[parent]);
            parent.is_some_and(|parent| {
                !parent.catches(self.signalling.signal)
                    || parent.role == Role::Shell && !child.is_in_background_of(parent)
            })
        };
        let along = &tree.subtrees(&tree.select(goes_with_its_parent)) - &filters;
        for process in &(&targets | &along) & &self.unsignalled {
            self.signal(&tree[process]);
        }
        self.awaited = targets;
    }

    fn signal(&mut self, member: &Member) {
        let signal = self.signalling.signal;
        let is_shell = member.role == Role::Shell;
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

    /// Resumes the frozen processes that need not stay paused. Children go first, so that no shell sees a stopped job.
    fn thaw(&self, frozen: &Processes) {
        for process in (frozen - &self.paused).iter().rev() {
            process.signal(Signal::CONT);
        }
    }
}
