//! Reading this process's standard input, and passing it on to a job that has `stdin`.

use std::io::{self, Read};

use allot_api::query::InputQuery;
use allot_api::status::JobStatus;
use allot_core::RefusalKind;
use allot_core::job::State;
use anyhow::{Context, Result, bail};
use reqwest::Method;
use tokio::sync::mpsc;

use crate::client::{Client, has_code};

/// A request takes what has gathered, up to about this much.
const REQUEST_BYTES: usize = 3 << 20;

/// Returns standard input's chunks. The last is empty, unless reading fails.
pub fn chunks() -> mpsc::Receiver<Vec<u8>> {
    let (sender, chunks) = mpsc::channel(64);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() || length == 0 {
                break;
            }
        }
    });
    chunks
}

/// Passes on all of standard input, and returns when the job ends. Input cannot be read twice, so this fails if some may
/// have been lost, or if the job starts again.
pub async fn pass_on(client: &Client, job: JobStatus) -> Result<()> {
    let id = job.facts.id.clone();
    let latest = |job: &JobStatus| job.attempts.last().map(|last| last.facts.number);
    let mut job = client.wait_for_start(job).await?;
    let attempt = latest(&job);
    let mut chunks = chunks();
    let send = async {
        let mut last = false;
        while !last {
            let mut data = chunks.recv().await.context("standard input cannot be read")?;
            last = data.is_empty();
            while data.len() < REQUEST_BYTES
                && let Ok(more) = chunks.try_recv()
            {
                last = more.is_empty();
                data.extend(more);
            }
            // This waits out a restart of the server, before any of these bytes could be lost to it.
            client.wait(&id, None, Some(0)).await?;
            let query = InputQuery { attempt, last: Some(last) };
            client.send(Method::POST, &["jobs", &id, "input"], |request| request.query(&query).body(data)).await?;
        }
        std::future::pending::<Result<()>>().await
    };
    let send = async {
        let failure = send.await;
        // A job that ends without reading all its input has lost nothing. The server then refuses the rest, a little
        // before the end shows. Any other failure has kept input from a job that may have wanted it.
        let is_refused = failure.as_ref().is_err_and(|error| has_code(error, RefusalKind::Conflict));
        if is_refused && client.wait(&id, None, Some(30)).await?.facts.has_ended() {
            return Ok(());
        }
        failure.context("some of its input may have been lost")
    };
    let watch = async {
        while !job.facts.has_ended() {
            job = client.wait(&id, Some(job.revision), None).await?;
            if job.facts.is(State::Pending) || latest(&job) != attempt {
                bail!("it would start again, and its input cannot be read twice");
            }
        }
        Ok(())
    };
    tokio::select!(result = send => result, result = watch => result)
}
