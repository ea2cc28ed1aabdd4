//! The processes of the script and of each task. Each group is stopped by itself, so that each program in it can save.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use allot_executor::Signalling;
use allot_local::Stop;
use allot_local::processes::{self, Process};
use rustix::process::WaitOptions;
use tokio::signal::unix::Signal;
use tokio::sync::oneshot;

use super::Agent;

/// This finds a task's processes once their parents have gone.
const MARK: &str = "ALLOT_AGENT_GROUP";
const TICK: Duration = Duration::from_millis(10);

pub struct Group {
    pub key: u64,
    /// This is `None` for the script.
    pub step: Option<u32>,
    pub main: Option<Process>,
    exit: Option<oneshot::Sender<u8>>,
    pub stop: Option<Stop>,
    /// This is set once the group has been told to stop.
    pub kill_at: Option<Instant>,
}

#[derive(Default)]
pub struct Groups {
    pub all: Vec<Group>,
    last_key: u64,
    /// The steps that have been told to end. That may overtake the request for a task, which has its own connection.
    pub ended_steps: BTreeSet<u32>,
}

/// Returns the processes of a group. A process whose task is not known is the script's.
pub fn members(key: u64, mains: &BTreeMap<Process, u64>) -> Vec<Process> {
    members_of_any(&[key], mains)
}

fn members_of_any(keys: &[u64], mains: &BTreeMap<Process, u64>) -> Vec<Process> {
    let own = std::process::id() as i32;
    let key_of = |process: &Process| {
        let top = process.ancestors().take_while(|above| above.pid != own).last()?;
        mains.get(&top).copied().or_else(|| top.variable(MARK)?.parse().ok())
    };
    processes::descendants().into_iter().filter(|process| keys.contains(&key_of(process).unwrap_or(0))).collect()
}

impl Groups {
    pub fn mains(&self) -> BTreeMap<Process, u64> {
        self.all.iter().filter_map(|group| Some((group.main?, group.key))).collect()
    }

    /// Starts a command, and returns where its exit code will come.
    pub fn start(&mut self, step: Option<u32>, command: &mut Command) -> std::io::Result<oneshot::Receiver<u8>> {
        let (exit, code) = oneshot::channel();
        if step.is_some_and(|step| self.ended_steps.contains(&step)) {
            _ = exit.send(128 + libc::SIGTERM as u8);
            return Ok(code);
        }
        self.last_key += 1;
        let key = step.map_or(0, |_| self.last_key);
        let main = Process::of(command.env(MARK, key.to_string()).spawn()?.id() as i32);
        self.all.push(Group { key, step, main, exit: Some(exit), stop: None, kill_at: None });
        Ok(code)
    }

    /// Begins to stop some groups. For one that is stopping already, this can only bring the kill forward.
    pub fn terminate(
        &mut self,
        is_meant: impl Fn(&Group) -> bool,
        how: Signalling,
        has_terminal: bool,
        grace: Duration,
    ) {
        let mains = self.mains();
        let deadline = Instant::now() + grace;
        for group in self.all.iter_mut().filter(|group| is_meant(group)) {
            if group.kill_at.is_none() {
                let has_terminal = has_terminal && group.step.is_none();
                group.stop = Some(Stop::begin(|| members(group.key, &mains), how, has_terminal, grace));
            }
            group.kill_at = Some(group.kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
        }
    }

    /// Kills what is left of a step, and forgets it.
    pub fn remove_step(&mut self, step: u32) {
        self.reap();
        let mains = self.mains();
        let removed: Vec<_> = self.all.extract_if(.., |group| group.step == Some(step)).collect();
        let keys: Vec<_> = removed.iter().map(|group| group.key).collect();
        processes::kill_all(|| members_of_any(&keys, &mains));
        for exit in removed.into_iter().filter_map(|group| group.exit) {
            _ = exit.send(128 + libc::SIGKILL as u8);
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let is_its =
                |group: &&mut Group| group.exit.is_some() && group.main.is_some_and(|it| it.pid == pid.as_raw_pid());
            if let Some(exit) = self.all.iter_mut().find(is_its).and_then(|group| group.exit.take()) {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                _ = exit.send(code.unwrap_or(1) as u8);
            }
        }
    }

    /// Moves the stops along, and returns whether there are any.
    fn advance(&mut self) -> bool {
        let mains = self.mains();
        for Group { key, stop, kill_at, .. } in &mut self.all {
            if kill_at.is_some_and(|at| at <= Instant::now()) {
                processes::kill_all(|| members(*key, &mains));
                *stop = None;
            } else if let Some(stop) = stop {
                stop.advance(|| members(*key, &mains));
            }
        }
        self.all.iter().any(|group| group.stop.is_some())
    }
}

impl Agent {
    pub(super) async fn tend(self: Rc<Self>, mut exits: Signal) {
        loop {
            self.groups.borrow_mut().reap();
            let is_stopping = self.groups.borrow_mut().advance();
            tokio::select! {
                _ = exits.recv() => {}
                () = self.stirred.notified() => {}
                () = tokio::time::sleep(TICK), if is_stopping => {}
            }
        }
    }
}
