//! The commit that a job is submitted from.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use allot_api::job::Git;

/// A huge tree on a slow disk must not hold up a submission.
const TIMEOUT: Duration = Duration::from_secs(2);

async fn git(folder: &str, arguments: &[&str]) -> Option<String> {
    let mut command = tokio::process::Command::new("git");
    command.arg("--no-optional-locks").args(arguments).current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(TIMEOUT, command.output()).await.ok()?.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Returns `None` outside a repository, before its first commit, and where there is no git.
pub async fn state_of(folder: &str) -> Option<Git> {
    Path::new(folder).ancestors().find(|above| above.join(".git").exists())?;
    let (commit, changes) = tokio::join!(git(folder, &["rev-parse", "HEAD"]), git(folder, &["status", "--porcelain"]));
    Some(Git { commit: commit?, dirty: changes.map(|changes| !changes.is_empty()) })
}
