//! Routes that run a command beside a worker, and that move files: in and out of a worker, and snapshots.

use std::io;
use std::time::Duration;

use allot_api::control::ExecRequest;
use allot_api::job::{JobFile, check_snapshot_id};
use allot_api::query::FilesQuery;
use allot_api::value::Words;
use allot_core::job::Phase;
use allot_core::refusal::quoted;
use allot_core::{Refusal, RefusalKind, WorkerId, refuse};
use allot_executor::frames::converse;
use allot_executor::{
    Chunks, EndedWorker, Exec, Program, Stream, archives, blocking_reader, drain, no_chunks, produce, produce_blocking,
};
use axum::extract::{FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use flate2::Compression;
use flate2::read::GzEncoder;
use futures_util::StreamExt;

use super::error::ApiError;
use super::extract::{Body, Id, Names, Params};
use super::target::{Target, asks_for_upgrade};
use super::{App, AppState};
use crate::access::Caller;
use crate::services::snapshots;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Returns a request's body, however long.
fn upload(request: Request) -> Chunks {
    let mut body = request.into_body().into_data_stream();
    produce(async move |output| {
        while let Some(chunk) = tokio::time::timeout(LONGEST_PAUSE, body.next()).await? {
            _ = output.send(Ok(chunk.map_err(io::Error::other)?.into())).await;
        }
        Ok(())
    })
}

fn check_path(path: &str) -> Result<(), Refusal> {
    if path.is_empty() || path.contains('\0') || path.len() > 4096 {
        refuse!(Invalid, "{} is no path; write `.` for the job's folder", quoted(path));
    }
    Ok(())
}

fn cannot_copy(target: &Target, error: impl Into<anyhow::Error>) -> Refusal {
    let message = format!("the files of job {} cannot be copied: {:#}", target.stored.job.id, error.into());
    Refusal::new(RefusalKind::Conflict, message)
}

impl Target {
    async fn start(&self, app: &AppState, command: Exec) -> Result<Box<dyn Stream>, Refusal> {
        let worker = self.live_worker()?;
        let id = worker.job;
        if self.stored.job.live_workers().any(|(live, facts)| live == worker && facts.phase == Phase::Starting) {
            refuse!(Conflict, "worker {} of job {id} is still starting; try once it runs", self.number);
        }
        app.engine.executor.exec(worker, command).await.map_err(|error| {
            Refusal::new(
                RefusalKind::Conflict,
                format!("job {id} cannot be entered ({error:#}); check that it still runs"),
            )
        })
    }
}

/// Runs a command beside a worker. With `Connection: upgrade` and `Upgrade: tcp`, the answer is 101 and the connection
/// then carries frames both ways. Without them nothing is run, and 204 says that the caller could.
#[utoipa::path(
    post, path = "/jobs/{id}/exec", params(("id" = String, Path)), request_body = ExecRequest,
    responses((status = 101), (status = 204))
)]
pub async fn exec(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    mut request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let upgrade = asks_for_upgrade(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let Body(ExecRequest { command, worker, terminal_size }) = Body::from_request(request, &()).await?;
    let target = Target::find(&app, caller, id, worker).await?;
    JobFile { command: Some(Words::Many(command.clone())), ..JobFile::default() }.check_runnable()?;
    let worker = target.live_worker()?;
    let Some(upgrade) = upgrade else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    // Its arguments may hold secrets.
    target.audit(&app, &format!("ran {} beside", quoted(&command[0]))).await?;
    let inside = target.start(&app, Exec { argv: command, terminal: terminal_size.map(Into::into) }).await?;
    Ok(target.tunnel(app, worker, upgrade, inside))
}

/// A worker's file or folder, as a tar archive. A folder's first entry is `./`.
#[utoipa::path(
    get, path = "/jobs/{id}/files", params(("id" = String, Path), FilesQuery),
    responses((status = 200, body = String, content_type = "application/x-tar"))
)]
pub async fn read_files(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Params(FilesQuery { path, worker }): Params<FilesQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let target = Target::find(&app, caller, id, worker).await?;
    check_path(&path)?;
    let job = &target.stored.job;
    let latest = job.attempts.last().and_then(|last| Some((last.number, last.workers.get(target.number as usize)?)));
    let Some((attempt, placed)) = latest else {
        refuse!(Conflict, "job {id} has not started, so it has no files; try once it has");
    };
    target.audit(&app, &format!("copied {} from", quoted(&path))).await?;
    let mut archive = if target.live_worker().is_ok() {
        converse(target.start(&app, archives::pack_path(&path).into()).await?, no_chunks())
    } else {
        let program = Program::of_job(id, &target.stored.request.details()?, target.run_as());
        let layout = app.engine.view().layout.clone();
        let worker = EndedWorker {
            id: WorkerId { job: id, attempt, worker: target.number },
            workspace: &job.spec.workspace,
            node: layout.nodes.get(placed.placement.node.index()).map_or("", |node| &node.machine.name),
            program: &program,
        };
        app.engine.executor.read_files(worker, &path).await.map_err(|error| cannot_copy(&target, error))?
    };
    // A missing path shows at once. A later error breaks the response off.
    let first = archive.next().await.transpose().map_err(|error| cannot_copy(&target, error))?;
    let rest = produce(async move |output| {
        let copy = async {
            while let Some(chunk) = archive.next().await {
                _ = output.send(chunk).await;
            }
        };
        tokio::select!(() = copy => Ok(()), () = target.loses_right(&app) => Err(io::ErrorKind::PermissionDenied.into()))
    });
    let body = axum::body::Body::from_stream(futures_util::stream::iter(first.map(Ok)).chain(rest));
    Ok(([(header::CONTENT_TYPE, "application/x-tar"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body))
}

/// Copies the one file or folder in a tar archive to a path of a running worker, as `cp -R` would.
#[utoipa::path(
    put, path = "/jobs/{id}/files", params(("id" = String, Path), FilesQuery),
    request_body(content = String, content_type = "application/octet-stream"), responses((status = 204))
)]
pub async fn write_files(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Params(FilesQuery { path, worker }): Params<FilesQuery>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let target = Target::find(&app, caller, id, worker).await?;
    check_path(&path)?;
    target.live_worker()?;
    target.audit(&app, &format!("copied to {} of", quoted(&path))).await?;
    let command = target.start(&app, archives::unpack_to_path(&path).into()).await?;
    let archive = upload(request);
    let zipped = produce_blocking(|to| {
        io::copy(&mut GzEncoder::new(blocking_reader(archive), Compression::none()), to).map(drop)
    });
    drain(converse(command, zipped)).await.map_err(|error| cannot_copy(&target, error))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Says whether the caller has this snapshot, and if so keeps it for another hour.
#[utoipa::path(get, path = "/snapshots/{snapshot}", params(("snapshot" = String, Path)), responses((status = 204)))]
pub async fn find_snapshot(State(app): App, caller: Caller, Names(id): Names<String>) -> Result<StatusCode, ApiError> {
    check_snapshot_id(&id)?;
    if !app.engine.archives.touch(&archives::snapshot_name(&caller.name, &id)).await? {
        refuse!(NotFound, "you have no snapshot {id}; upload it");
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Stores a gzipped tar archive of a folder under its SHA-256, for jobs' `snapshot_id`. It expires with the last job
/// that uses it, or after an hour if none does.
#[utoipa::path(
    put, path = "/snapshots/{snapshot}", params(("snapshot" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"), responses((status = 204))
)]
pub async fn put_snapshot(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    check_snapshot_id(&id)?;
    if !caller.user.admin && caller.user.workspaces.is_empty() {
        refuse!(Forbidden, "user `{}` is in no workspace; a server administrator adds them to one", caller.name);
    }
    // Jobs that wait rely on what is stored under this id, so it is never replaced.
    if app.engine.archives.touch(&archives::snapshot_name(&caller.name, &id)).await? {
        drain(upload(request)).await?;
    } else {
        snapshots::store(&app.engine, &caller.name, &id, upload(request)).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
