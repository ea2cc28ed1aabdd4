//! The engine loop: take a batch of events, plan, commit once, and only then act and reply.

mod desk;
mod dispatch;
mod handle;
mod scrub;
mod start;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use allot_core::cell::Outbox;
use allot_core::executor::{Executor, Report};
use allot_core::{Span, Time};
use allot_store::{Batch, Store};
use tokio::sync::mpsc::{Receiver, UnboundedReceiver};

pub use self::desk::{Desk, EditOptions, NewJob};
use self::dispatch::Dispatcher;
use self::handle::{Answer, Message};
pub use self::handle::{Failure, Handle};
use self::scrub::Scrub;
pub use self::start::StartFile;
pub use self::waiters::Until;

const BATCH_SIZE: usize = 256;
/// Timers run on the monotonic clock and deadlines on the wall clock, which may jump.
const LONGEST_SLEEP: Span = Span::secs(60);
const RETRY_AFTER: Span = Span::secs(1);

pub struct Engine {
    desk: Desk,
    store: Store,
    dispatcher: Dispatcher,
    messages: Receiver<Message>,
    reports: UnboundedReceiver<Report>,
    /// Received, and not yet safely stored.
    unstored_reports: Vec<Report>,
    /// After a start or a reload the executor may have missed any order.
    needs_standing_orders: bool,
    /// Set while the database fails.
    retry_at: Option<Time>,
    scrub: Scrub,
}

impl Engine {
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut stop = std::pin::pin!(stop);
        let mut messages = Vec::new();
        loop {
            self.turn(&mut messages).await?;
            let alarm =
                self.next_alarm().map(|at| Duration::from_millis((at - allot_local::now()).min(LONGEST_SLEEP).0));
            tokio::select! {
                biased;
                () = &mut stop => break,
                _ = self.reports.recv_many(&mut self.unstored_reports, BATCH_SIZE) => {}
                _ = self.messages.recv_many(&mut messages, BATCH_SIZE) => {}
                () = tokio::time::sleep(alarm.unwrap_or_default()), if alarm.is_some() => {}
            }
        }
        _ = self.store.scrub().await;
        Ok(self.store.close().await?)
    }

    fn next_alarm(&self) -> Option<Time> {
        self.retry_at.or_else(|| self.desk.scheduler.next_deadline()).into_iter().chain(self.scrub.due()).min()
    }

    async fn turn(&mut self, messages: &mut Vec<Message>) -> anyhow::Result<()> {
        self.unstored_reports.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        messages.extend(std::iter::from_fn(|| self.messages.try_recv().ok()).take(BATCH_SIZE));
        let now = self.desk.tick();
        let is_resting = self.retry_at.is_some_and(|at| now < at)
            && messages.iter().all(|message| matches!(message, Message::Read(_)));
        if !is_resting {
            // Before any timer, so that a job which ended in time is not taken to have timed out.
            self.unstored_reports.iter().for_each(|report| self.desk.scheduler.report(now, report.clone()));
        }
        let (mut answers, mut reads): (Vec<Answer>, _) = (Vec::new(), Vec::new());
        for message in messages.drain(..) {
            match message {
                Message::Read(read) => reads.push(read),
                Message::Write(write) => answers.push(write(&mut self.desk)),
                Message::Submit(job, reply) => {
                    answers.push(handle::answer(self.desk.submit(self.store.reader(), *job).await, reply))
                }
            }
        }
        if !is_resting {
            self.desk.scheduler.plan(now);
            let stored = self.commit().await.map_err(Arc::new);
            answers.into_iter().for_each(|answer| answer(stored.clone()));
            if let Err(error) = stored {
                self.recover(&error).await?;
            }
        }
        reads.into_iter().for_each(|read| read(&mut self.desk));
        self.scrub.run_if_due(&mut self.store, now).await;
        Ok(())
    }

    /// Stores what has changed, and then has it carried out.
    async fn commit(&mut self) -> allot_store::Result<()> {
        let desk = &mut self.desk;
        let outbox = desk.scheduler.take_outbox();
        let (submitted, settings) = (std::mem::take(&mut desk.submitted), std::mem::take(&mut desk.unstored_settings));
        if !outbox.changes.is_empty() || !settings.is_empty() {
            self.store
                .commit(Batch {
                    cell: desk.scheduler.cell(),
                    outbox: &outbox,
                    submitted: &submitted,
                    settings: &settings,
                })
                .await?;
            self.scrub.note_commit(&self.store, desk.now);
        }
        self.retry_at = None;
        self.dispatcher.remember(submitted);
        self.carry_out(outbox).await;
        Ok(())
    }

    async fn carry_out(&mut self, mut outbox: Outbox) {
        let (scheduler, executor) = (&self.desk.scheduler, &self.dispatcher.executor);
        if std::mem::take(&mut self.needs_standing_orders) {
            outbox.orders = scheduler.standing_orders(self.desk.now);
        }
        executor.configure(self.desk.executor_settings());
        self.dispatcher.dispatch(scheduler.cell(), self.store.reader(), &outbox).await;
        // Last first, so that a worker which has already ended is forgotten and not told to stop.
        for report in self.unstored_reports.drain(..).rev() {
            match report {
                Report::Ended { worker, .. } => self.dispatcher.executor.forget(worker),
                Report::Started(worker) => self.dispatcher.stop_if_unwanted(scheduler.cell(), worker),
            }
        }
        self.desk.waiters.wake(scheduler.cell(), outbox.changes.iter().filter_map(|(_, change)| change.job()));
    }

    /// Memory has run ahead of the database, so it is thrown away. The batch's reports are kept, to be applied again.
    async fn recover(&mut self, error: &allot_store::Error) -> anyhow::Result<()> {
        if matches!(error, allot_store::Error::Deposed) {
            anyhow::bail!("{error}");
        }
        tracing::error!("a commit failed, so the state is being loaded again: {error}");
        (self.desk.scheduler, self.desk.settings) = loop {
            match desk::load(&mut self.store).await {
                Ok(state) => break state,
                Err(error) => tracing::error!("the state cannot be loaded: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(RETRY_AFTER.0)).await;
        };
        self.desk.waiters.wake_all(self.desk.scheduler.cell());
        self.needs_standing_orders = true;
        self.retry_at = Some(allot_local::now() + RETRY_AFTER);
        Ok(())
    }
}
