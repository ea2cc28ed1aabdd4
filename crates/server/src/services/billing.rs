//! Keeps the ledger, and works out bills from it and from the jobs that are not in it yet.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_api::status::timestamp;
use allot_core::job::Job;
use allot_core::layout::Layout;
use allot_core::usage::{Account, DAY, Journal, Ownership, Use};
use allot_core::{JobId, Time, refuse};
use allot_store::{Filter, Ledger, RetentionKind};
use tokio::sync::Mutex;

use crate::engine::{Failure, Handle};

const JOBS_AT_ONCE: usize = 1000;
const SETTLE_EVERY: Duration = Duration::from_secs(5);

/// Which queues have had each node, as far as that has been read.
#[derive(Default)]
struct OwnershipHistory {
    ownership: Arc<Ownership>,
    last_read: u64,
}

/// The service that moves ended jobs into the ledger and adds up usage.
pub struct Billing {
    engine: Handle,
    ledger: Ledger,
    /// While this lock is held, no job moves into the ledger.
    history: Mutex<OwnershipHistory>,
}

/// The usage of each account in a period, with the layout and ownership that it was computed from.
pub struct Accounts {
    pub layout: Arc<Layout>,
    pub ownership: Arc<Ownership>,
    pub accounts: Vec<(Account, Use)>,
}

impl OwnershipHistory {
    /// Returns the ownership up to now, and a layout that is no older than that, or than any job read before.
    async fn catch_up(&mut self, engine: &Handle) -> Result<(Arc<Ownership>, Arc<Layout>), Failure> {
        loop {
            let changes = engine.reader.ownership_after(self.last_read).await?;
            let Some(last) = changes.last() else { break };
            self.last_read = last.sequence;
            for change in changes {
                Arc::make_mut(&mut self.ownership).assign(change.node, change.since, change.slices);
            }
        }
        Ok((self.ownership.clone(), engine.read(|state| Ok(state.scheduler.cell().layout().clone())).await?))
    }
}

impl Billing {
    pub fn new(engine: Handle, ledger: Ledger) -> Billing {
        Billing { engine, ledger, history: Mutex::default() }
    }

    /// Moves a batch of ended jobs into the ledger, and returns whether more may be left.
    async fn settle_some(&self) -> Result<bool, Failure> {
        let mut history = self.history.lock().await;
        let (ended, is_cut_short) =
            self.engine.reader.page(&Filter { only_unsettled: true, ..Filter::default() }, JOBS_AT_ONCE).await?;
        if ended.is_empty() {
            return Ok(false);
        }
        let (ownership, layout) = history.catch_up(&self.engine).await?;
        let mut journal = Journal::by_day();
        for stored in &ended {
            journal.see_job(&layout, &ownership, &stored.job, (Time(0), Time::NEVER));
        }
        let ids: Vec<_> = ended.iter().map(|stored| stored.job.id).collect();
        self.ledger.settle(&ids, &journal).await?;
        Ok(is_cut_short || ended.len() == JOBS_AT_ONCE)
    }

    pub async fn keep_settling(self: Arc<Self>) {
        let mut versions = self.engine.versions.clone();
        loop {
            versions.mark_unchanged();
            let mut outcome = Ok(true);
            while let Ok(true) = outcome {
                outcome = self.settle_some().await;
            }
            // The engine reports a database that fails, and bills stay right meanwhile.
            if outcome.is_ok() && versions.changed().await.is_err() {
                return;
            }
            tokio::time::sleep(SETTLE_EVERY).await;
        }
    }

    /// Calls `visit` for each job that matches. It stops after the page that reaches jobs submitted at `until`.
    async fn each_job(&self, mut filter: Filter, until: Time, mut visit: impl FnMut(&Job)) -> Result<(), Failure> {
        loop {
            let page = self.engine.reader.jobs(&filter, JOBS_AT_ONCE).await?;
            for stored in &page {
                visit(&stored.job);
            }
            filter.after = page.last().filter(|last| last.job.spec.submitted < until).map(|last| last.job.id);
            if filter.after.is_none() {
                return Ok(());
            }
        }
    }

    /// Returns the usage in a period. Whole days come from the ledger, and so does today if the period `is_open`. For
    /// the other parts, every job has to be read.
    pub async fn accounts_for(&self, (from, to): (Time, Time), is_open: bool) -> Result<Accounts, Failure> {
        let days = from.0.div_ceil(DAY.0)..if is_open { to.0.div_ceil(DAY.0) } else { to.0 / DAY.0 };
        let [start, end] = [days.start, days.end.max(days.start)].map(|day| Time(day * DAY.0).min(to));

        let mut history = self.history.lock().await;
        let (ownership, _) = history.catch_up(&self.engine).await?;
        let owners = ownership.clone();
        let live = self.engine.read(move |state| {
            let cell = state.scheduler.cell();
            let mut journal = Journal::default();
            let started = cell.jobs().filter(|job| !job.attempts.is_empty());
            let seen = started.inspect(|job| journal.see_job(cell.layout(), &owners, job, (start, end)));
            let ids: BTreeSet<JobId> = seen.map(|job| job.id).collect();
            Ok((cell.layout().clone(), ids, journal))
        });
        let (layout, live, mut journal) = live.await?;
        let mut visit = |job: &Job, period| {
            if layout.knows(job) {
                journal.see_job(&layout, &ownership, job, period);
            }
        };
        let unsettled = Filter { only_unsettled: true, ..Filter::default() };
        let visit_unless_counted = |job: &Job| {
            if !live.contains(&job.id) {
                visit(job, (start, end));
            }
        };
        self.each_job(unsettled, end, visit_unless_counted).await?;
        let mut accounts = self.engine.reader.ledger(days).await?;
        drop(history);

        for (from, to) in [(from, start), (end, to)].into_iter().filter(|(from, to)| from < to) {
            self.each_job(Filter { live_since: Some(from), ..Filter::default() }, to, |job| visit(job, (from, to)))
                .await?;
            // This is checked afterwards, since jobs may have expired during the read.
            if let Some(until) =
                self.engine.reader.expired_until(RetentionKind::Jobs).await?.filter(|&until| from < until)
            {
                refuse!(
                    Invalid,
                    "jobs that ended by {} have expired, and only their daily sums are left; give whole days in UTC",
                    timestamp(until)
                );
            }
        }
        accounts.extend(journal.accounts);
        Ok(Accounts { layout, ownership, accounts })
    }
}
