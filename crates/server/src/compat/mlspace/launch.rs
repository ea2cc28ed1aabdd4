//! Translating an ML Space job request into a job file.

use std::collections::BTreeMap;

use allot_api::job::{JobFile, Translation};
use allot_api::value::*;
use allot_api::{limits, quantity};
use allot_core::job::OnPreempt;
use allot_core::refusal::{keyword, quoted};
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span, refuse};
use allot_executor::STORAGE_IN_CONTAINER;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Member, ignored_field_warnings, is_set, names};
use crate::http::AppState;
use crate::http::error::ApiError;

/// Gives a process under `mpirun` the same ranks under PyTorch's names.
const MPI_RANKS: &str = r#"export RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=$OMPI_COMM_WORLD_SIZE NODE_RANK=0
export LOCAL_RANK=$RANK LOCAL_WORLD_SIZE=$WORLD_SIZE; exec "$@""#;

const DEFAULT_ELASTIC_RESTARTS: u32 = 5;

/// How a job type's script is started.
#[derive(Clone, Copy, PartialEq)]
enum Launcher {
    /// A command line, once for each process.
    Shell,
    /// A Python script that takes `--local_rank`.
    LocalRank,
    /// A Python script that reads its rank from the environment.
    Python,
    Mpi,
    Torchrun,
    Elastic,
}

const TYPES: [(&str, Launcher); 8] = [
    ("binary", Launcher::Shell),
    ("binary_exp", Launcher::Shell),
    ("pytorch", Launcher::LocalRank),
    ("pytorch2", Launcher::LocalRank),
    ("nogpu", Launcher::Python),
    ("horovod", Launcher::Mpi),
    ("torchrun", Launcher::Torchrun),
    ("pytorch_elastic", Launcher::Elastic),
];

#[derive(Clone, Serialize, Deserialize)]
struct Health {
    /// How many minutes the job may go without printing.
    log_period: Option<f64>,
    action: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submission {
    script: String,
    base_image: Option<String>,
    instance_type: String,
    region: Option<String>,
    r#type: Option<String>,
    n_workers: Option<Workers>,
    processes_per_worker: Option<Words>,
    job_desc: Option<String>,
    allocation_name: Option<String>,
    queue_name: Option<String>,
    priority_class: Option<PriorityName>,
    max_retry: Option<Retries>,
    conda_env: Option<String>,
    env_variables: Option<Map<String, Value>>,
    flags: Option<Map<String, Value>>,
    pytorch_use_env: Option<bool>,
    elastic_max_restarts: Option<Retries>,
    health_params: Option<Health>,
    /// The time limit in minutes.
    stop_timer: Option<f64>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Formats a value as Python would, since the scripts are written in Python.
fn text(key: &str, value: &Value) -> Result<String, Refusal> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Bool(truth) => Ok(if *truth { "True" } else { "False" }.to_owned()),
        _ => refuse!(Invalid, "{} has no plain value; give text, a number or a boolean", quoted(key)),
    }
}

fn texts(map: &Option<Map<String, Value>>) -> Result<BTreeMap<String, String>, Refusal> {
    map.iter().flatten().map(|(key, value)| Ok((key.clone(), text(key, value)?))).collect()
}

fn minutes(key: &str, minutes: Option<f64>) -> Result<Option<Duration>, Refusal> {
    let too_much = |_| Refusal::invalid(format!("`{key}` is out of range; give a number of minutes"));
    minutes
        .filter(|&minutes| minutes != 0.0)
        .map(|minutes| format!("{:.3}", minutes * 60.0).parse().map_err(too_much))
        .transpose()
}

/// Replaces ML Space's storage folder in `text` with `storage`.
fn replace_storage_path(text: &str, storage: &str) -> String {
    let mut parts = text.split(STORAGE_IN_CONTAINER);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |done, rest| {
        let is_name = |c: char| c.is_alphanumeric() || "._-".contains(c);
        let is_other = done.ends_with(is_name) && !done.ends_with(":-") || rest.starts_with(is_name);
        done + if is_other { STORAGE_IN_CONTAINER } else { storage } + rest
    })
}

