//! `allot sim`.

pub mod advise;
mod architectures;
mod backtest;
mod compare;
mod parallel;
pub mod past;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::units::{count, fine_duration};
use allot_sim::page::{self, Picture};
use allot_sim::trace::{self, Options, Source, TraceSummary};
use allot_sim::{Report, Scenario, SimJob, Simulation};
use anyhow::{Context, Result, bail};

use self::past::Past;
use super::jobs::site;
use crate::output::{self, duration, text};

const PROGRESS_EVERY: Duration = Duration::from_secs(3);
/// Reading the clock at every step would slow a run.
const STEPS_BETWEEN_LOOKS: u32 = 256;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Simulate a cluster file with its `jobs` and `events`, plus any traces
    Run {
        /// The scenario, or - for standard input
        #[arg(required_unless_present = "history")]
        file: Option<PathBuf>,
        /// Print only the summary
        #[arg(long)]
        no_jobs: bool,
        #[command(flatten)]
        report: ReportFlag,
        #[command(flatten)]
        traces: TraceFlags,
    },
    /// Run one workload under several cluster files or settings, side by side
    Compare(compare::Args),
    /// Replay a workload, and say how well its run times and starts would have been forecast
    Backtest {
        /// The cluster file
        #[arg(required_unless_present = "history")]
        file: Option<PathBuf>,
        #[command(flatten)]
        traces: TraceFlags,
    },
    /// Run one workload under monolithic, partitioned, offer-based and shared-state scheduling
    Architectures(architectures::Args),
}

#[derive(clap::Args)]
pub struct ReportFlag {
    /// Also write charts, as one page that works offline
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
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
    /// Replay the jobs submitted to the server in this much of the past, such as 30d
    #[arg(long, value_name = "TIME")]
    history: Option<allot_api::value::Duration>,
    /// A history of nodes' faults and repairs to replay
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    #[arg(skip)]
    past: Option<Past>,
}

impl TraceFlags {
    async fn fetch_history(&mut self) -> Result<()> {
        if let Some(last) = &self.history {
            self.past = Some(Past::fetch(last).await?);
        }
        Ok(())
    }

    /// Loads a scenario without its traces. With no file, it uses the server's current configuration.
    fn scenario(&self, file: Option<&Path>) -> Result<Scenario> {
        let file: ClusterFile = file.map(parse::yaml_file).transpose()?.unwrap_or_default();
        let file = match &self.past {
            Some(past) => past.complete(file),
            None => file,
        };
        Ok(file.into())
    }

    fn add_to(&self, scenario: &mut Scenario) -> Result<Vec<TraceSummary>> {
        let source = |argument: &String| match argument.split_once('=').filter(|_| !Path::new(argument).exists()) {
            Some((workspace, path)) => Source { path: path.into(), workspace: Some(workspace.to_owned()), text: None },
            None => Source { path: argument.into(), workspace: None, text: None },
        };
        if let Some(path) = &self.faults {
            output::note(&trace::faults::add_faults(scenario, path)?);
        }
        let options = Options { columns: self.trace_columns.clone(), ignore_time_limits: self.ignore_time_limits };
        let sources: Vec<_> = self.trace.iter().map(source).chain(self.past.as_ref().map(Past::source)).collect();
        Ok(trace::add_to(scenario, &sources, &options)?)
    }
}

/// Prints a summary of each trace, and returns the summaries for the report.
fn note_traces(traces: &[TraceSummary]) -> Vec<String> {
    let note = |TraceSummary { file, layout, jobs, skipped, flaws, warning }: &TraceSummary| {
        let skipped = skipped.iter().map(|(cause, rows)| format!("; skipped {} ({cause})", count(*rows, "row")));
        format!(
            "{file}: read {} as {layout}{}",
            count(*jobs, "job"),
            skipped
                .chain(warning.map(|warning| format!("; {warning}")))
                .chain(flaws.iter().map(|flaw| format!("\n  {flaw}")))
                .collect::<String>()
        )
    };
    traces.iter().map(note).inspect(|note| output::note(note)).collect()
}

impl ReportFlag {
    /// Checks the report's path before a long run, and keeps a typo from overwriting a trace or a cluster file.
    fn check(&self) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        let is_page =
            path.extension().is_some_and(|end| ["html", "htm"].iter().any(|page| end.eq_ignore_ascii_case(page)));
        if path.is_dir() || path.is_file() && !is_page {
            bail!("{} exists and is not a report; name a file that ends in .html", path.display());
        }
        if std::path::absolute(path)?.parent().is_some_and(|folder| !folder.is_dir()) {
            bail!("the folder for {} does not exist; make it first", path.display());
        }
        Ok(())
    }

    fn save(&self, page: impl FnOnce() -> Result<String>) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        std::fs::write(path, page()?).with_context(|| format!("cannot write {}", path.display()))
    }

    fn write(&self, outcomes: &[Outcome], notes: &[String]) -> Result<()> {
        let runs = outcomes.iter().filter_map(|Outcome { name, report, picture }| {
            Some(page::Run { name, summary: &report.summary, picture: picture.as_ref()? })
        });
        self.save(|| Ok(page::render(&runs.collect::<Vec<_>>(), notes)?))
    }
}

