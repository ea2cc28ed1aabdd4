//! Signals: those that users send, the one that `--signal` asks for, and the stop.

use std::rc::Rc;
use std::time::Duration;

use allot_api::job::{SignalTo, StopSignal};
use allot_api::query::FreshnessQuery;
use allot_api::status::JobStatus;
use allot_executor::Signalling;
use allot_local::processes::{self, Process};
use allot_local::{Stop, signal_programs};
use rustix::process::Signal;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Agent;
use super::groups::{Group, members};
use crate::slurm::allocation;
use crate::slurm::wire::{Notice, Scope};

/// Processes that are left when the script ends get this long, as in any job.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// The stop signal comes at least this long before the kill, or a quarter of the grace if that is less.
const TIME_TO_EXIT: Duration = Duration::from_secs(5);
/// The executor's kill is meant to come first, so that the job's status can say so.
const MARGIN: Duration = Duration::from_secs(2);
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// Slurm looks at time limits this often. So a signal that is due at once comes after this long, when a handler is up.
const CHECK_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Running,
    /// The job has had its `--signal`, and the stop signal is held back while it saves. The instant is that of the kill.
    Saving(Instant),
    Stopping,
}

fn catches(process: Process, number: u8) -> bool {
    process.stat().is_some_and(|stat| stat.caught >> (number - 1) & 1 == 1)
}

fn send(processes: impl IntoIterator<Item = Process>, number: u8) {
    for (process, signal) in processes.into_iter().zip(Signal::from_named_raw(number.into()).into_iter().cycle()) {
        process.signal(signal);
    }
}

/// Signals the programs that catch a signal, and returns false if there are none. It would kill their launchers, and a
/// loader that was forked with the handler would save its own stale copy of the model.
fn send_to_programs(processes: Vec<Process>, number: u8) -> bool {
    let named = StopSignal::NAMED.into_iter().find(|&(_, named)| named as u8 == number);
    named.is_some_and(|(_, named)| signal_programs(processes, named))
}

impl Agent {
    fn grace(&self) -> Duration {
        Duration::from_secs_f64(self.job.assignment.grace)
    }

    fn terminate(&self, is_meant: impl Fn(&Group) -> bool, grace: Duration) {
        let job = &self.job.assignment;
        self.groups.borrow_mut().terminate(is_meant, job.signalling, job.has_terminal, grace);
        self.stirred.notify_one();
    }

    /// A script that has a trap and a step gets the signal at once, as in Slurm, since its trap may be what tells the
    /// step to save. A trap on EXIT must wait for the save. Bash shows one by catching every deadly signal.
    fn terminate_script(&self, grace: Duration) {
        let job = &self.job.assignment;
        let mut how = job.signalling;
        let script = self.groups.borrow().all.iter().find(|group| group.step.is_none()).and_then(|group| group.main);
        if how.to == SignalTo::Auto
            && self.steps.running.get() > 0
            && script.is_some_and(|it| catches(it, how.signal as u8) && !catches(it, libc::SIGVTALRM as u8))
        {
            how.to = SignalTo::Main;
        }
        self.groups.borrow_mut().terminate(|group| group.step.is_none(), how, job.has_terminal, grace);
        self.stirred.notify_one();
    }

    /// Sends the `--signal` signal, and returns whether any process catches it. At an eviction it is never sent just to
    /// kill.
    fn ask_to_save(&self, is_eviction: bool) -> bool {
        let Some(signal) = self.job.assignment.options.signal.filter(|it| (1..=64).contains(&it.number)) else {
            return false;
        };
        let groups = self.groups.borrow();
        let mains = groups.mains();
        let mut is_caught = false;
        for group in groups.all.iter().filter(|group| group.step.is_none() == signal.to_script) {
            let processes =
                if signal.to_script { group.main.into_iter().collect() } else { members(group.key, &mains) };
            let has_handler = processes.iter().any(|&process| catches(process, signal.number));
            let has_program = send_to_programs(processes.clone(), signal.number);
            if !has_program && (has_handler || !is_eviction) {
                send(processes, signal.number);
            }
            is_caught |= has_handler || has_program;
        }
        is_caught
    }

