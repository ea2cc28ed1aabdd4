//! Logs that are kept in the database, so that they outlive their pods and the server that read them.

use allot_core::WorkerId;

use crate::Result;
use crate::sql::{Pool, Statement, sql};

/// Of up to about a mebibyte each.
const PIECES_PER_READ: u64 = 16;

#[derive(Clone)]
pub struct Logs(pub(crate) Pool);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogEnd {
    pub length: u64,
    /// Tells the writer where to go on reading.
    pub bookmark: String,
}

fn of(worker: WorkerId, text: &'static str) -> Statement {
    sql(text).bind(worker.job.0).bind(worker.attempt).bind(worker.worker)
}

impl Logs {
    pub async fn end(&self, worker: WorkerId) -> Result<LogEnd> {
        let last = "SELECT start + length(data), bookmark FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 \
            ORDER BY start DESC LIMIT 1";
        let (length, bookmark): (i64, String) = self.0.rows(of(worker, last)).await?.pop().unwrap_or_default();
        Ok(LogEnd { length: length as u64, bookmark })
    }

    /// Fails if the log has a piece at `start` already, so two writers cannot both add the same output.
    pub async fn append(&self, worker: WorkerId, start: u64, data: Vec<u8>, bookmark: &str) -> Result<()> {
        let insert = of(worker, "INSERT INTO logs VALUES ($1, $2, $3, $4, $5, $6)");
        self.0.execute(insert.bind(start).bind(bookmark).bind(data)).await.map(drop)
    }

    /// Some of the bytes from `offset` on, and none only at the end.
    pub async fn read(&self, worker: WorkerId, offset: u64) -> Result<Vec<u8>> {
        let pieces = "SELECT start, data FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start >= \
            (SELECT max(start) FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start <= $4) \
            ORDER BY start LIMIT $5";
        let offset = offset.min(i64::MAX as u64);
        let pieces: Vec<(i64, Vec<u8>)> = self.0.rows(of(worker, pieces).bind(offset).bind(PIECES_PER_READ)).await?;
        let unread = |(start, data): &(i64, Vec<u8>)| (offset.saturating_sub(*start as u64) as usize).min(data.len());
        Ok(pieces.iter().map(|piece| &piece.1[unread(piece)..]).collect::<Vec<_>>().concat())
    }
}
