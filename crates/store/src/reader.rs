//! Reads of committed state. They run beside the writer and never hold it up.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::job::Environment;
use allot_core::job::{Ending, Job, JobSpec, State};
use allot_core::{JobId, Time};

use crate::filter::OuterTable;
use crate::records::{decode, decode_name};
use crate::sql::{Pool, Row, Statement, sql};
use crate::{Filter, Result, StoredRequest};

const MANY_LIVE: u64 = 1000;
const LARGE_BYTES_IN_A_PAGE: usize = 4 << 20;

pub struct StoredJob {
    pub job: Job,
    pub request: StoredRequest,
    /// Why the job's row cannot be read. Such a job is shown as failed.
    pub read_error: Option<String>,
}

impl StoredJob {
    fn unreadable(id: JobId, spec: Arc<JobSpec>, request: StoredRequest, error: serde_json::Error) -> StoredJob {
        let read_error = Some(format!("its stored record cannot be read ({error})"));
        let ending = Some(Ending { at: spec.submitted, state: State::Failed, cause: read_error.clone() }.into());
        StoredJob { job: Job { id, spec, ending, ..Job::default() }, request, read_error }
    }
}

#[derive(Clone)]
pub struct Reader {
    pub(crate) lookups: Pool,
    /// A separate pool, so that no lookup waits behind a search through all jobs.
    pub(crate) searches: Pool,
}

fn members(id: JobId, text: &'static str) -> Statement {
    sql(text).bind(id.span().start().0).bind(id.span().end().0)
}

impl Reader {
    async fn find<T: Row>(&self, filter: &Filter, columns: &'static str, limit: i64) -> Result<Vec<T>> {
        let pool = if filter.is_lookup() { &self.lookups } else { &self.searches };
        let many_live = sql("SELECT id FROM jobs WHERE ended_at IS NULL LIMIT 1 OFFSET $1").bind(MANY_LIVE);
        let outer_table = match filter.outer_table() {
            Some(outer_table) => outer_table,
            None if pool.rows::<(i64,)>(many_live).await?.is_empty() => OuterTable::Jobs,
            None => OuterTable::Submissions,
        };
        pool.rows(filter.select(outer_table, columns, limit)).await
    }

    /// Returns up to `limit` jobs. It returns fewer if they are large, so only an empty list shows that no more match.
    pub async fn jobs(&self, filter: &Filter, limit: usize) -> Result<Vec<StoredJob>> {
        Ok(self.page(filter, limit).await?.0)
    }

    /// Returns the same jobs as [`Reader::jobs`], and whether the page was cut short because of its size.
    pub async fn page(&self, filter: &Filter, limit: usize) -> Result<(Vec<StoredJob>, bool)> {
        // Large values are read separately, so that an array's members share one copy and the page can stop at its size
        // limit.
        let columns = "id, CASE WHEN octet_length(job) < 8192 THEN job END, \
            CASE WHEN octet_length(spec) + octet_length(request) < 8192 THEN spec END, \
            CASE WHEN octet_length(spec) + octet_length(request) < 8192 THEN request END, user_name, workspace";
        type Found = (i64, Option<String>, Option<String>, Option<String>, String, String);
        let mut page: Vec<StoredJob> = Vec::new();
        let mut large_bytes = 0;
        for (id, job, spec, request, user, workspace) in self.find::<Found>(filter, columns, limit as i64).await? {
            if large_bytes > LARGE_BYTES_IN_A_PAGE {
                return Ok((page, true));
            }
            let id = JobId(id as u64);
            let sibling = page.last().filter(|last| last.job.id.root() == id.root() && last.read_error.is_none());
            let (spec, request) = match (sibling, spec.zip(request)) {
                (Some(last), _) => (Ok(last.job.spec.clone()), last.request.clone()),
                (None, Some((spec, request))) => (decode(&spec), StoredRequest(request.into())),
                (None, None) => {
                    let select = sql("SELECT spec, request FROM submissions WHERE serial = $1").bind(id.serial());
                    // The submission may have expired since the first query.
                    let Some((spec, request)) = self.lookups.rows::<(String, String)>(select).await?.pop() else {
                        continue;
                    };
                    large_bytes += spec.len() + request.len();
                    (decode(&spec), StoredRequest(request.into()))
                }
            };
            let job = match job {
                Some(job) => job,
                None => {
                    let select = sql("SELECT job FROM jobs WHERE id = $1").bind(id.0);
                    let Some((job,)) = self.lookups.rows::<(String,)>(select).await?.pop() else { continue };
                    large_bytes += job.len();
                    job
                }
            };
            page.push(match (spec, decode(&job)) {
                (Ok(mut spec), Ok(job)) => {
                    // Format 1 has no program.
                    if spec.program == 0 {
                        let program = allot_core::runs::program(&spec.user, &spec.name);
                        spec = Arc::new(JobSpec { program, ..JobSpec::clone(&spec) });
                    }
                    StoredJob { job: Job { spec, ..job }, request, read_error: None }
                }
                (Ok(spec), Err(error)) => StoredJob::unreadable(id, spec, request, error),
                (Err(error), _) => {
                    StoredJob::unreadable(id, JobSpec { user, workspace, ..JobSpec::default() }.into(), request, error)
                }
            });
        }
        Ok((page, false))
    }

    pub async fn ids(&self, filter: &Filter) -> Result<Vec<JobId>> {
        let ids: Vec<(i64,)> = self.find(filter, "id", i64::MAX).await?;
        Ok(ids.into_iter().map(|(id,)| JobId(id as u64)).collect())
    }

    /// Counts the jobs that an id stands for, by state. The map is empty for an unknown id.
    pub async fn states(&self, id: JobId) -> Result<BTreeMap<State, u64>> {
        let select = members(id, "SELECT state, count(*) FROM jobs WHERE id BETWEEN $1 AND $2 GROUP BY state");
        let rows: Vec<(String, i64)> = self.lookups.rows(select).await?;
        rows.into_iter().map(|(state, count)| Ok((decode_name(state)?, count as u64))).collect()
    }

    /// Returns when the last of an array's members ended.
    pub async fn last_ending(&self, id: JobId) -> Result<Option<Time>> {
        let select = members(id, "SELECT max(ended_at) FROM jobs WHERE id BETWEEN $1 AND $2");
        let (at,): (Option<i64>,) = self.lookups.row(select).await?;
        Ok(at.map(|at| Time(at as u64)))
    }

    /// Returns a submission's request, and the environment that was taken out of it.
    pub async fn submission(&self, id: JobId) -> Result<(StoredRequest, Environment)> {
        let select =
            sql("SELECT request, stated, inherited FROM submissions JOIN secrets USING (serial) WHERE serial = $1");
        let (request, stated, inherited): (String, String, Option<String>) =
            self.lookups.row(select.bind(id.serial())).await?;
        let environment =
            Environment { stated: decode(&stated)?, inherited: inherited.as_deref().map(decode).transpose()? };
        Ok((StoredRequest(request.into()), environment))
    }

    /// Returns the last submission whose serial is no higher than this id's.
    pub async fn submission_up_to(&self, id: JobId) -> Result<Option<(JobId, StoredRequest)>> {
        let select = sql("SELECT serial, request FROM submissions WHERE serial <= $1 ORDER BY serial DESC LIMIT 1");
        let mut rows: Vec<(i64, String)> = self.lookups.rows(select.bind(id.serial())).await?;
        Ok(rows.pop().map(|(serial, request)| (JobId::from_serial(serial as u64), StoredRequest(request.into()))))
    }

    /// Returns the resubmissions of a job or an array, newest first.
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
