//! Removing old jobs and their logs, a few at a time, so that no commit waits long.

use std::collections::BTreeSet;

use allot_core::{JobId, Time};

use crate::filter::MEMBERS;
use crate::sql::{Pool, Statement, sql};
use crate::{Reader, Result};

const JOBS_AT_ONCE: u64 = 50;
const ROWS_AT_ONCE: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum RetentionKind {
    Jobs,
    Logs,
}

impl RetentionKind {
    fn setting(self) -> &'static str {
        if self == RetentionKind::Jobs { "jobs_expired_until" } else { "logs_expired_until" }
    }

    fn note_expiry(self, until: Time) -> Statement {
        let later = "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value \
            WHERE CAST(settings.value AS BIGINT) < CAST(excluded.value AS BIGINT)";
        sql(later).bind(self.setting()).bind(until.0.to_string())
    }
}

impl Reader {
    /// Returns the time up to which jobs or logs have been removed. Nothing is missing for jobs that ended later.
    pub async fn expired_until(&self, kind: RetentionKind) -> Result<Option<Time>> {
        let select = sql("SELECT CAST(value AS BIGINT) FROM settings WHERE name = $1").bind(kind.setting());
        Ok(self.lookups.rows::<(i64,)>(select).await?.pop().map(|(until,)| Time(until as u64)))
    }
}

/// The queries that find and remove what is past its retention period.
#[derive(Clone)]
pub struct Expiry(pub(crate) Pool);

impl Expiry {
    /// Returns the next few jobs after `(at, id)` that ended before `before`, in the order in which they ended.
    pub async fn ended(&self, (at, id): (Time, JobId), before: Time) -> Result<Vec<(Time, JobId)>> {
        let select = "SELECT ended_at, id FROM jobs WHERE (ended_at, id) > ($1, $2) AND ended_at < $3 \
            ORDER BY ended_at, id LIMIT $4";
        let select = sql(select).bind(at.0).bind(id.0).bind(before.0).bind(JOBS_AT_ONCE);
        let rows: Vec<(i64, i64)> = self.0.rows(select).await?;
        Ok(rows.into_iter().map(|(at, id)| (Time(at as u64), JobId(id as u64))).collect())
    }

    /// Returns the submissions among `roots` whose jobs had all ended by `until`. A job is also kept until it is in the
    /// ledger, and while its application master may look for it.
    pub async fn due(&self, kind: RetentionKind, roots: &BTreeSet<JobId>, until: Time) -> Result<Vec<JobId>> {
        let mut select = sql("SELECT serial FROM submissions s WHERE serial IN ");
        select.push_list(roots.iter().map(|root| root.serial()).chain([0]));
        select.push(" AND NOT EXISTS (SELECT 1 FROM jobs WHERE ").push(MEMBERS);
        select.push(" AND (ended_at IS NULL OR ended_at > ").push_bind(until.0);
        if kind == RetentionKind::Jobs {
            select.push(" OR EXISTS (SELECT 1 FROM unsettled WHERE unsettled.id = jobs.id)))");
            select.push(" AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = s.parent AND (ended_at IS NULL");
        }
        select.push("))");
        let serials: Vec<(i64,)> = self.0.rows(select).await?;
        Ok(serials.into_iter().map(|(serial,)| JobId::from_serial(serial as u64)).collect())
    }

    pub async fn note_logs_removed(&self, until: Time) -> Result<()> {
        self.0.execute(RetentionKind::Logs.note_expiry(until)).await.map(drop)
    }

    /// Removes some jobs of `roots`, which all ended by `until`. A submission is removed with its last job, so a large
    /// array takes several calls.
    pub async fn remove_some_jobs(&self, roots: &[JobId], until: Time) -> Result<()> {
        let serials = || roots.iter().map(|root| root.serial());
        let mut jobs = sql("DELETE FROM jobs WHERE id IN (SELECT id FROM submissions s CROSS JOIN jobs WHERE ");
        jobs.push(MEMBERS)
            .push(" AND s.serial IN ")
            .push_list(serials())
            .push(" LIMIT ")
            .push_bind(ROWS_AT_ONCE)
            .push(")");
        let emptied = ["DELETE FROM secrets AS s", "DELETE FROM submissions AS s"].map(|start| {
            let mut delete = sql(start);
            delete.push(" WHERE serial IN ").push_list(serials());
            delete.push(" AND NOT EXISTS (SELECT 1 FROM jobs WHERE ").push(MEMBERS).push(")");
            delete
        });
        let statements = [RetentionKind::Jobs.note_expiry(until), jobs].into_iter().chain(emptied);
        self.0.together(statements.collect(), None).await.map(drop)
    }

    /// Removes some old events, and returns whether more may be left. The newest event stays, or SQLite would reuse its
    /// number.
    pub async fn remove_some_events(&self, before: Time) -> Result<bool> {
        let delete = "DELETE FROM events WHERE at < $1 AND sequence < (SELECT max(sequence) FROM events) \
            AND sequence IN (SELECT sequence FROM events ORDER BY sequence LIMIT $2)";
        Ok(self.0.execute(sql(delete).bind(before.0).bind(ROWS_AT_ONCE)).await? == ROWS_AT_ONCE)
    }
}
