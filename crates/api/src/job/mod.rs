//! A job as it is submitted, and the two parts that it is divided into once it is accepted.
//!
//! A [`JobFile`] gives the scheduler its `Request` (in `request.rs`) and everything else its [`JobDetails`]. Both name every
//! key, so a new key does not compile until each has taken it or passed it over.

mod batch;
mod details;
mod files;
mod keys;
mod name;
mod request;
mod signal;
pub mod sweep;

use std::collections::BTreeMap;
use std::str::FromStr;

use allot_core::job::OnPreempt;
use allot_core::refusal::quoted;
use allot_core::units::bytes;
use allot_core::{Refusal, Span, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::batch::{Batch, BatchSignal, BatchStatus, SCRIPT_PART};
pub use self::details::{JobDetails, Translation};
pub use self::files::{Git, POD_FOLDER, RUNS_FOLDER, check_snapshot_id};
pub use self::keys::{JobFile, SimulatedJob, SimulationKeys};
pub use self::signal::{SignalTo, StopSignal};
use crate::limits;
use crate::value::*;

/// The location and size of some of a job's input data.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// A node, or a site such as `zone=a`.
    pub at: String,
    pub size: Bytes,
}

/// Parses `n1=10Gi` or `zone=a=10Gi`.
impl FromStr for Input {
    type Err = Refusal;
    fn from_str(text: &str) -> Result<Input, Refusal> {
        let Some((at, size)) = text.rsplit_once('=') else {
            refuse!(Invalid, "{} is not an input; write where it lies and its size, such as n1=10Gi", quoted(text));
        };
        Ok(Input { at: at.trim().to_owned(), size: size.parse()? })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// Soft resource limits, as `getrlimit` returns them. A negative value means unlimited.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ulimits {
    pub nofile: Option<i64>,
    /// The stack size limit, in bytes.
    pub stack: Option<i64>,
    /// The locked memory limit, in bytes.
    pub memlock: Option<i64>,
}

/// A job's environment. Its values are secrets, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment {
    /// The job's own `env`.
    pub stated: BTreeMap<String, String>,
    /// The submitter's variables, if the client sent them.
    pub inherited: Option<BTreeMap<String, String>>,
}

pub(crate) fn models(words: &Option<Words>) -> Vec<String> {
    let mut models: Vec<String> = Words::of(words).iter().map(|model| model.trim().to_lowercase()).collect();
    models.sort_unstable();
    models.dedup();
    models
}

pub fn check_name_and_limit(name: Option<&str>, time_limit: Option<Span>) -> Result<(), Refusal> {
    if let Some(name) = name
        && (name.is_empty() || name.chars().count() > limits::NAME_CHARS || name.contains(char::is_control))
    {
        refuse!(Invalid, "{} cannot name a job; use 1 to {} printable characters", quoted(name), limits::NAME_CHARS);
    }
    if time_limit == Some(Span::ZERO) {
        refuse!(Invalid, "a `time_limit` of 0s would end the job as it starts; leave it out for no limit");
    }
    Ok(())
}

pub fn check_description(text: Option<&str>) -> Result<(), Refusal> {
    if text.is_some_and(|text| text.chars().count() > limits::DESCRIPTION_CHARS) {
        refuse!(Invalid, "a description may have {} characters; shorten it", limits::DESCRIPTION_CHARS);
    }
    Ok(())
}

impl JobFile {
    fn requeues_at_limit(&self) -> bool {
        self.on_time_limit == Some(OnPreemptName(OnPreempt::Requeue))
    }

    /// Returns the file of a job that was accepted before, with some keys changed. A new instance type takes the place of
    /// the old sizes, and a new sweep that of the old one.
    pub fn changed(mut self, changes: JobFile) -> JobFile {
        if changes.instance_type.is_some() {
            self = JobFile { gpus: None, gpu_model: None, cpus: None, memory: None, ..self };
        }
        if !changes.params.is_empty() || !changes.grid.is_empty() {
            self = JobFile { params: Vec::new(), grid: BTreeMap::new(), array: None, ..self };
        }
        let mut file = self.overlaid(changes);
        // An empty id is how a command line says that there are none.
        for parents in [&mut file.after, &mut file.after_any, &mut file.after_failure, &mut file.after_each] {
            parents.take_if(|parents| parents.as_slice().iter().all(String::is_empty));
        }
        file
    }

