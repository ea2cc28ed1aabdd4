//! Routes that describe workspaces, allocations, nodes and instance types.

use std::collections::BTreeSet;

use allot_api::node::NodeStatus;
use allot_api::status::{Amounts, timestamp};
use allot_core::job::Kind;
use allot_core::layout::{Defaults, Layout};
use allot_core::scheduler::Request;
use allot_core::{AllocationId, NodeId, QueueId, Scheduler};
use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::names::{self, uuid};
use super::{Member, Query};
use crate::access::{Caller, Right};
use crate::engine::Failure;
use crate::http::error::Reply;
use crate::http::extract::Names;
use crate::http::{App, AppState};

pub const KINDS: [(&str, Kind); 2] = [("job", Kind::Job), ("notebook", Kind::Notebook)];

/// Returns the queue that a workspace's work goes to when it names no queue, and at most this allocation.
pub fn default_queue(
    layout: &Layout,
    workspace: &str,
    allocation: Option<AllocationId>,
    kind: Kind,
) -> Option<QueueId> {
    let named = Defaults { allocation: allocation.map(|id| layout[id].name.clone()), queue: None };
    layout.destination(workspace, &named, layout.workspaces.get(workspace)?.defaults(kind)).ok()
}

fn default_allocation(layout: &Layout, workspace: &str, kind: Kind) -> Option<AllocationId> {
    default_queue(layout, workspace, None, kind).map(|queue| layout[queue].allocation)
}

fn workspace_entry(caller: &Caller, name: &str) -> Value {
    let bound = || names::allocations(caller).filter(|(_, allocation)| allocation.workspaces.contains(name));
    let first = bound().next().map(|(_, allocation)| allocation);
    let allocations = bound().map(|(_, allocation)| {
        json!({
            "id": uuid("allocation", &allocation.name),
            "name": allocation.name,
            "cluster_key": names::region(allocation),
            "cluster_name": names::region(allocation),
        })
    });
    json!({
        "id": uuid("workspace", name),
        "name": name,
        "namespace": name,
        "project_id": first.map(|allocation| uuid("project", &allocation.project)),
        "project_name": first.map(|allocation| &allocation.project),
        "owner_email": first.map(|allocation| &allocation.owner),
        "allocations": allocations.collect::<Value>(),
    })
}

pub async fn workspaces(caller: Caller) -> Json<Value> {
    let visible = caller.layout().workspaces.keys().filter(|name| caller.may(Right::SeeWorkspace(name)));
    Json(json!({"workspaces": visible.map(|name| workspace_entry(&caller, name)).collect::<Value>()}))
}

pub async fn workspace(caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    Ok(Json(workspace_entry(&caller, &names::workspace(&caller, &id)?)))
}

pub async fn bindings(caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let layout = caller.layout();
    let workspace = names::workspace(&caller, &id)?;
    let entries = names::allocations(&caller).filter(|(_, allocation)| allocation.workspaces.contains(&workspace)).map(
        |(id, allocation)| {
            let [for_job, for_notebook] =
                KINDS.map(|(_, kind)| default_allocation(layout, &workspace, kind) == Some(id));
            json!({
                "id": uuid("allocation", &allocation.name),
                "name": allocation.name,
                "description": null,
                "node_type": if layout.allocation_size(id).gpu > 0 { "gpu" } else { "cpu" },
                "region_key": names::region(allocation),
                "org_structure_type": "workspace",
                "default_for_job": for_job,
                "default_for_notebook": for_notebook,
            })
        },
    );
    Ok(Json(entries.collect()))
}

pub async fn default_allocations(Member(caller, workspace): Member, query: Query) -> Json<Value> {
    let entries = KINDS.into_iter().filter_map(|(name, kind)| {
        let allocation = &caller.layout()[default_allocation(caller.layout(), &workspace, kind)?];
        let entry = json!({"id": uuid("allocation", &allocation.name), "name": allocation.name});
        names::is_in(allocation, query.one("region")).then(|| json!({"default_for": name, "allocation": entry}))
    });
    Json(entries.collect())
}

