//! Removes the jobs and the logs that are older than `retention` allows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use allot_api::cluster::Retention;
use allot_core::{JobId, Span, Time};
use allot_store::{Expiry, RetentionKind};

use crate::engine::{Failure, Handle};

/// Between sweeps, unless things are kept for a shorter time.
const LONGEST_REST: Span = Span::secs(60);
/// Each removal is followed by a rest this many times as long, so that most commits find the database free.
const REST: u32 = 3;

/// Since when the sweep has worked without a rest.
struct Throttle(Instant);

impl Throttle {
    async fn rest(&mut self) {
        tokio::time::sleep(self.0.elapsed() * REST).await;
        self.0 = Instant::now();
    }
}

pub struct Sweeper {
    pub engine: Handle,
    pub expiry: Expiry,
}

impl Sweeper {
    pub async fn keep_sweeping(self) {
        let (mut views, mut last_complaint) = (self.engine.views.clone(), None);
        loop {
            let retention = views.borrow().retention.clone();
            let Retention { jobs, logs } = retention.clone();
            let [jobs, logs] = [jobs, logs].map(|life| life.map_or(Span::FOREVER, |life| life.0));
            let sweep_and_rest = async {
                let swept = async {
                    self.sweep(RetentionKind::Logs, logs).await?;
                    self.sweep(RetentionKind::Jobs, jobs).await
                };
                let complaint = swept.await.err().map(|failure| failure.to_string());
                if let Some(news) = complaint.as_ref().filter(|_| complaint != last_complaint) {
                    tracing::warn!("old jobs and logs cannot be removed just now: {news}");
                }
                last_complaint = complaint;
                tokio::time::sleep(Duration::from_millis(jobs.min(logs).min(LONGEST_REST).0)).await;
            };
            tokio::select! {
                // It breaks a sweep off, since the setting may have been a slip.
                Ok(()) = async { views.wait_for(|view| view.retention != retention).await.map(drop) } => {}
                () = sweep_and_rest, if jobs.min(logs) != Span::FOREVER => {}
                else => return,
            }
        }
    }

    async fn sweep(&self, kind: RetentionKind, life: Span) -> Result<(), Failure> {
        let Some(before) = allot_executor::cautious_now().0.checked_sub(life.0).map(Time) else { return Ok(()) };
        // A job that had to stay is looked at again each time, but its log has gone for good.
        let done = if kind == RetentionKind::Logs { self.engine.reader.expired_until(kind).await? } else { None };
        let mut place = (done.unwrap_or(Time(0)), JobId::default());
        let mut throttle = Throttle(Instant::now());
        loop {
            let ended = self.expiry.ended(place, before).await?;
            let Some(&last) = ended.last() else { break };
            let mut roots = BTreeSet::from_iter(ended.iter().map(|(_, id)| id.root()));
            if kind == RetentionKind::Jobs {
                // A paused notebook is described by its last run.
                self.engine.view().registry.notebooks.values().for_each(|it| _ = roots.remove(&it.job));
            }
            let mut due = self.expiry.due(kind, &roots, last.0).await?;
            for &root in &due {
                self.remove_logs(root, &mut throttle).await?;
            }
            if kind == RetentionKind::Logs && Some(last.0) > done {
                self.expiry.note_logs_removed(last.0).await?;
            }
            while kind == RetentionKind::Jobs && !due.is_empty() {
                self.expiry.remove_some_jobs(&due, last.0).await?;
                throttle.rest().await;
                due = self.expiry.due(kind, &due.into_iter().collect(), last.0).await?;
            }
            place = last;
            throttle.rest().await;
        }
        while kind == RetentionKind::Jobs && self.expiry.remove_some_events(before).await? {
            throttle.rest().await;
        }
        Ok(())
    }

    async fn remove_logs(&self, root: JobId, throttle: &mut Throttle) -> Result<(), Failure> {
        while self.engine.executor.remove_some_logs(root).await? {
            throttle.rest().await;
        }
        Ok(())
    }
}
