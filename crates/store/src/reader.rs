//! Reads of committed state. They run beside the writer and never hold it up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_core::cell::Change;
use allot_core::executor::Environment;
use allot_core::job::{Job, State};
use allot_core::layout::Layout;
use allot_core::{JobId, Time};
use serde_json::from_str;

use crate::Result;
use crate::sql::{Pool, Statement, sql};

/// Jobs that are this user's, or in any of these workspaces or allocations.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub user: String,
    pub workspaces: Vec<String>,
    pub allocations: Vec<String>,
}

/// Jobs that meet every condition that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A job, or an array's members.
    pub id: Option<JobId>,
    pub among: Option<Vec<JobId>>,
    pub only_live: bool,
    /// Only those that have ended, and are not yet in the ledger.
    pub only_unsettled: bool,
    pub states: Vec<State>,
    pub name: Option<String>,
    /// A part of its name or its user's, in any case.
    pub search: Option<String>,
    pub user: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    pub parent: Option<JobId>,
    pub within: Option<Scope>,
    /// Only those that had not ended before this.
    pub live_since: Option<Time>,
    /// Only those past this one, in the order listed.
    pub after: Option<JobId>,
    pub newest_first: bool,
}

pub struct StoredJob {
    pub job: Job,
    pub request: String,
}

#[derive(Clone)]
pub struct Reader(pub(crate) Pool);

fn members(id: JobId, text: &'static str) -> Statement {
    sql(text).bind(id.span().start().0).bind(id.span().end().0)
}

/// SQLite's `lower` knows only ASCII, so the other letters of `text` are folded one by one.
fn push_contains(select: &mut Statement, column: &'static str, text: &str) {
    const MOST_LETTERS: usize = 32;
    let text = String::from_iter(text.chars().flat_map(char::to_lowercase));
    let letters = BTreeSet::from_iter(text.chars().filter(|it| !it.is_ascii() && it.to_uppercase().len() == 1));
    let letters = letters.iter().filter(|it| it.is_lowercase()).take(MOST_LETTERS);
    letters.clone().for_each(|_| _ = select.push("replace("));
    select.push("lower(").push(column).push(")");
    for letter in letters {
        select.push(", ").push_bind(letter.to_uppercase().to_string());
        select.push(", ").push_bind(letter.to_string()).push(")");
    }
    let escaped = text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
    select.push(" LIKE ").push_bind(&*format!("%{escaped}%")).push(" ESCAPE '!'");
}

impl Filter {
    fn select(&self, columns: &'static str) -> Statement {
        let mut select = sql("SELECT ");
        // In SQLite, CROSS makes `jobs` the outer table, which is already in order.
        select.push(columns).push(" FROM jobs CROSS JOIN submissions s WHERE s.serial = jobs.serial");
        if let Some(ids) = self.id.map(JobId::span) {
            select.push(" AND id BETWEEN ").push_bind(ids.start().0).push(" AND ").push_bind(ids.end().0);
        }
        if let Some(ids) = &self.among {
            // No job has id 0, and PostgreSQL takes no empty list.
            select.push(" AND id IN ").push_list(ids.iter().map(|id| id.0).chain([0]));
        }
        if let Some(text) = &self.search {
            push_contains(select.push(" AND ("), "s.name", text);
            push_contains(select.push(" OR "), "s.user_name", text);
            select.push(")");
        }
        if self.only_unsettled {
            select.push(" AND id IN (SELECT id FROM unsettled)");
        }
        if self.only_live || !self.states.is_empty() && self.states.iter().all(|state| !state.has_ended()) {
            select.push(" AND ended_at IS NULL");
        }
        if !self.states.is_empty() {
            select.push(" AND state IN ").push_list(self.states.iter().map(|state| state.name()));
        }
        let equal = [
            ("name", &self.name),
            ("user_name", &self.user),
            ("workspace", &self.workspace),
            ("allocation", &self.allocation),
            ("queue", &self.queue),
        ];
        for (column, value) in equal.into_iter().filter_map(|(column, value)| Some((column, value.as_deref()?))) {
            select.push(" AND s.").push(column).push(" = ").push_bind(value);
        }
        if let Some(parent) = self.parent {
            // Children are younger than their master, which spares a walk through the older jobs.
            select.push(" AND s.parent = ").push_bind(parent.0).push(" AND id > ").push_bind(parent.0);
        }
        if let Some(Scope { user, workspaces, allocations }) = &self.within {
            select.push(" AND (s.user_name = ").push_bind(&**user);
            for (column, names) in [("workspace", workspaces), ("allocation", allocations)] {
                if !names.is_empty() {
                    select.push(" OR s.").push(column).push(" IN ").push_list(names.iter().map(String::as_str));
                }
            }
            select.push(")");
        }
        if let Some(since) = self.live_since {
            select.push(" AND (ended_at IS NULL OR ended_at >= ").push_bind(since.0).push(")");
        }
        if let Some(after) = self.after {
            select.push(if self.newest_first { " AND id < " } else { " AND id > " }).push_bind(after.0);
        }
        select.push(if self.newest_first { " ORDER BY id DESC" } else { " ORDER BY id" });
        select
    }
}

