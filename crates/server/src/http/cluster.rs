//! Routes for allocations, queues, workspaces and nodes. Whatever creates or updates goes through `apply`.

use allot_api::admin::*;
use allot_api::cluster::ClusterFile;
use allot_api::node::{NodePatch, NodeStatus, QuarantineRequest};
use allot_api::query::{AccessQuery, DeleteQueueQuery, EditQuery, ExportQuery, PruneQuery};
use allot_core::Refusal;
use allot_core::cell::Hardware;
use allot_core::edit::Edit;
use axum::Json;
use axum::extract::State;

use super::error::Reply;
use super::extract::{Body, Names, Params};
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::engine::{EditOptions, EngineState, ServerSettings, outdated};

const LONGEST_REASON: usize = 200;

impl AppState {
    async fn edit_with(
        &self,
        caller: Caller,
        edit: Edit,
        settings: ServerSettings,
        query: EditQuery,
    ) -> Reply<Applied> {
        let mut options = EditOptions { force: query.force.unwrap_or(false), ..EditOptions::default() };
        if let Some(budgets) = settings.budgets.as_ref().filter(|all| all.len() <= allot_api::limits::ENTRIES)
            && caller.may(Right::Administer)
        {
            options.budgets = crate::services::budgets::measure(&self.billing, budgets).await?;
        }
        if query.dry_run == Some(true) || query.expect.is_some() {
            let trial =
                |state: &mut _| EngineState::edit(state, &caller, edit.clone(), settings.clone(), options.clone());
            let tried = self.forecasts.try_edit(&caller, trial).await?;
            if query.dry_run == Some(true) {
                return Ok(Json(tried));
            } else if tried.fingerprint != query.expect {
                return Err(outdated().into());
            }
            options.agreed = Some(tried);
        }
        let agreed = options.agreed.clone();
        let applied = self.engine.write(move |state| state.edit(&caller, edit, settings, options)).await?;
        Ok(Json(match agreed {
            Some(Applied { evicted, effects, .. }) => Applied { evicted, effects, ..applied },
            None => applied,
        }))
    }

    pub async fn edit(&self, caller: Caller, edit: Edit, query: EditQuery) -> Reply<Applied> {
        self.edit_with(caller, edit, ServerSettings::default(), query).await
    }
}

/// Applies a cluster file, whole or not at all. What it leaves out stays unless pruned.
#[utoipa::path(post, path = "/apply", params(EditQuery, PruneQuery), request_body = ClusterFile, responses((status = 200, body = Applied)))]
pub async fn apply(
    State(app): App,
    caller: Caller,
    Params(query): Params<EditQuery>,
    Params(PruneQuery { prune }): Params<PruneQuery>,
    Body(file): Body<ClusterFile>,
) -> Reply<Applied> {
    file.refuse_simulation_keys()?;
    app.edit_with(
        caller,
        Edit::Apply { spec: file.spec()?, prune: prune.unwrap_or(false) },
        ServerSettings::of(file),
        query,
    )
    .await
}

/// The present configuration, as a cluster file.
#[utoipa::path(get, path = "/export", params(ExportQuery), responses((status = 200, body = ClusterFile)))]
pub async fn export(State(app): App, caller: Caller, Params(query): Params<ExportQuery>) -> Reply<ClusterFile> {
    caller.must(Right::Administer)?;
    let current = app.engine.read(|state| Ok((state.scheduler.cell().layout().clone(), state.settings.clone())));
    let (layout, ServerSettings { executors, notebooks, retention, notify, budgets, sso }) = current.await?;
    let allot_executor::ExecutorSettings { local, kubernetes } = (*executors).clone();
    if query.for_simulation == Some(true) {
        return Ok(Json(ClusterFile::for_simulation(&layout)));
    }
    Ok(Json(ClusterFile { local, kubernetes, notebooks, retention, notify, budgets, sso, ..ClusterFile::of(&layout) }))
}

/// Lists allocations.
#[utoipa::path(get, path = "/allocations", responses((status = 200, body = Vec<AllocationStatus>)))]
pub async fn allocations(State(app): App, caller: Caller) -> Reply<Vec<AllocationStatus>> {
    let list = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        Ok(cell.layout().allocations().filter_map(|(id, _)| caller.allocation(cell, id, state.now)).collect())
    });
    Ok(Json(list.await?))
}

