//! A worker's log. Past its limit only the tail is kept, since that is where a failure shows.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use allot_core::units::bytes;

use allot_executor::{LogKind, LogMark, host};

use crate::log_files::marks_path;
use crate::output_file::OutputFile;
use crate::protocol::append_privately;

const TAIL: usize = 64 << 10;
/// The disk's free space is checked each time a log has grown by this much.
const DISK_CHECK_BYTES: u64 = 1 << 20;

pub struct Log<'a> {
    path: &'a Path,
    /// The log file. It is created at the first output, so a silent job has none.
    file: Option<File>,
    marks: Option<File>,
    last_mark: Option<LogMark>,
    /// The user's own file, which gets everything, however long.
    copy: Option<OutputFile>,
    limit: u64,
    /// Whether the log was cut short by a nearly full disk, and not by its limit.
    is_cut: bool,
    seen: u64,
    tail: VecDeque<u8>,
}

impl Log<'_> {
    pub fn new(path: &Path, limit: u64, copy: Option<OutputFile>) -> Log<'_> {
        Log {
            path,
            file: None,
            marks: None,
            last_mark: None,
            copy,
            limit,
            is_cut: false,
            seen: 0,
            tail: VecDeque::new(),
        }
    }

    pub fn write(&mut self, output: &[u8], kind: LogKind) {
        let error = self.copy.as_mut().and_then(|copy| copy.write(output).err());
        self.keep(output, kind);
        if let Some(error) = error {
            self.copy = None;
            self.note_failed_copy(error);
        }
    }

    fn note_failed_copy(&mut self, error: std::io::Error) {
        let notice = format!("\nallot: the `output` file lacks its end, since it cannot be written: {error}\n");
        self.keep(notice.as_bytes(), LogKind::Stderr);
    }

    fn keep(&mut self, output: &[u8], kind: LogKind) {
        let before = self.seen;
        let limit = self.limit;
        self.seen += output.len() as u64;
        if before <= limit && !self.is_cut {
            self.append(&output[..(self.seen.min(limit) - before) as usize], kind);
            if self.seen > limit {
                let notice = format!(
                    "\nallot: this log has reached its limit of {}; its end will follow when the job ends\n",
                    bytes(limit)
                );
                self.append(notice.as_bytes(), LogKind::Gap);
            } else if self.seen / DISK_CHECK_BYTES > before / DISK_CHECK_BYTES && self.is_short_of_room() {
                self.limit = self.seen;
                self.is_cut = true;
                self.append(
                    b"\nallot: the server's disk is nearly full; this log's end will follow when the job ends\n",
                    LogKind::Gap,
                );
            }
        }
        self.tail.drain(..(self.tail.len() + output.len()).saturating_sub(TAIL).min(self.tail.len()));
        self.tail.extend(output);
    }

    fn is_short_of_room(&self) -> bool {
        host::disk_room(self.path).is_ok_and(|(free, size)| free < host::disk_reserve(size))
    }

    pub fn last_line(&mut self) -> String {
        let text = String::from_utf8_lossy(self.tail.make_contiguous());
        let line = text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
        line.chars().filter(|c| !c.is_control()).take(500).collect()
    }

    /// Appends the tail of a log that has passed its limit.
    pub fn finish(mut self) {
        if let Some(error) = self.copy.take().and_then(|copy| copy.close().err()) {
            self.note_failed_copy(error);
        }
        let over = self.seen.saturating_sub(self.limit);
        if over > 0 {
            let tail = Vec::from(std::mem::take(&mut self.tail));
            let kept = over.min(tail.len() as u64);
            self.append(format!("allot: {} bytes are left out here\n", over - kept).as_bytes(), LogKind::Gap);
            self.append(&tail[tail.len() - kept as usize..], LogKind::Stdout);
        }
    }

    /// Writes to the file and ignores errors, so that a full disk loses output but never ends the job.
    fn append(&mut self, output: &[u8], kind: LogKind) {
        self.file = self.file.take().or_else(|| append_privately(self.path).ok());
        let Some(file) = &mut self.file else { return };
        let mut mark = LogMark { offset: 0, at: allot_executor::now(), kind };
        // The mark goes first, so that no reader sees the bytes without it.
        if mark.is_news_after(self.last_mark.as_ref()) {
            mark.offset = file.metadata().map_or(self.seen, |metadata| metadata.len());
            self.marks = self.marks.take().or_else(|| append_privately(&marks_path(self.path)).ok());
            _ = self.marks.as_mut().map(|marks| marks.write_all(&mark.encode()));
            self.last_mark = Some(mark);
        }
        _ = file.write_all(output);
    }
}
