//! Routes that read a worker's log and write to its terminal.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use allot_api::job::{JobDetails, WindowSize};
use allot_api::query::{InputQuery, LogQuery};
use allot_core::job::Job;
use allot_core::units::count;
use allot_core::{JobId, Refusal, WorkerId, refuse};
use allot_executor::frames::Frame;
use allot_executor::{Chunks, LogKind, LogMark};
use allot_store::RetentionKind;
use axum::extract::State;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::IntoResponse;
use futures_util::future::{BoxFuture, FutureExt};

use super::error::ApiError;
use super::extract::{Body, Id, Params, Raw};
use super::target::worker_number;
use super::{App, AppState};
use crate::access::{Caller, Right};
use crate::engine::{Failure, Handle, Until};
use crate::services::clients::Attachment;

/// Headers that keep a browser from treating a log as a web page.
pub const AS_TEXT: [(HeaderName, &str); 2] =
    [(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
/// A followed log is polled after a pause that doubles from the first value to the second while the log stays silent.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));

/// Returns once a worker will write no more.
pub(super) async fn worker_ends(engine: Handle, worker: WorkerId) -> Result<(), Failure> {
    loop {
        let revision = engine.read(move |state| {
            let job = state.scheduler.cell().job(worker.job);
            Ok(job.filter(|job| job.live_workers().any(|(live, _)| live == worker)).map(|job| job.revision))
        });
        let Some(revision) = revision.await? else { return Ok(()) };
        engine.wait(worker.job, Until::ChangedFrom(revision)).await?;
    }
}

/// A job whose log a caller may read, for as long as they keep that right.
#[derive(Clone)]
pub struct Reading {
    pub job: Arc<Job>,
    has_terminal: bool,
    /// Whether the log is sent as frames.
    in_frames: bool,
    /// A job's own user attends it by reading its log.
    _attachment: Option<Attachment>,
    caller: Caller,
}

impl Reading {
    fn check(&mut self, engine: &Handle) -> Result<(), Refusal> {
        let view = engine.view();
        // A token may expire with no change to the view.
        if !Arc::ptr_eq(&view, &self.caller.view) || self.caller.token.is_some() {
            self.caller = self.caller.as_of(view)?;
        }
        self.caller.must(Right::ReadLog(&self.job.spec, self.has_terminal))
    }
}

/// Cuts a part of a log at its marks. A log from before there were marks is all standard output, with no times.
fn into_frames(chunk: &[u8], offset: u64, marks: &[LogMark]) -> Vec<u8> {
    let position = |mark: &LogMark| (mark.offset.saturating_sub(offset) as usize).min(chunk.len());
    let mut frames = Vec::new();
    let mut start = 0;
    let marked = [None].into_iter().chain(marks.iter().map(Some));
    for (mark, end) in marked.zip(marks.iter().map(position).chain([chunk.len()])) {
        if end > start {
            let data = chunk[start..end].to_vec();
            frames.extend(mark.map(|mark| Frame::Time(mark.at).encode()).unwrap_or_default());
            let frame = match mark.map_or(LogKind::Stdout, |mark| mark.kind) {
                LogKind::Stdout => Frame::Stdout(data),
                LogKind::Stderr => Frame::Stderr(data),
                LogKind::Gap => Frame::Gap(data),
            };
            frames.extend(frame.encode());
            start = end;
        }
    }
    frames
}

struct Tail {
    app: Arc<AppState>,
    reading: Reading,
    worker: WorkerId,
    offset: u64,
    /// A future that completes when the worker ends. It is `None` once no more output is awaited.
    ends: Option<BoxFuture<'static, Result<(), Failure>>>,
}

impl Tail {
    /// An error breaks the response off, so that a client does not take a cut log for a whole one.
    async fn next(mut self) -> io::Result<Option<(Vec<u8>, Tail)>> {
        let mut pause = PAUSES.0;
        loop {
            self.reading.check(&self.app.engine).map_err(io::Error::other)?;
            let executor = &self.app.engine.executor;
            let mut chunk = executor.read_log(self.worker, self.offset).await.map_err(io::Error::other)?;
            // Somebody who types is waiting for the echo.
            if !self.reading.has_terminal {
                pause = pause.max(executor.capabilities().log_poll_interval);
            }
            if !chunk.is_empty() {
                let start = self.offset;
                self.offset += chunk.len() as u64;
                if self.reading.in_frames {
                    let marks = executor.log_marks(self.worker, start..self.offset).await.map_err(io::Error::other)?;
                    chunk = into_frames(&chunk, start, &marks);
                }
                return Ok(Some((chunk, self)));
            }
            let Some(ends) = &mut self.ends else { return Ok(None) };
            tokio::select! {
                ended = ends => self.ends = ended.map(|()| None).map_err(io::Error::other)?,
                () = self.app.typing.notified() => pause = PAUSES.0,
                () = tokio::time::sleep(pause) => pause = PAUSES.1.min(pause * 2),
            }
        }
    }
}

impl AppState {
    fn attend(&self, caller: &Caller, job: &Job, details: &JobDetails) -> Option<Attachment> {
        let is_own = job.ending.is_none() && caller.may(Right::ActAsJob(&job.spec));
        let timeout = details.longest_detachment().filter(|_| is_own)?;
        Some(self.clients.watch(job.id, timeout))
    }

    pub async fn job_to_read(&self, caller: &Caller, id: JobId) -> Result<Reading, ApiError> {
        let stored = self.jobs.job_for(caller, id).await?;
        let details = stored.request.details().ok();
        let mut reading = Reading {
            // A job whose file cannot be read counts as having one, since a terminal's log is more private.
            has_terminal: details.as_ref().is_none_or(|details| details.terminal.is_some()),
            in_frames: false,
            _attachment: details.and_then(|details| self.attend(caller, &stored.job, &details)),
            job: stored.job.into(),
            caller: caller.clone(),
        };
        reading.check(&self.engine)?;
        Ok(reading)
    }

    pub async fn log(self: Arc<Self>, reading: &Reading, worker: WorkerId, offset: u64, follow: bool) -> Chunks {
        self.fetch_log(&reading.job, worker).await;
        self.fetched_log(reading, worker, offset, follow)
    }

    fn fetched_log(self: Arc<Self>, reading: &Reading, worker: WorkerId, offset: u64, follow: bool) -> Chunks {
        let ends = follow.then(|| worker_ends(self.engine.clone(), worker).boxed());
        Box::pin(futures_util::stream::try_unfold(
            Tail { app: self, reading: reading.clone(), worker, offset, ends },
            Tail::next,
        ))
    }

    async fn fetch_log(&self, job: &Job, worker: WorkerId) {
        let is_latest = job.attempts.last().is_some_and(|attempt| attempt.number == worker.attempt);
        if is_latest {
            self.engine.executor.fetch_log(job, worker).await;
        }
    }
}

/// One worker's output in one attempt: standard output and standard error together, as written.
#[utoipa::path(
    get, path = "/jobs/{id}/logs", params(("id" = String, Path), LogQuery),
    responses((status = 200, body = String, content_type = "text/plain"))
)]
pub async fn logs(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Params(query): Params<LogQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let reading = Reading { in_frames: query.frames == Some(true), ..app.job_to_read(&caller, id).await? };
    let job = &reading.job;
    let latest = job.attempts.last().map_or(0, |attempt| attempt.number);
    let number = worker_number(job, id, query.worker)?;
    let worker = WorkerId { job: id, attempt: query.attempt.unwrap_or(latest), worker: number };
    if query.attempt.is_some_and(|attempt| attempt == 0 || attempt > latest) {
        refuse!(
            NotFound,
            "job {id} has no attempt {}; it has had {}, counted from 1",
            worker.attempt,
            count(latest as usize, "attempt")
        );
    }
    if let Some(ending) = &job.ending
        && Some(ending.at) <= app.engine.reader.expired_until(RetentionKind::Logs).await?
        && app.engine.executor.log_length(worker).await? == 0
    {
        refuse!(
            NotFound,
            "the log of job {id} has expired; `retention` in the cluster file says how long logs are kept"
        );
    }
    let mut offset = query.offset.unwrap_or(0);
    app.fetch_log(job, worker).await;
    if let Some(lines) = query.lines {
        offset = offset.max(app.jobs.start_of_last_lines(worker, lines).await?);
    }
    if let Some(tail) = query.tail {
        offset = offset.max(app.engine.executor.log_length(worker).await?.saturating_sub(tail));
    }
    let mut chunks = app.fetched_log(&reading, worker, offset, query.follow.unwrap_or(false));
    if let Some(length) = query.length {
        if reading.in_frames {
            refuse!(Invalid, "`length` would cut a frame short; leave it or `frames` out");
        }
        chunks = Box::pin(futures_util::stream::unfold((chunks, length), |(mut chunks, left)| async move {
            let mut chunk = if left > 0 { futures_util::StreamExt::next(&mut chunks).await? } else { return None };
            let sent = chunk.as_mut().map_or(left, |bytes| {
                bytes.truncate(left as usize);
                bytes.len() as u64
            });
            Some((chunk, (chunks, left - sent)))
        }));
    }
    Ok((AS_TEXT, [("allot-offset", offset.to_string())], axum::body::Body::from_stream(chunks)))
}