impl Reader {
    pub async fn jobs(&self, filter: &Filter, limit: usize) -> Result<Vec<StoredJob>> {
        let mut select = filter.select("job, spec, request");
        select.push(" LIMIT ").push_bind(limit as i64);
        let rows: Vec<(String, String, String)> = self.0.rows(select).await?;
        let stored = |(job, spec, request): (String, String, String)| {
            Ok(StoredJob { job: Job { spec: from_str(&spec)?, ..from_str(&job)? }, request })
        };
        rows.into_iter().map(stored).collect()
    }

    pub async fn ids(&self, filter: &Filter) -> Result<Vec<JobId>> {
        let ids: Vec<(i64,)> = self.0.rows(filter.select("id")).await?;
        Ok(ids.into_iter().map(|(id,)| JobId(id as u64)).collect())
    }

    /// How many of the jobs that an id stands for are in each state. Empty for an unknown id.
    pub async fn states(&self, id: JobId) -> Result<BTreeMap<State, u64>> {
        let select = members(id, "SELECT state, count(*) FROM jobs WHERE id BETWEEN $1 AND $2 GROUP BY state");
        let rows: Vec<(String, i64)> = self.0.rows(select).await?;
        rows.into_iter().map(|(state, count)| Ok((serde_json::from_value(state.into())?, count as u64))).collect()
    }

    /// When the last of an array's members ended.
    pub async fn last_ending(&self, id: JobId) -> Result<Option<Time>> {
        let select = members(id, "SELECT max(ended_at) FROM jobs WHERE id BETWEEN $1 AND $2");
        let (at,): (Option<i64>,) = self.0.row(select).await?;
        Ok(at.map(|at| Time(at as u64)))
    }

    /// The number and the moment of each layout that came after the one with this number.
    pub async fn layouts_after(&self, number: u64) -> Result<Vec<(u64, Time)>> {
        let all = r#"SELECT sequence, at FROM history WHERE substr(change, 1, 10) = '{"layout":' AND sequence > $1
            ORDER BY sequence"#;
        let all: Vec<(i64, i64)> = self.0.rows(sql(all).bind(number)).await?;
        Ok(all.into_iter().map(|(number, at)| (number as u64, Time(at as u64))).collect())
    }

    pub async fn layout(&self, number: u64) -> Result<Option<Arc<Layout>>> {
        let (text,): (String,) = self.0.row(sql("SELECT change FROM history WHERE sequence = $1").bind(number)).await?;
        Ok(if let Change::Layout(layout) = from_str(&text)? { Some(layout) } else { None })
    }

    /// A submission's request, with the environment that was taken out of it.
    pub async fn submission(&self, id: JobId) -> Result<(String, Environment)> {
        let select =
            sql("SELECT request, stated, inherited FROM submissions JOIN secrets USING (serial) WHERE serial = $1");
        let (request, stated, inherited): (String, String, Option<String>) =
            self.0.row(select.bind(id.serial())).await?;
        Ok((
            request,
            Environment { stated: from_str(&stated)?, inherited: inherited.as_deref().map(from_str).transpose()? },
        ))
    }

    pub async fn submitted_with_key(&self, user: &str, key: &str) -> Result<Option<JobId>> {
        let select = sql("SELECT serial FROM submissions WHERE user_name = $1 AND idempotency_key = $2");
        let mut serials: Vec<(i64,)> = self.0.rows(select.bind(user).bind(key)).await?;
        Ok(serials.pop().map(|(serial,)| JobId::from_serial(serial as u64)))
    }

    /// Whether this is the hash of the administrator token of another server on the database.
    pub async fn is_shared_token(&self, hash: &str) -> Result<bool> {
        let select = sql("SELECT server FROM server_tokens WHERE hash = $1").bind(hash);
        Ok(matches!(self.0, Pool::Postgres(_)) && !self.0.rows::<(String,)>(select).await?.is_empty())
    }
}
