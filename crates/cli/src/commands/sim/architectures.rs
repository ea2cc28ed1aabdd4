//! `allot sim architectures`.

use std::path::PathBuf;

use allot_api::parse;
use allot_sim::architectures::{Finding, HEADINGS, SWEEPS, Study};
use allot_sim::page;
use anyhow::Result;

use super::ReportFlag;
use super::parallel::in_parallel;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The cell, the workloads and the sweeps, where they are to differ from the usual ones
    file: Option<PathBuf>,
    /// How many to run at once [default: one for each CPU]
    #[arg(long, value_name = "N")]
    parallel: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    report: ReportFlag,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    args.report.check()?;
    let study: Study = args.file.as_deref().map(parse::yaml_file).transpose()?.unwrap_or_default();
    let settings = study.settings()?;
    output::note(&format!("simulating {} runs", settings.len()));
    let findings = in_parallel(&settings, args.parallel, |setting| Ok(study.run(setting)?))?;
    args.report.save(|| Ok(page::architectures::render(&findings)?))?;
    if json {
        return output::json(&serde_json::json!({"runs": findings}));
    }
    for (key, title) in
        SWEEPS.into_iter().filter(|(key, _)| findings.iter().any(|finding| finding.setting.sweep == *key))
    {
        output::line(&format!("{title} ({key})"))?;
        let rows = findings.iter().filter(|finding| finding.setting.sweep == key).map(Finding::row);
        output::table(HEADINGS.map(str::to_uppercase).each_ref().map(String::as_str), rows)?;
        output::line("")?;
    }
    Ok(())
}
