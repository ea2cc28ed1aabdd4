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

/// Any other program may be large, and no text.
fn has_directives(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |file: std::fs::File| file.take(limits::ARGUMENT_BYTES as u64).read_to_end(&mut start);
    path.is_file()
        && std::fs::File::open(path).and_then(read).is_ok()
        && !start.contains(&0)
        && start.windows(7).any(|bytes| bytes == b"#SBATCH")
}

/// Does nothing to a job with any other program.
pub async fn fill(job: &mut JobFile) -> Result<()> {
    let Some(Words::Many(command)) = &job.command else { return Ok(()) };
    let Some(name) = command.first() else { return Ok(()) };
    let path = Path::new(job.workdir.as_deref().unwrap_or_default()).join(name);
    let text = if has_directives(&path) { parse::read_text(&path)? } else { return Ok(()) };
    let Some(mut script) = Script::read(name, &text)? else { return Ok(()) };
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
