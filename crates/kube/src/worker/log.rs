//! Copying a pod's log into the database as it is written, since the kubelet rotates it and drops it with the pod.

use std::sync::Arc;
use std::time::Duration;

use allot_core::units::bytes;
use allot_core::{Time, WorkerId};
use allot_executor::{LogEnd, LogKind, LogMark, now};
use futures_util::{AsyncRead, AsyncReadExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::LogParams;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::client::{ApiError, RETRY_PAUSE};
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::setup::STDERR_TAG;

/// Output is gathered for this long, or up to this size, before it is stored.
const GATHER: Duration = Duration::from_millis(200);
const PIECE: usize = 256 << 10;
/// A kubelet that is silent for this long about a pod that has ended is given up on.
const TIMEOUT: Duration = Duration::from_secs(10);
const TRIES_AFTER_THE_END: u32 = 3;
/// A stream that is silent for this long may have lost its connection, and is opened again before the log is rotated.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// A kubelet may miss a rotation, and go on following the old file. After this much output, a short silence may mean that.
const MAY_ROTATE_AFTER: usize = 1 << 20;
const SILENCE_AFTER_A_BURST: Duration = Duration::from_secs(1);
/// Past its limit only the end of a log is kept, since that is where a failure shows.
const TAIL_LINES: i64 = 500;
/// The bookmarks of a log that has reached its limit, and of one that has had its tail added since.
const FULL: &str = "full";
const CLOSED: &str = "closed";

/// Strips the kubelet's timestamps from a log's lines, and drops the lines up to a bookmark.
#[derive(Default)]
struct Lines {
    /// The bookmark, until it has been passed.
    skip_to: Option<Timestamp>,
    /// The start of a stamp whose end has not been read.
    stamp: Vec<u8>,
    /// Whether the current line is kept, or `None` while its timestamp is being read.
    keeps: Option<bool>,
    last: Option<Timestamp>,
    text: Vec<u8>,
    /// The marks of `text`, with offsets into it.
    marks: Vec<LogMark>,
    /// The mark of the current line.
    line: Option<LogMark>,
    /// How many bytes have been held back, since they may be the start of the tag of standard error.
    held: usize,
}

impl Lines {
    fn take(&mut self, mut input: &[u8]) {
        while !input.is_empty() {
            let delimiter = if self.keeps.is_some() { b'\n' } else { b' ' };
            let end = input.iter().position(|&byte| byte == delimiter);
            let part = input.split_off(..end.map_or(input.len(), |end| end + 1)).unwrap_or_default();
            match self.keeps {
                Some(true) => self.keep(part),
                Some(false) => {}
                None => self.stamp.extend(part.iter().take(64usize.saturating_sub(self.stamp.len()))),
            }
            if end.is_some() {
                self.keeps = if self.keeps.is_some() { None } else { Some(self.begin_line()) };
            }
        }
    }

    /// The tag may be anywhere, since a kubelet gives a long line in pieces and puts the other stream's lines between them.
    fn keep(&mut self, mut part: &[u8]) {
        let tag = STDERR_TAG.as_bytes();
        while let Some(&byte) = part.first() {
            if byte == tag[self.held] {
                part = &part[1..];
                self.held = (self.held + 1) % tag.len();
                if let Some(line) = self.line.as_mut().filter(|_| self.held == 0) {
                    line.kind = LogKind::Stderr;
                }
                continue;
            }
            if let Some(mark) = self.line.filter(|mark| mark.is_news_after(self.marks.last())) {
                self.marks.push(LogMark { offset: self.text.len() as u64, ..mark });
            }
            self.text.extend_from_slice(&tag[..std::mem::take(&mut self.held)]);
            let plain = part.iter().position(|&byte| byte == tag[0]).unwrap_or(part.len());
            self.text.extend_from_slice(part.split_off(..plain).unwrap_or_default());
        }
    }

    fn add_notice(&mut self, kind: LogKind, notice: &str) {
        self.marks.retain(|mark| mark.offset < self.text.len() as u64);
        self.marks.push(LogMark { offset: self.text.len() as u64, at: now(), kind });
        self.text.extend(format!("\nallot: {notice}\n").bytes());
    }

    /// Reads a line's timestamp, and returns whether to keep the line. A line without one is the kubelet's own error.
    fn begin_line(&mut self) -> bool {
        let stamp = String::from_utf8_lossy(&std::mem::take(&mut self.stamp)).trim_end().parse::<Timestamp>();
        let Ok(stamp) = stamp else { return false };
        let at = Time(stamp.as_millisecond().try_into().unwrap_or(0));
        self.line = Some(LogMark { offset: 0, at, kind: LogKind::Stdout });
        // Standard output and standard error are stamped apart, so after the bookmark stamps may go back a little.
        let keeps = self.skip_to.is_none_or(|bookmark| stamp > bookmark);
        self.skip_to.take_if(|bookmark| stamp >= *bookmark);
        self.last = keeps.then_some(stamp).or(self.last);
        keeps
    }
}

enum Fault {
    Cluster(ApiError),
    Database,
}

/// Copies one pod's log to the log store.
pub struct Copier {
    shared: Arc<KubeState>,
    worker: WorkerId,
    key: Key,
    container: String,
}

/// A copy that is under way.
pub struct Copying {
    is_over: watch::Sender<bool>,
    done: oneshot::Receiver<()>,
}

impl Copying {
    /// Starts a task that copies a log, and that is told when the pod has ended.
    pub fn start<F>(shared: &KubeState, copy: impl FnOnce(watch::Receiver<bool>) -> F) -> Copying
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (is_over, over) = watch::channel(false);
        let (finished, done) = oneshot::channel();
        let copy = copy(over);
        shared.client.term.spawn(async move {
            copy.await;
            _ = finished.send(());
        });
        Copying { is_over, done }
    }

    /// Finishes the copy after the pod has ended. Returns once the log is complete, or cannot be fetched.
    pub async fn finish(self) {
        self.is_over.send_replace(true);
        _ = self.done.await;
    }
}

