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

/// `None` for any other program, which may be large and no text.
fn script_named(name: &str, folder: &str) -> Result<Option<Script>> {
    let (path, mut start) = (Path::new(folder).join(name), Vec::new());
    let read = |file: std::fs::File| file.take(limits::ARGUMENT_BYTES as u64).read_to_end(&mut start);
    if !path.is_file() || std::fs::File::open(&path).and_then(read).is_err() || start.contains(&0) {
        return Ok(None);
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&search_path).any(|folder| folder.join(name).is_file());
    // As a program it would not be found, but `sbatch` takes it.
    let is_plainly_one = start.starts_with(b"#!") && !name.contains('/') && !is_on_path;
    if !is_plainly_one && !start.windows(7).any(|bytes| bytes == b"#SBATCH") {
        return Ok(None);
    }
    Ok(Some(Script::read(name, &parse::read_text(&path)?)?).filter(|script| is_plainly_one || script.has_options()))
}

/// Does nothing to a job with any other program.
pub async fn fill(job: &mut JobFile) -> Result<()> {
    let (Some(name), folder) = (Words::of(&job.command).first(), job.workdir.as_deref()) else { return Ok(()) };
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
    script.fill(job, &std::env::current_dir()?.to_string_lossy())?.iter().for_each(|remark| output::note(remark));
    Ok(())
}
