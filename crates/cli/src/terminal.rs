//! Joining this terminal to a job's. Its output arrives as its log; this file sends the keys and the window's size.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_api::job::WindowSize;
use allot_api::status::JobStatus;
use allot_core::RefusalKind;
use anyhow::Result;
use reqwest::{Method, RequestBuilder};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::client::{Client, RETRY_PAUSE, has_code};

/// A shell that is still setting up its terminal loses an end-of-file, so it is repeated.
const REPEAT_EOF: Duration = Duration::from_millis(250);
const EOF: u8 = 4;

static IS_RAW: AtomicBool = AtomicBool::new(false);

pub fn is_raw() -> bool {
    IS_RAW.load(Ordering::Relaxed)
}

/// Whether standard input is a terminal that this process, being in the background, would be paused for reading.
pub fn is_anothers() -> bool {
    let is_ours =
        || rustix::termios::tcgetpgrp(std::io::stdin()).is_ok_and(|group| group == rustix::process::getpgrp());
    std::io::IsTerminal::is_terminal(&std::io::stdin()) && !is_ours()
}

pub fn size() -> Option<WindowSize> {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0)?;
    Some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// A guard that keeps the terminal in raw mode, so that every key goes to the job, Ctrl-C included.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Option<RawMode> {
        let original = tcgetattr(io::stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok()?;
        IS_RAW.store(true, Ordering::Relaxed);
        Some(RawMode(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        IS_RAW.store(false, Ordering::Relaxed);
    }
}

pub fn keys() -> mpsc::Receiver<Vec<u8>> {
    let (sender, keys) = mpsc::channel(16);
    let (mut chunks, is_terminal) = (crate::input::chunks(), io::stdin().is_terminal());
    tokio::spawn(async move {
        while let Some(typed) = chunks.recv().await.filter(|typed| !typed.is_empty()) {
            _ = sender.send(typed).await;
        }
        // A terminal's input ends only when it hangs up, and that must not log the job's shell out.
        while !is_terminal && sender.send(vec![EOF]).await.is_ok() {
            tokio::time::sleep(REPEAT_EOF).await;
        }
    });
    keys
}

fn is_running(job: &JobStatus) -> bool {
    job.attempts.last().is_some_and(|attempt| attempt.facts.outcome.is_none())
}

async fn wait_while(client: &Client, job: &mut JobStatus, running: bool) -> Result<()> {
    while is_running(job) == running && !job.facts.has_ended() {
        *job = client.wait(&job.facts.id, Some(job.revision), None).await?;
    }
    Ok(())
}

/// Forwards input to the job until it ends. While the job is pending the terminal stays in normal mode, so that Ctrl-C
/// cancels it.
pub async fn attach(client: &Client, mut job: JobStatus) -> Result<()> {
    let id = job.facts.id.clone();
    let mut keys = keys();
    let mut resized = signal(SignalKind::window_change())?;
    let send = async |method: Method, route: &str, fill: &dyn Fn(RequestBuilder) -> RequestBuilder| {
        match client.persist(async || client.send(method.clone(), &["jobs", &id, route], fill).await).await {
            // The attempt has just ended.
            Err(error) if has_code(&error, RefusalKind::Conflict) => Ok(()),
            result => result.map(drop),
        }
    };
    let send_size = async || match size() {
        Some(size) => send(Method::PUT, "terminal-size", &|request| request.json(&size)).await,
        None => Ok(()),
    };
    while !job.facts.has_ended() {
        wait_while(client, &mut job, false).await?;
        // While the server is away no key can reach the job, so Ctrl-C is ours again.
        let keep_raw = async {
            let mut raw = None;
            loop {
                raw = if client.is_away() { None } else { raw.or_else(RawMode::enter) };
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        let forward = async {
            send_size().await?;
            loop {
                tokio::select! {
                    Some(typed) = keys.recv() => send(Method::POST, "input", &|request| request.body(typed.clone())).await?,
                    _ = resized.recv() => send_size().await?,
                }
            }
        };
        tokio::select! {
            biased;
            () = keep_raw => {}
            ended = wait_while(client, &mut job, true) => ended?,
            failed = forward => return failed,
        }
    }
    Ok(())
}

/// Reads a line without showing it.
pub fn ask_secret(prompt: &str) -> std::io::Result<String> {
    use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
    let input = std::io::stdin();
    let mut line = String::new();
    let original = tcgetattr(&input)?;
    let mut quiet = tcgetattr(&input)?;
    quiet.local_modes = (quiet.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    tcsetattr(&input, OptionalActions::Now, &quiet)?;
    eprint!("{prompt}");
    let read = input.read_line(&mut line);
    tcsetattr(&input, OptionalActions::Now, &original)?;
    read.map(|_| line)
}
