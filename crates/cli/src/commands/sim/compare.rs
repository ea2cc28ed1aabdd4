//! `allot sim compare`.

use std::path::{Path, PathBuf};

use allot_api::parse;
use allot_api::settings::Settings;
use allot_core::refusal::quoted;
use allot_sim::table::{self, HEADINGS};
use allot_sim::trace::TraceSummary;
use allot_sim::{Scenario, Summary};
use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::parallel::in_parallel;
use super::{Progress, ReportFlag, TraceFlags, name_of, simulate};
use crate::output;

const MOST_RUNS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Cluster files. The first one's `jobs` serve for all, and its `events` and `until` for those that have none
    #[arg(required_unless_present = "history")]
    files: Vec<PathBuf>,
    /// A setting to try with each value in every queue, such as placement=pack,defrag. Repeat it to try all combinations
    #[arg(long, value_name = "KEY=VALUES", value_parser = variation)]
    vary: Vec<Variation>,
    /// How many to run at once [default: one for each CPU]
    #[arg(long, value_name = "N")]
    parallel: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    report: ReportFlag,
    #[command(flatten)]
    traces: TraceFlags,
}

/// Settings to try in turn, each with its name.
#[derive(Clone)]
struct Variation(Vec<(String, Settings)>);

fn variation(text: &str) -> Result<Variation> {
    let (key, values) = text.split_once('=').context("write a setting and its values, such as order=fifo,fair")?;
    let key = key.trim().replace('-', "_");
    let setting = |value: &str| {
        let name = format!("{key}={value}");
        if value.is_empty() {
            bail!("a value is missing; write them with commas between, such as order=fifo,fair");
        }
        let settings = parse::yaml(&format!("{key}: {value}"), &quoted(&name))?;
        Ok((name, settings))
    };
    values.split(',').map(str::trim).map(setting).collect::<Result<_>>().map(Variation)
}

#[derive(Serialize)]
struct Run<'a> {
    name: &'a str,
    summary: &'a Summary,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct Comparison<'a> {
    runs: Vec<Run<'a>>,
    traces: &'a [TraceSummary],
}

impl Args {
    /// Returns the cluster files to compare. With `--history` the first is `None`, for the server's current
    /// configuration.
    fn clusters(&self) -> Vec<Option<&Path>> {
        self.traces.history.iter().map(|_| None).chain(self.files.iter().map(|path| Some(&**path))).collect()
    }

    /// Builds one scenario for each file, all with the same jobs.
    fn scenarios(&self) -> Result<(Vec<Scenario>, Vec<TraceSummary>)> {
        let mut scenarios: Vec<Scenario> = Vec::new();
        for path in self.clusters() {
            let mut scenario = self.traces.scenario(path)?;
            if let Some(first) = scenarios.first() {
                if !scenario.workload.jobs.is_empty() && scenario.workload.jobs != first.workload.jobs {
                    bail!(
                        "{} lists other `jobs` than {}, and a comparison has one workload; keep them in the first file only",
                        name_of(path),
                        name_of(self.clusters()[0])
                    );
                }
                scenario.workload = first.workload.clone();
                scenario.cluster.until = scenario.cluster.until.or(first.cluster.until.clone());
                if scenario.cluster.events.is_empty() {
                    scenario.cluster.events = first.cluster.events.clone();
                }
            }
            scenarios.push(scenario);
        }
        // Read for each cluster, since the size of its nodes decides how a large job is split into workers.
        let mut traces = Vec::new();
        for scenario in &mut scenarios {
            traces = self.traces.add_to(scenario)?;
        }
        if scenarios[0].workload.jobs.is_empty() {
            bail!("there are no jobs to compare on; list `jobs` in {}, or give a --trace", name_of(self.clusters()[0]));
        }
        Ok((scenarios, traces))
    }

    fn runs(&self, scenarios: Vec<Scenario>) -> Vec<(String, Scenario)> {
        let name = |path| (self.clusters().len() > 1).then(|| name_of(path));
        let mut runs: Vec<(Vec<String>, Scenario)> =
            self.clusters().into_iter().map(|path| Vec::from_iter(name(path))).zip(scenarios).collect();
        for Variation(choices) in &self.vary {
            let varied = |(words, scenario): &(Vec<String>, Scenario)| {
                let with = |(word, settings): &(String, Settings)| {
                    ([&words[..], std::slice::from_ref(word)].concat(), scenario.clone().with(settings))
                };
                choices.iter().map(with).collect::<Vec<_>>()
            };
            runs = runs.iter().flat_map(varied).collect();
        }
        runs.into_iter().map(|(words, scenario)| (words.join(" "), scenario)).collect()
    }
}

pub async fn run(mut args: Args, json: bool) -> Result<()> {
    match args.vary.iter().fold(args.clusters().len(), |runs, variation| runs.saturating_mul(variation.0.len())) {
        1 => bail!(
            "there is only one run to compare; give more cluster files, or values such as --vary placement=pack,defrag"
        ),
        runs if runs > MOST_RUNS => bail!("that makes {runs} runs, and the limit is {MOST_RUNS}; vary less at once"),
        _ => {}
    }
    args.report.check()?;
    args.traces.fetch_history().await?;
    let (scenarios, traces) = args.scenarios()?;
    let runs = args.runs(scenarios);
    let notes = super::note_traces(&traces);
    let progress = Progress::new(runs.iter().map(|(_, scenario)| scenario.workload.jobs.len()).sum());

    let outcomes =
        in_parallel(&runs, args.parallel, |(name, scenario)| simulate(name, scenario, false, &args.report, &progress))?;

    let warnings = outcomes
        .iter()
        .flat_map(|outcome| outcome.report.warnings.iter().map(|warning| format!("{}: {warning}", outcome.name)));
    let warnings: Vec<String> = warnings.collect();
    for warning in &warnings {
        output::note(warning);
    }
    let runs = outcomes.iter().map(|outcome| Run {
        name: &outcome.name,
        summary: &outcome.report.summary,
        warnings: &outcome.report.warnings,
    });
    let comparison = Comparison { runs: runs.collect(), traces: &traces };
    args.report.write(&outcomes, &[notes, warnings].concat())?;
    if json { output::json(&comparison) } else { print(&comparison.runs) }
}

fn print(runs: &[Run]) -> Result<()> {
    let runs: Vec<_> = runs.iter().map(|run| (run.name, run.summary)).collect();
    let headings = HEADINGS.map(str::to_uppercase);
    output::table(headings.each_ref().map(String::as_str), table::overall(&runs))?;
    if let delays @ [_, ..] = &table::delays(&runs)[..] {
        output::line("")?;
        output::table(
            table::DELAY_HEADINGS.map(str::to_uppercase).each_ref().map(String::as_str),
            delays.iter().cloned(),
        )?;
    }
    for table in table::divided(&runs) {
        let rows = table.groups.iter().flat_map(|(name, rows)| rows.iter().map(move |row| prefixed(name, row)));
        output::line("")?;
        output::table(prefixed(&table.title.to_uppercase(), &headings).each_ref().map(String::as_str), rows)?;
    }
    Ok(())
}

fn prefixed(first: &str, rest: &table::Row) -> [String; HEADINGS.len() + 1] {
    std::array::from_fn(|n| n.checked_sub(1).map_or(first, |n| &rest[n]).to_owned())
}