    fn begin_stop(self: &Rc<Self>, is_eviction: bool) {
        let kill_at = Instant::now() + self.grace();
        let to_script = self.job.assignment.options.signal.is_some_and(|signal| signal.to_script);
        let is_first = self.job.index == 0;
        self.stage.set(Stage::Saving(kill_at));
        if is_eviction && let Some(folder) = allocation::folder() {
            _ = std::fs::write(folder.join(allocation::EVICTED), "");
        }
        let is_saving = is_eviction && (self.ask_to_save(true) || to_script && !is_first);
        if !to_script {
            // The script must not go on to its next command once its step has saved.
            self.terminate_script(self.grace() + MARGIN);
        }
        if !is_saving {
            self.act_on(Notice::Proceed);
            return;
        }
        let agent = self.clone();
        spawn_local(async move {
            sleep_until(kill_at - TIME_TO_EXIT.min(agent.grace() / 4)).await;
            agent.act_on(Notice::Proceed);
        });
    }

    /// Returns whether the other agents should hear of it.
    pub(super) fn act_on(self: &Rc<Self>, notice: Notice) -> bool {
        if let Notice::Terminate(step) | Notice::Signal(Scope::Step(step), 9) = notice {
            self.groups.borrow_mut().ended_steps.insert(step);
        }
        match (notice, self.stage.get()) {
            (Notice::Signal(Scope::Step(step), 9), _) => self.groups.borrow_mut().remove_step(step),
            (Notice::Signal(scope, number), _) => {
                let groups = self.groups.borrow();
                for group in &groups.all {
                    let is_step = group.step.is_some_and(|step| [Scope::Steps, Scope::Step(step)].contains(&scope));
                    let processes = || members(group.key, &groups.mains());
                    if scope == Scope::All || is_step && !send_to_programs(processes(), number) {
                        send(processes(), number);
                    } else if scope == Scope::Script && group.step.is_none() {
                        send(group.main, number);
                    }
                }
            }
            // While the job is being stopped, `srun` has the stop signal too, and its tasks are seen to already.
            (Notice::Terminate(step), Stage::Running) => self.terminate(|group| group.step == Some(step), self.grace()),
            (Notice::Stop { is_eviction }, Stage::Running) => self.begin_stop(is_eviction),
            (Notice::Proceed, Stage::Saving(kill_at)) => {
                self.stage.set(Stage::Stopping);
                let grace = kill_at - Instant::now() + MARGIN;
                self.terminate(|group| group.step.is_some(), grace);
                self.terminate_script(grace);
            }
            (Notice::Proceed, _) => {}
            (Notice::Requeuing, _) => self.is_requeuing.set(true),
            (Notice::Terminate(_) | Notice::Stop { .. }, _) => return false,
        }
        true
    }

    async fn status(&self, limit: Duration) -> Option<JobStatus> {
        let client = self.job.client().ok()?;
        timeout(limit, client.status_with(&self.job.id.to_string(), FreshnessQuery::QUICK)).await.ok()?.ok()
    }

    /// Takes the executor's SIGTERM, which may be a warning, an eviction or a final stop. Only the server knows which.
    /// If it cannot say, a warning that is still to come is the safer guess, since it too makes the job save. Otherwise
    /// a node is being drained or shut down, which is an eviction.
    pub(super) async fn heed(self: Rc<Self>, mut terminations: tokio::signal::unix::Signal) {
        let job = &self.job.assignment;
        let mut is_warning_due = job.has_warning;
        while terminations.recv().await.is_some() {
            let needs_cause = is_warning_due || job.options.signal.is_some();
            let patience = if is_warning_due { SERVER_TIMEOUT } else { SERVER_TIMEOUT.min(self.grace() / 4) };
            let status = if needs_cause { self.status(patience).await } else { None };
            let attempt = status.as_ref().and_then(|status| status.attempts.last());
            let cause = attempt.and_then(|attempt| attempt.stop_cause.as_deref());
            if cause.is_none() && attempt.is_none_or(|attempt| attempt.warned) && std::mem::take(&mut is_warning_due) {
                self.warn();
                continue;
            }
            let is_eviction =
                !self.is_requeuing.get() && matches!(cause, None | Some("evict" | "worker" | "requeue" | "fault"));
            self.announce(Notice::Stop { is_eviction }).await;
            if self.job.index > 0 {
                _ = self.job.tell(0, Notice::Stop { is_eviction }).await;
            } else if self.stage.get() == Stage::Stopping && job.options.signal.is_some_and(|signal| signal.to_script) {
                self.announce(Notice::Proceed).await;
            }
        }
    }

