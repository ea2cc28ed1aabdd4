//! Reading other systems' job histories, and our own trace format, into a simulation's jobs.

pub mod faults;
mod native;
mod research;
mod sacct;
mod swf;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_api::cluster::AllocationEntry;
use allot_api::job::SimulatedJob;
use allot_api::value::Words;
use allot_core::units::{self, count};
use allot_core::{Refusal, refuse};
use serde::Serialize;

use crate::scenario::{Scenario, Workload};

/// The largest size of a trace, after any decompression.
const TRACE_BYTES: u64 = 1 << 30;
const UNREADABLE: &str = "unreadable";
const MAX_FLAWS_LISTED: usize = 3;
const TRACE_JOBS: usize = 20_000_000;

/// One trace to read.
pub struct Source {
    pub path: PathBuf,
    /// The workspace of jobs that name none.
    pub workspace: Option<String>,
    /// The trace's text. If it is given, `path` is not read.
    pub text: Option<String>,
}

#[derive(Default)]
pub struct Options {
    /// The column names to use for files that have no header.
    pub columns: Vec<String>,
    pub ignore_time_limits: bool,
}

/// What was read from one trace, and what was skipped.
#[derive(Clone, Debug, Serialize)]
pub struct TraceSummary {
    pub file: String,
    pub layout: &'static str,
    pub jobs: usize,
    /// The number of rows that hold no runnable job, by cause.
    pub skipped: BTreeMap<&'static str, usize>,
    /// The errors of the first few unreadable rows.
    pub flaws: Vec<String>,
    pub warning: Option<&'static str>,
}

/// What one row holds.
enum Entry {
    /// A job whose `at` counts from the trace's own start.
    Job(Box<SimulatedJob>),
    /// A job whose `at` counts from 1970.
    DatedJob(Box<SimulatedJob>),
    Skipped(&'static str),
}

/// What a reader knows beyond the row.
#[derive(Clone, Copy)]
struct Context {
    /// The GPUs of the cluster's largest node. A job that gives only its total is split into workers of this size.
    node_gpus: u64,
}

/// A trace that is being read into a workload.
struct Trace<'a> {
    summary: TraceSummary,
    is_dated: bool,
    source: &'a Source,
    options: &'a Options,
    workload: &'a mut Workload,
}

impl Trace<'_> {
    fn push(&mut self, entry: Result<Entry, Refusal>) -> Result<(), Refusal> {
        let entry = entry.unwrap_or_else(|flaw| {
            if self.summary.flaws.len() < MAX_FLAWS_LISTED {
                self.summary.flaws.push(flaw.message);
            }
            Entry::Skipped(UNREADABLE)
        });
        if matches!(entry, Entry::DatedJob(_)) {
            self.is_dated = true;
        }
        match entry {
            Entry::Job(mut job) | Entry::DatedJob(mut job) => {
                job.workspace = job.workspace.or_else(|| self.source.workspace.clone());
                if self.options.ignore_time_limits {
                    job.time_limit = None;
                }
                self.workload.push(*job);
                self.summary.jobs += 1;
            }
            Entry::Skipped(cause) => *self.summary.skipped.entry(cause).or_default() += 1,
        }
        if self.summary.jobs > TRACE_JOBS {
            refuse!(
                Invalid,
                "{} has more than the limit of {TRACE_JOBS} jobs; take a shorter period",
                self.summary.file
            );
        }
        Ok(())
    }
}

fn read_text(path: &Path) -> Result<String, Refusal> {
    let is_gzipped = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
    let source = File::open(path).map(|file| -> Box<dyn Read> {
        if is_gzipped { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) }
    });
    let mut bytes = Vec::new();
    match source.and_then(|source| source.take(TRACE_BYTES + 1).read_to_end(&mut bytes)) {
        // Old logs have names in all sorts of encodings, and nothing depends on their letters.
        Ok(length) if length as u64 <= TRACE_BYTES => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Ok(_) => {
            refuse!(Invalid, "{} is larger than the limit of {}; split it", path.display(), units::bytes(TRACE_BYTES))
        }
        Err(error) => refuse!(Invalid, "cannot read {}: {error}; name a text file", path.display()),
    }
}

