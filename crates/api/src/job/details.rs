//! The part of a job file that the scheduler does not keep: what to run, and what to show.

use allot_core::{JobId, Span};

use super::sweep::Sweep;
use super::{Batch, Git, JobFile, SignalTo, StopSignal, Ulimits, WindowSize};
use crate::value::Words;

/// The record of a request that came through another product's API.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Translation {
    /// The original request as JSON, without its secrets.
    pub source: String,
    /// A sentence for each part of it that is not honoured.
    pub warnings: Vec<String>,
}

/// The details of a job that scheduling does not need. They stay in the database while it waits, and hold no secrets.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct JobDetails {
    /// The program and its arguments.
    pub argv: Vec<String>,
    pub description: Option<String>,
    pub instance_type: Option<String>,
    pub image: Option<String>,
    pub workdir: Option<String>,
    /// The names in `env`.
    pub env_names: Vec<String>,
    /// Whether it runs with its submitter's environment.
    pub inherits_env: bool,
    pub umask: Option<u16>,
    pub ulimits: Option<Ulimits>,
    /// The initial size of the job's terminal, if it has one.
    pub terminal: Option<WindowSize>,
    /// The id of the snapshot that it runs.
    pub snapshot: Option<String>,
    pub git: Option<Git>,
    /// Its `output`, with `%j` still in it.
    pub output: Option<String>,
    pub separate_stderr: bool,
    /// Whether it has a standard input and no terminal.
    pub reads_input: bool,
    pub detach_timeout: Option<Span>,
    pub stop_signal: StopSignal,
    pub signal_to: SignalTo,
    pub requeues_at_limit: bool,
    /// Whether the file itself gives `cpus`.
    pub sets_cpus: bool,
    /// Whether it was submitted on hold, or to wait for other jobs.
    pub was_gated: bool,
    /// The ids of the jobs whose ends it is told of.
    pub after_any: Vec<String>,
    pub sweep: Sweep,
    pub batch: Option<Box<Batch>>,
    /// The indices of a batch job's array. Its members are numbered in this order, after its own serial.
    pub numbered_members: Vec<u32>,
    /// The words of its `notify`. A webhook's URL is its owner's secret, so these are never shown.
    pub notify: Vec<String>,
    /// The paths that the job needs and that existed at submission. Admission sets this.
    pub required_paths: Vec<String>,
    /// The original request, if it came through another product's API. Admission sets this.
    pub translation: Option<Translation>,
}

impl JobDetails {
    /// Returns the plain number of a batch job, which an array's member has beside its id.
    pub fn number_of(&self, id: JobId) -> Option<u64> {
        let Some(index) = id.array_index() else { return Some(id.serial()) };
        Some(id.serial() + 1 + self.numbered_members.binary_search(&index).ok()? as u64)
    }

    /// Returns the member of an array that has a number.
    pub fn member_numbered(&self, array: JobId, number: u64) -> Option<JobId> {
        let position = number.checked_sub(array.serial() + 1)?;
        Some(array.member(*self.numbered_members.get(usize::try_from(position).ok()?)?))
    }

    /// Returns how long the job may run with no client attached, if it needs one.
    pub fn longest_detachment(&self) -> Option<Span> {
        (self.terminal.is_some() || self.reads_input).then(|| self.detach_timeout.unwrap_or(Span::secs(900)))
    }
}

impl WindowSize {
    pub const DEFAULT: WindowSize = WindowSize { rows: 24, columns: 80 };
}

impl Words {
    /// A list is the program and its arguments, and a single string runs in a shell.
    pub fn into_argv(self) -> Vec<String> {
        match self {
            Words::One(script) => vec!["/bin/sh".to_owned(), "-c".to_owned(), script],
            Words::Many(words) => words,
        }
    }
}

impl JobFile {
    pub fn details(&self) -> JobDetails {
        let JobFile {
            description,
            command,
            cpus,
            instance_type,
            stop_signal,
            signal_to,
            after,
            after_any,
            after_failure,
            after_each,
            singleton,
            begin,
            batch,
            array,
            exclude_nodes: _,
            spread: _,
            hold,
            env,
            inherited_env,
            inherited_umask,
            inherited_ulimits,
            image,
            workdir,
            pty,
            snapshot,
            snapshot_id,
            git,
            output,
            separate_stderr,
            stdin,
            detach_timeout,
            notify,
            params: _,
            grid: _,
            terminal_size,
            name: _,
            workspace: _,
            allocation: _,
            queue: _,
            priority: _,
            workers: _,
            gpus: _,
            gpu_model: _,
            memory: _,
            resources: _,
            node_selector: _,
            nodes: _,
            scheduler: _,
            master: _,
            time_limit: _,
            warn_before: _,
            on_time_limit: _,
            max_requeues: _,
            max_wait: _,
            max_silence: _,
            max_idle: _,
            on_silence: _,
            grace: _,
            on_preempt: _,
            borrow: _,
            retries: _,
            restart: _,
            inherited_workdir: _,
            inputs: _,
            expected_duration: _,
            image_size: _,
            sync_size: _,
            sync_every: _,
            within: _,
            patience: _,
        } = self;
        JobDetails {
            argv: command.clone().map(Words::into_argv).unwrap_or_default(),
            description: description.clone(),
            instance_type: instance_type.clone(),
            image: image.clone(),
            workdir: workdir.clone(),
            env_names: env.keys().cloned().collect(),
            inherits_env: inherited_env.is_some(),
            umask: *inherited_umask,
            ulimits: *inherited_ulimits,
            terminal: pty.then(|| terminal_size.unwrap_or(WindowSize::DEFAULT)),
            snapshot: snapshot_id.clone().filter(|_| *snapshot != Some(false)),
            git: git.clone(),
            output: output.clone(),
            separate_stderr: *separate_stderr,
            reads_input: *stdin && !pty,
            detach_timeout: detach_timeout.as_ref().map(|timeout| timeout.0),
            stop_signal: stop_signal.as_ref().map(|name| name.0).unwrap_or_default(),
            signal_to: signal_to.as_ref().map(|name| name.0).unwrap_or_default(),
            requeues_at_limit: self.requeues_at_limit(),
            sets_cpus: cpus.is_some(),
            was_gated: *hold
                || *singleton
                || begin.is_some()
                || [after, after_any, after_failure, after_each].into_iter().any(Option::is_some),
            batch: batch.clone(),
            numbered_members: batch.as_ref().and(array.as_ref()).map_or_else(Vec::new, |all| all.0.indices.clone()),
            after_any: Words::of(after_any).to_vec(),
            sweep: self.sweep(),
            notify: Words::of(notify).to_vec(),
            required_paths: Vec::new(),
            translation: None,
        }
    }
}
