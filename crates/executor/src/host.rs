//! Facts about the machine that the server itself runs on, wherever its workers run.

use std::path::Path;

use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use nix::unistd::User;

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn account_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

pub fn no_such_account(name: &str) -> Refusal {
    Refusal::invalid(format!("the server's machine has no Unix account {}; create it, or name another", quoted(name)))
}

/// Finds a Unix account that a user may be mapped to. Root is refused.
pub fn account(name: &str) -> Result<User, Refusal> {
    let user = User::from_name(name).ok().flatten().ok_or_else(|| no_such_account(name))?;
    if user.uid.is_root() {
        refuse!(Forbidden, "account {} is root, and only `admin` may be; name another", quoted(name));
    }
    Ok(user)
}

/// Returns the free bytes and the size of the disk that holds a path. Both exclude the blocks reserved for root.
pub fn disk_room(path: &Path) -> std::io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(path)?;
    let used = disk.f_blocks.saturating_sub(disk.f_bfree);
    Ok((disk.f_bavail * disk.f_frsize, (used + disk.f_bavail) * disk.f_frsize))
}
