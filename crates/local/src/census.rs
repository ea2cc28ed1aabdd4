//! Finding the supervisors that run on this machine, whatever has become of their files.

use std::path::{Path, PathBuf};

use crate::processes::{self, Process};

/// The kernel's name for a supervisor and for its launcher.
pub const SUPERVISOR_NAME: &std::ffi::CStr = c"job-supervisor";

pub struct Supervisor {
    pub process: Process,
    /// Where its record is, or was before it was deleted.
    pub record: PathBuf,
    /// Opens its control pipe even if that has no name any more.
    pub control: PathBuf,
}

/// The record beside a control pipe, given an entry of `/proc/PID/fd`.
pub fn record_beside(descriptor: &Path) -> Option<PathBuf> {
    let target = std::fs::read_link(descriptor).ok()?.into_os_string().into_encoded_bytes();
    let record = target.strip_suffix(b" (deleted)").unwrap_or(&target).strip_suffix(b".control")?;
    Some(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(record).into())
}

/// Those that this account may look into.
pub fn supervisors() -> Vec<Supervisor> {
    let named = processes::all().filter(|process| process.name().as_deref() == SUPERVISOR_NAME.to_str().ok());
    let found = named.filter_map(|process| {
        let mut descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", process.pid)).ok()?.flatten().map(|it| it.path());
        descriptors.find_map(|control| Some(Supervisor { process, record: record_beside(&control)?, control }))
    });
    found.collect()
}
