//! The engine's loop: take a batch of events, plan, commit once, and only then act and reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_core::cell::Outbox;
use allot_core::directive::Report;
use allot_core::scheduler::ENDINGS_IN_A_TURN;
use allot_core::{JobId, Span, Time};
use allot_executor::Reconciler;
use allot_store::{Batch, Store};
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::{Receiver, UnboundedReceiver};
use tokio::sync::watch;

use super::database::Database;
use super::dispatch::{Dispatcher, stop_if_unwanted};
use super::handle::{Answer, Message, Version, answer};
use super::metrics::EngineMetrics;
use super::planners::Planners;
use super::scrub::Scrub;
use super::waiters::Waiters;
use super::{Controller, EngineState, Failure, Observer};
use crate::access::View;

const BATCH_SIZE: usize = 256;
/// Timers run on the monotonic clock, and deadlines on the wall clock, which may jump.
const LONGEST_SLEEP: Span = Span::secs(60);
const RETRY_AFTER: Span = Span::secs(1);
/// After this long, planning makes way for a commit and for other requests, and then goes on.
const LONGEST_PLANNING: Span = Span(20);
/// The longest that offers wait for the planners to become idle.
const OFFERS_WAIT: Span = Span::secs(1);

pub struct Engine<D> {
    pub(super) state: EngineState,
    pub(super) store: D,
    pub(super) messages: Receiver<Message>,
    pub(super) reports: UnboundedReceiver<Report>,
    /// Reports that have been received but not yet stored.
    pub(super) unstored_reports: Vec<Report>,
    pub(super) reconciler: Option<Box<dyn Reconciler>>,
    pub(super) controllers: Vec<Box<dyn Controller>>,
    pub(super) observers: Vec<Arc<dyn Observer>>,
    pub(super) dispatcher: Dispatcher,
    pub(super) planners: Planners,
    pub(super) waiters: Waiters,
    /// The answers to submissions of large arrays. Each waits until its client could read all the members.
    pub(super) awaiting_rows: Vec<(JobId, Answer)>,
    pub(super) last_offers: Time,
    /// After a start or a reload, the executor may have missed any directive.
    pub(super) needs_standing_directives: bool,
    /// When to try the database again. It is set while the database fails.
    pub(super) retry_at: Option<Time>,
    /// Why the state cannot be loaded. While it is set, what is in memory must not be shown.
    pub(super) outage: Option<Failure>,
    pub(super) scrub: Scrub,
    pub(super) metrics: Arc<EngineMetrics>,
    pub(super) view: watch::Sender<Arc<View>>,
    /// The cell's epoch and its count of changes, as of the last commit.
    pub(super) version: watch::Sender<Version>,
}

impl<D: Database> Engine<D> {
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Runs the loop until `stop` completes. Fails with `Deposed` once another server has taken over.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> allot_store::Result<()> {
        let mut stop = std::pin::pin!(stop);
        let mut messages = Vec::new();
        let mut views = self.view.subscribe();
        let term = self.store.term().clone();
        loop {
            self.step(&mut messages).await;
            let timer = self.longest_sleep().map(|span| self.state.clock.sleep(Duration::from_millis(span.0)));
            let cluster_change = self.reconciler.as_ref().map(|reconciler| reconciler.changed());
            let watches_view = self.controllers.iter().any(|controller| controller.depends_on_view());
            tokio::select! {
                biased;
                () = term.ended() => return Err(allot_store::Error::Deposed),
                () = &mut stop => break,
                _ = self.reports.recv_many(&mut self.unstored_reports, BATCH_SIZE) => {}
                _ = self.messages.recv_many(&mut messages, BATCH_SIZE) => {}
                () = self.planners.listen() => {}
                _ = views.changed(), if watches_view => {}
                Some(()) = OptionFuture::from(cluster_change) => {}
                Some(()) = OptionFuture::from(timer) => {}
            }
        }
        // These arrays are on disk, and the next server writes the rest of their rows.
        for (_, answer) in self.awaiting_rows.drain(..) {
            answer(Ok(()));
        }
        _ = self.store.scrub().await;
        self.store.close().await
    }

