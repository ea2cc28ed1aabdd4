//! Routes for notebooks. A path names a notebook by its id, or by its name if it is the caller's own.

use allot_api::forecast::DryRun;
use allot_api::notebook::*;
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, Uri, header};

use super::error::Reply;
use super::extract::{Body, Names};
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::engine::Failure;

impl AppState {
    pub fn ticket(&self, caller: &Caller, name: &str, headers: &HeaderMap) -> Result<Ticket, Failure> {
        // Behind a tunnel the caller's port is not the server's. On the Unix socket they have none.
        let port = |address: &str| address.parse::<Uri>().ok()?.port_u16();
        let callers_port = headers.get(header::HOST).and_then(|host| port(host.to_str().ok()?));
        let scheme = if self.server.info.url.starts_with("https") { "https" } else { "http" };
        self.notebooks.ticket(caller, name, (scheme, callers_port.or(port(&self.server.info.url)).unwrap_or_default()))
    }
}

/// Lists notebooks.
#[utoipa::path(get, path = "/notebooks", responses((status = 200, body = Vec<NotebookStatus>)))]
pub async fn list_notebooks(State(app): App, caller: Caller) -> Reply<Vec<NotebookStatus>> {
    Ok(Json(app.notebooks.list(&caller).await?))
}

/// Makes a notebook and puts it in line.
#[utoipa::path(post, path = "/notebooks", request_body = NotebookRequest, responses((status = 200, body = NotebookStatus)))]
pub async fn start_notebook(
    State(app): App,
    caller: Caller,
    Body(request): Body<NotebookRequest>,
) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.start(&caller, request).await?))
}

/// Says when and where a notebook would start, and whom it would evict. It changes nothing.
#[utoipa::path(post, path = "/notebook-dry-run", request_body = NotebookRequest, responses((status = 200, body = DryRun)))]
pub async fn try_notebook(State(app): App, caller: Caller, Body(request): Body<NotebookRequest>) -> Reply<DryRun> {
    let (_, _, job) = app.notebooks.prepare(&caller, request).await?;
    Ok(Json(app.forecasts.try_submission(job).await?))
}

/// Shows a notebook.
#[utoipa::path(get, path = "/notebooks/{notebook}", params(("notebook" = String, Path)), responses((status = 200, body = NotebookStatus)))]
pub async fn show_notebook(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.show(&caller, &name).await?))
}

/// Changes a notebook's description, or when it pauses.
#[utoipa::path(patch, path = "/notebooks/{notebook}", params(("notebook" = String, Path)), request_body = NotebookPatch, responses((status = 200, body = NotebookStatus)))]
pub async fn update_notebook(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(patch): Body<NotebookPatch>,
) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.update(&caller, &name, patch).await?))
}

/// Stops and deletes a notebook. No file is touched.
#[utoipa::path(delete, path = "/notebooks/{notebook}", params(("notebook" = String, Path)), responses((status = 200, body = NotebookStatus)))]
pub async fn delete_notebook(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.delete(&caller, &name).await?))
}

/// Stops a notebook and gives its room back. Its files stay.
#[utoipa::path(post, path = "/notebooks/{notebook}/pause", params(("notebook" = String, Path)), responses((status = 200, body = NotebookStatus)))]
pub async fn pause_notebook(State(app): App, caller: Caller, Names(name): Names<String>) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.pause(&caller, &name).await?))
}

/// Puts a paused notebook back in line.
#[utoipa::path(post, path = "/notebooks/{notebook}/resume", params(("notebook" = String, Path)), request_body = Resumption, responses((status = 200, body = NotebookStatus)))]
pub async fn resume_notebook(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(changes): Body<Resumption>,
) -> Reply<NotebookStatus> {
    Ok(Json(app.notebooks.resume(&caller, &name, changes).await?))
}

/// Gives a notebook's owner a link that lets one browser in.
#[utoipa::path(post, path = "/notebooks/{notebook}/ticket", params(("notebook" = String, Path)), responses((status = 200, body = Ticket)))]
pub async fn ticket(State(app): App, caller: Caller, Names(name): Names<String>, headers: HeaderMap) -> Reply<Ticket> {
    Ok(Json(app.ticket(&caller, &name, &headers)?))
}

/// Shows when a workspace's notebooks pause, where they have no rule of their own.
#[utoipa::path(get, path = "/workspaces/{workspace}/pause-rules", params(("workspace" = String, Path)), responses((status = 200, body = PauseRules)))]
pub async fn usual_rules(caller: Caller, Names(name): Names<String>) -> Reply<PauseRules> {
    caller.must(Right::SeeWorkspace(&name))?;
    caller.layout().workspace_named(&name)?;
    Ok(Json(caller.view.registry.workspace_pause_rules.get(&name).cloned().unwrap_or_default()))
}

/// Sets the rules by which a workspace's notebooks pause, where they have none of their own.
#[utoipa::path(put, path = "/workspaces/{workspace}/pause-rules", params(("workspace" = String, Path)), request_body = PauseRules, responses((status = 200, body = PauseRules)))]
pub async fn set_usual_rules(
    State(app): App,
    caller: Caller,
    Names(name): Names<String>,
    Body(rules): Body<PauseRules>,
) -> Reply<PauseRules> {
    app.notebooks.set_usual_rules(&caller, name, rules.clone()).await?;
    Ok(Json(rules))
}
