//! Reading other systems' job histories, and our own trace format, into a simulation's jobs.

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

/// After any decompression.
const TRACE_BYTES: u64 = 1 << 30;
const UNREADABLE: &str = "unreadable";
const FLAWS_NAMED: usize = 3;
const TRACE_JOBS: usize = 5_000_000;

pub struct Source {
    pub path: PathBuf,
    /// For the jobs that name none.
    pub workspace: Option<String>,
    /// Where it is not to be read from a file.
    pub text: Option<String>,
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
    /// What is wrong with the first few of those that are unreadable.
    pub flaws: Vec<String>,
    pub warning: Option<&'static str>,
}

/// What one row holds.
enum Entry {
    /// With `at` counted from the trace's own start.
    Job(Box<SimulatedJob>),
    /// With `at` counted from 1970.
    DatedJob(Box<SimulatedJob>),
    Skipped(&'static str),
}

/// What a reader knows beyond the row.
#[derive(Clone, Copy)]
struct Context {
    /// Those of the cluster's largest node, at which a job that states only its total is split into workers.
    node_gpus: u64,
}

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
            self.summary.flaws.extend((self.summary.flaws.len() < FLAWS_NAMED).then_some(flaw.message));
            Entry::Skipped(UNREADABLE)
        });
        self.is_dated |= matches!(entry, Entry::DatedJob(_));
        match entry {
            Entry::Job(mut job) | Entry::DatedJob(mut job) => {
                job.workspace = job.workspace.or_else(|| self.source.workspace.clone());
                job.time_limit.take_if(|_| self.options.ignore_time_limits);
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
        match swf::recognises(text) && !table::has_header(text) {
            true => swf::read(text, self),
            false => table::read(text, &self.options.columns, context, self),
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
    let (mut summaries, mut dated) = (Vec::new(), Vec::new());
    for source in sources {
        let (file, first) = (source.path.display().to_string(), workload.jobs.len());
        let summary =
            TraceSummary { file, layout: "", jobs: 0, skipped: BTreeMap::new(), flaws: Vec::new(), warning: None };
        let mut trace = Trace { summary, is_dated: false, source, options, workload };
        trace.read(context)?;
        // The few rows that could be read would then be misread too, or no sample of the whole.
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
        dated.extend(trace.is_dated.then_some(first..first + trace.summary.jobs));
        summaries.push(trace.summary);
    }
    let start = dated.iter().cloned().flatten().map(|number| workload.jobs[number].at).min().unwrap_or_default();
    dated.into_iter().flatten().for_each(|number| workload.jobs[number].at.0 -= start.0);
    admit_teams(scenario);
    Ok(summaries)
}

/// A scenario that says nothing of workspaces lets all of the traces' teams share its one allocation.
fn admit_teams(scenario: &mut Scenario) {
    let mut teams: BTreeSet<String> = scenario.workload.files().filter_map(|job| job.workspace.clone()).collect();
    let names_teams = |allocation: &AllocationEntry| {
        allocation.workspaces.is_some() || allocation.queues.iter().flatten().any(|queue| queue.workspaces.is_some())
    };
    let allocations = &scenario.cluster.allocations;
    if teams.is_empty() || allocations.len() > 1 || allocations.iter().any(names_teams) {
        return;
    }
    teams.insert(scenario.usual_workspace.insert("default".to_owned()).clone());
    scenario.allocations()[0].workspaces = Some(Words::Many(teams.into_iter().collect()));
}
