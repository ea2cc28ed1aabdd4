//! `allot server`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use allot_api::admin::ServerStatus;
use allot_core::units::count;
use allot_server::Home;
use anyhow::{Context, Result, bail};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};

use super::backup;
use super::serve::{ConfigFlags, SchedulingFlags, StateFlags};
use crate::client::{self, Client};
use crate::connect::{self, Source};
use crate::output::{self, text};

const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Start a server in the background
    Start {
        #[command(flatten)]
        config: ConfigFlags,
        #[command(flatten)]
        scheduling: SchedulingFlags,
        /// [default: a free port on 127.0.0.1]
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        /// Serve plain HTTP beyond loopback too, as behind a proxy
        #[arg(long)]
        plain_http: bool,
    },
    /// Stop the server. Running jobs go on, and the next server adopts them
    Stop,
    /// Describe the server
    Status,
    /// Copy the running server's SQLite database to a new file, which holds secrets
    Backup { file: PathBuf },
    /// Put a backup in the place of a stopped server's SQLite database, which is kept beside it
    Restore {
        file: PathBuf,
        #[command(flatten)]
        state: StateFlags,
    },
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    match verb {
        Verb::Start { config, scheduling, listen, plain_http } => {
            let listen = listen.into_iter().flat_map(|address| ["--listen".into(), address.into()]);
            let flags = listen.chain(plain_http.then(|| "--plain-http".into())).chain(scheduling.arguments());
            start(flags.chain(config.arguments()?).collect(), json).await
        }
        Verb::Backup { file } => backup::make(&file, json).await,
        Verb::Restore { file, state } => backup::restore(&file, state, json).await,
        Verb::Stop => stop(json).await,
        Verb::Status => describe(&connect::existing().await?, json).await,
    }
}

async fn start(arguments: Vec<OsString>, json: bool) -> Result<()> {
    let home = Home::from_environment()?;
    let (info, is_new) = connect::start(&home, &arguments).await?;
    if !is_new && !arguments.is_empty() {
        bail!(
            "a server is already running at {}; stop it first, or give it a cluster file with `allot apply`",
            info.url
        );
    }
    if !matches!(Source::from_environment(), Ok(Source::Home(_))) {
        output::note(&format!(
            "other commands go to another server; set ALLOT_HOME={} for this one, with no ALLOT_URL",
            home.path().display()
        ));
    }
    describe(&Client::new(Source::Home(home))?, json).await
}

async fn stop(json: bool) -> Result<()> {
    // Prefer the server that `allot server start` started to a shared one, unless ALLOT_URL is set.
    let own =
        Home::from_environment().ok().filter(|home| home.is_occupied() && connect::variable("ALLOT_URL").is_none());
    let source = own.map_or_else(Source::from_environment, |home| Ok(Source::Home(home)))?;
    let client = connect::existing_at(source.clone()).await?;
    if source.locate(0).is_err() {
        output::note("no server is running");
        return Ok(());
    }
    // A standby would pass the request on, and its leader would stop instead.
    if let Source::Home(home) = &source
        && let Some(info) = home.running_server()
        && client
            .once::<ServerStatus>(&["server"])
            .await
            .map_or_else(|error| client::is_outage(&error), |status| status.pid != info.pid)
    {
        kill_process(Pid::from_raw(info.pid as i32).context("server.json names no process")?, Signal::TERM)?;
        until(async || !home.is_occupied(), info.pid).await?;
        return if json {
            output::json(&serde_json::json!({"pid": info.pid}))
        } else {
            output::line("stopped the server")
        };
    }
    let status: ServerStatus = client.call(Method::POST, &["server", "stop"], |request| request).await?;
    // Wait until the server is gone, so that the next command can start another at once.
    let is_gone = async || match &source {
        Source::Home(home) => !home.is_occupied() || home.running_server().is_some_and(|info| info.pid != status.pid),
        Source::Fixed { .. } | Source::Socket(..) => {
            !client.once::<ServerStatus>(&["server"]).await.is_ok_and(|now| now.started_at == status.started_at)
        }
    };
    until(is_gone, status.pid).await?;
    match status.jobs {
        _ if json => output::json(&status),
        0 => output::line("stopped the server"),
        jobs => output::line(&format!(
            "stopped the server, with {} left; those that run go on, and the next server adopts them",
            count(jobs, "job")
        )),
    }
}

async fn until(is_gone: impl AsyncFn() -> bool, pid: u32) -> Result<()> {
    let gone = async {
        while !is_gone().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(STOP_TIMEOUT, gone)
        .await
        .ok()
        .with_context(|| format!("the server has not stopped; its pid is {pid}"))
}

async fn describe(client: &Client, json: bool) -> Result<()> {
    let status: ServerStatus = client.get(&["server"]).await?;
    if json {
        return output::json(&status);
    }
    output::fields([
        ("url", status.url),
        ("fingerprint", text(&status.fingerprint)),
        ("pid", status.pid.to_string()),
        ("version", status.version),
        ("executor", status.executor),
        ("containers", status.container_runtime.unwrap_or("none".to_owned())),
        ("memory requests", if status.enforces_memory { "enforced" } else { "counted, but not enforced" }.to_owned()),
        (
            "accounts",
            text(&status.shared_account.map(|name| format!("not root, so all users' jobs share Unix account {name}"))),
        ),
        ("unfinished jobs", status.jobs.to_string()),
        ("planners", status.planners.max(1).to_string()),
        ("conflicts", status.conflicts.to_string()),
        ("Mesos API", text(&status.mesos_url)),
        ("troubles", status.troubles.join("; ")),
    ])
}
