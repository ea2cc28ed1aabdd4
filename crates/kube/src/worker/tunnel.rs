//! Carrying the API's connections for a batch job whose pod has no route to the server.

use std::sync::Arc;
use std::time::Duration;

use allot_core::WorkerId;
use allot_executor::frames::{Frame, FrameReader};
use allot_executor::{Stream, agent};
use anyhow::{Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};

use crate::client::RETRY_PAUSE;
use crate::executor::KubeState;
use crate::facts::Pod;

const BUFFER_BYTES: usize = 64 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

type Relay = (FrameReader<ReadHalf<Box<dyn Stream>>>, WriteHalf<Box<dyn Stream>>);

async fn carry(first: Vec<u8>, (mut from_pod, mut to_pod): Relay, server: DuplexStream) -> std::io::Result<()> {
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let requests = async {
        to_server.write_all(&first).await?;
        while let Some(Frame::Stdout(data)) = from_pod.next().await? {
            to_server.write_all(&data).await?;
        }
        Ok(())
    };
    let replies = async {
        loop {
            let mut data = Vec::with_capacity(BUFFER_BYTES);
            let is_last = from_server.read_buf(&mut data).await? == 0;
            Frame::Input(data).send(&mut to_pod).await?;
            if is_last {
                return std::future::pending().await;
            }
        }
    };
    tokio::select!(ended = requests => ended, ended = replies => ended)
}

impl KubeState {
    /// Starts a relay, and returns true once a connection has come through it, or false if the pod needs none.
    async fn await_connection(&self, pod: &Pod) -> Result<bool> {
        let (from, to) =
            tokio::io::split(self.exec(&pod.key, &pod.container, agent::command(&["relay"]).into()).await?);
        let mut from = FrameReader::new(from);
        match from.next().await? {
            Some(Frame::Exit(0)) => Ok(false),
            Some(Frame::Stdout(first)) => {
                let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
                self.client.term.spawn(async move { _ = carry(first, (from, to), ours).await });
                Ok(self.connections.send(Box::new(theirs)).is_ok())
            }
            _ => bail!("the relay has ended"),
        }
    }

    /// Keeps one relay waiting in a pod for as long as its worker lasts.
    pub(super) async fn keep_tunnel(self: Arc<Self>, worker: WorkerId, pod: Arc<Pod>) {
        let mut pause = RETRY_PAUSE;
        while self.knows(worker) {
            match self.await_connection(&pod).await {
                Ok(true) => pause = RETRY_PAUSE,
                Ok(false) => return,
                Err(_) => {
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            }
        }
    }
}
