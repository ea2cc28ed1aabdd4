//! The supervisor: one small, single-threaded process for each worker.
//!
//! It starts the command, keeps its log, stops it when told to, and records how it ended once no descendant is left.
//! As a subreaper it inherits every orphan, so `setsid` and double forks escape nothing.

mod log;
pub mod session;
mod spawn;
pub mod stop;
mod tree;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allot_api::job::{SignalTo, StopSignal};
use allot_core::job::WorkerEnd;
use allot_core::units::bytes;
use allot_executor::{LogKind, Signalling};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, WaitOptions, getpid};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};

use self::log::Log;
use self::spawn::Started;
use self::stop::Stop;
use crate::account::with_file_access_of;
use crate::launcher::{Channels, send_descriptors};
use crate::processes::{self, Process};
use crate::protocol::{Control, Entry, Header, LaunchSpec, WorkerFiles};
use crate::{cgroup, container, discovery, handover, output_file};

/// Processes that are left when a command exits by itself get this long to stop, and not the job's whole grace.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
const KILLED: i32 = 128 + Signal::KILL.as_raw();
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// The record is synced only after a run this long. A shorter one is cheaper to repeat after a power cut.
const WORTH_SYNCING: Duration = Duration::from_secs(1);
/// The most terminal input that is buffered for a program that does not read. Further input is dropped.
const INPUT_KEPT: usize = 16 << 20;

/// The supervisor's main function.
pub fn supervise(Channels { control, spec, mut notice }: Channels) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let (signals, waker) = UnixStream::pair()?;
    let told_to_quit = Arc::new(AtomicBool::new(false));
    // Handling a signal also undoes an inherited "ignore", which would otherwise pass on to the job.
    let quitting = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
    for signal in quitting {
        signal_hook::flag::register(signal, told_to_quit.clone())?;
    }
    for signal in quitting.into_iter().chain([SIGCHLD, SIGUSR1, SIGUSR2, SIGALRM, SIGXFSZ]) {
        signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
    }
    let spec: LaunchSpec = serde_json::from_str(&io::read_to_string(spec)?)?;

    if allot_executor::uptime() >= spec.not_after {
        return Ok(());
    }
    let began = Instant::now();
    spec.files.append(&Entry::Launching(Process::of(getpid().as_raw_pid())))?;
    let end = match open_output(&spec).and_then(|copy| Ok((spawn::start(&spec)?, copy))) {
        Err(end) => end,
        Ok((started, copy)) => {
            // From here on nothing may end the supervisor early, a full disk included.
            _ = spec.files.append(&Entry::Started(Process::of(started.pid)));
            _ = notice.write_all(b"!");
            Run::new(&spec, &control, started, copy).watch(&signals, &told_to_quit)
        }
    };
    spec.header.remove_cgroups();
    if let Some(folder) = &spec.scratch {
        // The user may have moved anything into it.
        _ = with_file_access_of(spec.account.as_ref(), || Ok(std::fs::remove_dir_all(folder)));
    }
    if let Some(container) = &spec.header.container {
        _ = std::fs::remove_file(spec.files.env_file(container));
    }
    let ended = Entry::Ended { at: allot_executor::now(), end };
    // Leaving without this line would have a finished job run again, so a full disk is waited out.
    // The state folder may have been moved meanwhile, and the control pipe with it.
    let beside_control = discovery::record_beside(format!("/proc/self/fd/{}", control.as_raw_fd()).as_ref());
    let files = beside_control.map_or_else(|| spec.files.clone(), WorkerFiles);
    let record = loop {
        match files.append(&ended) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => std::thread::sleep(Duration::from_secs(1)),
            written => break written?,
        }
    };
    if began.elapsed() >= WORTH_SYNCING {
        record.sync_data()?;
    }
    Ok(())
}