impl Trace<'_> {
    fn read(&mut self, context: Context) -> Result<(), Refusal> {
        let text = self.source.text.clone().map_or_else(|| read_text(&self.source.path), Ok)?;
        // Spreadsheets on a Mac may end lines with CR alone.
        let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
        let text = text.trim_start_matches('\u{feff}');
        if text.bytes().take(64).any(|byte| byte == 0) {
            refuse!(Invalid, "{} is not plain text, and may be UTF-16; save it as UTF-8", self.summary.file);
        }
        if swf::recognises(text) && !table::has_header(text) {
            swf::read(text, self)
        } else {
            table::read(text, &self.options.columns, context, self)
        }
    }
}

/// Adds the traces' jobs to a scenario, after its own. Dated traces share one clock, which starts with their first job.
pub fn add_to(scenario: &mut Scenario, sources: &[Source], options: &Options) -> Result<Vec<TraceSummary>, Refusal> {
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    let gpus = scenario.cluster.nodes.iter().filter_map(|node| node.gpus.as_ref()).map(|gpus| u64::from(gpus.0));
    let context = Context { node_gpus: gpus.max().unwrap_or(0).max(1) };
    let workload = Arc::make_mut(&mut scenario.workload);
    let mut summaries = Vec::new();
    let mut dated = Vec::new();
    for source in sources {
        let file = source.path.display().to_string();
        let first = workload.jobs.len();
        let summary =
            TraceSummary { file, layout: "", jobs: 0, skipped: BTreeMap::new(), flaws: Vec::new(), warning: None };
        let mut trace = Trace { summary, is_dated: false, source, options, workload };
        trace.read(context)?;
        // If most rows are unreadable, the rest are probably misread too, or not a fair sample.
        if trace.summary.skipped.get(UNREADABLE).is_some_and(|&rows| rows > trace.summary.jobs) {
            return Err(Refusal::invalid(trace.summary.flaws.swap_remove(0)));
        }
        if let Some((cause, rows)) =
            trace.summary.skipped.iter().max_by_key(|(_, rows)| **rows).filter(|_| trace.summary.jobs == 0)
        {
            refuse!(
                Invalid,
                "{} holds no job that can be replayed ({}: {cause}); check its columns",
                trace.summary.file,
                count(*rows, "row")
            );
        }
        if trace.is_dated {
            dated.push(first..first + trace.summary.jobs);
        }
        summaries.push(trace.summary);
    }
    let start = dated.iter().cloned().flatten().map(|number| workload.jobs[number].at).min().unwrap_or_default();
    for number in dated.into_iter().flatten() {
        workload.jobs[number].at.0 -= start.0;
    }
    add_trace_workspaces(scenario);
    Ok(summaries)
}

/// Lets all of the traces' workspaces share the scenario's one allocation, if the scenario names no workspaces.
fn add_trace_workspaces(scenario: &mut Scenario) {
    let mut workspaces: BTreeSet<String> = scenario.workload.files().filter_map(|job| job.workspace.clone()).collect();
    let names_workspaces = |allocation: &AllocationEntry| {
        allocation.workspaces.is_some() || allocation.queues.iter().flatten().any(|queue| queue.workspaces.is_some())
    };
    let allocations = &scenario.cluster.allocations;
    if workspaces.is_empty() || allocations.len() > 1 || allocations.iter().any(names_workspaces) {
        return;
    }
    workspaces.insert(scenario.default_workspace.insert("default".to_owned()).clone());
    scenario.allocations()[0].workspaces = Some(Words::Many(workspaces.into_iter().collect()));
}
