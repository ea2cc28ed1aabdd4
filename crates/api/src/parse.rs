//! Reading YAML and JSON, with errors that give the place and suggest the nearest key.

use std::io::{self, Read};
use std::path::Path;

use allot_core::refusal::{nearest, quoted};
use allot_core::units::bytes;
use allot_core::{Refusal, refuse};
use serde::de::DeserializeOwned;
use serde_saphyr::options::NonFiniteFloatPolicy;

use crate::limits;

fn unknown_key(key: &str, known: &[&str]) -> String {
    match nearest(&key.replace('-', "_"), known) {
        Some(near) => format!("unknown key {}; did you mean `{near}`?", quoted(key)),
        None => format!("unknown key {}; the keys here are {}", quoted(key), known.join(", ")),
    }
}

/// Reads a text file, or standard input for `-`.
pub fn read_text(path: &Path) -> Result<String, Refusal> {
    if path == "-" {
        read_within(Ok(io::stdin()), path, limits::FILE_BYTES as u64)
    } else {
        read_within(std::fs::File::open(path), path, limits::FILE_BYTES as u64)
    }
}

/// Reads all the text of a source that was opened for `path`, unless it is longer than `most` bytes.
pub fn read_within(source: io::Result<impl Read>, path: &Path, most: u64) -> Result<String, Refusal> {
    match source.and_then(|source| io::read_to_string(source.take(most + 1))) {
        Ok(text) if text.len() as u64 <= most => Ok(text),
        Ok(_) => refuse!(Invalid, "{} is larger than the limit of {}; split it", path.display(), bytes(most)),
        Err(error) => refuse!(Invalid, "cannot read {}: {error}; name a UTF-8 text file", path.display()),
    }
}

pub fn yaml_file<T: DeserializeOwned>(path: &Path) -> Result<T, Refusal> {
    yaml(&read_text(path)?, &path.display().to_string())
}

/// Parses YAML. `source` names the text in errors, which quote no lines because those may hold secrets.
pub fn yaml<T: DeserializeOwned>(text: &str, source: &str) -> Result<T, Refusal> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: false,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // A scenario may list hundreds of thousands of jobs, many through one anchor.
        budget: serde_saphyr::budget! {
            max_events: 20_000_000,
            max_nodes: 10_000_000,
            max_aliases: 1_000_000,
            max_merge_keys: 1_000_000,
            enforce_alias_anchor_ratio: false,
        },
        // The limit grows with the text, so that a small file cannot cause much work.
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 10_000 + 10 * text.len().min(1 << 20) },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let what = match error.without_snippet() {
            serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => unknown_key(field, expected),
            serde_saphyr::Error::Unexpected { expected: "mapping start", .. } => {
                "expected `key: value` pairs here, as in {gpus: 4}".to_owned()
            }
            serde_saphyr::Error::Unexpected { expected: "sequence start", .. } => {
                "expected a list here, as in [a, b]".to_owned()
            }
            other => {
                serde_saphyr::MessageFormatter::format_message(&serde_saphyr::UserMessageFormatter, other).into_owned()
            }
        };
        // Text pasted from a web page often has no-break spaces, which are invisible.
        let line = error.location().and_then(|at| text.lines().nth((at.line() as usize).checked_sub(1)?));
        let what = if line.is_some_and(|line| line.contains('\u{a0}')) {
            format!("{what}; this line has a no-break space, so type its spaces again")
        } else {
            what
        };
        Refusal::invalid(match error.location() {
            Some(at) => format!("{source}, line {}, column {}: {what}", at.line(), at.column()),
            None => format!("{source}: {what}"),
        })
    })
}

pub fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    let mut reader = serde_json::Deserializer::from_slice(body);
    let parsed = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let key =
            error.path().iter().next().filter(|_| error.inner().is_data()).map(|_| format!(", key `{}`", error.path()));
        json_refusal(error.inner(), &key.unwrap_or_default())
    })?;
    reader.end().map_err(|error| json_refusal(&error, ""))?;
    Ok(parsed)
}

fn json_refusal(error: &serde_json::Error, key: &str) -> Refusal {
    let text = error.to_string();
    let what = text.rsplit_once(" at line ").map_or(&*text, |(what, _)| what);
    // serde_json keeps only the text: "unknown field `a`, expected one of `b`, `c`".
    let what = match what.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected ")) {
        Some((field, known)) => unknown_key(field, &known.split('`').skip(1).step_by(2).collect::<Vec<_>>()),
        None => what.to_owned(),
    };
    Refusal::invalid(format!("request body, line {}, column {}{key}: {what}", error.line(), error.column()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::ClusterFile;
    use crate::job::JobFile;

    fn job_error(text: &str) -> String {
        yaml::<JobFile>(text, "job.yaml").err().expect("the file is bad").message
    }

    #[test]
    fn a_misspelt_key_gets_its_line_and_the_nearest_key() {
        assert_eq!(
            job_error("name: a\ntime-limt: 2h\n"),
            "job.yaml, line 2, column 1: unknown key `time-limt`; did you mean `time_limit`?"
        );
        let nested = "allocations:\n  - name: main\n    queus: []\n";
        let message = yaml::<ClusterFile>(nested, "c.yaml").err().expect("bad").message;
        assert!(message.contains("line 3") && message.ends_with("did you mean `queues`?"), "{message}");
        let message = json::<JobFile>(br#"{"gpu": 1}"#).err().expect("bad").message;
        assert!(message.contains("column 6") && message.ends_with("did you mean `gpus`?"), "{message}");
    }

    #[test]
    fn a_bad_value_gets_its_line() {
        for (value, named) in
            [("-1", "`-1`"), (".nan", "`.nan`"), ("NaN", "`NaN`"), ("1e30", "`1e30`"), ("[1]", "GPUs")]
        {
            let message = job_error(&format!("name: a\ngpus: {value}\n"));
            assert!(message.contains("line 2") && message.contains(named), "{message}");
        }
    }

    #[test]
    fn words_that_look_like_numbers_stay_as_written() {
        let job: JobFile = yaml("\u{feff}command: [sleep, 010, 1.10, no]\r\nenv: {A: 1.10, B: yes}\r\n", "").unwrap();
        assert_eq!(job.command.unwrap().as_slice(), ["sleep", "010", "1.10", "no"]);
        assert_eq!(job.env.into_values().collect::<Vec<_>>(), ["1.10", "yes"]);
    }
}
