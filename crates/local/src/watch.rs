//! Starting or adopting one supervisor, passing it control lines, and reporting how its worker ended.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::Stdio;
use std::time::Duration;

use allot_core::WorkerId;
use allot_core::executor::Report;
use allot_core::job::WorkerEnd;
use rustix::fs::{CWD, MemfdFlags, Mode};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::process::{Child, Command};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::processes::Stat;
use crate::protocol::{Brief, Control, Entry, Record, WorkerFiles, line};
use crate::{SUPERVISE, cgroup, processes};

/// For the two waits that no file descriptor can signal, both brief and rare.
const POLL: Duration = Duration::from_millis(20);

pub struct Watch {
    pub id: WorkerId,
    pub files: WorkerFiles,
    pub controls: UnboundedReceiver<Control>,
    pub reports: UnboundedSender<Report>,
    pub same_boot: bool,
}

impl Watch {
    fn spawn(&self, brief: &Brief) -> io::Result<Child> {
        self.files.append(&Entry::Header(brief.header.clone()))?;
        rustix::fs::mkfifoat(CWD, self.files.control(), Mode::RUSR | Mode::WUSR)?;
        // Opened here and inherited, so that there is no moment at which a supervisor is on its way and cannot be seen.
        let control = File::options().read(true).write(true).open(self.files.control())?;
        let mut handover = File::from(rustix::fs::memfd_create("brief", MemfdFlags::CLOEXEC)?);
        handover.write_all(&line(brief))?;
        handover.rewind()?;
        // This very binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("allot").args([SUPERVISE, &brief.header.tag]);
        command.stdin(control).stdout(handover).stderr(Stdio::piped()).spawn()
    }

    pub async fn launch(mut self, brief: Brief) {
        let mut supervisor = match self.spawn(&brief) {
            Ok(supervisor) => supervisor,
            Err(error) => {
                return self.report(
                    crate::now(),
                    WorkerEnd::LaunchFault(format!("its supervisor could not be started: {error}")),
                );
            }
        };
        drop(brief);
        let (id, reports, session) = (self.id, self.reports.clone(), supervisor.id().map(|pid| pid as i32));
        self.relay_until(async {
            if let Some(mut notice) = supervisor.stderr.take()
                && notice.read_u8().await.is_ok_and(|byte| byte == b'\n')
            {
                _ = reports.send(Report::Started(id));
            }
            _ = supervisor.wait().await;
        })
        .await;
        self.conclude(session).await;
    }

    /// Returns whether the worker's command was or may yet be started. If not, it is safe to launch it afresh.
    pub fn adopt(mut self) -> bool {
        // In this order: a record read after the supervisor is seen to be gone is complete.
        let pipe = self.files.open_control();
        let record = self.files.read().unwrap_or_default();
        let (id, files, reports) = (self.id, self.files.clone(), self.reports.clone());
        match (pipe, record.ended) {
            (_, Some((at, end))) => self.report(at, end),
            (Err(_), None) if !record.launching => return false,
            (Err(_), None) => drop(tokio::spawn(self.conclude(None))),
            (Ok(pipe), None) => drop(tokio::spawn(async move {
                let started = async {
                    while !files.read().is_ok_and(|record| record.started) {
                        tokio::time::sleep(POLL).await;
                    }
                    _ = reports.send(Report::Started(id));
                    std::future::pending().await
                };
                // A pipe's write end signals an error once its last reader has gone.
                self.relay_until(async { tokio::select!(_ = pipe.ready(Interest::ERROR) => (), () = started => ()) })
                    .await;
                self.conclude(None).await;
            })),
        }
        true
    }

    async fn relay_until(&mut self, gone: impl Future<Output = ()>) {
        let relay = async {
            while let Some(control) = self.controls.recv().await {
                // A stop must get through even if the server is out of file descriptors just now.
                while async { self.files.open_control()?.write_all(&line(&control)).await }.await.is_err() {
                    tokio::time::sleep(POLL).await;
                }
            }
            std::future::pending().await
        };
        tokio::select!(() = gone => (), () = relay => ());
    }

    /// For when the supervisor has gone. Its `session` is given only if it was our child until this moment, since
    /// otherwise that number may be another's by now.
    async fn conclude(self, session: Option<i32>) {
        let record = loop {
            match self.files.read() {
                Err(error) if error.kind() != io::ErrorKind::NotFound => tokio::time::sleep(POLL).await,
                Err(_) => break Record { launching: true, ..Record::default() },
                Ok(record) => break record,
            }
        };
        let end = match record.ended {
            Some((at, end)) => return self.report(at, end),
            None if !record.launching => WorkerEnd::LaunchFault("its supervisor ended before starting it".to_owned()),
            None if !self.same_boot => WorkerEnd::Lost("the machine restarted".to_owned()),
            None => {
                _ = tokio::task::spawn_blocking(move || kill_orphans(&record, session)).await;
                WorkerEnd::Lost("its supervisor was killed".to_owned())
            }
        };
        _ = std::fs::remove_file(self.files.env_file());
        self.report(crate::now(), end);
    }

    fn report(&self, at: allot_core::Time, end: WorkerEnd) {
        _ = self.reports.send(Report::Ended { worker: self.id, at, end });
    }
}

/// Ends what a killed supervisor left, so that its room is really free and its job does not run twice at once.
fn kill_orphans(Record { header, main, .. }: &Record, session: Option<i32>) {
    let of_session = processes::family(|stat| Some(stat.session) == session);
    let find = || {
        let in_cgroup = header.cgroup.as_deref().map(cgroup::members).unwrap_or_default();
        processes::family(|&Stat { process, .. }| {
            Some(process) == *main
                || of_session.contains(&process)
                || in_cgroup.contains(&process.pid)
                || process.tag().is_some_and(|tag| tag == header.tag)
        })
    };
    while !processes::signal_all(find, &[Signal::KILL]).is_empty() {
        std::thread::sleep(POLL);
    }
    header.container.iter().for_each(|container| container.remove());
    header.cgroup.iter().for_each(|group| _ = std::fs::remove_dir(group));
}
