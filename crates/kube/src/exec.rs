//! Running commands in a pod's containers.

use std::future::pending;

use allot_executor::frames::{Frame, FrameReader, converse, read_into_frames};
use allot_executor::{Chunks, Exec, Stream, TerminalSize, drain, no_chunks};
use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, mpsc};

use crate::client::TIMEOUT;
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::setup::{KEEPER, SHELL, STDERR_TAG, UMASK, WORKDIR};

const BUFFER_BYTES: usize = 256 << 10;

fn options(container: &str, has_terminal: bool) -> AttachParams {
    let streams = AttachParams::default().container(container).stdin(true).stderr(!has_terminal).tty(has_terminal);
    streams.max_stdin_buf_size(BUFFER_BYTES).max_stdout_buf_size(BUFFER_BYTES)
}

/// Returns the frames that end a command, given the cluster's last word on it.
fn ending(status: Status) -> Vec<Frame> {
    let causes = status.details.and_then(|details| details.causes).unwrap_or_default();
    let code = causes.into_iter().find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    match code.and_then(|cause| cause.message?.parse().ok()) {
        Some(code) => vec![Frame::Exit(code)],
        None if status.status.as_deref() == Some("Success") => vec![Frame::Exit(0)],
        None => {
            let message = status.message.unwrap_or_default();
            let code = if message.contains("not found") || message.contains("no such file") { 127 } else { 126 };
            vec![Frame::Stderr(format!("allot: {message}\n").into()), Frame::Exit(code)]
        }
    }
}

/// Passes standard error on, less the tag by which our shell says that its command has exited.
async fn copy_errors(mut stderr: impl AsyncRead + Unpin, frames: &mpsc::Sender<Frame>, has_exited: &Notify) {
    let tag = STDERR_TAG.as_bytes();
    let mut data = Vec::with_capacity(BUFFER_BYTES);
    while let Ok(1..) = stderr.read_buf(&mut data).await {
        if let Some(at) = data.windows(tag.len()).position(|window| window == tag) {
            data.drain(at..at + tag.len());
            has_exited.notify_one();
        }
        let held = (1..tag.len()).rfind(|&length| data.ends_with(&tag[..length])).unwrap_or(0);
        _ = frames.send(Frame::Stderr(data.drain(..data.len() - held).collect())).await;
    }
}

