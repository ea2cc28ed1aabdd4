//! Starting a server: its home, its listeners, its election and its executor.

mod connections;
mod executor;
mod home;
mod installation;
mod leadership;
mod listener;
mod restore;
mod tls;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_api::admin::ServerInfo;
use allot_core::Span;
use allot_core::offers::OfferOrder;
use allot_executor::host;
use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::home::Home;
pub use self::installation::Installation;
use self::leadership::Server;
use self::listener::{Role, Routes, Security};
use self::tls::Tls;
pub use self::tls::{Fingerprint, set_up_tls};
use crate::services::config::ConfigFile;
use crate::services::health::Storage;

pub struct Options {
    pub home: Home,
    pub listen: String,
    /// A Unix socket to listen on as well, whose callers are known by their Unix accounts.
    pub socket: Option<PathBuf>,
    /// The socket of a service that starts launchers, outside this server's own cgroup.
    pub launcher: Option<PathBuf>,
    /// How the other servers on the database reach this one, as `host:port`.
    pub advertise: Option<String>,
    pub database: Option<String>,
    pub on_kubernetes: bool,
    /// A certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether application masters recognise that certificate by its fingerprint.
    pub tls_pin: bool,
    /// Whether to serve plain HTTP on addresses other than loopback too.
    pub plain_http: bool,
    /// A file with the administrator's token, in place of one that the server makes.
    pub token_file: Option<PathBuf>,
    /// A file with the token that probes use.
    pub probe_token_file: Option<PathBuf>,
    /// A file with a token that opens only `/metrics`.
    pub metrics_token_file: Option<PathBuf>,
    /// The URL of the Prometheus that has the figures of a Kubernetes cluster's nodes.
    pub prometheus: Option<String>,
    pub prometheus_token_file: Option<PathBuf>,
    pub config: Option<PathBuf>,
    /// Whether to remove what `config` leaves out, and GPUs that can no longer be found.
    pub prune: bool,
    pub force: bool,
    pub planners: usize,
    /// This is set if Mesos frameworks may subscribe.
    pub offers: Option<Offers>,
    /// How application masters reach the server.
    pub job_url: Option<String>,
}

pub struct Offers {
    pub listen: String,
    pub order: OfferOrder,
    pub timeout: Span,
}

impl Options {
    /// Returns the options of a server that only this machine can reach, with its state in its home.
    pub fn local(home: Home) -> Options {
        Options {
            home,
            listen: "127.0.0.1:0".to_owned(),
            socket: None,
            launcher: None,
            advertise: None,
            database: None,
            on_kubernetes: false,
            tls: None,
            tls_pin: false,
            plain_http: false,
            token_file: None,
            probe_token_file: None,
            metrics_token_file: None,
            prometheus: None,
            prometheus_token_file: None,
            config: None,
            prune: false,
            force: false,
            planners: 1,
            offers: None,
            job_url: None,
        }
    }
}

/// The address by which a client on this machine reaches a listener.
fn local_address(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

/// Binds a listener. For port 0 it first tries the port that was picked last time, since running jobs may have been
/// told of it.
async fn listen_on(address: &str, flag: &str, home: &Home) -> Result<TcpListener> {
    let host = address.strip_suffix(":0");
    if let Some((host, port)) = host.zip(home.picked_port(flag))
        && let Ok(listener) = TcpListener::bind(format!("{host}:{port}")).await
    {
        return Ok(listener);
    }
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on `{address}`; choose another --{flag} address"))?;
    if host.is_some() {
        home.note_picked_port(flag, listener.local_addr()?.port())?;
    }
    Ok(listener)
}

/// Loads or makes the self-signed certificate. `addresses` are those by which others reach this server, with or without
/// a scheme.
async fn own_certificate(installation: &Installation, addresses: impl Iterator<Item = &String>) -> Result<Tls> {
    let hosts =
        addresses.flat_map(|list| list.split(',')).filter_map(|address| address.trim().parse::<axum::http::Uri>().ok());
    let hosts = hosts.filter_map(|uri| Some(uri.host()?.trim_matches(['[', ']']).to_owned()));
    let default_names = ["localhost", "*.localhost", "127.0.0.1", "::1", &host::name()].map(str::to_owned);
    let names: BTreeSet<_> = hosts.chain(default_names).filter(|name| name.is_ascii()).collect();
    let database_error = |error: allot_store::Error| {
        anyhow!("cannot use the database {}: {error}; {}", installation.database, error.remedy())
    };
    let mut candidate = allot_store::Candidate::open(&installation.database).await.map_err(database_error)?;
    Tls::own(&mut candidate, names.into_iter().collect()).await
}

/// Each running worker and each waiting client costs a descriptor.
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.min(Some(1 << 16)).max(current), maximum });
}

