//! What a job says that bears on its delays, and what placement by delay has decided for it.

use crate::{NodeId, Span, Time};

/// What a job states that bears on where it would finish soonest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlacementHints {
    /// At speed 1.
    pub expected: Option<Span>,
    /// Sites by name, each with the bytes that lie there. Each worker fetches an equal part.
    pub inputs: Vec<(String, u64)>,
    /// Its name and bytes.
    pub image: Option<(String, u64)>,
    pub sync: Option<Sync>,
    /// `None` goes by the queue.
    pub patience: Option<Span>,
}

/// A gang's workers combine so many bytes after each stretch of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sync {
    pub bytes: u64,
    pub every: Span,
}

/// One place that was considered. Times are in microseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementCandidate {
    /// The first few, without repeats.
    pub nodes: Vec<NodeId>,
    pub node_count: u32,
    pub processing: u64,
    pub network: u64,
    pub crowding: u64,
    /// What the policy ranked it by, if that is a time.
    pub score: Option<u64>,
}

/// Why an attempt is where it is, and what was expected of it there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementDecision {
    /// `None` where no policy that weighs delays chose the place.
    pub policy: Option<String>,
    /// The chosen one, and then the runners-up.
    pub places: Vec<PlacementCandidate>,
    pub pulls_image: bool,
    /// From its start.
    pub fetched_in: Span,
    pub done_in: Span,
}

/// A job has passed up a place, for a better one that is expected to come free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DelayWait {
    pub nodes: Vec<NodeId>,
    /// When they are expected to have room, and how long it would run there.
    pub ready: Time,
    pub runs_for: Span,
    /// How much sooner it would finish.
    pub gain: Span,
    /// When it comes back in line, unless something on those nodes ends first.
    pub until: Time,
}
