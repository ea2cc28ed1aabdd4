//! The query strings of the API's routes.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// Only jobs that have not ended.
    pub live: Option<bool>,
    /// States, separated by commas.
    pub state: Option<String>,
    pub name: Option<String>,
    pub user: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    /// Only the members of this array.
    pub array: Option<String>,
    /// Only the children of this application master.
    pub parent: Option<String>,
    /// Only jobs whose name or user has this text, in any case.
    pub search: Option<String>,
    /// Only jobs that hold room on this node.
    pub node: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FreshnessQuery {
    /// Give the last forecast's estimates where a new one would take over a tenth of a second.
    pub quick: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// Jobs on a page: 100 unless given, and at most 1000.
    pub limit: Option<usize>,
    /// Continue past this job.
    pub after: Option<String>,
    pub newest_first: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Answer as soon as the job's revision is another, and not only at its end.
    pub revision: Option<u32>,
    /// In seconds: 30 unless given, and at most 300.
    pub timeout: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// From 1; the latest unless given.
    pub attempt: Option<u32>,
    /// From 0.
    pub worker: Option<u32>,
    /// Bytes to skip.
    pub offset: Option<u64>,
    /// Skip more where over so many bytes are left. The header `Allot-Offset` says how many were skipped.
    pub tail: Option<u64>,
    /// Keep sending until the worker has ended.
    pub follow: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EditQuery {
    /// Only say what would change.
    pub dry_run: Option<bool>,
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
pub struct HeirQuery {
    /// The queue that gets its capacity, if not `default`.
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
    /// List the way from this node to each other one.
    pub from: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ChangesQuery {
    /// The `version` of the last answer.
    pub since: String,
    /// How long to wait for a change, in seconds: 30 unless given, and at most 300.
    pub timeout: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ForceQuery {
    /// Cancel its jobs.
    pub force: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// How far back, such as `7d`. The default is 30 days.
    pub last: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// Give real nodes too, as pretend ones, and none of the executors' settings.
    pub for_simulation: Option<bool>,
}