/// Passes frames between a connection and a process, until either has ended.
async fn bridge(mut process: AttachedProcess, connection: DuplexStream) {
    let (from, mut to) = tokio::io::split(connection);
    let (mut stdin, mut sizes, status) = (process.stdin(), process.terminal_size(), process.take_status());
    let (stdout, stderr) = (process.stdout(), process.stderr());
    let (frames, mut outgoing) = mpsc::channel(4);
    let has_exited = &Notify::new();
    let read = async move {
        let stdout = stdout.map(|stdout| read_into_frames(stdout, Frame::Stdout, &frames, pending()));
        let stderr = stderr.map(|stderr| copy_errors(stderr, &frames, has_exited));
        tokio::join!(OptionFuture::from(stdout), OptionFuture::from(stderr));
        for frame in OptionFuture::from(status).await.flatten().map(ending).unwrap_or_default() {
            _ = frames.send(frame).await;
        }
    };
    let write = async {
        while let Some(frame) = outgoing.recv().await
            && frame.send(&mut to).await.is_ok()
        {}
    };
    let take_input = async {
        let mut from = FrameReader::new(from);
        loop {
            let frame = tokio::select! {
                () = has_exited.notified() => Frame::Input(Vec::new()),
                frame = from.next() => if let Ok(Some(frame)) = frame { frame } else { return },
            };
            match (frame, &mut stdin, &mut sizes) {
                (Frame::Input(data), Some(stdin), None) if data.is_empty() => _ = stdin.shutdown().await,
                (Frame::Input(data), Some(stdin), _) => _ = stdin.write_all(&data).await,
                (Frame::Resize(TerminalSize { rows, columns }), _, Some(sizes)) => {
                    _ = sizes.try_send(kube::api::TerminalSize { height: rows, width: columns });
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        () = async { read.await; pending().await } => {}
        () = write => {}
        () = take_input => {}
    }
}

/// Returns a script that runs a command, says that it has ended, and exits once its input is closed in answer.
fn lingering(command: &str) -> String {
    format!("{command}; set -- $?; printf '{STDERR_TAG}' >&2; cat >/dev/null 2>&1; exit $1")
}

impl KubeState {
    pub fn pods(&self, key: &Key) -> kube::Api<core::Pod> {
        kube::Api::namespaced(self.client.inner.clone(), &key.namespace)
    }

    async fn open(
        &self,
        process: impl Future<Output = kube::Result<AttachedProcess>>,
        size: Option<TerminalSize>,
    ) -> Result<Box<dyn Stream>> {
        let process = tokio::time::timeout(TIMEOUT, process).await.context("its node does not answer")??;
        let (mut ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
        self.client.term.spawn(bridge(process, theirs));
        if let Some(size) = size {
            Frame::Resize(size).send(&mut ours).await?;
        }
        Ok(Box::new(ours))
    }

    pub async fn exec(&self, key: &Key, container: &str, Exec { argv, terminal }: Exec) -> Result<Box<dyn Stream>> {
        self.open(Box::pin(self.pods(key).exec(&key.name, argv, &options(container, terminal.is_some()))), terminal)
            .await
    }

    /// containerd cuts a command's input off when its output closes, as it does for `cat >file`. So a shell holds that
    /// open, if the image has one. The shell also reads what input is left, since a stream that nobody reads would block
    /// the exit code.
    pub async fn exec_for_user(&self, pod: &Pod, mut command: Exec) -> Result<Box<dyn Stream>> {
        // While a worker's outputs wait to be stored, only its keeper still runs.
        let is_kept = crate::worker::has_keeper(pod) && !self.has_shell(pod).await;
        if command.terminal.is_none() && (crate::worker::has_keeper(pod) || self.has_shell(pod).await) {
            command.argv.splice(..0, [SHELL, "-c", &lingering(r#""$@""#), "allot"].map(str::to_owned));
        }
        if let Some(folder) = pod.setting(WORKDIR) {
            let mask = pod.setting(UMASK).unwrap_or("022");
            let enter = [SHELL, "-c", r#"cd -- "$0" && umask "$1" && shift && exec "$@""#, folder, mask];
            command.argv.splice(..0, enter.map(str::to_owned));
        }
        self.exec(&pod.key, if is_kept { KEEPER } else { &pod.container }, command).await
    }

    /// Whether a shell runs in the job's container. That also shows that the container itself still runs.
    pub async fn has_shell(&self, pod: &Pod) -> bool {
        match self.run_script(&pod.key, &pod.container, ":", no_chunks()).await {
            Ok(output) => drain(output).await.is_ok(),
            Err(_) => false,
        }
    }

    /// Connects to the terminal of a container's own command.
    pub async fn attach(&self, key: &Key, container: &str, size: Option<TerminalSize>) -> Result<Box<dyn Stream>> {
        self.open(Box::pin(self.pods(key).attach(&key.name, &options(container, true))), size).await
    }

    /// Runs a script of ours that prints much and takes no input. It stays until we have caught up with it, since the
    /// cluster may drop what is still on its way to a slow reader when a command exits.
    pub async fn read_script(&self, key: &Key, container: &str, script: &str) -> Result<Chunks> {
        let script = lingering(&format!("({script}) </dev/null"));
        self.run_script(key, container, &script, Box::pin(futures_util::stream::pending())).await
    }

    /// Runs a script of ours, and returns its output.
    pub async fn run_script(&self, key: &Key, container: &str, script: &str, input: Chunks) -> Result<Chunks> {
        let argv = Vec::from([SHELL, "-c", script].map(str::to_owned));
        Ok(converse(self.exec(key, container, argv.into()).await?, input))
    }
}
