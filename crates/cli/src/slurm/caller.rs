//! How `srun --jobid` brings its folder and its variables into a job. They go as input, since others may read a command.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use allot_api::control::ExecRequest;
use allot_executor::agent;
use allot_executor::frames::{Frame, FrameReader};
use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::allocation::{self, Allocation};
use super::environment::Variables;
use crate::client::Client;

/// The name under which this process's caller is kept, if it has one.
pub static NAME: OnceLock<String> = OnceLock::new();

#[derive(Serialize, Deserialize)]
struct Caller {
    folder: PathBuf,
    variables: BTreeMap<String, String>,
}

fn path(name: &str) -> Result<PathBuf> {
    Ok(allocation::folder().context("this runs only beside a batch job")?.join(format!("caller-{name}")))
}

/// Sends this process's folder and variables to a job, and returns the name that they are kept under.
pub async fn send(client: &Client, id: &str) -> Result<String> {
    let name = getrandom::u64()?.to_string();
    let caller = Caller { folder: std::env::current_dir()?, variables: crate::job_flags::inherited_environment() };
    let body = ExecRequest { command: agent::command(&["keep", &name]), worker: None, terminal_size: None };
    let connection = client.upgrade(Method::POST, &["jobs", id, "exec"], |request| request.json(&body)).await?;
    let (from, mut to) = tokio::io::split(connection);
    for part in serde_json::to_vec(&caller)?.chunks(64 << 10).chain([&[][..]]) {
        Frame::Input(part.into()).send(&mut to).await?;
    }
    let mut frames = FrameReader::new(from);
    let mut complaint = Vec::new();
    loop {
        match frames.next().await? {
            Some(Frame::Exit(0)) => return Ok(name),
            Some(Frame::Stderr(data)) => complaint.extend(data),
            Some(Frame::Exit(_)) | None => {
                bail!("job {id} took no step: {}", String::from_utf8_lossy(&complaint).trim())
            }
            Some(_) => {}
        }
    }
}

/// Keeps what [`send`] has sent, once the job's agent is ready for a step.
pub fn keep(name: &str) -> Result<()> {
    let path = path(name)?;
    let text = io::read_to_string(io::stdin())?;
    // A job runs as soon as its agents do, and they have yet to meet. This process ends with the worker.
    while Allocation::current().is_err() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(std::fs::write(path, text)?)
}

/// Takes on the caller's folder and variables, as far as the job would have taken its submitter's.
pub fn adopt(job: &Allocation, variables: &mut Variables) -> Result<()> {
    let Some(name) = NAME.get() else { return Ok(()) };
    let caller: Caller = serde_json::from_slice(&std::fs::read(path(name)?)?)?;
    std::fs::remove_file(path(name)?)?;
    if !job.assignment.has_snapshot {
        _ = std::env::set_current_dir(caller.folder);
    }
    // An image has programs of its own, which the caller's PATH would hide.
    if std::env::var_os(agent::OWN_HOSTS).is_none() {
        variables.extend(caller.variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
    Ok(())
}