fn open_output(spec: &LaunchSpec) -> Result<Option<File>, WorkerEnd> {
    let Some(path) = &spec.output else { return Ok(None) };
    // The file's folders must not be made where a file system is yet to be mounted.
    crate::program::check_required(&spec.required_paths, spec.account.as_ref()).map_err(WorkerEnd::Refused)?;
    if let Some(mask) = spec.umask {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(mask));
    }
    let opened = with_file_access_of(spec.account.as_ref(), || output_file::open(path));
    opened.map(Some).map_err(|refusal| WorkerEnd::LaunchFault(refusal.message))
}

/// The pids of the sessions that run commands beside the worker.
type Sessions = BTreeSet<i32>;

fn outside(sessions: &Sessions, mut processes: Vec<Process>) -> Vec<Process> {
    if !sessions.is_empty() {
        processes.retain(|process| !process.ancestors().any(|above| sessions.contains(&above.pid)));
    }
    processes
}

/// Returns the processes that a stop signal is for. A container runtime's own processes must stay to report the exit
/// code.
fn own_processes(header: &Header, sessions: &Sessions) -> Vec<Process> {
    if header.container.is_none() {
        return outside(sessions, processes::descendants());
    }
    let mut inside = processes::family(|stat| stat.process.tag().is_some_and(|tag| tag == header.tag));
    inside.retain(|process| !matches!(process.name().as_deref(), Some("podman-init" | "docker-init")));
    outside(sessions, inside)
}

/// The state of a command from its start until its last descendant has gone.
struct Run<'a> {
    spec: &'a LaunchSpec,
    control: &'a File,
    main: i32,
    /// The pipe or terminal that carries the command's output, until it closes.
    output: Option<File>,
    errors: Option<File>,
    /// The pipe of standard input, until the client has ended that.
    input: Option<File>,
    sessions: Sessions,
    log: Log<'a>,
    /// The start of a control line whose end has not been read.
    partial_line: Vec<u8>,
    pending_input: Vec<u8>,
    exit_code: Option<i32>,
    fatal_signal: Option<i32>,
    /// The stop in progress. A warning sets it too.
    stop: Option<Stop>,
    /// When the processes are to be killed. It is set once they have been told to stop.
    kill_at: Option<Instant>,
    /// Whether a stop request came while the main process still ran.
    signalled: bool,
    /// Whether any process received the warning, or `None` if no warning has been requested.
    warned: Option<bool>,
    was_killed: bool,
    abandoned: bool,
}

