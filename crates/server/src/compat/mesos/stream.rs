//! A framework's stream of events.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

pub const HEARTBEAT_EVERY: Duration = Duration::from_secs(15);
/// A framework that leaves more than this unread loses its stream.
const BACKLOG_BYTES: usize = 32 << 20;

/// Appends a RecordIO record: its length, a line break, and JSON. The JSON is ASCII, since `mesoshttp` counts
/// characters instead of bytes.
fn write_record(records: &mut String, event: &Value) {
    let mut text = String::new();
    for unit in event.to_string().encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => text.push(byte.into()),
            None => _ = write!(text, "\\u{unit:04x}"),
        }
    }
    _ = write!(records, "{}\n{text}", text.len());
}

pub fn heartbeat() -> String {
    let mut record = String::new();
    write_record(&mut record, &json!({"type": "HEARTBEAT"}));
    record
}

/// The receiving end of a stream. Each batch of records comes with a permit for its part of the backlog.
pub type Events = mpsc::UnboundedReceiver<(String, OwnedSemaphorePermit)>;

pub struct Stream {
    pub id: String,
    /// The records that wait for the changes that they report to be committed.
    unsent: String,
    sender: mpsc::UnboundedSender<(String, OwnedSemaphorePermit)>,
    backlog: Arc<Semaphore>,
}

impl Stream {
    pub fn open(id: String) -> (Stream, Events) {
        let (sender, events) = mpsc::unbounded_channel();
        (Stream { id, unsent: String::new(), sender, backlog: Semaphore::new(BACKLOG_BYTES).into() }, events)
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn push(&mut self, kind: &str, payload: Value) {
        write_record(&mut self.unsent, &json!({"type": kind, kind.to_lowercase(): payload}));
    }

    /// Sends the queued records, and returns whether the framework is keeping up.
    #[must_use]
    pub fn flush(&mut self) -> bool {
        if self.unsent.is_empty() {
            return true;
        }
        // `mesoshttp` handles an event only when the next one begins.
        let records = std::mem::take(&mut self.unsent) + &heartbeat();
        let share = self.backlog.clone().try_acquire_many_owned(records.len().min(BACKLOG_BYTES) as u32);
        share.is_ok_and(|share| self.sender.send((records, share)).is_ok())
    }

    pub fn end_with(mut self, message: &str) {
        self.unsent.clear();
        self.push("ERROR", json!({"message": message}));
        _ = self.flush();
    }
}
