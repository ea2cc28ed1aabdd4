//! Takes connections. A leader answers them, and a standby passes them on to the leader, byte for byte, so that TLS and
//! tokens are the leader's business alone.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_lease::Term;
use axum::Router;
use axum::extract::Request;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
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

type Caller = (Box<dyn Stream>, SocketAddr);

/// The connections that are to be answered here.
struct Callers(mpsc::Receiver<Caller>, SocketAddr);

impl axum::serve::Listener for Callers {
    type Io = Box<dyn Stream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> Caller {
        match self.0.recv().await {
            Some(caller) => caller,
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.1)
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

pub fn open(mut listener: TcpListener, tls: Option<Tls>, role: watch::Receiver<Role>) -> io::Result<()> {
    let ((callers, waiting), tls) = (mpsc::channel::<Caller>(64), tls.map(Arc::new));
    let (current, leaderless, cut_off) = (role.clone(), http::leaderless(), http::cut_off());
    let answer = Router::new().fallback(move |request: Request| {
        let router = match &*current.borrow() {
            Role::Leading(_, term) if term.has_lapsed() => cut_off.clone(),
            Role::Leading(router, _) => router.clone(),
            _ => leaderless.clone(),
        };
        router.oneshot(request)
    });
    tokio::spawn(axum::serve(Callers(waiting, listener.local_addr()?), answer).into_future());
    tokio::spawn(async move {
        loop {
            let (stream, from) = axum::serve::Listener::accept(&mut listener).await;
            // Replies are small, and Nagle's algorithm would hold a streamed log back.
            _ = stream.set_nodelay(true);
            let (role, tls, callers) = (role.clone(), tls.clone(), callers.clone());
            tokio::spawn(async move {
                let stream = pass_on(stream, role).await?;
                let stream: Box<dyn Stream> = match tls {
                    Some(tls) => Box::new(timeout(HANDSHAKE_PATIENCE, tls.acceptor().accept(stream)).await.ok()?.ok()?),
                    None => Box::new(stream),
                };
                callers.send((stream, from)).await.ok()
            });
        }
    });
    Ok(())
}
