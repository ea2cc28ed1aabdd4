//! A job whose program is a Slurm batch script.

use std::io::Read;
use std::path::Path;

use allot_api::admin::{QueueStatus, WorkspaceStatus};
use allot_api::job::JobFile;
use allot_api::sbatch::Script;
use allot_api::value::Words;
use allot_api::{limits, parse};
use anyhow::Result;

use crate::{connect, output};

/// Reads the named program if it is a batch script. Returns `None` for any other program, which may be a large binary.
fn script_named(name: &str, folder: &str) -> Result<Option<Script>> {
    let path = Path::new(folder).join(name);
    let mut start = Vec::new();
    let read = |file: std::fs::File| file.take(limits::ARGUMENT_BYTES as u64).read_to_end(&mut start);
    if !path.is_file() || std::fs::File::open(&path).and_then(read).is_err() || start.contains(&0) {
        return Ok(None);
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&search_path).any(|folder| folder.join(name).is_file());
    // A bare name that is not on the PATH would not be found as a program, but `sbatch` accepts it.
    let is_bare_script = start.starts_with(b"#!") && !name.contains('/') && !is_on_path;
    if !is_bare_script && !start.windows(7).any(|bytes| bytes == b"#SBATCH") {
        return Ok(None);
    }
    Ok(Some(Script::read(name, &parse::read_text(&path)?)?).filter(|script| is_bare_script || script.has_options()))
}

/// Fills in the job from its `#SBATCH` options if its program is a batch script, and otherwise does nothing.
pub async fn fill(job: &mut JobFile) -> Result<()> {
    let Some(name) = Words::of(&job.command).first() else { return Ok(()) };
    let folder = job.workdir.as_deref();
    let Some(mut script) = script_named(name, folder.unwrap_or_default())? else { return Ok(()) };
    // These name parts of the cluster that the script was written for, which this one may lack.
    if let Some(partition) = script.option("partition").filter(|_| job.queue.is_none()) {
        let queues: Vec<QueueStatus> = connect::existing_or_new().await?.get(&["queues"]).await?;
        if queues.iter().all(|queue| queue.name != partition) {
            script.ignore("partition", "no queue has that name");
        }
    }
    if let Some(account) = script.option("account").filter(|_| job.workspace.is_none()) {
        let workspaces: Vec<WorkspaceStatus> = connect::existing_or_new().await?.get(&["workspaces"]).await?;
        if workspaces.iter().all(|workspace| workspace.name != account) {
            script.ignore("account", "no workspace has that name");
        }
    }
    for remark in script.fill(job, &std::env::current_dir()?.to_string_lossy())? {
        output::note(&remark);
    }
    Ok(())
}
