//! Unix accounts. A server that is root runs each job as its user's, and touches no path of a job's before it is that user.

use std::ffi::CString;
use std::io;
use std::path::Path;

use allot_core::executor::RunAs;
use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use nix::unistd::{User, getgrouplist};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::variables::Variables;

pub const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    name: String,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    home: String,
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn account_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

impl Account {
    /// One that a user may be mapped to, which root is not.
    pub fn named(name: &str) -> Result<Account, Refusal> {
        let found = User::from_name(name).ok().flatten().and_then(|user| {
            let groups = getgrouplist(&CString::new(&*user.name).ok()?, user.gid).ok()?;
            let (groups, home) = (groups.iter().map(|group| group.as_raw()).collect(), user.dir.to_str()?.to_owned());
            Some(Account { name: user.name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups, home })
        });
        match found {
            None => refuse!(
                Invalid,
                "the server's machine has no Unix account {}; create it, or name another",
                quoted(name)
            ),
            Some(account) if account.uid == 0 => {
                refuse!(Forbidden, "account {} is root, and only `admin` may be; name another", quoted(name))
            }
            Some(account) => Ok(account),
        }
    }

    /// `None` is the server's own.
    pub(crate) fn of(run_as: &RunAs) -> Result<Option<Account>, Refusal> {
        match run_as {
            RunAs::Account(name) if is_root() => Account::named(name).map(Some),
            RunAs::Unmapped(user) if is_root() => refuse!(
                Forbidden,
                "user `{user}` has no Unix account to run jobs as; a server administrator maps one with \
                 `allot user set {user} --account NAME`"
            ),
            _ => Ok(None),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// What a login would set.
    pub(crate) fn variables(&self) -> Variables {
        let runtime = Some(format!("/run/user/{}", self.uid)).filter(|folder| Path::new(folder).exists());
        let all = [("PATH", USUAL_PATH), ("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)];
        let all = all.into_iter().chain(runtime.as_deref().map(|folder| ("XDG_RUNTIME_DIR", folder)));
        all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    pub(crate) fn uid(&self) -> u32 {
        self.uid
    }

    pub(crate) fn home(&self) -> &str {
        &self.home
    }

    pub(crate) fn give(&self, file: impl std::os::fd::AsFd) -> io::Result<()> {
        std::os::unix::fs::fchown(file, Some(self.uid), None)
    }

    /// Makes the calling thread this user: `for_good`, or else only in what it may open. It makes only system calls.
    pub(crate) fn switcher(&self, for_good: bool) -> impl Fn() -> io::Result<()> + use<> {
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        // A thread whose real uid was the user's could be sent SIGKILL by them, which would end its whole process.
        let real = if for_good { uid } else { Uid::ROOT };
        move || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            Ok(set_thread_res_uid(real, uid, real)?)
        }
    }
}

/// Looks at files with no more rights than an account has, on a thread that ends with it.
pub(crate) fn look_as<T: Send>(
    account: Option<&Account>,
    look: impl FnOnce() -> Result<T, Refusal> + Send,
) -> Result<T, Refusal> {
    let Some(account) = account else { return look() };
    let looked = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || account.switcher(false)().map(|()| look()));
        thread?.join().expect("looking at files does not panic")
    });
    looked.map_err(|error| Refusal::invalid(format!("the server cannot act as `{}`: {error}", account.name)))?
}
