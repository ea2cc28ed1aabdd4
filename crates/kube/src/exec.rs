//! Running commands in a pod's containers.

use std::future::pending;

use allot_executor::frames::{Frame, FrameReader, converse, read_into_frames};
use allot_executor::{Chunks, Exec, Stream, TerminalSize, drain, no_chunks};
use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess};
use tokio::io::{AsyncRead, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;

use crate::client::TIMEOUT;
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::setup::{SHELL, UMASK, WORKDIR};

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

/// Passes frames between a connection and a process, until either has ended.
async fn bridge(mut process: AttachedProcess, connection: DuplexStream) {
    let (from, mut to) = tokio::io::split(connection);
    let (mut stdin, mut sizes, status) = (process.stdin(), process.terminal_size(), process.take_status());
    let (stdout, stderr) = (process.stdout(), process.stderr());
    let (frames, mut outgoing) = mpsc::channel(4);
    let read = async move {
        async fn copy(stream: Option<impl AsyncRead + Unpin>, kind: fn(Vec<u8>) -> Frame, to: &mpsc::Sender<Frame>) {
            OptionFuture::from(stream.map(|stream| read_into_frames(stream, kind, to, pending()))).await;
        }
        tokio::join!(copy(stdout, Frame::Stdout, &frames), copy(stderr, Frame::Stderr, &frames));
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
        while let Ok(Some(frame)) = from.next().await {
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

impl KubeState {
    fn pods(&self, key: &Key) -> kube::Api<core::Pod> {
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
    /// open, if the image has one.
    pub async fn exec_for_user(&self, pod: &Pod, mut command: Exec) -> Result<Box<dyn Stream>> {
        if command.terminal.is_none() && self.has_shell(pod).await {
            command.argv.splice(..0, [SHELL, "-c", r#""$@"; exit $?"#, "allot"].map(str::to_owned));
        }
        if let Some(folder) = pod.setting(WORKDIR) {
            let mask = pod.setting(UMASK).unwrap_or("022");
            let enter = [SHELL, "-c", r#"cd -- "$0" && umask "$1" && shift && exec "$@""#, folder, mask];
            command.argv.splice(..0, enter.map(str::to_owned));
        }
        self.exec(&pod.key, &pod.container, command).await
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

    /// Runs a script of ours, and returns its output.
    pub async fn run_script(&self, key: &Key, container: &str, script: &str, input: Chunks) -> Result<Chunks> {
        let argv = Vec::from([SHELL, "-c", script].map(str::to_owned));
        Ok(converse(self.exec(key, container, argv.into()).await?, input))
    }
}
