//! The query strings of the API's routes.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// Only jobs that have not ended.
    pub live: Option<bool>,
    /// Only jobs in these states, separated by commas. `held` is a pending job that is on hold.
    pub state: Option<String>,
    /// Only jobs with this name, in which `*` stands for any text and `?` for any character.
    pub name: Option<String>,
    pub user: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    /// Only the members of this array.
    pub array: Option<String>,
    /// Only the children of this application master.
    pub parent: Option<String>,
    /// Only jobs whose name, user or command contains this text, ignoring case.
    pub search: Option<String>,
    /// Only jobs that hold resources on this node.
    pub node: Option<String>,
    /// Only jobs that had not ended by this moment.
    pub since: Option<crate::value::Moment>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FreshnessQuery {
    /// Return the previous forecast's estimates if a new forecast would take over a tenth of a second. With `false`, wait for the new one. Unless
    /// this is given, a list waits only if there are at most 200 live jobs.
    pub quick: Option<bool>,
    /// With `false`, leave out the estimated start and victims, and so wait for no forecast.
    pub estimate: Option<bool>,
}

impl FreshnessQuery {
    pub const QUICK: FreshnessQuery = FreshnessQuery { quick: Some(true), estimate: None };
    pub const NO_ESTIMATE: FreshnessQuery = FreshnessQuery { quick: None, estimate: Some(false) };
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// The number of jobs on a page. The default is 100, and the maximum is 1000.
    pub limit: Option<usize>,
    /// Start the page after this job.
    pub after: Option<String>,
    pub newest_first: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Reply as soon as the job's revision differs from this one, rather than only when the job ends.
    pub revision: Option<u32>,
    /// How long to wait, in seconds. The default is 30, and the maximum is 300.
    pub timeout: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// The attempt, counted from 1. The default is the latest.
    pub attempt: Option<u32>,
    /// The worker, counted from 0.
    pub worker: Option<u32>,
    /// Bytes to skip.
    pub offset: Option<u64>,
    /// Skip ahead so that at most this many bytes remain. The `Allot-Offset` header says how many were skipped.
    pub tail: Option<u64>,
    /// Skip ahead to the start of the last so many lines.
    pub lines: Option<u64>,
    /// Send at most this many bytes.
    pub length: Option<u64>,
    /// Keep sending until the worker has ended.
    pub follow: Option<bool>,
    /// Send frames, which say when each part was written and to which stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InputQuery {
    /// Refuse the input unless this attempt is the one that runs.
    pub attempt: Option<u32>,
    /// End the standard input of a job with `stdin` after these bytes.
    pub last: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FilesQuery {
    /// A file or a folder. A relative path starts at the job's folder.
    pub path: String,
    /// The worker, counted from 0.
    pub worker: Option<u32>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EditQuery {
    /// Only say what would change.
    pub dry_run: Option<bool>,
    /// The `fingerprint` of a dry run. The change is refused if its effect is no longer that.
    pub expect: Option<u32>,
    /// Evict jobs that are outside their queue's capacity, and cancel those whose queue is deleted.
    pub force: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PruneQuery {
    /// Remove what the file leaves out.
    pub prune: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeleteQueueQuery {
    /// The queue that receives the deleted queue's capacity. The default is `default`.
    pub to: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AccessQuery {
    /// Grant this custom queue as well, or take back only this queue.
    pub queue: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LinkQuery {
    /// List the links from this node to every other node.
    pub from: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ChangesQuery {
    /// The `version` of the last answer.
    pub since: String,
    /// How long to wait for a change, in seconds. The default is 30, and the maximum is 300.
    pub timeout: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ForceQuery {
    /// Cancel the scheduler's jobs.
    pub force: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// How far back the history goes, such as `7d`. The default is 30 days.
    pub last: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// Also export real nodes, as pretend ones, and omit the executors' settings.
    pub for_simulation: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WorkerQuery {
    /// The worker, counted from 0.
    pub worker: Option<u32>,
}
