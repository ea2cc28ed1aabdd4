//! Accepts connections. A leader answers them. A standby proxies them to the leader byte for byte, so that only the
//! leader deals with TLS and tokens.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_executor::{Connections, Stream, Term};
use anyhow::Context;
use axum::Router;
use axum::extract::Request;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use crate::compat::mesos;
use crate::http::{self, Peer, REQUEST_TIMEOUT};
use crate::runtime::connections::{self, PendingConnection, PendingConnections};
use crate::runtime::tls::{Fingerprint, Tls};

/// The first byte of TLS, which no HTTP request has.
const TLS_HANDSHAKE: u8 = 22;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Role {
    Leading(Router, Term),
    /// This server stands by for the leader at this address.
    Following(String),
    Leaderless,
}

/// The TLS settings of a listener.
#[derive(Clone, Default)]
pub struct Security {
    pub tls: Option<Arc<Tls>>,
    /// If this is false, a listener with a certificate accepts both TLS and plain HTTP, since a standby may proxy
    /// either to it.
    pub is_tls_only: bool,
    /// The fingerprint of the leader's certificate. It is set if plain requests must be encrypted on their way to the
    /// leader.
    pub leaders_pin: Option<Fingerprint>,
}

async fn reach_leader(address: &str, pin: Option<Fingerprint>) -> std::io::Result<Box<dyn Stream>> {
    let leader = TcpStream::connect(address).await?;
    connections::tune(&leader);
    let ip = leader.peer_addr()?.ip();
    Ok(match pin.filter(|_| !ip.to_canonical().is_loopback()) {
        Some(pin) => Box::new(TlsConnector::from(Arc::new(pin.client_config())).connect(ip.into(), leader).await?),
        None => Box::new(leader),
    })
}

/// Proxies a connection to the leader. Returns the stream if there is no other leader to take it.
async fn proxy_to_leader(
    mut stream: TcpStream,
    mut role: watch::Receiver<Role>,
    pin: Option<Fingerprint>,
    connection: &PendingConnection,
) -> Option<TcpStream> {
    let Role::Following(address) = role.borrow().clone() else { return Some(stream) };
    let Ok(Ok(mut leader)) = timeout(CONNECT_TIMEOUT, reach_leader(&address, pin)).await else { return Some(stream) };
    // From here on the leader enforces the timeouts.
    connection.mark_active();
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut stream, &mut leader) => {}
        // A leader that is paused would keep its clients waiting for ever.
        _ = role.wait_for(|role| !matches!(role, Role::Following(still) if *still == address)) => {}
    }
    None
}

async fn handle_connection(
    stream: TcpStream,
    security: Security,
    role: watch::Receiver<Role>,
    connection: PendingConnection,
    app: Router,
) -> Option<()> {
    connections::tune(&stream);
    let mut first = [0];
    connection.unless_evicted(timeout(REQUEST_TIMEOUT, stream.peek(&mut first))).await?.ok()?.ok()?;
    let tls = security.tls.filter(|_| first == [TLS_HANDSHAKE]);
    if tls.is_none() && security.is_tls_only {
        connection.serve(Box::new(stream), Peer(None), http::tls_only()).await;
        return None;
    }
    let stream = proxy_to_leader(stream, role, security.leaders_pin.filter(|_| tls.is_none()), &connection).await?;
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => {
            let handshake = timeout(REQUEST_TIMEOUT, tls.acceptor().accept(stream));
            Box::new(connection.unless_evicted(handshake).await?.ok()?.ok()?)
        }
        None => Box::new(stream),
    };
    connection.serve(stream, Peer(None), app).await;
    Some(())
}

/// Binds a Unix socket that anyone on the machine may connect to. The file stays when the server stops, so that clients
/// start no server of their own.
pub fn bind_socket(path: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        if let Some(folder) = path.parent().filter(|folder| !folder.exists() && *folder != Path::new("")) {
            std::fs::create_dir_all(folder)?;
            std::fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
        }
        let is_socket = std::fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
            std::fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o666)).map(|()| listener)
    };
    bind().with_context(|| {
        format!("cannot listen on {}; stop the server that has it, or name another --socket", path.display())
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Routes {
    All,
    Mesos,
}

/// Starts the tasks that accept connections on a TCP listener and an optional Unix socket. Returns where to hand in
/// connections that have come another way.
pub fn open(
    mut listener: TcpListener,
    socket: Option<UnixListener>,
    security: Security,
    role: watch::Receiver<Role>,
    routes: Routes,
) -> Connections {
    let current = role.clone();
    let leaderless = http::leaderless();
    let cut_off = http::cut_off();
    let app = Router::new().fallback(move |request: Request| {
        let is_for_mesos = mesos::ROUTES.contains(&request.uri().path());
        let (router, is_unavailable) = match &*current.borrow() {
            _ if routes == Routes::Mesos && !is_for_mesos => (Router::new(), false),
            Role::Leading(_, term) if term.has_lapsed() => (cut_off.clone(), true),
            Role::Leading(router, _) => (router.clone(), false),
            _ => (leaderless.clone(), true),
        };
        async move {
            if is_unavailable && is_for_mesos {
                tokio::time::sleep(mesos::PAUSE).await;
            }
            router.oneshot(request).await
        }
    });
    let pending = Arc::new(PendingConnections::default());
    if let Some(mut socket) = socket {
        let pending = pending.clone();
        let app = app.clone();
        tokio::spawn(async move {
            loop {
                let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                let peer = Peer(stream.peer_cred().ok().map(|credentials| credentials.uid()));
                let connection = pending.admit();
                let app = app.clone();
                tokio::spawn(async move { connection.serve(Box::new(stream), peer, app).await });
            }
        });
    }
    let (connections, mut handed_in) = tokio::sync::mpsc::unbounded_channel();
    let (own_pending, own_app) = (pending.clone(), app.clone());
    tokio::spawn(async move {
        while let Some(stream) = handed_in.recv().await {
            let (connection, app) = (own_pending.admit(), own_app.clone());
            tokio::spawn(async move { connection.serve(stream, Peer(None), app).await });
        }
    });
    tokio::spawn(async move {
        loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(handle_connection(stream, security.clone(), role.clone(), pending.admit(), app.clone()));
        }
    });
    connections
}
