//! A job, as a file, a request body or an entry in a simulation.

use std::collections::BTreeMap;
use std::str::FromStr;

use allot_core::delay::{Sync, Work};
use allot_core::executor::{Environment, ProcessLimits, Program, Signalling, TerminalSize};
use allot_core::job::{Dependency, OnPreempt, Silence, Warning};
use allot_core::layout::{Defaults, InstanceType};
use allot_core::refusal::quoted;
use allot_core::scheduler::Request;
use allot_core::units::bytes;
use allot_core::{JobId, Refusal, Span, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits;
use crate::value::*;

/// Where some of a job's data lies.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// A node, or a site such as `zone=a`.
    pub at: String,
    pub size: Bytes,
}

/// `n1=10Gi`, or `zone=a=10Gi`.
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

impl From<WindowSize> for TerminalSize {
    fn from(WindowSize { rows, columns }: WindowSize) -> TerminalSize {
        TerminalSize { rows, columns }
    }
}

/// Soft limits, as `getrlimit` gives them. A negative one is no limit.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ulimits {
    pub nofile: Option<i64>,
    /// In bytes.
    pub stack: Option<i64>,
    /// In bytes.
    pub memlock: Option<i64>,
}

impl From<Ulimits> for ProcessLimits {
    fn from(Ulimits { nofile, stack, memlock }: Ulimits) -> ProcessLimits {
        let unsigned = |limit: Option<i64>| limit.map(|limit| limit.try_into().unwrap_or(u64::MAX));
        ProcessLimits { open_files: unsigned(nofile), stack: unsigned(stack), locked_memory: unsigned(memlock) }
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Translation {
    /// The request as it came, in JSON, less its secrets.
    pub source: String,
    /// What of it is not honoured.
    pub warnings: Vec<String>,
}

/// Sizes are for each worker. It has no `Debug`, since the environment is secret.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobFile {
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A list is the program and its arguments. A single string runs in a shell.
    pub command: Option<Words>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    pub priority: Option<PriorityName>,
    pub workers: Option<Workers>,
    pub gpus: Option<Gpus>,
    pub gpu_model: Option<Words>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    /// Amounts of the named resources that nodes declare.
    pub resources: BTreeMap<String, Amount>,
    pub instance_type: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    /// The only nodes that it may use, by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Words>,
    /// The outside scheduler that is to place it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<String>,
    /// Give it a token with which to start children, as an application master.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub master: bool,
    pub time_limit: Option<Duration>,
    /// Also send `stop_signal` this long before the time limit, without stopping it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_before: Option<Duration>,
    /// The default is `end`. A requeue spends no retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_time_limit: Option<OnPreemptName>,
    /// How many times it may be requeued at its time limit. The default is 20.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_requeues: Option<Requeues>,
    pub max_wait: Option<Duration>,
    /// Stop it once all its workers have printed nothing for so long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_silence: Option<Duration>,
    /// What follows that. The default is `end`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_silence: Option<OnPreemptName>,
    /// The signal that asks it to stop. The default is `TERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<SignalName>,
    /// Which of its processes get that. The default is `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal_to: Option<SignalToName>,
    pub grace: Option<Duration>,
    pub on_preempt: Option<OnPreemptName>,
    /// Whether it may run on other queues' idle capacity when it cannot start in its own. The default is its queue's.
    pub borrow: Option<bool>,
    pub retries: Option<Retries>,
    pub restart: Option<Restart>,
    pub after: Option<Words>,
    pub after_any: Option<Words>,
    pub array: Option<Array>,
    /// Submit it on hold.
    pub hold: bool,
    pub env: BTreeMap<String, String>,
    /// The submitter's environment. It is erased when the job ends.
    pub inherited_env: Option<BTreeMap<String, String>>,
    /// The submitter's file mode mask, as a number.
    pub inherited_umask: Option<u16>,
    /// The submitter's resource limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited_ulimits: Option<Ulimits>,
    /// The submitter's folder, where a job with no `workdir` runs if it runs on the same machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited_workdir: Option<String>,
    pub image: Option<String>,
    pub workdir: Option<String>,
    /// Give the job a terminal.
    pub pty: bool,
    /// Its first size. The usual one is 24 by 80.
    pub terminal_size: Option<WindowSize>,
    /// Its workers fetch an equal part of each.
    pub inputs: Vec<Input>,
    /// How long it computes at speed 1. It only guides placement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_duration: Option<Duration>,
    /// What a node that has not run its image must pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_size: Option<Bytes>,
    /// What a gang's workers combine after each `sync_every` of work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync_size: Option<Bytes>,
    /// The default is 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync_every: Option<Duration>,
    /// All its workers must be in one of these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within: Option<Within>,
    /// Under placement `delay`, how long it may wait for a better place. The default is its queue's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patience: Option<Duration>,

    /// Set by the server, for a job that came through another API.
    #[schema(ignore, value_type = Object)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub translation: Option<Translation>,
    /// Set by the server: the paths that the job needs, and that were there when it was submitted.
    #[schema(ignore)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub required_paths: Option<Vec<String>>,

    // The rest belongs to simulations, and a server refuses it.
    #[schema(ignore)]
    pub at: Option<Duration>,
    #[schema(ignore)]
    pub duration: Option<Duration>,
    #[schema(ignore)]
    pub stops_in: Option<Duration>,
    #[schema(ignore)]
    pub checkpoint_every: Option<Duration>,
    #[schema(ignore)]
    pub exit_code: Option<ExitCode>,
    #[schema(ignore)]
    pub kind: Option<KindName>,
    #[schema(ignore)]
    pub user: Option<String>,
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
    /// What the scheduler needs of it. `find` turns each name in `after` into a job.
    pub fn request(&self, user: &str, find: impl Fn(&str) -> Result<JobId, Refusal>) -> Result<Request, Refusal> {
        self.check()?;
        let named = [(&self.after, true), (&self.after_any, false)]
            .map(|(words, must_succeed)| Words::of(words).iter().map(move |name| (name, must_succeed)));
        let after =
            named.into_iter().flatten().map(|(name, must_succeed)| Ok(Dependency { on: find(name)?, must_succeed }));
        let span = |duration: &Option<Duration>| duration.as_ref().map(|duration| duration.0);
        Ok(Request {
            name: self.name.clone().unwrap_or_else(|| self.usual_name()),
            user: user.to_owned(),
            kind: self.kind.as_ref().map(|kind| kind.0).unwrap_or_default(),
            workspace: self.workspace.clone(),
            destination: Defaults { allocation: self.allocation.clone(), queue: self.queue.clone() },
            priority: self.priority.as_ref().map(|priority| priority.0),
            workers: self.workers.as_ref().map(|workers| workers.0),
            instance_type: self.instance_type.clone(),
            size: InstanceType {
                gpu: self.gpus.as_ref().map(|gpus| gpus.0),
                cpu: self.cpus.as_ref().map(|cpus| cpus.0),
                memory: self.memory.as_ref().map(|memory| memory.0),
                models: models(&self.gpu_model),
            },
            counters: self.resources.iter().map(|(name, amount)| (name.clone(), amount.0)).collect(),
            selector: self.node_selector.clone(),
            nodes: Words::of(&self.nodes).iter().map(|name| name.trim().to_owned()).collect(),
            scheduler: self.scheduler.as_deref().map(|name| name.trim().into()),
            is_master: self.master,
            within: self.within.as_ref().map(|level| level.0),
            work: Work {
                expected: span(&self.expected_duration),
                inputs: self.inputs.iter().map(|input| (input.at.clone(), input.size.0)).collect(),
                image: self
                    .image_size
                    .as_ref()
                    .map(|size| (self.image.clone().unwrap_or_else(|| size.to_string()), size.0)),
                sync: (self.sync_size.as_ref())
                    .map(|size| Sync { bytes: size.0, every: span(&self.sync_every).unwrap_or(Span::secs(1)) }),
                patience: span(&self.patience),
            },
            time_limit: span(&self.time_limit),
            warning: span(&self.warn_before)
                .map(|before| Warning { before, means_exit: self.signalling().signal.means_exit() }),
            max_requeues: self
                .requeues_at_limit()
                .then(|| self.max_requeues.as_ref().map_or(limits::DEFAULT_MAX_REQUEUES, |most| most.0)),
            max_wait: span(&self.max_wait),
            silence: span(&self.max_silence)
                .map(|limit| Silence { limit, then: self.on_silence.as_ref().map_or(OnPreempt::End, |it| it.0) }),
            grace: span(&self.grace),
            on_preempt: self.on_preempt.as_ref().map(|choice| choice.0),
            borrow: self.borrow,
            retries: self.retries.as_ref().map_or(0, |retries| retries.0),
            restart_always: self.restart.as_ref().is_some_and(|restart| restart.0),
            after: after.collect::<Result<_, Refusal>>()?,
            array: self.array.as_ref().map(|array| array.0.clone()),
            held: self.hold,
            ..Request::default()
        })
    }

    fn requeues_at_limit(&self) -> bool {
        self.on_time_limit == Some(OnPreemptName(OnPreempt::Requeue))
    }

    pub fn signalling(&self) -> Signalling {
        let signal = self.stop_signal.as_ref().map(|name| name.0).unwrap_or_default();
        Signalling {
            signal,
            to: self.signal_to.as_ref().map(|name| name.0).unwrap_or_default(),
            ends_at_warning: signal.means_exit() || self.requeues_at_limit(),
        }
    }

    /// The program's own name.
    pub fn usual_name(&self) -> String {
        let program = Words::of(&self.command).first().and_then(|first| first.split_whitespace().next());
        let name = program.and_then(|path| path.rsplit('/').next()).filter(|name| !name.is_empty()).unwrap_or("job");
        name.chars().filter(|c| !c.is_control()).take(limits::NAME_CHARS).collect()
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
        let dependencies = Words::of(&self.after).len() + Words::of(&self.after_any).len();
        let members = self.array.as_ref().map_or(1, |array| array.0.indices.len());
        check_entries("after", dependencies, limits::DEPENDENCIES.min(limits::DEPENDENCIES_IN_ARRAY / members))?;
        check_entries("gpu_model", Words::of(&self.gpu_model).len(), limits::ENTRIES)?;
        check_entries("node_selector", self.node_selector.len(), limits::ENTRIES)?;
        check_entries("nodes", Words::of(&self.nodes).len(), limits::ENTRIES)?;
        check_entries("resources", self.resources.len(), limits::ENTRIES)?;
        check_entries("inputs", self.inputs.len(), limits::ENTRIES)
    }

    /// What to run, without checking that it can be.
    pub fn program(&self) -> Program {
        let argv = match &self.command {
            Some(Words::One(script)) => vec!["/bin/sh".to_owned(), "-c".to_owned(), script.clone()],
            words => Words::of(words).to_vec(),
        };
        let terminal = self.pty.then(|| self.terminal_size.unwrap_or(WindowSize { rows: 24, columns: 80 }).into());
        Program {
            argv,
            workdir: self.workdir.clone(),
            image: self.image.clone(),
            umask: self.inherited_umask.map(|mask| u32::from(mask & 0o777)),
            limits: self.inherited_ulimits.unwrap_or_default().into(),
            signalling: self.signalling(),
            states_cpus: self.cpus.is_some(),
            required_paths: self.required_paths.clone().unwrap_or_else(|| Vec::from_iter(self.workdir.clone())),
            terminal,
            ..Program::default()
        }
    }

    /// Checks what only a real run needs, and moves the environment's values out. The names in `env` stay, and an
    /// empty `inherited_env` stands for the one that was taken.
    pub fn take_environment(&mut self) -> Result<Environment, Refusal> {
        self.workdir = self.workdir.take().or(self.inherited_workdir.take());
        self.check_runnable()?;
        let stated = self.env.iter_mut().map(|(name, value)| (name.clone(), std::mem::take(value))).collect();
        // A container gets only its own `env`, and no job gets our settings, which include a token.
        let mut inherited = self.inherited_env.take().filter(|_| self.image.is_none());
        inherited.iter_mut().for_each(|variables| variables.retain(|name, _| !name.starts_with("ALLOT_")));
        self.inherited_env = inherited.as_ref().map(|_| BTreeMap::new());
        Ok(Environment { stated, inherited })
    }

    /// A stored file, for showing. It lacks the keys that cannot be read, which come second.
    pub fn salvage(text: &str) -> (JobFile, Vec<String>) {
        if let Ok(file) = serde_json::from_str(text) {
            return (file, Vec::new());
        }
        let Ok(keys) = serde_json::from_str::<serde_json::Map<_, _>>(text) else {
            return (JobFile::default(), vec!["command".to_owned()]);
        };
        let read =
            |keys: Vec<_>| serde_json::from_value::<JobFile>(serde_json::Value::Object(keys.into_iter().collect()));
        let (sound, lost): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| read(vec![key.clone()]).is_ok());
        (read(sound).unwrap_or_default(), lost.into_iter().map(|(key, _)| key).collect())
    }

