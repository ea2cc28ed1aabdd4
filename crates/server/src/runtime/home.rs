//! `ALLOT_HOME`: the folder that holds a server's state, and tells clients on its machine where to find it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use allot_api::admin::ServerInfo;
use anyhow::{Context, Result, bail};
use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType};

use crate::access::secrets::new_secret;

const SHORTEST_TOKEN: usize = 24;

#[derive(Clone)]
pub struct Home(PathBuf);

/// The locks of a running server.
pub(crate) struct HomeLock {
    home: Home,
    _home_lock: File,
    /// The lock file of an SQLite database. It stays empty until the database has been used.
    database_lock: Option<File>,
}

fn open_privately(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}; check that its folder exists and is yours", path.display()))
}

/// Takes a POSIX lock, since a client can test one without taking it, and no child process inherits one.
fn lock(path: &Path, what: &str) -> Result<File> {
    let file = open_privately(path)?;
    match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => {
            let pid = holder(&file)
                .and_then(|lock| lock.pid)
                .map(|pid| format!(" (pid {})", pid.as_raw_pid()))
                .unwrap_or_default();
            bail!("another server{pid} is already running on {what}; use that one, or end it with `allot server stop`")
        }
        locked => locked
            .map(|()| file)
            .with_context(|| format!("cannot lock {}; keep the state on a local disk", path.display())),
    }
}

fn holder(file: &File) -> Option<Flock> {
    rustix::process::fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).ok().flatten()
}

impl Home {
    pub fn at(path: &Path) -> Result<Home> {
        Ok(Home(std::path::absolute(path)?))
    }

    /// Returns `ALLOT_HOME`, or else `allot` in the user's XDG state folder.
    pub fn from_environment() -> Result<Home> {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let state = || {
            set("XDG_STATE_HOME")
                .filter(|path| path.is_absolute())
                .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        };
        let path = set("ALLOT_HOME").or_else(|| Some(state()?.join("allot")));
        Home::at(&path.context("this user has no home folder; set ALLOT_HOME to a folder for allot's state")?)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.0.join("allot.db")
    }

    fn info_path(&self) -> PathBuf {
        self.0.join("server.json")
    }

    fn lock_path(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    pub fn log_path(&self) -> PathBuf {
        self.0.join("server.log")
    }

    fn create(&self) -> Result<()> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        made.with_context(|| {
            format!("cannot create {}; set ALLOT_HOME to a folder that you may write", self.0.display())
        })
    }

    /// Opens the log that a background server writes to.
    pub fn open_log(&self) -> Result<File> {
        self.create()?;
        open_privately(&self.log_path())
    }

    fn lock_holder(&self) -> Option<Flock> {
        holder(&File::open(self.lock_path()).ok()?)
    }

    /// Whether a server holds the state lock, ready or not. A server must never ask this of its own home.
    pub fn is_occupied(&self) -> bool {
        self.lock_holder().is_some()
    }

    /// Returns the contents of `server.json` if the server that wrote it still holds the lock. Otherwise its port may
    /// be another program's by now.
    pub fn running_server(&self) -> Option<ServerInfo> {
        let info: ServerInfo = serde_json::from_slice(&fs::read(self.info_path()).ok()?).ok()?;
        // From another pid namespace the holder has no pid.
        self.lock_holder()?.pid.is_none_or(|pid| pid.as_raw_pid() as u32 == info.pid).then_some(info)
    }

    /// Locks the home, and the SQLite file `database` if there is one, against other servers.
    pub(crate) fn occupy(&self, database: Option<&Path>) -> Result<HomeLock> {
        self.create()?;
        let _home_lock = lock(&self.lock_path(), &self.0.display().to_string())?;
        _ = fs::remove_file(self.info_path());
        let lock_database = |database: &Path| {
            let is_new = !database.exists();
            // It holds secrets, and SQLite gives its other files the same mode.
            open_privately(database)?;
            let lock =
                lock(&fs::canonicalize(database)?.with_added_extension("lock"), &database.display().to_string())?;
            if is_new {
                lock.set_len(0)?;
            }
            anyhow::Ok(lock)
        };
        Ok(HomeLock { home: self.clone(), _home_lock, database_lock: database.map(lock_database).transpose()? })
    }

    /// Returns the administrator's token. It stays the same across restarts, so that clients which have it keep
    /// working.
    pub(crate) fn admin_token(&self, given: Option<&Path>) -> Result<String> {
        if let Some(path) = given {
            return read_token(path);
        }
        let path = self.0.join("admin.token");
        match fs::read_to_string(&path) {
            Ok(token) if !token.trim().is_empty() => return Ok(token.trim().to_owned()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                bail!("cannot read {}: {error}; delete it for a new token", path.display())
            }
            _ => {}
        }
        let token = new_secret()?;
        self.write_atomically(&path, token.as_bytes())?;
        Ok(token)
    }

    /// Writes `server.crt`, for clients that accept a CA file but not a fingerprint.
    pub(crate) fn publish_certificate(&self, pem: &[u8]) -> Result<()> {
        self.write_atomically(&self.0.join("server.crt"), pem)
    }

    pub(crate) fn picked_port(&self, name: &str) -> Option<u16> {
        fs::read_to_string(self.0.join(format!("{name}.port"))).ok()?.parse().ok()
    }

    pub(crate) fn note_picked_port(&self, name: &str, port: u16) -> Result<()> {
        self.write_atomically(&self.0.join(format!("{name}.port")), port.to_string().as_bytes())
    }

    /// Replaces a file atomically, with mode 0600.
    fn write_atomically(&self, path: &Path, content: &[u8]) -> Result<()> {
        let write = || -> Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(content)?;
            Ok(file.persist(path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl HomeLock {
    pub fn publish(&self, info: &ServerInfo) -> Result<()> {
        if let Some(lock) = &self.database_lock {
            lock.set_len(1)?;
        }
        self.home.write_atomically(&self.home.info_path(), &serde_json::to_vec_pretty(info)?)
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        _ = fs::remove_file(self.home.info_path());
    }
}

pub(crate) fn read_token(path: &Path) -> Result<String> {
    let token = allot_api::parse::read_text(path)?.trim().to_owned();
    if token.len() < SHORTEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(
            "{} does not hold a token; write at least {SHORTEST_TOKEN} random letters and digits there",
            path.display()
        );
    }
    Ok(token)
}

pub(crate) fn was_used(database: &Path) -> bool {
    fs::metadata(database.with_added_extension("lock")).is_ok_and(|lock| lock.len() > 0)
}

/// Refuses a database file that was used and is now empty, since SQLite would treat it as a new database.
pub(crate) fn refuse_emptied(database: &Path) -> Result<()> {
    match fs::canonicalize(database) {
        Ok(path) if was_used(&path) && fs::metadata(&path)?.len() == 0 => bail!(
            "the database {} is damaged: it has been emptied; restore a backup, or delete the file to start afresh",
            database.display()
        ),
        Err(_) if was_used(database) => {
            tracing::warn!("the database {} has gone, so a new one is made", database.display())
        }
        _ => {}
    }
    Ok(())
}
