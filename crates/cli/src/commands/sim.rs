//! `allot sim`.

use std::path::PathBuf;

use allot_api::parse;
use allot_sim::{Report, SimJob, Simulation};
use anyhow::{Context, Result};

use super::jobs::places;
use crate::output::{self, duration, text};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Simulate a cluster file with its `jobs` and `events`
    Run {
        /// The scenario, or - for standard input
        file: PathBuf,
        /// Print only the summary
        #[arg(long)]
        no_jobs: bool,
    },
}

pub fn run(Verb::Run { file, no_jobs }: Verb, json: bool) -> Result<()> {
    let mut simulation = Simulation::new(parse::yaml_file(&file)?).context(file.display().to_string())?;
    simulation.run();
    let report = simulation.report(!no_jobs);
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
        let place = job.attempts.last().map(|last| places(&last.facts.workers));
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
