//! `allot cp`.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use allot_api::query::FilesQuery;
use allot_core::JobId;
use allot_executor::archives::for_each_entry;
use allot_executor::{blocking_reader, produce_blocking};
use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;

use crate::client::Client;
use crate::connect;

#[derive(clap::Args)]
pub struct Args {
    /// ID:PATH, where a relative path starts at the job's folder; or a path on this machine
    from: String,
    /// A path on this machine, or ID:PATH of a running job
    to: String,
    /// Which worker, from 0 [default: 0]
    #[arg(long, value_name = "N")]
    worker: Option<u32>,
    /// Folders are always copied whole
    #[arg(short = 'r', short_alias = 'R', long = "recursive", hide = true)]
    _recursive: bool,
}

fn in_job(word: &str) -> Option<(&str, &str)> {
    let (id, path) = word.split_once(':').filter(|(id, _)| id.parse::<JobId>().is_ok())?;
    Some((id, if path.is_empty() { "." } else { path }))
}

/// Returns the last name in a path, or `None` for one such as `runs/.`, which means a folder's contents.
fn last_name(path: &str) -> Option<&OsStr> {
    Path::new(path).file_name().filter(|_| !path.ends_with("/."))
}

/// Moves what is in one folder into another. A link that is in the way is replaced, and never followed.
fn merge(from: &Path, into: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let to = into.join(entry.file_name());
        match fs::symlink_metadata(&to) {
            Ok(existing) if existing.is_dir() && entry.file_type()?.is_dir() => merge(&entry.path(), &to)?,
            Ok(existing) if existing.is_symlink() => {
                fs::remove_file(&to).and_then(|()| fs::rename(entry.path(), to))?
            }
            _ => fs::rename(entry.path(), to)?,
        }
    }
    Ok(())
}

/// Unpacks a worker's archive as `cp -R` would copy its path. The job chose the archive's names, so they are unpacked
/// apart, and nothing is replaced until all has come.
fn unpack(archive: impl Read, remote: &str, local: &str) -> Result<()> {
    let is_into_folder = Path::new(local).is_dir() || local.ends_with('/');
    let target = match last_name(remote).filter(|_| is_into_folder) {
        Some(name) => Path::new(local).join(name),
        None => PathBuf::from(local),
    };
    let beside = if target.is_dir() { target.clone() } else { std::path::absolute(&target)?.with_file_name("") };
    fs::create_dir_all(&beside)?;
    let apart = tempfile::Builder::new().prefix(".allot").tempdir_in(beside)?;
    let (mut file, mut is_first) = (None, true);
    for_each_entry(archive, |entry| {
        let path = entry.path()?.into_owned();
        if path.is_absolute() || !entry.unpack_in(apart.path())? {
            return Err(io::Error::other(format!("it has {}, which is outside it", path.display())));
        }
        let unpacked = apart.path().join(path);
        if entry.header().entry_type().is_dir() && !unpacked.is_symlink() {
            // What is in a read-only folder must still be written.
            fs::set_permissions(&unpacked, Permissions::from_mode(unpacked.metadata()?.mode() | 0o700))?;
        } else if is_first {
            file = Some(unpacked);
        }
        is_first = false;
        Ok(())
    })?;
    match file {
        Some(file) => fs::rename(file, target)?,
        None => fs::create_dir_all(&target).and_then(|()| merge(apart.path(), &target))?,
    }
    Ok(())
}

async fn download(client: &Client, id: &str, query: FilesQuery, local: String) -> Result<()> {
    let response = client.send(Method::GET, &["jobs", id, "files"], |request| request.query(&query)).await?;
    let chunks = response.bytes_stream().map_ok(Vec::from).map_err(io::Error::other).boxed();
    let failure = format!("{id}:{} was not copied to {local}", query.path);
    tokio::task::spawn_blocking(move || unpack(blocking_reader(chunks), &query.path, &local)).await?.context(failure)
}

async fn upload(client: &Client, id: &str, query: FilesQuery, local: String) -> Result<()> {
    let path = fs::canonicalize(&local).with_context(|| format!("{local} cannot be copied; check its name"))?;
    let name = last_name(&local).or(path.file_name()).context("/ cannot be copied; name a folder in it")?.to_owned();
    let (tell, mut failure) = tokio::sync::oneshot::channel();
    let archive = produce_blocking(move |to| {
        let mut archive = tar::Builder::new(to);
        archive.follow_symlinks(false);
        archive.sparse(false);
        let packed = if path.is_dir() {
            archive.append_dir_all(name, &path)
        } else {
            archive.append_path_with_name(&path, name)
        };
        if let Err(error) = packed {
            // Dropping it would end the archive as if it were whole.
            std::mem::forget(archive);
            if error.kind() != io::ErrorKind::BrokenPipe {
                _ = tell.send(error.to_string());
            }
            return Err(error);
        }
        archive.finish()
    });
    let fill = |request: reqwest::RequestBuilder| request.query(&query).body(reqwest::Body::wrap_stream(archive));
    let sent = client.send(Method::PUT, &["jobs", id, "files"], fill).await;
    match failure.try_recv() {
        Ok(cause) => bail!("{local} cannot be read: {cause}"),
        _ => sent.map(drop),
    }
}

pub async fn run(Args { from, to, worker, .. }: Args) -> Result<()> {
    ensure!(from != "-" && to != "-", "`cp` takes files and not `-`; for a stream, use `allot exec ID -- cat PATH`");
    let (id, path) = match (in_job(&from), in_job(&to)) {
        (Some(remote), None) | (None, Some(remote)) => remote,
        _ => bail!("one side must be in a job and the other here, as in `allot cp 12:result.json .`"),
    };
    let client = connect::existing().await?;
    let query = FilesQuery { path: path.to_owned(), worker };
    if in_job(&from).is_some() {
        return download(&client, id, query, to.clone()).await;
    }
    let job = super::exec::await_start(&client, id).await?;
    // A refusal that comes while a large file is being sent would be lost with the connection.
    ensure!(!job.facts.has_ended(), "{}; files can be copied only to one that runs", super::jobs::state_line(&job));
    upload(&client, id, query, from.clone()).await
}
