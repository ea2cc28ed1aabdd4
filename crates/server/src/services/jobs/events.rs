//! Reading the stream of events.

use allot_api::events::{Event, EventPage};
use allot_core::{JobId, NodeId};
use allot_store::EventFilter;

use super::Jobs;
use crate::access::Caller;
use crate::engine::Failure;

/// One query looks through no more events than this, however few of them its caller may see.
const EVENTS_SEARCHED: u64 = 100_000;

impl Jobs {
    /// Returns the events after an id, or else the latest. It is `None` for an id that has not been given out yet.
    pub async fn events(
        &self,
        caller: &Caller,
        job: Option<JobId>,
        after: Option<u64>,
        limit: usize,
    ) -> Result<Option<EventPage>, Failure> {
        let reader = &self.engine.reader;
        let (first, last) = reader.event_ids().await?;
        let filter =
            EventFilter { job, within: caller.scope(true), newest_first: after.is_none(), ..EventFilter::default() };
        // One job's events are found by an index.
        let searched = if job.is_some() { last } else { EVENTS_SEARCHED };
        let (from, mut next) = match after {
            Some(after) if after > last => return Ok(None),
            Some(after) => (after, last.min(after.max(first.saturating_sub(1)) + searched)),
            None => (last.saturating_sub(searched), last),
        };
        let mut found = reader.events(&filter, (from, next), limit).await?;
        if after.is_none() {
            found.reverse();
        } else if let Some(end) = found.get(limit - 1) {
            next = end.id;
        }
        let mut events: Vec<_> = found.into_iter().map(|it| Event::new(it.id, &it.event, it.name, it.user)).collect();
        if job.is_none() {
            let layout = caller.layout();
            let is_seen = |node: NodeId| node.index() < layout.nodes.len() && caller.sees_node(layout, node);
            let of_nodes =
                reader.node_events((from, next)).await?.into_iter().filter(|(_, it)| is_seen(it.hardware.node));
            events.extend(of_nodes.map(|(id, event)| Event::of_node(id, event, layout)));
            events.sort_by_key(|event| event.id);
            if after.is_none() {
                events.drain(..events.len().saturating_sub(limit));
            } else if events.len() > limit {
                events.truncate(limit);
                next = events[limit - 1].id;
            }
        }
        Ok(Some(EventPage { events, next, more: next < last }))
    }
}
