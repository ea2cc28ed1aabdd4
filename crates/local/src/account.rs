//! Unix accounts. A server that is root runs each job as its user's account, and switches to that account before it
//! touches any of the job's paths.

use std::io;
use std::path::Path;

use allot_core::{Refusal, refuse};
use allot_executor::RunAs;
use allot_executor::host::{self, Ids, is_root};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::variables::Variables;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// A Unix account that jobs run as.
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
        let Ids { uid, groups } = Ids::of_user(&user)?;
        let home = user.dir.to_str().ok_or_else(|| host::no_such_account(name))?.to_owned();
        Ok(Account { uid, gid: user.gid.as_raw(), groups, home, name: user.name })
    }

    /// Returns the account to run a job as, or `None` for the server's own account.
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

    /// Returns the variables that a login would set.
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

    /// Makes this account the owner of a file.
    pub(crate) fn chown(&self, file: impl std::os::fd::AsFd) -> io::Result<()> {
        std::os::unix::fs::fchown(file, Some(self.uid), None)
    }

    /// Returns a function that switches the calling thread to this account, either permanently or only for file access.
    /// The function makes only system calls.
    pub(crate) fn switcher(&self, permanently: bool) -> impl Fn() -> io::Result<()> + use<> {
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        // A thread whose real uid was the user's could be sent SIGKILL by them, which would end its whole process.
        let real = if permanently { uid } else { Uid::ROOT };
        move || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            Ok(set_thread_res_uid(real, uid, real)?)
        }
    }
}

/// Runs `look` with only an account's file permissions, on a thread that ends when `look` returns.
pub(crate) fn with_file_access_of<T: Send>(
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
