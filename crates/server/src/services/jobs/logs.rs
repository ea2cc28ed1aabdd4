//! Finding where the last lines of a log begin.

use allot_core::WorkerId;

use super::Jobs;
use crate::engine::Failure;

const WINDOW: u64 = 64 << 10;

impl Jobs {
    /// The log is read backwards, so this takes no longer for a long one.
    pub async fn start_of_last_lines(&self, worker: WorkerId, mut lines: u64) -> Result<u64, Failure> {
        let executor = &self.engine.executor;
        let length = executor.log_length(worker).await?;
        if lines == 0 {
            return Ok(length);
        }
        // A newline at the very end begins no further line.
        let mut end = length.saturating_sub(1);
        while end > 0 {
            let start = end.saturating_sub(WINDOW);
            let mut window = Vec::new();
            while start + (window.len() as u64) < end {
                let more = executor.read_log(worker, start + window.len() as u64).await?;
                if more.is_empty() {
                    break;
                }
                window.extend(more);
            }
            window.truncate((end - start) as usize);
            for (index, _) in window.iter().enumerate().rev().filter(|&(_, &byte)| byte == b'\n') {
                lines -= 1;
                if lines == 0 {
                    return Ok(start + index as u64 + 1);
                }
            }
            end = start;
        }
        Ok(0)
    }
}