/// Returns the workspaces that are bound to an allocation and that the caller may know of.
fn bound(caller: &Caller, id: AllocationId) -> impl Iterator<Item = &String> {
    let allocation = &caller.layout()[id];
    allocation
        .workspaces
        .iter()
        .filter(move |name| caller.may(Right::SeeBill(allocation)) || caller.may(Right::SeeWorkspace(name)))
}

fn allocation_entry(caller: &Caller, id: AllocationId) -> Value {
    let allocation = &caller.layout()[id];
    let access: Value = bound(caller, id).map(|name| json!({"id": uuid("workspace", name), "name": name})).collect();
    json!({
        "id": uuid("allocation", &allocation.name),
        "name": allocation.name,
        "region_key": names::region(allocation),
        "workspace_access": access,
    })
}

pub async fn allocations(caller: Caller) -> Json<Value> {
    Json(names::allocations(&caller).map(|(id, _)| allocation_entry(&caller, id)).collect())
}

pub async fn assignments(caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let id = names::allocation(&caller, &id)?;
    let entries = bound(&caller, id).map(|name| {
        let org = json!({"id": uuid("workspace", name), "type": "workspace"});
        json!({"id": uuid("binding", &format!("{}/{name}", caller.layout()[id].name)), "org_structure": org})
    });
    Ok(Json(entries.collect()))
}

/// Returns the CPUs, the memory in GB and the GPUs, under ML Space's names.
fn figures(amounts: Amounts) -> [(&'static str, f64); 3] {
    [("cpu", amounts.cpus), ("ram", amounts.memory as f64 / 1e9), ("gpu", amounts.gpus)]
}

fn nodes_of(layout: &Layout, queues: &[QueueId]) -> BTreeSet<NodeId> {
    queues.iter().flat_map(|&queue| layout.parts(queue)).map(|(node, _)| node).collect()
}

fn owning_queues(layout: &Layout, id: AllocationId) -> Vec<QueueId> {
    layout.queues_of(id).map(|(queue, _)| queue).filter(|&queue| Some(queue) != layout[id].shared_queue).collect()
}

pub async fn allocation(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<Value> {
    let id = names::allocation(&caller, &name)?;
    let described = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let mut entry = allocation_entry(&caller, id);
        let not_found = || names::not_found("allocation", &name, "allocation");
        let status = caller.allocation(cell, id, state.now).ok_or_else(not_found)?;
        for ((name, all), (_, used)) in figures(status.size).into_iter().zip(figures(status.used)) {
            entry["resources"][name] = json!({
                "current": used,
                "available": (all - used).max(0.0),
                "all": all,
                "timestamp": timestamp(state.now),
            });
        }
        let nodes = nodes_of(cell.layout(), &owning_queues(cell.layout(), id));
        let ready = nodes.iter().filter(|&&node| cell.status(node).takes_work()).count();
        entry["resources"]["nodes_status"] = json!({"all": nodes.len(), "available": ready});
        entry["status"] = "active".into();
        entry["nodes"] = status.nodes.into();
        Ok(entry)
    });
    Ok(Json(described.await?))
}

/// Returns the instance types that fit on some of these nodes, each with how many of its workers could start now.
fn types_on(scheduler: &Scheduler, queues: &[QueueId], nodes: &BTreeSet<NodeId>) -> Vec<(String, u64)> {
    let cell = scheduler.cell();
    let layout = scheduler.cell().layout();
    let counted = layout.instance_types.keys().filter_map(|name| {
        let shape = Request { instance_type: Some(name.clone()), ..Request::default() }.shape(layout).ok()?;
        let demand = &shape.groups[0].demand;
        let suited = nodes.iter().filter(|&&node| layout[node].machine.suits(&shape, demand));
        let slots = |if_empty: bool| -> u64 {
            let rooms = suited
                .clone()
                .flat_map(|&node| queues.iter().filter_map(move |&queue| cell.room(node, queue, &[], |_| if_empty)));
            rooms.map(|room| u64::from(room.slots(demand))).sum()
        };
        (slots(true) > 0).then(|| (name.clone(), slots(false)))
    });
    counted.collect()
}

