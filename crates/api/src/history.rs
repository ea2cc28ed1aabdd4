//! A server's past jobs as a trace, in the simulator's own format.

use allot_core::job::{Attempt, Job, Outcome};
use allot_core::layout::Layout;
use allot_core::runs::speed_of;
use allot_core::{Span, Time};

use crate::job::JobDetails;
use crate::status::JobFacts;
use crate::value::{Cpus, Gpus, OnPreemptName};

const COLUMNS: [&str; 21] = [
    "name",
    "at",
    "duration",
    "user",
    "workspace",
    "allocation",
    "queue",
    "priority",
    "kind",
    "workers",
    "gpus",
    "cpus",
    "memory",
    "gpu_model",
    "time_limit",
    "max_wait",
    "grace",
    "on_preempt",
    "borrow",
    "within",
    "expected_duration",
];

/// Escapes a name that begins with a symbol, which a spreadsheet would run as a formula.
fn as_text(name: &str) -> String {
    if name.starts_with(char::is_alphanumeric) { name.to_owned() } else { format!("'{name}") }
}

/// Returns the job's run time at speed 1. A preempted or lost attempt counts only if nothing ran longer.
fn duration(job: &Job, layout: &Layout, now: Time) -> Option<Span> {
    let ran = |attempt: &Attempt| (attempt.result.as_ref().map_or(now, |result| result.at) - attempt.started).0;
    let is_whole = |attempt: &&Attempt| {
        !attempt.result.as_ref().is_some_and(|result| matches!(result.outcome, Outcome::Preempted | Outcome::Lost))
    };
    let longest = job.attempts.iter().map(ran).max();
    let ran = longest.map(|longest| longest.max(job.attempts.iter().filter(is_whole).map(ran).sum()));
    let work = ran.map(|ran| Span((ran as f64 * speed_of(job, layout)) as u64));
    work.max(job.spec.expected_work().filter(|_| job.ending.is_none()))
}

/// Writes jobs as a CSV trace.
pub struct Trace {
    writer: csv::Writer<Vec<u8>>,
    /// The first job's arrival.
    start: Option<Time>,
}

impl Trace {
    pub fn new() -> csv::Result<Trace> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(COLUMNS)?;
        Ok(Trace { writer, start: None })
    }

    /// Adds a job. Call it for the oldest job first. A job that never ran is skipped, unless it is still waiting and
    /// its run time can be estimated.
    pub fn add(&mut self, job: &Job, details: &JobDetails, layout: &Layout, now: Time) -> csv::Result<()> {
        let spec = &job.spec;
        let facts = JobFacts::new(job, layout, None);
        // The time at which a gated or held job became eligible is not stored, so its start is used as its arrival.
        let was_gated = details.was_gated || spec.array_limit.is_some();
        let arrival =
            if was_gated || job.held { job.attempts.first().map(|first| first.started) } else { Some(spec.submitted) };
        let Some((arrival, duration)) = arrival.zip(duration(job, layout, now)) else { return Ok(()) };
        let at = arrival - *self.start.get_or_insert(spec.submitted);
        let size = spec.shape.groups[0].demand.size;
        let seconds = |span: Option<Span>| span.map(|span| span.as_secs_f64().to_string()).unwrap_or_default();
        let cells: [String; COLUMNS.len()] = [
            as_text(&facts.name),
            seconds(Some(at)),
            seconds(Some(duration)),
            as_text(&facts.user),
            facts.workspace,
            facts.allocation,
            facts.queue.unwrap_or_default(),
            facts.priority.unwrap_or_default(),
            facts.kind,
            facts.workers.to_string(),
            Gpus(size.gpu).to_string(),
            Cpus(size.cpu).to_string(),
            if size.memory > 0 { size.memory.to_string() } else { String::new() },
            spec.shape.models().join("|"),
            seconds(spec.time_limit),
            seconds(spec.max_wait),
            seconds(Some(spec.grace)),
            spec.on_preempt.map(|choice| OnPreemptName(choice).to_string()).unwrap_or_default(),
            spec.borrow.map(|borrow| borrow.to_string()).unwrap_or_default(),
            spec.shape.within.map(|level| level.to_string()).unwrap_or_default(),
            seconds(spec.work.as_ref().and_then(|work| work.expected)),
        ];
        self.writer.write_record(cells)
    }

    pub fn finish(self) -> csv::Result<Vec<u8>> {
        self.writer.into_inner().map_err(|error| error.into_error().into())
    }
}