/// Dissolves an allocation. Only its owner may.
#[utoipa::path(delete, path = "/allocations/{allocation}", params(("allocation" = String, Path), EditQuery), responses((status = 200, body = Applied)))]
pub async fn dissolve(
    State(app): App,
    caller: Caller,
    Names(allocation): Names<String>,
    Params(query): Params<EditQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::Dissolve { allocation }, query).await
}

/// Switches an allocation's queues off.
#[utoipa::path(
    delete, path = "/allocations/{allocation}/queues", params(("allocation" = String, Path), EditQuery),
    responses((status = 200, body = Applied))
)]
pub async fn queues_off(
    State(app): App,
    caller: Caller,
    Names(allocation): Names<String>,
    Params(query): Params<EditQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::QueuesOff { allocation }, query).await
}

/// Lists the queues of all allocations.
#[utoipa::path(get, path = "/queues", responses((status = 200, body = Vec<QueueStatus>)))]
pub async fn queues(State(app): App, caller: Caller) -> Reply<Vec<QueueStatus>> {
    let list = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        let layout = cell.layout();
        let mut queues: Vec<_> = layout.queues().filter(|&(id, _)| layout.allocation_of(id).has_queues()).collect();
        queues.sort_by_key(|(_, queue)| (queue.allocation, queue.kind as u8));
        Ok(queues.into_iter().filter_map(|(id, _)| caller.queue(cell, id)).collect())
    });
    Ok(Json(list.await?))
}

/// Deletes a custom queue.
#[utoipa::path(
    delete, path = "/allocations/{allocation}/queues/{queue}",
    params(("allocation" = String, Path), ("queue" = String, Path), EditQuery, DeleteQueueQuery), responses((status = 200, body = Applied))
)]
pub async fn delete_queue(
    State(app): App,
    caller: Caller,
    Names((allocation, queue)): Names<(String, String)>,
    Params(query): Params<EditQuery>,
    Params(DeleteQueueQuery { to }): Params<DeleteQueueQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::DeleteQueue { allocation, queue, heir: to }, query).await
}

/// Binds a workspace to an allocation, creating the workspace if need be.
#[utoipa::path(
    put, path = "/allocations/{allocation}/workspaces/{workspace}",
    params(("allocation" = String, Path), ("workspace" = String, Path), AccessQuery, EditQuery), responses((status = 200, body = Applied))
)]
pub async fn bind(
    State(app): App,
    caller: Caller,
    Names((allocation, workspace)): Names<(String, String)>,
    Params(AccessQuery { queue }): Params<AccessQuery>,
    Params(query): Params<EditQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::Access { workspace, allocation, queue, granted: true }, query).await
}

/// Unbinds a workspace. Its running work finishes, and its waiting work is held.
#[utoipa::path(
    delete, path = "/allocations/{allocation}/workspaces/{workspace}",
    params(("allocation" = String, Path), ("workspace" = String, Path), AccessQuery, EditQuery), responses((status = 200, body = Applied))
)]
pub async fn unbind(
    State(app): App,
    caller: Caller,
    Names((allocation, workspace)): Names<(String, String)>,
    Params(AccessQuery { queue }): Params<AccessQuery>,
    Params(query): Params<EditQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::Access { workspace, allocation, queue, granted: false }, query).await
}

/// Lists workspaces.
#[utoipa::path(get, path = "/workspaces", responses((status = 200, body = Vec<WorkspaceStatus>)))]
pub async fn workspaces(caller: Caller) -> Json<Vec<WorkspaceStatus>> {
    let layout = caller.layout();
    Json(layout.workspaces.keys().filter_map(|name| caller.workspace_status(layout, name)).collect())
}

/// Deletes a workspace. No file is touched.
#[utoipa::path(delete, path = "/workspaces/{workspace}", params(("workspace" = String, Path), EditQuery), responses((status = 200, body = Applied)))]
pub async fn delete_workspace(
    State(app): App,
    caller: Caller,
    Names(workspace): Names<String>,
    Params(query): Params<EditQuery>,
) -> Reply<Applied> {
    app.edit(caller, Edit::DeleteWorkspace { workspace }, query).await
}

