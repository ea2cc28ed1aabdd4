//! A job's hints for placement by delay, and the decisions that such placement has made for it.

use crate::{NodeId, Span, Time};

/// What a job declares that affects where it would finish soonest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlacementHints {
    /// The expected run time at speed 1.
    pub expected: Option<Span>,
    /// The name of each site that holds input, and the bytes there. Each worker fetches an equal part.
    pub inputs: Vec<(String, u64)>,
    /// The image's name and its size in bytes.
    pub image: Option<(String, u64)>,
    pub sync: Option<Sync>,
    /// How long the job may wait for a better place. `None` uses the queue's setting.
    pub patience: Option<Span>,
}

/// How a gang synchronizes: its workers all-reduce `bytes` after each `every` of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sync {
    pub bytes: u64,
    pub every: Span,
}

/// One place that was considered. Times are in microseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementCandidate {
    /// The first few of the place's nodes, without duplicates.
    pub nodes: Vec<NodeId>,
    pub node_count: u32,
    pub processing: u64,
    pub network: u64,
    pub crowding: u64,
    /// The score that the policy ranked this place by, if that score is a time.
    pub score: Option<u64>,
}

/// Why an attempt is where it is, and what was expected of it there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementDecision {
    /// The policy that chose the place, or `None` if it was not one that scores delays.
    pub policy: Option<String>,
    /// The chosen place, followed by the runners-up.
    pub places: Vec<PlacementCandidate>,
    pub pulls_image: bool,
    /// The predicted time from the attempt's start until it has fetched its inputs and image.
    pub fetched_in: Span,
    /// The predicted time from the attempt's start until it ends.
    pub done_in: Span,
}

/// The wait of a job that has passed up a place for a better one that is expected to come free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DelayWait {
    pub nodes: Vec<NodeId>,
    /// When the nodes are expected to have room.
    pub ready: Time,
    /// How long the job would run there.
    pub runs_for: Span,
    /// How much sooner the job would finish by waiting.
    pub gain: Span,
    /// When the job goes back in line, unless something on those nodes ends first.
    pub until: Time,
}
