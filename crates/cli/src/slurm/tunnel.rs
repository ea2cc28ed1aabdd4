//! Reaching a server to which a pod has no route, as when that runs outside the cluster.
//!
//! The server keeps one relay waiting in the pod, which it has started as it would any command. The agent joins each of the
//! job's connections to a relay, and the server then starts the next.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::allocation::{self, Allocation};

/// The socket that the job's commands use in place of the server's URL.
pub const FOR_COMMANDS: &str = "server.sock";
const FOR_RELAYS: &str = "relay.sock";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts joining connections if the server could open a tunnel, and cannot be reached without one.
pub async fn open_if_needed(urls: &str, folder: &Path) -> Result<()> {
    if std::env::var_os(allot_executor::agent::MAY_TUNNEL).is_none() {
        return Ok(());
    }
    let url: reqwest::Url = urls.split(',').next().unwrap_or_default().trim().parse()?;
    let address = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    if matches!(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_))) {
        return Ok(());
    }
    let (commands, relays) =
        (UnixListener::bind(folder.join(FOR_COMMANDS))?, UnixListener::bind(folder.join(FOR_RELAYS))?);
    tokio::spawn(async move {
        loop {
            let Ok((mut relay, _)) = relays.accept().await else { return };
            tokio::select! {
                biased;
                // A relay says nothing first, so its server has gone.
                _ = relay.read_u8() => {}
                Ok((mut command, _)) = commands.accept() => {
                    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut command, &mut relay).await });
                }
            }
        }
    });
    Ok(())
}

/// Joins this process's streams to the job's next connection. It returns at once if the job needs no tunnel.
pub async fn relay() -> Result<()> {
    let folder = allocation::folder().context("only the server runs this")?;
    while Allocation::current().is_err() {
        sleep(Duration::from_millis(20)).await;
    }
    if !folder.join(FOR_RELAYS).exists() {
        return Ok(());
    }
    let (mut from, mut to) = UnixStream::connect(folder.join(FOR_RELAYS)).await?.into_split();
    let (mut stdin, mut stdout) = (tokio::io::stdin(), tokio::io::stdout());
    tokio::select! {
        copied = tokio::io::copy(&mut from, &mut stdout) => copied?,
        copied = tokio::io::copy(&mut stdin, &mut to) => copied?,
    };
    // Exit code 0 would tell the server that no further relay is wanted.
    anyhow::bail!("the connection has ended")
}
