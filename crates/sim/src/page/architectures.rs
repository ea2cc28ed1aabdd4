//! The charts of `allot sim architectures`.

use allot_core::units::{fine_duration, three_figures};
use askama::Template;

use super::chart::{Chart, Tick, WIDTH, line, lines};
use crate::architectures::{Figures, Finding, HEADINGS, SWEEPS};

struct Measure {
    name: &'static str,
    of: fn(&Figures) -> f64,
    /// The scale is logarithmic above this value, and nearly linear below it.
    knee: f64,
    label: fn(f64) -> String,
}

const MEASURES: [Measure; 3] = [
    Measure { name: "wait", of: |figures| figures.wait, knee: 0.001, label: fine_duration },
    Measure { name: "busyness", of: |figures| figures.busyness, knee: 1e6, label: three_figures },
    Measure { name: "conflict fraction", of: |figures| figures.conflict_fraction, knee: 0.1, label: three_figures },
];

struct Sweep {
    title: &'static str,
    /// The colour index and name of each design.
    designs: Vec<(usize, &'static str)>,
    charts: Vec<(String, Chart)>,
    rows: Vec<[String; HEADINGS.len()]>,
}

#[derive(Template)]
#[template(path = "architectures.html", whitespace = "minimize")]
struct Page {
    sweeps: Vec<Sweep>,
}

/// Charts one measure of one workload. `steps` holds, for each swept value, the findings of every design.
fn chart(steps: &[&[&Finding]], measure: &Measure, workload: fn(&Finding) -> &Figures) -> Chart {
    let value = |finding: &Finding| (measure.of)(workload(finding));
    let top = (steps.concat().into_iter().map(value).fold(1.0, f64::max) / measure.knee).ln_1p();
    let x = |step: usize| (step as f64 + 0.5) / steps.len() as f64 * WIDTH;
    let marks = steps[0].iter().enumerate().map(|(number, first)| {
        // Each value is drawn as a short flat segment, so that a sweep of one value still shows.
        let points = steps.iter().enumerate().flat_map(|(step, findings)| {
            [-4.0, 4.0].map(|side| (x(step) + side, (value(findings[number]) / measure.knee).ln_1p() / top))
        });
        line(first.setting.design as usize, first.setting.design.into(), points)
    });
    let across =
        steps.iter().enumerate().map(|(step, findings)| Tick { at: x(step), label: findings[0].setting.label.clone() });
    lines(across.collect(), |part| (measure.label)((part * top).exp_m1() * measure.knee), marks.collect())
}

pub fn render(findings: &[Finding]) -> askama::Result<String> {
    let sweep = |(key, title): (&str, &'static str)| {
        let own: Vec<&Finding> = findings.iter().filter(|finding| finding.setting.sweep == key).collect();
        let steps: Vec<&[&Finding]> =
            own.chunk_by(|a, b| (a.setting.design as usize) < b.setting.design as usize).collect();
        let designs = steps
            .first()?
            .iter()
            .map(|finding| (finding.setting.design as usize, finding.setting.design.into()))
            .collect();
        let charts = MEASURES.iter().flat_map(|measure| {
            let both = [
                ("Batch", chart(&steps, measure, |finding| &finding.batch)),
                ("Service", chart(&steps, measure, |finding| &finding.service)),
            ];
            both.map(|(workload, chart)| (format!("{workload} {}", measure.name), chart))
        });
        Some(Sweep {
            title,
            designs,
            charts: charts.collect(),
            rows: own.iter().map(|finding| finding.row()).collect(),
        })
    };
    Page { sweeps: SWEEPS.into_iter().filter_map(sweep).collect() }.render()
}
