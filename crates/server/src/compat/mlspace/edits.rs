//! Routes that administer queues and defaults. Each change is an edit of the layout, and is checked like any other.

use allot_api::job::check_description;
use allot_api::value::KindName;
use allot_core::edit::Edit;
use allot_core::job::Kind;
use allot_core::layout::{AllocationSpec, Capacity, ClusterSpec, Defaults, Layout, QueueSpec, WorkspaceSpec};
use allot_core::{QueueId, Refusal, refuse};
use axum::Json;
use axum::extract::State;
use axum::http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::names::{self, queue_uuid};
use crate::access::registry::Description;
use crate::access::{Caller, Right};
use crate::engine::{EditOptions, EngineState, Failure, ServerSettings};
use crate::http::error::Reply;
use crate::http::extract::{Body, Names};
use crate::http::{App, AppState};

fn apply(spec: ClusterSpec) -> Edit {
    Edit::Apply { spec, prune: false }
}

fn with_queue(allocation: &str, workspaces: Option<Vec<String>>, queue: QueueSpec) -> Edit {
    let allocation = AllocationSpec {
        name: allocation.to_owned(),
        workspaces,
        queues: Some(vec![queue]),
        ..AllocationSpec::default()
    };
    apply(ClusterSpec { allocations: vec![allocation], ..ClusterSpec::default() })
}

fn describe_queue(state: &mut EngineState, caller: &Caller, queue: QueueId, text: Option<String>) {
    if let Some(text) = text {
        state.audit(&caller.name, format!("{}: changed its description", state.scheduler.cell().layout().title(queue)));
        state.put(&queue.index().to_string(), Some(Description(text)).filter(|description| !description.0.is_empty()));
    }
}

