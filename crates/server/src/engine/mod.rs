//! The engine loop: take a batch of events, plan, commit once, and only then act and reply.

mod adoption;
mod clock;
mod desk;
mod dispatch;
mod edit;
#[cfg(test)]
mod faults;
mod handle;
mod masters;
mod people;
mod planners;
mod schedulers;
mod scrub;
mod settings;
mod start;
mod view;
mod waiters;

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::cell::Outbox;
use allot_core::executor::Report;
use allot_core::{Span, Time};
use allot_kube::{Intake, KubeExecutor};
#[cfg(not(test))]
use allot_lease::{now as wall_clock, now_and_boot_time};
use allot_store::{Batch, Store};
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::{Receiver, UnboundedReceiver};
use tokio::sync::watch;

pub use self::clock::stepped;
pub use self::desk::{Desk, NewJob};
use self::dispatch::Dispatcher;
pub use self::edit::EditOptions;
#[cfg(test)]
use self::faults::{now_and_boot_time, wall_clock};
use self::handle::{Answer, Message};
pub use self::handle::{Failure, Handle};
pub use self::masters::MASTER_TOKEN;
use self::planners::Planners;
use self::scrub::Scrub;
pub use self::settings::ServerSettings;
pub use self::start::Start;
pub use self::view::View;
pub use self::waiters::Until;
use crate::monitor::Tallies;
use crate::runner::Runner;

const BATCH_SIZE: usize = 256;
/// Timers run on the monotonic clock and deadlines on the wall clock, which may jump.
const LONGEST_SLEEP: Span = Span::secs(60);
const RETRY_AFTER: Span = Span::secs(1);
/// Offers wait for the planners to come to rest, but no longer than this.
const OFFERS_WAIT: Span = Span::secs(1);

pub struct Engine {
    desk: Desk,
    store: Box<Store>,
    intake: Option<Intake>,
    dispatcher: Dispatcher,
    planners: Planners,
    last_offers: Time,
    messages: Receiver<Message>,
    reports: UnboundedReceiver<Report>,
    /// Received, and not yet safely stored.
    unstored_reports: Vec<Report>,
    /// After a start or a reload the executor may have missed any order.
    needs_standing_orders: bool,
    /// Set while the database fails.
    retry_at: Option<Time>,
    /// Set while the state cannot even be loaded, so that what is in memory must not be shown.
    outage: Option<Failure>,
    scrub: Scrub,
    tallies: Arc<Tallies>,
    view: watch::Sender<Arc<View>>,
    /// The cell's epoch and touch count, as of the last commit.
    version: watch::Sender<(u64, u64)>,
}

