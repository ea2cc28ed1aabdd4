//! `allot serve`, and the flags that `allot server start` passes on to it.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use allot_api::value::{self, OfferOrderName, Planners};
use allot_core::offers::DEFAULT_TIMEOUT;
use allot_core::{Refusal, Span, refuse};
use allot_server::Home;
use allot_server::{Installation, Offers, Options};
use anyhow::{Context, Result, bail};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::connect;
use crate::output::text;
use crate::signals::Interrupts;

const SYSTEM_HOME: &str = "/var/lib/allot";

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

impl ConfigFlags {
    pub fn arguments(self) -> Result<Vec<OsString>> {
        let file = self.config.map(std::path::absolute).transpose()?;
        let file = file.into_iter().flat_map(|path| ["--config".into(), path.into()]);
        Ok(file.chain(self.prune.then(|| "--prune".into())).chain(self.force.then(|| "--force".into())).collect())
    }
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
    pub fn arguments(self) -> impl Iterator<Item = OsString> {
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
pub struct StateFlags {
    /// For this machine's server: the socket is /run/allot/allot.sock, and ALLOT_HOME defaults to /var/lib/allot
    #[arg(long)]
    pub system: bool,
    /// sqlite://PATH, or postgres://HOST/NAME, which several servers may share [default: allot.db in ALLOT_HOME]
    #[arg(long, value_name = "URL", env = "ALLOT_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
}

impl StateFlags {
    fn home(&self) -> Result<Home> {
        match connect::variable("ALLOT_HOME") {
            None if self.system => Home::at(SYSTEM_HOME.as_ref()),
            _ => Home::from_environment(),
        }
    }

    fn database(&self) -> Option<&str> {
        self.database.as_deref().filter(|url| !url.is_empty())
    }

    pub async fn installation(&self, on_kubernetes: bool) -> Result<Installation> {
        Installation::find(self.home()?, self.database(), on_kubernetes).await
    }
}

#[derive(clap::Args)]
pub struct Args {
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
    #[command(flatten)]
    state: StateFlags,
    /// Have jobs started by the service on this socket, so that they are outside the server's own systemd unit
    #[arg(long, value_name = "PATH")]
    launcher: Option<PathBuf>,
    /// What runs the jobs
    #[arg(long, default_value = "local", value_parser = ["local", "kubernetes"])]
    executor: String,
    /// How other servers on the same database reach this one [default: the --listen address, or this host's name]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// In a pod, its address: to advertise, and with IPv6 to listen on [::] in place of 0.0.0.0
    #[arg(long, value_name = "IP")]
    pod_ip: Option<IpAddr>,
    /// How application masters reach the server; several with commas [default: its own address]
    #[arg(long, value_name = "URL")]
    job_url: Option<String>,
    /// Serve HTTPS with this certificate chain, in PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// That certificate is self-signed, so have application masters know it by its fingerprint
    #[arg(long, requires = "tls_cert")]
    tls_pin: bool,
    /// Serve plain HTTP beyond loopback too, as behind a proxy [default: TLS there, with the server's own certificate]
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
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
    /// A file with the bearer token that Prometheus asks for
    #[arg(long, value_name = "FILE", requires = "prometheus")]
    prometheus_token_file: Option<PathBuf>,
    /// Leave the terminal's session, as a server started by a client does
    #[arg(long, hide = true)]
    detach: bool,
}

pub async fn run(args: Args) -> Result<()> {
    if args.detach {
        rustix::process::setsid()?;
    }
    // The libraries would repeat, at each retry, what the server says once.
    let own_only = filter_fn(|line| line.target().starts_with("allot"));
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    logger.finish().with(own_only).init();
    let ConfigFlags { config, prune, force } = args.config;
    let prometheus = args.prometheus.filter(|url| !url.is_empty());
    if prometheus.is_some() && args.executor != "kubernetes" {
        bail!("--prometheus is for --executor kubernetes, and this machine is measured without it; leave it out");
    }
    let SchedulingFlags { planners, mesos_listen, mesos_order, mesos_offer_timeout } = args.scheduling;
    if let Some(urls) = &args.job_url {
        connect::split_urls(urls).context("--job-url is not usable")?;
    }
    // A pod's manifest cannot know which kind of address the pod will have.
    let pod_ip = args.pod_ip;
    let of_pod_family = |listen: String| match listen.strip_prefix("0.0.0.0:") {
        Some(port) if pod_ip.is_some_and(|ip| ip.is_ipv6()) => format!("[::]:{port}"),
        _ => listen,
    };
    let listen = of_pod_family(args.listen);
    let port = listen.rsplit(':').next().and_then(|port| port.parse().ok());
    let advertise = args.advertise.or(pod_ip.zip(port).map(|address| SocketAddr::from(address).to_string()));
    let options = Options {
        planners: planners.map_or(1, |count| count.0),
        offers: mesos_listen.map(|listen| Offers {
            listen: of_pod_family(listen),
            order: mesos_order.map(|order| order.0).unwrap_or_default(),
            timeout: mesos_offer_timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0),
        }),
        job_url: args.job_url,
        home: args.state.home()?,
        launcher: args.launcher,
        socket: args.socket.or(args.state.system.then(|| connect::SYSTEM_SOCKET.into())),
        listen,
        advertise,
        on_kubernetes: args.executor == "kubernetes",
        tls: args.tls_cert.zip(args.tls_key),
        tls_pin: args.tls_pin,
        plain_http: args.plain_http,
        token_file: args.token_file,
        probe_token_file: args.probe_token_file,
        metrics_token_file: args.metrics_token_file,
        prometheus,
        prometheus_token_file: args.prometheus_token_file,
        database: args.state.database().map(str::to_owned),
        config,
        prune,
        force,
    };
    let mut interrupts = Interrupts::catch()?;
    let ready = |_: &_| {
        // Once relative paths have been read, a background server lets go of its client's folder.
        if args.detach {
            _ = std::env::set_current_dir("/");
        }
        // Notify systemd, so that `systemctl start` returns only when clients can connect.
        if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
            _ = UnixDatagram::unbound().and_then(|socket| socket.send_to(b"READY=1", systemd));
        }
    };
    allot_server::serve(options, ready, interrupts.next()).await
}
