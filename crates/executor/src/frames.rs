//! The frames in which a command's streams, or a log's two streams, share one connection.
//!
//! A frame is a byte that names its kind, the length of its data as four big-endian bytes, and the data.

use std::io;

use allot_core::Time;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Chunks, Stream, TerminalSize};

const LONGEST: usize = 32 << 20;
/// How much of a failed command's standard error is kept for its message.
const COMPLAINT_BYTES: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// Standard input. An empty frame ends it.
    Input(Vec<u8>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Exit(u8),
    Resize(TerminalSize),
    /// When the output that follows was written.
    Time(Time),
    /// A notice that some of a log is missing here.
    Gap(Vec<u8>),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, data): (u8, &[u8]) = match self {
            Frame::Input(data) => (0, data),
            Frame::Stdout(data) => (1, data),
            Frame::Stderr(data) => (2, data),
            Frame::Exit(code) => (3, &[*code]),
            Frame::Resize(size) => (4, &[size.rows.to_be_bytes(), size.columns.to_be_bytes()].concat()),
            Frame::Gap(data) => (6, data),
            Frame::Time(at) => (5, &at.0.to_be_bytes()),
        };
        [&[kind][..], &(data.len() as u32).to_be_bytes(), data].concat()
    }

    /// Removes the first frame from a buffer, or returns `None` if not all of it is there yet.
    pub fn take(buffer: &mut Vec<u8>) -> io::Result<Option<Frame>> {
        let Some((&[kind, a, b, c, d], rest)) = buffer.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a frame is malformed");
        if length > LONGEST {
            return Err(malformed());
        }
        let Some(data) = rest.get(..length) else { return Ok(None) };
        let frame = match (kind, data) {
            (0, _) => Frame::Input(data.to_vec()),
            (1, _) => Frame::Stdout(data.to_vec()),
            (2, _) => Frame::Stderr(data.to_vec()),
            (3, &[code]) => Frame::Exit(code),
            (4, &[a, b, c, d]) => {
                Frame::Resize(TerminalSize { rows: u16::from_be_bytes([a, b]), columns: u16::from_be_bytes([c, d]) })
            }
            (5, _) => Frame::Time(Time(u64::from_be_bytes(data.try_into().map_err(|_| malformed())?))),
            (6, _) => Frame::Gap(data.to_vec()),
            _ => return Err(malformed()),
        };
        buffer.drain(..5 + length);
        Ok(Some(frame))
    }

    pub async fn send(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        to.write_all(&self.encode()).await?;
        to.flush().await
    }
}

pub struct FrameReader<R> {
    source: R,
    buffer: Vec<u8>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(source: R) -> FrameReader<R> {
        FrameReader { source, buffer: Vec::new() }
    }

    /// Returns the next frame, or `None` once the connection has closed. Cancelling this loses nothing.
    pub async fn next(&mut self) -> io::Result<Option<Frame>> {
        loop {
            if let Some(frame) = Frame::take(&mut self.buffer)? {
                return Ok(Some(frame));
            }
            self.buffer.reserve(64 << 10);
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }
}

/// Sends what `source` gives as frames of one kind, until it ends or `stop` does. Nothing that was read is dropped.
pub async fn read_into_frames(
    mut source: impl AsyncRead + Unpin,
    kind: fn(Vec<u8>) -> Frame,
    frames: &tokio::sync::mpsc::Sender<Frame>,
    stop: impl Future<Output = ()>,
) {
    let mut stop = std::pin::pin!(stop);
    loop {
        let mut data = Vec::with_capacity(64 << 10);
        let read = tokio::select!(biased; () = &mut stop => return, read = source.read_buf(&mut data) => read);
        if !matches!(read, Ok(1..)) || frames.send(kind(data)).await.is_err() {
            return;
        }
    }
}

/// The error of a command that ran and failed, as opposed to one that could not be reached.
#[derive(Debug, thiserror::Error)]
#[error("{}", if complaint.is_empty() { "it failed" } else { complaint })]
pub struct CommandFailed {
    pub code: u8,
    pub complaint: String,
}

impl CommandFailed {
    pub fn error(code: u8, stderr: &[u8]) -> io::Error {
        let text = String::from_utf8_lossy(&stderr[..stderr.len().min(COMPLAINT_BYTES)]);
        io::Error::other(CommandFailed { code, complaint: text.split_whitespace().collect::<Vec<_>>().join(" ") })
    }

    pub fn of(error: &io::Error) -> Option<&CommandFailed> {
        error.get_ref()?.downcast_ref()
    }
}

/// Gives a command its input, and returns its standard output. That ends with an error unless the command exits 0.
pub fn converse(command: Box<dyn Stream>, mut input: Chunks) -> Chunks {
    crate::produce(async move |output| {
        let (from, mut to) = tokio::io::split(command);
        let feed = async {
            while let Some(data) = input.next().await.transpose()? {
                // A command that has stopped reading gives the cause itself.
                if !data.is_empty() && Frame::Input(data).send(&mut to).await.is_err() {
                    break;
                }
            }
            _ = Frame::Input(Vec::new()).send(&mut to).await;
            std::future::pending().await
        };
        let listen = async {
            let mut frames = FrameReader::new(from);
            let mut stderr = Vec::new();
            loop {
                match frames.next().await? {
                    Some(Frame::Stdout(data)) => _ = output.send(Ok(data)).await,
                    Some(Frame::Stderr(data)) if stderr.len() < COMPLAINT_BYTES => stderr.extend(data),
                    Some(Frame::Exit(0)) => return Ok(()),
                    Some(Frame::Exit(code)) => return Err(CommandFailed::error(code, &stderr)),
                    Some(_) => {}
                    None => return Err(io::Error::other("the connection to the worker was lost")),
                }
            }
        };
        tokio::select!(result = feed => result, result = listen => result)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_back_wherever_the_stream_is_cut_and_a_huge_one_is_refused_at_its_head() {
        let size = TerminalSize { rows: 300, columns: 2 };
        let frames = [Frame::Input(vec![]), Frame::Stderr(vec![1, 2]), Frame::Resize(size), Frame::Time(Time(1 << 40))];
        let (mut buffer, mut found) = (Vec::new(), Vec::new());
        for byte in frames.iter().flat_map(Frame::encode) {
            buffer.push(byte);
            found.extend(Frame::take(&mut buffer).unwrap());
        }
        assert_eq!(found, frames);
        assert!(Frame::take(&mut vec![1, 255, 0, 0, 0]).is_err());
    }
}
