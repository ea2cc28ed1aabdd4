//! Which jobs to read, and a query that finds them without reading the others.

use std::collections::BTreeSet;

use allot_core::job::State;
use allot_core::{JobId, Time};

use crate::records::encode_name;
use crate::sql::{Statement, sql};

/// A scope with more names is so wide that its jobs are soon found without an index.
const MAX_PARTS: usize = 16;
/// The SQL condition for the jobs of a submission `s`. A job's id is its serial followed by 24 bits.
pub(crate) const MEMBERS: &str = "jobs.id BETWEEN s.serial * 16777216 AND s.serial * 16777216 + 16777215";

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
    /// Whether to match only jobs that have ended and are not yet in the ledger.
    pub only_unsettled: bool,
    pub states: Vec<State>,
    pub pending_only_if_held: bool,
    pub name: Option<String>,
    /// A pattern that its name must match, in which `*` stands for any text and `?` for any character.
    pub name_like: Option<String>,
    /// Text that the job's name, its user's name or the start of its command must contain, in upper or lower case.
    pub search: Option<String>,
    pub user: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    pub parent: Option<JobId>,
    pub within: Option<Scope>,
    /// A time before which the job must not have ended.
    pub live_since: Option<Time>,
    /// The paging cursor. Only jobs that come after this one in the listing order match.
    pub after: Option<JobId>,
    pub newest_first: bool,
}

/// A column of `submissions`, and the values that it may have.
type Choice<'a> = (&'static str, &'a [String]);

/// Which table a search goes through, in order, until it has enough.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OuterTable {
    Jobs,
    Submissions,
}

/// Adds a case-insensitive substring test. SQLite's `lower` knows only ASCII, so the other letters of `text` are folded
/// one by one.
fn push_contains(select: &mut Statement, column: &'static str, text: &str) {
    const MAX_LETTERS: usize = 32;
    let text: String = text.chars().flat_map(char::to_lowercase).collect();
    let letters: BTreeSet<_> =
        text.chars().filter(|letter| !letter.is_ascii() && letter.to_uppercase().len() == 1).collect();
    let letters = letters.iter().filter(|letter| letter.is_lowercase()).take(MAX_LETTERS);
    for _ in letters.clone() {
        select.push("replace(");
    }
    select.push("lower(").push(column).push(")");
    for letter in letters {
        select.push(", ").push_bind(letter.to_uppercase().to_string());
        select.push(", ").push_bind(letter.to_string()).push(")");
    }
    let escaped = escape_for_like(&text);
    select.push(" LIKE ").push_bind(&*format!("%{escaped}%")).push(" ESCAPE '!'");
}

fn escape_for_like(text: &str) -> String {
    text.replace('!', "!!").replace('%', "!%").replace('_', "!_")
}

impl Scope {
    /// Adds the condition that a submission `s` is within it.
    pub(crate) fn push_condition(&self, select: &mut Statement) {
        for (index, (column, names)) in self.choices().into_iter().enumerate() {
            select.push(if index == 0 { " AND (s." } else { " OR s." }).push(column).push(" || '' IN ");
            select.push_list(names.iter().map(String::as_str));
        }
        select.push(")");
    }

    fn choices(&self) -> Vec<Choice<'_>> {
        let user = std::slice::from_ref(&self.user);
        let all = [("user_name", user), ("workspace", &self.workspaces), ("allocation", &self.allocations)];
        all.into_iter().filter(|(_, names)| !names.is_empty()).collect()
    }
}

impl Filter {
    fn is_of_live_jobs(&self) -> bool {
        self.only_live || !self.states.is_empty() && self.states.iter().all(|state| !state.has_ended())
    }

    /// Whether the filter selects by id, so that its query cannot take long.
    pub(crate) fn is_lookup(&self) -> bool {
        self.id.is_some() || self.among.is_some() || self.only_unsettled
    }

