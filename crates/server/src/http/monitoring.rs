//! Routes for the cluster's current state and its history.

use std::collections::BTreeSet;

use allot_api::map::{ClusterMap, MapQuery, NodeLoad};
use allot_api::overview::{Overview, RangeQuery, Series, SubjectQuery, Timeline};
use allot_api::status::JobStatus;
use allot_core::cell::Cell;
use allot_core::{AllocationId, JobId, QueueId, Refusal};
use allot_store::Filter;
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::error::{ApiError, Reply};
use super::extract::{Names, Params};
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::services::forecasts::Freshness;
use crate::services::monitor::Subject;

pub const METRICS: &str = "/metrics";
const LINE_SHOWN: usize = 50;
const RUNNING_SHOWN: usize = 12;

/// Returns the running jobs of a queue, and those of others that are on its GPUs.
fn running_in(cell: &Cell, queue: QueueId) -> [BTreeSet<JobId>; 2] {
    let (mut own, mut others) = (BTreeSet::new(), BTreeSet::new());
    let is_shared = cell.layout()[queue].kind == allot_core::layout::QueueKind::Shared;
    for node in cell.layout().node_ids() {
        for assignment in cell.assignments(node).iter().filter(|assignment| !assignment.is_claim()) {
            if assignment.queue == queue || cell[assignment.job].spec.queue == queue {
                own.insert(assignment.job);
            } else if !is_shared && cell.is_on_gpus_of(queue, node, assignment) {
                others.insert(assignment.job);
            }
        }
    }
    [own, others]
}

impl AppState {
    /// Describes jobs in the order given, and another team's only in outline.
    async fn statuses(&self, caller: &Caller, ids: Vec<JobId>) -> Result<Vec<JobStatus>, ApiError> {
        let mut stored =
            self.engine.reader.jobs(&Filter { among: Some(ids.clone()), ..Filter::default() }, LINE_SHOWN).await?;
        stored.retain(|row| caller.may(Right::SeeOutline(&row.job.spec)));
        stored.sort_by_key(|row| ids.iter().position(|&id| id == row.job.id));
        let visible: Vec<_> = stored.iter().map(|row| caller.may(Right::SeeJob(&row.job.spec))).collect();
        let statuses = self.jobs.describe(stored).await?.into_iter().zip(visible);
        Ok(statuses.map(|(status, is_visible)| if is_visible { status } else { status.outline() }).collect())
    }
}

fn subject(caller: &Caller, query: &SubjectQuery) -> Result<(AllocationId, Option<QueueId>), Refusal> {
    let allocation = caller.allocation_named(caller.layout(), &query.allocation)?;
    Ok((allocation, query.queue.as_deref().map(|name| caller.layout().queue_named(allocation, name)).transpose()?))
}

/// How each allocation and each of its queues stands.
#[utoipa::path(get, path = "/overview", responses((status = 200, body = Overview)))]
pub async fn overview(State(app): App, caller: Caller) -> Reply<Overview> {
    Ok(Json(app.monitor.snapshot().await?.overview(&caller)))
}

/// How the figures of an allocation, or of one of its queues, have moved.
#[utoipa::path(get, path = "/overview/history", params(SubjectQuery, RangeQuery), responses((status = 200, body = Series)))]
pub async fn series(
    State(app): App,
    caller: Caller,
    Params(query): Params<SubjectQuery>,
    Params(RangeQuery { range }): Params<RangeQuery>,
) -> Reply<Series> {
    let (allocation, queue) = subject(&caller, &query)?;
    let subject = queue.map_or(Subject::Allocation(allocation), Subject::Queue);
    Ok(Json(app.monitor.series(subject, range.as_deref().unwrap_or("hour").parse()?).await?))
}

/// A queue's line and its forecast. The default is the allocation's default queue.
#[utoipa::path(get, path = "/timeline", params(SubjectQuery), responses((status = 200, body = Timeline)))]
pub async fn timeline(State(app): App, caller: Caller, Params(query): Params<SubjectQuery>) -> Reply<Timeline> {
    let (allocation, queue) = subject(&caller, &query)?;
    let queue = queue.unwrap_or(caller.layout()[allocation].default_queue);
    let found = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        Ok((cell.first_in_line(queue, LINE_SHOWN), running_in(cell, queue)))
    });
    let (first, running) = found.await?;
    let more_running = running.iter().map(|jobs| jobs.len().saturating_sub(RUNNING_SHOWN)).sum();
    let running = Vec::from_iter(running.into_iter().flat_map(|jobs| jobs.into_iter().take(RUNNING_SHOWN)));
    let outlook = app.forecasts.queue_forecast(&caller.name, queue, &[&first[..], &running].concat()).await?;
    let (mut line, running) = (app.statuses(&caller, first).await?, app.statuses(&caller, running).await?);
    app.forecasts.add_estimates(&caller.name, &mut line, Freshness::Cached).await?;
    Ok(Json(Timeline { line, running, more_running, ..outlook }))
}

/// Who holds each GPU of each node.
#[utoipa::path(get, path = "/map", params(MapQuery), responses((status = 200, body = ClusterMap)))]
pub async fn map(State(app): App, caller: Caller, Params(query): Params<MapQuery>) -> Reply<ClusterMap> {
    Ok(Json(app.monitor.map(&caller, &query).await?))
}

/// What a node really uses, now and over the last hour.
#[utoipa::path(get, path = "/nodes/{node}/load", params(("node" = String, Path)), responses((status = 200, body = NodeLoad)))]
pub async fn node_load(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<NodeLoad> {
    let node = caller.node_named(caller.layout(), &name)?;
    let mut load = app.monitor.load_of(node).await;
    for (gpu, device) in (0..).zip(&mut load.devices) {
        if !caller.sees_gpu(caller.layout(), node, gpu) {
            *device = Default::default();
        }
    }
    Ok(Json(load))
}

/// Metrics for Prometheus. It takes a server administrator's token, or the one in `--metrics-token-file`.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(State(app): App, caller: Caller) -> Result<impl IntoResponse, ApiError> {
    caller.must(Right::Scrape)?;
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], app.monitor.metrics().await))
}
