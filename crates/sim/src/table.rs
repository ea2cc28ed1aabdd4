//! Figures as rows of text, for the terminal and for the HTML report.

use std::collections::BTreeSet;

use allot_core::units::{duration, fine_duration};

use crate::summary::{Figures, Part, Summary, size_names};

pub const HEADINGS: [&str; 11] = [
    "run",
    "jobs",
    "not run",
    "timed out",
    "mean wait",
    "p99 wait",
    "longest wait",
    "mean completion",
    "GPU allocation",
    "preemptions",
    "GPU hours lost",
];

pub type Row = [String; HEADINGS.len()];

/// The figures of several runs, broken down by workspace or by job size.
pub struct Table {
    pub title: &'static str,
    /// For each workspace or size, a row for each run that had such jobs.
    pub groups: Vec<(String, Vec<Row>)>,
}

fn row(run: &str, figures: &Figures) -> Row {
    [
        run.to_owned(),
        figures.jobs.to_string(),
        (figures.refused + figures.expired + figures.unfinished).to_string(),
        figures.timed_out.to_string(),
        duration(figures.mean_wait),
        duration(figures.p99_wait),
        duration(figures.max_wait),
        duration(figures.mean_completion),
        format!("{:.1}%", figures.gpu_allocation * 100.0),
        figures.preemptions.to_string(),
        format!("{:.1}", (figures.work_lost + figures.work_lost_to_faults) / 3600.0),
    ]
}

/// Returns one row for each run.
pub fn overall(runs: &[(&str, &Summary)]) -> Vec<Row> {
    runs.iter().map(|(run, summary)| row(run, summary)).collect()
}

/// Returns a table by workspace and a table by job size, leaving out any that would have only one group.
pub fn divided(runs: &[(&str, &Summary)]) -> Vec<Table> {
    let table = |title, names: Vec<&str>, parts: fn(&Summary) -> &[Part]| {
        let rows = |name: &str| {
            let found = runs
                .iter()
                .filter_map(|(run, summary)| Some((run, parts(summary).iter().find(|part| part.name == name)?)));
            found.map(|(run, part)| row(run, &part.figures)).collect::<Vec<_>>()
        };
        let groups = names.into_iter().map(|name| (name.to_owned(), rows(name)));
        Table { title, groups: groups.filter(|(_, rows)| !rows.is_empty()).collect() }
    };
    let workspaces: BTreeSet<&str> =
        runs.iter().flat_map(|(_, summary)| &summary.by_workspace).map(|part| &*part.name).collect();
    let tables = [
        table("workspace", workspaces.into_iter().collect(), |summary| &summary.by_workspace),
        table("job size", size_names().collect(), |summary| &summary.by_size),
    ];
    tables.into_iter().filter(|table| table.groups.len() > 1).collect()
}

pub const DELAY_HEADINGS: [&str; 5] =
    ["run", "processing delay", "network delay", "mean completion", "workers by node"];

/// Returns one row of delays for each run, or no rows if no job used the network.
pub fn delays(runs: &[(&str, &Summary)]) -> Vec<[String; DELAY_HEADINGS.len()]> {
    let row = |(run, summary): &(&str, &Summary)| {
        let [processing, network, completion] =
            [summary.mean_processing_delay, summary.mean_network_delay, summary.mean_completion].map(fine_duration);
        let nodes: Vec<String> =
            summary.workers_by_node.iter().map(|(node, count)| format!("{node}: {count}")).collect();
        [(*run).to_owned(), processing, network, completion, nodes.join(", ")]
    };
    let has_any = runs.iter().any(|(_, summary)| summary.mean_network_delay > 0.0);
    if has_any { runs.iter().map(row).collect() } else { Vec::new() }
}
