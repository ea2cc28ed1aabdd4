//! What the agents of a batch job are told at its launch.

use allot_api::job::sweep::substitute;
use allot_api::job::{Environment, JobDetails, SCRIPT_PART};
use allot_core::job::Job;
use allot_core::units::WHOLE;
use allot_executor::Signalling;
use allot_executor::agent::Assignment;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::EngineState;
use super::masters::{BATCH_TOKEN, ServerAddress, claim};
use crate::access::secrets::signed;

/// Returns the first part of a batch script, or nothing for any other job. People give unlike scripts one name, such as
/// `job.sh`, and one's success must not be taken to show that the hardware has failed another.
pub(super) fn start_of_script(environment: &Environment) -> String {
    let part = environment.stated.get(&format!("{SCRIPT_PART}0")).and_then(|part| BASE64_STANDARD.decode(part).ok());
    String::from_utf8_lossy(&part.unwrap_or_default()).into_owned()
}

/// Returns the assignment as JSON, or `None` unless the job is a batch job with an open attempt.
pub fn assignment(state: &EngineState, address: &ServerAddress, job: &Job, details: &JobDetails) -> Option<String> {
    let mut options = *details.batch.clone()?;
    if let Some(index) = job.id.array_index().filter(|_| !details.sweep.is_empty()) {
        for path in [&mut options.input, &mut options.output, &mut options.error].into_iter().flatten() {
            *path = substitute(path, &details.sweep.point(index));
        }
    }
    let cell = state.scheduler.cell();
    let spec = &job.spec;
    let size = spec.asked.as_deref().unwrap_or(&spec.shape.groups[0].demand).size;
    let nodes = job.attempt()?.workers.iter().map(|worker| cell.layout()[worker.placement.node].machine.name.clone());
    let assignment = Assignment {
        options,
        url: address.url.clone(),
        token: signed(&state.key, &claim(BATCH_TOKEN, job)?),
        fingerprint: address.fingerprint.clone(),
        number: details.number_of(job.id)?,
        name: spec.name.clone(),
        account: spec.workspace.clone(),
        partition: cell.layout()[spec.queue].name.clone(),
        array: details.array_shape(),
        cpus: size.cpu.div_ceil(WHOLE).max(1) as u32,
        gpus: size.gpu.div_ceil(WHOLE) as u32,
        memory: size.memory >> 20,
        signalling: Signalling::of(details),
        grace: cell.grace(job).as_secs_f64(),
        nodes: nodes.collect(),
        has_terminal: details.terminal.is_some(),
        has_warning: spec.warning.is_some(),
        has_snapshot: details.snapshot.is_some(),
        time_limit: spec.time_limit.map(|limit| limit.as_secs_f64()),
    };
    serde_json::to_string(&assignment).ok()
}
