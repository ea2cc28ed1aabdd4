//! Reads of committed state. They run beside the writer and never hold it up.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_core::cell::Change;
use allot_core::executor::Environment;
use allot_core::job::{Job, State};
use allot_core::layout::Layout;
use allot_core::{JobId, Time};
use serde_json::from_str;

use crate::filter::Outset;
use crate::sql::{Pool, Row, Statement, sql};
use crate::{Filter, Result};

const MANY_LIVE: u64 = 1000;

pub struct StoredJob {
    pub job: Job,
    pub request: String,
}

#[derive(Clone)]
pub struct Reader {
    pub(crate) lookups: Pool,
    /// Apart, so that no lookup waits behind a search through all jobs.
    pub(crate) searches: Pool,
}

fn members(id: JobId, text: &'static str) -> Statement {
    sql(text).bind(id.span().start().0).bind(id.span().end().0)
}

impl Reader {
    async fn find<T: Row>(&self, filter: &Filter, columns: &'static str, limit: i64) -> Result<Vec<T>> {
        let pool = if filter.is_lookup() { &self.lookups } else { &self.searches };
        let many_live = sql("SELECT id FROM jobs WHERE ended_at IS NULL LIMIT 1 OFFSET $1").bind(MANY_LIVE);
        let outset = match filter.outset() {
            Some(outset) => outset,
            None if pool.rows::<(i64,)>(many_live).await?.is_empty() => Outset::Jobs,
            None => Outset::Submissions,
        };
        pool.rows(filter.select(outset, columns, limit)).await
    }

    pub async fn jobs(&self, filter: &Filter, limit: usize) -> Result<Vec<StoredJob>> {
        let rows = self.find(filter, "job, spec, request", limit as i64).await?;
        let stored = |(job, spec, request): (String, String, String)| {
            Ok(StoredJob { job: Job { spec: from_str(&spec)?, ..from_str(&job)? }, request })
        };
        rows.into_iter().map(stored).collect()
    }

    pub async fn ids(&self, filter: &Filter) -> Result<Vec<JobId>> {
        let ids: Vec<(i64,)> = self.find(filter, "id", i64::MAX).await?;
        Ok(ids.into_iter().map(|(id,)| JobId(id as u64)).collect())
    }

    /// How many of the jobs that an id stands for are in each state. Empty for an unknown id.
    pub async fn states(&self, id: JobId) -> Result<BTreeMap<State, u64>> {
        let select = members(id, "SELECT state, count(*) FROM jobs WHERE id BETWEEN $1 AND $2 GROUP BY state");
        let rows: Vec<(String, i64)> = self.lookups.rows(select).await?;
        rows.into_iter().map(|(state, count)| Ok((serde_json::from_value(state.into())?, count as u64))).collect()
    }

    /// When the last of an array's members ended.
    pub async fn last_ending(&self, id: JobId) -> Result<Option<Time>> {
        let select = members(id, "SELECT max(ended_at) FROM jobs WHERE id BETWEEN $1 AND $2");
        let (at,): (Option<i64>,) = self.lookups.row(select).await?;
        Ok(at.map(|at| Time(at as u64)))
    }

    /// The number and the moment of each layout that came after the one with this number.
    pub async fn layouts_after(&self, number: u64) -> Result<Vec<(u64, Time)>> {
        let all = r#"SELECT sequence, at FROM history WHERE substr(change, 1, 10) = '{"layout":' AND sequence > $1
            ORDER BY sequence"#;
        let all: Vec<(i64, i64)> = self.lookups.rows(sql(all).bind(number)).await?;
        Ok(all.into_iter().map(|(number, at)| (number as u64, Time(at as u64))).collect())
    }

    pub async fn layout(&self, number: u64) -> Result<Option<Arc<Layout>>> {
        let (text,): (String,) =
            self.lookups.row(sql("SELECT change FROM history WHERE sequence = $1").bind(number)).await?;
        Ok(if let Change::Layout(layout) = from_str(&text)? { Some(layout) } else { None })
    }

    /// A submission's request, with the environment that was taken out of it.
    pub async fn submission(&self, id: JobId) -> Result<(String, Environment)> {
        let select =
            sql("SELECT request, stated, inherited FROM submissions JOIN secrets USING (serial) WHERE serial = $1");
        let (request, stated, inherited): (String, String, Option<String>) =
            self.lookups.row(select.bind(id.serial())).await?;
        Ok((
            request,
            Environment { stated: from_str(&stated)?, inherited: inherited.as_deref().map(from_str).transpose()? },
        ))
    }

    /// The resubmissions of a job or an array, newest first.
    pub async fn copies(&self, original: JobId) -> Result<Vec<JobId>> {
        let select = sql("SELECT serial FROM submissions WHERE copy_of = $1 ORDER BY serial DESC");
        let serials: Vec<(i64,)> = self.lookups.rows(select.bind(original.serial())).await?;
        Ok(serials.into_iter().map(|(serial,)| JobId::from_serial(serial as u64)).collect())
    }

    pub async fn submitted_with_key(&self, user: &str, key: &str) -> Result<Option<JobId>> {
        let select = sql("SELECT serial FROM submissions WHERE user_name = $1 AND idempotency_key = $2");
        let mut serials: Vec<(i64,)> = self.lookups.rows(select.bind(user).bind(key)).await?;
        Ok(serials.pop().map(|(serial,)| JobId::from_serial(serial as u64)))
    }

    /// Whether this is the hash of the administrator token of another server on the database.
    pub async fn is_shared_token(&self, hash: &str) -> Result<bool> {
        let select = sql("SELECT server FROM server_tokens WHERE hash = $1").bind(hash);
        Ok(matches!(self.lookups, Pool::Postgres(_)) && !self.lookups.rows::<(String,)>(select).await?.is_empty())
    }
}
