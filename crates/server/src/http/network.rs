//! Routes for the network, and for the probes that measure it.

use allot_api::network::{LinkStatus, ProbeOrders, ProbeReport};
use allot_api::query::LinkQuery;
use allot_core::NodeId;
use axum::Json;
use axum::extract::State;

use super::App;
use super::error::Reply;
use super::extract::{Body, Names, Params};
use crate::access::{Caller, Right};

/// The only routes that a probe's token opens.
pub const PROBE_ROUTES: &str = "/api/v1/probes/";

/// Lists round-trip times and bandwidths, as placement takes them to be.
#[utoipa::path(get, path = "/links", params(LinkQuery), responses((status = 200, body = Vec<LinkStatus>)))]
pub async fn links(State(app): App, caller: Caller, Params(query): Params<LinkQuery>) -> Reply<Vec<LinkStatus>> {
    let current = app
        .engine
        .read(|state| Ok((state.scheduler.cell().layout().clone(), state.scheduler.cell().network().clone())));
    let (layout, network) = current.await?;
    let nodes: Vec<NodeId> = layout.nodes().map(|(id, _)| id).filter(|&id| caller.sees_node(&layout, id)).collect();
    let from = query.from.map(|name| caller.node_named(&layout, &name)).transpose()?;
    Ok(Json(LinkStatus::list(&layout, &network, &nodes, from)))
}

/// Takes all that a node's probe has measured, and tells it what to measure next.
#[utoipa::path(put, path = "/probes/{node}", params(("node" = String, Path)), request_body = ProbeReport, responses((status = 200, body = ProbeOrders)))]
pub async fn take_report(
    State(app): App,
    caller: Caller,
    Names(node): Names<String>,
    Body(report): Body<ProbeReport>,
) -> Reply<ProbeOrders> {
    caller.must(Right::Measure)?;
    Ok(Json(app.probes.take_report(node, report).await?))
}
