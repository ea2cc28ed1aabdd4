//! The HTML report: one file with no scripts, which fetches nothing. The template escapes all text.

pub mod architectures;
mod chart;
mod picture;

use allot_core::Time;
use askama::Template;

use self::chart::{COLOURS, Chart, WIDTH};
pub use self::picture::Picture;
use crate::Summary;
use crate::table::{self, HEADINGS, Row, Table};

/// One finished simulation to show in the report.
pub struct Run<'a> {
    pub name: &'a str,
    pub summary: &'a Summary,
    pub picture: &'a Picture,
}

#[derive(Template)]
#[template(path = "report.html", whitespace = "minimize")]
struct Page<'a> {
    notes: &'a [String],
    overall: Vec<Row>,
    tables: Vec<Table>,
    unit: &'a str,
    allocation: Chart,
    waits: Chart,
    workspaces: Vec<&'a str>,
    timelines: Vec<(&'a str, Chart)>,
}

/// Renders the report. `notes` say what was replayed, and what went wrong.
pub fn render(runs: &[Run], notes: &[String]) -> askama::Result<String> {
    let summaries: Vec<_> = runs.iter().map(|run| (run.name, run.summary)).collect();
    let pictures: Vec<_> = runs.iter().map(|run| (run.name, run.picture)).collect();
    let end = runs.iter().map(|run| run.picture.end).fold(Time(1), Time::max);
    let workspaces = chart::workspaces(&pictures);
    let page = Page {
        notes,
        overall: table::overall(&summaries),
        tables: table::divided(&summaries),
        unit: runs.first().map_or("GPUs", |run| run.picture.unit),
        allocation: chart::allocation(&pictures, end),
        waits: chart::waits(&pictures),
        timelines: pictures.iter().map(|&(name, picture)| (name, chart::timeline(picture, end, &workspaces))).collect(),
        workspaces,
    };
    page.render()
}
