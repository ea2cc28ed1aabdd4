//! The launcher: a small process that forks a supervisor for each worker, which costs far less than starting this
//! binary afresh. It lives as long as its server, and never reads a launch spec, so it holds no secrets.
//!
//! The server either starts the launcher itself, or connects to a socket on which a service manager starts one for each
//! connection. Such a launcher is *apart*: it and its workers are in a unit of their own, which the server's restart
//! does not touch.

use std::fs::File;
use std::io::{self, BufRead, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use allot_executor::lock;
use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::cgroup::Parents;

/// The hidden first argument that makes the binary a launcher.
pub const SUPERVISE: &str = "supervise";
/// The second argument, for a launcher that is apart. Such a launcher first sends a socket of its own, and a line that
/// says where its workers' cgroups go. The service manager keeps the original socket open, so the launcher's death
/// would not show on that one.
pub const APART: &str = "apart";
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);

/// The file descriptors that a supervisor starts with.
pub struct Channels {
    /// The control pipe. It is opened before it is sent, so that a supervisor that is still starting can always be
    /// seen.
    pub control: File,
    pub spec: File,
    /// The pipe to which the supervisor writes a byte once the command has started.
    pub notice: File,
}

/// Where a server gets its launcher from.
#[derive(Clone)]
pub enum LauncherSource {
    /// The server starts this program, which must be allot.
    Program(PathBuf),
    /// The server connects to this socket of a service manager.
    Service(PathBuf),
}

/// The default is this very binary, even if an upgrade has replaced its file.
impl Default for LauncherSource {
    fn default() -> LauncherSource {
        LauncherSource::Program("/proc/self/exe".into())
    }
}

/// The server's connection to its launcher.
pub struct Launcher {
    source: LauncherSource,
    socket: Mutex<Option<UnixStream>>,
    cgroups: std::sync::Mutex<Parents>,
}

impl Launcher {
    pub fn new(source: LauncherSource) -> io::Result<Launcher> {
        let (socket, cgroups) = match &source {
            LauncherSource::Service(path) => {
                connect_to_service(path).map(|(socket, cgroups)| (Some(socket), cgroups))?
            }
            LauncherSource::Program(_) => (None, Parents::divide_own()),
        };
        Ok(Launcher { source, socket: socket.into(), cgroups: cgroups.into() })
    }

    pub(crate) fn cgroups(&self) -> Parents {
        lock(&self.cgroups).clone()
    }

    /// Has the launcher fork a supervisor, replacing a launcher that has gone. `cgroups` are the worker's.
    pub(crate) async fn launch(&self, channels: Channels, cgroups: &[&Path]) -> io::Result<()> {
        let mut socket = self.socket.lock().await;
        let is_stale =
            || cgroups.iter().filter_map(|group| group.parent()).any(|parent| !lock(&self.cgroups).has(parent));
        if let Some(socket) = &*socket
            && !is_stale()
            && send(socket, &channels).await.is_ok()
        {
            return Ok(());
        }
        match &self.source {
            _ if is_stale() => {}
            LauncherSource::Service(path) => {
                let (connection, cgroups) = block_in_place(|| connect_to_service(path))?;
                *socket = Some(connection);
                *lock(&self.cgroups) = cgroups;
            }
            LauncherSource::Program(path) => *socket = Some(start(path)?),
        }
        match socket.as_ref().filter(|_| !is_stale()) {
            Some(socket) => send(socket, &channels).await,
            None => Err(io::Error::other("its launcher has been replaced by one in another cgroup")),
        }
    }
}

fn connect_to_service(service: &Path) -> io::Result<(UnixStream, Parents)> {
    let handshake = || {
        let first = std::os::unix::net::UnixStream::connect(service)?;
        let mut greeting = String::new();
        first.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let [socket] = receive_descriptors(&first)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        io::BufReader::new(&first).read_line(&mut greeting)?;
        let socket = std::os::unix::net::UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        Ok((UnixStream::from_std(socket)?, serde_json::from_str(&greeting)?))
    };
    handshake().map_err(|error: io::Error| {
        let remedy = "start allot-jobs.socket, or leave --launcher out";
        io::Error::other(format!("no launcher answers at {} ({error}); {remedy}", service.display()))
    })
}

fn start(program: &Path) -> io::Result<UnixStream> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let mut command = tokio::process::Command::new(program);
    command.arg0("allot").arg(SUPERVISE).current_dir("/");
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    ours.set_nonblocking(true)?;
    UnixStream::from_std(ours)
}

async fn send(socket: &UnixStream, Channels { control, spec, notice }: &Channels) -> io::Result<()> {
    socket
        .async_io(Interest::WRITABLE, || send_descriptors(socket, &[control.as_fd(), spec.as_fd(), notice.as_fd()]))
        .await
}

/// Sends up to three file descriptors over a socket.
pub(crate) fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(3))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(descriptors));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(b"!")], &mut rights, SendFlags::NOSIGNAL).map(drop)?)
}

/// Receives `N` file descriptors, or returns `None` once the other end has closed.
pub(crate) fn receive_descriptors<const N: usize>(socket: impl AsFd) -> io::Result<Option<[OwnedFd; N]>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(3))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)
    })?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = rights.drain().next() else { return Ok(None) };
    Ok(descriptors.collect::<Vec<_>>().try_into().ok())
}

fn greet() -> io::Result<()> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    send_descriptors(io::stdin(), &[theirs.as_fd()])?;
    rustix::io::write(io::stdin(), &crate::protocol::line(&Parents::divide_own()))?;
    Ok(rustix::stdio::dup2_stdin(ours)?)
}

/// The launcher's own main function, which returns in each supervisor too. Standard input is its socket.
#[allow(unsafe_code)]
pub fn run_launcher(is_apart: bool) -> io::Result<()> {
    if is_apart {
        greet()?;
    } else {
        rustix::process::setsid()?;
    }
    // A different name means that `pkill allot` leaves jobs running.
    rustix::thread::set_name(crate::discovery::SUPERVISOR_NAME)?;
    let nothing = File::open("/dev/null")?;
    // SAFETY: this installs no handler. It has the kernel collect the supervisors that end.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    while let Some([control, spec, notice]) = receive_descriptors(io::stdin())?.map(|all| all.map(File::from)) {
        // SAFETY: this process has one thread. If the fork fails the channels just close, which the server sees.
        if unsafe { libc::fork() } == 0 {
            // Were the socket kept open here, the server would not notice a launcher that has died.
            rustix::stdio::dup2_stdin(&nothing)?;
            return crate::supervisor::supervise(Channels { control, spec, notice });
        }
    }
    if is_apart {
        // The launcher must stay, since its unit would end with it. With SIGCHLD ignored, this returns once no child is
        // left.
        _ = rustix::io::retry_on_intr(|| rustix::process::wait(rustix::process::WaitOptions::empty()));
    }
    Ok(())
}
