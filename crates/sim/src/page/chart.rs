//! The geometry of the report's charts, in the units of an SVG view box.

use std::collections::BTreeSet;
use std::fmt::Write;

use allot_core::units::duration;
use allot_core::{Span, Time};

use super::picture::{Picture, STEPS, Timeline};

pub const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 220.0;
/// The template has CSS classes for this many colours and shades.
pub const COLOURS: usize = 8;
const SHADES: usize = 5;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

pub struct Tick {
    pub at: f64,
    pub label: String,
}

/// An SVG path with its CSS classes and tooltip.
pub struct Mark {
    pub path: String,
    pub class: String,
    pub title: String,
}

pub struct Chart {
    pub height: f64,
    /// The ticks of the horizontal axis.
    pub across: Vec<Tick>,
    /// The labelled ticks of the vertical axis.
    pub down: Vec<Tick>,
    /// The heights at which grid lines are drawn.
    pub rules: Vec<f64>,
    pub marks: Vec<Mark>,
}

fn x(time: Time, end: Time) -> f64 {
    time.0 as f64 / end.0 as f64 * WIDTH
}

fn time_ticks(end: Time) -> Vec<Tick> {
    let round = [1, 5, 15, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 2 * DAY, 7 * DAY];
    let mut steps = round.into_iter().chain((0..).map(|doublings| (15 * DAY) << doublings)).map(Span::secs);
    let step = steps.find(|step| end.0 / step.0 <= 10).unwrap_or(Span::FOREVER);
    (0..=end.0 / step.0).map(|n| Tick { at: x(Time(n * step.0), end), label: Span(n * step.0).to_string() }).collect()
}

/// Draws a line in the colour of `run`. Each point is an x coordinate and a fraction of the chart's height.
pub fn line(run: usize, name: &str, points: impl Iterator<Item = (f64, f64)>) -> Mark {
    let mut path = String::new();
    for (x, part) in points {
        _ = write!(path, "{}{x:.1} {:.1}", if path.is_empty() { 'M' } else { 'L' }, HEIGHT * (1.0 - part));
    }
    Mark { path, class: format!("line c{}", run % COLOURS), title: name.to_owned() }
}

/// Builds a line chart. `label` gives the text for a fraction of the chart's height.
pub fn lines(across: Vec<Tick>, label: impl Fn(f64) -> String, marks: Vec<Mark>) -> Chart {
    let down: Vec<Tick> =
        [0.0, 0.25, 0.5, 0.75, 1.0].map(|part| Tick { at: HEIGHT * (1.0 - part), label: label(part) }).into();
    Chart { height: HEIGHT, across, rules: down.iter().map(|tick| tick.at).collect(), down, marks }
}

/// Charts the GPUs or CPUs that each run held over time.
pub fn allocation(runs: &[(&str, &Picture)], end: Time) -> Chart {
    let most =
        runs.iter().flat_map(|(_, picture)| picture.held.iter().chain([&picture.capacity])).fold(1.0, |a, &b| b.max(a));
    let marks = runs.iter().enumerate().map(|(run, (name, picture))| {
        let step = x(picture.end, end) / STEPS as f64;
        let corners = picture
            .held
            .iter()
            .enumerate()
            .flat_map(|(n, held)| [n, n + 1].map(|edge| (edge as f64 * step, held / most)));
        line(run, name, corners)
    });
    lines(time_ticks(end), |part| format!("{}", (part * most * 100.0).round() / 100.0), marks.collect())
}

/// Charts the fraction of jobs that waited no longer than each time, on a logarithmic scale.
pub fn waits(runs: &[(&str, &Picture)]) -> Chart {
    let longest =
        runs.iter().filter_map(|(_, picture)| picture.waits.last().copied()).fold(Span::secs(MINUTE), Span::max);
    let x = |wait: Span| wait.as_secs_f64().ln_1p() / longest.as_secs_f64().ln_1p() * WIDTH;
    let marks = runs.iter().enumerate().map(|(run, (name, picture))| {
        let part = |jobs: usize| jobs as f64 / picture.waits.len() as f64;
        let steps =
            picture.waits.iter().enumerate().flat_map(|(n, &wait)| [n, n + 1].map(|jobs| (x(wait), part(jobs))));
        line(run, name, steps.chain([(WIDTH, 1.0)]))
    });
    let round = [0, 10, MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY].map(Span::secs);
    let across = round
        .into_iter()
        .filter(|&wait| wait <= longest)
        .map(|wait| Tick { at: x(wait), label: duration(wait.as_secs_f64()) });
    lines(across.collect(), |part| format!("{}%", part * 100.0), marks.collect())
}

/// Returns the workspaces that have bars in any run's timeline, in the order of their colours.
pub fn workspaces<'a>(runs: &[(&str, &'a Picture)]) -> Vec<&'a str> {
    let bars = runs.iter().flat_map(|(_, picture)| match &picture.timeline {
        Timeline::Bars(bars) => &bars[..],
        Timeline::Shades(_) => &[],
    });
    bars.map(|bar| &*bar.workspace).collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn timeline(picture: &Picture, end: Time, workspaces: &[&str]) -> Chart {
    const LABEL_HEIGHT: f64 = 14.0;
    let rows = picture.labels.last().map_or(1, |(_, rows)| rows.end) as f64;
    let pitch = (480.0 / rows).clamp(4.0, LABEL_HEIGHT);
    let rectangle = |left: f64, right: f64, first: usize, rows: usize| {
        format!("M{left:.1} {:.1}H{right:.1}v{:.1}H{left:.1}z", first as f64 * pitch, rows as f64 * pitch)
    };
    let marks = match &picture.timeline {
        Timeline::Bars(bars) => {
            let mark = |bar: &super::picture::Bar| {
                let colour = workspaces.binary_search(&&*bar.workspace).unwrap_or(0) % COLOURS;
                let lent = if bar.is_borrowed { " lent" } else { "" };
                let evicted = if bar.was_preempted { " evicted" } else { "" };
                let path = rectangle(x(bar.time.start, end), x(bar.time.end, end), bar.rows.start, bar.rows.len());
                Mark { path, class: format!("bar c{colour}{lent}{evicted}"), title: bar.title.clone() }
            };
            bars.iter().map(mark).collect()
        }
        Timeline::Shades(rows) => {
            let step = x(picture.end, end) / STEPS as f64;
            let mut paths = vec![String::new(); SHADES + 1];
            for (row, parts) in rows.iter().enumerate() {
                let mut left = 0.0;
                for run in parts
                    .map(|part| ((part * SHADES as f64 - 0.01).ceil() as usize).min(SHADES))
                    .chunk_by(|a, b| a == b)
                {
                    let right = left + run.len() as f64 * step;
                    paths[run[0]] += &rectangle(left, right, row, 1);
                    left = right;
                }
            }
            let mark = |(shade, path)| Mark {
                path,
                class: format!("shade s{shade}"),
                title: format!("up to {}% held", shade * 100 / SHADES),
            };
            paths.into_iter().enumerate().skip(1).map(mark).collect()
        }
    };
    let mut down: Vec<Tick> = Vec::new();
    for (label, rows) in &picture.labels {
        let at = (rows.start + rows.end) as f64 / 2.0 * pitch;
        if down.last().is_none_or(|last| at - last.at >= LABEL_HEIGHT) {
            down.push(Tick { at, label: label.clone() });
        }
    }
    let rules = picture.labels.iter().filter(|(_, rows)| rows.len() > 1).map(|(_, rows)| rows.end as f64 * pitch);
    Chart { height: rows * pitch, across: time_ticks(end), down, rules: rules.chain([0.0]).collect(), marks }
}
