//! Connecting to a port that a worker listens on. Another account could have bound it first, to intercept the traffic.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use allot_executor::RunAs;
use tokio::net::TcpStream;

use crate::account::Account;

const LISTENING: &str = "0A";

/// Returns the uid and inode of the socket that listens on a port of 127.0.0.1.
fn listener(port: u16) -> io::Result<(String, String)> {
    let address = format!("{:08X}:{port:04X}", u32::from_ne_bytes([127, 0, 0, 1]));
    // Listeners come first, so we stop early. procfs would read the rest of the table too, which is slow.
    for line in BufReader::new(File::open("/proc/net/tcp")?).lines().skip(1) {
        match line?.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, LISTENING, _, _, _, uid, _, inode, ..] if local == address => {
                return Ok((uid.to_owned(), inode.to_owned()));
            }
            [_, _, _, LISTENING, ..] => {}
            _ => break,
        }
    }
    Err(io::ErrorKind::ConnectionRefused.into())
}

/// Connects to a port, and succeeds only if the same socket of the worker's account listened both before and after.
pub async fn connect(port: u16, run_as: RunAs) -> io::Result<TcpStream> {
    let look = move || Ok::<_, io::Error>((Account::of(&run_as).map_err(io::Error::other)?, listener(port)?));
    let (account, before) = tokio::task::spawn_blocking(look).await??;
    let uid = account.map_or(rustix::process::geteuid().as_raw(), |account| account.uid());
    let stream = TcpStream::connect(("127.0.0.1", port)).await?;
    if before.0 != uid.to_string() || before != tokio::task::spawn_blocking(move || listener(port)).await?? {
        return Err(io::Error::other("another account has its port"));
    }
    stream.set_nodelay(true).map(|()| stream)
}