    pub(super) async fn step(&mut self, messages: &mut Vec<Message>) {
        self.unstored_reports.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        messages.extend(std::iter::from_fn(|| self.messages.try_recv().ok()).take(BATCH_SIZE));
        if self.outage.is_some() && self.is_retry_due() {
            self.reload().await;
        }
        if let Some(outage) = &self.outage {
            for message in messages.drain(..) {
                message.reject(outage.clone());
            }
            return;
        }
        if self.state.tick() {
            self.start_timers_over();
        }
        let now = self.state.now;

        // A database that has just failed is left alone for a moment, unless a client wants to write.
        let writes: Vec<Message> = messages.extract_if(.., |message| message.is_write()).collect();
        if !writes.is_empty() || self.retry_at.is_none_or(|at| at <= now) {
            self.change_state(writes).await;
        }
        for message in messages.drain(..) {
            match (message, &self.outage) {
                (message, Some(outage)) => message.reject(outage.clone()),
                (Message::Read(read), None) => read(Ok(&self.state)),
                (Message::Wait(id, until, reply), None) => {
                    self.waiters.add(self.state.scheduler.cell(), id, until, reply)
                }
                (Message::Write(_) | Message::Submit(..), None) => unreachable!("the writes have been taken out"),
            }
        }
        self.scrub.run_if_due(&mut self.store, now).await;
    }

    async fn change_state(&mut self, writes: Vec<Message>) {
        // 1. Apply the executor's reports. They come before any timer, so that a job which ended in time does not time
        // out.
        for report in &self.unstored_reports {
            self.state.scheduler.report(self.state.now, report.clone());
        }
        self.reconcile();

        // 2. Carry out clients' writes, and keep their answers back.
        let mut answers: Vec<(Option<JobId>, Answer)> = Vec::new();
        for message in writes {
            answers.push(match message {
                Message::Write(write) => (None, write(Ok(&mut self.state))),
                Message::Submit(job, reply) => {
                    let admitted = self.state.admit_once(self.store.own_reader(), *job).await;
                    (admitted.as_ref().ok().copied(), answer(admitted, reply))
                }
                Message::Read(_) | Message::Wait(..) => unreachable!("only writes are given"),
            });
        }
        // An edit may have brought in nodes that have no status yet.
        if !answers.is_empty() {
            self.reconcile();
        }

        // 3. Decide what starts and what stops.
        if self.can_see_nodes() {
            self.plan();
        }

        // 4. Commit, and carry out the directives. Only then are the clients answered.
        let stored = self.commit().await.map_err(Failure::from);
        for (submitted, answer) in answers {
            match submitted.filter(|&id| stored.is_ok() && self.store.lacks_rows_of(id)) {
                Some(id) => self.awaiting_rows.push((id, answer)),
                None => answer(stored.clone()),
            }
        }
        if let Err(failure) = stored {
            self.metrics.failed_commits.inc();
            tracing::error!("a commit failed, so the state is being loaded again: {failure}");
            self.reload().await;
        }
        for (_, answer) in self.awaiting_rows.extract_if(.., |(id, _)| !self.store.lacks_rows_of(*id)) {
            answer(Ok(()));
        }
    }

    /// While the nodes cannot be seen, nothing is placed and no node is given up.
    fn can_see_nodes(&self) -> bool {
        self.state.executor.unavailable().is_none()
    }

    fn reconcile(&mut self) {
        if self.can_see_nodes()
            && let Some(reconciler) = &mut self.reconciler
        {
            let state = &mut self.state;
            for (id, file) in reconciler.reconcile(&mut state.scheduler, &state.settings.executors, state.now) {
                state.record_found(id, &file);
            }
        }
    }

    fn plan(&mut self) {
        let began = Instant::now();
        let now = self.state.now;
        let view = self.view.borrow().clone();
        for controller in &mut self.controllers {
            controller.before_planning(&mut self.state, &view);
        }
        let scheduler = &mut self.state.scheduler;
        self.planners.commit_proposals(scheduler, now);
        let clock = &self.state.clock;
        let turn_ends = clock.now() + LONGEST_PLANNING;
        let is_planned = scheduler.take_turn(now, &|| clock.now() >= turn_ends, ENDINGS_IN_A_TURN);
        if is_planned && self.planners.are_caught_up(scheduler) || self.last_offers + OFFERS_WAIT <= now {
            scheduler.make_offers(now);
            self.last_offers = now;
        }
        self.metrics.planning.observe(began.elapsed().as_secs_f64());
    }

    /// Stores what has changed, and then has it carried out.
    pub(super) async fn commit(&mut self) -> allot_store::Result<()> {
        let state = &mut self.state;
        let outbox = state.scheduler.take_outbox();
        self.planners.follow(&state.scheduler, &outbox, state.now);
        for controller in &mut self.controllers {
            controller.before_commit(state, &outbox);
        }
        let pending = std::mem::take(&mut state.pending);
        let stores_cell =
            outbox.changes.iter().any(|(_, change)| change.is_stored()) || self.store.has_unwritten_rows();
        if stores_cell || !pending.is_empty() {
            let began = Instant::now();
            let batch = Batch { at: state.now, cell: state.scheduler.cell(), outbox: &outbox, pending: &pending };
            self.store.commit_batch(batch).await?;
            self.metrics.commits.observe(began.elapsed().as_secs_f64());
            self.scrub.note_commit(&self.store, state.now);
        }
        self.retry_at = None;
        self.dispatcher.remember(pending);
        self.publish(&outbox, stores_cell);
        self.carry_out(outbox).await;
        Ok(())
    }

