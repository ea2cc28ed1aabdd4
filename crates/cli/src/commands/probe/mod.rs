//! `allot probe`: makes the measurements that the server asks for, and keeps reporting all its results.

mod cpu;
mod wire;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::error::ErrorCode;
use allot_api::network::{Aged, Errand, PeerReport, ProbeOrders, ProbeReport};
use allot_api::value::{self, Bytes};
use allot_api::{limits, network};
use allot_core::RefusalKind;
use allot_core::units::bytes;
use anyhow::{Context, Result, ensure};
use reqwest::Method;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;

use self::wire::Link;
use crate::client::{self, Client};
use crate::connect::Source;
use crate::output;
use crate::signals::Interrupts;

const PORT: u16 = 7701;
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The node that this runs on
    #[arg(long, value_name = "NAME")]
    node: String,
    /// Where it answers other probes. Port 0 picks a free one [default: port 7701 of --advertise, or of 127.0.0.1]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The IP address by which they reach it [default: that of --listen]
    #[arg(long, value_name = "IP")]
    advertise: Option<IpAddr>,
    /// How often each figure is measured
    #[arg(long, value_name = "TIME", default_value = "1h")]
    every: value::Duration,
    /// The most that one measurement of bandwidth moves
    #[arg(long, value_name = "SIZE", default_value = "32Mi")]
    most_bytes: Bytes,
}

struct Peer {
    latest: Link,
    before: Link,
    at: Instant,
}

#[derive(Default)]
struct Measurements {
    pace: Option<(f64, Instant)>,
    contention: Option<(f64, Instant)>,
    peers: BTreeMap<String, Peer>,
}

impl Measurements {
    /// Builds a report. It uses the better of a link's last two readings, since jobs' traffic may have spoilt one.
    fn report(&mut self, address: SocketAddr, every: f64) -> ProbeReport {
        self.peers.retain(|_, peer| peer.at.elapsed().as_secs_f64() < every * network::STALE_AFTER);
        let aged = |(value, at): (f64, Instant)| Aged { value, age: at.elapsed().as_secs_f64() };
        let peer = |(node, Peer { latest, before, at }): (&String, &Peer)| PeerReport {
            node: node.clone(),
            rtt: latest.rtt.min(before.rtt),
            bandwidth: latest.bandwidth.max(before.bandwidth),
            age: at.elapsed().as_secs_f64(),
        };
        let mut peers: Vec<PeerReport> = self.peers.iter().map(peer).collect();
        peers.sort_by(|a, b| a.age.total_cmp(&b.age));
        peers.truncate(limits::PROBED_PEERS);
        ProbeReport { address, every, pace: self.pace.map(aged), contention: self.contention.map(aged), peers }
    }

    async fn run(&mut self, errand: Errand, token: &str, most_bytes: u32) -> Result<()> {
        match errand {
            Errand::Pace => self.pace = Some((spawn_blocking(|| cpu::pace(1)).await?, Instant::now())),
            Errand::Contention { threads } => {
                let contention = spawn_blocking(move || cpu::contention(threads as usize)).await?;
                self.contention = Some((contention, Instant::now()));
            }
            Errand::Peer { node, address } => {
                let measured = wire::measure(address, token, most_bytes).await;
                let latest = measured.with_context(|| format!("cannot measure the way from `{node}`, at {address}"))?;
                let before = self.peers.get(&node).map_or(latest, |peer| peer.latest);
                self.peers.insert(node, Peer { latest, before, at: Instant::now() });
            }
            Errand::Unknown => {}
        }
        Ok(())
    }
}

async fn keep_reporting(client: Client, args: &Args, address: SocketAddr, token: &str) -> Result<()> {
    let mut measurements = Measurements::default();
    let mut last_error = String::new();
    loop {
        let report = measurements.report(address, args.every.0.as_secs_f64());
        match client.call(Method::PUT, &["probes", &args.node], |request| request.json(&report)).await {
            Ok(ProbeOrders { errand: Some(errand), .. }) => {
                if let Err(error) = measurements.run(errand, token, args.most_bytes.0 as u32).await {
                    output::note(&format!("{error:#}"));
                }
            }
            Ok(ProbeOrders { rest, .. }) => {
                last_error.clear();
                tokio::time::sleep(Duration::try_from_secs_f64(rest).unwrap_or(RETRY_AFTER)).await;
            }
            Err(error)
                if client::has_code(&error, ErrorCode::Unauthorized)
                    || client::has_code(&error, RefusalKind::Forbidden) =>
            {
                return Err(error
                    .context("the server refuses this probe; give it the token in the server's --probe-token-file"));
            }
            // The server may be away, or may not yet have heard of this node.
            Err(error) => {
                if std::mem::replace(&mut last_error, format!("{error:#}")) != last_error {
                    output::note(&format!("{last_error} (trying again)"));
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let listen = args.listen.unwrap_or(SocketAddr::new(args.advertise.unwrap_or(Ipv4Addr::LOCALHOST.into()), PORT));
    let ip = args.advertise.unwrap_or(listen.ip());
    ensure!(!ip.is_unspecified(), "other probes cannot reach {ip}; give this node's own address as --advertise");
    ensure!(network::EVERY.contains(&args.every.0.as_secs_f64()), "--every is {}; give 1s to 30d", args.every);
    ensure!(
        (1 << 20..=wire::MOST_BYTES).contains(&args.most_bytes.0),
        "--most-bytes is {}; give 1Mi to 1Gi",
        bytes(args.most_bytes.0)
    );
    let source = Source::from_environment()?;
    let token: Arc<str> = source.locate(0)?.1.context("a probe needs a token; set ALLOT_TOKEN")?.into();
    let listener = TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("cannot listen on `{listen}`; choose another --listen address"))?;
    let address = SocketAddr::new(ip, listener.local_addr()?.port());
    let mut interrupts = Interrupts::catch()?;
    output::note(&format!("probing for node `{}`, at {address}", args.node));
    tokio::spawn(wire::keep_answering(listener, token.clone()));
    tokio::select! {
        result = keep_reporting(Client::new(source)?, &args, address, &token) => result,
        () = interrupts.next() => Ok(()),
    }
}
