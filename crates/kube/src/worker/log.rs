//! Copying a pod's log into the database as it is written, since the kubelet rotates it and drops it with the pod.
//!
//! A stream that follows a log may pass over a whole file, and gives no sign of it. A stream that does not follow reads
//! just one file, and lacks the last line that was stored if there has been a rotation. So a log is followed only while
//! it grows slowly, and is polled otherwise.

use std::sync::Arc;
use std::time::Duration;

use allot_core::units::bytes;
use allot_core::{Span, Time, WorkerId};
use allot_executor::{Chunks, LogEnd, LogKind, LogMark, now, one_chunk};
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::api::LogParams;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::rotated::{RotatedLogs, into_chunks};
use crate::client::{ApiError, RETRY_PAUSE};
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::lock;
use crate::setup::STDERR_TAG;

/// Output is gathered for this long, or up to this size, before it is stored.
const GATHER: Duration = Duration::from_millis(200);
const PIECE: usize = 256 << 10;
/// A kubelet that is silent for this long about a pod that has ended is given up on.
const TIMEOUT: Duration = Duration::from_secs(10);
const TRIES: u32 = 3;
/// A stream that is silent for this long may have lost its connection, and is opened again before the log is rotated.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// A stream stops following after this much, long before a file is full.
const MOST_FOLLOWED: u64 = 256 << 10;
const MOST_FOLLOWED_AT_THE_END: u64 = 16 << 20;
/// A log that has grown by this much at once is polled, until the kubelet has had time to rotate it.
const BURST_BYTES: u64 = 64 << 10;
const POLL_AFTER_A_BURST: Duration = Duration::from_secs(15);
const POLL_PAUSE: Duration = Duration::from_secs(1);
/// A container that started this recently has hardly filled a file.
const NEW_FOR: Span = Span::secs(3);
/// How far the stamps of a container's two streams may be out of order.
const MOST_DISORDER: jiff::SignedDuration = jiff::SignedDuration::from_secs(1);
const MAY_LACK: &str = "allot: lines may be missing here";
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
        self.line = Some(LogMark { offset: 0, at: time_of(stamp), kind: LogKind::Stdout });
        // Standard output and standard error are stamped apart, so after the bookmark stamps may go back a little.
        let keeps = self.skip_to.is_none_or(|bookmark| stamp > bookmark);
        self.skip_to.take_if(|bookmark| stamp.duration_since(*bookmark) > MOST_DISORDER);
        if self.skip_to.take_if(|bookmark| stamp == *bookmark).is_some() {
            // What came before the bookmark has been stored, whatever its stamps were.
            self.text.clear();
            self.marks.clear();
            self.last = None;
        }
        self.last = keeps.then_some(stamp).or(self.last);
        keeps
    }
}

enum Fault {
    Cluster(ApiError),
    Database,
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Fault {
        Fault::Cluster(ApiError::new(0, error))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Reads until the container exits, or so many bytes have been added.
    Follow(u64),
    /// Reads a file that may still grow, and so leaves an unfinished line for later.
    Poll,
    /// Reads a file that is complete.
    Last,
}

fn is_deleted(shared: &KubeState, key: &Key, uid: &str) -> bool {
    lock(&shared.cache).pod(key, uid).is_some_and(|pod| pod.deletion.is_some())
}

fn is_closed(end: &LogEnd) -> bool {
    [FULL, CLOSED].contains(&&*end.bookmark)
}

fn time_of(stamp: Timestamp) -> Time {
    Time(stamp.as_millisecond().try_into().unwrap_or(0))
}

fn stamp_of(line: &[u8]) -> Option<Timestamp> {
    str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.parse().ok()
}

/// Waits for a stream's first line or its end, and returns what has come. The stream still has that.
async fn peek(stream: &mut Chunks, over: &watch::Receiver<bool>) -> Result<Vec<u8>, Fault> {
    let (mut head, began) = (Vec::new(), Instant::now());
    let mut rest = std::mem::replace(stream, allot_executor::no_chunks()).fuse();
    while !head.contains(&b' ') {
        match timeout(TIMEOUT, rest.next()).await {
            Ok(Some(chunk)) => head.extend(chunk?),
            Ok(None) => break,
            Err(_) if *over.borrow() || began.elapsed() > LONGEST_SILENCE => {
                return Err(Fault::Cluster(ApiError::no_answer()));
            }
            Err(_) => {}
        }
    }
    *stream = one_chunk(head.clone()).chain(rest).boxed();
    Ok(head)
}

/// Copies one pod's log to the log store.
pub struct Copier {
    shared: Arc<KubeState>,
    worker: WorkerId,
    key: Key,
    uid: String,
    container: String,
    rotated: RotatedLogs,
    /// When the container started, if it is a worker of ours.
    started: Option<Time>,
    /// The newest rotated file that is known to have nothing more.
    exhausted: Option<String>,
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
        let rotated = RotatedLogs::of(shared.client.inner.clone(), pod);
        let started = pod.worker.and(pod.started);
        Copier {
            shared,
            worker,
            key: pod.key.clone(),
            uid: pod.uid.clone(),
            container: pod.container.clone(),
            rotated,
            started,
            exhausted: None,
        }
    }

