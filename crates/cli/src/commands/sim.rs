//! `allot sim`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::units::count;
use allot_sim::trace::{self, Options, Source, TraceSummary};
use allot_sim::{Report, SimJob, Simulation};
use anyhow::{Context, Result};

use super::jobs::site;
use crate::output::{self, duration, text};

const PROGRESS_EVERY: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Simulate a cluster file with its `jobs` and `events`, plus any traces
    Run {
        /// The scenario, or - for standard input
        file: PathBuf,
        /// Print only the summary
        #[arg(long)]
        no_jobs: bool,
        #[command(flatten)]
        traces: TraceFlags,
    },
}

#[derive(clap::Args)]
pub struct TraceFlags {
    /// A history of jobs to replay. WORKSPACE is for its jobs that name none
    #[arg(long, value_name = "[WORKSPACE=]FILE")]
    trace: Vec<String>,
    /// The columns of traces that have no header, as given to `sacct --format`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "trace")]
    trace_columns: Vec<String>,
    /// Replay the traces' jobs with no time limits
    #[arg(long, requires = "trace")]
    ignore_time_limits: bool,
}

impl TraceFlags {
    fn add_to(self, scenario: &mut ClusterFile) -> Result<Vec<TraceSummary>> {
        let source = |argument: &String| match argument.split_once('=').filter(|_| !Path::new(argument).exists()) {
            Some((workspace, path)) => Source { path: path.into(), workspace: Some(workspace.to_owned()) },
            None => Source { path: argument.into(), workspace: None },
        };
        let options = Options { columns: self.trace_columns, ignore_time_limits: self.ignore_time_limits };
        let traces = trace::add_to(scenario, &self.trace.iter().map(source).collect::<Vec<_>>(), &options)?;
        for TraceSummary { file, layout, jobs, skipped } in &traces {
            let skipped = skipped.iter().map(|(cause, rows)| format!("; skipped {} ({cause})", count(*rows, "row")));
            output::note(&format!("{file}: read {} as {layout}{}", count(*jobs, "job"), skipped.collect::<String>()));
        }
        Ok(traces)
    }
}

pub fn run(Verb::Run { file, no_jobs, traces }: Verb, json: bool) -> Result<()> {
    let mut scenario = parse::yaml_file(&file)?;
    let traces = traces.add_to(&mut scenario)?;
    let mut simulation = Simulation::new(scenario).context(file.display().to_string())?;
    let mut last_told = Instant::now();
    simulation.run(|ended, listed| {
        if last_told.elapsed() > PROGRESS_EVERY {
            output::note(&format!("{ended} of {} have ended", count(listed.max(ended), "job")));
            last_told = Instant::now();
        }
    });
    let report = Report { traces, ..simulation.report(!no_jobs) };
    report.warnings.iter().for_each(|warning| output::note(warning));
    if json { output::json(&report) } else { print(report) }
}

fn print(Report { summary, jobs, .. }: Report) -> Result<()> {
    let row = |job: &SimJob| {
        let facts = &job.facts;
        let name = facts.array_index.map_or(facts.name.clone(), |index| format!("{}[{index}]", facts.name));
        let start = job.attempts.first().map(|first| first.start);
        let [arrives, starts, ends, waits] =
            [Some(job.at), start, job.end, Some(job.wait)].map(|time| text(&time.map(duration)));
        let place = job.attempts.last().map(|last| site(&last.facts));
        let detail = text(&facts.reason.as_ref().map(|reason| reason.message.clone()).or(place));
        [
            facts.id.clone(),
            name,
            facts.state.clone(),
            text(&facts.queue),
            text(&facts.priority),
            arrives,
            starts,
            ends,
            waits,
            job.attempts.len().to_string(),
            detail,
        ]
    };
    if let Some(jobs) = jobs {
        output::table(
            ["ID", "NAME", "STATE", "QUEUE", "PRIORITY", "ARRIVES", "STARTS", "ENDS", "WAITS", "ATTEMPTS", "DETAIL"],
            jobs.iter().map(row),
        )?;
        output::line("")?;
    }
    let if_any = |count: usize| if count > 0 { count.to_string() } else { String::new() };
    output::fields([
        ("jobs", summary.jobs.to_string()),
        ("refused", if_any(summary.refused)),
        ("unfinished", if_any(summary.unfinished)),
        ("mean wait", duration(summary.mean_wait)),
        ("longest wait", duration(summary.max_wait)),
        ("mean completion", duration(summary.mean_completion)),
        ("preemptions", summary.preemptions.to_string()),
        ("GPU allocation", format!("{:.1}%", summary.gpu_allocation * 100.0)),
    ])
}