    /// Returns the column and the value of each name condition, the most selective first.
    fn names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("name", &self.name),
            ("user_name", &self.user),
            ("workspace", &self.workspace),
            ("allocation", &self.allocation),
            ("queue", &self.queue),
        ];
        all.into_iter().filter_map(|(column, value)| Some((column, value.as_deref()?)))
    }

    fn has_indexed_name(&self) -> bool {
        self.name.is_some() || self.user.is_some() || self.workspace.is_some()
    }

    /// Chooses the table to scan. Returns `None` if the choice depends on how many jobs are live, since scanning them
    /// is quick only when they are few.
    pub(crate) fn outer_table(&self) -> Option<OuterTable> {
        let is_by_name =
            self.within.is_some() || self.search.is_some() || self.name_like.is_some() || self.names().next().is_some();
        if !is_by_name || self.is_lookup() || self.parent.is_some() {
            Some(OuterTable::Jobs)
        } else if self.is_of_live_jobs() {
            None
        } else {
            Some(OuterTable::Submissions)
        }
    }

    /// Splits the filter into searches that together find the same jobs. Each can follow one index in order.
    fn parts(&self, outer_table: OuterTable) -> Vec<(Filter, Vec<Choice<'_>>)> {
        let any_of = self.within.as_ref().map(Scope::choices).unwrap_or_default();
        let singles = any_of.iter().flat_map(|&(column, names)| names.chunks(1).map(move |name| vec![(column, name)]));
        let parts = match outer_table {
            OuterTable::Jobs if self.is_lookup() || self.parent.is_some() => Vec::new(),
            OuterTable::Jobs => {
                let part = |&state| (Filter { states: vec![state], ..self.clone() }, any_of.clone());
                BTreeSet::from_iter(&self.states).into_iter().map(part).collect()
            }
            OuterTable::Submissions if self.has_indexed_name() => Vec::new(),
            OuterTable::Submissions => singles.take(MAX_PARTS + 1).map(|single| (self.clone(), single)).collect(),
        };
        if (1..=MAX_PARTS).contains(&parts.len()) { parts } else { vec![(self.clone(), any_of)] }
    }

    fn direction(&self) -> &'static str {
        if self.newest_first { " DESC" } else { "" }
    }

    /// Adds the condition for the jobs of a submission `s`. It begins at the cursor, or each page of a large array would
    /// go through all the pages before it.
    fn push_members(&self, select: &mut Statement) {
        let Some(after) = self.after else {
            select.push(MEMBERS);
            return;
        };
        let push_cursor_or = |select: &mut Statement, bound| {
            select.push("CASE WHEN s.serial = ").push_bind(after.serial()).push(" THEN ").push_bind(after.0);
            select.push(" ELSE ").push(bound).push(" END");
        };
        let [first, last] = ["s.serial * 16777216", "s.serial * 16777216 + 16777215"];
        select.push("jobs.id BETWEEN ");
        if self.newest_first {
            push_cursor_or(select.push(first).push(" AND "), last);
        } else {
            push_cursor_or(select, first);
            select.push(" AND ").push(last);
        }
    }

    /// Adds the query from `FROM` to its end, with the order and the limit.
    fn push_search(&self, select: &mut Statement, outer_table: OuterTable, any_of: &[Choice], limit: i64) {
        // In SQLite, CROSS makes the first table the outer one.
        if outer_table == OuterTable::Submissions {
            select.push(" FROM submissions s CROSS JOIN jobs WHERE ");
            self.push_members(select);
            if let Some(after) = self.after {
                select.push(if self.newest_first { " AND s.serial <= " } else { " AND s.serial >= " });
                select.push_bind(after.serial());
            }
            if self.is_of_live_jobs() {
                select.push(" AND s.serial >= (SELECT min(id) FROM jobs WHERE ended_at IS NULL) / 16777216");
            }
        } else {
            select.push(" FROM jobs CROSS JOIN submissions s WHERE s.serial = jobs.serial");
        }
        self.push_conditions(select, outer_table, any_of);
        select.push(" ORDER BY ");
        if outer_table == OuterTable::Submissions {
            select.push("s.serial").push(self.direction()).push(", ");
        }
        select.push("id").push(self.direction()).push_limit(limit);
    }

    fn push_conditions(&self, select: &mut Statement, outer_table: OuterTable, any_of: &[Choice]) {
        if let Some(ids) = self.id.map(JobId::span) {
            // SQLite seeks by only one of two bounds on the same side, and would not choose the cursor.
            let (first, last) = match self.after {
                Some(after) if self.newest_first => (*ids.start(), after.min(*ids.end())),
                Some(after) => (after.max(*ids.start()), *ids.end()),
                None => ids.into_inner(),
            };
            select.push(" AND id BETWEEN ").push_bind(first.0).push(" AND ").push_bind(last.0);
        }
        if let Some(ids) = &self.among {
            // No job has id 0, and PostgreSQL takes no empty list.
            select.push(" AND id IN ").push_list(ids.iter().map(|id| id.0).chain([0]));
        }
        if let Some(pattern) = &self.name_like {
            let pattern = escape_for_like(pattern).replace('*', "%").replace('?', "_");
            select.push(" AND s.name LIKE ").push_bind(&*pattern).push(" ESCAPE '!'");
        }
        if let Some(text) = &self.search {
            push_contains(select.push(" AND ("), "s.name", text);
            push_contains(select.push(" OR "), "s.user_name", text);
            push_contains(select.push(" OR "), "s.command", text);
            select.push(")");
        }
        if self.only_unsettled {
            select.push(" AND id IN (SELECT id FROM unsettled)");
        }
        if self.is_of_live_jobs() {
            select.push(" AND ended_at IS NULL");
        }
        if !self.states.is_empty() {
            select.push(" AND state IN ").push_list(self.states.iter().map(encode_name));
        }
        if self.pending_only_if_held {
            // No text in a record can look like this, since its quotes are escaped.
            select.push(" AND (state <> ").push_bind(encode_name(&State::Pending));
            select.push(r#" OR jobs.job LIKE '%"held":true%')"#);
        }
        // SQLite cannot tell which index is best, so the others are hidden from it by an expression.
        for (index, (column, value)) in self.names().enumerate() {
            select.push(" AND s.").push(column).push(if index == 0 { " = " } else { " || '' = " }).push_bind(value);
        }
        if let Some(parent) = self.parent {
            // Children are younger than their master, which spares a walk through the older jobs.
            select.push(" AND s.parent = ").push_bind(parent.0).push(" AND id > ").push_bind(parent.0);
        }
        for (index, (column, names)) in any_of.iter().enumerate() {
            select.push(if index == 0 { " AND (s." } else { " OR s." }).push(column);
            select.push(if self.has_indexed_name() || any_of.len() > 1 { " || '' IN " } else { " IN " });
            select.push_list(names.iter().map(String::as_str)).push(if index + 1 == any_of.len() { ")" } else { "" });
        }
        if let Some(since) = self.live_since {
            select.push(" AND (ended_at IS NULL OR ended_at >= ").push_bind(since.0).push(")");
        }
        if let Some(after) = self.after {
            // The sum keeps SQLite from taking this for the bound of each submission's jobs.
            select.push(if outer_table == OuterTable::Submissions { " AND id + 0" } else { " AND id" });
            select.push(if self.newest_first { " < " } else { " > " }).push_bind(after.0);
        }
    }

    pub(crate) fn select(&self, outer_table: OuterTable, columns: &'static str, limit: i64) -> Statement {
        let mut select = sql("SELECT ");
        let parts = self.parts(outer_table);
        select.push(columns);
        if let (OuterTable::Jobs, [(whole, any_of)]) = (outer_table, &parts[..]) {
            whole.push_search(&mut select, outer_table, any_of, limit);
            return select;
        }
        // Ids come first, since indexes alone give those.
        select.push(" FROM jobs CROSS JOIN submissions s WHERE s.serial = jobs.serial AND id IN (");
        for (index, (part, any_of)) in parts.iter().enumerate() {
            select.push(if index == 0 { "" } else { " UNION ALL " }).push("SELECT id FROM (SELECT id");
            part.push_search(&mut select, outer_table, any_of, limit);
            select.push(") AS part");
        }
        select.push(") ORDER BY id").push(self.direction()).push_limit(limit);
        select
    }
}