/// Runs until `quit`, or a request to stop. Running jobs go on, and the next server adopts them.
pub async fn serve(options: Options, ready: impl FnOnce(&ServerInfo), quit: impl Future<Output = ()>) -> Result<()> {
    let Options { home, listen, prune, force, .. } = &options;
    let config_file = options.config.clone().map(|path| ConfigFile::new(path, *prune, *force));
    let config = config_file.as_ref().map(ConfigFile::read).transpose()?;
    let mut tls = options.tls.as_ref().map(|(certificate, key)| Tls::load(certificate, key)).transpose()?.map(Arc::new);
    let probe_token = options.probe_token_file.as_deref().map(home::read_token).transpose()?;
    let metrics_token = options.metrics_token_file.as_deref().map(home::read_token).transpose()?;
    let prometheus = options
        .prometheus
        .as_deref()
        .map(|url| allot_kube::Prometheus::at(url, options.prometheus_token_file.clone()))
        .transpose()?;
    let installation = Installation::find(home.clone(), options.database.as_deref(), options.on_kubernetes).await?;
    if let Some(file) = installation.database.sqlite_file() {
        home::refuse_emptied(file)?;
    }
    let home_lock = home.occupy(installation.database.sqlite_file())?;
    let storage = Storage::new(home.path(), &installation.database);
    let listener = listen_on(listen, "listen", home).await?;
    let mesos_listener = match &options.offers {
        Some(offers) => Some(listen_on(&offers.listen, "mesos-listen", home).await?),
        None => None,
    };
    let socket = options.socket.as_deref().map(listener::bind_socket).transpose()?;
    raise_file_limit();
    allot_executor::cautious_now();

    let bound = listener.local_addr()?;
    let mesos_bound = mesos_listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let by_name = || format!("{}:{}", host::name(), bound.port());
    let address = options
        .advertise
        .clone()
        .unwrap_or_else(|| if bound.ip().is_unspecified() { by_name() } else { bound.to_string() });
    let is_exposed = |bound: SocketAddr| !bound.ip().to_canonical().is_loopback();
    let is_tls_only = |bound| options.tls.is_some() || !options.plain_http && is_exposed(bound);
    // A standby needs the certificate too, to recognise its leader.
    let needs_own = tls.is_none()
        && !options.plain_http
        && (is_exposed(bound) || mesos_bound.is_some_and(is_exposed) || installation.database.sqlite_file().is_none());
    if needs_own {
        let own = own_certificate(&installation, [&address].into_iter().chain(&options.job_url)).await?;
        home.publish_certificate(&own.certificate())?;
        tls = Some(own.into());
    }
    let pin = tls.as_ref().filter(|_| needs_own || options.tls_pin).map(|tls| tls.fingerprint()).transpose()?;
    let scheme = |bound| if is_tls_only(bound) { "https" } else { "http" };
    let url_of = |bound| format!("{}://{}", scheme(bound), local_address(bound));
    let url = url_of(bound);
    let mesos_url = mesos_bound.map(url_of);
    let fingerprint =
        pin.filter(|_| [bound].into_iter().chain(mesos_bound).any(is_tls_only)).map(|pin| pin.to_string());
    let token = home.admin_token(options.token_file.as_deref())?;
    let info = ServerInfo { url, token, pid: std::process::id(), fingerprint };
    let default_job_url =
        || if options.on_kubernetes { format!("{}://{address}", scheme(bound)) } else { info.url.clone() };
    let job_url = options.job_url.clone().unwrap_or_else(default_job_url);
    let role = watch::Sender::new(Role::Leaderless);
    let security = |bound| Security { tls: tls.clone(), is_tls_only: is_tls_only(bound), leaders_pin: pin };
    let connections = listener::open(listener, socket, security(bound), role.subscribe(), Routes::All);
    if let Some((listener, bound)) = mesos_listener.zip(mesos_bound) {
        listener::open(listener, None, security(bound), role.subscribe(), Routes::Mesos);
    }

    let announce = || {
        home_lock.publish(&info)?;
        ready(&info);
        tracing::info!("listening on {}, with its state in {}", info.url, home.path().display());
        if let Some(pin) = &info.fingerprint {
            tracing::info!("clients log in with --fingerprint {pin}");
        }
        Ok(())
    };
    let server = Server {
        options: &options,
        installation,
        storage,
        config_file,
        probe_token,
        metrics_token,
        prometheus,
        info: &info,
        address,
        job_url,
        mesos_url,
        role,
        connections,
    };
    server.run(config, announce, quit).await?;
    // Lets the last replies go out.
    tokio::time::sleep(Duration::from_millis(20)).await;
    tracing::info!("stopped; running jobs go on, and the next server adopts them");
    Ok(())
}
