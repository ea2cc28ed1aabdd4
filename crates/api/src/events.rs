//! The stream of events: each state that a job enters.

use allot_core::job::JobEvent;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::status::timestamp;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Later events have higher ids, and no id is given twice.
    pub id: u64,
    pub at: Timestamp,
    /// The job's id. The submission of an array is one event, which has the array's id.
    pub job: String,
    pub name: String,
    pub user: String,
    /// The state that the job has entered.
    pub state: String,
    /// The number of the job's latest attempt, or 0 before the first.
    pub attempt: u32,
    /// How that attempt has ended. For a job that is stopping, this is how it is meant to end.
    pub outcome: Option<String>,
}

impl Event {
    pub fn new(id: u64, event: &JobEvent, name: String, user: String) -> Event {
        Event {
            id,
            at: timestamp(event.at),
            job: event.job.to_string(),
            name,
            user,
            state: event.state.name().to_owned(),
            attempt: event.attempt,
            outcome: event.outcome.map(|outcome| outcome.name().to_owned()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EventPage {
    /// The oldest comes first.
    pub events: Vec<Event>,
    /// The `after` of the next request.
    pub next: u64,
    /// Whether that request may find more events at once.
    pub more: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// Only the events after the one with this id; 0 is the beginning. Without it, the page has the latest events.
    pub after: Option<u64>,
    /// Only the events of this job, or of this array's members.
    pub job: Option<String>,
    /// The number of events on a page. The default is 100, and the maximum is 1000.
    pub limit: Option<usize>,
    /// How long to wait for an event if there is none yet, in seconds. The default is 0, and the maximum is 300.
    pub timeout: Option<u64>,
}
