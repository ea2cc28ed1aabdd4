//! Routes that show queues and their lines.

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
use super::{Asked, Member, jobs};
use crate::access::{Caller, Right};
use crate::http::App;
use crate::http::error::Reply;
use crate::http::extract::Names;

const LONGEST_PAGE: usize = 200;

fn entry(caller: &Caller, id: QueueId) -> Value {
    let layout = caller.layout();
    json!({
        "id": queue_uuid(layout, id),
        "name": layout[id].name,
        "description": caller.view.registry.queue_descriptions.get(&id.index().to_string()).map_or("", |it| &it.0),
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
    let (workspace, allocation) = (names::workspace(&caller, &workspace)?, names::allocation(&caller, &allocation)?);
    let entries = queues_of(caller.layout(), allocation, Some(&workspace)).map(|id| {
        let mut entry = entry(&caller, id);
        for (name, kind) in KINDS {
            entry[format!("default_for_{name}")] =
                (capacity::usual_queue(caller.layout(), &workspace, Some(allocation), kind) == Some(id)).into();
        }
        entry
    });
    Ok(Json(entries.collect()))
}

pub async fn list(caller: Caller, asked: Asked) -> Reply<Value> {
    let allocation = names::allocation(&caller, asked.needed("allocation_id")?)?;
    let workspace = asked.one("workspace_id").map(|id| names::workspace(&caller, id)).transpose()?;
    Ok(Json(queues_of(caller.layout(), allocation, workspace.as_deref()).map(|id| entry(&caller, id)).collect()))
}

pub async fn defaults(Member(caller, workspace): Member, asked: Asked) -> Reply<Value> {
    let (layout, allocation) = (caller.layout(), names::allocation(&caller, asked.needed("allocation_id")?)?);
    let entries = KINDS.into_iter().filter(|_| layout[allocation].has_queues()).filter_map(|(name, kind)| {
        let queue = capacity::usual_queue(layout, &workspace, Some(allocation), kind)?;
        Some(json!({"default_for": name, "queue": entry(&caller, queue)}))
    });
    Ok(Json(entries.collect()))
}

pub async fn show(caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let (layout, id) = (caller.layout(), names::queue(&caller, &id)?);
    let [job, notebook] = KINDS.map(|(_, kind)| layout.priority_in(id, kind, None).ok().map(|it| it.to_string()));
    let allowed: Value = layout.priorities(id).map(|priority| priority.to_string()).collect();
    let nodes: std::collections::BTreeSet<_> = layout.parts(id).map(|(node, _)| &layout[node].machine.name).collect();
    let mut entry = entry(&caller, id);
    entry["nodes"] = json!(nodes);
    entry["metadata"] =
        json!({"default_priority": {"job": job, "notebook": notebook}, "job_priority_allowed": allowed});
    Ok(Json(entry))
}

/// Of another team's work it gives only size and priority.
pub async fn waiting(State(app): App, caller: Caller, Names(id): Names<String>, asked: Asked) -> Reply<Value> {
    let (queue, page) = (names::queue(&caller, &id)?, asked.page()?);
    let priority: Option<Priority> = asked.one("priority").map(str::parse).transpose()?;
    let line = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let waits = |job: &&Job| {
            job.spec.queue == queue && cell.is_in_line(job) && priority.is_none_or(|it| it == job.priority)
        };
        let mut line: Vec<(usize, &Job)> = cell.jobs().filter(waits).map(|job| (cell.position(job), job)).collect();
        line.sort_unstable_by_key(|(position, job)| (*position, job.id));
        let shown = line.iter().skip(page.start).take(page.len().min(LONGEST_PAGE));
        Ok((line.len(), shown.map(|&(position, job)| (position, job.clone())).collect::<Vec<_>>()))
    });
    let ((count, line), mut items) = (line.await?, Vec::new());
    for (position, job) in line {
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
