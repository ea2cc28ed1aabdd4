//! Where an executor keeps logs, if its workers cannot write them on the server's own disk.

use allot_core::{JobId, WorkerId};
use futures_util::future::BoxFuture;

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
        bookmark: &'a str,
    ) -> BoxFuture<'a, anyhow::Result<()>>;

    /// Returns some of the bytes from `offset` on. The result is empty only at the log's end.
    fn read(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>>;

    /// Removes some of the logs of a job or an array, and returns whether more may be left.
    fn remove_some(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>>;
}
