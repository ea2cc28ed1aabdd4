//! The user's own file that a log is also written to. The caller must have the job's file access.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use rustix::fs::{Access, AtFlags, CWD};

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
