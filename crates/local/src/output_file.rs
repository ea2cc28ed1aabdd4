//! The user's own file that a log is also written to. [`check`] and [`open`] need the job's file access.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, channel, sync_channel};
use std::time::{Duration, Instant};

use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use rustix::fs::{Access, AtFlags, CWD};

use crate::account::Account;

/// A supervisor handles no stop while it waits, so a file system that is silent for this long is given up on.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Writes on a thread that has the job's account, so that the account's quota holds.
pub struct OutputFile {
    chunks: SyncSender<Vec<u8>>,
    outcome: Receiver<io::Result<()>>,
}

impl OutputFile {
    pub fn new(mut file: File, account: Option<&Account>) -> OutputFile {
        let (chunks, queued) = sync_channel::<Vec<u8>>(1024);
        let (finished, outcome) = channel();
        let switch = account.map(|account| account.switcher(false));
        // If no thread can be had, both channels close, which the first write reports.
        _ = std::thread::Builder::new().spawn(move || {
            let switched = switch.map_or(Ok(()), |switch| switch());
            _ = finished.send(switched.and_then(|()| queued.iter().try_for_each(|chunk| file.write_all(&chunk))));
        });
        OutputFile { chunks, outcome }
    }

    pub fn write(&mut self, output: &[u8]) -> io::Result<()> {
        let (began, mut chunk) = (Instant::now(), output.to_vec());
        loop {
            match self.chunks.try_send(chunk) {
                Ok(()) => return Ok(()),
                Err(TrySendError::Full(_)) if began.elapsed() > TIMEOUT => return Err(io::ErrorKind::TimedOut.into()),
                Err(TrySendError::Full(again)) => chunk = again,
                Err(TrySendError::Disconnected(_)) => return self.outcome.recv().map_err(io::Error::other)?,
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn close(self) -> io::Result<()> {
        drop(self.chunks);
        self.outcome.recv_timeout(TIMEOUT).map_err(io::Error::other)?
    }
}

/// Refuses a file that could not be written. Nothing is made yet.
pub fn check(path: &str) -> Result<(), Refusal> {
    let Some(existing) = Path::new(path).ancestors().find(|path| path.exists()) else { return Ok(()) };
    let is_right_kind = if existing == Path::new(path) { existing.is_file() } else { existing.is_dir() };
    let is_discarded = path == "/dev/null";
    if !is_discarded
        && (!is_right_kind || rustix::fs::accessat(CWD, existing, Access::WRITE_OK, AtFlags::EACCESS).is_err())
    {
        let existing = quoted(&existing.to_string_lossy());
        refuse!(Invalid, "the job cannot write its `output` at {existing}; name a file in a folder of yours");
    }
    Ok(())
}

/// Opens the file for appending, so that no attempt or worker loses another's output.
pub fn open(path: &str) -> Result<File, Refusal> {
    check(path)?;
    // A named pipe that is put there after the check must not hold up the supervisor.
    let open =
        |()| File::options().append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let opened = Path::new(path).parent().map_or(Ok(()), std::fs::create_dir_all).and_then(open);
    opened.map_err(|error| Refusal::invalid(format!("its `output` {} cannot be written: {error}", quoted(path))))
}
