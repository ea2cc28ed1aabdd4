//! The launcher: a small process that forks a supervisor for each worker, which costs far less than starting this
//! binary afresh. It lives as long as its server, and never reads a brief, so it holds no secrets.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;

use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

/// The hidden first argument that makes the binary a launcher.
pub const SUPERVISE: &str = "supervise";

/// What a supervisor starts with.
pub struct Channels {
    /// Open from before it is sent, so that there is no moment at which a supervisor is on its way and cannot be seen.
    pub control: File,
    pub brief: File,
    /// A byte here says that the command has started.
    pub notice: File,
}

/// The server's end.
#[derive(Default)]
pub struct Launcher(Mutex<Option<UnixStream>>);

impl Launcher {
    pub async fn launch(&self, channels: Channels) -> io::Result<()> {
        let mut socket = self.0.lock().await;
        if let Some(socket) = &*socket
            && send(socket, &channels).await.is_ok()
        {
            return Ok(());
        }
        send(socket.insert(start()?), &channels).await
    }
}

fn start() -> io::Result<UnixStream> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    // This very binary, even if an upgrade has replaced its file.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("allot").arg(SUPERVISE).current_dir("/");
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    ours.set_nonblocking(true)?;
    UnixStream::from_std(ours)
}

async fn send(socket: &UnixStream, Channels { control, brief, notice }: &Channels) -> io::Result<()> {
    let descriptors = [control.as_fd(), brief.as_fd(), notice.as_fd()];
    let send = || {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(3))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(socket, &[IoSlice::new(b"!")], &mut rights, SendFlags::NOSIGNAL).map(drop)?)
    };
    socket.async_io(Interest::WRITABLE, send).await
}

/// `None` once the server has gone.
fn receive() -> io::Result<Option<Channels>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(3))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = rights.drain().next() else { return Ok(None) };
    let files = <[File; 3]>::try_from(descriptors.map(File::from).collect::<Vec<_>>());
    Ok(files.ok().map(|[control, brief, notice]| Channels { control, brief, notice }))
}

/// The launcher's own main function, which returns in each supervisor too. Standard input is its socket.
#[allow(unsafe_code)]
pub fn run_launcher() -> io::Result<()> {
    rustix::process::setsid()?;
    // So that `pkill allot` leaves jobs running.
    rustix::thread::set_name(c"job-supervisor")?;
    let nothing = File::open("/dev/null")?;
    // SAFETY: this installs no handler. It has the kernel collect the supervisors that end.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    while let Some(channels) = receive()? {
        // SAFETY: this process has one thread. If the fork fails the channels just close, which the server sees.
        if unsafe { libc::fork() } == 0 {
            // Were the socket kept open here, the server would not notice a launcher that has died.
            rustix::stdio::dup2_stdin(&nothing)?;
            return crate::supervisor::supervise(channels);
        }
    }
    Ok(())
}