/// Tracks progress across all the runs of one command.
struct Progress {
    listed: usize,
    /// The counts of arrived and ended jobs, and when they were last printed.
    state: Mutex<([usize; 2], Instant)>,
}

impl Progress {
    fn new(listed: usize) -> Progress {
        Progress { listed, state: Mutex::new(([0; 2], Instant::now())) }
    }

    fn follow(&self, simulation: &mut Simulation) {
        let mut steps = 0;
        let mut counted = [0; 2];
        simulation.run(|arrived, ended| {
            steps = (steps + 1) % STEPS_BETWEEN_LOOKS;
            if steps != 0 {
                return;
            }
            let Ok(mut state) = self.state.lock() else { return };
            let (totals, last_told) = &mut *state;
            *totals = [totals[0] + arrived - counted[0], totals[1] + ended - counted[1]];
            counted = [arrived, ended];
            if last_told.elapsed() > PROGRESS_EVERY {
                output::note(&format!(
                    "{} of {} have arrived, and {} have ended",
                    totals[0],
                    count(self.listed, "job"),
                    totals[1]
                ));
                *last_told = Instant::now();
            }
        });
    }
}

fn name_of(file: Option<&Path>) -> String {
    file.map_or("as now".to_owned(), |path| path.display().to_string())
}

struct Outcome {
    name: String,
    report: Report,
    picture: Option<Picture>,
}

fn simulate(
    name: &str,
    scenario: &Scenario,
    with_jobs: bool,
    page: &ReportFlag,
    progress: &Progress,
) -> Result<Outcome> {
    let mut simulation = Simulation::new(scenario).context(name.to_owned())?;
    progress.follow(&mut simulation);
    let picture = page.report.is_some().then(|| simulation.picture());
    Ok(Outcome { name: name.to_owned(), report: simulation.report(with_jobs), picture })
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let (file, no_jobs, page, mut traces) = match verb {
        Verb::Compare(args) => return compare::run(args, json).await,
        Verb::Architectures(args) => return architectures::run(args, json),
        Verb::Backtest { file, mut traces } => {
            traces.fetch_history().await?;
            let mut scenario = traces.scenario(file.as_deref())?;
            note_traces(&traces.add_to(&mut scenario)?);
            return backtest::run(&scenario, json);
        }
        Verb::Run { file, no_jobs, report, traces } => (file, no_jobs, report, traces),
    };
    page.check()?;
    traces.fetch_history().await?;
    let mut scenario = traces.scenario(file.as_deref())?;
    let traces = traces.add_to(&mut scenario)?;
    let notes = note_traces(&traces);
    let progress = Progress::new(scenario.workload.jobs.len());
    let outcome = simulate(&name_of(file.as_deref()), &scenario, !no_jobs, &page, &progress)?;
    for warning in &outcome.report.warnings {
        output::note(warning);
    }
    page.write(std::slice::from_ref(&outcome), &[notes, outcome.report.warnings.clone()].concat())?;
    let report = Report { traces, ..outcome.report };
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
    let delay = |seconds| if summary.mean_network_delay > 0.0 { fine_duration(seconds) } else { String::new() };
    output::fields([
        ("jobs", summary.jobs.to_string()),
        ("refused", if_any(summary.refused)),
        ("unfinished", if_any(summary.unfinished)),
        ("expired", if_any(summary.expired)),
        ("timed out", if_any(summary.timed_out)),
        ("failed", if_any(summary.failed)),
        ("mean wait", duration(summary.mean_wait)),
        ("p99 wait", duration(summary.p99_wait)),
        ("longest wait", duration(summary.max_wait)),
        ("mean completion", duration(summary.mean_completion)),
        ("mean processing delay", delay(summary.mean_processing_delay)),
        ("mean network delay", delay(summary.mean_network_delay)),
        ("preemptions", summary.preemptions.to_string()),
        (
            "GPU hours lost",
            if summary.preemptions > 0 { format!("{:.1}", summary.work_lost / 3600.0) } else { String::new() },
        ),
        ("attempts lost to faults", if_any(summary.faults)),
        (
            "GPU hours lost to faults",
            if summary.faults > 0 { format!("{:.1}", summary.work_lost_to_faults / 3600.0) } else { String::new() },
        ),
        ("GPU allocation", format!("{:.1}%", summary.gpu_allocation * 100.0)),
    ])
}
