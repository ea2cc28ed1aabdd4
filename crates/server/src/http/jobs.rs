//! Routes that list, show, wait for and control jobs.

use allot_api::control::{Cancelled, JobPatch};
use allot_api::limits;
use allot_api::query::{FreshnessQuery, JobFilter, PageQuery, WaitQuery};
use allot_api::selection::Selection;
use allot_api::status::JobStatus;
use allot_core::refuse;
use allot_store::Filter;
use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::header;
use axum::response::{AppendHeaders, IntoResponse};

use super::error::{ApiError, Reply};
use super::extract::{Body, Id, Params, page_size, wait_timeout};
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::engine::{Failure, Until};
use crate::services::forecasts::Freshness;

/// Adds estimates to the statuses as the query asks, and otherwise with the route's `default` freshness.
async fn estimate(
    (app, caller): (&AppState, &Caller),
    statuses: &mut [JobStatus],
    query: FreshnessQuery,
    default: Freshness,
) -> Result<(), Failure> {
    if query.estimate == Some(false) {
        return Ok(());
    }
    let freshness = query.quick.map_or(default, |quick| if quick { Freshness::Cached } else { Freshness::Fresh });
    app.forecasts.add_estimates(&caller.name, statuses, freshness).await
}

/// Builds the store's filter. A name that never existed is refused, since an empty list would hide the typo.
async fn filter(app: &AppState, caller: &Caller, query: JobFilter) -> Result<Filter, ApiError> {
    let engine = &app.engine;
    let layout = caller.layout();
    if let Some(name) = &query.workspace {
        caller.must(Right::SeeWorkspace(name))?;
    }
    caller.must_know(query.allocation.as_deref(), query.queue.as_deref())?;
    if let Some(Err(unknown)) = query.workspace.as_ref().map(|name| layout.workspace_named(name)) {
        // A deleted workspace's jobs can still be listed.
        let any = Filter { workspace: query.workspace.clone(), ..Filter::default() };
        engine.reader.jobs(&any, 1).await?.first().ok_or(unknown)?;
    }
    let named: Vec<&str> = query.state.iter().flat_map(|list| list.split(',')).collect();
    let states = named.iter().map(|&name| if name == "held" { "pending" } else { name }.parse());
    let states: Vec<_> = states.collect::<Result<_, _>>()?;
    let pending_only_if_held = named.contains(&"held") && !named.contains(&"pending");
    let parent = query.parent.as_deref().map(str::parse).transpose()?;
    if let Some(parent) = parent {
        app.jobs.job_for(caller, parent).await?;
    }
    if query.search.as_ref().is_some_and(|text| text.is_empty() || text.chars().count() > limits::NAME_CHARS) {
        refuse!(Invalid, "`search` takes 1 to {} characters; give a part of a name", limits::NAME_CHARS);
    }
    if query.name.as_ref().is_some_and(|name| name.chars().count() > limits::NAME_CHARS) {
        refuse!(Invalid, "no job's name has more than {} characters; give a shorter one", limits::NAME_CHARS);
    }
    let among = match query.node.map(|name| caller.node_named(layout, &name)).transpose()? {
        Some(node) => {
            Some(engine.read(move |state| Ok(state.scheduler.cell().jobs_on(node).into_iter().collect())).await?)
        }
        None => None,
    };
    Ok(Filter {
        among,
        search: query.search,
        parent: caller.master().or(parent),
        id: caller.sole_job().or(query.array.as_deref().map(str::parse).transpose()?),
        only_live: query.live.unwrap_or(false),
        name: query.name.clone().filter(|name| !name.contains(['*', '?'])),
        name_like: query.name.filter(|name| name.contains(['*', '?'])),
        user: query.user,
        workspace: query.workspace,
        allocation: query.allocation,
        queue: query.queue,
        states,
        live_since: query.since.map(|moment| moment.0),
        pending_only_if_held,
        within: caller.scope(true),
        ..Filter::default()
    })
}