/// The worker of a job's that takes what its own user types or sends.
struct Listener {
    worker: Option<WorkerId>,
    details: JobDetails,
    _attachment: Option<Attachment>,
}

impl Listener {
    async fn find(app: &AppState, caller: &Caller, id: JobId, attempt: Option<u32>) -> Result<Listener, ApiError> {
        let stored = app.jobs.job_for(caller, id).await?;
        caller.must(Right::ActAsJob(&stored.job.spec))?;
        let details = stored.request.details()?;
        let is_meant = |worker: &WorkerId| worker.worker == 0 && attempt.is_none_or(|number| number == worker.attempt);
        let worker = stored.job.live_workers().map(|(worker, _)| worker).find(is_meant);
        Ok(Listener { worker, _attachment: app.attend(caller, &stored.job, &details), details })
    }
}

/// Types into a running job's terminal, or writes to the standard input of one with `stdin`. That answers once the job has
/// taken the bytes.
#[utoipa::path(
    post, path = "/jobs/{id}/input", params(("id" = String, Path), InputQuery),
    request_body(content = String, content_type = "application/octet-stream"), responses((status = 204))
)]
pub async fn input(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Params(query): Params<InputQuery>,
    Raw(input): Raw,
) -> Result<StatusCode, ApiError> {
    let Listener { worker, details, _attachment } = Listener::find(&app, &caller, id, query.attempt).await?;
    match worker {
        Some(worker) if details.terminal.is_some() => app.engine.executor.type_into(worker, &input),
        Some(worker) if details.reads_input => {
            let is_last = query.last == Some(true);
            if let Err(error) = app.engine.executor.send_input(worker, input.into(), is_last).await {
                refuse!(Conflict, "job {id} may not have had this input ({error:#}); cancel it, if it has not ended");
            } else if is_last {
                app.clients.note_end_of_input(worker).await?;
            }
        }
        _ => refuse!(
            Conflict,
            "job {id} has no terminal or input open; it must be running, and submitted with `pty` or `stdin`"
        ),
    }
    app.typing.notify_waiters();
    Ok(StatusCode::NO_CONTENT)
}

/// Sets the size of a running job's terminal.
#[utoipa::path(put, path = "/jobs/{id}/terminal-size", params(("id" = String, Path)), request_body = WindowSize, responses((status = 204)))]
pub async fn resize(
    State(app): App,
    caller: Caller,
    Id(id): Id,
    Body(size): Body<WindowSize>,
) -> Result<StatusCode, ApiError> {
    let Listener { worker, details, .. } = Listener::find(&app, &caller, id, None).await?;
    let Some(worker) = worker.filter(|_| details.terminal.is_some()) else {
        refuse!(Conflict, "job {id} has no terminal open; it must be running, and submitted with `pty`");
    };
    app.engine.executor.resize_terminal(worker, size.into());
    Ok(StatusCode::NO_CONTENT)
}
