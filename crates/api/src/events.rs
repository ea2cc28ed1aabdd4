//! The stream of events: each state that a job enters, each note on an attempt, and each change of a quarantine.

use allot_core::cell::NodeEvent;
use allot_core::job::JobEvent;
use allot_core::layout::Layout;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::status::timestamp;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Later events have higher ids, and no id is given twice.
    pub id: u64,
    pub at: Timestamp,
    /// The job's id. The submission of an array is one event, which has the array's id. Null in a node's event.
    pub job: Option<String>,
    /// The name of the job, or of the node.
    pub name: String,
    pub user: Option<String>,
    /// The state that the job has entered, or is in when it is given a note. For a node or a GPU it is `quarantined`,
    /// `probation` or `ready`.
    pub state: String,
    /// The number of the job's latest attempt, or 0 before the first.
    pub attempt: u32,
    /// How that attempt has ended. For a job that is stopping, this is how it is meant to end.
    pub outcome: Option<String>,
    /// The note on the attempt, or the cause of the quarantine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u16>,
}

impl Event {
    pub fn new(id: u64, event: &JobEvent, name: String, user: String) -> Event {
        Event {
            id,
            at: timestamp(event.at),
            job: Some(event.job.to_string()),
            name,
            user: Some(user),
            state: event.state.name().to_owned(),
            attempt: event.attempt,
            outcome: event.outcome.map(|outcome| outcome.name().to_owned()),
            message: event.note.as_deref().map(str::to_owned),
            node: None,
            gpu: None,
        }
    }

    pub fn of_node(id: u64, event: NodeEvent, layout: &Layout) -> Event {
        let name = &layout[event.hardware.node].machine.name;
        Event {
            id,
            at: timestamp(event.at),
            job: None,
            name: name.clone(),
            user: None,
            state: event.state,
            attempt: 0,
            outcome: None,
            message: Some(event.cause),
            node: Some(name.clone()),
            gpu: event.hardware.gpu,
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
