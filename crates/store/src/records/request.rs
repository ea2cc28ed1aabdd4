//! The `request` column of `submissions`: a job file as it was accepted, beside the keys that admission adds.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::job::sweep::Sweep;
use allot_api::job::{Batch, Git, JobDetails, JobFile, SignalTo, StopSignal, Translation, Ulimits, WindowSize};
use allot_api::value::{Array, Duration, Words};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;

/// A stored job file, without its secrets. It stays text until it is needed, since most readers of a job do not look at
/// it.
#[derive(Clone)]
pub struct StoredRequest(pub(crate) Arc<str>);

#[derive(Serialize)]
struct Written<'a> {
    #[serde(flatten)]
    file: &'a JobFile,
    required_paths: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    translation: Option<TranslationRecord>,
}

/// The keys that a job needs once it has been accepted. The others are passed over unread.
#[derive(Deserialize)]
struct DetailsRecord {
    command: Option<WordsRecord>,
    description: Option<String>,
    instance_type: Option<String>,
    image: Option<String>,
    workdir: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, IgnoredAny>,
    inherited_env: Option<IgnoredAny>,
    inherited_umask: Option<u16>,
    inherited_ulimits: Option<UlimitsRecord>,
    #[serde(default)]
    pty: bool,
    terminal_size: Option<SizeRecord>,
    snapshot: Option<bool>,
    snapshot_id: Option<String>,
    git: Option<GitRecord>,
    output: Option<String>,
    #[serde(default)]
    separate_stderr: bool,
    #[serde(default)]
    stdin: bool,
    detach_timeout: Option<Duration>,
    stop_signal: Option<StopSignal>,
    signal_to: Option<SignalTo>,
    on_time_limit: Option<String>,
    cpus: Option<IgnoredAny>,
    #[serde(default)]
    hold: bool,
    after: Option<IgnoredAny>,
    after_any: Option<WordsRecord>,
    #[serde(default)]
    params: Vec<BTreeMap<String, String>>,
    #[serde(default)]
    grid: BTreeMap<String, Vec<String>>,
    notify: Option<WordsRecord>,
    batch: Option<Box<Batch>>,
    array: Option<String>,
    after_failure: Option<IgnoredAny>,
    after_each: Option<IgnoredAny>,
    begin: Option<IgnoredAny>,
    #[serde(default)]
    singleton: bool,
    /// Requests of format 1 lack this.
    required_paths: Option<Vec<String>>,
    translation: Option<TranslationRecord>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum WordsRecord {
    One(String),
    Many(Vec<String>),
}

impl WordsRecord {
    fn into_list(self) -> Vec<String> {
        match self {
            WordsRecord::One(word) => vec![word],
            WordsRecord::Many(words) => words,
        }
    }
}

#[derive(Deserialize)]
struct UlimitsRecord {
    nofile: Option<i64>,
    stack: Option<i64>,
    memlock: Option<i64>,
}

#[derive(Deserialize)]
struct GitRecord {
    commit: String,
    dirty: Option<bool>,
}

#[derive(Deserialize)]
struct SizeRecord {
    rows: u16,
    columns: u16,
}

#[derive(Serialize, Deserialize)]
struct TranslationRecord {
    source: String,
    warnings: Vec<String>,
}

impl StoredRequest {
    /// The values of the file's environment must have been taken out.
    pub fn new(file: &JobFile, details: &JobDetails) -> StoredRequest {
        let translation =
            details.translation.clone().map(|Translation { source, warnings }| TranslationRecord { source, warnings });
        let written = Written { file, required_paths: &details.required_paths, translation };
        StoredRequest(serde_json::to_string(&written).expect("a job file has only text for keys").into())
    }

