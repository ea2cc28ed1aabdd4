//! Removes the jobs and the logs that are older than `retention` allows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use allot_api::cluster::Retention;
use allot_core::{JobId, Span, Time};
use allot_store::{Expiry, RetentionKind};

use crate::engine::{Failure, Handle};

/// The time between sweeps, unless the retention period is shorter.
const SWEEP_EVERY: Span = Span::secs(60);
const UNUSED_ARCHIVE_LIFE: Span = Span::secs(3600);
/// Each removal is followed by a pause this many times as long, so that most commits find the database free.
const PAUSE_FACTOR: u32 = 3;

/// Slows a sweep down. It holds the time at which the last pause ended.
struct Throttle(Instant);

impl Throttle {
    async fn pause(&mut self) {
        tokio::time::sleep(self.0.elapsed() * PAUSE_FACTOR).await;
        self.0 = Instant::now();
    }
}

async fn remove_unused_archives(engine: &Handle) -> Result<(), Failure> {
    let before = Time(allot_executor::cautious_now().0.saturating_sub(UNUSED_ARCHIVE_LIFE.0));
    let mut throttle = Throttle(Instant::now());
    while engine.archives.remove_some(before).await? {
        throttle.pause().await;
    }
    Ok(())
}

/// Removes the uploads that no job came to use, and the outputs that later attempts have replaced, whatever `retention`
/// says.
pub async fn keep_removing_archives(engine: Handle) {
    loop {
        tokio::time::sleep(Duration::from_millis(UNUSED_ARCHIVE_LIFE.0 / 4)).await;
        _ = remove_unused_archives(&engine).await;
    }
}

/// The background task that removes expired jobs and logs.
pub struct Sweeper {
    pub engine: Handle,
    pub expiry: Expiry,
}

impl Sweeper {
    pub async fn keep_sweeping(self) {
        let mut views = self.engine.views.clone();
        let mut last_error = None;
        loop {
            let retention = views.borrow().retention.clone();
            let Retention { jobs, logs } = retention.clone();
            let [jobs, logs] = [jobs, logs].map(|period| period.map_or(Span::FOREVER, |period| period.0));
            let sweep_and_sleep = async {
                let swept = async {
                    self.sweep(RetentionKind::Logs, logs).await?;
                    self.sweep(RetentionKind::Jobs, jobs).await
                };
                let error = swept.await.err().map(|failure| failure.to_string());
                if let Some(message) = error.as_ref().filter(|_| error != last_error) {
                    tracing::warn!("old jobs and logs cannot be removed just now: {message}");
                }
                last_error = error;
                tokio::time::sleep(Duration::from_millis(jobs.min(logs).min(SWEEP_EVERY).0)).await;
            };
            tokio::select! {
                // A changed setting interrupts the sweep, since the old one may have been a mistake.
                Ok(()) = async { views.wait_for(|view| view.retention != retention).await.map(drop) } => {}
                () = sweep_and_sleep, if jobs.min(logs) != Span::FOREVER => {}
                else => return,
            }
        }
    }

    async fn sweep(&self, kind: RetentionKind, period: Span) -> Result<(), Failure> {
        let Some(before) = allot_executor::cautious_now().0.checked_sub(period.0).map(Time) else { return Ok(()) };
        // A job that had to stay is examined again in each sweep, but logs resume from where the last sweep ended.
        let done = if kind == RetentionKind::Logs { self.engine.reader.expired_until(kind).await? } else { None };
        let mut cursor = (done.unwrap_or(Time(0)), JobId::default());
        let mut throttle = Throttle(Instant::now());
        loop {
            let ended = self.expiry.ended(cursor, before).await?;
            let Some(&last) = ended.last() else { break };
            let mut roots: BTreeSet<_> = ended.iter().map(|(_, id)| id.root()).collect();
            if kind == RetentionKind::Jobs {
                // A paused notebook is described by its last run.
                for notebook in self.engine.view().registry.notebooks.values() {
                    roots.remove(&notebook.job);
                }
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
                throttle.pause().await;
                due = self.expiry.due(kind, &due.into_iter().collect(), last.0).await?;
            }
            cursor = last;
            throttle.pause().await;
        }
        while kind == RetentionKind::Jobs && self.expiry.remove_some_events(before).await? {
            throttle.pause().await;
        }
        if kind == RetentionKind::Jobs {
            remove_unused_archives(&self.engine).await?;
        }
        Ok(())
    }

    async fn remove_logs(&self, root: JobId, throttle: &mut Throttle) -> Result<(), Failure> {
        while self.engine.executor.remove_some_logs(root).await? {
            throttle.pause().await;
        }
        Ok(())
    }
}