/// Lists jobs, oldest first. A `Link` header with `rel="next"` leads to the next page.
#[utoipa::path(get, path = "/jobs", params(JobFilter, PageQuery, FreshnessQuery), responses((status = 200, body = Vec<JobStatus>)))]
pub async fn list(
    State(app): App,
    caller: Caller,
    Params(query): Params<JobFilter>,
    Params(page): Params<PageQuery>,
    Params(quick): Params<FreshnessQuery>,
    RawQuery(raw): RawQuery,
) -> Result<impl IntoResponse, ApiError> {
    let limit = page_size(page.limit, "jobs")?;
    let after = page.after.as_deref().map(str::parse).transpose()?;
    let filter =
        Filter { after, newest_first: page.newest_first.unwrap_or(false), ..filter(&app, &caller, query).await? };
    let (mut stored, is_cut_short) = app.engine.reader.page(&filter, limit + 1).await?;
    let found = stored.len();
    stored.truncate(limit);
    let mut statuses = app.jobs.describe(stored).await?;
    let mut bytes = 0;
    statuses.retain(|status| {
        let fits = bytes < limits::PAGE_BYTES;
        bytes += serde_json::to_vec(status).map_or(0, |json| json.len());
        fits
    });
    let next = statuses.last().filter(|_| is_cut_short || statuses.len() < found).map(|last| {
        let kept = raw.iter().flat_map(|raw| raw.split('&')).filter(|pair| !pair.starts_with("after="));
        let query: String = kept.map(|pair| format!("{pair}&")).collect();
        (header::LINK, format!("</api/v1/jobs?{query}after={}>; rel=\"next\"", last.facts.id))
    });
    estimate((&app, &caller), &mut statuses, quick, Freshness::Prompt).await?;
    Ok((AppendHeaders(next), Json(statuses)))
}

/// Shows a job, or sums up an array.
#[utoipa::path(get, path = "/jobs/{id}", params(("id" = String, Path), FreshnessQuery), responses((status = 200, body = JobStatus)))]
pub async fn show(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Params(quick): Params<FreshnessQuery>,
) -> Reply<JobStatus> {
    let mut status = match app.jobs.status_for(&caller, id).await {
        Err(Failure::Refused(unknown)) => match app.jobs.by_number(id).await? {
            member if member != id => app.jobs.status_for(&caller, member).await.or(Err(unknown))?,
            _ => return Err(unknown.into()),
        },
        status => status?,
    };
    estimate((&app, &caller), std::slice::from_mut(&mut status), quick, Freshness::Fresh).await?;
    Ok(Json(status))
}

/// Shows a job once it has ended or changed, or when the time is up.
#[utoipa::path(get, path = "/jobs/{id}/wait", params(("id" = String, Path), WaitQuery), responses((status = 200, body = JobStatus)))]
pub async fn wait(app: App, caller: Caller, Id(id): Id, Params(query): Params<WaitQuery>) -> Reply<JobStatus> {
    if caller.scope(true).is_some() {
        app.jobs.job_for(&caller, id).await?;
    }

    let until = query.revision.map_or(Until::Ended, Until::ChangedFrom);
    tokio::time::timeout(wait_timeout(query.timeout), app.engine.wait(id, until)).await.unwrap_or(Ok(()))?;
    Ok(Json(app.jobs.status_for(&caller.as_of(app.engine.view())?, id).await?))
}