    /// Of a stored file: whether its job ran with its submitter's environment. Files of format 1 show that only by the
    /// umask, which the command line sent with it.
    pub fn had_inherited_env(&self) -> bool {
        let is_of_format_1 = self.required_paths.is_none();
        self.inherited_env.is_some() || is_of_format_1 && self.inherited_umask.is_some() && self.image.is_none()
    }

    /// Of stored files: whether they are the same in all that their submitter stated.
    pub fn states_the_same_as(&self, other: &JobFile) -> bool {
        let stated = |file: &JobFile| JobFile { inherited_env: None, required_paths: None, ..file.clone() };
        stated(self) == stated(other)
    }

    /// A child runs as its application master does, in all that it does not state. One with another image starts afresh.
    pub fn take_after(&mut self, master: JobFile, Environment { mut stated, inherited }: Environment) {
        if self.image.is_none() || self.image == master.image {
            self.image = master.image;
            self.inherited_workdir = self.inherited_workdir.take().or(master.workdir);
            self.inherited_env = self.inherited_env.take().or(inherited);
            self.inherited_umask = self.inherited_umask.or(master.inherited_umask);
            self.inherited_ulimits = self.inherited_ulimits.or(master.inherited_ulimits);
            stated.append(&mut self.env);
            self.env = stated;
        }
    }

