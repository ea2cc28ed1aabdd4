//! Translating a Mesos task into a job.

use allot_api::job::{JobFile, check_name_and_limit};
use allot_api::limits;
use allot_api::value::{Cpus, Duration, Gpus, Memory, OnPreemptName, PriorityName, Words};
use allot_core::job::OnPreempt;
use allot_core::layout::Layout;
use allot_core::refusal::quoted;
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span, refuse};

use super::call::{Length, Resource, TaskInfo};
use crate::access::Caller;
use crate::access::registry::FrameworkRegistration;
use crate::engine::{Failure, Handle, NewJob, Source};

/// Mesos's megabyte.
pub(super) const MEGABYTE: u64 = 1 << 20;

/// A task that has been checked as far as it can be without the cell.
pub struct Candidate {
    pub(super) task: String,
    pub(super) node: Option<String>,
    pub(super) job: Result<(Resources, NewJob), Failure>,
}

fn size(resources: &[Resource]) -> Result<Resources, Refusal> {
    let mut size = Resources::default();
    for Resource { name, scalar } in resources {
        let amount = |value: f64, unit: u64| (value * unit as f64).round() as u64;
        size = size
            + match (&**name, scalar.as_ref().map(|scalar| scalar.value)) {
                (_, Some(..0.0)) => refuse!(Invalid, "it asks for less than no {}; give 0 or more", quoted(name)),
                (_, Some(0.0)) => Resources::default(),
                ("cpus", Some(value)) => Resources { cpu: amount(value, WHOLE), ..Resources::default() },
                ("mem", Some(value)) => Resources { memory: amount(value, MEGABYTE), ..Resources::default() },
                ("gpus", Some(value)) if value.fract() == 0.0 => {
                    Resources { gpu: amount(value, WHOLE), ..Resources::default() }
                }
                ("gpus", Some(value)) => refuse!(Invalid, "it asks for {value} GPUs; offers are of whole ones"),
                _ => refuse!(Invalid, "{} is never offered; ask for scalar `cpus`, `mem` and `gpus`", quoted(name)),
            };
    }
    if size.cpu == 0 {
        refuse!(Invalid, "it asks for no `cpus`; give 0.001 or more");
    }
    Ok(size)
}

fn file(
    task: TaskInfo,
    size: Resources,
    framework: &FrameworkRegistration,
    layout: &Layout,
) -> Result<JobFile, Refusal> {
    if task.task_id.value.is_empty() || task.task_id.value.chars().count() > limits::NAME_CHARS {
        refuse!(Invalid, "its id is not usable; give 1 to {} characters", limits::NAME_CHARS);
    }
    let command = task.command.filter(|_| task.executor.is_none());
    let Some((program, command)) = command.and_then(|mut command| Some((command.value.take()?, command))) else {
        refuse!(Invalid, "custom executors are not run here; give a `command` with a `value`, and no `executor`");
    };
    if !command.uris.is_empty() {
        refuse!(Invalid, "`uris` are not fetched here; have the command fetch them");
    }
    let variables = command.environment.into_iter().flat_map(|environment| environment.variables);
    let span = |length: Length| Duration(Span::of_secs_f64(length.nanoseconds / 1e9));
    let image = ["/docker/image", "/mesos/image/docker/name"]
        .iter()
        .find_map(|at| task.container.as_ref()?.pointer(at)?.as_str());
    let allocation = layout.allocation_of(framework.queue);
    let queue = &layout[framework.queue];
    Ok(JobFile {
        name: task.name.filter(|name| check_name_and_limit(Some(name), None).is_ok()),
        description: Some(format!("task {} of framework {}", quoted(&task.task_id.value), quoted(&framework.name))),
        command: Some(match command.shell {
            Some(false) => Words::Many([program].into_iter().chain(command.arguments.into_iter().skip(1)).collect()),
            _ => Words::One(program),
        }),
        workspace: Some(framework.workspace.clone()),
        allocation: Some(allocation.name.clone()),
        queue: allocation.has_queues().then(|| queue.name.clone()),
        priority: allocation.has_queues().then_some(PriorityName(framework.priority)),
        gpus: (size.gpu > 0).then_some(Gpus(size.gpu)),
        cpus: Some(Cpus(size.cpu)),
        memory: (size.memory > 0).then_some(Memory(size.memory)),
        env: variables.map(|variable| (variable.name, variable.value.unwrap_or_default())).collect(),
        image: image.map(str::to_owned),
        grace: task.kill_policy.and_then(|policy| policy.grace_period).map(span),
        time_limit: task.max_completion_time.map(span),
        on_preempt: Some(OnPreemptName(OnPreempt::End)),
        ..JobFile::default()
    })
}

pub async fn candidate(
    engine: &Handle,
    caller: &Caller,
    id: &str,
    framework: &FrameworkRegistration,
    mut info: TaskInfo,
) -> Candidate {
    let task = info.task_id.value.clone();
    let node = info.agent_id.take().or(info.slave_id.take()).map(|agent| agent.value);
    let job = async {
        let size = size(&info.resources)?;
        // Parsing the file again holds each value to the limits of a submitted job.
        let file = serde_json::to_vec(&file(info, size, framework, caller.layout())?)?;
        let source = Source::Task { framework: id.to_owned(), task: task.clone() };
        Ok((size, engine.prepare(caller, allot_api::parse::json(&file)?, source).await?))
    };
    Candidate { job: job.await, task, node }
}
