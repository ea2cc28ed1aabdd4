//! Takes connections. A leader answers them, and a standby passes them on to the leader, byte for byte, so that TLS and
//! tokens are the leader's business alone.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_executor::{Stream, Term};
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
use crate::runtime::connections::{self, Newcomer, Newcomers};
use crate::runtime::tls::{Fingerprint, Tls};

/// The first byte of TLS, which no HTTP request has.
const TLS_HANDSHAKE: u8 = 22;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Role {
    Leading(Router, Term),
    /// The leader's address.
    Following(String),
    Leaderless,
}

/// What a listener speaks.
#[derive(Clone, Default)]
pub struct Security {
    pub tls: Option<Arc<Tls>>,
    /// Without this, a listener that has a certificate takes both, since a standby may pass either on to it.
    pub is_tls_only: bool,
    /// By which the leader is known, where plain requests must not cross the network to it.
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

/// Returns the stream if there is no leader elsewhere to take it.
async fn pass_on(
    mut stream: TcpStream,
    mut role: watch::Receiver<Role>,
    pin: Option<Fingerprint>,
    newcomer: &Newcomer,
) -> Option<TcpStream> {
    let Role::Following(address) = role.borrow().clone() else { return Some(stream) };
    let Ok(Ok(mut leader)) = timeout(CONNECT_TIMEOUT, reach_leader(&address, pin)).await else { return Some(stream) };
    // The leader sees to its time-outs.
    newcomer.settle_in();
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut stream, &mut leader) => {}
        // A leader that is paused would keep its clients waiting for ever.
        _ = role.wait_for(|role| !matches!(role, Role::Following(still) if *still == address)) => {}
    }
    None
}

async fn take(
    stream: TcpStream,
    security: Security,
    role: watch::Receiver<Role>,
    newcomer: Newcomer,
    answer: Router,
) -> Option<()> {
    connections::tune(&stream);
    let mut first = [0];
    newcomer.unless_turned_out(timeout(REQUEST_TIMEOUT, stream.peek(&mut first))).await?.ok()?.ok()?;
    let tls = security.tls.filter(|_| first == [TLS_HANDSHAKE]);
    if tls.is_none() && security.is_tls_only {
        newcomer.serve(Box::new(stream), Peer(None), http::tls_only()).await;
        return None;
    }
    let stream = pass_on(stream, role, security.leaders_pin.filter(|_| tls.is_none()), &newcomer).await?;
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => {
            let handshake = timeout(REQUEST_TIMEOUT, tls.acceptor().accept(stream));
            Box::new(newcomer.unless_turned_out(handshake).await?.ok()?.ok()?)
        }
        None => Box::new(stream),
    };
    newcomer.serve(stream, Peer(None), answer).await;
    Some(())
}

/// Anyone on the machine may connect. The file stays when the server stops, so that clients start no server of their own.
pub fn bind_socket(path: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        if let Some(folder) = path.parent().filter(|folder| !folder.exists() && *folder != Path::new("")) {
            std::fs::create_dir_all(folder)?;
            std::fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
        }
        let is_socket = std::fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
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

pub fn open(
    mut listener: TcpListener,
    socket: Option<UnixListener>,
    security: Security,
    role: watch::Receiver<Role>,
    routes: Routes,
) {
    let (current, leaderless, cut_off) = (role.clone(), http::leaderless(), http::cut_off());
    let answer = Router::new().fallback(move |request: Request| {
        let is_for_mesos = mesos::ROUTES.contains(&request.uri().path());
        let (router, is_away) = match &*current.borrow() {
            _ if routes == Routes::Mesos && !is_for_mesos => (Router::new(), false),
            Role::Leading(_, term) if term.has_lapsed() => (cut_off.clone(), true),
            Role::Leading(router, _) => (router.clone(), false),
            _ => (leaderless.clone(), true),
        };
        async move {
            if is_away && is_for_mesos {
                tokio::time::sleep(mesos::PAUSE).await;
            }
            router.oneshot(request).await
        }
    });
    let newcomers = Arc::new(Newcomers::default());
    if let Some(mut socket) = socket {
        let (newcomers, answer) = (newcomers.clone(), answer.clone());
        tokio::spawn(async move {
            loop {
                let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                let peer = Peer(stream.peer_cred().ok().map(|credentials| credentials.uid()));
                let (newcomer, answer) = (newcomers.admit(), answer.clone());
                tokio::spawn(async move { newcomer.serve(Box::new(stream), peer, answer).await });
            }
        });
    }
    tokio::spawn(async move {
        loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(take(stream, security.clone(), role.clone(), newcomers.admit(), answer.clone()));
        }
    });
}
