//! The route for past jobs as a trace.

use std::io;

use allot_api::history::Trace;
use allot_api::job::JobDetails;
use allot_api::query::HistoryQuery;
use allot_api::value::Duration;
use allot_core::{Time, refuse};
use allot_store::Filter;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::App;
use super::error::ApiError;
use super::extract::Params;
use crate::access::{Caller, Right};

const JOBS_AT_ONCE: usize = 2000;
const MOST_JOBS: usize = 1_000_000;

/// The jobs that were submitted lately, as a trace that the simulator reads.
#[utoipa::path(get, path = "/history", params(HistoryQuery), responses((status = 200, body = String, content_type = "text/csv")))]
pub async fn history(
    State(app): App,
    caller: Caller,
    Params(query): Params<HistoryQuery>,
) -> Result<impl IntoResponse, ApiError> {
    caller.must(Right::Administer)?;
    let Duration(last) = query.last.as_deref().unwrap_or("30d").parse()?;
    let now = allot_executor::now();
    let layout = caller.layout();
    let since = Time(now.0.saturating_sub(last.0));
    let mut filter = Filter { live_since: Some(since), ..Filter::default() };
    let mut trace = Trace::new().map_err(io::Error::from)?;
    let mut seen = 0;
    // The members of an array share their details, which are parsed once.
    let mut details_root = None;
    let mut details = JobDetails::default();
    while seen < MOST_JOBS {
        let page = app.engine.reader.jobs(&filter, JOBS_AT_ONCE).await?;
        seen += page.len();
        // A job that is newer than the request may name a queue or a node that this layout lacks.
        for stored in page.iter().filter(|stored| stored.job.spec.submitted >= since && layout.knows(&stored.job)) {
            if details_root != Some(stored.job.id.root()) {
                details_root = Some(stored.job.id.root());
                details = stored.request.details().unwrap_or_default();
            }
            trace.add(&stored.job, &details, layout, now).map_err(io::Error::from)?;
        }
        filter.after = page.last().map(|last| last.job.id);
        if page.is_empty() {
            return Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], trace.finish().map_err(io::Error::from)?));
        }
    }
    refuse!(Invalid, "there are over {MOST_JOBS} jobs in the last {last}; take a shorter period")
}
