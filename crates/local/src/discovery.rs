//! Finding the supervisors that run on this machine, whatever has become of their files.

use std::path::{Path, PathBuf};

use crate::processes::{self, Process};

/// The kernel's name for a supervisor and for its launcher.
pub const SUPERVISOR_NAME: &std::ffi::CStr = c"job-supervisor";

/// A supervisor that was found running on this machine.
pub struct Supervisor {
    pub process: Process,
    /// The path of the supervisor's record, which may have been deleted.
    pub record: PathBuf,
    /// A path in `/proc` that opens the control pipe, even if the pipe has been deleted.
    pub control: PathBuf,
}

/// Returns the path of the record beside a control pipe, given the pipe's entry in `/proc/PID/fd`.
pub fn record_beside(descriptor: &Path) -> Option<PathBuf> {
    let target = std::fs::read_link(descriptor).ok()?.into_os_string().into_encoded_bytes();
    let record = target.strip_suffix(b" (deleted)").unwrap_or(&target).strip_suffix(b".control")?;
    Some(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(record).into())
}

/// Returns the running supervisors that this account may inspect.
pub fn supervisors() -> Vec<Supervisor> {
    let named = processes::all().filter(|process| process.name().as_deref() == SUPERVISOR_NAME.to_str().ok());
    let found = named.filter_map(|process| {
        // procfs would mangle a link's target that is not UTF-8.
        let mut descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", process.pid)).ok()?.flatten().map(|entry| entry.path());
        descriptors.find_map(|control| Some(Supervisor { process, record: record_beside(&control)?, control }))
    });
    found.collect()
}
