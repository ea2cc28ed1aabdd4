//! What the server keeps beside the cell, and the record of who changed what.

use std::collections::BTreeMap;

use allot_api::job::{Environment, JobDetails};
use allot_core::{JobId, Span, Time};

use crate::sql::{Connection, sql};
use crate::{Reader, Result, Store, StoredRequest};

/// The kind of record that gives, for a job's id, the attempt whose standard input has ended.
pub const ENDED_INPUT: &str = "ended_input";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditEntry {
    pub at: Time,
    pub user: String,
    pub what: String,
}

/// The parts of a submission that are stored but not kept in the cell.
pub struct Submitted {
    pub request: StoredRequest,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
    pub(crate) command: String,
    pub(crate) notifies: bool,
    pub(crate) snapshot: Option<String>,
    pub(crate) detach_timeout: Option<Span>,
}

impl Submitted {
    pub fn new(
        request: StoredRequest,
        details: &JobDetails,
        environment: Environment,
        idempotency_key: Option<String>,
    ) -> Submitted {
        const SEARCHED_CHARS: usize = 200;
        let command = details.argv.iter().flat_map(|word| word.chars().chain([' '])).take(SEARCHED_CHARS).collect();
        Submitted {
            request,
            environment,
            idempotency_key,
            command,
            notifies: !details.notify.is_empty(),
            snapshot: details.snapshot.clone(),
            detach_timeout: details.longest_detachment(),
        }
    }
}

/// What goes into the next commit, beside the cell's own changes.
#[derive(Default)]
pub struct PendingRecords {
    /// Records by their kind and name. `None` removes a record.
    pub records: BTreeMap<(&'static str, String), Option<String>>,
    pub audit_entries: Vec<AuditEntry>,
    pub settings: BTreeMap<&'static str, String>,
    /// What the cell does not keep of the jobs that it has accepted.
    pub submitted: BTreeMap<JobId, Submitted>,
    /// The new requests of jobs that have been updated.
    pub updated: BTreeMap<JobId, StoredRequest>,
}

impl PendingRecords {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.audit_entries.is_empty() && self.settings.is_empty()
    }

    pub(crate) async fn write(&self, connection: &mut Connection) -> Result<()> {
        for ((kind, name), value) in &self.records {
            let statement = match value {
                Some(value) => {
                    sql("INSERT INTO records VALUES ($2, $3, $1) ON CONFLICT (kind, name) DO UPDATE SET value = $1")
                        .bind(value.clone())
                }
                None => sql("DELETE FROM records WHERE kind = $1 AND name = $2"),
            };
            connection.execute(statement.bind(*kind).bind(&**name)).await?;
        }
        for (id, request) in &self.updated {
            let update = sql("UPDATE submissions SET request = $1 WHERE serial = $2");
            connection.execute(update.bind(request.0.to_string()).bind(id.serial())).await?;
        }
        for (&name, value) in &self.settings {
            let put = sql("INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2");
            connection.execute(put.bind(name).bind(value.clone())).await?;
        }
        let row = |index: usize| {
            let AuditEntry { at, user, what } = &self.audit_entries[index];
            [at.0.into(), user.as_str().into(), what.as_str().into()]
        };
        connection
            .insert(("INSERT INTO audit (at, user_name, deed) VALUES", ""), (0..self.audit_entries.len()).map(row))
            .await
    }
}

impl Store {
    /// Returns the name and the JSON of every record of one kind.
    pub async fn records(&mut self, kind: &str) -> Result<Vec<(String, String)>> {
        self.rows(sql("SELECT name, value FROM records WHERE kind = $1").bind(kind)).await
    }
}

impl Reader {
    /// Returns the jobs that need a client attached and have not ended, each with how long it may be without one, and its
    /// record of [`ENDED_INPUT`].
    pub async fn jobs_with_clients(&self) -> Result<Vec<(JobId, Span, Option<u32>)>> {
        let mut select = sql("SELECT serial, detach_timeout, (SELECT value FROM records WHERE kind = $1 AND \
            name = CAST(s.serial AS TEXT)) FROM submissions s WHERE detach_timeout IS NOT NULL")
        .bind(ENDED_INPUT);
        select
            .push(" AND EXISTS (SELECT 1 FROM jobs WHERE ended_at IS NULL AND ")
            .push(crate::filter::MEMBERS)
            .push(")");
        let rows: Vec<(i64, i64, Option<String>)> = self.searches.rows(select).await?;
        let jobs = rows.into_iter().map(|(serial, span, attempt)| {
            (JobId::from_serial(serial as u64), Span(span as u64), attempt.and_then(|attempt| attempt.parse().ok()))
        });
        Ok(jobs.collect())
    }

    /// Returns audit entries with their sequence numbers, newest first.
    pub async fn audit_entries(
        &self,
        user: Option<&str>,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<(u64, AuditEntry)>> {
        let mut select = sql("SELECT sequence, at, user_name, deed FROM audit WHERE sequence < $1")
            .bind(before.unwrap_or(u64::MAX).min(i64::MAX as u64));
        if let Some(user) = user {
            select.push(" AND user_name = ").push_bind(user);
        }
        select.push(" ORDER BY sequence DESC LIMIT ").push_bind(limit as u64);
        let rows: Vec<(i64, i64, String, String)> = self.searches.rows(select).await?;
        Ok(rows
            .into_iter()
            .map(|(number, at, user, what)| (number as u64, AuditEntry { at: Time(at as u64), user, what }))
            .collect())
    }
}