/// Lists nodes.
#[utoipa::path(get, path = "/nodes", responses((status = 200, body = Vec<NodeStatus>)))]
pub async fn nodes(State(app): App, caller: Caller) -> Reply<Vec<NodeStatus>> {
    let list = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        Ok(cell
            .layout()
            .nodes()
            .filter(|&(id, _)| caller.sees_node(cell.layout(), id))
            .map(|(id, _)| caller.node(cell, id))
            .collect())
    });
    Ok(Json(list.await?))
}

/// Shows a node.
#[utoipa::path(get, path = "/nodes/{node}", params(("node" = String, Path)), responses((status = 200, body = NodeStatus)))]
pub async fn show_node(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<NodeStatus> {
    let found = app.engine.read(move |state| {
        let cell = state.scheduler.cell();
        Ok(caller.node(cell, caller.node_named(cell.layout(), &name)?))
    });
    Ok(Json(found.await?))
}

/// Drains a node, or has it ignore other people's processes on its GPUs; or undoes either.
#[utoipa::path(patch, path = "/nodes/{node}", params(("node" = String, Path)), request_body = NodePatch, responses((status = 200, body = NodeStatus)))]
pub async fn update_node(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(patch): Body<NodePatch>,
) -> Reply<NodeStatus> {
    caller.must(Right::Administer)?;
    let updated = app.engine.write(move |state| {
        let node = state.scheduler.cell().layout().node_named(&name)?;
        for (key, value) in [("drained", patch.drained), ("ignore_foreign", patch.ignore_foreign)] {
            if let Some(value) = value {
                state.audit(&caller.name, format!("node {name}: {key}={value}"));
            }
        }
        state.scheduler.update_node(state.now, node, |status| {
            status.drained = patch.drained.unwrap_or(status.drained);
            status.ignore_foreign = patch.ignore_foreign.unwrap_or(status.ignore_foreign);
        });
        Ok(NodeStatus::new(state.scheduler.cell(), node))
    });
    Ok(Json(updated.await?))
}

/// Keeps new work off a node, or off one of its GPUs, until it is released. What runs there may finish.
#[utoipa::path(
    post, path = "/nodes/{node}/quarantine", params(("node" = String, Path)), request_body = QuarantineRequest,
    responses((status = 200, body = NodeStatus))
)]
pub async fn quarantine(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(QuarantineRequest { gpu, reason }): Body<QuarantineRequest>,
) -> Reply<NodeStatus> {
    caller.must(Right::Administer)?;
    if reason.as_ref().is_some_and(|reason| reason.len() > LONGEST_REASON || reason.contains(char::is_control)) {
        return Err(
            Refusal::invalid(format!("a reason is one line of at most {LONGEST_REASON} bytes; shorten it")).into()
        );
    }
    let updated = app.engine.write(move |state| {
        let node = state.scheduler.cell().layout().node_named(&name)?;
        let reason = reason.filter(|reason| !reason.trim().is_empty()).map(|reason| format!(": {reason}"));
        let cause = format!("an administrator took it out{}", reason.unwrap_or_default());
        state.scheduler.quarantine(state.now, node, gpu, cause)?;
        state.audit(
            &caller.name,
            format!("quarantined {}", Hardware { node, gpu }.name(state.scheduler.cell().layout())),
        );
        Ok(NodeStatus::new(state.scheduler.cell(), node))
    });
    Ok(Json(updated.await?))
}

/// Ends the quarantine or the probation of one GPU, or those of a node and all its GPUs.
#[utoipa::path(
    post, path = "/nodes/{node}/release", params(("node" = String, Path)), request_body = QuarantineRequest,
    responses((status = 200, body = NodeStatus))
)]
pub async fn release(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(QuarantineRequest { gpu, .. }): Body<QuarantineRequest>,
) -> Reply<NodeStatus> {
    caller.must(Right::Administer)?;
    let updated = app.engine.write(move |state| {
        let node = state.scheduler.cell().layout().node_named(&name)?;
        state.scheduler.release(state.now, node, gpu)?;
        state.audit(&caller.name, format!("released {}", Hardware { node, gpu }.name(state.scheduler.cell().layout())));
        Ok(NodeStatus::new(state.scheduler.cell(), node))
    });
    Ok(Json(updated.await?))
}
