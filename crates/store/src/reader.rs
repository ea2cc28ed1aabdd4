//! Reads of committed state. They run beside the writer and never hold it up.

use std::collections::BTreeMap;
use std::path::Path;

use allot_core::executor::Environment;
use allot_core::job::{Job, State};
use allot_core::{JobId, Time};
use serde_json::from_str;
use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{QueryBuilder, Sqlite, SqlitePool, query_as, query_scalar};

use crate::{Result, options};

/// Jobs that meet every condition that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A job, or an array's members.
    pub id: Option<JobId>,
    pub only_live: bool,
    pub states: Vec<State>,
    pub name: Option<String>,
    pub user: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    /// Only those past this one, in the order listed.
    pub after: Option<JobId>,
    pub newest_first: bool,
}

pub struct StoredJob {
    pub job: Job,
    pub request: String,
}

#[derive(Clone)]
pub struct Reader(SqlitePool);

fn bounds(id: JobId) -> (i64, i64) {
    (id.span().start().0 as i64, id.span().end().0 as i64)
}

impl Filter {
    fn select(&self, columns: &'static str) -> QueryBuilder<Sqlite> {
        let mut select = QueryBuilder::new("SELECT ");
        // CROSS makes `jobs` the outer table, which is already in order.
        select.push(columns).push(" FROM jobs CROSS JOIN submissions s WHERE s.serial = jobs.serial");
        if let Some((first, last)) = self.id.map(bounds) {
            select.push(" AND id BETWEEN ").push_bind(first).push(" AND ").push_bind(last);
        }
        if self.only_live || !self.states.is_empty() && self.states.iter().all(|state| !state.has_ended()) {
            select.push(" AND ended_at IS NULL");
        }
        if !self.states.is_empty() {
            let mut list = select.push(" AND state IN (").separated(", ");
            self.states.iter().for_each(|state| _ = list.push_bind(state.name()));
            select.push(")");
        }
        let equal = [
            ("name", &self.name),
            ("user_name", &self.user),
            ("workspace", &self.workspace),
            ("allocation", &self.allocation),
            ("queue", &self.queue),
        ];
        for (column, value) in equal.into_iter().filter_map(|(column, value)| Some((column, value.as_ref()?))) {
            select.push(" AND s.").push(column).push(" = ").push_bind(value);
        }
        if let Some(after) = self.after {
            select.push(if self.newest_first { " AND id < " } else { " AND id > " }).push_bind(after.0 as i64);
        }
        select.push(if self.newest_first { " ORDER BY id DESC" } else { " ORDER BY id" });
        select
    }
}

impl Reader {
    pub(crate) fn new(path: &Path) -> Reader {
        // No timers, so that an idle server sleeps.
        let pool = SqlitePoolOptions::new()
            .max_connections(4)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false);
        Reader(pool.connect_lazy_with(options(path).read_only(true)))
    }

    pub(crate) async fn close(&self) {
        self.0.close().await;
    }

    pub async fn jobs(&self, filter: &Filter, limit: usize) -> Result<Vec<StoredJob>> {
        let mut select = filter.select("job, spec, request");
        select.push(" LIMIT ").push_bind(limit as i64);
        let rows: Vec<(String, String, String)> = select.build_query_as().fetch_all(&self.0).await?;
        let stored = |(job, spec, request): (String, String, String)| {
            Ok(StoredJob { job: Job { spec: from_str(&spec)?, ..from_str(&job)? }, request })
        };
        rows.into_iter().map(stored).collect()
    }

    pub async fn ids(&self, filter: &Filter) -> Result<Vec<JobId>> {
        let ids: Vec<i64> = filter.select("id").build_query_scalar().fetch_all(&self.0).await?;
        Ok(ids.into_iter().map(|id| JobId(id as u64)).collect())
    }

    /// How many of the jobs that an id stands for are in each state. Empty for an unknown id.
    pub async fn states(&self, id: JobId) -> Result<BTreeMap<State, u64>> {
        let (first, last) = bounds(id);
        let select = query_as("SELECT state, count(*) FROM jobs WHERE id BETWEEN ? AND ? GROUP BY state");
        let rows: Vec<(String, i64)> = select.bind(first).bind(last).fetch_all(&self.0).await?;
        rows.into_iter().map(|(state, count)| Ok((serde_json::from_value(state.into())?, count as u64))).collect()
    }

    /// When the last of an array's members ended.
    pub async fn last_ending(&self, id: JobId) -> Result<Option<Time>> {
        let (first, last) = bounds(id);
        let select = query_scalar("SELECT max(ended_at) FROM jobs WHERE id BETWEEN ? AND ?");
        let at: Option<i64> = select.bind(first).bind(last).fetch_one(&self.0).await?;
        Ok(at.map(|at| Time(at as u64)))
    }

    /// A submission's request, with the environment that was taken out of it.
    pub async fn submission(&self, id: JobId) -> Result<(String, Environment)> {
        let select =
            query_as("SELECT request, stated, inherited FROM submissions JOIN secrets USING (serial) WHERE serial = ?");
        let (request, stated, inherited): (String, String, Option<String>) =
            select.bind(id.serial() as i64).fetch_one(&self.0).await?;
        Ok((
            request,
            Environment { stated: from_str(&stated)?, inherited: inherited.as_deref().map(from_str).transpose()? },
        ))
    }

    pub async fn submitted_with_key(&self, user: &str, key: &str) -> Result<Option<JobId>> {
        let select = query_scalar("SELECT serial FROM submissions WHERE user_name = ? AND idempotency_key = ?");
        let serial: Option<i64> = select.bind(user).bind(key).fetch_optional(&self.0).await?;
        Ok(serial.map(|serial| JobId::from_serial(serial as u64)))
    }
}
