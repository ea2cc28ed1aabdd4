//! `allot run`.

use std::process::ExitCode;

use allot_api::job::JobFile;
use allot_api::status::JobStatus;
use allot_core::job::State;
use anyhow::Result;
use reqwest::Method;

use crate::client::Client;
use crate::follow::Follower;
use crate::job_flags::JobFlags;
use crate::signals::Interrupts;
use crate::{connect, output, terminal};

const INTERRUPTED: u8 = 128 + 2;

#[derive(clap::Args)]
pub struct Args {
    /// Give the job this terminal, as in `allot run --pty -- bash`
    #[arg(long)]
    pty: bool,
    #[command(flatten)]
    job: JobFlags,
}

pub async fn run(args: Args, json: bool) -> Result<ExitCode> {
    let file = args.job.into_job()?;
    let pty = args.pty || file.pty;
    let file = JobFile { pty, terminal_size: pty.then(terminal::size).flatten(), ..file };
    let client = connect::existing_or_new().await?;
    // Caught before submitting, so that there is no moment at which Ctrl-C would leave the job behind. A lost
    // connection leaves a training run going, but not a shell that nobody could reach again.
    let mut interrupts = Interrupts::catch()?;
    if pty {
        interrupts.catch_hangup_too()?;
    }
    let job = client.create_job(&["jobs"], &file).await?;
    let id = job.facts.id.clone();

    let follower = Follower { client: &client, follow: true, attempt: None, worker: None, json };
    let typing = async { if pty { terminal::attach(&client, job.clone()).await } else { Ok(()) } };
    let mut was_interrupted = false;
    let cancelling = async {
        interrupts.next().await;
        was_interrupted = true;
        output::note(&format!("cancelling job {id}; press Ctrl-C again to leave without waiting for it to stop"));
        tokio::select!(cancelled = cancel(&client, &id) => cancelled?, () = interrupts.next() => return Ok(()));
        interrupts.next().await;
        anyhow::Ok(())
    };
    let ended = tokio::select! {
        ended = async { tokio::try_join!(follower.print(job.clone()), typing) } => ended,
        left = cancelling => return left.map(|()| ExitCode::from(INTERRUPTED)),
    };
    if ended.as_ref().is_err_and(output::is_broken_pipe) {
        cancel(&client, &id).await?;
    }
    let code = conclude(&ended?.0);
    Ok(ExitCode::from(if was_interrupted { INTERRUPTED } else { code }))
}

async fn cancel(client: &Client, id: &str) -> Result<()> {
    client.persist(async || client.send(Method::POST, &["jobs", id, "cancel"], |request| request).await).await.map(drop)
}

/// A job that did not succeed never gives 0, even if it exited 0 when it was stopped.
fn conclude(job: &JobStatus) -> u8 {
    if job.facts.is(State::Succeeded) {
        return 0;
    }
    output::note(&super::jobs::verdict(job));
    job.facts.exit_code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).max(1)
}
