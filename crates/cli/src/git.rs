//! The commit that a job is submitted from.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use allot_api::job::Git;

/// A huge tree on a slow disk must not hold up a submission.
const TIMEOUT: Duration = Duration::from_secs(2);

async fn git(folder: impl AsRef<Path>, arguments: &[&str]) -> Option<Vec<u8>> {
    let mut command = tokio::process::Command::new("git");
    command.arg("--no-optional-locks").args(arguments).current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(TIMEOUT, command.output()).await.ok()?.ok()?;
    output.status.success().then_some(output.stdout)
}

pub fn is_in_repository(folder: &Path) -> bool {
    folder.ancestors().any(|above| above.join(".git").exists())
}

/// Returns the files that git tracks although a .gitignore names them, less those that an .allotignore names.
pub async fn tracked_though_ignored(folder: &Path) -> Vec<PathBuf> {
    if !is_in_repository(folder) {
        return Vec::new();
    }
    let named_in = async |file: &str| {
        let arguments = ["ls-files", "-z", "--cached", "--ignored", "--exclude-per-directory", file];
        let names = git(folder, &arguments).await.unwrap_or_default();
        let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        names.map(|name| folder.join(OsStr::from_bytes(name))).collect::<BTreeSet<_>>()
    };
    // One that has been deleted is not there, and one below a link is outside the folder.
    let is_here = |path: &PathBuf| {
        path.symlink_metadata().is_ok()
            && !path.ancestors().skip(1).take_while(|above| *above != folder).any(Path::is_symlink)
    };
    (&named_in(".gitignore").await - &named_in(".allotignore").await).into_iter().filter(is_here).collect()
}

/// Returns `None` outside a repository, before its first commit, and where there is no git.
pub async fn state_of(folder: &str) -> Option<Git> {
    if !is_in_repository(Path::new(folder)) {
        return None;
    }
    let (commit, changes) = tokio::join!(git(folder, &["rev-parse", "HEAD"]), git(folder, &["status", "--porcelain"]));
    Some(Git {
        commit: String::from_utf8_lossy(&commit?).trim().to_owned(),
        dirty: changes.map(|changes| !changes.is_empty()),
    })
}
