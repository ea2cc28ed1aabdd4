//! Serves HTTP on a connection, and keeps silent connections from using up the server's file descriptors.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use futures_util::FutureExt;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use allot_executor::Stream;

use crate::http::{Peer, REQUEST_TIMEOUT};
use allot_executor::lock;

const KEEPALIVE: Duration = Duration::from_secs(20);

/// The connections that have not sent a request yet, oldest first.
#[derive(Default)]
pub struct PendingConnections(Mutex<BTreeMap<u64, CancellationToken>>);

/// A connection that may be evicted until it sends its first request.
pub struct PendingConnection {
    pending: Arc<PendingConnections>,
    number: u64,
    evicted: CancellationToken,
}

impl PendingConnections {
    /// Registers a connection. Once pending connections hold half of the descriptors, the oldest is evicted.
    pub fn admit(self: &Arc<Self>) -> PendingConnection {
        static NUMBERS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let number = NUMBERS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let evicted = CancellationToken::new();
        let mut all = lock(&self.0);
        if all.len() as u64 >= getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2
            && let Some((_, oldest)) = all.pop_first()
        {
            oldest.cancel();
        }
        all.insert(number, evicted.clone());
        PendingConnection { pending: self.clone(), number, evicted }
    }
}

impl PendingConnection {
    pub fn mark_active(&self) {
        lock(&self.pending.0).remove(&self.number);
    }

    /// Runs `work`, or returns `None` if the connection is evicted first.
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(work).await
    }

    pub async fn serve(&self, stream: Box<dyn Stream>, peer: Peer, routes: Router) {
        let answer = hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            self.mark_active();
            request.extensions_mut().insert(ConnectInfo(peer));
            routes.clone().oneshot(request)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
        let connection = http.serve_connection(TokioIo::new(stream), answer).with_upgrades();
        self.unless_evicted(connection.map(drop).boxed()).await;
    }
}

impl Drop for PendingConnection {
    fn drop(&mut self) {
        self.mark_active();
    }
}

pub fn tune(stream: &TcpStream) {
    // Replies are small, and Nagle's algorithm would hold a streamed log back.
    _ = stream.set_nodelay(true);
    // A peer that vanished while it followed a silent log would otherwise never be noticed.
    _ = sockopt::set_socket_keepalive(stream, true)
        .and_then(|()| sockopt::set_tcp_keepidle(stream, KEEPALIVE))
        .and_then(|()| sockopt::set_tcp_keepintvl(stream, KEEPALIVE))
        .and_then(|()| sockopt::set_tcp_keepcnt(stream, 3));
}