impl Copier {
    pub fn new(shared: Arc<KubeState>, worker: WorkerId, pod: &Pod) -> Copier {
        Copier { shared, worker, key: pod.key.clone(), container: pod.container.clone() }
    }

    /// Copies what there is so far.
    pub async fn catch_up(&self) {
        _ = timeout(TIMEOUT, self.copy(false, &watch::channel(true).1)).await;
    }

    pub async fn keep_copying(self, mut over: watch::Receiver<bool>) {
        let mut failures = 0;
        loop {
            let was_over = *over.borrow_and_update();
            match self.copy(!was_over, &over).await {
                Ok(()) if was_over => break,
                // The pod's end could not be stored now either.
                Err(Fault::Database) => tokio::time::sleep(RETRY_PAUSE).await,
                // The pod has gone, or its container never ran.
                Err(Fault::Cluster(ApiError { code: 400 | 404, .. })) if was_over => return,
                Err(Fault::Cluster(error)) if was_over => {
                    failures += 1;
                    if failures == TRIES_AFTER_THE_END || !error.is_transient() {
                        return self
                            .close_with(
                                LogKind::Gap,
                                &format!("this log may lack its end, which the cluster did not give: {error}"),
                            )
                            .await;
                    }
                    tokio::time::sleep(failures * RETRY_PAUSE).await;
                }
                _ => _ = timeout(2 * RETRY_PAUSE, over.changed()).await,
            }
        }
        _ = timeout(TIMEOUT, self.add_tail()).await;
    }

    async fn open(&self, options: LogParams) -> Result<impl AsyncRead + Unpin + use<>, Fault> {
        let pods = Api::<core::Pod>::namespaced(self.shared.client.inner.clone(), &self.key.namespace);
        let options = LogParams { container: Some(self.container.clone()), timestamps: true, ..options };
        match timeout(TIMEOUT, pods.log_stream(&self.key.name, &options)).await {
            Ok(Ok(stream)) => Ok(Box::pin(stream)),
            Ok(Err(error)) => Err(Fault::Cluster(error.into())),
            Err(_) => Err(Fault::Cluster(ApiError::no_answer())),
        }
    }

    /// Says so in the log if it has fewer lines than the job has printed, and does not say so already.
    pub async fn check_whole(&self, printed: u64) -> anyhow::Result<()> {
        if printed == 0 || self.shared.logs.end(self.worker).await?.bookmark == CLOSED {
            return Ok(());
        }
        let (mut offset, mut lines) = (0, 0);
        while let chunk @ [_, ..] = &self.shared.logs.read(self.worker, offset).await?[..] {
            offset += chunk.len() as u64;
            lines += chunk.iter().filter(|&&byte| byte == b'\n').count() as u64;
        }
        if lines < printed {
            let notice = format!(
                "this log has {lines} of the {printed} lines that were printed; the cluster has dropped the rest"
            );
            self.close_with(LogKind::Gap, &notice).await;
        }
        Ok(())
    }

    /// Ends the log with a line of ours.
    pub async fn close_with(&self, kind: LogKind, notice: &str) {
        let Ok(end) = self.shared.logs.end(self.worker).await else { return };
        let mut lines = Lines::default();
        lines.add_notice(kind, notice);
        _ = self.store(end.length, &mut lines, CLOSED).await;
    }

    async fn store(&self, start: u64, lines: &mut Lines, bookmark: &str) -> Result<u64, Fault> {
        let text = std::mem::take(&mut lines.text);
        let marks = lines.marks.drain(..).map(|mark| LogMark { offset: start + mark.offset, ..mark }).collect();
        let end = start + text.len() as u64;
        self.shared.logs.append(self.worker, start, text, marks, bookmark).await.map_err(|_| Fault::Database)?;
        Ok(end)
    }

