//! `allot serve` and `allot server`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use allot_api::admin::ServerStatus;
use allot_api::value::{self, OfferOrderName, Planners};
use allot_core::offers::USUAL_TIMEOUT;
use allot_core::units::count;
use allot_core::{Refusal, Span, refuse};
use allot_server::home::Home;
use allot_server::{Offers, Options};
use anyhow::{Context, Result, bail};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::client::{self, Client};
use crate::connect::{self, Source};
use crate::output::{self, text};
use crate::signals::Interrupts;

const SYSTEM_HOME: &str = "/var/lib/allot";
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct ConfigFlags {
    /// A cluster file, applied now and from now on whenever it has changed since it last was
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Remove what the cluster file leaves out, and GPUs that can no longer be found
    #[arg(long)]
    prune: bool,
    /// Apply the cluster file even where that evicts or cancels jobs
    #[arg(long, requires = "config")]
    force: bool,
}

#[derive(clap::Args)]
pub struct SchedulingFlags {
    /// Plan on this many threads, so that a search for a gang holds up no other job [default: 1]
    #[arg(long, value_name = "N")]
    planners: Option<Planners>,
    /// Make offers to Mesos frameworks here, such as 127.0.0.1:5050
    #[arg(long, value_name = "ADDR")]
    mesos_listen: Option<String>,
    /// Who is offered room first: fair or priority [default: fair]
    #[arg(long, value_name = "ORDER", requires = "mesos_listen")]
    mesos_order: Option<OfferOrderName>,
    /// Rescind an offer that has had no answer for so long [default: 30s]
    #[arg(long, value_name = "TIME", requires = "mesos_listen", value_parser = offer_timeout)]
    mesos_offer_timeout: Option<value::Duration>,
}

fn offer_timeout(text: &str) -> Result<value::Duration, Refusal> {
    match text.parse()? {
        value::Duration(timeout) if timeout < Span::secs(1) => {
            refuse!(Invalid, "no framework could answer so soon; give 1s or more")
        }
        timeout => Ok(timeout),
    }
}

impl SchedulingFlags {
    fn arguments(self) -> impl Iterator<Item = OsString> {
        let flags = [
            ("planners", text(&self.planners)),
            ("mesos-listen", text(&self.mesos_listen)),
            ("mesos-order", text(&self.mesos_order)),
            ("mesos-offer-timeout", text(&self.mesos_offer_timeout)),
        ];
        flags.into_iter().filter(|(_, value)| !value.is_empty()).map(|(flag, value)| format!("--{flag}={value}").into())
    }
}

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    config: ConfigFlags,
    #[command(flatten)]
    scheduling: SchedulingFlags,
    /// Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7700", overrides_with = "listen")]
    listen: String,
    /// Also listen on this Unix socket, where users are known by their Unix accounts
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Be this machine's server: the socket is /run/allot/allot.sock, and ALLOT_HOME defaults to /var/lib/allot
    #[arg(long)]
    system: bool,
    /// sqlite://PATH, or postgres://HOST/NAME, which several servers may share [default: allot.db in ALLOT_HOME]
    #[arg(long, value_name = "URL", env = "ALLOT_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// What runs the jobs
    #[arg(long, default_value = "local", value_parser = ["local", "kubernetes"])]
    executor: String,
    /// How other servers on the same database reach this one [default: the --listen address, or this host's name]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// How application masters reach the server; several with commas [default: its own address]
    #[arg(long, value_name = "URL")]
    job_url: Option<String>,
    /// Serve HTTPS with this certificate chain, in PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Take the token of `admin` from this file [default: make one, and keep it in ALLOT_HOME]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let in probes that have the token in this file. It serves for nothing else
    #[arg(long, value_name = "FILE")]
    probe_token_file: Option<PathBuf>,
    /// Let the token in this file read /metrics. It serves for nothing else
    #[arg(long, value_name = "FILE")]
    metrics_token_file: Option<PathBuf>,
    /// On Kubernetes, read GPU, disk and network figures from this Prometheus
    #[arg(long, value_name = "URL", env = "ALLOT_PROMETHEUS", hide_env_values = true)]
    prometheus: Option<String>,
    /// Leave the terminal's session, as a server started by a client does
    #[arg(long, hide = true)]
    detach: bool,
}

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
    },
    /// Stop the server. Running jobs go on, and the next server adopts them
    Stop,
    /// Describe the server
    Status,
}