    /// Passes on the warning of a job's `warn_before`.
    fn warn(&self) {
        let mut groups = self.groups.borrow_mut();
        let mains = groups.mains();
        let has_steps = groups.all.iter().any(|group| group.step.is_some());
        let how = self.job.assignment.signalling;
        // `srun` would pass a signal to save on to tasks that have it already.
        let is_meant = |group: &&mut Group| {
            group.kill_at.is_none() && (group.step.is_some() || !has_steps || how.signal.means_exit())
        };
        for group in groups.all.iter_mut().filter(is_meant) {
            group.stop = Stop::warn(|| members(group.key, &mains), how, false);
        }
        self.stirred.notify_one();
    }

    /// Sends the `--signal` signal ahead of the time limit, which may change meanwhile. It needs no server to do so.
    pub(super) async fn warn_of_time_limit(self: Rc<Self>) {
        let Some(signal) = self.job.assignment.options.signal else { return };
        let mut limit = self.job.assignment.time_limit;
        let began = Instant::now();
        let mut start = began;
        let mut warned_of = None;
        loop {
            if let Some(status) = self.status(SERVER_TIMEOUT).await {
                limit = status.facts.time_limit;
                // The limit counts from before the image was pulled.
                let age =
                    status.attempts.last().map(|attempt| attempt.started_at.duration_until(jiff::Timestamp::now()));
                start = age
                    .and_then(|age| Instant::now().checked_sub(age.try_into().ok()?))
                    .map_or(start, |at| at.min(began));
            }
            let due = limit.filter(|_| warned_of < limit).map(Duration::from_secs_f64).map(|limit| {
                let ahead = start + limit.saturating_sub(Duration::from_secs(signal.before.into()));
                if ahead > began { ahead } else { began + CHECK_EVERY.min(limit / 2) }
            });
            if due.is_some_and(|due| due <= Instant::now()) && self.stage.get() == Stage::Running {
                self.ask_to_save(false);
                warned_of = limit;
            }
            let next_check = Instant::now() + CHECK_EVERY;
            sleep_until(due.filter(|&due| due > Instant::now()).map_or(next_check, |due| due.min(next_check))).await;
        }
    }

    /// Waits for the stop that a requeue brings. An attempt that exits with 0 before an eviction's signal has succeeded.
    pub(super) async fn await_requeue(&self) {
        let deadline = Instant::now() + TIME_TO_EXIT;
        while self.is_requeuing.get() && self.stage.get() == Stage::Running && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Stops whatever is left once the script has ended, and returns when it has gone.
    pub(super) async fn finish(self: &Rc<Self>) {
        if self.stage.get() == Stage::Running {
            self.stage.set(Stage::Stopping);
            let everyone = Signalling { to: SignalTo::All, ..Signalling::default() };
            let has_terminal = self.job.assignment.has_terminal;
            self.groups.borrow_mut().terminate(|_| true, everyone, has_terminal, LEFTOVER_GRACE.min(self.grace()));
            self.stirred.notify_one();
        }
        self.act_on(Notice::Proceed);
        let has_time = || {
            self.groups.borrow().all.iter().any(|group| group.kill_at.is_some_and(|at| at > std::time::Instant::now()))
        };
        while !processes::descendants().is_empty() && has_time() {
            sleep(Duration::from_millis(5)).await;
        }
        processes::kill_all(processes::descendants);
        // The tasks' last output and exit codes are still on their way to their `srun`.
        _ = timeout(LEFTOVER_GRACE, self.open_tasks.subscribe().wait_for(|&count| count == 0)).await;
    }
}
