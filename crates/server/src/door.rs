//! Takes connections. A leader answers them, and a standby passes them on to the leader, byte for byte, so that TLS and
//! tokens are the leader's business alone.

use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_lease::Term;
use anyhow::Context;
use axum::Router;
use axum::extract::Request;
use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tower::ServiceExt;

use crate::http;
use crate::tls::Tls;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Role {
    Leading(Router, Term),
    /// The leader's address.
    Following(String),
    Leaderless,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The uid of a caller on the Unix socket.
#[derive(Clone, Copy, Debug)]
pub struct Peer(pub Option<u32>);

impl Connected<IncomingStream<'_, Callers>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Callers>) -> Peer {
        *stream.remote_addr()
    }
}

type Caller = (Box<dyn Stream>, Peer);

/// The connections that are to be answered here.
struct Callers(mpsc::Receiver<Caller>);

impl axum::serve::Listener for Callers {
    type Io = Box<dyn Stream>;
    type Addr = Peer;

    async fn accept(&mut self) -> Caller {
        match self.0.recv().await {
            Some(caller) => caller,
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Ok(Peer(None))
    }
}

/// Returns the stream if there is no leader elsewhere to take it.
async fn pass_on(mut stream: TcpStream, mut role: watch::Receiver<Role>) -> Option<TcpStream> {
    let Role::Following(address) = role.borrow().clone() else { return Some(stream) };
    let Ok(Ok(mut leader)) = timeout(CONNECT_PATIENCE, TcpStream::connect(&address)).await else { return Some(stream) };
    _ = leader.set_nodelay(true);
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut stream, &mut leader) => {}
        // A leader that is paused would keep its clients waiting for ever.
        _ = role.wait_for(|role| !matches!(role, Role::Following(still) if *still == address)) => {}
    }
    None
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
    tls: Option<Arc<Tls>>,
    role: watch::Receiver<Role>,
    routes: Routes,
) {
    let (callers, waiting) = mpsc::channel::<Caller>(64);
    let (current, leaderless, cut_off) = (role.clone(), http::leaderless(), http::cut_off());
    let answer = Router::new().fallback(move |request: Request| {
        let is_for_mesos = http::mesos::ROUTES.contains(&request.uri().path());
        let (router, is_away) = match &*current.borrow() {
            _ if routes == Routes::Mesos && !is_for_mesos => (Router::new(), false),
            Role::Leading(_, term) if term.has_lapsed() => (cut_off.clone(), true),
            Role::Leading(router, _) => (router.clone(), false),
            _ => (leaderless.clone(), true),
        };
        async move {
            if is_away && is_for_mesos {
                tokio::time::sleep(http::mesos::PAUSE).await;
            }
            router.oneshot(request).await
        }
    });
    tokio::spawn(axum::serve(Callers(waiting), answer.into_make_service_with_connect_info::<Peer>()).into_future());
    if let Some((mut socket, callers)) = socket.zip(Some(callers.clone())) {
        tokio::spawn(async move {
            loop {
                let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                let peer = Peer(stream.peer_cred().ok().map(|credentials| credentials.uid()));
                _ = callers.send((Box::new(stream), peer)).await;
            }
        });
    }
    tokio::spawn(async move {
        loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            // Replies are small, and Nagle's algorithm would hold a streamed log back.
            _ = stream.set_nodelay(true);
            let (role, tls, callers) = (role.clone(), tls.clone(), callers.clone());
            tokio::spawn(async move {
                let stream = pass_on(stream, role).await?;
                let stream: Box<dyn Stream> = match tls {
                    Some(tls) => Box::new(timeout(HANDSHAKE_PATIENCE, tls.acceptor().accept(stream)).await.ok()?.ok()?),
                    None => Box::new(stream),
                };
                callers.send((stream, Peer(None))).await.ok()
            });
        }
    });
}