impl<'a> Run<'a> {
    fn new(
        spec: &'a LaunchSpec,
        control: &'a File,
        Started { pid: main, output, errors, input }: Started,
        copy: Option<File>,
    ) -> Run<'a> {
        Run {
            spec,
            control,
            main,
            output: Some(output),
            errors,
            input,
            sessions: Sessions::new(),
            log: Log::new(
                &spec.log,
                spec.log_limit,
                copy.map(|file| output_file::OutputFile::new(file, spec.account.as_ref())),
            ),
            partial_line: Vec::new(),
            pending_input: Vec::new(),
            exit_code: None,
            fatal_signal: None,
            stop: None,
            kill_at: None,
            signalled: false,
            warned: None,
            was_killed: false,
            abandoned: false,
        }
    }

    fn watch(mut self, mut signals: &UnixStream, told_to_quit: &AtomicBool) -> WorkerEnd {
        loop {
            let [has_signal, has_control, has_output] = self.wait(signals);
            if has_signal {
                _ = signals.read(&mut [0; 64]);
            }
            if has_output {
                self.copy_output();
                self.forward_input();
            }
            // A shutdown signals the job too, and its death of that is no failure of its own.
            if told_to_quit.swap(false, Ordering::Relaxed) && self.kill_at.is_none() {
                self.abandoned = true;
                self.terminate(self.spec.signalling, Duration::from_millis(self.spec.grace.0));
            }
            if !self.reap() {
                return self.conclude();
            }
            if has_control {
                self.read_controls();
            }
            if self.exit_code.is_some() && self.kill_at.is_none() {
                let everyone = Signalling { signal: StopSignal::Term, to: SignalTo::All, ends_at_warning: false };
                self.terminate(everyone, LEFTOVER_GRACE.min(Duration::from_millis(self.spec.grace.0)));
            }
            if let Some(stop) = &mut self.stop {
                stop.advance(|| own_processes(&self.spec.header, &self.sessions));
            }
            let has_only_sessions = || outside(&self.sessions, processes::descendants()).is_empty();
            if self.exit_code.is_some() && !self.sessions.is_empty() && has_only_sessions() {
                processes::kill_all(processes::descendants);
            }
            if self.kill_at.is_some_and(|at| at <= Instant::now()) {
                self.kill();
            }
        }
    }

    /// Waits for an event or a deadline. Returns whether the signal, control and output streams are ready, in that
    /// order.
    fn wait(&self, signals: &UnixStream) -> [bool; 3] {
        let (due, exits) = self.stop.as_ref().map(Stop::wakers).unwrap_or_default();
        let mut watched = vec![PollFd::new(signals, PollFlags::IN), PollFd::new(self.control, PollFlags::IN)];
        let writing = if self.pending_input.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        watched.extend(self.output.as_ref().map(|output| PollFd::new(output, PollFlags::IN | writing)));
        watched.extend(self.errors.as_ref().map(|errors| PollFd::new(errors, PollFlags::IN)));
        let streams = watched.len();
        watched.extend(exits.iter().map(|pidfd| PollFd::new(pidfd, PollFlags::IN)));
        let due = due.into_iter().chain(self.kill_at).min();
        let timeout = due.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        // An interrupted wait finds nothing ready, and the signal's own byte ends the next.
        _ = poll(&mut watched, timeout.as_ref());
        [0..1, 1..2, 2..streams].map(|range| watched[range].iter().any(|entry| !entry.revents().is_empty()))
    }

    /// Copies some output to the log, and returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut buffer = [0; 16 << 10];
        let mut was_any = false;
        for (stream, kind) in [(&mut self.output, LogKind::Stdout), (&mut self.errors, LogKind::Stderr)] {
            match stream.as_mut().map(|stream| stream.read(&mut buffer)) {
                Some(Ok(length @ 1..)) => {
                    self.log.write(&buffer[..length], kind);
                    was_any = true;
                }
                Some(Err(error)) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                // Closing a terminal would hang up on a job that has merely redirected its streams.
                _ => std::mem::forget(stream.take()),
            }
        }
        was_any
    }

    fn forward_input(&mut self) {
        if let Some(Ok(written)) = self
            .output
            .as_mut()
            .filter(|_| !self.pending_input.is_empty())
            .map(|terminal| terminal.write(&self.pending_input))
        {
            self.pending_input.drain(..written);
        }
    }

    fn read_controls(&mut self) {
        let mut buffer = [0; 4096];
        let length = self.control.read(&mut buffer).unwrap_or(0);
        self.partial_line.extend_from_slice(&buffer[..length]);
        while let Some(end) = self.partial_line.iter().position(|&byte| byte == b'\n') {
            let control = serde_json::from_slice(self.partial_line.drain(..=end).as_slice());
            match (control, self.output.as_ref().filter(|_| self.spec.terminal.is_some())) {
                (Ok(Control::Stop { grace }), _) => {
                    let was_running = self.terminate(self.spec.signalling, Duration::from_millis(grace.0));
                    if was_running {
                        self.signalled = true;
                    }
                }
                (Ok(Control::Warn), _) if self.warned.is_none() && self.kill_at.is_none() => {
                    let LaunchSpec { header, signalling, terminal, .. } = self.spec;
                    self.stop = Stop::warn(|| own_processes(header, &self.sessions), *signalling, terminal.is_some());
                    self.warned = Some(self.stop.is_some());
                }
                (Ok(Control::Input(input)), Some(_)) if self.pending_input.len() < INPUT_KEPT => {
                    self.pending_input.extend(input)
                }
                (Ok(Control::Exec(socket)), _) => self.sessions.extend(session::start(self.spec, &socket)),
                (Ok(Control::LendInput(socket)), _) => {
                    if let Some((server, input)) = handover::call_back(&socket).ok().zip(self.input.as_ref()) {
                        _ = send_descriptors(server, &[input.as_fd()]);
                    }
                }
                (Ok(Control::EndInput(socket)), _) => {
                    self.input = None;
                    _ = handover::call_back(&socket);
                }
                (Ok(Control::Resize(size)), Some(terminal)) => _ = spawn::resize(terminal, size),
                _ => {}
            }
        }
    }

    /// Collects the children that have ended, and returns whether any is left. With none, no descendant is left.
    fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid.as_raw_pid() == self.main && self.exit_code.is_none() => {
                    self.fatal_signal = status.terminating_signal();
                    self.exit_code = status.exit_status().or(self.fatal_signal.map(|signal| 128 + signal));
                }
                Ok(Some((pid, _))) => _ = self.sessions.remove(&pid.as_raw_pid()),
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Begins to stop the worker, and returns whether its main process was still running. A second call can only bring
    /// the kill forward.
    fn terminate(&mut self, signalling: Signalling, grace: Duration) -> bool {
        let deadline = Instant::now() + grace;
        let header = &self.spec.header;
        if let Some(earlier) = self.kill_at.replace(deadline) {
            self.kill_at = Some(earlier.min(deadline));
            return self.exit_code.is_none();
        }
        let stop =
            Stop::begin(|| own_processes(header, &self.sessions), signalling, self.spec.terminal.is_some(), grace);
        let seen = self.stop.insert(stop).seen();
        if header.container.is_none() {
            return seen.iter().any(|process| process.pid == self.main);
        }
        // If we cannot see the container's processes, the runtime passes the signal on.
        if seen.is_empty()
            && self.exit_code.is_none()
            && let Some(runtime) = Process::of(self.main)
        {
            runtime.signal(stop::raw(signalling.signal));
        }
        self.exit_code.is_none()
    }

    fn kill(&mut self) {
        if let Some(container) = &self.spec.header.container {
            container.remove();
        }
        processes::kill_all(processes::descendants);
        self.was_killed = true;
        self.kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
    }

    fn conclude(mut self) -> WorkerEnd {
        // The last reads are bounded, since a process that is no descendant may have been handed the pipe.
        for _ in 0..256 {
            if !self.copy_output() {
                break;
            }
        }
        let header = &self.spec.header;
        let code = self.exit_code.unwrap_or(KILLED);
        // A runtime that was itself killed leaves its container running.
        if code > 128
            && let Some(container) = &header.container
        {
            container.remove();
        }
        let last_line = self.log.last_line();
        self.log.finish();
        if self.abandoned && !self.signalled {
            return WorkerEnd::Lost("its supervisor was told to quit, as at a shutdown".to_owned());
        }
        if let Some(container) =
            header.container.as_ref().filter(|_| code == container::RUNTIME_FAILED && !self.signalled)
        {
            return WorkerEnd::Unlaunchable {
                code,
                cause: format!("{} could not run the image: {last_line}", container.runtime),
            };
        }
        let note = header.cgroup.as_deref().is_some_and(cgroup::ran_out_of_memory).then(|| {
            format!("it ran out of the {} of memory that it asked for; ask for more", bytes(self.spec.memory))
        });
        let note =
            note.or_else(|| Some(format!("it died of {}", signal_hook::low_level::signal_name(self.fatal_signal?)?)));
        // A wrapper that went first would hide that the program was killed.
        let code = if self.signalled && self.was_killed { KILLED } else { code };
        WorkerEnd::Exited { code, signalled: self.signalled || self.warned == Some(true), note }
    }
}
