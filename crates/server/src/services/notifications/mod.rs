//! Turns job events into messages, for the jobs that have `notify`.
//!
//! Messages are stored in the same commit as the place in the stream of events that they were made up to, so a restart
//! neither loses one nor makes it again. Nothing here runs inside the engine but those commits.

mod send;

use std::collections::BTreeMap;
use std::time::Duration;

use allot_api::notify::{Notify, Occasion};
use allot_api::status::{JobStatus, timestamp};
use allot_core::JobId;
use allot_core::job::{Outcome, State};
use allot_store::{EventFilter, StoredEvent};
use serde_json::json;

pub use self::send::{keep_sending, webhook_secret};
use crate::access::registry::{Cursor, Delivery};
use crate::engine::{Failure, Handle};
use crate::services::jobs::Jobs;

const CURSOR: &str = "notifications";
const EVENTS_AT_ONCE: usize = 1000;
/// So many events are searched in one query. The cursor is stored this often even if there is nothing to tell.
const EVENTS_SEARCHED: u64 = 50_000;
const PAUSE: Duration = Duration::from_millis(200);
const FAILURES: [State; 4] = [State::Failed, State::TimedOut, State::Preempted, State::Expired];

pub async fn keep_collecting(mut engine: Handle) {
    let mut cursor = engine.view().registry.cursors.get(CURSOR).map_or(0, |cursor| cursor.0);
    while engine.views.wait_for(|view| !view.notify.is_empty()).await.is_ok() {
        engine.versions.mark_unchanged();
        // The engine tells of a database that fails, and the same events are tried again.
        match collect(&engine, &mut cursor).await {
            Ok(true) => continue,
            Ok(false) if engine.versions.changed().await.is_err() => return,
            Ok(false) | Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

/// Returns whether more events may be left.
async fn collect(engine: &Handle, cursor: &mut u64) -> Result<bool, Failure> {
    let stored_cursor = engine.view().registry.cursors.get(CURSOR).map_or(0, |cursor| cursor.0);
    // A commit that seemed to fail may have gone through.
    let (first, last) = engine.reader.event_ids().await?;
    let after = stored_cursor.max(*cursor).max(first.saturating_sub(1));
    let mut until = last.min(after + EVENTS_SEARCHED);
    let filter = EventFilter { only_notifying: true, ..EventFilter::default() };
    let events = engine.reader.events(&filter, (after, until), EVENTS_AT_ONCE).await?;
    if let Some(event) = events.get(EVENTS_AT_ONCE - 1) {
        until = event.id;
    }
    let mut by_root: BTreeMap<JobId, Vec<StoredEvent>> = BTreeMap::new();
    for event in events {
        by_root.entry(event.event.job.root()).or_default().push(event);
    }
    let mut deliveries = Vec::new();
    for (root, events) in by_root {
        match deliveries_for(engine, root, &events).await {
            Ok(more) => deliveries.extend(more),
            // It has expired since.
            Err(Failure::Refused(_)) => {}
            Err(failure) => return Err(failure),
        }
    }
    if !deliveries.is_empty() || until >= stored_cursor + EVENTS_SEARCHED {
        let stored = engine.write(move |state| {
            for (id, delivery) in deliveries {
                state.put(&id, Some(delivery));
            }
            state.put(CURSOR, Some(Cursor(until)));
            Ok(())
        });
        stored.await?;
    }
    *cursor = until;
    Ok(until < last)
}

/// Finds the events among these that are worth a message. An array has one for each occasion, and so has a job but for its
/// evictions and warnings.
async fn occasions<'a>(
    engine: &Handle,
    status: &JobStatus,
    wanted: &[Occasion],
    events: &'a [StoredEvent],
) -> Result<Vec<(Occasion, &'a StoredEvent)>, Failure> {
    let of_job = EventFilter {
        job: events.first().map(|first| first.event.job.root()),
        is_note: Some(false),
        ..EventFilter::default()
    };
    let find = async |filter: EventFilter| -> Result<Option<&'a StoredEvent>, Failure> {
        let found = engine.reader.events(&filter, (0, i64::MAX as u64), 1).await?.pop();
        Ok(found.and_then(|found| events.iter().find(|event| event.id == found.id)))
    };
    let mut occasions = Vec::new();
    if wanted.contains(&Occasion::Start) && events.iter().any(|it| it.event.state == State::Running) {
        let first = find(EventFilter { state: Some(State::Running), ..of_job.clone() }).await?;
        occasions.extend(first.map(|event| (Occasion::Start, event)));
    }
    let is_eviction =
        |it: &&StoredEvent| it.event.state == State::Stopping && it.event.outcome == Some(Outcome::Preempted);
    if wanted.contains(&Occasion::Evict) && status.array.is_none() {
        occasions.extend(events.iter().filter(is_eviction).map(|event| (Occasion::Evict, event)));
    } else if wanted.contains(&Occasion::Evict) && events.iter().any(|event| is_eviction(&event)) {
        let filter = EventFilter { state: Some(State::Stopping), outcome: Some(Outcome::Preempted), ..of_job.clone() };
        occasions.extend(find(filter).await?.map(|event| (Occasion::Evict, event)));
    }
    let notes = events.iter().filter(|it| it.event.note.is_some() && wanted.contains(&Occasion::Warning));
    if status.array.is_none() {
        occasions.extend(notes.map(|event| (Occasion::Warning, event)));
    } else if notes.count() > 0 {
        let first = find(EventFilter { is_note: Some(true), ..of_job.clone() }).await?;
        occasions.extend(first.map(|event| (Occasion::Warning, event)));
    }
    if status.facts.has_ended() {
        // An array's state is that of a member that went wrong, if any did.
        let has_failed = FAILURES.iter().any(|&state| status.facts.is(state));
        let occasion = if has_failed { Occasion::Fail } else { Occasion::End };
        if wanted.contains(&Occasion::End) || wanted.contains(&occasion) {
            let last = find(EventFilter { newest_first: true, ..of_job }).await?;
            occasions.extend(last.map(|event| (occasion, event)));
        }
    }
    Ok(occasions)
}

fn sentence(occasion: Occasion, status: &JobStatus, event: &StoredEvent) -> String {
    let subject =
        format!("{} {} ({})", if status.array.is_some() { "Array" } else { "Job" }, status.facts.id, event.name);
    match (occasion, &status.array) {
        (Occasion::Start, _) => format!("{subject} has started"),
        (Occasion::Warning, _) => {
            format!("Job {} ({}): {}", event.event.job, event.name, event.event.note.as_deref().unwrap_or_default())
        }
        (Occasion::Evict, None) => format!("{subject} is being evicted"),
        (Occasion::Evict, Some(_)) => format!("{subject} has had its first eviction, of member {}", event.event.job),
        (_, Some(array)) => {
            let counts: Vec<String> = array.states.iter().map(|(state, count)| format!("{count} {state}")).collect();
            format!("{subject} has ended with {}", counts.join(", "))
        }
        (_, None) => {
            let cause = status.facts.reason.as_ref().map(|reason| format!(": {}", reason.message)).unwrap_or_default();
            format!("{subject} has ended as {}{cause}", status.facts.state)
        }
    }
}

async fn deliveries_for(
    engine: &Handle,
    root: JobId,
    events: &[StoredEvent],
) -> Result<Vec<(String, Delivery)>, Failure> {
    let jobs = Jobs::new(engine.clone());
    let stored = jobs.job(root).await?;
    let notify = Notify::parse(&stored.request.details().unwrap_or_default().notify)?;
    let status = jobs.status_from(stored, root).await?;
    let mut deliveries = Vec::new();
    for (occasion, event) in occasions(engine, &status, &notify.occasions, events).await? {
        let text = sentence(occasion, &status, event);
        let has_ended = matches!(occasion, Occasion::End | Occasion::Fail);
        let body = json!({
            // Slack reads these three as markup, by which a job's name could mention a whole channel.
            "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            "event": occasion.name(),
            "at": timestamp(event.event.at),
            "job": status.facts.id,
            "name": event.name,
            "user": event.user,
            "workspace": status.facts.workspace,
            "state": if has_ended { &status.facts.state } else { event.event.state.name() },
            "exit_code": status.facts.exit_code.filter(|_| has_ended),
            "members": status.array.as_ref().filter(|_| has_ended).map(|array| &array.states),
        });
        for (number, (to, _)) in notify.destinations.iter().enumerate() {
            let delivery = Delivery {
                job: root,
                user: event.user.clone(),
                to: to.clone(),
                created: allot_executor::now(),
                text: text.clone(),
                body: body.to_string(),
            };
            // The padding keeps the registry in the order of the events.
            deliveries.push((format!("msg_{:012}_{number}", event.id), delivery));
        }
    }
    Ok(deliveries)
}
