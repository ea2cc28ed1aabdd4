//! What two probes say to each other.
//!
//! Each sends 16 random bytes and proves that it has the token, which never crosses the wire. The caller then sends
//! numbers of 4 bytes: 0 is echoed, and any other is answered with so many bytes, after which the connection ends.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{timeout, timeout_at};

pub const MOST_BYTES: u64 = 1 << 30;
const PINGS: usize = 8;
const CHUNK: usize = 64 << 10;
const CALLERS_AT_ONCE: usize = 64;
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct Link {
    /// The round-trip time, in seconds.
    pub rtt: f64,
    /// The bandwidth, in bits a second.
    pub bandwidth: f64,
}

/// Proves to each side that the other has the token. The roles keep one side's proof from being replayed as the
/// other's.
async fn greet(stream: &mut TcpStream, token: &str, [own_role, their_role]: [&[u8]; 2]) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut ours = [0; 16];
    let mut theirs = [0; 16];
    let mut their_proof = [0; 32];
    getrandom::fill(&mut ours)?;
    stream.write_all(&ours).await?;
    stream.read_exact(&mut theirs).await?;
    let key = Hmac::<Sha256>::new_from_slice(token.as_bytes())?;
    let proof = |role, challenge| key.clone().chain_update(role).chain_update(challenge);
    stream.write_all(&proof(own_role, theirs).finalize().into_bytes()).await?;
    stream.read_exact(&mut their_proof).await?;
    ensure!(
        proof(their_role, ours).verify_slice(&their_proof).is_ok(),
        "it has another token; give all probes the same"
    );
    Ok(())
}

async fn answer(mut stream: TcpStream, token: &str) -> Result<()> {
    timeout(GREETING_TIMEOUT, greet(&mut stream, token, [b"answers", b"calls"])).await??;
    loop {
        match stream.read_u32().await? {
            0 => stream.write_u32(0).await?,
            asked => {
                // Random, so that a link which compresses gains nothing.
                let mut chunk = vec![0; CHUNK];
                getrandom::fill(&mut chunk)?;
                for _ in 0..u64::from(asked).min(MOST_BYTES).div_ceil(CHUNK as u64) {
                    stream.write_all(&chunk).await?;
                }
                return Ok(());
            }
        }
    }
}

pub async fn keep_answering(listener: TcpListener, token: Arc<str>) {
    let permits = Arc::new(Semaphore::new(CALLERS_AT_ONCE));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let token = token.clone();
        tokio::spawn(async move { (timeout(CALL_TIMEOUT, answer(stream, &token)).await, drop(permit)) });
    }
}

async fn call(address: SocketAddr, token: &str, most_bytes: u32) -> Result<Link> {
    let mut stream = TcpStream::connect(address).await?;
    greet(&mut stream, token, [b"calls", b"answers"]).await?;
    let mut rtt = Duration::MAX;
    for _ in 0..PINGS {
        let sent = Instant::now();
        stream.write_u32(0).await?;
        stream.read_u32().await?;
        rtt = rtt.min(sent.elapsed());
    }
    stream.write_u32(most_bytes).await?;
    let began = Instant::now();
    let lasts = (20 * rtt).clamp(Duration::from_millis(1500), Duration::from_secs(4));
    let mut buffer = vec![0; CHUNK];
    let mut marks = vec![(Duration::ZERO, 0)];
    let mut received = 0;
    while let Ok(read) = timeout_at((began + lasts).into(), stream.read(&mut buffer)).await {
        match read? {
            0 => break,
            bytes => received += bytes,
        }
        marks.push((began.elapsed(), received));
    }
    ensure!(received > 0, "it sent nothing in time");
    // Skip the first third, which covers TCP slow start and any burst that a traffic shaper allows.
    let (end, _) = marks[marks.len() - 1];
    let (from, before) = marks[marks.partition_point(|&(at, _)| at <= end / 3) - 1];
    Ok(Link { rtt: rtt.as_secs_f64(), bandwidth: 8.0 * (received - before) as f64 / (end - from).as_secs_f64() })
}

/// Measures the link from the probe at `address` to this one.
pub async fn measure(address: SocketAddr, token: &str, most_bytes: u32) -> Result<Link> {
    timeout(CALL_TIMEOUT, call(address, token, most_bytes)).await.ok().context("it did not answer in time")?
}
