//! Routes that show queues and their waiting jobs.

use allot_api::status::timestamp;
use allot_api::value::KindName;
use allot_core::job::Job;
use allot_core::layout::Layout;
use allot_core::{AllocationId, Priority, QueueId};
use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::capacity::{self, KINDS};
use super::names::{self, queue_uuid, uuid};
use super::{Member, Query, jobs};
use crate::access::{Caller, Right};
use crate::http::App;
use crate::http::error::Reply;
use crate::http::extract::Names;

const LONGEST_PAGE: usize = 200;

fn entry(caller: &Caller, id: QueueId) -> Value {
    let layout = caller.layout();
    let description = caller.view.registry.queue_descriptions.get(&id.index().to_string());
    json!({
        "id": queue_uuid(layout, id),
        "name": layout[id].name,
        "description": description.map_or("", |description| &description.0),
        "allocation_id": uuid("allocation", &layout.allocation_of(id).name),
        "active": true,
        "type": layout[id].kind.name(),
    })
}

fn queues_of<'a>(
    layout: &'a Layout,
    allocation: AllocationId,
    workspace: Option<&'a str>,
) -> impl Iterator<Item = QueueId> {
    let all = layout.queues_of(allocation).map(|(id, _)| id).filter(move |_| layout[allocation].has_queues());
    all.filter(move |&id| workspace.is_none_or(|name| layout.may_use(name, id)))
}

pub async fn of_workspace(caller: Caller, Names((workspace, allocation)): Names<(String, String)>) -> Reply<Value> {
    let workspace = names::workspace(&caller, &workspace)?;
    let allocation = names::allocation(&caller, &allocation)?;
    let entries = queues_of(caller.layout(), allocation, Some(&workspace)).map(|id| {
        let mut entry = entry(&caller, id);
        for (name, kind) in KINDS {
            entry[format!("default_for_{name}")] =
                (capacity::default_queue(caller.layout(), &workspace, Some(allocation), kind) == Some(id)).into();
        }
        entry
    });
    Ok(Json(entries.collect()))
}

pub async fn list(caller: Caller, query: Query) -> Reply<Value> {
    let allocation = names::allocation(&caller, query.required("allocation_id")?)?;
    let workspace = query.one("workspace_id").map(|id| names::workspace(&caller, id)).transpose()?;
    Ok(Json(queues_of(caller.layout(), allocation, workspace.as_deref()).map(|id| entry(&caller, id)).collect()))
}

pub async fn defaults(Member(caller, workspace): Member, query: Query) -> Reply<Value> {
    let layout = caller.layout();
    let allocation = names::allocation(&caller, query.required("allocation_id")?)?;
    let entries = KINDS.into_iter().filter(|_| layout[allocation].has_queues()).filter_map(|(name, kind)| {
        let queue = capacity::default_queue(layout, &workspace, Some(allocation), kind)?;
        Some(json!({"default_for": name, "queue": entry(&caller, queue)}))
    });
    Ok(Json(entries.collect()))
}

pub async fn show(caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let layout = caller.layout();
    let id = names::queue(&caller, &id)?;
    let [job, notebook] =
        KINDS.map(|(_, kind)| layout.priority_in(id, kind, None).ok().map(|priority| priority.to_string()));
    let allowed: Value = layout.priorities(id).map(|priority| priority.to_string()).collect();
    let nodes: std::collections::BTreeSet<_> = layout.parts(id).map(|(node, _)| &layout[node].machine.name).collect();
    let mut entry = entry(&caller, id);
    entry["nodes"] = json!(nodes);
    entry["metadata"] =
        json!({"default_priority": {"job": job, "notebook": notebook}, "job_priority_allowed": allowed});
    Ok(Json(entry))
}

/// Lists a queue's waiting jobs in order. For another team's job it gives only the size and priority.
pub async fn waiting(State(app): App, caller: Caller, Names(id): Names<String>, query: Query) -> Reply<Value> {
    let queue = names::queue(&caller, &id)?;
    let page = query.page()?;
    let priority: Option<Priority> = query.one("priority").map(str::parse).transpose()?;
    let pending = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let waits = |job: &&Job| {
            job.spec.queue == queue && cell.is_in_line(job) && priority.is_none_or(|wanted| wanted == job.priority)
        };
        let mut pending: Vec<(usize, &Job)> = cell.jobs().filter(waits).map(|job| (cell.position(job), job)).collect();
        pending.sort_unstable_by_key(|(position, job)| (*position, job.id));
        let shown = pending.iter().skip(page.start).take(page.len().min(LONGEST_PAGE));
        Ok((pending.len(), shown.map(|&(position, job)| (position, job.clone())).collect::<Vec<_>>()))
    });
    let (count, pending) = pending.await?;
    let mut items = Vec::new();
    for (position, job) in pending {
        let mut item = json!({
            "launch_order": position,
            "name": job.id.to_string(),
            "type": "job",
            "queue_id": queue_uuid(caller.layout(), queue),
            "priority": job.priority.to_string(),
            "status": "Pending",
            "n_workers": job.spec.shape.workers(),
            "gpu_count": jobs::gpu_count(&job),
            "workspace_id": "",
            "instance_type": "",
            "author": "",
        });
        if caller.may(Right::SeeJob(&job.spec)) {
            let file = app.jobs.job(job.id).await?.request.details().unwrap_or_default();
            item["type"] = json!(KindName(job.spec.kind));
            item["workspace_id"] = uuid("workspace", &job.spec.workspace).into();
            item["instance_type"] = file.instance_type.unwrap_or_default().into();
            item["author"] = json!(job.spec.user);
            item["created_at"] = json!(timestamp(job.spec.submitted));
        }
        items.push(item);
    }
    Ok(Json(json!({"count": count, "items": items})))
}
