//! The events of jobs and nodes, which are stored in the same commit as the changes that they tell of.

use allot_core::cell::{Hardware, NodeEvent, Outbox};
use allot_core::job::{JobEvent, Outcome, State};
use allot_core::{JobId, NodeId, QueueId, Span, Time};

use crate::records::{decode_name, encode_name};
use crate::sql::{Connection, sql};
use crate::{Reader, Result, Scope};

pub(crate) async fn write_events(connection: &mut Connection, outbox: &Outbox) -> Result<()> {
    let Outbox { events, node_events, .. } = outbox;
    let row = |index: usize| {
        let NodeEvent { at, hardware, state, cause } = &node_events[index];
        let [none, gpu] = [Some(0), hardware.gpu.map(u64::from)];
        [
            at.0.into(),
            none.into(),
            none.into(),
            none.into(),
            hardware.node.0.into(),
            gpu.into(),
            state.as_str().into(),
            cause.as_str().into(),
        ]
    };
    let insert = "INSERT INTO events (at, job, queue, attempt, node, gpu, state, message) VALUES";
    connection.insert((insert, ""), (0..node_events.len()).map(row)).await?;
    let row = |index: usize| {
        let JobEvent { at, job, queue, state, attempt, outcome, waited, note } = &events[index];
        [
            at.0.into(),
            job.0.into(),
            queue.0.into(),
            encode_name(state).into(),
            (*attempt).into(),
            outcome.as_ref().map(encode_name).into(),
            waited.map(|waited| waited.0).into(),
            note.as_deref().map(str::to_owned).into(),
        ]
    };
    let insert = "INSERT INTO events (at, job, queue, state, attempt, outcome, waited, message) VALUES";
    connection.insert((insert, ""), (0..events.len()).map(row)).await
}

pub struct StoredEvent {
    /// Later events have higher ones.
    pub id: u64,
    pub event: JobEvent,
    /// The name of its job, and of that job's user.
    pub name: String,
    pub user: String,
}

/// Events that meet every condition that is set.
#[derive(Clone, Default)]
pub struct EventFilter {
    /// A job, or an array with its members.
    pub job: Option<JobId>,
    pub within: Option<Scope>,
    pub only_notifying: bool,
    pub state: Option<State>,
    pub outcome: Option<Outcome>,
    /// Only notes, or only changes of state.
    pub is_note: Option<bool>,
    pub newest_first: bool,
}

impl Reader {
    /// Returns the ids of the first event that is kept and of the last, or zeros if there is none.
    pub async fn event_ids(&self) -> Result<(u64, u64)> {
        let select =
            "SELECT coalesce((SELECT min(sequence) FROM events), 0), coalesce((SELECT max(sequence) FROM events), 0)";
        let (first, last): (i64, i64) = self.lookups.row(sql(select)).await?;
        Ok((first as u64, last as u64))
    }

    /// Returns the events of nodes whose ids are above `after` and at most `until`, each with its id.
    pub async fn node_events(&self, (after, until): (u64, u64)) -> Result<Vec<(u64, NodeEvent)>> {
        let select = "SELECT sequence, at, node, gpu, state, message FROM events WHERE job = 0 AND sequence > $1 \
            AND sequence <= $2 ORDER BY sequence";
        let event = |(sequence, at, node, gpu, state, cause): (i64, i64, i64, Option<i64>, String, String)| {
            let hardware = Hardware { node: NodeId(node as u32), gpu: gpu.map(|gpu| gpu as u16) };
            (sequence as u64, NodeEvent { at: Time(at as u64), hardware, state, cause })
        };
        Ok(self.searches.rows(sql(select).bind(after).bind(until)).await?.into_iter().map(event).collect())
    }

    /// Returns the events that match, among those whose ids are above `after` and at most `until`.
    pub async fn events(
        &self,
        filter: &EventFilter,
        (after, until): (u64, u64),
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        type Row = (i64, i64, i64, i64, String, i64, Option<String>, Option<i64>, Option<String>, String, String);
        let mut select =
            sql("SELECT sequence, at, job, e.queue, state, attempt, outcome, waited, message, s.name, s.user_name \
            FROM events e CROSS JOIN submissions s WHERE s.serial = e.job / 16777216");
        // For one job, the sums keep the database from going through all the events in order.
        let sequence = if filter.job.is_some() { " sequence + 0" } else { " sequence" };
        select
            .push(" AND")
            .push(sequence)
            .push(" > ")
            .push_bind(after)
            .push(" AND")
            .push(sequence)
            .push(" <= ")
            .push_bind(until);
        if let Some(job) = filter.job {
            select
                .push(" AND (job BETWEEN ")
                .push_bind(job.span().start().0)
                .push(" AND ")
                .push_bind(job.span().end().0);
            select.push(" OR job = ").push_bind(job.root().0).push(")");
        }
        if let Some(scope) = &filter.within {
            scope.push_condition(&mut select);
        }
        if filter.only_notifying {
            select.push(" AND s.notifies IS NOT NULL");
        }
        if let Some(is_note) = filter.is_note {
            select.push(if is_note { " AND message IS NOT NULL" } else { " AND message IS NULL" });
        }
        if let Some(state) = &filter.state {
            select.push(" AND state = ").push_bind(encode_name(state));
        }
        if let Some(outcome) = &filter.outcome {
            select.push(" AND outcome = ").push_bind(encode_name(outcome));
        }
        select.push(" ORDER BY").push(sequence).push(if filter.newest_first { " DESC" } else { "" });
        select.push_limit(limit as u64);
        let mut events = Vec::new();
        for row in self.searches.rows::<Row>(select).await? {
            let (sequence, at, job, queue, state, attempt, outcome, waited, note, name, user) = row;
            let event = JobEvent {
                at: Time(at as u64),
                job: JobId(job as u64),
                queue: QueueId(queue as u32),
                state: decode_name(state)?,
                attempt: attempt as u32,
                outcome: outcome.map(decode_name).transpose()?,
                waited: waited.map(|waited| Span(waited as u64)),
                note: note.map(Into::into),
            };
            events.push(StoredEvent { id: sequence as u64, event, name, user });
        }
        Ok(events)
    }
}
