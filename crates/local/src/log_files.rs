//! Reading a worker's log, and the file of [marks](LogMark) beside it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use allot_executor::LogMark;

const BYTES_PER_READ: u64 = 64 << 10;

pub fn marks_path(log: &Path) -> PathBuf {
    log.with_extension("marks")
}

/// A worker that has printed nothing has no files.
fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => file.map(Some),
    }
}

pub fn read_chunk(log: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let Some(file) = open(log)? else { return Ok(Vec::new()) };
    let mut chunk = vec![0; file.metadata()?.len().saturating_sub(offset).min(BYTES_PER_READ) as usize];
    if !chunk.is_empty() {
        file.read_exact_at(&mut chunk, offset)?;
    }
    Ok(chunk)
}

pub fn read_marks(log: &Path, bytes: Range<u64>) -> io::Result<Vec<LogMark>> {
    const SIZE: u64 = LogMark::BYTES as u64;
    let Some(file) = open(&marks_path(log))? else { return Ok(Vec::new()) };
    let count = file.metadata()?.len() / SIZE;
    let count_before = |offset: u64| -> io::Result<u64> {
        let (mut low, mut high) = (0, count);
        while low < high {
            let (middle, mut mark) = (low.midpoint(high), [0; LogMark::BYTES]);
            file.read_exact_at(&mut mark, middle * SIZE)?;
            (low, high) = if LogMark::decode(&mark).offset < offset { (middle + 1, high) } else { (low, middle) };
        }
        Ok(low)
    };
    let first = count_before(bytes.start)?.saturating_sub(1);
    let mut marks = vec![0; (count_before(bytes.end)?.saturating_sub(first) * SIZE) as usize];
    file.read_exact_at(&mut marks, first * SIZE)?;
    Ok(marks.as_chunks().0.iter().map(LogMark::decode).collect())
}