pub async fn serve(args: ServeArgs) -> Result<()> {
    if args.detach {
        rustix::process::setsid()?;
    }
    // The libraries would repeat, at each retry, what the server says once.
    let own_only = filter_fn(|line| line.target().starts_with("allot"));
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    logger.finish().with(own_only).init();
    let ConfigFlags { config, prune, force } = args.config;
    let database = args.database.filter(|url| !url.is_empty());
    let prometheus = args.prometheus.filter(|url| !url.is_empty());
    if prometheus.is_some() && args.executor != "kubernetes" {
        bail!("--prometheus is for --executor kubernetes, and this machine is measured without it; leave it out");
    }
    let SchedulingFlags { planners, mesos_listen, mesos_order, mesos_offer_timeout } = args.scheduling;
    args.job_url.iter().try_for_each(|urls| connect::split_urls(urls).map(drop)).context("--job-url is not usable")?;
    let options = Options {
        planners: planners.map_or(1, |count| count.0),
        offers: mesos_listen.map(|listen| Offers {
            listen,
            order: mesos_order.map(|order| order.0).unwrap_or_default(),
            timeout: mesos_offer_timeout.map_or(USUAL_TIMEOUT, |timeout| timeout.0),
        }),
        job_url: args.job_url,
        home: match connect::variable("ALLOT_HOME") {
            None if args.system => Home::at(SYSTEM_HOME.as_ref())?,
            _ => Home::from_environment()?,
        },
        socket: args.socket.or(args.system.then(|| connect::SYSTEM_SOCKET.into())),
        listen: args.listen,
        advertise: args.advertise,
        on_kubernetes: args.executor == "kubernetes",
        tls: args.tls_cert.zip(args.tls_key),
        token_file: args.token_file,
        probe_token_file: args.probe_token_file,
        metrics_token_file: args.metrics_token_file,
        prometheus,
        database,
        config,
        prune,
        force,
    };
    let mut interrupts = Interrupts::catch()?;
    // Once relative paths have been read, a background server lets go of its client's folder.
    let ready = |_: &_| _ = args.detach.then(|| std::env::set_current_dir("/"));
    allot_server::serve(options, ready, interrupts.next()).await
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    match verb {
        Verb::Start { config, scheduling, listen } => start(config, scheduling, listen, json).await,
        Verb::Stop => stop(json).await,
        Verb::Status => describe(&connect::existing().await?, json).await,
    }
}

async fn start(flags: ConfigFlags, scheduling: SchedulingFlags, listen: Option<String>, json: bool) -> Result<()> {
    let mut arguments: Vec<OsString> = listen
        .into_iter()
        .flat_map(|address| ["--listen".into(), address.into()])
        .chain(scheduling.arguments())
        .collect();
    if let Some(config) = flags.config {
        arguments.extend(["--config".into(), std::path::absolute(config)?.into()]);
    }
    arguments.extend(flags.prune.then(|| "--prune".into()).into_iter().chain(flags.force.then(|| "--force".into())));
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
    // What `start` started comes before a server that is shared, unless that is named.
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
            .map_or_else(|error| client::is_outage(&error), |it| it.pid != info.pid)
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
    // So that the next command may start another at once.
    let is_gone = async || match &source {
        Source::Home(home) => !home.is_occupied() || home.running_server().is_some_and(|info| info.pid != status.pid),
        Source::Fixed { .. } | Source::Socket(_) => {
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
