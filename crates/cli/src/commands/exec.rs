//! `allot exec` and `allot attach`.

use std::io::{self, Write};
use std::process::ExitCode;

use allot_api::control::ExecRequest;
use allot_api::job::WindowSize;
use allot_api::status::JobStatus;
use allot_core::job::State;
use allot_executor::frames::{Frame, FrameReader};
use anyhow::{Result, bail, ensure};
use reqwest::Method;
use tokio::signal::unix::{SignalKind, signal};

use super::jobs::state_line;
use crate::client::Client;
use crate::follow::Follower;
use crate::signals::Interrupts;
use crate::{connect, input, output, terminal};

/// How much of a terminal's past output `attach` shows again.
const LINES_REPLAYED: u64 = 20;

#[derive(clap::Args)]
pub struct Args {
    id: String,
    /// Which worker, from 0 [default: 0]
    #[arg(long, value_name = "N")]
    worker: Option<u32>,
    /// Give the command this terminal
    #[arg(long, short = 't')]
    pty: bool,
    /// The program and its arguments [default: a shell, with --pty]
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<String>,
}

/// Returns a job once it has started or ended.
pub async fn await_start(client: &Client, id: &str) -> Result<JobStatus> {
    let job = client.status(id).await?;
    if job.facts.is(State::Pending) && job.array.is_none() && !job.hidden {
        output::note(&state_line(&job));
    }
    client.wait_for_start(job).await
}

pub async fn exec(Args { id, worker, mut pty, mut command }: Args) -> Result<ExitCode> {
    if command.is_empty() {
        command = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"].map(str::to_owned).into();
        pty = true;
    }
    let client = connect::existing().await?;
    let id = await_start(&client, &id).await?.facts.id;
    converse(&client, &id, worker, command, pty).await
}

/// Runs a command beside a worker, with this process's streams, and returns its exit code.
pub async fn converse(
    client: &Client,
    id: &str,
    worker: Option<u32>,
    command: Vec<String>,
    pty: bool,
) -> Result<ExitCode> {
    let terminal_size = pty.then(|| terminal::size().unwrap_or(WindowSize::DEFAULT));
    let body = ExecRequest { command, worker, terminal_size };
    let connection = client.upgrade(Method::POST, &["jobs", id, "exec"], |request| request.json(&body)).await?;
    let (from, mut to) = tokio::io::split(connection);
    let mut interrupts = Interrupts::catch()?;
    let _raw = pty.then(terminal::RawMode::enter);
    let mut resized = signal(SignalKind::window_change())?;
    let send = async {
        let mut keys = match pty {
            true => terminal::keys(),
            false if terminal::is_anothers() => return Frame::Input(Vec::new()).send(&mut to).await,
            false => input::chunks(),
        };
        loop {
            tokio::select! {
                data = keys.recv() => match data {
                    Some(data) => Frame::Input(data).send(&mut to).await?,
                    None => return Ok(()),
                },
                _ = resized.recv(), if pty => if let Some(size) = terminal::size() {
                    Frame::Resize(size.into()).send(&mut to).await?;
                },
            }
        }
    };
    let receive = async {
        let mut frames = FrameReader::new(from);
        while let Ok(Some(frame)) = frames.next().await {
            match frame {
                Frame::Stdout(data) => tokio::task::spawn_blocking(move || output::bytes(&data)).await??,
                Frame::Stderr(data) => io::stderr().write_all(&data)?,
                Frame::Exit(code) => return Ok(ExitCode::from(code)),
                _ => {}
            }
        }
        match client.status(id).await {
            Ok(job) if !job.facts.is(State::Running) => {
                bail!("the command ended with its worker; {}", state_line(&job))
            }
            _ => bail!("the command ended with its worker, or the connection to job {id} was lost"),
        }
    };
    tokio::select! {
        code = receive => code,
        () = async { _ = send.await; std::future::pending().await } => unreachable!("it never returns"),
        () = interrupts.next() => Ok(ExitCode::from(128 + 2)),
    }
}

pub async fn attach(id: &str) -> Result<ExitCode> {
    let client = connect::existing().await?;
    let job = client.status(id).await?;
    let id = job.facts.id.clone();
    ensure!(!job.facts.has_ended(), "{}, so it has no terminal any more", state_line(&job));
    ensure!(job.pty, "job {id} has no terminal of yours; use `allot logs -f {id}`, or `allot exec {id}` for a shell");
    let mut interrupts = Interrupts::catch()?;
    let follower = Follower { follow: true, tail: Some(LINES_REPLAYED), ..Follower::new(&client) };
    tokio::select! {
        ended = async { tokio::try_join!(terminal::attach(&client, job.clone()), follower.print(job.clone())) } => {
            Ok(ExitCode::from(super::run::conclude(&ended?.1)))
        }
        () = interrupts.next() => Ok(ExitCode::from(128 + 2)),
    }
}
