//! Daily sums of what ended jobs have held, so that a bill need not read the jobs.

use allot_core::usage::{Account, Journal, Use};
use allot_core::{JobId, QueueId};

use crate::sql::{Pool, Value, inserts, sql};
use crate::{Reader, Result};

#[derive(Clone)]
pub struct Ledger(pub(crate) Pool);

impl Ledger {
    /// Adds the journal of these jobs, unless any of them is in the ledger already. Returns whether it did.
    pub async fn settle(&self, jobs: &[JobId], journal: &Journal) -> Result<bool> {
        let mut take = sql("DELETE FROM unsettled WHERE id IN ");
        take.push_list(jobs.iter().map(|job| job.0));
        let add = "ON CONFLICT (day, queue, term, workspace, user_name) DO UPDATE SET gpu = ledger.gpu + excluded.gpu, \
            cpu = ledger.cpu + excluded.cpu, borrowed = ledger.borrowed + excluded.borrowed, \
            lost = ledger.lost + excluded.lost, occupied = ledger.occupied + excluded.occupied, \
            lent = ledger.lent + excluded.lent, wasted = ledger.wasted + excluded.wasted";
        let row = |(account, used): (&Account, &Use)| -> [Value; 12] {
            // One day's use of the largest allowed cluster fits in 64 bits.
            let amounts = [used.gpu, used.cpu, used.borrowed, used.lost, used.occupied, used.lent, used.wasted];
            let [gpu, cpu, borrowed, lost, occupied, lent, wasted] = amounts.map(|amount| (amount as u64).into());
            let day = account.day.into();
            let queue = account.queue.0.into();
            let term = (account.term as u64).into();
            [
                day,
                queue,
                term,
                (*account.workspace).into(),
                (*account.user).into(),
                gpu,
                cpu,
                borrowed,
                lost,
                occupied,
                lent,
                wasted,
            ]
        };
        let additions = inserts(("INSERT INTO ledger VALUES", add), journal.accounts.iter().map(row));
        let statements = [take].into_iter().chain(additions).collect();
        self.0.together(statements, Some(jobs.len() as u64)).await
    }
}

impl Reader {
    pub async fn is_in_ledger(&self, user: &str) -> Result<bool> {
        let select = sql("SELECT day FROM ledger WHERE user_name = $1 LIMIT 1").bind(user);
        Ok(!self.searches.rows::<(i64,)>(select).await?.is_empty())
    }

    pub async fn ledger(&self, days: std::ops::Range<u64>) -> Result<Vec<(Account, Use)>> {
        type Row = (i64, i64, i64, String, String, i64, i64, i64, i64, i64, i64, i64);
        let select = sql("SELECT * FROM ledger WHERE day >= $1 AND day < $2").bind(days.start).bind(days.end);
        let entry = |(day, queue, term, workspace, user, gpu, cpu, borrowed, lost, occupied, lent, wasted): Row| {
            let [gpu, cpu, borrowed, lost, occupied, lent, wasted] =
                [gpu, cpu, borrowed, lost, occupied, lent, wasted].map(|amount| amount as u128);
            let account =
                Account { day: day as u64, queue: QueueId(queue as u32), term: term as usize, workspace, user };
            (account, Use { gpu, cpu, borrowed, lost, wasted, occupied, lent })
        };
        Ok(self.searches.rows(select).await?.into_iter().map(entry).collect())
    }
}