pub async fn nodes(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let id = names::allocation(&caller, &id)?;
    let described = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let layout = state.scheduler.cell().layout();
        let queues = owning_queues(layout, id);
        let nodes = nodes_of(layout, &queues).into_iter().map(|node| {
            let status = NodeStatus::new(cell, node);
            let mut usage = json!({});
            for ((name, all), (_, used)) in figures(status.size).into_iter().zip(figures(status.used)) {
                for (key, figure) in [("total", all), ("allocated", used), ("available", (all - used).max(0.0))] {
                    usage[key][name] = figure.into();
                }
            }
            let owner = layout[node].slices.iter().map(|slice| slice.queue).find(|queue| queues.contains(queue));
            let queue = owner
                .filter(|_| layout[id].has_queues())
                .map(|queue| json!({"id": names::queue_uuid(layout, queue), "name": layout[queue].name}));
            let types: Value =
                types_on(&state.scheduler, &queues, &[node].into()).into_iter().map(|(name, _)| name).collect();
            json!({
                "name": status.name,
                "status": status.state,
                "unschedulable": !cell.status(node).takes_work(),
                "gpu_type": status.gpu_model,
                "instance_types": types,
                "queue": queue,
                "resource_usage": usage,
            })
        });
        Ok(json!({"name": layout[id].name, "nodes": nodes.collect::<Value>()}))
    });
    Ok(Json(described.await?))
}

impl AppState {
    async fn types_in(&self, queues: Vec<QueueId>, entry: fn(&str, u64) -> Value) -> Result<Value, Failure> {
        let types = self.engine.read(move |state| {
            Ok(types_on(&state.scheduler, &queues, &nodes_of(state.scheduler.cell().layout(), &queues)))
        });
        Ok(types.await?.iter().map(|(name, free)| entry(name, *free)).collect())
    }
}

fn type_entry(name: &str, free: u64) -> Value {
    json!({"key": name, "name": name, "availability": free, "storage_presets": []})
}

pub async fn types_in_allocation(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    Ok(Json(app.types_in(owning_queues(caller.layout(), names::allocation(&caller, &id)?), type_entry).await?))
}

pub async fn types_in_queue(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    Ok(Json(app.types_in(vec![names::queue(&caller, &id)?], type_entry).await?))
}

pub async fn available_types(
    State(app): App,
    Member(caller, workspace): Member,
    Names(region): Names<String>,
    query: Query,
) -> Reply<Value> {
    let layout = caller.layout();
    names::check_region(layout, &workspace, Some(&region))?;
    let [allocation, queue] = ["allocation_name", "queue_name"].map(|key| query.one(key).map(str::to_owned));
    caller.must_know(allocation.as_deref(), None)?;
    let queue =
        layout.destination(&workspace, &Defaults { allocation, queue }, &layout.workspace_named(&workspace)?.jobs)?;
    let types = app.types_in(vec![queue], |name, free| json!({"key": name, "name": name, "count": free})).await?;
    Ok(Json(json!({"instance_types": types})))
}

pub async fn configs(Member(caller, workspace): Member) -> Json<Value> {
    let layout = caller.layout();
    let images: Vec<&String> = caller.view.notebooks.image.iter().collect();
    let types = layout.instance_types.iter().map(|(name, size)| {
        let [gpus, cpus] = [size.gpu.unwrap_or(0), size.cpu.unwrap_or(1000)]
            .map(|amount| allot_core::units::decimal(amount.into(), 3));
        let amounts =
            json!({"nvidia.com/gpu": gpus, "cpu": cpus, "memory": allot_core::units::bytes(size.memory.unwrap_or(0))});
        json!({"key": name, "name": name, "images": images, "resource": {"limits": amounts, "requests": amounts}})
    });
    let types: Value = types.collect();
    let regions: BTreeSet<&str> =
        layout.bindings(&workspace).map(|(_, allocation)| names::region(allocation)).collect();
    let regions = regions
        .into_iter()
        .map(|key| json!({"key": key, "name": key, "description": "", "nfsName": "", "instances_types": types}));
    Json(json!({"regions": regions.collect::<Value>(), "datahub_images": [], "custom_images": []}))
}
