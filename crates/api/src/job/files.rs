//! Where a job's code comes from, and where its files go.

use std::path::Path;

use allot_core::refusal::quoted;
use allot_core::{JobId, Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{JobDetails, JobFile};

/// The folder in a job's own that has the copies which snapshots run in.
pub const RUNS_FOLDER: &str = ".allot/runs";
/// Where a snapshot runs in a pod that shares no folder with its submitter.
pub const POD_FOLDER: &str = "/allot/work";

/// The state of the git repository that a job was submitted from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Git {
    pub commit: String,
    /// Whether any file differed from the commit, or was untracked. Null if git took too long to say.
    pub dirty: Option<bool>,
}

fn is_digest(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn check_snapshot_id(id: &str) -> Result<(), Refusal> {
    if !is_digest(id, &[64]) {
        refuse!(Invalid, "{} cannot name a snapshot; give its archive's SHA-256, in lower-case hex", quoted(id));
    }
    Ok(())
}

impl JobFile {
    pub(super) fn check_files(&self) -> Result<(), Refusal> {
        self.snapshot_id.as_deref().map_or(Ok(()), check_snapshot_id)?;
        if let Some(git) = self.git.as_ref().filter(|git| !is_digest(&git.commit, &[40, 64])) {
            refuse!(Invalid, "{} is no git commit; give its whole hash", quoted(&git.commit));
        }
        let Some(output) = &self.output else { return Ok(()) };
        if output.is_empty() || output.ends_with('/') || output.contains('\0') || output.len() > 4000 {
            refuse!(Invalid, "`output` {} names no file; give one such as logs/%j.out", quoted(output));
        }
        if output.replace("%%", "").replace("%j", "").contains('%') {
            refuse!(Invalid, "`output` {} has an unknown `%`; write %j for the job's id, or %% for %", quoted(output));
        }
        Ok(())
    }
}

impl JobDetails {
    /// Returns the folder that a job runs in. The members of an array share one copy of their snapshot.
    pub fn folder(&self, job: JobId) -> Option<String> {
        let Some(snapshot) = &self.snapshot else { return self.workdir.clone() };
        // Another database's job may have had the same id.
        let name = format!("{RUNS_FOLDER}/{}-{}", job.root(), snapshot.get(..8).unwrap_or_default());
        Some(self.workdir.as_ref().map_or(POD_FOLDER.to_owned(), |base| join(base, &name)))
    }

    /// Returns the file that a job's log is also written to.
    pub fn output_file(&self, job: JobId) -> Option<String> {
        let parts = self.output.as_ref()?.split("%%").map(|part| part.replace("%j", &job.to_string()));
        Some(join(self.workdir.as_deref().unwrap_or_default(), &parts.collect::<Vec<_>>().join("%")))
    }
}

fn join(folder: &str, path: &str) -> String {
    Path::new(folder).join(path).to_string_lossy().into_owned()
}
