//! A session: the process that runs one `exec` beside a worker, and passes its streams on as frames.
//!
//! It is the supervisor's child, so the worker's end finds all that it has started. It is a subreaper too, so those
//! processes stay apart from the job's own, and are never taken for its program.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use allot_core::job::WorkerEnd;
use allot_executor::Exec;
use allot_executor::frames::{Frame, FrameReader, read_into_frames};
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};

use super::spawn::{self, Started};
use crate::protocol::{LaunchSpec, line};

/// The argument after [`SUPERVISE`](crate::SUPERVISE) that makes the binary a session.
pub const SESSION: &str = "session";

/// Starts a session for the server that listens on `socket`, and returns its pid.
pub fn start(spec: &LaunchSpec, socket: &str) -> io::Result<i32> {
    let mut handover = File::from(rustix::fs::memfd_create("session", MemfdFlags::CLOEXEC)?);
    handover.write_all(&line(spec))?;
    handover.rewind()?;
    let connection = OwnedFd::from(crate::handover::call_back(socket)?);
    let mut command = Command::new("/proc/self/exe");
    command.arg0("allot").args([crate::SUPERVISE, SESSION]);
    Ok(command.stdin(handover).stdout(connection).stderr(Stdio::null()).spawn()?.id() as i32)
}

/// The session's main function. Standard input has the worker's spec, and standard output is the connection.
pub fn run_session() -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let spec: LaunchSpec = serde_json::from_reader(io::stdin())?;
    let connection = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    _ = runtime.block_on(serve(spec, connection.try_clone()?));
    _ = connection.shutdown(std::net::Shutdown::Both);
    // What the command has left in the background runs on, until the worker ends.
    while rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    Ok(())
}

async fn serve(spec: LaunchSpec, connection: UnixStream) -> io::Result<()> {
    let (from, mut to) = tokio::net::UnixStream::from_std(connection)?.into_split();
    let mut from = FrameReader::new(from);
    let Some(Frame::Input(request)) = from.next().await? else { return Ok(()) };
    let exec: Exec = serde_json::from_slice(&request)?;
    let has_terminal = exec.terminal.is_some();
    let Started { pid, output, errors, input } = match spawn::start(&spec.beside(exec)) {
        Ok(started) => started,
        Err(end) => {
            let (code, cause) = match end {
                WorkerEnd::Unlaunchable { code, cause } => (code as u8, cause),
                WorkerEnd::LaunchFault(cause) => (126, cause),
                _ => (126, "it could not be started".to_owned()),
            };
            Frame::Stderr(format!("allot: {cause}\n").into()).send(&mut to).await?;
            return Frame::Exit(code).send(&mut to).await;
        }
    };
    let (exited, exit) = watch::channel(None);
    std::thread::spawn(move || {
        while let Ok(Some((child, status))) = rustix::process::wait(WaitOptions::empty()) {
            if child.as_raw_pid() == pid {
                exited.send_replace(status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)));
            }
        }
    });
    let input = input.map_or_else(|| output.try_clone(), Ok)?;
    let (frames, mut outgoing) = mpsc::channel(4);
    let read = async {
        let stderr = async { copy_until_exit(errors?, Frame::Stderr, &frames, exit.clone()).await };
        tokio::join!(copy_until_exit(output, Frame::Stdout, &frames, exit.clone()), stderr);
        let code = *exit.clone().wait_for(Option::is_some).await.map_err(io::Error::other)?;
        _ = frames.send(Frame::Exit(code.unwrap_or_default() as u8)).await;
        std::future::pending().await
    };
    let write = async {
        while let Some(frame) = outgoing.recv().await {
            frame.send(&mut to).await?;
            if matches!(frame, Frame::Exit(_)) {
                break;
            }
        }
        Ok(())
    };
    let result = tokio::select! {
        result = read => result,
        result = write => result,
        result = take_input(from, input, has_terminal) => result,
    };
    if exit.borrow().is_none()
        && let Some(group) = Pid::from_raw(pid)
    {
        // The client has gone, which ends a command as it does under ssh.
        _ = rustix::process::kill_process_group(group, Signal::HUP);
    }
    result
}

/// Passes on a stream until it closes, or until the command has exited and nothing is left in it. A process in the
/// background may hold it open for ever.
async fn copy_until_exit(
    stream: File,
    kind: fn(Vec<u8>) -> Frame,
    frames: &mpsc::Sender<Frame>,
    mut exit: watch::Receiver<Option<i32>>,
) -> Option<()> {
    let receiver = pipe::Receiver::from_file_unchecked(stream.try_clone().ok()?).ok()?;
    let exited = async move { _ = exit.wait_for(Option::is_some).await };
    read_into_frames(receiver, kind, frames, exited).await;
    // A pipe holds no more than this.
    for _ in 0..16 {
        let mut data = vec![0; 64 << 10];
        let length = rustix::io::read(&stream, &mut data).ok().filter(|&length| length > 0)?;
        data.truncate(length);
        frames.send(kind(data)).await.ok()?;
    }
    Some(())
}

/// Passes on input until the client has gone.
async fn take_input(mut from: FrameReader<impl AsyncRead + Unpin>, input: File, has_terminal: bool) -> io::Result<()> {
    let mut input = Some(pipe::Sender::from_file_unchecked(input)?);
    while let Some(frame) = from.next().await? {
        match (frame, &mut input) {
            (Frame::Input(data), _) if data.is_empty() && !has_terminal => input = None,
            (Frame::Input(data), Some(input)) => _ = input.write_all(&data).await,
            (Frame::Resize(size), Some(terminal)) => _ = spawn::resize(&*terminal, size),
            _ => {}
        }
    }
    Ok(())
}