impl AppState {
    /// Applies an edit. The edit is built inside the engine, from the layout that it is applied to.
    async fn change(
        &self,
        caller: Caller,
        force: bool,
        edit: impl FnOnce(&Layout) -> Result<Edit, Refusal> + Send + 'static,
    ) -> Reply<Value> {
        let changed = self.engine.write(move |state| {
            caller.must_have_a_say(caller.layout())?;
            let edit = edit(state.scheduler.cell().layout())?;
            state.edit(&caller, edit, ServerSettings::default(), EditOptions { force, ..EditOptions::default() })
        });
        Ok(Json(json!({"success": true, "changes": changed.await?.changes})))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewQueue {
    name: String,
    description: Option<String>,
    allocation_id: String,
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Body(NewQueue { name, description, allocation_id }): Body<NewQueue>,
) -> Reply<Value> {
    let allocation = names::allocation(&caller, &allocation_id)?;
    caller.must(Right::ManageAllocation(&caller.layout()[allocation]))?;
    check_description(description.as_deref())?;
    let created = app.engine.write(move |state| {
        let layout = state.scheduler.cell().layout().clone();
        let allocation = layout.allocation_named(&layout[allocation].name)?;
        if layout.queues_of(allocation).any(|(_, queue)| queue.name == name) {
            refuse!(
                Conflict,
                "allocation `{}` has a queue `{name}` already; choose another name",
                layout[allocation].name
            );
        }
        let edit = with_queue(
            &layout[allocation].name,
            None,
            QueueSpec { name: name.clone(), capacity: Some(Capacity::Nodes(Vec::new())), ..QueueSpec::default() },
        );
        state.edit(&caller, edit, ServerSettings::default(), EditOptions::default())?;
        let queue = state.scheduler.cell().layout().queue_named(allocation, &name)?;
        describe_queue(state, &caller, queue, description);
        Ok::<_, Failure>(queue_uuid(state.scheduler.cell().layout(), queue))
    });
    Ok(Json(json!({"id": created.await?})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Label {
    name: Option<String>,
    description: Option<String>,
}

pub async fn describe(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    Body(label): Body<Label>,
) -> Reply<Value> {
    let layout = caller.layout();
    let queue = names::queue(&caller, &id)?;
    caller.must(Right::ManageAllocation(layout.allocation_of(queue)))?;
    check_description(label.description.as_deref())?;
    if label.name.is_some_and(|name| name != layout[queue].name) {
        refuse!(
            Invalid,
            "a queue cannot be renamed, since jobs and files name it; create another, and move the nodes there"
        );
    }
    let described = app.engine.write(move |state| {
        describe_queue(state, &caller, queue, label.description);
        Ok(())
    });
    described.await?;
    Ok(Json(json!({"success": true})))
}

pub async fn delete(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let queue = names::queue(&caller, &id)?;
    let edit = move |layout: &Layout| {
        Ok(Edit::DeleteQueue {
            allocation: layout.allocation_of(queue).name.clone(),
            queue: layout[queue].name.clone(),
            heir: None,
        })
    };
    app.change(caller, false, edit).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nodes {
    nodes: Vec<String>,
    #[serde(default)]
    force_withdrawal: bool,
}

pub async fn add_nodes(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    Body(Nodes { nodes, force_withdrawal }): Body<Nodes>,
) -> Reply<Value> {
    let queue = names::queue(&caller, &id)?;
    app.change(caller, force_withdrawal, move |_| Ok(Edit::MoveNodes { queue, nodes })).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Org {
    id: String,
    r#type: String,
}

impl Org {
    fn workspace(&self, layout: &Layout) -> Result<String, Refusal> {
        if self.r#type != "workspace" {
            refuse!(Invalid, "allot gives access and defaults only to workspaces; name each with the type `workspace`");
        }
        names::existing_workspace(layout, &self.id)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignment {
    org_structure: Org,
}

pub async fn assign(
    State(app): App,
    caller: Caller,
    method: Method,
    Names(id): Names<String>,
    Body(to): Body<Assignment>,
) -> Reply<Value> {
    let queue = names::queue(&caller, &id)?;
    let edit = move |layout: &Layout| {
        let allocation = layout.allocation_of(queue).name.clone();
        let queue = Some(layout[queue].name.clone());
        Ok(Edit::Access {
            workspace: to.org_structure.workspace(layout)?,
            allocation,
            queue,
            granted: method == Method::POST,
        })
    };
    app.change(caller, false, edit).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workspaces {
    workspace_ids: Vec<String>,
}

pub async fn assign_several(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    Body(to): Body<Workspaces>,
) -> Reply<Value> {
    let queue = names::queue(&caller, &id)?;
    allot_api::value::check_entries("workspace_ids", to.workspace_ids.len(), allot_api::limits::ENTRIES)?;
    let edit = move |layout: &Layout| {
        let new: Vec<String> =
            to.workspace_ids.iter().map(|id| names::existing_workspace(layout, id)).collect::<Result<_, _>>()?;
        let allocation = layout.allocation_of(queue);
        let row = &layout[queue];
        layout.queue_named(row.allocation, &row.name)?;
        let [bound, granted] =
            [&allocation.workspaces, &row.workspaces].map(|old| Some(old.iter().chain(&new).cloned().collect()));
        Ok(with_queue(
            &allocation.name,
            bound,
            QueueSpec { name: row.name.clone(), workspaces: granted, ..QueueSpec::default() },
        ))
    };
    app.change(caller, false, edit).await
}

/// A request to set or clear a workspace's default queue or allocation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usual {
    org_structure: Org,
    default_for: KindName,
}

impl Usual {
    /// Returns the edit that sets the given default. With `DELETE`, it clears the default if that has the given value.
    fn edit(self, layout: &Layout, method: Method, given: Defaults) -> Result<Edit, Refusal> {
        let name = self.org_structure.workspace(layout)?;
        let kind = self.default_for.0;
        let current = layout.workspace_named(&name)?.defaults(kind);
        let cleared = |given: Option<String>, current: &Option<String>| {
            given.filter(|name| Some(name) == current.as_ref()).map(|_| String::new())
        };
        let defaults = match (method, given) {
            (Method::POST, given) => given,
            (_, Defaults { queue: queue @ Some(_), .. }) => {
                Defaults { allocation: None, queue: cleared(queue, &current.queue) }
            }
            (_, Defaults { allocation, .. }) => {
                Defaults { allocation: cleared(allocation, &current.allocation), queue: None }
            }
        };
        let mut workspace = WorkspaceSpec { name, ..WorkspaceSpec::default() };
        if kind == Kind::Job {
            workspace.jobs = defaults;
        } else {
            workspace.notebooks = defaults;
        }
        Ok(apply(ClusterSpec { workspaces: vec![workspace], ..ClusterSpec::default() }))
    }
}

pub async fn usual_queue(
    State(app): App,
    caller: Caller,
    method: Method,
    Names(id): Names<String>,
    Body(request): Body<Usual>,
) -> Reply<Value> {
    let layout = caller.layout();
    let queue = names::queue(&caller, &id)?;
    let given = Defaults {
        allocation: Some(layout.allocation_of(queue).name.clone()),
        queue: Some(layout[queue].name.clone()),
    };
    app.change(caller, false, move |layout| request.edit(layout, method, given)).await
}

pub async fn usual_allocation(
    State(app): App,
    caller: Caller,
    method: Method,
    Names(id): Names<String>,
    Body(request): Body<Usual>,
) -> Reply<Value> {
    let given =
        Defaults { allocation: Some(caller.layout()[names::allocation(&caller, &id)?].name.clone()), queue: None };
    app.change(caller, false, move |layout| request.edit(layout, method, given)).await
}
