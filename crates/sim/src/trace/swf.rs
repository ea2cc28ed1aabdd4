//! The Standard Workload Format of the Parallel Workloads Archive. Each processor becomes a worker of one CPU.

use allot_api::job::JobFile;
use allot_api::value::{Duration, Workers};
use allot_core::{Refusal, Span, refuse};

use super::{Entry, Trace};

const FIELDS: usize = 18;

fn rows(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let lines =
        (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty() && !line.trim_start().starts_with(';'));
    lines.map(|(number, line)| (number, line.split_whitespace().collect()))
}

/// It has no header to go by. A first row with a flaw still counts, so that the flaw can be named.
pub(super) fn recognises(text: &str) -> bool {
    rows(text)
        .next()
        .is_some_and(|(_, fields)| 2 * fields.iter().filter(|field| field.parse::<f64>().is_ok()).count() > FIELDS)
}

pub(super) fn read(text: &str, trace: &mut Trace) -> Result<(), Refusal> {
    trace.summary.layout = "SWF";
    for (line, fields) in rows(text) {
        let file = &trace.summary.file;
        if fields.len() != FIELDS {
            refuse!(
                Invalid,
                "{file}, line {line}: the row has {} fields and SWF has {FIELDS}; mend or remove it",
                fields.len()
            );
        }
        trace.push(entry(&fields).map_err(|flaw| Refusal::invalid(format!("{file}, line {line}, {flaw}")))?)?;
    }
    Ok(())
}

/// Fields count from 1, as in the format's definition, and -1 means unknown.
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
    Ok(Entry::Job(Box::new(JobFile {
        name: Some(fields[0].to_owned()),
        user: known(12).map(|user| format!("user-{user}")),
        at: parse(known(2).map(|text| (2, text)))?.or(Some(Duration(Span::ZERO))),
        time_limit: parse(positive(9))?,
        workers: Some(Workers(processors.min(u32::MAX.into()) as u32)),
        duration: Some(duration),
        ..JobFile::default()
    })))
}