    /// Copies from the stored end on, until the kubelet has no more or the log is full.
    async fn copy(&self, follow: bool, over: &watch::Receiver<bool>) -> Result<(), Fault> {
        let LogEnd { mut length, bookmark } = self.shared.logs.end(self.worker).await.map_err(|_| Fault::Database)?;
        if [FULL, CLOSED].contains(&&*bookmark) {
            return Ok(());
        }
        let mut lines = Lines { skip_to: bookmark.parse().ok(), ..Lines::default() };
        let limit = self.shared.settings().log_limit;
        // The request has whole seconds only.
        let since_time = lines.skip_to.and_then(|at| Timestamp::from_second(at.as_second() - 1).ok());
        let mut stream = self.open(LogParams { follow, since_time, ..LogParams::default() }).await?;
        let mut buffer = vec![0; 8 << 10];
        let mut due = None;
        let mut last_read = Instant::now();
        let mut received = 0;
        loop {
            let longest_silence =
                if follow && received > MAY_ROTATE_AFTER { SILENCE_AFTER_A_BURST } else { LONGEST_SILENCE };
            let wake_at = due.unwrap_or_else(|| Instant::now() + TIMEOUT.min(longest_silence));
            let read = timeout_at(wake_at, stream.read(&mut buffer)).await;
            let outcome = match read {
                Ok(Ok(0)) => Some(Ok(())),
                Ok(Ok(count)) => {
                    lines.take(&buffer[..count]);
                    received += count;
                    last_read = Instant::now();
                    None
                }
                Ok(Err(error)) => Some(Err(Fault::Cluster(ApiError::new(0, error)))),
                // A copy can be resumed only after a whole line.
                Err(_) if due.is_none() && lines.keeps.is_none() && last_read.elapsed() > longest_silence => {
                    Some(Err(Fault::Cluster(ApiError::no_answer())))
                }
                Err(_) if due.is_some() || !*over.borrow() => None,
                Err(_) => Some(Err(Fault::Cluster(ApiError::no_answer()))),
            };
            let is_due = *due.get_or_insert_with(|| Instant::now() + GATHER) <= Instant::now();
            if length + lines.text.len() as u64 > limit {
                lines.text.truncate(limit.saturating_sub(length) as usize);
                lines.add_notice(
                    LogKind::Gap,
                    &format!(
                        "this log has reached its limit of {}; its last lines will follow when the job ends",
                        bytes(limit)
                    ),
                );
                return self.store(length, &mut lines, FULL).await.map(drop);
            }
            if !lines.text.is_empty() && (is_due || outcome.is_some() || lines.text.len() >= PIECE) {
                let bookmark = lines.last.map(|stamp| stamp.to_string()).unwrap_or_default();
                length = self.store(length, &mut lines, &bookmark).await?;
            }
            due.take_if(|_| lines.text.is_empty());
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    async fn add_tail(&self) -> Result<(), Fault> {
        let end = self.shared.logs.end(self.worker).await.map_err(|_| Fault::Database)?;
        if end.bookmark == FULL {
            let options =
                LogParams { tail_lines: Some(TAIL_LINES), limit_bytes: Some(4 * PIECE as i64), ..LogParams::default() };
            let mut tail = Vec::new();
            let mut lines = Lines::default();
            self.open(options)
                .await?
                .read_to_end(&mut tail)
                .await
                .map_err(|error| Fault::Cluster(ApiError::new(0, error)))?;
            lines.take(&tail);
            self.store(end.length, &mut lines, CLOSED).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &[u8] =
        b"2026-01-01T00:00:01Z one two\n2026-01-01T00:00:03.5Z \xff\n2026-01-01T00:00:03.4Z so\x1f\x1f\x02\x1e\x03late\n\
        unable to retrieve container logs\n2026-01-01T00:00:04Z no newline";

    #[test]
    fn lines_lose_their_stamps_however_they_are_cut_and_go_on_after_a_bookmark() {
        for size in 1..LOG.len() {
            for (bookmark, expected) in [
                ("", &b"one two\n\xff\nso\x1flate\nno newline"[..]),
                ("2026-01-01T00:00:03.5Z", b"so\x1flate\nno newline"),
            ] {
                let mut lines = Lines { skip_to: bookmark.parse().ok(), ..Lines::default() };
                for chunk in LOG.chunks(size) {
                    lines.take(chunk);
                }
                let late = lines.marks.iter().find(|mark| mark.kind == LogKind::Stderr).unwrap();
                assert!(lines.text[late.offset as usize..].starts_with(b"late") && late.at.0 % 10_000 == 3400);
                assert_eq!((&lines.text[..], lines.last), (expected, "2026-01-01T00:00:04Z".parse().ok()));
            }
        }
    }
}
