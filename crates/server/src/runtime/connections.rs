//! Serving HTTP on a connection, and keeping those that say nothing from using up the server's descriptors.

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

/// The connections that have yet to send a request, by their age.
#[derive(Default)]
pub struct Newcomers(Mutex<BTreeMap<u64, CancellationToken>>);

pub struct Newcomer {
    among: Arc<Newcomers>,
    number: u64,
    turned_out: CancellationToken,
}

impl Newcomers {
    /// They may have half of the descriptors, and then the oldest makes way.
    pub fn admit(self: &Arc<Self>) -> Newcomer {
        static NUMBERS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let (number, turned_out) =
            (NUMBERS.fetch_add(1, std::sync::atomic::Ordering::Relaxed), CancellationToken::new());
        let mut all = lock(&self.0);
        if all.len() as u64 >= getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2 {
            all.pop_first().into_iter().for_each(|(_, oldest)| oldest.cancel());
        }
        all.insert(number, turned_out.clone());
        Newcomer { among: self.clone(), number, turned_out }
    }
}

impl Newcomer {
    pub fn settle_in(&self) {
        lock(&self.among.0).remove(&self.number);
    }

    /// `None` if it has had to make way first.
    pub async fn unless_turned_out<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.turned_out.run_until_cancelled(work).await
    }

    pub async fn serve(&self, stream: Box<dyn Stream>, peer: Peer, routes: Router) {
        let answer = hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            self.settle_in();
            request.extensions_mut().insert(ConnectInfo(peer));
            routes.clone().oneshot(request)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
        let connection = http.serve_connection(TokioIo::new(stream), answer).with_upgrades();
        self.unless_turned_out(connection.map(drop).boxed()).await;
    }
}

impl Drop for Newcomer {
    fn drop(&mut self) {
        self.settle_in();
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
