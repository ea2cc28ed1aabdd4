//! Starting or adopting one supervisor, passing it control lines, and reporting how its worker ended.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use allot_core::WorkerId;
use allot_core::directive::Report;
use allot_core::job::WorkerEnd;
use allot_executor::Term;
use futures_util::{StreamExt, stream};
use rustix::fs::{CWD, MemfdFlags, Mode};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::discovery::Supervisor;
use crate::executor::GpuWatch;
use crate::launcher::{Channels, Launcher};
use crate::pacing::LONGEST_TURN;
use crate::processes::Stat;
use crate::protocol::{Control, Entry, LaunchSpec, Record, WorkerFiles, line, open_sender};
use crate::{cgroup, processes};

/// The polling interval of the waits that no file descriptor can signal. They are all short and rare.
const POLL: Duration = Duration::from_millis(20);
const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);

/// The server's side of one worker's supervisor.
pub struct Watch {
    pub id: WorkerId,
    pub files: WorkerFiles,
    pub controls: UnboundedReceiver<Control>,
    /// The controls that came before the launch.
    pub early: Vec<Control>,
    pub reports: UnboundedSender<Report>,
    /// It is set for a worker that has GPUs.
    pub gpus: Option<Arc<GpuWatch>>,
    pub same_boot: bool,
    pub term: Term,
}

impl Watch {
    /// Starts the supervisor, and returns our ends of its control pipe and its notice pipe.
    async fn spawn(&self, launcher: &Launcher, spec: &LaunchSpec) -> io::Result<(pipe::Sender, pipe::Receiver)> {
        self.files.append(&Entry::Header(spec.header.clone()))?;
        rustix::fs::mkfifoat(CWD, self.files.control(), Mode::RUSR | Mode::WUSR)?;
        let control = File::options().read(true).write(true).open(self.files.control())?;
        let mut handover = File::from(rustix::fs::memfd_create("brief", MemfdFlags::CLOEXEC)?);
        handover.write_all(&line(spec))?;
        handover.rewind()?;
        let (noticed, notice) = io::pipe()?;
        let ours = (self.files.open_control()?, pipe::Receiver::from_owned_fd(noticed.into())?);
        let channels = Channels { control, spec: handover, notice: OwnedFd::from(notice).into() };
        launcher.launch(channels, &Vec::from_iter(spec.header.cgroups())).await?;
        Ok(ours)
    }

    /// Waits for something that comes before the launch. A stop ends the wait, since there is no work to save yet.
    async fn unless_stopped<T>(&mut self, wait: impl Future<Output = T>) -> Result<T, WorkerEnd> {
        let stopped = async {
            while let Some(control) =
                self.controls.recv().await.filter(|control| !matches!(control, Control::Stop { .. }))
            {
                // A program that has only just begun has nothing to save, and no handler to survive a warning.
                if !matches!(control, Control::Warn) {
                    self.early.push(control);
                }
            }
        };
        tokio::select! {
            biased;
            done = wait => Ok(done),
            () = stopped => Err(WorkerEnd::NeverLaunched),
        }
    }

    /// Starts the supervisor once the worker is prepared and its turn has come. Returns its pipes, and that turn.
    async fn spawn_in_turn(
        &mut self,
        launcher: &Launcher,
        turns: Arc<Semaphore>,
        mut spec: LaunchSpec,
        preparation: Option<impl Future<Output = Result<(), WorkerEnd>>>,
    ) -> Result<(pipe::Sender, pipe::Receiver, Option<OwnedSemaphorePermit>), WorkerEnd> {
        if let Some(preparation) = preparation {
            self.unless_stopped(preparation).await??;
        }
        loop {
            let turn = self.unless_stopped(turns.clone().acquire_owned()).await?.ok();
            spec.not_after = self.term.in_force().await;
            match self.spawn(launcher, &spec).await {
                Ok((control, notice)) => return Ok((control, notice, turn)),
                // A full disk is not the job's fault, and a few failed launches would end the job.
                Err(error) if error.kind() == io::ErrorKind::StorageFull => self.files.remove(),
                Err(error) => {
                    return Err(WorkerEnd::LaunchFault(format!("its supervisor could not be started: {error}")));
                }
            }
            drop(turn);
            _ = self.reports.send(Report::Delayed(self.id, "the server's disk is full".to_owned()));
            self.unless_stopped(tokio::time::sleep(FULL_DISK_PAUSE)).await?;
        }
    }

    pub async fn launch(
        mut self,
        launcher: Arc<Launcher>,
        turns: Arc<Semaphore>,
        spec: LaunchSpec,
        preparation: Option<impl Future<Output = Result<(), WorkerEnd>>>,
    ) {
        let (control, mut notice, turn) = match self.spawn_in_turn(&launcher, turns, spec, preparation).await {
            Ok(spawned) => spawned,
            Err(end) => return self.report(allot_executor::now(), end),
        };
        let started = async move {
            _ = tokio::time::timeout(LONGEST_TURN, notice.readable()).await;
            drop(turn);
            notice.read_u8().await.is_ok()
        };
        self.follow(control, started).await
    }