    /// Tells the rest of the server what has been stored.
    fn publish(&mut self, outbox: &Outbox, has_stored_cell: bool) {
        let fresh = self.state.view_after(&self.view.borrow());
        if let Some(view) = fresh {
            self.view.send_replace(view.into());
        }
        let cell = self.state.scheduler.cell();
        let commits = self.version.borrow().commits + u64::from(has_stored_cell);
        let version = Version { epoch: self.state.epoch, dirty_count: cell.dirty_count(), commits };
        self.version.send_if_modified(|known| std::mem::replace(known, version) != version);
        for observer in &self.observers {
            observer.observe(cell.layout(), &outbox.events);
        }
        for controller in &mut self.controllers {
            controller.after_commit(&mut self.state);
        }
    }

    async fn carry_out(&mut self, mut outbox: Outbox) {
        let state = &self.state;
        if std::mem::take(&mut self.needs_standing_directives) {
            outbox.directives = state.scheduler.standing_directives();
        }
        state.executor.configure(&state.settings.executors, state.scheduler.cell().layout());
        if let Err(error) = self.dispatcher.dispatch(state, self.store.own_reader(), &outbox.directives).await {
            tracing::error!("a job's command could not be read, so its launch waits: {error}");
            self.needs_standing_directives = true;
            self.retry_at = Some(state.clock.now() + RETRY_AFTER);
        }
        // Reports are taken newest first, so that a worker which has already ended is forgotten, not told to stop.
        for report in self.unstored_reports.drain(..).rev() {
            match report {
                Report::Ended { worker, .. } => state.executor.forget(worker),
                Report::Started(worker) => stop_if_unwanted(state, worker),
                _ => {}
            }
        }
        if let Some(reconciler) = &mut self.reconciler {
            reconciler.after_commit(&state.scheduler, &outbox, state.now);
        }
        self.waiters.wake(state.scheduler.cell(), outbox.changes.iter().filter_map(|(_, change)| change.job()));
    }

    /// Reloads the state, since memory has run ahead of the database. The batch's reports are kept, to be applied
    /// again.
    async fn reload(&mut self) {
        let was_down = self.outage.is_some();
        self.outage = self.load().await.err().map(Failure::from);
        self.needs_standing_directives = true;
        self.retry_at = Some(self.state.clock.now() + RETRY_AFTER);
        match &self.outage {
            Some(Failure::Leaderless) => self.store.term().end(),
            Some(failure) if !was_down => tracing::error!("the state cannot be loaded: {failure}"),
            Some(_) => {}
            None => {
                tracing::info!("the state is loaded");
                self.planners.start_over(&mut self.state.scheduler);
                if let Some(reconciler) = &mut self.reconciler {
                    reconciler.start_over(self.state.scheduler.cell());
                }
                self.waiters.wake_all(self.state.scheduler.cell());
            }
        }
    }

    async fn load(&mut self) -> allot_store::Result<()> {
        self.state.restore(self.store.load_state().await?);
        for controller in &mut self.controllers {
            controller.load(&mut self.store, &self.state).await?;
        }
        Ok(())
    }

    /// A retry that lies too far ahead was set before the clock was stepped back.
    fn is_retry_due(&self) -> bool {
        let now = self.state.clock.now();
        self.retry_at.is_none_or(|at| at <= now || at > now + RETRY_AFTER)
    }

    /// After a step of the clock, this resets the timers that are not in the cell.
    fn start_timers_over(&mut self) {
        self.retry_at = None;
        self.scrub = Scrub::default();
        self.last_offers = self.state.now;
        if let Some(reconciler) = &mut self.reconciler {
            reconciler.start_over(self.state.scheduler.cell());
        }
    }

    pub(super) fn longest_sleep(&self) -> Option<Span> {
        let mut deadlines = Vec::new();
        if self.retry_at.is_some() {
            deadlines.push(self.retry_at);
        } else if self.store.has_unwritten_rows() {
            return Some(Span::ZERO);
        } else if self.can_see_nodes() {
            deadlines.push(self.state.scheduler.next_deadline());
            if let Some(reconciler) = &self.reconciler {
                deadlines.push(reconciler.next_deadline());
            }
            deadlines.extend(self.controllers.iter().map(|controller| controller.next_deadline()));
        }
        if self.outage.is_none() {
            deadlines.push(self.scrub.due());
        }
        let first = deadlines.into_iter().flatten().min()?;
        Some((first - self.state.clock.now()).min(LONGEST_SLEEP))
    }
}