    /// Returns the keys that it sets, with their values.
    pub fn keys(&self) -> serde_json::Map<String, serde_json::Value> {
        let as_map = |file: &JobFile| {
            serde_json::to_value(file).ok().and_then(|value| value.as_object().cloned()).unwrap_or_default()
        };
        let (mut keys, defaults) = (as_map(self), as_map(&JobFile::default()));
        keys.retain(|key, value| defaults.get(key) != Some(value));
        keys
    }

    /// Lists the keys that it sets, as in `gpus=2 time_limit=2h`.
    pub fn describe(&self) -> String {
        let keys = self.keys().into_iter().map(|(key, value)| format!("{key}={}", value.to_string().replace('"', "")));
        keys.collect::<Vec<_>>().join(" ")
    }

    fn check(&self) -> Result<(), Refusal> {
        check_name_and_limit(self.name.as_deref(), self.time_limit.as_ref().map(|limit| limit.0))?;
        check_description(self.description.as_deref())?;
        match &self.max_silence {
            Some(limit) if limit.0 < Span::secs(1) => {
                refuse!(Invalid, "a `max_silence` of {limit} is too short; give 1s or more")
            }
            None if self.on_silence.is_some() => {
                refuse!(Invalid, "`on_silence` has no effect alone; give `max_silence` too")
            }
            _ => {}
        }
        if let Some(limit) = self.max_idle.as_ref().filter(|limit| limit.0 < Span::secs(1)) {
            refuse!(Invalid, "a `max_idle` of {limit} is too short; give 1s or more");
        }
        if self.warn_before == Some(Duration(Span::ZERO)) {
            refuse!(Invalid, "a `warn_before` of 0s would come with the stop itself; give more, or leave it out");
        }
        if self.max_requeues.is_some() && !self.requeues_at_limit() {
            refuse!(Invalid, "`max_requeues` has no effect alone; give `on_time_limit: requeue` too");
        }
        match &self.sync_every {
            Some(Duration(Span::ZERO)) => {
                refuse!(Invalid, "a `sync_every` of 0s leaves no time to work; give 1ms or more")
            }
            Some(_) if self.sync_size.is_none() => {
                refuse!(Invalid, "`sync_every` has no effect alone; give `sync_size` too")
            }
            _ => {}
        }
        let dependencies = [&self.after, &self.after_any, &self.after_failure, &self.after_each];
        let dependencies = dependencies.into_iter().map(|names| Words::of(names).len()).sum();
        let members = self.array.as_ref().map_or(1, |array| array.0.indices.len());
        check_entries("after", dependencies, limits::DEPENDENCIES.min(limits::DEPENDENCIES_IN_ARRAY / members))?;
        check_entries("gpu_model", Words::of(&self.gpu_model).len(), limits::ENTRIES)?;
        check_entries("node_selector", self.node_selector.len(), limits::ENTRIES)?;
        check_entries("nodes", Words::of(&self.nodes).len(), limits::NAMED_NODES)?;
        check_entries("exclude_nodes", Words::of(&self.exclude_nodes).len(), limits::NAMED_NODES)?;
        check_entries("resources", self.resources.len(), limits::ENTRIES)?;
        check_entries("inputs", self.inputs.len(), limits::ENTRIES)
    }

    /// Checks what only a real run needs, and moves the environment's values out. The names in `env` stay, and an
    /// empty `inherited_env` stands for the one that was taken.
    pub fn take_environment(&mut self) -> Result<Environment, Refusal> {
        self.workdir = self.workdir.take().or(self.inherited_workdir.take());
        self.expand_sweep()?;
        self.check_runnable()?;
        crate::notify::Notify::parse(Words::of(&self.notify))?;
        let stated = self.env.iter_mut().map(|(name, value)| (name.clone(), std::mem::take(value))).collect();
        // No job gets our settings, which include a token.
        let mut inherited = self.inherited_env.take();
        if let Some(variables) = &mut inherited {
            variables.retain(|name, _| !name.starts_with("ALLOT_"));
        }
        self.inherited_env = inherited.as_ref().map(|_| BTreeMap::new());
        Ok(Environment { stated, inherited })
    }

