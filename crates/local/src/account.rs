//! Unix accounts. A server that is root runs each job as its user's, and touches no path of a job's before it is that user.

use std::ffi::CString;
use std::io;
use std::path::Path;

use allot_core::{Refusal, refuse};
use allot_executor::RunAs;
use allot_executor::host::{self, is_root};
use nix::unistd::getgrouplist;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::variables::Variables;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    name: String,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    home: String,
}

impl Account {
    fn named(name: &str) -> Result<Account, Refusal> {
        let user = host::account(name)?;
        let groups = CString::new(&*user.name).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
        let (Some(groups), Some(home)) = (groups, user.dir.to_str()) else { return Err(host::no_such_account(name)) };
        let groups = groups.iter().map(|group| group.as_raw()).collect();
        Ok(Account { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups, home: home.to_owned(), name: user.name })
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

    /// What a login would set.
    pub(crate) fn variables(&self) -> Variables {
        let runtime = Some(format!("/run/user/{}", self.uid)).filter(|folder| Path::new(folder).exists());
        let all = [("PATH", DEFAULT_PATH), ("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)];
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