/// Holds, releases, reprioritises or gives up a job, or changes its time limit, size, queue or dependencies.
///
/// `hold` and `priority` also take some of an array's members, as `47_5-9`. The reply then sums up the array.
#[utoipa::path(patch, path = "/jobs/{id}", params(("id" = String, Path), FreshnessQuery), request_body = JobPatch, responses((status = 200, body = JobStatus)))]
pub async fn update(
    app: App,
    caller: Caller,
    Id(selection): Id<Selection>,
    freshness: Params<FreshnessQuery>,
    Body(patch): Body<JobPatch>,
) -> Reply<JobStatus> {
    let id = selection.id;
    if selection.indices.is_some() && !patch.takes_ranges() {
        refuse!(Invalid, "only `hold` and `priority` take a range of members; name one member, or the whole array");
    }
    let stored = app.jobs.job_for(&caller, id).await?;
    let spec = stored.job.spec.clone();
    caller.must(if patch.hold == Some(true) { Right::ControlJob(&spec) } else { Right::AdvanceJob(&spec) })?;
    if let Some(changes) = patch.changes() {
        if patch.hold.is_some() || patch.give_up || patch.top {
            refuse!(Invalid, "`hold`, `top` and `give_up` go alone; change the other keys in a request of their own");
        }
        app.engine.update(&caller, &stored, id, changes).await?;
        return show(app, caller, Id(id), freshness).await;
    }
    match (patch.hold, patch.priority, patch.give_up) {
        (None, None, false) if patch.top => app.jobs.move_to_top(&caller, id).await?,
        _ if patch.top => refuse!(Invalid, "`top` goes alone; change the other keys in a request of their own"),
        (None, None, true) => app.jobs.give_up(&caller, id).await?,
        (Some(held), None, false) => app.jobs.hold(&caller, selection, held).await?,
        (None, Some(to), false) => app.jobs.prioritise(&caller, selection, to.0).await?,
        _ => refuse!(Invalid, "give one of `hold`, `priority` and `give_up`, or keys to change"),
    }
    show(app, caller, Id(id), freshness).await
}

/// Cancels a job. One that runs is `stopping` until it has gone; one that has ended stays as it is.
///
/// It also takes some of an array's members, as `47_5-9`. The reply then sums up the array.
#[utoipa::path(post, path = "/jobs/{id}/cancel", params(("id" = String, Path)), responses((status = 200, body = JobStatus)))]
pub async fn cancel(app: App, caller: Caller, Id(selection): Id<Selection>) -> Reply<JobStatus> {
    app.jobs.cancel(&caller, &selection).await?;
    show(app, caller, Id(selection.id), Params(FreshnessQuery::default())).await
}

/// Lists the jobs that would be cancelled with a job, since they wait for it to succeed.
#[utoipa::path(get, path = "/jobs/{id}/dependents", params(("id" = String, Path)), responses((status = 200, body = Vec<String>)))]
pub async fn dependents(app: App, caller: Caller, Id(id): Id) -> Reply<Vec<String>> {
    app.jobs.job_for(&caller, id).await?;
    let found = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let doomed = cell.doomed_by(&Vec::from_iter(cell.members(id).map(|job| job.id)));
        Ok(doomed.into_iter().filter(|&id| caller.knows_of(&cell[id])).map(|id| id.to_string()).collect())
    });
    Ok(Json(found.await?))
}

/// Stops a running job as an eviction would, and puts it back in line. That spends no retry.
#[utoipa::path(post, path = "/jobs/{id}/requeue", params(("id" = String, Path)), responses((status = 200, body = JobStatus)))]
pub async fn requeue(app: App, caller: Caller, Id(id): Id) -> Reply<JobStatus> {
    app.jobs.requeue(&caller, id).await?;
    Ok(Json(app.jobs.status_for(&caller, id).await?))
}

/// Cancels every job that matches, of those that the caller may. To cancel them all, pass `live=true`.
#[utoipa::path(post, path = "/jobs/cancel", params(JobFilter), responses((status = 200, body = Cancelled)))]
pub async fn cancel_matching(State(app): App, caller: Caller, Params(query): Params<JobFilter>) -> Reply<Cancelled> {
    if (JobFilter { live: query.live.filter(|&live| live), ..query.clone() }) == JobFilter::default() {
        refuse!(Invalid, "no filter is given; give one, or `live=true` to cancel every job");
    }
    let ids = app
        .engine
        .reader
        .ids(&Filter { only_live: true, within: caller.scope(false), ..filter(&app, &caller, query).await? })
        .await?;
    app.jobs.cancel_all(&caller, ids.clone()).await?;
    Ok(Json(Cancelled { ids: ids.iter().map(ToString::to_string).collect() }))
}