    /// Whether two accepted files are equal, ignoring the inherited environment.
    pub fn same_request_as(&self, other: &JobFile) -> bool {
        let written = |file: &JobFile| JobFile { inherited_env: None, ..file.clone() };
        written(self) == written(other)
    }

    /// Fills a child job's unset process settings from its application master. A child with another image inherits
    /// nothing.
    pub fn inherit_from(&mut self, master: JobDetails, Environment { mut stated, inherited }: Environment) {
        if self.image.is_none() || self.image == master.image {
            self.image = master.image;
            if self.snapshot_id.is_none() && self.inherited_workdir.is_none() && self.workdir.is_none() {
                self.snapshot_id = master.snapshot;
            }
            self.inherited_workdir = self.inherited_workdir.take().or(master.workdir);
            self.inherited_env = self.inherited_env.take().or(inherited);
            self.inherited_umask = self.inherited_umask.or(master.umask);
            self.inherited_ulimits = self.inherited_ulimits.or(master.ulimits);
            stated.append(&mut self.env);
            self.env = stated;
        }
    }

    /// Drops everything inherited from the submitter, for a job that will not run in their folder.
    pub fn drop_inheritance(&mut self) {
        self.inherited_env = None;
        self.inherited_workdir = None;
        self.inherited_umask = None;
        self.inherited_ulimits = None;
    }

    pub fn check_runnable(&self) -> Result<(), Refusal> {
        let command = Words::of(&self.command);
        if command.first().is_none_or(|program| program.trim().is_empty()) {
            refuse!(Invalid, "the job has no command; give one after `--`, or as `command` in the job");
        }
        self.batch.as_deref().map_or(Ok(()), Batch::check)?;
        let commands = self.workers.as_ref().filter(|_| self.batch.is_none()).map_or(1, |workers| workers.0);
        if self.pty && (self.array.is_some() || commands > 1) {
            refuse!(Invalid, "a terminal serves one worker; leave `workers` and `array` out of a `pty` job");
        }
        if self.stdin && self.array.is_some() {
            refuse!(Invalid, "one standard input cannot serve an array; have each member read a file");
        }
        match &self.detach_timeout {
            Some(_) if !self.pty && !self.stdin => {
                refuse!(Invalid, "`detach_timeout` has no effect alone; give `pty` or `stdin` too")
            }
            Some(timeout) if timeout.0 < Span::secs(1) => {
                refuse!(Invalid, "a `detach_timeout` of {timeout} is too short; give 1s or more")
            }
            _ => {}
        }
        self.check_files()?;
        let is_ours =
            |name: &str| name.starts_with("ALLOT_") && name != "ALLOT_CA_FILE" || name == "CUDA_VISIBLE_DEVICES";
        if let Some(name) = self.env.keys().find(|name| is_ours(name)) {
            refuse!(Invalid, "allot sets {} itself; leave it out of `env`", quoted(name));
        }
        let variables = || self.env.iter().chain(self.inherited_env.iter().flatten());
        for (name, value) in variables() {
            if name.is_empty() || name.contains(['=', '\0']) {
                refuse!(Invalid, "{} cannot name an environment variable; use a name with no `=`", quoted(name));
            }
            if value.contains('\0') || name.len() + 1 + value.len() > limits::ARGUMENT_BYTES {
                refuse!(
                    Invalid,
                    "variable {} holds a NUL or is over 128Ki long; pass its value in a file",
                    quoted(name)
                );
            }
        }
        let words = || command.iter().chain(&self.workdir).chain(&self.image);
        if let Some(word) = words().find(|word| word.contains('\0') || word.len() > limits::ARGUMENT_BYTES) {
            refuse!(Invalid, "{} holds a NUL or is over 128Ki long; pass it in a file", quoted(word));
        }
        let size: usize =
            words().chain(variables().flat_map(|(name, value)| [name, value])).map(|word| word.len() + 9).sum();
        if size > limits::COMMAND_BYTES {
            let [size, most] = [size, limits::COMMAND_BYTES].map(|size| bytes(size as u64));
            refuse!(
                Invalid,
                "the command and environment take {size}, and the limit is {most}; pass the bulk in a file"
            );
        }
        Ok(())
    }
}