    /// For an executor whose jobs run elsewhere, where the submitter's surroundings mean nothing.
    pub fn drop_inheritance(&mut self) {
        (self.inherited_env, self.inherited_workdir, self.inherited_umask) = (None, None, None);
        self.inherited_ulimits = None;
    }

    fn check_runnable(&self) -> Result<(), Refusal> {
        let simulated = [
            ("at", self.at.is_some()),
            ("duration", self.duration.is_some()),
            ("stops_in", self.stops_in.is_some()),
            ("checkpoint_every", self.checkpoint_every.is_some()),
            ("exit_code", self.exit_code.is_some()),
            ("kind", self.kind.is_some()),
            ("user", self.user.is_some()),
        ];
        if let Some((key, _)) = simulated.iter().find(|(_, is_set)| *is_set) {
            refuse!(Invalid, "`{key}` belongs to simulated jobs; leave it out of a real one");
        }
        let command = Words::of(&self.command);
        if command.first().is_none_or(|program| program.trim().is_empty()) {
            refuse!(Invalid, "the job has no command; give one after `--`, or as `command` in the job");
        }
        if self.pty && (self.array.is_some() || self.workers.as_ref().is_some_and(|workers| workers.0 > 1)) {
            refuse!(Invalid, "a terminal serves one worker; leave `workers` and `array` out of a `pty` job");
        }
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
