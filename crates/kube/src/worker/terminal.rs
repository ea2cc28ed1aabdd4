//! A pod's terminal. Its log comes from an attachment, since a kubelet's holds a prompt back until its newline.

use std::sync::Arc;

use allot_core::WorkerId;
use allot_core::units::bytes;
use allot_executor::frames::{Frame, FrameReader};
use allot_executor::{LogKind, LogMark, TerminalSize, now};
use anyhow::Result;
use tokio::sync::{mpsc, watch};

use crate::client::{RETRY_PAUSE, TIMEOUT};
use crate::executor::KubeState;
use crate::facts::{Key, Pod};

/// What the terminal shows for the key that lets the command start.
const ECHO: &[u8] = b"\r\n";

/// The keys and sizes that wait to be sent to a worker's terminal.
pub struct Keyboard {
    pub sender: mpsc::Sender<Frame>,
    receiver: Option<mpsc::Receiver<Frame>>,
}

impl Default for Keyboard {
    fn default() -> Keyboard {
        let (sender, receiver) = mpsc::channel(4096);
        Keyboard { sender, receiver: Some(receiver) }
    }
}

pub struct Terminal {
    shared: Arc<KubeState>,
    worker: WorkerId,
    key: Key,
    container: String,
    size: Option<TerminalSize>,
    keys: mpsc::Receiver<Frame>,
}

impl Terminal {
    /// Returns `None` for a pod with no terminal.
    pub fn of(shared: &Arc<KubeState>, worker: WorkerId, pod: &Pod) -> Option<Terminal> {
        let (rows, columns) = pod.worker.and(pod.setting(crate::setup::TERMINAL))?.split_once('x')?;
        let size = Some(TerminalSize { rows: rows.parse().ok()?, columns: columns.parse().ok()? });
        let keys = crate::lock(&shared.keyboards).entry(worker).or_default().receiver.take()?;
        Some(Terminal {
            shared: shared.clone(),
            worker,
            key: pod.key.clone(),
            container: pod.container.clone(),
            size,
            keys,
        })
    }

    pub async fn keep_attached(mut self, mut over: watch::Receiver<bool>) {
        while !*over.borrow() {
            let ended = async {
                _ = over.wait_for(|is_over| *is_over).await;
                tokio::time::sleep(TIMEOUT).await;
            };
            tokio::select!(_ = self.attach() => {}, () = ended => {});
            _ = tokio::time::timeout(RETRY_PAUSE, over.wait_for(|is_over| *is_over)).await;
        }
    }

    async fn attach(&mut self) -> Result<()> {
        let Terminal { shared, worker, key, container, size, keys } = self;
        let mut length = shared.logs.end(*worker).await?.length;
        let is_first = length == 0;
        let (from, mut to) = tokio::io::split(shared.attach(key, container, size.filter(|_| is_first)).await?);
        let typing = async {
            if is_first {
                Frame::Input(b"\n".to_vec()).send(&mut to).await?;
            }
            while let Some(frame) = keys.recv().await {
                frame.send(&mut to).await?;
            }
            std::future::pending().await
        };
        let copying = async {
            let mut frames = FrameReader::new(from);
            let limit = shared.settings().log_limit;
            while let Some(Frame::Stdout(mut data)) = frames.next().await? {
                if length == 0 && data.starts_with(ECHO) {
                    // A lone return shows as nothing, and tells the next server that the command has started.
                    data.remove(1);
                }
                if length < limit {
                    if length + data.len() as u64 >= limit {
                        data.extend(
                            format!("\r\nallot: this log has reached its limit of {}\r\n", bytes(limit)).bytes(),
                        );
                    }
                    let start = length;
                    length += data.len() as u64;
                    let marks = vec![LogMark { offset: start, at: now(), kind: LogKind::Stdout }];
                    shared.logs.append(*worker, start, data, marks, "").await?;
                }
            }
            Ok(())
        };
        tokio::select!(result = typing => result, result = copying => result)
    }
}
