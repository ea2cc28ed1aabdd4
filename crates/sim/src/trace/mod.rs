//! Reading other systems' job histories, and our own trace format, into a simulation's jobs.

mod native;
mod research;
mod sacct;
mod swf;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use allot_api::cluster::{AllocationEntry, ClusterFile};
use allot_api::job::JobFile;
use allot_api::value::{Duration, Words};
use allot_core::units::bytes;
use allot_core::{Refusal, Span, refuse};
use serde::Serialize;

/// After any decompression.
const TRACE_BYTES: u64 = 1 << 30;
const TRACE_JOBS: usize = 5_000_000;

pub struct Source {
    pub path: PathBuf,
    /// For the jobs that name none.
    pub workspace: Option<String>,
}

#[derive(Default)]
pub struct Options {
    /// Stands in for the header of files that have none.
    pub columns: Vec<String>,
    pub ignore_time_limits: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct TraceSummary {
    pub file: String,
    pub layout: &'static str,
    pub jobs: usize,
    /// Rows that hold no runnable job, by cause.
    pub skipped: BTreeMap<&'static str, usize>,
}

/// What one row holds.
enum Entry {
    /// With `at` counted from the trace's own start.
    Job(Box<JobFile>),
    /// With `at` counted from 1970.
    DatedJob(Box<JobFile>),
    Skipped(&'static str),
}

/// What a reader knows beyond the row.
#[derive(Clone, Copy)]
struct Context {
    /// Those of the cluster's largest node, at which a job that states only its total is split into workers.
    node_gpus: u64,
}

struct Trace {
    summary: TraceSummary,
    jobs: Vec<JobFile>,
    is_dated: bool,
}

impl Trace {
    fn push(&mut self, entry: Entry) -> Result<(), Refusal> {
        self.is_dated |= matches!(entry, Entry::DatedJob(_));
        match entry {
            Entry::Job(job) | Entry::DatedJob(job) => self.jobs.push(*job),
            Entry::Skipped(cause) => *self.summary.skipped.entry(cause).or_default() += 1,
        }
        self.summary.jobs = self.jobs.len();
        if self.jobs.len() > TRACE_JOBS {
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
    let read = || {
        let file = std::fs::File::open(path)?;
        let is_gzipped = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
        let source: Box<dyn Read> =
            if is_gzipped { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
        std::io::read_to_string(source.take(TRACE_BYTES + 1))
    };
    match read() {
        Ok(text) if text.len() as u64 <= TRACE_BYTES => Ok(text),
        Ok(_) => refuse!(
            Invalid,
            "{} is larger than the limit of {}; take a shorter period",
            path.display(),
            bytes(TRACE_BYTES)
        ),
        Err(error) => {
            refuse!(Invalid, "cannot read {}: {error}; name a UTF-8 text file, or a .gz of one", path.display())
        }
    }
}

fn read(source: &Source, options: &Options, context: Context) -> Result<Trace, Refusal> {
    let text = read_text(&source.path)?;
    // Spreadsheets on a Mac may end lines with CR alone.
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    let text = text.trim_start_matches('\u{feff}');
    let summary =
        TraceSummary { file: source.path.display().to_string(), layout: "", jobs: 0, skipped: BTreeMap::new() };
    let mut trace = Trace { summary, jobs: Vec::new(), is_dated: false };
    match swf::recognises(text) {
        true => swf::read(text, &mut trace)?,
        false => table::read(text, &options.columns, context, &mut trace)?,
    }
    for job in &mut trace.jobs {
        job.workspace = job.workspace.take().or_else(|| source.workspace.clone());
        job.time_limit.take_if(|_| options.ignore_time_limits);
    }
    Ok(trace)
}

/// Adds the traces' jobs to a scenario, after its own. Dated traces share one clock, which starts with their first job.
pub fn add_to(file: &mut ClusterFile, sources: &[Source], options: &Options) -> Result<Vec<TraceSummary>, Refusal> {
    let largest = file.nodes.iter().filter_map(|node| node.gpus.as_ref()).map(|gpus| u64::from(gpus.0)).max();
    let context = Context { node_gpus: largest.unwrap_or(0).max(1) };
    let mut traces: Vec<Trace> =
        sources.iter().map(|source| read(source, options, context)).collect::<Result<_, _>>()?;

    let arrivals = traces
        .iter_mut()
        .filter(|trace| trace.is_dated)
        .flat_map(|trace| &mut trace.jobs)
        .filter_map(|job| job.at.as_mut());
    let arrivals: Vec<&mut Duration> = arrivals.collect();
    let first = arrivals.iter().map(|at| at.0).min().unwrap_or_default();
    arrivals.into_iter().for_each(|at| at.0 = Span(at.0.0 - first.0));

    let teams: BTreeSet<String> =
        traces.iter().flat_map(|trace| &trace.jobs).filter_map(|job| job.workspace.clone()).collect();
    traces.iter_mut().for_each(|trace| file.jobs.append(&mut trace.jobs));
    admit_teams(file, teams);
    Ok(traces.into_iter().map(|trace| trace.summary).collect())
}

/// A scenario that says nothing of workspaces lets all of the traces' teams share its one allocation.
fn admit_teams(file: &mut ClusterFile, mut teams: BTreeSet<String>) {
    let names_teams = |allocation: &AllocationEntry| {
        allocation.workspaces.is_some() || allocation.queues.iter().flatten().any(|queue| queue.workspaces.is_some())
    };
    if teams.is_empty() || file.allocations.len() > 1 || file.allocations.iter().any(names_teams) {
        return;
    }
    if file.allocations.is_empty() {
        file.allocations.push(AllocationEntry {
            name: "main".to_owned(),
            queues: Some(Vec::new()),
            ..AllocationEntry::default()
        });
    }
    for job in file.jobs.iter_mut().filter(|job| job.workspace.is_none()) {
        job.workspace = Some("default".to_owned());
    }
    teams.insert("default".to_owned());
    file.allocations[0].workspaces = Some(Words::Many(teams.into_iter().collect()));
}
