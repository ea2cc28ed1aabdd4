//! Finding a job's folder and program. The same check refuses a submission and explains a failed launch.

use std::path::{Path, PathBuf};

use allot_core::job::Rejection;
use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use crate::account::{Account, DEFAULT_PATH, with_file_access_of};

pub fn check_folder(workdir: &str) -> Result<(), Refusal> {
    if !Path::new(workdir).join(".").is_dir() {
        refuse!(
            Invalid,
            "there is no folder {} on the server's machine that the job may enter; create it, or name another `workdir`",
            quoted(workdir)
        );
    }
    Ok(())
}

/// Returns the folder below which a snapshot runs: the one that it was taken of, or else the account's home. A client
/// on another machine has folders that this one lacks.
pub fn snapshot_base(folder: String, account: Option<&Account>) -> Result<String, Refusal> {
    let is_writable = |folder: &String| {
        let runs = Path::new(folder).join(allot_api::job::RUNS_FOLDER);
        let deepest = runs.ancestors().take(3).find(|path| path.is_dir());
        deepest.is_some_and(|path| rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok())
    };
    [folder, crate::variables::default_folder(account)].into_iter().find(is_writable).ok_or_else(|| {
        Refusal::invalid("the job may write neither in its folder nor in its home, so its snapshot has nowhere to run; submit it from a folder of yours")
    })
}

/// Returns the script that a command passes to its interpreter or launcher. Later arguments may be outputs, so they do
/// not count.
pub fn script(argv: &[String], workdir: &str) -> Option<PathBuf> {
    let named = argv.iter().skip(1).find(|word| word.ends_with(".py") || word.ends_with(".sh"))?;
    Some(Path::new(workdir).join(named)).filter(|path| path.is_file())
}

/// Checks that the required paths exist. The rejection is temporary, since a file system that is mounted late is not
/// the job's fault.
pub fn check_required(paths: &[String], account: Option<&Account>) -> Result<(), Rejection> {
    let checked = with_file_access_of(account, || match paths.iter().find(|path| !Path::new(path).exists()) {
        Some(path) => refuse!(Invalid, "{} was there when the job was submitted, and is missing now", quoted(path)),
        None => Ok(()),
    });
    checked.map_err(|refusal| Rejection { cause: refusal.message, is_temporary: true })
}

/// Finds a program as a shell in `workdir` would.
pub fn locate(program: &str, search_path: Option<&str>, workdir: &str) -> Result<PathBuf, Refusal> {
    let is_path = program.contains('/');
    let folders = if is_path { "" } else { search_path.unwrap_or(DEFAULT_PATH) };
    let mut files =
        folders.split(':').map(|folder| Path::new(workdir).join(folder).join(program)).filter(|path| path.is_file());
    let name = quoted(program);
    match files
        .clone()
        .find(|path| rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS) != Err(Errno::ACCESS))
    {
        Some(path) => Ok(path),
        None if program.ends_with(".yaml") || program.ends_with(".yml") => {
            refuse!(MissingProgram, "{name} is not a program; put -f before a job file")
        }
        None if !is_path && program.contains('=') => {
            refuse!(MissingProgram, "a variable is not a program; set it with --env NAME=VALUE")
        }
        None if files.next().is_some() => {
            refuse!(MissingProgram, "program {name} is not executable; `chmod +x` it, or name its interpreter first")
        }
        None if !is_path && Path::new(workdir).join(program).is_file() => refuse!(
            MissingProgram,
            "there is no program {name} on the job's PATH; for the file in its folder, write {} or name its interpreter first",
            quoted(&format!("./{program}"))
        ),
        None if program.contains(' ') => refuse!(
            MissingProgram,
            "there is no program {name}; give its words as separate arguments, or put `sh -c` before it"
        ),
        None if is_path => {
            refuse!(MissingProgram, "there is no program {name}, looking from {}; check the path", quoted(workdir))
        }
        None => refuse!(MissingProgram, "there is no program {name} on the job's PATH; install it, or give its path"),
    }
}
