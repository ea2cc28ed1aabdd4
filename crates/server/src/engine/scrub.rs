//! Decides when to clear erased secrets from the write-ahead log. That costs a few syncs, so it waits for a pause
//! between commits.

use allot_core::{Span, Time};
use allot_store::Store;

const PAUSE: Span = Span(50);
/// The longest that a scrub is put off on a server that never pauses.
const DEADLINE: Span = Span::secs(10);
const RETRY_AFTER: Span = Span::secs(1);

pub struct Scrub {
    /// When the scrub is due if no commit comes first, and its deadline if commits keep coming.
    pending: Option<(Time, Time)>,
}

/// An earlier server may have been killed before it could scrub.
impl Default for Scrub {
    fn default() -> Scrub {
        Scrub { pending: Some((Time(0), Time(0))) }
    }
}

impl Scrub {
    pub fn due(&self) -> Option<Time> {
        self.pending.map(|(pause, deadline)| pause.min(deadline))
    }

    pub fn note_commit(&mut self, store: &Store, now: Time) {
        if store.needs_scrub() {
            self.pending = Some((now + PAUSE, self.pending.map_or(now + DEADLINE, |(_, deadline)| deadline)));
        }
    }

    pub async fn run_if_due(&mut self, store: &mut Store, now: Time) {
        if self.due().is_some_and(|due| due <= now) {
            if let Err(error) = store.scrub().await {
                tracing::warn!("the database's log could not be emptied: {error}");
            }
            self.pending = store.needs_scrub().then_some((now + RETRY_AFTER, now + RETRY_AFTER));
        }
    }
}
