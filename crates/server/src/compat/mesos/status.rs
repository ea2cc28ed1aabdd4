//! A task's state in Mesos's words. The store keeps a `Status` as JSON: add fields with defaults, and never rename one.

use allot_core::job::{Job, Outcome, State};
use allot_core::{JobId, Time};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::access::registry::FrameworkRegistration;

/// A task's state. The variants are in the order in which a task passes through them.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Phase {
    Staging,
    Starting,
    Running,
    Killing,
    Finished,
    Failed,
    Killed,
    Error,
    Dropped,
    Gone,
    Unknown,
}

impl Phase {
    pub fn is_end(self) -> bool {
        self >= Phase::Finished
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub task: String,
    /// The task's job, or `None` if the task never became a job.
    pub job: Option<JobId>,
    pub node: Option<String>,
    pub phase: Phase,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub at: Time,
}

impl Status {
    pub fn jobless(task: &str, phase: Phase, reason: &str, message: impl ToString, at: Time) -> Status {
        let reason = Some(reason.to_owned());
        let message = Some(message.to_string());
        Status { task: task.to_owned(), job: None, node: None, phase, reason, message, at }
    }

    pub fn of(task: &str, job: &Job, node: String, framework: &FrameworkRegistration, at: Time) -> Status {
        let outcome = job.attempts.last().and_then(|attempt| Some(attempt.result.as_ref()?.outcome));
        let (phase, reason) = match (job.state(), outcome) {
            (State::Pending, _) => (Phase::Staging, None),
            (State::Starting, _) => (Phase::Starting, None),
            (State::Stopping, _) if framework.capabilities.contains("TASK_KILLING_STATE") => (Phase::Killing, None),
            (State::Running | State::Stopping, _) => (Phase::Running, None),
            (State::Succeeded, _) => (Phase::Finished, None),
            (State::Cancelled, _) => (Phase::Killed, None),
            (_, None) => (Phase::Dropped, Some("INVALID_OFFERS")),
            (State::Preempted, _) => (Phase::Gone, Some("CONTAINER_PREEMPTED")),
            (State::TimedOut, _) => (Phase::Failed, Some("MAX_COMPLETION_TIME_REACHED")),
            (_, Some(Outcome::Lost)) => (Phase::Gone, Some("AGENT_REMOVED")),
            _ => (Phase::Failed, None),
        };
        let reason = reason.map(str::to_owned);
        let message = job.ending.as_ref().and_then(|ending| ending.cause.clone());
        Status { task: task.to_owned(), job: Some(job.id), node: Some(node), phase, reason, message, at }
    }

    /// Returns the update's id. Every server computes the same one, so that an acknowledgement holds across a restart.
    pub fn uuid(&self) -> String {
        let number = u128::from(self.job.unwrap_or_default().0) << 64 | (self.phase as u128 + 1);
        BASE64_STANDARD.encode(number.to_be_bytes())
    }

    /// Returns the payload of an UPDATE. A reliable update must be acknowledged, and so has a `uuid`.
    pub fn update(&self, framework: &FrameworkRegistration, is_reliable: bool) -> Value {
        let is_lost = self.phase >= Phase::Dropped && !framework.capabilities.contains("PARTITION_AWARE");
        let state = if is_lost { json!("LOST") } else { json!(self.phase) };
        let fields = [
            ("task_id", Some(json!({"value": self.task}))),
            ("state", state.as_str().map(|state| json!(format!("TASK_{state}")))),
            ("source", Some(json!(if is_reliable { "SOURCE_EXECUTOR" } else { "SOURCE_MASTER" }))),
            ("timestamp", Some(json!(self.at.0 as f64 / 1000.0))),
            ("agent_id", self.node.as_ref().map(|node| json!({"value": node}))),
            ("uuid", is_reliable.then(|| json!(self.uuid()))),
            ("reason", self.reason.as_ref().map(|reason| json!(format!("REASON_{reason}")))),
            ("message", self.message.as_ref().map(|message| json!(message))),
            ("labels", self.job.map(|job| json!({"labels": [{"key": "job", "value": job.to_string()}]}))),
        ];
        // A null would be taken for a value.
        json!({"status": Value::from_iter(fields.into_iter().filter_map(|(key, value)| Some((key, value?))))})
    }
}
