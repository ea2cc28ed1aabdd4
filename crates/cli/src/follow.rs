//! Printing a job's output, across workers, attempts and restarts of the server.

use std::cell::Cell;
use std::io::{self, Write};
use std::time::Duration;

use allot_api::query::{JobFilter, LogQuery};
use allot_api::status::{AttemptFacts, JobStatus, Reason};
use allot_core::job::State;
use allot_executor::frames::Frame;
use anyhow::Result;
use futures_util::future::{OptionFuture, try_join_all};
use reqwest::Method;
use tokio::time::Instant;

use crate::client::Client;
use crate::log_lines::{Form, LogLines};
use crate::output;

/// A waiting job's reason can change while the job does not.
const RECHECK_SECONDS: u64 = 2;
/// An unfinished line is printed as it stands after this long.
const LINE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Follower<'a> {
    pub client: &'a Client,
    /// Go on until the job ends, as opposed to printing what there is.
    pub follow: bool,
    /// Begin with so many lines from the end of the latest attempt.
    pub tail: Option<u64>,
    pub attempt: Option<u32>,
    pub worker: Option<u32>,
    /// Print each line as a JSON object.
    pub json: bool,
    pub timestamps: bool,
    /// Print to standard error what the job wrote there.
    pub separates_stderr: bool,
    /// Whether a log that was read as frames has lacked some of its output.
    pub has_gap: Cell<bool>,
}

