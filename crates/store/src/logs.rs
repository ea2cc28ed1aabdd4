//! Logs that are kept in the database, so that they outlive their pods and the server that read them.

use std::ops::Range;

use allot_core::{JobId, WorkerId};
use allot_executor::{LogEnd, LogMark, LogStore};
use anyhow::Result;
use futures_util::future::BoxFuture;

use crate::sql::{Pool, Statement, sql};

/// A piece is up to about a mebibyte long.
const PIECES_PER_READ: u64 = 16;
const PIECES_PER_REMOVAL: u64 = 32;

#[derive(Clone)]
pub struct Logs(pub(crate) Pool);

fn for_worker(worker: WorkerId, text: &'static str) -> Statement {
    sql(text).bind(worker.job.0).bind(worker.attempt).bind(worker.worker)
}

impl LogStore for Logs {
    fn end(&self, worker: WorkerId) -> BoxFuture<'_, Result<LogEnd>> {
        let last = "SELECT start + length(data), bookmark FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 \
            ORDER BY start DESC LIMIT 1";
        Box::pin(async move {
            let (length, bookmark): (i64, String) =
                self.0.rows(for_worker(worker, last)).await?.pop().unwrap_or_default();
            Ok(LogEnd { length: length as u64, bookmark })
        })
    }

    fn append<'a>(
        &'a self,
        worker: WorkerId,
        start: u64,
        data: Vec<u8>,
        marks: Vec<LogMark>,
        bookmark: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        let insert = for_worker(worker, "INSERT INTO logs VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(start)
            .bind(bookmark)
            .bind(data)
            .bind(marks.iter().flat_map(LogMark::encode).collect::<Vec<u8>>());
        Box::pin(async move { Ok(self.0.execute(insert).await.map(drop)?) })
    }

    fn read(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, Result<Vec<u8>>> {
        let select = "SELECT start, data FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start >= \
            (SELECT max(start) FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start <= $4) \
            ORDER BY start LIMIT $5";
        let offset = offset.min(i64::MAX as u64);
        Box::pin(async move {
            let mut bytes = Vec::new();
            for (start, data) in
                self.0.rows::<(i64, Vec<u8>)>(for_worker(worker, select).bind(offset).bind(PIECES_PER_READ)).await?
            {
                let skipped = (offset.saturating_sub(start as u64) as usize).min(data.len());
                bytes.extend_from_slice(&data[skipped..]);
            }
            Ok(bytes)
        })
    }

    fn marks(&self, worker: WorkerId, bytes: Range<u64>) -> BoxFuture<'_, Result<Vec<LogMark>>> {
        let select = "SELECT marks FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start < $5 AND start >= \
            (SELECT max(start) FROM logs WHERE job = $1 AND attempt = $2 AND worker = $3 AND start <= $4) \
            AND marks IS NOT NULL ORDER BY start";
        Box::pin(async move {
            let rows = self.0.rows::<(Vec<u8>,)>(for_worker(worker, select).bind(bytes.start).bind(bytes.end)).await?;
            Ok(rows.iter().flat_map(|(marks,)| marks.as_chunks().0).map(LogMark::decode).collect())
        })
    }

    fn remove_some(&self, root: JobId) -> BoxFuture<'_, Result<bool>> {
        let delete = "DELETE FROM logs WHERE (job, attempt, worker, start) IN \
            (SELECT job, attempt, worker, start FROM logs WHERE job BETWEEN $1 AND $2 LIMIT $3)";
        let delete = sql(delete).bind(root.0).bind(root.span().end().0).bind(PIECES_PER_REMOVAL);
        Box::pin(async move { Ok(self.0.execute(delete).await? == PIECES_PER_REMOVAL) })
    }
}
