//! The states of a job, and the event that records a change of state.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::Outcome;
use crate::refusal::{Refusal, keyword};
use crate::{JobId, QueueId, Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Pending,
    Starting,
    Running,
    Stopping,
    Succeeded,
    Failed,
    Cancelled,
    Preempted,
    TimedOut,
    Expired,
}

impl State {
    const NAMED: [(&str, State); 10] = [
        ("pending", State::Pending),
        ("starting", State::Starting),
        ("running", State::Running),
        ("stopping", State::Stopping),
        ("succeeded", State::Succeeded),
        ("failed", State::Failed),
        ("cancelled", State::Cancelled),
        ("preempted", State::Preempted),
        ("timed_out", State::TimedOut),
        ("expired", State::Expired),
    ];

    pub fn name(self) -> &'static str {
        State::NAMED[self as usize].0
    }

    pub fn has_ended(self) -> bool {
        self >= State::Succeeded
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for State {
    type Err = Refusal;
    fn from_str(word: &str) -> Result<State, Refusal> {
        keyword("state", word, &State::NAMED)
    }
}

/// A record that a job has entered a state. It is stored with the commit that caused it, and then given to observers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobEvent {
    pub at: Time,
    /// The submission of an array is one event, under the array's own id.
    pub job: JobId,
    pub queue: QueueId,
    pub state: State,
    /// The number of the job's latest attempt, or 0 before the first.
    pub attempt: u32,
    /// How that attempt has ended, if it has. For a job that is stopping, this is how it is meant to end.
    pub outcome: Option<Outcome>,
    /// For a job that is starting, this is how long it has waited since it was last pending.
    pub waited: Option<Span>,
    /// If this is set, the state has not changed, and the attempt has been given this note.
    pub note: Option<Arc<str>>,
}