impl Submission {
    fn processes(&self, gpus: u64) -> Result<u64, Refusal> {
        match Words::of(&self.processes_per_worker) {
            [given] if given != "default" => quantity::whole(given, "a number of processes", 1, limits::GPUS_PER_NODE),
            [] | [_] => Ok((gpus / WHOLE).max(1)),
            _ => refuse!(Invalid, "`processes_per_worker` is a list; give a number, or `default`"),
        }
    }

    /// Builds the job's command line. `storage` is the path of ML Space's storage folder where the job runs.
    fn command(
        &self,
        launcher: Launcher,
        processes: u64,
        storage: &str,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<String>, Refusal> {
        let flags = texts(&self.flags)?
            .into_iter()
            .map(|(key, value)| format!("--{}={}", key.trim_start_matches('-'), replace_storage_path(&value, storage)));
        let words = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect::<Vec<_>>();
        let script = match launcher {
            _ if self.script.trim().is_empty() => refuse!(Invalid, "the `script` is empty; give what to run"),
            Launcher::Shell => {
                let line = replace_storage_path(self.script.trim(), storage);
                if line != self.script.trim() && !shlex::try_quote(storage).is_ok_and(|quoted| quoted == storage) {
                    refuse!(
                        Invalid,
                        "the workspace's storage has a path that a command line cannot carry; write \"$ALLOT_STORAGE\" for {STORAGE_IN_CONTAINER}"
                    );
                }
                words(&["sh", "-c", &if flags.len() > 0 { line + " \"$@\"" } else { line }, "script"])
            }
            _ => {
                let unclosed = || Refusal::invalid("the `script` has a quote that is not closed; close it");
                shlex::split(&self.script)
                    .ok_or_else(unclosed)?
                    .iter()
                    .map(|word| replace_storage_path(word, storage))
                    .collect()
            }
        };
        let count = processes.to_string();
        let is_gang = self.n_workers.as_ref().is_some_and(|workers| workers.0 > 1);
        let (times, flag, program) = match launcher {
            Launcher::Shell => (&*count, "", words(&[])),
            Launcher::LocalRank if self.pytorch_use_env != Some(true) => {
                (&*count, "--local_rank", words(&["python3", "-u"]))
            }
            Launcher::Mpi if processes > 1 && !is_gang => (
                "0",
                "",
                words(&[
                    "mpirun",
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "--bind-to",
                    "none",
                    "-np",
                    &count,
                    "sh",
                    "-c",
                    MPI_RANKS,
                    "rank",
                    "python3",
                    "-u",
                ]),
            ),
            Launcher::LocalRank | Launcher::Python | Launcher::Mpi => (&*count, "", words(&["python3", "-u"])),
            Launcher::Torchrun | Launcher::Elastic => ("0", "", words(&["torchrun", "--nproc_per_node", &count])),
        };
        if launcher == Launcher::Mpi && is_gang {
            warnings.push(
                "no MPI joins the workers of a `horovod` job; each process has only its rank, in OMPI_COMM_WORLD_RANK"
                    .to_owned(),
            );
        }
        let conda = self.conda_env.iter().filter(|name| !name.is_empty()).flat_map(|name| {
            words(&[
                "conda",
                "run",
                "--no-capture-output",
                if name.contains('/') { "--prefix" } else { "--name" },
                &replace_storage_path(name, storage),
            ])
        });
        let spawner = words(&["sh", "-c", include_str!("spawn.sh"), "job", times, flag, "--"]);
        Ok(spawner.into_iter().chain(conda).chain(program).chain(script).chain(flags).collect())
    }

    fn silence(&self, warnings: &mut Vec<String>) -> Result<Option<(Duration, OnPreemptName)>, Refusal> {
        let Some(health) = &self.health_params else { return Ok(None) };
        warnings.extend(ignored_field_warnings(&health.rest));
        let Some((limit, action)) = minutes("log_period", health.log_period)?.zip(health.action.as_ref()) else {
            warnings.push("`health_params` has no effect without both a `log_period` and an `action`".to_owned());
            return Ok(None);
        };
        let then = keyword("action", action, &[("delete", OnPreempt::End), ("restart", OnPreempt::Requeue)])?;
        Ok(Some((Duration(limit.0.max(Span::secs(1))), OnPreemptName(then))))
    }

    /// Returns the request as JSON, without unset fields and with the values of variables masked.
    fn source(mut self) -> serde_json::Result<String> {
        if let Some(variables) = &mut self.env_variables {
            for value in variables.values_mut() {
                *value = "***".into();
            }
        }
        self.rest.clear();
        let mut fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(&self)?)?;
        fields.retain(|_, value| !value.is_null());
        for key in ["n_workers", "max_retry", "elastic_max_restarts", "processes_per_worker"] {
            if let Some(number) = fields.get(key).and_then(|value| value.as_str()?.parse::<u64>().ok()) {
                fields[key] = number.into();
            }
        }
        serde_json::to_string(&fields)
    }
}

