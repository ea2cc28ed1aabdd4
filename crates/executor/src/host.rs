//! Facts about the machine that the server itself runs on, wherever its workers run.

use std::ffi::CString;
use std::path::Path;

use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use nix::unistd::{User, getgrouplist};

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

/// The numbers by which a shared file system knows an account.
#[derive(Debug, PartialEq)]
pub struct Ids {
    pub uid: u32,
    /// Its primary group comes first.
    pub groups: Vec<u32>,
}

impl Ids {
    pub fn own() -> Ids {
        let others = rustix::process::getgroups().unwrap_or_default();
        let groups = [rustix::process::getegid()].into_iter().chain(others).map(|group| group.as_raw()).collect();
        Ids { uid: rustix::process::geteuid().as_raw(), groups }
    }

    pub fn of_user(user: &User) -> Result<Ids, Refusal> {
        let all = CString::new(&*user.name).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
        let others = all.ok_or_else(|| no_such_account(&user.name))?.into_iter().filter(|&group| group != user.gid);
        let groups = [user.gid].into_iter().chain(others).map(|group| group.as_raw()).collect();
        Ok(Ids { uid: user.uid.as_raw(), groups })
    }

    /// Looks up an account by name, or reads `UID:GID[:GID...]`. A server in a pod knows no names.
    pub fn of(name: &str) -> Result<Ids, Refusal> {
        if !name.contains(':') {
            return Ids::of_user(&account(name)?);
        }
        let numbers = name.split(':').map(|word| word.parse().ok().filter(|&id| id <= i32::MAX as u32));
        match numbers.collect::<Option<Vec<u32>>>().as_deref() {
            Some([uid, groups @ ..]) if *uid > 0 => Ok(Ids { uid: *uid, groups: groups.to_vec() }),
            _ => refuse!(Invalid, "{} is no account; write a name, or UID:GID with a UID above 0", quoted(name)),
        }
    }
}

/// Returns how much of a disk jobs' logs and files must leave to the database's other needs.
pub fn disk_reserve(size: u64) -> u64 {
    (size / 4).min(1 << 30)
}

/// Returns the free bytes and the size of the disk that holds a path. Both exclude the blocks reserved for root.
pub fn disk_room(path: &Path) -> std::io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(path)?;
    let used = disk.f_blocks.saturating_sub(disk.f_bfree);
    Ok((disk.f_bavail * disk.f_frsize, (used + disk.f_bavail) * disk.f_frsize))
}