    /// Returns what is needed to run the job and to show it. No limit is checked.
    pub fn details(&self) -> Result<JobDetails> {
        let record: DetailsRecord = serde_json::from_str(&self.0)?;
        let command = record.command.map(|command| match command {
            WordsRecord::One(script) => Words::One(script),
            WordsRecord::Many(words) => Words::Many(words),
        });
        let size = record.terminal_size.map(|SizeRecord { rows, columns }| WindowSize { rows, columns });
        // Format 1 shows an inherited environment only by the umask, which the command line sent with it.
        let is_format_1 = record.required_paths.is_none();
        let inherited_in_format_1 = is_format_1 && record.inherited_umask.is_some() && record.image.is_none();
        Ok(JobDetails {
            argv: command.map(Words::into_argv).unwrap_or_default(),
            description: record.description,
            instance_type: record.instance_type,
            image: record.image,
            env_names: record.env.into_keys().collect(),
            inherits_env: record.inherited_env.is_some() || inherited_in_format_1,
            umask: record.inherited_umask,
            ulimits: record.inherited_ulimits.map(|UlimitsRecord { nofile, stack, memlock }| Ulimits {
                nofile,
                stack,
                memlock,
            }),
            terminal: record.pty.then(|| size.unwrap_or(WindowSize::DEFAULT)),
            snapshot: record.snapshot_id.filter(|_| record.snapshot != Some(false)),
            git: record.git.map(|GitRecord { commit, dirty }| Git { commit, dirty }),
            output: record.output,
            separate_stderr: record.separate_stderr,
            reads_input: record.stdin && !record.pty,
            detach_timeout: record.detach_timeout.map(|timeout| timeout.0),
            stop_signal: record.stop_signal.unwrap_or_default(),
            signal_to: record.signal_to.unwrap_or_default(),
            requeues_at_limit: record.on_time_limit.as_deref() == Some("requeue"),
            sets_cpus: record.cpus.is_some(),
            was_gated: record.hold
                || record.singleton
                || record.after_any.is_some()
                || [record.after, record.after_failure, record.after_each, record.begin].iter().any(Option::is_some),
            numbered_members: (record.array.filter(|_| record.batch.is_some()))
                .and_then(|text| text.parse().ok())
                .map_or_else(Vec::new, |Array(array)| array.indices),
            batch: record.batch,
            required_paths: record.required_paths.unwrap_or_else(|| record.workdir.iter().cloned().collect()),
            workdir: record.workdir,
            after_any: record.after_any.map(WordsRecord::into_list).unwrap_or_default(),
            sweep: Sweep { rows: record.params, grid: record.grid },
            notify: record.notify.map(WordsRecord::into_list).unwrap_or_default(),
            translation: record
                .translation
                .map(|TranslationRecord { source, warnings }| Translation { source, warnings }),
        })
    }

    /// Returns the job file, to be submitted again. It is parsed like any submission, so it must be within today's
    /// limits.
    pub fn file(&self) -> Result<JobFile> {
        let mut keys: Map<String, Value> = serde_json::from_str(&self.0)?;
        keys.remove("required_paths");
        keys.remove("translation");
        Ok(serde_json::from_value(keys.into())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn details_come_back_as_they_were_given() {
        let full = "{command: 'a b', description: d, instance_type: t, image: i, workdir: /w, env: {A: ''}, \
            inherited_env: {}, inherited_umask: 18, inherited_ulimits: {nofile: 7, stack: -1}, pty: true, \
            terminal_size: {rows: 3, columns: 4}, stop_signal: SIGUSR1, signal_to: all, on_time_limit: requeue, \
            cpus: 2, after_any: [7], params: [{a: 1}], grid: {b: [1, 2]}, notify: [a@b.c, fail]}";
        let files =
            "{snapshot_id: s, git: {commit: c}, output: o, separate_stderr: true, stdin: true, detach_timeout: 9s}";
        let batch = "{batch: {tasks: 2, output: o, signal: {number: 10, before: 9}}, array: '1,5-6', after_each: 3}";
        for text in [full, files, batch, "{command: [a, 1], pty: true, hold: true}", "{}"] {
            let file: JobFile = allot_api::parse::yaml(text, "a job").unwrap();
            let translation = Some(Translation { source: "{}".to_owned(), warnings: vec!["w".to_owned()] });
            let details = JobDetails { required_paths: vec!["/p".to_owned()], translation, ..file.details() };
            let stored = StoredRequest::new(&file, &details);
            assert!(stored.details().unwrap() == details, "{text}");
            assert!(stored.file().unwrap() == file, "{text}");
        }
    }

    #[test]
    fn a_request_past_todays_limits_still_runs() {
        let stored = StoredRequest(r#"{"command": ["a"], "workers": 99999999999, "a_key_since_removed": 1}"#.into());
        assert_eq!(stored.details().unwrap().argv, ["a"]);
        assert!(stored.file().is_err());
    }
}
