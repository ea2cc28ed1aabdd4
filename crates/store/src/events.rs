//! The events of jobs, which are stored in the same commit as the changes that they tell of.

use allot_core::job::JobEvent;
use allot_core::{JobId, QueueId, Span, Time};

use crate::records::{decode_name, encode_name};
use crate::sql::{Connection, sql};
use crate::{Reader, Result};

pub(crate) async fn write_events(connection: &mut Connection, events: &[JobEvent]) -> Result<()> {
    let row = |index: usize| {
        let JobEvent { at, job, queue, state, attempt, outcome, waited } = &events[index];
        [
            at.0.into(),
            job.0.into(),
            queue.0.into(),
            encode_name(state).into(),
            (*attempt).into(),
            outcome.as_ref().map(encode_name).into(),
            waited.map(|waited| waited.0).into(),
        ]
    };
    let insert = "INSERT INTO events (at, job, queue, state, attempt, outcome, waited) VALUES";
    connection.insert((insert, ""), (0..events.len()).map(row)).await
}

impl Reader {
    /// Returns the events after the one with this number, oldest first, each with its own number.
    pub async fn events_after(&self, sequence: u64, limit: usize) -> Result<Vec<(u64, JobEvent)>> {
        type Row = (i64, i64, i64, i64, String, i64, Option<String>, Option<i64>);
        let select = "SELECT sequence, at, job, queue, state, attempt, outcome, waited FROM events WHERE sequence > $1 \
            ORDER BY sequence LIMIT $2";
        let mut events = Vec::new();
        for row in self.lookups.rows::<Row>(sql(select).bind(sequence).bind(limit as u64)).await? {
            let (sequence, at, job, queue, state, attempt, outcome, waited) = row;
            let event = JobEvent {
                at: Time(at as u64),
                job: JobId(job as u64),
                queue: QueueId(queue as u32),
                state: decode_name(state)?,
                attempt: attempt as u32,
                outcome: outcome.map(decode_name).transpose()?,
                waited: waited.map(|waited| Span(waited as u64)),
            };
            events.push((sequence as u64, event));
        }
        Ok(events)
    }
}
