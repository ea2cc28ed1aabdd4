//! The server: one engine task that owns the scheduler, and the HTTP API in front of it.

mod engine;
mod gpu_watch;
pub mod home;
mod http;
mod statuses;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::serve::ListenerExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Notify;

use self::engine::{Engine, StartFile};
use self::gpu_watch::GpuWatch;
use self::home::{Home, ServerInfo};

/// The one user so far, who holds the token in `server.json`.
const ADMIN: &str = "admin";

pub struct Options {
    pub home: Home,
    pub listen: String,
    pub database: Option<String>,
    pub config: Option<PathBuf>,
    /// Remove what `config` leaves out, and GPUs that can no longer be found.
    pub prune: bool,
    pub force: bool,
}

fn database_path(options: &Options) -> Result<PathBuf> {
    let Some(url) = &options.database else { return Ok(options.home.database()) };
    let path = url.strip_prefix("sqlite://").or(url.strip_prefix("sqlite:")).unwrap_or(url);
    if let Some((scheme, _)) = path.split_once("://") {
        bail!("`{scheme}` databases are not supported; give sqlite://PATH");
    }
    let path = path.split_once('?').map_or(path, |(path, _)| path);
    if path.is_empty() || path == ":memory:" {
        bail!("a database in memory would lose jobs; give sqlite://PATH");
    }
    Ok(std::path::absolute(path)?)
}

/// The address by which a client on this machine reaches a listener.
fn local_url(mut address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{address}")
}

/// Runs until `quit`, or a request to stop. Running jobs go on, and the next server adopts them.
pub async fn serve(options: Options, ready: impl FnOnce(&ServerInfo), quit: impl Future<Output = ()>) -> Result<()> {
    let start_file =
        options.config.as_deref().map(|path| StartFile::read(path, options.prune, options.force)).transpose()?;
    let database = database_path(&options)?;
    let tenancy = options.home.occupy(&database)?;
    let listener = tokio::net::TcpListener::bind(&options.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on `{}`; choose another --listen address", options.listen))?;
    let url = local_url(listener.local_addr()?);
    // Each running worker and each waiting client costs a descriptor.
    let most_files = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: most_files.min(Some(1 << 16)).max(getrlimit(Resource::Nofile).current), maximum: most_files },
    );

    let (engine, handle, gpus) = Engine::start(options.home.path(), &database, start_file, options.prune).await?;
    let gpu_watch = gpus.map(|gpus| GpuWatch::new(gpus, handle.clone()));
    if let Some(watch) = &gpu_watch {
        tokio::spawn(watch.clone().keep_looking());
    }
    let info = ServerInfo { url, token: options.home.admin_token()?, pid: std::process::id() };
    let stop = Arc::new(Notify::new());
    let router = http::router(handle, gpu_watch, &info, stop.clone());
    // Replies are small, and Nagle's algorithm would hold a streamed log back.
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::spawn(axum::serve(listener, router).into_future());

    tenancy.publish(&info)?;
    ready(&info);
    tracing::info!("listening on {}, with its state in {}", info.url, options.home.path().display());
    engine.run(async { tokio::select!(() = quit => (), () = stop.notified() => ()) }).await?;
    // Lets the last replies go out.
    tokio::time::sleep(Duration::from_millis(20)).await;
    tracing::info!("stopped; running jobs go on, and the next server adopts them");
    Ok(())
}
