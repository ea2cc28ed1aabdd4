//! The route for bills and use.

use allot_api::status::timestamp;
use allot_api::usage::{UsageQuery, UsageRow};
use allot_api::value::{Grouping, Moment};
use allot_core::job::JobSpec;
use allot_core::layout::{Allocation, Layout, Term};
use allot_core::usage::{By, Usage};
use allot_core::{Refusal, Time, refuse};
use allot_store::Filter;
use axum::Json;
use axum::extract::State;

use super::App;
use super::error::Reply;
use super::extract::Params;
use crate::access::{Caller, Right};

const JOBS_AT_ONCE: usize = 2000;

/// No later than now, since what the future costs is not known.
fn period(query: &UsageQuery) -> Result<(Time, Time), Refusal> {
    let now = allot_lease::now();
    let to = query.to.as_deref().map(str::parse::<Moment>).transpose()?.map_or(now, |to| to.0.min(now));
    let month = timestamp(Time(to.0.saturating_sub(1))).strftime("%Y-%m-01").to_string();
    let from = query.from.as_deref().unwrap_or(&month).parse::<Moment>()?.0;
    if from >= to {
        refuse!(
            Invalid,
            "the period from {} to {} is empty; give a `from` that is past, and before `to`",
            timestamp(from),
            timestamp(to)
        );
    }
    Ok((from, to))
}

/// Sums up what was billed and used in a period, of all that the caller may see.
#[utoipa::path(get, path = "/usage", params(UsageQuery), responses((status = 200, body = Vec<UsageRow>)))]
pub async fn usage(State(app): App, caller: Caller, Params(query): Params<UsageQuery>) -> Reply<Vec<UsageRow>> {
    let (layout, (from, to)) = (caller.layout(), period(&query)?);
    let has_bill = |it: &Allocation| it.terms.iter().any(|term| caller.may(Right::SeeTerm(it, term)));
    let has_bills = layout.allocations.iter().any(has_bill) || caller.may(Right::Administer);
    let by = match query.by.as_deref().map(str::parse::<Grouping>).transpose()? {
        Some(by) if by.0.holds_capacity() && !has_bills => {
            refuse!(Forbidden, "user `{}` may see no bill; ask for use by `workspace` or by `user`", caller.name)
        }
        by => by.map_or(if has_bills { By::Allocation } else { By::Workspace }, |by| by.0),
    };
    let counts = |allocation: &Allocation, term: &Term, job: Option<&JobSpec>| {
        caller.may(Right::SeeTerm(allocation, term))
            || !by.holds_capacity() && job.is_some_and(|job| caller.may(Right::SeeOwnUse(job)))
    };
    let mut usage = Usage::new(layout, by, (from, to), &counts);
    // What is newer than the request has no place in its layout.
    let is_known = |queues: usize| queues <= layout.queues.len();
    if by.holds_capacity() {
        let see = |since, past: &Layout| _ = is_known(past.queues.len()).then(|| usage.see_layout(since, past));
        app.engine.reader.layouts(from, to, see).await?;
    }
    let mut filter = Filter { live_since: Some(from), ..Filter::default() };
    loop {
        let page = app.engine.reader.jobs(&filter, JOBS_AT_ONCE).await?;
        let known = page.iter().map(|stored| &stored.job).filter(|job| is_known(job.spec.queue.index() + 1));
        known.for_each(|job| usage.see_job(job));
        filter.after = page.last().filter(|last| last.job.spec.submitted < to).map(|last| last.job.id);
        if filter.after.is_none() {
            break;
        }
    }
    let rows = usage.finish();
    Ok(Json(
        rows.into_iter()
            .map(|(heading, tally)| UsageRow::new(by, [from, to].map(timestamp), heading, &tally))
            .collect(),
    ))
}
