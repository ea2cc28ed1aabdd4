//! A job's whole log, a line to a chunk. After a break the client skips as many chunks as it has printed, so each reply
//! must begin as the last did: attempts and workers come one after another, never mixed.

use std::io;
use std::sync::Arc;

use allot_core::WorkerId;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};

use super::Query;
use crate::access::Caller;
use crate::http::error::ApiError;
use crate::http::extract::Id;
use crate::http::streams::Reading;
use crate::http::{App, AppState};

const LONGEST_LINE: usize = 64 << 10;

/// Splits a log into one chunk for each line. A line break is added to a last line that has none.
fn lines(chunks: impl Stream<Item = io::Result<Vec<u8>>>) -> impl Stream<Item = io::Result<Vec<u8>>> {
    let mut line = Vec::new();
    let cut = chunks.map_ok(Some).chain(stream::iter([Ok(None)])).map_ok(move |chunk| {
        let mut whole = Vec::new();
        for byte in chunk.unwrap_or_else(|| if line.is_empty() { Vec::new() } else { vec![b'\n'] }) {
            line.push(byte);
            if byte == b'\n' || byte == b'\r' || line.len() == LONGEST_LINE {
                whole.push(Ok(std::mem::take(&mut line)));
            }
        }
        stream::iter(whole)
    });
    cut.try_flatten()
}

fn read(
    app: Arc<AppState>,
    reading: Reading,
    workers: Vec<WorkerId>,
    follow: bool,
) -> impl Stream<Item = io::Result<Vec<u8>>> {
    let each = stream::iter(workers).then(move |worker| {
        let app = app.clone();
        let reading = reading.clone();
        async move { lines(app.log(&reading, worker, 0, follow).await) }
    });
    each.flatten()
}

pub async fn logs(State(app): App, caller: Caller, Id(id): Id, query: Query) -> Result<impl IntoResponse, ApiError> {
    let reading = app.job_to_read(&caller, id).await?;
    let job = reading.job.clone();
    let workers_of = |attempt, workers| (0..workers as u32).map(move |worker| (attempt, worker));
    let workers = job.attempts.iter().flat_map(|attempt| workers_of(attempt.number, attempt.workers.len()));
    let workers: Vec<WorkerId> = workers.map(|(attempt, worker)| WorkerId { job: job.id, attempt, worker }).collect();
    let mut skipped = 0;
    if let Some(tail @ 1..) = query.number("tail")? {
        let first_live =
            job.live_workers().next().and_then(|(live, _)| workers.iter().position(|&worker| worker == live));
        let so_far = workers[..first_live.map_or(workers.len(), |at| at + 1)].to_vec();
        skipped = read(app.clone(), reading.clone(), so_far, false).count().await.saturating_sub(tail);
    }
    let note =
        query.is_true("verbose").then(|| Ok(b"allot: `verbose` has no effect, since no times are kept\n".to_vec()));
    let body = stream::iter(note).chain(read(app, reading, workers, true).skip(skipped));
    Ok((crate::http::streams::AS_TEXT, axum::body::Body::from_stream(body)))
}