impl Engine {
    /// Fails with `Deposed` once another server has taken over.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> allot_store::Result<()> {
        let (mut stop, mut messages) = (std::pin::pin!(stop), Vec::new());
        let (term, cluster, mut views) = (self.store.term().clone(), self.desk.cluster.clone(), self.view.subscribe());
        loop {
            self.turn(&mut messages).await;
            let alarm = self.longest_sleep().map(|span| Duration::from_millis(span.0));
            tokio::select! {
                biased;
                () = term.ended() => return Err(allot_store::Error::Deposed),
                () = &mut stop => break,
                _ = self.reports.recv_many(&mut self.unstored_reports, BATCH_SIZE) => {}
                _ = self.messages.recv_many(&mut messages, BATCH_SIZE) => {}
                () = self.planners.listen() => {}
                // A framework may have lost its right to work.
                _ = views.changed(), if !self.desk.registry.frameworks.is_empty() => {}
                Some(()) = OptionFuture::from(cluster.as_ref().map(KubeExecutor::stirred)) => {}
                () = tokio::time::sleep(alarm.unwrap_or_default()), if alarm.is_some() => {}
            }
        }
        _ = self.store.scrub().await;
        self.store.close().await
    }

    /// While the cluster cannot be seen, nothing is placed and no node is given up.
    fn is_blind(&self) -> bool {
        self.desk.blindness().is_some()
    }

    fn longest_sleep(&self) -> Option<Span> {
        let deadlines = [
            self.desk.scheduler.next_deadline(),
            self.intake.as_ref().and_then(Intake::next_deadline),
            self.desk.frameworks.next_deadline(),
        ];
        let deadline = deadlines.into_iter().flatten().min().filter(|_| !self.is_blind());
        let alarms = self.retry_at.or(deadline).into_iter().chain(self.scrub.due().filter(|_| self.outage.is_none()));
        alarms.min().map(|at| (at - wall_clock()).min(LONGEST_SLEEP))
    }

    async fn turn(&mut self, messages: &mut Vec<Message>) {
        self.unstored_reports.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        messages.extend(std::iter::from_fn(|| self.messages.try_recv().ok()).take(BATCH_SIZE));
        if self.outage.is_some() && self.retry_at.is_none_or(|at| at <= wall_clock() || at > wall_clock() + RETRY_AFTER)
        {
            self.reload().await;
        }
        if let Some(outage) = &self.outage {
            return messages.drain(..).for_each(|message| message.turn_away(outage.clone()));
        }
        if self.desk.tick() {
            self.start_timers_over();
        }
        let now = self.desk.now;
        let is_resting = self.retry_at.is_some_and(|at| now < at)
            && messages.iter().all(|message| matches!(message, Message::Read(_)));
        if !is_resting {
            // Before any timer, so that a job which ended in time is not taken to have timed out.
            self.unstored_reports.iter().for_each(|report| self.desk.scheduler.report(now, report.clone()));
            self.take_in_cluster();
        }
        let (mut answers, mut reads): (Vec<Answer>, _) = (Vec::new(), Vec::new());
        for message in messages.drain(..) {
            match message {
                Message::Read(read) => reads.push(read),
                Message::Write(write) => answers.push(write(Ok(&mut self.desk))),
                Message::Submit(job, reply) => {
                    answers.push(handle::answer(self.desk.submit(self.store.own_reader(), *job).await, reply))
                }
            }
        }
        if !is_resting {
            // An edit may have brought in nodes that have no status yet.
            if !answers.is_empty() {
                self.take_in_cluster();
            }
            if !self.is_blind() {
                let began = Instant::now();
                self.plan(now);
                self.tallies.planning.observe(began.elapsed().as_secs_f64());
            }
            let stored = self.commit().await.map_err(Failure::from);
            answers.into_iter().for_each(|answer| answer(stored.clone()));
            if let Err(failure) = stored {
                self.tallies.failed_commits.inc();
                tracing::error!("a commit failed, so the state is being loaded again: {failure}");
                self.reload().await;
            }
        }
        reads.into_iter().for_each(|read| read(self.outage.clone().map_or(Ok(&mut self.desk), Err)));
        self.scrub.run_if_due(&mut self.store, now).await;
    }

    /// After a step of the clock, for those that are not in the cell.
    fn start_timers_over(&mut self) {
        (self.retry_at, self.scrub, self.last_offers) = (None, Scrub::default(), self.desk.now);
        self.intake.iter_mut().for_each(|intake| intake.start_over(self.desk.scheduler.cell()));
    }

    fn plan(&mut self, now: Time) {
        let view = self.view.borrow().clone();
        self.desk.tend_frameworks(&view);
        let scheduler = &mut self.desk.scheduler;
        self.planners.commit_proposals(scheduler, now);
        scheduler.plan(now);
        if self.planners.have_had_their_say(scheduler) || self.last_offers + OFFERS_WAIT <= now {
            scheduler.make_offers(now);
            self.last_offers = now;
        }
    }

    fn take_in_cluster(&mut self) {
        let (is_blind, desk) = (self.is_blind(), &mut self.desk);
        let Some(intake) = self.intake.as_mut().filter(|_| !is_blind) else { return };
        for (id, file) in intake.take_in(&mut desk.scheduler, &desk.pod_settings, desk.now) {
            desk.note_outsider(id, &file);
        }
    }

    /// Stores what has changed, and then has it carried out.
    async fn commit(&mut self) -> allot_store::Result<()> {
        let desk = &mut self.desk;
        let outbox = desk.scheduler.take_outbox();
        self.planners.follow(&desk.scheduler, &outbox, desk.now);
        desk.follow_tasks(&outbox);
        let (submitted, settings) = (std::mem::take(&mut desk.submitted), std::mem::take(&mut desk.unstored_settings));
        let paperwork = std::mem::take(&mut desk.paperwork);
        if outbox.changes.iter().any(|(_, change)| change.is_stored()) || !settings.is_empty() || !paperwork.is_empty()
        {
            let began = Instant::now();
            let (cell, outbox, submitted) = (desk.scheduler.cell(), &outbox, &submitted);
            let stored =
                self.store.commit(Batch { cell, outbox, submitted, settings: &settings, paperwork: &paperwork });
            #[cfg(test)]
            let stored = faults::disturb(stored);
            stored.await?;
            self.tallies.commits.observe(began.elapsed().as_secs_f64());
            self.tallies.note(cell, outbox);
            self.scrub.note_commit(&self.store, desk.now);
        }
        self.retry_at = None;
        desk.publish(&self.view);
        let version = (desk.epoch, desk.scheduler.cell().touch_count());
        self.version.send_if_modified(|known| std::mem::replace(known, version) != version);
        desk.tell_frameworks();
        self.dispatcher.remember(submitted);
        self.carry_out(outbox).await;
        Ok(())
    }

    async fn carry_out(&mut self, mut outbox: Outbox) {
        let (desk, runner) = (&mut self.desk, self.dispatcher.runner.clone());
        if std::mem::take(&mut self.needs_standing_orders) {
            outbox.orders = desk.scheduler.standing_orders();
        }
        match &runner {
            Runner::Local(executor) => executor.configure(desk.local_settings()),
            Runner::Kubernetes(executor) => executor.configure(desk.pod_settings.clone()),
            #[cfg(test)]
            Runner::Simulated(_) => {}
        }
        if let Err(error) = self.dispatcher.dispatch(desk, self.store.own_reader(), &outbox).await {
            tracing::error!("a job's command could not be read, so its launch waits: {error}");
            (self.needs_standing_orders, self.retry_at) = (true, Some(wall_clock() + RETRY_AFTER));
        }
        // Last first, so that a worker which has already ended is forgotten and not told to stop.
        for report in self.unstored_reports.drain(..).rev() {
            match report {
                Report::Ended { worker, .. } => runner.forget(worker),
                Report::Started(worker) => self.dispatcher.stop_if_unwanted(desk.scheduler.cell(), worker),
                Report::Delayed(..) | Report::Probed(..) => {}
            }
        }
        self.intake.iter_mut().for_each(|intake| intake.settle(&mut desk.scheduler, &outbox, desk.now));
        desk.waiters.wake(desk.scheduler.cell(), outbox.changes.iter().filter_map(|(_, change)| change.job()));
    }

    /// Memory has run ahead of the database, so it is thrown away. The batch's reports are kept, to be applied again.
    async fn reload(&mut self) {
        let was_away = self.outage.is_some();
        let loaded = self.desk.load(&mut self.store);
        #[cfg(test)]
        let loaded = faults::disturb(loaded);
        self.outage = loaded.await.err().map(Failure::from);
        (self.needs_standing_orders, self.retry_at) = (true, Some(wall_clock() + RETRY_AFTER));
        match &self.outage {
            Some(Failure::Leaderless) => self.store.term().end(),
            Some(failure) if !was_away => tracing::error!("the state cannot be loaded: {failure}"),
            Some(_) => {}
            None => {
                tracing::info!("the state is loaded");
                self.planners.start_over(&mut self.desk.scheduler);
                self.intake.iter_mut().for_each(|intake| intake.start_over(self.desk.scheduler.cell()));
                self.desk.waiters.wake_all(self.desk.scheduler.cell());
            }
        }
    }
}