    /// Adopts a worker, and returns whether its command was or may yet be started. If not, it is safe to launch it
    /// again.
    pub fn adopt(self, supervisor: Option<&Supervisor>) -> bool {
        // The order matters: a record that is read after the supervisor is seen to be gone is complete.
        let control = supervisor.map_or_else(|| self.files.open_control(), |found| open_sender(&found.control));
        let record = self.files.read().unwrap_or_default();
        let files = self.files.clone();
        let started = async move {
            while !files.read().is_ok_and(|record| record.started) {
                tokio::time::sleep(POLL).await;
            }
            true
        };
        match (control, record.ended) {
            (_, Some((at, end))) => self.report(at, end),
            (Err(_), None) if !record.launching => return false,
            (Err(_), None) => self.term.clone().spawn(self.conclude(false)),
            (Ok(control), None) => self.term.clone().spawn(self.follow(control, started)),
        }
        true
    }

    /// Follows a living supervisor to its end.
    async fn follow(mut self, control: pipe::Sender, started: impl Future<Output = bool>) {
        let announce = async {
            if started.await {
                _ = self.reports.send(Report::Started(self.id));
            }
        };
        let relay = async {
            let later = stream::poll_fn(|context| self.controls.poll_recv(context));
            let mut controls = stream::iter(std::mem::take(&mut self.early)).chain(later);
            while let Some(message) = controls.next().await {
                let line = line(&message);
                while control.writable().await.is_ok()
                    && control.try_write(&line).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
                {
                }
            }
        };
        tokio::select! {
            // A pipe's write end signals an error once its last reader has gone.
            _ = control.ready(Interest::ERROR) => {}
            () = async { tokio::join!(announce, relay, std::future::pending::<()>()); } => {}
        }
        self.conclude(true).await;
    }

    /// Reports the worker's end once its supervisor has gone. `just_now` says that we saw the supervisor exit.
    async fn conclude(self, just_now: bool) {
        let record = loop {
            match self.files.read() {
                Err(error) if error.kind() != io::ErrorKind::NotFound => tokio::time::sleep(POLL).await,
                Err(_) => break Record { launching: true, ..Record::default() },
                Ok(record) => break record,
            }
        };
        if let Some(container) = &record.header.container {
            _ = std::fs::remove_file(self.files.env_file(container));
        }
        if let Some(gpus) = self.gpus.clone() {
            gpus.look_at_end(!matches!(record.ended, Some((_, WorkerEnd::Exited { code: 0, .. })))).await;
        }
        let end = match record.ended {
            Some((at, end)) => return self.report(at, end),
            None if !record.launching => WorkerEnd::LaunchFault("its supervisor ended before starting it".to_owned()),
            None if !self.same_boot => WorkerEnd::Lost("the machine restarted".to_owned()),
            None => {
                _ = tokio::task::spawn_blocking(move || kill_orphans(&record, just_now)).await;
                WorkerEnd::Lost("its supervisor was killed".to_owned())
            }
        };
        self.report(allot_executor::now(), end);
    }

    fn report(&self, at: allot_core::Time, end: WorkerEnd) {
        _ = self.reports.send(Report::Ended { worker: self.id, at, end });
    }
}

/// Kills what a killed supervisor left, so that its resources are really free and its job does not run twice at once.
fn kill_orphans(Record { header, supervisor, main, .. }: &Record, just_now: bool) {
    // The session id may have been reused by now, unless the supervisor has only just died.
    let session = supervisor.filter(|_| just_now).map(|supervisor| supervisor.pid);
    let of_session = processes::family(|stat| Some(stat.session) == session);
    let find = || {
        let in_cgroup = Vec::from_iter(header.cgroups().flat_map(cgroup::members));
        processes::family(|&Stat { process, .. }| {
            Some(process) == *main
                || of_session.contains(&process)
                || in_cgroup.contains(&process.pid)
                || process.tag().is_some_and(|tag| tag == header.tag)
        })
    };
    while processes::kill_all(find) {
        std::thread::sleep(POLL);
    }
    if let Some(container) = &header.container {
        container.remove();
    }
    header.remove_cgroups();
}

#[cfg(test)]
mod tests {
    use allot_core::{JobId, Span, Time};
    use futures_util::FutureExt;
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    #[test]
    fn before_the_launch_a_stop_ends_the_wait_and_a_warning_is_dropped_and_input_is_kept() {
        let (send, controls) = unbounded_channel();
        let mut watch = Watch {
            id: WorkerId { job: JobId::from_serial(1), attempt: 1, worker: 0 },
            files: WorkerFiles(Default::default()),
            controls,
            early: Vec::new(),
            reports: unbounded_channel().0,
            gpus: None,
            same_boot: true,
            term: Term::until(Time::NEVER),
        };
        let turns = Semaphore::new(0);
        _ = send.send(Control::Warn);
        _ = send.send(Control::Input(b"ls".to_vec()));
        assert!(watch.unless_stopped(turns.acquire()).now_or_never().is_none());
        assert!(matches!(watch.early[..], [Control::Input(_)]));
        _ = send.send(Control::Stop { grace: Span::ZERO });
        assert!(matches!(watch.unless_stopped(turns.acquire()).now_or_never(), Some(Err(WorkerEnd::NeverLaunched))));
    }
}
