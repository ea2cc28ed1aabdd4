//! Cancels the jobs that need a client, for a terminal or for their input, once none has been attached for too long. A
//! restart of the server starts that time afresh.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allot_core::job::State;
use allot_core::{JobId, Span, WorkerId};
use allot_executor::lock;
use tokio::sync::Notify;

use crate::engine::{Failure, Handle};

const POLL_EVERY: Duration = Duration::from_millis(500);

struct Watched {
    timeout: Span,
    /// Each attached client holds a clone.
    clients: Attachment,
    last_seen: Instant,
    /// The attempt that has had all its input, and so needs no client any more.
    ended_input: Option<u32>,
}

/// A job counts as attended for as long as one of these lives.
pub type Attachment = Arc<()>;

pub struct Clients {
    engine: Handle,
    jobs: Mutex<BTreeMap<JobId, Watched>>,
    added: Notify,
}

impl Clients {
    pub fn new(engine: Handle) -> Clients {
        Clients { engine, jobs: Mutex::default(), added: Notify::new() }
    }

    pub fn watch(&self, id: JobId, timeout: Span) -> Attachment {
        let mut jobs = lock(&self.jobs);
        let new = || Watched { timeout, clients: Arc::default(), last_seen: Instant::now(), ended_input: None };
        let job = jobs.entry(id).or_insert_with(new);
        job.last_seen = Instant::now();
        self.added.notify_one();
        job.clients.clone()
    }

    pub async fn note_end_of_input(&self, WorkerId { job, attempt, .. }: WorkerId) -> Result<(), Failure> {
        self.store_ended_input(job, Some(attempt)).await?;
        lock(&self.jobs).entry(job).and_modify(|job| job.ended_input = Some(attempt));
        Ok(())
    }

    async fn store_ended_input(&self, job: JobId, attempt: Option<u32>) -> Result<(), Failure> {
        let stored = self.engine.write(move |state| {
            state.note_ended_input(job, attempt);
            Ok(())
        });
        stored.await
    }

    pub async fn keep_watching(self: Arc<Self>) {
        loop {
            if let Ok(stored) = self.engine.reader.jobs_with_clients().await {
                for (id, timeout, ended_input) in stored {
                    self.watch(id, timeout);
                    lock(&self.jobs).entry(id).and_modify(|job| job.ended_input = job.ended_input.or(ended_input));
                }
                break;
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
        loop {
            if lock(&self.jobs).is_empty() {
                self.added.notified().await;
            }
            tokio::time::sleep(POLL_EVERY).await;
            _ = self.check().await;
        }
    }

    async fn check(&self) -> Result<(), Failure> {
        let ids: Vec<JobId> = lock(&self.jobs).keys().copied().collect();
        let found = self.engine.read(move |state| {
            let look = |id| {
                Some(state.scheduler.cell().job(id)?).map(|job| (job.state(), job.attempt().map(|open| open.number)))
            };
            Ok(ids.into_iter().map(|id| (id, look(id))).collect::<Vec<_>>())
        });
        for (id, live) in found.await? {
            let Some((state, attempt)) = live else {
                let had_record = lock(&self.jobs).remove(&id).is_some_and(|job| job.ended_input.is_some());
                if had_record {
                    self.store_ended_input(id, None).await?;
                }
                continue;
            };
            let overdue = lock(&self.jobs).get_mut(&id).and_then(|job| {
                if state != State::Running || Arc::strong_count(&job.clients) > 1 || job.ended_input == attempt {
                    job.last_seen = Instant::now();
                }
                (job.last_seen.elapsed() >= Duration::from_millis(job.timeout.0)).then_some(job.timeout)
            });
            if let Some(timeout) = overdue {
                let cause = format!("its client's connection was lost, and nobody attached to it within {timeout}");
                let cancelled = self.engine.write(move |state| {
                    state.scheduler.cancel(state.now, id, &cause);
                    Ok(())
                });
                cancelled.await?;
            }
        }
        Ok(())
    }
}