    /// Copies what there is so far.
    pub async fn catch_up(&mut self) {
        _ = timeout(TIMEOUT, self.copy(Mode::Poll, &watch::channel(true).1)).await;
    }

    /// A kubelet removes the log of a deleted pod as soon as its container exits, and only a stream that is open by then
    /// gets its end. So a poll gives way to a deletion.
    async fn poll(&mut self, pause: Duration, over: &watch::Receiver<bool>) -> Result<u64, Fault> {
        let (shared, key, uid) = (self.shared.clone(), self.key.clone(), self.uid.clone());
        let mut ending = over.clone();
        let deletion = async {
            while !is_deleted(&shared, &key, &uid) {
                tokio::time::sleep(POLL_PAUSE / 10).await;
            }
        };
        let poll = async {
            _ = timeout(pause, ending.wait_for(|&is_over| is_over)).await;
            self.copy(Mode::Poll, over).await
        };
        tokio::select!(copied = poll => copied, () = deletion => Ok(0))
    }

    pub async fn keep_copying(mut self, mut over: watch::Receiver<bool>) {
        let mut may_follow = self.started.is_some_and(|started| now() - started < NEW_FOR);
        let mut pause = Duration::ZERO;
        let mut last_burst = None;
        let mut has_seen_end = false;
        let mut failures = 0;
        loop {
            let was_over = *over.borrow_and_update();
            let mode = if was_over {
                Mode::Last
            } else if is_deleted(&self.shared, &self.key, &self.uid) {
                Mode::Follow(MOST_FOLLOWED_AT_THE_END)
            } else if may_follow {
                Mode::Follow(MOST_FOLLOWED)
            } else {
                Mode::Poll
            };
            let copied = if mode == Mode::Poll { self.poll(pause, &over).await } else { self.copy(mode, &over).await };
            let is_burst = copied.as_ref().is_ok_and(|&added| added > BURST_BYTES);
            last_burst = is_burst.then(Instant::now).or(last_burst).filter(|at| at.elapsed() < POLL_AFTER_A_BURST);
            may_follow = mode == Mode::Poll && copied.is_ok() && last_burst.is_none();
            pause = if is_burst { Duration::ZERO } else { POLL_PAUSE };
            match copied {
                Ok(_) if was_over => break,
                Ok(added) if matches!(mode, Mode::Follow(most) if added <= most) => {
                    has_seen_end = true;
                    _ = timeout(2 * RETRY_PAUSE, over.changed()).await;
                }
                Ok(_) => {}
                // The pod's end could not be stored now either.
                Err(Fault::Database) => tokio::time::sleep(RETRY_PAUSE).await,
                // The pod has gone, or its container never ran.
                Err(Fault::Cluster(ApiError { code: 400 | 404, .. })) if was_over => {
                    if !has_seen_end
                        && let Ok(mut end) = self.shared.logs.end(self.worker).await
                        && end.length > 0
                    {
                        _ = self.note_doubt(&mut end, "the kubelet removed this log before its end was read").await;
                    }
                    return;
                }
                Err(Fault::Cluster(error)) if was_over => {
                    failures += 1;
                    if failures == TRIES || !error.is_transient() {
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

    async fn open(&self, options: LogParams) -> Result<Chunks, Fault> {
        let pods = self.shared.pods(&self.key);
        let options = LogParams { container: Some(self.container.clone()), timestamps: true, ..options };
        match timeout(TIMEOUT, pods.log_stream(&self.key.name, &options)).await {
            Ok(Ok(stream)) => Ok(into_chunks(stream)),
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
            let is_printed = |line: &&[u8]| line.ends_with(b"\n") && !line.starts_with(MAY_LACK.as_bytes());
            lines += chunk.split_inclusive(|&byte| byte == b'\n').filter(is_printed).count() as u64;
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

    /// Copies from the stored end on, and returns how many bytes that has added.
    async fn copy(&mut self, mode: Mode, over: &watch::Receiver<bool>) -> Result<u64, Fault> {
        let mut end = self.shared.logs.end(self.worker).await.map_err(|_| Fault::Database)?;
        if is_closed(&end) {
            return Ok(0);
        }
        let (start, opened) = (end.length, now());
        let bookmark: Option<Timestamp> = end.bookmark.parse().ok();
        // The request has whole seconds only.
        let since_time = bookmark.and_then(|at| Timestamp::from_second(at.as_second() - 1).ok());
        let options = LogParams { follow: matches!(mode, Mode::Follow(_)), since_time, ..LogParams::default() };
        let mut stream = self.open(options).await?;
        // The kubelet has its file open by now, so every earlier line is in a rotated one.
        let head = peek(&mut stream, over).await?;
        let first = stamp_of(&head);
        let is_continuous = first.zip(bookmark).is_some_and(|(first, bookmark)| first <= bookmark);
        if !is_continuous && let Err(error) = self.recover_or_retry(&mut end, over).await? {
            let was_unwatched = |first: Time| first < opened && self.started.is_some_and(|at| first - at > NEW_FOR);
            let is_in_doubt = match first {
                Some(first) => bookmark.is_some() || was_unwatched(time_of(first)),
                // A kubelet that has removed the container says so in place of a log.
                None => bookmark.is_some() && mode == Mode::Last && head.is_empty() && !error.is_gone(),
            };
            if is_in_doubt {
                self.note_doubt(
                    &mut end,
                    &format!("the kubelet may have rotated this log, and its older files cannot be read: {error}"),
                )
                .await?;
            }
        }
        if first.is_none() && !head.is_empty() {
            return Err(Fault::Cluster(ApiError::new(404, String::from_utf8_lossy(&head))));
        }
        self.pump(stream, mode, &mut end, over).await?;
        Ok(end.length - start)
    }

    /// This is no [`LogKind::Gap`], which fails `allot run`, since the count of that job's lines will tell for certain.
    async fn note_doubt(&self, end: &mut LogEnd, cause: &str) -> Result<(), Fault> {
        if is_closed(end) {
            return Ok(());
        }
        let marks = vec![LogMark { offset: 0, at: now(), kind: LogKind::Stderr }];
        let text = format!("{MAY_LACK}, since {}\n", cause.replace('\n', " ").trim_end()).into_bytes();
        end.length = self.store(end.length, &mut Lines { text, marks, ..Lines::default() }, &end.bookmark).await?;
        Ok(())
    }

    /// The inner error says why the node does not give its files.
    async fn recover_or_retry(
        &mut self,
        end: &mut LogEnd,
        over: &watch::Receiver<bool>,
    ) -> Result<Result<(), ApiError>, Fault> {
        let mut tries = 1..TRIES;
        loop {
            match self.recover(end, over).await {
                Ok(()) => return Ok(Ok(())),
                Err(Fault::Database) => return Err(Fault::Database),
                Err(Fault::Cluster(error)) if !error.is_transient() || tries.next().is_none() => return Ok(Err(error)),
                Err(Fault::Cluster(_)) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Copies the lines after the stored end that are in rotated files.
    async fn recover(&mut self, end: &mut LogEnd, over: &watch::Receiver<bool>) -> Result<(), Fault> {
        let names = self.rotated.list().await.map_err(Fault::Cluster)?;
        if names.is_empty() || names.last() == self.exhausted.as_ref() {
            return Ok(());
        }
        let bookmark: Option<Timestamp> = end.bookmark.parse().ok();
        let mut with_bookmark = None;
        for (index, name) in names.iter().enumerate().rev().filter(|_| bookmark.is_some()) {
            let head = peek(&mut self.rotated.open(name).await.map_err(Fault::Cluster)?, over).await?;
            if stamp_of(&head).is_some_and(|first| Some(first) <= bookmark) {
                with_bookmark = Some(index);
                break;
            }
        }
        if with_bookmark.is_none() && self.rotated.is_most(names.len()).await {
            self.note_doubt(end, "the kubelet keeps only the newest files of a log").await?;
        }
        let start = end.length;
        for name in &names[with_bookmark.unwrap_or(0)..] {
            self.pump(self.rotated.open(name).await.map_err(Fault::Cluster)?, Mode::Last, end, over).await?;
        }
        // A runtime goes on writing to a file for a moment after its rotation, so only a second reading can tell.
        self.exhausted = names.last().cloned().filter(|_| end.length == start);
        Ok(())
    }

    /// Stores a stream's lines after the stored end, until it has no more, should be followed no further, or the log is full.
    async fn pump(
        &self,
        mut stream: Chunks,
        mode: Mode,
        end: &mut LogEnd,
        over: &watch::Receiver<bool>,
    ) -> Result<(), Fault> {
        let mut lines = Lines { skip_to: end.bookmark.parse().ok(), ..Lines::default() };
        let (start, limit) = (end.length, self.shared.settings().log_limit);
        // A copy can be resumed only after a whole line, so the start of one waits here.
        let mut unfinished = Vec::new();
        let mut due = None;
        let mut last_read = Instant::now();
        while !is_closed(end) {
            let wake_at = due.unwrap_or_else(|| Instant::now() + TIMEOUT);
            let outcome = match timeout_at(wake_at, stream.next()).await {
                Ok(None) => {
                    // A stream that follows ends with its container.
                    if mode != Mode::Poll {
                        lines.take(&unfinished);
                    }
                    Some(Ok(()))
                }
                Ok(Some(Ok(chunk))) => {
                    last_read = Instant::now();
                    let last_newline = chunk.iter().rposition(|&byte| byte == b'\n').map(|at| unfinished.len() + at);
                    unfinished.extend(chunk);
                    // A progress bar that is followed has no newline to wait for.
                    let is_held = unfinished.len() < PIECE && !matches!(mode, Mode::Follow(_));
                    let taken = last_newline.map_or(if is_held { 0 } else { unfinished.len() }, |at| at + 1);
                    lines.take(unfinished.drain(..taken).as_slice());
                    let added = end.length - start + lines.text.len() as u64;
                    let is_enough = matches!(mode, Mode::Follow(most) if added > most);
                    (is_enough && last_newline.is_some()).then_some(Ok(()))
                }
                Ok(Some(Err(error))) => Some(Err(error.into())),
                Err(_) if due.is_none() && lines.keeps.is_none() && last_read.elapsed() > LONGEST_SILENCE => {
                    Some(Err(Fault::Cluster(ApiError::no_answer())))
                }
                Err(_) if due.is_some() || !*over.borrow() => None,
                Err(_) => Some(Err(Fault::Cluster(ApiError::no_answer()))),
            };
            let is_due = *due.get_or_insert_with(|| Instant::now() + GATHER) <= Instant::now();
            if end.length + lines.text.len() as u64 > limit {
                lines.text.truncate(limit.saturating_sub(end.length) as usize);
                lines.add_notice(
                    LogKind::Gap,
                    &format!(
                        "this log has reached its limit of {}; its last lines will follow when the job ends",
                        bytes(limit)
                    ),
                );
                *end = LogEnd { length: self.store(end.length, &mut lines, FULL).await?, bookmark: FULL.to_owned() };
            } else if !lines.text.is_empty() && (is_due || outcome.is_some() || lines.text.len() >= PIECE) {
                let bookmark = lines.last.map(|stamp| stamp.to_string()).unwrap_or_default();
                *end = LogEnd { length: self.store(end.length, &mut lines, &bookmark).await?, bookmark };
            }
            due.take_if(|_| lines.text.is_empty());
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        Ok(())
    }

    async fn add_tail(&self) -> Result<(), Fault> {
        let end = self.shared.logs.end(self.worker).await.map_err(|_| Fault::Database)?;
        if end.bookmark == FULL {
            let options =
                LogParams { tail_lines: Some(TAIL_LINES), limit_bytes: Some(4 * PIECE as i64), ..LogParams::default() };
            let mut lines = Lines::default();
            lines.take(&self.open(options).await?.try_concat().await?);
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
    fn a_line_before_the_bookmark_is_not_stored_twice_for_its_later_stamp() {
        let mut lines = Lines { skip_to: "2026-01-01T00:00:03.4Z".parse().ok(), ..Lines::default() };
        lines.take(LOG);
        assert_eq!(lines.text, b"no newline");
    }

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
