//! Where an executor keeps logs, if its workers cannot write them on the server's own disk.

use std::ops::Range;

use allot_core::{JobId, Time, WorkerId};
use futures_util::future::BoxFuture;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogKind {
    Stdout = 0,
    Stderr = 1,
    /// A notice of ours that some output is missing.
    Gap = 2,
}

/// Says when a log's bytes were written, and to which stream, from an offset up to the next mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogMark {
    pub offset: u64,
    pub at: Time,
    pub kind: LogKind,
}

impl LogMark {
    pub const BYTES: usize = 16;
    /// Output that follows a mark within this many milliseconds needs no mark of its own.
    const PRECISION: u64 = 10;

    /// Whether this mark would say anything that the last one does not.
    pub fn is_news_after(&self, last: Option<&LogMark>) -> bool {
        last.is_none_or(|last| last.kind != self.kind || last.at.0.abs_diff(self.at.0) >= Self::PRECISION)
    }

    /// This form is stored, so it must not change.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        (u128::from(self.offset) << 64 | u128::from(self.at.0 << 2) | self.kind as u128).to_be_bytes()
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> LogMark {
        let number = u128::from_be_bytes(*bytes);
        let kind = [LogKind::Stdout, LogKind::Stderr, LogKind::Gap][(number as usize & 3).min(2)];
        LogMark { offset: (number >> 64) as u64, at: Time(number as u64 >> 2), kind }
    }
}

/// The current end of a stored log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogEnd {
    pub length: u64,
    /// The position in the source at which the executor resumes reading.
    pub bookmark: String,
}

/// Append-only storage for workers' logs.
pub trait LogStore: Send + Sync {
    fn end(&self, worker: WorkerId) -> BoxFuture<'_, anyhow::Result<LogEnd>>;

    /// Appends output. It fails if the log already has a piece at `start`, so two writers cannot add the same output.
    fn append<'a>(
        &'a self,
        worker: WorkerId,
        start: u64,
        data: Vec<u8>,
        marks: Vec<LogMark>,
        bookmark: &'a str,
    ) -> BoxFuture<'a, anyhow::Result<()>>;

    /// Returns some of the bytes from `offset` on. The result is empty only at the log's end.
    fn read(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>>;

    /// Returns at least the marks that apply to these bytes, in order.
    fn marks(&self, worker: WorkerId, bytes: Range<u64>) -> BoxFuture<'_, anyhow::Result<Vec<LogMark>>>;

    /// Removes some of the logs of a job or an array, and returns whether more may be left.
    fn remove_some(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>>;
}