impl Follower<'_> {
    pub fn new(client: &Client) -> Follower<'_> {
        let (tail, attempt, worker) = (None, None, None);
        Follower {
            client,
            follow: false,
            tail,
            attempt,
            worker,
            json: false,
            timestamps: false,
            separates_stderr: false,
            has_gap: Cell::new(false),
        }
    }

    /// Returns the job as it was last seen. An array's members are printed one after another.
    pub async fn print(&self, job: JobStatus) -> Result<JobStatus> {
        if job.array.is_none() {
            return self.print_job(job, false).await;
        }
        let members = JobFilter { array: Some(job.facts.id.clone()), ..JobFilter::default() };
        for member in self.client.persist(async || self.client.jobs(&members, None).await).await? {
            // It may have started since the list was made.
            let is_stale = self.follow && !member.facts.has_ended();
            let member = if is_stale { self.client.wait(&member.facts.id, None, Some(0)).await? } else { member };
            self.print_job(member, true).await?;
        }
        self.client.wait(&job.facts.id, None, Some(0)).await
    }

    async fn print_job(&self, mut job: JobStatus, is_member: bool) -> Result<JobStatus> {
        let id = job.facts.id.clone();
        // Attempts that begin later are printed whole.
        let latest = job.attempts.last().map_or(0, |last| last.facts.number);
        let mut next = self.attempt.or(self.tail.and(Some(latest))).unwrap_or(1);
        let first = next;
        let mut told: Option<Reason> = None;
        loop {
            let wanted = |attempt: &&AttemptFacts| {
                attempt.number >= next && self.attempt.is_none_or(|only| only == attempt.number)
            };
            if let Some(attempt) = job.attempts.iter().map(|attempt| &attempt.facts).find(wanted).cloned() {
                if told.take().is_some() || attempt.number > first.max(1) && self.attempt.is_none() {
                    output::note(&format!("job {id} started, as attempt {}", attempt.number));
                }
                tokio::select! {
                    printed = self.print_attempt(&job, &attempt, is_member, self.tail.filter(|_| attempt.number <= latest)) => printed?,
                    () = self.mention_delays(&id), if self.follow => {}
                }
                next = attempt.number + 1;
                if self.follow && attempt.outcome.is_none() {
                    job = self.client.wait(&id, Some(job.revision), None).await?;
                }
                self.mention_requeue(&job, attempt.number);
            } else if job.facts.has_ended() || !self.follow || self.attempt.is_some_and(|only| next > only) {
                return Ok(job);
            } else {
                let key = |reason: &Reason| (reason.code.clone(), reason.position);
                let reason = job.facts.reason.as_ref().filter(|_| job.facts.is(State::Pending));
                if let Some(reason) = reason.filter(|&reason| told.as_ref().map(key) != Some(key(reason))) {
                    output::note(&format!("job {id} is waiting ({}): {}", reason.code, reason.message));
                    told = Some(reason.clone());
                    self.mention_start(&id).await;
                }
                job = self.client.wait(&id, Some(job.revision), Some(RECHECK_SECONDS)).await?;
            }
        }
    }

    /// Prints the estimated start. It fetches the job again, since the replies to a submission and to a wait have no
    /// estimate.
    async fn mention_start(&self, id: &str) {
        if let Some(job) = self.client.status(id).await.ok().filter(|job| job.start.estimated_start_basis.is_some()) {
            output::note(&format!("estimated start: {}", crate::commands::estimates::start(&job.start)));
        }
    }

    /// Prints why a start or an end is slow, and the attempt's notes, and never returns. An image or a volume can delay a start for minutes with no
    /// log output.
    async fn mention_delays(&self, id: &str) {
        let mut told = None;
        loop {
            tokio::time::sleep(Duration::from_secs(RECHECK_SECONDS)).await;
            let Some(job) = self.client.status(id).await.ok().filter(|job| job.facts.is(State::Starting)) else {
                break;
            };
            if let Some(reason) = job.facts.reason.filter(|reason| told.as_ref() != Some(reason)) {
                output::note(&format!("job {id} is starting: {}", told.insert(reason).message));
            }
        }
        let mut notes_told = 0;
        let mut seen = self.client.status(id).await;
        while let Some(job) = seen.ok().filter(|job| !job.facts.has_ended()) {
            let notes = job.attempts.last().map_or(&[][..], |last| &last.facts.notes);
            for note in notes.iter().skip(std::mem::replace(&mut notes_told, notes.len())) {
                output::note(&format!("job {id}: {note}"));
            }
            let reason = job.facts.reason.filter(|reason| reason.code == Reason::SLOW_TO_END);
            if let Some(reason) = reason.filter(|reason| told.as_ref() != Some(reason)) {
                output::note(&format!("job {id} is ending: {}", told.insert(reason).message));
            }
            seen = self.client.wait(id, Some(job.revision), None).await;
        }
        std::future::pending().await
    }

    fn mention_requeue(&self, job: &JobStatus, number: u32) {
        let was_last = job.facts.has_ended() && job.attempts.last().is_some_and(|last| last.facts.number == number);
        let attempt = job.attempts.iter().map(|attempt| &attempt.facts).find(|attempt| attempt.number == number);
        if let Some(AttemptFacts { outcome: Some(outcome), cause, .. }) =
            attempt.filter(|_| !was_last && self.attempt.is_none())
        {
            let cause = cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
            output::note(&format!(
                "attempt {number} of job {} ended as {outcome}{cause}, and the job went back in line",
                job.facts.id
            ));
        }
    }

    async fn print_attempt(
        &self,
        job: &JobStatus,
        attempt: &AttemptFacts,
        is_member: bool,
        tail: Option<u64>,
    ) -> Result<()> {
        // All the output of a batch job comes through its first worker.
        let only = self.worker.or(job.batch.as_ref().map(|_| 0));
        let workers = only.map_or(0..attempt.workers.len() as u32, |only| only..only.saturating_add(1));
        let is_gang = workers.len() > 1;
        let streams = workers.map(|worker| {
            let label = match (is_member, is_gang) {
                (false, false) => String::new(),
                (false, true) => format!("[{worker}] "),
                (true, false) => format!("[{}] ", job.facts.id),
                (true, true) => format!("[{} {worker}] ", job.facts.id),
            };
            self.print_worker(&job.facts.id, attempt.number, worker, label, tail)
        });
        if self.follow && attempt.outcome.is_none() {
            return try_join_all(streams).await.map(drop);
        }
        for stream in streams {
            stream.await?;
        }
        Ok(())
    }

    async fn print_worker(
        &self,
        id: &str,
        attempt: u32,
        worker: u32,
        label: String,
        mut tail: Option<u64>,
    ) -> Result<()> {
        let form = if self.json {
            Some(Form::Json(serde_json::json!({"id": id, "attempt": attempt, "worker": worker})))
        } else {
            (!label.is_empty() || self.timestamps).then_some(Form::Labelled(label))
        };
        // The first is for standard output, and the second for standard error.
        let mut lines = [form.clone(), form].map(|form| form.map(LogLines::new));
        let in_frames = self.timestamps || self.separates_stderr;
        let mut offset = 0;
        let stream = async || {
            let query = LogQuery {
                length: None,
                tail: None,
                lines: tail,
                attempt: Some(attempt),
                worker: Some(worker),
                offset: Some(offset),
                follow: Some(self.follow),
                frames: in_frames.then_some(true),
            };
            let mut response =
                self.client.send(Method::GET, &["jobs", id, "logs"], |request| request.query(&query)).await?;
            if tail.take().is_some() {
                let start = response.headers().get("allot-offset").and_then(|value| value.to_str().ok()?.parse().ok());
                offset = start.unwrap_or(0);
            }
            let mut flush_at = None;
            let mut buffer = Vec::new();
            loop {
                let chunk = tokio::select! {
                    biased;
                    Some(()) = OptionFuture::from(flush_at.map(tokio::time::sleep_until)) => {
                        flush_at = None;
                        print(each(&mut lines, LogLines::flush)).await?;
                        continue;
                    }
                    chunk = self.client.next_chunk(&mut response) => chunk?,
                };
                let Some(chunk) = chunk.as_ref().map(AsRef::as_ref) else { return Ok(()) };
                let mut frames = Vec::new();
                if in_frames {
                    buffer.extend_from_slice(chunk);
                    frames = std::iter::from_fn(|| Frame::take(&mut buffer).transpose()).collect::<Result<_, _>>()?;
                } else {
                    frames.push(Frame::Stdout(chunk.to_vec()));
                }
                let mut parts = Vec::new();
                let mut has_newline = false;
                for frame in frames {
                    let (is_stderr, data) = match frame {
                        Frame::Stdout(data) => (false, data),
                        Frame::Stderr(data) => (self.separates_stderr, data),
                        Frame::Gap(notice) => {
                            self.has_gap.set(true);
                            (self.separates_stderr, notice)
                        }
                        Frame::Time(at) if self.timestamps => {
                            lines.iter_mut().flatten().for_each(|lines| lines.set_time(at));
                            continue;
                        }
                        _ => continue,
                    };
                    offset += data.len() as u64;
                    has_newline |= data.contains(&b'\n');
                    parts.push((
                        is_stderr,
                        lines[usize::from(is_stderr)].as_mut().map(|lines| lines.take(&data)).unwrap_or(data),
                    ));
                }
                print(parts).await?;
                let waiting_since_before = flush_at.filter(|_| !has_newline);
                flush_at = waiting_since_before.or_else(|| Some(Instant::now() + LINE_TIMEOUT));
                flush_at = flush_at.filter(|_| self.follow && lines.iter().flatten().any(LogLines::has_pending));
            }
        };
        self.client.persist(stream).await?;
        print(each(&mut lines, LogLines::finish)).await
    }
}

/// Bytes to print, each with whether they go to standard error.
type Parts = Vec<(bool, Vec<u8>)>;

fn each(streams: &mut [Option<LogLines>; 2], render: fn(&mut LogLines) -> Vec<u8>) -> Parts {
    [false, true]
        .into_iter()
        .zip(streams)
        .filter_map(|(is_stderr, lines)| Some((is_stderr, render(lines.as_mut()?))))
        .collect()
}

/// Prints on another thread, so that Ctrl-C is handled even while a reader such as `less` blocks the output.
async fn print(parts: Parts) -> Result<()> {
    let print = |(is_stderr, bytes): (bool, Vec<u8>)| {
        if is_stderr { Ok(io::stderr().write_all(&bytes)?) } else { output::bytes(&bytes) }
    };
    tokio::task::spawn_blocking(move || parts.into_iter().try_for_each(print)).await?
}