impl AppState {
    pub(super) fn translate(
        &self,
        Member(caller, workspace): &Member,
        mut job: Submission,
    ) -> Result<(JobFile, Translation), ApiError> {
        let layout = caller.layout();
        let mut warnings = Vec::new();
        names::check_region(layout, workspace, job.region.as_deref())?;
        check_entries("the request", job.rest.len(), limits::ENTRIES)?;
        let launcher = keyword("job type", job.r#type.as_deref().unwrap_or("horovod"), &TYPES)?;
        // Running where a job asked not to would be worse than not running.
        for key in ["include_nodes", "exclude_nodes"] {
            if job.rest.remove(key).is_some_and(|nodes| is_set(&nodes)) {
                refuse!(Invalid, "allot cannot honour `{key}`; leave it out, and use a queue that has the right nodes");
            }
        }
        if launcher == Launcher::Elastic {
            job.rest.retain(|key, _| !["elastic_min_workers", "elastic_max_workers"].contains(&&**key));
            let workers = job.n_workers.as_ref().map_or(1, |workers| workers.0);
            warnings.push(format!(
                "an elastic job runs at its full size of {}, or waits",
                allot_core::units::count(workers as usize, "worker")
            ));
        }
        warnings.extend(ignored_field_warnings(&job.rest));
        if job.rest.get("internet") == Some(&Value::Bool(false)) {
            warnings
                .push("`internet: false` has no effect in allot, which does not restrict a job's network".to_owned());
        }
        let image = self.usable_image(job.base_image.clone(), &mut warnings);
        let on_host =
            Some(&self.engine.executor).filter(|executor| executor.capabilities().runs_on_host && image.is_none());
        let storage = on_host.and_then(|host| host.storage(workspace, &caller.view.registry.run_as(&caller.name)));
        if on_host.is_some() && storage.is_none() {
            warnings.push(format!("workspace `{workspace}` has no storage folder, so {STORAGE_IN_CONTAINER} is only what the host has there"));
        }
        let storage = storage.as_deref().unwrap_or(STORAGE_IN_CONTAINER);
        let gpus = layout.instance_types.get(&job.instance_type).and_then(|size| size.gpu).unwrap_or(0);
        let command = job.command(launcher, job.processes(gpus)?, storage, &mut warnings)?;
        let (max_silence, on_silence) = job.silence(&mut warnings)?.unzip();
        let restarts = (launcher == Launcher::Elastic).then_some(Retries(DEFAULT_ELASTIC_RESTARTS));
        let non_empty = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
        let file = JobFile {
            name: Some(JobFile { command: Some(Words::One(job.script.clone())), ..JobFile::default() }.default_name()),
            description: non_empty(&job.job_desc),
            command: Some(Words::Many(command)),
            workspace: Some(workspace.clone()),
            allocation: non_empty(&job.allocation_name),
            queue: non_empty(&job.queue_name),
            priority: job.priority_class.clone(),
            workers: job.n_workers.clone(),
            instance_type: Some(job.instance_type.clone()),
            time_limit: minutes("stop_timer", job.stop_timer)?,
            retries: job.max_retry.clone().or(job.elastic_max_restarts.clone()).or(restarts),
            env: texts(&job.env_variables)?
                .into_iter()
                .map(|(name, value)| (name, replace_storage_path(&value, storage)))
                .collect(),
            max_silence,
            on_silence,
            image,
            ..JobFile::default()
        };
        Ok((file, Translation { source: job.source()?, warnings }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_folder_itself_is_replaced() {
        let line = "/home/jovyan/a --out=/home/jovyan /home/jovyan2 /mnt/home/jovyan/b ${A:-/home/jovyan}";
        assert_eq!(super::replace_storage_path(line, "/s"), "/s/a --out=/s /home/jovyan2 /mnt/home/jovyan/b ${A:-/s}");
    }
}
