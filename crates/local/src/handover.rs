//! Getting a connection from a supervisor. Its control pipe carries only short lines, so the server listens on a socket
//! and has the supervisor call back.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

const TIMEOUT: Duration = Duration::from_secs(20);

/// The socket is abstract, since a path in the state folder may be too long for one. Anyone can reach such a socket, so
/// both sides check who is at the other end.
fn is_ours(connection: impl std::os::fd::AsFd) -> bool {
    socket_peercred(connection).is_ok_and(|peer| peer.uid == geteuid())
}

/// Gives `ask` a socket's name, and returns the connection that is then made to it.
pub async fn accept(ask: impl FnOnce(String)) -> io::Result<tokio::net::UnixStream> {
    let name = format!("allot-{:016x}", getrandom::u64()?);
    let listener = std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    ask(name);
    let call = async {
        loop {
            let (connection, _) = listener.accept().await?;
            if is_ours(&connection) {
                return Ok(connection);
            }
        }
    };
    tokio::time::timeout(TIMEOUT, call).await.map_err(|_| io::Error::other("its supervisor does not answer"))?
}

pub fn call_back(name: &str) -> io::Result<UnixStream> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    // Strangers may have filled the socket's backlog, and a supervisor must never wait.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    Some(socket.into()).filter(|connection| is_ours(connection)).ok_or_else(|| io::ErrorKind::PermissionDenied.into())
}
