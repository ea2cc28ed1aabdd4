//! The Standard Workload Format of the Parallel Workloads Archive. Each processor becomes a worker of one CPU.

use allot_api::job::SimulatedJob;
use allot_api::value::{Duration, Workers};
use allot_core::{Refusal, Span};

use super::{Entry, Trace};

const FIELDS: usize = 18;

/// The first job must be within this many rows, which allows for a title and a row of headings.
const HEADER_ROWS: usize = 3;

fn rows(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let is_comment = |line: &str| line.trim_start().starts_with([';', '#']);
    let lines = (1..).zip(text.lines()).filter(move |(_, line)| !line.trim().is_empty() && !is_comment(line));
    lines.map(|(number, line)| (number, line.split_whitespace().collect()))
}

/// Whether a row is mostly numbers. A row with a bad field still counts, so that its error can be reported.
fn is_a_job(fields: &[&str]) -> bool {
    2 * fields.iter().filter(|field| field.parse::<f64>().is_ok()).count() > FIELDS
}

pub(super) fn recognises(text: &str) -> bool {
    rows(text).take(HEADER_ROWS).any(|(_, fields)| is_a_job(&fields))
}

pub(super) fn read(text: &str, trace: &mut Trace) -> Result<(), Refusal> {
    trace.summary.layout = "SWF";
    for (line, fields) in rows(text).skip_while(|(_, fields)| !is_a_job(fields)) {
        // Some sites add fields of their own.
        let entry = match fields.len() {
            FIELDS.. => entry(&fields).map_err(|flaw| format!(", {flaw}")),
            found => Err(format!(": the row has {found} fields and SWF has {FIELDS}; mend or remove it")),
        };
        trace.push(entry.map_err(|flaw| Refusal::invalid(format!("{}, line {line}{flaw}", trace.summary.file))))?;
    }
    Ok(())
}

/// Reads one job. Fields count from 1, as in the format's definition, and -1 means unknown.
fn entry(fields: &[&str]) -> Result<Entry, String> {
    let known =
        |field: usize| Some(fields[field - 1]).filter(|text| !text.starts_with("-1") || text.parse() != Ok(-1.0));
    let positive = |field| known(field).filter(|text| text.parse() != Ok(0.0)).map(|text| (field, text));
    fn parse<T: std::str::FromStr<Err = Refusal>>(found: Option<(usize, &str)>) -> Result<Option<T>, String> {
        found.map(|(field, text)| text.parse().map_err(|cause| format!("field {field}: {cause}"))).transpose()
    }
    let Some(duration) = parse::<Duration>(positive(4))? else { return Ok(Entry::Skipped("no run time")) };
    let Some(allot_api::value::Amount(processors)) = parse(positive(5).or(positive(8)))? else {
        return Ok(Entry::Skipped("no processors"));
    };
    Ok(Entry::Job(Box::new(SimulatedJob {
        name: Some(fields[0].to_owned()),
        user: known(12).map(|user| format!("user-{user}")),
        at: parse(known(2).map(|text| (2, text)))?.or(Some(Duration(Span::ZERO))),
        time_limit: parse(positive(9))?,
        workers: Some(Workers(processors.min(u32::MAX.into()) as u32)),
        duration: Some(duration),
        ..SimulatedJob::default()
    })))
}
